"""`dictlearn dashboard` and `dictlearn records`."""

import argparse
from pathlib import Path

from ..api.features import RECORD_TOKENS, Features
from ..errors import UserError
from ..features.collection import LoadOptions
from ..features.records import Records, require_records_path
from ..storage.outputs import create_output_directory, require_writable
from .site import write_dashboard


def _open_features(arguments: argparse.Namespace) -> Features:
    return Features(arguments.dictionary, arguments.model, **LoadOptions.from_arguments(arguments)._asdict())


def _gather_records(features: Features, arguments: argparse.Namespace) -> Records:
    return features.gather(arguments.text, arguments.tokens or RECORD_TOKENS, arguments.column)


def run_dashboard(arguments: argparse.Namespace) -> None:
    """Write the dashboard to --out, from --records, from newly read text or from the default records."""
    has_text_flags = arguments.text or arguments.tokens or arguments.column
    if has_text_flags and arguments.records:
        raise UserError(f"--records {arguments.records} cannot be combined with --text, --tokens or --column")
    with create_output_directory(arguments.out) as directory:
        features = _open_features(arguments)
        if arguments.records:
            features.load_records(arguments.records)
        elif has_text_flags:
            _gather_records(features, arguments)
        assert features.directory
        labelled = features.families.keys() | features.labels.keys()
        names = {key: [*features.families.get(key, ()), *features.labels.get(key, ())] for key in sorted(labelled)}
        write_dashboard(directory, features.directory.resolve().name, features.records, names)
    print(Path(arguments.out, "index.html"))


def run_records(arguments: argparse.Namespace) -> None:
    """Collect records and save them to --out, or else to the dictionary's default records file."""
    features = _open_features(arguments)
    if arguments.out:
        require_records_path(path := Path(arguments.out).expanduser())
        _gather_records(features, arguments).save(path)
    elif file := features.records_file:
        require_writable(file.default_path.parent)
        new_records = _gather_records(features, arguments)
        with file.open_for_writing() as path:
            new_records.save(path)
    else:
        raise UserError(
            "--out is required: records have a default path only for a local dictionary with --dtype float32; "
            f"got dictionary={arguments.dictionary!r}, dtype={arguments.dtype}"
        )
    print(path)
