"""Find manifolds that a cluster of features spans, by fitting a shape to evenly spaced landmarks among their tokens.

Four features suffice for a circle, and six for a sphere. Their tokens then show the shape, and the features do not.
"""

import heapq
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.spatial.distance import cdist

from ..stats.similarity import normalize_rows
from .candidates import build_correlation_graph, build_cosine_graph, iterate_clusters
from .embeddings import compute_centroids
from .groups import Group, Split, select_significant
from .shapes import MIN_CURVE_POINTS, fit_shape

MIN_FEATURES = 3
MIN_SIMILAR_FEATURES, MAX_SIMILAR_FEATURES, MAX_SIMILAR_CLUSTERS = 7, 32, 1000
MIN_ISOLATION = 1.3  # a cluster's inner over its outer affinity
SAMPLE_TOKENS = 600
SPACINGS = 0.3, 0.5  # between landmarks, relative to the RMS radius of the tokens
MIN_LANDMARK_FRACTION = 0.01  # of the tokens
MIN_EXPLAINED = 0.82  # A chain of unrelated clusters can fit a curve almost this well.
MIN_COVERAGE = 0.85  # the fraction of tokens that are within one spacing of a landmark


def _sample_tokens(acts: sparse.csc_array, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the activations, [tokens, members], and unit-norm reconstructions of tokens with an active member."""
    rows = np.unique(acts.indices)
    sample = acts[np.random.default_rng(0).permutation(rows)[:SAMPLE_TOKENS]].toarray()
    return sample, normalize_rows(sample @ basis)


def _select_landmarks(points: np.ndarray, distances: np.ndarray, spacing: float) -> np.ndarray:
    """Return points that are `spacing` apart, taking the densest first. `distances` is [points, points]."""
    is_near, is_uncovered, indices = distances <= spacing, np.ones(len(points), bool), []
    for index in np.argsort(-(distances <= spacing / 2).sum(1), kind="stable").tolist():
        if is_uncovered[index] and (is_near[index] & is_uncovered).mean() >= MIN_LANDMARK_FRACTION:
            indices.append(index)
            is_uncovered &= ~is_near[index]
    return points[indices]


def _assign_tokens(points: np.ndarray, landmarks: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each point's nearest landmark, the inner products of the landmarks' means, and the coverage."""
    distances = cdist(points, landmarks)
    nearest, is_covered = distances.argmin(1), distances.min(1) <= spacing
    membership = np.eye(len(landmarks))[nearest[is_covered]]
    means = normalize_rows(membership.T @ points[is_covered])
    return nearest, means @ means.T, float(is_covered.mean())


def _fit_groups(columns: np.ndarray, decoders: np.ndarray, splits: Sequence[sparse.csc_array]) -> list[Group]:
    """Return a group for each spacing at which the landmarks cover the tokens of both splits."""
    basis = np.transpose(np.linalg.qr(decoders[columns].T, mode="r"))  # The decoders, in their own span.
    (acts, points), (_, held_out_points) = (_sample_tokens(split[:, columns], basis) for split in splits)
    distances, groups = cdist(points, points), []
    for spacing in np.sqrt(points.var(0).sum()) * np.array(SPACINGS):
        landmarks = _select_landmarks(points, distances, spacing)
        if len(landmarks) < MIN_CURVE_POINTS:
            continue
        nearest, gram, _ = _assign_tokens(points, landmarks, spacing)
        _, held_out_gram, coverage = _assign_tokens(held_out_points, landmarks, spacing)
        if coverage < MIN_COVERAGE or not acts.any(0).all():
            continue
        shape = fit_shape(gram)
        positions = acts.T @ shape.positions[nearest] / acts.sum(0)[:, None]
        count = min(len(columns), len(landmarks))
        scores = shape.compute_score(gram, count), shape.compute_score(held_out_gram, count)
        groups.append(Group(columns, shape.dimension, shape.closed, positions, *scores))
    return groups


def _is_plausible(group: Group) -> bool:
    is_triangle = group.closed and len(group.columns) == 3  # Any three features that overlap in pairs form one.
    return group.score.explained >= MIN_EXPLAINED and not is_triangle


def _fit_clusters(clusters: Iterable[tuple[int, ...]], decoders: np.ndarray, splits: list[Split]) -> list[Group]:
    by_column = [sparse.csc_array(split.acts) for split in splits]
    groups = [group for members in clusters for group in _fit_groups(np.array(members), decoders, by_column)]
    return [group for group in select_significant(groups) if _is_plausible(group)]


def find_overlapping(decoders: np.ndarray, splits: list[Split]) -> list[Group]:
    """Fit isolated clusters of correlated features. On a continuous manifold, adjacent features overlap."""
    clusters = iterate_clusters(build_correlation_graph(splits[0].acts), MIN_FEATURES)
    return _fit_clusters((item.members for item in clusters if item.is_isolated(MIN_ISOLATION)), decoders, splits)


def find_similar(decoders: np.ndarray, splits: list[Split], device: torch.device | str) -> list[Group]:
    """Fit clusters of features with similar centroids. On a manifold of discrete points, they exclude each other."""
    centroids = compute_centroids(decoders, splits[0].acts)

    def score_centroids(members: tuple[int, ...]) -> float:
        points = centroids[list(members)].astype(np.float64)
        return fit_shape(points @ points.T).compute_score(points @ points.T).value

    clusters = iterate_clusters(build_cosine_graph(centroids, device), MIN_SIMILAR_FEATURES)
    candidates = (item.members for item in clusters if len(item.members) <= MAX_SIMILAR_FEATURES)
    return _fit_clusters(heapq.nlargest(MAX_SIMILAR_CLUSTERS, candidates, score_centroids), decoders, splits)
