"""Validation of a graph by ablating its features, one at a time, in the real model."""

from collections.abc import Mapping, Set
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from tqdm import tqdm

from ..errors import UserError
from ..features.ids import Feature
from ..features.interventions import FeatureEdit, InterventionContext
from ..model.attention import record_attention
from ..model.sites import HookPoint
from .graph import Graph
from .nodes import Node, build_nodes
from .sources import FEATURE

ABLATED_FEATURES = 20
CONTROL_CANDIDATES = 5

PositionActivations = Mapping[int, Mapping[Feature, float]]  # The activations to set at each position.


class AblationCheck(NamedTuple):
    """The agreement of a graph's edges and influence with measured ablations."""

    features: int  # The number of ablated features, which are the most influential ones.
    edges: int  # The number of their edges into the next layer of nodes, so that no other feature lies between.
    correlation: float  # Between predicted and measured changes in the targets of those edges.
    slope: float  # The regression slope of measured on predicted changes.
    control_correlation: (
        float  # Between predicted changes and those that ablating a control causes in the same targets.
    )
    effect: float  # The mean absolute change in the first output.
    control_effect: float  # The same for the controls: other active features of the same layer and similar activation.
    rank_correlation: float  # Between influence and that absolute change, over features and controls.
    predicted: np.ndarray  # [edges]
    measured: np.ndarray


def sample_controls(
    graph: Graph, node_indices: list[int], rng: np.random.Generator, group_features: Set[Feature] = frozenset()
) -> list[Node]:
    """Sample one control feature of the same layer and similar activation for each of `node_indices`.

    A control is at its feature's position if another feature is active there.

    Args:
        group_features: If not empty, the controls form one group: they are distinct, and have none of these features.
    """
    sources = graph.replacement.sources
    active = sources.take(sources.kind == FEATURE)
    nodes, ablated = build_nodes(active), {graph.nodes[index] for index in node_indices}
    is_ablated = torch.tensor([node in ablated or node.feature in group_features for node in nodes])
    controls = []
    for index in node_indices:
        node, activation = graph.nodes[index], graph.activations[index - len(graph.outputs)]
        distance = (active.activation.cpu() / activation).log().abs().nan_to_num(1e3)
        distance += (
            1e3 * (active.position.cpu() != node.position) + 1e6 * (active.layer.cpu() != node.layer) + 1e9 * is_ablated
        )
        nearest = distance.argsort()[:CONTROL_CANDIDATES]
        chosen = int(rng.choice(nearest[distance[nearest] < distance.min() + 500].numpy()))
        if group_features:
            if is_ablated[chosen]:
                raise UserError(f"too few features are active outside the group for a control of {len(ablated)} nodes")
            is_ablated[chosen] = True
        controls.append(nodes[chosen])
    return controls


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
            edits = {feature: FeatureEdit(amount, adds=False) for feature, amount in amounts.items()}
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


def check_by_ablation(graph: Graph, feature_count: int = ABLATED_FEATURES) -> AblationCheck:
    """Ablate the `feature_count` most influential features and a control for each, and compare with `graph`."""
    is_feature = torch.tensor([node.kind == "feature" for node in graph.nodes])
    node_indices = (graph.influence * is_feature).topk(min(feature_count, int(is_feature.sum()))).indices.tolist()
    layers = torch.tensor([node.layer for node in graph.nodes[: len(graph.edges)]])
    is_output = torch.arange(len(layers)) < len(graph.outputs)
    influence = dict(zip(graph.nodes, graph.influence.tolist()))
    edges, effects = [], []
    for index, control in zip(
        tqdm(node_indices, "ablating", delay=2, leave=False),
        sample_controls(graph, node_indices, np.random.default_rng(0)),
    ):
        node = graph.nodes[index]
        later_layers = [layer for layer in graph.replacement.spec.feature_layers if layer > node.layer]
        is_next = layers == min(later_layers) if later_layers else is_output
        rows = (is_next & (graph.edges[:, index] != 0)).nonzero()[:, 0]
        measured_rows = torch.cat([torch.zeros(1).long(), rows[rows > 0]])
        with graph.use_model():
            ablated, controlled = (_measure_ablation(graph, source, measured_rows) for source in (node, control))
        edges.append(
            torch.stack([-graph.edges[measured_rows, index], ablated, controlled])[:, torch.isin(measured_rows, rows)]
        )
        effects += [(influence[node], abs(ablated[0])), (influence.get(control, 0.0), abs(controlled[0]))]
    predicted, measured, control_changes = torch.cat(edges, 1).double().numpy()
    influences, effect_sizes = np.array(effects).T
    return AblationCheck(
        features=len(node_indices),
        edges=len(predicted),
        correlation=float(np.corrcoef(predicted, measured)[0, 1]),
        slope=float(predicted @ measured / (predicted @ predicted)),
        control_correlation=float(np.corrcoef(predicted, control_changes)[0, 1]),
        effect=float(effect_sizes[::2].mean()),
        control_effect=float(effect_sizes[1::2].mean()),
        rank_correlation=float(stats.spearmanr(influences, effect_sizes).statistic),
        predicted=predicted,
        measured=measured,
    )
