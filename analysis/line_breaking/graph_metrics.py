"""Measurements on the attribution graph of one line break.

The graph is built without labels. The feature families are used only afterwards, to assign roles to its nodes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from dictlearn import Feature
from dictlearn.toolkit import Graph, Node, PrunedGraph, ScoreAttribution

COUNT_ROLE, WIDTH_ROLE, BOUNDARY_ROLE = ROLES = "count", "width", "boundary"

Roles = Mapping[str, set[Feature]]


def _build_role_masks(roles: Roles, nodes: list[Node], positions: Mapping[str, set[int]]) -> dict[str, np.ndarray]:
    """Return a [nodes] mask for each role: the family's members, at the positions where that role applies."""
    return {
        role: np.array([node.feature in members and node.position in positions[role] for node in nodes], bool)
        for role, members in roles.items()
    }


def _find_reachable(pruned: PrunedGraph, start: np.ndarray) -> np.ndarray:
    """Return a [nodes] mask of the nodes reachable from the mask `start` by one or more edges of `pruned`."""
    adjacency = sparse.csr_array((np.ones(len(pruned.targets)), (pruned.targets, pruned.sources)), (len(start),) * 2)
    reached = adjacency @ start > 0
    while ((expanded := reached | (adjacency @ reached > 0)) != reached).any():
        reached = expanded
    return reached


class CircuitPaths(NamedTuple):
    """Which paths to the newline exist in the pruned graph."""

    boundary: bool  # A boundary feature on the last token leads to the newline.
    from_count: bool  # A count feature on the last line leads to such a boundary feature.
    from_width: bool  # A width feature on a newline leads to such a boundary feature.
    from_both: bool
    boundary_influence: float  # The share of paths to the newline through the most influential boundary feature.


def find_paths(graph: Graph, pruned: PrunedGraph, roles: Roles, newlines: list[int]) -> CircuitPaths:
    """Find the paths through count, width and boundary features. `newlines` has the newline token positions."""
    last = len(graph.prompt.ids) - 1
    positions = {COUNT_ROLE: set(range(newlines[-1] + 1, last + 1)), WIDTH_ROLE: set(newlines), BOUNDARY_ROLE: {last}}
    masks = _build_role_masks(roles, graph.nodes, positions)
    boundary = masks[BOUNDARY_ROLE] & np.isin(np.arange(len(graph.nodes)), pruned.nodes)
    count, width = (_find_reachable(pruned, masks[role]) & boundary for role in (COUNT_ROLE, WIDTH_ROLE))
    influence = float(graph.influence.numpy()[boundary].max(initial=0))
    return CircuitPaths(
        bool(boundary.any()), bool(count.any()), bool(width.any()), bool((count & width).any()), influence
    )


def compute_head_influence(graph: Graph, pruned: PrunedGraph, newline: int) -> dict[str, float]:
    """Return the influence that each attention head carries from position `newline` to the last token."""
    position = torch.tensor([node.position for node in graph.nodes])
    crosses = (position[pruned.sources] == newline) & (position[pruned.targets] == len(graph.prompt.ids) - 1)
    targets, sources = pruned.targets[crosses], pruned.sources[crosses]
    scale = torch.cat([graph.weights, graph.influence[len(graph.weights) :]])[targets] / graph.edges[targets].abs().sum(
        1
    )
    return {
        name: float(loading.abs() @ scale)
        for name, loading in graph.compute_edge_loadings(targets, sources).items()
        if name[0] == "L"
    }


class QueryKeyPairing(NamedTuple):
    """Shares of an attention score's feature-feature terms, by absolute weight."""

    count_queries: float  # Terms with a count feature on the query side.
    width_keys: float
    share: float  # Terms with both a count query and a width key.
    is_strongest: bool  # Whether the strongest term has both.


def measure_pairing(score: ScoreAttribution, roles: Roles) -> QueryKeyPairing:
    """Measure how much of `score` pairs a count feature as query with a width feature as key."""
    queries, keys = ([node.feature for node in side.nodes] for side in (score.queries, score.keys))
    terms = (score.queries.vectors @ score.keys.vectors.T).abs().numpy()
    terms *= np.outer([feature is not None for feature in queries], [feature is not None for feature in keys])
    terms /= max(terms.sum(), 1e-30)
    is_count, is_width = (
        [feature in roles[COUNT_ROLE] for feature in queries],
        [feature in roles[WIDTH_ROLE] for feature in keys],
    )
    is_pair = np.outer(is_count, is_width)
    return QueryKeyPairing(
        count_queries=float(terms[is_count].sum()),
        width_keys=float(terms[:, is_width].sum()),
        share=float(terms[is_pair].sum()),
        is_strongest=bool(is_pair.flat[terms.argmax()]),
    )
