"""The features of a layer whose decoder vectors are nearest to each other, by cosine."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..dictionary.module import Dictionary
from ..progress import ProgressBar
from ..stats.groups import build_indicators
from .weights import TopKResult, compute_top_scores, merge_top_scores

NEIGHBOUR_COUNT = 6
MAX_EXACT_FEATURES = 1 << 14  # per layer; the exact search of all pairs is quadratic
MAX_CLUSTERS, PROBE_COUNT = 4096, 16  # The approximate search compares a feature with `PROBE_COUNT` clusters.
TRAINING_ROUNDS, SAMPLES_PER_CLUSTER = 3, 32


def find_neighbours(dictionary: Dictionary, group: int, features: Sequence[int] | None = None) -> TopKResult:
    """Return the cosines and flat indices, [features, NEIGHBOUR_COUNT], of the nearest decoders within one layer.

    The decoders are those of the first site where `group` enters the model.

    Args:
        features: Indices within `group`, for which the result is exact. None selects all, and the result is then
            approximate if there are over `MAX_EXACT_FEATURES`; a missing neighbour has the cosine −∞.
    """
    spec = dictionary.spec
    matrix_index = spec.get_matrix_index(group, spec.get_intervention_slots(group)[0])
    unit = normalize(dictionary.get_weight_matrix("w_dec", matrix_index))
    queries = np.arange(len(unit)) if features is None else np.array(features)
    if features is None and len(unit) > MAX_EXACT_FEATURES:
        nearest = search_clusters(unit, NEIGHBOUR_COUNT + 1)
    else:
        (nearest,) = compute_top_scores(unit[queries], unit, NEIGHBOUR_COUNT + 1)
    order = np.argsort(nearest.indices == queries[:, None], axis=1, kind="stable")[:, :-1]  # drops the query itself
    cosines, indices = (np.take_along_axis(array, order, 1) for array in nearest)
    return TopKResult(cosines, indices + group * spec.features)


def _fit_centroids(unit: Tensor, cluster_count: int) -> Tensor:
    """Run spherical k-means on a sample of `unit`, and return the centroids, [clusters, width]."""
    sample = unit[np.random.default_rng(0).permutation(len(unit))[: SAMPLES_PER_CLUSTER * cluster_count]]
    centroids = sample[:cluster_count]
    for _ in range(TRAINING_ROUNDS):
        clusters = torch.from_numpy(compute_top_scores(sample, centroids, 1)[0].indices[:, 0]).to(unit.device)
        centroids = normalize(centroids.index_add(0, clusters, sample))
    return centroids


def search_clusters(unit: Tensor, count: int) -> TopKResult:
    """Find the `count` nearest of the unit vectors `unit` to each of them, among its nearest clusters' members."""
    centroids = _fit_centroids(unit, min(MAX_CLUSTERS, math.isqrt(PROBE_COUNT * len(unit))))
    probes = compute_top_scores(unit, centroids, PROBE_COUNT)[0].indices
    members, visits = (build_indicators(clusters, len(centroids)) for clusters in (probes[:, 0], probes.ravel()))
    nearest = TopKResult(np.full((len(unit), count), -np.inf, np.float32), np.zeros((len(unit), count), int))
    for cluster in ProgressBar("Finding neighbours", np.flatnonzero(np.diff(members.indptr)), unit="cluster"):
        candidates = members[[cluster]].indices
        rows = visits[[cluster]].indices // PROBE_COUNT
        ((cosines, indices),) = compute_top_scores(unit[rows], unit[candidates], count)
        previous = TopKResult(nearest.values[rows], nearest.indices[rows])
        nearest.values[rows], nearest.indices[rows] = merge_top_scores(
            [previous, TopKResult(cosines, candidates[indices])], count
        )
    return nearest
