"""Replaying the static part of a step as CUDA graphs, which take a few launches instead of about 200."""

import logging
import warnings
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch

from ..errors import get_first_line
from ..graph_breaks import HostCall, handle_graph_breaks

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Records a function without running it, and returns a function that replays it.
Capture = Callable[[Callable[[], T]], Callable[[], T]]


def report_eager_fallback(reason: str) -> None:
    logger.warning("Steps run without CUDA graphs, which is slower for a small dictionary: %s", reason)


class CudaGraphCapture:
    """A `Capture` whose graphs share one memory pool, so the result of one is valid only until the next replay.

    Each collective ends one graph and starts the next. None runs during a capture, so ranks may capture on different
    steps.
    """

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graphs: list[torch.cuda.CUDAGraph] = []
        calls: list[HostCall] = []

        def begin_graph() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            calls.append(graphs[-1].replay)
            graphs[-1].capture_begin(self._pool, "thread_local")  # Other threads may use the GPU meanwhile.

        def split_graph(call: HostCall) -> None:
            graphs[-1].capture_end()
            calls.append(call)
            begin_graph()

        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The pool cannot use memory that the eager steps have cached.
        with torch.cuda.stream(self._stream), handle_graph_breaks(split_graph), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Between two adjacent collectives.
            begin_graph()
            try:
                result = function()
            finally:
                graphs[-1].capture_end()

        def replay_graphs() -> T:
            for call in calls:
                call()
            return result

        return replay_graphs


class ReplayCache(Generic[T]):
    """Runs the first two calls with the same key eagerly, which compiles their kernels, and replays later calls."""

    def __init__(self, capture: Capture[T] | None) -> None:
        self.capture = capture
        self.replay_count = 0
        self._replays: dict[Hashable, Callable[[], T] | None] = {}
        self._retired: list[Callable[[], T]] = []

    def clear(self) -> None:
        """Stop using the captured graphs, because a tensor that they read has moved."""
        # One is kept, since torch releases a pool with its last graph, and later captures use the same pool.
        self._retired = [replay for replay in self._replays.values() if replay][:1] or self._retired
        self._replays = {}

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
