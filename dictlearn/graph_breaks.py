"""Calls that a captured CUDA graph must not contain, such as collectives. They split it into several graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

HostCall = Callable[[], object]
_break_handler: ContextVar[Callable[[HostCall], object] | None] = ContextVar("break_handler", default=None)


def run_outside_graph(call: HostCall) -> None:
    """Run `call` now, or during a capture, schedule it to run at this point of every replay."""
    if handler := _break_handler.get():
        handler(call)
    else:
        call()


@contextmanager
def handle_graph_breaks(handler: Callable[[HostCall], object]) -> Iterator[None]:
    """Pass the calls of `run_outside_graph` to `handler` instead of running them."""
    token = _break_handler.set(handler)
    try:
        yield
    finally:
        _break_handler.reset(token)
