"""Output directories. One process writes to each, and its files appear together, once all are complete."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import filelock

from ..errors import UserError
from ..progress import report_wait
from .files import find_existing_ancestor, sync_path, sync_tree

LOCK_NAME, STAGING_NAME, COMPLETE_NAME = ".lock", ".partial", ".complete"
LEASE_SUFFIX = "-lease"
LEASE_SECONDS = 30.0  # A lease that is not renewed for this long belongs to a dead process.


def require_writable(directory: Path) -> None:
    existing = find_existing_ancestor(directory)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"cannot write to {directory}; choose another --out")


def _supports_flock(directory: Path) -> bool:
    """Return False on a file system without flock, such as Lustre mounted with noflock."""
    import fcntl

    with TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def _create_lock(path: Path, is_blocking: bool, **options: Any) -> filelock.BaseFileLock:
    """Return a lock that a killed process, on any host, does not keep: flock, or else a lease that a thread renews."""
    if _supports_flock(path.parent):
        return filelock.FileLock(path, timeout=-1 if is_blocking else 0, **options)
    timeout = -1 if is_blocking else 1.2 * LEASE_SECONDS
    return filelock.SoftFileLease(f"{path}{LEASE_SUFFIX}", lease_duration=LEASE_SECONDS, timeout=timeout, **options)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive write lock for `path`, blocking until it is available. It is reentrant within a thread."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _create_lock(path.resolve().with_name(".write.lock"), is_blocking=True, is_singleton=True):
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Raise UserError if another process holds the lock.

    On exit, the directories that were created here are removed if they are empty.
    """
    require_writable(directory)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = _create_lock(directory / LOCK_NAME, is_blocking=False)
    try:
        with report_wait(f"Waiting for the lock on {directory} to expire"):
            lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another process is writing to {directory}; wait for it, or choose another --out") from None
    try:
        yield
    finally:
        (directory / LOCK_NAME).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):  # not empty
            for path in created:
                path.rmdir()


def _move_complete_files(directory: Path) -> None:
    """Move a complete output into `directory`, JSON manifests last. A second call finishes an interrupted move."""
    if (complete := directory / COMPLETE_NAME).exists():
        for entry in sorted(complete.iterdir(), key=lambda entry: entry.suffix == ".json"):
            entry.replace(directory / entry.name)
        complete.rmdir()
        sync_path(directory)


@contextmanager
def _stage_output(directory: Path, validate: Callable[[], None], is_resumable: bool = False) -> Iterator[Path]:
    """Yield a staging directory inside `directory`, which is never replaced since it may be a mount point or a link."""
    staging = directory / STAGING_NAME
    with lock_directory(directory):
        _move_complete_files(directory)
        validate()
        if not is_resumable:
            shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
        staging.mkdir(exist_ok=True)
        try:
            yield staging
        except BaseException:
            if not is_resumable or not any(staging.iterdir()):
                shutil.rmtree(staging, ignore_errors=True)
            raise
        with report_wait(f"Flushing {directory.name} to disk"):
            sync_tree(staging)
        staging.rename(directory / COMPLETE_NAME)
        _move_complete_files(directory)


def create_output_directory(path: str | Path, is_resumable: bool = False) -> AbstractContextManager[Path]:
    """Yield a staging directory whose contents move to `path`, which must be new or empty, on success.

    If `is_resumable`, the staged files are kept after a failure, and the next call reuses them.
    """
    directory = Path(path).expanduser().resolve()

    def require_empty() -> None:
        ignored_names = {LOCK_NAME, LOCK_NAME + LEASE_SUFFIX, STAGING_NAME, "lost+found"}
        if any(entry.name not in ignored_names for entry in directory.iterdir()):
            raise UserError(f"{directory} already exists; choose a new or empty directory")

    return _stage_output(directory, require_empty, is_resumable)


def resolve_results_directory(output_path: str | None, parent: str, name: str) -> Path:
    """Return `output_path` if it is set; else `parent`/`name` if `parent` is a local directory; else `name`."""
    default_path = Path(parent, name) if Path(parent).is_dir() else Path(name)
    return Path(output_path).expanduser() if output_path else default_path


def replace_results(
    directory: Path, title: str | tuple[str, ...], data_names: Sequence[str], page_name: str = "report.html"
) -> AbstractContextManager[Path]:
    """Yield a staging directory for a page and its data files, which on success replace those in `directory`.

    Existing files with those names must be this command's output: a page whose title begins with `title`, or with
    any of a tuple of titles, and its data files. Otherwise UserError is raised.
    """
    prefixes = [f"<title>{text}".encode() for text in ([title] if isinstance(title, str) else title)]

    def require_replaceable() -> None:
        page = directory / page_name
        existing = [path for path in (page, *map(directory.joinpath, data_names)) if path.exists()]
        content = page.read_bytes() if page.is_file() else b""
        if existing and not (existing[1:] and any(prefix in content for prefix in prefixes)):
            raise UserError(f"{existing[0]} exists and was not written by this command; choose another --out")

    return _stage_output(directory, require_replaceable)
