"""Weight gradients by feature, fused with the per-entry dot products, Adam and the norms. No atomics are used.

Only the features with an entry, a decay or momentum are listed. A program computes one [BLOCK_FEATURES, BLOCK_WIDTH]
tile of one matrix, for adjacent features of that list, and iterates over their entries. In half precision it
scatters the values into a small matrix with one nonzero per entry, so that tensor cores compute the sums.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ..adam import TILE_WIDTH, AdamUpdate
from ..connectivity import LayerConnectivity
from ..devices import GpuTarget
from ..interface import BackwardOutput
from ..patterns import ColumnSortedEntries, SparsePattern
from .launch import launch_kernel
from .rounding import MEAN_SHIFT, SQUARE_SHIFT, WEIGHT_SHIFT, draw_noise, round_to_pointee

RARE_ENTRY_COUNT = 4  # Entries per feature, below which a block seldom fills a chunk of 128 entries.


def get_launch_settings(dtype: torch.dtype, width: int, target: GpuTarget, is_rare: bool = False) -> dict[str, int]:
    """Return the tile sizes and launch options. With `is_rare`, more programs fit on a multiprocessor."""
    block_width = min(TILE_WIDTH, max(16, triton.next_power_of_2(width)))
    if dtype == torch.float32 or width % 8 or not target.has_bfloat16:
        return {"BLOCK_FEATURES": 1, "BLOCK_ENTRIES": 8, "BLOCK_WIDTH": block_width, "num_warps": 1}
    register_limit = {"maxnreg": 128 if is_rare else 168} if target.arch == 90 else {}  # For four or three programs.
    return register_limit | {
        "BLOCK_FEATURES": 16,
        "BLOCK_ENTRIES": 64 if is_rare else 128,
        "BLOCK_WIDTH": block_width,
        "num_warps": 4,
        "num_stages": 1 if target.vendor == "hip" else 2 if is_rare else 3,
    }


@triton.jit(
    do_not_specialize=["entry_count", "token_count", "rank_first_feature", "slot_count"],
    do_not_specialize_on_alignment=["matrix_ids_ptr", "scalars_ptr"],
)
def backward_kernel(
    listed_columns_ptr: tl.tensor,
    listed_starts_ptr: tl.tensor,
    group_starts_ptr: tl.tensor,
    list_index_ptr: tl.tensor,
    token_ptr: tl.tensor,
    values_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    matrix_table_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    lr_scales_ptr: tl.tensor,
    tied_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    squared_norms_ptr: tl.tensor,
    matrix_ids_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    beta1: float,
    beta2: float,
    max_step: float,
    rank_first_feature: int,
    slot_count: int,
    entry_count: int,
    token_count: int,
    feature_count: int,
    column_count: int,
    WIDTH: tl.constexpr,
    ADAM: tl.constexpr,
    PER_ELEMENT: tl.constexpr,
    TIED_SITES: tl.constexpr,
    DOTS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row_ptr = matrix_table_ptr + 4 * tl.program_id(2)
    matrix, group, site, k = tl.load(row_ptr), tl.load(row_ptr + 1), tl.load(row_ptr + 2), tl.load(row_ptr + 3)
    tile, tile_count = tl.program_id(1), tl.num_programs(1)
    part = k * tile_count + tile  # The tile's index in a feature's row, over all its matrices.
    f, j = tl.arange(0, BLOCK_FEATURES), tile * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    upstream_ptr += site * token_count * WIDTH
    dots_ptr += part * entry_count
    first = tl.load(group_starts_ptr + group) + tl.program_id(0) * BLOCK_FEATURES
    list_stop = tl.load(group_starts_ptr + group + 1)
    if first >= list_stop:  # A loop over blocks would need no idle programs, but half as many registers again.
        return

    feature_mask, first_row = first + f < list_stop, (matrix - group) * feature_count
    mask = feature_mask[:, None] & (j < WIDTH)[None, :]
    rows = first_row + tl.load(listed_columns_ptr + first + f, feature_mask, 0)
    stored = tl.load(weight_ptr + rows[:, None] * WIDTH + j[None, :], mask & DOTS, 0.0)
    rounded = stored.to(upstream_ptr.dtype.element_ty).T
    total = tl.zeros((BLOCK_WIDTH, BLOCK_FEATURES), tl.float32)
    end = tl.load(listed_starts_ptr + tl.minimum(first + BLOCK_FEATURES, list_stop))
    for start in range(tl.load(listed_starts_ptr + first), end, BLOCK_ENTRIES):
        entry = start + tl.arange(0, BLOCK_ENTRIES)
        token, value = tl.load(token_ptr + entry, entry < end, 0), tl.load(values_ptr + entry, entry < end, 0.0)
        upstream_mask = (entry < end)[:, None] & (j < WIDTH)[None, :]
        u = tl.load(upstream_ptr + token[:, None] * WIDTH + j[None, :], upstream_mask, 0.0)
        if BLOCK_FEATURES == 1:
            total += tl.sum(value[:, None] * u.to(tl.float32), 0)[:, None]
            dot = tl.sum(u.to(tl.float32) * stored.to(tl.float32), 1)
        else:
            one_hot = (tl.load(list_index_ptr + entry, entry < end, 0) - first)[:, None] == f[None, :]
            total = tl.dot(u.T, tl.where(one_hot, value[:, None], 0).to(u.dtype), total)
            dot = tl.sum(tl.where(one_hot, tl.dot(u, rounded), 0), 1)
        if DOTS:
            tl.store(dots_ptr + entry, dot, entry < end)

    columns = tl.load(listed_columns_ptr + first + f, feature_mask, 0)  # Loading them again frees the loop's registers.
    features, rows = columns - (group * feature_count).to(tl.int32), first_row + columns
    offsets = rows[:, None] * WIDTH + j[None, :]
    # This is the last use of the weights and moments, so they should not evict the upstream rows from the cache.
    w = tl.load(weight_ptr + offsets, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
    grad = total.T + tl.load(decay_ptr + columns, feature_mask, 0.0)[:, None] * w
    if ADAM:
        lr, eps = tl.load(scalars_ptr), tl.load(scalars_ptr + 1)
        lr *= tl.load(lr_scales_ptr + columns, feature_mask, 0.0)
        noise = draw_noise(tl.load(scalars_ptr + 2), tl.load(matrix_ids_ptr + matrix), rank_first_feature + features, j)
        if PER_ELEMENT:
            slots = features
            v = beta2 * tl.load(exp_avg_sq_ptr + offsets, mask, 0.0).to(tl.float32) + (1 - beta2) * grad * grad
            tl.store(exp_avg_sq_ptr + offsets, round_to_pointee(exp_avg_sq_ptr, v, noise, SQUARE_SHIFT), mask)
            rates = lr[:, None] / (tl.sqrt(v) + eps)
        else:
            slots, square_sum = tl.load(slots_ptr + columns, feature_mask, -1), tl.sum(grad * grad, 1)
            mask &= ((slots >= 0) | (square_sum != 0))[:, None]
            v_ptrs = exp_avg_sq_ptr + rows * tile_count + tile
            mean_square = square_sum / tl.minimum(BLOCK_WIDTH, WIDTH - tile * BLOCK_WIDTH)
            v = tl.load(v_ptrs, feature_mask, 0.0) + (1 - beta2) * mean_square
            clipping_floor = tl.where(slots < 0, tl.sqrt(mean_square) / max_step, 0.0)
            rates = (lr / tl.maximum(tl.sqrt(v) + eps, clipping_floor))[:, None]
            tl.debug_barrier()  # Several warps load each moment, and none may see the new value.
            tl.store(v_ptrs, v, feature_mask)
        m_ptrs, has_slot = exp_avg_ptr + (matrix * slot_count + slots)[:, None] * WIDTH + j[None, :], slots >= 0
        m = tl.load(m_ptrs, mask & has_slot[:, None], 0.0, eviction_policy="evict_first").to(tl.float32)
        m = grad + tl.where(has_slot, beta1, 0.0)[:, None] * (m - grad)
        rounded_m = round_to_pointee(exp_avg_ptr, m, noise, MEAN_SHIFT)
        tl.store(m_ptrs, rounded_m, mask & has_slot[:, None], eviction_policy="evict_first")
        if k < TIED_SITES:
            tied_ptrs = tied_ptr + (columns.to(tl.int64)[:, None] * TIED_SITES + k) * WIDTH + j[None, :]
            tied = tl.load(tied_ptrs, mask, 0.0).to(tl.float32) - rates * m
            tl.store(tied_ptrs, round_to_pointee(tied_ptr, tied, noise, MEAN_SHIFT), mask)
        updated = round_to_pointee(weight_ptr, w - rates * m, noise, WEIGHT_SHIFT)
        tl.store(weight_ptr + offsets, updated, mask, eviction_policy="evict_first")
        w = updated.to(tl.float32)
        tl.store(squared_norms_ptr + part * column_count + columns, tl.sum(w * w, 1), feature_mask)
    else:
        tl.store(exp_avg_ptr + offsets, grad, mask)


def _list_features(entries: ColumnSortedEntries, decay: Tensor, slots: Tensor | None) -> tuple[Tensor, ...]:
    """List the features to visit, with static shapes. Without `slots`, that is all of them.

    Returns:
        Their ascending columns, the offsets of their first entries, and each group's and entry's index in the list.
    """
    starts = entries.starts
    if slots is None:
        is_listed = torch.ones_like(decay, dtype=torch.bool)
    else:
        is_listed = (starts.diff().view_as(slots) > 0) | (slots >= 0) | (decay != 0)
    columns = is_listed.flatten().nonzero_static(size=len(starts), fill_value=len(starts) - 1).squeeze(1)
    list_indices = pad(is_listed.flatten().cumsum(0, dtype=torch.int32), (1, 0))
    group_starts = list_indices[:: decay.shape[1]].contiguous()
    listed_starts = starts.index_select(0, columns).int()
    return columns.int(), listed_starts, group_starts, list_indices.index_select(0, entries.column)


@cache
def _build_matrix_table(connectivity: LayerConnectivity, device: torch.device) -> Tensor:
    """Return [matrices, 4]: the matrix index, group, slot and index within the group.

    Rows are sorted by slot, so that a slot's upstream rows stay in the cache.
    """
    rows = [
        (matrix, group, slot, connectivity.spans[group].index(slot))
        for matrix, (group, slot) in enumerate(connectivity.connections)
    ]
    return torch.tensor(sorted(rows, key=lambda row: row[2]), device=device)


def backward(
    pattern: SparsePattern,
    values: Tensor,
    upstream: Tensor,
    weight: Tensor,
    connectivity: LayerConnectivity,
    decay: Tensor,
    adam: AdamUpdate | None,
    dots: bool,
) -> BackwardOutput:
    """Launch `backward_kernel`. See `Backend.backward`."""
    group_count, token_count, feature_count = pattern.shape
    width, entry_count, column_count = weight.shape[-1], len(values), group_count * feature_count
    if token_count * width >= 2**31:
        raise ValueError(f"{token_count:,} tokens × width {width:,} must be below 2³¹ elements; use smaller batches")
    is_rare = entry_count < RARE_ENTRY_COUNT * column_count
    config = get_launch_settings(upstream.dtype, width, GpuTarget.from_device(weight.device), is_rare)
    tile_count, max_span = triton.cdiv(width, config["BLOCK_WIDTH"]), max(map(len, connectivity.spans))
    grid = triton.cdiv(feature_count, config["BLOCK_FEATURES"]), tile_count, len(weight)
    entries, slots = pattern.sorted_by_column, adam.slots if adam else None
    grad = None if adam else torch.empty_like(weight, dtype=torch.float32)
    partial_dots = upstream.new_zeros(max_span * tile_count, entry_count * dots)
    squared_norms = decay.new_zeros(max_span * tile_count, column_count if adam else 0)
    tied, tied_sites = (adam.tied, adam.tied_sites) if adam and adam.tied_sites else (weight, 0)
    launch_kernel(
        backward_kernel, grid, *_list_features(entries, decay, slots),
        entries.token, values.index_select(0, entries.order), upstream, weight,
        _build_matrix_table(connectivity, weight.device), decay.contiguous(),
        *((adam.exp_avg, adam.exp_avg_sq) if adam else (grad, grad)), entries.column if slots is None else slots,
        adam.get_lr_scales(group_count) if adam else decay, tied, partial_dots, squared_norms,
        adam.rounding.get_matrix_ids(len(weight)) if adam else entries.column,
        *((adam.scalars, *adam.betas, adam.max_step) if adam else (decay, 0.0, 0.0, 0.0)),
        *((adam.first_feature, adam.exp_avg.shape[1]) if adam else (0, 0)),
        entry_count, token_count, feature_count, column_count,
        width, adam is not None, adam is not None and slots is None, tied_sites, dots, **config,
    )  # fmt: skip
    entry_dots = values.new_empty(entry_count * dots)
    if dots:
        entry_dots.scatter_(0, entries.order, partial_dots.sum(0, dtype=torch.float32))
    if adam:
        adam.store_norms(squared_norms.sum(0))
    return BackwardOutput(entry_dots, grad)
