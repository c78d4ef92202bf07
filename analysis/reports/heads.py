"""The HTML report of the mechanism study."""

import json

import numpy as np

from dictlearn.toolkit import Page

from ..heads.illusions import IllusionResults
from ..heads.pivots import Pivot
from ..heads.ranking import HeadAblation
from ..heads.study import BoundaryHeads, CountingHeads, MechanismResults
from .chart_data import format_effect_row, make_curve, make_series

TITLE = "The heads behind behaviours in"
UNCONFIRMED = {False: "none confirmed", None: "no verdict"}


def _format_verdict(name: str, ablation: HeadAblation) -> str:
    """Summarize `ablation` in text. The heads are named only if `ablation.confirmed`."""
    if ablation.confirmed is None:
        return (
            f"{name} heads: no verdict. Ablating the best {len(ablation.heads)} changes the "
            f"{ablation.change.loss_title} by {ablation.change.loss}, but they are more than half of a block's heads, "
            "so no matched control exists."
        )
    control = max((change.loss for change in ablation.controls.values()), key=lambda loss: loss.value)
    head_names = ", ".join(ablation.heads) if ablation.confirmed else "none beat their controls"
    return (
        f"{name} heads: {head_names}. Ablating the best {len(ablation.heads)} changes the "
        f"{ablation.change.loss_title} by {ablation.change.loss}; the worst of {len(ablation.controls)} random sets "
        f"changes it by {control}."
    )


def _get_ablations(mechanisms: MechanismResults) -> dict[str, HeadAblation]:
    ablations = {}
    if mechanisms.boundary_heads:
        ablations["Boundary"] = mechanisms.boundary_heads.boundary
    if mechanisms.counting_heads:
        ablations["Counting"] = mechanisms.counting_heads.counting
    for name, heads in mechanisms.behaviours.items():
        title = _format_title(name)
        ablations[f"{title} behaviour" if title in ablations else title] = heads.ablation
    return ablations


def _format_title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def format_verdicts(mechanisms: MechanismResults) -> list[str]:
    """Return the answer, which names the confirmed heads, then the verdict on each set of heads."""
    ablations = _get_ablations(mechanisms)
    answer = " ".join(
        f"{name} heads: {', '.join(ablation.heads) if ablation.confirmed else UNCONFIRMED[ablation.confirmed]}."
        for name, ablation in ablations.items()
    )
    return [
        answer or f"{len(mechanisms.pivots)} skip-trigrams of the first block.",
        *map(_format_verdict, ablations, ablations.values()),
    ]


def _add_ranking(page: Page, title: str, scores: np.ndarray, ablation: HeadAblation) -> None:
    page.add_heatmap(
        title,
        "head",
        "block",
        range(scores.shape[1]),
        range(len(scores)),
        scores,
    )
    page.add_table(
        [
            format_effect_row("ablate " + " ".join(ablation.heads), ablation.change),
            *(format_effect_row(f"random: {name}", change) for name, change in ablation.controls.items()),
        ]
    )


def _add_illusions(page: Page, illusions: IllusionResults) -> None:
    page.add_heading("Illusions")
    page.add_text(
        f"A two-letter word in the last line is replaced by each of {len(illusions.pairs)} strings. The probability of "
        f"the newline is {illusions.original:.2f} originally and {illusions.letters:.2f} with two letters. Its "
        f"fall follows the counting heads' distraction with ρ = {illusions.correlation:.2f}."
    )
    with page.add_row():
        dots = {"name": "strings", "x": illusions.distraction, "y": illusions.probability, "notes": illusions.pairs}
        page.add_line_chart("Each string", "added attention to it", "p(newline)", [dots], dots=True)
        page.add_table(
            [
                {
                    "most disruptive": illusions.pairs[i],
                    "p(newline)": illusions.probability[i],
                    "distraction": illusions.distraction[i],
                }
                for i in np.argsort(illusions.probability)[:10]
            ]
        )


def _add_boundary_heads(page: Page, result: BoundaryHeads) -> None:
    tiling = result.tiling
    page.add_heading("Boundary heads" if result.boundary.confirmed else "Unconfirmed candidates for boundary heads")
    _add_ranking(
        page,
        "Share of the stream's variance written about characters remaining",
        result.boundary_scores,
        result.boundary,
    )
    page.add_table(
        [
            {
                "head": twist.head,
                "best cosine through QK": twist.through_qk.peak,
                "offset": twist.through_qk.offset,
                "in the stream": twist.residual.peak,
                "a median head": twist.control.peak if twist.control else None,
            }
            for twist in result.twists
        ]
    )
    with page.add_row():
        first = result.twists[0]
        heatmaps = [(f"Through the QK of {twist.head}", twist, twist.through_qk) for twist in result.twists]
        for title, twist, alignment in [
            *heatmaps,
            ("In the residual stream", first, first.residual),
            ("Through a median head", first, first.control),
        ]:
            if alignment:
                page.add_heatmap(
                    title, "previous line's length", "character count", twist.widths, twist.counts, alignment.cosine
                )
        attention = [
            make_series(head, dict(zip(tiling.remaining.tolist(), values)))
            for head, values in zip(result.boundary.heads, tiling.attention)
        ]
        page.add_line_chart(
            "How the heads tile the distance", "characters remaining", "attention to the last newline", attention
        )
        outputs = [
            make_curve(head, values, tiling.remaining, "dashed")
            for head, values in zip(result.boundary.heads, tiling.outputs)
        ]
        page.add_3d_plot(
            f"Outputs; 2 components hold {tiling.in_two_components:.0%} of the sum",
            "characters remaining",
            [make_curve("sum", tiling.outputs.sum(0), tiling.remaining), *outputs],
        )


def _add_counting_heads(page: Page, result: CountingHeads) -> None:
    counting = result.counting_circuit
    page.add_heading("Counting heads" if result.counting.confirmed else "Unconfirmed candidates for counting heads")
    page.add_text(
        f"Chosen from blocks 0 to {result.count_layer}, by which a linear probe has nearly its best reading of the "
        "count."
    )
    _add_ranking(
        page, "Share of the stream's variance written about the count", result.counting_scores, result.counting
    )
    heads = result.counting.heads
    with page.add_row():
        page.add_line_chart(
            "A count probe on the heads' summed output",
            "heads",
            "held-out R²",
            [make_series("best heads", counting.r2), make_series("random heads", counting.random_r2, True)],
        )
        page.add_line_chart(
            "QK: attention to the last newline",
            "tokens in the line",
            "attention",
            [*map(make_series, heads, counting.attention)],
        )
        responses = [
            make_series(head, dict(zip(counting.lengths.tolist(), values)))
            for head, values in zip(heads, counting.ov_response)
        ]
        page.add_line_chart(
            "OV: response to the attended token's length", "token length", "characters added to the probe", responses
        )
        outputs = [make_curve(head, values, counting.counts, "dashed") for head, values in zip(heads, counting.outputs)]
        page.add_3d_plot(
            "Outputs on the count manifold",
            "character count",
            [make_curve("sum", counting.outputs.sum(0), counting.counts), *outputs],
        )
    if result.illusions:
        _add_illusions(page, result.illusions)


def _add_pivots(page: Page, pivots: list[Pivot]) -> None:
    page.add_heading("Pivot tables")
    page.add_text(
        "For the first block's heads, without positions: after the key, at one of the queries, the head raises the "
        "outputs."
    )

    def quote_tokens(*texts: str) -> str:
        return "  ".join(json.dumps(text, ensure_ascii=False) for text in texts)

    page.add_table(
        [
            {
                "head": pivot.head,
                "key": quote_tokens(pivot.key),
                "queries": quote_tokens(*pivot.queries),
                "outputs": quote_tokens(*pivot.outputs),
            }
            for pivot in pivots
        ]
    )


def build_report(mechanisms: MechanismResults) -> Page:
    """Build a page with the answer, each set of heads, and the pivot tables."""
    page, (answer, *verdicts) = Page(f"{TITLE} {mechanisms.model}"), format_verdicts(mechanisms)
    page.add_text(answer)
    page.add_bullets(
        [
            *verdicts,
            "Largest errors against the model's own values: "
            + ", ".join(f"{name.replace('_', ' ')} {error:.0e}" for name, error in mechanisms.errors.items())
            + ".",
            f"From {mechanisms.tokens:,} tokens of {mechanisms.text}. Heads are chosen on half of the documents; "
            "all figures are from the rest.",
        ]
    )
    page.add_terms("nat", "±", "probe", "R²")
    if mechanisms.boundary_heads:
        _add_boundary_heads(page, mechanisms.boundary_heads)
    if mechanisms.counting_heads:
        _add_counting_heads(page, mechanisms.counting_heads)
    for name, (scores, ablation) in mechanisms.behaviours.items():
        page.add_heading(f"{_format_title(name)} heads" + ("" if ablation.confirmed else ": unconfirmed candidates"))
        _add_ranking(
            page, f"First-order change in the {ablation.change.loss_title} from ablating each head", scores, ablation
        )
    if mechanisms.pivots:
        _add_pivots(page, mechanisms.pivots)
    return page
