"""Reviving dead features, which receive no gradient because they are never active."""

import torch
from torch import Tensor

from ..config.schema import Config, SparsityConfig
from ..dictionary.module import Dictionary
from .optimizer import PHASE_COUNT, ScheduleScalars

BIAS_RATE = 0.22  # Per step, in units of the distance that an optimizer step moves a row.
GROWTH_RATE = 3.0  # Applied once every PHASE_COUNT steps, in units of the bias rate.
TYPICAL_ENCODER_NORM = 1.0
MIN_DEAD_AFTER_BATCHES = 4


class DeadFeatureReviver:
    """Gradually makes a dead feature easier to activate, until it is active on its best-matching tokens.

    First its bias increases, to at most 0. If it is still dead, its threshold decreases to the initial threshold and
    its encoder grows to TYPICAL_ENCODER_NORM, so it never becomes more sensitive than a typical feature. Each limit
    prevents a loss spike: features with large encoders all activate strongly on any unusual token, and features with
    positive biases stay just below their thresholds and then activate on every token at once.
    """

    def __init__(self, dictionary: Dictionary, config: Config, target_l0: float) -> None:
        self.dictionary, self.config = dictionary, config
        self.tokens_since_active = torch.zeros_like(dictionary.b_enc, dtype=torch.int64)
        # Growth is staggered, so that the dead features do not all reactivate on the same step.
        features = dictionary.shard.features
        self.phases = torch.arange(features.start, features.stop, device=dictionary.b_enc.device) % PHASE_COUNT
        mean_interval = dictionary.spec.group_count * dictionary.spec.features / target_l0
        interval_count = config.sparsity.revive_after or SparsityConfig.revive_after
        self.dead_after_tokens = max(interval_count * mean_interval, MIN_DEAD_AFTER_BATCHES * config.batch_size)

    @property
    def is_dead(self) -> Tensor:
        return self.tokens_since_active > self.dead_after_tokens

    def update_features(self, activation_counts: Tensor, encoder_norms: Tensor, schedule: ScheduleScalars) -> None:
        """Update the inactivity counters and adjust the dead features and their `encoder_norms`, [groups, features]."""
        self.tokens_since_active.add_(self.config.batch_size).mul_(activation_counts == 0)
        if not self.config.sparsity.revive_after:
            return
        module = self.dictionary
        amount = self.is_dead * (schedule.learning_rate * (BIAS_RATE * module.spec.group_width**0.5))
        bias_delta = torch.minimum(amount, module.b_enc.neg().relu_())
        module.b_enc.add_(bias_delta)
        factor = amount.sub_(bias_delta).mul_(GROWTH_RATE * (self.phases == schedule.step_phase)).exp_()
        module.threshold.div_(torch.minimum(factor, module.threshold / self.config.dictionary.threshold).clamp_(min=1))
        growth = torch.minimum(factor, TYPICAL_ENCODER_NORM / encoder_norms).clamp_(min=1)
        module.kernels.scale_rows(module.w_enc, growth, schedule.rounding)
        encoder_norms.mul_(growth)
