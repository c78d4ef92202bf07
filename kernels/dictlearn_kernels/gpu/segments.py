"""Sums over segments in a fixed order. Atomic additions would round differently on every run."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch_kernel

SETTINGS = {"BLOCK_SEGMENTS": 4, "BLOCK_ENTRIES": 128, "num_warps": 2}


@triton.jit
def segment_sum_kernel(
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    segment_count: int,
    BLOCK_SEGMENTS: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    segments = tl.program_id(0) * BLOCK_SEGMENTS + tl.arange(0, BLOCK_SEGMENTS)
    segment_mask = segments < segment_count
    starts = tl.load(starts_ptr + segments, segment_mask, 0).to(tl.int32)
    stops = tl.load(starts_ptr + segments + 1, segment_mask, 0).to(tl.int32)
    totals = tl.zeros((BLOCK_SEGMENTS, BLOCK_ENTRIES), tl.float32)
    for offset in range(0, tl.max(stops - starts), BLOCK_ENTRIES):
        entries = starts[:, None] + offset + tl.arange(0, BLOCK_ENTRIES)[None, :]
        mask = entries < stops[:, None]
        totals += tl.load(values_ptr + tl.load(order_ptr + entries, mask, 0), mask, 0.0)
    tl.store(out_ptr + segments, tl.sum(totals, 1), segment_mask)


def sum_segments(values: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Launch `segment_sum_kernel`. See `patterns.sum_segments`."""
    out = values.new_empty(len(starts) - 1)
    grid = (triton.cdiv(len(out), SETTINGS["BLOCK_SEGMENTS"]),)
    launch_kernel(segment_sum_kernel, grid, starts, order, values.contiguous(), out, len(out), **SETTINGS)
    return out
