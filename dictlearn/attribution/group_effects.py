"""The effect of ablating or patching a group of a graph's features in the real model, beside matched controls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import UserError
from ..features.ids import Feature
from .ablation import PositionActivations, measure_intervention, sample_controls
from .graph import Graph
from .nodes import Node, build_nodes

CONTROL_COUNT = 10


class GroupEffect(NamedTuple):
    """The change that an intervention on one group causes in the first output, and in the other groups."""

    group: str
    baseline: float  # The first output's value in the unmodified model. For a token, its logit minus the mean logit.
    effect: float  # The change in that value.
    control_effects: np.ndarray  # [controls]: the change when other features take the members' role.
    probabilities: tuple[float, float] | None  # The output token's, before and after. None for a feature output.
    group_effects: dict[str, float]  # The change in the summed values of each other group's features.
    group_control_effects: dict[str, np.ndarray]  # [controls] each.

    def __repr__(self) -> str:
        controls = self.control_effects
        probabilities = "; probability {:.3g} to {:.3g}".format(*self.probabilities) if self.probabilities else ""
        return (
            f"GroupEffect({self.group!r} changes the output by {self.effect:+.3g} from {self.baseline:.3g}"
            f"{probabilities}; {len(controls)} controls: mean {controls.mean():+.3g}, "
            f"range {controls.min():+.3g} to {controls.max():+.3g})"
        )


def _get_feature(node: Node) -> Feature:
    return Feature(node.layer, node.index)


def _require_model(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise UserError(
            f"an intervention needs a graph with its model, got a {type(graph).__name__}; "
            "use features.attribute or features.load_graph"
        )


def _get_feature_members(graph: Graph, name: str) -> Sequence[Node]:
    members = graph.get_group(name)
    if others := [node for node in members if not node.feature]:
        raise UserError(f"the group {name!r} contains the {others[0]}; only features can be ablated or patched")
    return members


def _sample_control_group(
    graph: Graph, members: Sequence[Node], excluded: Sequence[Node], rng: np.random.Generator
) -> list[Node]:
    """Return a distinct control for each of `members`. None is a node of a feature in `excluded`."""
    return sample_controls(graph, [*map(graph.get_node_index, members)], rng, set(map(_get_feature, excluded)))


def _measure_group(
    graph: Graph,
    name: str,
    activations: PositionActivations,
    sample_control: Callable[[np.random.Generator], PositionActivations],
    control_count: int,
    seed: int,
) -> GroupEffect:
    """Set `activations` in the real model, then each of `control_count` results of `sample_control`."""
    if control_count < 1:
        raise UserError(f"control_count is {control_count}; expected at least 1")
    rng = np.random.default_rng(seed)
    conditions = [activations, *(sample_control(rng) for _ in range(control_count))]
    group_rows = {
        other: indices
        for other, members in graph.groups.items()
        if other != name and (indices := [graph.get_node_index(node) for node in members if node.feature])
    }
    rows = torch.tensor([0, *sorted(row for indices in group_rows.values() for row in indices)])
    changes, token = np.zeros((len(conditions), len(graph.edges))), graph.outputs[0].token
    with graph.use_model():
        results = [measure_intervention(graph, condition, rows) for condition in conditions]
        baseline = float(graph.values[0])
    changes[:, rows.tolist()] = torch.stack([result.changes for result in results]).numpy()
    totals = {other: changes[:, indices].sum(1) for other, indices in group_rows.items()}
    before, after = graph.replacement.logits.softmax(0), results[0].logits.softmax(0)
    return GroupEffect(
        group=name,
        baseline=baseline,
        effect=float(changes[0, 0]),
        control_effects=changes[1:, 0],
        probabilities=None if token is None else (float(before[token]), float(after[token])),
        group_effects={other: float(total[0]) for other, total in totals.items()},
        group_control_effects={other: total[1:] for other, total in totals.items()},
    )


def _build_ablation(nodes: Sequence[Node]) -> PositionActivations:
    activations: dict[int, dict[Feature, float]] = defaultdict(dict)
    for node in nodes:
        activations[node.position][_get_feature(node)] = 0.0
    return activations


def ablate_group(graph: Graph, name: str, control_count: int = CONTROL_COUNT, seed: int = 0) -> GroupEffect:
    """Set a group's features to 0 at their positions in the real model, and measure the graph's first output.

    Args:
        graph: A graph from `Features.attribute` or `Features.load_graph`.
        name: A key of `graph.groups`.
        control_count: The number of control groups. Each replaces every member with another active feature of similar
            activation: of the same block and position, where there is one.
        seed: The seed of the controls.
    """
    _require_model(graph)
    members = _get_feature_members(graph, name)

    def sample_control(rng: np.random.Generator) -> PositionActivations:
        return _build_ablation(_sample_control_group(graph, members, members, rng))

    return _measure_group(graph, name, _build_ablation(members), sample_control, control_count, seed)


def _pair_positions(members: Sequence[Node], source_members: Sequence[Node], length_difference: int) -> dict[int, int]:
    """Map each position of `members` to a position of the source prompt, which is `length_difference` tokens longer."""
    positions, source_positions = (
        sorted({node.position for node in nodes}, reverse=True) for nodes in (members, source_members)
    )
    if source_positions:
        return dict(zip(positions, source_positions + source_positions[-1:] * len(positions)))
    if positions[-1] + length_difference < 1:
        raise UserError(f"the source prompt is {-length_difference} tokens too short for position {positions[-1]}")
    return {position: position + length_difference for position in positions}


def patch_group(
    graph: Graph, name: str, source: Graph, control_count: int = CONTROL_COUNT, seed: int = 0
) -> GroupEffect:
    """Set a group's features to their activations on another prompt, and measure the graph's first output.

    Args:
        graph: A graph from `Features.attribute` or `Features.load_graph`.
        name: A key of `graph.groups`.
        source: The other prompt's graph. If it has a group `name`, those features are patched too, and the two
            groups' positions are paired from the last. Otherwise the prompts are aligned at their ends.
        control_count: The number of control groups, which are sampled as in `ablate_group` and patched likewise.
        seed: The seed of the controls.
    """
    _require_model(graph)
    _require_model(source)
    source.require_fingerprint(graph.fingerprint)
    members = _get_feature_members(graph, name)
    source_members = _get_feature_members(source, name) if name in source.groups else ()
    positions = _pair_positions(members, source_members, len(source.prompt.ids) - len(graph.prompt.ids))
    sources = source.replacement.sources
    source_activations = dict(zip(build_nodes(sources), sources.activation.tolist()))

    def build_patch(nodes: Sequence[Node], source_nodes: Sequence[Node]) -> PositionActivations:
        """Patch the feature of each of `nodes` and `source_nodes` at the position of the member that it represents."""
        patch = {}
        for position, source_position in positions.items():
            patched = [node for node, member in zip(nodes, members) if member.position == position]
            patched += [
                node for node, member in zip(source_nodes, source_members) if member.position == source_position
            ]
            patch[position] = {
                _get_feature(node): source_activations.get(node._replace(position=source_position), 0.0)
                for node in patched
            }
        return patch

    def sample_control(rng: np.random.Generator) -> PositionActivations:
        excluded = [*members, *source_members]
        controls = _sample_control_group(graph, members, excluded, rng)
        return build_patch(controls, _sample_control_group(source, source_members, excluded, rng))

    return _measure_group(graph, name, build_patch(members, source_members), sample_control, control_count, seed)
