"""Keep each group's L0 at its initial value while the weights change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..progress import ProgressBar

STEP_GAIN = 0.5
FINAL_ITERATIONS = 6


class L0Controller:
    """Shifts the thresholds of each group so that as many features are active on `batches` as at construction.

    The comparison is on the same tokens, so variation of the L0 between texts is not an error signal.

    Args:
        batches: Raw activations, each [tokens, layers, d_model].
    """

    def __init__(self, dictionary: Dictionary, batches: Sequence[Tensor]) -> None:
        self.dictionary, self.batches = dictionary, batches
        counts = [self._measure_batch(batch)[0] for batch in ProgressBar("Measuring L0", batches, unit="batch")]
        self.initial_counts = torch.stack(counts)  # [batches, groups]
        if not self.initial_counts.any():
            raise UserError("no feature of the dictionary is active on the text; check --model and --text")

    def _measure_batch(self, batch: Tensor) -> Tensor:
        """Return each group's count of active features, and their total excess over the thresholds, [2, groups]."""
        acts = self.dictionary.encode(batch)
        _, group, feature = acts.indices()
        excess = acts.values() - self.dictionary.threshold.detach()[group, feature]
        totals = excess.new_zeros(2, self.dictionary.spec.group_count)
        return totals.index_add_(1, group, torch.stack([torch.ones_like(excess), excess]))

    @torch.no_grad()
    def _shift_thresholds(self, batch_indices: Sequence[int], gain: float) -> None:
        """Take a Newton step on log L0, assuming that the excess over a threshold is exponentially distributed."""
        dictionary = self.dictionary
        if dictionary.spec.top_k:
            return
        counts, excess = torch.stack([self._measure_batch(self.batches[index]) for index in batch_indices]).sum(0)
        error = ((counts + 1) / (self.initial_counts[list(batch_indices)].sum(0) + 1)).log()
        shifted = dictionary.threshold + (gain * error * excess / counts.clamp(min=1))[:, None]
        dictionary.threshold.copy_(shifted.relu())
        dictionary.b_enc += dictionary.threshold - shifted  # A negative threshold would admit negative activations.

    def correct_step(self, step: int) -> None:
        """Correct part of the L0's error, as measured on one batch."""
        self._shift_thresholds([step % len(self.batches)], STEP_GAIN)

    def calibrate_thresholds(self) -> None:
        """Correct all of the L0's error, as measured on all batches."""
        for _ in ProgressBar("Calibrating thresholds", range(FINAL_ITERATIONS), unit="iteration"):
            self._shift_thresholds(range(len(self.batches)), 1.0)
