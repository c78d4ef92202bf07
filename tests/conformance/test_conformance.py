"""A sample of the sweep, and the checks that a model undergoes when it is used."""

import copy

import pytest
import torch
from conformance.miniatures import create_miniature
from conformance.sweep import IDS, check_architecture
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import dictlearn
from dictlearn import Features, LanguageModel, UserError
from dictlearn.model.sites import HookPoint
from support import PYTHIA, create_random_dictionary, load_run_weights, tiny_model, tiny_tokenizer


@pytest.mark.parametrize(
    ("model_type", "supported_count"),
    [("mistral3", 6), ("smollm3", 6), ("qwen3_5_text", 4), ("gemma3n_text", 4), ("gpt_oss", 6), ("roberta", 0)],
)
def test_architecture_is_right_or_refused(model_type, supported_count, tmp_path):
    outcomes = [*check_architecture(create_miniature(model_type), tmp_path).values()]
    assert outcomes == ["yes"] * supported_count + ["refused"] * (6 - supported_count)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gemma4_text", "post_feedforward_layernorm"), ("llama4_text", "feed_forward"), ("lfm2", "feed_forward")],
)
def test_mlp_hook_points_resolve(model_type, name):
    model, outputs = LanguageModel(create_miniature(model_type)), []
    for block in model.blocks:
        block.get_submodule(name).register_forward_hook(lambda _, inputs, output: outputs.append(output[0].clone()))
    sites = [HookPoint(layer, hook) for layer in range(len(model.blocks)) for hook in ("mlp_in", "mlp_out")]
    acts = model.run_with_cache([IDS], sites, torch.ones(1, len(IDS), dtype=torch.bool)).acts
    assert_close([acts[site][0] for site in sites[1::2]], outputs)


@pytest.mark.parametrize(("model_type", "reason"), [("recurrent_gemma", "Cache"), ("rwkv", "`state`")])
def test_generation_state_outside_the_cache_is_refused(model_type, reason):
    model = LanguageModel(create_miniature(model_type), tiny_tokenizer())
    features = Features(create_random_dictionary("sae", width=32, model=model), model)
    expected = features.generate(IDS, 3, use_cache=False)
    with features.steer({(1, 3): 0.0}):
        assert features.generate(IDS, 3, use_cache=False) == expected
    with pytest.raises(UserError, match=f"{reason}.*use_cache=False"), features.steer({(1, 3): 0.0}):
        features.generate(IDS, 3)


def test_padding_that_changes_rotary_frequencies_is_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 64}
    model = LanguageModel(tiny_model("llama", rope_parameters={"rope_type": "longrope", "rope_theta": 1e4} | factors))
    model.run_with_cache([IDS, IDS * 2], [HookPoint(1)])
    model.run_with_cache([IDS * 4], [HookPoint(1)])
    with pytest.raises(UserError, match="padding to 128 tokens"):
        model.run_with_cache([IDS, IDS * 4], [HookPoint(1)])


@pytest.mark.parametrize(
    "change",
    [{"rms_norm_eps": 1e-3}, {"hidden_act": "gelu"}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}],
)
def test_same_weights_under_another_config_are_refused(change):
    fingerprint = LanguageModel(tiny_model("llama")).fingerprint
    fingerprint.verify_same_model(
        LanguageModel(tiny_model("llama", attention_dropout=0.1, use_cache=False)).fingerprint
    )
    with pytest.raises(UserError, match=next(iter(change))):
        fingerprint.verify_same_model(LanguageModel(tiny_model("llama", **change)).fingerprint)


def test_gradients_of_a_bfloat16_model_are_the_float32_ones():
    rounded = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.bfloat16)
    models = LanguageModel(rounded), LanguageModel(copy.deepcopy(rounded).float())
    dictionary = create_random_dictionary("sae", [1], width=512, model=models[1])
    actual, expected = (
        Features(dictionary, model).gradients("He read the Rosetta", " Stone").values for model in models
    )
    assert_close(actual, expected)
    assert {parameter.dtype for parameter in rounded.parameters()} == {torch.bfloat16}


def test_offloaded_model_trains_and_reads_as_in_memory(settings, tmp_path):
    device_map = dict.fromkeys(["gpt_neox.emb_dropout", "gpt_neox.rotary_emb", "gpt_neox.layers.0"], "cpu")
    offloaded_paths = "embed_in", "layers.1", "layers.2", "final_layer_norm"
    device_map |= {f"gpt_neox.{path}": "disk" for path in offloaded_paths} | {"lm_head": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path / "offload"}
    module = AutoModelForCausalLM.from_pretrained(settings["model.name"], **options)
    assert any(parameter.is_meta for parameter in module.parameters())
    settings = settings | {"train.tokens": 640, "model.products": "exact"}
    dictlearn.train(settings, tmp_path / "offloaded", model=module)
    dictlearn.train(settings, tmp_path / "expected")
    assert_close(load_run_weights(tmp_path / "offloaded"), load_run_weights(tmp_path / "expected"))
    offloaded, expected = Features(tmp_path / "expected", module), Features(tmp_path / "offloaded")
    assert offloaded.gather(tokens=300)[1, 5] == expected.gather(tokens=300)[1, 5]
    with offloaded.steer({(0, 1): 2.0}), expected.steer({(0, 1): 2.0}):
        assert offloaded.generate(IDS, 4) == expected.generate(IDS, 4)


def test_quantized_model_trains_and_reads(settings, tmp_path):
    tiny_model("llama", hidden_size=64, head_dim=32).save_pretrained(tmp_path / "model")
    options = {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "device_map": "cpu",
    }
    AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options).save_pretrained(tmp_path / "quantized")
    tiny_tokenizer().save_pretrained(tmp_path / "quantized")
    dictlearn.train(settings | {"model.name": str(tmp_path / "quantized"), "train.tokens": 2560}, tmp_path / "run")
    features = Features(tmp_path / "run")
    with torch.no_grad():
        streams = features.model.module(torch.tensor([IDS]), output_hidden_states=True).hidden_states[1]
    expected = features.dictionary.encode(streams[0, :, None].expand(-1, 3, -1)).to_dense()[1:, 0]
    assert expected.any()
    assert_close(torch.from_numpy(features.read([IDS]).matrix.toarray()[1:, :50]), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(UserError, match="quantized"):
        features.attribute(IDS, 5)
