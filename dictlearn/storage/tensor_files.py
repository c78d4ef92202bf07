"""Safetensors files with checksums. They are written in chunks, so that saving needs no copy in host memory."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CorruptFileError
from ..progress import ProgressBar
from .files import get_temporary_path

CHUNK_BYTES = 1 << 26
MAX_CHECKSUM_CHARS = 22  # length of a 64-bit decimal integer and its separator
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def create_byte_progress(description: str, byte_count: int) -> ProgressBar:
    return ProgressBar(description, total=byte_count, unit="B", unit_scale=True)


def _view_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _sum_words(tensor: Tensor) -> int:
    return int(_view_bytes(tensor).view(f"u{min(4, tensor.element_size())}").sum(dtype=np.uint64))


class TensorFileWriter:
    """Writes the tensors of `layouts`, (shape, dtype) by name, in any order and in parts. Unwritten parts are 0."""

    def __init__(
        self, path: Path, layouts: Mapping[str, tuple[Sequence[int], torch.dtype]], metadata: Mapping[str, str]
    ) -> None:
        self.path, self.metadata = path, metadata
        self.checksums = {name: [0] * (shape[0] if len(shape) == 3 else 1) for name, (shape, _) in layouts.items()}
        self.entries: dict[str, Any] = {}
        dtype_names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
        # Descending item size preserves alignment.
        for name, (shape, dtype) in sorted(layouts.items(), key=lambda item: (-item[1][1].itemsize, item[0])):
            start, end = end, end + dtype.itemsize * math.prod(shape)
            self.entries[name] = {"dtype": dtype_names[dtype], "shape": list(shape), "data_offsets": [start, end]}
        checksum_chars = MAX_CHECKSUM_CHARS * sum(map(len, self.checksums.values()))
        self.header_size = 8 * math.ceil((len(self._encode_header()) + checksum_chars) / 8)
        path.parent.mkdir(parents=True, exist_ok=True)
        with get_temporary_path(path).open("wb") as file:
            file.truncate(8 + self.header_size + end)

    def _encode_header(self) -> bytes:
        checksums = {f"checksum:{name}": json.dumps(sums) for name, sums in self.checksums.items()}
        return json.dumps({"__metadata__": {**self.metadata, **checksums}, **self.entries}).encode()

    def write_tensor(
        self, name: str, tensor: Tensor, index: int | None = None, progress: ProgressBar | None = None
    ) -> None:
        """Write a whole tensor, or its part `index` along dimension 0, from any device. Each is written once."""
        if tensor.ndim == 3 and index is None:
            for matrix_index, matrix in enumerate(tensor):
                self.write_tensor(name, matrix, matrix_index, progress)
            return
        entry, sums = self.entries[name], self.checksums[name]
        slot = (index or 0) if len(entry["shape"]) == 3 else 0
        chunk_rows = max(1, CHUNK_BYTES // max(1, tensor.element_size() * math.prod(tensor.shape[1:])))
        with get_temporary_path(self.path).open("r+b") as file:
            file.seek(8 + self.header_size + entry["data_offsets"][0] + (index or 0) * tensor.nbytes)
            for device_chunk in torch.atleast_1d(tensor.detach()).split(chunk_rows):
                chunk = device_chunk.cpu().contiguous()
                sums[slot] = (sums[slot] + _sum_words(chunk)) % 2**64
                file.write(_view_bytes(chunk).data)
                if progress is not None:
                    progress.update(chunk.nbytes)

    def finish(self) -> None:
        """Write the header with the checksums, and rename the temporary file to `path`."""
        with get_temporary_path(self.path).open("r+b") as file:
            file.write(self.header_size.to_bytes(8, "little") + self._encode_header().ljust(self.header_size))
        get_temporary_path(self.path).replace(self.path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> int:
    """Write a safetensors file with each tensor's checksum in its metadata. Return the sum of the checksums."""
    layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    writer = TensorFileWriter(path, layouts, metadata or {})
    with create_byte_progress(f"Writing {path.name}", sum(tensor.nbytes for tensor in tensors.values())) as progress:
        for name, tensor in tensors.items():
            writer.write_tensor(name, tensor, progress=progress)
    writer.finish()
    return sum(map(sum, writer.checksums.values()))


@contextmanager
def translate_corruption_errors(path: Path) -> Iterator[None]:
    """Re-raise parsing and validation errors in this context as a CorruptFileError that names `path`."""
    try:
        yield
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(f"{path} is damaged or cut short: {error}") from None


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    with translate_corruption_errors(path), safe_open(path, "pt") as file:
        yield file


def verify_tensor(name: str, tensor: Tensor, metadata: Mapping[str, str], index: int | None = None) -> None:
    """Raise ValueError if `tensor`, the saved tensor `name` or its matrix `index`, does not match its checksum.

    If `metadata` has no checksum, the tensor is checked only for NaN and infinity.
    """
    if (saved := metadata.get(f"checksum:{name}")) is None:
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise ValueError(f"{name} contains NaN or infinity")
        return
    expected = json.loads(saved)
    checksums = [_sum_words(part) for part in (tensor if tensor.ndim == 3 else [tensor])]  # No slower than reading.
    if checksums != (expected if index is None else expected[index : index + 1]):
        raise ValueError(f"{name} does not match its checksum")


def read_verified_tensor(file: Any, name: str) -> Tensor:
    """Read and verify the tensor `name` from a `file` that `open_tensors` yielded."""
    tensor = file.get_tensor(name)
    verify_tensor(name, tensor, file.metadata() or {})
    return tensor
