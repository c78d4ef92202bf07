"""The exchange of candidates and their gradients between the layer groups of a crosscoder."""

import math
from collections.abc import Callable, Hashable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from dictlearn_kernels import SparsePattern
from dictlearn_kernels.candidates import get_padded_count

from ..dictionary.shard import DictionaryShard
from ..distributed import DistributedContext, Transfers, Wait
from ..graph_breaks import run_outside_graph

PADDING_INDEX = -1


def get_index_dtype(entry_count: int) -> torch.dtype:
    """Return the dtype in which indices into a matrix of `entry_count` entries are sent."""
    return torch.int32 if entry_count < 2**31 else torch.int64


class CandidateExchange:
    """Sends this rank's candidates to the other layer groups, and sums the gradients that those compute for them.

    A transfer has the exact length of its candidates, and runs between CUDA graphs. The graphs read and write
    persistent buffers, in which the length is padded to one of a few static sizes.
    """

    def __init__(self, shard: DictionaryShard, layer_axis: DistributedContext) -> None:
        self.shard, self.ranks = shard, layer_axis
        self.peer_ranks = [rank for rank in range(layer_axis.world_size) if rank != layer_axis.rank]
        self._buffers: dict[str, Tensor] = {}
        self._counts: list[int] = []  # The entries of each rank in this step.
        self._token_count = 0
        self._received_order = torch.empty(0)  # For each entry of the remote pattern, its index in the buffer.
        self._wait: Wait = lambda: None

    def prepare(self, entry_count: int, token_count: int) -> Hashable:
        """Tell every layer group this rank's `entry_count`, and return a key of the step's shapes and addresses."""
        counts = torch.zeros(self.ranks.world_size, dtype=torch.int64)  # In host memory, so no GPU is waited for.
        counts[self.ranks.rank] = entry_count
        self._counts, self._token_count = self.ranks.all_reduce_sum(counts).tolist(), token_count
        own_size, remote_size = get_padded_count(entry_count), get_padded_count(sum(self._counts) - entry_count)
        index_dtype = get_index_dtype(self._count_entries(self.shard.spec.group_count))
        self.own_indices = self._reserve_buffer("own indices", own_size, index_dtype)
        self.own_values = self._reserve_buffer("own values", own_size)
        self.own_gradients = self._reserve_buffer("own gradients", len(self.peer_ranks) * own_size).view(-1, own_size)
        self.remote_indices = self._reserve_buffer("remote indices", remote_size, index_dtype)
        self.remote_values = self._reserve_buffer("remote values", remote_size + 1)  # The last is for padding.
        return own_size, remote_size, *(buffer.data_ptr() for buffer in self._buffers.values())

    def _reserve_buffer(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size or buffer.dtype != dtype:
            buffer = self._buffers[name] = torch.zeros(2 * size, dtype=dtype, device=self.ranks.device)
        return buffer[:size]

    def _count_entries(self, group_count: int) -> int:
        return group_count * self._token_count * len(self.shard.features)

    def _slice_own(self, *buffers: Tensor) -> Transfers:
        return [(rank, buffer[: self._counts[self.ranks.rank]]) for buffer in buffers for rank in self.peer_ranks]

    def _slice_remote(self, *buffers: Tensor) -> Transfers:
        stops = accumulate(self._counts[rank] for rank in self.peer_ranks)
        blocks = [(rank, slice(stop - self._counts[rank], stop)) for rank, stop in zip(self.peer_ranks, stops)]
        return [(rank, buffer[block]) for buffer in buffers for rank, block in blocks]

    def _transfer_candidates(self) -> None:
        sends = self._slice_own(self.own_indices, self.own_values)
        self._wait = self.ranks.exchange_async(sends, self._slice_remote(self.remote_indices, self.remote_values))

    def _transfer_gradients(self) -> None:
        count = self._counts[self.ranks.rank]
        receives = list(zip(self.peer_ranks, self.own_gradients[:, :count]))
        self._wait = self.ranks.exchange_async(self._slice_remote(self.remote_values), receives)

    def _finish_transfer(self) -> None:
        run_outside_graph(lambda: self._wait())  # Each replay starts a new transfer.

    def start_candidates(self, pattern: SparsePattern, acts: Tensor) -> Callable[[], tuple[SparsePattern, Tensor]]:
        """Start sending this rank's entries. The result waits for those of `shard.remote_groups`, and their values."""
        shard, length = self.shard, min(len(acts), len(self.own_values))
        # Indices count the groups in rank order, so the concatenation of the ranks' entries is sorted.
        first_index = self._count_entries(sum(map(len, shard.partition[: shard.layer_group])))
        flat, own_count = pattern.flat_indices[:length], math.prod(pattern.shape)
        self.own_indices.fill_(PADDING_INDEX)[:length] = torch.where(
            flat < own_count, flat + first_index, PADDING_INDEX
        )
        self.own_values[:length] = acts[:length]
        self.remote_indices.fill_(PADDING_INDEX)
        run_outside_graph(self._transfer_candidates)

        def receive_candidates() -> tuple[SparsePattern, Tensor]:
            self._finish_transfer()
            indices, shape = self.remote_indices.long(), (len(shard.remote_groups), *pattern.shape[1:])
            order = (indices != PADDING_INDEX).nonzero_static(size=len(indices), fill_value=len(indices)).squeeze(1)
            indices = torch.where(indices >= first_index, indices - own_count, indices)
            flat = pad(indices, (0, 1), value=math.prod(shape)).index_select(0, order)
            self._received_order = order
            self.remote_values[-1:].zero_()
            return SparsePattern.from_flat(shape, flat), self.remote_values.index_select(0, order)

        return receive_candidates

    def start_gradients(self, remote_gradients: Tensor) -> Callable[[Tensor], Tensor]:
        """Start returning a gradient for each remote entry. The result adds those received to this rank's, in place."""
        self.remote_values.zero_().scatter_(0, self._received_order, remote_gradients)
        self.own_gradients.zero_()
        run_outside_graph(self._transfer_gradients)

        def add_gradients(gradients: Tensor) -> Tensor:
            self._finish_transfer()
            length = min(len(gradients), self.own_gradients.shape[1])
            gradients[:length] += self.own_gradients[:, :length].sum(0)
            return gradients

        return add_gradients
