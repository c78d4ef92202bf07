"""Collect, save and load the examples, activation rates, logit effects and neighbours of all features."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence, TokenizerAdapter
from ..progress import ProgressBar
from ..storage.files import commit_atomically, get_temporary_path
from ..storage.fingerprints import is_same_dictionary
from ..storage.outputs import lock_file, require_writable
from ..storage.run_directory import ResultFile
from ..storage.tensor_files import open_tensors, read_verified_tensor, write_tensors
from . import weights
from .encoding import encode_batch
from .examples import TOKENS_AFTER, TOKENS_BEFORE, ExampleCollector, TopExamples
from .ids import Feature, FeatureLike
from .record import Example, LogitEffect, Neighbour, Record

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT_VERSION = 1
LOGIT_EFFECTS, NEIGHBOURS = 8, 6  # The number stored per feature.
HEADER_BYTES = 1 << 16


class RecordsMetadata(NamedTuple):
    """Identifies the dictionary and the text from which records were collected."""

    dictionary: str  # The dictionary's fingerprint.
    text: str  # The display name of the source text.
    tokens: int  # The number of unmasked tokens that were read.


@dataclass(frozen=True, repr=False)
class Records:
    """The records of every feature of a dictionary. `records[block, index]` returns one feature's `Record`.

    Each of `arrays` has one row per feature. The parameter `column` is a flat index into [layers·features].
    """

    spec: DictionarySpec
    vocabulary: TokenizerAdapter
    about: RecordsMetadata
    arrays: Mapping[str, np.ndarray]
    sequences: Sequence[TokenizedSequence]  # The source text of the examples.

    def __repr__(self) -> str:
        feature_count = len(self.activation_counts)
        return f"Records({feature_count:,} features, from {self.about.tokens:,} tokens of {self.about.text})"

    @cached_property
    def activation_counts(self) -> np.ndarray:
        """The number of tokens on which each feature is active, [layers·features]."""
        return self.arrays["histogram"].sum(1)

    @cached_property
    def _pieces(self) -> list[list[str]]:
        return [sequence.pieces for sequence in self.sequences]

    def get_examples(self, kind: str, column: int) -> list[Example]:
        """Return a feature's unique examples, in descending order of activation. `kind` is "top" or "sampled"."""
        keys = f"{kind}.sequence", f"{kind}.position", f"{kind}.values"
        indices, positions, windows = (self.arrays[key][column] for key in keys)
        examples = []
        for index, position, window in zip(indices.tolist(), positions.tolist(), windows):
            if index < 0:
                continue
            sequence = self.sequences[index]
            start, stop = max(0, position - TOKENS_BEFORE), min(len(sequence.ids), position + TOKENS_AFTER + 1)
            pieces = self._pieces[index]
            token = pieces[position] or self.vocabulary.get_token_labels([sequence.ids[position]])[0]
            values = window[start - position + TOKENS_BEFORE : stop - position + TOKENS_BEFORE].tolist()
            peak = float(window[TOKENS_BEFORE])
            examples.append(Example(peak, token, position, pieces[start:stop], values, sequence.text, sequence.ids))
        unique = {(example.text, example.token): example for example in sorted(examples)}
        return sorted(unique.values(), key=lambda example: -example.activation)

    def get_logit_effects(self, kind: str, column: int) -> list[LogitEffect]:
        """Return a feature's largest direct effects on the logits. `kind` is "promotes" or "suppresses"."""
        ids = [token for token in self.arrays[f"{kind}.indices"][column].tolist() if token >= 0]
        effects = self.arrays[f"{kind}.values"][column].tolist()
        return list(map(LogitEffect, self.vocabulary.get_token_labels(ids), ids, effects))

    def get_top_tokens(self, column: int) -> list[str]:
        """Return the unique tokens on which a feature is active in its top examples."""
        return list(dict.fromkeys(example.token for example in self.get_examples("top", column)))

    def __getitem__(self, identifier: FeatureLike) -> Record:
        feature = Feature.parse(self.spec, identifier)
        column = feature.to_flat_index(self.spec)
        nearest = zip(self.arrays["neighbours.indices"][column], self.arrays["neighbours.values"][column].tolist())
        return Record(
            feature=feature,
            rate=float(self.activation_counts[column] / max(1, self.about.tokens)),
            tokens=self.about.tokens,
            text=self.about.text,
            examples=self.get_examples("top", column),
            sampled=self.get_examples("sampled", column),
            promotes=self.get_logit_effects("promotes", column),
            suppresses=self.get_logit_effects("suppresses", column),
            neighbours=[
                Neighbour(Feature.from_flat_index(self.spec, other), cosine, self.get_top_tokens(other))
                for other, cosine in nearest
            ],
        )

    def table(self) -> DataFrame:
        """Return one row per feature: layer, feature, rate, peak activation, top tokens and promoted tokens."""
        from pandas import DataFrame

        columns = range(len(self.activation_counts))
        features = [Feature.from_flat_index(self.spec, column) for column in columns]
        top_effects = (self.get_logit_effects("promotes", column)[:3] for column in columns)
        return DataFrame(features, columns=["layer", "feature"]).assign(
            rate=self.activation_counts / max(1, self.about.tokens),
            peak=self.arrays["top.values"][..., TOKENS_BEFORE].max(1),
            fires_on=[self.get_top_tokens(column) for column in columns],
            promotes=[[effect.token for effect in effects] for effects in top_effects],
        )

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which includes the examples' source text.

        An existing file at `path` is overwritten only if it is a records file.
        """
        path = Path(path).expanduser()
        require_records_path(path)
        texts = [sequence.text.encode() for sequence in self.sequences]
        arrays = {
            **self.arrays,
            "sequences.ids": np.array([token for sequence in self.sequences for token in sequence.ids], np.int32),
            "sequences.ends": np.array([end for sequence in self.sequences for end in sequence.ends], np.int32),
            "sequences.lengths": np.array([len(sequence.ids) for sequence in self.sequences], np.int32),
            "sequences.text": np.frombuffer(bytearray(b"".join(texts)), np.uint8),
            "sequences.bytes": np.array([len(text) for text in texts], np.int32),
        }
        fields = {"records_version": FORMAT_VERSION, **self.about._asdict()}
        metadata = {key: str(value) for key, value in fields.items()}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        with lock_file(path):
            write_tensors(get_temporary_path(path), tensors, metadata)
            commit_atomically(path)


def _read_metadata(path: Path) -> RecordsMetadata:
    with open_tensors(path) as file:
        metadata = file.metadata() or {}
    if "records_version" not in metadata:
        raise UserError(f"{path} has no records_version in its metadata; expected a records file")
    if int(version := metadata["records_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version} > {FORMAT_VERSION}; upgrade dictlearn")
    return RecordsMetadata(metadata["dictionary"], metadata["text"], int(metadata["tokens"]))


def require_records_path(path: Path) -> None:
    """Raise UserError unless `path` is unused or is a records file, which may be truncated."""
    require_writable(path.parent)
    if path.exists():
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
        if header and b'"records_version"' not in header:
            raise UserError(f"{path} exists and is not a records file, so it cannot be overwritten; name another file")


def locate_records(dictionary_directory: Path, fingerprint: str) -> ResultFile:
    """Return the default records file for the dictionary weights with `fingerprint`."""
    pattern = "records/{}.safetensors"
    return ResultFile.locate(dictionary_directory, pattern, fingerprint, lambda path: _read_metadata(path).dictionary)


def load_records(path: Path, model: LanguageModel, dictionary: Dictionary) -> Records:
    """Read a file that `Records.save` wrote. Raise UserError if its fingerprint is not that of `dictionary`."""
    about = _read_metadata(path)
    if not is_same_dictionary(about.dictionary, dictionary.compute_fingerprint()):
        raise UserError(f"{path} contains the records of another dictionary, with fingerprint {about.dictionary}")
    with open_tensors(path) as file:
        arrays = {name: read_verified_tensor(file, name).clone().numpy() for name in file.keys()}  # noqa: SIM118

    def pop_rows(name: str, sizes: np.ndarray) -> list[np.ndarray]:
        return np.split(arrays.pop(f"sequences.{name}"), sizes.cumsum())[:-1]

    lengths, sizes = arrays.pop("sequences.lengths"), arrays.pop("sequences.bytes")
    sequences = [
        TokenizedSequence(ids.tolist(), text.tobytes().decode(), ends.tolist())
        for ids, text, ends in zip(pop_rows("ids", lengths), pop_rows("text", sizes), pop_rows("ends", lengths))
    ]
    return Records(dictionary.spec, model.tokens, about, arrays, sequences)


def collect_records(
    model: LanguageModel,
    dictionary: Dictionary,
    batches: Iterable[list[TokenizedSequence]],
    text_name: str,
    token_count: int,
) -> Records:
    """Encode `batches` and return the records of every feature.

    Args:
        text_name: The display name of the text in `batches`.
        token_count: The approximate maximum number of tokens in `batches`, for the progress bar.
    """
    model.unembedding  # noqa: B018  (raises for an unsupported unembedding before any text is read)
    collector = ExampleCollector(dictionary.b_enc.numel())
    with ProgressBar("Gathering examples", total=token_count, unit="tok", unit_scale=True) as progress:
        for batch in batches:
            encoded = encode_batch(model, {"": dictionary}, [sequence.ids for sequence in batch])
            collector.add_batch(batch, encoded.to_csr_matrix(), int(encoded.keep_mask.sum()))
            progress.update(min(token_count, collector.token_count) - progress.n)
    collector.prune_sequences()

    indices = np.array(sorted(collector.sequences), np.int32)
    is_active = collector.histogram.sum(1) > 0
    promoted, suppressed = weights.compute_logit_effects(model, dictionary, is_active, LOGIT_EFFECTS)
    neighbours = weights.find_neighbours(dictionary, NEIGHBOURS)
    ranked = {"promotes": promoted, "suppresses": suppressed, "neighbours": neighbours}
    arrays = {
        "histogram": collector.histogram,
        "decoder_norms": dictionary.compute_decoder_norms().flatten(0, 1).numpy(),
        **_build_example_arrays("top", collector.top, indices),
        **_build_example_arrays("sampled", collector.sampled, indices),
        **{f"{kind}.{part}": array for kind, pair in ranked.items() for part, array in pair._asdict().items()},
    }
    about = RecordsMetadata(dictionary.compute_fingerprint(), text_name, collector.token_count)
    sequences = [collector.sequences[index] for index in indices.tolist()]
    return Records(dictionary.spec, model.tokens, about, arrays, sequences)


def _build_example_arrays(kind: str, examples: TopExamples, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays of `examples`, with each sequence index replaced by its position in the sorted `indices`."""
    remapped = np.where(examples.sequence < 0, -1, np.searchsorted(indices, examples.sequence)).astype(np.int32)
    return {f"{kind}.sequence": remapped, f"{kind}.position": examples.position, f"{kind}.values": examples.values}
