"""The variables and experiments that the geometry study has by default, and their parts of its report."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dictlearn import LanguageModel
from dictlearn.toolkit import HookPoint, Page

from ..charts import make_curve, make_series
from ..data.activation_store import ActivationStore
from ..data.variables import Axis
from ..geometry.report import describe_ringing
from ..geometry.study import COMMON_KEYS, GeometryExperiment, VariableGeometry
from ..sections import Section
from ..stats.means import compute_principal_components, get_cumulative_share
from ..stats.readout import measure_resolution
from ..stats.similarity import compute_cosines, measure_ringing
from .break_decision import BreakDecision, measure_break_decision
from .tables import TABLE_COLUMN, TABLE_ROW
from .task import CHARACTER_COUNT, CHARACTERS_REMAINING, WIDTH_AT_NEWLINE, WRAPPED
from .toy_models import build_low_rank_circle, simulate_particles

BREAK_DECISION = "break_decision"
COUNT_BANDS = 1, 15, 30, 66, 101, 151
DEFAULT_VARIABLES = {
    "character_count": CHARACTER_COUNT,
    "line_width": WIDTH_AT_NEWLINE,
    "characters_remaining": CHARACTERS_REMAINING,
    "table_row": TABLE_ROW,
    "table_column": TABLE_COLUMN,
}
COUNT_RESOLUTION = "count_resolution"
RESERVED_NAMES = (
    BREAK_DECISION,
    *COMMON_KEYS,
    COUNT_RESOLUTION,
    *BreakDecision._fields,
)  # They share geometry.json with the variables.
VARIABLE_FAMILIES = {"characters_remaining": "boundary"}  # The family of each variable that has another name.


def _run_count_resolution(
    model: LanguageModel,
    splits: Sequence[ActivationStore],
    layers: Sequence[int],
    results: Mapping[str, VariableGeometry],
) -> Section:
    site = HookPoint(results["character_count"].linear.layer)
    bands = measure_resolution(CHARACTER_COUNT, splits, site, COUNT_BANDS)

    def add_to_page(page: Page) -> None:
        page.add_heading("Resolution of the count")
        page.add_text(
            "A probe is fitted and scored within each band. At an R² of 0, the stream cannot tell its counts apart."
        )
        page.add_table(
            [
                {"counts": f"{band.low:g}–{band.high:g}", "R²": band.r2, "error in characters": band.rmse}
                for band in bands
            ]
        )

    return Section({COUNT_RESOLUTION: bands}, add_to_page)


def _run_break_decision(
    model: LanguageModel, splits: Sequence[ActivationStore], layers: Sequence[int], _: Any
) -> Section:
    decision = measure_break_decision(model, splits, layers)
    answer = f"A newline is the likeliest token at {decision.performance.accuracy:.0%} of line breaks."
    return Section(decision._asdict(), partial(_add_break_decision, decision=decision), answer=answer)


def select_experiments(variables: Mapping[str, Axis], names: Collection[str]) -> dict[str, GeometryExperiment]:
    """Return the experiments that go with `variables`, and those in `names`."""
    has_count = variables.get("character_count") == CHARACTER_COUNT
    runs = [(COUNT_RESOLUTION, _run_count_resolution)] * has_count + [(BREAK_DECISION, _run_break_decision)] * (
        BREAK_DECISION in names
    )
    return {name: GeometryExperiment(WRAPPED, run) for name, run in runs}


def _add_break_decision(page: Page, decision: BreakDecision) -> None:
    performance, joint = decision.performance, decision.joint
    page.add_heading("Line-break predictions")
    page.add_text(
        f"From the third line on, a newline is the likeliest token at {performance.accuracy:.0%} of breaks, and at "
        f"{performance.false_breaks:.0%} of the nearby word ends that do not break. With characters remaining "
        f"held fixed, its probability tells the two apart with AUC {performance.next_word_auc:z.2f}."
    )
    with page.add_row():
        for key, table in ("line width", performance.by_width), ("line", performance.by_line):
            for column, metric in enumerate(("accuracy", "log-probability")):
                page.add_line_chart(
                    f"Newline {metric} by {key}",
                    key,
                    metric,
                    [make_series(metric, {x: y[column] for x, y in table.items()})],
                )
    page.add_heading("Remaining and next length")
    page.add_text(
        f"After block {joint.layer} the two curves' planes are {joint.angle:.0f}° apart. The plane that separates "
        f"their sums predicts a break with AUC {joint.auc:z.2f}; characters remaining alone gives "
        f"{joint.auc_of_remaining:z.2f}, and with those held fixed the plane gives {joint.auc_remaining_fixed:z.2f}."
    )
    with page.add_row():
        page.add_3d_plot(
            "Joint components",
            "characters",
            [
                make_curve("characters remaining", joint.remaining, joint.remaining_values),
                make_curve("next word's length", joint.length, joint.length_values, "dashed"),
            ],
        )
        titles = "remaining held fixed", "and the next word's length", "shuffled"
        page.add_line_chart(
            "Probe for “will not fit”", "block", "held-out R²", [*map(make_series, titles, decision.break_signal)]
        )
    if len(decision.embeddings.values) > 1:  # A small vocabulary has too few tokens of each length.
        _add_token_length(page, decision)
    _add_toy_models(page)


def _add_token_length(page: Page, decision: BreakDecision) -> None:
    page.add_heading("Token length")
    explained = get_cumulative_share(decision.embeddings.explained, 3)
    page.add_text(
        f"Three components of the mean embedding by length hold {explained:.0%} of the "
        f"variance on held-out tokens ({get_cumulative_share(decision.embeddings_shuffled, 3):.0%} with shuffled "
        "lengths)."
    )
    page.add_3d_plot(
        "Mean embedding by token length",
        "length",
        [make_curve("length", decision.embeddings.points, decision.embeddings.values)],
    )


def _add_toy_models(page: Page) -> None:
    page.add_heading("Toy models")
    for title, points in (
        ("A circle's similarity at rank 5", build_low_rank_circle()),
        ("Particles on a sphere in 6 dimensions", simulate_particles()),
    ):
        index, similarity = np.arange(len(points)), compute_cosines(points)
        with page.add_row():
            page.add_heatmap(
                f"{title}: {describe_ringing(measure_ringing(similarity[: len(points) // 2, : len(points) // 2]))}",
                "point",
                "point",
                index,
                index,
                similarity,
            )
            page.add_3d_plot(
                title,
                "point",
                [make_curve("points", (points - points.mean(0)) @ compute_principal_components(points)[:3].T, index)],
            )
