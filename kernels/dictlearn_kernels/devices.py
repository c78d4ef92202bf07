"""What a GPU can do, from which dtypes, tile sizes and the back end are chosen. It does not import Triton."""

from typing import NamedTuple

import torch

MIN_BFLOAT16_CAPABILITY = 80  # Triton also uses tensor cores only from this compute capability.
MIN_FLOAT16_CAPABILITY = 70  # cuBLAS uses tensor cores from this compute capability.


class KernelLaunchError(RuntimeError):
    """A kernel could not be compiled or launched. It has written nothing."""


class GpuTarget(NamedTuple):
    """A compilation target, with the values that Triton uses."""

    vendor: str  # "cuda" or "hip"
    arch: int | str  # A compute capability such as 75, or an AMD architecture such as "gfx942".

    @classmethod
    def from_device(cls, device: torch.device) -> "GpuTarget":
        """Return the target of `device`. Triton's interpreter, and a dry run without a GPU, assume sm_80."""
        if device.type != "cuda":
            return DEFAULT_TARGET
        try:
            major, minor = torch.cuda.get_device_capability(device)
        except (AssertionError, RuntimeError):  # torch was built without CUDA, or there is no driver.
            return DEFAULT_TARGET
        if torch.version.hip:
            return cls("hip", torch.cuda.get_device_properties(device).gcnArchName.split(":")[0])
        return cls("cuda", 10 * major + minor)

    @property
    def has_bfloat16(self) -> bool:
        """Whether Triton multiplies 16-bit matrices, bfloat16 included, on tensor cores."""
        if isinstance(self.arch, str):
            return not self.arch.startswith(("gfx900", "gfx906", "gfx10"))
        return self.arch >= MIN_BFLOAT16_CAPABILITY

    @property
    def product_dtype(self) -> torch.dtype:
        """The fastest input dtype of a matrix product of normalized values."""
        if self.has_bfloat16:
            return torch.bfloat16
        return torch.float16 if isinstance(self.arch, int) and self.arch >= MIN_FLOAT16_CAPABILITY else torch.float32


DEFAULT_TARGET = GpuTarget("cuda", 80)
