from inspect import signature

import pytest
import torch

from dictlearn import Features, LanguageModel, UserError
from dictlearn.model.sites import HookPoint
from support import create_random_dictionary, tiny_model, tiny_tokenizer

TEXT = "Assignment statements bind names to values."
TEXT_WITH_SINK = "The state of the Union is strong.\nOur economy grows, and our people work"


def make_features(model, kind="wcc", **options):
    return Features(create_random_dictionary(kind, width=32, model=model, **options), model)


def run_batch(model, sites=()):
    ids = [model.tokens.encode_ids(TEXT), model.tokens.encode_ids(TEXT[:20])]
    return model.run_with_cache(ids, sites, torch.ones(2, len(ids[0]), dtype=torch.bool))


def assert_close(a, b):
    torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["wcc", "clt", "strict", "acausal"])
def test_no_op_intervention_preserves_logits(tiny, kind):
    features, clean = make_features(tiny, kind), run_batch(tiny).logits
    layer = features.spec.feature_layers[0]
    for no_op in features.steer({(layer, 3): 0.0}), features.ablate([]), features.ablate([(layer, 0)]):  # 0 is dead
        with no_op:
            assert torch.equal(run_batch(tiny).logits, clean)
    with features.steer({(layer, 3): 5.0}):
        assert not torch.allclose(run_batch(tiny).logits, clean, atol=0.01)
    assert torch.equal(run_batch(tiny).logits, clean)


@pytest.mark.parametrize(("kind", "options"), [("wcc", {}), ("transcoder", {}), ("sae", {"top_k": 5})])
def test_ablate_subtracts_feature_contribution(tiny, kind, options):
    features = make_features(tiny, kind, **options)
    dictionary, site = features.dictionary, features.spec.writes[1]
    clean = run_batch(tiny, dictionary.spec.sites)
    contribution = (
        dictionary.encode(clean.stack_activations(dictionary.spec.reads)).to_dense()[:, 1, :8]
        @ dictionary.directions(1)[:8, 1]
    )
    with features.ablate((1, index) for index in range(8)):
        changed = run_batch(tiny, dictionary.spec.sites)
    assert contribution.any() and torch.equal(changed.acts[site][:, 0], clean.acts[site][:, 0])
    torch.testing.assert_close(
        changed.acts[site][clean.token_mask], clean.acts[site][clean.token_mask] - contribution, atol=1e-4, rtol=1e-4
    )


def test_intervention_applies_only_on_selected_token_ids(tiny):
    features, site, ids = make_features(tiny), HookPoint(0), tiny.tokens.encode_ids(TEXT)
    clean = tiny.run_with_cache([ids], [site]).acts[site]
    for change in features.steer({(0, 3): 5.0}, on=[ids[4]]), features.ablate([(0, i) for i in range(24)], [ids[4]]):
        with change:
            changed = (tiny.run_with_cache([ids], [site]).acts[site] != clean).any(-1)
        assert changed[0].tolist() == [token_id == ids[4] for token_id in ids]


def test_entry_points_depend_on_dictionary_kind(tiny):
    assert [list(make_features(tiny, kind).spec.get_intervention_slots(0)) for kind in ("wcc", "clt", "acausal")] == [
        [0],
        [0, 1, 2],
        [2],
    ]
    assert make_features(tiny, "strict").spec.writes[0] == HookPoint(1)


def test_generate_is_identical_with_and_without_cache(tiny):
    features = make_features(tiny)
    baseline = features.generate(TEXT, 8)
    for change in features.steer({(0, 3): 9.0}), features.ablate((0, index) for index in range(24)):
        with change:
            assert features.generate(TEXT, 8) == features.generate(TEXT, 8, use_cache=False) != baseline
    with pytest.raises(UserError, match="no feature"), features.ablate([(7, 0)]):
        pass


@pytest.mark.parametrize("kind", ["wcc", "clt", "strict", "acausal"])
def test_intervene_changes_only_selected_positions(tiny, kind):
    features = make_features(tiny, kind)
    spec, dictionary, ids = features.spec, features.dictionary, features.token_ids(TEXT)
    layer, slot = spec.feature_layers[0], spec.get_intervention_slots(0)[0]
    site = spec.writes[slot]
    before = features(ids)[5].features
    ablated, clamped, *_ = (feature for feature in before if feature.layer == layer)
    clean = tiny.run_with_cache([ids], [site]).acts[site][0]
    with features.intervene(ablate=[ablated], steer={(layer, 0): 2.0}, clamp={str(clamped): 7.0}, at=[5]):
        change = tiny.run_with_cache([ids], [site]).acts[site][0] - clean
    directions = dictionary.directions(0, [ablated.index, 0, clamped.index])[:, slot]
    assert_close(change[5], torch.tensor([-before[ablated], 2.0, 7.0 - before[clamped]]) @ directions)
    assert change.any(1).nonzero().tolist() == [[5]]


def test_nested_interventions_use_separate_positions(tiny):
    features, ids = make_features(tiny), tiny.tokens.encode_ids(TEXT)
    clean = tiny.run_with_cache([ids], [HookPoint(0)]).acts[HookPoint(0)][0]
    with features.steer({(0, 3): 500.0}, at=2), features.steer({(0, 4): 1.0}, at=[2, 6]):
        forward = tiny.run_with_cache([ids], [HookPoint(0)])
    first, second = features.dictionary.directions(0, [3, 4])[:, 0]
    torch.testing.assert_close(
        (forward.acts[HookPoint(0)][0] - clean)[[2, 6]], torch.stack([500 * first + second, second])
    )
    assert forward.token_mask[0, 1:].all()  # a large edit does not make a token a sink


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def run_cached(module, ids, prefix_length=4):
    """Return the logits from a KV cache: `prefix_length` tokens in one call, then one token per call."""
    from transformers import DynamicCache

    cache, keyword = (
        DynamicCache(config=module.config),
        "cache" if "cache" in signature(module.forward).parameters else "past_key_values",
    )
    parts = [ids[:, :prefix_length], *ids[:, prefix_length:].split(1, 1)]
    return torch.cat([module(part, use_cache=True, **{keyword: cache}).logits for part in parts], 1)


def run_padded(module, ids, left):
    pads = torch.full((1, 3), 77)  # not a special token, so only the attention mask marks it as padding
    padded_ids = torch.cat([pads, ids] if left else [ids, pads], 1)
    mask = (torch.arange(padded_ids.shape[1]) >= 3 if left else torch.arange(padded_ids.shape[1]) < ids.shape[1])[
        None
    ].long()
    logits = module(padded_ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return logits[:, 3:] if left else logits[:, :-3]


def run_embedded(module, ids):
    return module(inputs_embeds=module.get_input_embeddings()(ids)).logits


@pytest.mark.parametrize("layout", ["gpt_neox", "gpt2", "llama", "opt", "gemma3"])
@pytest.mark.parametrize("selector", [{}, {"at": [2, 6]}, {"on": [25, 27]}])
@torch.no_grad()
def test_intervention_is_identical_across_forward_modes(layout, selector):
    module = tiny_model(layout)
    features = make_features(LanguageModel(Wrapper(module), tiny_tokenizer()), "clt")
    ids = torch.tensor([[0, 21, 22, 23, 1, 25, 26, 27, 28]])  # with an EOS inside
    baseline = module(ids).logits
    with features.intervene(ablate=[(1, index) for index in range(24)], steer={(0, 3): 5.0}, **selector):
        expected = module(ids).logits
        assert not torch.allclose(expected, baseline, atol=0.01)
        assert_close(features.logits(ids), expected[0])
        for logits in (
            run_cached(module, ids),
            run_embedded(module, ids),
            run_padded(module, ids, True),
            run_padded(module, ids, False),
        ):
            assert_close(logits, expected)


@torch.no_grad()
def test_intervention_applies_to_compiled_model_and_hidden_states():
    module, ids = tiny_model("llama"), torch.tensor([[0, 21, 22, 23]])
    compiled = torch.compile(module, backend="eager")
    baseline = compiled(ids).logits
    recorded = module(ids, output_hidden_states=True).hidden_states[1]
    features = make_features(LanguageModel(compiled, tiny_tokenizer()))
    with features.steer({(0, 3): 5.0}):
        assert_close(compiled(ids).logits[0], features.logits(ids))
        change = module(ids, output_hidden_states=True).hidden_states[1] - recorded
    assert_close(change[0, 1:], 5 * features.dictionary.directions(0, [3])[0, :1].expand(3, -1))
    assert_close(compiled(ids).logits, baseline)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate_with_static_cache_or_beams_matches_uncached(options):
    features = make_features(LanguageModel(tiny_model("llama"), tiny_tokenizer()))
    uncached = {key: value for key, value in options.items() if key == "num_beams"} | {"use_cache": False}
    with features.steer({(0, 3): 9.0}, at=[3, len(features.token_ids(TEXT)) + 1]):
        steered = features.generate(TEXT, 6, **options)
        assert steered == features.generate(TEXT, 6, **uncached)
    assert steered != features.generate(TEXT, 6, **options)


@pytest.mark.parametrize("kind", ["wcc", "transcoder"])
@torch.no_grad()
def test_steer_skips_attention_sinks_at_every_layer(pythia, kind):
    dictionary = create_random_dictionary(kind, layers=range(6), width=512, model=pythia)
    features, ids = Features(dictionary, pythia), torch.tensor([pythia.tokens.encode_ids(TEXT_WITH_SINK)])
    (sink,) = (token.position for token in features(TEXT_WITH_SINK) if token.masked)
    assert not pythia.run_with_cache(ids.tolist(), [HookPoint(0)]).sink_mask.any()
    for layer in 0, 2, 5:
        site, calls = dictionary.spec.writes[layer], []
        clean = pythia.run_with_cache(ids.tolist(), [site]).acts[site][0]
        with features.steer({(layer, 5): 0.1}):
            changed = (pythia.run_with_cache(ids.tolist(), [site]).acts[site][0] != clean).any(1)
            with pythia.blocks[0].register_forward_hook(lambda *_, calls=calls: calls.append(1)):
                full_logits = pythia.module(ids).logits
            cached_logits = run_cached(pythia.module, ids)
        assert (~changed).nonzero().flatten().tolist() == [0, sink] and calls == [1]
        torch.testing.assert_close(cached_logits.log_softmax(-1), full_logits.log_softmax(-1), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.steer({(0, 1): 1}, on=[-1]), "token ids must be"),
        (lambda f: f.steer({(0, 1): 1}, on=[0]), "no token that has features"),
        (lambda f: f.steer({(0, 1): 1}, on="a"), "whole numbers"),
        (lambda f: f.steer({(0, 1): 1}, at=[-1]), "count from the start"),
        (lambda f: f.steer({(0, 1): 1}, at=[0]), "Position 0 is masked"),
        (lambda f: f.steer({(0, 1): float("nan")}), "is nan"),
        (lambda f: f.steer([(0, 1)]), "takes a dict"),
        (lambda f: f.ablate([0, 1]), "not a feature"),
        (lambda f: f.intervene(ablate=[(0, 1)], steer={(0, 1): 1}), "two different changes"),
    ],
)
def test_intervention_rejects_invalid_arguments(tiny, call, message):
    with pytest.raises(UserError, match=message), call(make_features(tiny)):
        pass
    assert not tiny.interventions.active


def test_intervention_warns_if_position_is_not_reached(tiny):
    features = make_features(tiny)
    with pytest.raises(UserError, match="changed nothing"), features.steer({(0, 1): 1.0}, at=[99]):
        features.logits(TEXT)


@pytest.mark.parametrize("kind", ["wcc", "clt", "strict", "acausal"])
def test_gradients_match_finite_differences(kind):
    features = make_features(LanguageModel(tiny_model().double(), tiny_tokenizer()), kind)
    layer, target = features.spec.feature_layers[0], features.token_id(" the")
    gradients = features.gradients(TEXT, " the", position=8)
    for position, index in (3, 5), (8, 7), (9, 7):
        logits = []
        for amount in 0.01, -0.01:
            with features.steer({(layer, index): amount}, at=position):
                logits.append(features.logits(TEXT)[8, target])
        assert float(gradients.values[position, 0, index]) == pytest.approx(
            float(logits[0] - logits[1]) / 0.02, abs=2e-3
        )
    assert gradients.values[8].any() and not gradients.values[0].any()
    top = gradients.table().iloc[0]
    gradient = gradients.values[top.position, features.spec.feature_layers.index(top.layer), top.feature]
    assert top.attribution == pytest.approx(
        float(gradient) * features(TEXT)[top.position - 1].features[top.layer, top.feature]
    )
    doubled = features.gradients(TEXT, lambda logits: 2 * logits[target], position=8)
    assert_close(doubled.values, 2 * gradients.values)


def test_intervention_is_reusable_and_gradients_work_in_inference_mode(tiny):
    features = make_features(tiny)
    steering, logits = features.steer({(0, 3): 5.0}), []
    for _ in range(2):
        with steering:
            logits.append(features.logits(TEXT))
    assert torch.equal(*logits) and not torch.equal(logits[0], features.logits(TEXT))
    with torch.inference_mode():
        inference_values = features.gradients(TEXT, 7).values
    assert torch.equal(inference_values, features.gradients(TEXT, 7).values)


@pytest.mark.parametrize("method", ["clamp", "steer"])
def test_amounts_by_token_equal_edits_at_positions(tiny, method):
    features = make_features(tiny)
    edit, amounts = getattr(features, method), torch.full((1, len(features.token_ids(TEXT))), torch.nan)
    amounts[0, 2], amounts[0, 4] = 5, 9
    with edit({(0, 3): 5.0}, at=2), edit({(0, 3): 9.0}, at=4):
        expected = features.logits(TEXT)
    with edit({(0, 3): amounts}):
        assert_close(features.logits(TEXT), expected)
    with pytest.raises(UserError, match="one amount for each"), edit({(0, 3): amounts[:, 1:]}):
        features.logits(TEXT)
