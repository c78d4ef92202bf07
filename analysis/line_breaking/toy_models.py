"""Two toy models of ringing: a low-rank approximation of a narrow similarity kernel, and particles on a sphere."""

import numpy as np
from scipy import linalg


def compute_ring_distances(point_count: int) -> np.ndarray:
    """Return the distance in steps between each pair of points on a circle, [points, points]."""
    return linalg.circulant(np.minimum(np.arange(point_count), point_count - np.arange(point_count)))


def build_low_rank_circle(point_count: int = 150, sigma: float = 5.0, rank: int = 5) -> np.ndarray:
    """Return the vectors, [points, rank], whose dot products best approximate a Gaussian kernel on a circle."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-0.5 * (compute_ring_distances(point_count) / sigma) ** 2))
    return (eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, : -rank - 1 : -1]


def simulate_particles(
    point_count: int = 100, dimension_count: int = 6, radius: int = 6, step_count: int = 2500, seed: int = 0
) -> np.ndarray:
    """Simulate unit vectors that attract their ring neighbours within `radius` steps and repel all others.

    Repulsion, time step and damping follow the paper's appendix. The attraction is a spring that weakens with ring
    distance, because the appendix's 1/distance attraction collapses neighbours into clusters.

    Returns:
        The final positions, [points, dimensions].
    """
    x = np.random.default_rng(seed).standard_normal((point_count, dimension_count))
    velocity, ring_distance = np.zeros_like(x), compute_ring_distances(point_count)
    for _ in range(step_count):
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        distance = np.sqrt(np.maximum(2 - 2 * x @ x.T, 1e-4))
        weight = np.where(
            ring_distance <= radius, 1 - (ring_distance - 1) / (2 * radius), -np.minimum(5, 1 / distance) / distance**2
        ) * (ring_distance > 0)
        force = weight @ x - weight.sum(1, keepdims=True) * x
        force -= (force * x).sum(1, keepdims=True) * x
        velocity = 0.95 * (velocity + 0.01 * (force - 0.05 * velocity))
        x = x + 0.01 * velocity
    return x / np.linalg.norm(x, axis=1, keepdims=True)
