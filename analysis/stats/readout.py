"""How well a variable can be decoded from the residual stream.

In every function, `splits[0]` is used for fitting and `splits[1]` for scoring.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from dictlearn.toolkit import HookPoint

from ..data.activation_store import ActivationStore
from ..data.labelling import BATCH_SIZE
from ..data.variables import Axis
from .bin_means import BinMeans, measure_coding
from .coding import Coding
from .means import compute_label_means, compute_split_half_means, find_common_values
from .probes import fit_ridge
from .regression import is_determined_by_token

EMBEDDING_SITE = HookPoint(0, "resid_pre")
MAX_VALUES, QUANTILE_COUNT = 200, 40  # A label with more distinct values is binned by quantile.
MIN_BAND_TOKENS, SCALE_TOKENS = 100, 4096
R2_TOLERANCE = 0.05  # A layer whose R² is this close to the best can be selected.


class LinearProbeScores(NamedTuple):
    """Held-out R² of a ridge probe after each block."""

    r2: dict[int, float]
    shuffled: dict[int, float]  # With the labels of other documents.
    embedding: float  # Before the first block.
    layer: int  # The first block whose validation R², from the fitting split, is within R2_TOLERANCE of the best.
    validation: dict[int, float]


def probe_layers(
    splits: Sequence[ActivationStore],
    rows: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    sites: Sequence[HookPoint],
) -> tuple[np.ndarray, np.ndarray]:
    """Fit and score a ridge probe at each site.

    Args:
        rows: The row indices in each split.
        targets: The targets in each split, as for `fit_ridge`.

    Returns:
        The held-out R², and the validation R² for selecting a site. Both are [sites, targets].
    """
    held_out, validation = [], []
    for site in sites:
        probe = fit_ridge(splits[0].get_activations(site, rows[0]), targets[0])
        held_out.append(probe.compute_r2(splits[1].get_activations(site, rows[1]), targets[1]))
        validation.append(probe.validation_r2)
    return np.array(held_out), np.array(validation)


def quantize_labels(variable: Axis, labels: np.ndarray) -> np.ndarray:
    """Replace each label of a cyclic or categorical variable by its bin's edge. An ordered variable's are unchanged."""
    return labels if variable.kind == "ordered" else np.r_[variable.edges, np.nan][variable.find_bins(labels)]


def encode_probe_targets(variable: Axis, labels: np.ndarray) -> np.ndarray:
    """Return a linear probe's targets, [tokens, dimensions]: the value, a point on a circle, or a one-hot vector."""
    if variable.kind == "cyclic":
        angles = 2 * np.pi * labels.astype(np.float64) / variable.period
        return np.c_[np.cos(angles), np.sin(angles)]
    return labels[:, None] if variable.kind == "ordered" else np.eye(len(variable.edges))[variable.find_bins(labels)]


def run_linear_probes(variable: Axis, splits: Sequence[ActivationStore], layers: Sequence[int]) -> LinearProbeScores:
    """Probe `variable` and a shuffled control after each of `layers`, and `variable` at the embedding."""
    rows, targets = [], []
    for split in splits:
        selected, values = variable.select_rows(split.labels)
        rows.append(selected)
        shuffled_values = split.shuffle_label(variable.label, selected)
        targets.append(np.stack([encode_probe_targets(variable, labels) for labels in (values, shuffled_values)], 1))
    held_out, validation = probe_layers(splits, rows, targets, [*map(HookPoint, layers), EMBEDDING_SITE])
    real, shuffled = held_out.T.tolist()
    is_near_best = validation[:-1, 0] >= validation[:-1, 0].max() - R2_TOLERANCE
    return LinearProbeScores(
        r2=dict(zip(layers, real)),
        shuffled=dict(zip(layers, shuffled)),
        embedding=real[-1],
        layer=layers[is_near_best.argmax()],
        validation=dict(zip(layers, validation[:, 0].tolist())),
    )


class BandResolution(NamedTuple):
    """The accuracy of a probe that is fitted and scored within one band of a variable's values."""

    low: float
    high: float
    r2: float  # It is 0 if the residual stream does not distinguish the band's values.
    rmse: float


def measure_resolution(
    variable: Axis, splits: Sequence[ActivationStore], site: HookPoint, bounds: Sequence[float]
) -> list[BandResolution]:
    """Probe each band [bounds[i], bounds[i + 1] - 1] that has at least MIN_BAND_TOKENS tokens in every split."""
    bands = []
    for low, stop in pairwise(bounds):
        rows = [split.find_rows(variable.label, low, stop - 1) for split in splits]
        if min(map(len, rows)) >= MIN_BAND_TOKENS:
            targets = [split.labels[variable.label][indices, None] for split, indices in zip(splits, rows)]
            r2 = float(probe_layers(splits, rows, targets, [site])[0][0, 0])
            bands.append(BandResolution(low, stop - 1, r2, float(targets[1].std() * np.sqrt(1 - r2))))
    return bands


class Levels(NamedTuple):
    values: np.ndarray  # The values that are frequent enough in every split to have a mean.
    rows: list[np.ndarray]  # The row indices in each split.
    labels: list[np.ndarray]  # The labels at those rows.

    def count_tokens(self, split_index: int) -> np.ndarray:
        """Return the number of tokens that have each value in one split, [values]."""
        return (self.labels[split_index] == self.values[:, None]).sum(1)


def find_levels(variable: Axis, splits: Sequence[ActivationStore]) -> Levels:
    """Return the values of `variable` that are frequent in every split, with the rows and labels in its range."""
    rows, labels = map(list, zip(*(variable.select_rows(split.labels) for split in splits)))
    labels = [quantize_labels(variable, values) for values in labels]
    if variable.kind == "ordered" and len(np.unique(labels[0])) > MAX_VALUES:
        edges = np.unique(np.quantile(labels[0], np.arange(QUANTILE_COUNT) / QUANTILE_COUNT))
        labels = [edges[np.searchsorted(edges[1:], values, "right")] for values in labels]
    return Levels(find_common_values(*labels), rows, labels)


class MeanCurves(NamedTuple):
    values: np.ndarray
    fitted: np.ndarray  # [values, width], from the first split
    halves: np.ndarray  # [2, values, width], from the second split's even and odd documents


def compute_mean_curves(
    variable: Axis, splits: Sequence[ActivationStore], site: HookPoint, shuffle: bool = False
) -> MeanCurves:
    """Return the mean activation at `site` for each value of `variable`. `shuffle` permutes the labels first."""
    values, rows, labels = find_levels(variable, splits)
    if shuffle:
        labels = list(map(np.random.default_rng(0).permutation, labels))
    fitted = compute_label_means(splits[0].get_activations(site, rows[0]), labels[0], values)
    halves = compute_split_half_means(
        splits[1].get_activations(site, rows[1]), labels[1], values, splits[1].labels["source"][rows[1]]
    )
    return MeanCurves(values, fitted, halves)


def measure_layer_coding(
    variable: Axis, splits: Sequence[ActivationStore], layers: Sequence[int]
) -> tuple[int, Coding]:
    """Return the block and the coding that `measure_coding` gives, as the family search does.

    Nothing is fitted, so the two splits serve as the independent estimates of the mean in each bin.
    """

    def stack_layers(split: ActivationStore, rows: np.ndarray) -> torch.Tensor:
        return torch.stack([split.get_activations(HookPoint(layer), rows) for layer in layers], 1)

    halves = [BinMeans(variable) for _ in splits]
    rows = [np.flatnonzero(np.isfinite(split.labels[variable.label])) for split in splits]
    for half, split, split_rows in zip(halves, splits, rows):
        for batch_rows in np.split(split_rows, np.flatnonzero(np.diff(split.document[split_rows] // BATCH_SIZE)) + 1):
            half.add_batch(ActivationStore.to_chunk(split, batch_rows).labels, stack_layers(split, batch_rows))
    scale_rows = np.flatnonzero(np.isfinite(splits[0].labels["token"]))[:SCALE_TOKENS]
    scale = stack_layers(splits[0], scale_rows).var(0).mean(1).sqrt().numpy()
    by_token = not is_determined_by_token(variable, [*map(ActivationStore.to_chunk, splits, rows)])
    site_index, coding = measure_coding(halves, by_token, scale)
    return layers[site_index], coding
