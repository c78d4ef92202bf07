"""Stochastic rounding to bfloat16, so that updates below one unit in the last place (ULP) still accumulate.

The noise is a hash of a key, the global indices of the matrix and the feature, and the column. Every back end computes
the same hash, so results do not depend on the sharding. A weight and its two moments share the 32 bits:
each is unbiased, but they are not independent.
"""

from typing import NamedTuple

import torch
from torch import Tensor

KEY_RANGE = 1 << 24  # float32 represents every integer in this range exactly.
MULTIPLIERS = 0x21F0AAAD, 0x735A2D97  # From a 32-bit integer hash by Chris Wellons.
WEIGHT_SHIFT, MEAN_SHIFT, SQUARE_SHIFT = 16, 8, 0  # Offsets of 16 noise bits. Tied weights use MEAN_SHIFT.


class RoundingSeed(NamedTuple):
    """The seed of one tensor's rounding noise in one step."""

    key: Tensor  # float32 scalar on the device: an integer below KEY_RANGE that is new for each step and tensor.
    first_feature: int = 0  # Global index of this rank's first feature.
    matrix_ids: Tensor | None = None  # int32 [matrices]: the global index of each of this rank's matrices.

    def get_matrix_ids(self, matrix_count: int) -> Tensor:
        """Return `matrix_ids`, which by default are the local indices."""
        if self.matrix_ids is None:
            return torch.arange(matrix_count, dtype=torch.int32, device=self.key.device)
        return self.matrix_ids


def _hash_bits(bits: Tensor) -> Tensor:
    """Hash int32 values as unsigned integers: products wrap, and shifts are masked."""
    bits = (bits ^ (bits >> 16) & 0xFFFF) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * MULTIPLIERS[1]
    return bits ^ (bits >> 15) & 0x1FFFF


def draw_noise(rounding: RoundingSeed, matrix_index: int, matrix: Tensor) -> Tensor:
    """Return int32 noise for `matrix`, [features, width], which is at `matrix_index` in its stacked weight."""
    features, columns = (torch.arange(size, dtype=torch.int32, device=matrix.device) for size in matrix.shape)
    matrix_id = matrix_index if rounding.matrix_ids is None else rounding.matrix_ids[matrix_index]
    matrix_hash = _hash_bits(_hash_bits(rounding.key.int()) + matrix_id)
    return _hash_bits(_hash_bits(matrix_hash + rounding.first_feature + features)[:, None] + columns)


def store_rounded(out: Tensor, values: Tensor, noise: Tensor, shift: int) -> None:
    """Write float32 `values` to the bfloat16 `out`, rounding away from zero with the probability that is unbiased."""
    bits = values.contiguous().view(torch.int32) + ((noise >> shift) & 0xFFFF)
    out.view(torch.int16).copy_(bits >> 16)
