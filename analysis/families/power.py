"""Statistical power of a "not found" result: recall of planted members, and the same test on the model's output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..data.chunks import ChunkSpool, FeatureChunk
from ..data.tasks import Task
from ..data.variables import CHARACTERS_REMAINING, REMAINING_NEAR_END
from ..stats.intervals import Estimate
from ..stats.regression import DesignMatrix
from .definitions import Family, check_break_suppression
from .membership import LogitEffect, measure_effects, search_family

PLANTED_COUNT = 5
DROPOUT_RATE, GAIN_SIGMA, SPURIOUS_RATE = 0.3, 0.3, 0.002  # the noise model of a planted member
MIN_RECALL = 0.8
MIN_TOKEN_BUDGET, MAX_TOKEN_BUDGET = 25_000, 800_000  # the search range of `estimate_required_tokens`


class ModelBaseline(NamedTuple):
    """The result of testing the model's p(newline) near a line's end as if it were a feature."""

    effect: float
    edge_shift: Estimate | None
    failure: str | None


class PowerAnalysis(NamedTuple):
    """The power of the membership test for one family on the analysed text."""

    recovered: float  # the recall of planted members
    own_behaviour: ModelBaseline | None  # for families that p(newline) could belong to
    tokens_needed: int | None = None  # set if recall is too low; None if more tokens of this text would not help

    @property
    def enough_text(self) -> bool:
        return self.recovered >= MIN_RECALL


def _make_ideal_activations(family: Family, bins: np.ndarray, sample_bins: np.ndarray) -> np.ndarray:
    """Return noise-free activations of planted members, [tokens, PLANTED].

    Args:
        bins: The bin index of each token, [tokens]; NaN where the token has no label.
        sample_bins: The bin indices of a sample of tokens, from which the default field centres are chosen.
    """
    zero_bin = np.searchsorted(family.axis.edges, 0)
    if family.signature is check_break_suppression:
        centres, width = zero_bin - np.linspace(0.5, 3, PLANTED_COUNT), 1.2
    elif family.compares:
        return np.nan_to_num(np.clip((bins[:, None] - zero_bin) / np.linspace(1, 4, PLANTED_COUNT), 0, 1))
    elif family.axis == CHARACTERS_REMAINING:
        centres, width = np.linspace(0, 12, PLANTED_COUNT), 3.0
    else:
        # Quantiles depend on the order of the bins, so unordered variables use evenly spaced tokens of the sample.
        sample = np.sort(sample_bins) if family.axis.kind == "ordered" else sample_bins
        centres = sample[np.rint(np.linspace(0.1, 0.9, PLANTED_COUNT) * (len(sample) - 1)).astype(int)]
        width = 0.25 if family.axis.kind == "categorical" else max(0.5, len(family.axis.edges) / 15)
    return np.nan_to_num(np.exp(-0.5 * (family.axis.compute_bin_distance(bins[:, None], centres) / width) ** 2))


def _plant_members(
    family: Family, chunks: Iterable[FeatureChunk], sample_bins: np.ndarray, seed: int
) -> Iterator[FeatureChunk]:
    """Yield `chunks` with their activations replaced by those of noisy planted members."""
    rng = np.random.default_rng(seed)
    for chunk in chunks:
        bins = family.axis.assign_bins(chunk.labels)
        values = _make_ideal_activations(family, np.where(bins < len(family.axis.edges), bins, np.nan), sample_bins)
        values *= rng.lognormal(0, GAIN_SIGMA, values.shape) * (rng.random(values.shape) > DROPOUT_RATE)
        values += rng.random(values.shape) < SPURIOUS_RATE
        yield chunk._replace(acts=sparse.csr_array((values * (values > 0.25)).astype(np.float32)))


def measure_planted_recall(family: Family, splits: Sequence[Iterable[FeatureChunk]], feature_count: int) -> float:
    """Return the fraction of planted members that pass, as part of a dictionary of `feature_count` features."""
    sample_bins = family.axis.assign_bins(next(iter(splits[0])).filter_by_label(family.axis.label).labels)
    if not len(sample_bins):
        return 0.0
    logit_effect = LogitEffect(newline=-1 if family.signature is check_break_suppression else 1, length=-1)
    with ExitStack() as stack:
        planted = [
            stack.enter_context(ChunkSpool(_plant_members(family, splits[seed], sample_bins, seed))) for seed in (0, 1)
        ]
        result = search_family(
            family, [*planted, planted[1]], [range(PLANTED_COUNT)], lambda _: logit_effect, feature_count
        )
    return sum(not candidate.failure for candidate in result.candidates) / PLANTED_COUNT


def measure_model_baseline(family: Family, confirmation: Iterable[FeatureChunk]) -> ModelBaseline | None:
    """Test the model's p(newline) as a feature. Return None if it could not be a member of `family`."""
    if family.axis == CHARACTERS_REMAINING:
        family = replace(family, axis=REMAINING_NEAR_END, rivals=(), twins=())
    elif not family.compares:
        return None
    if "newline_probability" not in next(iter(confirmation)).labels:
        return None
    chunks = [chunk.filter_by_label("newline_probability", np.empty(0, int)) for chunk in confirmation]
    chunks = [chunk._replace(acts=sparse.csr_array(chunk.labels["newline_probability"][:, None])) for chunk in chunks]
    design = DesignMatrix(family.terms, chunks)
    effects = measure_effects(family, design, design.accumulate_sums(chunks), chunks)
    shift = Estimate(float(effects.edge.value[0]), float(effects.edge.error[0])) if effects.edge else None
    return ModelBaseline(float(effects.effect[0]), shift, effects.get_failure_reason(family, 0))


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
