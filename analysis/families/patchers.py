"""Patch features to their mean activations at other values of a family's variable."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from dictlearn import Features, LanguageModel
from dictlearn.features.columns import FeatureColumns

from ..data.behaviours import Labels
from ..data.chunks import FeatureChunk
from ..stats.bin_means import BinMeans
from ..stats.patching import Patcher
from .definitions import Family

MIN_CELL_TOKENS = 5


def _find_strata(family: Family, labels: Labels) -> np.ndarray:
    """Return the bin of the first variable of `family.given`, which a patch holds fixed, or 0 if there is none."""
    return family.given[0].assign_bins(labels) if family.given else np.zeros(labels["token"].shape, int)


def _compute_curves(sums: BinMeans, by_token: bool) -> np.ndarray:
    """Return the means, [bins, features]. A bin with too few tokens takes those of the nearest one."""
    raw, adjusted = sums.compute_means()[:, 0], sums.compute_means(by_token)[:, 0]
    curves = adjusted + np.average(raw - adjusted, 0, sums.token_counts)  # The regression omits the overall mean.
    measured = np.flatnonzero(sums.get_weights(by_token) >= MIN_CELL_TOKENS)
    distances = sums.variable.compute_bin_distance(np.arange(len(curves))[:, None], measured)
    return curves[measured[distances.argmin(1)]]


class FeatureMeans(NamedTuple):
    """The mean activations of `columns` in each bin of a family's variable."""

    family: Family
    columns: list[int]  # ascending
    means: np.ndarray  # [strata, bins + 1, columns]. It is NaN in the last bin, and in a stratum with too few tokens.

    @classmethod
    def from_chunks(cls, family: Family, columns: Iterable[int], chunks: Iterable[FeatureChunk]) -> "FeatureMeans":
        """Measure the means, with token identity held fixed if the family's tests hold it fixed."""
        selected = sorted(columns)
        strata = [BinMeans(family.axis) for _ in range(len(family.given[0].edges) + 1 if family.given else 1)]
        for full_chunk in chunks:
            chunk = full_chunk.filter_by_label(family.axis.label, np.array(selected))
            indices = _find_strata(family, chunk.labels)
            for index in np.unique(indices):
                rows = np.flatnonzero(indices == index)
                labels = {name: values[rows] for name, values in chunk.labels.items()}
                strata[index].add_batch(labels, torch.from_numpy(chunk.acts[rows].toarray())[:, None])
        means = np.full((len(strata), len(family.axis.edges) + 1, len(selected)), np.nan)
        for stratum_means, stratum in zip(means, strata):
            if (stratum.get_weights(family.by_token) >= MIN_CELL_TOKENS).any():
                stratum_means[:-1] = _compute_curves(stratum, family.by_token)
        return cls(family, selected, means)

    def get_means(self, labels: Labels, values: np.ndarray) -> np.ndarray:
        """Return the means at `values`, [sequences, positions], as [columns, sequences, positions]."""
        return np.moveaxis(self.means[_find_strata(self.family, labels), self.family.axis.find_bins(values)], -1, 0)


def create_feature_patcher(model: LanguageModel, columns: FeatureColumns, means: FeatureMeans) -> Patcher:
    """Return a patcher that clamps each feature of `means` to its mean at the target value."""
    features = Features(columns.get_dictionary(means.columns[0]), model)
    patched = [*map(columns.get_feature, means.columns)]
    return lambda labels, targets: features.clamp(dict(zip(patched, means.get_means(labels, targets))))
