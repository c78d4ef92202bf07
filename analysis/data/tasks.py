"""Tasks: how a passage is formatted as a text, and how the tokens of that text are labelled.

A label has one number per token, and is NaN where it does not apply.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice, pairwise

import numpy as np
from torch import Tensor

from dictlearn.toolkit import DEFAULT_WRAP_WIDTHS, wrap_text

from .behaviours import Behaviour, Labels, Metric, Predictions, select_strided_tokens
from .vocabulary import get_vocabulary

LINE_END_WINDOW = 15  # With at most this many characters remaining, the next word may not fit.


@dataclass(frozen=True)
class Tokens:
    """A text, split into tokens at the tokenizer's offsets."""

    pieces: list[str]  # Their concatenation is the text.
    ids: list[int]
    facts: Mapping[str, float] = field(default_factory=dict)  # Metadata from `Task.write`, such as the line width.

    @cached_property
    def text(self) -> str:
        return "".join(self.pieces)

    @cached_property
    def ends(self) -> np.ndarray:
        """The character offset at which each token ends, [tokens]."""
        return np.cumsum([len(piece) for piece in self.pieces])

    def count(self, character: str) -> np.ndarray:
        """Return the number of occurrences of `character` in each token, [tokens]."""
        return np.array([piece.count(character) for piece in self.pieces])

    @cached_property
    def line(self) -> np.ndarray:
        """The index of the line in which each token ends, which is the number of newlines up to its end."""
        return self.count("\n").cumsum()


@dataclass(frozen=True)
class Task:
    """A function that formats passages, a function that labels the resulting tokens, and a behaviour."""

    name: str
    write: Callable[[str, np.random.Generator], tuple[str, Mapping[str, float]]]  # passage -> text and facts
    label: Callable[[Tokens], Labels]
    share: float = 1.0  # The task's share of the requested tokens, relative to wrapped prose.
    reads_code: bool = False  # Whether the passages are source code instead of prose.
    behaviour: Behaviour | None = None  # What interventions are scored by.

    def get_behaviour(self, label: str) -> Behaviour:
        """Return `behaviour`, or by default the next-token loss at the tokens that have `label`."""
        return self.behaviour or Behaviour("next_token", lambda labels: np.isfinite(labels[label]))


def where(condition: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Return `values` where `condition` is true, and NaN elsewhere."""
    return np.where(condition, values, np.nan)


def since(marks: np.ndarray) -> np.ndarray:
    """Return each token's distance from the last marked token before it, or from token 0 if there is none."""
    index = np.arange(len(marks))
    return index - np.maximum.accumulate(np.r_[0, index[:-1] * marks[:-1]])


def compute_common_labels(tokens: Tokens) -> Labels:
    """Return the labels that every task has."""
    return {
        "token": np.array(tokens.ids),
        "next_token": np.r_[tokens.ids[1:], np.nan],
        "position": np.arange(len(tokens.ids)),
        "token_length": np.array([len(piece) for piece in tokens.pieces]),
        "leading_space": np.array([piece.startswith(" ") for piece in tokens.pieces]),
        "tokens_in_line": since(tokens.count("\n") > 0),
        "line": tokens.line,
        "breaks": np.r_[tokens.count("\n")[1:] > 0, np.nan],
    }


def _write_wrapped(passage: str, rng: np.random.Generator) -> tuple[str, Mapping[str, float]]:
    width = int(rng.choice(DEFAULT_WRAP_WIDTHS))
    return wrap_text(passage, width), {"width": width}


def _find_repeated_breaks(text: str, ends: np.ndarray) -> np.ndarray:
    """Return whether each token ends a word that had a line break before the same next word earlier in `text`."""
    broken_pairs, is_repeat = set(), {}
    for word, next_word in pairwise(re.finditer(r"\S+", text)):
        is_repeat[word.end()] = (word[0], next_word[0]) in broken_pairs
        if text[word.end()] == "\n":
            broken_pairs.add((word[0], next_word[0]))
    return np.array([is_repeat.get(end, False) for end in ends.tolist()])


def _label_wrapped(tokens: Tokens) -> Labels:
    """Label wrapped prose.

    The width is known only after two full lines, so labels that depend on inferring it start on the third. The
    character count starts on the second, because on the first it is confounded with the position.
    """
    text, ends, line, width = tokens.text, tokens.ends, tokens.line, tokens.facts["width"]
    starts = np.array([0] + [index + 1 for index, character in enumerate(text) if character == "\n"])
    is_newline, count, width_known = tokens.count("\n") > 0, ends - starts[line], line >= 2
    line_length = where(is_newline & width_known, starts[line] - starts[line - 1] - 1)
    remaining = where(width_known & (count > 0), width - count)
    # A word after a line break has no leading space. The space is counted anyway, or the label would leak the break.
    next_length, word_length, length = np.full(len(ends), np.nan), np.full(len(ends), np.nan), np.nan
    for index in reversed(range(len(ends) - 1)):
        piece, rest = tokens.pieces[index + 1], text[ends[index] : ends[index] + 200]
        length = length + 1 if piece == "\n" else len(piece)
        next_length[index] = length
        if rest[:1].isspace() and rest.strip():
            word_length[index] = 1 + len(rest.split(None, 1)[0])
    margin = where(remaining <= LINE_END_WINDOW, remaining - word_length)
    return {
        "character_count": where((line >= 1) & (count > 0), count),
        "line_width": np.full(len(ends), width),
        "width_at_newline": where(is_newline & width_known, width),
        "line_length": line_length,
        "slack": width - line_length,
        "characters_remaining": remaining,
        "next_length": next_length,
        "next_word_length": word_length,
        "will_not_fit": where(np.isfinite(margin), margin < 0),
        "overflow": -margin,
        "new_overflow": where(~_find_repeated_breaks(text, ends), -margin),
    }


def _select_breaks(labels: Labels) -> np.ndarray:
    """Select the tokens before a line break, from the third line on."""
    return (labels["line"] >= 2) & (labels["breaks"] == 1)


def _select_non_breaks(labels: Labels) -> np.ndarray:
    return (labels["line"] >= 2) & (labels["breaks"] == 0) & select_strided_tokens(labels)


def _compute_newline_log_odds(predictions: Predictions) -> Tensor:
    return get_vocabulary(predictions.model).compute_newline_log_odds(predictions.logits)


def _get_next_word_regressor(labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return the next word's length, grouped by characters remaining."""
    return labels["next_word_length"].clip(max=LINE_END_WINDOW + 1), labels["characters_remaining"].clip(0).astype(int)


NEWLINE_LOG_ODDS = Metric(
    "newline_log_odds", lambda labels: _select_breaks(labels) | _select_non_breaks(labels), _compute_newline_log_odds
)
NEXT_WORD_SLOPE = Metric(
    "next_word_slope",
    lambda labels: np.isfinite(labels["overflow"]),
    _compute_newline_log_odds,
    _get_next_word_regressor,
)
LINE_BREAKING = Behaviour(
    "newline",
    _select_breaks,
    extra_metrics=(Metric("other_loss", _select_non_breaks), NEWLINE_LOG_ODDS, NEXT_WORD_SLOPE),
    patch_metric=NEWLINE_LOG_ODDS,
)


def _write_table(passage: str, rng: np.random.Generator) -> tuple[str, Mapping[str, float]]:
    words = cycle([word for word in passage.split() if word.isalpha()] or ["cell"])
    column_count = int(rng.integers(3, 10))
    rows = [[" ".join(islice(words, int(rng.integers(1, 4)))) for _ in range(column_count)] for _ in range(16)]
    rows.insert(1, ["---"] * column_count)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows), {"columns": column_count}


def _label_table(tokens: Tokens) -> Labels:
    """Label the separators that close a cell of the table body. Rows and columns are numbered from 1."""
    separators, column_count = tokens.count("|"), tokens.facts["columns"]
    row, column = np.divmod(separators.cumsum() - 1, column_count + 1)
    closes_cell = (separators == 1) & (row >= 2) & (column > 0)
    return {
        "table_row": where(closes_cell, row - 1),
        "table_column": where(closes_cell, column),
        "table_columns": np.full(len(separators), column_count),
        "columns_remaining": column_count - column,
    }


WRAPPED = Task("wrapped prose", _write_wrapped, _label_wrapped, behaviour=LINE_BREAKING)
TABLES = Task("markdown tables", _write_table, _label_table, share=0.15)
