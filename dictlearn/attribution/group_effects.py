"""The effect of ablating or patching a group of a graph's features in the real model, beside matched controls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..errors import UserError
from ..features.ids import Feature
from ..progress import ProgressBar
from ..stats.controls import sample_control_group
from .ablation import PositionActivations, find_control_candidates, measure_intervention
from .graph import Graph
from .nodes import Node, build_nodes

CONTROL_COUNT = 10


class GroupEffect(NamedTuple):
    """The change that an intervention on one group causes in the first output, and in the other groups."""

    group: str
    baseline: float  # The first output's value in the unmodified model. For a token, its logit minus the mean logit.
    effect: float  # The change in that value.
    control_effects: np.ndarray  # [controls]: the change under each distinct matched control group. It may be empty.
    probabilities: tuple[float, float] | None  # The output token's, before and after. None for a feature output.
    group_effects: dict[str, float]  # The change in the summed values of each other group's features.
    group_control_effects: dict[str, np.ndarray]  # [controls] each.

    def __repr__(self) -> str:
        controls = self.control_effects
        probabilities = "; probability {:.3g} to {:.3g}".format(*self.probabilities) if self.probabilities else ""
        comparison = "no matched control, so the effect may not be specific to the group"
        if len(controls):
            comparison = (
                f"{len(controls)} control{'s' * (len(controls) > 1)}: mean {controls.mean():+.3g}, "
                f"range {controls.min():+.3g} to {controls.max():+.3g}"
            )
        return (
            f"GroupEffect({self.group!r} changes the output by {self.effect:+.3g} from {self.baseline:.3g}"
            f"{probabilities}; {comparison})"
        )


def _get_feature(node: Node) -> Feature:
    return Feature(node.layer, node.index)


def _require_model(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise UserError(
            f"an intervention needs a graph with its model, got a {type(graph).__name__}; "
            "use features.attribute or features.load_graph"
        )
    graph.require_unchanged_weights()


def _get_feature_members(graph: Graph, name: str) -> Sequence[Node]:
    members = graph.get_group(name)
    if others := [node for node in members if not node.feature]:
        raise UserError(f"the group {name!r} contains the {others[0]}; only features can be ablated or patched")
    return members


def _find_candidates(graph: Graph, members: Sequence[Node], excluded: Sequence[Node]) -> list[list[Node]]:
    """Return the matched controls of each of `members`. No control is a node of a feature in `excluded`."""
    return find_control_candidates(graph, [*map(graph.get_node_index, members)], set(map(_get_feature, excluded)))


def _measure_group(
    graph: Graph,
    name: str,
    activations: PositionActivations,
    sample_control: Callable[[np.random.Generator], PositionActivations | None],
    control_count: int,
    seed: int,
) -> GroupEffect:
    """Set `activations` in the real model, then each distinct one of `control_count` results of `sample_control`."""
    if control_count < 1:
        raise UserError(f"control_count is {control_count}; expected at least 1")
    rng = np.random.default_rng(seed)
    controls: list[PositionActivations] = []
    for _ in range(control_count):
        if (control := sample_control(rng)) is not None and control not in controls:
            controls.append(control)
    conditions = [activations, *controls]
    group_rows = {
        other: indices
        for other, members in graph.groups.items()
        if other != name and (indices := [graph.get_node_index(node) for node in members if node.feature])
    }
    rows = torch.tensor([0, *sorted(row for indices in group_rows.values() for row in indices)])
    changes, token = np.zeros((len(conditions), len(graph.edges))), graph.outputs[0].token
    with graph.use_model():
        progress = ProgressBar(f"Intervening on {name!r} and its controls", conditions, unit="pass")
        results = [measure_intervention(graph, condition, rows) for condition in progress]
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
        control_count: The number of control groups to sample; repeats are dropped. Each replaces every member with
            another active feature of the same block and position, within a factor of 3 of its activation. If that is
            impossible, `control_effects` is empty.
        seed: The seed of the controls.
    """
    _require_model(graph)
    members = _get_feature_members(graph, name)
    candidates = _find_candidates(graph, members, members)

    def sample_control(rng: np.random.Generator) -> PositionActivations | None:
        controls = sample_control_group(candidates, rng)
        return None if controls is None else _build_ablation(controls)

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

    excluded = [*members, *source_members]
    candidates = _find_candidates(graph, members, excluded), _find_candidates(source, source_members, excluded)

    def sample_control(rng: np.random.Generator) -> PositionActivations | None:
        controls, source_controls = (sample_control_group(nodes, rng) for nodes in candidates)
        return None if controls is None or source_controls is None else build_patch(controls, source_controls)

    return _measure_group(graph, name, build_patch(members, source_members), sample_control, control_count, seed)
