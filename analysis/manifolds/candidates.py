"""Propose groups of features, as single-linkage clusters of sparse neighbour graphs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from dictlearn.stats.correlation import Moments
from dictlearn.toolkit import compute_top_scores

NEIGHBOUR_COUNT = 12
MIN_COSINE, MIN_CORRELATION = 0.1, 0.03
MAX_GROUP_SIZE = 64
MAX_CHUNK_ENTRIES = 1 << 25


class Cluster(NamedTuple):
    """A node of a single-linkage dendrogram."""

    members: tuple[int, ...]  # ascending
    inner_affinity: float  # of the weakest link that connects it
    outer_affinity: float  # of the link that ends it, or 0

    def is_isolated(self, ratio: float) -> bool:
        return self.inner_affinity >= ratio * self.outer_affinity


def _build_graph(affinities: np.ndarray, rows: np.ndarray, columns: np.ndarray, size: int) -> sparse.csr_array:
    mask = (affinities > 0) & (rows != columns)
    graph = sparse.csr_array((affinities[mask], (rows[mask], columns[mask])), (size, size))
    return graph.maximum(graph.T)


def build_cosine_graph(points: np.ndarray, device: torch.device | str) -> sparse.csr_array:
    """Link each of the unit vectors `points`, [points, d_model], to its nearest ones, [points, points]."""
    vectors = torch.from_numpy(points).to(device, torch.float32)
    cosines, neighbours = compute_top_scores(vectors, vectors, NEIGHBOUR_COUNT + 1)[0]
    rows = np.indices(neighbours.shape)[0]
    return _build_graph(cosines * (cosines >= MIN_COSINE), rows, neighbours, len(points))


def build_correlation_graph(acts: sparse.csr_array) -> sparse.csr_array:
    """Link each feature to the most correlated ones, [features, features]. `acts` is [tokens, features]."""
    token_count, feature_count = acts.shape
    moments = Moments.from_columns(acts)
    by_feature, chunk_size, parts = sparse.csr_array(acts.T), max(1, MAX_CHUNK_ENTRIES // feature_count), []
    for start in range(0, feature_count, chunk_size):
        products = (by_feature[start : start + chunk_size] @ acts).tocoo()
        rows, columns = products.row + start, products.col
        values = moments.select(rows).correlate(moments.select(columns), products.data / token_count)
        indices = np.flatnonzero(values >= MIN_CORRELATION)
        indices = indices[np.lexsort((-values[indices], rows[indices]))]
        ranks = np.arange(len(indices)) - np.searchsorted(rows[indices], rows[indices])
        parts.append([array[indices[ranks <= NEIGHBOUR_COUNT]] for array in (values, rows, columns)])
    values, rows, columns = map(np.concatenate, zip(*parts))
    return _build_graph(values, rows, columns, feature_count)


def iterate_clusters(graph: sparse.csr_array, min_size: int, max_size: int = MAX_GROUP_SIZE) -> Iterator[Cluster]:
    """Yield the clusters of `graph` from `min_size` features. A merge that would exceed `max_size` is skipped."""
    edges = sparse.triu(graph, format="coo")
    order = np.argsort(-edges.data, kind="stable")
    components, inner_affinities = DisjointSet(range(graph.shape[0])), dict[int, float]()
    for affinity, *ends in zip(edges.data[order].tolist(), edges.row[order].tolist(), edges.col[order].tolist()):
        if components.connected(*ends):
            continue
        next_size = sum(map(components.subset_size, ends))
        for end in ends:
            inner_affinity = inner_affinities.pop(components[end], None)
            if inner_affinity and components.subset_size(end) >= min_size:
                yield Cluster(tuple(sorted(components.subset(end))), inner_affinity, affinity)
        if next_size <= max_size:
            components.merge(*ends)
            inner_affinities[components[ends[0]]] = affinity
    for root, inner_affinity in inner_affinities.items():
        if components.subset_size(root) >= min_size:
            yield Cluster(tuple(sorted(components.subset(root))), inner_affinity, 0.0)
