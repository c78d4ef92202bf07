"""The Adam settings of each tensor, and the learning rate schedule."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn_kernels import AdamScalars, AdamUpdate, RoundingSeed
from dictlearn_kernels.adam import DEFAULT_BETAS, DEFAULT_EPS, count_tiles
from dictlearn_kernels.rounding import KEY_RANGE

from ..config.schema import Config
from ..dictionary.module import Dictionary
from ..dictionary.serialization import MATRIX_NAMES
from ..dictionary.shard import get_index_tensor
from ..mesh import Mesh
from ..text.sampling import hash_integers
from .momentum import RATES_KEY, SLOTS_KEY, MomentumPool, count_slots

ROW_STEP = 0.13  # Adam moves a row by about lr·√width, so this distance is independent of the width.
SHORT_RUN_STEPS = 250  # A longer run uses a lower learning rate, which retains less gradient noise.
MIN_WARMUP_STEPS = 6  # The first steps move all features in the same direction.
BETAS = 0.7, 0.9
DAMPING = 2.0  # ε times the batch size: about the gradient of one activation.
RELATIVE_RATES = {"w_enc": 0.7, "b_enc": 8.0, "threshold": 4.0}  # Multiples of the decoder's learning rate.
L0_CLIP_RATIO = 2.0  # A token is downweighted if its L0 exceeds this multiple of the mean L0.
ASSUMED_PRIOR_STEPS = 100_000  # Steps for which dictionary.start is assumed to have been trained.
FULL_RATE_NORM, MIN_LR_SCALE = 0.5, 0.02  # Below FULL_RATE_NORM, the learning rate scales with the decoder norm.
# A token's features all step together, so these limits fall as 1/√L0, down to a minimum.
MAX_STEP_SCALE, MIN_MAX_STEP = 6.0, 1.2  # The largest step of a row without momentum, in learning rates.
TOP_K_RATE_SCALE, MIN_TOP_K_RATE = 4.0, 0.5  # Per-token TopK's multiplier of the learning rate, at most 1.
MAX_BIAS_RATE, FULL_BIAS_RATE_TOKENS = 0.5, 128  # A smaller batch's mean is noisy, so its rate is lower.
PLAIN_ROW_STEP = 0.045
PHASE_COUNT = 10
MIN_SECOND_MOMENT = 1e-30  # A silent feature's moment decays to this, and not to a slow denormal.
ENCODER_NORMS_KEY = "encoder_norms"


class ScheduleScalars(NamedTuple):
    """Device scalars that `Optimizer.set_step` overwrites, so that a captured step reads current values."""

    learning_rate: Tensor
    progress: Tensor  # The fraction of the run's steps completed.
    step_phase: Tensor  # The step modulo PHASE_COUNT.
    rounding: RoundingSeed  # Stochastic rounding for encoder updates outside Adam.


class Optimizer:
    """Adam with seven modifications, which train.optimizer=adam disables.

    Row-wise state. The matrices have one second moment for each 128 columns of a row, and first moments only for the
    most frequent features. So the state is about a fourteenth of the weights, and a silent feature costs nothing.
    A row without momentum would take a gradient spike in one step, so its step is clipped. Per-token TopK gives even
    the most common tokens k features, whose steps oscillate without momentum, so it has a lower learning rate.

    Fitted bias. Activations are positive, so all active features would correct the mean residual at once, and
    overshoot. Instead b_dec removes half of it before each backward pass.

    Damping. Plain Adam scales a rare feature's single activation up to a full step, however many other features take
    the same step on the same token, so together they overshoot. With ε as large as the gradient of one activation, rare
    features move in proportion to the error.

    Token weighting. A token with a thousand active features would give them all the same update, after which they
    activate together on other tokens. So above twice the mean L0, a token's weight is inversely proportional to its L0.

    Norm-scaled learning rates. The more features are active on a token, the smaller their decoder norms, and the more
    their steps accumulate. So the learning rate decreases with the decoder norm.

    Low β₂. With β₂ = 0.999, a gradient spike moves a weight by 30 learning rates in total; with 0.9, by 3.

    Tied updates. One activation gives the decoder d_model values of gradient signal and the encoder one. So if a
    feature reconstructs its input, the decoder's update is also applied to its encoder.
    """

    def __init__(self, dictionary: Dictionary, config: Config, target_l0: float, mesh: Mesh) -> None:
        self.dictionary, self.config, self.target_l0 = dictionary, config, target_l0
        spec, shard = dictionary.spec, dictionary.shard
        # Each step updates the norms. The decoder's cover only this rank's matrices, [decoded groups, features].
        self.decoder_norms = shard.decoder.compute_norms(dictionary.w_dec)
        self.encoder_norms = shard.encoder.compute_norms(dictionary.w_enc)
        spans = spec.decoder.spans  # A decoder that writes to more layers takes a larger step.
        widths = self.decoder_norms.new_tensor([[len(spans[group]) * spec.d_out] for group in shard.decoded_groups])
        self._matrix_ids = {
            name: get_index_tensor(indices, dictionary.b_enc.device, torch.int32)
            for name, indices in (("w_enc", shard.groups), ("w_dec", shard.decoder_matrices))
        }
        self._full_rate_norms = FULL_RATE_NORM * (widths / spec.group_width).sqrt()
        is_plain = config.train.optimizer == "adam"
        slot_count = count_slots(spec, target_l0, config.batch_size)
        self.pool = None if is_plain else MomentumPool(dictionary, slot_count, mesh)
        self.moments: dict[str, Tensor] = {}
        for name, tensor in dictionary.named_parameters():
            if self._is_row_wise(name):
                shape = *tensor.shape[:2], count_tiles(tensor.shape[2])
                self.moments[f"{name}.square"] = tensor.new_zeros(shape, dtype=torch.float32)
            else:
                self.moments |= {f"{name}.{moment}": torch.zeros_like(tensor) for moment in ("mean", "square")}
        self._min_second_moment = self.decoder_norms.new_tensor(MIN_SECOND_MOMENT)
        self.warmup_start = 0  # The step at which the run started or was extended.
        self.betas, self.eps = (DEFAULT_BETAS, DEFAULT_EPS) if is_plain else (BETAS, DAMPING / config.batch_size)
        names = [name for name, _ in dictionary.named_parameters()]
        self._relative_rates = {name: 1.0 if is_plain else RELATIVE_RATES.get(name, 1.0) for name in names}
        # Most rows of a row-wise update have no first moment, so it has no bias to correct.
        self._corrected_betas = {name: (0, self.betas[1]) if self._is_row_wise(name) else self.betas for name in names}
        self._scalars = self.decoder_norms.new_zeros(len(names) + 1, len(ScheduleScalars._fields))
        self._adam_scalars = dict(zip(names, self._scalars))
        rate, progress, step_phase, rounding_key = self._scalars[-1]
        rounding = RoundingSeed(rounding_key, shard.features.start, self._matrix_ids["w_enc"])
        self.schedule = ScheduleScalars(rate, progress, step_phase, rounding)

    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint saves, except `MomentumPool.moments`."""
        norms = {"norms": self.decoder_norms, ENCODER_NORMS_KEY: self.encoder_norms}
        return self.moments | norms | ({SLOTS_KEY: self.pool.slots, RATES_KEY: self.pool.rates} if self.pool else {})

    def _is_row_wise(self, name: str) -> bool:
        return self.pool is not None and name in MATRIX_NAMES

    def start_update(self, activation_counts: Tensor) -> None:
        """Advance the row-wise state of every feature by one step, so that the kernels can skip the silent ones."""
        if self.pool:
            self.pool.record_activations(activation_counts)
            for name in MATRIX_NAMES:
                self.moments[f"{name}.square"].lerp_(self._min_second_moment, 1 - self.betas[1])

    def set_step(self, step: int) -> None:
        """Write the values that depend on `step`, which counts from 1, to the device in one copy."""
        rate = self.get_learning_rate(step)
        first_key = hash_integers(self.config.seed, step) % (KEY_RANGE - len(self._scalars))
        rows: list[tuple[float, ...]] = [
            (*AdamScalars.from_step(step, rate * relative_rate, self._corrected_betas[name], self.eps, key), 0)
            for key, (name, relative_rate) in enumerate(self._relative_rates.items(), first_key + 1)
        ]
        rows.append((rate, step / self.config.step_count, step % PHASE_COUNT, first_key))
        self._scalars.copy_(torch.from_numpy(np.array(rows, np.float32)), non_blocking=True)

    @property
    def peak_learning_rate(self) -> float:
        train, width = self.config.train, self.dictionary.spec.group_width
        if train.learning_rate:
            return train.learning_rate
        if train.optimizer == "adam":
            return PLAIN_ROW_STEP / width**0.5
        steps = self.config.step_count + (ASSUMED_PRIOR_STEPS if self.config.dictionary.start else 0)
        rate = ROW_STEP / width**0.5 * min(1, SHORT_RUN_STEPS / steps) ** 0.25
        if self.dictionary.spec.top_k:
            rate *= min(1, max(MIN_TOP_K_RATE, TOP_K_RATE_SCALE / self.target_l0**0.5))
        return rate

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`, which counts from 1: linear warmup, a plateau, then linear decay."""
        train, steps = self.config.train, self.config.step_count
        min_warmup = MIN_WARMUP_STEPS if train.warmup and train.optimizer == "damped" else 1
        warmup_factor = (step - self.warmup_start) / max(min_warmup, train.warmup * (steps - self.warmup_start))
        decay_factor = (steps + 1 - step) / max(1, train.decay * steps)
        return self.peak_learning_rate * min(1, warmup_factor, decay_factor)

    def get_bias_rate(self, token_count: int) -> float:
        """Return the fraction of a batch's mean residual that b_dec removes, or 0 if Adam trains it."""
        if self.config.train.optimizer == "adam":
            return 0.0
        return MAX_BIAS_RATE * min(1.0, token_count / FULL_BIAS_RATE_TOKENS)

    def get_token_weights(self, token_l0: Tensor) -> Tensor:
        """Return the weight of each token in the loss, [tokens]."""
        if self.config.train.optimizer == "adam":
            return torch.ones_like(token_l0)
        mean_l0 = token_l0.mean().clamp(min=1)
        return (L0_CLIP_RATIO * mean_l0 / token_l0).clamp_(max=1)

    def build_adam_update(self, name: str) -> AdamUpdate:
        """Build the Adam update for the dictionary's parameter `name`."""
        dictionary, pool = self.dictionary, self.pool if self._is_row_wise(name) else None
        norms = {"w_enc": self.encoder_norms, "w_dec": self.decoder_norms}.get(name)
        return AdamUpdate(
            (pool.moments if pool else self.moments)[f"{name}.mean"],
            self.moments[f"{name}.square"],
            self._adam_scalars[name],
            self.betas,
            first_feature=dictionary.shard.features.start,
            slots=pool.slots[: len(norms)] if pool and norms is not None else None,
            norms=norms,
            max_step=max(MIN_MAX_STEP, MAX_STEP_SCALE / self.target_l0**0.5),
            matrix_ids=self._matrix_ids.get(name),
        )

    def build_decoder_update(self, norms: Tensor) -> AdamUpdate:
        """Build the update of w_dec from its `norms` over all ranks' matrices, [decoded groups, features]."""
        dictionary, adam = self.dictionary, self.build_adam_update("w_dec")
        if self.config.train.optimizer == "adam":
            return adam
        lr_scales = (norms / self._full_rate_norms).clamp_(MIN_LR_SCALE, 1)
        is_tied = dictionary.spec.reads == dictionary.spec.writes
        return adam._replace(tied=dictionary.w_enc if is_tied else None, lr_scales=lr_scales)
