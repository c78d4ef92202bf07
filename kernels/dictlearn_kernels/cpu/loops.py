"""Compiled loops. Weights are passed as [matrices·features, width], and dense tensors as [slots·tokens, width].

Each sum is computed by one thread in a fixed order, so results do not depend on the thread count. Inner loops are
unrolled by four entries, which quarters the memory traffic on the accumulator and keeps four loads in flight. They
index the full arrays, because creating a row view costs an atomic reference count update.
"""

import numpy as np
from numba import njit, prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, ndarray

from ..adam import TILE_WIDTH
from ..rounding import MEAN_SHIFT, SQUARE_SHIFT, WEIGHT_SHIFT
from .rounding import hash_bits, hash_row, round_like, to_float32

_OPTIONS = {"cache": True, "fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}
jit_serial = njit(**_OPTIONS)
jit_parallel = njit(parallel=True, **_OPTIONS)
GATHER_BITS = np.uint64(0x0102040810204080)  # Multiplying by this packs eight 0 or 1 bytes into the top byte.
FLUSH_THRESHOLD = float32(1e-30)  # A dead feature's moments are flushed to 0 before they become slow denormals.


@jit_parallel
def quantize_rows(rows: ndarray, quantized: ndarray) -> ndarray:
    """Quantize each row into the int8 `quantized`. Return [3, rows]: the scale, the norm and the error's norm."""
    width = rows.shape[1]
    stats, bits = np.empty((3, len(rows)), float32), rows.view(np.int32)
    for row in prange(len(rows)):
        max_bits = np.int32(0)
        for j in range(width):  # Magnitudes sort like their bit patterns, and an integer maximum vectorizes.
            max_bits = max(max_bits, np.int32(bits[row, j] & 0x7FFFFFFF))
        scale = max(np.int32(max_bits).view(float32) / float32(127), FLUSH_THRESHOLD)
        inverse, squared_norm, squared_error = float32(1) / scale, float32(0), float32(0)
        for j in range(width):
            exact = rows[row, j] * inverse
            rounded = np.rint(exact)
            quantized[row, j] = np.int32(rounded)
            squared_norm += exact * exact
            squared_error += (exact - rounded) * (exact - rounded)
        stats[0, row], stats[1, row], stats[2, row] = (
            scale,
            scale * np.sqrt(squared_norm),
            scale * np.sqrt(squared_error),
        )
    return stats


@jit_parallel
def screen_features(
    scores: ndarray, x_stats: ndarray, w_stats: ndarray, min_scores: ndarray, hits: ndarray, thread_count: int
) -> ndarray:
    """Write to `hits` each token's features whose exact score may exceed `min_scores`. Return the counts, [tokens].

    `x_stats` and `w_stats` hold the scale, norm and error of the quantized rows whose products are `scores`.
    """
    token_count, feature_count = scores.shape
    counts = np.zeros(token_count, np.int64)
    for thread in prange(thread_count):
        flags = np.zeros((feature_count + 63) // 64 * 64, np.uint8)
        packed = np.empty(len(flags) // 8, np.uint8)
        flag_words, words = flags.view(np.uint64), packed.view(np.uint64)
        for token in range(token_count * thread // thread_count, token_count * (thread + 1) // thread_count):
            scale, norm, error = x_stats[0, token], x_stats[1, token] + x_stats[2, token], x_stats[2, token]
            for feature in range(feature_count):
                score = float32(scores[token, feature]) * scale * w_stats[0, feature]
                flags[feature] = score + error * w_stats[1, feature] + norm * w_stats[2, feature] >= min_scores[feature]
            for i in range(len(packed)):
                packed[i] = (flag_words[i] * GATHER_BITS) >> np.uint64(56)
            count = 0
            for i in range(len(words)):
                word = words[i]
                while word:
                    hits[token, count] = 64 * i + np.int64(trailing_zeros(word))
                    word &= word - np.uint64(1)
                    count += 1
            counts[token] = count
    return counts


@jit_parallel
def refine_candidates(
    hits: ndarray,
    counts: ndarray,
    x: ndarray,
    weight: ndarray,
    bias: ndarray,
    cutoff: ndarray,
    first_row: int,
    first_column: int,
    tile_size: int,
    thread_count: int,
) -> tuple[ndarray, ndarray, ndarray]:
    """Recompute `hits` in fp32, and return the rows, columns and pre-activations of those above `cutoff`.

    Features are processed `tile_size` at a time, so that their weight rows stay in cache.
    """
    ends = np.cumsum(counts)
    pre = np.empty(ends[-1], float32)
    for thread in prange(thread_count):
        low, high = len(weight) * thread // thread_count, len(weight) * (thread + 1) // thread_count
        cursors = np.zeros(len(counts), np.int64)  # Per token: the number of hits before the current tile.
        for token in range(len(counts)):
            while cursors[token] < counts[token] and hits[token, cursors[token]] < low:
                cursors[token] += 1
        for first in range(low, high, tile_size):
            for token in range(len(counts)):
                begin, start = cursors[token], ends[token] - counts[token]
                last = begin - 1
                while last + 1 < counts[token] and hits[token, last + 1] < min(first + tile_size, high):
                    last += 1
                cursors[token] = last + 1
                for i in range(begin, last + 1, 4):
                    i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
                    f0, f1, f2, f3 = hits[token, i], hits[token, i1], hits[token, i2], hits[token, i3]
                    s0 = s1 = s2 = s3 = float32(0)
                    for j in range(x.shape[1]):
                        value = x[token, j]
                        s0 += value * weight[f0, j]
                        s1 += value * weight[f1, j]
                        s2 += value * weight[f2, j]
                        s3 += value * weight[f3, j]
                    pre[start + i3] = s3 + bias[f3]
                    pre[start + i2] = s2 + bias[f2]
                    pre[start + i1] = s1 + bias[f1]
                    pre[start + i] = s0 + bias[f0]
    row, column = np.empty(len(pre), np.int64), np.empty(len(pre), np.int64)
    kept_count = 0
    for token in range(len(counts)):
        for i in range(counts[token]):
            feature, value = hits[token, i], pre[ends[token] - counts[token] + i]
            row[kept_count], column[kept_count], pre[kept_count] = first_row + token, first_column + feature, value
            kept_count += value > cutoff[feature]
    return row[:kept_count], column[:kept_count], pre[:kept_count]


@jit_parallel
def decode(
    row_starts: ndarray,
    column: ndarray,
    values: ndarray,
    weight: ndarray,
    table: ndarray,
    out: ndarray,
    token_count: int,
    feature_count: int,
    thread_count: int,
) -> None:
    """Add each entry's value times its weight rows to `out`. `table` is the result of
    `LayerConnectivity.get_index_table`.
    """
    for thread in prange(thread_count):
        rows, scales = np.empty(feature_count + 4, np.int64), np.empty(feature_count + 4, float32)
        for group in range(len(table)):
            for k in range(table[group, 1]):  # One matrix at a time, so that its rows stay in cache.
                base = (table[group, 2] + k - group) * feature_count
                for token in range(token_count * thread // thread_count, token_count * (thread + 1) // thread_count):
                    count = 0
                    for entry in range(
                        row_starts[group * token_count + token], row_starts[group * token_count + token + 1]
                    ):
                        rows[count], scales[count] = base + column[entry], values[entry]
                        count += values[entry] != 0
                    for i in range(count, count + 3):
                        rows[i], scales[i] = rows[0], 0
                    target = (table[group, 0] + k) * token_count + token
                    for i in range(0, count, 4):
                        r0, r1, r2, r3 = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
                        a0, a1, a2, a3 = scales[i], scales[i + 1], scales[i + 2], scales[i + 3]
                        for j in range(out.shape[1]):
                            w0, w1 = to_float32(weight[r0, j]), to_float32(weight[r1, j])
                            w2, w3 = to_float32(weight[r2, j]), to_float32(weight[r3, j])
                            out[target, j] += a0 * w0 + a1 * w1 + a2 * w2 + a3 * w3


@jit_serial
def sort_by_feature(
    row_starts: ndarray, column: ndarray, values: ndarray, token_count: int, column_count: int, keep_zeros: bool
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Sort the entries by column with a counting sort. Entries whose value is 0 are kept only with `keep_zeros`.

    Returns:
        Each column's start offset, then the sorted entries' original indices, tokens and values.
    """
    starts = np.zeros(column_count + 1, np.int64)
    for entry in range(row_starts[-1]):
        starts[column[entry] + 1] += keep_zeros or values[entry] != 0
    starts = np.cumsum(starts)
    next_offsets = starts.copy()
    order, token = np.empty(starts[-1], np.int64), np.empty(starts[-1], np.int32)
    sorted_values = np.empty(starts[-1], float32)
    for row in range(len(row_starts) - 1):
        row_token = row % token_count
        for entry in range(row_starts[row], row_starts[row + 1]):
            if keep_zeros or values[entry] != 0:
                offset = next_offsets[column[entry]]
                next_offsets[column[entry]] += 1
                order[offset], token[offset], sorted_values[offset] = entry, row_token, values[entry]
    return starts, order, token, sorted_values


@jit_parallel
def backward(
    starts: ndarray,
    token: ndarray,
    values: ndarray,
    upstream: ndarray,
    weight: ndarray,
    table: ndarray,
    decay: ndarray,
    exp_avg: ndarray,
    exp_avg_sq: ndarray,
    slots: ndarray,
    adam: ndarray,
    first_feature: int,
    matrix_ids: ndarray,
    lr_scales: ndarray,
    tied: ndarray,
    compute_dots: bool,
    token_count: int,
    feature_count: int,
    row_cost: int,
    thread_count: int,
) -> tuple[ndarray, ndarray]:
    """Compute each weight row's dot products, gradient, update and norm in one pass over the row.

    Args:
        slots: `AdamUpdate.slots`, or empty unless the update is row-wise.
        adam: β₁, β₂, the `AdamScalars` and `max_step`. If it is empty, the gradient is written to `exp_avg` instead.
        tied: `AdamUpdate.tied` as [rows, width], or empty.

    Returns:
        The dot products, [entries] or empty, and the squared norms, [groups·features], which are 0 where not updated.
    """
    width, tied_sites, is_row_wise = weight.shape[1], len(tied) // len(decay), len(slots) > 0
    slot_count, tile_count = len(exp_avg) * feature_count // len(weight), (width + TILE_WIDTH - 1) // TILE_WIDTH
    dots = np.zeros(len(token), float32)
    squared_norms = np.zeros(len(decay), float32)
    is_written, cost = np.ones(len(decay), np.bool_), np.zeros(len(starts), np.int64)
    for column in range(len(decay)):
        if is_row_wise and slots[column] < 0 and decay[column] == 0:
            is_written[column] = False
            for i in range(starts[column], starts[column + 1]):
                is_written[column] |= values[i] != 0
        cost[column + 1] = cost[column] + starts[column + 1] - starts[column] + row_cost * is_written[column]
    for thread in prange(thread_count):
        grad_tiles, rate_tiles = (
            np.zeros((tile_count, TILE_WIDTH), float32),
            np.zeros((tile_count, TILE_WIDTH), float32),
        )
        grad, rates = grad_tiles.reshape(-1), rate_tiles.reshape(-1)
        for group in range(len(table)):
            low, high = cost[group * feature_count], cost[(group + 1) * feature_count]
            begin = np.searchsorted(cost, low + (high - low) * thread // thread_count, side="right") - 1
            end = np.searchsorted(cost, low + (high - low) * (thread + 1) // thread_count, side="right") - 1
            for k in range(table[group, 1]):  # One slot at a time, so that its rows stay in cache.
                base, matrix = (table[group, 0] + k) * token_count, table[group, 2] + k
                for column in range(begin, min(end, (group + 1) * feature_count)):
                    if cost[column + 1] == cost[column]:
                        continue
                    row, last = (matrix - group) * feature_count + column, starts[column + 1] - 1
                    column_decay = decay[column]
                    for j in range(width):
                        grad[j] = column_decay * to_float32(weight[row, j])
                    for i in range(starts[column], last + 1, 4):
                        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
                        r0, r1, r2, r3 = base + token[i], base + token[i1], base + token[i2], base + token[i3]
                        a0, a1 = values[i], values[i1] * float32(i1 > i)
                        a2, a3 = values[i2] * float32(i2 > i1), values[i3] * float32(i3 > i2)
                        s0 = s1 = s2 = s3 = float32(0)
                        for j in range(width):
                            u0, u1, u2, u3 = upstream[r0, j], upstream[r1, j], upstream[r2, j], upstream[r3, j]
                            w = to_float32(weight[row, j])
                            grad[j] += a0 * u0 + a1 * u1 + a2 * u2 + a3 * u3
                            s0 += w * u0
                            s1 += w * u1
                            s2 += w * u2
                            s3 += w * u3
                        dots[i] += s0
                        dots[i1] += s1 * float32(i1 > i)
                        dots[i2] += s2 * float32(i2 > i1)
                        dots[i3] += s3 * float32(i3 > i2)
                    if not len(adam):
                        for j in range(width):
                            exp_avg[row, j] = grad[j]
                    if not len(adam) or not is_written[column]:
                        continue

                    beta1, beta2, lr, eps = adam[0], adam[1], adam[2] * lr_scales[column], adam[3]
                    feature = column - group * feature_count
                    row_hash = hash_row(np.int64(adam[4]), np.int64(matrix_ids[matrix]), first_feature + feature)
                    slot = np.int64(slots[column]) if is_row_wise else feature
                    if is_row_wise:
                        clipping_factor = float32(slot < 0) / adam[5]
                        for tile in range(tile_count):
                            square_sum = float32(0)
                            for j in range(TILE_WIDTH):
                                square_sum += grad_tiles[tile, j] * grad_tiles[tile, j]
                            mean_square = square_sum / float32(min(TILE_WIDTH, width - tile * TILE_WIDTH))
                            v = to_float32(exp_avg_sq[row, tile]) + (float32(1) - beta2) * mean_square
                            exp_avg_sq[row, tile] = round_like(exp_avg_sq[row, tile], v, 0)
                            rate = lr / max(np.sqrt(v) + eps, np.sqrt(mean_square) * clipping_factor)
                            for j in range(TILE_WIDTH):
                                rate_tiles[tile, j] = rate
                    else:
                        for j in range(width):
                            v = beta2 * to_float32(exp_avg_sq[row, j]) + (float32(1) - beta2) * grad[j] * grad[j]
                            rates[j] = lr / (np.sqrt(v) + eps)
                            v, noise = float32(0) if v < FLUSH_THRESHOLD else v, hash_bits(row_hash + j)
                            exp_avg_sq[row, j] = round_like(exp_avg_sq[row, j], v, noise >> SQUARE_SHIFT)
                    if slot >= 0:
                        mean_row = matrix * slot_count + slot
                        for j in range(width):
                            m = grad[j] + beta1 * (to_float32(exp_avg[mean_row, j]) - grad[j])
                            grad[j] = m
                            m, noise = float32(0) if abs(m) < FLUSH_THRESHOLD else m, hash_bits(row_hash + j)
                            exp_avg[mean_row, j] = round_like(exp_avg[mean_row, j], m, noise >> MEAN_SHIFT)
                    squared_norm = float32(0)
                    for j in range(width):
                        new_value, noise = to_float32(weight[row, j]) - rates[j] * grad[j], hash_bits(row_hash + j)
                        updated = round_like(weight[row, j], new_value, noise >> WEIGHT_SHIFT)
                        weight[row, j] = updated
                        squared_norm += to_float32(updated) * to_float32(updated)
                    squared_norms[column] += squared_norm
                    if k < tied_sites:
                        tied_row = column * tied_sites + k
                        for j in range(width):
                            new_value = to_float32(tied[tied_row, j]) - rates[j] * grad[j]
                            noise = hash_bits(row_hash + j)
                            tied[tied_row, j] = round_like(tied[tied_row, j], new_value, noise >> MEAN_SHIFT)
    return dots[: len(token) * compute_dots], squared_norms


@jit_serial
def scale_rows(weight: ndarray, factors: ndarray, key: int, first_feature: int, matrix_ids: ndarray) -> None:
    """Multiply the rows of `weight` in place by `factors`, [matrices, features]."""
    for matrix in range(factors.shape[0]):
        for feature in range(factors.shape[1]):
            if factors[matrix, feature] != 1:
                row = matrix * factors.shape[1] + feature
                row_hash = hash_row(key, np.int64(matrix_ids[matrix]), first_feature + feature)
                for j in range(weight.shape[1]):
                    scaled = to_float32(weight[row, j]) * factors[matrix, feature]
                    weight[row, j] = round_like(weight[row, j], scaled, hash_bits(row_hash + j) >> WEIGHT_SHIFT)
