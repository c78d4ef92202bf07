"""Labelled features, spooled to a temporary file that the statistics stream over."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dictlearn.storage.spools import Spool

from .behaviours import Labels
from .variables import get_label_values

CHUNK_TOKENS = 32_768


class FeatureChunk(NamedTuple):
    """Whole passages, with one row per token. Masked tokens have no labels and no activations."""

    labels: Labels
    acts: sparse.csr_array  # [tokens, columns]
    document: np.ndarray  # Each token's passage index, ascending from 0.
    pieces: np.ndarray  # Each token's text.

    @property
    def source(self) -> np.ndarray:
        """Each token's source document. Masked tokens have none, so use this on the result of `filter_by_label`."""
        return self.labels["source"].astype(int)

    def filter_by_label(self, label: str, columns: np.ndarray | None = None) -> FeatureChunk:
        """Return the tokens at which `label` is not NaN, with only the feature columns `columns` (default: all)."""
        rows = np.flatnonzero(~np.isnan(get_label_values(self.labels, label)))
        return FeatureChunk(
            labels={name: values[rows] for name, values in self.labels.items()},
            acts=self.acts[rows] if columns is None else self.acts[:, columns][rows],
            document=self.document[rows],
            pieces=self.pieces[rows],
        )


def count_activations(chunks: Iterable[FeatureChunk], label: str, column_count: int) -> np.ndarray:
    """Count the nonzero activations of each column on the tokens that have `label`. Return [column_count]."""
    return sum(
        (np.bincount(chunk.filter_by_label(label).acts.indices, minlength=column_count) for chunk in chunks),
        np.zeros(column_count),
    )


def concatenate_chunks(chunks: Sequence[FeatureChunk]) -> FeatureChunk:
    offsets = np.cumsum([0] + [chunk.document[-1] + 1 for chunk in chunks])
    return FeatureChunk(
        labels={name: np.concatenate([chunk.labels[name] for chunk in chunks]) for name in chunks[0].labels},
        acts=sparse.vstack([chunk.acts for chunk in chunks], "csr"),
        document=np.concatenate([chunk.document + offset for chunk, offset in zip(chunks, offsets)]),
        pieces=np.concatenate([chunk.pieces for chunk in chunks]),
    )


class ChunkSpool(Spool[FeatureChunk]):
    """Merges `parts` into chunks of about `CHUNK_TOKENS` tokens."""

    def __init__(self, parts: Iterable[FeatureChunk]) -> None:
        super().__init__()
        self.token_count, self.document_count = 0, 0
        pending: list[FeatureChunk] = []
        for part in parts:
            # The last part is always merged into a chunk, so that no chunk has too few documents to shuffle.
            if sum(len(queued.document) for queued in pending) >= 1.5 * CHUNK_TOKENS:
                write_count = 2 * len(pending) // 3
                self._write_chunk(pending[:write_count])
                pending = pending[write_count:]
            pending.append(part)
        if pending:
            self._write_chunk(pending)

    def _write_chunk(self, parts: list[FeatureChunk]) -> None:
        chunk = concatenate_chunks(parts)
        self.append(chunk)
        self.token_count += len(chunk.document)
        self.document_count += int(chunk.document[-1]) + 1
