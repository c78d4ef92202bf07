"""The primitives in plain torch, on dense matrices. This is also the fastest back end at high density."""

from __future__ import annotations

import torch
from torch import Tensor

from .adam import AdamUpdate
from .candidates import Candidates, wrap_entries
from .connectivity import LayerConnectivity
from .interface import BackwardOutput
from .matmul import linear
from .patterns import DensePattern, Pattern, sum_segments
from .rounding import WEIGHT_SHIFT, RoundingSeed, draw_noise, store_rounded


class ReferenceBackend:
    """Implements `Backend` for both patterns. `dtype` is the input dtype of matrix products."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype

    sum_segments = staticmethod(sum_segments)

    def _add_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """Add a·b to `out`, with the inputs rounded to `self.dtype`."""
        if self.dtype == out.dtype:
            out.addmm_(a.float(), b.float())
        else:
            out += a.to(self.dtype) @ b.to(self.dtype)

    def compute_preactivations(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[DensePattern, Tensor]:
        """Return the dense pattern and weight·x + bias, [groups, tokens, features]."""
        group_count, token_count, feature_count = len(x), x.shape[1], weight.shape[1]
        pre = bias.new_empty(group_count, token_count, feature_count)
        for group in range(group_count):
            torch.add(linear(x[group].to(self.dtype), weight[group].to(self.dtype)), bias[group], out=pre[group])
        return DensePattern((group_count, token_count, feature_count)), pre

    def find_candidates(
        self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor, limit: int, counts_rows: bool
    ) -> Candidates | None:
        pattern, pre = self.compute_preactivations(x, weight, bias)
        return wrap_entries(*pattern.select_entries(pre > pattern.gather_by_feature(cutoff), pre), cutoff, counts_rows)

    def scale_rows(self, weight: Tensor, factors: Tensor, row_rounding: RoundingSeed) -> None:
        if weight.dtype == torch.float32:
            weight.mul_(factors[..., None])
            return
        for index, matrix in enumerate(weight):
            noise = draw_noise(row_rounding, index, matrix)
            store_rounded(matrix, factors[index, :, None] * matrix, noise, WEIGHT_SHIFT)

    def decode(
        self, pattern: Pattern, values: Tensor, weight: Tensor, connectivity: LayerConnectivity, out: Tensor
    ) -> None:
        dense = pattern.to_dense(values).to(self.dtype)
        for group, span in enumerate(connectivity.spans):
            for index, slot in enumerate(span, connectivity.get_matrix_slice(group).start):
                self._add_product(out[slot], dense[group], weight[index])

    def backward(
        self,
        pattern: Pattern,
        values: Tensor,
        upstream: Tensor,
        weight: Tensor,
        connectivity: LayerConnectivity,
        decay: Tensor,
        adam: AdamUpdate | None,
        dots: bool,
    ) -> BackwardOutput:
        dense = pattern.to_dense(values).to(self.dtype)
        dense_dots = values.new_zeros(pattern.shape if dots else 0)

        def compute_matrix_gradient(index: int, out: Tensor) -> Tensor:
            group, slot = connections[index]
            torch.mul(weight[index], decay[group, :, None], out=out)
            self._add_product(out, dense[group].T, upstream[slot])
            if dots:
                self._add_product(dense_dots[group], upstream[slot], weight[index].T)
            return out

        connections = connectivity.connections
        grad = torch.empty_like(weight[: 1 if adam else None], dtype=torch.float32)
        if adam:  # An update consumes one matrix's gradient at a time.
            gradients = (compute_matrix_gradient(index, grad[0]) for index in range(len(weight)))
            adam.update_matrices(weight, gradients, connectivity)
        else:
            for index, out in enumerate(grad):
                compute_matrix_gradient(index, out)
        return BackwardOutput(pattern.gather_from_dense(dense_dots) if dots else dense_dots, None if adam else grad)
