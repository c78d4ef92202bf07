"""The stochastic rounding of ../rounding.py in Triton, and the scaling of rows that uses it."""

import triton
import triton.language as tl
from torch import Tensor

from .. import rounding
from .launch import launch_kernel

FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, rounding.MULTIPLIERS)
WEIGHT_SHIFT = tl.constexpr(rounding.WEIGHT_SHIFT)
MEAN_SHIFT = tl.constexpr(rounding.MEAN_SHIFT)
SQUARE_SHIFT = tl.constexpr(rounding.SQUARE_SHIFT)
SCALE_SETTINGS = {"BLOCK_FEATURES": 8, "BLOCK_WIDTH": 128, "num_warps": 2}


@triton.jit
def hash_bits(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 15)


@triton.jit
def draw_noise(key: tl.tensor, matrix: tl.tensor, features: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return uint32 noise, [features, columns]. `features` are global indices, over all ranks."""
    matrix_hash = hash_bits(hash_bits(key.to(tl.int32)) + matrix.to(tl.uint32))
    return hash_bits(hash_bits(matrix_hash + features.to(tl.uint32))[:, None] + columns.to(tl.uint32)[None, :])


@triton.jit
def round_to_pointee(pointer: tl.tensor, values: tl.tensor, noise: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Round float32 `values` to the element type of `pointer`."""
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True) + ((noise >> SHIFT) & 0xFFFF)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values


@triton.jit(do_not_specialize=["first_feature"])
def scale_rows_kernel(
    weight_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    key_ptr: tl.tensor,
    matrix_ids_ptr: tl.tensor,
    feature_count: int,
    first_feature: int,
    WIDTH: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    matrix, features = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    rows = matrix * feature_count + features
    factors = tl.load(factors_ptr + rows, features < feature_count, 1.0)
    if tl.max((factors != 1).to(tl.int32)) > 0:
        for start in range(0, WIDTH, BLOCK_WIDTH):
            columns = start + tl.arange(0, BLOCK_WIDTH)
            pointers = weight_ptr + rows[:, None] * WIDTH + columns[None, :]
            mask = (factors != 1)[:, None] & (columns < WIDTH)[None, :]
            scaled = tl.load(pointers, mask, 0.0).to(tl.float32) * factors[:, None]
            noise = draw_noise(tl.load(key_ptr), tl.load(matrix_ids_ptr + matrix), first_feature + features, columns)
            tl.store(pointers, round_to_pointee(weight_ptr, scaled, noise, WEIGHT_SHIFT), mask)


def scale_rows(weight: Tensor, factors: Tensor, row_rounding: rounding.RoundingSeed) -> None:
    """Launch `scale_rows_kernel`. See `Backend.scale_rows`."""
    matrix_count, feature_count, width = weight.shape
    grid = triton.cdiv(feature_count, SCALE_SETTINGS["BLOCK_FEATURES"]), matrix_count
    launch_kernel(
        scale_rows_kernel, grid, weight, factors, row_rounding.key, row_rounding.get_matrix_ids(matrix_count),
        feature_count, row_rounding.first_feature, width, **SCALE_SETTINGS,
    )  # fmt: skip
