"""Linear probes. Each is fitted on some documents and scored on others."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from sklearn.linear_model import ridge_regression
from torch import Tensor

from dictlearn.stats.logistic import minimize_cross_entropy

PENALTIES = np.array([1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0])  # Relative to a dimension's mean sum of squares.


def _sum_squares(y: np.ndarray) -> np.ndarray:
    """Return each target's sum of squares, [targets], for `y`, [tokens, targets] or [tokens, targets, dimensions]."""
    return np.square(np.atleast_3d(y), dtype=np.float64).sum((0, 2))


class Probe(NamedTuple):
    weight: np.ndarray  # [targets or classes, width]
    bias: np.ndarray
    validation_r2: np.ndarray = np.empty(0)  # For a ridge probe: R² on the validation part of its training text.

    def __call__(self, x: Tensor) -> np.ndarray:
        """Return predictions or logits, [tokens, targets or classes], for `x`, [tokens, width]."""
        return x.numpy() @ self.weight.T + self.bias

    def compute_r2(self, x: Tensor, y: np.ndarray) -> np.ndarray:
        """Return the R² of each target, [targets], pooled over its dimensions. Predicting the mean scores 0."""
        return 1 - _sum_squares(y - self(x).reshape(y.shape)) / np.maximum(_sum_squares(y - y.mean(0)), 1e-12)


def _solve_ridge(x: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the weights, [targets * dimensions, width], for `y`, [tokens, targets, dimensions].

    `penalties` has one penalty per target.
    """
    alphas = np.repeat(penalties, y.shape[2])
    return ridge_regression(x, y.reshape(len(y), -1), alphas, solver="cholesky", check_input=False).reshape(
        len(alphas), -1
    )


def fit_ridge(x: Tensor, y: np.ndarray) -> Probe:
    """Fit a ridge probe. The last fifth of the tokens is the validation set that selects each target's penalty.

    Args:
        x: Inputs in document order, [tokens, width].
        y: Targets, [tokens, targets] or [tokens, targets, dimensions]. A target's dimensions share one penalty, so
            that the fit does not depend on their rotation or order.
    """
    mean = x.double().mean(0).numpy()
    inputs, targets = x.numpy() - mean, np.atleast_3d(y - y.mean(0, dtype=np.float64))
    split = 4 * len(inputs) // 5
    penalties = PENALTIES * max(np.square(inputs[:split]).sum(0).mean(), 1e-12)

    repeated = np.tile(targets, (len(penalties), 1))  # Every target with every penalty, from one Gram matrix.
    candidates = _solve_ridge(inputs[:split], repeated[:split], np.repeat(penalties, y.shape[1]))
    residuals = (inputs[split:] @ candidates.T).reshape(repeated[split:].shape) - repeated[split:]
    errors = _sum_squares(residuals).reshape(len(penalties), -1)
    weight = _solve_ridge(inputs, targets, penalties[errors.argmin(0)])
    validation_r2 = 1 - errors.min(0) / np.maximum(_sum_squares(targets[split:]), 1e-12)
    return Probe(weight.astype(np.float32), y.mean(0).ravel() - weight @ mean, validation_r2)


def fit_logistic(x: Tensor, classes: np.ndarray, class_count: int) -> Probe:
    """Fit a multinomial logistic probe on standardized inputs, for the classes 0 to class_count − 1."""
    mean, std = x.mean(0), x.std(0).clamp(min=1e-6)
    weight, bias = torch.zeros(class_count, x.shape[1]), torch.zeros(class_count)
    present, indices = torch.from_numpy(classes).unique(return_inverse=True)
    weight[present], bias[present] = minimize_cross_entropy(((x - mean) / std).double(), indices)
    return Probe((weight / std).numpy(), (bias - weight @ (mean / std)).numpy())


def compute_auc(scores: np.ndarray, truth: np.ndarray, strata: np.ndarray | None = None) -> float:
    """Return the probability that a positive case scores higher than a negative one.

    With `strata`, only cases of the same stratum are compared.
    """
    strata = np.zeros(len(scores)) if strata is None else strata
    wins = pair_count = 0.0
    for stratum in np.unique(strata):
        ranks, positive = stats.rankdata(scores[strata == stratum]), truth[strata == stratum]
        wins += ranks[positive].sum() - positive.sum() * (positive.sum() + 1) / 2
        pair_count += positive.sum() * (~positive).sum()
    return wins / pair_count if pair_count else float("nan")
