"""Cosine similarity, and detection of ringing in it."""

from typing import NamedTuple

import numpy as np


def compute_cosines(rows: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
    """Return the cosine similarities between `rows` and `others` (default: `rows`), [rows, others]."""
    return normalize_rows(rows) @ normalize_rows(rows if others is None else others).T


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


class Ringing(NamedTuple):
    """The first negative trough of mean similarity against distance, and the peak of the rebound after it."""

    trough: float
    rebound: float
    rings: bool


def measure_ringing(similarity: np.ndarray, distances: np.ndarray | None = None) -> Ringing:
    """Measure ringing in a square `similarity` matrix. Only distances with at least 3 pairs are used.

    Args:
        distances: The integer distance between each pair. By default, the difference of their indices.
    """
    rows, columns = np.triu_indices(len(similarity))
    lags = columns - rows if distances is None else distances[rows, columns]
    pair_counts = np.bincount(lags)
    is_used = pair_counts >= min(3, len(similarity))
    profile = np.bincount(lags, similarity[rows, columns])[is_used] / pair_counts[is_used]
    negative = np.flatnonzero(profile < 0)
    if not len(negative):
        return Ringing(float(profile.min()), float("nan"), False)
    tail = profile[negative[0] :]
    rise = tail - np.minimum.accumulate(tail)
    peak = int(rise.argmax())
    trough = float(tail[: peak + 1].min() if rise[peak] else tail.min())
    return Ringing(trough, trough + float(rise[peak]), bool(trough < -0.05 and rise[peak] > 0.1))
