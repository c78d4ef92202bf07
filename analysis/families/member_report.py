"""The charts, table rows and details of a family's members, for the report of a family study."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dictlearn.stats.intervals import Estimate
from dictlearn.toolkit import Page

from ..data.variables import Axis
from .findings import FamilyResult, Study
from .membership import Candidate
from .tuning import TuningCurve
from .verdicts import rank_members, select_best_dictionary

MAX_CARD_CURVES = 8


def format_member_row(study: Study, candidate: Candidate) -> dict[str, Any]:
    tuning = candidate.tuning
    row = {
        "block/feature": str(study.columns.get_feature(candidate.column)),
        "holds on another genre": candidate.transfers if candidate.is_transfer_tested else "untested",
        "peak": tuning.peak_name,
        "field": tuning.field_name,
        "effect": candidate.effect,
        "least with a rival fixed": min(candidate.effect_held_fixed.values(), default=None),
        "sensitivity": candidate.sensitivity,
        "precision": candidate.precision,
    }
    for name, (title, _) in study.catalog.details.items():
        if title and (value := tuning.details.get(name)) is not None:
            row[title] = str(value) if isinstance(value, Estimate) else value
    return row


def _build_curve(name: str, tuning: TuningCurve, peak: float) -> dict[str, Any]:
    """Return a chart series of `tuning` divided by `peak`, without the bins that cannot be in a peak or field."""
    axis, peak = tuning.axis, max(peak, 1e-9)
    curve = {"name": name, "y": np.where(tuning.is_measured, tuning.mean / peak, np.nan)}
    if len(axis.names) or axis.kind == "categorical":
        curve["x"] = _format_bins(axis)
    else:
        curve |= {"x": tuning.centres, "edges": tuning.edges}
    if axis.kind != "categorical":  # A band would join unrelated categories.
        curve["error"] = tuning.error / peak
    return curve | {
        "notes": [f"mean {mean:.4g} over {count:.0f} tokens" for mean, count in zip(tuning.mean, tuning.token_counts)]
    }


def _format_bins(axis: Axis) -> list[str]:
    return [*map(axis.format_value, axis.edges)]


def _assign_colours(findings: FamilyResult) -> dict[int, int]:
    """Return a palette index for each candidate's column. The features on the family's card come first."""
    shown = findings.get_members(select_best_dictionary(findings))
    members = [member for name in reversed(findings.members) for member in rank_members(findings.get_members(name))]
    ordered = [*select_representatives(shown), *rank_members(shown), *members, *findings.candidates]
    return {column: index for index, column in enumerate(dict.fromkeys(candidate.column for candidate in ordered))}


def build_curves(
    study: Study, findings: FamilyResult, members: Sequence[Candidate], on_transfer: bool = False
) -> list[dict[str, Any]]:
    """Return one chart series per member, divided by its peak. It is dashed if the member fails on the other genre.

    A feature has the same colour in all of a family's charts. `on_transfer` selects the transfer split's curves.
    """
    colours = _assign_colours(findings)
    return [
        _build_curve(
            str(study.columns.get_feature(member.column)),
            member.transfer if on_transfer else member.tuning,
            member.tuning.height,
        )
        | {"dashed": member.is_transfer_tested and not member.transfers, "colour": colours[member.column]}
        for member in members
    ]


def add_tuning_chart(page: Page, title: str, findings: FamilyResult, curves: Sequence[dict[str, Any]]) -> None:
    family = findings.family
    is_categorical = family.axis.kind == "categorical"
    has_dashes = not is_categorical and any(curve["dashed"] for curve in curves)
    note = "Features are named block/index." + " A dashed curve does not hold on another genre." * has_dashes
    page.add_line_chart(title, family.axis_title, "mean activation / peak", curves, dots=is_categorical, note=note)


def sort_for_display(members: Sequence[Candidate]) -> list[Candidate]:
    """Sort `members` by peak, with those that hold on the other genre first."""
    return sorted(members, key=lambda member: (not member.transfers, member.tuning.peak))


def select_representatives(members: Sequence[Candidate]) -> list[Candidate]:
    """Select up to `MAX_CARD_CURVES` members greedily in the order of `rank_members`, and sort them for display.

    The receptive fields of any two selected members have an intersection over union below 0.5.
    """
    selected: list[Candidate] = []
    for member in rank_members(members):
        if all(member.tuning.compute_field_overlap(other.tuning) < 0.5 for other in selected):
            selected.append(member)
    return sort_for_display(selected[:MAX_CARD_CURVES])


def add_feature_details(page: Page, study: Study, findings: FamilyResult, candidate: Candidate, is_open: bool) -> None:
    tuning, column = candidate.tuning, candidate.column
    with page.add_collapsible(
        f"Feature {study.columns.get_feature(column)} of {study.columns.get_dictionary_name(column)}: map, rivals and "
        "text",
        is_open,
    ):
        with page.add_row():
            x_axis, y_axis = findings.family.map_axes
            values = tuning.map_sums / np.where(tuning.map_tokens >= 3, tuning.map_tokens, np.nan)
            if x_axis != y_axis:
                page.add_heatmap(
                    "Mean activation", x_axis.title, y_axis.title, _format_bins(x_axis), _format_bins(y_axis), values
                )
            rows = [
                {
                    "rival": label.replace("_", " "),
                    "effect with it fixed": effect,
                    "its own effect": candidate.rival_effects[label],
                }
                for label, effect in candidate.effect_held_fixed.items()
            ]
            page.add_table(rows)
        scale = max((example.activations.max() for example in candidate.examples), default=1)
        for example in candidate.examples:
            page.add_text(f"At the last token, {tuning.axis.title} is {tuning.axis.format_value(example.value)}:")
            page.add_tokens(example.pieces, example.activations, scale)
