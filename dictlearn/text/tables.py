"""Parsing of CSV and TSV files, as spreadsheets and scripts write them."""

import ast
import csv
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from ..errors import UserError
from .documents import LAYOUT_COLUMNS

HEADER_SEARCH_LINES = 20  # A title may precede the header.
ID_COLUMNS = "input_ids", *LAYOUT_COLUMNS  # Their cells are lists of integers.
CHAT_COLUMNS = "messages", "conversations"


def _normalize_name(name: str) -> str:
    return name.strip().casefold()


def _find_header(lines: Sequence[str], delimiters: str, columns: Sequence[str]) -> tuple[int, str]:
    """Return the header's index and delimiter: the first line that has one of `columns`, or else the first nonblank."""
    candidates = [(index, max(delimiters, key=line.count)) for index, line in enumerate(lines) if line.strip(" ,;\t\n")]
    for index, delimiter in candidates:
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
        if {*map(_normalize_name, cells)} & {*map(_normalize_name, columns)}:
            return index, delimiter
    return candidates[0] if candidates else (len(lines), delimiters[0])


def _read_quoted_rows(lines: Iterator[str], delimiter: str, skip_spaces: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the 0-based index of each row's first line, and the row's cells."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    line_index = 0
    try:
        for cells in rows:
            yield line_index, cells
            line_index = rows.line_num
    except csv.Error as error:
        raise _QuotingError(line_index, str(error)) from None


class _QuotingError(Exception):
    """Invalid quoting. The arguments are the index of the row's first line and the cause."""


def _read_tsv_rows(lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    """Like `_read_quoted_rows`, accepting both literal quotes (scripts) and quoted, escaped cells (spreadsheets)."""
    for line_index, line in (indexed_lines := enumerate(lines)):
        row_lines, last_line = [line], line
        while re.search(r'(?:^|\t)"(?:[^"\t]|"")*\Z', last_line) and last_line.endswith("\n"):  # A quoted cell is open.
            _, next_line = next(indexed_lines, (None, None))
            # The quote must close before any tab. Otherwise rows would be merged, or a cell split.
            if next_line is None or not re.match(r'(?:[^"\t]|"")*(?:"(?:\t|\n?\Z)|\n\Z)', next_line):
                raise _QuotingError(line_index, "a cell opens a quote that it does not close")
            row_lines.append(next_line)
            last_line = '"' + next_line  # Reopen the quote on this line, so that each line is searched only once.
        row = "".join(row_lines)
        cells = re.findall(r'\t("(?:[^"]|"")*"(?=\t|\Z)|[^\t]*)', "\t" + row.removesuffix("\n"))
        unquoted = [cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell for cell in cells]
        yield line_index, unquoted


def _parse_integers(cell: str, line_number: int) -> list[int]:
    words = cell.strip(" []()\n").replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise UserError(f"line {line_number}: expected token ids such as [1, 2, 3], found {cell!r:.60}")
    return [*map(int, words)]


def _parse_messages(cell: str, line_number: int) -> Any:
    """Parse a list of messages in JSON, or as the Python literal that pandas writes."""
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError):
            return parse(cell)
    raise UserError(f"line {line_number}: expected a list of messages, found {cell!r:.60}")


def _parse_cell(key: str, cell: str, line_number: int) -> Any:
    if key in CHAT_COLUMNS and cell.lstrip().startswith("["):
        return _parse_messages(cell, line_number)
    return _parse_integers(cell, line_number) if key in ID_COLUMNS else cell


def read_table_rows(file: IO[str], delimiters: str, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line number, cells by column name) for each row.

    Args:
        delimiters: The possible delimiters, the format's default first.
        columns: The requested column names in order of preference, which identify the header.
    """
    csv.field_size_limit(2**31 - 1)
    first_lines = list(islice(file, HEADER_SEARCH_LINES))
    header_index, delimiter = _find_header(first_lines, delimiters, columns)
    lines = chain(first_lines[header_index:], file)
    skip_spaces = f"{delimiter} " in "".join(first_lines[header_index : header_index + 1])
    is_tsv = delimiter == delimiters[0] == "\t"
    rows = _read_tsv_rows(lines) if is_tsv else _read_quoted_rows(lines, delimiter, skip_spaces)
    try:
        _, names = next(rows, (0, []))
        keys = [*map(_normalize_name, names)]
        column_indices = (keys.index(key) for key in map(_normalize_name, columns) if key in keys)
        min_cell_count = 1 + next(column_indices, len(names) - 1)
        for index, cells in rows:
            line_number = header_index + index + 1
            if not any(cell.strip() for cell in cells):
                continue
            if any(cell.strip() for cell in cells[len(names) :]):
                raise UserError(f"line {line_number} has more cells than the header; put quotes around the text")
            if len(cells) < min_cell_count:
                raise UserError(f"line {line_number} has {len(cells)} cells, and the header has {len(names)}")
            row = {name: _parse_cell(key, cell, line_number) for name, key, cell in zip(names, keys, cells)}
            yield line_number, row
    except _QuotingError as error:
        index, reason = error.args
        raise UserError(
            f"line {header_index + index + 1}: {reason}; put quotes around the whole cell, and double those inside it"
        ) from None
