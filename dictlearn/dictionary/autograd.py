"""The sparse primitives as autograd functions, for custom losses and optimizers."""

from typing import Any

import torch
from torch import Tensor

from dictlearn_kernels import KernelDispatcher, LayerConnectivity, Pattern

from .activation_functions import ActivationFunction, CandidateActivations


class EncodeFunction(torch.autograd.Function):
    """Connects the precomputed `code.acts` and `code.active` to `x`, `weight`, `bias` and `threshold` in autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        threshold: Tensor,
        code: CandidateActivations,
        function: ActivationFunction,
        kernels: KernelDispatcher,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight, threshold)
        ctx.code, ctx.function, ctx.kernels = code, function, kernels
        return code.acts.clone(), code.active.clone()

    @staticmethod
    def backward(ctx: Any, d_acts: Tensor, d_active: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, _ = ctx.saved_tensors
        d_pre, d_threshold = ctx.function.backward(ctx.code, d_acts.contiguous(), d_active)
        pattern, connectivity, d_x = ctx.code.pattern, LayerConnectivity.create_diagonal(len(x)), None
        if ctx.needs_input_grad[0]:
            ctx.kernels.decode(pattern, d_pre, weight, connectivity, d_x := torch.zeros_like(x))
        d_weight = ctx.kernels.backward(pattern, d_pre, x, weight, connectivity).grad
        d_threshold = None if d_threshold is None else pattern.sum_by_feature(d_threshold)
        return d_x, d_weight, pattern.sum_by_feature(d_pre), d_threshold, None, None, None


class DecodeFunction(torch.autograd.Function):
    """Computes the sum of the decoder outputs, [output sites, tokens, d_out], without the bias."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor,
        pattern: Pattern,
        connectivity: LayerConnectivity,
        kernels: KernelDispatcher,
    ) -> Tensor:
        ctx.save_for_backward(values := values.contiguous(), weight)
        ctx.pattern, ctx.connectivity, ctx.kernels = pattern, connectivity, kernels
        output = weight.new_zeros(connectivity.slot_count, pattern.shape[1], weight.shape[-1])
        kernels.decode(pattern, values, weight, connectivity, output)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        values, weight = ctx.saved_tensors
        result = ctx.kernels.backward(ctx.pattern, values, d_output.contiguous(), weight, ctx.connectivity, dots=True)
        return result.dots, result.grad, None, None, None


class SparseActivations(Tensor):
    """The type of `Output.acts`: a sparse tensor of active features that also references the inactive candidates.

    Inactive candidates lie just below their thresholds. Their value is 0, but they receive the step function's
    gradient, which `Dictionary.decode` and `to_dense` propagate.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    inactive_indices: Tensor  # [3, entries]
    inactive_values: Tensor

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        dense = super().to_dense(*args, **kwargs)
        return dense.index_put_(tuple(self.inactive_indices), self.inactive_values.to(dense.dtype))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)
