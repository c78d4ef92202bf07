"""Faster linear layers and attention, implemented as torch function modes that leave the model's modules unchanged."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dictlearn_kernels import linear

QUERY_CHUNK_SIZE = 64
CHUNKED_LENGTHS = range(2 * QUERY_CHUNK_SIZE, 1025)
ATTENTION_MATMULS = {
    nn.functional.scaled_dot_product_attention,
    *(getattr(namespace, name) for namespace in (torch, Tensor) for name in ("matmul", "bmm", "baddbmm")),
}


def get_linear_weight(module: nn.Module) -> Tensor | None:
    """Return a linear layer's weight, [outputs, inputs], or None for other modules. GPT-2's Conv1D is transposed."""
    weight: Any = getattr(module, "weight", None)
    return weight if type(module) is nn.Linear else weight.T if type(module).__name__ == "Conv1D" else None


def _compute_causal_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Compute attention in chunks of queries. On short sequences, torch's kernel also computes the masked scores."""
    attend, length = nn.functional.scaled_dot_product_attention, query.shape[-2]
    is_unmasked_square = options.get("attn_mask") is None and length == key.shape[-2]
    if not (query.is_cpu and is_unmasked_square and length in CHUNKED_LENGTHS):
        return attend(query, key, value, **options)
    causal_mask, outputs = torch.ones(length, length, dtype=torch.bool).tril(), []
    for start in range(0, length, QUERY_CHUNK_SIZE):
        queries, keys = slice(start, start + QUERY_CHUNK_SIZE), slice(start + QUERY_CHUNK_SIZE)
        options |= {"is_causal": False, "attn_mask": causal_mask[queries, keys]}
        output = attend(query[..., queries, :], key[..., keys, :], value[..., keys, :], **options)
        outputs.append(output.transpose(-3, -2))
    return torch.cat(outputs, -3).transpose(-3, -2)  # Position-major in memory, as the model's next step expects.


class CpuMatmulMode(TorchFunctionMode):
    """Runs CPU matmuls on oneDNN within this context. The inputs of `bfloat16_layers` are rounded to bfloat16."""

    def __init__(self, bfloat16_layers: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.packed_weights: dict[int, Tensor] = {}  # Keyed by id(layer.weight).
        for layer in bfloat16_layers:
            matrix = get_linear_weight(layer)
            assert matrix is not None
            half_weight = matrix.detach().to(torch.bfloat16, memory_format=torch.contiguous_format)
            self.packed_weights[id(layer.weight)] = torch.ops.mkldnn._reorder_linear_weight(half_weight, 2048)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is nn.functional.linear and not kwargs:
            return self._run_bfloat16_linear(*args) if id(args[1]) in self.packed_weights else linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3 and args[0].ndim == 1:
            bias, x, weight = args
            if id(weight) in self.packed_weights:
                return self._run_bfloat16_linear(x, weight, bias)
            return linear(x, weight.T, bias)
        if func is nn.functional.scaled_dot_product_attention and len(args) == 3 and (kwargs or {}).get("is_causal"):
            return _compute_causal_attention(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _run_bfloat16_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        packed_weight, half_bias = self.packed_weights[id(weight)], None if bias is None else bias.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(x.bfloat16(), packed_weight, half_bias, "none", [], "").float()


class AutocastMatmulMode(TorchFunctionMode):
    """Runs matmuls in `dtype` within this context, except in `float32_layers` and the attention on their outputs.

    If `allows_tf32` is true, a GPU rounds the inputs of those float32 matmuls to TF32.
    """

    def __init__(
        self, device_type: str, dtype: torch.dtype | None, float32_layers: Iterable[nn.Module], allows_tf32: bool
    ) -> None:
        super().__init__()
        self.device_type, self.dtype, self.allows_tf32 = device_type, dtype, allows_tf32
        self.float32_weights = {id(layer.weight) for layer in float32_layers}
        self._contexts = ExitStack()

    def __enter__(self) -> "AutocastMatmulMode":
        matmul = torch.backends.cuda.matmul
        if self.allows_tf32:
            self._contexts.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32"
        self._contexts.enter_context(torch.autocast(self.device_type, self.dtype, enabled=self.dtype is not None))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._contexts.close()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (nn.functional.linear, torch.addmm):
            is_float32 = not self.float32_weights.isdisjoint(map(id, args))
        else:
            is_float32 = func in ATTENTION_MATMULS and all(tensor.dtype == torch.float32 for tensor in args[:3])
        if not is_float32:
            return func(*args, **(kwargs or {}))
        with torch.autocast(self.device_type, enabled=False):
            return func(*(value.float() if isinstance(value, Tensor) else value for value in args), **(kwargs or {}))


def create_exact_matmul_mode(device: torch.device) -> AbstractContextManager:
    """Return the fastest matmul context that does not reduce precision. On a GPU, that is torch's default."""
    return CpuMatmulMode() if device.type == "cpu" else nullcontext()


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.detach().T), None, None


class FrozenWeightsMode(TorchFunctionMode):
    """Runs the forward and backward passes of linear layers on oneDNN, and computes gradients only for their inputs."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is nn.functional.linear and not kwargs:
            return _FrozenLinear.apply(*(*args, None)[:3])
        if func is torch.addmm and not kwargs and len(args) == 3 and args[0].ndim == 1:
            return _FrozenLinear.apply(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))
