"""Normalization of the arguments that take one value or several."""

from collections.abc import Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")


def to_tuple(value: Any, item_type: type[Item]) -> tuple[Item, ...]:
    """Return the items of `value`. An instance of `item_type` is one item, even if it is iterable, and None is none."""
    if value is None:
        return ()
    items: Any = [value] if isinstance(value, item_type) or not isinstance(value, Iterable) else value
    return tuple(items)
