"""The experiments that the study of heads has by default, and their parts of its report."""

import json
from functools import partial

import numpy as np

from dictlearn.toolkit import Page

from ..charts import make_curve, make_series
from ..heads.report import add_ranking
from ..heads.study import HeadContext
from ..sections import Section
from .heads import BoundaryHeads, CountingHeads, find_boundary_heads, find_counting_heads, read_wrapped_splits
from .illusions import IllusionResults
from .pivots import Pivot, build_pivot_tables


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
    add_ranking(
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
    add_ranking(page, "Share of the stream's variance written about the count", result.counting_scores, result.counting)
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


def _run_boundary(context: HeadContext) -> Section:
    result = find_boundary_heads(context)
    return Section(result._asdict(), partial(_add_boundary_heads, result=result), result.boundary)


def _run_counting(context: HeadContext) -> Section:
    result = find_counting_heads(context)
    return Section(result._asdict(), partial(_add_counting_heads, result=result), result.counting)


def _run_pivots(context: HeadContext) -> Section:
    split = read_wrapped_splits(context)[0]
    pivots, errors = build_pivot_tables(context.blocks[0], split.labels["token"][split.find_rows("token")])
    context.errors |= {f"pivot_{name}": error for name, error in errors.items()}
    answer = f"{len(pivots)} skip-trigrams of the first block."
    return Section({"pivots": pivots}, partial(_add_pivots, pivots=pivots), answer=answer)


HEAD_EXPERIMENTS = {"boundary": _run_boundary, "counting": _run_counting, "pivots": _run_pivots}
