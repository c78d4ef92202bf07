"""The reconstruction loss: its forward pass through the decoder, and its gradients."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dictlearn_kernels import AdamUpdate

from ..dictionary.activation_functions import CandidateActivations
from ..distributed import DistributedContext
from .sharded_decoder import ShardedDecoder

FULL_ERROR_WEIGHT = 0.5  # In a nested feature's loss; the remainder is the weight of its own prefix's error.


class LossGradients(NamedTuple):
    d_acts: Tensor  # Per candidate, the gradient of its token's unweighted loss.
    parameters: dict[str, Tensor]  # Gradients of the weighted batch loss. Omits w_dec if Adam was fused.


class ReconstructionLoss(Protocol):
    """A loss and its gradients. Only `load_targets` may allocate a tensor that outlives the step, or synchronize."""

    residual: Tensor  # [sites written, tokens, d_out]: the reconstruction of this rank's sites, minus the targets.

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
            decay: [decoded groups, features]. This multiple of the decoder is added to the decoder's gradient.
            adam: If not None, updates the decoder in the same pass.
        """


class SquaredError:
    """The loss ‖reconstruction − target‖², summed over the sites written.

    In a nested dictionary, a level is the features that one prefix adds to the last. Each level minimizes the mean of
    the full error and its own prefix's error, so every feature has the same total weight against the sparsity penalty.
    The mean over all prefixes would give late features less, which raises their thresholds and lowers their recall.

    Args:
        ranks: The ranks that have the other features of this rank's layers.
        bias_rate: The fraction of the mean residual that b_dec removes before the backward pass. If it is 0, b_dec gets
            a gradient instead.
    """

    def __init__(self, decoder: ShardedDecoder, ranks: DistributedContext, bias_rate: float = 0.0) -> None:
        self.decoder, self.dictionary, self.ranks, self.bias_rate = decoder, decoder.dictionary, ranks, bias_rate
        self.residual = self._rows = self.dictionary.b_dec.new_empty(0)  # `_rows` is [sites, tokens, levels, d_out].
        self._wire_buffer: Tensor | None = None

    def load_targets(self, targets: Tensor) -> None:
        if self.residual.shape != targets.shape:
            self._rows = targets.new_empty(*targets.shape[:2], self.decoder.level_count, targets.shape[2])
            self.residual, wire_dtype = self._rows[:, :, -1], self.dictionary.kernels.dtype
            if self.ranks.world_size > 1 and wire_dtype != targets.dtype:
                self._wire_buffer = torch.empty_like(self._rows.flatten(1, 2), dtype=wire_dtype)
        if self.ranks.is_main_process:
            torch.sub(self.dictionary.b_dec[:, None], targets, out=self._rows[:, :, 0])
        self._rows[:, :, int(self.ranks.is_main_process) :].zero_()

    def start_forward(self, code: CandidateActivations, inputs: Tensor) -> Callable[[], None]:
        dictionary, rows, wire_buffer = self.dictionary, self._rows.flatten(1, 2), self._wire_buffer
        if dictionary.spec.skip and self.ranks.is_main_process:
            self._rows[:, :, 0].baddbmm_(inputs.float(), dictionary.w_skip.mT)
        pending_sums = [  # The sum of each range of sites overlaps with decoding the next.
            self.ranks.all_reduce_sum_async(rows[slots], None if wire_buffer is None else wire_buffer[slots])
            for slots in self.decoder.decode(code.pattern, code.acts, rows)
        ]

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
        self._rows[:, :, :-1].lerp_(self._rows[:, :, -1:], FULL_ERROR_WEIGHT)
        scales, first_level_residual = 2 * token_weights, self._rows[:, :, 0]  # b_dec and w_skip are in every prefix.
        if self.bias_rate:
            self._fit_bias(token_weights)
        dots, grad = self.decoder.backward(code.pattern, code.acts, scales, self._rows.flatten(1, 2), decay, adam)
        gradients = {} if self.bias_rate else {"b_dec": scales @ first_level_residual}
        if self.dictionary.spec.skip:
            gradients["w_skip"] = (scales * first_level_residual.mT) @ inputs.float()
        if grad is not None:
            gradients["w_dec"] = grad
        return LossGradients(dots.mul_(2), gradients)
