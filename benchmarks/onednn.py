"""Route torch's float32 matmuls to oneDNN, which dictlearn uses, so that all contenders use the same library.

torch's default, MKL, takes twice as long on AMD processors.
"""

import warnings
from functools import cache

import torch
from torch import Tensor

from dictlearn_kernels import linear


def _mm(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.float32 or not a.numel() or not b.numel():
        return torch.bmm(a[None], b[None])[0]
    if not a.is_contiguous() and a.shape[0] > 2 * b.shape[1]:  # the left operand is copied, so put the smaller there
        return linear(b.T, a).T.contiguous()
    return linear(a, b.T)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _mm(a, b) if alpha == 1 else _mm(a, b).mul_(alpha)
    return product.add_(bias, alpha=beta) if beta else product


@cache
def use_onednn() -> torch.library.Library:
    """Override the CPU `mm` and `addmm` for the rest of the process, in eager, compiled and backward code."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is overridden
        for name, op in ("mm", _mm), ("addmm", _addmm):
            library.impl(name, op, "CPU")
            library.impl(f"{name}.out", lambda *args, out, op=op, **kwargs: out.copy_(op(*args, **kwargs)), "CPU")
    return library
