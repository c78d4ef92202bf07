"""A dictionary whose encoders and decoders stay on disk until they are used."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..memory import get_free_memory
from .fingerprint import WeightOrigin, hash_vectors
from .module import Dictionary
from .serialization import MATRIX_NAMES, open_weights, read_spec

MAX_ROW_READS = 256  # for more rows than this, the entire matrix is read
CACHE_FRACTION = 0.4  # fraction of the initially free memory that cached matrices may use


class LazyDictionary(Dictionary):
    """Reads one layer's matrix at a time, and caches as many as fit in memory, in `dtype`.

    Accessing `w_enc`, `w_dec`, the parameters or the state dict loads all weights and converts the object to a plain
    `Dictionary`.
    """

    def __init__(self, directory: Path, device: torch.device, dtype: torch.dtype) -> None:
        spec = read_spec(directory)
        files = open_weights(directory, spec)
        with device:
            super().__init__(spec, exclude=MATRIX_NAMES)
        self.directory, self.dtype = directory, dtype
        self.reader, self._matrix_cache = files, dict[tuple[str, int], Tensor]()
        self._min_free: float | None = None  # bytes to leave free
        for name in MATRIX_NAMES:
            files.require_shape(name, self.shard.get_tensor_shapes()[name])
        files.read_into(super().state_dict(), self.shard.features)
        if files.is_legacy:
            self._origin = WeightOrigin(None, None, hash_vectors(spec, self._get_vectors()))

    def _compute_matrix_digest(self) -> int:
        return self.reader.digest

    def get_weight_matrix(self, name: str, index: int, features: Sequence[int] | None = None) -> Tensor:
        device = self.b_enc.device
        matrix = self._matrix_cache.get((name, index))
        if matrix is None and features and len(features) <= MAX_ROW_READS and not self._can_cache(name):
            rows = [self.reader.read_row(name, index, feature) for feature in features]
            return torch.stack(rows).to(device, self.dtype).float()
        if matrix is None:
            can_cache = self._can_cache(name)
            matrix = self.reader.read_matrix(name, index).to(self.dtype).to(device)
            if can_cache:
                self._matrix_cache[name, index] = matrix
        return (matrix if features is None else matrix[list(features)]).to(device).float()

    def _can_cache(self, name: str) -> bool:
        free_bytes = get_free_memory(self.b_enc.device)
        if self._min_free is None:
            self._min_free = (1 - CACHE_FRACTION) * free_bytes
        _, feature_count, width = self.shard.get_tensor_shapes()[name]
        return free_bytes - feature_count * width * self.dtype.itemsize > self._min_free

    def materialize(self) -> Dictionary:
        """Load all weights, change this object's class to `Dictionary`, and return it."""
        self._matrix_cache.clear()
        sizes = self.shard.get_tensor_shapes()
        matrices = {name: torch.empty(sizes[name], dtype=self.dtype, device=self.b_enc.device) for name in MATRIX_NAMES}
        self.reader.read_into(matrices, self.shard.features)
        reader, is_rounded, origin = self.reader, self.dtype != torch.float32, self._origin
        del self.reader, self._matrix_cache, self._min_free, self.dtype, self.directory
        self.__class__ = Dictionary  # type: ignore[assignment]
        for name, tensor in matrices.items():
            self.register_parameter(name, nn.Parameter(tensor, self.b_enc.requires_grad))
        self._parameters = {name: self._parameters[name] for name in sizes if name in self._parameters}
        self._record_origin(reader, is_rounded)
        if origin and self._origin:  # The vectors may have been edited since they were read.
            self._origin = self._origin._replace(legacy_vector_hash=origin.legacy_vector_hash)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.materialize(), name) if name in MATRIX_NAMES else super().__getattr__(name)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.materialize().named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.materialize().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.materialize().load_state_dict(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)
