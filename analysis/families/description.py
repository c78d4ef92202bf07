"""Summaries of a family's members: examples, coverage, widening, ringing and reconstruction of the mean curve."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.ndimage import maximum_filter1d

from dictlearn.stats.correlation import Moments

from ..data.chunks import FeatureChunk
from ..stats.means import compute_weighted_r2
from ..stats.similarity import Ringing, compute_cosines, measure_ringing
from .definitions import Family
from .membership import Candidate, FieldExample
from .tuning import TuningCurve, find_runs

EXAMPLE_COUNT = 2
CONTEXT_TOKENS = 45  # in an example, including its last token


def _find_examples(
    tuning: TuningCurve, chunk: FeatureChunk, bins: np.ndarray, activations: np.ndarray
) -> Iterator[tuple[float, FieldExample]]:
    """Yield the most typical examples of a feature in `chunk`, from different passages, each with a cost.

    The cost is the last token's relative distance from the mean nonzero activation in the field, at most 1, plus 1 if
    an earlier token of the example is more active.

    Args:
        bins: Each token's bin index, [tokens]. `activations` has the same shape.
    """
    rows = np.flatnonzero(np.isin(bins, tuning.field_bins) & (activations > 0))
    if not len(rows):
        return
    typical = (tuning.mean * tuning.token_counts)[tuning.in_field].sum() / tuning.activation_counts[
        tuning.in_field
    ].sum()
    context_max = maximum_filter1d(activations, CONTEXT_TOKENS, origin=(CONTEXT_TOKENS - 1) // 2, mode="constant")
    costs = (np.abs(activations / typical - 1).clip(max=1) + (context_max > activations))[rows]
    order = np.argsort(costs, kind="stable")
    first_in_passage = np.sort(np.unique(chunk.document[rows[order]], return_index=True)[1])
    for index in order[first_in_passage[:EXAMPLE_COUNT]]:
        row = rows[index]
        window = slice(max(np.searchsorted(chunk.document, chunk.document[row]), row + 1 - CONTEXT_TOKENS), row + 1)
        value = float(chunk.labels[tuning.axis.label][row])
        yield costs[index], FieldExample(chunk.pieces[window].tolist(), activations[window].copy(), value)


def collect_examples_and_correlations(
    family: Family, candidates: Sequence[Candidate], chunks: Iterable[FeatureChunk]
) -> np.ndarray:
    """Set each candidate's `examples` to typical contexts in its field, and compute the candidates' correlations.

    Returns:
        The correlation of activations over the tokens that have the label, [candidates, candidates].
    """
    candidate_count = len(candidates)
    columns = np.array([candidate.column for candidate in candidates], int)
    products, sums, token_count = np.zeros((candidate_count, candidate_count)), np.zeros(candidate_count), 0
    examples: list[list[tuple[float, FieldExample]]] = [[] for _ in candidates]
    for chunk in chunks:
        acts = chunk.filter_by_label(family.axis.label, columns).acts.astype(np.float64)
        products += (acts.T @ acts).toarray()
        sums, token_count = sums + acts.sum(0), token_count + acts.shape[0]
        bins, by_column = family.axis.assign_bins(chunk.labels), chunk.acts[:, columns].tocsc()
        for i, candidate in enumerate(candidates):
            found = _find_examples(candidate.tuning, chunk, bins, by_column[:, [i]].toarray()[:, 0])
            examples[i] = heapq.nsmallest(EXAMPLE_COUNT, [*examples[i], *found], key=lambda pair: pair[0])
    for candidate, pairs in zip(candidates, examples):
        candidate.examples = [example for _, example in pairs]
    moments = Moments(sums / max(1, token_count), products.diagonal() / max(1, token_count))
    return np.nan_to_num(moments.correlate(moments.select(np.s_[:, None]), products / max(1, token_count)))


class FamilySummary(NamedTuple):
    """Joint statistics of one family's members in one dictionary."""

    coverage: float  # the fraction of the label's range inside at least one member's field
    transfer_coverage: float  # the same, for the members that hold on the other genre
    gaps: list[tuple[float, float]]  # the first and last value of each uncovered range; one for each uncovered category
    gap_names: list[str]
    active_at_once: float  # the mean number of active members, over tokens that have the label
    widening: float  # rank correlation of field width with peak; NaN unless the variable is ordered
    ringing: Ringing | None  # None unless the variable is ordered
    rebuilt: list[float]  # per output site, the R² of the mean activation curve reconstructed from the members alone
    similarity: np.ndarray  # decoder cosine similarity, [members, members], sorted by peak


def summarise_members(
    members: Sequence[Candidate], directions: np.ndarray, means: np.ndarray, scale: np.ndarray
) -> FamilySummary:
    """Compute the joint statistics of `members`, which must be sorted by peak.

    Args:
        directions: Decoder vectors, [members, sites, d_model].
        means: The model's mean activation in each bin of the label, [bins, sites, d_model].
        scale: The normalization scale of each output site, [sites].
    """
    tunings = [member.tuning for member in members]
    axis, in_field = tunings[0].axis, np.array([tuning.in_field for tuning in tunings])
    bin_shares = tunings[0].bin_widths / tunings[0].bin_widths.sum()
    is_gap = np.logical_not(in_field.any(0))
    gaps = list(np.argwhere(is_gap)) if axis.kind == "categorical" else find_runs(axis, is_gap)
    peaks, widths = [tuning.peak for tuning in tunings], [tuning.field_width for tuning in tunings]
    has_variation = axis.kind == "ordered" and len(members) >= 3 and len(set(peaks)) > 1 and len(set(widths)) > 1
    similarity = compute_cosines((directions / scale[:, None]).reshape(len(members), -1))

    nonempty = tunings[0].token_counts > 0
    weights = tunings[0].token_counts[nonempty]

    activations = np.array([tuning.mean[nonempty] for tuning in tunings])
    reconstruction = np.einsum("mb,msd->bsd", activations, directions, optimize=True)
    return FamilySummary(
        coverage=float(bin_shares[in_field.any(0)].sum()),
        transfer_coverage=float(bin_shares[in_field[[member.transfers for member in members]].any(0)].sum()),
        gaps=[*map(tunings[0].get_bounds, gaps)],
        gap_names=sorted(map(tunings[0].format_run, gaps)) if len(axis.names) else [*map(tunings[0].format_run, gaps)],
        active_at_once=sum(member.activation_rate for member in members),
        widening=float(stats.spearmanr(peaks, widths).statistic) if has_variation else float("nan"),
        ringing=measure_ringing(similarity) if axis.kind == "ordered" else None,
        rebuilt=compute_weighted_r2(means[nonempty], reconstruction, weights).tolist(),
        similarity=similarity,
    )
