"""Named groups of a graph's nodes: those of the feature families, and the file that the graph page exchanges."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..features.ids import Feature
from ..features.labels import FamilyMembership
from ..model.tokens import TokenizedSequence
from .nodes import Node

Families = Mapping[Feature, list[FamilyMembership]]
Groups = Mapping[str, tuple[Node, ...]]

FINGERPRINT_KEY = "dictionary_fingerprint"  # In a groups file, and in the metadata of a graph.json.


def find_membership(prompt: TokenizedSequence, node: Node, families: Families) -> FamilyMembership | None:
    """Return the first membership of `node`'s feature whose family applies at `node`'s token, or None."""
    if not node.feature or node.feature not in families:
        return None
    token, context = prompt.pieces[node.position], prompt.text[: prompt.ends[node.position]]
    return next((membership for membership in families[node.feature] if membership.applies_at(token, context)), None)


def group_by_family(prompt: TokenizedSequence, nodes: Iterable[Node], families: Families) -> Groups:
    """Group each of `nodes` by the family that applies at its token. Nodes without one are omitted."""
    groups: dict[str, tuple[Node, ...]] = {}
    for node in nodes:
        if membership := find_membership(prompt, node, families):
            name = membership.family.replace("_", " ")
            groups[name] = *groups.get(name, ()), node
    return groups


def serialize_groups(groups: Groups, pinned: Iterable[Node], node_ids: Mapping[Node, str]) -> dict[str, Any]:
    """Return `supernodes` and `pinnedIds`, which includes every member. Nodes absent from `node_ids` are omitted."""
    rows = [[name, *(node_ids[node] for node in members if node in node_ids)] for name, members in groups.items()]
    member_ids = [node_id for row in rows for node_id in row[1:]]
    pinned_ids = [node_ids[node] for node in pinned if node in node_ids]
    return {"supernodes": [row for row in rows if row[1:]], "pinnedIds": [*dict.fromkeys(member_ids + pinned_ids)]}


def get_saved_fingerprint(data: Any) -> str | None:
    """Return the fingerprint in `data`, a groups file or a graph.json. Other tools and earlier releases store none."""
    fields = data.get("metadata", data) if isinstance(data, dict) else None
    return fields.get(FINGERPRINT_KEY) if isinstance(fields, dict) else None


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def parse_groups(data: Any, nodes_by_id: Mapping[str, Node], path: Path) -> tuple[Groups, list[Node]]:
    """Return the groups and the ungrouped pinned nodes in `data`: a groups file or a graph.json, read from `path`.

    Rows of the same name are merged.
    """
    fields = data.get("qParams", data) if isinstance(data, dict) else None
    if not isinstance(fields, dict) or not ("qParams" in data or fields.keys() & {"supernodes", "pinnedIds"}):
        raise UserError(f"{path} has no 'supernodes' key; expected a groups file or a graph.json")
    rows, pinned_ids = fields.get("supernodes", []), fields.get("pinnedIds", [])
    if not isinstance(rows, list) or not all(map(_is_string_list, [*rows, pinned_ids])) or not all(rows):
        raise UserError(f"{path} is invalid; expected supernodes [[name, node_id, ...], ...] and pinnedIds [node_id]")
    group_names: dict[str, str] = {}
    for name, *member_ids in rows:
        for node_id in member_ids:
            if group_names.setdefault(node_id, name) != name:
                raise UserError(f"{path} has node {node_id} in both {group_names[node_id]!r} and {name!r}")
    if unknown_ids := [node_id for node_id in [*group_names, *pinned_ids] if node_id not in nodes_by_id]:
        raise UserError(f"{path} names node {unknown_ids[0]}, which this graph lacks; expected groups of this graph")
    groups: dict[str, tuple[Node, ...]] = {}
    for node_id, name in group_names.items():
        groups[name] = *groups.get(name, ()), nodes_by_id[node_id]
    return groups, [nodes_by_id[node_id] for node_id in pinned_ids if node_id not in group_names]
