"""Matched controls for an intervention on a set of features or heads."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np
from scipy import optimize

from .intervals import Estimate

Item = TypeVar("Item", bound=Hashable)
CONTROL_COUNT = 3  # The draws that an effect must exceed, where each costs a pass over a text.
POOL_SIZE = 5


def sample_control_group(candidates: Sequence[Sequence[Item]], rng: np.random.Generator) -> list[Item] | None:
    """Sample a distinct item from each member's `candidates`, which are best first. The first POOL_SIZE are preferred.

    Return None if there is no such assignment, since a smaller set is no matched control.
    """
    columns = {item: column for column, item in enumerate(dict.fromkeys(chain.from_iterable(candidates)))}
    if len(columns) < len(candidates):
        return None
    costs = np.full((len(candidates), len(columns)), np.inf)
    for row, items in enumerate(candidates):
        penalties = np.arange(len(items)) // POOL_SIZE * len(candidates)
        costs[row, [columns[item] for item in items]] = rng.random(len(items)) + penalties
    try:
        assigned_columns = optimize.linear_sum_assignment(costs)[1]
    except ValueError:  # Every assignment has an infinite cost.
        return None
    distinct_items = [*columns]
    return [distinct_items[column] for column in assigned_columns]


def sample_control_groups(candidates: Sequence[Sequence[Item]], count: int = CONTROL_COUNT) -> list[list[Item]]:
    """Return the distinct groups among `count` seeded draws of `sample_control_group`."""
    rng = np.random.default_rng(0)
    groups = filter(None, (sample_control_group(candidates, rng) for _ in range(count)))
    return [*{frozenset(group): group for group in groups}.values()]


def find_worst_control(effect: Estimate, controls: Iterable[Estimate]) -> int:
    """Return the index of the control that `effect` exceeds by the least. If it exceeds that one, it exceeds all."""
    return int(np.argmax([max(0, value) + np.hypot(effect.error, error) for value, error in controls]))
