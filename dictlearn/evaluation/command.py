"""`dictlearn eval`: write eval.json and report.html, and print a summary table."""

import argparse
from pathlib import Path
from typing import Any

from ..allocator import keep_freed_memory
from ..diffing.page import LISTED_COUNT
from ..diffing.ranking import rank_differences
from ..errors import UserError
from ..features.collection import LoadOptions, open_collection
from ..features.held_out_text import HeldOutText
from ..pages import to_json_value
from ..progress import report_wait
from ..storage.files import write_json
from ..storage.outputs import replace_results, resolve_results_directory
from ..storage.tensor_files import write_tensors
from ..tables import escape_controls, format_table
from .labelled_files import LabelledTexts, read_labelled_texts
from .metrics import evaluate_dictionaries
from .quality import evaluate_quality
from .quality_report import format_quality
from .report import TITLE, build_overview_rows, build_report
from .representations import SiteFeatures


def _read_tables(arguments: argparse.Namespace) -> dict[str, LabelledTexts]:
    """Read the files of --labels, keyed by their names, or by their paths if names repeat."""
    paths = [Path(path).expanduser() for path in arguments.labels]
    if paths and "probing" in arguments.skip:
        raise UserError("--labels is used only by probing, which --skip omits")
    if arguments.label_columns and not paths:
        raise UserError("--label-columns requires --labels")
    has_unique_names = len({path.name for path in paths}) == len(paths)
    return {
        path.name if has_unique_names else str(path): read_labelled_texts(path, arguments.label_columns)
        for path in paths
    }


def _write_evaluation(arguments: argparse.Namespace, directory: Path) -> None:
    with report_wait("Reading --labels"):
        tables = _read_tables(arguments)
    collection = open_collection(arguments.paths, arguments.model, LoadOptions.from_arguments(arguments))
    model, dictionaries = collection.model, collection.dictionaries
    features = {name: SiteFeatures(dictionary, arguments.probe_layer) for name, dictionary in dictionaries.items()}

    context = min(collection.first.spec.context, model.max_context)
    with report_wait("Sampling held-out text"):
        text = HeldOutText(arguments.text, arguments.column, collection.corpora, model.tokens, strict=True)
        batches = [[sequence.ids for sequence in batch] for batch in text.sample_batches(context, arguments.tokens)]
    evaluation = evaluate_dictionaries(model, dictionaries, lambda: batches, text.name)
    quality = evaluate_quality(model, features, text, context, arguments.tokens, tables, arguments.skip)
    differences = {
        name: rank_differences(model, dictionary, text, arguments.tokens)
        for name, dictionary in dictionaries.items()
        if dictionary.spec.kind == "diff"
    }

    results = evaluation.to_json()
    for name, metrics in results["dictionaries"].items():
        metrics |= vars(quality[name])
        if ranked := differences.get(name):
            metrics["diff"] = ranked.to_json(LISTED_COUNT)
    write_json(directory / "eval.json", _rename_errors(to_json_value(results, 6)))
    with report_wait("Writing the report"):
        norms = {name: dictionary.compute_decoder_norms() for name, dictionary in dictionaries.items()}
        write_tensors(directory / "decoder_norms.safetensors", norms)
        build_report(evaluation, quality, dictionaries, differences).write(directory / "report.html")
    print(format_table(build_overview_rows(evaluation)))
    print(f"On {evaluation.tokens:,} tokens of {text.name}, where the model's own loss is {evaluation.loss:.3f}.")
    print(escape_controls(format_quality(quality)))
    for name, ranked in differences.items():
        print(escape_controls(f"{name}: {ranked.summary} `dictlearn differences` reads more text, and intervenes."))


def _rename_errors(value: Any) -> Any:
    """Return the JSON `value` with the half-width of each `Estimate` under the key "margin", as eval.json has it."""
    if not isinstance(value, dict):
        return value
    if value.keys() == {"value", "error"}:
        return {"value": value["value"], "margin": value["error"]}
    return {key: _rename_errors(item) for key, item in value.items()}


def main(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    directory = resolve_results_directory(arguments.out, arguments.paths[0], "eval")
    with replace_results(directory, TITLE, ["eval.json", "decoder_norms.safetensors"]) as staging:
        _write_evaluation(arguments, staging)
    print(directory / "report.html")
