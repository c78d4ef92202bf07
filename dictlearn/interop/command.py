"""`dictlearn export`, `dictlearn import` and `dictlearn push`."""

import argparse

from ..dictionary.loading import load
from ..progress import report_wait
from .conversion import export_dictionary, import_dictionary
from .hub import push_dictionary


def run_export(arguments: argparse.Namespace) -> None:
    dictionary = load(arguments.dictionary, lazy=True)
    if arguments.prefix:
        with report_wait("Extracting the prefix"):
            dictionary = dictionary.extract_prefix(arguments.prefix)
    if arguments.format == "dictlearn":
        with report_wait("Saving the dictionary"):
            dictionary.save(arguments.out)
    else:
        export_dictionary(dictionary, arguments.format, arguments.out)
    print(arguments.out)


def run_import(arguments: argparse.Namespace) -> None:
    hook_points = arguments.layers, arguments.reads, arguments.writes
    settings = arguments.top_k, arguments.centred, arguments.input_scale
    import_dictionary(arguments.source, arguments.format, arguments.model, arguments.out, *hook_points, *settings)
    print(arguments.out)


def run_push(arguments: argparse.Namespace) -> None:
    dictionary = load(arguments.dictionary, lazy=True)
    with report_wait(f"Uploading to {arguments.repository}"):
        url = push_dictionary(dictionary, arguments.repository, arguments.public)
    print(url)
