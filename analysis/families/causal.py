"""Causal evidence for a family from forward passes of the model: gradients, ablation and steering."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dictlearn import Features
from dictlearn.features.columns import FeatureColumns
from dictlearn.stats.controls import CONTROL_COUNT, POOL_SIZE, find_worst_control, sample_control_groups
from dictlearn.stats.intervals import Estimate

from ..data.chunks import FeatureChunk
from ..data.labelling import concatenate_labels
from ..stats.effects import InterventionEffect, InterventionEvaluator
from .definitions import Family
from .membership import Candidate

INTERVENTION_PASS_COUNT = 3 + CONTROL_COUNT  # forward passes over the intervention text, per family and dictionary


class CausalEvidence(NamedTuple):
    """The effects of ablating and steering a family's members."""

    ablated: InterventionEffect  # all members ablated
    control: InterventionEffect | None  # the worst of the sets of matched non-members; None if there is no such set
    control_frequency: float  # their activation count, as a fraction of the members'
    strongest: str  # the member with the largest effect, as layer/feature
    strongest_ablated: InterventionEffect
    strongest_steered: InterventionEffect  # with its peak activation added
    # Whether `ablated` degrades the metric more than `control`, beyond both intervals. None without a control.
    confirmed: bool | None
    metric: str  # the name of that metric
    baseline: dict[str, Estimate]  # the unmodified model's value of each metric


def count_activations(chunks: Iterable[FeatureChunk], label: str, column_count: int) -> np.ndarray:
    """Count the nonzero activations of each column on the tokens that have `label`. Return [column_count]."""
    return sum(
        (np.bincount(chunk.filter_by_label(label).acts.indices, minlength=column_count) for chunk in chunks),
        np.zeros(column_count),
    )


def sample_frequency_matched_controls(
    members: Sequence[int], excluded: Iterable[int], counts: np.ndarray, columns: FeatureColumns
) -> list[list[int]]:
    """Sample sets with one control for each member, from the same layer and with a similar activation count.

    Args:
        members: Column indices of the members, which are not eligible as controls.
        excluded: Column indices of other features that are not eligible.
        counts: Activation counts, [columns].
    """
    candidates, ineligible = [], [*excluded, *members]
    for member in sorted(members):  # The order of peaks depends on a cycle's origin.
        eligible = np.setdiff1d(columns.get_layer_columns(member), ineligible)
        distance = np.abs(np.log1p(counts[eligible]) - np.log1p(counts[member]))
        candidates.append(eligible[np.argsort(distance, kind="stable")[: len(members) + POOL_SIZE]].tolist())
    return sample_control_groups(candidates)


def measure_causal_effects(
    evaluator: InterventionEvaluator,
    columns: FeatureColumns,
    members: Sequence[Candidate],
    controls: Sequence[list[int]],
    counts: np.ndarray,
    family: Family,
) -> CausalEvidence:
    """Ablate `members` and `controls`, then ablate and steer the member with the largest effect.

    `family.edits_labelled_only` restricts the edits, for members that may have another function on other tokens.
    `counts` has the activation counts, [columns].
    """
    top_member = max(members, key=lambda member: member.effect)
    strongest = columns.get_feature(top_member.column)
    features = Features(columns.get_dictionary(top_member.column), evaluator.model)
    token_ids = None
    if family.edits_labelled_only:
        labels = concatenate_labels([passage for batch in evaluator.batches for passage in batch])
        token_ids = np.unique(labels["token"][np.isfinite(labels[family.axis.label])]).astype(int).tolist()

    def measure_ablation(targets: Iterable[int]) -> InterventionEffect:
        return evaluator.measure_effect(features.ablate(map(columns.get_feature, targets), token_ids))

    member_columns = [member.column for member in members]
    ablated = measure_ablation(member_columns)
    metric = family.supports if family.supports and family.supports in ablated else evaluator.behaviour.loss.name

    def get_degradation(effect: InterventionEffect) -> Estimate:
        return -effect[metric] if metric == family.supports else effect[metric]

    control, control_columns = None, []
    if effects := [*map(measure_ablation, controls)]:
        worst = find_worst_control(get_degradation(ablated), map(get_degradation, effects))
        control, control_columns = effects[worst], controls[worst]
    return CausalEvidence(
        ablated=ablated,
        control=control,
        control_frequency=float(counts[control_columns].sum() / counts[member_columns].sum()),
        strongest=str(strongest),
        strongest_ablated=measure_ablation([top_member.column]) if len(members) > 1 else ablated,
        strongest_steered=evaluator.measure_effect(features.steer({strongest: top_member.tuning.height}, token_ids)),
        confirmed=get_degradation(ablated).exceeds_control(get_degradation(control)) if control else None,
        metric=metric,
        baseline=evaluator.baseline,
    )
