"""Compute reference outputs in the peer libraries' Python environment. Usage: peer.py DIRECTORY.

Loads and runs the dictlearn exports in DIRECTORY/ours. Creates synthetic versions of published dictionaries in
DIRECTORY/theirs and loads each with its native library. TransformerLens provides the activations for those that need a
real model. SAEBench checks and scores the exports in DIRECTORY/saebench.
Each result is saved as `io.safetensors` in the directory of its dictionary.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import sae_lens
import sparsify
import torch
import yaml
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
from sae_bench.evals.core import main as core_evaluation
from sae_bench.sae_bench_utils.general_utils import load_and_format_sae
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.loading.pretrained_saes_directory import get_norm_scaling_factor, get_pretrained_saes_directory
from sae_lens.saes import transcoder
from safetensors.torch import load_file, save_file
from transformer_lens import HookedTransformer

root = Path(sys.argv[1])
x = load_file(root / "x.safetensors")["x"].transpose(0, 1)
torch.set_grad_enabled(False)
torch.manual_seed(0)


def save_tensors(directory, **tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, directory / "io.safetensors")


def randomize_parameters(module):
    for parameter in module.parameters():
        parameter.normal_()
    return module


for directory in root.glob("ours/saelens-*"):
    parts = [sae_lens.SAE.load_from_disk(path) for path in sorted(directory.glob("layer_*")) or [directory]]
    acts = torch.stack([sae.encode(rows) for sae, rows in zip(parts, x)], 1)
    save_tensors(directory, acts=acts, out=torch.stack([sae(rows) for sae, rows in zip(parts, x)], 1))

for directory in root.glob("ours/circuit-tracer-*"):
    config = yaml.safe_load((directory / "config.yaml").read_text())
    hooks = config["feature_input_hook"], config["feature_output_hook"]
    options = {"dtype": torch.float32, "device": torch.device("cpu")}
    if config["model_kind"] == "transcoder_set":
        paths = {i: str(directory / f"layer_{i}.safetensors") for i in range(len(x))}
        model = load_transcoder_set(paths, "", *hooks, **options)
    else:
        model = load_clt(str(directory), *hooks, **options)
    acts = model.encode(x)
    save_tensors(directory, acts=acts.transpose(0, 1), out=model.decode(acts, x).transpose(0, 1))

sizes = {"d_in": 16, "d_sae": 20, "metadata": sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.hook_resid_mid")}
mlp = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.mlp.hook_in", hook_name_out="blocks.1.hook_mlp_out")
top_k = {"k": 3, "rescale_acts_by_decoder_norm": True}
for name, sae in {
    "standard": sae_lens.StandardSAE(sae_lens.StandardSAEConfig(**sizes)),
    "jumprelu": sae_lens.JumpReLUSAE(sae_lens.JumpReLUSAEConfig(**sizes)),
    "gated": sae_lens.GatedSAE(sae_lens.GatedSAEConfig(**sizes)),
    "topk": sae_lens.TopKSAE(sae_lens.TopKSAEConfig(**top_k, **sizes)),
    "topk_transcoder": transcoder.TopKSkipTranscoder(
        transcoder.TopKSkipTranscoderConfig(d_out=16, apply_b_dec_to_input=False, **top_k, **sizes | {"metadata": mlp})
    ),
}.items():
    randomize_parameters(sae).save_model(directory := root / "theirs" / f"saelens-{name}")
    save_tensors(directory, acts=sae.encode(x[0]), out=sae(x[0]))


def save_sparsify_outputs(directory):
    result = sparsify.SparseCoder.load_from_disk(directory)(x[0])
    acts = torch.zeros(x.shape[1], 20).scatter(1, result.latent_indices, result.latent_acts)
    save_tensors(directory, acts=acts, out=result.sae_out)


for name, options in {"layers.1": {}, "layers.2.mlp": {"transcode": True, "skip_connection": True}}.items():
    coder = randomize_parameters(sparsify.SparseCoder(16, sparsify.SparseCoderConfig(k=3, num_latents=20, **options)))
    coder.save_to_disk(directory := root / "theirs/sparsify" / name)
    save_sparsify_outputs(directory)

# An older transcoder has no `transcode` key. sparsify then subtracts b_dec from its input, as its trainer did.
directory = shutil.copytree(directory, root / "theirs/sparsify-legacy/layers.2.mlp")
config = {"expansion_factor": 32, "normalize_decoder": True, "num_latents": 20, "k": 3, "multi_topk": False}
(directory / "cfg.json").write_text(json.dumps(config | {"skip_connection": True, "d_in": 16}))
save_sparsify_outputs(directory)


def load_from_registry(release, sae_id, directory):
    """Load an SAE with `SAE.from_pretrained`, with Hub downloads redirected to the files in `directory`."""

    def get_local_file(repo_id, filename, **_):
        if not (paths := list(directory.rglob(Path(filename).name))):
            raise loaders.EntryNotFoundError(filename)
        return str(paths[0])

    def get_shapes(repo_id, filename):
        return {name: list(tensor.shape) for name, tensor in load_file(get_local_file(repo_id, filename)).items()}

    with (
        patch.object(loaders, "hf_hub_download", get_local_file),
        patch.object(loaders, "get_safetensors_tensor_shapes", get_shapes),
    ):
        return sae_lens.SAE.from_pretrained(release, sae_id)


def save_registry_outputs(release, sae_id, directory, inputs):
    sae = load_from_registry(release, sae_id, directory)
    save_tensors(directory, x=inputs, acts=sae.encode(inputs), out=sae(inputs))


def make_weights(width, features):
    shapes = {"W_enc": (width, features), "W_dec": (features, width), "b_enc": (features,), "b_dec": (width,)}
    return {name: torch.randn(shape) / width**0.5 for name, shape in shapes.items()}


def make_release_directory(release, sae_id):
    entry = get_pretrained_saes_directory()[release]
    directory = root / "theirs" / entry.repo_id / entry.saes_map[sae_id]
    directory.mkdir(parents=True)
    return directory


# The GPT-2 releases run on distilgpt2, which has the same d_model.
ids = torch.tensor([[50256, 464, 3139, 286, 4881, 318, 6342, 13]])
model = None
for release, hook, overrides in [
    ("gpt2-small-res-jb", "blocks.3.hook_resid_pre", {"hook_point": "blocks.3.hook_resid_pre"}),
    (
        "gpt2-small-mlp-tm",
        "blocks.2.hook_mlp_out",
        {"hook_name": "blocks.2.hook_mlp_out", "normalize_activations": True},
    ),
]:
    directory = make_release_directory(release, hook)
    config = {"model_name": "gpt2-small", "d_in": 768, "d_sae": 20, "context_size": 128, "dtype": "torch.float32"}
    (directory / "cfg.json").write_text(json.dumps(config | overrides))
    save_file(make_weights(768, 20), directory / "sae_weights.safetensors")
    sae = load_from_registry(release, hook, directory)
    model = model or HookedTransformer.from_pretrained_no_processing(
        "distilgpt2", **sae.cfg.metadata.model_from_pretrained_kwargs
    )
    stream = model.run_with_cache(ids, names_filter=hook)[1][hook][0, 1:]
    save_tensors(directory, ids=ids[0], acts=sae.encode(stream), out=sae(stream), target=stream)

# SAEBench's interface check, and its core evaluation, on a model that is not centred.
sys.path.append(str(Path(__file__).parents[2]))
from dictlearn.errors import UserError  # noqa: E402
from dictlearn.interop.saebench import SAEBenchAdapter  # noqa: E402

raw_model = HookedTransformer.from_pretrained_no_processing("distilgpt2")
for directory in root.glob("saebench/*"):
    try:
        _, adapter, _ = load_and_format_sae(directory.name, SAEBenchAdapter(directory), "cpu")
    except UserError as error:
        (directory / "error.txt").write_text(str(error))
        continue
    assert adapter.check_decoder_norms()
    with patch.object(HookedTransformer, "from_pretrained", return_value=raw_model):  # It is already loaded.
        adapter.test_sae(adapter.cfg.model_name)
    dataset = datasets.Dataset.from_dict({"input_ids": ids.tolist() * 4})
    store = sae_lens.ActivationsStore.from_sae(raw_model, adapter, dataset, context_size=ids.shape[1])
    config = core_evaluation.CoreEvalConfig(
        batch_size_prompts=2,
        n_eval_reconstruction_batches=1,
        n_eval_sparsity_variance_batches=1,
        compute_kl=True,
        compute_ce_loss=True,
        compute_l2_norms=True,
        compute_sparsity_metrics=True,
        compute_featurewise_weight_based_metrics=True,
    )
    scores, _ = core_evaluation.run_evals(adapter, store, raw_model, config, ignore_tokens={int(ids[0, 0])})
    stream = raw_model.run_with_cache(ids, names_filter=adapter.cfg.hook_name)[1][adapter.cfg.hook_name][0, 1:]
    l0 = torch.tensor(scores["sparsity"]["l0"])
    save_tensors(directory, ids=ids[0], acts=adapter.encode(stream), out=adapter(stream), l0=l0)

# Gemma Scope's widths are fixed by its paths, so these have 2,304 dimensions and 4,096 features.
wide_inputs = torch.randn(8, 2304)
directory = make_release_directory("gemma-scope-2b-pt-res", "embedding/width_4k/average_l0_6")
np.savez(
    directory / "params.npz",
    threshold=np.full(4096, 0.02, "f4"),
    **{k: v.numpy() for k, v in make_weights(2304, 4096).items()},
)
save_registry_outputs("gemma-scope-2b-pt-res", "embedding/width_4k/average_l0_6", directory, wide_inputs)

directory = make_release_directory("gemma-scope-2-1b-pt-transcoders", "transcoder/layer_13_width_16k_l0_big_affine")
tensors = {name.lower(): tensor for name, tensor in make_weights(16, 20).items()}
save_file(
    tensors | {"threshold": torch.rand(20), "affine_skip_connection": torch.randn(16, 16)},
    directory / "params.safetensors",
)
save_registry_outputs("gemma-scope-2-1b-pt-transcoders", "transcoder/layer_13_width_16k_l0_big_affine", directory, x[0])


def make_tensors(**shapes):
    return {name.replace("__", "."): torch.randn(shape) for name, shape in shapes.items()}


# The state dict of each dictionary_learning class. SAELens takes the class from config.json, not from the release.
linear = make_tensors(encoder__weight=(20, 16), decoder__weight=(16, 20))
biased, buffers = linear | make_tensors(encoder__bias=20), {"k": torch.tensor(3), "threshold": torch.tensor(1.5)}
release = "llama-3.1-8b-instruct-andyrdt"
sae_id = next(iter(get_pretrained_saes_directory()[release].saes_map))
for class_name, state in {
    "AutoEncoder": biased | make_tensors(bias=16),
    "AutoEncoderTopK": biased | make_tensors(b_dec=16) | buffers | {"threshold": torch.tensor(15.0)},
    "BatchTopKSAE": biased | make_tensors(b_dec=16) | buffers,
    "MatryoshkaBatchTopKSAE": make_weights(16, 20) | buffers | {"group_sizes": torch.tensor([5, 15])},
    "JumpReluAutoEncoder": make_weights(16, 20) | {"threshold": torch.rand(20)},
    "GatedAutoEncoder": linear | make_tensors(decoder_bias=16, r_mag=20, gate_bias=20, mag_bias=20),
}.items():
    (directory := root / "theirs/dictionary-learning" / class_name).mkdir(parents=True)
    trainer = {"dict_class": class_name, "activation_dim": 16, "dict_size": 20, "k": 3, "layer": 3}
    trainer |= {"lm_name": "meta-llama/Llama-3.1-8B-Instruct", "submodule_name": "resid_post_layer_3"}
    (directory / "config.json").write_text(json.dumps({"trainer": trainer, "buffer": {"io": "out", "ctx_len": 1024}}))
    torch.save(state, directory / "ae.pt")
    save_registry_outputs(release, sae_id, directory, x[0])

# Qwen-Scope's feature count and k are fixed by the repository's name. Only d_model is reduced.
(directory := root / "theirs/Qwen/SAE-Res-Qwen3-1.7B-Base-W32K-L0_50").mkdir(parents=True)
torch.save(make_tensors(W_enc=(32768, 16), W_dec=(16, 32768), b_enc=32768, b_dec=16), directory / "layer5.sae.pt")
with patch.dict(loaders.QWEN_SCOPE_MODEL_INFO, {"Qwen3-1.7B-Base": ("Qwen/Qwen3-1.7B-Base", 16)}):
    save_registry_outputs("qwen-scope-3-1.7b-base-w32k-l50", "layer5", directory, x[0])

# Llama Scope. SAELens takes the scale from its registry, and dictlearn from the mean norm in the files.
hook = "blocks.8.hook_resid_post"
config = {"hook_point_in": hook, "hook_point_out": hook, "act_fn": "jumprelu", "norm_activation": "dataset-wise"}
config |= {"apply_decoder_bias_to_pre_encoder": False, "use_glu_encoder": False, "top_k": 50}
directory = make_release_directory("llama_scope_lxr_8x", "l8r_8x")
published = {"d_model": 4096, "jump_relu_threshold": 0.2021484375, "sparsity_include_decoder_norm": True}
published |= {"dataset_average_activation_norm": {"in": 6.3125, "out": 6.3125}}
(directory / "hyperparams.json").write_text(json.dumps(config | published | {"d_sae": 20}))
(directory / "checkpoints").mkdir()
tensors = make_tensors(encoder__weight=(20, 4096), decoder__weight=(4096, 20), encoder__bias=20, decoder__bias=4096)
save_file({name: tensor / 40 for name, tensor in tensors.items()}, directory / "checkpoints/final.safetensors")
save_registry_outputs("llama_scope_lxr_8x", "l8r_8x", directory, torch.randn(50, 4096) / 10)

# SAELens ignores sparsity_include_decoder_norm in this release, so test_metadata.py tests the value true.
directory = make_release_directory("llama_scope_r1_distill", "l15r_800m_slimpajama")
hook = "blocks.15.hook_resid_post"
config |= {"hook_point_in": hook, "hook_point_out": hook, "d_model": 16, "expansion_factor": 2}
(directory / "config.json").write_text(json.dumps(config | {"sparsity_include_decoder_norm": False}))
tensors = make_tensors(encoder__weight=(32, 16), decoder__weight=(16, 32), encoder__bias=32, decoder__bias=16)
mean_norm = 4 / get_norm_scaling_factor("llama_scope_r1_distill", "l15r_800m_slimpajama")
tensors |= {
    "log_jumprelu_threshold": torch.randn(32),
    f"dataset_average_activation_norm.{hook}": torch.tensor(mean_norm),
}
save_file(tensors, directory / "sae_weights.safetensors")
save_registry_outputs("llama_scope_r1_distill", "l15r_800m_slimpajama", directory, x[0] / 10)

registry = yaml.safe_load(Path(sae_lens.__file__).with_name("pretrained_saes.yaml").read_text())
(root / "registry.json").write_text(json.dumps(list(registry.values())))
