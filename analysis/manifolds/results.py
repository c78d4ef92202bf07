"""The results of `find_manifolds`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA

from dictlearn import Feature, Features, UserError
from dictlearn.stats.groups import subtract_group_means

from .groups import Group, Split
from .search import MIN_SCORE

SHAPE_NAMES = {(1, False): "open curve", (1, True): "loop", (2, True): "sphere"}
BIN_COUNT = 20
CLEAR_SCORE, MIN_CONTEXT_SHARE = 2 * MIN_SCORE, 0.5
STEERING_TOKENS = 32  # the number of nearest tokens whose activations are averaged


@dataclass(eq=False)
class Manifold:
    """A group of features that represents a curve or a sphere.

    Attributes:
        features: (block, index) pairs, in order along the manifold if it is a curve.
        dimension: 1 for a curve and 2 for a sphere.
        closed: Whether it is a loop or a sphere.
        score: Held out, the feature count times the log of the ratio of what the null and the shape leave unexplained.
        explained: The held-out fraction of the variance of inner products that the shape explains.
        null_explained: The same for the null, which is the best hierarchy of clusters.
        positions: The coordinate of each feature.
        token_id: If not None, the manifold is on tokens of this type only, such as newlines.
    """

    features: list[Feature]
    dimension: int
    closed: bool
    score: float
    explained: float
    null_explained: float
    positions: np.ndarray = field(repr=False)
    token_id: int | None
    _group: Group = field(repr=False)
    _source: Features = field(repr=False)
    _tokens: Split = field(repr=False)  # of the searched text
    _centroids: np.ndarray = field(repr=False)  # [members, d_model]

    @classmethod
    def from_group(cls, group: Group, source: Features, tokens: Split, centroids: np.ndarray) -> "Manifold":
        features = [Feature.from_flat_index(source.spec, column) for column in group.columns]
        positions = group.to_coordinates(group.positions)
        score, explained, null_explained, _ = group.held_out_score
        summary = group.dimension, group.closed, score, explained, null_explained
        return cls(features, *summary, positions, group.token_id, group, source, tokens, centroids)

    @property
    def shape(self) -> str:
        """One of "open curve", "loop" and "sphere"."""
        return SHAPE_NAMES[self.dimension, self.closed]

    @property
    def coordinates(self) -> np.ndarray:
        """The coordinate of every token of the searched text. See `compute_coordinates`."""
        return self._group.compute_coordinates(self._tokens)

    def compute_coordinates(self, prompts: Any) -> np.ndarray:
        """Compute the coordinate of every token of `prompts`, BOS included.

        It is NaN where no member is active, and on other tokens than `token_id`.

        Args:
            prompts: An iterable of texts, chats or lists of token ids, as for `Features.read`.

        Returns:
            [tokens] in [0, 1] for a curve, where 1 equals 0 on a loop; [tokens, 3] unit vectors for a sphere.
        """
        acts = self._source.read(prompts)
        token_ids = np.concatenate([sequence.ids for sequence in acts.sequences])
        return self._group.compute_coordinates(Split(sparse.csr_array(acts.matrix), token_ids))

    def compute_context_share(self) -> float:
        """Return the share of the coordinates' variance that remains within token types, from 0 to about 1."""
        points = self._group.embed_coordinates(self.coordinates)
        rows = np.flatnonzero(np.isfinite(points).all(1))
        types, indices = np.unique(self._tokens.token_ids[rows], return_inverse=True)
        within = np.square(subtract_group_means(points[rows], indices)).sum() / max(1, len(rows) - len(types))
        return float(within / max(points[rows].var(0).sum(), 1e-12))

    @cached_property
    def verdict(self) -> str:
        """One of "weak", "arrangement of tokens" and "variable of the context"."""
        if self.score < CLEAR_SCORE:
            return "weak"
        is_contextual = self.compute_context_share() >= MIN_CONTEXT_SHARE
        return "variable of the context" if is_contextual else "arrangement of tokens"

    def get_activations(self) -> sparse.csr_array:
        """Return the members' activations on the searched text, [tokens, members]."""
        return self._group.select_activations(self._tokens)

    def compute_projection(self) -> np.ndarray:
        """Return the first three principal components of the members' centroids, [members, 3]."""
        return PCA(3).fit_transform(self._centroids)

    def compute_tuning_curves(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres of bins of a curve's coordinate, and the members' mean activations, [bins, members]."""
        coordinates = self.coordinates
        rows = np.flatnonzero(np.isfinite(coordinates))
        membership = np.eye(BIN_COUNT)[np.minimum(coordinates[rows] * BIN_COUNT, BIN_COUNT - 1).astype(int)]
        with np.errstate(invalid="ignore"):
            means = membership.T @ self.get_activations()[rows] / membership.sum(0)[:, None]
        return (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT, means

    def steer(self, coordinate: float | Sequence[float], on: Any = None, *, at: Any = None) -> AbstractContextManager:
        """Return a context manager that clamps the members to their mean activations on the tokens near `coordinate`.

        Args:
            coordinate: A number from 0 to 1 for a curve, or a nonzero vector of 3 numbers for a sphere.
            on: Token ids to edit. None selects `token_id`, or all if that is None.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        target = self._group.embed_coordinates(self._parse_coordinate(coordinate)[None])
        distances = np.linalg.norm(self._group.embed_coordinates(self.coordinates) - target, axis=1)
        rows = np.flatnonzero(np.isfinite(distances))
        # Tokens with one active member share a coordinate, so ties are all included.
        radius = np.sort(distances[rows])[: min(STEERING_TOKENS, 1 + len(rows) // (2 * len(self.features)))][-1]
        amounts = self.get_activations()[rows[distances[rows] <= radius + 1e-6]].mean(0)
        on = [self.token_id] if on is None and self.token_id is not None else on
        return self._source.clamp(dict(zip(self.features, amounts.tolist())), on, at=at)

    def _parse_coordinate(self, coordinate: Any) -> np.ndarray:
        value = np.asarray(coordinate)
        if value.dtype.kind in "iuf" and value.shape == self.positions.shape[1:]:
            if self.dimension == 1 and 0 <= value <= 1:
                return value
            if self.dimension == 2 and 0 < np.linalg.norm(value) < np.inf:
                return value / np.linalg.norm(value)
        expected = "a number from 0 to 1" if self.dimension == 1 else "a nonzero vector of 3 numbers"
        raise UserError(f"coordinate is {coordinate!r}; expected {expected} for this {self.shape}")


class ManifoldSearch(NamedTuple):
    """The manifolds of one dictionary, best first, and the tokens that `Manifold.coordinates` refers to."""

    manifolds: list[Manifold]
    text: str  # the display name
    tokens: np.ndarray  # [tokens], the text of each
    sequence_indices: np.ndarray  # [tokens]
    held_out_start: int  # the index of the first token of the held-out split

    def __repr__(self) -> str:
        return f"ManifoldSearch({len(self.manifolds)} manifolds in {len(self.tokens):,} tokens of {self.text})"

    def table(self) -> list[dict[str, Any]]:
        """Return one row per manifold."""
        names = (
            "shape",
            "dimension",
            "closed",
            "token_id",
            "score",
            "explained",
            "null_explained",
            "features",
            "verdict",
        )
        return [
            {"rank": rank} | {name: getattr(manifold, name) for name in names}
            for rank, manifold in enumerate(self.manifolds, 1)
        ]
