"""Activations in which known manifolds, clusters and single directions are in superposition."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from analysis.stats.similarity import normalize_rows

# (dimension, closed) of each kind of manifold. A "ring" is a circle with only 7 to 12 distinct points, like the months.
MANIFOLDS = {"circle": (1, True), "ring": (1, True), "arc": (1, False), "sphere": (2, True)}
CLUSTERS = "categories", "hierarchy", "bundle", "blob"
DISCRETE_KINDS = "ring", "categories", "hierarchy"
MEAN_ACTIVE_COUNT, NOISE_NORM = 4.0, 0.1  # per token
TOKEN_NORM = 2.0  # of a structure that has its own tokens, relative to a single direction
TILE_COUNT = 12
DIRECTION_RATE = 0.25  # A single direction is active this often, relative to a manifold or a cluster.


class Structure(NamedTuple):
    """One planted structure."""

    kind: str
    rows: np.ndarray  # the tokens on which it is active
    truth: np.ndarray  # [rows, components], the position on a manifold: a unit vector, or the fraction of an arc
    points: np.ndarray  # [rows, components], the coordinates in its subspace


class PlantedCase(NamedTuple):
    activations: np.ndarray  # [tokens, width]
    structures: list[Structure]
    token_ids: np.ndarray  # [tokens]


def _sample_directions(rng: np.random.Generator, count: int, width: int) -> np.ndarray:
    return normalize_rows(rng.normal(size=(count, width)))


def _sample_curve(rng: np.random.Generator, kind: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return local coordinates and the truth. A curve has one to three harmonics, as the paper's rippled ones do."""
    fractions, private = rng.random(count), np.zeros((count, 0))
    if kind == "ring":
        size = int(rng.integers(7, 13))
        indices = (fractions * size).astype(int)
        fractions, private = indices / size, rng.uniform(0.4, 0.9) * np.eye(size)[indices]
    angles = 2 * np.pi * fractions * (rng.uniform(0.5, 0.75) if kind == "arc" else 1)
    harmonics = np.arange(1, rng.integers(1, 4) + 1)
    waves = np.exp(1j * np.outer(angles, harmonics)) / np.sqrt(harmonics)
    truth = fractions[:, None] if kind == "arc" else np.c_[np.cos(angles), np.sin(angles)]
    return np.c_[waves.real, waves.imag, private], truth


def _sample_cluster(rng: np.random.Generator, kind: str, count: int) -> np.ndarray:
    """Return the local coordinates of a cluster, which has no order."""
    size = int(rng.integers(7, 17))
    indices = rng.integers(size, size=count)
    if kind == "categories":  # mutually exclusive
        return np.eye(size)[indices] * rng.uniform(0.6, 1.4, size)
    if kind == "hierarchy":
        return np.c_[np.eye(size)[indices], np.eye(4)[indices % rng.integers(2, 5)]]
    if kind == "bundle":  # features that are often active together
        return (rng.random((count, size)) < 0.3) * rng.uniform(0.4, 0.8, size)
    return rng.normal(size=(count, size)) * 0.6 / np.sqrt(size)


def _add_structure(
    rng: np.random.Generator, activations: np.ndarray, kind: str, rows: np.ndarray, norm: float = 1.0
) -> Structure:
    """Add a structure to `rows` of `activations`, in a random subspace that is not orthogonal to the others."""
    points = truth = np.zeros((len(rows), 0))
    if kind == "sphere":
        points = truth = _sample_directions(rng, len(rows), 3)
    elif kind in MANIFOLDS:
        points, truth = _sample_curve(rng, kind, len(rows))
    elif kind in CLUSTERS:
        points = _sample_cluster(rng, kind, len(rows))
    offset = rng.uniform(0, 1) if kind in MANIFOLDS else rng.uniform(0.7, 1.5)
    points = np.c_[points, np.full(len(rows), offset)]
    points *= norm * rng.uniform(0.8, 1.2, (len(rows), 1)) / np.sqrt(np.square(points).sum(1).mean())
    activations[rows] += points @ _sample_directions(rng, points.shape[1], activations.shape[1])
    return Structure(kind, rows, truth, points)


def _plant_sparse(rng: np.random.Generator, kinds: list[str], width: int, token_count: int) -> PlantedCase:
    structures, rate = [], MEAN_ACTIVE_COUNT / (len(kinds) + DIRECTION_RATE * width)
    activations = rng.normal(0, NOISE_NORM / np.sqrt(width), (token_count, width)).astype(np.float32)
    for kind in [*kinds, *["direction"] * width]:
        relative_rate = DIRECTION_RATE if kind == "direction" else rng.uniform(0.7, 1.3)
        rows = np.flatnonzero(rng.random(token_count) < rate * relative_rate)
        structures.append(_add_structure(rng, activations, kind, rows))
    return PlantedCase(activations, structures[: len(kinds)], np.zeros(token_count, int))


def plant_structures(kinds: list[str], width: int, token_count: int, seed: int) -> PlantedCase:
    """Plant each of `kinds` among `width` single directions. All are active independently, on one token type."""
    return _plant_sparse(np.random.default_rng(seed), kinds, width, token_count)


def plant_on_tokens(kinds: list[str], width: int, token_count: int, seed: int) -> PlantedCase:
    """Give each of `kinds` its own tokens, among `width` single directions.

    Each point of a discrete structure is a token type. A continuous structure is on every token of one type.
    """
    rng, structures = np.random.default_rng(seed), []
    activations, _, token_ids = _plant_sparse(rng, [], width, token_count)
    owners = rng.integers(len(kinds), size=token_count)
    for index, kind in enumerate(kinds):
        structures.append(_add_structure(rng, activations, kind, rows := np.flatnonzero(owners == index), TOKEN_NORM))
        classes = np.unique(normalize_rows(structures[-1].points).round(4), axis=0, return_inverse=True)[1]
        token_ids[rows] = token_ids.max() + 1 + classes * (kind in DISCRETE_KINDS)
    return PlantedCase(activations, structures, token_ids)


def plant_tiles(
    feature_count: int, width: int, token_count: int, circle_count: int, l0: int
) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
    """Construct a dictionary without training. Its first features tile circles; the others are in clusters of 10.

    Returns:
        The decoders, the activations, [tokens, features], and each circle's features in order, [circles, tiles].
    """
    rng, circles = np.random.default_rng(0), np.arange(circle_count * TILE_COUNT).reshape(-1, TILE_COUNT)
    decoders = _sample_directions(rng, feature_count, width).astype(np.float32)
    decoders += _sample_directions(rng, feature_count // 10 + 1, width)[np.arange(feature_count) // 10]
    shape, angles = (token_count, feature_count - circles.size), 2 * np.pi * np.arange(TILE_COUNT) / TILE_COUNT
    parts = []
    for circle in circles:
        decoders[circle] = np.c_[np.cos(angles), np.sin(angles)] @ _sample_directions(rng, 2, width)
        decoders[circle] += 0.5 * _sample_directions(rng, TILE_COUNT, width)
        fields = np.cos(rng.uniform(0, 2 * np.pi, (token_count, 1)) - angles) - 0.8
        parts.append(sparse.csr_array(10 * fields.clip(0) * (rng.random((token_count, 1)) < 0.01)))
    parts.append(sparse.random_array(shape, density=l0 / shape[1], format="csr", rng=rng))
    return decoders, sparse.hstack(parts, "csr", np.float32), circles
