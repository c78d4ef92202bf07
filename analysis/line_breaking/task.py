"""Prose that is wrapped at a fixed width: its labels, its behaviour and its variables."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from dictlearn.cli import report_wait
from dictlearn.toolkit import DEFAULT_WRAP_WIDTHS, DictionaryGroup, wrap_text

from ..data.behaviours import Behaviour, Labels, Metric, Predictions, select_strided_tokens
from ..data.labelling import LabelledSequence
from ..data.tasks import EffectProbe, Scope, Shift, Task, Tokens, where
from ..data.variables import Axis
from .logit_gradients import NEWLINE_LABELS, LogitGradients
from .source_code import DEFINITION_PATTERN
from .tables import TABLE_RULE
from .vocabulary import classify_tokens

LINE_END_WINDOW = 15  # With at most this many characters remaining, the next word may not fit.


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
    return classify_tokens(predictions.model).compute_newline_log_odds(predictions.logits)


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
CONCEPTS = {  # description -> (label, minimum, maximum)
    "a line break comes next": ("breaks", 1, 1),
    "at most 10 characters remain": ("characters_remaining", -np.inf, 10),
    "the character count is at most 15": ("character_count", 1, 15),
    "the character count is 80 or more": ("character_count", 80, np.inf),
    "a newline, at a width of 40 to 60": ("width_at_newline", 40, 60),
}
LINE_BREAKING_NOTES = (
    "Prose is rewrapped to widths of 15 to 150.",
    "The newline logit is the first-order change in the log-odds of a newline near a line's end, when the feature's "
    "peak activation is added.",
    "A dictionary trained mostly on wrapped text of one genre favours these features.",
    "The line-breaking families are those of “When Models Manipulate Manifolds” (Gurnee et al., 2025).",
)


class WrappedTask(Task):
    """A task that also labels what the model expects near a line's end."""

    concepts, notes = CONCEPTS, LINE_BREAKING_NOTES

    def select_predictions(self, labels: Labels) -> np.ndarray:
        return np.isfinite(labels["will_not_fit"])

    def label_predictions(self, labels: Labels, predictions: Predictions | None) -> Labels:
        """Label the word that the model expects next, and its p(newline). Without a model, use the actual word."""
        if predictions is None:
            return {"expected_length": labels["next_word_length"], "expected_overflow": labels["overflow"]}
        expected, newline = np.full((2, len(labels["token"])), np.nan, np.float32)
        if (near_end := self.select_predictions(labels)).any():
            expected[near_end] = (
                classify_tokens(predictions.model).predict_word_length(predictions.logits).cpu().numpy()
            )
            newline[near_end] = _compute_newline_log_odds(predictions).sigmoid().cpu().numpy()
        overflow = expected - labels["characters_remaining"]
        return {"expected_length": expected, "expected_overflow": overflow, "newline_probability": newline}

    def create_effect_probe(self, collection: DictionaryGroup, batch: Sequence[LabelledSequence]) -> EffectProbe:
        with report_wait("Computing logit gradients"):
            return LogitGradients(collection, batch).compute_effects


_NOT_PROSE = f"(?m){TABLE_RULE}|{DEFINITION_PATTERN}"
_WITHIN_LINE = Scope(r"\A[^\n]*\Z", r"\n", _NOT_PROSE, "inside a line of wrapped prose")
_SCOPES = {
    **dict.fromkeys(["character_count", "characters_remaining", "overflow", "expected_overflow"], _WITHIN_LINE),
    **dict.fromkeys(NEWLINE_LABELS, Scope(r"\n", excluded=_NOT_PROSE, description="on newline tokens")),
    "new_token_length": Scope(description="on any token"),
}
# Both patches keep the line within its width, and one of them brings it within LINE_END_WINDOW of the end.
_MORE_ROOM = Shift("characters_remaining", 1, 8, 8, 8 + LINE_END_WINDOW, subject="the break", unit="characters")
_SHIFTS = {
    **dict.fromkeys(["characters_remaining", "width_at_newline"], _MORE_ROOM),
    # Models infer the width from the counts on earlier lines, so patching those too would cancel the effect.
    "character_count": _MORE_ROOM._replace(rate=-1, select=lambda labels: labels["line"] == 3),
    "overflow": _MORE_ROOM._replace(rate=-1, step=4, low=4, high=LINE_END_WINDOW),
}
WRAPPED = WrappedTask(
    "wrapped prose", _write_wrapped, _label_wrapped, behaviour=LINE_BREAKING, scopes=_SCOPES, shifts=_SHIFTS
)

CHARACTER_COUNT = Axis(
    "character_count", [1, 3, 5, 7, 10, 13, 16, *range(20, 100, 5), *range(100, 141, 10)], 1, 150, task=WRAPPED
)
CHARACTERS_REMAINING = Axis(
    "characters_remaining", [*range(16), *range(16, 40, 3), *range(40, 141, 10)], 0, 40, rank=2, task=WRAPPED
)
REMAINING_NEAR_END = Axis("characters_remaining", range(LINE_END_WINDOW + 1))
LINE_WIDTH = Axis("line_width", DEFAULT_WRAP_WIDTHS)
WIDTH_AT_NEWLINE = Axis("width_at_newline", DEFAULT_WRAP_WIDTHS, task=WRAPPED)
NEXT_WORD_LENGTH = Axis("next_word_length", range(2, 17))
EXPECTED_LENGTH = Axis("expected_length", range(2, 17))
OVERFLOW = Axis("overflow", range(-10, 11))
EXPECTED_OVERFLOW = Axis("expected_overflow", range(-10, 11))
SLACK = Axis("slack", range(11))
