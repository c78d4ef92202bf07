"""Tests of saved graphs, groups, manual labels, merged circuits and interventions on groups."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from scipy import stats

import dictlearn
from dictlearn import UserError
from dictlearn.attribution import graph_data
from dictlearn.attribution.ablation import check_by_ablation, find_control_candidates
from dictlearn.cli import main
from dictlearn.features.labels import FeatureLabel, locate_labels, save_labels
from dictlearn.graph_viewer.page import format_check_summary
from dictlearn.stats.controls import sample_control_group
from support import create_random_dictionary

PROMPTS = "the value of\nthe", "of the value\nof the value", "the the of value", "value of the of"


@pytest.fixture(scope="module")
def features(tiny):
    return dictlearn.Features(create_random_dictionary(width=32, model=tiny), tiny)


def build_graph(features, prompt=PROMPTS[0], target=" the"):
    """Return a graph with the groups "early", of block 0 at the last two positions, and "late", of block 2."""
    graph = features.attribute(prompt, None, target)
    table, last = graph.table(), len(graph.prompt.ids) - 1
    early = table[(table.layer == 0) & (table.position >= last - 1)].groupby("position").head(1)
    for name, rows in ("early", early), ("late", table[table.layer == 2].head(2)):
        graph.set_group(name, rows[["layer", "position", "feature"]].to_numpy())
    return graph


def measure_logit(features, prompt, activations=()):
    """Return the centred logit of " the", with each (node, activation) in `activations` clamped."""
    with ExitStack() as stack:
        for position in {node.position for node, _ in activations}:
            amounts = {node.feature: amount for node, amount in activations if node.position == position}
            stack.enter_context(features.clamp(amounts, at=position))
        logits = features.logits(prompt)[-1]
    return float(logits[features.token_id(" the")] - logits.mean())


@pytest.mark.parametrize("target", [None, " the", (" the", " of"), (2, np.int64(5))])
def test_saved_graph_equals_original_with_and_without_model(features, tmp_path, target):
    graph = features.attribute(PROMPTS[0], 20, target)
    graph.set_group("数 <b>", [0, 1, graph.nodes[-1]])
    graph.pinned = [graph.nodes[0]]
    graph.save(tmp_path / "graph.safetensors")
    attached = features.load_graph(tmp_path / "graph.safetensors")
    for loaded in dictlearn.load_graph(tmp_path / "graph.safetensors"), attached:
        assert loaded.table().equals(graph.table()) and torch.equal(loaded.edges, graph.edges)
        for name in "prompt", "nodes", "outputs", "groups", "pinned", "replacement_score", "completeness_score":
            assert getattr(loaded, name) == getattr(graph, name)
    source = graph.nodes[int(graph.edges[0].abs().argmax())]
    assert attached.head_loadings(graph.nodes[0], source) == graph.head_loadings(graph.nodes[0], source)
    assert torch.equal(attached.values, graph.values)


def test_load_graph_refuses_other_weights_and_damaged_files(features, tiny, tmp_path, monkeypatch):
    graph, path = build_graph(features), tmp_path / "graph.safetensors"
    graph.save(path)
    with pytest.raises(UserError, match="another dictionary"):
        dictlearn.Features(create_random_dictionary(width=32, model=tiny, seed=1), tiny).load_graph(path)
    path.with_name("cut").write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match="damaged"):
        dictlearn.load_graph(path.with_name("cut"))
    path.with_name("notes").write_text("mine")
    with pytest.raises(UserError, match="not a readable graph"):
        graph.save(path.with_name("notes"))

    graph.biases += 1  # As if the graph were of another model.
    graph.save(path)
    with pytest.raises(UserError, match="differ from the graph's"):
        features.load_graph(path)
    monkeypatch.setattr(graph_data, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="format version 1"):
        dictlearn.load_graph(path)


def test_set_group_moves_nodes_and_expands_features(features):
    graph = build_graph(features)
    first, second = graph.groups["late"]
    graph.set_group("moved", first)
    assert graph.groups["late"] == (second,) and graph.groups["moved"] == (first,)
    graph.set_group("all", [str(second.feature), graph.node_ids[first]])
    assert set(graph.groups["all"]) == {first, *(node for node in graph.nodes if node.feature == second.feature)}
    graph.remove_group("early")
    assert [*graph.groups] == ["all"]
    for name, nodes, message in ("x", ["9/9"], "not a node"), ("x", [], "is empty"), (" ", [0], "non-empty"):
        with pytest.raises(UserError, match=message):
            graph.set_group(name, nodes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "expected a groups file"),
        ('{"supernodes": [["a", 3]]}', "is invalid"),
        ('{"supernodes": [["a", "9_9_9"]]}', "9_9_9, which this graph lacks"),
        ('{"supernodes": [["a", "9_9_9"], ["b", "9_9_9"]]}', "in both"),
        ('{"supernodes": [', "damaged"),
    ],
)
def test_load_groups_refuses_invalid_file(features, tmp_path, content, message):
    graph = build_graph(features)
    (tmp_path / "groups.json").write_text(content)
    with pytest.raises(UserError, match=message):
        graph.load_groups(tmp_path / "groups.json")
    assert [*graph.groups] == ["early", "late"]


def test_ablate_group_matches_clamping_to_zero(features):
    graph = build_graph(features)
    members, baseline = graph.groups["early"], measure_logit(features, PROMPTS[0])
    result = dictlearn.ablate_group(graph, "early", control_count=3)
    expected = measure_logit(features, PROMPTS[0], [(node, 0) for node in members]) - baseline
    assert abs(expected) > 0.01 and (result.baseline, result.effect) == pytest.approx((baseline, expected), abs=1e-4)
    assert result.group_effects["late"] and dictlearn.ablate_group(graph, "late").group_effects == {"early": 0}

    indices, excluded = [*map(graph.get_node_index, members)], {node.feature for node in members}
    controls = sample_control_group(find_control_candidates(graph, indices, excluded), np.random.default_rng(0))
    assert [node[:3] for node in controls] == [node[:3] for node in members]
    assert not excluded & {node.feature for node in controls}
    expected = measure_logit(features, PROMPTS[0], [(node, 0) for node in controls]) - baseline
    assert result.control_effects[0] == pytest.approx(expected, abs=1e-4)


def test_ablate_group_refuses_nodes_that_are_not_features(features):
    graph = build_graph(features)
    graph.set_group("x", [graph.nodes[-1]])
    with pytest.raises(UserError, match="only features"):
        dictlearn.ablate_group(graph, "x")


def test_group_of_most_features_at_a_position_has_no_control(features):
    graphs = [build_graph(features, prompt) for prompt in PROMPTS[:2]]
    for graph in graphs:
        nodes = [node for node in graph.nodes if node[:3] == ("feature", 2, len(graph.prompt.ids) - 1)]
        graph.set_group("most", nodes[1:])
    for result in dictlearn.ablate_group(graphs[0], "most"), dictlearn.patch_group(graphs[0], "most", graphs[1]):
        assert result.effect and not len(result.control_effects) and "no matched control" in repr(result)
    row = dictlearn.merge_graphs(graphs, ablate=True).groups.loc["most"]
    assert np.isfinite(row.effect) and row[["control_effect", "excess_effect", "excess_effect_low"]].isna().all()


def test_controls_match_layer_position_and_activation(features):
    graph = build_graph(features)
    activations = dict(zip(graph.nodes[len(graph.outputs) :], graph.activations.tolist()))
    for node, activation in activations.items():
        (candidates,) = find_control_candidates(graph, [graph.get_node_index(node)])
        expected = {
            other
            for other, value in activations.items()
            if other != node and other[:3] == node[:3] and activation / 3 <= value <= activation * 3
        }
        assert set(candidates) == expected


def test_sample_control_group_finds_the_only_assignment():
    for seed in range(10):
        assert sample_control_group([["a", "b"], ["a"]], np.random.default_rng(seed)) == ["b", "a"]
    assert sample_control_group([["a"], ["a"], ["b", "c"]], np.random.default_rng(0)) is None


def test_ablation_check_of_every_feature_reports_no_control(features):
    graph = build_graph(features)
    check = check_by_ablation(graph, len(graph.features))
    assert check.matched_features == 0 and np.isnan([check.control_effect, check.control_correlation]).all()
    assert "None of them has a matched control" in format_check_summary(check) and check.effect > 0


def test_pruned_keeps_a_single_node_or_node_id(features):
    graph = build_graph(features)
    index = min(map(graph.get_node_index, range(len(graph.features))), key=lambda index: graph.influence[index])
    node = graph.nodes[index]
    assert index not in graph.pruned(0.3).nodes
    assert all(index in graph.pruned(0.3, keep=keep).nodes for keep in (node, graph.node_ids[node], [node]))


@pytest.mark.parametrize("source_has_group", [True, False])
def test_patch_group_matches_clamping_to_source_activations(features, source_has_group):
    graph, source = build_graph(features), build_graph(features, PROMPTS[1])
    offset, nodes = len(source.prompt.ids) - len(graph.prompt.ids), {*graph.groups["early"]}
    if source_has_group:
        nodes |= {node._replace(position=node.position - offset) for node in source.groups["early"]}
    else:
        source.remove_group("early")
    matrix, patch = features.read(PROMPTS[1]).matrix.toarray(), []
    for node in nodes:
        patch.append((node, matrix[node.position + offset, node.feature.to_flat_index(features.spec)]))
    expected = measure_logit(features, PROMPTS[0], patch) - measure_logit(features, PROMPTS[0])
    assert abs(expected) > 1e-3
    assert dictlearn.patch_group(graph, "early", source, 2).effect == pytest.approx(expected, abs=1e-4)
    unchanged = dictlearn.patch_group(graph, "early", graph, 2)
    assert [unchanged.effect, *unchanged.control_effects] == pytest.approx([0, 0, 0], abs=1e-4)


def test_total_effects_count_every_path(features, tmp_path):
    graphs = [build_graph(features, prompt) for prompt in PROMPTS[:2]]
    expected = []
    for graph in graphs:
        sources, output_count = [*map(graph.get_node_index, graph.groups["early"])], len(graph.outputs)
        changes = torch.zeros(len(graph.nodes)).index_fill(0, torch.tensor(sources), 1)  # Relative to the activation.
        for row in sorted(set(range(output_count, len(graph.edges))) - set(sources)):
            node, activation = graph.nodes[row], graph.activations[row - output_count]
            decoder = features.dictionary.get_decoder_vectors(node.layer, node.layer, [node.index])
            changes[row] = graph.edges[row] @ changes / decoder.square().sum() / activation
        expected.append(float(graph.edges[0] @ changes))
    graphs[0].save(tmp_path / "graph.safetensors")
    row = dictlearn.merge_graphs([dictlearn.load_graph(tmp_path / "graph.safetensors"), graphs[1]]).edges.loc[
        "early", "output"
    ]
    assert row.total == pytest.approx(np.mean(expected), rel=1e-3) and row.total != pytest.approx(row.weight, rel=0.1)


def test_merge_graphs_matches_t_intervals_of_summed_edges(features):
    graphs = [build_graph(features, prompt) for prompt in PROMPTS]
    graphs[-1].remove_group("late")
    circuit = dictlearn.merge_graphs(iter(graphs), ablate=True)

    def compute_interval(samples):
        return pytest.approx([np.mean(samples), *stats.ttest_1samp(samples, 0).confidence_interval()], rel=1e-4)

    def sum_edges(graph, source, target):
        targets = graph.nodes[:1] if target == "output" else graph.groups.get(target, ())
        pairs = [(row, column) for row in targets for column in graph.groups.get(source, ())]
        return sum(float(graph.edges[graph.nodes.index(row), graph.nodes.index(column)]) for row, column in pairs)

    for ends in ("early", "late"), ("late", "output"):
        assert circuit.edges.loc[ends].tolist()[:3] == compute_interval([sum_edges(graph, *ends) for graph in graphs])
    late = circuit.groups.loc["late"]
    effects = [dictlearn.ablate_group(graph, "late").effect for graph in graphs[:-1]]
    assert late[["effect", "effect_low", "effect_high"]].tolist() == compute_interval([*effects, 0])
    assert late.excess_effect == pytest.approx(late.effect - late.control_effect)
    assert (late.frequency, late.frequency_low, late.frequency_high) == pytest.approx((0.75, 0.3006, 0.9544), abs=1e-4)
    assert ("late", "early") not in circuit.edges.index and circuit.members.loc["late"].prompts.sum() == 6
    for invalid, message in (graphs[:1], "at least 2"), (graphs[:1] * 2, "repeats"):
        with pytest.raises(UserError, match=message):
            dictlearn.merge_graphs(invalid)


@pytest.fixture(scope="module")
def labelled(tiny_run, tmp_path_factory):
    """A copy of a trained dictionary, a graph, and a member of its group "late" that has a manual label."""
    directory = tmp_path_factory.mktemp("labelled") / "dictionary"
    shutil.copytree(tiny_run / "dictionaries/wcc-32", directory)
    features = dictlearn.Features(directory)
    features.gather(tokens=1000).save(features.records_file.path)
    graph = build_graph(features)
    features.set_label(graph.groups["late"][0].feature, "my <b>label</b>")
    return features, graph, graph.groups["late"][0]


def test_manual_label_comes_first_and_survives_labelling(labelled, tmp_path):
    features, _, node = labelled
    file = locate_labels(features.directory, features.dictionary.compute_fingerprint())
    save_labels(file, "model", {node.feature: FeatureLabel("by a model", 0.9)}, {})
    main(["label", str(features.directory), "--tokens", "1500"])
    reopened = dictlearn.Features(features.directory, features.model)
    texts = [label.text for label in reopened.labels[node.feature]]
    assert (texts[0], texts[-1]) == ("my <b>label</b>", "by a model")
    assert "my &lt;b&gt;label" in reopened[node.feature]._repr_html_()
    main(["dashboard", str(features.directory), "--out", str(tmp_path / "dashboard")])
    assert '["my <b>label</b>"' in (tmp_path / "dashboard/data/labels.js").read_text()

    other = dictlearn.Feature(0, node.index)
    reopened.set_label(other, "temporary")
    reopened.set_label(other, None)
    assert all(label.score is not None for label in reopened.labels.get(other, []))
    assert reopened.labels[node.feature][0].text == texts[0]


def test_groups_round_trip_between_python_and_page(labelled, tmp_path, open_page):
    features, graph, node = labelled
    graph.save(tmp_path / "graph.safetensors")
    loaded = dictlearn.load_graph(tmp_path / "graph.safetensors")
    page = open_page(dictlearn.write_graph_page(features, loaded, tmp_path / "page", node_share=0.3))
    graph_json = json.loads((tmp_path / "page/graph.json").read_text())
    assert {entry["node_id"]: entry["clerp"] for entry in graph_json["nodes"]}[
        graph.node_ids[node]
    ] == "my <b>label</b>"
    loaded.remove_group("early")
    loaded.load_groups(tmp_path / "page/graph.json")
    assert loaded.groups == graph.groups

    loaded.set_group("from <i>Python</i>", [node, graph.nodes[-1]])
    loaded.pinned = [graph.nodes[-2]]
    loaded.save_groups(tmp_path / "groups.json")
    page.locator("input[type=file]").set_input_files(tmp_path / "groups.json")
    page.get_by_label("Rename from <i>Python</i>").wait_for()
    page.locator(f"#pinned [value='{graph.node_ids[graph.nodes[-2]]}']").check()
    page.get_by_label("Group name").fill("from the page")
    page.get_by_role("button", name="Group", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save groups").click()
    expected = {**loaded.groups, "from the page": (graph.nodes[-2],)}
    loaded.load_groups(download.value.path())
    assert loaded.groups == expected and not loaded.pinned
