"""The manifold of one variable, and the probes for each of its values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, linalg
from torch import Tensor

from dictlearn.toolkit import HookPoint

from ..data.activation_store import ActivationStore
from ..data.variables import Axis
from ..stats.coding import Coding
from ..stats.means import (
    MAX_COMPONENTS,
    compute_cumulative_share,
    compute_explained_variance,
    compute_label_means,
    compute_principal_components,
    compute_reproducible_variance,
)
from ..stats.probes import fit_logistic
from ..stats.readout import compute_mean_curves, find_levels, measure_layer_coding
from ..stats.similarity import Ringing, compute_cosines, measure_ringing


class CurveShape(NamedTuple):
    """Shape statistics of a mean-activation curve.

    `explained`, `fourier` and `best_curves` are cumulative fractions of the reproducible variance of held-out means.
    Categories have no order, so their `fourier` and `ringing` are None.
    """

    values: np.ndarray
    explained: np.ndarray
    fourier: np.ndarray | None  # explained by the lowest frequencies over the values
    best_curves: np.ndarray  # explained by the principal curves over the values; the baseline for `fourier`
    ringing: Ringing | None
    similarity: np.ndarray  # [values, values]: cosine similarity of fitted and held-out means
    points: np.ndarray  # [values, up to 6]: held-out means in the fitted components


def _build_fourier_basis(variable: Axis, values: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return orthonormal functions of `values` in ascending frequency, [components, values], without the constant.

    They are the DCT basis for an ordered variable. On a cycle each harmonic has two, whose phase is the principal axis
    of `fitted`, [values, d_model], so that it does not depend on the origin.
    """
    if variable.kind == "ordered":
        return fft.dct(np.eye(len(values)), axis=0, norm="ortho")[1:]
    basis = np.full((1, len(values)), len(values) ** -0.5)
    for harmonic in range(1, min(len(variable.edges) // 2, MAX_COMPONENTS) + 1):
        angles = 2 * np.pi * harmonic * values.astype(np.float64) / variable.period
        pair = np.array([np.cos(angles), np.sin(angles)])
        # With missing values the harmonics are not orthogonal, and the highest have rank 1 or 0.
        _, norms, functions = linalg.svd(pair - pair @ basis.T @ basis, full_matrices=False)
        functions = functions[norms > 1e-6]
        basis = np.r_[basis, np.linalg.svd(functions @ fitted, full_matrices=False)[0].T @ functions]
    return basis[1:]


def _measure_ringing(variable: Axis, values: np.ndarray, similarity: np.ndarray) -> Ringing | None:
    if variable.kind == "cyclic":
        bins = variable.find_bins(values)
        return measure_ringing(similarity, variable.compute_bin_distance(bins[:, None], bins))
    return measure_ringing(similarity) if variable.kind == "ordered" else None


def fit_manifold(variable: Axis, values: np.ndarray, fitted: np.ndarray, halves: np.ndarray) -> CurveShape:
    """Fit principal components to `fitted` and evaluate them on `halves`. The three curves use disjoint documents.

    Args:
        values: Label values, [values].
        fitted: Mean activation at each value, [values, d_model].
        halves: Two held-out estimates of the same means, [2, values, d_model].
    """
    fitted = fitted - fitted.mean(0)
    halves = halves - halves.mean(1, keepdims=True)
    held_out, total = halves.mean(0), compute_reproducible_variance(halves)
    similarity = (compute_cosines(fitted, held_out) + compute_cosines(held_out, fitted)) / 2
    principal_curves = np.linalg.svd(fitted, full_matrices=False)[0].T[:-1]
    fourier = None
    if variable.kind != "categorical":
        fourier = compute_cumulative_share(_build_fourier_basis(variable, values, fitted) @ halves, total)
    return CurveShape(
        values=values,
        explained=compute_explained_variance(fitted, halves),
        fourier=fourier,
        best_curves=compute_cumulative_share(principal_curves @ halves, total),
        ringing=_measure_ringing(variable, values, similarity),
        similarity=similarity,
        points=held_out @ compute_principal_components(fitted)[:6].T,
    )


class LogisticProbeResult(NamedTuple):
    """Metrics of a multinomial logistic probe that has one class for each label value."""

    accuracy: float
    majority_accuracy: float  # of always predicting the most frequent value
    rmse: float | None  # of the most probable value, by the shorter arc on a cycle; None for categories
    rmse_of_the_mean: float | None  # of the best constant prediction
    explained: np.ndarray  # cumulative explained variance of the probe weights, by principal component
    ringing: Ringing | None
    similarity: np.ndarray  # cosine similarity of the probe weights, [values, values]
    response: np.ndarray  # [probes, true values]: mean logit, minus that probe's mean over values


def fit_logistic_probes(variable: Axis, splits: Sequence[ActivationStore], layer: int) -> LogisticProbeResult:
    """Fit the probes after block `layer` on the first split, and score them on the second."""
    levels = find_levels(variable, splits)
    values = levels.values

    def get_examples(split_index: int) -> tuple[Tensor, np.ndarray]:
        mask = np.isin(levels.labels[split_index], values)
        rows, labels = levels.rows[split_index][mask], levels.labels[split_index][mask]
        return splits[split_index].get_activations(HookPoint(layer), rows), labels

    x, labels = get_examples(0)
    held_out, true_labels = get_examples(1)
    probes = fit_logistic(x, np.searchsorted(values, labels), len(values))
    logits = probes(held_out)
    weight = probes.weight * x.std(0).numpy()
    response, similarity = compute_label_means(logits, true_labels, values).T, compute_cosines(weight)
    predicted = values[logits.argmax(1)]
    constants = values if variable.kind == "cyclic" else [true_labels.mean()]
    has_distance = variable.kind != "categorical"

    def compute_rmse(prediction: np.ndarray | float) -> float:
        errors = np.abs(prediction - true_labels)
        errors = np.minimum(errors, variable.period - errors) if variable.kind == "cyclic" else errors
        return float(np.sqrt(np.mean(errors**2)))

    return LogisticProbeResult(
        accuracy=float(np.mean(predicted == true_labels)),
        majority_accuracy=float(levels.count_tokens(1).max() / len(true_labels)),
        rmse=compute_rmse(predicted) if has_distance else None,
        rmse_of_the_mean=min(map(compute_rmse, constants)) if has_distance else None,
        explained=compute_explained_variance(weight, np.array([weight, weight])),
        ringing=_measure_ringing(variable, values, similarity),
        similarity=similarity,
        response=response - response.mean(1, keepdims=True),
    )


class ManifoldShape(NamedTuple):
    layer: int
    coding: Coding
    coding_layer: int  # chosen as in the family search, so it may differ from `layer`
    manifold: CurveShape
    shuffled_explained: np.ndarray  # control with shuffled labels, as a fraction of the unshuffled curve's variance
    logistic: LogisticProbeResult
    ringing_by_layer: dict[int, Ringing | None]


def measure_shape(
    variable: Axis, splits: Sequence[ActivationStore], layers: Sequence[int], layer: int
) -> ManifoldShape:
    """Measure the manifold and the logistic probes at `layer`, and ringing at each of `layers`."""
    manifolds = {
        block: fit_manifold(variable, *compute_mean_curves(variable, splits, HookPoint(block))) for block in layers
    }
    unshuffled = compute_mean_curves(variable, splits, HookPoint(layer))
    shuffled = compute_mean_curves(variable, splits, HookPoint(layer), shuffle=True)
    coding_layer, coding = measure_layer_coding(variable, splits, layers)
    return ManifoldShape(
        layer=layer,
        coding=coding,
        coding_layer=coding_layer,
        manifold=manifolds[layer],
        shuffled_explained=compute_explained_variance(
            shuffled.fitted, shuffled.halves, compute_reproducible_variance(unshuffled.halves)
        ),
        logistic=fit_logistic_probes(variable, splits, layer),
        ringing_by_layer={block: curve.ringing for block, curve in manifolds.items()},
    )
