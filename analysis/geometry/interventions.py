"""Causal tests of a manifold: subspace ablation, and activation patching along the curve."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn import LanguageModel, UserError
from dictlearn.cli import ProgressBar
from dictlearn.stats.controls import CONTROL_COUNT, find_worst_control
from dictlearn.stats.intervals import Estimate
from dictlearn.toolkit import HookPoint, Intervention

from ..data.activation_store import ActivationStore
from ..data.behaviours import Behaviour, Labels, Predictions
from ..data.labelling import select_tokens
from ..data.tasks import where
from ..data.variables import Axis
from ..stats.effects import InterventionEffect, InterventionEvaluator, compute_metric, run_prompts
from ..stats.means import compute_principal_components
from ..stats.patching import Patcher, PatchEvidence, create_patch_test
from ..stats.readout import quantize_labels

PROMPT_COUNT, PATCHED_TOKENS, SHIFT_TOKENS = 16, 2, 2048
TARGETS, MAX_UNORDERED_TARGETS = 8, 12


def sample_random_subspace(rank: int, d_model: int, seed: int = 0) -> np.ndarray:
    """Return a random orthonormal basis, [rank, d_model]."""
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((d_model, rank)))[0].T


class SubspaceAblation(NamedTuple):
    """The effect of ablating a curve's principal subspace, and the worst of several random subspaces of equal rank."""

    rank: int
    subspace: InterventionEffect
    random: InterventionEffect

    @property
    def confirmed(self) -> bool:
        """Whether the behaviour's loss rises more than in the control, beyond the confidence intervals."""
        return self.subspace.loss.exceeds_control(self.random.loss)


def ablate_subspace(
    evaluator: InterventionEvaluator, site: HookPoint, means: np.ndarray, centre: np.ndarray, rank: int
) -> SubspaceAblation:
    """Set the activations at `site` to `centre` within the curve's first `rank` principal components.

    The control does the same within a random subspace.

    Args:
        means: The curve's mean activations, [values, d_model].
        centre: The replacement activation, [d_model].
    """
    centre_tensor = torch.tensor(centre, dtype=torch.float32, device=evaluator.model.device)

    def measure_ablation(directions: np.ndarray) -> InterventionEffect:
        basis = centre_tensor.new_tensor(directions)

        def compute_delta(x: Tensor) -> Tensor:
            return (centre_tensor - x) @ basis.T @ basis

        return evaluator.measure_effect(
            evaluator.model.apply_intervention(Intervention({site: compute_delta}, [site.layer]))
        )

    basis = compute_principal_components(means)[:rank]
    effect = measure_ablation(basis)
    controls = [
        measure_ablation(sample_random_subspace(len(basis), len(centre), seed)) for seed in range(CONTROL_COUNT)
    ]
    return SubspaceAblation(len(basis), effect, controls[find_worst_control(effect.loss, (c.loss for c in controls))])


def create_residual_patcher(
    model: LanguageModel, site: HookPoint, variable: Axis, values: np.ndarray, means: np.ndarray
) -> Patcher:
    """Return a patcher that adds μ[target] − μ[true] at `site`, where μ is the row of `means` of the nearest value."""
    table = torch.as_tensor(means, dtype=torch.float32)

    def get_nearest_means(labels: np.ndarray) -> Tensor:
        return table[np.abs(values - np.nan_to_num(labels)[..., None]).argmin(-1)]

    def patch_residual(labels: Labels, targets: np.ndarray) -> AbstractContextManager:
        delta = get_nearest_means(targets) - get_nearest_means(quantize_labels(variable, labels[variable.label]))
        delta[np.isnan(targets)] = 0
        return model.apply_intervention(Intervention({site: lambda x: delta.to(x)}, [site.layer]))

    return patch_residual


def create_subspace_patchers(
    model: LanguageModel, site: HookPoint, variable: Axis, values: np.ndarray, means: np.ndarray
) -> dict[str, Patcher]:
    """Return patchers of the whole mean, of its principal subspace, and of that rotated into a random subspace."""
    basis = compute_principal_components(means)[: variable.rank]
    # A singular vector's sign depends on the order of the values, so it is fixed before the control is built from it.
    basis *= np.sign(np.take_along_axis(basis, np.abs(basis).argmax(1)[:, None], 1))
    coordinates = (means - means.mean(0)) @ basis.T
    tables = {
        "whole": means,
        "subspace": coordinates @ basis,
        "random": coordinates @ sample_random_subspace(*basis.shape),
    }
    return {name: create_residual_patcher(model, site, variable, values, table) for name, table in tables.items()}


def patch_subspace(
    model: LanguageModel, site: HookPoint, variable: Axis, split: ActivationStore, values: np.ndarray, means: np.ndarray
) -> PatchEvidence | None:
    """Run the families' patching test on the curve's principal subspace, if the variable has a `Shift`.

    For other variables, `patch_means` measures whether a patch favours its value's answer.
    """
    if variable.label not in variable.task.shifts:
        return None
    patchers = create_subspace_patchers(model, site, variable, values, means)
    test = create_patch_test(model, split.documents, SHIFT_TOKENS, variable, variable.task)
    return test.compare_with_controls(patchers["subspace"], [patchers["random"]]) if test else None


class PatchingResult(NamedTuple):
    """The change in a behaviour's metric when prompts are patched to each target value of a variable."""

    original: float | None  # The mean value of the unpatched prompts, for an ordered variable.
    targets: np.ndarray
    whole: list[Estimate]
    subspace: list[Estimate]
    random: list[Estimate]  # control: the subspace patch rotated into a random subspace
    metric: str
    # For each kind of patch, the rate at which the target's answer has the lowest loss of all the targets' answers.
    # Chance is 1 / len(targets). It is empty if the behaviour has a `patch_metric`.
    accuracy: dict[str, Estimate]


class PatchSites(NamedTuple):
    """Labelled rows of a split, each with the first row at or after it whose prediction the behaviour scores."""

    rows: np.ndarray
    scored_rows: np.ndarray

    @property
    def gaps(self) -> np.ndarray:
        return self.scored_rows - self.rows

    def select(self, index: np.ndarray) -> "PatchSites":
        return PatchSites(self.rows[index], self.scored_rows[index])


def _snap_labels(variable: Axis, split: ActivationStore, values: np.ndarray) -> np.ndarray:
    """Return each row's label as one of `values`, [rows], or NaN if the row has none of them."""
    labels = quantize_labels(variable, split.labels[variable.label])
    if variable.kind != "ordered":
        return where(np.isin(labels, values), labels)
    nearest = values[np.searchsorted((values[1:] + values[:-1]) / 2, labels)]
    return where((values[0] <= labels) & (labels <= values[-1]), nearest)


def _find_patch_sites(behaviour: Behaviour, split: ActivationStore, labels: np.ndarray) -> PatchSites:
    is_scored = np.concatenate([select_tokens(document, behaviour.select) for document in split.documents])
    scored_rows = np.flatnonzero(is_scored & np.isfinite(split.labels["token"]))
    rows = np.flatnonzero(np.isfinite(labels[: scored_rows.max(initial=-1) + 1]))
    sites = PatchSites(rows, scored_rows[np.searchsorted(scored_rows, rows)])
    return sites.select(split.document[sites.rows] == split.document[sites.scored_rows])


def _select_prompts(variable: Axis, split: ActivationStore, labels: np.ndarray, sites: PatchSites) -> PatchSites:
    """Select at most one site per document, preferring scored tokens and short prompts.

    Values near the median are preferred for an ordered variable, and sites near their scored token for other kinds.
    """
    sites = sites.select(sites.gaps == 0) if (sites.gaps == 0).sum() >= PROMPT_COUNT else sites
    cost = sites.gaps
    if variable.kind == "ordered":
        cost = np.abs(labels[sites.rows] - np.nanmedian(labels)) / np.nanstd(labels)
    sites = sites.select(np.argsort(cost + split.labels["position"][sites.rows] / 100, kind="stable"))
    return sites.select(np.sort(np.unique(split.document[sites.rows], return_index=True)[1])[:PROMPT_COUNT])


def _select_targets(variable: Axis, site_labels: np.ndarray) -> np.ndarray:
    """Return evenly spaced values of an ordered variable, and otherwise the values that occur first in the text."""
    values, first_indices = np.unique(site_labels, return_index=True)
    if variable.kind == "ordered":
        return values[np.unique(np.linspace(0, len(values) - 1, TARGETS).round().astype(int))]
    return np.sort(values[np.argsort(first_indices)[:MAX_UNORDERED_TARGETS]])


def _get_donor_labels(split: ActivationStore, donors: PatchSites, count: int) -> Labels:
    """Return the labels of `count` scored tokens, from the `donors` that are nearest to theirs."""
    rows = np.resize(donors.scored_rows[donors.gaps == donors.gaps.min()], count)
    return {name: values[rows] for name, values in split.labels.items()}


def patch_means(
    model: LanguageModel, site: HookPoint, variable: Axis, split: ActivationStore, values: np.ndarray, means: np.ndarray
) -> PatchingResult:
    """Replace a labelled token's activation a by a − μ[true] + μ[target], and score the behaviour's next prediction.

    The metric gets the labels of prompts whose true value is the target, so a loss is that of the target's answer. If
    an ordered variable is patched at the scored token, the preceding token is shifted by the same amount, so that the
    two stay consistent. Otherwise every token of the prompt that has the same value is patched.

    Args:
        values: Label values, [values].
        means: The mean activation μ at each value, [values, d_model].
    """
    behaviour, labels = variable.task.get_behaviour(variable.label), _snap_labels(variable, split, values)
    sites, metric = _find_patch_sites(behaviour, split, labels), behaviour.patch_metric or behaviour.loss
    if not len(sites.rows):
        raise UserError(
            f"the behaviour {behaviour.name!r} selects no token at or after one with the label {variable.label!r}, so "
            "the variable cannot affect it; check its `select`"
        )
    prompts, targets = _select_prompts(variable, split, labels, sites), _select_targets(variable, labels[sites.rows])
    donors = [
        _get_donor_labels(split, sites.select(labels[sites.rows] == target), len(prompts.rows)) for target in targets
    ]
    documents, source = split.document[prompts.rows], split.labels["source"][prompts.rows].astype(int)
    starts = split.starts[documents]
    ids = [
        split.documents[index].tokens.ids[: last + 1] for index, last in zip(documents, prompts.scored_rows - starts)
    ]

    true_values = np.full((len(ids), max(map(len, ids))), np.nan)  # NaN at the tokens that are not patched.
    for prompt_values, start, row, scored_row in zip(true_values, starts, *prompts):
        rows = start + np.flatnonzero(np.isfinite(labels[start : row + 1]))
        is_local = variable.kind == "ordered" and row == scored_row
        rows = rows[rows > row - PATCHED_TOKENS if is_local else labels[rows] == labels[row]]
        prompt_values[rows - start] = labels[rows]
    offsets = true_values - labels[prompts.rows, None]

    def score_prompts(context: AbstractContextManager) -> np.ndarray:
        """Return the metric with each target's labels, [targets, prompts]."""
        with context:
            logits = run_prompts(model, ids).logits
        return (
            torch.stack([compute_metric(metric, Predictions(logits, donor, model)) for donor in donors]).cpu().numpy()
        )

    clean, changes, accuracy = score_prompts(nullcontext()), {}, {}
    for name, patcher in create_subspace_patchers(model, site, variable, values, means).items():
        progress = ProgressBar(f"Patching {variable.title} ({name})", targets, unit="value")
        scores = np.array(
            [score_prompts(patcher({variable.label: true_values}, offsets + value)) for value in progress]
        )
        changes[name] = [Estimate.from_samples(change, source) for change in scores.diagonal().T - clean]
        if not behaviour.patch_metric:
            is_best = scores == scores.min(1, keepdims=True)  # Tied answers share the credit.
            accuracy[name] = Estimate.from_samples((is_best / is_best.sum(1, keepdims=True)).diagonal().mean(1), source)
    original = float(labels[prompts.rows].mean()) if variable.kind == "ordered" else None
    return PatchingResult(original, targets, **changes, metric=metric.name, accuracy=accuracy)
