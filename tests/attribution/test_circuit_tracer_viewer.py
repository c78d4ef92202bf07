"""Open graph.json in circuit-tracer's viewer, offline, with npm's packages in place of its scripts from the web."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import dictlearn
from dictlearn.attribution.neuronpedia import serialize_graph
from support import ROOT, create_random_dictionary

# The viewer's own build of d3-jetpack extends the global d3, and gives `conventions` a `drawAxis` method.
JETPACK_ADAPTER = """
((exports, module, require) => { %s })(d3, {}, () => d3);
{
  const { conventions } = d3;
  d3.conventions = options => Object.assign(conventions(options), { drawAxis() { d3.drawAxis(this); } });
}
"""


@pytest.fixture
def viewer_files():
    """The viewer's directory, and the arguments of `Route.fulfill` for its scripts from the web, by file name."""
    peers = Path(os.environ.get("PEERS_PYTHON", ROOT / ".peers/bin/python")).parents[1]
    assets = next(peers.glob("lib/*/site-packages/circuit_tracer/frontend/assets"), None)
    modules = Path(os.environ.get("VIEWER_PACKAGES", ROOT / ".peers/viewer")) / "node_modules"
    if not (assets and modules.exists()) and not os.environ.get("CI"):
        pytest.skip("needs circuit-tracer and its viewer's scripts: make peers")
    jetpack_paths = "d3-collection/dist/d3-collection.js", "d3-jetpack/build/d3-jetpack.cjs"
    jetpack = ";\n".join((modules / path).read_text(encoding="utf-8") for path in jetpack_paths)
    script_paths = "d3/dist/d3.js", "dagre/dist/dagre.min.js", "pako/dist/pako.min.js"
    return assets, {
        "jetpack_2024-07-20.js": {"body": JETPACK_ADAPTER % jetpack, "content_type": "text/javascript"},
        **{Path(path).name: {"path": modules / path} for path in script_paths},
    }


def test_viewer_displays_nodes_pins_and_edges(tiny, viewer_files, browser):
    graph = dictlearn.Features(create_random_dictionary(width=32, model=tiny), tiny).attribute("the value of\nthe", 30)
    graph_json = serialize_graph(graph, graph.pruned(), {}, {})
    pinned_nodes = [node for node in graph_json["nodes"] if node["activation"]][-2:]
    for node in pinned_nodes:
        node["clerp"] = f"label of {node['feature']}"
    graph_json["qParams"]["pinnedIds"] = [node["node_id"] for node in pinned_nodes]
    output_id, (assets, responses) = graph_json["nodes"][1]["node_id"], viewer_files
    responses["graph.json"] = {"json": graph_json}
    responses["graph-metadata.json"] = {"json": {"graphs": [graph_json["metadata"] | {"slug": "graph"}]}}

    def serve_request(route):
        url = urlsplit(route.request.url)
        if response := responses.get(Path(url.path).name):
            route.fulfill(**response)
        elif url.hostname == "localhost" and (assets / url.path[1:]).is_file():
            route.fulfill(path=assets / url.path[1:])
        else:
            route.fulfill(status=404)

    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        context.route("**/*", serve_request)
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.goto(f"http://localhost/index.html?clickedId={output_id}")
        page.locator(".node-connections .feature-row").first.wait_for()
        assert page.locator(".link-graph text.node").count() == len(graph_json["nodes"])
        labels = page.locator(".subgraph .supernode-container").all_text_contents()
        assert sorted(labels) == sorted(node["clerp"] for node in pinned_nodes)
        weights = page.locator(".node-connections .input .feature-row .weight").all_text_contents()
        expected = [link["weight"] for link in graph_json["links"] if link["target"] == output_id]
        assert sorted(float(text.replace("−", "-")) for text in weights) == pytest.approx(sorted(expected), abs=6e-4)
        assert not errors
