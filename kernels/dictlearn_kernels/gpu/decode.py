"""The sparse decoder: for each token, the weighted sum of its active features' decoder rows."""

import triton
import triton.language as tl
from torch import Tensor

from ..connectivity import LayerConnectivity
from ..patterns import SparsePattern
from .launch import launch_kernel


def get_launch_settings(width: int) -> dict[str, int]:
    """Return the tile sizes and launch options.

    A program computes one tile of a row. 256 divides the common widths, so few lanes are idle."""
    return {"BLOCK_ENTRIES": 1, "BLOCK_WIDTH": min(256, max(16, triton.next_power_of_2(width))), "num_warps": 1}


@triton.jit(do_not_specialize=["token_count"])
def decode_kernel(
    row_starts_ptr: tl.tensor,
    column_ptr: tl.tensor,
    values_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group_count: int,
    token_count: int,
    feature_count: int,
    WIDTH: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = (tl.num_programs(2) - 1 - tl.program_id(2)).to(tl.int64)  # The last has the most work, so it runs first.
    j = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    total = tl.zeros((BLOCK_ENTRIES, BLOCK_WIDTH), tl.float32)
    for group in range(group_count):
        k = slot - tl.load(table_ptr + 3 * group)
        if (k >= 0) & (k < tl.load(table_ptr + 3 * group + 1)):
            matrix_ptr = weight_ptr + (tl.load(table_ptr + 3 * group + 2) + k - group) * feature_count * WIDTH
            row = token + group * tl.cast(token_count, tl.int64)
            end = tl.load(row_starts_ptr + row + 1)
            for start in range(tl.load(row_starts_ptr + row), end, BLOCK_ENTRIES):
                entry = start + tl.arange(0, BLOCK_ENTRIES)
                value = tl.load(values_ptr + entry, entry < end, 0.0)
                columns = tl.load(column_ptr + entry, entry < end, 0)
                mask = (value != 0)[:, None] & (j < WIDTH)[None, :]
                weights = tl.load(matrix_ptr + columns[:, None] * WIDTH + j[None, :], mask, 0.0)
                total += value[:, None] * weights.to(tl.float32)
    out_ptrs = out_ptr + (slot * token_count + token) * WIDTH + j
    tl.store(out_ptrs, tl.load(out_ptrs, j < WIDTH) + tl.sum(total, 0), j < WIDTH)


def decode(
    pattern: SparsePattern, values: Tensor, weight: Tensor, connectivity: LayerConnectivity, out: Tensor
) -> None:
    """Launch `decode_kernel`. See `Backend.decode`."""
    slot_count, token_count, width = out.shape
    config = get_launch_settings(width)
    launch_kernel(
        decode_kernel, (token_count, triton.cdiv(width, config["BLOCK_WIDTH"]), slot_count),
        pattern.row_starts, pattern.column, values, weight, connectivity.get_index_table(out.device), out,
        *pattern.shape, width, **config,
    )  # fmt: skip
