"""The patching test: set a variable's representation to its mean at two other values, and compare the behaviour.

The two patches are scored on the same tokens, so damage that does not depend on the patched value cancels. The test
passes if the behaviour moves as the variable predicts, by more than under each control.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn import LanguageModel
from dictlearn.cli import ProgressBar
from dictlearn.stats.controls import find_worst_control
from dictlearn.stats.intervals import Estimate

from ..data.behaviours import Labels, Metric, Predictions, TokenSelector
from ..data.labelling import (
    LabelledSequence,
    batch_passages,
    build_token_mask,
    gather_labels,
    get_token_ids,
    pad_label,
    select_tokens,
)
from ..data.tasks import Shift, Task, where
from ..data.variables import Axis
from .effects import compute_metric, estimate_metric

MIN_DISTANCE_FRACTION = 0.01  # Of the predicted distance. Untuned features of the control models stay below it.

Passages = Iterable[LabelledSequence]
# From the true labels and the variable's target values, all [sequences, positions], to the intervention that patches
# the targets in. A token whose target is NaN is not patched.
Patcher = Callable[[Labels, np.ndarray], AbstractContextManager]


class PatchEvidence(NamedTuple):
    """The result of the patching test. A positive effect is in the predicted direction."""

    metric: str
    effect: Estimate  # The difference in the metric between the two patches.
    control: Estimate | None  # The same for the worst control. None if there is no control.
    confirmed: bool | None  # Whether `effect` exceeds 0 and `control`, beyond both intervals, and is not negligible.
    # With a `Shift`: the change of its reference label that has the same effect in the unedited model, and the change
    # that the two patches' values predict.
    distance: Estimate | None = None
    control_distance: Estimate | None = None
    predicted_distance: float | None = None


def _crop_passage(passage: LabelledSequence, select: TokenSelector) -> LabelledSequence | None:
    """Return `passage` up to the last token that `select` marks, or None if it marks none."""
    if not (length := np.flatnonzero(select_tokens(passage, select)).max(initial=-1) + 1):
        return None
    tokens = replace(passage.tokens, pieces=passage.tokens.pieces[:length], ids=passage.tokens.ids[:length])
    return LabelledSequence(tokens, {name: values[:length] for name, values in passage.labels.items()})


class PatchTest:
    """The base of the two kinds of prediction. A subclass sets the attributes, and scores the two patches."""

    metric: Metric
    has_prediction: bool

    def __init__(
        self, model: LanguageModel, passages: Passages, token_count: float, variable: Axis, select: TokenSelector
    ) -> None:
        """Keep the first `token_count` tokens of `passages`, each cut after the last token that `select` marks."""
        cropped = filter(None, (_crop_passage(passage, select) for passage in passages))
        kept = sorted(chain.from_iterable(batch_passages(cropped, token_count)), key=lambda kept: len(kept.tokens.ids))
        self.model, self.variable, self.batches = model, variable, [*batch_passages(kept, np.inf)]
        self.padded = [{name: pad_label(batch, name).numpy() for name in batch[0].labels} for batch in self.batches]

    def _compute_values(
        self, masks: Sequence[Tensor], contexts: Iterable[AbstractContextManager], answers: Sequence[Labels]
    ) -> np.ndarray:
        """Return the metric at the tokens of `masks` with each of the labels `answers`, [answers, tokens]."""
        parts, start = [], 0
        for batch, mask, context in zip(ProgressBar("Patching", self.batches, unit="batch"), masks, contexts):
            if not mask.any():
                continue
            with context:
                logits = self.model.run_with_cache(get_token_ids(batch), logits_at=mask).logits
            rows, start = slice(start, start + len(logits)), start + len(logits)
            batch_answers = ({name: values[rows] for name, values in answer.items()} for answer in answers)
            scores = [compute_metric(self.metric, Predictions(logits, labels, self.model)) for labels in batch_answers]
            parts.append(torch.stack(scores).float().cpu())
        return torch.cat(parts, 1).numpy()

    def measure_effect(self, patcher: Patcher) -> Estimate:
        raise NotImplementedError

    def compare_with_controls(self, patcher: Patcher, controls: Iterable[Patcher]) -> PatchEvidence:
        effect, control_effects = self.measure_effect(patcher), [*map(self.measure_effect, controls)]
        control = control_effects[find_worst_control(effect, control_effects)] if control_effects else None
        return PatchEvidence(self.metric.name, effect, control, control and effect.exceeds_control(control))


class ShiftTest(PatchTest):
    """Predicts the direction from the slope of the unedited model's metric on the reference label of `shift`."""

    def __init__(
        self, model: LanguageModel, passages: Passages, token_count: float, variable: Axis, metric: Metric, shift: Shift
    ) -> None:
        self.metric, self.shift, self.reach = metric, shift, abs(shift.rate) * shift.step
        super().__init__(model, passages, token_count, variable, partial(self._select_tokens, margin=self.reach))
        self.masks = [build_token_mask(batch, self._select_tokens) for batch in self.batches]
        self.has_prediction = any(mask.any() for mask in self.masks)
        if self.has_prediction:
            self.labels, self.slope = gather_labels(self.batches, self.masks), self._measure_slope()
            self.has_prediction = abs(self.slope.value) > self.slope.error

    def _select_tokens(self, labels: Labels, margin: float = 0) -> np.ndarray:
        shift, reference = self.shift, labels[self.shift.reference]
        is_in_range = (shift.low - margin <= reference) & (reference <= shift.high + margin)
        return is_in_range & shift.select(labels) if shift.select else is_in_range

    def _find_targets(self, labels: Labels, offset: float) -> np.ndarray:
        targets = labels[self.variable.label] + offset
        return where(self.shift.select(labels), targets) if self.shift.select else targets

    def _measure_slope(self) -> Estimate:
        masks = [build_token_mask(batch, partial(self._select_tokens, margin=self.reach)) for batch in self.batches]
        labels = gather_labels(self.batches, masks)
        (values,) = self._compute_values(masks, [nullcontext()] * len(masks), [labels])
        regressor = labels[self.shift.reference], np.zeros(len(values), int)
        return estimate_metric(self.metric._replace(get_regressor=lambda _: regressor), values, labels)

    def measure_effect(self, patcher: Patcher) -> Estimate:
        def score_patch(offset: float) -> np.ndarray:
            contexts = (patcher(labels, self._find_targets(labels, offset)) for labels in self.padded)
            return self._compute_values(self.masks, contexts, [self.labels])[0]

        differences = score_patch(self.shift.step) - score_patch(-self.shift.step)
        direction = np.sign(self.slope.value * self.shift.rate)
        return Estimate.from_samples(direction * differences, self.labels["source"].astype(int))

    def _convert_to_distance(self, effect: Estimate) -> Estimate:
        slope = abs(self.slope.value)
        distance = effect.value / slope
        return Estimate(distance, float(np.hypot(effect.error, distance * self.slope.error) / slope))

    def compare_with_controls(self, patcher: Patcher, controls: Iterable[Patcher]) -> PatchEvidence:
        evidence = super().compare_with_controls(patcher, controls)
        distance = self._convert_to_distance(evidence.effect)
        return evidence._replace(
            confirmed=evidence.confirmed and distance.value >= MIN_DISTANCE_FRACTION * 2 * self.reach,
            distance=distance,
            control_distance=evidence.control and self._convert_to_distance(evidence.control),
            predicted_distance=2 * self.reach,
        )


class AnswerTest(PatchTest):
    """Predicts that patching in a value favours the answer that the text has after that value."""

    def __init__(
        self, model: LanguageModel, passages: Passages, token_count: float, variable: Axis, loss: Metric
    ) -> None:
        super().__init__(model, passages, token_count, variable, loss.select)
        self.metric, batches = loss, self.batches
        latest_bins = [self._find_latest_bins(labels) for labels in self.padded]
        self.masks = [
            build_token_mask(batch, loss.select) & torch.from_numpy(bins < len(variable.edges))
            for batch, bins in zip(batches, latest_bins)
        ]
        labels = gather_labels(batches, self.masks)
        bins = np.concatenate([bins[mask.numpy()] for bins, mask in zip(latest_bins, self.masks)])
        self.sources, self.target_bins = labels["source"].astype(int), self._choose_target_bins(bins)
        donors = [self._find_donors(bins, targets[bins]) for targets in self.target_bins]
        self.answers = [{name: values[rows] for name, values in labels.items()} for rows in donors]
        self.has_prediction = len(np.unique(bins)) > 1 and self._answers_differ()

    def _find_latest_bins(self, labels: Labels) -> np.ndarray:
        """Return the bin of the last labelled token at or before each token, [sequences, positions]."""
        bins = self.variable.assign_bins(labels)
        positions = np.where(bins < len(self.variable.edges), np.arange(bins.shape[1]), 0)
        return np.take_along_axis(bins, np.maximum.accumulate(positions, 1), 1)

    def _choose_target_bins(self, bins: np.ndarray) -> np.ndarray:
        """Return each bin's target in the two patches, [2, bins + 1]. The last index stands for no patch."""
        present, first_rows = np.unique(bins, return_index=True)
        if self.variable.kind == "categorical":  # The order of the categories has no meaning.
            present = present[np.argsort(first_rows)]
        distance = max(1, len(present) // 4)
        targets = np.full((2, len(self.variable.edges) + 1), len(self.variable.edges))
        targets[:, present] = np.roll(present, distance), np.roll(present, -distance * (len(present) > 2))
        return targets

    @staticmethod
    def _find_donors(bins: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return, for each scored token, the index of one whose true bin is its target."""
        donors = np.zeros(len(bins), int)
        for target in np.unique(targets):
            donors[targets == target] = np.resize(np.flatnonzero(bins == target), (targets == target).sum())
        return donors

    def _answers_differ(self) -> bool:
        first, second = self._compute_values(self.masks, [nullcontext()] * len(self.masks), self.answers)
        return bool((first != second).any())

    def measure_effect(self, patcher: Patcher) -> Estimate:
        preferences = []
        for target_bins in self.target_bins:
            values = np.r_[self.variable.edges, np.nan][target_bins]
            contexts = (patcher(labels, values[self.variable.assign_bins(labels)]) for labels in self.padded)
            first_loss, second_loss = self._compute_values(self.masks, contexts, self.answers)
            preferences.append(second_loss - first_loss)
        return Estimate.from_samples((preferences[0] - preferences[1]) / 2, self.sources)


def create_patch_test(
    model: LanguageModel, passages: Passages, token_count: float, variable: Axis, task: Task
) -> PatchTest | None:
    """Return the test of `variable`, or None if its value predicts no change in the task's behaviour.

    Args:
        passages: Held-out text, in which the behaviour selects at least one token.
        token_count: The most tokens to run in each pass.
    """
    remaining = iter(passages)
    first = next(remaining)
    if variable.label not in first.labels:  # It is derived from the model's output, or from other batches.
        return None
    behaviour, shift = task.get_behaviour(variable.label), task.shifts.get(variable.label)
    arguments = model, chain([first], remaining), token_count, variable
    metric = behaviour.patch_metric or behaviour.loss
    test = ShiftTest(*arguments, metric, shift) if shift else AnswerTest(*arguments, behaviour.loss)
    return test if test.has_prediction else None


def describe_patch_effect(evidence: PatchEvidence, shift: Shift | None) -> str:
    """Return a predicate for "patching", such as "moves the break by 7.6 ± 1.2 of the 16 characters …"."""
    if shift and evidence.distance:
        control = f" (control {evidence.control_distance:z.1f})" if evidence.control_distance else ""
        predicted = f"of the {evidence.predicted_distance:g} {shift.unit} predicted"
        return f"moves {shift.subject} by {evidence.distance:z.1f} {predicted}{control}"
    control = f" (control {evidence.control:z.2f})" if evidence.control else ""
    return (
        f"favours the patched value's answer by {evidence.effect:z.2f} in {evidence.metric.replace('_', ' ')}{control}"
    )
