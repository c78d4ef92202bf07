"""Comparing a derived quantity with the model's own, and reporting a difference as UserError."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..errors import UserError, get_first_line
from .language_model import LanguageModel


def require_plain_weights(model: LanguageModel, module: nn.Module) -> None:
    """Raise UserError if the weights of `module`, a part of `model`, are quantized, offloaded or on another device."""
    parameters = list(module.parameters())
    devices = {parameter.device for parameter in parameters} | {model.device}
    if getattr(model.module, "is_quantized", False) or not all(map(torch.is_floating_point, parameters)):
        state, remedy = "quantized", "without quantization"
    elif len(devices) > 1:
        state = "offloaded" if torch.device("meta") in devices else f"spread over {len(devices)} devices"
        remedy = "on one device, without a device_map"
    else:
        return
    raise UserError(
        f"the weights of {type(model.module).__name__} are {state}, which graphs and head decompositions do not "
        f"support; load the model {remedy}"
    )


@contextmanager
def wrap_layout_errors(description: str) -> Iterator[None]:
    """Convert the error that a module with unexpected shapes, attributes or arguments causes to a UserError."""
    try:
        yield
    except (RuntimeError, AttributeError, TypeError, ValueError, LookupError) as error:
        if isinstance(error, UserError) or is_allocation_error(error):
            raise
        raise UserError(f"{description} has an unknown layout: {get_first_line(error)}") from error


def is_allocation_error(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def require_close(error: float, tolerance: float, description: str) -> None:
    """Raise UserError if the relative `error` of the quantity in `description` is NaN or exceeds `tolerance`."""
    if not error <= tolerance:
        raise UserError(
            f"the decomposition of {description} differs from the model's own value: the relative error is "
            f"{error:.1e}, expected at most {tolerance:.0e}"
        )


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the maximum absolute difference, divided by the maximum absolute value of `expected`."""
    return float((actual.cpu() - expected.cpu()).abs().max() / expected.abs().max().clamp(min=1e-30))
