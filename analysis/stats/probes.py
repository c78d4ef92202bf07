"""Linear probes. Each is fitted on some documents and scored on others."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, stats
from sklearn.linear_model import ridge_regression
from torch import Tensor

PENALTIES = np.array([1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0])  # Relative to a dimension's mean sum of squares.
LOGISTIC_PENALTY = 1e-3
GRADIENT_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-5}  # On the preconditioned gradient's largest element.
CURVATURE = 0.05  # The Hessian at the optimum, relative to that at zero weights. It affects only the iteration count.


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


def _minimize_cross_entropy(x: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight, [classes, width], and bias that minimize the mean cross-entropy plus the L2 penalty.

    L-BFGS is preconditioned by the covariance of `x`, [tokens, width], which must be centred, and by the frequency of
    each class. It converges in float32 first, which is faster, and then in float64, where rounding cannot stall it.
    """
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    inputs, token_indices = torch.nn.functional.pad(x @ axes, (0, 1), value=1), torch.arange(len(x))
    penalties = np.r_[np.full(len(axes), LOGISTIC_PENALTY), 0]  # The last parameter of a class is its bias.
    frequencies = np.bincount(classes) / len(x)
    scales = (np.outer(frequencies, np.r_[variances.clamp(min=0), 1]) * CURVATURE + penalties) ** -0.5

    def compute_loss(flat: np.ndarray, inputs: Tensor) -> tuple[float, np.ndarray]:
        parameters = flat.reshape(scales.shape) * scales
        log_p = (inputs @ torch.from_numpy(parameters).to(inputs).T).log_softmax(1)
        loss = -float(log_p[token_indices, classes].double().mean()) + (penalties * parameters**2).sum() / 2
        errors = log_p.clamp_(min=-50).exp_()  # Subnormal probabilities would slow the product down.
        errors[token_indices, classes] -= 1
        return loss, (((errors.T @ inputs).numpy() / len(x) + penalties * parameters) * scales).ravel()

    flat = np.zeros(scales.size)
    for dtype, tolerance in GRADIENT_TOLERANCES.items():
        options = {"gtol": tolerance, "ftol": 0}
        result = optimize.minimize(compute_loss, flat, (inputs.to(dtype),), "L-BFGS-B", jac=True, options=options)
        flat = result.x
    if not result.success:
        raise RuntimeError(f"the logistic probe did not converge in {result.nit} iterations: {result.message}")
    parameters = torch.from_numpy(flat.reshape(scales.shape) * scales)
    return (parameters[:, :-1] @ axes.T).float(), parameters[:, -1].float()


def fit_logistic(x: Tensor, classes: np.ndarray, class_count: int) -> Probe:
    """Fit a multinomial logistic probe on standardized inputs, for the classes 0 to class_count − 1."""
    mean, std = x.mean(0), x.std(0).clamp(min=1e-6)
    weight, bias = torch.zeros(class_count, x.shape[1]), torch.zeros(class_count)
    present, indices = torch.from_numpy(classes).unique(return_inverse=True)
    weight[present], bias[present] = _minimize_cross_entropy(((x - mean) / std).double(), indices)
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
