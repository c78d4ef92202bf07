"""Vectors that represent features and classes of tokens."""

import numpy as np
from scipy import sparse

from ..stats.similarity import normalize_rows

CHUNK_TOKENS = 65_536


def compute_centroids(decoders: np.ndarray, acts: sparse.csr_array) -> np.ndarray:
    """Return the direction of each feature's activation-weighted mean centred reconstruction, [features, d_model]."""
    mean, sums = acts.mean(0) @ decoders, np.zeros_like(decoders)
    for start in range(0, acts.shape[0], CHUNK_TOKENS):
        chunk = acts[start : start + CHUNK_TOKENS]
        sums += chunk.T @ (chunk @ decoders - mean)
    return normalize_rows(sums)
