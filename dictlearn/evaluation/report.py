"""Format an evaluation as a table and as an HTML page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..dictionary.module import Dictionary
from ..diffing.page import add_differences
from ..diffing.ranking import Differences
from ..features.ids import Feature
from ..pages import Page
from .charts import add_dictionary_chart
from .metrics import MIN_RECOVERED_TOKENS, DictionaryMetrics, Evaluation
from .quality import FeatureQuality
from .quality_report import add_quality_details, add_quality_overview, summarize_quality

TITLE = "Dictionaries on"
SPLICED_COLUMNS = {"loss": "spliced loss", "kl": "KL", "ablated_loss": "loss with the mean", "recovered": "recovered"}
TOO_FEW_TOKENS = "too few tokens"
MAX_HEATMAP_FEATURES = 400  # per dictionary, in the heatmap of decoder norms


def find_worst_layer(metrics: DictionaryMetrics) -> str | None:
    """Return the block with the highest KL, or the site with the highest FVU if all sites are spliced together."""
    if len(metrics.spliced) > 1:
        block = max(metrics.spliced, key=lambda block: metrics.spliced[block].kl)
        return f"{block} (KL {metrics.spliced[block].kl:.3f})"
    site = max(metrics.fvu_by_site, key=metrics.fvu_by_site.__getitem__)
    return f"{site} (FVU {metrics.fvu_by_site[site]:.3f})" if len(metrics.fvu_by_site) > 1 else None


def build_overview_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return one summary row per dictionary. Spliced metrics are averaged over its splices."""
    rows = []
    for name, metrics in evaluation.dictionaries.items():
        row = {"dictionary": name, "FVU": metrics.fvu, "L0": metrics.l0, "dead": metrics.dead, "dense": metrics.dense}
        for key, header in SPLICED_COLUMNS.items():
            row[header] = float(np.mean([getattr(spliced, key) for spliced in metrics.spliced.values()]))
        row |= {key: TOO_FEW_TOKENS for key in ("dead", "dense") if row[key] is None}
        if evaluation.scored_tokens < MIN_RECOVERED_TOKENS:
            row["recovered"] = TOO_FEW_TOKENS
        if any(len(other.fvu_by_site) > 1 for other in evaluation.dictionaries.values()):
            row["worst layer"] = find_worst_layer(metrics) or ""
        rows.append(row)
    return rows


def _plot_decoder_norms(page: Page, dictionary: Dictionary) -> None:
    spec, norms = dictionary.spec, dictionary.compute_decoder_norms().flatten(0, 1).numpy()
    columns = np.unique(np.linspace(0, len(norms) - 1, MAX_HEATMAP_FEATURES).astype(int))
    columns = columns[np.lexsort((norms[columns].argmax(1), columns // spec.features))]
    names = [str(Feature.from_flat_index(spec, column)) for column in columns]
    relative = norms[columns] / norms[columns].max(1, keepdims=True).clip(1e-12)
    title = "Decoder norm by site, relative to the feature's largest"
    page.add_heatmap(title, "site", "feature", [*map(str, spec.writes)], names, relative)


def _add_section(
    page: Page, names: Sequence[str], name: str, metrics: DictionaryMetrics, dictionary: Dictionary
) -> None:
    page.add_heading(name)
    page.add_table(
        [
            {"spliced at block": block, **{header: getattr(spliced, key) for key, header in SPLICED_COLUMNS.items()}}
            for block, spliced in metrics.spliced.items()
        ]
    )
    with page.add_row():
        series = {"x": metrics.rate_histogram.log10_rate, "y": metrics.rate_histogram.features}
        labels = "Firing rates", "log10 of the share of tokens", "features"
        add_dictionary_chart(page, labels, names, {name: series}, from_zero="y")
        _plot_decoder_norms(page, dictionary)


def _plot_comparisons(page: Page, results: Mapping[str, DictionaryMetrics], rows: Sequence[Mapping[str, Any]]) -> None:
    names = [*results]
    curves: dict[str, dict[str, Mapping[Any, float]]] = {
        "KL": {  # First, since it decides the headline's worst layer.
            name: {int(block): spliced.kl for block, spliced in metrics.spliced.items()}
            for name, metrics in results.items()
            if "all" not in metrics.spliced
        },
        "FVU": {name: metrics.fvu_by_site for name, metrics in results.items()},
        "L0": {name: metrics.l0_by_layer for name, metrics in results.items()},
    }
    by_size = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["L0"]):
        by_size[f"{results[row['dictionary']].kind}-{results[row['dictionary']].features}"].append(row)
    with page.add_row():
        for metric, by_name in curves.items():
            series = {name: {"x": [*curve], "y": [*curve.values()]} for name, curve in by_name.items()}
            add_dictionary_chart(page, (f"{metric} by layer", "layer", metric), names, series, from_zero="y")
        for metric in "FVU", "KL":
            points = {row["dictionary"]: {"x": [row["L0"]], "y": [row[metric]]} for row in rows}
            sweeps = [
                {"name": f"all {size}", "x": [row["L0"] for row in sweep], "y": [row[metric] for row in sweep]}
                | {"guide": True}  # Markers would cover those of the dictionaries.
                for size, sweep in by_size.items()
                if len(sweep) > 1
            ]
            add_dictionary_chart(
                page, (f"Sparsity against {metric}", "L0", metric), names, points, sweeps, from_zero="xy"
            )


def _format_headline(evaluation: Evaluation, row: Mapping[str, Any], is_best_of_many: bool) -> str:
    """State what splicing in the dictionary of the overview `row` does to the loss, and how that was measured."""
    splice_count = len(evaluation.dictionaries[row["dictionary"]].spliced)
    text = f"{row['dictionary']} changes the model least. " * is_best_of_many
    text += f"With {row['L0']:.0f} features a token, the reconstruction of {row['dictionary']} takes the loss from "
    text += f"{evaluation.loss:.3f} to {row['spliced loss']:.3f}"
    if splice_count > 1:
        text += f" when it replaces one block's activations, on average over {splice_count} separate blocks. "
        return text + f"By its effect on the predictions, the worst layer is {row['worst layer']}. "
    text += " when it replaces the model's activations. "
    return text + f"By reconstruction error, the worst layer is {row.get('worst layer')}. " * bool(
        row.get("worst layer")
    )


def build_report(
    evaluation: Evaluation,
    quality: Mapping[str, FeatureQuality],
    dictionaries: Mapping[str, Dictionary],
    differences: Mapping[str, Differences],
) -> Page:
    """Build the page: the conclusion, tables and plots that compare the dictionaries, and a section for each."""
    page, rows, results = Page(f"{TITLE} {evaluation.model}"), build_overview_rows(evaluation), evaluation.dictionaries
    best = min(rows, key=lambda row: row["KL"])
    page.add_text(_format_headline(evaluation, best, len(rows) > 1) + summarize_quality(quality[best["dictionary"]]))
    page.add_table(rows)
    page.add_text(
        f"Measured on {evaluation.tokens:,} tokens of {evaluation.text}, and the losses on "
        f"{evaluation.scored_tokens:,} of them. A feature that fires on fewer than one token in "
        f"{evaluation.tokens // 3:,} may look dead."
    )
    page.add_terms("FVU", "L0", "dead", "dense", "KL", "recovered")
    _plot_comparisons(page, results, rows)
    add_quality_overview(page, quality)
    for name, metrics in results.items():
        _add_section(page, [*results], name, metrics, dictionaries[name])
        if name in differences:
            add_differences(page, differences[name], {})
        add_quality_details(page, quality[name])
    return page
