import pytest
import torch

from dictlearn import LanguageModel
from dictlearn.model import precision
from dictlearn.model.matmul import AutocastMatmulMode, get_linear_weight
from dictlearn.model.sites import HookPoint
from support import PYTHIA, read_prose, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("layout", ["gpt2", "gpt_neox", "llama"])
def test_cpu_forward_pass_matches_transformers(tmp_path, layout):
    reference = tiny_model(layout)
    reference.save_pretrained(tmp_path)
    ids = torch.randint(2, 600, (2, 200), generator=torch.Generator().manual_seed(0))
    actual = (
        LanguageModel.load(str(tmp_path), device=torch.device("cpu"))
        .run_with_cache(ids.tolist(), [HookPoint(1)])
        .acts[HookPoint(1)]
    )
    expected = reference(ids, output_hidden_states=True).hidden_states[2].detach()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "layers"), [("distilbert/distilgpt2", [0]), (PYTHIA, [2, 5])])
def test_choose_precision_bounds_error_on_held_out_text(name, layers, monkeypatch):
    """Rounding Pythia's attention to bfloat16 changes its late blocks by a quarter of their variance."""
    if not precision.has_cpu_bfloat16():  # Substitute the GPU's autocast path, which any CPU can run slowly.
        monkeypatch.setattr(precision, "has_cpu_bfloat16", lambda: True)
        monkeypatch.setattr(precision, "CpuMatmulMode", lambda layers: create_autocast(model, layers))
    model, sites = LanguageModel.load(name, device=torch.device("cpu")), [*map(HookPoint, layers)]
    sequences = [model.tokens.encode_ids(" ".join(read_prose()[start : start + 9]))[:200] for start in (0, 9)]
    selected = precision.choose_precision(model, sites, sequences[:1])
    assert selected.name.startswith("bfloat16 for MLPs" if name == PYTHIA else "bfloat16 for all layers")
    expected, actual = (
        model.run_with_cache(sequences[1:], sites, products=products).stack_activations(sites)
        for products in (None, selected.matmul_mode)
    )
    error = (actual - expected).square().mean((0, 2)) / expected.var(0).mean(-1)
    assert 0 < error.max() < precision.MAX_ERROR
    assert precision.choose_precision(model, sites, [], selected.name).name == selected.name
    assert precision.choose_precision(model, sites, sequences, "float32") == precision.FULL_PRECISION


def create_autocast(model, rounded_layers):
    float32_layers = {layer for layer in model.blocks.modules() if get_linear_weight(layer) is not None} - set(
        rounded_layers
    )
    return AutocastMatmulMode("cpu", torch.bfloat16, float32_layers, allows_tf32=True)


@pytest.mark.parametrize("layout", ["gpt2", "gpt_neox", "llama", "gemma2", "bloom"])
def test_autocast_preserves_float32_layers_and_attention(layout):
    model, sites = LanguageModel(tiny_model(layout), tiny_tokenizer()), [HookPoint(0, "attn_out"), HookPoint(0)]
    mlps = [layer for block in model.blocks for layer in block.mlp.modules()]
    ids, original_precision = [list(range(2, 40))], torch.backends.cuda.matmul.fp32_precision
    expected, actual = (
        model.run_with_cache(ids, sites, products=products).acts for products in (None, create_autocast(model, mlps))
    )
    attention_error, block_error = ((actual[site] - expected[site]).abs().max() for site in sites)
    assert attention_error < 1e-4 < block_error < 0.5
    assert torch.backends.cuda.matmul.fp32_precision == original_precision and not torch.is_autocast_enabled("cpu")
