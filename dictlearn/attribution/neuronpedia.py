"""Export of a pruned graph to the JSON format of Neuronpedia and circuit-tracer's viewer."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from ..features.ids import Feature
from ..features.labels import Label, ManualLabel
from ..storage.fingerprints import get_legacy_fingerprint
from .graph import Graph
from .groups import FINGERPRINT_KEY, Families, find_membership, group_by_family, serialize_groups
from .nodes import Node
from .pruning import PrunedGraph

# Neuronpedia's model id is the lower-cased Hub name after these substitutions.
MODEL_ID_RULES = {
    r"^gpt2$": "gpt2-small",
    r"^(meta-)?llama-(?=3)": "llama",
    r"-pt$": "",
    r"-base$": "-pt",
    r"-instruct$": "-it",
    r"[^a-z0-9_.-]+": "-",
}
FEATURE_TYPES = {
    "feature": "cross layer transcoder",
    "error": "mlp reconstruction error",
    "embedding": "embedding",
    "output": "logit",
}


def format_model_id(name: str) -> str:
    """Return Neuronpedia's id of the model with this Hub id or directory."""
    model_id = name.rstrip("/").rpartition("/")[2].lower()
    for pattern, replacement in MODEL_ID_RULES.items():
        model_id = re.sub(pattern, replacement, model_id)
    return model_id


def format_slug(graph: Graph, pruned: PrunedGraph) -> str:
    """Return the prompt's last words, and a hash of the dictionary, the prompt, the outputs and the pruned edges.

    Neuronpedia replaces an earlier upload that has the same model id and slug.
    """
    fingerprint, labels = graph.fingerprint, [output.label for output in graph.outputs]
    identity = fingerprint, graph.prompt.ids, labels, graph.nodes, pruned.sources.tolist(), pruned.targets.tolist()
    words = re.findall(r"[a-z0-9]{1,12}", graph.prompt.text.lower())[-4:]
    return "-".join([*words, hashlib.sha256(repr(identity).encode()).hexdigest()[:10]])


def _serialize_node(graph: Graph, node_index: int, influence: float, name: str) -> dict[str, Any]:
    node = graph.nodes[node_index]
    fields = {
        "node_id": graph.node_ids[node],
        "jsNodeId": graph.node_ids[node],
        "feature": -1,
        "layer": str(node.layer),
        "ctx_idx": node.position,
        "feature_type": FEATURE_TYPES[node.kind],
        "clerp": name,
        "influence": influence,
        "activation": None,
    }
    if node.kind == "feature":
        diagonal = node.layer + node.index
        return fields | {
            "feature": diagonal * (diagonal + 1) // 2 + node.index,  # The Cantor pairing function.
            "jsNodeId": f"{node.layer}_{node.index}-0",
            "activation": float(graph.activations[node_index - len(graph.outputs)]),
        }
    if node.kind == "output":
        label, token, probability = graph.outputs[node.index]
        return fields | {
            "feature": token or 0,
            "layer": str(node.layer + 1),
            "clerp": f'Output "{label}" (p={probability or 0:.3f})',  # The viewers parse the token from this format.
            "token_prob": probability or 0.0,
            "is_target_logit": node.index == 0,
            "influence": None,
        }
    return fields | {"layer": "E", "feature": node.position} if node.kind == "embedding" else fields


def _get_node_name(graph: Graph, node: Node, labels: Mapping[Feature, list[Label]], families: Families) -> str:
    """Return the manual label, else the family that applies at the node's token, else the first other label."""
    label = next(iter(labels.get(node.feature, [])), None) if node.feature else None
    if not isinstance(label, ManualLabel) and (membership := find_membership(graph.prompt, node, families)):
        return str(membership)
    return label.text if label else ""


def serialize_graph(
    graph: Graph, pruned: PrunedGraph, labels: Mapping[Feature, list[Label]], families: Families
) -> dict[str, Any]:
    """Return the pruned graph as JSON values, with the graph's groups: by default, those of `families`."""
    ids, kept = [*graph.node_ids.values()], {graph.nodes[index]: index for index in pruned.nodes.tolist()}
    nodes = [
        _serialize_node(graph, index, float(pruned.cumulative[index]), _get_node_name(graph, node, labels, families))
        for node, index in kept.items()
    ]
    groups = group_by_family(graph.prompt, kept, families) if graph.custom_groups is None else graph.groups
    links = zip(pruned.sources.tolist(), pruned.targets.tolist(), pruned.weights.tolist())
    subgraph = serialize_groups(groups, graph.pinned, {node: ids[index] for node, index in kept.items()})
    settings = {"max_feature_nodes": len(graph.features), "active_features": graph.active_feature_count}
    return {
        "metadata": {
            "slug": format_slug(graph, pruned),
            "scan": format_model_id(graph.model.name) or graph.model.resolver.config.model_type,
            FINGERPRINT_KEY: graph.fingerprint,
            "legacy_fingerprint": get_legacy_fingerprint(graph.fingerprint),
            "transcoder_list": [],
            "prompt_tokens": graph.replacement.model.tokens.get_token_labels(graph.prompt.ids),
            "prompt": graph.prompt.text,
            "schema_version": 1,
            "replacement_score": graph.replacement_score,
            "completeness_score": graph.completeness_score,
            "generation_settings": settings,
        },
        "qParams": {**subgraph, "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": nodes,
        "links": [{"source": ids[source], "target": ids[target], "weight": weight} for source, target, weight in links],
    }
