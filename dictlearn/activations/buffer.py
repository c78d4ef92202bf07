"""A bounded buffer that shuffles tokens, and whose state can be restored exactly.

Each chunk is a function of the source's position alone, and its permutation of the seed and the chunk index. So the
state is a few integers, and restoring it costs one chunk read. The permutation covers the tokens of all ranks, so
the batches are the same for any world size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.schema import Config
from ..errors import UserError
from ..mesh import LayerPartition, Mesh
from .outliers import find_outliers
from .sources import ActivationChunk, ActivationSource, Batch, restore_activations


class BufferState(NamedTuple):
    """The buffer's state. Checkpoints store it as a list, so the field order is fixed."""

    source: Sequence[Any] = ()  # The source's position at the start of the current chunk.
    chunk_index: int = 0
    batch_index: int = 0  # Within the current chunk.
    sink_count: int = 0  # Attention sinks masked in earlier chunks.
    outlier_count: int = 0  # Outliers excluded from earlier chunks.


def _split_layers(stack: Tensor, partition: LayerPartition) -> list[Tensor]:
    """Split `stack`, [sites, ...], into the sites of each layer group."""
    return [torch.stack([stack[site] for site in sites]) for sites in partition] or [stack]


class ShardedActivationChunk:
    """A chunk that is sharded across ranks, addressed by global token indices.

    Attributes:
        usable_indices: Indices of the tokens to train on: neither outliers nor held out.
        outlier_indices: Indices of the tokens that are too large to train on.
    """

    def __init__(self, chunk: ActivationChunk, mesh: Mesh) -> None:
        self.local, self.mesh, ranks = chunk, mesh, mesh.world
        counts, sink_counts = zip(*ranks.all_gather_object((chunk.token_count, chunk.sink_count)))
        self.bounds = list(accumulate(counts, initial=0))
        self.token_count, self.sink_count = self.bounds[-1], sum(sink_counts)
        centres = chunk.centre.tensors if chunk.centre else ()
        self._centres = [_split_layers(stack, mesh.partition)[mesh.layer_axis.rank] for stack in centres]
        is_usable = np.ones(self.token_count, bool)
        if self.token_count:
            is_usable &= ~find_outliers(chunk, self.bounds, lambda indices: self._start_gather(indices, ())(), ranks)
        self.outlier_indices = np.flatnonzero(~is_usable)
        is_usable[list(chunk.held_out_indices)] = False
        self.usable_indices = np.flatnonzero(is_usable)

    def _start_gather(self, indices: np.ndarray, partition: LayerPartition) -> Callable[[], Batch]:
        """Start gathering the tokens at `indices`, in ascending order and as stored. Each rank gets its own layers."""
        indices, ranks = np.sort(indices), self.mesh.world
        splits = np.searchsorted(indices, self.bounds).tolist()
        local_indices = indices[splits[ranks.rank] : splits[ranks.rank + 1]] - self.bounds[ranks.rank]
        local_rows = self.local.select_tokens(local_indices)
        if ranks.world_size == 1:
            return lambda: local_rows
        shard_count = ranks.world_size // (len(partition) or 1)
        sends, receives, outputs = [], [], []
        for stack in local_rows.tensors:  # Tokens are the first dimension of a transfer, so that they concatenate.
            parts = [rows.transpose(0, 1).contiguous() for rows in _split_layers(stack, partition)]
            outputs.append(stack.new_empty(len(indices), *parts[ranks.rank // shard_count].shape[1:]))
            sends += [(rank, parts[rank // shard_count]) for rank in range(ranks.world_size)]
            receives += [(rank, outputs[-1][start:stop]) for rank, (start, stop) in enumerate(pairwise(splits))]
        wait = ranks.exchange_async(sends, receives)
        return lambda: (wait(), Batch.from_tensors([output.transpose(0, 1) for output in outputs]))[1]

    def start_read(self, indices: np.ndarray) -> Callable[[], Batch]:
        """Start gathering the float32 activations of this rank's layers at `indices`. The result waits for them."""
        wait = self._start_gather(indices, self.mesh.partition)
        return lambda: restore_activations(wait(), self._centres)

    def read_batches(self, indices: np.ndarray, batch_size: int) -> Iterator[Batch]:
        for offset in range(0, len(indices), batch_size):
            yield self.start_read(indices[offset : offset + batch_size])()


class ActivationBuffer:
    """Serves shuffled batches from `source`. `step` is the number of batches served before `position`."""

    def __init__(
        self,
        source: ActivationSource,
        config: Config,
        mesh: Mesh,
        position: BufferState = BufferState(),  # noqa: B008
        step: int = 0,
    ) -> None:
        self.source, self.config, self.mesh, self.position = source, config, mesh, position
        self.unread_position: Sequence[Any] = ()  # The source's position after the last chunk read.
        self._start_step = step - position.batch_index  # Batches served before the current chunk.
        self._chunk: ShardedActivationChunk | None = None
        self._order = np.empty((0, 0), np.int64)  # [batches, tokens]
        self._prefetched: Callable[[], Batch] | None = None

    def get_current_chunk(self) -> ShardedActivationChunk:
        """Return the chunk that contains the next batch, reading it from the source if necessary."""
        while not self._chunk or self.position.batch_index >= len(self._order):
            if self._chunk:
                self._start_step += self.position.batch_index
                next_index = self.position.chunk_index + 1
                self.position = BufferState(self.unread_position, next_index, 0, self.sink_count, self.outlier_count)
                self._chunk = None  # Free the old chunk before the next one is allocated.
            self._load_chunk()
        return self._chunk

    def _load_chunk(self) -> None:
        config, batch_size = self.config, self.config.batch_size
        is_last = self._start_step + config.reuse * config.refill_tokens // batch_size >= config.step_count
        chunk = ShardedActivationChunk(self.source.read_chunk(self.position.source, is_last), self.mesh)
        if chunk.token_count < batch_size:
            raise UserError(
                f"a chunk has {chunk.token_count} tokens, below train.batch_size={batch_size}; raise buffer.tokens"
            )
        rng = np.random.default_rng([config.seed, self.position.chunk_index, 2])
        # Usable tokens are repeated to replace the excluded ones, so that the batch count matches the source's length.
        permutations = (rng.permutation(chunk.usable_indices) for _ in range(config.reuse))
        order = np.concatenate([np.resize(permutation, chunk.token_count) for permutation in permutations])
        self._order = order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)
        self._chunk, self.unread_position = chunk, chunk.local.next_position

    def sample_tokens(self, token_count: int) -> Batch:
        """Return up to `token_count` tokens of the current chunk, without advancing the position."""
        chunk = self.get_current_chunk()
        return chunk.start_read(self._order.ravel()[: min(token_count, len(chunk.usable_indices))])()

    def __next__(self) -> Batch:
        chunk, index = self.get_current_chunk(), self.position.batch_index
        batch = (self._prefetched or chunk.start_read(self._order[index]))()
        # The transfer of the next batch between ranks overlaps with the training step on this one.
        self._prefetched = chunk.start_read(self._order[index + 1]) if index + 1 < len(self._order) else None
        self.position = self.position._replace(batch_index=index + 1)
        return batch

    @property
    def sink_count(self) -> int:
        return self.position.sink_count + (self._chunk.sink_count if self._chunk else 0)

    @property
    def outlier_count(self) -> int:
        return self.position.outlier_count + (len(self._chunk.outlier_indices) if self._chunk else 0)

    def close(self) -> None:
        """Wait for the pending transfer, and release the chunk."""
        if self._prefetched:
            self._prefetched()
        self._chunk = self._prefetched = None
