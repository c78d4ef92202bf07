"""Saving and restoring a generation cache of any type: keys and values, and recurrent or convolutional state."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

# These layers replace their tensors at each update, so the old ones need no copy.
REPLACING_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer"


def _restore_container(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def save_cache_state(cache: Any) -> Callable[[], None]:
    """Return a function that restores `cache` and everything that it refers to. It may be called repeatedly."""
    restorers: list[Callable[[], object]] = []
    visited: set[int] = set()

    def save_object(value: Any) -> None:
        if id(value) in visited:
            return
        visited.add(id(value))
        if isinstance(value, Tensor):
            restorers.append(partial(value.detach().copy_, value.detach().clone()))
        elif type(value).__name__ in REPLACING_LAYERS:
            restorers.append(partial(_restore_container, vars(value), vars(value).copy()))
        elif isinstance(value, dict | list | tuple):
            if not isinstance(value, tuple):
                restorers.append(partial(_restore_container, value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                save_object(item)
        elif hasattr(value, "__dict__") and not callable(value) and not hasattr(value, "to_json_string"):  # no config
            save_object(vars(value))

    def restore_state() -> None:
        for restore in restorers:
            restore()

    save_object(cache)
    return restore_state
