"""Tests that graphs and QK attribution sum to the model's values on every architecture."""

import dataclasses

import pytest
import torch

from dictlearn import Features, LanguageModel, UserError
from dictlearn.attribution import memory
from dictlearn.attribution.ablation import check_by_ablation
from dictlearn.attribution.nodes import build_nodes
from dictlearn.attribution.replacement import ReplacementModel
from dictlearn.model.sites import HookPoint
from support import LAYOUTS, create_random_dictionary, perturb_vectors, tiny_model, tiny_tokenizer

IDS = [0, 20, 21, 1, *range(30, 38)]  # Position 3 is a masked token.


def assert_close(actual, expected):
    torch.testing.assert_close(
        torch.as_tensor(actual), torch.as_tensor(expected), atol=2e-3, rtol=2e-3, check_dtype=False
    )


def build_features(model, kind, reads=None, writes=None, **options):
    dictionary = create_random_dictionary(kind, width=32, model=model, **options)
    for name, hook in ("reads", reads), ("writes", writes):
        if hook:
            dictionary.spec = dataclasses.replace(
                dictionary.spec, **{name: tuple(HookPoint(layer, hook) for layer in dictionary.layers)}
            )
    return Features(dictionary, model)


def assert_exact(graph):
    assert_close(graph.edges.sum(1) + graph.biases + graph.unexpanded, graph.values)
    targets, sources = graph.edges.nonzero()[::7].T
    assert_close(sum(graph.compute_edge_loadings(targets, sources).values()), graph.edges[targets, sources])
    for head, query, key in ("L2H1", -1, 5), ((0, 3), 6, 6):
        attribution = graph.qk(head, query, key)
        assert_close(
            float((attribution.queries.vectors @ attribution.keys.vectors.T).sum()) + attribution.position_bias,
            attribution.score,
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_graph_is_exact_on_every_architecture(layout):
    model = LanguageModel(perturb_vectors(tiny_model(layout)), tiny_tokenizer())
    for kind, options in ("wcc", {}), ("wcc", {"layers": [0, 2]}), ("clt", {"skip": True}):
        graph = build_features(model, kind, **options).attribute(IDS, nodes=60)
        assert_exact(graph)
    logits = model.run_with_cache([IDS], logits_at=torch.ones(1, len(IDS), dtype=torch.bool)).logits[-1]
    if cap := model.unembedding.softcap:
        logits = cap * (logits / cap).atanh()
    assert_close(graph.values[: len(graph.outputs)], logits[[output.token for output in graph.outputs]] - logits.mean())
    assert_close(graph.values[len(graph.outputs) :], graph.activations)


@pytest.mark.parametrize("layout", ["gpt_neox", "gemma2"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("transcoder", {"layers": [1]}),
        ("transcoder", {"top_k": 3}),
        ("transcoder", {"reads": "mlp_normed", "skip": True}),
        ("transcoder", {"reads": "resid_pre", "skip": True}),
        ("transcoder", {"reads": "resid_mid", "writes": "PATH", "skip": True}),
        *(("sae", {"reads": hook, "writes": hook}) for hook in ("resid", "resid_pre", "resid_mid", "mlp_out")),
    ],
)
def test_graph_edges_sum_to_target_values(layout, kind, options):
    model = LanguageModel(perturb_vectors(tiny_model(layout)), tiny_tokenizer())
    if options.get("writes") == "PATH":
        options = options | {"writes": model.resolver.get_module_path(model.blocks) + ".{layer}.mlp"}
    graph = build_features(model, kind, **options).attribute(IDS, nodes=None)
    assert_exact(graph)
    assert not graph.unexpanded.any() and len(graph.features) == graph.active_feature_count


def test_crosscoder_edges_match_frozen_block_gradient():
    """The reference is autograd on GPT-2's own block."""
    model = LanguageModel(perturb_vectors(tiny_model("gpt2", attn_implementation="eager")), tiny_tokenizer())
    features, block = build_features(model, "wcc"), model.blocks[2]
    graph, dictionary = features.attribute(IDS, nodes=None), features.dictionary
    x = model.run_with_cache([IDS], [HookPoint(1)]).acts[HookPoint(1)].requires_grad_()

    class FrozenMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.layer_norm:
                centred = args[0] - args[0].mean(-1, keepdim=True)
                scale = (centred.square().mean(-1, keepdim=True) + kwargs["eps"]).rsqrt().detach()
                return centred * scale * kwargs["weight"] + kwargs["bias"]
            result = func(*args, **(kwargs or {}))
            return result.detach() if func is torch.nn.functional.softmax else result

    with FrozenMode():
        output = block(x, attention_mask=torch.full((1, 1, len(IDS), len(IDS)), -1e9).triu(1))
    nodes = graph.features.tolist()
    for row in [row for row, (layer, _, _) in enumerate(nodes) if layer == 2][::9]:
        _, position, index = nodes[row]
        (gradient,) = torch.autograd.grad(
            output.view(-1, 32)[position] @ dictionary.directions(2)[index, 2], x, retain_graph=True
        )
        expected = [
            gradient[0, source_position] @ dictionary.directions(layer)[source_index, 1]
            for layer, source_position, source_index in nodes
        ]
        assert_close(graph.feature_edges[row], torch.stack(expected) * graph.activations)


def test_head_loading_equals_head_ablation_effect():
    model = LanguageModel(perturb_vectors(tiny_model("gpt_neox")), tiny_tokenizer())
    graph = build_features(model, "wcc").attribute(IDS, nodes=None)
    target = graph.features[-1].tolist()
    source = next(node for node in graph.features.tolist() if node[:2] == [1, 6])
    loadings, row, column = (
        graph.head_loadings(target, source),
        graph.get_node_index(target),
        graph.get_node_index(source),
    )
    assert loadings["residual"] == loadings["MLP 2"] == 0 != loadings["L2H1"]
    graph.replacement.attention[2].pattern[1] = 0
    ((_, targets),) = graph.iterate_targets(torch.tensor([row]))
    edges = graph.replacement.compute_edges(targets)[:, 0]
    ablated_edge = edges[build_nodes(graph.replacement.sources).index(graph.nodes[column])]
    assert float(ablated_edge) == pytest.approx(float(graph.edges[row, column]) - loadings["L2H1"], abs=1e-5)
    with pytest.raises(UserError, match="head loadings differs"):
        graph.head_loadings(target, source)


def test_head_loadings_index_is_a_row_of_features(tiny):
    graph = build_features(tiny, "wcc").attribute(IDS, 60)
    target, source = divmod(int(graph.feature_edges.abs().argmax()), len(graph.features))
    loadings = graph.head_loadings(target, source)
    assert sum(loadings.values()) == pytest.approx(float(graph.feature_edges[target, source]), rel=1e-4)
    assert loadings == graph.head_loadings(graph.features[target], graph.features[source])
    with pytest.raises(UserError, match="60 rows"):
        graph.head_loadings(60, source)


def test_graph_that_exceeds_memory_is_refused_before_allocating(tiny, monkeypatch):
    features, ids = build_features(tiny, "wcc"), [0, *range(2, 500)]
    graph = features.attribute(ids, 1)
    replacement = graph.replacement
    chunks = [chunk for slot in range(-1, 3) for chunk, _ in replacement.get_source_vectors(slot).chunks]
    assert replacement.count_vector_floats() == sum(chunk.numel() for chunk in chunks)

    monkeypatch.setattr(ReplacementModel, "compute_edges", lambda *_: torch.empty(1 << 58, dtype=torch.uint8))
    with pytest.raises(UserError, match="499 tokens ran out of memory"):
        features.attribute(ids, 1)
    monkeypatch.setattr(memory, "MIN_CHECKED_BYTES", 0)
    pattern_bytes = sum(attention.pattern.nbytes for attention in replacement.attention)
    for free_bytes, reason in (
        (pattern_bytes, "freezing the model"),
        (4 * 2000 * len(replacement.sources.kind), "nodes=2,000"),
    ):
        monkeypatch.setattr(memory, "get_free_memory", lambda _, free_bytes=free_bytes: free_bytes)
        with pytest.raises(UserError, match=reason):
            features.attribute(ids, 2000)


def test_attribute_resolves_and_validates_targets(tiny):
    features = build_features(tiny, "clt")
    logits, the_id, of_id = features.logits(IDS)[-1], features.token_id(" the"), features.token_id(" of")
    assert_close(features.attribute(IDS, 5, " the").values[0], logits[the_id] - logits.mean())
    assert_close(features.attribute(IDS, 5, (" the", " of")).values[0], logits[the_id] - logits[of_id])
    (block, index), activation = next(iter(features(IDS)[6].features.items()))
    graph = features.attribute(IDS, 5, (block, 6, index))
    assert_close(graph.values[0], activation)
    assert_exact(graph)
    for target, reason in ((0, 3, 1), "masked"), ("two tokens", "not one token"), ((9, 1), "no feature"):
        with pytest.raises(UserError, match=reason):
            features.attribute(IDS, 5, target)
    with pytest.raises(UserError, match="kinds"):
        build_features(tiny, "acausal").attribute(IDS)


def test_influence_sums_paths_and_partial_graph_scores_lower(tiny):
    features = build_features(tiny, "clt")
    full, partial = (features.attribute(IDS, nodes) for nodes in (None, 20))
    adjacency = torch.zeros(len(full.nodes), len(full.nodes))
    adjacency[: len(full.edges)] = full.edges.abs() / full.edges.abs().sum(1, keepdim=True)
    paths = torch.linalg.inv(torch.eye(len(adjacency)) - adjacency) - torch.eye(len(adjacency))
    torch.testing.assert_close(full.influence, full.weights @ paths[: len(full.outputs)], atol=1e-6, rtol=1e-3)
    assert partial.replacement_score < full.replacement_score and partial.completeness_score < full.completeness_score
    strongest = full.table().iloc[0]
    assert [strongest.layer, strongest.position, strongest.feature] in partial.features.tolist()
    assert 3 not in full.features[:, 1] and not [
        node for node in full.nodes if node.kind == "error" and node.position in (0, 3)
    ]


def test_pruning_keeps_strongest_without_dangling_nodes(tiny):
    graph = build_features(tiny, "clt").attribute(IDS, None)
    unpruned, pruned = graph.pruned(1, 1), graph.pruned()
    assert len(unpruned.weights) > 0.8 * graph.edges[graph.influence[: len(graph.edges)] > 0].count_nonzero()
    assert len(pruned.weights) < len(unpruned.weights) / 3 and graph.influence.argmax() in pruned.nodes
    for index in pruned.nodes.tolist():
        kind = graph.nodes[index].kind
        assert kind in ("output", "embedding") or index in pruned.sources
        assert kind != "feature" or index in pruned.targets


def test_ablation_check_detects_shuffled_edges(tiny):
    features = build_features(tiny, "clt")
    features.dictionary.w_dec.data *= 0.01  # At this scale the frozen model approximates the real one.
    graph = features.attribute(IDS, None)
    result = check_by_ablation(graph, 40)
    assert result.correlation > 0.6 > 0.3 > abs(result.control_correlation)
    graph.edges = graph.edges[torch.randperm(len(graph.edges), generator=torch.Generator().manual_seed(0))]
    assert abs(check_by_ablation(graph, 40).correlation) < 0.3


def test_qk_tables_sum_to_score_and_margin(tiny):
    graph = build_features(tiny, "wcc").attribute(IDS, 5)
    attribution = graph.qk("L2H0", -1, 5)
    sides, pairs = attribution.sides().groupby("side").sum(numeric_only=True), attribution.pairs(10**6)
    assert_close([*sides.contribution, pairs.contribution.sum()], [attribution.score] * 3)
    assert_close(sides.over_runner_up["query"], attribution.score - graph.qk("L2H0", -1, attribution.runner_up).score)
    assert {node.kind for node in attribution.pairs(features_only=True)["query"]} == {"feature"}
