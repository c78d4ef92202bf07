"""Mean activations at each value of a label, and how much of their variance is reproducible."""

from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

from dictlearn.stats.groups import compute_group_means

MIN_TOKENS = 10  # A value needs this many tokens in each split to have a mean.
MAX_COMPONENTS = 12


def find_common_values(*splits: np.ndarray) -> np.ndarray:
    """Return the label values that occur at least MIN_TOKENS times in every split."""
    frequent = []
    for labels in splits:
        values, counts = np.unique(labels, return_counts=True)
        frequent.append(values[counts >= MIN_TOKENS])
    return reduce(np.intersect1d, frequent)


def compute_label_means(x: Tensor | np.ndarray, labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mean of `x`, [tokens, ...], at each label value: [values, ...], and 0 for an absent value."""
    return compute_group_means(x, np.where(np.isin(labels, values), np.searchsorted(values, labels), -1), len(values))


def compute_principal_components(points: np.ndarray) -> np.ndarray:
    """Return the principal components of the centred `points`, [components, width]."""
    return np.linalg.svd(points - points.mean(0), full_matrices=False)[2][: len(points) - 1]


def compute_split_half_means(x: Tensor, labels: np.ndarray, values: np.ndarray, document: np.ndarray) -> np.ndarray:
    """Return the means over even-numbered and over odd-numbered documents, [2, values, width].

    A value that is absent from one half takes the mean of the other half.
    """
    halves = [np.where(document % 2 == parity, labels, np.nan) for parity in (0, 1)]
    means = np.array([compute_label_means(x, half, values) for half in halves])
    present = np.array([np.isin(values, half) for half in halves])
    return np.where(present[..., None], means, means[::-1])


def compute_reproducible_variance(halves: np.ndarray) -> float:
    """Return the covariance of two independent estimates of a curve, in which their sampling noise cancels."""
    return float(np.prod(halves - halves.mean(1, keepdims=True), 0).sum())


def compute_cumulative_share(projections: np.ndarray, total: float) -> np.ndarray:
    """Return the cumulative share of `total` in the covariance of two `projections`, [2, components, ...]."""
    return np.cumsum(np.prod(projections, 0).sum(1))[:MAX_COMPONENTS] / max(total, 1e-12)


def compute_explained_variance(fitted: np.ndarray, halves: np.ndarray, total: float | None = None) -> np.ndarray:
    """Return the share of variance in the first 1, 2, … principal components of `fitted`.

    The denominator is `total`, or by default the reproducible variance of `halves`.
    """
    return compute_cumulative_share(
        compute_principal_components(fitted) @ (halves - halves.mean(1, keepdims=True)).mT,
        total or compute_reproducible_variance(halves),
    )


def get_cumulative_share(shares: np.ndarray, component_count: int) -> float:
    """Return the cumulative share at `component_count` components, or the last share if there are fewer."""
    return float(shares[:component_count][-1])


def compute_weighted_r2(means: np.ndarray, reconstruction: np.ndarray, token_counts: np.ndarray) -> Any:
    """Return the R² of `reconstruction` for `means`, both [values, ..., d_model], ignoring a constant offset."""
    residual_ss, total_ss = (
        token_counts @ np.square(curve - np.average(curve, 0, token_counts)).sum(-1)
        for curve in (means - reconstruction, means)
    )
    return 1 - residual_ss / np.maximum(total_ss, 1e-12)
