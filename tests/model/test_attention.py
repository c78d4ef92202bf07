"""Tests that decomposed attention equals the model's own eager attention, or is refused with the reason."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from dictlearn import Features, LanguageModel, UserError
from dictlearn.model.attention import AttentionDecomposition, verify_decomposition
from dictlearn.model.attention_logits import AttentionLogitRecorder
from support import GQA, create_random_dictionary, perturb_vectors, tiny_model, tiny_tokenizer

IDS = [0, *range(30, 49)]
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 8, "rope_theta": 1e4}
GEMMA_4 = {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 600}
# Windows, chunks and changes of scale are all shorter than IDS.
CONFIGS = {
    "exaone4": {"sliding_window": 8},  # Block 3 has no rotary embedding, as in the next two.
    "smollm3": {},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 64, "attention_chunk_size": 12, "floor_scale": 4},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16},
    "cohere": {"use_qk_norm": True},
    "hunyuan_v1_dense": {},  # The query norm follows the rotation.
    "gpt_oss": EXPERTS | {"attention_bias": True, "sliding_window": 8},
    "gemma4_text": GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "sliding_window": 8},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
get_tokenizer = cache(tiny_tokenizer)


def create_module(model_type, **options):
    sizes = {"vocab_size": 600, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 512}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "initializer_range": 0.2} | GQA
    config = AutoConfig.for_model(model_type, bos_token_id=0, eos_token_id=1, pad_token_id=None, **sizes | options)
    torch.manual_seed(0)
    module = perturb_vectors(AutoModelForCausalLM.from_config(config).eval())
    for name, buffer in module.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 0.9)
    return module


def build_graph(module, kind="clt", node_count=8):
    model = LanguageModel(module, get_tokenizer())
    return Features(create_random_dictionary(kind, [0, 2], width=32, model=model), model).attribute(IDS, node_count)


@pytest.mark.parametrize("model_type", CONFIGS)
@torch.no_grad()
def test_patterns_and_qk_attribution_match_eager_attention(model_type):
    reference = create_module(model_type, **CONFIGS[model_type])
    reference.set_attn_implementation("eager")
    expected = reference(torch.tensor([IDS]), use_cache=False, output_attentions=True, output_hidden_states=True)
    graph = build_graph(create_module(model_type, **CONFIGS[model_type]))

    logits = expected.logits[0, -1]
    totals = graph.edges.sum(1) + graph.biases + graph.unexpanded
    assert_close(totals[0], logits[graph.outputs[0].token] - logits.mean(), atol=1e-3, rtol=1e-3)
    targets, sources = graph.edges.nonzero()[::5].T
    assert_close(sum(graph.compute_edge_loadings(targets, sources).values()), graph.edges[targets, sources])
    for layer in 0, 3:
        pattern = expected.attentions[layer][0]
        first, second = (graph.qk((layer, 1), -1, key) for key in (13, 17))
        first_sum, second_sum = ((score.queries.vectors @ score.keys.vectors.T).sum() for score in (first, second))
        assert_close(first_sum - second_sum, (pattern[1, -1, 13] / pattern[1, -1, 17]).log(), atol=1e-3, rtol=1e-3)
        assert first.attention == pytest.approx(float(pattern[1, -1, 13]), rel=1e-3)
        actual = AttentionDecomposition(graph.model, layer).compute_pattern(expected.hidden_states[layer][0])
        assert_close(actual, pattern, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32])
def test_recorder_computes_torch_attention(mask_dtype):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    options = {"attn_mask": torch.rand(5, 5).tril().to(mask_dtype)} if mask_dtype else {"is_causal": True, "scale": 0.7}
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    with AttentionLogitRecorder() as recorder:
        actual = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    assert_close(actual, expected)
    assert_close(recorder.logits[0].softmax(-1) @ value.repeat_interleave(2, 1), expected)


def test_queries_that_differ_only_at_late_positions_are_refused():
    def double_late_queries(module, inputs, output):
        output[:, 40:, :8] *= 2

    module = tiny_model("llama")
    module.model.layers[1].self_attn.q_proj.register_forward_hook(double_late_queries)
    model = LanguageModel(module, get_tokenizer())
    block, features = AttentionDecomposition(model, 1), Features(create_random_dictionary(width=32, model=model), model)
    verify_decomposition([block], IDS)
    features.attribute(IDS, 1).qk("L1H0", -1, 3)
    with pytest.raises(UserError, match=r"attention logits of LlamaAttention in block 1 .* on 50 tokens"):
        block.compute_pattern(torch.randn(50, 32))
    with pytest.raises(UserError, match=r"attention logits of LlamaAttention in block 1 .* on 50 tokens"):
        features.attribute([0, *range(2, 51)], 1).qk("L1H0", -1, 3)


@pytest.mark.parametrize(
    ("path", "reason"),
    [("self_attn.v_proj", "output of LlamaAttention in block 1"), ("mlp.up_proj", "output of the MLP in block 1")],
)
def test_graph_refuses_branch_that_mixes_tokens(path, reason):
    module = tiny_model("llama")
    module.model.layers[1].get_submodule(path).register_forward_hook(lambda _, inputs, output: output.cumsum(-2))
    with pytest.raises(UserError, match=reason):
        build_graph(module, "wcc", 40)


def test_graph_refuses_recurrent_quantized_and_offloaded_models():
    with pytest.raises(UserError, match=r"Lfm2ShortConv in block 0 .* is not attention"):
        build_graph(create_module("lfm2", layer_types=["conv", "full_attention"] * 2))
    model = LanguageModel(tiny_model("llama"), get_tokenizer())
    features = Features(create_random_dictionary(width=32, model=model), model)
    layer = model.blocks[2].mlp.up_proj
    for reason, weight in ("quantized", layer.weight.to(torch.uint8)), ("offloaded", layer.weight.to("meta")):
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        with pytest.raises(UserError, match=reason):
            features.attribute(IDS)


@pytest.mark.parametrize(("layout", "dtype"), [("gemma2", torch.bfloat16), ("gpt_neox", torch.float16)])
def test_16_bit_graph_equals_float32_graph(layout, dtype):
    half, full = (perturb_vectors(tiny_model(layout)).to(dtype) for _ in range(2))
    model = LanguageModel(half, get_tokenizer())
    assert model.unembedding  # It is cached before the graph, while the weights have 16 bits.
    actual = Features(create_random_dictionary("wcc", [0, 2], width=32, model=model), model).attribute(IDS, 8)
    expected = build_graph(full.float(), "wcc")
    assert_close(actual.edges, expected.edges)
    source = next(node for node in expected.nodes if node.kind == "error" and node.position == len(IDS) - 1)
    target = expected.features[:, 0].argmax()
    assert actual.head_loadings(target, source) == pytest.approx(expected.head_loadings(target, source), abs=1e-5)
    assert_close(actual.qk("L2H1", -1, 3).keys.vectors, expected.qk("L2H1", -1, 3).keys.vectors)
    assert half.dtype == dtype


def test_graph_with_low_rank_adapter_equals_merged_model():
    class AdaptedLinear(torch.nn.Module):
        def __init__(self, base, update):
            super().__init__()
            self.base, self.update, self.weight, self.in_features = base, update, base.weight, base.in_features

        def forward(self, x):
            return self.base(x) + x @ self.update.T

    adapted, merged = tiny_model("qwen2"), tiny_model("qwen2")
    update, attention = 0.2 * torch.randn(16, 1) @ torch.randn(1, 32), adapted.model.layers[1].self_attn
    attention.v_proj = AdaptedLinear(attention.v_proj, update)
    merged.model.layers[1].self_attn.v_proj.weight.data += update
    assert_close(build_graph(adapted).edges, build_graph(merged).edges, atol=1e-4, rtol=1e-3)
