"""Tests of `dictlearn graph`, of its page in a browser, and of agreement with circuit-tracer."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import torch
from safetensors.torch import load_file

import dictlearn
from dictlearn.attribution.neuronpedia import format_model_id, serialize_graph
from dictlearn.cli import main
from dictlearn.interop.conversion import export_dictionary
from support import create_random_dictionary, get_scope, run_peer_script

PROMPT = "the value </script><img src=x onerror=alert(1)> of\nthe"


def build_object_schema(**fields):
    return {
        "type": "object",
        "required": [*fields],
        "properties": {name: {"type": kind} for name, kind in fields.items()},
    }


# The required fields of Neuronpedia's graph-schema.json, with their types.
NODE = build_object_schema(
    node_id="string", feature=["integer", "null"], layer=["string", "integer"], ctx_idx="integer"
)
NODE_NAMES = build_object_schema(feature_type="string", jsNodeId="string", clerp="string")
SCHEMA = {
    "required": ["metadata", "qParams", "nodes", "links"],
    "properties": {
        "metadata": build_object_schema(slug="string", scan="string", prompt_tokens="array", prompt="string"),
        "nodes": {"items": {"allOf": [NODE, NODE_NAMES]}},
        "links": {"items": build_object_schema(source="string", target="string", weight="number")},
    },
}


def test_graph_edges_and_scores_match_circuit_tracer(tmp_path):
    model = dictlearn.LanguageModel.load("distilbert/distilgpt2")
    dictionary = create_random_dictionary("clt", range(6), features=40, width=768, model=model)
    dictionary.w_enc.data *= 0.3
    features, ids = dictlearn.Features(dictionary, model), model.tokens.encode_ids("The capital of France is")
    graph = features.attribute(ids, nodes=None)
    export_dictionary(dictionary, "circuit-tracer", tmp_path / "export")
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    (tmp_path / "graph.json").write_text(json.dumps(serialize_graph(graph, graph.pruned(), {}, {})))
    run_peer_script(Path(__file__).with_name("peer.py"), tmp_path)

    reference, feature_count, output_count = (
        load_file(tmp_path / "reference.safetensors"),
        len(graph.features),
        len(graph.outputs),
    )
    assert feature_count > 50 and graph.features.tolist() == reference["features"].tolist()
    # circuit-tracer lists features, errors by layer and position, tokens, then logits.
    errors = [feature_count + node.layer * len(ids) + node.position for node in graph.nodes if node.kind == "error"]
    tokens = [feature_count + 6 * len(ids) + position for position in range(len(ids))]
    order = torch.tensor(
        [*range(tokens[-1] + 1, tokens[-1] + 1 + output_count), *range(feature_count), *errors, *tokens]
    )
    torch.testing.assert_close(
        graph.edges, reference["adjacency"][order[: len(graph.edges)]][:, order], atol=2e-3, rtol=1e-3
    )
    # Its completeness also averages over the errors and tokens, which have no inputs and count as complete.
    target_influence = graph.weights.sum() + graph.influence[: len(graph.edges)].sum()
    converted_score = 1 - (1 - graph.completeness_score) * target_influence / (
        graph.weights.sum() + graph.influence.sum()
    )
    assert [graph.replacement_score, float(converted_score)] == pytest.approx(reference["scores"].tolist(), rel=1e-3)


@pytest.fixture(scope="module")
def graph_output(tiny_run, tmp_path_factory):
    """Run `dictlearn graph` with the most influential feature in the boundary family. Return directory and JSON."""
    directory = tmp_path_factory.mktemp("graph")
    (dictionary := dictlearn.load(tiny_run / "dictionaries/wcc-64")).save(directory / "d")
    strongest = dictlearn.Features(dictionary).attribute(PROMPT, 200, "\n").table().iloc[0]
    member = {"layer": int(strongest.layer), "feature": int(strongest.feature), "field": [0, 9], "effect": 0.5}
    (directory / "d/families").mkdir()
    (directory / "d/families/families.json").write_text(
        json.dumps(
            {
                "fingerprints": {"d": dictionary.compute_fingerprint()},
                "text": "",
                "dictionaries": {"d": {"boundary": [member]}},
                "families": {"boundary": {"scope": get_scope("boundary")}},
            }
        )
    )
    flags = ["--prompt", PROMPT, "--target", r"\n", "--nodes", "200", "--check", "--tokens", "2k"]
    main(["graph", str(directory / "d"), *flags, "--out", str(directory / "out")])
    return directory / "out", json.loads((directory / "out/graph.json").read_text())


def test_graph_json_matches_neuronpedia_schema(graph_output):
    directory, graph_json = graph_output
    jsonschema.validate(graph_json, SCHEMA)
    (listed,) = json.loads((directory / "graph-metadata.json").read_text())["graphs"]
    assert (directory / f"{listed['slug']}.json").exists()  # circuit-tracer's viewer requests this file.
    ids = [node["node_id"] for node in graph_json["nodes"]]
    assert len(set(ids)) == len(ids) and {
        link[end] for link in graph_json["links"] for end in ("source", "target")
    } <= set(ids)
    assert {node["feature_type"] for node in graph_json["nodes"]} == {
        "logit",
        "embedding",
        "cross layer transcoder",
        "mlp reconstruction error",
    }
    assert (
        graph_json["metadata"]["check"]["correlation"] > 0.5 and graph_json["qParams"]["supernodes"][0][0] == "boundary"
    )


def test_slug_identifies_the_graph(tiny):
    def get_slug(prompt=PROMPT, target=" the", node_count=5, seed=0):
        features = dictlearn.Features(create_random_dictionary(width=32, model=tiny, seed=seed), tiny)
        graph = features.attribute(prompt, node_count, target)
        return serialize_graph(graph, graph.pruned(), {}, {})["metadata"]["slug"]

    slugs = [get_slug(), get_slug("数学"), get_slug(target=" of"), get_slug(node_count=6), get_slug(seed=1)]
    assert len(set(slugs)) == 5 and get_slug() == slugs[0]
    assert all(re.fullmatch(r"[a-z0-9-]+", slug) for slug in slugs)


def test_model_ids_are_neuronpedias():
    expected = {
        "openai-community/gpt2": "gpt2-small",
        "EleutherAI/pythia-70m-deduped": "pythia-70m-deduped",
        "google/gemma-3-1b-pt": "gemma-3-1b",
        "meta-llama/Llama-3.1-8B-Instruct": "llama3.1-8b-it",
        "Qwen/Qwen3-4B": "qwen3-4b",
        "Qwen/Qwen3.5-2B-Base": "qwen3.5-2b-pt",
        "/models/my model/": "my-model",
    }
    assert {name: format_model_id(name) for name in expected} == expected


def test_graph_page_displays_family_and_check(graph_output, open_page):
    directory, graph_json = graph_output
    page, member = open_page(directory / "index.html"), graph_json["qParams"]["supernodes"][0][1]
    page.locator(f"[data-id='{member}']").click()
    assert "boundary 0 to 9" in page.inner_text("#panel > h3") and page.locator("#panel .tokens").count()
    assert "boundary" in page.locator("#diagram .unit").first.text_content()
    assert f"correlation {graph_json['metadata']['check']['correlation']:.2f}" in page.inner_text("main")


def test_graph_command_overwrites_only_its_output(graph_output, tmp_path):
    command = ["graph", str(graph_output[0].parent / "d"), "--prompt", "the", "--tokens", "300", "--out", str(tmp_path)]
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(SystemExit, match="not written by this command"):
        main(command)
    (tmp_path / "index.html").unlink()
    main(command)
    main([*command, "--target", " of", "--versus", " the"])
    assert " of less  the" in (tmp_path / "graph.json").read_text()
