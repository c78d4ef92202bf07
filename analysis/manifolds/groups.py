"""A group of features with a position for each on a manifold, and the coordinates that it gives to tokens."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .shapes import Score

EVIDENCE_MARGIN = 3.0  # in nats


class Split(NamedTuple):
    """The tokens of some text."""

    acts: sparse.csr_array  # [tokens, features]
    token_ids: np.ndarray  # [tokens]

    def divide_at(self, row: int) -> tuple["Split", "Split"]:
        return Split(self.acts[:row], self.token_ids[:row]), Split(self.acts[row:], self.token_ids[row:])


class Group(NamedTuple):
    """Features that represent one manifold."""

    columns: np.ndarray  # [members], feature indices
    dimension: int
    closed: bool
    positions: np.ndarray  # [members, components], embedded as in `Shape.positions`
    score: Score  # on the split that selected the group
    held_out_score: Score
    token_id: int | None = None  # If set, only tokens of this type have a coordinate.

    def to_coordinates(self, positions: np.ndarray) -> np.ndarray:
        """Project embedded positions, [points, components], onto the manifold.

        Returns:
            [points] in [0, 1] for a curve, where 1 equals 0 on a loop; [points, 3] unit vectors for a sphere.
        """
        if self.dimension == 2:
            return positions / np.linalg.norm(positions, axis=1, keepdims=True)
        return np.arctan2(positions[:, 1], positions[:, 0]) / (2 * np.pi) % 1 if self.closed else positions[:, 0]

    def embed_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """The inverse of `to_coordinates`."""
        if self.dimension == 1 and self.closed:
            return np.c_[np.cos(2 * np.pi * coordinates), np.sin(2 * np.pi * coordinates)]
        return coordinates.reshape(len(coordinates), -1)

    def select_activations(self, tokens: Split) -> sparse.csr_array:
        """Return the members' activations, [tokens, members]. They are 0 on other tokens than `token_id`."""
        acts = tokens.acts[:, self.columns]
        if self.token_id is None:
            return acts
        return sparse.diags_array(tokens.token_ids == self.token_id, dtype=acts.dtype).tocsr() @ acts

    def compute_coordinates(self, tokens: Split) -> np.ndarray:
        """Return each token's activation-weighted mean of the members' positions, or NaN if no member is active."""
        weights = self.select_activations(tokens)
        with np.errstate(invalid="ignore"):
            return self.to_coordinates(weights @ self.positions / weights.sum(1)[:, None])

    def sort_members(self) -> "Group":
        """Return the group with its members in order of their coordinate, if it is a curve."""
        order = self.to_coordinates(self.positions).argsort() if self.dimension == 1 else slice(None)
        return self._replace(columns=self.columns[order], positions=self.positions[order])


def select_significant(groups: list[Group]) -> list[Group]:
    """Return the groups whose evidence exceeds what the best of as many chance fits would have."""
    return [group for group in groups if group.score.evidence >= EVIDENCE_MARGIN + math.log(len(groups))]
