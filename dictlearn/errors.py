"""Errors that the user can fix, and how commands report them."""

import difflib
import signal
import sys
from collections.abc import Callable, Iterable

from .allocator import keep_freed_memory

# Sent by Ctrl-C, torchrun, a closed terminal, and by SLURM and submitit before a time limit.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
)


class UserError(ValueError):
    """Invalid input. The message names the cause and the setting to change; commands print no traceback."""


class CorruptFileError(UserError):
    """A stored file is truncated, or does not match its checksum."""


class Interrupted(Exception):
    """The run was stopped by a signal."""


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """Return an error for a `name` that is not in `choices`, which suggests the closest match."""
    matches = difflib.get_close_matches(str(name), list(choices), n=1, cutoff=0)
    return UserError(f"unknown {kind} {name!r}; the nearest is {matches[0]!r}")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_posix() -> None:
    """Raise UserError on Windows, which lacks the signals, file locks and Triton build that training needs."""
    if sys.platform == "win32":
        raise UserError("dictlearn does not run on Windows itself; install and run it in WSL 2 (wsl --install)")


def run_command(command: Callable[[], object]) -> None:
    """Call `command`, and convert a UserError, OSError or Interrupted into a message and exit status 1."""
    try:
        require_posix()
        keep_freed_memory()
        command()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except Interrupted as interruption:
        sys.exit(str(interruption))
    except KeyboardInterrupt:
        sys.exit(130)
