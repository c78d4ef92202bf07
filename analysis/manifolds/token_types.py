"""Find manifolds whose points are token types, such as the months or the digits.

Each type has many features, most of them for its contexts, so the shape shows only in the types' mean reconstructions.
"""

import numpy as np
import torch
from scipy import sparse

from dictlearn.stats.groups import build_indicators, compute_group_means

from ..stats.similarity import normalize_rows
from .candidates import MAX_GROUP_SIZE, build_cosine_graph, iterate_clusters
from .groups import Group, Split, select_significant
from .shapes import fit_shape

MIN_TYPE_COUNT, MIN_OCCURRENCES = 7, 5  # the latter in each split
MIN_ISOLATION = 1.02  # a cluster's inner over its outer affinity
MAX_TYPE_COUNT = 512
MIN_MEMBER_COUNT = 5  # distinct features; a few features may tile many types


def _select_spread_points(points: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending indices of up to `count` unit vectors, each the farthest from those chosen before it."""
    if len(points) <= count:
        return np.arange(len(points))
    indices, nearest_cosines = [0], points @ points[0]
    while len(indices) < count:
        indices.append(int(nearest_cosines.argmin()))
        nearest_cosines = np.maximum(nearest_cosines, points @ points[indices[-1]])
    return np.unique(indices)


def find_token_manifolds(decoders: np.ndarray, splits: list[Split], device: torch.device | str) -> list[Group]:
    """Fit a shape to each cluster of token types. Its members are the most selective feature of each type."""
    bound = max(int(split.token_ids.max()) for split in splits) + 1
    counts = np.array([np.bincount(split.token_ids, minlength=bound) for split in splits])
    types = np.flatnonzero(counts.min(0) >= MIN_OCCURRENCES)
    if len(types) < MIN_TYPE_COUNT:
        return []
    sums = [(build_indicators(split.token_ids, bound) @ split.acts)[types] for split in splits]
    points, held_out_points = (
        normalize_rows(type_sums @ decoders / type_counts[types, None] - split.acts.mean(0) @ decoders)
        for split, type_sums, type_counts in zip(splits, sums, counts.astype(np.float32))
    )
    # A feature's summed activation on a type, times the fraction of its total that this is.
    best_columns = (sums[0].power(2) @ sparse.diags_array(1 / splits[0].acts.sum(0))).argmax(1)
    groups = []
    for cluster in iterate_clusters(build_cosine_graph(points, device), MIN_TYPE_COUNT, MAX_TYPE_COUNT):
        if not cluster.is_isolated(MIN_ISOLATION):
            continue
        members = np.array(cluster.members)
        members = members[_select_spread_points(points[members], MAX_GROUP_SIZE)]
        columns, column_indices = np.unique(best_columns[members], return_inverse=True)
        if len(columns) < MIN_MEMBER_COUNT:
            continue
        grams = [vectors[members].astype(np.float64) @ vectors[members].T for vectors in (points, held_out_points)]
        shape = fit_shape(grams[0])
        positions = compute_group_means(shape.positions, column_indices, len(columns))
        score, held_out_score = (shape.compute_score(gram, len(columns)) for gram in grams)
        groups.append(Group(columns, shape.dimension, shape.closed, positions, score, held_out_score))
    return select_significant(groups)
