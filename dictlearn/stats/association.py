"""Whether each of many sparse variables differs between two groups of units, with a covariate held fixed.

This is the score test for adding a variable to a logistic regression of the group on the covariate. The normal tail is
far too light for a rare variable in groups of unequal size, so small p-values come from a saddlepoint approximation, as
in genome-wide association studies (Dey et al., 2017).
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse, special, stats

from .logistic import minimize_cross_entropy

MAX_DEGREE, UNITS_PER_DEGREE = 4, 20  # of the polynomial in the covariate
MIN_SADDLEPOINT_Z = 2.0  # Below this, the normal tail is accurate enough.
MAX_TILT, MAX_ITERATIONS, TOLERANCE = 500.0, 40, 1e-3
BLOCK_ENTRIES = 1 << 20


class Associations(NamedTuple):
    """One entry for each variable."""

    z: np.ndarray  # positive if the variable is higher in the first group
    log_p_value: np.ndarray  # two-sided


def _fit_propensity(is_first: np.ndarray, covariate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's probability of being in the first group, and the regression's basis, [units, terms]."""
    unit_count = len(is_first)
    degree = min(MAX_DEGREE, 1 + unit_count // UNITS_PER_DEGREE, len(np.unique(covariate)) - 1)
    basis = np.linalg.qr(np.vander(covariate - covariate.mean(), degree + 1, increasing=True))[0] * unit_count**0.5
    if not degree:
        return np.full(unit_count, is_first.mean()), basis
    x = torch.from_numpy(basis[:, 1:])
    weight, bias = minimize_cross_entropy(x, torch.from_numpy(is_first).long(), penalty=0.1 / unit_count)
    return (x @ weight.double().T + bias).softmax(1)[:, 1].numpy().clip(1e-9, 1 - 1e-9), basis


def _compute_saddlepoint_tail(
    z: np.ndarray, variables: np.ndarray, weights: np.ndarray, means: np.ndarray
) -> np.ndarray:
    """Return log P(S ≥ z) for each variable, where S = Σ weight·(Bernoulli(mean) − mean) + a normal remainder.

    Args:
        z: Positive, [variables]. S has unit variance.
        variables: The variable of each term of the sum, [terms], as are `weights` and `means`.
    """

    def sum_terms(values: np.ndarray) -> np.ndarray:
        return np.bincount(variables, values, len(z))

    logits = special.logit(means)
    remainder = (1 - sum_terms(means * (1 - means) * weights**2)).clip(0)
    tilt, low, high = z.clip(max=MAX_TILT / 2), np.zeros(len(z)), np.full(len(z), MAX_TILT)
    for _ in range(MAX_ITERATIONS):  # Newton's method for K′(tilt) = z, within a bracket.
        tilted_means = special.expit(logits + tilt[variables] * weights)
        excess = sum_terms((tilted_means - means) * weights) + remainder * tilt - z
        curvature = sum_terms(tilted_means * (1 - tilted_means) * weights**2) + remainder + 1e-300
        if (np.abs(excess) < TOLERANCE).all():
            break
        low, high = np.where(excess < 0, tilt, low), np.where(excess < 0, high, tilt)
        newton = np.where(np.abs(excess) < TOLERANCE, tilt, tilt - excess / curvature)
        tilt = np.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    exponents = tilt[variables] * weights
    terms = np.logaddexp(np.log1p(-means), np.log(means) + exponents) - means * exponents
    chernoff_bound = (sum_terms(terms) + remainder * tilt**2 / 2 - tilt * z).clip(max=-1e-12)
    root = np.sqrt(-2 * chernoff_bound)
    # At the largest possible S the approximation fails, and the bound is exact.
    return np.minimum(chernoff_bound, stats.norm.logsf(root + np.log(tilt * np.sqrt(curvature) / root) / root))


class AssociationTest:
    """Tests variables against the groups `is_first`. It and `covariate` have one entry for each unit.

    Attributes:
        overlap: The fraction of the information about the groups that remains with the covariate held fixed.
    """

    def __init__(self, is_first: np.ndarray, covariate: np.ndarray) -> None:
        self.means, basis = _fit_propensity(is_first, covariate)
        self.variances, self.residuals = self.means * (1 - self.means), is_first - self.means
        self.overlap = float(min(1, self.variances.mean() / is_first.var()))
        scales = np.sqrt(self.variances)[:, None]
        self.basis = np.linalg.qr(basis * scales)[0] / scales  # orthonormal under the weights `variances`

    def _test_block(self, values: sparse.csc_array) -> Associations:
        coefficients = values.T @ (self.basis * self.variances[:, None])  # [variables, terms]
        scores = values.T @ self.residuals - coefficients @ (self.basis.T @ self.residuals)
        squares = values.power(2).T @ self.variances
        variance = squares - np.square(coefficients).sum(1)
        std = np.where(variance > 1e-9 * squares, np.sqrt(np.abs(variance)), np.inf)
        z = scores / std
        log_tails = stats.norm.logsf(np.abs(z))
        selected = np.flatnonzero(np.abs(z) >= MIN_SADDLEPOINT_Z)
        entries = values[:, selected].tocoo()
        variables = selected[entries.col]
        adjusted = entries.data - (self.basis[entries.row] * coefficients[variables]).sum(1)
        weights = adjusted * np.sign(z[variables]) / std[variables]
        log_tails[selected] = _compute_saddlepoint_tail(
            np.abs(z[selected]), entries.col, weights, self.means[entries.row]
        )
        return Associations(z, (log_tails + np.log(2)).clip(max=0))

    def run(self, values: sparse.csc_array) -> Associations:
        """Test each column of `values`, [units, variables], which may be memory-mapped."""
        inner_bounds = np.searchsorted(values.indptr, np.arange(BLOCK_ENTRIES, values.nnz, BLOCK_ENTRIES))
        bounds = np.unique([0, *inner_bounds, values.shape[1]])
        parts = [self._test_block(values[:, start:stop].astype(np.float64)) for start, stop in pairwise(bounds)]
        return Associations(*map(np.concatenate, zip(*parts)))
