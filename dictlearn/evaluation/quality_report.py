"""Format sparse probing, absorption and agreement between seeds, for the terminal and for the page."""

from collections.abc import Mapping
from typing import Any

from ..pages import Page
from ..stats.intervals import Estimate
from ..tables import format_table
from .absorption import AbsorptionResult
from .agreement import AgreementResult
from .charts import add_dictionary_chart
from .concepts import Skipped
from .probing import FEATURE_COUNTS, AucTable, ProbingResult
from .quality import FeatureQuality

SUMMARY_FEATURE_COUNT = 5
BASELINE_TITLES = {"neurons": "neurons", "pca": "PCA", "random": "a random dictionary"}
AGREEMENT_KEYS = "shared", "shared_by_chance", "cosine", "correlation"
PROBING_CAPTION = "Sparse probing: mean test AUC with k features; 0.5 is chance, and ± is half of a 95% interval."
ABSORPTION_CAPTION = (
    "Absorption: the share of a first letter that other features carry instead of the letter's main features; "
    "lower is better. It means little where few letters have features."
)
AGREEMENT_CAPTION = "Agreement between seeds: each live feature against the nearest decoder of another seed."

Rows = list[dict[str, Any]]


def _get_probing_results(quality: FeatureQuality) -> dict[str, ProbingResult]:
    return {task: result for task, result in quality.probing.items() if isinstance(result, ProbingResult)}


def _format_aucs(table: AucTable, representation: str) -> dict[str, str]:
    return {f"k = {count}": format(estimate, ".3f") for count, estimate in table[representation].items()}


def _build_probing_rows(qualities: Mapping[str, FeatureQuality]) -> Rows:
    """Return, for each task, a row per dictionary and per baseline. Neurons and PCA are listed once per site."""
    rows: dict[tuple[str, int, str], dict[str, Any]] = {}
    for name, quality in qualities.items():
        site = quality.probed_site
        labels = {
            "dictionary": name,
            "random": f"random, like {name}",
            "neurons": f"neurons, {site}",
            "pca": f"PCA, {site}",
        }
        for task, result in _get_probing_results(quality).items():
            for order, (key, label) in enumerate(labels.items()):
                rows[task, order, label] = {"task": task, "features of": label, **_format_aucs(result.auc, key)}
    return [rows[key] for key in sorted(rows, key=lambda key: key[:2])]


def build_quality_tables(qualities: Mapping[str, FeatureQuality]) -> dict[str, Rows]:
    """Return the non-empty tables by caption."""
    absorption_rows = [
        {
            "dictionary": name,
            "site": quality.probed_site,
            "absorption": format(result.absorption, ".3f"),
            "F1 of main features": format(result.main_f1, ".3f"),
            "letters with features": f"{result.letters_with_features} of {len(result.letters)}",
        }
        for name, quality in qualities.items()
        if isinstance(result := quality.absorption, AbsorptionResult)
    ]
    agreement_rows = [
        {
            "dictionary": name,
            **{key.replace("_", " "): format(getattr(quality.agreement, key), ".3f") for key in AGREEMENT_KEYS},
        }
        for name, quality in qualities.items()
        if isinstance(quality.agreement, AgreementResult)
    ]
    tables = {
        PROBING_CAPTION: _build_probing_rows(qualities),
        ABSORPTION_CAPTION: absorption_rows,
        AGREEMENT_CAPTION: agreement_rows,
    }
    return {caption: rows for caption, rows in tables.items() if rows}


def list_skipped(qualities: Mapping[str, FeatureQuality]) -> list[str]:
    """Return a sentence for each measurement that was not made. It names the dictionaries unless it applies to all."""
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    for name, quality in qualities.items():
        results: dict[str, Any] = {f"probing of {task}": result for task, result in quality.probing.items()}
        for measurement, result in (
            results | {"absorption": quality.absorption, "agreement": quality.agreement}
        ).items():
            if isinstance(result, Skipped):
                names_by_reason.setdefault((measurement, result.skipped), []).append(name)
    return [
        f"No {measurement}{(' for ' + ', '.join(names)) * (len(names) < len(qualities))}: {reason}."
        for (measurement, reason), names in names_by_reason.items()
    ]


def format_quality(qualities: Mapping[str, FeatureQuality]) -> str:
    """Return the tables and the reasons for skipped measurements, for a terminal."""
    tables = [f"\n{caption}\n{format_table(rows)}" for caption, rows in build_quality_tables(qualities).items()]
    return "\n".join([*tables, *list_skipped(qualities)])


def summarize_quality(quality: FeatureQuality) -> str:
    """Return a sentence for each probing task, which names the baselines that differ significantly."""
    sentences = []
    for task, result in _get_probing_results(quality).items():
        baselines: dict[str, list[str]] = {}
        for key, by_count in result.advantage.items():
            value, error = by_count[SUMMARY_FEATURE_COUNT]
            relation = "beat" if value > error else "lose to" if value < -error else "do not differ from"
            baselines.setdefault(relation, []).append(BASELINE_TITLES[key])
        comparison = ", and ".join(f"{relation} {' and '.join(names)}" for relation, names in baselines.items())
        sentences.append(f"On the task “{task}”, probes on {SUMMARY_FEATURE_COUNT} of its features {comparison}.")
    return " ".join(sentences)


def _build_series(estimates: Mapping[int, Estimate]) -> dict[str, Any]:
    values, margins = zip(*estimates.values())
    return {"x": FEATURE_COUNTS, "y": values, "error": margins}


def add_quality_overview(page: Page, qualities: Mapping[str, FeatureQuality]) -> None:
    """Add the tables that compare the dictionaries, and a chart for each probing task."""
    page.add_heading("Features")
    for caption, rows in build_quality_tables(qualities).items():
        page.add_text(caption)
        page.add_table(rows)
    page.add_bullets(list_skipped(qualities))
    by_name = {name: _get_probing_results(quality) for name, quality in qualities.items()}
    first_name = next(iter(qualities))
    with page.add_row():
        for task, first in by_name[first_name].items():
            series = {name: _build_series(results[task].auc["dictionary"]) for name, results in by_name.items()}
            guides = [{"name": f"{key} ({first_name})", **_build_series(first.auc[key])} for key in first.advantage]
            add_dictionary_chart(page, (f"Sparse probing: {task}", "features", "AUC"), [*qualities], series, guides)


def add_quality_details(page: Page, quality: FeatureQuality) -> None:
    """Add one dictionary's results by concept and by letter."""
    for task, result in _get_probing_results(quality).items():
        with page.add_collapsible(f"Probing of {task}: {result.test_units:,} test {result.unit}s"):
            page.add_table(
                [
                    {"concept": concept, "features of": key, **_format_aucs(table, key)}
                    for concept, table in result.concepts.items()
                    for key in table
                ]
            )
            page.add_bullets(f"Skipped {concept}: {reason}." for concept, reason in result.skipped_concepts.items())
    if isinstance(quality.absorption, AbsorptionResult):
        with page.add_collapsible("Absorption by letter"):
            page.add_table(
                [
                    {
                        "letter": letter,
                        "words": entry.words,
                        "absorption": format(entry.absorption, ".3f"),
                        "F1 of main features": entry.main_f1,
                        "F1 of the probe": entry.probe_f1,
                    }
                    for letter, entry in quality.absorption.letters.items()
                ]
            )
