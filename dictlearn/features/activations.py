"""Sparse feature activations of multiple sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from operator import index as as_integer
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence
from ..progress import ProgressBar
from .columns import split_columns
from .encoding import batch_by_length, encode_batch
from .ids import Feature, FeatureLike

if TYPE_CHECKING:
    from pandas import DataFrame


class Token(NamedTuple):
    """One token and its active features."""

    text: str
    features: dict[Feature, float]  # in descending order of activation; empty for a masked token
    id: int
    position: int  # index in the model input; BOS is 0
    start: int  # character offsets: the token is source_text[start:end]
    end: int
    masked: bool


@dataclass(frozen=True, repr=False)
class Activations:
    """Feature activations, one row per token, BOS included. `activations[i]` lists the tokens of sequence i."""

    spec: DictionarySpec
    sequences: Sequence[TokenizedSequence]
    matrix: sparse.csr_array  # [tokens, layers·features]
    masked: np.ndarray  # [tokens]

    def __repr__(self) -> str:
        return f"Activations({len(self):,} sequences, {len(self.masked):,} tokens, {self.matrix.nnz:,} active)"

    def __len__(self) -> int:
        return len(self.sequences)

    def __iter__(self) -> Iterator[list[Token]]:
        return (self[index] for index in range(len(self)))

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum([0, *(len(sequence.ids) for sequence in self.sequences)])

    def __getitem__(self, index: int) -> list[Token]:
        sequence, first_row = self.sequences[as_integer(index)], self._first_rows[:-1][index]
        bounds = self.matrix.indptr[first_row : first_row + len(sequence.ids) + 1]
        entries = slice(bounds[0], bounds[-1])
        values = self.matrix.data[entries]
        order = np.lexsort((-values, np.repeat(np.arange(len(sequence.ids)), np.diff(bounds))))
        layers, indices = split_columns(self.spec, self.matrix.indices[entries][order])
        active = zip(map(Feature._make, zip(layers.tolist(), indices.tolist())), values[order].tolist())
        rows = zip(sequence.ids, sequence.pieces, sequence.ends, np.diff(bounds).tolist(), self.masked[first_row:].flat)
        return [
            Token(text, dict(islice(active, count)), token_id, position, end - len(text), end, bool(masked))
            for position, (token_id, text, end, count, masked) in enumerate(rows)
        ]

    def of(self, feature: FeatureLike) -> np.ndarray:
        """Return the activation of `feature` on each row of `tokens()`, [tokens]."""
        return self.matrix[:, [Feature.parse(self.spec, feature).to_flat_index(self.spec)]].toarray()[:, 0]

    def tokens(self) -> DataFrame:
        """Return one row per token, with the columns sequence, position, id, text, start, end and masked."""
        from pandas import DataFrame

        lengths = np.diff(self._first_rows)
        texts = list(chain.from_iterable(sequence.pieces for sequence in self.sequences))
        ends = np.fromiter(chain.from_iterable(sequence.ends for sequence in self.sequences), np.int64)
        columns = {
            "sequence": np.repeat(np.arange(len(self)), lengths),
            "position": np.arange(len(ends)) - np.repeat(self._first_rows[:-1], lengths),
            "id": np.fromiter(chain.from_iterable(sequence.ids for sequence in self.sequences), np.int64),
            "text": texts,
            "start": ends - np.fromiter(map(len, texts), np.int64),
            "end": ends,
            "masked": self.masked,
        }
        return DataFrame(columns)

    def table(self) -> DataFrame:
        """Return one row per nonzero activation: sequence, position, text, layer, feature and activation."""
        tokens = self.tokens()[["sequence", "position", "text"]].astype({"text": "category"})
        rows = np.repeat(np.arange(len(tokens)), np.diff(self.matrix.indptr))
        layers, indices = split_columns(self.spec, self.matrix.indices)
        return (
            tokens.take(rows).reset_index(drop=True).assign(layer=layers, feature=indices, activation=self.matrix.data)
        )


def compute_activations(
    model: LanguageModel, dictionary: Dictionary, inputs: Sequence[TokenizedSequence], context: int | None
) -> Activations:
    """Compute the feature activations of `inputs`.

    Args:
        context: Window length in tokens. A longer sequence is split into windows that each begin with BOS. None
            disables splitting.
    """
    tokenizer, spec = model.tokens, dictionary.spec
    windows: list[list[int]] = []
    rows: list[np.ndarray] = []  # output row of each token of each window; −1 for an inserted BOS
    token_count = 0
    for sequence in inputs:
        row_indices = token_count + np.arange(len(sequence.ids))
        token_count += len(row_indices)
        if context is None or len(row_indices) <= context:
            windows.append(sequence.ids)
            rows.append(row_indices)
            continue
        row_indices = row_indices[tokenizer.vocabulary.count_prefix(sequence.ids) :]
        for window in tokenizer.split_windows(sequence, context):
            window_rows, row_indices = np.split(row_indices, [len(window.ids) - len(tokenizer.bos_ids)])
            windows.append(window.ids)
            rows.append(np.r_[np.full(len(tokenizer.bos_ids), -1), window_rows])

    parts = [
        sparse.csr_array((1, spec.group_count * spec.features), dtype=np.float32)
    ]  # row 0, for tokens in no window
    source_rows, masked, next_row = np.zeros(token_count + 1, int), np.ones(token_count + 1, bool), 1
    for batch in ProgressBar("Encoding text", [*batch_by_length([len(ids) for ids in windows])], unit="batch"):
        encoded = encode_batch(model, {"": dictionary}, [windows[index] for index in batch])
        batch_rows = np.concatenate([rows[index] for index in batch])
        parts.append(encoded.to_csr_matrix())
        source_rows[batch_rows], masked[batch_rows] = next_row + np.arange(len(batch_rows)), ~encoded.keep_mask
        next_row += len(batch_rows)
    return Activations(spec, inputs, sparse.vstack(parts, "csr")[source_rows[:token_count]], masked[:token_count])
