"""A directory of saved activations. Row group i of each of its two Parquet files is chunk i."""

import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import UserError
from ..progress import ProgressBar
from ..storage.fingerprints import is_same_dictionary
from ..storage.tensor_files import translate_corruption_errors
from .chunks import DOCUMENT_SCHEMA, ActivationChunk

FORMAT_VERSION = 1
FILE_NAMES = "activations.parquet", "documents.parquet"  # in the order of the fields of `ActivationChunk`
METADATA_KEY = b"dictlearn"
MAX_ROW_GROUP_SIZE = 1 << 26  # Arrow's limit


def write_chunks(directory: Path, chunks: Iterable[ActivationChunk], schema: pa.Schema, fingerprint: str) -> None:
    """Write `chunks`, whose activations have `schema`. Each is compressed while the next one is computed."""

    def write_chunk(chunk: ActivationChunk) -> None:
        if chunk.activations.schema != schema:
            raise UserError("pooled activations cannot be saved by token; pass pool=True or --pool")
        for writer, table in zip(writers, chunk):
            writer.write_table(table, MAX_ROW_GROUP_SIZE)

    metadata = {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, "dictionary": fingerprint})}
    with ExitStack() as stack:
        writers = []
        for name, file_schema in zip(FILE_NAMES, (schema, DOCUMENT_SCHEMA)):
            repetitive = [field.name for field in file_schema if field.name not in ("activation", "sum", "text")]
            writer = pq.ParquetWriter(directory / name, file_schema.with_metadata(metadata), use_dictionary=repetitive)
            writers.append(stack.enter_context(writer))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        pending: Future = thread.submit(int)
        for chunk in chunks:
            pending.result()
            pending = thread.submit(write_chunk, chunk)
        pending.result()


def find_saved_directory(source: object) -> Path | None:
    """Return the directory that `write_chunks` wrote, if `source` names it or its activations file."""
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    directory = path.parent if path.name == FILE_NAMES[0] else path
    return directory if os.path.isfile(directory / FILE_NAMES[0]) else None


def read_chunks(directory: Path, fingerprint: str) -> Iterator[ActivationChunk]:
    """Open saved activations. Raise UserError unless they are those of the dictionary with `fingerprint`."""
    with translate_corruption_errors(directory):
        files = [pq.ParquetFile(directory / name) for name in FILE_NAMES]
    saved = [(file.schema_arrow.metadata or {}).get(METADATA_KEY) for file in files]
    if not saved[0] or saved[0] != saved[1] or files[0].num_row_groups != files[1].num_row_groups:
        raise UserError(f"the files in {directory} are not as `dictlearn activations` wrote them; write them again")
    metadata = json.loads(saved[0])
    if metadata["format_version"] > FORMAT_VERSION:
        raise UserError(f"{directory} has format version {metadata['format_version']}; upgrade dictlearn to read it")
    if not is_same_dictionary(metadata["dictionary"], fingerprint):
        raise UserError(f"{directory} has the activations of another dictionary, {metadata['dictionary']}")
    indices = ProgressBar(f"Reading {directory.name}", range(files[0].num_row_groups), unit="chunk")
    return (ActivationChunk(*(file.read_row_group(index) for file in files)) for index in indices)
