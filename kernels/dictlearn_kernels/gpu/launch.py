"""Launching a Triton kernel on its tensors' device, with the compiler options that all kernels share."""

from typing import Any

import torch

from ..devices import KernelLaunchError


def get_compiler_options(vendor: str) -> dict[str, Any]:
    """Without a register limit, ptxas spills a few registers to fit one more program on a multiprocessor."""
    return {"enable_fp_fusion": True} | ({"maxnreg": 255} if vendor == "cuda" else {})


COMPILER_OPTIONS = get_compiler_options("hip" if torch.version.hip else "cuda")


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """Launch `kernel` on the device of its first argument. Triton itself would use the current device.

    Raises:
        KernelLaunchError: If the kernel cannot be compiled or launched.
    """
    try:
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **COMPILER_OPTIONS | settings)
    except Exception as error:  # Triton propagates the errors of its compilers, the C compiler and the driver.
        reason = str(error).strip().rpartition("\n")[2]
        raise KernelLaunchError(f"{type(error).__name__}: {reason}") from error
