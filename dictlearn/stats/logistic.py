"""Logistic regression. scikit-learn's solvers lack the preconditioner, without which many classes converge slowly."""

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

LOGISTIC_PENALTY = 1e-3
GRADIENT_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-5}  # On the preconditioned gradient's largest element.
CURVATURE = 0.05  # The Hessian at the optimum, relative to that at zero weights. It affects only the iteration count.


def minimize_cross_entropy(
    x: Tensor, classes: Tensor, penalty: float = LOGISTIC_PENALTY, is_balanced: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the weight, [classes, width], and bias that minimize the mean cross-entropy plus the L2 penalty.

    L-BFGS is preconditioned by the covariance of `x`, [tokens, width], which must be centred, and by the frequency of
    each class. It converges in float32 first, which is faster, and then in float64, where rounding cannot stall it.
    If `is_balanced`, every class has the same total weight.
    """
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    inputs, token_indices = torch.nn.functional.pad(x @ axes, (0, 1), value=1), torch.arange(len(x))
    penalties = np.r_[np.full(len(axes), penalty), 0]  # The last parameter of a class is its bias.
    counts = np.bincount(classes)
    frequencies = np.full(len(counts), 1 / len(counts)) if is_balanced else counts / len(x)
    weights = torch.from_numpy(frequencies / counts)[classes]
    scales = (np.outer(frequencies, np.r_[variances.clamp(min=0), 1]) * CURVATURE + penalties) ** -0.5

    def compute_loss(flat: np.ndarray, inputs: Tensor) -> tuple[float, np.ndarray]:
        parameters = flat.reshape(scales.shape) * scales
        log_p = (inputs @ torch.from_numpy(parameters).to(inputs).T).log_softmax(1)
        loss = -float(log_p[token_indices, classes].double() @ weights) + (penalties * parameters**2).sum() / 2
        errors = log_p.clamp_(min=-50).exp_()  # Subnormal probabilities would slow the product down.
        errors[token_indices, classes] -= 1
        return loss, (
            ((errors.mul_(weights.to(errors)[:, None]).T @ inputs).numpy() + penalties * parameters) * scales
        ).ravel()

    flat = np.zeros(scales.size)
    for dtype, tolerance in GRADIENT_TOLERANCES.items():
        options = {"gtol": tolerance, "ftol": 0}
        result = optimize.minimize(compute_loss, flat, (inputs.to(dtype),), "L-BFGS-B", jac=True, options=options)
        flat = result.x
    if not result.success:
        raise RuntimeError(f"the logistic probe did not converge in {result.nit} iterations: {result.message}")
    parameters = torch.from_numpy(flat.reshape(scales.shape) * scales)
    return (parameters[:, :-1] @ axes.T).float(), parameters[:, -1].float()
