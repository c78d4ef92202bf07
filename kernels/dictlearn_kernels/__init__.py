"""Sparse dictionary primitives, with reference, CPU and Triton back ends."""

from .adam import AdamScalars, AdamUpdate
from .candidates import Candidates
from .connectivity import LayerConnectivity
from .devices import GpuTarget, KernelLaunchError
from .interface import Backend, BackwardOutput
from .kernels import KernelDispatcher
from .matmul import linear
from .patterns import DensePattern, Pattern, SparsePattern
from .rounding import RoundingSeed

__all__ = [
    "AdamScalars",
    "AdamUpdate",
    "Backend",
    "BackwardOutput",
    "Candidates",
    "DensePattern",
    "GpuTarget",
    "KernelDispatcher",
    "KernelLaunchError",
    "LayerConnectivity",
    "Pattern",
    "RoundingSeed",
    "SparsePattern",
    "linear",
]
