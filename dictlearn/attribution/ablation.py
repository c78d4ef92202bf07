"""Validation of a graph by ablating its features, one at a time, in the real model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..errors import UserError
from ..features.ids import Feature
from ..features.interventions import FeatureEdit, InterventionContext
from ..model.attention import record_attention
from ..model.sites import HookPoint
from ..progress import ProgressBar
from ..stats.controls import sample_control_group
from .graph import Graph
from .nodes import Node, build_nodes
from .sources import FEATURE

ABLATED_FEATURES = 20
MAX_ACTIVATION_RATIO = 3.0  # A much weaker control has a smaller effect, whatever the feature means.

PositionActivations = Mapping[int, Mapping[Feature, float]]  # The activations to set at each position.


class AblationCheck(NamedTuple):
    """The agreement of a graph's edges and influence with measured ablations.

    Compare a `control_` field only with its `matched_` field. Both are NaN if no feature has a matched control.
    """

    features: int  # The number of ablated features, which are the most influential ones.
    edges: int  # The number of their edges into the next layer of nodes, so that no other feature lies between.
    correlation: float  # Between predicted and measured changes in the targets of those edges.
    slope: float  # The regression slope of measured on predicted changes.
    effect: float  # The mean absolute change in the first output.
    matched_features: int  # The number of ablated features that have a matched control.
    matched_correlation: float  # `correlation`, over those features alone.
    control_correlation: float  # Between their predicted changes and those that their controls cause.
    matched_effect: float  # `effect`, over those features alone.
    control_effect: float  # The same for their controls.
    rank_correlation: float  # Between influence and that absolute change, over features and controls.
    predicted: np.ndarray  # [edges]
    measured: np.ndarray


def find_control_candidates(
    graph: Graph, node_indices: Sequence[int], excluded: Set[Feature] = frozenset()
) -> list[list[Node]]:
    """Return the matched controls of each of `node_indices`, nearest in activation first. A list may be empty.

    A matched control is an active feature of the same layer and position, within `MAX_ACTIVATION_RATIO` of the node's
    activation. It is neither one of `node_indices` nor a feature in `excluded`.
    """
    sources = graph.replacement.sources
    active = sources.take(sources.kind == FEATURE)
    ablated, by_location = {graph.nodes[index] for index in node_indices}, defaultdict(list)
    for node, activation in zip(build_nodes(active), active.activation.tolist()):
        if node not in ablated and node.feature not in excluded:
            by_location[node.layer, node.position].append((node, activation))
    candidates = []
    for index in node_indices:
        node, expected = graph.nodes[index], float(graph.activations[index - len(graph.outputs)])
        ratios = {
            other: max(activation / expected, expected / activation)
            for other, activation in by_location[node.layer, node.position]
            if activation * expected > 0
        }
        candidates.append(
            [other for other in sorted(ratios, key=ratios.__getitem__) if ratios[other] <= MAX_ACTIVATION_RATIO]
        )
    return candidates


class InterventionResult(NamedTuple):
    changes: Tensor  # [rows]: the change in each target's value.
    logits: Tensor  # [vocabulary], at the last position.


def measure_intervention(graph: Graph, activations: PositionActivations, rows: Tensor) -> InterventionResult:
    """Set `activations` in the real model, and measure the targets in `rows`, ascending row indices of `edges`."""
    replacement, batches = graph.replacement, list(graph.iterate_targets(rows))
    if graph.model.interventions.active:
        raise UserError("a graph describes the unchanged model; test it outside the intervention")
    sites = [*replacement.spec.reads, HookPoint(replacement.layers[-1])]
    is_last = torch.arange(len(replacement.ids))[None] == len(replacement.ids) - 1
    with ExitStack() as stack:
        for position, amounts in activations.items():
            edits = {feature: FeatureEdit(torch.tensor(amount), adds=False) for feature, amount in amounts.items()}
            stack.enter_context(InterventionContext(graph.model, replacement.dictionary, edits, [position], None))
        blocks = [attention.heads for attention in replacement.attention[-1:]]
        # This has the same rounding as the graph's own pass.
        forward, _ = record_attention(blocks, [replacement.ids], sites, is_last)
    acts = {site: value[0] for site, value in forward.acts.items()}
    changes = torch.zeros(len(graph.edges))
    for batch_rows, targets in batches:
        changes[batch_rows] = replacement.compute_values(targets, acts).cpu() - graph.values[batch_rows]
    return InterventionResult(changes[rows], forward.logits[0])


def _measure_ablation(graph: Graph, node: Node, rows: Tensor) -> Tensor:
    return measure_intervention(graph, {node.position: {Feature(node.layer, node.index): 0.0}}, rows).changes


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or NaN if either sample is empty or constant."""
    return float(np.corrcoef(first, second)[0, 1]) if len(first) and np.ptp(first) and np.ptp(second) else np.nan


def check_by_ablation(graph: Graph, feature_count: int = ABLATED_FEATURES) -> AblationCheck:
    """Ablate the `feature_count` most influential features and their matched controls, and compare with `graph`."""
    graph.require_unchanged_weights()
    is_feature = torch.tensor([node.kind == "feature" for node in graph.nodes])
    if not is_feature.any():
        raise UserError("the graph has no features to ablate; expected a prompt on which a feature is active")
    ranking = graph.influence.masked_fill(~is_feature, -1)
    node_indices = ranking.topk(min(feature_count, int(is_feature.sum()))).indices.tolist()
    layers = torch.tensor([node.layer for node in graph.nodes[: len(graph.edges)]])
    is_output = torch.arange(len(layers)) < len(graph.outputs)
    influence, rng = dict(zip(graph.nodes, graph.influence.tolist())), np.random.default_rng(0)
    edges, effects, influences = [], [], []  # A control's entries are NaN where there is no matched control.
    for index, candidates in zip(
        ProgressBar("Ablating features", node_indices, unit="feature"), find_control_candidates(graph, node_indices)
    ):
        node, controls = graph.nodes[index], sample_control_group([candidates], rng)
        later_layers = [layer for layer in graph.replacement.spec.feature_layers if layer > node.layer]
        is_next = layers == min(later_layers) if later_layers else is_output
        rows = (is_next & (graph.edges[:, index] != 0)).nonzero()[:, 0]
        measured_rows = torch.cat([torch.zeros(1).long(), rows[rows > 0]])
        with graph.use_model():
            ablated = _measure_ablation(graph, node, measured_rows)
            controlled = _measure_ablation(graph, controls[0], measured_rows) if controls else ablated * np.nan
        edges.append(
            torch.stack([-graph.edges[measured_rows, index], ablated, controlled])[:, torch.isin(measured_rows, rows)]
        )
        effects.append([abs(float(ablated[0])), abs(float(controlled[0]))])
        influences.append([influence[node], influence.get(controls[0], 0.0) if controls else np.nan])
    predicted, measured, control_changes = torch.cat(edges, 1).double().numpy()
    effect_sizes, is_matched_edge = np.array(effects), ~np.isnan(control_changes)
    is_measured = ~np.isnan(effect_sizes)
    matched_effects = effect_sizes[is_measured[:, 1]]
    matched_effect, control_effect = matched_effects.mean(0) if len(matched_effects) else (np.nan, np.nan)
    return AblationCheck(
        features=len(node_indices),
        edges=len(predicted),
        correlation=_compute_correlation(predicted, measured),
        slope=float(predicted @ measured / (predicted @ predicted)),
        effect=float(effect_sizes[:, 0].mean()),
        matched_features=len(matched_effects),
        matched_correlation=_compute_correlation(predicted[is_matched_edge], measured[is_matched_edge]),
        control_correlation=_compute_correlation(predicted[is_matched_edge], control_changes[is_matched_edge]),
        matched_effect=float(matched_effect),
        control_effect=float(control_effect),
        rank_correlation=float(stats.spearmanr(np.array(influences)[is_measured], effect_sizes[is_measured]).statistic),
        predicted=predicted,
        measured=measured,
    )
