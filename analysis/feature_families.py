"""Find the features that track position in a line, and write families.json and report.html."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dictlearn import UserError
from dictlearn.cli import parse_positive_int, run_command

from .command import FAMILY_TOKENS, ResultsWriter, get_load_options, make_parser, open_results


def _merge_saved_search(output: ResultsWriter, results: dict[str, Any], page: Any) -> dict[str, Any]:
    """If the saved search has families or weights that `results` lacks, archive it and return the two merged."""
    from dictlearn.toolkit import find_unused_path, read_json

    from .reports.families_json import merge_searches

    saved_path = output.directory / "families.json"
    with suppress(FileNotFoundError, UserError):  # The saved search is missing or corrupt.
        previous = read_json(saved_path)
        has_same_weights = {*previous.get("fingerprints", {}).values()} <= {*results["fingerprints"].values()}
        if not has_same_weights or not previous["families"].keys() <= results["families"].keys():
            archive = find_unused_path(saved_path)
            shutil.copy(saved_path, output.staging / archive.name)
            shutil.copy(output.directory / "report.html", output.staging / f"{archive.stem}.html")
            page.add_text(f"The report of an earlier search, of other families or weights, is {archive.stem}.html.")
            return merge_searches(previous, results)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("feature_families", __doc__, FAMILY_TOKENS)
    parser.add_argument("run", metavar="RUN", help="a run directory, or one dictionary")
    parser.add_argument("--out", metavar="DIR", help="default: RUN/families")
    parser.add_argument("--families", metavar="FILE", help="a Python file whose FAMILIES are searched too")
    parser.add_argument("--only", nargs="+", metavar="FAMILY", help="search for these families alone")
    parser.add_argument("--code", nargs="+", metavar="DIR", help="source code; default: Python's standard library")
    parser.add_argument("--other-genre", nargs="+", metavar="FILE", help="default: the Python language reference")
    parser.add_argument(
        "--causal-tokens", type=parse_positive_int, metavar="N",
        help="intervene on every dictionary, with N tokens a trial; default: a short trial of the largest",
    )  # fmt: skip
    arguments = parser.parse_args(argv)

    from .reports.families import TITLES, build_report
    from .reports.families_json import serialize_study
    from .reports.verdicts import format_headline, format_overview
    from .studies import find_families

    with open_results(arguments, "families", TITLES) as output:
        study = find_families(
            arguments.run,
            text=arguments.text,
            column=arguments.column,
            tokens=arguments.tokens,
            families=arguments.families,
            only=arguments.only,
            code=arguments.code,
            other_genre=arguments.other_genre,
            causal_tokens=arguments.causal_tokens,
            model=arguments.model,
            **get_load_options(arguments)._asdict(),
        )
        print(
            format_overview(study),
            *(format_headline(study, findings) for findings in study.findings.values()),
            sep="\n",
        )
        results, page = serialize_study(study), build_report(study)
        output.write_results(_merge_saved_search(output, results, page), page)


if __name__ == "__main__":
    run_command(main)
