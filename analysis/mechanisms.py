"""Find the attention heads behind line breaking or a custom task, and write mechanisms.json and report.html."""

from collections.abc import Sequence

from dictlearn.cli import run_command

from .command import make_parser, open_required_model, open_results


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser("mechanisms", __doc__, default_tokens=40_000)
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--families", metavar="FILE", help="a Python file whose FAMILIES' behaviours rank heads too")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME",
        help="boundary, counting, pivots, line_breaking or the name of a family in --families; default: all",
    )  # fmt: skip
    arguments = parser.parse_args(argv)

    from .data.splits import split_passages
    from .families.definitions import load_families
    from .heads.study import DEFAULT_BEHAVIOURS, LINE_BREAKING_PARTS, run_mechanisms
    from .reports.heads import TITLE, build_report, format_verdicts
    from .studies import get_custom_variables, select_names, split_code

    variables = DEFAULT_BEHAVIOURS | get_custom_variables(load_families(arguments.families))
    names = select_names([*LINE_BREAKING_PARTS, *variables], arguments.only)
    parts = [name for name in LINE_BREAKING_PARTS if name in names]
    variables = {name: variable for name, variable in variables.items() if name in names}
    with open_results(arguments, "mechanisms", TITLE) as output:
        model = open_required_model(arguments)
        prose = split_passages(model, arguments.text, arguments.column, (), arguments.tokens)
        code = split_code(model, (variable.task for variable in variables.values()), None, (), arguments.tokens)
        mechanisms = run_mechanisms(model, prose, code, arguments.tokens, parts, variables)
        print(*format_verdicts(mechanisms), sep="\n")
        output.write_results(mechanisms.to_json(), build_report(mechanisms))


if __name__ == "__main__":
    run_command(main)
