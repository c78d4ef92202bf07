"""Progress of long operations, on a terminal and in a log file. It imports no torch, so workers may use it."""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from .tables import escape_controls

DELAY_SECONDS = 3.0  # An operation that ends sooner prints nothing.
TERMINAL_INTERVAL_SECONDS = 1.0
LOG_INTERVAL_SECONDS = 5.0
BACKGROUND_THREAD_PREFIX = "dictlearn-background"  # A thread with this name prefix shows no progress.


class ProgressBar(tqdm):
    """A tqdm bar that a timer thread draws, so its clock advances while one item takes minutes.

    If standard error is not a terminal, each update is a complete line. Only rank 0 prints, and TQDM_DISABLE is obeyed.

    Args:
        description: The operation, such as "Scanning text".
        iterable: The items to count. Without one, use the bar as a context manager and call `update`.
        options: Further arguments of tqdm, such as `total`, `initial` and `unit`.
    """

    monitor_interval = 0

    def __init__(self, description: str, iterable: Iterable[Any] | None = None, **options: Any):
        self._is_terminal = sys.stderr.isatty()
        self._is_closed = threading.Event()
        if os.environ.get("RANK", "0") != "0" or threading.current_thread().name.startswith(BACKGROUND_THREAD_PREFIX):
            options["disable"] = True
        interval = TERMINAL_INTERVAL_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS
        defaults = {"leave": False, "smoothing": 0, "miniters": 1, "mininterval": 0}
        super().__init__(iterable, escape_controls(description), delay=DELAY_SECONDS, **defaults | options)
        if not self.disable:
            threading.Thread(target=self._draw_periodically, args=(interval,), daemon=True).start()

    def __iter__(self) -> Any:
        with self:
            for item in self.iterable:
                yield item
                self.update()

    def update(self, n: float | None = 1) -> None:
        """Count `n` more items. The timer thread draws them."""
        self.n += n

    def _draw_periodically(self, interval: float) -> None:
        timeout = DELAY_SECONDS
        while not self._is_closed.wait(timeout):
            with self.get_lock():
                if not self.disable:
                    self.last_print_t = self._time()  # tqdm's `close` clears only a bar that was drawn.
                    self.display()
            timeout = interval

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Draw the bar in place on a terminal, or append a line to a log."""
        if self._is_terminal:
            return super().display(msg, pos)
        if msg is None:
            self.fp.write(f"{self}\n")
            self.fp.flush()
        return False

    def close(self) -> None:
        """Stop the timer thread and remove the bar."""
        self._is_closed.set()
        super().close()


def report_wait(description: str) -> ProgressBar:
    """Return a context manager that shows `description` and the elapsed time, for an operation with no item count."""
    return ProgressBar(description, bar_format="{desc} [{elapsed}]")
