"""The shard types of a corpus. All are picklable, so that they can be sent to the reader process."""

import re
import sysconfig
import time
from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from ..errors import UserError, get_first_line
from . import hub, readers
from .readers import Location, MeasuredRow, Row


class InvalidRowError(UserError):
    """A row of the shard `shard_index` cannot be used. A run that stops on one accepts changes to that shard."""

    def __init__(self, message: str, shard_index: int) -> None:
        super().__init__(message, shard_index)
        self.shard_index = shard_index

    def __str__(self) -> str:
        return self.args[0]


class Shard:
    """One file or dataset shard of a corpus."""

    name: str
    origin: object  # The path or the name that error messages show.
    stamp: str = ""  # Changes whenever the content may have changed. Empty if there is no cheap check.
    byte_count: int = 0  # 0 if the size is unknown.

    def read_measured_rows(self, part: range | None = None) -> Iterator[MeasuredRow]:
        """Read the whole shard, or one of the parts that `split_into_parts` returns. An unknown fraction is 0."""
        raise NotImplementedError

    def split_into_parts(self, part_bytes: int) -> list[tuple[range, int]]:
        """Return independently readable parts of about `part_bytes`, with their sizes; none without random access."""
        return []

    def describe_location(self, location: Location) -> str:
        return readers.describe_location(self.origin, location)


def get_stamp(path: Path) -> str:
    """Return the size, mtime and ctime of `path` as one string."""
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


class FileShard(Shard):
    def __init__(self, path: Path, column: str | None, is_verbatim: bool) -> None:
        self.path, self.column, self.is_verbatim = path, column, is_verbatim
        self.name, self.origin, self.stamp, self.byte_count = path.name, path, get_stamp(path), path.stat().st_size

    def read_measured_rows(self, part: range | None = None) -> Iterator[MeasuredRow]:
        return readers.read_measured_file(self.path, self.column, self.is_verbatim, part)

    def split_into_parts(self, part_bytes: int) -> list[tuple[range, int]]:
        return [] if self.is_verbatim else readers.split_file(self.path, part_bytes)


class SavedDatasetShard(Shard):
    """A `datasets.Dataset` from `save_to_disk`. Its parts are ranges of rows."""

    name = "shard 0"

    def __init__(self, dataset: Any, directory: Path, column: str | None) -> None:
        self.dataset, self.origin, self.column = dataset, directory, column
        self.stamp = " ".join(map(get_stamp, sorted(directory.rglob("*.arrow"))))
        self.byte_count = dataset.data.nbytes

    def read_measured_rows(self, part: range | None = None) -> Iterator[MeasuredRow]:
        part = part or range(len(self.dataset))
        rows = self.dataset.select(part) if part else ()
        with readers.name_errors(self.origin):
            for read_count, row in enumerate(rows, 1):
                parsed_rows = readers.parse_rows([(f"row {part.start + read_count}", row)], self.column)
                yield from ((read_count / len(part), parsed_row) for parsed_row in parsed_rows)

    def split_into_parts(self, part_bytes: int) -> list[tuple[range, int]]:
        return readers.split_rows(len(self.dataset), self.byte_count, part_bytes)


class HubShard(Shard):
    """One shard of a streamed `datasets.IterableDataset`, which supports only sequential reads."""

    def __init__(self, stream: Any, index: int, source: str, column: str | None, commit: str | None) -> None:
        self.stream, self.index, self.source, self.column = stream, index, source, column
        self.name, self.origin, self.stamp = f"shard {index}", f"{source}, shard {index}", commit or ""
        self.retry_seconds = hub.RETRY_SECONDS

    def _stream_rows(self, skipped_count: int) -> Iterator[tuple[int, Any]]:
        """Yield (row number, raw row), counting from 1. A failed read is retried from the same row."""
        failure_count = 0
        while True:
            try:
                for row in self.stream.shard(self.stream.num_shards, self.index).skip(skipped_count):
                    skipped_count, failure_count = skipped_count + 1, 0
                    yield skipped_count, row
                return
            except Exception as error:  # datasets propagates the errors of several HTTP and file libraries.
                is_first_row = not self.index and not skipped_count
                is_bad_input = is_first_row and not hub.is_transient(error)
                if is_bad_input or failure_count == len(self.retry_seconds):
                    raise UserError(f"could not read {self.source}: {get_first_line(error)}") from error
                time.sleep(self.retry_seconds[failure_count])
                failure_count += 1

    def read_numbered_rows(self, skipped_count: int) -> Iterator[tuple[int, list[Row]]]:
        """Yield (row number, documents) for each row after the first `skipped_count`."""
        for row_number, row in self._stream_rows(skipped_count):
            with readers.name_errors(self.describe_location("")):
                documents = list(readers.parse_rows([(f"row {row_number}", row)], self.column))
            yield row_number, documents

    def read_measured_rows(self, part: range | None = None) -> Iterator[MeasuredRow]:
        return ((0.0, row) for _, rows in self.read_numbered_rows(0) for row in rows)


def _read_sotu() -> Iterator[str]:
    """Read the State of the Union addresses, from the American Presidency Project (Peters and Woolley)."""
    directory = Path(str(distribution("sotu").locate_file("sotu/data/speeches")))
    return (path.read_text(encoding="utf-8") for path in sorted(directory.glob("*.txt")))


def _read_pydoc() -> Iterator[str]:
    """Read the prose paragraphs of the Python language reference, which ships with Python."""
    from pydoc_data.topics import topics

    emitted_paragraphs: set[str] = set()
    for _, topic in sorted(topics.items()):
        paragraphs = [" ".join(part.split()) for part in topic.split("\n\n")]
        prose = [
            text
            for text in paragraphs
            if len(text) > 120 and not re.search(r"::=|>>>|[-=|*]{3}", text) and text not in emitted_paragraphs
        ]
        emitted_paragraphs.update(prose)
        if prose:
            yield "\n\n".join(prose)


def _read_stdlib() -> Iterator[Any]:
    """Read the source of Python's standard library, without its tests."""
    directory = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "unittest", "urllib"
    paths = [*directory.glob("[a-z]*.py"), *(path for name in packages for path in directory.glob(f"{name}/*.py"))]
    for path in sorted(paths):
        yield from (document for _, (_, document) in readers.read_measured_file(path, None, True, None))


BUILTIN_READERS: dict[str, Callable[[], Iterator[str]]] = {
    "builtin:sotu": _read_sotu,
    "builtin:pydoc": _read_pydoc,
    "builtin:stdlib": _read_stdlib,
}
BUILTIN_TITLES = {
    "builtin:sotu": "State of the Union addresses (American Presidency Project)",
    "builtin:pydoc": "Python language reference (Python Software Foundation)",
    "builtin:stdlib": "Python standard library (Python Software Foundation)",
}


class BuiltinShard(Shard):
    def __init__(self, name: str) -> None:
        self.name = self.origin = name

    def read_measured_rows(self, part: range | None = None) -> Iterator[MeasuredRow]:
        return ((0.0, ("", document)) for document in BUILTIN_READERS[self.name]())
