"""Forward hooks that work for any module return type and any way of calling the model."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

EditFunction = Callable[[Tensor], Tensor]  # Maps [sequences, tokens, width] to the same shape.


class StopForward(Exception):
    """Raised by a hook to end a forward pass once all requested activations are captured."""


def _edit_active_stream(edit: EditFunction, index: int, streams: Tensor) -> Tensor:
    """Gemma 3n's blocks pass on several streams, [streams, sequences, tokens, width], and compute on one of them."""
    active = streams[index]
    return streams if (edited := edit(active)) is active else streams.select_scatter(edited, 0, index)


def register_edit_hook(module: nn.Module, is_input: bool, edit: EditFunction, first: bool = False) -> RemovableHandle:
    """Register a hook that passes the module's first input (if `is_input`) or first output through `edit`.

    If `first` is true, the hook is prepended, so every other hook receives the edited tensor, including hooks that
    transformers registered earlier.
    """

    if hasattr(module, "altup"):
        edit = partial(_edit_active_stream, edit, cast(Any, module).config.altup_active_idx)

    def edit_input(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, kwargs | {name: edit(kwargs[name])}

    def edit_output(_: nn.Module, args: tuple, output: Any) -> Any:
        if isinstance(output, tuple | list):
            edited = [edit(output[0]), *output[1:]]
            return edited if isinstance(output, list) else tuple(edited)
        return edit(output)

    if is_input:
        return module.register_forward_pre_hook(edit_input, with_kwargs=True, prepend=first)
    return module.register_forward_hook(edit_output, prepend=first)


@contextmanager
def suspend_hooks(model: nn.Module) -> Iterator[None]:
    """Disable the existing forward hooks of `model`, so that they cannot observe or modify an internal pass."""
    suspended = [
        (module, attribute, hooks)
        for module in model.modules()
        for attribute in ("_forward_pre_hooks", "_forward_hooks")
        if (hooks := getattr(module, attribute))
    ]
    for module, attribute, _ in suspended:
        setattr(module, attribute, OrderedDict())
    try:
        yield
    finally:
        for module, attribute, hooks in suspended:
            hooks.update(getattr(module, attribute))  # Keep hooks that transformers registered within the context.
            setattr(module, attribute, hooks)


def disable_compilation() -> AbstractContextManager:
    """Return a context that forces eager execution, because compiled code ignores newly registered hooks."""
    nothing_is_compiled = "torch._dynamo" not in sys.modules
    return nullcontext() if nothing_is_compiled else torch.compiler.set_stance("force_eager")
