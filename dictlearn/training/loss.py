"""The reconstruction loss: its forward pass through the decoder, and its gradients."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dictlearn_kernels import AdamUpdate, Pattern

from ..dictionary.activation_functions import CandidateActivations
from ..dictionary.module import Dictionary
from ..distributed import DistributedContext
from .feature_order import compute_levels

MAX_DECODE_STAGES = 4
FULL_ERROR_WEIGHT = 0.5  # In a nested feature's loss; the remainder is the weight of its own prefix's error.


class LossGradients(NamedTuple):
    d_acts: Tensor  # Per candidate, the gradient of its token's unweighted loss.
    parameters: dict[str, Tensor]  # Gradients of the weighted batch loss. Omits w_dec if Adam was fused.


class ReconstructionLoss(Protocol):
    """A loss and its gradients. Only `load_targets` may allocate a tensor that outlives the step, or synchronize."""

    residual: Tensor  # [sites written, tokens, d_out]: the reconstruction, summed over all ranks, minus the targets.

    def load_targets(self, targets: Tensor) -> None:
        """Load the normalized targets of a batch, [sites written, tokens, d_out]."""

    def start_forward(self, code: CandidateActivations, inputs: Tensor) -> Callable[[], None]:
        """Start computing `residual`, and return a function that waits until it is complete.

        Args:
            inputs: [groups, tokens, group width], for a skip connection.
        """

    def backward(
        self, code: CandidateActivations, inputs: Tensor, token_weights: Tensor, decay: Tensor, adam: AdamUpdate | None
    ) -> LossGradients:
        """Compute the gradients of the sum of the per-token losses, weighted by `token_weights`.

        Args:
            token_weights: [tokens].
            decay: [groups, features]. This multiple of the decoder is added to the decoder's gradient.
            adam: If not None, updates the decoder in the same pass.
        """


class SquaredError:
    """The loss ‖reconstruction − target‖², summed over the sites written.

    In a nested dictionary, a level is the features that one prefix adds to the last. Each level minimizes the mean of
    the full error and its own prefix's error, so every feature has the same total weight against the sparsity penalty.
    The mean over all prefixes would give late features less, which raises their thresholds and lowers their recall.

    Each (token, level) is a row of its own for the kernels, so one pass decodes every level, and one pass gives each
    feature its level's residual.

    Args:
        bias_rate: The fraction of the mean residual that b_dec removes before the backward pass. If it is 0, b_dec gets
            a gradient instead.
    """

    def __init__(self, dictionary: Dictionary, ranks: DistributedContext, bias_rate: float = 0.0) -> None:
        self.dictionary, self.ranks, self.bias_rate = dictionary, ranks, bias_rate
        spec, device, features = dictionary.spec, dictionary.b_dec.device, dictionary.local_feature_range
        self.residual = self._rows = dictionary.b_dec.new_empty(0)  # `_rows` is [sites written, tokens, levels, d_out].
        self._level_count = len(spec.nesting) + 1
        self._levels = compute_levels(spec.nesting, features, device).repeat(spec.group_count, 1)
        slot_count = len(spec.writes)
        stage_count = min(MAX_DECODE_STAGES, slot_count) if ranks.world_size > 1 else 1
        bounds = pairwise(slot_count * stage // stage_count for stage in range(stage_count + 1))
        self._decode_stages = [(slice(*pair), spec.decoder.restrict_slots(range(*pair))) for pair in bounds]

    def load_targets(self, targets: Tensor) -> None:
        if self.residual.shape != targets.shape:
            self._rows = targets.new_empty(*targets.shape[:2], self._level_count, targets.shape[2])
            self.residual = self._rows[:, :, -1]
        if self.ranks.is_main_process:
            torch.sub(self.dictionary.b_dec[:, None], targets, out=self._rows[:, :, 0])
        self._rows[:, :, int(self.ranks.is_main_process) :].zero_()

    def _split_levels(self, pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
        if self._level_count == 1:
            return pattern, values
        levels = self._levels, self._level_count
        return pattern.split_levels(*levels), pattern.split_values(values, *levels)

    def start_forward(self, code: CandidateActivations, inputs: Tensor) -> Callable[[], None]:
        dictionary, kernels, rows = self.dictionary, self.dictionary.kernels, self._rows.flatten(1, 2)
        if dictionary.spec.skip and self.ranks.is_main_process:
            self._rows[:, :, 0].baddbmm_(inputs.float(), dictionary.w_skip.mT)
        pattern, acts = self._split_levels(code.pattern, code.acts)
        pending_sums = []
        for slots, connectivity in self._decode_stages:  # Each stage's all-reduce overlaps with the next stage.
            kernels.decode(pattern, acts, dictionary.w_dec, connectivity, rows[slots])
            pending_sums.append(self.ranks.all_reduce_sum_async(rows[slots], kernels.dtype))

        def finish_forward() -> None:
            for finish_sum in pending_sums:
                finish_sum()
            for earlier, later in pairwise(self._rows.unbind(2)):  # Each level becomes its prefix's residual.
                later += earlier

        return finish_forward

    def _fit_bias(self, token_weights: Tensor) -> None:
        """Move b_dec toward its optimum for this batch, and the residuals with it."""
        shift = (self.bias_rate / token_weights.sum() * token_weights) @ self._rows[:, :, 0]
        self.dictionary.b_dec.sub_(shift)
        self._rows -= shift[:, None, None]

    def backward(
        self, code: CandidateActivations, inputs: Tensor, token_weights: Tensor, decay: Tensor, adam: AdamUpdate | None
    ) -> LossGradients:
        dictionary, spec = self.dictionary, self.dictionary.spec
        self._rows[:, :, :-1].lerp_(self._rows[:, :, -1:], FULL_ERROR_WEIGHT)
        scales, first_level_residual = 2 * token_weights, self._rows[:, :, 0]  # b_dec and w_skip are in every prefix.
        if self.bias_rate:
            self._fit_bias(token_weights)
        values = code.acts * code.pattern.gather_by_token(scales.expand(spec.group_count, -1))
        pattern, values = self._split_levels(code.pattern, values)
        decoder = dictionary.kernels.backward(
            pattern, values, self._rows.flatten(1, 2), dictionary.w_dec, spec.decoder, decay, adam, dots=True
        )
        gradients = {} if self.bias_rate else {"b_dec": scales @ first_level_residual}
        if spec.skip:
            gradients["w_skip"] = (scales * first_level_residual.mT) @ inputs.float()
        if decoder.grad is not None:
            gradients["w_dec"] = decoder.grad
        dots = code.pattern.merge_values(decoder.dots, self._levels) if spec.nesting else decoder.dots
        return LossGradients(dots.mul_(2), gradients)
