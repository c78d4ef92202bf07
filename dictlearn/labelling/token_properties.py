"""The properties that rules test, as an integer code for each token, with an index from codes to tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..features.rules import CATEGORICAL_PROPERTIES, NUMERIC_PROPERTIES
from ..progress import ProgressBar
from ..storage.spools import ArraySpool, allocate_on_disk
from .sample import LabellingSample, SampleSplit

VARIABLE_LIMIT = 160  # Numeric properties are clipped to this value, and ranges that reach it are open-ended.


class CodeColumn:
    """One property on the tokens of one split. A query's time depends on its rows, not on the size of the split."""

    def __init__(self, codes: np.ndarray, code_count: int) -> None:
        self.codes, self.totals = codes, np.bincount(codes, minlength=code_count)
        self._starts = np.r_[0, self.totals.cumsum()]
        self._sorted_rows = allocate_on_disk(len(codes), np.int64)
        self._sorted_rows[:] = np.argsort(codes, kind="stable")

    def find_rows(self, codes: np.ndarray) -> np.ndarray:
        """Return the rows that have one of `codes`."""
        parts = (self._sorted_rows[self._starts[code] : self._starts[code + 1]] for code in codes.tolist())
        return np.concatenate([self._sorted_rows[:0], *parts])

    def count_codes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct codes at `rows`, in ascending order, and their counts."""
        if len(self.totals) > 16 * len(rows):
            return np.unique(self.codes[rows], return_counts=True)
        counts = np.bincount(self.codes[rows])
        return np.flatnonzero(counts), counts[counts > 0]

    def count_matches(self, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the number of `rows` that have each of `codes`."""
        present_codes, counts = self.count_codes(rows)
        indices = np.searchsorted(present_codes, codes)
        return np.r_[counts, 0][indices] * (np.r_[present_codes, -1][indices] == codes)


class TokenProperty(NamedTuple):
    fitting: CodeColumn
    scoring: CodeColumn
    names: list[str] | None  # Each code's value. None for a numeric property, whose code is its value + 1.


def _encode_categories(key: str, code_by_value: dict[str, int], pieces: Sequence[str]) -> list[int]:
    return [code_by_value.setdefault(value, len(code_by_value)) for value in CATEGORICAL_PROPERTIES[key](pieces)]


def _encode_numbers(key: str, pieces: Sequence[str]) -> np.ndarray:
    return NUMERIC_PROPERTIES[key](pieces).clip(-1, VARIABLE_LIMIT) + 1


def _encode_split(split: SampleSplit, encoders: dict[str, Callable]) -> dict[str, np.ndarray]:
    spools = {key: ArraySpool(np.int32) for key in encoders}
    starts = split.sequences.token_starts
    bounds = np.searchsorted(split.kept, starts)
    for index, sequence in enumerate(ProgressBar("Describing tokens", split.sequences, unit="sequence")):
        pieces, positions = sequence.pieces, split.kept[bounds[index] : bounds[index + 1]] - starts[index]
        for key, encode in encoders.items():
            spools[key].extend(np.asarray(encode(pieces))[positions])
    return {key: spool.map_array() for key, spool in spools.items()}


def compute_properties(sample: LabellingSample) -> dict[str, TokenProperty]:
    """Return every categorical and numeric property, by key, on the tokens that have features."""
    vocabularies: dict[str, dict[str, int]] = {key: {} for key in CATEGORICAL_PROPERTIES}
    encoders: dict[str, Callable] = {key: partial(_encode_categories, key, vocabularies[key]) for key in vocabularies}
    encoders |= {key: partial(_encode_numbers, key) for key in NUMERIC_PROPERTIES}
    fitting, scoring = (_encode_split(split, encoders) for split in (sample.fitting, sample.scoring))
    properties = {}
    for key in ProgressBar("Indexing tokens", encoders, unit="property"):
        names = list(vocabularies.pop(key)) if key in vocabularies else None
        code_count = VARIABLE_LIMIT + 2 if names is None else len(names)
        columns = CodeColumn(fitting[key], code_count), CodeColumn(scoring[key], code_count)
        properties[key] = TokenProperty(*columns, names)
    return properties
