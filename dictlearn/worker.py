"""An object in a child process, whose methods run without this process's GIL.

The child is a new interpreter. A fork would inherit the run's lock, its sockets and CUDA's threads, and
multiprocessing's spawn would import the user's script again.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, NoReturn

from .errors import STOP_SIGNALS, Interrupted, UserError

POLL_SECONDS = 0.1
ENTRY_POINT = "import sys; sys.path[:] = sys.argv[2:]; from dictlearn.worker import serve_requests; serve_requests()"


class Worker:
    """Creates an object with `factory()` in a child process, and runs the submitted method calls on it in order.

    Args:
        stop: Once it is set, `wait_for_result` raises Interrupted.
        environment: Defaults for the child's environment variables.
    """

    def __init__(self, factory: Callable[[], object], stop: threading.Event, environment: Mapping[str, str]) -> None:
        self._connection, child_connection = Pipe()
        self._stop = stop
        process = subprocess.Popen(
            [sys.executable, "-c", ENTRY_POINT, str(child_connection.fileno()), *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_connection.fileno()],
            env={**environment, **os.environ, "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        child_connection.close()
        self.close = weakref.finalize(self, _kill_process, process, self._connection)
        self._pending_count = 0
        self._connection.send_bytes(pickle.dumps(factory))  # `send` would share tensors, not copy them.

    def submit(self, method: str, *arguments: object) -> None:
        """Queue a call of the object's `method`, without waiting for its result."""
        self._pending_count += 1
        with suppress(ConnectionError):  # `wait_for_result` reports that the child has exited.
            self._connection.send((method, arguments))

    def wait_for_result(self) -> Any:
        """Return the result of the last submitted call. Raise the exception of that call or of an earlier one."""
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


def _kill_process(process: subprocess.Popen, connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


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
