"""Documents from local files, each with its location for error messages."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, repeat
from pathlib import Path
from typing import IO, Any

import fsspec.compression

from ..errors import UserError, get_first_line
from .documents import DEFAULT_COLUMNS, LAYOUT_COLUMNS, Document, find_column, parse_row
from .passages import chunk_text
from .tables import read_table_rows

TEXT_DOCUMENT_CHARS = 8192  # Plain text has no rows, so it is split into documents of this size.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
PREFIX_CHARS, MAX_ARRAY_CHARS = 4096, 500_000_000
LINE_COUNT_CHUNK_BYTES = 1 << 24
PARQUET_BUFFER_BYTES, PARQUET_BATCH_BYTES, MAX_PARQUET_BATCH_ROWS = 1 << 16, 1 << 18, 256
MEASURED_BLOCK_BYTES = 1 << 17  # File offsets are rounded up to this, a multiple of the decompressors' read sizes.

Location = str | int  # "line 7", "row 7", "" in plain text, or a byte offset whose line has not been counted
Row = tuple[Location, Document]
MeasuredRow = tuple[float, Row]  # The fraction of a file or part that has been read with this row, and the row.


class _LocatedError(Exception):
    """An invalid row. The arguments are its `Location` and the cause."""


def parse_rows(rows: Iterable[tuple[Location, Any]], column: str | None) -> Iterator[Row]:
    """Convert each dataset row to its documents. Call inside `name_errors`."""
    for location, row in rows:
        try:
            documents = parse_row(row, column)
        except UserError as error:
            raise _LocatedError(location, str(error)) from None
        for document in documents:
            yield location, document


def _read_text(file: IO[str], column: str | None) -> Iterator[Row]:
    def collapse_blank_lines() -> Iterator[str]:
        is_after_blank = True
        for line in file:
            if "\0" in line:
                raise UnicodeError
            if line.strip() or not is_after_blank:
                yield line if line.strip() else "\n"
            is_after_blank = not line.strip()

    return (("", document) for document in chunk_text(collapse_blank_lines(), TEXT_DOCUMENT_CHARS))


def _decode_json_lines(lines: Iterable[tuple[Location, str | bytes]]) -> Iterator[tuple[Location, Any]]:
    for location, line in lines:
        try:
            row = None if line.isspace() else json.loads(line)
        except UnicodeError:
            raise _LocatedError(location, "not UTF-8 text; save the file as UTF-8") from None
        except ValueError as error:
            raise _LocatedError(location, f"not JSON ({error}); expected one object a line") from None
        if row:
            yield location, row


def _read_json_lines(file: IO[str], column: str | None) -> Iterator[Row]:
    lines = ((f"line {line_number}", line) for line_number, line in enumerate(file, 1))
    return parse_rows(_decode_json_lines(lines), column)


def _read_json(file: IO[str], column: str | None) -> Iterator[Row]:
    """Read one JSON array of rows into memory. If the file does not start with an array, read it as JSON Lines."""
    prefix = file.read(PREFIX_CHARS)
    file.seek(0)
    if not re.match(r'\s*\[\s*[{"\[\]]', prefix):
        return _read_json_lines(file, column)
    text = file.read(MAX_ARRAY_CHARS)
    if file.read(1):
        raise UserError(f"a JSON array may have at most {MAX_ARRAY_CHARS:,} characters; save it as JSON Lines")
    return parse_rows(((f"row {row_number}", row) for row_number, row in enumerate(json.loads(text), 1)), column)


def _read_table(delimiters: str, file: IO[str], column: str | None) -> Iterator[Row]:
    rows = read_table_rows(file, delimiters, [column] if column else DEFAULT_COLUMNS)
    return parse_rows(((f"line {line}", row) for line, row in rows), column)


def _read_measured_parquet(file: IO[bytes], column: str | None, row_groups: range | None) -> Iterator[MeasuredRow]:
    """Read page by page, since a row group may be the whole file."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
    names = table.schema_arrow.names
    name = find_column(names, column)
    columns = [name, *(set(LAYOUT_COLUMNS) & set(names) - {name})]
    row_groups = row_groups or range(table.num_row_groups)
    skipped_count = sum(table.metadata.row_group(index).num_rows for index in range(row_groups.start))
    row_count, read_count = sum(table.metadata.row_group(index).num_rows for index in row_groups), 0
    for index in row_groups:
        group = table.metadata.row_group(index)
        batch_size = 1 + PARQUET_BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        # Without threads, nothing is still reading when a run stops in the middle of a file.
        for batch in table.iter_batches(min(batch_size, MAX_PARQUET_BATCH_ROWS), [index], columns, use_threads=False):
            locations = (f"row {row_number}" for row_number in count(skipped_count + read_count + 1))
            read_count += len(batch)
            yield from zip(repeat(read_count / row_count), parse_rows(zip(locations, batch.to_pylist()), name))


def _read_parquet(file: IO[bytes], column: str | None) -> Iterator[Row]:
    return (row for _, row in _read_measured_parquet(file, column, None))


def _read_verbatim(file: IO[str], column: str | None) -> Iterator[Row]:
    return (("", document) for document in chunk_text(file, TEXT_DOCUMENT_CHARS))


Reader = Callable[[Any, str | None], Iterator[Row]]
READERS: dict[str, Reader] = {
    ".txt": _read_text,
    ".text": _read_text,
    ".md": _read_text,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": partial(_read_table, ",;\t"),
    ".tsv": partial(_read_table, "\t,;"),
    ".parquet": _read_parquet,
}


def get_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring any compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_readable(path: Path) -> bool:
    return get_format(path) in (*READERS, ".zip")


def _read_stream(open_file: Callable[[], IO[bytes]], name: Path, reader: Reader, column: str | None) -> Iterator[Row]:
    decompress = fsspec.compression.compr[COMPRESSIONS.get(name.suffix.lower())]
    try:
        with open_file() as file, decompress(file, mode="r") as stream:
            decoded = stream if reader is _read_parquet else io.TextIOWrapper(stream, "utf-8-sig")
            yield from reader(decoded, column)  # `decoded` closes the file when it is no longer referenced.
    except UnicodeError:
        if reader is _read_parquet:
            raise
        with open_file() as file, decompress(file, mode="r") as stream:
            lines = enumerate(io.TextIOWrapper(stream, "utf-8", "surrogateescape"), 1)
            line_number = next(line_number for line_number, line in lines if re.search("[\0\udc80-\udcff]", line))
        raise _LocatedError(f"line {line_number}", "not UTF-8 text; save the file as UTF-8") from None


def _read_archive(file: IO[bytes], column: str | None) -> Iterator[Row]:
    """Read every file in a zip archive according to its suffix, except hidden files and __MACOSX."""
    with zipfile.ZipFile(file) as archive:
        for name in sorted(archive.namelist()):
            member = Path(name)
            if name.endswith("/") or any(part.startswith((".", "__MACOSX")) for part in member.parts):
                continue
            if get_format(member) not in (*READERS, ""):
                raise UserError(f"cannot read {name}; unpack the archive, and pass its directory")
            with name_errors(name):
                rows = _read_stream(partial(archive.open, name), member, READERS[get_format(member) or ".txt"], column)
                yield from ((f"{name}: {location}", document) for location, document in rows)


def describe_location(path: object, location: Location) -> str:
    """Format a file and a location in it. A byte offset is converted to its line."""
    if isinstance(location, int):
        with open(str(path), "rb") as file:
            offsets = range(0, location, LINE_COUNT_CHUNK_BYTES)
            sizes = (min(LINE_COUNT_CHUNK_BYTES, location - offset) for offset in offsets)
            line_number = 1 + sum(file.read(size).count(b"\n") for size in sizes)
        location = f"line {line_number}"
    return f"{path}: {location}".removesuffix(": ")


@contextmanager
def name_errors(path: object) -> Iterator[None]:
    """Raise any failure as a UserError that names `path`."""
    try:
        yield
    except _LocatedError as error:
        location, cause = error.args
        raise UserError(f"{describe_location(path, location)}: {cause}") from None
    except Exception as error:  # Each decompressor and parser has different exception types.
        raise UserError(f"{path}: {get_first_line(error)}") from None


def _measure_rows(rows: Iterable[Row], file: IO[bytes], byte_range: range, block_bytes: int) -> Iterator[MeasuredRow]:
    """Pair each row with the fraction of `byte_range` that `file` has been read to, rounded up to `block_bytes`."""
    offset = byte_range.start + block_bytes
    tolerance = block_bytes // 128  # zstd reads 3 bytes more than a block, which must not count as another block.
    for row in rows:
        if (current_offset := file.tell() - tolerance) > offset:
            offset = current_offset + -current_offset % block_bytes
        yield min(1.0, (offset - byte_range.start) / len(byte_range)), row


def read_measured_file(path: Path, column: str | None, is_verbatim: bool, part: range | None) -> Iterator[MeasuredRow]:
    """Read a whole file, or one of the parts that `split_file` returns.

    Args:
        is_verbatim: Keeps the file's indentation and blank lines, regardless of its suffix.
    """
    with name_errors(path), path.open("rb") as file:
        size = path.stat().st_size
        if path.suffix.lower() == ".parquet" and not is_verbatim:
            yield from _read_measured_parquet(file, column, part)
        elif part:
            rows = parse_rows(_decode_json_lines(_read_line_range(file, part)), column)
            yield from _measure_rows(rows, file, range(part.start, min(part.stop, size)), 1)
        elif get_format(path) == ".zip":
            yield from _measure_rows(_read_archive(file, column), file, range(size), MEASURED_BLOCK_BYTES)
        else:
            reader = _read_verbatim if is_verbatim else READERS[get_format(path) or ".txt"]
            files = chain([file], iter(partial(path.open, "rb"), None))  # An error is located by reading again.
            rows = _read_stream(partial(next, files), path, reader, column)
            yield from _measure_rows(rows, file, range(max(1, size)), MEASURED_BLOCK_BYTES)


def _read_line_range(file: IO[bytes], byte_range: range) -> Iterator[tuple[int, bytes]]:
    """Yield (byte offset, line) for the lines that begin in `byte_range`."""
    if byte_range.start:
        file.seek(byte_range.start - 1)
        file.readline(len(byte_range) + 1)  # The limit avoids reading a long line once for each part that it covers.
    offset = file.tell()
    while offset < byte_range.stop and (line := file.readline()):
        yield offset, line if offset else line.removeprefix(b"\xef\xbb\xbf")
        offset += len(line)


def split_file(path: Path, part_bytes: int) -> list[tuple[range, int]]:
    """Return independently readable parts, each with its size in bytes, or none for a format without random access.

    A part is a range of bytes in JSON Lines, and of row groups in Parquet.
    """
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        size = path.stat().st_size
        offsets = range(0, size, part_bytes)
        return [(range(offset, offset + part_bytes), min(part_bytes, size - offset)) for offset in offsets]
    if path.suffix.lower() != ".parquet":
        return []
    import pyarrow.parquet

    with name_errors(path):
        group_count = pyarrow.parquet.read_metadata(path).num_row_groups
    return split_rows(group_count, path.stat().st_size, part_bytes)


def split_rows(row_count: int, byte_count: int, part_bytes: int) -> list[tuple[range, int]]:
    """Divide rows or row groups, of `byte_count` bytes in all, into ranges of about `part_bytes`, with their sizes."""
    row_bytes = 1 + byte_count // max(1, row_count)
    stride = max(1, part_bytes // row_bytes)
    parts = [range(first, min(first + stride, row_count)) for first in range(0, row_count, stride)]
    return [(part, len(part) * row_bytes) for part in parts]
