"""The encoder's result, which links the step's one device synchronization to the part with static shapes."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .patterns import Pattern, SparsePattern

MIN_PADDED_COUNT = 1024
SIZES_PER_OCTAVE = 4  # Padded counts per power of two. Each needs a separate CUDA graph.


def get_padded_count(count: int) -> int:
    """Round `count` up to one of a few static sizes."""
    granularity = 1 << max(0, (count // SIZES_PER_OCTAVE).bit_length() - 1)
    return max(MIN_PADDED_COUNT, math.ceil(count / granularity) * granularity)


class RowStatistics(NamedTuple):
    """Counts of the entries above the cutoff, for TopK. A row is one token in one group."""

    lengths: Tensor  # [groups·tokens], on the device
    total_length: int
    min_length: int
    max_length: int
    is_exhaustive: bool  # True if no cutoff is positive, so that lowering the cutoffs adds no active entry.

    @staticmethod
    def compute_summary(lengths: Tensor, cutoff: Tensor) -> Tensor:
        """Stack the fields after `lengths` into one tensor, for a single copy to the host."""
        return torch.stack([lengths.sum(), *lengths.aminmax(), cutoff.amax() <= 0])


class Candidates(NamedTuple):
    """A set of entries that includes every pre-activation above the cutoff."""

    entry_count: int
    build_pattern: Callable[[], tuple[Pattern, Tensor]]  # Also returns pre-activations. May pad; never synchronizes.
    rows: RowStatistics | None = None  # Set if `counts_rows` is true.
    replay_key: Hashable | None = None  # Equal if `build_pattern` has the same shapes and reads the same addresses.


def wrap_entries(pattern: Pattern, pre: Tensor, cutoff: Tensor, counts_rows: bool) -> Candidates:
    """Create `Candidates` from entries that are already sorted and have no padding."""
    rows = None
    if counts_rows:
        if isinstance(pattern, SparsePattern):
            lengths = pattern.row_starts.diff()
        else:
            lengths = (pre > pattern.gather_by_feature(cutoff)).sum(2).flatten()
        rows = RowStatistics(lengths, *RowStatistics.compute_summary(lengths, cutoff).tolist())
    return Candidates(pre.numel(), lambda: (pattern, pre), rows)
