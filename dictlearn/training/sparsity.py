"""The sparsity penalty, and the control of its coefficient λ."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..config.schema import SparsityConfig
from ..dictionary.activation_functions import CandidateActivations

TANH_SLOPE = 4.0
INTEGRAL_GAIN, PROPORTIONAL_GAIN = 0.03, 2.0  # Gains from log(L0 / target) to log λ.
LINEAR_RANGE = 0.5  # Below this magnitude, λ changes additively.
FINAL_PHASE_START, FINAL_PHASE_GAIN = 0.9, 0.15


class PenaltyGradients(NamedTuple):
    """The gradients of the sparsity loss, per candidate."""

    d_acts: Tensor | float = 0.0
    d_active: Tensor | float = 0.0
    d_norms: Tensor | None = None


def _shift_coefficient(coefficient: Tensor, amount: Tensor) -> Tensor:
    """Return λ·e^amount for large λ. Near 0 the shift is additive, because an L0 below its target may need λ < 0."""
    return LINEAR_RANGE * ((coefficient / LINEAR_RANGE).asinh() + amount).sinh()


class SparsityPenalty:
    """The penalty λ·L0 or λ·Σ tanh. `progress` is the fraction of the run's steps completed, as a scalar tensor."""

    def __init__(self, config: SparsityConfig, target_l0: float, device: torch.device) -> None:
        self.config, self.target_l0 = config, target_l0
        self.coefficient = torch.tensor(config.coefficient, device=device)

    def _compute_error(self, l0: Tensor) -> Tensor:
        return (l0 / self.target_l0).log().clamp(-math.log(2), math.log(2))

    def _update_coefficient(self, l0: Tensor, progress: Tensor) -> Tensor:
        """Return λ for this step."""
        if self.config.control == "target":
            error = self._compute_error(l0)
            self.coefficient.copy_(_shift_coefficient(self.coefficient, INTEGRAL_GAIN * error).clamp(-1e3, 1e6))
            return _shift_coefficient(self.coefficient, PROPORTIONAL_GAIN * error)
        if self.config.control == "quadratic":
            return self.coefficient * (l0 / self.target_l0 - 1)
        return self.coefficient * (progress if self.config.control == "ramp" else 1.0)

    def backward(self, code: CandidateActivations, norms: Tensor, l0: Tensor, progress: Tensor) -> PenaltyGradients:
        """Update λ and return the penalty's gradients. `norms` is the decoder norms, [groups, features]."""
        coefficient = self._update_coefficient(l0, progress)
        if self.config.penalty == "l0":
            return PenaltyGradients(d_active=coefficient)
        norm = code.pattern.gather_by_feature(norms)
        slope = (TANH_SLOPE * code.acts * norm).tanh_().square_().neg_().add_(1).mul_(coefficient.relu() * TANH_SLOPE)
        # A negative λ acts through the step function, because through tanh it would only inflate the norms.
        return PenaltyGradients(slope * norm, coefficient.clamp(max=0), slope * code.acts)

    def rescale_thresholds(self, threshold: Tensor, l0: Tensor, progress: Tensor) -> None:
        """Scale `threshold` in place toward the target L0 in the final steps.

        λ stops having an effect as the learning rate approaches 0.
        """
        if self.config.control == "target":
            threshold.mul_((FINAL_PHASE_GAIN * self._compute_error(l0) * (progress > FINAL_PHASE_START)).exp())
