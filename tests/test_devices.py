"""The Python API and the commands give the same results on a GPU as on the CPU, using the control model."""

import json
import shutil

import numpy as np
import pytest

import analysis
from dictlearn import Features
from dictlearn.attribution.ablation import check_by_ablation
from dictlearn.cli import main
from support import DEVICE, ROOT, generate_control_texts, write_rows

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
CONTROL = ROOT / "tests/data/control"
MODEL = str(CONTROL / "model-made-for-the-purpose")


@pytest.fixture(scope="module")
def texts():
    return generate_control_texts(600, 120)


@pytest.fixture(scope="module")
def corpus(texts, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("text") / "text.jsonl", texts)


def find_top_feature(features, prompt):
    return next(iter(features(prompt)[-1].features))


def read_activations(features, texts, corpus):
    return features.read(texts[:20]).matrix.sum(0)


def run_intervention(features, texts, corpus):
    feature = find_top_feature(features, texts[0])
    with features.intervene(clamp={feature: 3.0}, at=[17]), features.steer({feature: 1.0}):
        generated = features.token_ids(features.generate(texts[0][:80], 5))
        return [*features.logits(texts[0])[-1].tolist(), *generated, features.next_tokens(texts[0])[0].probability]


def compute_gradients(features, texts, corpus):
    gradients = features.gradients(texts[0], 5)
    return [len(gradients.table()), *gradients.values.sum(0).flatten().tolist()]


def gather_records(features, texts, corpus):
    features.gather(corpus, 5000)
    record = features[find_top_feature(features, texts[0])]
    return [record.rate, len(record.examples), len(record._repr_html_()) > 0]


def match_features(features, texts, corpus):
    return features.match(features.dictionary, text=corpus, tokens=3000).table().cosine.to_numpy()


def build_graph(features, texts, corpus):
    graph = features.attribute(features.token_ids(texts[0])[:40], nodes=None)
    score = graph.qk((1, 0), -1, 5).score
    return [
        graph.replacement_score,
        score,
        len(graph.table()),
        check_by_ablation(graph).correlation,
        *graph.values.tolist(),
    ]


def count_family_members(features, texts, corpus):
    only = "character_count", "line_width", "boundary", "break_predictor"
    study = analysis.find_families(features, text=corpus, only=only, tokens=60_000, causal_tokens=3000)
    return [len(study.members(family)) for family in only]


def measure_geometry(features, texts, corpus):
    return analysis.measure_geometry(features, text=corpus, tokens=12_000).table().best_r2.to_numpy()


@pytest.mark.parametrize(
    "operation",
    [
        read_activations,
        run_intervention,
        compute_gradients,
        gather_records,
        match_features,
        build_graph,
        count_family_members,
        measure_geometry,
    ],
)
def test_python_api_matches_cpu(operation, texts, corpus):
    actual, expected = (
        operation(Features(CONTROL / "wcc-64", MODEL, device=device), texts, corpus) for device in (DEVICE, "cpu")
    )
    np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.01)


def list_floats(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in list_floats(item)]
    return [value] if isinstance(value, float) else []


@pytest.mark.parametrize("command", ["eval", "graph", "label", "dashboard"])
def test_command_output_matches_cpu(command, texts, corpus, tmp_path):
    if command != "label":
        pytest.importorskip("plotly")
    for name, device in ("gpu", DEVICE), ("cpu", "cpu"):
        dictionary = shutil.copytree(CONTROL / "wcc-64", tmp_path / name / "wcc-64")
        flags = ["--model", MODEL, "--text", str(corpus), "--tokens", "4000", "--device", device]
        flags += ["--out", str(tmp_path / name / "out")] * (command != "label")
        flags += ["--prompt", texts[0][:60], "--check"] * (command == "graph")
        main([command, str(dictionary), *flags])
    actual, expected = (sorted((tmp_path / name).rglob("*.*")) for name in ("gpu", "cpu"))
    assert len(actual) > 2 and [file.name for file in actual] == [file.name for file in expected]
    if command == "eval":
        values = [list_floats(json.loads((tmp_path / name / "out/eval.json").read_text())) for name in ("gpu", "cpu")]
        assert values[0] == pytest.approx(values[1], rel=0.01, abs=0.01)
