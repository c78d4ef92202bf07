"""Select and validate the kernel back end for a device."""

from functools import cache

import torch

from dictlearn_kernels import KernelDispatcher, KernelLaunchError
from dictlearn_kernels.check import find_mismatches

from ..errors import UserError, make_unknown_name_error
from ..progress import report_wait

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
    try:
        kernels = KernelDispatcher(device, backend, dtype)
        if kernels.name == "triton" and (failure := _check_triton(kernels.device, dtype, state_dtype)):
            kernels.fall_back_to_dense(KernelLaunchError(failure))
    except KernelLaunchError as error:
        raise UserError(f"backend={backend!r} cannot run on {device} ({error}); use auto or dense") from None
    return kernels


@cache
def _check_triton(device: torch.device, dtype: torch.dtype, state_dtype: torch.dtype) -> str | None:
    """Return the reason why the Triton kernels are unusable on `device`, or None."""
    try:
        with report_wait("Compiling and checking the kernels"):
            mismatches = find_mismatches(KernelDispatcher(device, "triton", dtype), state_dtype)
    except KernelLaunchError as error:
        return str(error)
    return f"they disagree with the reference in: {', '.join(mismatches)}" if mismatches else None
