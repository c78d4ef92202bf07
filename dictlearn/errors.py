"""Errors that the user can fix, and how commands report them."""

import difflib
import signal
import sys
from collections.abc import Callable, Iterable

from .allocator import keep_freed_memory

# Sent by Ctrl-C, torchrun, a closed terminal, and by SLURM and submitit before a time limit.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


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


def run_command(command: Callable[[], object]) -> None:
    """Call `command`, and convert a UserError, OSError or Interrupted into a message and exit status 1."""
    keep_freed_memory()
    try:
        command()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except Interrupted as interruption:
        sys.exit(str(interruption))
    except KeyboardInterrupt:
        sys.exit(130)
