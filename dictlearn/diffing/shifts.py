"""How far apart the two models are where each feature fires, on held-out text.

The *shift* is latent scaling (Minder et al., 2025) applied to the difference of the models' activations. That
difference is projected on the difference of a feature's two decoders, which training estimated on other text, so noise
averages to 0. The *divergence* is that of the models' predictions at the same tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..dictionary.module import Dictionary
from ..features.encoding import EncodedBatch
from ..stats.intervals import Jackknife, compute_ratio

GROUP_COUNT = 64  # Documents are dealt into this many groups, which are the units of the jackknife.
ENTRY_CHUNK_SIZE = 1 << 14


class Shifts(NamedTuple):
    """A shift is a fraction of the norm of a token's centred activations. A divergence is KL(second ‖ first)."""

    shift: Jackknife  # [features]; NaN for a feature that never fires
    divergence: Jackknife
    typical_shift: float  # the median over tokens of the whole difference, which is not projected
    mean_divergence: float  # over all tokens


def compute_divergences(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return KL(second ‖ first) for each row, over the tokens that both vocabularies have."""
    size = min(first_logits.shape[1], second_logits.shape[1])
    first, second = (logits[:, :size].log_softmax(1) for logits in (first_logits, second_logits.to(first_logits)))
    return torch.linalg.vecdot(second.exp(), second - first).clamp(min=0)


class ShiftAccumulator:
    """Averages the projections over tokens, with each feature's squared activation as the weight."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary, site_count = dictionary, len(dictionary.spec.writes)
        decoders = torch.stack([dictionary.get_weight_matrix("w_dec", slot) for slot in range(site_count)], 1)
        self.directions = normalize(self._subtract_models(decoders))
        self.totals = np.zeros((3, GROUP_COUNT, dictionary.spec.features))
        self.token_norms: list[np.ndarray] = []
        self.divergence_sum = 0.0

    @staticmethod
    def _subtract_models(vectors: Tensor) -> Tensor:
        """Convert [rows, sites of both models, d_out] to the second's minus the first's, [rows, sites·d_out]."""
        first, second = vectors.flatten(1).chunk(2, 1)
        return second - first

    def add_batch(self, encoded: EncodedBatch, divergences: Tensor, documents: Sequence[int]) -> None:
        """Add a batch, with each unmasked token's divergence and the index of each sequence's source document."""
        dictionary, (acts,) = self.dictionary, encoded.acts.values()
        targets = encoded.forward.stack_activations(dictionary.spec.writes).to(self.directions)
        targets = (targets - dictionary.output_mean) / dictionary.output_scale[:, None]
        norms = (targets.square().sum((1, 2)) / 2).sqrt().clamp(min=1e-12)  # Otherwise tokens of high norm would lead.
        differences = self._subtract_models(targets) / norms[:, None]
        self.token_norms.append(differences.norm(dim=1).cpu().numpy())
        self.divergence_sum += float(divergences.sum())
        tokens, _, features = acts.indices()
        chunks = zip(tokens.split(ENTRY_CHUNK_SIZE), features.split(ENTRY_CHUNK_SIZE))
        projections = torch.cat([torch.linalg.vecdot(differences[rows], self.directions[own]) for rows, own in chunks])
        groups = np.repeat(documents, encoded.lengths)[encoded.keep_mask][tokens.cpu().numpy()] % GROUP_COUNT
        weights = acts.values().square()
        for totals, values in zip(
            self.totals, (weights * projections, weights * divergences.to(weights)[tokens], weights)
        ):
            np.add.at(totals, (groups, features.cpu().numpy()), values.cpu().numpy())

    def compute_shifts(self) -> Shifts:
        norms, group_counts = np.concatenate(self.token_norms), (self.totals[2] > 0).sum(0)
        shift, divergence = (
            Jackknife.from_totals(self.totals[[row, 2]], compute_ratio, group_counts) for row in (0, 1)
        )
        return Shifts(shift, divergence, float(np.median(norms)), self.divergence_sum / len(norms))
