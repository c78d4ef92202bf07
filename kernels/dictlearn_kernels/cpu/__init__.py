"""The CPU back end: one library matrix product, then numba loops over the entries. Results are fp32 throughout."""

from __future__ import annotations

import numba
import numpy as np
import torch
from torch import Tensor

from ..adam import AdamUpdate
from ..candidates import Candidates, wrap_entries
from ..connectivity import LayerConnectivity
from ..interface import BackwardOutput
from ..matmul import linear
from ..patterns import SparsePattern, sum_segments
from ..rounding import RoundingSeed
from . import loops

SCORE_TILE_ENTRIES = 1 << 21  # Scores in memory at a time.
WEIGHT_TILE_ENTRIES = 1 << 18  # Weight elements that are checked against a tile of tokens at a time.
MIN_TILE_TOKENS = 256  # Below this, packing the weights dominates the product.
MIN_SCREENED_TOKENS = 32  # Fewer tokens do not amortize quantizing the weights.
SCREENED_WIDTHS = range(2, 1 << 17)  # torch misreads int8 rows of width 1, and a longer sum may overflow int32.
MAX_SCREENED_FRACTION = 0.15  # If more entries pass the screen, an fp32 product is cheaper than checking them.
ADAM_COST = 6  # The cost of updating one row, in entries. It balances the load across threads.


def _sync_thread_count() -> int:
    """Set numba's thread count to torch's, which torchrun limits for each rank, and return it."""
    torch_thread_count = torch.get_num_threads()
    thread_count = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(thread_count)
    if torch.get_num_threads() != torch_thread_count:  # Starting numba's pool resets the shared OpenMP thread count.
        torch.set_num_threads(torch_thread_count)
    return thread_count


def _view_rows(tensor: Tensor) -> np.ndarray:
    """View `tensor` as [rows, width]. bfloat16 is viewed as uint16, since numpy lacks that dtype."""
    rows = tensor.detach().view(-1, tensor.shape[-1])
    return (rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy()


def _flatten(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().view(-1).numpy()


def _quantize_rows(rows: Tensor, to_int8: bool) -> tuple[Tensor, np.ndarray]:
    """Return the operand of the matrix product, and [3, rows]: each row's scale, norm and error bound.

    The bound includes the rounding error of an fp32 sum. Without `to_int8` the operand is `rows` itself.
    """
    if to_int8:
        quantized = torch.empty(rows.shape, dtype=torch.int8)
        stats = loops.quantize_rows(rows.numpy(), quantized.numpy())
    else:
        quantized, stats = rows, np.zeros((3, len(rows)), np.float32)
        stats[0], stats[1] = 1, torch.linalg.vector_norm(rows, dim=-1).numpy()
    stats[2] += (rows.shape[1] + 4) * 2**-24 * stats[1]
    return quantized, stats


class CpuBackend:
    """Implements `Backend`. With `screen`, the encoder product runs in int8 and only excludes entries.

    Its error is bounded by the Cauchy-Schwarz inequality, and every entry within that bound of the cutoff is recomputed
    in fp32, so the result equals the fp32 one. `screen` defaults to whether the processor supports VNNI.
    """

    def __init__(self, screen: bool | None = None) -> None:
        self.screen = torch.cpu._is_vnni_supported() if screen is None else screen

    sum_segments = staticmethod(sum_segments)

    def find_candidates(
        self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor, limit: int, counts_rows: bool
    ) -> Candidates | None:
        thread_count = _sync_thread_count()
        group_count, token_count, width = x.shape
        feature_count = weight.shape[1]
        tile_size = min(token_count, max(MIN_TILE_TOKENS, SCORE_TILE_ENTRIES // feature_count))
        hits = np.empty((tile_size, feature_count), np.int32)
        min_scores = (cutoff - bias).detach().numpy()
        parts, entry_count = [], 0
        for group in range(group_count):
            w, start = weight[group].detach().float(), 0
            screen = self.screen and token_count >= MIN_SCREENED_TOKENS and width in SCREENED_WIDTHS
            right, w_stats = _quantize_rows(w, screen)
            while start < token_count:
                rows = x[group, start : start + tile_size].detach().contiguous()
                left, x_stats = _quantize_rows(rows, screen)
                scores = torch._int_mm(left, right.T) if screen else linear(left, right)
                counts = loops.screen_features(scores.numpy(), x_stats, w_stats, min_scores[group], hits, thread_count)
                if screen and counts.mean() > MAX_SCREENED_FRACTION * feature_count:
                    screen, (right, w_stats) = False, _quantize_rows(w, False)
                    continue
                if not screen and entry_count + counts.sum() > limit:
                    return None
                offsets = group * token_count + start, group * feature_count
                fp32_inputs = rows.numpy(), w.numpy(), _flatten(bias[group]), _flatten(cutoff[group])
                tile_features = 1 + WEIGHT_TILE_ENTRIES // width
                parts.append(loops.refine_candidates(hits, counts, *fp32_inputs, *offsets, tile_features, thread_count))
                start, entry_count = start + tile_size, entry_count + len(parts[-1][0])
                if entry_count > limit:
                    return None
        row, column, pre = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts))
        pattern = SparsePattern((group_count, token_count, feature_count), row, column)
        return wrap_entries(pattern, pre, cutoff, counts_rows)

    def scale_rows(self, weight: Tensor, factors: Tensor, row_rounding: RoundingSeed) -> None:
        key, matrix_ids = int(row_rounding.key.numpy()), row_rounding.get_matrix_ids(len(weight)).numpy()
        loops.scale_rows(_view_rows(weight), factors.numpy(), key, row_rounding.first_feature, matrix_ids)

    def decode(
        self, pattern: SparsePattern, values: Tensor, weight: Tensor, connectivity: LayerConnectivity, out: Tensor
    ) -> None:
        loops.decode(
            pattern.row_starts.numpy(), pattern.column.numpy(), _flatten(values), _view_rows(weight),
            connectivity.get_index_table(out.device).numpy(), _view_rows(out), *pattern.shape[1:], _sync_thread_count(),
        )  # fmt: skip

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
        group_count, token_count, feature_count = pattern.shape
        entries = pattern.row_starts.numpy(), pattern.column.numpy(), _flatten(values)
        column_count = group_count * feature_count
        starts, order, token, sorted_values = loops.sort_by_feature(*entries, token_count, column_count, dots)
        grad = None if adam else torch.empty_like(weight, dtype=torch.float32)
        exp_avg, exp_avg_sq = (adam.exp_avg, adam.exp_avg_sq) if adam else (grad, grad)
        assert exp_avg is not None and exp_avg_sq is not None
        tied = adam.tied if adam and adam.tied is not None else weight[:0]
        lr_scales = adam.get_lr_scales(group_count) if adam else decay
        slots = _flatten(adam.slots) if adam and adam.slots is not None else np.empty(0, np.int32)
        scalars = np.array((*adam.betas, *adam.scalars.numpy()[:3], adam.max_step) if adam else (), np.float32)
        matrix_ids = adam.rounding.get_matrix_ids(len(weight)).numpy() if adam else np.empty(0, np.int32)
        sorted_dots, squared_norms = loops.backward(
            starts, token, sorted_values, _view_rows(upstream), _view_rows(weight),
            connectivity.get_index_table(weight.device).numpy(), _flatten(decay),
            _view_rows(exp_avg), _view_rows(exp_avg_sq), slots,
            scalars, adam.first_feature if adam else 0, matrix_ids, _flatten(lr_scales),
            _view_rows(tied.view(-1, weight.shape[-1])), dots, token_count, feature_count, ADAM_COST,
            _sync_thread_count(),
        )  # fmt: skip
        entry_dots = np.zeros(len(values) * dots, np.float32)
        entry_dots[order[: len(sorted_dots)]] = sorted_dots
        if adam:
            adam.store_norms(torch.from_numpy(squared_norms))
        return BackwardOutput(torch.from_numpy(entry_dots), grad)
