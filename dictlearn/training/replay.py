"""Replaying the static part of a step as a CUDA graph, which takes one launch instead of about 200."""

import logging
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch

from ..errors import get_first_line

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Records a function without running it, and returns a function that replays it.
Capture = Callable[[Callable[[], T]], Callable[[], T]]


def report_eager_fallback(reason: str) -> None:
    logger.warning("Steps run without CUDA graphs, which is slower for a small dictionary: %s", reason)


class CudaGraphCapture:
    """A `Capture` whose graphs share one memory pool, so the result of one is valid only until the next replay."""

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream after a failed capture. Other threads may use the GPU meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
        ):
            result = function()

        def replay_graph() -> T:
            graph.replay()
            return result

        return replay_graph


class ReplayCache(Generic[T]):
    """Runs the first two calls with the same key eagerly, which compiles their kernels, and replays later calls."""

    def __init__(self, capture: Capture[T] | None) -> None:
        self.capture = capture
        self.replay_count = 0
        self._replays: dict[Hashable, Callable[[], T] | None] = {}

    def run_function(self, key: Hashable | None, function: Callable[[], T]) -> T:
        """Run or replay `function`, and return its result.

        Args:
            key: Must cover every shape, address and Python value that `function` depends on. None runs it eagerly.
        """
        if key is None or self.capture is None:
            return function()
        if replay := self._replays.get(key):
            self.replay_count += 1
            return replay()
        result = function()
        try:
            self._replays[key] = self.capture(function) if key in self._replays else None
        except RuntimeError as error:
            report_eager_fallback(f"capture failed ({get_first_line(error)})")
            self.capture, self._replays = None, {}
        return result
