"""The part of an attribution graph that needs no model: its nodes, edges and groups, and their file."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..errors import UserError
from ..features.ids import FeatureLike
from ..model.tokens import TokenizedSequence
from ..storage.files import read_json, write_json
from ..storage.fingerprints import Fingerprint, get_legacy_fingerprint, is_same_dictionary
from ..storage.tensor_files import open_tensors, read_verified_tensor, write_tensors
from .groups import (
    FINGERPRINT_KEY,
    Families,
    Groups,
    get_saved_fingerprint,
    group_by_family,
    parse_groups,
    serialize_groups,
)
from .nodes import Node
from .outputs import Output, TargetSpec
from .pruning import PrunedGraph, prune_graph

if TYPE_CHECKING:
    from pandas import DataFrame

logger = logging.getLogger(__name__)

FORMAT_VERSION, METADATA_KEY = 1, "dictlearn_graph"
NODE_SHARE, EDGE_SHARE = 0.8, 0.98
TENSOR_FIELDS = "edges", "biases", "unexpanded", "weights", "influence", "activations", "gains"
PLAIN_FIELDS = "model_name", "fingerprint", "target", "active_feature_count", "replacement_score", "completeness_score"

NodeSpec = Node | tuple[int, int, int] | Tensor | int | str
NodeSelection = NodeSpec | FeatureLike | Iterable[NodeSpec | FeatureLike]


@dataclass(eq=False, repr=False)
class GraphData:
    """The nodes and edges that explain a prompt's outputs, and named groups of the nodes. It needs no model.

    `nodes` lists the outputs, the expanded features, the errors and the token embeddings, in that order.
    `edges` is [outputs and features, nodes]. A target's row, its `biases` and its `unexpanded` sum to its value.
    """

    model_name: str
    fingerprint: str  # Of the dictionary's weights.
    prompt: TokenizedSequence
    target: TargetSpec
    outputs: list[Output]
    nodes: list[Node]
    edges: Tensor
    biases: Tensor
    unexpanded: Tensor
    weights: Tensor  # [outputs]: each output's weight in the influence.
    influence: Tensor  # [nodes]
    activations: Tensor  # The activation of each row of `features`.
    active_feature_count: int
    replacement_score: float  # The fraction of influence that reaches tokens, not errors or unexpanded features.
    completeness_score: float  # The fraction of inputs that are neither of those, weighted by target influence.
    gains: Tensor | None = None  # Of each row of `features`: its activation's change per unit of its value.
    families: Families = field(default_factory=dict)
    custom_groups: Groups | None = None  # None selects the groups of `families`.
    pinned: list[Node] = field(default_factory=list)  # Nodes that the page pins besides the groups' members.

    def __repr__(self) -> str:
        return (
            f"Graph({len(self.activations):,} of {self.active_feature_count:,} active features on "
            f"{len(self.prompt.ids):,} tokens; replacement {self.replacement_score:.2f}, "
            f"completeness {self.completeness_score:.2f})"
        )

    def require_fingerprint(self, fingerprint: str) -> None:
        """Raise UserError unless the graph was computed with the dictionary weights that have `fingerprint`."""
        if not is_same_dictionary(fingerprint, self.fingerprint):
            raise UserError(
                f"the graph is of another dictionary: its fingerprint is {self.fingerprint}, expected {fingerprint}"
            )

    @property
    def _feature_slice(self) -> slice:
        return slice(len(self.outputs), len(self.edges))

    @property
    def features(self) -> Tensor:
        """The expanded features, [nodes, 3]: block, position and index."""
        return torch.tensor([node[1:] for node in self.nodes[self._feature_slice]], dtype=torch.long).view(-1, 3)

    @property
    def feature_edges(self) -> Tensor:
        """The edges among `features` before pruning, [target, source]."""
        return self.edges[self._feature_slice, self._feature_slice]

    def compute_total_effects(self, sources: Iterable[int]) -> Tensor:
        """Return the sum over all paths from the nodes at the indices `sources` to each row of `edges`.

        Features on the way respond linearly, and stay active. The result is NaN if the graph was saved without `gains`.
        """
        indices, rows = list(sources), self._feature_slice
        if self.gains is None:
            return torch.full_like(self.biases, torch.nan)
        scales = torch.zeros(len(self.nodes))  # The relative change of a node's activation per unit of its value.
        scales[rows] = self.gains / self.activations
        scales[indices] = 0  # A path is counted from its last source.
        direct, transfer = self.edges[:, indices].sum(1), self.edges[:, rows] * scales[rows]
        totals = torch.linalg.solve_triangular(-transfer[rows], direct[rows, None], upper=False, unitriangular=True)
        return direct + transfer @ totals[:, 0]

    def table(self) -> DataFrame:
        """Return one row per feature, most influential first.

        The columns are layer, position, feature, token, activation and influence.
        """
        from pandas import DataFrame

        table, pieces = DataFrame(self.features.numpy(), columns=["layer", "position", "feature"]), self.prompt.pieces
        tokens = [pieces[position] for position in table.position]
        influence = self.influence[self._feature_slice].numpy()
        table = table.assign(token=tokens, activation=self.activations.numpy(), influence=influence)
        return table.sort_values("influence", ascending=False, ignore_index=True)

    def pruned(
        self, node_share: float = NODE_SHARE, edge_share: float = EDGE_SHARE, keep: NodeSelection = ()
    ) -> PrunedGraph:
        """Keep the nodes with `node_share` of node influence, then the edges with `edge_share` of edge influence.

        The outputs, the token embeddings and the nodes in `keep`, given as for `set_group`, are never pruned.
        """
        kept = set(self._select_nodes(keep))
        is_fixed = torch.tensor([node.kind in ("output", "embedding") or node in kept for node in self.nodes])
        return prune_graph(self.edges, self.influence, self.weights, is_fixed, node_share, edge_share)

    # Node lookup

    @cached_property
    def node_ids(self) -> dict[Node, str]:
        """Each node's id in graph.json and in a groups file, in the order of `nodes`."""
        return {node: self._format_node_id(node) for node in self.nodes}

    def _format_node_id(self, node: Node) -> str:
        if node.kind == "output":
            return f"{node.layer + 1}_{self.outputs[node.index].token or 0}_{node.position}"
        if node.kind == "error":
            return f"{node.layer}_error_{node.position}"
        return f"{'E' if node.kind == 'embedding' else node.layer}_{node.index}_{node.position}"

    @cached_property
    def _node_indices(self) -> dict[tuple | str, int]:
        return {key: index for index, keys in enumerate(self.node_ids.items()) for key in keys}

    def get_node_index(self, node: NodeSpec) -> int:
        """Return the index in `nodes` of a `Node`, a node id, a (block, position, index), or a row of `features`."""
        key = cast(Any, node).tolist() if hasattr(node, "tolist") else node
        if isinstance(key, int):
            rows = range(len(self.nodes))[self._feature_slice]
            if not -len(rows) <= key < len(rows):
                raise UserError(f"row {key} is out of range: graph.features has {len(rows):,} rows")
            return rows[key]
        if isinstance(key, tuple | list):
            key = ("feature", *(item.item() if hasattr(item, "item") else item for item in key))[-4:]
        try:
            return self._node_indices[key]
        except (KeyError, TypeError):
            raise UserError(f"{node} is not a node of this graph") from None

    def _find_nodes(self, selector: NodeSpec | FeatureLike) -> list[Node]:
        """Return every node of a feature, given as (block, index) or "block/index", or else the one node."""
        name = "{}/{}".format(*selector) if isinstance(selector, tuple | list) and len(selector) == 2 else selector
        matches = [node for node in self.nodes if str(node.feature) == name] if isinstance(name, str) else []
        return [node for node in matches if node.feature] or [self.nodes[self.get_node_index(cast(Any, selector))]]

    def _select_nodes(self, selection: Any) -> list[Node]:
        """Return the distinct nodes of one selector of `_find_nodes`, or of an iterable of selectors."""
        is_single = isinstance(selection, tuple) and any(isinstance(item, Integral) for item in selection)
        if is_single or isinstance(selection, str) or not isinstance(selection, Iterable):
            selection = [selection]
        return [*dict.fromkeys(node for selector in selection for node in self._find_nodes(selector))]

    # Groups

    @property
    def groups(self) -> Groups:
        """The members of each group by name, read-only. By default, the families of the nodes in `pruned()`."""
        if self.custom_groups is not None:
            return MappingProxyType(self.custom_groups)
        nodes = [self.nodes[index] for index in self.pruned().nodes.tolist()] if self.families else []
        return MappingProxyType(group_by_family(self.prompt, nodes, self.families))

    def get_group(self, name: str) -> tuple[Node, ...]:
        """Return the members of the group `name`. Raise UserError if there is none."""
        if name not in (groups := self.groups):
            raise UserError(f"this graph has no group {name!r}; its groups are {[*groups]}")
        return groups[name]

    def set_group(self, name: str, nodes: NodeSelection) -> None:
        """Create or replace a group. Its members leave their previous groups.

        Args:
            name: The group's name.
            nodes: A list of `Node`s, node ids, (block, position, index) triples or row indices of `features`. A
                feature, as (block, index) or "block/index", selects its nodes at all positions.
        """
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"name is {name!r}; expected a non-empty string")
        members = dict.fromkeys(self._select_nodes(nodes))
        if not members:
            raise UserError(f"nodes is empty for the group {name!r}; to delete a group, call remove_group")
        groups = {key: tuple(node for node in group if node not in members) for key, group in self.groups.items()}
        self.custom_groups = {key: group for key, group in (groups | {name: tuple(members)}).items() if group}

    def remove_group(self, name: str) -> None:
        """Delete the group `name`. Its members stay in the graph."""
        self.get_group(name)
        self.custom_groups = {key: group for key, group in self.groups.items() if key != name}

    def save_groups(self, path: str | Path) -> None:
        """Write the groups and the pinned nodes to the JSON file `path`, which the graph page can load."""
        groups = serialize_groups(self.groups, self.pinned, self.node_ids)
        write_json(Path(path).expanduser(), {**groups, FINGERPRINT_KEY: self.fingerprint})

    def load_groups(self, path: str | Path) -> None:
        """Replace the groups and the pinned nodes with those in `path`: a groups file or a graph.json.

        A file of another dictionary raises UserError. One that names no dictionary is loaded with a warning.
        """
        data = read_json(path := _require_file(path))
        saved = get_saved_fingerprint(data)
        if saved is not None and not is_same_dictionary(saved, self.fingerprint):
            raise UserError(
                f"{path} has the groups of another dictionary: its fingerprint is {saved}, expected {self.fingerprint}"
            )
        self._set_serialized_groups(data, path)
        if saved is None:
            logger.warning("%s has no %s, so its groups may be of another dictionary.", path, FINGERPRINT_KEY)

    def _set_serialized_groups(self, data: Any, path: Path) -> None:
        nodes_by_id = {node_id: node for node, node_id in self.node_ids.items()}
        self.custom_groups, self.pinned = parse_groups(data, nodes_by_id, path)

    def save(self, path: str | Path) -> None:
        """Write the unpruned graph and its groups to the safetensors file `path`. See `dictlearn.load_graph`."""
        if (path := Path(path).expanduser()).exists():
            try:
                _read_header(path)
            except UserError:
                raise UserError(f"{path} exists and is not a readable graph file; choose another path") from None
        header = {name: getattr(self, name) for name in (*PLAIN_FIELDS, "prompt", "outputs", "nodes")}
        header |= {"format_version": FORMAT_VERSION, **serialize_groups(self.groups, self.pinned, self.node_ids)}
        header["legacy_fingerprint"] = get_legacy_fingerprint(self.fingerprint)
        metadata = {METADATA_KEY: json.dumps(header, default=lambda value: value.tolist())}
        write_tensors(
            path, {name: value for name in TENSOR_FIELDS if (value := getattr(self, name)) is not None}, metadata
        )


def _require_file(path: str | Path) -> Path:
    if not (expanded := Path(path).expanduser()).is_file():
        raise UserError(f"{path} is not a file")
    return expanded


def _read_header(path: Path) -> dict[str, Any]:
    with open_tensors(_require_file(path)) as file:
        header = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
    if header is None:
        raise UserError(f"{path} is not a graph; expected a file that Graph.save wrote")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {header['format_version']}; upgrade dictlearn to read it")
    return header


def load_graph(path: str | Path) -> GraphData:
    """Load a graph without its model or dictionary. `Features.load_graph` also attaches those.

    Args:
        path: A file that `Graph.save` wrote.
    """
    header = _read_header(path := Path(path).expanduser())
    header["fingerprint"] = Fingerprint(header["fingerprint"], header.get("legacy_fingerprint"))
    with open_tensors(path) as file:
        names = [name for name in TENSOR_FIELDS if name != "gains" or name in file.keys()]  # noqa: SIM118
        tensors: dict[str, Any] = {name: read_verified_tensor(file, name) for name in names}
        graph = GraphData(
            prompt=TokenizedSequence(*header["prompt"]),
            outputs=[Output(*output) for output in header["outputs"]],
            nodes=[Node(*node) for node in header["nodes"]],
            **{name: header[name] for name in PLAIN_FIELDS},
            **tensors,
        )
    graph._set_serialized_groups(header, path)
    return graph
