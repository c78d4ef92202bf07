"""`dictlearn activations`, `dictlearn search` and `dictlearn compare`."""

import argparse
from pathlib import Path

from .api.features import open_features
from .documents.comparison_page import open_output_directory
from .errors import UserError
from .tables import escape_controls, format_table

PRINTED_FINDINGS = 10


def run_activations(arguments: argparse.Namespace) -> None:
    features = open_features(arguments)
    print(features.save_activations(arguments.text, arguments.out, arguments.pool, arguments.column, arguments.tokens))


def _print_documents(arguments: argparse.Namespace) -> None:
    if not arguments.text or arguments.counterexamples or arguments.counterexample_file:
        raise UserError("--feature requires --text, and takes no counterexamples")
    options = arguments.count, arguments.by, arguments.column, arguments.tokens
    matches = open_features(arguments).find_documents(arguments.feature, arguments.text, *options)
    fields = "document", "activation", "count", "excerpt", "source"
    rows = [{name: getattr(match, name) for name in fields} for match in matches]
    print(format_table(rows) or f"{arguments.feature} fires in no document.")


def _print_features(arguments: argparse.Namespace) -> None:
    if arguments.text or arguments.tokens:
        raise UserError("--text and --tokens require --feature; to read examples from a file, use --example-file")
    examples = arguments.examples or arguments.example_file
    counterexamples = arguments.counterexamples or arguments.counterexample_file
    matches = open_features(arguments).find_features(examples, counterexamples, arguments.count, arguments.column)
    rows = [
        {"feature": str(match.feature), "score": match.score, "examples": f"{match.example_share:.0%}"}
        | ({"counterexamples": f"{match.counterexample_share:.0%}"} if counterexamples else {})
        | {"usual rate": f"{match.rate:.3%}", "fires on": " ".join(map(repr, match.tokens))}
        for match in matches
    ]
    print(format_table(rows) or "No feature fires more on the examples.")


def run_search(arguments: argparse.Namespace) -> None:
    """Print the documents of --feature, or the features of the examples."""
    (_print_documents if arguments.feature else _print_features)(arguments)


def run_compare(arguments: argparse.Namespace) -> None:
    with open_output_directory(directory := Path(arguments.out).expanduser()) as staging:
        options = arguments.control_length, arguments.column, arguments.tokens
        comparison = open_features(arguments).compare(arguments.first, arguments.second, *options)
        comparison.write_files(staging)
    rows = [
        {
            "feature": f"{row.layer}/{row.feature}",
            "higher in": row.higher_in,
            "documents": f"{row.first_document_share:.1%} and {row.second_document_share:.1%}",
            "q-value": f"{row.q_value:.1e}",
            "example": row.example,
        }
        for row in comparison.table()[: min(PRINTED_FINDINGS, len(comparison.findings))].itertuples()
    ]
    print(*filter(None, [escape_controls(comparison.summary), format_table(rows)]), directory / "report.html", sep="\n")
