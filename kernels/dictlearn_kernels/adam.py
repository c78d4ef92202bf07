"""One Adam update of one tensor. This is the statement of the rule, which the CPU and Triton kernels repeat."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .connectivity import LayerConnectivity
from .rounding import MEAN_SHIFT, SQUARE_SHIFT, WEIGHT_SHIFT, RoundingSeed, draw_noise, store_rounded

DEFAULT_BETAS, DEFAULT_EPS = (0.9, 0.999), 1e-8
TILE_WIDTH = 128  # In a row-wise update, this many adjacent columns of a row share a second moment.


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


def count_tiles(width: int) -> int:
    return -(-width // TILE_WIDTH)


def _split_tiles(rows: Tensor) -> Tensor:
    """Reshape [..., width] to [..., tiles, TILE_WIDTH], padded with zeros."""
    padding = -rows.shape[-1] % TILE_WIDTH
    return (pad(rows, (0, padding)) if padding else rows).unflatten(-1, (-1, TILE_WIDTH))


def compute_tile_means(rows: Tensor) -> Tensor:
    """Return the float32 mean of each tile of `rows`: [..., width] -> [..., tiles]."""
    tile_widths = _split_tiles(rows.new_ones(rows.shape[-1], dtype=torch.float32)).sum(-1)
    return _split_tiles(rows).sum(-1, dtype=torch.float32) / tile_widths


class AdamUpdate(NamedTuple):
    """The state and hyperparameters of one update, in place. bfloat16 tensors are rounded stochastically.

    Without `slots` this is standard Adam, and both moments have the weight's shape and dtype.

    With `slots` it is row-wise. Only a feature with a slot has a first moment, and the others follow their gradient.
    `exp_avg` is [matrices, slots, width]. `exp_avg_sq` is float32 [matrices, features, tiles], and the caller has
    already multiplied it by β₂. So a feature with no gradient and no slot is unchanged, and the kernels skip it.
    """

    exp_avg: Tensor
    exp_avg_sq: Tensor
    scalars: Tensor  # `AdamScalars` as float32 on the device, so that a CUDA graph replay reads current values.
    betas: tuple[float, float] = DEFAULT_BETAS
    tied: Tensor | None = None  # [groups, features, sites·width]: gets the deltas of each group's first matrices.
    lr_scales: Tensor | None = None  # [groups, features]: each feature's multiplier of the learning rate.
    first_feature: int = 0  # Global index of this rank's first feature, for the rounding noise.
    slots: Tensor | None = None  # int32 [groups, features]: each feature's row of `exp_avg`, or -1.
    norms: Tensor | None = None  # [groups, features]: each feature's norm over its matrices, which is kept current.
    max_step: float = 1.0  # Bounds the root mean square of a tile's step without momentum, in learning rates.
    matrix_ids: Tensor | None = None  # See `RoundingSeed`.

    @property
    def tied_sites(self) -> int:
        return 0 if self.tied is None else self.tied.shape[-1] // self.exp_avg.shape[-1]

    @property
    def rounding(self) -> RoundingSeed:
        return RoundingSeed(self.scalars[2], self.first_feature, self.matrix_ids)

    def select_groups(self, groups: slice, matrices: slice) -> "AdamUpdate":
        """Return the update of `groups` alone, which own `matrices`. Only the leading groups may have tied weights."""

        def select(tensor: Tensor | None, rows: slice) -> Tensor | None:
            return None if tensor is None else tensor[rows]

        return self._replace(
            exp_avg=self.exp_avg[matrices],
            exp_avg_sq=self.exp_avg_sq[matrices],
            matrix_ids=self.rounding.get_matrix_ids(len(self.exp_avg))[matrices],
            tied=None if groups.start else self.tied,
            lr_scales=select(self.lr_scales, groups),
            slots=select(self.slots, groups),
            norms=select(self.norms, groups),
        )

    def get_lr_scales(self, group_count: int) -> Tensor:
        """Return the learning-rate multipliers, [groups, features]. They are 1 if none are set."""
        if self.lr_scales is None:
            return self.scalars.new_ones(group_count, self.exp_avg_sq.shape[1])
        return self.lr_scales.contiguous()

    def store_norms(self, squared_norms: Tensor) -> None:
        """Update `norms` from a kernel's `squared_norms`, which are 0 for the features that it skipped."""
        if self.norms is not None:
            squared_norms = squared_norms.view_as(self.norms)
            torch.where(squared_norms > 0, squared_norms.sqrt(), self.norms, out=self.norms)

    def update_vector(self, weight: Tensor, grad: Tensor) -> None:
        """Apply standard Adam to a float32 `weight` of any shape."""
        weight.add_(self._compute_direction(grad, self.exp_avg, self.exp_avg_sq).mul_(-self.scalars[0]))

    def update_matrices(self, weight: Tensor, grads: Iterable[Tensor], connectivity: LayerConnectivity) -> None:
        """Update `weight`, [matrices, features, width], from the float32 gradient of each matrix in turn."""
        learning_rates, width = self.scalars[0] * self.get_lr_scales(len(connectivity.spans)), weight.shape[-1]
        for (index, (group, slot)), grad in zip(enumerate(connectivity.connections), grads):
            noise = None if weight.dtype == torch.float32 else draw_noise(self.rounding, index, grad)
            if self.slots is None:
                direction = self._update_moments(grad, index, noise)
            else:
                direction = self._update_row_moments(grad, index, self.slots[group], noise)
            delta = direction.mul_(-learning_rates[group, :, None])
            _add_rounded(weight[index], delta, noise, WEIGHT_SHIFT)
            site = slot - connectivity.spans[group].start
            if self.tied is not None and group < len(self.tied) and site < self.tied_sites:
                _add_rounded(self.tied[group, :, site * width : (site + 1) * width], delta, noise, MEAN_SHIFT)
        if self.norms is not None:
            self.norms.copy_(connectivity.compute_norms(weight))

    def _compute_direction(self, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
        """Update the float32 moments in place, and return exp_avg / (√exp_avg_sq + ε)."""
        exp_avg.lerp_(grad, 1 - self.betas[0])
        exp_avg_sq.mul_(self.betas[1]).addcmul_(grad, grad, value=1 - self.betas[1])
        denominator = exp_avg_sq.sqrt().add_(self.scalars[1])
        return torch.div(exp_avg, denominator, out=denominator)

    def _update_moments(self, grad: Tensor, index: int, noise: Tensor | None) -> Tensor:
        """Update the standard moments of matrix `index`, and return its direction."""
        exp_avg, exp_avg_sq = self.exp_avg[index].float(), self.exp_avg_sq[index].float()
        direction = self._compute_direction(grad, exp_avg, exp_avg_sq)
        if noise is not None:
            store_rounded(self.exp_avg[index], exp_avg, noise, MEAN_SHIFT)
            store_rounded(self.exp_avg_sq[index], exp_avg_sq, noise, SQUARE_SHIFT)
        return direction

    def _update_row_moments(self, grad: Tensor, index: int, slots: Tensor, noise: Tensor | None) -> Tensor:
        """Update the row-wise moments of matrix `index`, whose features have `slots`, and return its direction."""
        mean_squares = compute_tile_means(grad.square())
        exp_avg_sq = self.exp_avg_sq[index].add_(mean_squares, alpha=1 - self.betas[1])
        exp_avg, features = self.exp_avg[index], torch.arange(len(slots), device=slots.device)
        owners = gather_by_slot(features, slots, len(exp_avg))
        is_used, owners = (owners >= 0)[:, None], owners.clamp(min=0)
        owner_grad = grad[owners]
        change = (owner_grad - exp_avg) * is_used
        direction = grad.index_add(0, owners, change, alpha=-self.betas[0])  # g + β₁·(m − g) is the new m.
        _add_rounded(exp_avg, (1 - self.betas[0]) * change, None if noise is None else noise[owners], MEAN_SHIFT)
        clipping_floor = mean_squares.sqrt_().mul_((slots < 0)[:, None] / self.max_step)
        denominator = torch.maximum(exp_avg_sq.sqrt().add_(self.scalars[1]), clipping_floor)
        return _split_tiles(direction).div_(denominator[..., None]).flatten(1)[:, : grad.shape[1]]


def gather_by_slot(values: Tensor, slots: Tensor, slot_count: int) -> Tensor:
    """Return [..., slot_count]: the value of each slot's feature in `values`, [..., features], or else -1."""
    by_slot = values.new_full((*slots.shape[:-1], 1 + slot_count), -1)
    return by_slot.scatter_(-1, slots.long() + 1, values)[..., 1:]


def _add_rounded(out: Tensor, delta: Tensor, noise: Tensor | None, shift: int) -> None:
    if noise is None:
        out.add_(delta)
    else:
        store_rounded(out, delta + out, noise, shift)
