"""How far the second model's activations are from the first's where each feature fires, on held-out text.

This is latent scaling (Minder et al., 2025) applied to the difference of the two models. The difference is projected
on the difference of a feature's two decoders, which training estimated on other text, so noise averages to 0.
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
    """Sizes are fractions of the root mean square norm of the centred activations."""

    by_feature: Jackknife  # [features]; NaN for a feature that never fires
    typical: float  # the median over tokens of the norm of the whole difference


class ShiftAccumulator:
    """Averages the projections over tokens, with each feature's squared activation as the weight."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary, site_count = dictionary, len(dictionary.spec.writes)
        decoders = torch.stack([dictionary.get_weight_matrix("w_dec", slot) for slot in range(site_count)], 1)
        self.directions = normalize(self._subtract_models(decoders))
        self.totals = np.zeros((2, GROUP_COUNT, dictionary.spec.features))
        self.token_norms: list[np.ndarray] = []
        self.squared_norm_sum = 0.0

    @staticmethod
    def _subtract_models(vectors: Tensor) -> Tensor:
        """Convert [rows, sites of both models, d_out] to the second's minus the first's, [rows, sites·d_out]."""
        first, second = vectors.flatten(1).chunk(2, 1)
        return second - first

    def add_batch(self, encoded: EncodedBatch, documents: Sequence[int]) -> None:
        """Add a batch. `documents` has the index of each sequence's source document."""
        dictionary, (acts,) = self.dictionary, encoded.acts.values()
        targets = encoded.forward.stack_activations(dictionary.spec.writes).to(self.directions)
        targets = (targets - dictionary.output_mean) / dictionary.output_scale[:, None]
        differences = self._subtract_models(targets)
        self.token_norms.append(differences.norm(dim=1).cpu().numpy())
        self.squared_norm_sum += float(targets.square().sum()) / 2
        tokens, _, features = acts.indices()
        chunks = zip(tokens.split(ENTRY_CHUNK_SIZE), features.split(ENTRY_CHUNK_SIZE))
        projections = torch.cat([torch.linalg.vecdot(differences[rows], self.directions[own]) for rows, own in chunks])
        groups = np.repeat(documents, encoded.lengths)[encoded.keep_mask][tokens.cpu().numpy()] % GROUP_COUNT
        weights = acts.values().square()
        for totals, values in zip(self.totals, (weights * projections, weights)):
            np.add.at(totals, (groups, features.cpu().numpy()), values.cpu().numpy())

    def compute_shifts(self) -> Shifts:
        norms = np.concatenate(self.token_norms)
        scale = np.sqrt(self.squared_norm_sum / len(norms))
        totals = self.totals / np.array([scale, 1])[:, None, None]
        return Shifts(Jackknife.from_totals(totals, compute_ratio, (totals[1] > 0).sum(0)), np.median(norms) / scale)
