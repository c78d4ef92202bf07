"""Family definitions. A family is a hypothesis: a label, confounds that could explain a feature, and a signature."""

from __future__ import annotations

import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dictlearn import UserError
from dictlearn.toolkit import make_unknown_name_error

from ..data.arguments import to_tuple
from ..data.behaviours import Behaviour
from ..data.code import BRACKET_DEPTH, INDENTATION_DEPTH, SOURCE_CODE
from ..data.tasks import LINE_END_WINDOW, NEXT_WORD_SLOPE, TABLES, WRAPPED, Task
from ..data.variables import (
    CHARACTER_COUNT,
    CHARACTERS_REMAINING,
    EXPECTED_LENGTH,
    EXPECTED_OVERFLOW,
    LINE_WIDTH,
    NEXT_WORD_LENGTH,
    OVERFLOW,
    POSITION,
    REMAINING_NEAR_END,
    SLACK,
    TABLE_COLUMN,
    TABLE_ROW,
    TOKENS_IN_LINE,
    WIDTH_AT_NEWLINE,
    Axis,
)
from ..stats.regression import RegressionTerms
from .tuning import TuningCurve

MIN_EDGE_SHIFT = 0.1  # the shift is 1/2 for a step, 1/3 for a ramp and 0 for a field that ignores the next word
MAX_NEXT_WORD_EFFECT = 0.05
MAX_FIT_MARGIN = 5  # characters left after the next word, at a break suppressor's peak
MIN_LENGTH_LOGIT = 0.02

Signature = Callable[[TuningCurve], str | None]  # returns the smoothed curve's failure reason, or None


def check_single_field(tuning: TuningCurve) -> str | None:
    """Require a curve with a single dominant field."""
    return None if tuning.concentration >= 0.6 else "its curve has no single field"


def check_line_end_field(tuning: TuningCurve) -> str | None:
    """Require a single field within 40 characters of the line's end, at all line widths."""
    if tuning.field[1] >= 40:
        return "its field reaches far from the line's end"
    return check_single_field(tuning) or (None if tuning.is_field_consistent else "it is not tuned at all widths")


def check_next_word_invariance(tuning: TuningCurve) -> str | None:
    """Require a line-end field whose position and amplitude do not depend on the next word's length."""
    if tuning.field[0] < LINE_END_WINDOW and abs(tuning.edge_shift.value) >= MIN_EDGE_SHIFT:
        return "its field moves with the next word's length"
    if tuning.next_word_effect >= MAX_NEXT_WORD_EFFECT:
        return "its strength depends on the next word's length"
    return check_line_end_field(tuning)


def check_break_prediction(tuning: TuningCurve) -> str | None:
    """Require a peak at positive overflow and a positive effect on the newline logit."""
    if tuning.peak <= 0:
        return "it is most active where the word fits"
    return None if tuning.newline_logit > 0 else "it does not raise the newline logit"


def check_break_suppression(tuning: TuningCurve) -> str | None:
    """Require a peak at an overflow from `-MAX_FIT_MARGIN` to 0 and a negative effect on the newline logit."""
    if not -MAX_FIT_MARGIN <= tuning.peak <= 0:
        return "it is not most active where the word just fits"
    return None if tuning.newline_logit < 0 else "it does not lower the newline logit"


def check_long_word_suppression(tuning: TuningCurve) -> str | None:
    """Require a line-end field, and a decrease in a word's logit of at least `MIN_LENGTH_LOGIT` per character."""
    if not tuning.length_logit <= -MIN_LENGTH_LOGIT:
        return f"it lowers a word's logit by under {MIN_LENGTH_LOGIT} a character"
    return check_line_end_field(tuning)


@dataclass(frozen=True)
class Family:
    """The membership criteria of one feature family.

    An effect is a fraction of a feature's variance, over the tokens that have the label.
    """

    name: str
    about: str
    task: Task
    axis: Axis
    rivals: tuple[Axis, ...] = ()  # controlled for one at a time; each must explain less than the label
    proxies: tuple[Axis, ...] = ()  # controlled for; may explain more, as a model may derive the label from them
    twins: tuple[Axis, ...] = ()  # controlled for; may explain more, but an effect of `least_effect` must remain
    given: tuple[Axis, ...] = ()  # always controlled for, as is token identity if `by_token` is true
    against: Axis | None = None  # the second axis of a member's heat map
    signature: Signature = check_single_field
    least_effect: float = 0.05
    unless: tuple[str, ...] = ()  # families whose members are excluded from this one
    by_token: bool = True  # whether to control for token identity; ignored if the token determines the label
    compares: Axis | None = None  # a word-length variable with which a member's field must shift
    is_blind: bool = False  # whether to measure the dependence on the next word, for the signature
    edits_labelled_only: bool = False  # whether interventions edit only the token ids that have the label
    supports: str | None = (
        None  # a metric of the task's behaviour that ablation must lower, instead of raising the loss
    )

    def __post_init__(self) -> None:
        for name, item_type in {"rivals": Axis, "proxies": Axis, "twins": Axis, "given": Axis, "unless": str}.items():
            object.__setattr__(self, name, to_tuple(getattr(self, name), item_type))
        for axis in self.axis, *self.given, *self.confounds, *self.map_axes:
            axis.check_fields()
        metric_names = [metric.name for metric in self.behaviour.metrics]
        if self.supports and self.supports not in metric_names:
            raise make_unknown_name_error("metric", self.supports, metric_names)

    @property
    def behaviour(self) -> Behaviour:
        """What interventions on the members are scored by."""
        return self.task.get_behaviour(self.axis.label)

    @property
    def confounds(self) -> tuple[Axis, ...]:
        return self.rivals + self.proxies + self.twins

    @property
    def terms(self) -> RegressionTerms:
        return RegressionTerms(self.axis, self.given, self.confounds, self.by_token)

    @property
    def map_axes(self) -> tuple[Axis, Axis]:
        """The x and y axes of a member's heat map.

        If the label is a comparison or is binary, x is the first variable of `given`, if any.
        """
        across = self.given[0] if self.given and not self.has_range else self.axis
        return across, self.against or self.axis

    @property
    def has_range(self) -> bool:
        """Whether the label has a range for members to cover, and so is neither a comparison nor binary."""
        return len(self.axis.edges) > 2 and not self.compares


# Token identity is not controlled for, because the current token is a main cause of the word that the model plans.
_PREDICTOR = Family(
    "break_predictor",
    "active when the next word will not fit",
    WRAPPED,
    OVERFLOW,
    given=(REMAINING_NEAR_END,),
    proxies=(LINE_WIDTH,),
    against=NEXT_WORD_LENGTH,
    compares=NEXT_WORD_LENGTH,
    signature=check_break_prediction,
    least_effect=0.02,
    by_token=False,
)
_BOUNDARY = Family(
    "boundary",
    "tuned to the characters remaining at any width, blind to the next word",
    WRAPPED,
    CHARACTERS_REMAINING,
    rivals=(LINE_WIDTH, POSITION),
    twins=(CHARACTER_COUNT, TOKENS_IN_LINE),
    against=LINE_WIDTH,
)
_BREAK_FAMILIES = "break_predictor", "break_suppressor"

FAMILIES = (
    Family("character_count", "tuned to the characters since the last newline", WRAPPED, CHARACTER_COUNT,
           rivals=(CHARACTERS_REMAINING, LINE_WIDTH, POSITION), proxies=(TOKENS_IN_LINE,), against=LINE_WIDTH,
           unless=("boundary", "long_word_suppressor", *_BREAK_FAMILIES)),
    Family("line_width", "tuned to the line width, on newline tokens", WRAPPED, WIDTH_AT_NEWLINE,
           rivals=(POSITION, SLACK, Axis("line", range(2, 40))), proxies=(TOKENS_IN_LINE,), against=SLACK,
           edits_labelled_only=True),
    replace(_BOUNDARY, signature=check_next_word_invariance, is_blind=True, unless=_BREAK_FAMILIES),
    _PREDICTOR,
    replace(_PREDICTOR, name="break_suppressor", about="active when the next word just fits",
            signature=check_break_suppression, supports=NEXT_WORD_SLOPE.name),
    replace(_PREDICTOR, name="expected_break_predictor", about="active when the model's likeliest word will not fit",
            axis=EXPECTED_OVERFLOW, against=EXPECTED_LENGTH, compares=EXPECTED_LENGTH),
    replace(_BOUNDARY, name="long_word_suppressor", signature=check_long_word_suppression, unless=_BREAK_FAMILIES,
            about="active near the line's end, where it lowers the logits of long words",
            supports=NEXT_WORD_SLOPE.name),
    Family("token_length", "tuned to the token's length, counting each kind of token once", WRAPPED,
           Axis("new_token_length", range(1, 14)), by_token=False, proxies=(Axis("leading_space", [0, 1]),)),
    Family("early_break", "tuned to how far short of the width a line ended, on newline tokens", WRAPPED, SLACK,
           rivals=(LINE_WIDTH, Axis("line_length", range(5, 151, 5)), POSITION), against=LINE_WIDTH,
           edits_labelled_only=True),
    Family("table_row", "tuned to the row, on a markdown table's separators", TABLES, TABLE_ROW,
           rivals=(POSITION, TABLE_COLUMN, Axis("table_columns", range(3, 10))), against=TABLE_COLUMN),
    Family("table_column", "tuned to the column, on a markdown table's separators", TABLES, TABLE_COLUMN,
           rivals=(POSITION, TABLE_ROW, Axis("columns_remaining", range(9))), proxies=(TOKENS_IN_LINE,),
           against=TABLE_ROW),
    Family("indentation_depth", "tuned to the depth of a line's indentation, in source code", SOURCE_CODE,
           INDENTATION_DEPTH,
           rivals=(POSITION, TOKENS_IN_LINE, BRACKET_DEPTH), against=BRACKET_DEPTH),
    Family("bracket_depth", "tuned to the number of open brackets, in source code", SOURCE_CODE, BRACKET_DEPTH,
           rivals=(POSITION, TOKENS_IN_LINE, INDENTATION_DEPTH), against=INDENTATION_DEPTH),
)  # fmt: skip


def load_families(source: str | Path | Family | Sequence[Family] | None) -> tuple[Family, ...]:
    """Return the built-in families and the custom ones. A custom family replaces a built-in one of the same name.

    Args:
        source: A list of families, or the path of a Python file that defines the list `FAMILIES`.
    """
    custom: Any = source or []
    if isinstance(source, str | Path):
        custom = runpy.run_path(str(Path(source).resolve(strict=True))).get("FAMILIES")
    custom = [custom] if isinstance(custom, Family) else custom
    if not isinstance(custom, list | tuple) or not all(isinstance(family, Family) for family in custom):
        raise UserError(f"{source} must define FAMILIES, a list of Family; got {custom!r:.80}")
    return tuple({family.name: family for family in (*FAMILIES, *custom)}.values())


def select_families(families: Sequence[Family], names: Sequence[str] | None) -> tuple[Family, ...]:
    """Return the families in `names` (default: all), and the families in their `unless` fields."""
    by_name = {family.name: family for family in families}
    selected = set(to_tuple(names, str) or by_name)
    selected |= {excluded for family in families if family.name in selected for excluded in family.unless}
    for name in selected - by_name.keys():
        raise make_unknown_name_error("family", name, by_name)
    return tuple(family for family in families if family.name in selected)
