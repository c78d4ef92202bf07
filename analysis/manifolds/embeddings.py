"""Vectors that represent features and classes of tokens."""

import numpy as np
from scipy import sparse

from ..data.variables import build_one_hot

CHUNK_TOKENS = 65_536


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def compute_centroids(decoders: np.ndarray, acts: sparse.csr_array) -> np.ndarray:
    """Return the direction of each feature's activation-weighted mean centred reconstruction, [features, d_model]."""
    mean, sums = acts.mean(0) @ decoders, np.zeros_like(decoders)
    for start in range(0, acts.shape[0], CHUNK_TOKENS):
        chunk = acts[start : start + CHUNK_TOKENS]
        sums += chunk.T @ (chunk @ decoders - mean)
    return normalize_rows(sums)


def build_indicators(classes: np.ndarray, class_count: int) -> sparse.csr_array:
    """Return [class_count, items], with a 1 at each item's class. Its product with a matrix sums rows by class."""
    return build_one_hot(classes, class_count).T.tocsr()
