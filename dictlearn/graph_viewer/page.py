"""Render an attribution graph as an HTML page that works offline."""

from pathlib import Path
from typing import Any

import torch

from ..api.features import Features
from ..attribution.ablation import AblationCheck
from ..attribution.graph import Graph
from ..attribution.groups import find_membership
from ..attribution.pruning import PrunedGraph
from ..features.ids import Feature
from ..pages import Page, to_script_json

TITLE = "Attribution graph of"
MAX_EXAMPLES, MAX_BRANCHES = 4, 3  # Displayed per feature and per edge.
SCRIPTS = ("circuit.js", "state.js", "layout.js", "diagram.js", "overview.js", "panel.js", "view.js")


def _serialize_record(features: Features, feature: Feature) -> dict[str, Any]:
    records, column = features.records, feature.to_flat_index(features.spec)
    examples = records.get_examples("top", column)[:MAX_EXAMPLES]
    effects = records.compute_logit_effects(feature.layer, [feature.index])[0][0]
    return {
        "labels": [*map(str, features.labels.get(feature, []))],
        "rate": records.get_rates(column),
        "examples": [[example.pieces, example.activations] for example in examples],
        "promotes": [effect.token for effect in effects.promotes],
    }


def _serialize_node(features: Features, graph: Graph, node_index: int) -> dict[str, Any]:
    """Return what graph.json lacks: a name, a share of influence, and the terms that sum to a target's value."""
    node = graph.nodes[node_index]
    share = graph.influence[node_index] / graph.weights.sum()
    fields: dict[str, Any] = {"name": node.feature and str(node.feature), "share": share}
    if (membership := find_membership(graph.prompt, node, features.families)) and membership.label:
        fields["field"] = f"{membership.label.replace('_', ' ')} {membership.format_field()}"
    if node.kind == "output":
        label, token, probability = graph.outputs[node.index]
        # A difference of two logits carries its first token's probability, which is not the output's own.
        is_one_token = token is not None and features.model.tokens.get_token_labels([token]) == [label]
        fields |= {"name": label, "probability": probability if is_one_token else None}
    if node_index < len(graph.edges):
        edge_sum, unexpanded = graph.edges[node_index].sum(), graph.unexpanded[node_index]
        fields["terms"] = {"edges": edge_sum, "unexpanded": unexpanded, "bias": graph.biases[node_index]}
    return fields


def _find_top_loadings(graph: Graph, pruned: PrunedGraph) -> list[list[tuple[str, float]]]:
    """Return, for each edge, the (branch name, loading) pairs with the largest absolute loadings."""
    if not (loadings := graph.compute_edge_loadings(pruned.targets, pruned.sources)):
        return []
    names, table = list(loadings), torch.stack(list(loadings.values()), 1)
    top_indices = table.abs().topk(min(MAX_BRANCHES, len(names))).indices
    rows = zip(top_indices.tolist(), table.gather(1, top_indices).tolist())
    return [[(names[branch], value) for branch, value in zip(*row) if value] for row in rows]


def _build_script(graph_json: dict[str, Any], details: dict[str, Any]) -> str:
    """Return the page's data and scripts, in a function scope that keeps their names apart from the shared scripts'."""
    style, *scripts = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("style.css", *SCRIPTS))
    constants = {"GRAPH": graph_json, "DETAILS": details, "STYLE": style}
    declarations = [f"const {name} = {to_script_json(value)};" for name, value in constants.items()]
    return "\n".join(["(() => {", *declarations, *scripts, "})();"])


def format_check_summary(check: AblationCheck) -> str:
    """Summarize an ablation check for the page and the terminal."""
    comparison = "None of them has a matched control, so these effects may not be specific to them."
    if check.matched_features:
        comparison = (
            f"For the {check.matched_features} with a matched control, the correlation is "
            f"{check.matched_correlation:.2f} (control {check.control_correlation:.2f}) and the output moves by "
            f"{check.matched_effect:.3f} (control {check.control_effect:.3f})."
        )
    return (
        f"Ablating the {check.features} strongest features in the real model: their {check.edges:,} direct "
        f"edges predict the measured changes with correlation {check.correlation:.2f} and slope {check.slope:.2f}. "
        f"The first output moves by {check.effect:.3f} on average, in step with influence at "
        f"ρ = {check.rank_correlation:.2f}. {comparison}"
    )


def write_page(
    path: Path,
    features: Features,
    graph: Graph,
    pruned: PrunedGraph,
    graph_json: dict[str, Any],
    check: AblationCheck | None,
) -> None:
    """Write the page to `path`. It embeds `graph_json`, the pruned graph in Neuronpedia's format."""
    nodes = [graph.nodes[index] for index in pruned.nodes.tolist()]
    page = Page(f"{TITLE} {features.model.name}")
    page.add_text(
        f"{len(nodes):,} nodes and {len(pruned.weights):,} edges are left after pruning {len(graph.features):,} of "
        f"{graph.active_feature_count:,} active features. Replacement score {graph.replacement_score:.2f}, "
        f"completeness score {graph.completeness_score:.2f}."
    )
    page.add_terms("edge", "influence", "error node", "replacement score", "completeness score", "head loading")
    if check:
        with page.add_collapsible(format_check_summary(check)):
            series = [{"name": "edges", "x": check.predicted, "y": check.measured}]
            axis_labels = "predicted change", "measured change"
            page.add_line_chart("Each edge against its ablation", *axis_labels, series, dots=True)
    node_features = filter(None, {node.feature for node in nodes})
    details = {
        "nodes": [_serialize_node(features, graph, node_index) for node_index in pruned.nodes.tolist()],
        "records": {str(feature): _serialize_record(features, feature) for feature in node_features},
        "readsDecoder": features.spec.kind == "wcc",
        "loadings": _find_top_loadings(graph, pruned),
    }
    page.write(path, _build_script(graph_json, details), charts=bool(check))
