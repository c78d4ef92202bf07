"""Atomic writes: a crash leaves either the old file or the new one."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import CorruptFileError, UserError
from ..progress import report_wait

CACHE_MANIFEST = "activations.json"  # marks a directory as an activation cache


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    for path in [*root.rglob("*"), root]:
        with suppress(FileNotFoundError):  # another rank's temporary file
            sync_path(path)


def get_temporary_path(path: Path) -> Path:
    """Return the hidden name under which `path` is written."""
    return path.with_name(f".{path.name}.partial")


def commit_atomically(path: Path) -> None:
    """Flush the file or directory at the temporary path to disk, then rename it to `path`."""
    with report_wait(f"Flushing {path.name} to disk"):
        sync_tree(get_temporary_path(path))
    get_temporary_path(path).replace(path)
    sync_path(path.parent)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    get_temporary_path(path).write_text(text, encoding="utf-8")
    commit_atomically(path)


def write_json(path: Path, value: object) -> None:
    """Write `value` as JSON, atomically. NaN and infinity raise ValueError."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """Read a JSON object. If `version` is given, its `format_version` must be present and no higher."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise CorruptFileError(f"{path} is damaged: {error}") from None
    if version is not None:
        if not isinstance(value, dict) or not isinstance(value.get("format_version"), int):
            raise UserError(f"{path} was not written by dictlearn: it has no format_version")
        if value["format_version"] > version:
            raise UserError(f"{path} has format version {value['format_version']}; upgrade dictlearn to read it")
    return value


def find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists())


def require_space(path: Path, byte_count: float, subject: str, advice: str) -> None:
    """Raise UserError if `byte_count` more bytes do not fit at `path`. `subject` begins the message."""
    free_bytes = shutil.disk_usage(find_existing_ancestor(path)).free
    if byte_count > free_bytes:
        sizes = f"about {byte_count / 1e9:,.1f} GB of disk, and {path} has {free_bytes / 1e9:,.1f} GB"
        raise UserError(f"{subject} {sizes}; {advice}")
