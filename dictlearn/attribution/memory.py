"""Refuses a graph that does not fit in memory, before the allocation where its size is known."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import UserError, get_first_line
from ..memory import get_free_memory
from ..model.verification import is_allocation_error

MIN_CHECKED_BYTES = 1 << 26  # Reading the limits is not worthwhile for less.


def require_memory(float_count: int, device: torch.device, description: str, remedy: str) -> None:
    """Raise UserError if `float_count` more float32 values do not fit on `device`."""
    if (required_bytes := 4 * float_count) > MIN_CHECKED_BYTES and required_bytes > (free := get_free_memory(device)):
        raise UserError(
            f"{description} needs {required_bytes / 1e9:,.1f} GB more, and {device} has {free / 1e9:,.1f} GB free; "
            f"{remedy}"
        )


@contextmanager
def wrap_allocation_errors(token_count: int) -> Iterator[None]:
    """Convert a failed allocation to a UserError. Another process may take memory after `require_memory`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_allocation_error(error):
            raise
        raise UserError(
            f"a graph of {token_count:,} tokens ran out of memory; use a shorter prompt or fewer nodes "
            f"({get_first_line(error)})"
        ) from None
