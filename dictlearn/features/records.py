"""The examples and activation rates of all features. Logit effects and neighbours are computed on demand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..model.language_model import LanguageModel
from ..progress import ProgressBar
from ..storage.fingerprints import is_same_dictionary
from ..storage.outputs import lock_file
from . import weights
from .columns import split_columns
from .examples import TOKENS_AFTER, TOKENS_BEFORE, CollectedExamples
from .ids import Feature, FeatureLike
from .neighbours import find_neighbours
from .record import Example, LogitEffect, LogitEffects, Neighbour, Record
from .record_files import RecordsMetadata, read_examples, read_metadata, require_records_path, write_examples

if TYPE_CHECKING:
    from pandas import DataFrame

LOGIT_EFFECT_COUNT = 8
BLOCK_SIZE = 4096  # features whose logit effects are computed together


class Records:
    """The records of every feature of a dictionary. `records[block, index]` returns one feature's `Record`.

    The parameter `column` is a flat index into [layers·features].
    """

    def __init__(
        self, model: LanguageModel, dictionary: Dictionary, about: RecordsMetadata, collected: CollectedExamples
    ) -> None:
        self.model, self.dictionary, self.spec = model, dictionary, dictionary.spec
        self.about, self.collected = about, collected

    @classmethod
    def load(cls, path: Path, model: LanguageModel, dictionary: Dictionary) -> Records:
        """Read a file that `save` wrote. Raise UserError if its fingerprint is not that of `dictionary`."""
        about = read_metadata(path)
        if not is_same_dictionary(about.dictionary, dictionary.compute_fingerprint()):
            raise UserError(f"{path} contains the records of another dictionary, with fingerprint {about.dictionary}")
        return cls(model, dictionary, about, read_examples(path))

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, which includes the examples' source text.

        An existing file at `path` is overwritten only if it is a records file.
        """
        require_records_path(path := Path(path).expanduser())
        with lock_file(path):
            write_examples(path, self.about, self.collected)

    @property
    def feature_count(self) -> int:
        return len(self.collected.histogram)

    def __repr__(self) -> str:
        return f"Records({self.feature_count:,} features, from {self.about.tokens:,} tokens of {self.about.text})"

    def count_activations(self, columns: int | slice = slice(None)) -> np.ndarray:
        """Return the number of tokens on which each of `columns` is active."""
        return self.collected.histogram[columns].sum(-1)

    def get_rates(self, columns: int | slice = slice(None)) -> np.ndarray:
        return self.count_activations(columns) / max(1, self.about.tokens)

    def get_peaks(self, columns: int | slice = slice(None)) -> np.ndarray:
        """Return the highest activation of each of `columns`, or 0 if it was never active."""
        return self.collected.examples["top"].scores[columns].max(-1)

    def get_examples(self, kind: str, column: int) -> list[Example]:
        """Return a feature's unique examples, in descending order of activation. `kind` is "top" or "sampled"."""
        slots, examples = self.collected.examples[kind], []
        for index, position, window in zip(*(array[column].tolist() for array in slots[1:])):
            if index < 0:
                continue
            ids, text, ends = self.collected.sequences[index]
            start, stop = max(0, position - TOKENS_BEFORE), min(len(ids), position + TOKENS_AFTER + 1)
            pieces = [
                text[left:right] for left, right in pairwise([ends[start - 1] if start else 0, *ends[start:stop]])
            ]
            token = pieces[position - start] or self.model.tokens.get_token_labels([ids[position]])[0]
            values = window[start - position + TOKENS_BEFORE : stop - position + TOKENS_BEFORE]
            examples.append(Example(window[TOKENS_BEFORE], token, position, pieces, values, text, ids))
        unique = {(example.text, example.token): example for example in sorted(examples)}
        return sorted(unique.values(), key=lambda example: -example.activation)

    def get_top_tokens(self, column: int) -> list[str]:
        """Return the unique tokens on which a feature is active in its top examples."""
        return list(dict.fromkeys(example.token for example in self.get_examples("top", column)))

    @cached_property
    def _logit_tables(self) -> list[Tensor | None]:
        """Each model's map from a decoder vector to its effects on the logits; None outside the residual stream."""
        unembeddings = [self.model.get_model(index).unembedding for index in range(1 + self.spec.writes[-1].model)]
        return [
            unembedding.compute_logit_effects(self.model.tokens.vocabulary_size).to(self.dictionary.b_enc.device)
            if self.spec.d_out == len(unembedding.norm.gain)
            else None
            for unembedding in unembeddings
        ]

    def compute_logit_effects(self, layer: int, indices: Sequence[int]) -> list[list[LogitEffects]]:
        """Return the largest direct effects of features of one layer, by feature and then by model.

        A feature that was never active has none.
        """
        group = self.spec.feature_layers.index(layer)
        results = {index: [LogitEffects([], []) for _ in self._logit_tables] for index in indices}
        active = [index for index in indices if self.get_peaks(group * self.spec.features + index)]
        for model_index, table in enumerate(self._logit_tables):
            if active and table is not None:
                vectors = weights.sum_decoder_vectors(self.dictionary, group, active, model_index)
                ranked = weights.compute_top_scores(vectors, table, LOGIT_EFFECT_COUNT, include_smallest=True)
                for index, *effects in zip(active, *(map(self._label_effects, *result) for result in ranked)):
                    results[index][model_index] = LogitEffects(*effects)
        return [results[index] for index in indices]

    def _label_effects(self, values: np.ndarray, ids: np.ndarray) -> list[LogitEffect]:
        return [*map(LogitEffect, self.model.tokens.get_token_labels(ids.tolist()), ids.tolist(), values.tolist())]

    def iterate_logit_effects(self) -> Iterator[list[LogitEffects]]:
        """Yield the logit effects of every feature, in the order of the columns."""
        for layer in self.spec.feature_layers:
            for start in range(0, self.spec.features, BLOCK_SIZE):
                yield from self.compute_logit_effects(layer, range(self.spec.features)[start : start + BLOCK_SIZE])

    def __getitem__(self, identifier: FeatureLike) -> Record:
        feature = Feature.parse(self.spec, identifier)
        column = feature.to_flat_index(self.spec)
        (promotes, suppresses), *other_effects = self.compute_logit_effects(feature.layer, [feature.index])[0]
        nearest = find_neighbours(self.dictionary, feature.get_group_index(self.spec), [feature.index])
        return Record(
            feature=feature,
            rate=float(self.get_rates(column)),
            tokens=self.about.tokens,
            text=self.about.text,
            examples=self.get_examples("top", column),
            sampled=self.get_examples("sampled", column),
            promotes=promotes,
            suppresses=suppresses,
            neighbours=[
                Neighbour(Feature.from_flat_index(self.spec, other), cosine, self.get_top_tokens(other))
                for other, cosine in zip(nearest.indices[0], nearest.values[0].tolist())
            ],
            second_model=next(iter(other_effects), None),
        )

    def table(self) -> DataFrame:
        """Return one row per feature: layer, feature, rate, peak activation, top tokens and promoted tokens."""
        from pandas import DataFrame

        layers, indices = split_columns(self.spec, np.arange(self.feature_count))
        all_effects = ProgressBar("Describing features", self.iterate_logit_effects(), total=self.feature_count)
        fires_on = []
        promotes: dict[str, list] = {name: [] for name in ["promotes", "second_promotes"][: len(self._logit_tables)]}
        for column, by_model in enumerate(all_effects):
            fires_on.append(self.get_top_tokens(column))
            for tokens, effects in zip(promotes.values(), by_model):
                tokens.append([effect.token for effect in effects.promotes[:3]])
        columns = {"layer": layers, "feature": indices, "rate": self.get_rates(), "peak": self.get_peaks()}
        return DataFrame(columns | {"fires_on": fires_on} | promotes)
