"""An object in a child process, whose methods run without this process's GIL.

The child is a new interpreter. A fork would inherit the run's lock, its sockets and CUDA's threads, and
multiprocessing's spawn would import the user's script again.
"""

import gc
import io
import os
import pickle
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from types import FunctionType
from typing import IO, Any, ClassVar, NoReturn

from .errors import STOP_SIGNALS, Interrupted, UserError
from .progress import ProgressBar

POLL_SECONDS, PUBLISH_SECONDS = 0.1, 0.5
ENTRY_POINT = "import sys; sys.path[:] = sys.argv[3:]; from dictlearn.worker import serve_requests; serve_requests()"
PROGRESS_STRUCT = struct.Struct("qq")  # The completed and the total work, in the file that a child shares.


class PolledProgressBar(ProgressBar):
    """A bar that calls `get_progress` for the completed and the total work. In a `Worker`, the parent draws it."""

    active: ClassVar["PolledProgressBar | None"] = None  # The most recently entered bar, until it exits.

    def __init__(self, description: str, get_progress: Callable[[], tuple[int, int]]) -> None:
        self.get_progress = get_progress
        super().__init__(description)

    def __enter__(self) -> "PolledProgressBar":
        PolledProgressBar.active = self
        return self

    def __exit__(self, *exception_info: object) -> None:
        PolledProgressBar.active = None
        self.close()

    def __str__(self) -> str:
        completed, total = self.get_progress()
        percentage = f": {min(1, completed / total):.0%}" if total else ""
        return f"{self.desc}{percentage} [{self.format_interval(self.format_dict['elapsed'])}]"


class _ImportCheckingPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            module = sys.modules.get(value.__module__)
            if value.__module__ == "__main__" or not getattr(module, "__spec__", None):
                raise pickle.PicklingError(f"a child process cannot import {value.__qualname__}")
        return NotImplemented


def pickle_for_worker(value: object) -> bytes | None:
    """Pickle `value`. Return None if a child could not load it, as for a class of a script, notebook or function."""
    buffer = io.BytesIO()
    try:
        _ImportCheckingPickler(buffer).dump(value)
    except Exception:  # An object's `__reduce__` may raise any exception.
        return None
    return buffer.getvalue()


class ThreadWorker:
    """Has the interface of `Worker`, for an object that cannot be sent to a child process. It shares the GIL."""

    def __init__(self, instance: object, stop: threading.Event) -> None:
        self._instance, self._stop = instance, stop
        self._executor = ThreadPoolExecutor(1)
        self._futures: list[Future] = []

    def submit(self, method: str, *arguments: object) -> None:
        self._futures.append(self._executor.submit(getattr(self._instance, method), *arguments))

    def wait_for_result(self, description: str) -> Any:
        """Return the result of the last call. `description` is unused, since the object draws its own progress."""
        while wait(self._futures, POLL_SECONDS).not_done:
            if self._stop.is_set():
                raise Interrupted
        futures, self._futures = self._futures, []
        return [future.result() for future in futures][-1]

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


class Worker:
    """Creates an object with `factory()` in a child process, and runs the submitted method calls on it in order.

    Args:
        stop: Once it is set, `wait_for_result` raises Interrupted.
        environment: Defaults for the child's environment variables.
    """

    def __init__(self, factory: Callable[[], object], stop: threading.Event, environment: Mapping[str, str]) -> None:
        self._connection, child_connection = Pipe()
        self._stop = stop
        self._progress_file = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = [child_connection.fileno(), self._progress_file.fileno()]
        process = subprocess.Popen(
            [sys.executable, "-c", ENTRY_POINT, *map(str, descriptors + sys.path)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env={**environment, **os.environ, "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"},
            start_new_session=True,
        )
        child_connection.close()
        self.close = weakref.finalize(self, _kill_process, process, self._connection, self._progress_file)
        self._pending_count = 0
        self._connection.send_bytes(pickle.dumps(factory))  # `send` would share tensors, not copy them.

    def submit(self, method: str, *arguments: object) -> None:
        """Queue a call of the object's `method`, without waiting for its result."""
        self._pending_count += 1
        with suppress(ConnectionError):  # `wait_for_result` reports that the child has exited.
            self._connection.send((method, arguments))

    def _read_progress(self) -> tuple[int, int]:
        record = os.pread(self._progress_file.fileno(), PROGRESS_STRUCT.size, 0)
        return PROGRESS_STRUCT.unpack(record) if record else (0, 0)

    def wait_for_result(self, description: str) -> Any:
        """Return the result of the last submitted call. Raise the exception of that call or of an earlier one.

        A long wait shows `description` and the progress of the child's active `PolledProgressBar`.
        """
        with PolledProgressBar(description, self._read_progress):
            return self._receive_results()

    def _receive_results(self) -> Any:
        result = None
        while self._pending_count:
            while not self._connection.poll(POLL_SECONDS):
                if self._stop.is_set():
                    raise Interrupted
            try:
                result, failure = self._connection.recv()
            except (EOFError, ConnectionError):
                raise OSError("a process that prepares the text has ended; the host may be out of memory") from None
            self._pending_count -= 1
            if failure:
                raise failure
        return result


def _kill_process(process: subprocess.Popen, connection: Connection, progress_file: IO[bytes]) -> None:
    process.kill()
    process.wait()
    connection.close()
    progress_file.close()


def _publish_progress(descriptor: int) -> NoReturn:
    while True:
        progress_bar = PolledProgressBar.active
        progress = (0, 0) if progress_bar is None else progress_bar.get_progress()
        os.pwrite(descriptor, PROGRESS_STRUCT.pack(*progress), 0)
        time.sleep(PUBLISH_SECONDS)


def _receive_requests(connection: Connection, requests: SimpleQueue) -> NoReturn:
    """Queue incoming requests. Exit the process when the parent has exited, even during a call."""
    try:
        while True:
            requests.put(connection.recv_bytes())
    finally:
        os._exit(0)


def serve_requests() -> NoReturn:
    """Run the child's main loop. Stop signals are ignored, since a scheduler may signal every process of a job.

    The parent terminates the child.
    """
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    connection, requests = Connection(int(sys.argv[1])), SimpleQueue[bytes]()
    threading.Thread(target=_receive_requests, args=(connection, requests), daemon=True).start()
    threading.Thread(target=_publish_progress, args=(int(sys.argv[2]),), daemon=True).start()
    gc.set_threshold(100_000)  # Frequent collections would scan the queued passages repeatedly.
    instance = pickle.loads(requests.get())()
    while True:
        method, arguments = pickle.loads(requests.get())
        reply: tuple[object, Exception | None]
        try:
            reply = getattr(instance, method)(*arguments), None
        except (UserError, OSError) as error:
            reply = None, error
        except Exception:
            reply = None, RuntimeError(f"{method} failed in a worker process:\n{traceback.format_exc()}")
        try:
            connection.send(reply)
        except ConnectionError:
            os._exit(0)
