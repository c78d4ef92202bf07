"""Running an analysis from parsed flags, and writing its JSON and its report."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dictlearn import Features, LanguageModel
from dictlearn.tables import escape_controls, format_table
from dictlearn.toolkit import (
    DictionaryGroup,
    Endpoint,
    LoadOptions,
    Page,
    open_collection,
    open_model,
    replace_results,
    resolve_results_directory,
    to_json_value,
    write_json,
)

from .api import find_families, find_heads, measure_geometry
from .data.splits import split_passages
from .families import concept_report
from .families import report as family_report
from .families.concepts import Rater, run_sensitivity
from .families.overview import build_overview_tables
from .families.serialization import serialize_study, split_by_family
from .geometry import report as geometry_report
from .heads import report as head_report
from .line_breaking import discovery_report
from .line_breaking.discovery import run_discovery
from .line_breaking.families import CATALOG
from .manifolds import report as manifold_report
from .manifolds.study import find_manifolds


class AnalysisOutput(NamedTuple):
    results: Any  # For NAME.json.
    page: Page
    lines: Sequence[str] = ()  # For standard output.
    other_files: dict[str, Any] = {}  # noqa: RUF012


def _select_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("text", "column", "tokens", *names)}


def _open_source(arguments: Namespace) -> Any:
    """Return the `DictionaryGroup` of RUN, or without RUN the model."""
    options = LoadOptions.from_arguments(arguments)
    if arguments.source:
        return open_collection([arguments.source], arguments.model, options)
    return open_model([], arguments.model, options)


def _open_features(arguments: Namespace, collection: DictionaryGroup, name: str) -> Features:
    return Features(collection.directories[name], collection.model, **LoadOptions.from_arguments(arguments)._asdict())


def _run_families(arguments: Namespace) -> AnalysisOutput:
    options = _select_options(arguments, "families", "only", "code", "other_genre", "causal_tokens", "model")
    study = find_families(arguments.source, **options, **LoadOptions.from_arguments(arguments)._asdict())
    lines = [format_table(rows) + "\n" for rows in build_overview_tables(study)]
    results = serialize_study(study)
    return AnalysisOutput(results, family_report.build_report(study), lines, split_by_family(results))


def _run_geometry(arguments: Namespace) -> AnalysisOutput:
    geometry = measure_geometry(_open_source(arguments), **_select_options(arguments, "families", "only", "layers"))
    results: dict[str, Any] = {"count_resolution": []} | geometry.to_json()
    return AnalysisOutput(results, geometry_report.build_report(geometry), geometry_report.format_verdicts(geometry))


def _run_heads(arguments: Namespace) -> AnalysisOutput:
    heads = find_heads(_open_source(arguments), **_select_options(arguments, "families", "only"))
    return AnalysisOutput(
        {"pivots": []} | heads.to_json(), head_report.build_report(heads), head_report.format_verdicts(heads)
    )


def _run_manifolds(arguments: Namespace) -> AnalysisOutput:
    collection, options = _open_source(arguments), _select_options(arguments)
    searches = {
        name: find_manifolds(_open_features(arguments, collection, name), **options) for name in collection.directories
    }
    return AnalysisOutput(
        manifold_report.serialize_searches(searches), manifold_report.build_report(collection.model.name, searches)
    )


def _run_sensitivity(arguments: Namespace) -> AnalysisOutput:
    collection = _open_source(arguments)
    if arguments.endpoint:
        rater = Rater.from_endpoint(
            Endpoint(arguments.endpoint, arguments.rater, Path(arguments.out, "rater.answers.jsonl"))
        )
    else:
        rater = Rater.from_model(LanguageModel.load(arguments.rater, device=collection.model.device))
    splits = split_passages(collection.model, arguments.text, arguments.column, collection.corpora, arguments.tokens)
    thresholds = arguments.least_rating, arguments.precision
    result = run_sensitivity(collection, rater, arguments.concept, splits, arguments.tokens, *thresholds)
    return AnalysisOutput(result.as_json() | {"text": splits.name}, concept_report.build_report(result, splits.name))


def _run_discovery(arguments: Namespace) -> AnalysisOutput:
    collection = _open_source(arguments)
    features = _open_features(arguments, collection, [*collection.directories][-1])
    splits = split_passages(collection.model, arguments.text, arguments.column, collection.corpora, arguments.tokens)
    discovery = run_discovery(features, splits, arguments.prompts, arguments.nodes)
    return AnalysisOutput(discovery, discovery_report.build_report(discovery), discovery.format_verdicts())


# The function of each command, and the titles by which its earlier reports are recognized.
RUNNERS: dict[str, tuple[Callable[[Namespace], AnalysisOutput], str | tuple[str, ...]]] = {
    "feature_families": (_run_families, (CATALOG.title, family_report.TITLE)),
    "geometry": (_run_geometry, geometry_report.TITLE),
    "mechanisms": (_run_heads, head_report.TITLE),
    "manifolds": (_run_manifolds, manifold_report.TITLE),
    "sensitivity": (_run_sensitivity, concept_report.TITLE),
    "discovery": (_run_discovery, discovery_report.TITLE),
}


def write_analysis(command: str, arguments: Namespace) -> None:
    """Run `command`, and on success replace its earlier results in --out."""
    (run, titles), name = RUNNERS[command], command.removeprefix("feature_")
    arguments.out = directory = resolve_results_directory(arguments.out, arguments.source or "", name)
    with replace_results(directory, titles, [f"{name}.json"]) as staging:
        output = run(arguments)
        for file_name, contents in {f"{name}.json": output.results, **output.other_files}.items():
            write_json(staging / file_name, to_json_value(contents))
        output.page.write(staging / "report.html")
    print(*map(escape_controls, output.lines), directory / "report.html", sep="\n")
