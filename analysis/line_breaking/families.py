"""The built-in families: those of line breaking, and their analogues in tables and source code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dictlearn.stats.intervals import Estimate

from ..data.chunks import FeatureChunk
from ..data.variables import POSITION, TOKENS_IN_LINE, Axis
from ..families.definitions import PLANTED_COUNT, Detail, ExtraTest, Family, FamilyCatalog, check_single_field
from ..families.membership import measure_effects
from ..families.tuning import TuningCurve
from ..stats.regression import DesignMatrix, RegressionTerms
from .edge_shift import measure_edge_shifts
from .source_code import BRACKET_DEPTH, INDENTATION_DEPTH, SOURCE_CODE
from .tables import TABLE_COLUMN, TABLE_ROW, TABLES
from .task import (
    CHARACTER_COUNT,
    CHARACTERS_REMAINING,
    EXPECTED_LENGTH,
    EXPECTED_OVERFLOW,
    LINE_END_WINDOW,
    LINE_WIDTH,
    NEXT_WORD_LENGTH,
    NEXT_WORD_SLOPE,
    OVERFLOW,
    REMAINING_NEAR_END,
    SLACK,
    WIDTH_AT_NEWLINE,
    WRAPPED,
)

MIN_EDGE_SHIFT = 0.1  # the shift is 1/2 for a step, 1/3 for a ramp and 0 for a field that ignores the next word
MAX_NEXT_WORD_EFFECT = 0.05
MAX_FIT_MARGIN = 5  # characters left after the next word, at a break suppressor's peak
MIN_LENGTH_LOGIT = 0.02
UNMEASURED = Estimate(np.nan, np.nan)


def check_line_end_field(tuning: TuningCurve) -> str | None:
    """Require a single field within 40 characters of the line's end, at all line widths."""
    if tuning.field[1] >= 40:
        return "its field reaches far from the line's end"
    return check_single_field(tuning) or (None if tuning.is_field_consistent else "it is not tuned at all widths")


def check_next_word_invariance(tuning: TuningCurve) -> str | None:
    """Require a line-end field whose position and amplitude do not depend on the next word's length."""
    if tuning.field[0] < LINE_END_WINDOW and abs(tuning.details["edge_shift"].value) >= MIN_EDGE_SHIFT:
        return "its field moves with the next word's length"
    if tuning.details["next_word_effect"] >= MAX_NEXT_WORD_EFFECT:
        return "its strength depends on the next word's length"
    return check_line_end_field(tuning)


def check_break_prediction(tuning: TuningCurve) -> str | None:
    """Require a peak at positive overflow and a positive effect on the newline logit."""
    if tuning.peak <= 0:
        return "it is most active where the word fits"
    return None if tuning.details["newline_logit"] > 0 else "it does not raise the newline logit"


def check_break_suppression(tuning: TuningCurve) -> str | None:
    """Require a peak at an overflow from `-MAX_FIT_MARGIN` to 0 and a negative effect on the newline logit."""
    if not -MAX_FIT_MARGIN <= tuning.peak <= 0:
        return "it is not most active where the word just fits"
    return None if tuning.details["newline_logit"] < 0 else "it does not lower the newline logit"


def check_long_word_suppression(tuning: TuningCurve) -> str | None:
    """Require a line-end field, and a decrease in a word's logit of at least `MIN_LENGTH_LOGIT` per character."""
    if not tuning.details["length_logit"] <= -MIN_LENGTH_LOGIT:
        return f"it lowers a word's logit by under {MIN_LENGTH_LOGIT} a character"
    return check_line_end_field(tuning)


class ModelBaseline(NamedTuple):
    """The result of testing the model's p(newline) near a line's end as if it were a feature."""

    effect: float
    edge_shift: Estimate | None
    failure: str | None

    def __str__(self) -> str:
        shift = f" and an edge shift of {self.edge_shift}" if self.edge_shift else ""
        verdict = "fails the test too, so a weaker feature could not pass" if self.failure else "is enough"
        return f"The model's own p(newline) has an effect of {self.effect:.3f}{shift}, which {verdict}."


@dataclass(frozen=True)
class LineEndFamily(Family):
    """A family that is active near a line's end, where it may depend on the next word's length."""

    compares: Axis | None = None  # a word-length variable with which a member's field must shift
    is_blind: bool = False  # whether to measure the dependence on the next word, for the signature

    @property
    def has_range(self) -> bool:
        return not self.compares

    @property
    def axis_title(self) -> str:
        return f"{self.compares.title} less characters remaining" if self.compares else self.axis.title

    @property
    def extra_test(self) -> ExtraTest | None:
        if not (word_length := self.compares):
            return None
        failure = f"its field moves {{:.3f}} for each character of the word, under {MIN_EDGE_SHIFT}"
        return ExtraTest(
            "edge_shift",
            lambda chunks, columns: measure_edge_shifts(chunks, word_length, columns),
            MIN_EDGE_SHIFT,
            failure,
        )

    def measure_details(self, chunks: Iterable[FeatureChunk], columns: np.ndarray) -> dict[str, Sequence[Any]]:
        if not self.is_blind:
            return {}
        design = DesignMatrix(RegressionTerms(OVERFLOW, covariates=(REMAINING_NEAR_END,), by_token=False), chunks)
        return {
            "edge_shift": measure_edge_shifts(chunks, NEXT_WORD_LENGTH, columns).list_estimates(),
            "next_word_effect": design.compute_effect(design.accumulate_sums(chunks, columns), OVERFLOW).tolist(),
        }

    def plant_members(self, bins: np.ndarray, sample_bins: np.ndarray) -> np.ndarray:
        zero_bin = np.searchsorted(self.axis.edges, 0)
        if self.signature is check_break_suppression:
            return self.compute_fields(bins, zero_bin - np.linspace(0.5, 3, PLANTED_COUNT), 1.2)
        if self.compares:
            return np.nan_to_num(np.clip((bins[:, None] - zero_bin) / np.linspace(1, 4, PLANTED_COUNT), 0, 1))
        return self.compute_fields(bins, np.linspace(0, 12, PLANTED_COUNT), 3.0)

    @property
    def planted_effects(self) -> dict[str, float]:
        return {"newline_logit": -1 if self.signature is check_break_suppression else 1, "length_logit": -1}

    def measure_baseline(self, confirmation: Iterable[FeatureChunk]) -> ModelBaseline:
        """Test the model's p(newline) as a feature."""
        family = self if self.compares else replace(self, axis=REMAINING_NEAR_END, rivals=(), twins=())
        chunks = [chunk.filter_by_label("newline_probability", np.empty(0, int)) for chunk in confirmation]
        chunks = [
            chunk._replace(acts=sparse.csr_array(chunk.labels["newline_probability"][:, None])) for chunk in chunks
        ]
        design = DesignMatrix(family.terms, chunks)
        effects = measure_effects(family, design, design.accumulate_sums(chunks), chunks)
        shift = effects.extra.list_estimates()[0] if effects.extra else None
        return ModelBaseline(float(effects.effect[0]), shift, effects.get_failure_reason(family, 0))


# Token identity is not controlled for, because the current token is a main cause of the word that the model plans.
_PREDICTOR = LineEndFamily(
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
    power_reference="break_predictor",
)
_BOUNDARY = LineEndFamily(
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

CATALOG = FamilyCatalog(
    families=FAMILIES,
    title="Line-breaking features in",
    main_names=("character_count", "line_width", "boundary", "break_predictor"),
    details={
        "edge_shift": Detail("edge shift", UNMEASURED),  # see `measure_edge_shifts`
        "newline_logit": Detail("newline logit"),  # the first-order change when the peak activation is added
        "length_logit": Detail("logit a character"),  # the same change in a word's logit, per character of the word
        "next_word_effect": Detail(None),  # near a line's end, controlling for characters remaining
    },
    criteria={"least_edge_shift": MIN_EDGE_SHIFT},
    model_metrics=(NEXT_WORD_SLOPE.name,),
)
