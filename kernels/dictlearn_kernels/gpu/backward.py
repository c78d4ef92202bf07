"""Weight gradients by feature, fused with the per-entry dot products, Adam and the norms. No atomics are used.

A program computes one [BLOCK_FEATURES, BLOCK_WIDTH] tile of one matrix, and iterates over those features' entries. In
half precision it scatters the values into a small matrix with one nonzero per entry, so that tensor cores compute the
sums.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..adam import AdamUpdate
from ..connectivity import LayerConnectivity
from ..devices import GpuTarget
from ..interface import BackwardOutput
from ..patterns import SparsePattern
from .launch import launch_kernel
from .rounding import MEAN_SHIFT, SQUARE_SHIFT, WEIGHT_SHIFT, draw_noise, round_to_pointee


def get_launch_settings(dtype: torch.dtype, width: int, target: GpuTarget) -> dict[str, int]:
    """Return the tile sizes and launch options, which were the fastest of those timed on an H100."""
    padded_width = max(16, triton.next_power_of_2(width))
    if dtype == torch.float32 or width % 8 or not target.has_bfloat16:
        return {"BLOCK_FEATURES": 1, "BLOCK_ENTRIES": 8, "BLOCK_WIDTH": min(256, padded_width), "num_warps": 1}
    return {
        "BLOCK_FEATURES": 16,
        "BLOCK_ENTRIES": 128,
        "BLOCK_WIDTH": min(128, padded_width),
        "num_warps": 4,
        "num_stages": 3 if target.vendor == "cuda" else 1,
    }


@triton.jit(
    do_not_specialize=["entry_count", "token_count", "rank_first_feature"],
    do_not_specialize_on_alignment=["scalars_ptr"],
)
def backward_kernel(
    column_starts_ptr: tl.tensor,
    column_ptr: tl.tensor,
    token_ptr: tl.tensor,
    values_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    matrix_table_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    lr_scales_ptr: tl.tensor,
    tied_ptr: tl.tensor,
    dots_ptr: tl.tensor,
    squared_norms_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    beta1: float,
    beta2: float,
    rank_first_feature: int,
    entry_count: int,
    token_count: int,
    feature_count: int,
    column_count: int,
    WIDTH: tl.constexpr,
    ADAM: tl.constexpr,
    TIED_SITES: tl.constexpr,
    DOTS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row_ptr = matrix_table_ptr + 4 * tl.program_id(2)
    matrix, group, slot, k = tl.load(row_ptr), tl.load(row_ptr + 1), tl.load(row_ptr + 2), tl.load(row_ptr + 3)
    part = k * tl.num_programs(1) + tl.program_id(1)  # The tile's index in a feature's row, over all its matrices.
    first_feature = tl.program_id(0) * BLOCK_FEATURES
    first_column = group * feature_count + first_feature
    f, j = tl.arange(0, BLOCK_FEATURES), tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    feature_mask = first_feature + f < feature_count
    mask = feature_mask[:, None] & (j < WIDTH)[None, :]
    base, offsets = (matrix * feature_count + first_feature) * WIDTH, f[:, None] * WIDTH + j[None, :]
    weight_ptr += base
    exp_avg_ptr += base
    exp_avg_sq_ptr += base
    upstream_ptr += slot * token_count * WIDTH
    dots_ptr += part * entry_count

    # Weights and moments are read once, so they should not evict the upstream rows from the cache.
    stored = tl.load(weight_ptr + offsets, mask, 0.0, eviction_policy="evict_first")
    rounded = stored.to(upstream_ptr.dtype.element_ty).T
    total = tl.zeros((BLOCK_WIDTH, BLOCK_FEATURES), tl.float32)
    end = tl.load(column_starts_ptr + first_column + tl.minimum(BLOCK_FEATURES, feature_count - first_feature)).to(
        tl.int32
    )
    for start in range(tl.load(column_starts_ptr + first_column).to(tl.int32), end, BLOCK_ENTRIES):
        entry = start + tl.arange(0, BLOCK_ENTRIES)
        rows, value = tl.load(token_ptr + entry, entry < end, 0), tl.load(values_ptr + entry, entry < end, 0.0)
        upstream_mask = (entry < end)[:, None] & (j < WIDTH)[None, :]
        u = tl.load(upstream_ptr + rows[:, None] * WIDTH + j[None, :], upstream_mask, 0.0)
        if BLOCK_FEATURES == 1:
            total += tl.sum(value[:, None] * u.to(tl.float32), 0)[:, None]
            dot = tl.sum(u.to(tl.float32) * stored.to(tl.float32), 1)
        else:
            one_hot = (tl.load(column_ptr + entry, entry < end, 0) - first_column.to(tl.int32))[:, None] == f[None, :]
            total = tl.dot(u.T, tl.where(one_hot, value[:, None], 0).to(u.dtype), total)
            dot = tl.sum(tl.where(one_hot, tl.dot(u, rounded), 0), 1)
        if DOTS:
            tl.store(dots_ptr + entry, dot, entry < end)

    w = stored.to(tl.float32)
    grad = total.T + tl.load(decay_ptr + first_column + f, feature_mask, 0.0)[:, None] * w
    if ADAM:
        lr, eps = tl.load(scalars_ptr), tl.load(scalars_ptr + 1)
        noise = draw_noise(tl.load(scalars_ptr + 2), matrix, rank_first_feature + first_feature + f, j)
        m = tl.load(exp_avg_ptr + offsets, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        v = tl.load(exp_avg_sq_ptr + offsets, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
        m, v = grad + beta1 * (m - grad), beta2 * v + (1 - beta2) * grad * grad
        delta = lr * tl.load(lr_scales_ptr + first_column + f, feature_mask, 0.0)[:, None] * m / (tl.sqrt(v) + eps)
        if k < TIED_SITES:
            tied_ptrs = tied_ptr + ((first_column + f[:, None]) * TIED_SITES + k) * WIDTH + j[None, :]
            tl.store(
                tied_ptrs,
                round_to_pointee(tied_ptr, tl.load(tied_ptrs, mask, 0.0).to(tl.float32) - delta, noise, MEAN_SHIFT),
                mask,
            )
        updated = round_to_pointee(weight_ptr, w - delta, noise, WEIGHT_SHIFT)
        tl.store(
            exp_avg_ptr + offsets,
            round_to_pointee(exp_avg_ptr, m, noise, MEAN_SHIFT),
            mask,
            eviction_policy="evict_first",
        )
        tl.store(
            exp_avg_sq_ptr + offsets,
            round_to_pointee(exp_avg_sq_ptr, v, noise, SQUARE_SHIFT),
            mask,
            eviction_policy="evict_first",
        )
        tl.store(weight_ptr + offsets, updated, mask, eviction_policy="evict_first")
        w = updated.to(tl.float32)
    else:
        tl.store(exp_avg_ptr + offsets, grad, mask)
    tl.store(squared_norms_ptr + part * column_count + first_column + f, tl.sum(w * w, 1), feature_mask)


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
    config = get_launch_settings(upstream.dtype, width, GpuTarget.from_device(weight.device))
    tile_count, max_span = triton.cdiv(width, config["BLOCK_WIDTH"]), max(map(len, connectivity.spans))
    entries = pattern.sorted_by_column
    grad = None if adam else torch.empty_like(weight, dtype=torch.float32)
    partial_dots = upstream.new_zeros(max_span * tile_count, entry_count * dots)
    squared_norms = decay.new_zeros(max_span * tile_count, column_count)
    tied, tied_sites = (adam.tied, adam.tied_sites) if adam and adam.tied_sites else (weight, 0)
    launch_kernel(
        backward_kernel, (triton.cdiv(feature_count, config["BLOCK_FEATURES"]), tile_count, len(weight)),
        entries.starts, entries.column, entries.token, values.index_select(0, entries.order), upstream, weight,
        _build_matrix_table(connectivity, weight.device), decay.contiguous(),
        *((adam.exp_avg, adam.exp_avg_sq) if adam else (grad, grad)),
        adam.get_lr_scales(group_count) if adam else decay, tied, partial_dots, squared_norms,
        *((adam.scalars, *adam.betas, adam.first_feature) if adam else (decay, 0.0, 0.0, 0)),
        entry_count, token_count, feature_count, column_count,
        width, adam is not None, tied_sites, dots, **config,
    )  # fmt: skip
    entry_dots = values.new_empty(entry_count * dots)
    if dots:
        entry_dots.scatter_(0, entries.order, partial_dots.sum(0, dtype=torch.float32))
    return BackwardOutput(entry_dots, grad, squared_norms.sum(0).view(group_count, feature_count).sqrt_())
