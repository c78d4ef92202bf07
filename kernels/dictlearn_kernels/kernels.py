"""Dispatch to a device's sparse back end, or to dense matrix products when there are many candidates."""

from __future__ import annotations

import torch
from torch import Tensor

from .adam import AdamUpdate
from .candidates import Candidates, wrap_entries
from .connectivity import LayerConnectivity
from .interface import Backend, BackwardOutput
from .patterns import Pattern, SparsePattern
from .reference import ReferenceBackend
from .rounding import RoundingSeed

# The density above which dense products are faster. The CPU value is measured, and the GPU value is an estimate.
CROSSOVER_DENSITY = {"cpu": 0.17, "triton": 0.02, "reference": 1.0}


class KernelDispatcher:
    """The primitives of `Backend`, for sparse and dense patterns.

    Args:
        backend: "auto", "cpu", "triton", "reference", or "dense" to always use dense products.
        dtype: The input dtype of matrix products. Accumulation is always in fp32.
        crossover: The density above which dense products are used. None selects the back end's `CROSSOVER_DENSITY`.
    """

    def __init__(
        self,
        device: torch.device | str,
        backend: str = "auto",
        dtype: torch.dtype = torch.float32,
        crossover: float | None = None,
    ) -> None:
        self.device = torch.empty(0, device=device).device  # Includes the device index, like `Tensor.device`.
        self.dtype = dtype
        if backend == "auto":
            backend = {"cpu": "cpu", "cuda": "triton"}.get(self.device.type, "dense")
        self.name = backend
        self.crossover = CROSSOVER_DENSITY.get(backend, 0.0) if crossover is None else crossover
        self.dense = ReferenceBackend(dtype)
        self.sparse: Backend = self.dense
        if backend == "cpu":
            from .cpu import CpuBackend

            self.sparse = CpuBackend()
        elif backend == "triton":
            from .gpu import TritonBackend

            self.sparse = TritonBackend(dtype)
        elif backend not in ("reference", "dense"):
            raise ValueError(f"backend is {backend!r}; expected auto, cpu, triton, reference or dense")

    def find_candidates(
        self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor, counts_rows: bool = False
    ) -> Candidates:
        """Return candidates that include every entry above `cutoff`. See `Backend.find_candidates` for shapes."""
        limit = int(self.crossover * x.shape[1] * bias.numel())
        sparse = self.sparse.find_candidates(x, weight, bias, cutoff, limit, counts_rows) if limit else None
        return sparse or wrap_entries(*self.dense.compute_preactivations(x, weight, bias), cutoff, counts_rows)

    def encode(self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor) -> tuple[Pattern, Tensor]:
        """Return the pattern of `find_candidates` and its pre-activations, without padding."""
        candidates = self.find_candidates(x, weight, bias, cutoff)
        pattern, pre = candidates.build_pattern()
        if isinstance(pattern, SparsePattern) and len(pre) > (entry_count := candidates.entry_count):
            return SparsePattern(pattern.shape, pattern.row[:entry_count], pattern.column[:entry_count]), pre[
                :entry_count
            ]
        return pattern, pre

    def scale_rows(self, weight: Tensor, factors: Tensor, row_rounding: RoundingSeed) -> None:
        """See `Backend.scale_rows`."""
        self.sparse.scale_rows(weight, factors, row_rounding)

    def decode(
        self, pattern: Pattern, values: Tensor, weight: Tensor, connectivity: LayerConnectivity, out: Tensor
    ) -> None:
        """See `Backend.decode`."""
        if isinstance(pattern, SparsePattern):
            self.sparse.decode(pattern, values, weight, connectivity, out)
        else:
            self.dense.decode(pattern, values, weight, connectivity, out)

    def backward(
        self,
        pattern: Pattern,
        values: Tensor,
        upstream: Tensor,
        weight: Tensor,
        connectivity: LayerConnectivity,
        decay: Tensor | None = None,
        adam: AdamUpdate | None = None,
        dots: bool = False,
    ) -> BackwardOutput:
        """See `Backend.backward`. `decay` defaults to zero."""
        if decay is None:
            decay = values.new_zeros(len(connectivity.spans), weight.shape[1])
        if isinstance(pattern, SparsePattern):
            return self.sparse.backward(pattern, values, upstream, weight, connectivity, decay, adam, dots)
        return self.dense.backward(pattern, values, upstream, weight, connectivity, decay, adam, dots)
