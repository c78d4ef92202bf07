"""Matching members across dictionary sizes and seeds."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from .membership import Candidate
from .tuning import correlate_curves

MIN_COACTIVATION, MIN_COSINE, MIN_CURVE_CORRELATION = 0.3, 0.3, 0.3  # for a child to match a parent
MIN_SEED_COACTIVATION = 0.7  # for members from two seeds to count as the same feature
MIN_FIELD_OVERLAP = 0.75  # intersection over union of the label's values, for two fields to count as the same
MIN_PROFILE_DISTANCE = 0.5  # total variation between two children's activation profiles over another label


class Match(NamedTuple):
    """A matched pair of candidates. `parent` and `child` are candidate indices."""

    parent: int
    child: int
    coactivation: float
    cosine: float
    curve: float


class FeatureSplit(NamedTuple):
    """A member and its matches in the next larger dictionary."""

    parent: int
    children: list[Match]
    kind: str  # "lost", "persists", "finer fields", "by <label>" or "same field"


class FeatureMatcher(NamedTuple):
    """Matches candidates by co-activation, decoder cosine similarity and tuning-curve correlation."""

    candidates: Sequence[Candidate]
    coactivation: np.ndarray  # [candidates, candidates]
    cosine: np.ndarray

    def find_parent(self, child: int, parents: Sequence[int]) -> Match | None:
        """Return the match with the most co-active of the `parents` that meet all three thresholds, or None."""
        for parent in sorted(parents, key=lambda parent: -self.coactivation[parent, child]):
            coactivation, cosine = float(self.coactivation[parent, child]), float(self.cosine[parent, child])
            if coactivation >= MIN_COACTIVATION and cosine >= MIN_COSINE:
                curve = correlate_curves(self.candidates[parent].tuning, self.candidates[child].tuning)
                if curve >= MIN_CURVE_CORRELATION:
                    return Match(parent, child, coactivation, cosine, curve)
        return None

    def find_splits(self, members_by_size: Sequence[Sequence[int]]) -> list[FeatureSplit]:
        """Match each member to its children in the next larger dictionary.

        Args:
            members_by_size: The candidate indices of each dictionary's members, smallest dictionary first.
        """
        splits = []
        for smaller, larger in pairwise(members_by_size):
            matches = [match for child in larger if (match := self.find_parent(child, smaller))]
            for parent in smaller:
                children = [match for match in matches if match.parent == parent]
                splits.append(
                    FeatureSplit(parent, children, classify_split([self.candidates[match.child] for match in children]))
                )
        return splits

    def measure_universality(self, seeds: Mapping[str, Sequence[int]]) -> dict[str, float]:
        """Return, for each dictionary in `seeds`, the fraction of its members that have a match in every other seed."""

        def has_match(member: int, others: Sequence[int]) -> bool:
            match = self.find_parent(member, others)
            return bool(match and match.coactivation >= MIN_SEED_COACTIVATION)

        fractions = {}
        for name, members in seeds.items():
            if members and (others := [indices for other, indices in seeds.items() if other != name]):
                fractions[name] = float(
                    np.mean([all(has_match(member, indices) for indices in others) for member in members])
                )
        return fractions


def classify_split(children: Sequence[Candidate]) -> str:
    """Return the `FeatureSplit.kind` of a parent with these `children`."""
    if len(children) < 2:
        return "persists" if children else "lost"
    pairs = list(combinations(children, 2))
    if min(a.tuning.compute_field_overlap(b.tuning) for a, b in pairs) < MIN_FIELD_OVERLAP:
        return "finer fields"
    distances = {
        label: max(np.abs(a.tuning.profiles[label] - b.tuning.profiles[label]).sum() / 2 for a, b in pairs)
        for label in children[0].tuning.profiles
    }
    label = max(distances, key=distances.__getitem__, default="")
    return f"by {label.replace('_', ' ')}" if label and distances[label] >= MIN_PROFILE_DISTANCE else "same field"
