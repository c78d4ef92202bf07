"""Pruning of a graph to the nodes, and then the edges, that carry most of the influence."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UserError


class PrunedGraph(NamedTuple):
    """A pruned graph. Node indices refer to `Graph.nodes`."""

    nodes: Tensor  # The indices of the retained nodes.
    targets: Tensor  # [edges], as are `sources` and `weights`.
    sources: Tensor
    weights: Tensor
    cumulative: Tensor  # For every graph node, the fraction of influence in it and in all more influential nodes.


def compute_cumulative_share(scores: Tensor) -> Tensor:
    """Return, for each score, the fraction of the total that it and all higher-ranked scores contain."""
    ordered, order = scores.double().sort(descending=True, stable=True)
    return torch.empty_like(ordered).index_copy_(0, order, ordered.cumsum(0) / ordered.sum().clamp(min=1e-30))


def _select_top_share(scores: Tensor, share: float) -> Tensor:
    """Return a mask of the fewest positive `scores` that sum to `share` of the total."""
    return (compute_cumulative_share(scores) - scores / scores.sum() < share) & (scores > 0)


def prune_graph(
    edges: Tensor, influence: Tensor, weights: Tensor, is_fixed: Tensor, node_share: float, edge_share: float
) -> PrunedGraph:
    """Prune the nodes to `node_share` of their influence, then the edges to `edge_share` of theirs.

    Args:
        edges: [outputs and features, nodes]. The nodes of the rows are also the first columns.
        influence: [nodes].
        weights: The weight of each output, [outputs].
        is_fixed: A mask of the nodes that are never pruned, [nodes].
    """
    if not (0 < node_share <= 1 and 0 < edge_share <= 1):
        raise UserError(f"node_share and edge_share must be in (0, 1], got {node_share} and {edge_share}")
    is_kept = _select_top_share(influence, node_share) | is_fixed
    kept = is_kept.nonzero()[:, 0]
    rows = kept[kept < len(edges)]
    subgraph = edges[rows][:, kept]
    normalised = subgraph.abs() / subgraph.abs().sum(1, keepdim=True).clamp(min=1e-20)
    row_influence = flow = torch.nn.functional.pad(weights, (0, len(rows) - len(weights)))
    while (flow := flow @ normalised[:, : len(rows)]).any():
        row_influence = row_influence + flow
    target, source = subgraph.nonzero().T
    is_strong = _select_top_share(normalised[target, source] * row_influence[target], edge_share)
    targets, sources = rows[target[is_strong]], kept[source[is_strong]]

    # Repeatedly remove nodes with no outgoing edge and features with no incoming edge.
    indices = torch.arange(len(influence))
    while True:
        has_input = torch.isin(indices, targets) | (indices >= len(edges))
        is_kept = is_fixed | (torch.isin(indices, sources) & has_input)
        is_edge_kept = is_kept[targets] & is_kept[sources]
        if is_edge_kept.all():
            cumulative = compute_cumulative_share(influence).float()
            return PrunedGraph(indices[is_kept], targets, sources, edges[targets, sources], cumulative)
        targets, sources = targets[is_edge_kept], sources[is_edge_kept]
