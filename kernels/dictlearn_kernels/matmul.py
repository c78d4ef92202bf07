"""The dense matrix product."""

import os

import torch
from torch import Tensor

# oneDNN and torch each cache compiled kernels for the last 1,024 shapes, and every batch of text has a new shape.
for _variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
    os.environ.setdefault(_variable, "64")

MAX_TRANSPOSED_ROWS = 32  # oneDNN packs its right operand, so the operands are swapped for up to this many rows.
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x·weightᵀ + bias, without autograd.

    In fp32 on a CPU this calls oneDNN, as torch.compile does. torch's default, MKL, takes twice as long on AMD
    processors.
    """
    if not (_HAS_ONEDNN and x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel()):
        return torch.nn.functional.linear(x, weight, bias)
    if not weight.mT.is_contiguous():  # With gaps between rows, oneDNN uses a kernel that is 1,000 times slower.
        weight = weight.contiguous()
    width = x.shape[-1]
    if x.numel() > MAX_TRANSPOSED_ROWS * width or len(weight) <= MAX_TRANSPOSED_ROWS or not weight.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    transposed = torch.ops.mkldnn._linear_pointwise(weight, x.reshape(-1, width).contiguous(), None, "none", [], "")
    product = transposed.T.contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)
