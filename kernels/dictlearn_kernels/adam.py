"""One Adam update of one tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from .connectivity import LayerConnectivity
from .rounding import MEAN_SHIFT, SQUARE_SHIFT, WEIGHT_SHIFT, RoundingSeed, draw_noise, store_rounded

DEFAULT_BETAS, DEFAULT_EPS = (0.9, 0.999), 1e-8


class AdamScalars(NamedTuple):
    """The values that change on every step, in the order of `AdamUpdate.scalars`."""

    corrected_lr: float  # Bias-corrected: w -= corrected_lr·exp_avg / (√exp_avg_sq + corrected_eps).
    corrected_eps: float
    rounding_key: int

    @classmethod
    def from_step(
        cls,
        step: int,
        lr: float,
        betas: tuple[float, float] = DEFAULT_BETAS,
        eps: float = DEFAULT_EPS,
        rounding_key: int = 0,
    ) -> "AdamScalars":
        """Fold Adam's bias corrections into `lr` and `eps`. `step` counts from 1."""
        correction = (1 - betas[1] ** step) ** 0.5
        return cls(lr * correction / (1 - betas[0] ** step), eps * correction, rounding_key)


class AdamUpdate(NamedTuple):
    """The state and hyperparameters of one update.

    The moments have the weight's shape and dtype, and are updated in place. In bfloat16, the weight and both moments
    are rounded stochastically.

    `tied`, [groups, features, sites·width], receives the same deltas as each group's first `sites` matrices.
    """

    exp_avg: Tensor
    exp_avg_sq: Tensor
    scalars: Tensor  # `AdamScalars` as float32 on the device, so that a CUDA graph replay reads current values.
    betas: tuple[float, float] = DEFAULT_BETAS
    tied: Tensor | None = None
    lr_scales: Tensor | None = None  # [groups, features]: each feature's multiplier of the learning rate.
    first_feature: int = 0  # Global index of this rank's first feature, for the rounding noise.

    @property
    def tied_sites(self) -> int:
        return 0 if self.tied is None else self.tied.shape[-1] // self.exp_avg.shape[-1]

    @property
    def rounding(self) -> RoundingSeed:
        return RoundingSeed(self.scalars[2], self.first_feature)

    def get_lr_scales(self, group_count: int) -> Tensor:
        """Return the learning-rate multipliers, [groups, features]. They are 1 if none are set."""
        return (
            self.scalars.new_ones(group_count, self.exp_avg.shape[1])
            if self.lr_scales is None
            else self.lr_scales.contiguous()
        )

    def update_weight(self, weight: Tensor, grad: Tensor, connectivity: LayerConnectivity | None = None) -> None:
        """Update `weight`, the moments and `tied` in place.

        Args:
            grad: The float32 gradient of `weight`.
            connectivity: That of `weight`. Required with `tied`, learning-rate multipliers or bfloat16.
        """
        if self.tied is None and self.lr_scales is None and weight.dtype == torch.float32:
            weight.add_(self._compute_delta(grad, self.exp_avg, self.exp_avg_sq))
            return
        assert connectivity is not None
        lr_scales, width = self.get_lr_scales(len(connectivity.spans)), weight.shape[-1]
        for matrix_index, (group, slot) in enumerate(connectivity.connections):
            exp_avg, exp_avg_sq = self.exp_avg[matrix_index].float(), self.exp_avg_sq[matrix_index].float()
            delta = self._compute_delta(grad[matrix_index], exp_avg, exp_avg_sq).mul_(lr_scales[group, :, None])
            targets = [(weight[matrix_index], WEIGHT_SHIFT)]
            if self.tied is not None and (site := slot - connectivity.spans[group].start) < self.tied_sites:
                targets.append((self.tied[group, :, site * width : (site + 1) * width], MEAN_SHIFT))
            if weight.dtype == torch.float32:
                for matrix, _ in targets:
                    matrix.add_(delta)
                continue
            noise = draw_noise(self.rounding, matrix_index, delta)
            store_rounded(self.exp_avg[matrix_index], exp_avg, noise, MEAN_SHIFT)
            store_rounded(self.exp_avg_sq[matrix_index], exp_avg_sq, noise, SQUARE_SHIFT)
            for matrix, shift in targets:
                store_rounded(matrix, delta + matrix, noise, shift)

    def _compute_delta(self, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
        """Update the float32 moments in place, and return the delta to add to the weight."""
        exp_avg.lerp_(grad, 1 - self.betas[0])
        exp_avg_sq.mul_(self.betas[1]).addcmul_(grad, grad, value=1 - self.betas[1])
        denominator = exp_avg_sq.sqrt().add_(self.scalars[1])
        return torch.div(exp_avg, denominator, out=denominator).mul_(-self.scalars[0])
