"""The HTML report of the geometry study."""

from collections import defaultdict
from typing import Any

import numpy as np

from dictlearn.toolkit import Page

from ..charts import format_effect_row, make_curve, make_series
from ..data.variables import Axis
from ..sections import join_answers
from ..stats.means import get_cumulative_share
from ..stats.patching import describe_patch_effect
from ..stats.readout import R2_TOLERANCE, LinearProbeScores
from ..stats.similarity import Ringing
from .overlay import OverlayProjection
from .study import Geometry, VariableGeometry

TITLE = "The geometry of variables in"
CARD_COUNT = 2
CODING_TITLES = {
    "magnitude": "Coded as a magnitude",
    "curve": "Coded as a curve",
    "clusters": "Coded as separate clusters",
    "undetermined": "Coding undetermined",
}


def _get_titled_variables(geometry: Geometry) -> dict[str, VariableGeometry]:
    return {name.replace("_", " "): result for name, result in geometry.variables.items()}


def format_answer(geometry: Geometry) -> str:
    """Return which variables the model uses, and how it codes each."""
    by_use, by_coding = defaultdict(list), defaultdict(list)
    for name, result in _get_titled_variables(geometry).items():
        by_use["Used by the model, by ablation" if result.ablation.confirmed else "Not shown to be used"].append(name)
        by_coding[CODING_TITLES[result.shape.coding.kind]].append(name)
    groups = [*sorted(by_use.items(), reverse=True), *by_coding.items()]
    if not groups:
        return join_answers(geometry.sections.values())
    return " ".join(f"{title}: {', '.join(names)}." for title, names in groups)


def _describe_variable(name: str, result: VariableGeometry) -> str:
    """Return the variable's probe score, its coding and the causal verdict."""
    linear, (rank, subspace, random), patching = result.linear, result.ablation, result.patching
    text = (
        f"A probe reads {name} after block {linear.layer} with R² {linear.r2[linear.layer]:z.2f}. "
        f"At block {result.shape.coding_layer}, where it has the most variance, it "
        f"{result.shape.coding.describe_shape()}. "
        f"The model {'uses' if result.ablation.confirmed else 'is not shown to use'} it: ablating its {rank} "
        f"components changes the {subspace.loss_title} by {subspace.loss} (random ones: {random.loss})."
    )
    if result.patched and (shift := result.variable.task.shifts.get(result.variable.label)):
        text += f" Patching them {describe_patch_effect(result.patched, shift)}."
    if patching.accuracy:
        rates = {kind: f"{estimate:.0%}" for kind, estimate in patching.accuracy.items()}
        text += (
            f" Patching them to another value makes that value's answer the best of {len(patching.targets)} in "
            f"{rates['subspace']} of patches (random ones: {rates['random']})."
        )
    return text


def format_verdicts(geometry: Geometry) -> list[str]:
    """Return the answer, then the verdicts on each variable and on its family."""
    lines = [format_answer(geometry)]
    for name, result in _get_titled_variables(geometry).items():
        lines += filter(None, [_describe_variable(name, result), result.family_verdict])
    return lines


def _describe_layer_choice(linear: LinearProbeScores) -> str:
    best_layer = max(linear.r2, key=linear.r2.__getitem__)
    return (
        f"After block {linear.layer}, the first whose validation R², on the fitting documents, is within "
        f"{R2_TOLERANCE} of the best. Its held-out R² is {linear.r2[linear.layer]:z.3f}"
        + (
            ", the highest."
            if best_layer == linear.layer
            else f"; block {best_layer} has {linear.r2[best_layer]:z.3f}."
        )
    )


def describe_ringing(rings: Ringing) -> str:
    return f"rings (trough {rings.trough:z.2f}, rebound {rings.rebound:z.2f})" if rings.rings else "does not ring"


def _get_ticks(variable: Axis, values: np.ndarray) -> Any:
    """Return the names of `values` for a chart's axis, or the numbers if they have no names and have an order."""
    return [*map(variable.format_value, values)] if len(variable.names) or variable.kind == "categorical" else values


def _make_variable_curve(
    name: str, points: np.ndarray, variable: Axis, values: np.ndarray, style: str = "line"
) -> dict[str, Any]:
    """Build a 3D series that is closed for a cyclic variable, and has no line for a categorical one."""
    if variable.kind == "cyclic":
        points, values = np.r_[points, points[:1]], np.r_[values, values[:1]]
    return make_curve(name, points, values, style) | {
        "notes": [*map(variable.format_value, values)],
        "unordered": variable.kind == "categorical",
        "named": style == "line" and len(variable.names) > 0,
    }


def _add_overlay(page: Page, name: str, variable: Axis, overlay: OverlayProjection) -> None:
    ticks = _get_ticks(variable, overlay.values)
    tuning = [make_series(feature, dict(zip(ticks, curve))) for feature, curve in zip(overlay.names, overlay.tuning)]
    page.add_line_chart(f"Tuning curves in {overlay.dictionary}", name, "mean activation", tuning)
    notes = [f"{feature}, peak {variable.format_value(peak)}" for feature, peak in zip(overlay.names, overlay.peaks)]
    traces = [
        _make_variable_curve("means", overlay.means, variable, overlay.values),
        _make_variable_curve("rebuilt by the family", overlay.reconstruction, variable, overlay.values, "dashed"),
        {"name": "decoders", "points": overlay.decoders, "notes": notes, "style": "cross", "values": overlay.peaks},
    ]
    page.add_3d_plot(f"{overlay.dictionary} at block {overlay.layer}: held-out R² {overlay.rebuilt:z.2f}", name, traces)


def _add_patching(page: Page, name: str, result: VariableGeometry) -> None:
    patching = result.patching
    sweeps = {
        "whole mean": patching.whole,
        f"rank-{result.ablation.rank} subspace": patching.subspace,
        "random directions": patching.random,
    }
    ticks = _get_ticks(result.variable, patching.targets)
    page.add_line_chart(
        "Patching prompts" + ("" if patching.original is None else f" from about {patching.original:.0f}"),
        f"patched {name}",
        f"change in {patching.metric.replace('_', ' ')}" + (" of that value's answer" if patching.accuracy else ""),
        [
            {"name": title, "x": ticks, "y": [e.value for e in sweep], "error": [e.error for e in sweep]}
            for title, sweep in sweeps.items()
        ],
    )


def _add_variable_section(page: Page, name: str, result: VariableGeometry) -> None:
    variable, linear, shape, ablation = result.variable, result.linear, result.shape, result.ablation
    manifold, probes, values = shape.manifold, shape.logistic, shape.manifold.values
    page.add_heading(name.capitalize())
    page.add_text(_describe_variable(name, result))
    if result.family_verdict:
        page.add_text(f"The dictionary's features. {result.family_verdict}")
    sentences = [
        _describe_layer_choice(linear),
        f"Logistic probes have an accuracy of {probes.accuracy:.0%}, against {probes.majority_accuracy:.0%} for the "
        f"most frequent value, and 6 components hold {get_cumulative_share(probes.explained, 6):.0%} of their weights.",
    ]
    if manifold.ringing and probes.ringing:
        sentences.append(
            f"Their RMSE is {probes.rmse:.1f}, against {probes.rmse_of_the_mean:.1f} for the best constant. The "
            f"similarity of the means {describe_ringing(manifold.ringing)}; that of the logistic probes "
            f"{describe_ringing(probes.ringing)}."
        )
    page.add_text(" ".join(sentences))
    with page.add_row():
        page.add_line_chart(
            "Linear probe",
            "block",
            "R²",
            [
                make_series("held out", linear.r2),
                make_series("validation", linear.validation, True),
                make_series("shuffled documents", linear.shuffled, True),
                make_series("embedding", dict.fromkeys(linear.r2, linear.embedding), True),
            ],
        )
        shares = {
            "principal directions": manifold.explained,
            "principal curves": manifold.best_curves,
            "harmonics" if variable.kind == "cyclic" else "cosines": manifold.fourier,
        }
        page.add_line_chart(
            "Reproducible variance of the held-out means",
            "components",
            "share",
            [
                *(make_series(title, share) for title, share in shares.items() if share is not None),
                make_series("shuffled labels", shape.shuffled_explained, True),
            ],
        )
        curve = _make_variable_curve(name, manifold.points, variable, values)
        page.add_3d_plot("Mean activation, components 1–3", name, [curve])
        if variable.kind == "cyclic" and manifold.points.shape[1] > 1:
            loop = {"name": name, "x": curve["points"][:, 0], "y": curve["points"][:, 1], "notes": curve["notes"]}
            page.add_line_chart("Mean activation, components 1 and 2", "component 1", "component 2", [loop])
        if result.overlay:
            _add_overlay(page, name, variable, result.overlay)
        elif manifold.points.shape[1] == 6:
            curve = _make_variable_curve(name, manifold.points[:, 3:], variable, values)
            page.add_3d_plot("Components 4–6", name, [curve], first=4)
        ticks = _get_ticks(variable, values)
        page.add_heatmap("Cosine of the means", name, name, ticks, ticks, manifold.similarity)
        page.add_heatmap("Mean logit of each logistic probe", f"true {name}", "probe", ticks, ticks, probes.response)
        if manifold.ringing:
            by_depth = [
                make_series(part, {layer: getattr(rings, part) for layer, rings in shape.ringing_by_layer.items()})
                for part in ("trough", "rebound")
            ]
            page.add_line_chart("Ringing of the means, by depth", "block", "cosine", by_depth)
        _add_patching(page, name, result)
    page.add_table(
        [
            format_effect_row("none: the model's own values", result.baseline),
            format_effect_row(f"change from ablating the rank-{ablation.rank} subspace", ablation.subspace),
            format_effect_row("change from ablating a random one", ablation.random),
        ]
    )


def build_report(geometry: Geometry) -> Page:
    """Build a page with the answer, a summary, a section for each variable and for each experiment."""
    page, variables = Page(f"{TITLE} {geometry.model}"), _get_titled_variables(geometry)
    page.add_text(format_answer(geometry))
    with page.add_row():
        for name, result in [*variables.items()][:CARD_COUNT]:
            manifold = result.shape.manifold
            with page.add_card():
                page.add_heading(name.capitalize(), 3)
                page.add_text(_describe_variable(name, result))
                curve = _make_variable_curve(name, manifold.points, result.variable, manifold.values)
                page.add_3d_plot("Mean activation at each value", name, [curve])
    page.add_text(
        f"From {geometry.tokens:,} tokens of {geometry.text}. Everything is fitted on half of the documents and "
        "scored on the rest; intervals are 95%."
    )
    page.add_table(
        [
            {
                "label": name,
                "block": result.linear.layer,
                "R²": result.linear.r2[result.linear.layer],
                "shuffled R²": result.linear.shuffled[result.linear.layer],
                "coding": result.shape.coding.kind,
                "in 6 components": get_cumulative_share(result.shape.manifold.explained, 6),
                "shuffled": get_cumulative_share(result.shape.shuffled_explained, 6),
                "rings": result.shape.manifold.ringing.rings if result.shape.manifold.ringing else "no order",
                "metric": result.ablation.subspace.loss_title,
                "ablated": str(result.ablation.subspace.loss),
                "random subspace": str(result.ablation.random.loss),
            }
            for name, result in variables.items()
        ]
    )
    page.add_terms("probe", "R²", "ringing", "nat", "±")
    for name, result in variables.items():
        _add_variable_section(page, name, result)
    for section in geometry.sections.values():
        section.add_to_page(page)
    return page
