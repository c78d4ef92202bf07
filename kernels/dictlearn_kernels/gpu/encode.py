"""The encoder product, with bias, threshold test and compaction in its epilogue."""

import math
from itertools import product
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..devices import GpuTarget
from ..patterns import Shape
from .launch import launch_kernel

MAX_PRODUCT_ENTRIES = 1 << 26  # Per product of cuBLAS.


def get_launch_settings(dtype: torch.dtype, width: int, target: GpuTarget) -> dict[str, Any]:
    """Return the tile sizes and launch options for `target`.

    They were chosen by timing prototypes on an H100, whose `arch` is 90. Other NVIDIA GPUs' tiles fit in 99 KB of
    shared memory, and AMD's in 64 KB.
    """
    if not target.has_bfloat16:  # Triton would not use its tensor cores, so cuBLAS computes the product.
        token_count, feature_count, tile_width, warp_count, stage_count = (
            32,
            32 if dtype == torch.float32 else 128,
            0,
            4,
            1,
        )
    elif width % 8:  # Rows that are not 16-byte aligned are loaded through registers.
        token_count, feature_count, tile_width, warp_count, stage_count = (
            64,
            64,
            16,
            4 if target.arch in (86, 89) else 8,
            2,
        )
    elif dtype == torch.float32:
        token_count, feature_count, tile_width, warp_count, stage_count = 64, 64, 32, 4, 3
    else:
        token_count, feature_count, tile_width, warp_count = 128, 256 if target.arch == 90 else 128, 64, 8
        stage_count = 3 if target.vendor == "cuda" else 2
    return {
        "BLOCK_TOKENS": token_count,
        "BLOCK_FEATURES": feature_count,
        "BLOCK_WIDTH": tile_width,
        "PRECISION": "tf32x3" if target.vendor == "cuda" else "ieee",  # tf32x3 has the accuracy of float32.
        "num_warps": warp_count,
        "num_stages": stage_count,
    }


@triton.jit(do_not_specialize=["capacity", "token_count", "first_product_row"])
def encode_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    cutoff_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    capacity: int,
    token_count: int,
    feature_count: int,
    first_product_row: int,
    WIDTH: tl.constexpr,
    COUNTS_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """If BLOCK_WIDTH is 0, `x_ptr` is the product itself, for one group's rows from `first_product_row` on."""
    # Concurrent programs cover a group of 16 token tiles, which stays in the L2 cache.
    token_tiles, feature_tiles, tile = (
        tl.cdiv(token_count, BLOCK_TOKENS),
        tl.cdiv(feature_count, BLOCK_FEATURES),
        tl.program_id(0),
    )
    token_tile, feature_tile = tl.swizzle2d(tile // feature_tiles, tile % feature_tiles, token_tiles, feature_tiles, 16)
    first_token, first_feature = token_tile.to(tl.int64) * BLOCK_TOKENS, feature_tile.to(tl.int64) * BLOCK_FEATURES
    group = tl.program_id(1).to(tl.int64)
    t, f = tl.arange(0, BLOCK_TOKENS), tl.arange(0, BLOCK_FEATURES)
    token_mask, feature_mask = first_token + t < token_count, first_feature + f < feature_count
    first_row, first_column = group * token_count + first_token, group * feature_count + first_feature

    h = tl.broadcast_to(
        tl.load(bias_ptr + first_column + f, feature_mask, 0.0)[None, :], (BLOCK_TOKENS, BLOCK_FEATURES)
    )
    if BLOCK_WIDTH == 0:
        product_mask = token_mask[:, None] & feature_mask[None, :]
        h += tl.load(x_ptr + (first_row + t[:, None]) * feature_count + first_feature + f[None, :], product_mask, 0.0)
        first_row += first_product_row
    else:
        k = tl.arange(0, BLOCK_WIDTH)
        x_ptr += first_row * WIDTH
        weight_ptr += first_column * WIDTH
        for start in range(0, WIDTH, BLOCK_WIDTH):
            width_mask = (start + k < WIDTH) | (WIDTH % BLOCK_WIDTH == 0)
            x_mask, weight_mask = token_mask[:, None] & width_mask[None, :], feature_mask[None, :] & width_mask[:, None]
            a = tl.load(x_ptr + start + (t[:, None] * WIDTH + k[None, :]), x_mask, 0.0)
            b = tl.load(weight_ptr + start + (f[None, :] * WIDTH + k[:, None]), weight_mask, 0.0)
            h = tl.dot(a, b, h, input_precision=PRECISION)
    is_hit = h > tl.load(cutoff_ptr + first_column + f, feature_mask, float("inf"))[None, :]

    # A token has few hits in a tile, so they are extracted one at a time, each by a minimum over the row.
    # A key is the feature index, then the value's bits. With half-precision inputs the low 8 bits are only noise.
    KEY_DTYPE: tl.constexpr = tl.uint64 if x_ptr.dtype.element_ty == tl.float32 else tl.uint32
    DROPPED_BITS: tl.constexpr = 0 if x_ptr.dtype.element_ty == tl.float32 else 8
    keys = (f.to(KEY_DTYPE) << (32 - DROPPED_BITS))[None, :] | (h.to(tl.uint32, bitcast=True) >> DROPPED_BITS)
    keys = tl.where(is_hit, keys, ~tl.zeros_like(keys))
    counts = tl.where(token_mask, tl.sum(is_hit.to(tl.int32), 1), 0)
    base = tl.atomic_add(counter_ptr, tl.sum(counts).to(tl.int64), sem="relaxed")
    if COUNTS_ROWS:
        tl.atomic_add(counter_ptr + 1 + first_row + t, counts.to(tl.int64), counts > 0, sem="relaxed")
    offsets = base + tl.cumsum(counts) - counts
    min_key = tl.zeros((BLOCK_TOKENS,), KEY_DTYPE)
    for i in range(tl.where(base < capacity, tl.max(counts), 0)):
        key = tl.min(keys - min_key[:, None], 1) + min_key  # Keys below `min_key` wrap around to large values.
        min_key = key + 1
        feature = first_feature + (key >> (32 - DROPPED_BITS)).to(tl.int64)
        mask = (i < counts) & (offsets + i < capacity)
        tl.store(flat_ptr + offsets + i, (first_row + t) * feature_count + feature, mask)
        tl.store(pre_ptr + offsets + i, (key.to(tl.uint32) << DROPPED_BITS).to(tl.float32, bitcast=True), mask)


class CandidateBuffers(NamedTuple):
    flat: Tensor  # [capacity]: indices into the flattened [groups, tokens, features], unsorted.
    pre: Tensor  # [capacity]
    counts: Tensor  # [1 + groups·tokens]: the total count, which may exceed the capacity, then each row's count.


def allocate_buffers(shape: Shape, capacity: int, device: torch.device) -> CandidateBuffers:
    index_dtype = torch.int32 if math.prod(shape) < 2**31 else torch.int64  # int32 sorts twice as fast.
    layouts = (capacity, index_dtype), (capacity, torch.float32), (1 + shape[0] * shape[1], torch.int64)
    return CandidateBuffers(*(torch.empty(size, dtype=dtype, device=device) for size, dtype in layouts))


def write_candidates(
    x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor, buffers: CandidateBuffers, counts_rows: bool
) -> None:
    """Write the entries where weight·x + bias > cutoff to `buffers`. Entries beyond the capacity are only counted."""
    group_count, token_count, width = x.shape
    feature_count = weight.shape[1]
    config = get_launch_settings(x.dtype, width, GpuTarget.from_device(x.device))

    def launch_encoder(rows: Tensor, groups: slice, first_row: int) -> None:
        tile_count = triton.cdiv(rows.shape[1], config["BLOCK_TOKENS"]) * triton.cdiv(
            feature_count, config["BLOCK_FEATURES"]
        )
        launch_kernel(
            encode_kernel, (tile_count, len(rows)), rows, weight, bias[groups], cutoff[groups], *buffers,
            len(buffers.flat), rows.shape[1], feature_count, first_row, width, counts_rows, **config,
        )  # fmt: skip

    buffers.counts.zero_()
    if config["BLOCK_WIDTH"]:
        launch_encoder(x, slice(None), 0)
        return
    chunk_size = max(1, MAX_PRODUCT_ENTRIES // feature_count)
    for group, start in product(range(group_count), range(0, token_count, chunk_size)):
        scores = x[group, None, start : start + chunk_size] @ weight[group].T
        launch_encoder(scores, slice(group, group + 1), group * token_count + start)
