"""Fit an open curve, a loop or a sphere to a set of points, and score it against the best hierarchy of clusters.

A model predicts the inner products of the points. Both sides are U-centred (Székely and Rizzo, 2014), which removes
whatever all points share and whatever only one point has. Equidistant points therefore leave nothing to explain.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.spatial.distance import squareform

MIN_CURVE_POINTS, MIN_SPHERE_POINTS = 6, 12
GAP_RATIOS = 0.3, 1.0, 3.0  # An open curve is an arc of a circle; this is the missing length over the curve's length.
CONCENTRATIONS = 0.1, 1.0, 3.0, 9.0, 27.0, 81.0  # κ of the kernel exp(κ·cos(angle)); a larger one is more local.
MIN_SPHERE_EIGENVALUE_RATIO = 0.4  # third over first
MAX_SPHERE_ERROR_RATIO = 0.4
MIN_LINK_RATIO = 0.3  # of a loop's weakest link to its median link
MAX_GAP_RATIO = 1.7  # of the squared lengths of a loop's two longest links
FULL_WEIGHT_COUNT = 10  # Above this many features the score grows as a square root, so size cannot replace fit.
NOISE_FLOOR = 0.05  # Added to each unexplained fraction, so that a few points that fit exactly have a bounded score.


class Score(NamedTuple):
    """The fraction of the variance of the inner products that a shape explains, and that clusters explain."""

    value: float  # a weight for the feature count · log(unexplained by clusters / unexplained by the shape)
    explained: float
    null_explained: float
    evidence: float  # in nats: the fit's log-likelihood ratio, less the log of the number of possible orders


class Shape(NamedTuple):
    """A shape fitted to points."""

    dimension: int
    closed: bool
    positions: np.ndarray  # [points, components]: unit vectors on a loop or a sphere, and in [0, 1] on an open curve
    prediction: np.ndarray  # [points, points], U-centred, of unit norm
    null_predictions: np.ndarray  # [hierarchies, points, points], likewise

    def compute_score(self, gram: np.ndarray, feature_count: int | None = None) -> Score:
        """Score the fixed predictions on the inner products `gram`, [points, points], which may be held out."""
        target = center_matrix(gram)
        explained = float(_compute_explained(self.prediction, target))
        null_explained = float(_compute_explained(self.null_predictions, target).max())
        ratio = (1 - null_explained + NOISE_FLOOR) / (1 - explained + NOISE_FLOOR)
        count = feature_count or len(gram)
        value = min(count, math.sqrt(FULL_WEIGHT_COUNT * count)) * math.log(ratio)
        # Unrelated points have random inner products, which some order of a few points fits by chance.
        degrees_of_freedom = len(gram) * (len(gram) - 3) / 2
        evidence = -degrees_of_freedom / 2 * math.log(max(1 - explained, 1e-6)) - math.lgamma(len(gram) + 1)
        return Score(value, explained, null_explained, evidence)


def center_matrix(matrix: np.ndarray) -> np.ndarray:
    """U-centre symmetric matrices, [..., points, points], and scale each to unit norm. The diagonal is ignored."""
    size = matrix.shape[-1]
    off_diagonal = 1 - np.eye(size)
    sums = (matrix * off_diagonal).sum(-1, keepdims=True)
    effects = (sums - sums.sum(-2, keepdims=True) / (2 * size - 2)) / (size - 2)
    centred = (matrix - effects - effects.swapaxes(-1, -2)) * off_diagonal
    return centred / np.sqrt(np.square(centred).sum((-1, -2), keepdims=True) + 1e-12)


def _compute_explained(predictions: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.square(np.maximum((predictions * target).sum((-1, -2)), 0))


def _build_kernels(cosines: np.ndarray) -> np.ndarray:
    return center_matrix(np.exp(np.multiply.outer(CONCENTRATIONS, cosines - 1)))


@lru_cache(256)
def _build_curve_kernels(size: int, closed: bool) -> np.ndarray:
    """Return the predictions of evenly spaced points for each gap and concentration, [kernels, points, points]."""
    angles = 2 * np.pi * np.subtract.outer(np.arange(size), np.arange(size)) / size
    return np.concatenate([_build_kernels(np.cos(angles / (1 + gap))) for gap in ((0,) if closed else GAP_RATIOS)])


def _fit_order(target: np.ndarray, orders: list[np.ndarray], closed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Improve the best of `orders` by swapping points. Return the order and its prediction."""
    kernels = _build_curve_kernels(len(target), closed)
    flat_kernels = kernels.reshape(len(kernels), -1)
    order = max(orders, key=lambda order: (flat_kernels @ target[order][:, order].ravel()).max()).copy()
    for _ in range(len(order)):
        ordered = target[order][:, order]
        kernel = kernels[(flat_kernels @ ordered.ravel()).argmax()]
        products = ordered @ kernel
        gains = products - products.diagonal() + ordered * kernel
        gains = gains + gains.T
        first, second = divmod(int(gains.argmax()), len(order))
        if gains[first, second] < 1e-9:
            break
        order[[first, second]] = order[[second, first]]
    ranks = order.argsort()
    return order, kernel[ranks][:, ranks]


def _fit_hierarchies(gram: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the predictions of average-linkage clustering, of the raw and of the centred inner products."""
    distances = [squareform(matrix.max() - matrix, checks=False) for matrix in (gram, target)]
    return center_matrix(np.stack([-squareform(cophenet(linkage(pairs, "average"))) for pairs in distances]))


def fit_shape(gram: np.ndarray) -> Shape:
    """Return the shape that best explains the inner products `gram`, [points, points], of unit vectors."""
    size, target = len(gram), center_matrix(gram)
    null_predictions = _fit_hierarchies(gram, target)
    eigenvalues, eigenvectors = np.linalg.eigh(target)
    eigenvalues, components = eigenvalues[:-4:-1], eigenvectors[:, :-4:-1]

    loop_order, loop = _fit_order(target, [np.arctan2(components[:, 1], components[:, 0]).argsort()], closed=True)
    links = target[loop_order, np.roll(loop_order, 1)]
    initial_orders = [components[:, 0].argsort(), *(np.roll(loop_order, -link) for link in links.argsort()[:2])]
    arc_order, arc = _fit_order(target, initial_orders, closed=False)
    # Unevenly spaced points on a loop can fit an arc better, so a curve without a gap is closed too.
    *_, second_longest, longest = np.sort(1 - gram[loop_order, np.roll(loop_order, 1)])
    has_gap = links.min() < MIN_LINK_RATIO * np.median(links) or longest > MAX_GAP_RATIO * second_longest
    if np.vdot(loop, target) > np.vdot(arc, target) or not has_gap:
        angles = 2 * np.pi * loop_order.argsort() / size
        curve = Shape(1, True, np.c_[np.cos(angles), np.sin(angles)], loop, null_predictions)
    else:
        curve = Shape(1, False, arc_order.argsort()[:, None] / (size - 1), arc, null_predictions)
    if size < MIN_SPHERE_POINTS or eigenvalues[2] <= MIN_SPHERE_EIGENVALUE_RATIO * eigenvalues[0]:
        return curve

    positions = components / np.maximum(np.linalg.norm(components, axis=1, keepdims=True), 1e-12)
    kernels = _build_kernels(positions @ positions.T)
    explained = _compute_explained(kernels, target)
    # A sphere has two free parameters per point, so it must leave far less unexplained than the alternatives.
    score = curve.compute_score(gram)
    alternative = max(score.explained, score.null_explained)
    if 1 - explained.max() + NOISE_FLOOR > MAX_SPHERE_ERROR_RATIO * (1 - alternative + NOISE_FLOOR):
        return curve
    return Shape(2, True, positions, kernels[explained.argmax()], null_predictions)
