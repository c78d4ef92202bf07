"""`dictlearn dashboard` and `dictlearn records`."""

import argparse
import shutil
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path

from ..api.features import Features, open_features
from ..api.records import RECORD_TOKENS
from ..distributed import start_ranks
from ..errors import UserError
from ..features.gathering import GatheringJob
from ..features.record_files import require_records_path
from ..storage.outputs import create_output_directory, lock_directory, require_writable
from .site import write_dashboard


def run_dashboard(arguments: argparse.Namespace) -> None:
    """Write the dashboard to --out, from --records, from newly read text or from the default records."""
    has_text_flags = arguments.text or arguments.tokens or arguments.column
    if has_text_flags and arguments.records:
        raise UserError(f"--records {arguments.records} cannot be combined with --text, --tokens or --column")
    with create_output_directory(arguments.out) as directory:
        features = open_features(arguments)
        if arguments.records:
            features.load_records(arguments.records)
        elif has_text_flags:
            features.gather(arguments.text, arguments.tokens or RECORD_TOKENS, arguments.column)
        assert features.directory
        labelled = features.families.keys() | features.labels.keys()
        names = {key: [*features.families.get(key, ()), *features.labels.get(key, ())] for key in sorted(labelled)}
        write_dashboard(directory, features.directory.resolve().name, features.records, names)
    print(Path(arguments.out, "index.html"))


def _locate_output(features: Features, arguments: argparse.Namespace) -> tuple[Path, AbstractContextManager[Path]]:
    """Return the nominal path of the records, and a context manager that yields the path to write to."""
    if arguments.out:
        require_records_path(path := Path(arguments.out).expanduser())
        return path, nullcontext(path)
    if file := features.records_file:
        require_writable(file.default_path.parent)
        return file.path, file.open_for_writing()
    raise UserError(
        "--out is required: records have a default path only for a local dictionary with --dtype float32; "
        f"got dictionary={arguments.dictionary!r}, dtype={arguments.dtype}"
    )


def run_records(arguments: argparse.Namespace) -> None:
    """Collect records and save them to --out, or else to the dictionary's default records file."""
    with start_ranks(arguments.device) as ranks, ExitStack() as stack:
        if ranks.world_size > 1 and arguments.device in ("auto", "cuda"):
            arguments.device = ranks.device
        features, token_count = open_features(arguments), arguments.tokens or RECORD_TOKENS
        nominal_path, output = _locate_output(features, arguments)
        directory = nominal_path.with_name(f".{nominal_path.name}.gathering")
        with ranks.synchronize_errors():
            if ranks.is_main_process:
                stack.enter_context(lock_directory(directory))
        open_batches = partial(features.unseen, arguments.text, arguments.column, token_count)
        records = GatheringJob(features.model, features.dictionary, open_batches, ranks, directory).run(token_count)
        if ranks.is_main_process:
            with output as path:
                records.save(path)
            shutil.rmtree(directory, ignore_errors=True)
            print(path)
