"""Select and validate the kernel back end for a device."""

from functools import cache

import torch

from dictlearn_kernels import KernelDispatcher
from dictlearn_kernels.check import find_mismatches

from ..errors import UserError, make_unknown_name_error

BACKENDS = "auto", "cpu", "triton", "dense", "reference"


def create_verified_kernels(
    device: torch.device,
    backend: str = "auto",
    dtype: torch.dtype = torch.float32,
    state_dtype: torch.dtype = torch.float32,
) -> KernelDispatcher:
    """Return the kernels for `device`. Triton kernels are first compared with the reference, once per process."""
    if backend not in BACKENDS:
        raise make_unknown_name_error("back end", backend, BACKENDS)
    if backend == ("cpu" if device.type != "cpu" else "triton"):
        raise UserError(f"backend={backend!r} does not run on device {device}")
    kernels = KernelDispatcher(device, backend, dtype)
    if kernels.name == "triton" and (mismatches := _check_triton(device, dtype, state_dtype)):
        raise UserError(
            f"the Triton kernels disagree with the reference on this device ({', '.join(mismatches)}). "
            "Please report this bug. As a workaround, use --backend dense, or --train.backend dense for training"
        )
    return kernels


@cache
def _check_triton(device: torch.device, dtype: torch.dtype, state_dtype: torch.dtype) -> list[str]:
    return find_mismatches(KernelDispatcher(device, "triton", dtype), state_dtype)
