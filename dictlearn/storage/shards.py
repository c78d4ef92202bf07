"""Tensors sharded by feature across safetensors files, with one file per rank that wrote them.

They are read one matrix at a time. The safetensors reader maps an entire file, which counts against a memory limit.
"""

import json
import math
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CorruptFileError, UserError
from ..progress import ProgressBar
from .digests import DIGEST_MODULUS, compute_matrix_digest
from .files import read_json, write_json
from .tensor_files import (
    DTYPES,
    TensorFileWriter,
    create_byte_progress,
    translate_corruption_errors,
    verify_tensor,
)

DIGEST_KEY = "digest"  # in a weights file's metadata: the hex digest of its sharded matrices
LEGACY_KEY = "legacy"  # present if the weights are an unchanged copy of a file that had no digest
MIN_CACHED_DIGEST_BYTES = 1 << 28  # for a smaller file without a digest, computing one takes under a second


class RowSelection(NamedTuple):
    """The indices that one rank has of a tensor's dimension 0, whose length is `row_count`."""

    indices: tuple[int, ...]
    row_count: int


class TensorPart(NamedTuple):
    name: str
    matrix_index: int | None  # None for a whole tensor of fewer than three dimensions.
    tensor: Tensor


class ShardContents(NamedTuple):
    """The tensors of one file. Iterating `parts` may run collectives."""

    first_feature: int
    layouts: Mapping[str, tuple[Sequence[int], torch.dtype]]
    parts: Iterable[TensorPart]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], sharded: Collection[str], features: range) -> "ShardContents":
        """Select the `sharded` tensors for `features`. Only the first shard also has the replicated tensors."""
        kept = {name: tensor.detach() for name, tensor in tensors.items() if name in sharded or features.start == 0}
        parts = [
            TensorPart(name, index, part)
            for name, tensor in kept.items()
            for index, part in (enumerate(tensor) if tensor.ndim == 3 else [(None, tensor)])
        ]
        return cls(features.start, {name: (tensor.shape, tensor.dtype) for name, tensor in kept.items()}, parts)

    def copy_to_host(self) -> "ShardContents":
        return self._replace(parts=[part._replace(tensor=part.tensor.to("cpu", copy=True)) for part in self.parts])


def write_shard(
    directory: Path,
    stem: str,
    contents: ShardContents,
    digested: Collection[str] = (),
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `contents` to STEM-N.safetensors, with the digest of the matrices of the tensors in `digested`."""
    writer = ShardWriter(directory, stem, contents.layouts, digested, contents.first_feature, metadata)
    byte_count = sum(math.prod(shape) * dtype.itemsize for shape, dtype in contents.layouts.values())
    with create_byte_progress(f"Writing {writer.path.name}", byte_count) as progress:
        for name, index, tensor in contents.parts:
            writer.write_tensor(name, tensor, index, progress)
    writer.finish()


class ShardWriter(TensorFileWriter):
    """Writes one shard, one matrix at a time, and the digest of the tensors in `digested` if there are any."""

    def __init__(
        self,
        directory: Path,
        stem: str,
        layouts: Mapping[str, tuple[Sequence[int], torch.dtype]],
        digested: Collection[str],
        first_feature: int = 0,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.digested, self.digest, self.first_feature = digested, 0, first_feature
        header = {"start": str(first_feature), **(metadata or {})} | ({DIGEST_KEY: f"{0:016x}"} if digested else {})
        super().__init__(directory / f"{stem}-{first_feature:08d}.safetensors", layouts, header)

    def write_tensor(
        self, name: str, tensor: Tensor, index: int | None = None, progress: ProgressBar | None = None
    ) -> None:
        super().write_tensor(name, tensor, index, progress)
        if name in self.digested and tensor.ndim == 2 and index is not None:
            digest = compute_matrix_digest(name, index, tensor, self.first_feature)
            self.digest = (self.digest + digest) % DIGEST_MODULUS
            self.metadata = {**self.metadata, DIGEST_KEY: f"{self.digest:016x}"}

    def write_slice(self, name: str, index: int, value: Tensor) -> None:
        """Validate `value` and write it at `index` in dimension 0 of the tensor `name`. Write each index once."""
        expected_shape = self.entries[name]["shape"][1:]
        if list(value.shape) != expected_shape:
            raise UserError(f"{name}[{index}] has shape {list(value.shape)}; expected {expected_shape}")
        if not value.float().sum().isfinite():
            raise UserError(f"{name} contains NaN or infinity")
        self.write_tensor(name, value.float(), index)


class ShardReader:
    """Reads one shard file. The descriptor stays open, so reads succeed after training replaces the checkpoint."""

    def __init__(self, path: Path, sharded: Collection[str]) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.sharded = sharded
        self.verified: set[tuple[str, int | None]] = set()
        with translate_corruption_errors(path):
            file_size = os.fstat(self.descriptor).st_size
            self.data_start = 8 + int.from_bytes(os.pread(self.descriptor, 8, 0), "little")
            if self.data_start > file_size:
                raise ValueError(f"the header ends at byte {self.data_start:,}, but the file size is {file_size:,}")
            self.entries = json.loads(os.pread(self.descriptor, self.data_start - 8, 8))
            self.metadata: dict[str, str] = self.entries.pop("__metadata__")
            if self.data_start + max(entry["data_offsets"][1] for entry in self.entries.values()) != file_size:
                raise ValueError(f"the file size of {file_size:,} bytes does not match the safetensors header")
            start = int(self.metadata["start"])
            self.features = range(start, start + self.entries[next(iter(sharded))]["shape"][1])

    @cached_property
    def digest(self) -> int:
        """The digest of the sharded matrices. A large file that stores none is read once, and gets a cache file."""
        if DIGEST_KEY in self.metadata:
            with translate_corruption_errors(self.path):
                return int(self.metadata[DIGEST_KEY], 16)
        status, cache_path = os.fstat(self.descriptor), self.path.with_name(f".{self.path.name}.digest.json")
        cache_key = [status.st_size, status.st_mtime_ns, status.st_ino, self.metadata]
        with suppress(OSError, UserError, KeyError, TypeError):
            if (cached := read_json(cache_path))["key"] == cache_key:
                return cached["digest"]
        shapes = {name: self.entries[name]["shape"] for name in self.sharded}
        matrices = [(name, index) for name, shape in shapes.items() if len(shape) == 3 for index in range(shape[0])]
        digest = sum(
            compute_matrix_digest(name, index, self.read_tensor(name, index), self.features.start)
            for name, index in ProgressBar(f"Hashing {self.path.name}", matrices, unit="matrix")
        )
        if status.st_size >= MIN_CACHED_DIGEST_BYTES and self.path.exists():
            with suppress(OSError):  # The directory may be read-only.
                write_json(cache_path, {"key": cache_key, "digest": digest % DIGEST_MODULUS})
        return digest % DIGEST_MODULUS

    def require_shape(self, name: str, shape: Sequence[int]) -> None:
        with translate_corruption_errors(self.path):
            if (saved := self.entries[name]["shape"]) != list(shape):
                raise ValueError(f"{name} has shape {saved}; config.json implies {list(shape)}")

    def _read(self, name: str, index: Sequence[int]) -> Tensor:
        """Read the tensor `name` at `index`, which indexes its leading dimensions. The checksum is not verified."""
        entry = self.entries[name]
        shape, dtype = entry["shape"], DTYPES[entry["dtype"]]
        element_offset = sum(i * math.prod(shape[dimension + 1 :]) for dimension, i in enumerate(index))
        offset = self.data_start + entry["data_offsets"][0] + element_offset * dtype.itemsize
        tensor = torch.empty(shape[len(index) :], dtype=dtype, device="cpu")
        remaining = tensor.view(-1).view(torch.uint8).numpy().data
        while remaining:
            if not (byte_count := os.preadv(self.descriptor, [remaining], offset)):
                raise ValueError(f"unexpected end of file in tensor {name}")
            remaining, offset = remaining[byte_count:], offset + byte_count
        return tensor

    def read_tensor(self, name: str, index: int | None = None) -> Tensor:
        """Read the tensor `name`, or its matrix `index`. The checksum is verified on the first read."""
        with translate_corruption_errors(self.path):
            tensor = self._read(name, [] if index is None else [index])
            if (name, index) not in self.verified:
                verify_tensor(name, tensor, self.metadata, index)
                self.verified.add((name, index))
        return tensor

    def read_row(self, name: str, index: int, feature: int) -> Tensor:
        """Read the row of the global index `feature` from matrix `index`, which is verified first."""
        if (name, index) not in self.verified:
            self.read_tensor(name, index)
        with translate_corruption_errors(self.path):
            return self._read(name, [index, feature - self.features.start])


class ShardedTensorReader:
    """Reads the files STEM-N.safetensors of a directory. Dimension 1 of the `sharded` tensors indexes features."""

    def __init__(self, directory: Path, stem: str, sharded: Collection[str], feature_count: int) -> None:
        self.sharded = sharded
        self.files = [ShardReader(path, sharded) for path in sorted(directory.glob(f"{stem}-*.safetensors"))]
        starts = [file.features.start for file in self.files]
        stops = [file.features.stop for file in self.files]
        if not self.files or starts != [0, *stops[:-1]] or stops[-1] < feature_count:
            raise CorruptFileError(f"{directory} is incomplete: a {stem}-*.safetensors file is missing")
        if stops[-1] > feature_count:
            raise CorruptFileError(
                f"{directory} is damaged: it has {stops[-1]:,} features; config.json specifies {feature_count:,}"
            )

    @property
    def digest(self) -> int:
        """The digest of the sharded matrices, which does not depend on how they are sharded."""
        return sum(file.digest for file in self.files) % DIGEST_MODULUS

    @property
    def is_legacy(self) -> bool:
        """Whether these weights were first saved without a digest."""
        return all(DIGEST_KEY not in file.metadata or LEGACY_KEY in file.metadata for file in self.files)

    def require_shape(self, name: str, shape: Sequence[int]) -> None:
        if name not in self.sharded:
            self.files[0].require_shape(name, shape)
            return
        for file in self.files:
            file.require_shape(name, [shape[0], len(file.features), *shape[2:]])

    @torch.no_grad()
    def read_into(
        self,
        tensors: Mapping[str, Tensor],
        features: range,
        select_rows: Callable[[str, int], RowSelection] | None = None,
    ) -> None:
        """Copy the saved values for `features` into `tensors`, however the files are sharded.

        Args:
            select_rows: Given a tensor's name and length, locates its rows in the saved tensor. Default: all rows.
        """
        byte_count = sum(tensor.nbytes for tensor in tensors.values())
        with create_byte_progress(f"Loading {self.files[0].path.parent.name}", byte_count) as progress:
            for name, tensor in tensors.items():
                rows = select_rows(name, len(tensor)) if select_rows and tensor.ndim else None
                self.require_shape(name, [rows.row_count, *tensor.shape[1:]] if rows else tensor.shape)
                for target, values in self._iterate_parts(name, tensor, features, rows):
                    target.copy_(values)
                    progress.update(target.nbytes)
                    del values  # Only one matrix is in memory at a time.

    def _iterate_parts(
        self, name: str, tensor: Tensor, features: range, rows: RowSelection | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views that cover `tensor`, each with its saved values."""
        for file in self.files if name in self.sharded else self.files[:1]:
            target, file_slice = tensor, slice(None)
            if name in self.sharded:
                start, stop = max(features.start, file.features.start), min(features.stop, file.features.stop)
                if start >= stop:
                    continue
                file_slice = slice(start - file.features.start, stop - file.features.start)
                target = tensor[:, start - features.start : stop - features.start]
            if tensor.ndim == 3:
                for index, matrix in zip(rows.indices if rows else range(len(target)), target):
                    yield matrix, file.read_tensor(name, index)[file_slice]
            else:
                saved = file.read_tensor(name)[:, file_slice] if name in self.sharded else file.read_tensor(name)
                yield target, saved[list(rows.indices)] if rows else saved

    def verify_checksums(self) -> None:
        """Read every tensor, one matrix at a time, and raise CorruptFileError if any is damaged."""
        parts = [
            (file, name, index)
            for file in self.files
            for name, entry in file.entries.items()
            for index in (range(entry["shape"][0]) if len(entry["shape"]) == 3 else [None])
        ]
        for file, name, index in ProgressBar(f"Verifying {self.files[0].path.parent.name}", parts, unit="tensor"):
            file.read_tensor(name, index)

    def read_matrix(self, name: str, index: int) -> Tensor:
        """Read matrix `index` of the tensor `name`, concatenated over all shards: [features, width]."""
        parts = [file.read_tensor(name, index) for file in self.files]
        return torch.cat(parts) if parts[1:] else parts[0]

    def read_row(self, name: str, index: int, feature: int) -> Tensor:
        return next(file for file in self.files if feature in file.features).read_row(name, index, feature)
