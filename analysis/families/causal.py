"""Causal evidence for a family from forward passes of the model: patching, ablation and steering."""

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
from ..stats.patching import PatchEvidence, PatchTest
from .definitions import Family
from .membership import Candidate
from .patchers import FeatureMeans, create_feature_patcher

INTERVENTION_PASS_COUNT = 4 + 2 * CONTROL_COUNT  # forward passes over the intervention text, for each family


class CausalEvidence(NamedTuple):
    """The effects of patching and ablating a family's members."""

    # The verdict of `patched`. Without it, whether `ablated` degrades `metric` more than `control`, beyond both
    # intervals. None if there is no set of matched non-members.
    confirmed: bool | None
    patched: PatchEvidence | None  # None if the variable predicts no change, or the family has `supports`
    ablated: InterventionEffect  # all members ablated
    control: InterventionEffect | None  # the worst of the ablated controls, which run only without `patched`
    control_frequency: float  # the controls' mean activation count, as a fraction of the members'
    metric: str
    baseline: dict[str, Estimate]  # the unmodified model's value of each metric
    strongest: str  # the member with the largest effect, as layer/feature
    strongest_ablated: InterventionEffect | None = None  # this and the next are measured only with `causal_tokens`
    strongest_steered: InterventionEffect | None = None  # with its peak activation added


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


def patch_family(
    test: PatchTest,
    family: Family,
    columns: FeatureColumns,
    groups: Sequence[list[int]],
    chunks: Iterable[FeatureChunk],
) -> PatchEvidence:
    """Run `test` on the first of `groups`, with the others as its controls. The means are measured on `chunks`."""
    patcher, *controls = (
        create_feature_patcher(test.model, columns, FeatureMeans.from_chunks(family, group, chunks)) for group in groups
    )
    return test.compare_with_controls(patcher, controls)


def measure_causal_effects(
    evaluator: InterventionEvaluator,
    patched: PatchEvidence | None,
    columns: FeatureColumns,
    members: Sequence[Candidate],
    family: Family,
    controls: Sequence[list[int]],
    counts: np.ndarray,
    edits_strongest: bool,
) -> CausalEvidence:
    """Ablate `members`, and return that evidence together with `patched`.

    Args:
        patched: The result of the patching test. If it is None, `controls` are ablated too, which gives the verdict.
        counts: The activation counts, [columns].
        edits_strongest: Whether also to ablate and steer the member with the largest effect.
    """
    top_member, member_columns = max(members, key=lambda member: member.effect), [member.column for member in members]
    strongest = columns.get_feature(top_member.column)
    features = Features(columns.get_dictionary(top_member.column), evaluator.model)
    token_ids = None
    if family.edits_labelled_only:  # The members may have another function on other tokens.
        labels = concatenate_labels([passage for batch in evaluator.batches for passage in batch])
        token_ids = np.unique(labels["token"][np.isfinite(labels[family.axis.label])]).astype(int).tolist()

    def measure_ablation(targets: Iterable[int]) -> InterventionEffect:
        return evaluator.measure_effect(features.ablate(map(columns.get_feature, targets), token_ids))

    ablated = measure_ablation(member_columns)
    metric = family.supports if family.supports and family.supports in ablated else evaluator.behaviour.loss.name

    def get_degradation(effect: InterventionEffect) -> Estimate:
        return -effect[metric] if metric == family.supports else effect[metric]

    confirmed, control = patched.confirmed if patched else None, None
    if not patched and (effects := [*map(measure_ablation, controls)]):
        control = effects[find_worst_control(get_degradation(ablated), map(get_degradation, effects))]
        confirmed = get_degradation(ablated).exceeds_control(get_degradation(control))
    frequency = sum(counts[group].sum() for group in controls) / max(1, len(controls)) / counts[member_columns].sum()
    evidence = CausalEvidence(
        confirmed, patched, ablated, control, float(frequency), metric, evaluator.baseline, str(strongest)
    )
    if not edits_strongest:
        return evidence
    return evidence._replace(
        strongest_ablated=measure_ablation([top_member.column]) if len(members) > 1 else ablated,
        strongest_steered=evaluator.measure_effect(features.steer({strongest: top_member.tuning.height}, token_ids)),
    )
