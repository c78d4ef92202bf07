"""Run the model and the encoder over documents of any length, a bounded number of tokens at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..dictionary.module import Dictionary
from ..features.activations import compute_activations
from ..features.columns import split_columns
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence
from ..progress import ProgressBar
from .chunks import DOCUMENT_SCHEMA, TOKEN_SCHEMA, ActivationChunk
from .sources import SourceDocument

CHUNK_TOKENS = 1 << 14


class Window(NamedTuple):
    """A part of a document that fits in the dictionary's context."""

    document: int
    sequence: TokenizedSequence
    position_offset: int  # Adding it to a position in `sequence` gives the position in the document.
    char_offset: int


def _split_document(model: LanguageModel, index: int, sequence: TokenizedSequence, context: int) -> Iterator[Window]:
    position_offset = model.tokens.vocabulary.count_prefix(sequence.ids) - len(model.tokens.bos_ids)
    char_offset = 0
    for window in model.tokens.split_windows(sequence, context):
        yield Window(index, window, position_offset, char_offset)
        position_offset += context - len(model.tokens.bos_ids)
        char_offset += len(window.text)


def _encode_windows(model: LanguageModel, dictionary: Dictionary, windows: list[Window]) -> tuple[pa.Table, np.ndarray]:
    """Return the rows of the nonzero activations, and the document of each unmasked token."""
    if not windows:
        return TOKEN_SCHEMA.empty_table(), np.empty(0, int)
    sequences = [window.sequence for window in windows]
    encoded = compute_activations(model, dictionary, sequences, None)
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    offsets = np.array([(window.document, window.position_offset, window.char_offset) for window in windows])
    documents, position_offsets, char_offsets = np.repeat(offsets, lengths, 0).T
    positions = np.arange(len(documents)) - np.repeat(lengths.cumsum() - lengths, lengths) + position_offsets
    starts = np.fromiter(chain.from_iterable([0, *sequence.ends[:-1]] for sequence in sequences), int) + char_offsets
    ends = np.fromiter(chain.from_iterable(sequence.ends for sequence in sequences), int) + char_offsets
    pieces = [piece for sequence in sequences for piece in sequence.pieces]
    tokens = pa.table([documents, positions, starts, ends, pieces], schema=pa.schema([*TOKEN_SCHEMA][:5]))
    rows = tokens.take(np.repeat(np.arange(len(tokens)), np.diff(encoded.matrix.indptr)))
    columns = [*rows.columns, *split_columns(dictionary.spec, encoded.matrix.indices), encoded.matrix.data]
    return pa.table(columns, schema=TOKEN_SCHEMA), documents[~encoded.masked]


def encode_documents(
    model: LanguageModel, dictionary: Dictionary, documents: Iterable[SourceDocument], token_count: int | None = None
) -> Iterator[ActivationChunk]:
    """Yield the activations of `documents` by token. `token_count` is the total for the progress bar, if known."""
    context = min(dictionary.spec.context, model.max_context)
    windows: list[Window] = []
    finished: list[dict] = []
    unmasked_counts: Counter[int] = Counter()  # by document

    def encode_pending() -> ActivationChunk:
        activations, token_documents = _encode_windows(model, dictionary, windows)
        unmasked_counts.update(token_documents.tolist())
        rows = [row | {"token_count": unmasked_counts.pop(row["document"], 0)} for row in finished]
        progress.update(pending_tokens)
        windows.clear()
        finished.clear()
        return ActivationChunk(activations, pa.Table.from_pylist(rows, DOCUMENT_SCHEMA))

    pending_tokens = 0
    with ProgressBar("Reading documents", total=token_count, unit="tok", unit_scale=True) as progress:
        for index, (source, sequence) in enumerate(documents):
            for window in _split_document(model, index, sequence, context):
                if pending_tokens >= CHUNK_TOKENS:
                    yield encode_pending()
                    pending_tokens = 0
                windows.append(window)
                pending_tokens += len(window.sequence.ids)
            finished.append({"document": index, "source": source, "text": sequence.text})
        yield encode_pending()
