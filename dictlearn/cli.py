"""The `dictlearn` command. Subcommands import their dependencies lazily, so that `--help` is fast."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import __version__
from .allocator import pause_gc
from .config.parser import FIELDS, add_flags, parse_flags, parse_positive_int
from .errors import UserError, make_unknown_name_error, run_command
from .progress import ProgressBar, report_wait
from .storage.run_directory import RunDirectory
from .tables import format_table

__all__ = ["ANALYSES", "ProgressBar", "add_reading_flags", "main", "parse_positive_int", "report_wait", "run_command"]

# The commands of the `analysis` package. It is a client of this package, so they are run by name.
ANALYSES = {
    "feature_families": "find the features that are tuned to a variable, by default those of line breaking",
    "geometry": "measure the manifold on which a model represents a variable, and test that the model uses it",
    "mechanisms": "find the attention heads behind a behaviour",
    "manifolds": "find groups of features that represent a curve or a sphere, without labels",
    "sensitivity": "find the features that cover a concept given in words",
    "discovery": "read the attribution graphs of many line breaks, as the paper does",
}


def _run_train(arguments: argparse.Namespace) -> None:
    settings = parse_flags(arguments)
    if not arguments.dry_run and not arguments.out:
        raise UserError("--out is required unless --dry-run is set: the output directory of the run")
    with pause_gc():
        from .training.run import estimate_run, train

    if arguments.dry_run:
        report = str(estimate_run(settings, arguments.ranks))
    else:
        rows = [{"held out": name, **metrics} for name, metrics in train(settings, arguments.out).items()]
        summary = format_table(rows) or "No held-out text was measured."
        report = f"{summary}\nThe dictionaries are in {RunDirectory(Path(arguments.out)).dictionaries}"
    if os.environ.get("RANK", "0") == "0":
        print(report)


def _run_cache(arguments: argparse.Namespace) -> None:
    settings = parse_flags(arguments)
    from .training.run import cache_activations

    cache_activations(settings, arguments.out)
    print(f"Train on it with --data.source {arguments.out}")


def _defer_import(target: str) -> Callable[[argparse.Namespace], None]:
    """Return a function that imports and calls `target`, given as module:function within this package."""
    return lambda arguments: pkgutil.resolve_name(f"{__package__}.{target}")(arguments)


def _run_analysis(name: str, argv: Sequence[str]) -> None:
    """Run the command `name` of the `analysis` package that is installed beside this one.

    That directory is searched first, because `python -m` and PYTHONPATH can put a user's analysis.py ahead of it.
    """
    install_directory = str(Path(__file__).parents[1])
    sys.path.insert(0, install_directory)
    try:
        importlib.import_module("analysis")
    finally:
        sys.path.remove(install_directory)
    pkgutil.resolve_name("analysis.commands:run_analysis")(name, argv)


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="Hub id or directory; default: the model that the dictionary records")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    parser.add_argument("--backend", default="auto", choices=["auto", "cpu", "triton", "dense"], help="of the kernels")


def _add_dictionary_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_flags(parser)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="to hold dictionaries in")


def add_reading_flags(parser: argparse.ArgumentParser, tokens: int | None, text: str) -> None:
    """Add the flags of every command that runs a model over text.

    Args:
        tokens: The default of --tokens.
        text: A description of the default of --text, for the help message.
    """
    parser.add_argument(
        "--text", nargs="+", metavar="FILE", help=f"files, directories, globs or datasets; default: {text}"
    )
    parser.add_argument("--column", help="the column of --text that holds the text")
    parser.add_argument(
        "--tokens", type=parse_positive_int, default=tokens, help=f"most tokens to read (default: {tokens or '100k'})"
    )
    _add_dictionary_flags(parser)


def _add_document_commands(add_command: Callable[[object, str, str], argparse.ArgumentParser]) -> None:
    def add_document_command(name: str, description: str) -> argparse.ArgumentParser:
        sub = add_command(_defer_import(f"document_commands:run_{name}"), name, description)
        sub.add_argument("dictionary", metavar="DICTIONARY")
        sub.add_argument("--column", help="the column of a file or dataset that holds the text")
        sub.add_argument("--tokens", type=parse_positive_int, help="read a random sample of this size; default: all")
        _add_dictionary_flags(sub)
        return sub

    source_help = "a file, directory, glob or dataset, or the output of `dictlearn activations`"
    sub = add_document_command("activations", "write the feature activations of a corpus as Parquet")
    sub.add_argument("--text", required=True, metavar="SOURCE", help="a file, directory, glob or dataset")
    sub.add_argument("--out", required=True, metavar="DIR")
    sub.add_argument("--pool", action="store_true", help="one row for each document and feature")

    sub = add_document_command("search", "find the documents of a feature, or the features of a concept")
    query = sub.add_mutually_exclusive_group(required=True)
    query.add_argument("--feature", metavar="BLOCK/INDEX", help="list the documents of --text in which it fires most")
    query.add_argument("--examples", nargs="+", metavar="SENTENCE", help="list the features that fire on these")
    query.add_argument("--example-file", metavar="SOURCE", help=f"likewise for {source_help}")
    contrast = sub.add_mutually_exclusive_group()
    contrast.add_argument("--counterexamples", nargs="+", metavar="SENTENCE", help="similar, but without the concept")
    contrast.add_argument("--counterexample-file", metavar="SOURCE")
    sub.add_argument("--text", metavar="SOURCE", help=source_help)
    sub.add_argument("--by", default="activation", choices=["activation", "count", "sum"], help="to rank documents by")
    sub.add_argument("--count", type=parse_positive_int, default=10, help="results to list (default: 10)")

    sub = add_document_command("compare", "find the features that tell two sets of documents apart")
    sub.add_argument("first", metavar="FIRST", help=source_help)
    sub.add_argument("second", metavar="SECOND")
    sub.add_argument("--out", required=True, metavar="DIR")
    sub.add_argument(
        "--control-length", action=argparse.BooleanOptionalAction, default=True, help="hold documents' length fixed"
    )


def build_parser() -> argparse.ArgumentParser:
    """Build the argument parser. Each subcommand of this package stores its handler as `run`."""
    root = argparse.ArgumentParser("dictlearn", description="Train sparse dictionaries on language models.")
    root.add_argument("--version", action="version", version=f"dictlearn {__version__}")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def add_command(handler: object, name: str, description: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        sub.set_defaults(run=handler)
        return sub

    sub = add_command(_run_train, "train", "train dictionaries, or continue a run")
    sub.add_argument("--out", metavar="RUN", help="the run's directory")
    sub.add_argument("--dry-run", action="store_true", help="print the sizes, the mesh and a step time, and stop")
    sub.add_argument("--ranks", type=parse_positive_int, default=os.environ.get("WORLD_SIZE", 1), help="for --dry-run")
    add_flags(sub)

    sub = add_command(_run_cache, "cache", "save a config's activations, to train on them many times")
    sub.add_argument("--out", required=True, metavar="DIR")
    add_flags(sub)

    sub = add_command(
        _defer_import("finetuning.command:main"), "finetune", "fine-tune a dictionary on the spliced model's KL"
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("--out", required=True, metavar="DIR")
    sub.add_argument("--text", metavar="SOURCE", help="as data.source; default: the dictionary's own corpus")
    sub.add_argument("--column", help="the column of --text that holds the text")
    sub.add_argument("--tokens", type=parse_positive_int, default=150_000, help="tokens to train on (default: 150k)")
    _add_model_flags(sub)

    sub = add_command(
        _defer_import("evaluation.command:main"),
        "eval",
        "measure reconstruction, the model's loss, sparse probing, absorption and agreement between seeds",
    )
    sub.add_argument("paths", nargs="+", metavar="RUN_OR_DICTIONARY")
    sub.add_argument("--out", metavar="DIR", help="default: eval, inside the first path")
    sub.add_argument("--labels", nargs="+", default=[], metavar="FILE", help="tables of labelled texts, to probe for")
    sub.add_argument(
        "--label-columns", nargs=2, metavar=("TEXT", "LABEL"), help="of --labels (default: text and label)"
    )
    sub.add_argument(
        "--probe-layer", type=int, metavar="BLOCK", help="default: the middle one that a dictionary writes"
    )
    sub.add_argument(
        "--skip", nargs="+", default=[], choices=["probing", "absorption", "agreement"], help="measurements to omit"
    )
    add_reading_flags(sub, 16_384, "the held-out part of the run's own corpus")

    sub = add_command(
        _defer_import("dashboard.command:run_dashboard"), "dashboard", "write static pages for every feature"
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("--out", required=True, metavar="DIR")
    sub.add_argument("--records", metavar="FILE", help="default: those saved with its run, or new ones")
    add_reading_flags(sub, None, "the held-out part of the run's own corpus")

    sub = add_command(
        _defer_import("dashboard.command:run_records"),
        "records",
        "gather and save every feature's examples, rate and logit effects",
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("--out", metavar="FILE", help="default: in the records directory of its run")
    add_reading_flags(sub, None, "the held-out part of the run's own corpus")

    _add_document_commands(add_command)

    sub = add_command(_defer_import("diffing_command:main"), "differences", "rank a diff's features by what changed")
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("--out", metavar="DIR", help="default: differences, inside DICTIONARY")
    sub.add_argument(
        "--confirm", type=int, default=3, metavar="N", help="findings to test by intervention (default: 3)"
    )
    add_reading_flags(sub, 100_000, "the held-out part of the dictionary's own corpus")

    sub = add_command(
        _defer_import("labelling.command:main"), "label", "give features short labels, with scores on held-out text"
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument(
        "--endpoint", metavar="URL", help="have a language model label them, at this OpenAI-compatible address"
    )
    sub.add_argument("--labeller", metavar="NAME", help="the model to ask at --endpoint")
    sub.add_argument("--features", nargs="+", metavar="BLOCK/INDEX", help="to send to --endpoint; default: all")
    sub.add_argument("--concurrency", type=parse_positive_int, default=8, help="requests at a time (default: 8)")
    sub.add_argument("--dry-run", action="store_true", help="print what --endpoint would be sent, and send nothing")
    add_reading_flags(sub, 100_000, "the held-out part of the dictionary's own corpus")

    sub = add_command(
        _defer_import("graph_viewer.command:main"),
        "graph",
        "write the attribution graph of a prompt, as graph.json and index.html",
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("--out", required=True, metavar="DIR")
    prompt = sub.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", metavar="FILE", help="its last newline is left out")
    target = sub.add_mutually_exclusive_group()
    target.add_argument("--target", metavar="TOKEN", help="such as ' the' or '\\n'; default: the likely next tokens")
    target.add_argument("--feature", metavar="BLOCK/INDEX", help="explain this feature, at --position")
    sub.add_argument("--versus", metavar="TOKEN", help="explain the logit of --target less this one's")
    sub.add_argument("--position", type=int, default=-1, help="of --feature (default: the last)")
    sub.add_argument("--nodes", type=parse_positive_int, default=1000, help="features to expand (default: 1000)")
    sub.add_argument("--node-share", type=float, default=0.8, help="of influence, that pruning keeps (default: 0.8)")
    sub.add_argument("--edge-share", type=float, default=0.98, help="likewise for edges (default: 0.98)")
    sub.add_argument(
        "--check", action="store_true", help="ablate its strongest features in the real model, and compare"
    )
    add_reading_flags(sub, None, "for features' examples, the dictionary's saved records")

    sub = add_command(
        _defer_import("interop.command:run_export"), "export", "write a dictionary in another library's format"
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("--format", required=True, choices=["saelens", "circuit-tracer", "dictlearn"])
    sub.add_argument("--prefix", type=parse_positive_int, metavar="N", help="only this prefix of dictionary.nesting")
    sub.add_argument("--out", required=True, metavar="DIR")

    sub = add_command(_defer_import("interop.command:run_import"), "import", "convert another library's dictionary")
    sub.add_argument("source", metavar="DIR_OR_HUB_PATH")
    formats = "saelens", "circuit-tracer", "gemma-scope", "sparsify", "dictionary-learning", "qwen-scope", "llama-scope"
    sub.add_argument("--format", required=True, choices=formats)
    sub.add_argument("--out", required=True, metavar="DIR")
    sub.add_argument("--model", required=True, help="Hub id or directory of the model that it was trained on")
    sub.add_argument(
        "--layers", type=int, nargs="+", help="the blocks to import; or which they are, if the files do not say"
    )
    sub.add_argument("--reads", help="hook point, where the files do not give it")
    sub.add_argument("--writes", help="hook point, where the files do not give it")
    sub.add_argument("--top-k", type=parse_positive_int, help="k of a TopK dictionary, where the files do not give it")
    sub.add_argument(
        "--centred", action=argparse.BooleanOptionalAction, help="SAELens's center_writing_weights, likewise"
    )
    sub.add_argument("--input-scale", type=float, help="SAELens's norm_scaling_factor, likewise")

    sub = add_command(
        _defer_import("interop.command:run_push"),
        "push",
        "upload a dictionary and its model card to the Hugging Face Hub",
    )
    sub.add_argument("dictionary", metavar="DICTIONARY")
    sub.add_argument("repository", metavar="OWNER/NAME")
    sub.add_argument("--public", action="store_true", help="make a new repository public, or upload to one that is")

    for name, description in ANALYSES.items():
        commands.add_parser(name, help=f"{description}; also python -m analysis.{name}")
    return root


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `dictlearn` command with `argv`, by default the process's arguments."""
    args = sys.argv[1:] if argv is None else argv

    def dispatch_command() -> None:
        if args and args[0] in ANALYSES:
            _run_analysis(args[0], args[1:])
            return
        arguments, unrecognized = build_parser().parse_known_args(args)
        if unrecognized:
            flags = [f"--{key.replace('_', '-')}" for key in (*vars(arguments), *FIELDS) if key != "run"]
            raise make_unknown_name_error("argument", unrecognized[0].split("=")[0], flags)
        arguments.run(arguments)

    run_command(dispatch_command)
