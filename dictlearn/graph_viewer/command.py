"""`dictlearn graph` and `write_graph_page`: write graph.json and index.html."""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path

from ..api.features import Features, open_features
from ..api.records import RECORD_TOKENS
from ..attribution.ablation import AblationCheck, check_by_ablation
from ..attribution.graph import Graph
from ..attribution.graph_data import EDGE_SHARE, NODE_SHARE, GraphData
from ..attribution.neuronpedia import serialize_graph
from ..attribution.outputs import TargetSpec
from ..attribution.pruning import PrunedGraph
from ..errors import UserError
from ..features.ids import Feature
from ..pages import to_json_value
from ..storage.files import write_json
from ..storage.outputs import replace_results
from .page import TITLE, format_check_summary, write_page

METADATA_FILE = "graph-metadata.json"  # circuit-tracer's viewer lists a directory's graphs from this file.


def _read_prompt(arguments: argparse.Namespace) -> str:
    if arguments.prompt is not None:
        return arguments.prompt
    try:
        return Path(arguments.prompt_file).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except UnicodeError:
        raise UserError(f"--prompt-file {arguments.prompt_file} is not UTF-8 text; save it as UTF-8") from None


def _parse_target(features: Features, arguments: argparse.Namespace) -> TargetSpec:
    if arguments.feature:
        layer, index = Feature.parse(features.spec, arguments.feature)
        return layer, arguments.position, index
    if arguments.versus is not None and arguments.target is None:
        raise UserError(f"--versus {arguments.versus!r} requires --target")
    escaped = [token for token in (arguments.target, arguments.versus) if token is not None]
    tokens = [token.replace("\\n", "\n").replace("\\t", "\t") for token in escaped]
    return tokens if tokens[1:] else next(iter(tokens), None)


def _open_output_directory(directory: Path) -> AbstractContextManager[Path]:
    return replace_results(directory, TITLE, ["graph.json", METADATA_FILE], "index.html")


def _write_files(
    directory: Path, features: Features, graph: Graph, pruned: PrunedGraph, ablation: AblationCheck | None
) -> None:
    graph_json = serialize_graph(graph, pruned, features.labels, features.families)
    if ablation:
        fields = to_json_value(ablation)
        graph_json["metadata"]["check"] = {key: value for key, value in fields.items() if not isinstance(value, list)}
    write_page(directory / "index.html", features, graph, pruned, graph_json, ablation)
    write_json(directory / "graph.json", graph_json)
    # circuit-tracer's viewer uses the listed slug as the file's name.
    write_json(directory / METADATA_FILE, {"graphs": [graph_json["metadata"] | {"slug": "graph"}]})


def write_graph_page(
    features: Features,
    graph: GraphData,
    output_directory: str | Path,
    node_share: float = NODE_SHARE,
    edge_share: float = EDGE_SHARE,
) -> Path:
    """Write the files of `dictlearn graph` for a graph with its groups, and return the path of index.html.

    Args:
        features: The graph's dictionary and model, which supply the labels, examples and head loadings.
        graph: A graph from `Features.attribute`, `Features.load_graph` or `load_graph`.
        output_directory: A new directory, or one that holds an earlier graph page, which is replaced.
        node_share: The share of node influence that pruning keeps. Nodes that were grouped or pinned are also kept.
        edge_share: The share of edge influence that pruning keeps.
    """
    graph.require_fingerprint(features.dictionary.compute_fingerprint())
    attached = graph if isinstance(graph, Graph) else Graph.attach(graph, features.model, features.dictionary)
    members = [node for group in (graph.custom_groups or {}).values() for node in group]
    pruned = graph.pruned(node_share, edge_share, keep=[*members, *graph.pinned])
    with _open_output_directory(directory := Path(output_directory).expanduser()) as staging:
        _write_files(staging, features, attached, pruned, None)
    return directory / "index.html"


def main(arguments: argparse.Namespace) -> None:
    with _open_output_directory(directory := Path(arguments.out).expanduser()) as staging:
        prompt = _read_prompt(arguments)
        features = open_features(arguments)
        graph = features.attribute(prompt, arguments.nodes, _parse_target(features, arguments))
        pruned = graph.pruned(arguments.node_share, arguments.edge_share)
        ablation = check_by_ablation(graph) if arguments.check else None
        if arguments.text or arguments.tokens:
            features.gather(arguments.text, arguments.tokens or RECORD_TOKENS, arguments.column)
        _write_files(staging, features, graph, pruned, ablation)
    print(graph, *([format_check_summary(ablation)] if ablation else []), directory / "index.html", sep="\n")
