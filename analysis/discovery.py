"""Repeat the paper's discovery: read the graphs of line breaks, and write discovery.json and report.html."""

from collections.abc import Sequence

from dictlearn.cli import parse_positive_int, run_command

from .command import get_load_options, make_parser, open_results


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("discovery", __doc__, default_tokens=100_000)
    parser.add_argument("dictionary", metavar="DICTIONARY", help="of a run whose families have been found")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument(
        "--prompts", type=parse_positive_int, default=50, help="line breaks to average over (default: 50)"
    )
    parser.add_argument(
        "--nodes", type=parse_positive_int, default=500, help="features to expand in each graph (default: 500)"
    )
    arguments = parser.parse_args(argv)

    from dictlearn import Features

    from .circuits.study import run_discovery
    from .data.splits import split_passages
    from .reports.discovery import TITLE, build_report

    with open_results(arguments, "discovery", TITLE) as output:
        features = Features(arguments.dictionary, arguments.model, **get_load_options(arguments)._asdict())
        passages = split_passages(
            features.model, arguments.text, arguments.column, features.collection.corpora, arguments.tokens
        )
        discovery = run_discovery(features, passages, arguments.prompts, arguments.nodes)
        print(*discovery.format_verdicts(), sep="\n")
        output.write_results(discovery, build_report(discovery))


if __name__ == "__main__":
    run_command(main)
