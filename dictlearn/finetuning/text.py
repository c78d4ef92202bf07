"""Read the text of a fine-tune as batches of token sequences, without any held-out document."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from ..activations.forward_batches import ForwardBatches, build_forward_batches
from ..activations.model_source import ModelSource
from ..activations.sources import Layout
from ..config.parser import parse_config
from ..config.schema import Config
from ..dictionary.loading import get_training_corpora
from ..dictionary.serialization import read_spec
from ..dictionary.spec import DictionarySpec
from ..distributed import DistributedContext
from ..errors import UserError
from ..model.language_model import PADDING_ID, LanguageModel
from ..model.token_origin import verify_token_ids
from ..text.corpus import MIN_DOCUMENTS_TO_HOLD_OUT, Corpus, resolve_revision
from ..text.documents import MaskedTokenIds
from ..text.provenance import TrainingCorpusInfo
from ..training.warm_start import find_unread_position

BATCH_TOKENS = 512  # Padding included. A batch has at least one sequence.
CALIBRATION_TOKENS = 8192


class FinetuningText(NamedTuple):
    calibration: ForwardBatches  # The L0 is measured on these, and no gradient is computed.
    training: ForwardBatches
    corpora: tuple[TrainingCorpusInfo, ...]  # The dictionary's training corpora, with this one last.


def iterate_shuffled_batches(batches: ForwardBatches) -> Iterator[list[MaskedTokenIds]]:
    """Yield the sequences of each batch. `batches` is sorted by length, so they are yielded in a random order."""
    bounds = np.cumsum([0, *(row_count * length for row_count, length in batches.shapes)])
    for index in np.random.default_rng(0).permutation(len(batches.shapes)):
        span = slice(bounds[index], bounds[index + 1])
        ids, positions = (array[span].reshape(batches.shapes[index]) for array in batches[:2])
        yield [
            MaskedTokenIds(row[is_token].tolist(), is_counted[is_token].tolist())
            for row, is_token, is_counted in zip(ids, ids != PADDING_ID, positions >= 0)
        ]


def open_training_corpus(
    directory: Path, text: str | None, column: str | None, token_count: int
) -> tuple[Corpus, Config]:
    """Open `text`, by default the last corpus of the dictionary in `directory`. Also return the settings to read it."""
    corpora = get_training_corpora(directory)
    if any(corpus.holds_out is None for corpus in corpora):
        raise UserError(f"{directory} was trained in format version 1, which does not record its held-out text")
    if not text and not corpora:
        raise UserError(f"{directory} records no corpus; pass one with --text")
    if not text and corpora[-1].is_source_missing:
        raise UserError(f"the dictionary's corpus {corpora[-1].data.source} does not exist; pass a source with --text")
    data = {"source": text, "context": read_spec(directory).context} if text else corpora[-1].settings
    settings = {f"data.{key}": value for key, value in data.items()} | ({"data.column": column} if column else {})
    config = parse_config(settings | {"dictionary.start": str(directory), "train.tokens": token_count})
    config = config.override({"data.revision": resolve_revision(config.data.source, config.data.revision)})
    corpus = TrainingCorpusInfo(asdict(config.data)).open_source()
    # Such a corpus is read entirely, and might contain documents that the dictionary's training held out.
    if not corpus.choose_split().is_enabled and (text or corpora[-1].holds_out):
        raise UserError(
            f"{corpus.name} has no held-out split; expected at least {MIN_DOCUMENTS_TO_HOLD_OUT} documents, "
            "not all of them held out"
        )
    return corpus, config


def read_text(model: LanguageModel, spec: DictionarySpec, corpus: Corpus, config: Config) -> FinetuningText:
    """Read train.tokens tokens of `corpus`, from the position at which the training of dictionary.start stopped."""
    assert config.dictionary.start
    verify_token_ids(corpus, model)
    ranks, layout = DistributedContext(device=model.device), Layout(spec.reads, spec.writes, spec.d_in, spec.d_out)
    with closing(ModelSource(model, corpus, layout, config, ranks, Event(), None)) as source:
        unread_position = find_unread_position(config, source)
        position = source.stream.parse_position(unread_position)
        calibration, position = source.stream.read_training(position, CALIBRATION_TOKENS, is_last=False)
        training, position = source.stream.read_training(position, config.train.tokens, is_last=True)
    (current,) = source.layout.corpora
    recorded = get_training_corpora(Path(config.dictionary.start))
    earlier = [info for info in recorded if info._replace(positions=None) != current]
    return FinetuningText(
        build_forward_batches(calibration, ranks, BATCH_TOKENS, None),
        build_forward_batches(training, ranks, BATCH_TOKENS, None),
        (*earlier, current.with_position(source.position_key, position)),
    )
