"""Whether a model codes a variable as a magnitude along one direction, or as a curve through several."""

from typing import Literal, NamedTuple

import numpy as np
from sklearn.isotonic import isotonic_regression

from ..data.variables import VariableKind

# Set on planted codes. A half circle, which one direction still decodes, has 0.84; three quarters of a circle has 0.67.
MIN_MAGNITUDE_SHARE = 0.8
MIN_SIGNAL_TO_NOISE = 4.0  # The reproducible variance, as a multiple of the noise floor.
MIN_MARGIN = 2.0  # The share's distance from MIN_MAGNITUDE_SHARE, as a multiple of the noise floor.


class Coding(NamedTuple):
    """The shape of the mean activation as a function of a variable."""

    kind: Literal["magnitude", "curve", "clusters", "undetermined"]  # "clusters" replaces "curve" for categories.
    share: float  # The share of the reproducible variance on one direction; for an ordered variable, its monotone part.
    error: float  # The noise floor of `share`, which is not a confidence interval. Both are NaN if there is no signal.

    def describe_shape(self) -> str:
        """Return a predicate for the variable's name, such as "is coded as a magnitude (…)"."""
        if np.isnan(self.share):
            return "has no mean activation pattern that two halves of the text agree on"
        shape = {
            "magnitude": "is coded as a magnitude",
            "curve": "is coded as a curve",
            "clusters": "is coded as separate clusters",
            "undetermined": "has an undetermined coding",
        }[self.kind]
        return f"{shape} (one direction holds {self.share:.0%} of its variance as a magnitude)"


def _compute_monotone_share(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the R² of the best monotone fit to `values`, [bins], which have a weighted mean of 0."""
    fits = [isotonic_regression(sign * values, sample_weight=weights) for sign in (1, -1)]
    return float(max(weights @ fit**2 for fit in fits) / (weights @ values**2))


def classify_coding(halves: np.ndarray, kind: VariableKind = "ordered", weights: np.ndarray | None = None) -> Coding:
    """Classify a variable's coding from two independent estimates of its mean activations.

    Args:
        halves: The mean activation in each bin over two disjoint sets of documents, [2, bins, d_model].
        kind: The variable's `Axis.kind`. Only an ordered variable's result depends on the order of the bins.
        weights: The token count of each bin, [bins] (default: equal). Bins with a weight of 0 are ignored.
    """
    weights = np.ones(halves.shape[1]) if weights is None else np.asarray(weights, float)
    halves, weights = halves[:, weights > 0].astype(np.float64), weights[weights > 0]
    if len(weights) < 2:
        return Coding("undetermined", np.nan, np.nan)
    first, second = (halves - np.average(halves, 1, weights)[:, None]) * np.sqrt(weights)[:, None]
    covariance = first @ second.T
    eigenvalues, eigenvectors = np.linalg.eigh(covariance + covariance.T)
    # The eigenvalues of sampling noise are symmetric about 0, so the negative ones estimate the noise floor of the sum.
    total, noise = eigenvalues.sum(), np.sqrt(2 * np.sum(eigenvalues.clip(max=0) ** 2))
    # With few bins there may be no negative eigenvalue. The halves' difference gives the floor of independent noise.
    noise = max(noise, np.sqrt(np.sum((first - second) ** 4) / 3))
    if total <= MIN_SIGNAL_TO_NOISE * noise:
        return Coding("undetermined", np.nan, np.nan)
    share, error = min(1.0, float(eigenvalues[-1] / total)), float(noise / total)
    if kind == "ordered":
        share *= _compute_monotone_share(eigenvectors[:, -1] / np.sqrt(weights), weights)
    if abs(share - MIN_MAGNITUDE_SHARE) < MIN_MARGIN * error:
        return Coding("undetermined", share, error)
    if share >= MIN_MAGNITUDE_SHARE:
        return Coding("magnitude", share, error)
    return Coding("clusters" if kind == "categorical" else "curve", share, error)
