"""Read a table of texts and their class labels."""

import io
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import fsspec.compression
import numpy as np
import pyarrow.parquet

from ..errors import UserError
from ..text.readers import COMPRESSIONS, get_format, name_errors
from ..text.tables import read_table_rows

DEFAULT_COLUMNS = ("text", "prompt"), ("label", "target")  # the second of each is that of sae-probes
DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
FORMATS = *DELIMITERS, ".jsonl", ".ndjson", ".json", ".parquet"
MAX_TEXTS, MAX_CLASSES, MIN_CLASS_TEXTS = 4000, 20, 30


class LabelledTexts(NamedTuple):
    """Texts, and a one-against-the-rest label for each class. Two classes make a single concept."""

    texts: list[str]
    concepts: dict[str, np.ndarray]  # boolean, [texts]


def _read_rows(path: Path, text_columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row's location and content. A JSON number keeps its digits, so that 3.1 and 3.10 are distinct."""
    if (suffix := get_format(path)) not in FORMATS:
        raise UserError(f"--labels must be one of {', '.join(FORMATS)}")
    decompress = fsspec.compression.compr[COMPRESSIONS.get(path.suffix.lower())]
    with path.open("rb") as file, decompress(file, mode="r") as stream:
        content = stream.read()
    if suffix == ".parquet":
        rows = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read(use_threads=False).to_pylist()
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        return
    try:
        lines = io.StringIO(text := content.decode("utf-8-sig"), newline=None)
    except UnicodeError:
        raise UserError("not UTF-8 text; save the file as UTF-8") from None
    if suffix in DELIMITERS:
        yield from ((f"line {number}", row) for number, row in read_table_rows(lines, DELIMITERS[suffix], text_columns))
    elif text.lstrip().startswith("["):
        yield from ((f"row {number}", row) for number, row in enumerate(json.loads(text, parse_float=Decimal), 1))
    else:
        for number, line in enumerate(lines, 1):
            try:
                yield from [(f"line {number}", json.loads(line, parse_float=Decimal))] if line.strip() else []
            except ValueError as error:
                raise UserError(f"line {number}: not JSON ({error}); expected one object a line") from None


def _get_cell(row: Mapping[str, Any], columns: Sequence[str]) -> Any:
    """Return the value of the first of `columns` that `row` has, ignoring case and surrounding whitespace, or None."""
    cells = {name.strip().casefold(): value for name, value in row.items()}
    return next((cells[key] for column in columns if (key := column.strip().casefold()) in cells), None)


def _normalize_label(label: Any) -> str:
    """Return the class name, without letter case or surrounding whitespace. A missing label is the empty string.

    A string is never parsed, so "3.10", "007" and "nan" are names. Of typed numbers, 1.0 equals 1 and NaN is missing,
    because pandas converts a column of integers with a missing value to floats.
    """
    if isinstance(label, float | Decimal):
        return "" if math.isnan(label) else str(label).removesuffix(".0").casefold()
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else "" if label is None else str(label)
    return unicodedata.normalize("NFC", text.strip().casefold())


def _read_pairs(path: Path, text_columns: Sequence[str], label_columns: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (text, label) of each row that has both."""
    pairs = []
    names: dict[str, Any] = {}
    for location, row in _read_rows(path, text_columns):
        if not isinstance(row, Mapping):
            raise UserError(f"{location}: expected an object with a text and a label, found {row!r:.60}")
        text, label = _get_cell(row, text_columns), _get_cell(row, label_columns)
        if not isinstance(text, str | None) or isinstance(label, list | dict):
            raise UserError(f"{location}: expected a string and one label, found {text!r:.60} and {label!r:.60}")
        names |= row
        if text and text.strip() and (label := _normalize_label(label)):
            pairs.append((text.strip().replace("\r\n", "\n"), label))
    if not pairs:
        raise UserError(
            f"no row has both {text_columns[0]!r} and {label_columns[0]!r}; the columns are {[*names]}. "
            "Set --label-columns TEXT LABEL"
        )
    return pairs


def read_labelled_texts(path: Path, columns: Sequence[str] | None = None) -> LabelledTexts:
    """Read a seeded sample of at most `MAX_TEXTS` rows. `columns` names the text column and the label column."""
    text_columns, label_columns = ([column] for column in columns) if columns else DEFAULT_COLUMNS
    with name_errors(path):
        pairs = sorted(_read_pairs(path, text_columns, label_columns))
        texts, labels = zip(*(pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))[:MAX_TEXTS]))
        counts = Counter(labels)
        classes = sorted(
            label
            for label, count in counts.most_common(MAX_CLASSES)
            if min(count, len(labels) - count) >= MIN_CLASS_TEXTS
        )
        if not classes:
            raise UserError(
                f"expected a class with at least {MIN_CLASS_TEXTS} texts in it and as many outside it; of "
                f"{len(labels):,} texts, the most frequent labels have {dict(counts.most_common(3))}"
            )
    concepts = {label: np.array(labels) == label for label in (classes[1:] if len(counts) == 2 else classes)}
    return LabelledTexts([*texts], concepts)
