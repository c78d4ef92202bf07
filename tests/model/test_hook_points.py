"""Compares hook points, logits and heads with the forward pass of a tiny random model of every family."""

import dataclasses

import pytest
import torch

from dictlearn import Features, LanguageModel, UserError
from dictlearn.model.attention import AttentionDecomposition, verify_decomposition
from dictlearn.model.sites import HookPoint
from support import LAYOUTS, create_random_dictionary, perturb_vectors, tiny_model, tiny_tokenizer

IDS = [[0, *range(20, 31)], [0, *range(50, 61)]]
ALL_TOKENS = torch.ones(2, 12, dtype=torch.bool)
PARALLEL_LAYOUTS = "gpt_neox", "phi", "gptj", "cohere", "falcon", "falcon_40b"
PRE, MID, POST, ATTENTION, MLP_IN, MLP_OUT = SITES = [
    HookPoint(1, hook) for hook in ("resid_pre", "resid_mid", "resid", "attn_out", "mlp_in", "mlp_out")
]


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def model(layout):
    return LanguageModel(perturb_vectors(tiny_model(layout)), tiny_tokenizer())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4 * float(expected.abs().max()), rtol=0)


def test_hook_points_sum_to_hidden_states(model, layout):
    acts = model.run_with_cache(IDS, SITES).acts
    hidden = model.module(torch.tensor(IDS), output_hidden_states=True).hidden_states
    assert_close(acts[PRE], hidden[1].detach())
    assert_close(acts[PRE] + acts[ATTENTION] + acts[MLP_OUT], hidden[2].detach())
    assert_close(acts[POST], hidden[2].detach())
    assert_close(acts[MID], acts[PRE] if layout in PARALLEL_LAYOUTS else acts[PRE] + acts[ATTENTION])


def test_edits_propagate_to_residual_stream(model, layout):
    clean, shift = model.run_with_cache(IDS, SITES).acts, torch.randn(32)
    with model.apply_edits({MLP_OUT: lambda x: x + shift}):
        assert_close(model.run_with_cache(IDS, SITES).acts[POST], clean[POST] + shift)
    with model.apply_edits({MID: lambda x: x + shift}):
        edited = model.run_with_cache(IDS, SITES).acts
    assert_close(edited[MID], clean[MID] + shift)
    assert_close(edited[POST], edited[MID] + edited[MLP_OUT] + (layout in PARALLEL_LAYOUTS) * edited[ATTENTION])
    with model.apply_edits({MLP_IN: lambda x: x.flip(0)}):  # The MLP's output depends only on mlp_in.
        assert_close(model.run_with_cache(IDS, SITES).acts[MLP_OUT], clean[MLP_OUT].flip(0))


def test_unembedding_effects_match_model_logits(model):
    """With the norm's scale frozen, removing a direction from the final residual stream removes its logit effect."""
    last_site = HookPoint(2)
    output = model.run_with_cache(IDS, [last_site], ALL_TOKENS)
    stream, unembedding = output.acts[last_site].flatten(0, 1), model.unembedding
    assert_close(unembedding.compute_logits(stream), output.logits)
    logits = (
        output.logits
        if not unembedding.softcap
        else unembedding.softcap * (output.logits / unembedding.softcap).atanh()
    )
    effects = stream * unembedding.norm.compute_scale(stream) @ unembedding.compute_logit_effects(600).T
    difference = logits[0] - logits[1]  # The biases cancel in the difference.
    assert_close(effects[0] - effects[1], difference - difference.mean())


def test_attention_heads_sum_to_attention_output(model):
    assert (
        max(verify_decomposition([AttentionDecomposition(model, layer) for layer in range(3)], IDS[0]).values()) < 1e-4
    )


def test_mlp_normed_equals_mlp_in_before_gain(model, layout):
    architecture, normed = model.resolver.get_architecture(1), HookPoint(1, "mlp_normed")
    if not architecture.mlp_norm:
        with pytest.raises(UserError, match="no norm"):
            model.run_with_cache(IDS, [normed])
        return
    norm, acts = model.resolver.get_norm(1, architecture.mlp_norm), model.run_with_cache(IDS, [normed, MLP_IN]).acts
    assert_close(acts[normed] * norm.gain + norm.shift, acts[MLP_IN])
    with model.apply_edits({normed: lambda x: x + 1}):
        assert_close(model.run_with_cache(IDS, [MLP_IN]).acts[MLP_IN], acts[MLP_IN] + norm.gain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_layout_detection_is_independent_of_dtype(model, layout, dtype):
    half = LanguageModel(perturb_vectors(tiny_model(layout)).to(dtype), model.tokenizer)
    assert half.resolver.architectures == model.resolver.architectures


def test_attention_applies_sliding_window():
    model = LanguageModel(tiny_model("mistral", sliding_window=4), tiny_tokenizer())
    assert (
        max(verify_decomposition([AttentionDecomposition(model, layer) for layer in range(3)], IDS[0]).values()) < 1e-4
    )


def test_gemma2_preserves_attention_softcap():
    options = {"attn_logit_softcapping": 0.5}
    expected = tiny_model("gemma2", attn_implementation="eager", **options)(torch.tensor(IDS)).logits.detach()
    actual = (
        LanguageModel(tiny_model("gemma2", **options), tiny_tokenizer())
        .run_with_cache(IDS, logits_at=ALL_TOKENS)
        .logits
    )
    assert_close(actual, expected.flatten(0, 1))


def create_unknown_layout_model():
    """Return a model with Llama's module names, whose block 1 is not the sum of its input and branches."""
    module = tiny_model("llama")
    block = module.model.layers[1]
    forward = block.forward
    block.forward = lambda hidden_states, *args, **kwargs: (hidden_states + forward(hidden_states, *args, **kwargs)) / 2
    return module


@pytest.mark.parametrize(
    "module",
    [create_unknown_layout_model, lambda: tiny_model("opt", do_layer_norm_before=False, word_embed_proj_dim=16)],
)
def test_unknown_layout_rejects_inner_hook_points_only(module):
    model = LanguageModel(module(), tiny_tokenizer())
    for site in MID, ATTENTION, MLP_IN, MLP_OUT:
        with pytest.raises(UserError, match=r"block 1 .* unknown layout"):
            model.run_with_cache(IDS, [site])
    output = model.run_with_cache(IDS, [POST, HookPoint(2)], ALL_TOKENS)
    assert_close(
        output.acts[POST], model.module(torch.tensor(IDS), output_hidden_states=True).hidden_states[2].detach()
    )
    assert_close(model.unembedding.compute_logits(output.acts[HookPoint(2)].flatten(0, 1)), output.logits)


def test_unembedding_rejects_unknown_logit_function():
    module = tiny_model()
    head = module.get_output_embeddings()
    head.forward = lambda x: torch.nn.functional.linear(x, head.weight).sin()
    with pytest.raises(UserError, match="unknown way"):
        LanguageModel(module, tiny_tokenizer()).unembedding  # noqa: B018


@pytest.mark.parametrize(
    ("layout", "output_hook"),
    [("bloom", "transformer.h.1.mlp"), ("granite", "model.layers.1.mlp"), ("gemma2", "mlp_out")],
)
def test_format_1_migration_preserves_hook_points(layout, output_hook):
    model = LanguageModel(tiny_model(layout), tiny_tokenizer())
    dictionary = create_random_dictionary("transcoder", layers=[1], width=32, model=model)
    assert Features(dictionary, model).spec.writes == (MLP_OUT,)
    dictionary.spec = dataclasses.replace(dictionary.spec, models=(model.fingerprint._replace(sketch=""),))
    assert Features(dictionary, model).spec.sites == (MLP_IN, HookPoint(1, output_hook))
