"""Metrics logging: metrics.jsonl, the progress bar, and the optional upload to Weights & Biases."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ..config.schema import Config
from ..progress import ProgressBar

logger = logging.getLogger(__name__)

WANDB_GRACE_SECONDS = 30


class StepTimer:
    """Measures the mean duration of a code section. On a GPU it uses CUDA events, so timing never blocks a step."""

    def __init__(self, device: torch.device) -> None:
        self.is_gpu = device.type == "cuda"
        self.intervals: list[tuple[Any, Any]] = []

    def _record_time(self) -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if self.is_gpu else time.perf_counter()

    @contextmanager
    def measure_step(self) -> Iterator[None]:
        start = self._record_time()
        yield
        self.intervals.append((start, self._record_time()))

    def pop_mean_seconds(self) -> float:
        """Return the mean duration in seconds since the previous call, and clear the measurements."""
        if self.is_gpu:
            self.intervals[-1][1].synchronize()
        intervals, self.intervals = self.intervals, []
        return sum(a.elapsed_time(b) / 1000 if self.is_gpu else b - a for a, b in intervals) / len(intervals)


class MetricsLogger(ExitStack):
    """Writes metrics on the main rank only. The file is truncated to `length` bytes, which a checkpoint recorded."""

    def __init__(self, path: Path, config: Config, is_main: bool, step: int, length: int) -> None:
        super().__init__()
        self.file = self.enter_context(open(path if is_main else os.devnull, "ab"))  # noqa: SIM115
        self.is_main = is_main
        if is_main:
            if self.file.tell() < length:  # The file has been truncated, possibly within a line.
                length = path.read_bytes().rfind(b"\n") + 1
            self.file.seek(self.file.truncate(length))
        progress_bar = ProgressBar("Training", total=config.step_count, initial=step, unit="step", leave=True)
        self.progress_bar = self.enter_context(progress_bar)
        if is_main and config.wandb.project:
            self._start_wandb(path, config.wandb.project, config.wandb.mode)

    def _start_wandb(self, path: Path, project: str, mode: str) -> None:
        """Start the uploader in a subprocess without a terminal, so that it cannot prompt, block or end the run."""
        script = Path(__file__).with_name("wandb_copy.py")
        command = [sys.executable, "-P", str(script), str(path), project, mode]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

        @self.callback
        def stop_process() -> None:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=WANDB_GRACE_SECONDS)
            process.kill()

    def write_rows(self, rows: list[dict[str, Any]]) -> None:
        self.file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
        self.file.flush()
        summaries = (f"{row['dictionary']} L0 {row['l0']:.1f} FVU {row['fvu']:.3f}" for row in rows)
        self.progress_bar.set_postfix_str(" | ".join(summaries), False)

    def log_warning(self, message: str) -> None:
        if self.is_main:
            with self.progress_bar.external_write_mode(sys.stderr):
                logger.warning(message)

    def sync_file(self) -> int:
        """Sync the file to disk and return its size in bytes."""
        if self.is_main:
            os.fsync(self.file.fileno())
        return self.file.tell()
