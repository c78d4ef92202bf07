"""The Triton back end.

Launch settings are fixed rather than autotuned: tuning would run the in-place kernels more than once.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from ..adam import AdamUpdate
from ..candidates import Candidates, RowStatistics, get_padded_count
from ..connectivity import LayerConnectivity
from ..interface import BackwardOutput
from ..patterns import PADDING_PREACTIVATION, Shape, SparsePattern
from . import backward, decode, encode, rounding, segments


def _sort_candidates(buffers: encode.CandidateBuffers, shape: Shape, padded_count: int) -> tuple[SparsePattern, Tensor]:
    is_candidate = torch.arange(padded_count, device=buffers.flat.device) < buffers.counts[0]
    flat, order = torch.where(is_candidate, buffers.flat[:padded_count], math.prod(shape)).sort()
    pre = torch.where(is_candidate, buffers.pre.index_select(0, order), PADDING_PREACTIVATION)
    return SparsePattern.from_flat(shape, flat.long()), pre


class TritonBackend:
    """Implements `Backend`. The candidate buffers persist across calls, so that a CUDA graph can read them."""

    def __init__(self, dtype: torch.dtype = torch.float32, capacity: int = 1 << 16) -> None:
        self.dtype = dtype
        self.capacity = capacity  # Of the buffers, in entries. It grows on overflow.
        self._buffers: encode.CandidateBuffers | None = None
        self._buffer_key: tuple[Shape, int] | None = None

    def _get_buffers(self, shape: Shape, device: torch.device) -> encode.CandidateBuffers:
        if self._buffers is None or self._buffer_key != (shape, self.capacity):
            self._buffers = encode.allocate_buffers(shape, self.capacity, device)
            self._buffer_key = shape, self.capacity
        return self._buffers

    def find_candidates(
        self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor, limit: int, counts_rows: bool
    ) -> Candidates | None:
        x, weight, shape = x.to(self.dtype), weight.to(self.dtype), (len(x), x.shape[1], weight.shape[1])
        while True:
            buffers = self._get_buffers(shape, x.device)
            encode.write_candidates(x, weight, bias, cutoff, buffers, counts_rows)
            summary = RowStatistics.compute_summary(buffers.counts[1:], cutoff) if counts_rows else buffers.counts[:1]
            count, *row_summary = summary.tolist()  # The step's only device synchronization.
            if count > limit:
                return None
            if (padded_count := get_padded_count(count)) <= self.capacity:
                break
            self.capacity = 2 * padded_count
        rows = RowStatistics(buffers.counts[1:], count, *row_summary) if counts_rows else None
        replay_key = shape, padded_count, *(buffer.data_ptr() for buffer in buffers)
        return Candidates(count, partial(_sort_candidates, buffers, shape, padded_count), rows, replay_key)

    decode = staticmethod(decode.decode)
    sum_segments = staticmethod(segments.sum_segments)
    scale_rows = staticmethod(rounding.scale_rows)

    def backward(
        self,
        pattern: SparsePattern,
        values: Tensor,
        upstream: Tensor,
        weight: Tensor,
        connectivity: LayerConnectivity,
        decay: Tensor,
        adam: AdamUpdate | None,
        dots: bool,
    ) -> BackwardOutput:
        return backward.backward(pattern, values, upstream.to(self.dtype), weight, connectivity, decay, adam, dots)
