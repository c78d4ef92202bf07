"""Search a dictionary's activations for groups of features that represent a curve or a sphere."""

from functools import partial

import numpy as np
import torch

from dictlearn.cli import ProgressBar

from .groups import Group, Split
from .landmarks import MIN_FEATURES, find_overlapping, find_similar
from .latents import find_latents
from .shapes import Score
from .token_types import find_token_manifolds

MIN_ACTIVATION_COUNT = 5  # in each split
MIN_SCORE = 4.0
MIN_EXPLAINED = {1: 0.7, 2: 0.85}  # by dimension
CLOSED_WEIGHT = 1.6  # A part of a loop is an open curve, and can have a higher score than the loop.
MAX_OVERLAP = 0.5  # the fraction of a group's features that may also be in better groups


def _is_accepted(score: Score, dimension: int) -> bool:
    return score.value >= MIN_SCORE and score.explained >= MIN_EXPLAINED[dimension]


def _select_groups(candidates: list[Group]) -> list[Group]:
    """Select by the scores of the fitting split."""
    accepted = [group for group in candidates if _is_accepted(group.score, group.dimension)]
    selected, used_columns = [], set[int]()
    for group in sorted(accepted, key=lambda group: -group.score.value * (CLOSED_WEIGHT if group.closed else 1)):
        if len(used_columns.intersection(group.columns.tolist())) < MAX_OVERLAP * len(group.columns):
            selected.append(group)
            used_columns.update(group.columns.tolist())
    return selected


def find_groups(
    decoders: np.ndarray, fit_split: Split, held_out_split: Split, device: torch.device | str = "cpu"
) -> list[Group]:
    """Return the groups whose shapes hold on `held_out_split`, in descending order of their score there.

    Args:
        decoders: [features, d_model], in float32.
        fit_split: The tokens on which groups and shapes are selected.
        held_out_split: The tokens of other text.
        device: Where nearest neighbours are computed.
    """
    counts = np.minimum((fit_split.acts > 0).sum(0), (held_out_split.acts > 0).sum(0))
    alive = np.flatnonzero(counts >= MIN_ACTIVATION_COUNT)
    if len(alive) < MIN_FEATURES:
        return []
    decoders = decoders[alive]
    splits = [split._replace(acts=split.acts[:, alive]) for split in (fit_split, held_out_split)]
    searches = [
        partial(find_overlapping, decoders, splits),
        partial(find_similar, decoders, splits, device),
        partial(find_token_manifolds, decoders, splits, device),
        partial(find_latents, splits),
    ]
    progress = ProgressBar("Searching for manifolds", searches, unit="method")
    selected = _select_groups([group for search in progress for group in search()])
    confirmed = [group for group in selected if _is_accepted(group.held_out_score, group.dimension)]
    confirmed.sort(key=lambda group: -group.held_out_score.value)
    return [group._replace(columns=alive[group.columns]).sort_members() for group in confirmed]
