"""The sources of edges, and the vectors that they add to the residual stream."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .frozen import StreamGradient

BIAS, EMBEDDING, ERROR, FEATURE = range(4)
KIND_NAMES = "bias", "embedding", "error", "feature"
MAX_PADDING = 256  # The maximum number of padding vectors in a chunk, whose positions are padded to equal counts.


class EdgeSources(NamedTuple):
    """Source attributes, each [sources]. Entry 0 represents all biases, and the rest are sorted by position."""

    kind: Tensor
    layer: Tensor
    position: Tensor
    index: Tensor  # type: ignore[assignment]  # A feature index, a token id or an error's slot.
    activation: Tensor

    @classmethod
    def from_fields(
        cls, kind: int, layer: Tensor | int, position: Tensor, index: Tensor | int, activation: Tensor | float
    ) -> EdgeSources:
        """Build sources of one `kind` by broadcasting the fields against each other."""
        fields = kind, layer, position, index, activation
        return cls(*torch.broadcast_tensors(*(torch.as_tensor(field, device=position.device) for field in fields)))

    @classmethod
    def concatenate(cls, parts: list[EdgeSources]) -> EdgeSources:
        """Concatenate `parts` and stably sort them by position."""
        combined = cls(*map(torch.cat, zip(*parts)))
        return combined.take(combined.position.argsort(stable=True))

    def take(self, indices: Tensor) -> EdgeSources:
        return EdgeSources(*(field[indices] for field in self))

    def count_before(self, position: int) -> int:
        """Return the number of sources before `position`."""
        return int(torch.searchsorted(self.position, position))


def _split_positions(counts: list[int]) -> Iterator[slice]:
    """Yield ranges of positions with similar source `counts`.

    Without this split, one token with many active features would set the padded size for all positions.
    """
    start, max_count, total = 0, 0, 0
    for position, count in enumerate(counts):
        max_count, total = max(max_count, count), total + count
        if max_count * (position + 1 - start) - total > MAX_PADDING:
            yield slice(start, position)
            start, max_count, total = position, count, count
    yield slice(start, len(counts))


def count_padded_vectors(positions: Tensor, length: int) -> int:
    """Return the number of vectors in the `SourceVectors` of sources at `positions`, in a prompt of `length` tokens."""
    counts = positions.bincount(minlength=length).tolist()
    return sum(len(counts[chunk]) * (1 + max(counts[chunk])) for chunk in _split_positions(counts))


class SourceVectors:
    """The vectors that sources add at one site, grouped by position so that edges take a few batched matmuls."""

    def __init__(
        self, indices: Tensor, positions: Tensor, get_vectors: Callable[[Tensor], Tensor], constant: Tensor
    ) -> None:
        """Pad the vectors into chunks of positions.

        Args:
            indices: The source indices, sorted by position.
            positions: The position of each of those sources.
            get_vectors: Maps a subset of `indices` to their vectors, [sources, d_model].
            constant: The bias vectors, [positions, d_model], whose edges go to source 0.
        """
        # Each chunk has the vectors, [positions, slots, d_model], and their source indices, [positions, slots].
        self.chunks: list[tuple[Tensor, Tensor]] = []
        slots = 1 + torch.arange(len(positions), device=positions.device) - torch.searchsorted(positions, positions)
        for chunk in _split_positions(positions.bincount(minlength=len(constant)).tolist()):
            span = slice(*torch.searchsorted(positions, positions.new_tensor([chunk.start, chunk.stop])).tolist())
            start, biases = chunk.start, constant[chunk]
            shape = len(biases), 1 + max(slots[span].tolist(), default=0)
            padded, sources = biases.new_zeros(*shape, biases.shape[1]), indices.new_zeros(shape)
            padded[:, 0] = biases
            padded[positions[span] - start, slots[span]] = get_vectors(indices[span])
            sources[positions[span] - start, slots[span]] = indices[span]
            self.chunks.append((padded, sources))

    def add_edges(self, gradient: StreamGradient, length: int, edges: Tensor) -> None:
        """Add the edges from these sources to `edges`, [sources before `length`, targets], in place."""
        remaining = gradient.to_dense(length)
        for padded, sources in self.chunks:
            if not len(remaining):
                break
            rows, remaining = remaining[: len(padded)], remaining[len(padded) :]
            products = torch.bmm(padded[: len(rows)], rows.mT)
            edges.index_add_(0, sources[: len(rows)].flatten(), products.flatten(0, 1))
