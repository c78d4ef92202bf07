"""Digests of weight matrices, from which a dictionary's fingerprint is computed.

The checksums of `tensor_files.py` cannot serve: they depend on the dtype, and permuting rows does not change them.
"""

import hashlib
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..progress import ProgressBar

DIGEST_MODULUS = 2**64
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 1 << 17, 1 << 21  # On a CPU, the temporaries of one chunk fit in cache.


def mix_bits(words: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, a bijection of uint64 that maps 0 to 0."""
    words = (words ^ (words >> 30)) * 0xBF58476D1CE4E5B9
    words = (words ^ (words >> 27)) * 0x94D049BB133111EB
    return words ^ (words >> 31)


def _generate_multipliers(seed: str, start: int, count: int) -> np.ndarray:
    """Return `count` odd pseudorandom uint64 values, from index `start` of the sequence that `seed` selects."""
    offset = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little")
    return mix_bits(np.arange(start, start + count, dtype=np.uint64) + offset) | 1


@lru_cache(maxsize=8)
def _get_column_multipliers(width: int) -> Tensor:
    return torch.from_numpy(_generate_multipliers("columns", 0, width).view(np.int64))


def compute_matrix_digest(name: str, index: int, matrix: Tensor, first_row: int = 0) -> int:
    """Return a 64-bit, non-cryptographic hash of the float32 values of `matrix` and their indices.

    Digests add modulo `DIGEST_MODULUS`, so the sum over shards is the digest of the whole, and zero rows add 0. The
    arithmetic is on integers, so every device gives the same result. Digests are stored: never change this function.

    Args:
        name: The name of the tensor, [matrices, rows, width].
        index: The index of `matrix` in that tensor.
        matrix: Consecutive rows, [rows, width].
        first_row: The global index of the first of those rows.
    """
    row_count, width = matrix.shape
    multipliers = _get_column_multipliers(width).to(matrix.device)
    chunk_rows = max(1, (CPU_CHUNK_ELEMENTS if matrix.is_cpu else GPU_CHUNK_ELEMENTS) // width)
    row_sums = multipliers.new_empty(row_count)
    for rows, sums in zip(matrix.detach().split(chunk_rows), row_sums.split(chunk_rows)):
        torch.sum(rows.float().view(torch.int32).long().mul_(multipliers), 1, out=sums)
    row_hashes = mix_bits(row_sums.cpu().numpy().view(np.uint64))
    return int((row_hashes * _generate_multipliers(f"{name}[{index}]", first_row, row_count)).sum())


def compute_tensors_digest(tensors: Mapping[str, Tensor], first_row: int = 0) -> int:
    """Return the sum of `compute_matrix_digest` over `tensors`, which are each [matrices, rows, width]."""
    matrices = [(name, *pair) for name, tensor in tensors.items() for pair in enumerate(tensor.detach())]
    progress = ProgressBar("Hashing weights", matrices, unit="matrix")
    digests = [compute_matrix_digest(name, index, matrix, first_row) for name, index, matrix in progress]
    return sum(digests) % DIGEST_MODULUS
