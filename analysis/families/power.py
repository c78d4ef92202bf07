"""Statistical power of a "not found" result: recall of planted members, and the same test on the model's output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..data.chunks import ChunkSpool, FeatureChunk
from ..data.tasks import Task
from .definitions import PLANTED_COUNT, Family
from .membership import search_family

DROPOUT_RATE, GAIN_SIGMA, SPURIOUS_RATE = 0.3, 0.3, 0.002  # the noise model of a planted member
MIN_RECALL = 0.8
MIN_TOKEN_BUDGET, MAX_TOKEN_BUDGET = 25_000, 800_000  # the search range of `estimate_required_tokens`


class PowerAnalysis(NamedTuple):
    """The power of the membership test for one family on the analysed text."""

    recovered: float  # the recall of planted members
    own_behaviour: Any  # the result of `Family.measure_baseline`
    tokens_needed: int | None = None  # set if recall is too low; None if more tokens of this text would not help

    @property
    def enough_text(self) -> bool:
        return self.recovered >= MIN_RECALL


def _plant_members(
    family: Family, chunks: Iterable[FeatureChunk], sample_bins: np.ndarray, seed: int
) -> Iterator[FeatureChunk]:
    """Yield `chunks` with their activations replaced by those of noisy planted members."""
    rng = np.random.default_rng(seed)
    for chunk in chunks:
        bins = family.axis.assign_bins(chunk.labels)
        values = family.plant_members(np.where(bins < len(family.axis.edges), bins, np.nan), sample_bins)
        values *= rng.lognormal(0, GAIN_SIGMA, values.shape) * (rng.random(values.shape) > DROPOUT_RATE)
        values += rng.random(values.shape) < SPURIOUS_RATE
        yield chunk._replace(acts=sparse.csr_array((values * (values > 0.25)).astype(np.float32)))


def measure_planted_recall(family: Family, splits: Sequence[Iterable[FeatureChunk]], feature_count: int) -> float:
    """Return the fraction of planted members that pass, as part of a dictionary of `feature_count` features."""
    sample_bins = family.axis.assign_bins(next(iter(splits[0])).filter_by_label(family.axis.label).labels)
    if not len(sample_bins):
        return 0.0
    with ExitStack() as stack:
        planted = [
            stack.enter_context(ChunkSpool(_plant_members(family, splits[seed], sample_bins, seed))) for seed in (0, 1)
        ]
        result = search_family(
            family, [*planted, planted[1]], [range(PLANTED_COUNT)], lambda *_: family.planted_effects, feature_count
        )
    return sum(not candidate.failure for candidate in result.candidates) / PLANTED_COUNT


def estimate_required_tokens(
    families: Sequence[Family],
    token_count: int,
    feature_count: int,
    make_spools: Callable[[Task, int], list[ChunkSpool]],
) -> dict[str, int]:
    """Double the token budget until the recall of each family's planted members reaches `MIN_RECALL`.

    Args:
        token_count: The budget that was insufficient.
        make_spools: Maps a task and a budget to labelled discovery and confirmation splits, without running the model.

    Returns:
        The sufficient budget by family name. A family is omitted if no tested budget was sufficient.
    """
    required: dict[str, int] = {}
    for task in dict.fromkeys(family.task for family in families):
        budget, previous_count = max(2 * token_count, MIN_TOKEN_BUDGET), 0
        while budget <= max(MAX_TOKEN_BUDGET, 4 * token_count):
            pending = [family for family in families if family.task is task and family.name not in required]
            if not pending:
                break
            with ExitStack() as stack:
                splits = [*map(stack.enter_context, make_spools(task, budget))]
                if splits[0].token_count == previous_count:  # the text is exhausted
                    break
                required |= {
                    family.name: budget
                    for family in pending
                    if measure_planted_recall(family, splits, feature_count) >= MIN_RECALL
                }
            budget, previous_count = 2 * budget, splits[0].token_count
    return required
