"""Dispatch to a device's sparse back end, or to dense matrix products when there are many candidates."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .adam import AdamUpdate
from .candidates import Candidates, wrap_entries
from .connectivity import LayerConnectivity
from .devices import KernelLaunchError
from .interface import Backend, BackwardOutput
from .patterns import DensePattern, Pattern, SparsePattern
from .reference import ReferenceBackend
from .rounding import RoundingSeed

# The density above which dense products are faster. The CPU value is measured, and the GPU value is an estimate.
CROSSOVER_DENSITY = {"cpu": 0.17, "triton": 0.02, "reference": 1.0}
DEVICE_BACKENDS = {"cpu": "cpu", "cuda": "triton"}


@cache
def _report_fallback(backend: str, device: torch.device, reason: str) -> None:
    logging.getLogger("dictlearn.kernels").warning(
        "The %s kernels cannot run on %s (%s), so the dense back end is used, which is slower.", backend, device, reason
    )


class KernelDispatcher:
    """The primitives of `Backend`, for sparse and dense patterns.

    Args:
        backend: "auto", "cpu", "triton", "reference", or "dense" to always use dense products. "auto" falls back to
            "dense" if a kernel cannot be compiled or launched.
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
        self.allows_fallback = backend == "auto"
        if backend == "auto":
            backend = DEVICE_BACKENDS.get(self.device.type, "dense")
        if backend not in (*CROSSOVER_DENSITY, "dense"):
            raise ValueError(f"backend is {backend!r}; expected auto, cpu, triton, reference or dense")
        self.name = backend
        self.crossover = CROSSOVER_DENSITY.get(backend, 0.0) if crossover is None else crossover
        # Dense products also read gradients, which would underflow in float16.
        self.dense = ReferenceBackend(torch.float32 if dtype == torch.float16 else dtype)
        self.sparse: Backend = self.dense
        try:
            if backend == "cpu":
                from .cpu import CpuBackend

                self.sparse = CpuBackend()
            elif backend == "triton":
                from .gpu import TritonBackend

                self.sparse = TritonBackend(dtype)
        except (ImportError, RuntimeError) as error:  # numba raises RuntimeError if it has no writable cache directory.
            self.fall_back_to_dense(KernelLaunchError(f"{type(error).__name__}: {error}"))

    def fall_back_to_dense(self, error: KernelLaunchError) -> None:
        """Use the dense back end from now on. Raise `error` instead if the back end was requested by name."""
        if not self.allows_fallback:
            raise error
        _report_fallback(self.name, self.device, str(error))
        self.name, self.crossover, self.sparse = "dense", 0.0, self.dense

    def _call_backend(self, primitive: str, pattern: Pattern | None, *arguments: Any) -> Any:
        """Call `primitive` on the sparse back end, or on the dense one for a dense `pattern` or after a failure."""
        arguments = arguments if pattern is None else (pattern, *arguments)
        if not isinstance(pattern, DensePattern):
            try:
                return getattr(self.sparse, primitive)(*arguments)
            except KernelLaunchError as error:
                self.fall_back_to_dense(error)
        return getattr(self.dense, primitive)(*arguments)

    def _build_pattern(self, candidates: Candidates) -> tuple[Pattern, Tensor]:
        pattern, pre = candidates.build_pattern()
        assert isinstance(pattern, SparsePattern)
        return replace(pattern, sum_segments=partial(self._call_backend, "sum_segments", None)), pre

    def find_candidates(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        cutoff: Tensor,
        counts_rows: bool = False,
        allows_dense: bool = True,
    ) -> Candidates:
        """Return candidates that include every entry above `cutoff`. See `Backend.find_candidates` for shapes.

        Args:
            allows_dense: Whether the pattern may be a `DensePattern`.
        """
        limit = int(self.crossover * x.shape[1] * bias.numel())
        arguments = x, weight, bias, cutoff, limit, counts_rows
        if limit and (sparse := self._call_backend("find_candidates", None, *arguments)):
            return sparse._replace(build_pattern=partial(self._build_pattern, sparse))
        pattern, pre = self.dense.compute_preactivations(x, weight, bias)
        if allows_dense:
            return wrap_entries(pattern, pre, cutoff, counts_rows)
        return wrap_entries(*pattern.select_entries(pre > pattern.gather_by_feature(cutoff), pre), cutoff, counts_rows)

    def encode(self, x: Tensor, weight: Tensor, bias: Tensor, cutoff: Tensor) -> tuple[Pattern, Tensor]:
        """Return the pattern of `find_candidates` and its pre-activations, without padding."""
        candidates = self.find_candidates(x, weight, bias, cutoff)
        pattern, pre = candidates.build_pattern()
        if isinstance(pattern, SparsePattern) and len(pre) > (count := candidates.entry_count):
            return replace(pattern, row=pattern.row[:count], column=pattern.column[:count]), pre[:count]
        return pattern, pre

    def scale_rows(self, weight: Tensor, factors: Tensor, row_rounding: RoundingSeed) -> None:
        """See `Backend.scale_rows`."""
        self._call_backend("scale_rows", None, weight, factors, row_rounding)

    def decode(
        self, pattern: Pattern, values: Tensor, weight: Tensor, connectivity: LayerConnectivity, out: Tensor
    ) -> None:
        """See `Backend.decode`."""
        self._call_backend("decode", pattern, values, weight, connectivity, out)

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
        return self._call_backend("backward", pattern, values, upstream, weight, connectivity, decay, adam, dots)
