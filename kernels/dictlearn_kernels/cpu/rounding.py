"""The stochastic rounding of ../rounding.py in numba, with bfloat16 stored as uint16. For float32 it is a no-op."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

from ..rounding import MULTIPLIERS

FIRST_MULTIPLIER, SECOND_MULTIPLIER = MULTIPLIERS


@njit
def hash_bits(value: Any) -> Any:
    """Hash 32 bits. numba widens integer results to 64 bits, so each is narrowed, which also lets loops vectorize."""
    bits = np.uint32(value)
    bits = np.uint32(np.uint32(bits ^ np.uint32(bits >> 16)) * FIRST_MULTIPLIER)
    bits = np.uint32(np.uint32(bits ^ np.uint32(bits >> 15)) * SECOND_MULTIPLIER)
    return np.uint32(bits ^ np.uint32(bits >> 15))


@njit
def hash_row(key: int, matrix_index: int, feature: int) -> Any:
    """Return a row's hash. An element's noise is `hash_bits` of this hash plus its column."""
    return hash_bits(hash_bits(hash_bits(key) + matrix_index) + feature)


def to_float32(stored: Any) -> Any:
    """Convert a stored element to float32. Only compiled code can call this."""
    raise NotImplementedError


def round_like(stored: Any, value: Any, noise: Any) -> Any:
    """Round float32 `value` to the type of `stored`, using the low 16 bits of `noise`. For compiled code only."""
    raise NotImplementedError


@overload(to_float32, strict=False)
def _compile_to_float32(stored: Any) -> Callable:
    if stored == types.uint16:
        return lambda stored: np.uint32(np.uint32(stored) << 16).view(np.float32)
    return lambda stored: stored


@overload(round_like, strict=False)
def _compile_round_like(stored: Any, value: Any, noise: Any) -> Callable:
    if stored == types.uint16:
        return lambda stored, value, noise: np.uint16(
            np.uint32(np.float32(value).view(np.uint32) + (noise & 0xFFFF)) >> 16
        )
    return lambda stored, value, noise: value
