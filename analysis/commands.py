"""The command line of every analysis. It imports nothing heavy, so that `--help` is fast."""

import argparse
from collections.abc import Sequence
from functools import partial

from dictlearn import UserError
from dictlearn.cli import ANALYSES, add_reading_flags, parse_positive_int, run_command

from . import defaults

BUILT_IN_TEXT = "held-out State of the Union addresses (American Presidency Project)"
MODEL_ANALYSES = "geometry", "mechanisms"  # These need no dictionary.


def build_parser(name: str) -> argparse.ArgumentParser:
    """Build the parser of the analysis `name`."""
    parser = argparse.ArgumentParser(f"dictlearn {name}", description=ANALYSES[name], allow_abbrev=False)
    add = parser.add_argument
    add(
        "source",
        metavar="RUN",
        nargs="?" if name in MODEL_ANALYSES else None,
        help="a run directory, or one dictionary",
    )
    add("--out", metavar="DIR", help=f"default: RUN/{name.removeprefix('feature_')}")
    text = "the held-out documents of the training corpus" if name == "manifolds" else BUILT_IN_TEXT
    add_reading_flags(parser, defaults.TOKENS[name], text)
    if name in ("feature_families", *MODEL_ANALYSES):
        add("--families", metavar="FILE", help="a Python file whose FAMILIES are analysed too")
        add("--only", nargs="+", metavar="NAME", help="the families, variables or experiments to run; default: all")
    if name == "feature_families":
        add("--code", nargs="+", metavar="DIR", help="source code; default: Python's standard library")
        add("--other-genre", nargs="+", metavar="FILE", help="default: the Python language reference")
        causal_help = "intervene on every dictionary, with N tokens a trial; default: a short trial of the largest"
        add("--causal-tokens", type=parse_positive_int, metavar="N", help=causal_help)
    elif name == "geometry":
        add("--run", metavar="RUN", help="the same as RUN, whose families are drawn on the manifolds")
        add("--layers", type=int, nargs="+", help="blocks to probe; default: all")
    elif name == "sensitivity":
        add("--concept", required=True, help='in words, such as "war and the armed forces"')
        add("--rater", required=True, help="the language model that rates passages: a Hub id or directory")
        add("--endpoint", metavar="URL", help="ask --rater at this OpenAI-compatible address, not locally")
        add("--least-rating", type=float, default=7, help="of 10, to count as the concept (default: 7)")
        add("--precision", type=float, default=0.6, help="that a set must keep (default: 0.6)")
    elif name == "discovery":
        add("--prompts", type=parse_positive_int, default=50, help="line breaks to average over (default: 50)")
        add("--nodes", type=parse_positive_int, default=500, help="features to expand in each graph (default: 500)")
    return parser


def run_analysis(name: str, argv: Sequence[str] | None = None) -> None:
    """Run the analysis `name` with `argv`, by default the process's arguments."""
    arguments = build_parser(name).parse_args(argv)
    arguments.source = arguments.source or vars(arguments).get("run")
    if not arguments.source and not (arguments.model and arguments.out):
        raise UserError("without RUN, --model is required, as a Hub id or a directory, and so is --out")
    from .outputs import write_analysis

    write_analysis(name, arguments)


def run_module(name: str) -> None:
    run_command(partial(run_analysis, name))
