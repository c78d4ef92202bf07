"""Rules that predict from token text where a feature is active. They can be evaluated on any text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_LABEL_VALUES = 5  # values listed in the string form of a clause

TOKEN_KIND_PATTERNS = {
    "a number": r"\s*[\d,.]*\d",
    "a capitalised word": r" [A-Z][a-z]\w*",
    "a word in capitals": r" ?[A-Z]{2,}",
    "whitespace": r"\s+",
    "punctuation": r"\s*[^\w\s]+\s*",
    **{
        f"a word in -{suffix}": rf" ?[a-z]{{2,}}{suffix}"
        for suffix in ("ing", "ed", "ly", "ion", "ions", "ment", "ity", "al", "s")
    },
    "a word": r" [a-z]+",
    "the rest of a word, or a line's first": r"\w+",
    "another token": r"(?s:.*)",
}
_TOKEN_KIND_REGEX = re.compile("|".join(f"((?:{pattern})\\Z)" for pattern in TOKEN_KIND_PATTERNS.values()))


def _classify_tokens(pieces: Sequence[str]) -> list[str]:
    names = [*TOKEN_KIND_PATTERNS]
    return [names[match.lastindex - 1] for match in map(_TOKEN_KIND_REGEX.match, pieces) if match and match.lastindex]


def _shift_values(values: Sequence[str], offset: int) -> list[str]:
    return [values[i - offset] if 0 <= i - offset < len(values) else "" for i in range(len(values))]


def _measure_lines(pieces: Sequence[str]) -> np.ndarray:
    """Return [3, tokens]: characters since the last newline, previous line length, and maximum line length so far."""
    rows, column, last, longest = [], 0, 0, 0
    for piece in pieces:
        for part_index, part in enumerate(piece.split("\n")):
            if part_index:
                last, longest, column = column, max(longest, column), 0
            column += len(part)
        rows.append((column, last, longest))
    return np.array(rows).reshape(-1, 3).T


def _count_remaining_characters(pieces: Sequence[str]) -> np.ndarray:
    column, _, longest = _measure_lines(pieces)
    return np.where((longest > 0) & (column > 0), np.maximum(longest - column, 0), -1)


# Categorical token properties, computed from the text alone. A clause on one lists the accepted values.
CATEGORICAL_PROPERTIES: dict[str, Callable[[Sequence[str]], list[str]]] = {
    "on": list,
    "after": lambda pieces: _shift_values(pieces, 1),
    "before": lambda pieces: _shift_values(pieces, -1),
    "ending": lambda pieces: [first + second for first, second in zip(_shift_values(pieces, 1), pieces)],
    "on a kind": _classify_tokens,
    "after a kind": lambda pieces: _shift_values(_classify_tokens(pieces), 1),
}
# Numeric token properties, −1 where undefined. A clause on one has [minimum, maximum]; a None maximum is unbounded.
NUMERIC_PROPERTIES: dict[str, Callable[[Sequence[str]], np.ndarray]] = {
    "position": lambda pieces: np.arange(len(pieces)),
    "token length": lambda pieces: np.array([*map(len, pieces)]),
    "character count": lambda pieces: _measure_lines(pieces)[0],
    "last line's length": lambda pieces: _measure_lines(pieces)[1],
    "characters remaining": _count_remaining_characters,
}


class Clause(NamedTuple):
    """A condition on one categorical or numeric token property."""

    about: str  # a key of CATEGORIES or VARIABLES
    values: list[Any]

    def holds(self, pieces: Sequence[str]) -> np.ndarray:
        """Return a mask, [tokens], of the tokens in `pieces` that satisfy this clause."""
        if self.about in CATEGORICAL_PROPERTIES:
            return np.array([value in self.values for value in CATEGORICAL_PROPERTIES[self.about](pieces)], bool)
        values = NUMERIC_PROPERTIES[self.about](pieces)
        low, high = self.values
        return (low <= values) & (values <= (np.inf if high is None else high))

    def __str__(self) -> str:
        if self.about in NUMERIC_PROPERTIES:
            low, high = self.values
            return f"at {self.about} {low} " + ("or more" if high is None else f"to {high}")
        values = self.values[:MAX_LABEL_VALUES]
        labels = values if self.about.endswith("a kind") else [json.dumps(item, ensure_ascii=False) for item in values]
        suffix = f" and {len(self.values) - MAX_LABEL_VALUES} more" * (len(self.values) > MAX_LABEL_VALUES)
        return f"{self.about.removesuffix(' a kind')} {', '.join(labels)}{suffix}"


class Rule(NamedTuple):
    """A disjunction of cases, each of which is a conjunction of clauses."""

    cases: list[list[Clause]]

    @classmethod
    def from_json(cls, cases: list[list[dict[str, Any]]]) -> Rule:
        return cls([[Clause(**clause) for clause in case] for case in cases])

    def to_json(self) -> list[list[dict[str, Any]]]:
        return [[clause._asdict() for clause in case] for case in self.cases]

    def holds(self, pieces: Sequence[str]) -> np.ndarray:
        """Return a mask, [tokens], of the tokens that satisfy this rule. `pieces` is the text of each token."""
        return np.any([np.all([clause.holds(pieces) for clause in case], 0) for case in self.cases], 0)

    def __str__(self) -> str:
        return "; or ".join(" ".join(map(str, case)) for case in self.cases)
