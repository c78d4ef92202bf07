"""The on-disk format of a dictionary: config.json and one safetensors file per rank. No file is a pickle."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ..errors import CorruptFileError, UserError
from ..storage.files import read_json, write_json
from ..storage.run_directory import SPEC_NAME
from ..storage.shards import ShardContents, ShardedTensorReader, ShardWriter, write_shard
from .spec import DictionarySpec

# Version 2 lacks `activation` and the corpus positions. Version 1 also lacks checksums and the model's sketch.
FORMAT_VERSION = 4
MATRIX_NAMES = ("w_enc", "w_dec")  # these contain nearly all parameters
SHARDED_NAMES = ("w_enc", "b_enc", "threshold", "w_dec")  # sharded along dimension 1, the feature dimension
IMPORT_ADVICE = "convert other libraries' files with `dictlearn import`"


def write_spec(spec: DictionarySpec, directory: Path) -> None:
    write_json(directory / SPEC_NAME, {"format_version": FORMAT_VERSION, **spec.to_json()})


def write_weights(
    directory: Path, spec: DictionarySpec, contents: ShardContents, metadata: Mapping[str, str] | None = None
) -> None:
    """Write one weights file. The one that has feature 0 is written with config.json."""
    write_shard(directory, "weights", contents, MATRIX_NAMES, metadata)
    if contents.first_feature == 0:
        write_spec(spec, directory)


def create_weights_writer(directory: Path, shapes: Mapping[str, Sequence[int]]) -> ShardWriter:
    """Return the writer of a single float32 file that has all features."""
    layouts = {name: (shape, torch.float32) for name, shape in shapes.items()}
    return ShardWriter(directory, "weights", layouts, MATRIX_NAMES)


def read_spec(directory: Path) -> DictionarySpec:
    if "format_version" not in read_json(path := directory / SPEC_NAME):
        raise UserError(f"{path} was not written by dictlearn: it has no format_version; {IMPORT_ADVICE}")
    try:
        return DictionarySpec.from_json(read_json(path, FORMAT_VERSION))
    except (KeyError, TypeError) as error:
        raise CorruptFileError(f"{path} is damaged: {error!r}") from None


def open_weights(directory: Path, spec: DictionarySpec) -> ShardedTensorReader:
    return ShardedTensorReader(directory, "weights", SHARDED_NAMES, spec.features)
