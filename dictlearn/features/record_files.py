"""The safetensors file that holds a dictionary's examples and histograms."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import UserError
from ..storage.files import commit_atomically, get_temporary_path
from ..storage.outputs import require_writable
from ..storage.run_directory import ResultFile
from ..storage.tensor_files import open_tensors, read_verified_tensor, write_tensors
from .examples import EXAMPLE_COUNTS, TOKENS_BEFORE, WINDOW_SIZE, CollectedExamples, ExampleArrays
from .sequences import ARRAY_DTYPES, PackedSequences

FORMAT_VERSION = 2
HEADER_BYTES = 1 << 16


class RecordsMetadata(NamedTuple):
    """Identifies the dictionary and the text from which records were collected."""

    dictionary: str  # The dictionary's fingerprint.
    text: str  # The display name of the source text.
    tokens: int  # The number of unmasked tokens that were read.


def read_metadata(path: Path) -> RecordsMetadata:
    with open_tensors(path) as file:
        metadata = file.metadata() or {}
    if "records_version" not in metadata:
        raise UserError(f"{path} has no records_version in its metadata; expected a records file")
    if int(version := metadata["records_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version} > {FORMAT_VERSION}; upgrade dictlearn")
    return RecordsMetadata(metadata["dictionary"], metadata["text"], int(metadata["tokens"]))


def require_records_path(path: Path) -> None:
    """Raise UserError unless `path` is unused or is a records file, which may be truncated."""
    require_writable(path.parent)
    if path.exists():
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
        if header and b'"records_version"' not in header:
            raise UserError(f"{path} exists and is not a records file, so it cannot be overwritten; name another file")


def locate_records(dictionary_directory: Path, fingerprint: str) -> ResultFile:
    """Return the default records file for the dictionary weights with `fingerprint`."""
    pattern = "records/{}.safetensors"
    return ResultFile.locate(dictionary_directory, pattern, fingerprint, lambda path: read_metadata(path).dictionary)


def write_examples(
    path: Path, about: RecordsMetadata, collected: CollectedExamples, extra_metadata: Mapping[str, str] | None = None
) -> None:
    """Write a records file, atomically."""
    arrays = {"histogram": collected.histogram}
    arrays |= {f"sequences.{name}": array for name, array in collected.sequences.arrays.items()}
    for kind, examples in collected.examples.items():
        # A tensor of three dimensions would have a checksum for each feature in the header, whose size is limited.
        arrays |= {f"{kind}.{name}": array.reshape(len(array), -1) for name, array in examples._asdict().items()}
    fields = {"records_version": FORMAT_VERSION, **about._asdict(), **(extra_metadata or {})}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    write_tensors(get_temporary_path(path), tensors, {key: str(value) for key, value in fields.items()})
    commit_atomically(path)


def read_examples(path: Path) -> CollectedExamples:
    """Verify a records file, and return its arrays memory-mapped."""
    with open_tensors(path) as file:
        arrays = {name: read_verified_tensor(file, name).numpy() for name in file.keys()}  # noqa: SIM118
        examples = {}
        for kind, count in EXAMPLE_COUNTS.items():
            values = arrays[f"{kind}.values"].reshape(-1, count, WINDOW_SIZE)
            scores = arrays.get(f"{kind}.scores", values[..., TOKENS_BEFORE])  # Format 1 has no scores.
            examples[kind] = ExampleArrays(scores, arrays[f"{kind}.sequence"], arrays[f"{kind}.position"], values)
        sequences = PackedSequences({name: arrays[f"sequences.{name}"] for name in ARRAY_DTYPES})
        return CollectedExamples(read_metadata(path).tokens, arrays["histogram"], examples, sequences)
