"""Rank attention heads by a label's share of their output or by their effect on a behaviour, and mean-ablate them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn.cli import ProgressBar
from dictlearn.stats.controls import sample_control_groups
from dictlearn.toolkit import AttentionDecomposition, Head, HookPoint, Intervention

from ..data.activation_store import ActivationStore
from ..data.behaviours import Behaviour, Predictions
from ..data.labelling import LabelledSequence, build_token_mask, gather_labels, get_token_ids
from ..stats.effects import InterventionEffect, InterventionEvaluator, compute_metric
from ..stats.regression import DesignMatrix, RegressionTerms


def build_contrasts(terms: RegressionTerms, split: ActivationStore) -> tuple[np.ndarray, list[Tensor]]:
    """Return the rows at which `terms.variable` is defined, and one contrast matrix per confound.

    Each is orthonormal, [rows, rank], and spans the part of the variable that the confound leaves unexplained.
    """
    chunk, variable = split.to_chunk(), terms.variable
    design = DesignMatrix(terms, [chunk])
    centred = design.build_centred_indicators(chunk.filter_by_label(variable.label))
    patterns = [
        torch.from_numpy(centred @ design.compute_unique_basis(variable, [confound])).float()
        for confound in terms.confounds
    ]
    return split.find_rows(variable.label), patterns


def compute_label_variance(mixed: Tensor, w_o: Tensor, patterns: Sequence[Tensor]) -> Tensor:
    """Return each head's output variance that the label explains, minus the expected value for noise, [heads].

    The result is the minimum over confounds.

    Args:
        mixed: Input of the output projection, [tokens, heads * d_head].
        w_o: Output projection, [heads, d_head, d_model].
        patterns: One matrix per confound from `build_contrasts`, [tokens, rank].
    """
    mixed, metric = mixed - mixed.mean(0), w_o @ w_o.mT

    def compute_variance(rows: Tensor) -> Tensor:
        by_head = rows.unflatten(1, w_o.shape[:2]).transpose(0, 1)
        return (by_head @ metric * by_head).sum((1, 2)) / len(mixed)

    noise = compute_variance(mixed) / len(mixed)
    return torch.stack([compute_variance(pattern.T @ mixed) - noise * pattern.shape[1] for pattern in patterns]).amin(0)


def score_heads(blocks: Sequence[AttentionDecomposition], terms: RegressionTerms, split: ActivationStore) -> np.ndarray:
    """Return `compute_label_variance` as a fraction of the residual stream's variance after each block, [layers,
    heads].
    """
    rows, patterns = build_contrasts(terms, split)
    scores = []
    for block in ProgressBar("Scoring heads", blocks, unit="block"):
        mixed = split.get_activations(block.mixed_site, rows)
        variance = compute_label_variance(mixed * block.compute_output_scale(mixed), block.w_o, patterns)
        scores.append(variance / split.get_activations(HookPoint(block.layer), rows).var(0).sum())
    return torch.stack(scores).numpy()


def attribute_behaviour(
    blocks: Sequence[AttentionDecomposition], behaviour: Behaviour, split: ActivationStore
) -> np.ndarray:
    """Return the first-order change in the behaviour's loss from mean-ablating each head, [layers, heads]."""
    model, sites = blocks[0].model, [block.mixed_site for block in blocks]
    means = torch.stack([split.get_activations(site, split.find_rows("token")).mean(0) for site in sites])

    def attribute_batch(batch: list[LabelledSequence]) -> tuple[Tensor, int]:
        """Return the change summed over the scored tokens, [layers, heads * d_head], and their count."""
        ids, mask = get_token_ids(batch), build_token_mask(batch, behaviour.select)
        labels, forward = gather_labels([batch], [mask]), model.run_with_cache(ids, sites)
        gradients = model.compute_gradients(
            ids, sites, mask, lambda logits: compute_metric(behaviour.loss, Predictions(logits, labels, model)).sum()
        )
        mixed = forward.stack_activations(sites)
        return (gradients[forward.token_mask] * (means.to(mixed) - mixed)).sum(0).cpu(), int(mask.sum())

    batches = ProgressBar("Attributing to heads", split.select_intervention_batches(behaviour), unit="batch")
    changes, token_counts = zip(*map(attribute_batch, batches))
    return (torch.stack(changes).sum(0).unflatten(1, (blocks[0].head_count, -1)).sum(2) / sum(token_counts)).numpy()


def select_top_heads(scores: np.ndarray, count: int) -> list[Head]:
    """Return the `count` heads with the highest `scores`, [layers, heads], in descending order."""
    return [Head(*divmod(int(index), scores.shape[1])) for index in np.argsort(-scores, None)[:count]]


def sample_control_heads(reference: Sequence[Head], head_count: int) -> list[list[Head]]:
    """Sample sets with one other head of the same block for each of `reference`. A block has `head_count` heads."""
    order = np.random.default_rng(0).permutation(head_count).tolist()
    return sample_control_groups(
        [[Head(layer, h) for h in order if (layer, h) not in reference] for layer, _ in reference]
    )


class HeadAblation(NamedTuple):
    """The effect of mean-ablating a set of heads, and of mean-ablating random control sets."""

    heads: list[str]
    change: InterventionEffect
    controls: dict[str, InterventionEffect]  # empty if `heads` has more than half of a block's heads
    # Whether the loss increases more than in every control, beyond the confidence intervals. None without a control.
    confirmed: bool | None


def ablate_heads(
    evaluator: InterventionEvaluator,
    blocks: Sequence[AttentionDecomposition],
    heads: Sequence[Head],
    split: ActivationStore,
) -> HeadAblation:
    """Replace the outputs of `heads` by their means over `split` at every unmasked token, and run the controls."""
    rows = split.find_rows("token")

    def compute_delta(means: Tensor, mask: Tensor, mixed: Tensor) -> Tensor:
        return (means.to(mixed) - mixed) * mask.to(mixed)

    def measure_ablation(head_set: Sequence[Head]) -> InterventionEffect:
        edits = {}
        for layer in {head.layer for head in head_set}:
            block = blocks[layer]
            means = split.get_activations(block.mixed_site, rows).mean(0)
            mask = torch.zeros_like(means)
            for head in head_set:
                if head.layer == layer:
                    block.select_head(mask, head.head).fill_(1)
            edits[block.mixed_site] = partial(compute_delta, means, mask)
        return evaluator.measure_effect(evaluator.model.apply_intervention(Intervention(edits, range(len(blocks)))))

    controls = map(sorted, sample_control_heads(heads, blocks[0].head_count))
    effect = measure_ablation(heads)
    control_effects = {" ".join(map(str, control)): measure_ablation(control) for control in controls}
    confirmed = all(effect.loss.exceeds_control(control.loss) for control in control_effects.values())
    return HeadAblation([*map(str, heads)], effect, control_effects, confirmed if control_effects else None)
