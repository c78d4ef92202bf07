"""Settings that external files omit or store elsewhere, and files that must be refused."""

import dataclasses
import json
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

import dictlearn
from dictlearn import UserError
from dictlearn.cli import main
from dictlearn.interop.conversion import export_dictionary
from dictlearn.model.fingerprint import ModelFingerprint
from support import create_random_dictionary, load_external, tiny_model, tiny_tokenizer

X = torch.randn(50, 1, 16, generator=torch.Generator().manual_seed(0))
LEGACY_SPARSIFY_CONFIG = {"k": 3, "multi_topk": False, "skip_connection": False, "d_in": 16}


def make_tensors(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def write_files(directory, files):
    """Write each value of `files` in the format of its name's suffix. YAML is a superset of JSON."""
    for name, value in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".json", ".yaml"):
            path.write_text(json.dumps(value))
        else:
            (torch.save if path.suffix == ".pt" else save_file)(value, path)
    return directory


def write_sparsify(directory, config):
    tensors = make_tensors({"encoder.weight": (20, 16), "encoder.bias": 20, "W_dec": (20, 16), "b_dec": 16})
    return write_files(directory / "layers.1.mlp", {"cfg.json": config, "sae.safetensors": tensors})


def write_saelens(directory, **config):
    tensors = make_tensors({"W_enc": (16, 20), "b_enc": 20, "W_dec": (20, 16), "b_dec": 16})
    config = {"model_name": "gpt2", "hook_name": "blocks.1.hook_resid_pre"} | config
    return write_files(directory, {"cfg.json": config, "sae_weights.safetensors": tensors})


def write_dictionary_learning(directory, io="out", **trainer):
    tensors = make_tensors({"encoder.weight": (20, 16), "encoder.bias": 20, "decoder.weight": (16, 20), "bias": 16})
    trainer = {"dict_class": "AutoEncoder", "layer": 1, "submodule_name": "resid_post_layer_1"} | trainer
    config = {"trainer": trainer, "buffer": {"io": io, "ctx_len": 128}}
    return write_files(directory, {"config.json": config, "ae.pt": tensors})


@pytest.mark.parametrize(("transcode", "reads"), [(True, "mlp_in"), (False, "mlp_out")])
def test_legacy_sparsify_kind_comes_from_flag_or_run_config(tiny_directory, tmp_path, monkeypatch, transcode, reads):
    directory = write_sparsify(tmp_path, LEGACY_SPARSIFY_CONFIG)
    with pytest.raises(UserError, match="mlp_out for an autoencoder, or mlp_in for a transcoder"):
        load_external(directory, "sparsify", tiny_directory)
    assert load_external(directory, "sparsify", tiny_directory, reads=reads).spec.reads[0].hook == reads

    write_files(tmp_path, {"config.json": {"sae": {}, "transcode": transcode, "ctx_len": 64}})
    names = ["config.json", "layers.1.mlp/cfg.json", "layers.1.mlp/sae.safetensors"]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo_id, revision: names)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo_id, name, revision: tmp_path / name)
    for source in directory, tmp_path, "me/run/layers.1.mlp":
        spec = load_external(source, "sparsify", tiny_directory).spec
        assert (spec.reads[0].hook, spec.writes[0].hook, spec.context) == (reads, "mlp_out", 64)


def test_sparsify_config_older_than_transcoders_is_an_autoencoder(tiny_directory, tmp_path):
    directory = write_sparsify(tmp_path, {"k": 3, "signed": False, "d_in": 16})
    assert load_external(directory, "sparsify", tiny_directory).spec.kind == "sae"


@pytest.mark.parametrize(
    ("format", "repository", "top_k"),
    [
        ("circuit-tracer", "crv-8b-instruct-transcoders", 128),
        ("qwen-scope", "SAE-Res-Qwen3-8B-Base-W64K-L0_100", 100),
    ],
)
def test_top_k_comes_from_repository_name_flag_or_config(tmp_path, format, repository, top_k):
    tensors = make_tensors({"W_enc": (400, 16), "b_enc": 400, "W_dec": (400, 16), "b_dec": 16})
    if format == "qwen-scope":
        config_name, config, weights = "config.json", {}, {"layer0.sae.pt": tensors | {"W_dec": tensors["W_dec"].T}}
    else:
        config = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out", "activation": "topk"}
        config_name, weights = "config.yaml", {"layer_0.safetensors": tensors}
    directory = write_files(tmp_path / repository, {config_name: config} | weights)
    assert load_external(directory, format).encode(X).to_dense().count_nonzero(-1).unique().tolist() == [top_k]
    with pytest.raises(UserError, match=f"--top-k is 7, but this dictionary has k={top_k}"):
        load_external(directory, format, top_k=7)

    directory = directory.rename(tmp_path / "renamed")
    with pytest.raises(UserError, match="--top-k is required"):
        load_external(directory, format)
    with pytest.raises(UserError, match="k is 401"):
        load_external(directory, format, top_k=401)
    main(["import", str(directory), "--format", format, "--model", "m", "--top-k", "7", "--out", str(tmp_path / "out")])
    assert dictlearn.load(tmp_path / "out").spec.top_k == 7
    assert load_external(write_files(directory, {config_name: config | {"k": 9}}), format).spec.top_k == 9


@pytest.mark.parametrize(("flag", "centred"), [("--centred", True), ("--no-centred", False)])
def test_saelens_flags_set_centring_and_scale(tiny_directory, tmp_path, flag, centred):
    directory = write_saelens(tmp_path / "renamed", normalize_activations="expected_average_only_in")
    flags = ["--model", str(tiny_directory), flag, "--input-scale", "2", "--out", str(tmp_path / "out")]
    main(["import", str(directory), "--format", "saelens", *flags])
    dictionary, tensors = dictlearn.load(tmp_path / "out"), load_file(directory / "sae_weights.safetensors")
    x = 2 * (X - centred * X.mean(-1, keepdim=True))
    expected = ((x - tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"]).relu()
    torch.testing.assert_close(dictionary.encode(X).to_dense(), expected, atol=1e-4, rtol=1e-4)
    assert dictionary.spec.centred == centred


def test_saelens_needs_no_centring_flag_for_known_release_or_rms_norm(tiny_directory, tmp_path):
    directory = write_saelens(tmp_path / "pythia-70m-deduped__res-sm_processed/1-res-sm")
    assert not load_external(directory, "saelens", tiny_directory).spec.centred
    tiny_model("gemma2").config.save_pretrained(tmp_path / "gemma")
    assert not load_external(write_saelens(tmp_path / "renamed"), "saelens", tmp_path / "gemma").spec.centred


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        ({"model_from_pretrained_kwargs": {}}, {}, "--centred or --no-centred is required"),
        ({"model_from_pretrained_kwargs": {"center_writing_weights": True}}, {"centred": False}, "omit --centred"),
        ({"model_name": "mistral-7b", "d_sae": 65536}, {"centred": False}, "Mistral-7B-Residual-Stream-SAEs"),
        ({}, {"centred": False, "input_scale": 2.0}, "omit --input-scale"),
        ({}, {"input_scale": 0.0}, "expected a positive number"),
    ],
)
def test_saelens_import_rejects_missing_or_conflicting_flags(tiny_directory, tmp_path, config, flags, reason):
    with pytest.raises(UserError, match=reason):
        load_external(write_saelens(tmp_path / "renamed", **config), "saelens", tiny_directory, **flags)


@pytest.mark.parametrize("has_bos", [True, False, None])
def test_export_sets_prepend_bos_from_tokenizer(tmp_path, has_bos):
    if has_bos is not None:
        tiny_tokenizer(has_bos, size=260).save_pretrained(tmp_path / "model")
    dictionary = create_random_dictionary("sae", [1])
    dictionary.spec = dataclasses.replace(dictionary.spec, models=(ModelFingerprint(str(tmp_path / "model")),))
    export_dictionary(dictionary, "saelens", tmp_path / "out")
    assert json.loads((tmp_path / "out/cfg.json").read_text())["metadata"].get("prepend_bos") is has_bos


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"submodule_name": "mlp_1"}, "--reads is required"),
        ({"io": "in"}, "--reads is required"),
        ({"dict_class": "CrossCoder"}, "dict_class='CrossCoder'"),
    ],
)
def test_dictionary_learning_rejects_unknown_hook_point_or_class(tmp_path, settings, reason):
    with pytest.raises(UserError, match=reason):
        load_external(write_dictionary_learning(tmp_path / "d", **settings), "dictionary-learning")


def test_dictionary_learning_takes_one_trainer_directory(tmp_path):
    directory = write_dictionary_learning(tmp_path / "run/resid_post_layer_1/trainer_0", submodule_name=None)
    spec = load_external(directory, "dictionary-learning").spec
    assert (str(spec.reads[0]), spec.context) == ("resid@1", 128)
    with pytest.raises(UserError, match="such as resid_post_layer_1/trainer_0"):
        load_external(tmp_path / "run", "dictionary-learning")
    with pytest.raises(UserError, match="only to --format saelens"):
        load_external(directory, "dictionary-learning", centred=True)


def test_pt_import_rejects_objects_checkpoints_and_damaged_files(tmp_path):
    directory = write_dictionary_learning(tmp_path / "d")
    original = (directory / "ae.pt").read_bytes()
    for value, reason in (Fraction(1, 2), "objects other than tensors"), ({"step": 1}, "not a state dict"):
        with pytest.raises(UserError, match=reason):
            load_external(write_files(directory, {"ae.pt": {"extra": value}}), "dictionary-learning")
    for content in b"", original[:-100], b"version https://git-lfs.github.com/spec/v1\n":
        (directory / "ae.pt").write_bytes(content)
        with pytest.raises(UserError, match="damaged"):
            load_external(directory, "dictionary-learning")


@pytest.mark.parametrize("is_first_release", [True, False])
def test_llama_scope_transcoder_matches_formula(tmp_path, is_first_release):
    """The expected values follow the authors' library, which weights pre-activations by the decoder norm."""
    tensors = make_tensors({"encoder.weight": (20, 16), "encoder.bias": 20, "decoder.weight": (16, 20)})
    tensors |= make_tensors({"decoder.bias": 16})
    hooks = {"hook_point_in": "blocks.8.ln2.hook_normalized", "hook_point_out": "blocks.8.hook_mlp_out"}
    config = hooks | {"act_fn": "jumprelu", "norm_activation": "dataset-wise", "sparsity_include_decoder_norm": True}
    input_scale, output_scale = 4 / 8, 4 / 2
    preactivations = input_scale * X @ tensors["encoder.weight"].T + tensors["encoder.bias"]
    scores = preactivations * tensors["decoder.weight"].norm(dim=0)
    if is_first_release:
        config |= {"jump_relu_threshold": 3.0, "dataset_average_activation_norm": {"in": 8, "out": 2}}
        config_name, weights, scores = (
            "hyperparams.json",
            {"checkpoints/final.safetensors": tensors},
            scores / output_scale,
        )
    else:
        extras = {
            f"dataset_average_activation_norm.{hook}": torch.tensor(norm)
            for hook, norm in zip(hooks.values(), (8.0, 2.0))
        }
        extras["log_jumprelu_threshold"] = torch.full((20,), 3.0).log()
        config_name, weights = "config.json", {"sae_weights.safetensors": tensors | extras}
    dictionary = load_external(write_files(tmp_path / "d", {config_name: config} | weights), "llama-scope")
    expected = ((preactivations * (scores > 3)) @ tensors["decoder.weight"].T + tensors["decoder.bias"]) / output_scale
    torch.testing.assert_close(dictionary.decode(dictionary.encode(X), X), expected, atol=1e-4, rtol=1e-4)
    assert (str(dictionary.spec.reads[0]), str(dictionary.spec.writes[0])) == ("mlp_normed@8", "mlp_out@8")
    with pytest.raises(UserError, match="norm_activation='token-wise'"):
        load_external(
            write_files(tmp_path / "d", {config_name: config | {"norm_activation": "token-wise"}}), "llama-scope"
        )


@pytest.mark.parametrize(
    ("key", "overrides"),
    [
        ("k", {"k": 5}),
        ("k", {"architecture": "standard"}),
        ("context_size", {"context_size": 64}),
        ("model_name", {"model_name": "other"}),
        ("hook_name", {"hook_name": "blocks.2.hook_resid_post"}),
        ("hook_name_out", {"hook_name_out": "blocks.2.hook_mlp_out"}),
        ("center_writing_weights", {"model_from_pretrained_kwargs": {"center_writing_weights": True}}),
    ],
)
def test_saelens_layers_that_differ_are_imported_only_separately(tiny_directory, tmp_path, key, overrides):
    config = {"architecture": "topk", "k": 3, "model_from_pretrained_kwargs": {"center_writing_weights": False}}
    write_saelens(tmp_path / "a", **config)
    second = write_saelens(tmp_path / "b", **config | {"hook_name": "blocks.2.hook_resid_pre"} | overrides)
    with pytest.raises(UserError, match=f"the layers differ in {key}: .* in a, .* in b"):
        load_external(tmp_path, "saelens", tiny_directory)
    selected = load_external(tmp_path, "saelens", tiny_directory, layers=[2])
    expected = load_external(second, "saelens", tiny_directory)
    assert selected.spec == expected.spec
    torch.testing.assert_close(selected.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("module", "overrides", "message"),
    [
        ("layers.2.mlp", {"k": 5}, "differ in k"),
        ("layers.2.mlp", {"transcode": True}, "differ in transcode"),
        ("layers.2", {}, "differ in module"),
    ],
)
def test_sparsify_layers_that_differ_are_imported_only_separately(tiny_directory, tmp_path, module, overrides, message):
    config = {"k": 3, "transcode": False}
    second = write_sparsify(tmp_path, config | overrides).rename(tmp_path / module)
    write_sparsify(tmp_path, config)
    with pytest.raises(UserError, match=message):
        load_external(tmp_path, "sparsify", tiny_directory)
    selected = load_external(tmp_path, "sparsify", tiny_directory, layers=[2])
    expected = load_external(second, "sparsify", tiny_directory)
    assert selected.spec == expected.spec
    torch.testing.assert_close(selected.state_dict(), expected.state_dict())


def test_unsupported_activation_of_later_sparsify_layer_is_rejected(tiny_directory, tmp_path):
    write_sparsify(tmp_path, {"k": 3, "activation": "groupmax"}).rename(tmp_path / "layers.2.mlp")
    write_sparsify(tmp_path, {"k": 3})
    with pytest.raises(UserError, match="groupmax"):
        load_external(tmp_path, "sparsify", tiny_directory)


def test_layers_of_different_widths_are_rejected(tmp_path):
    files = {
        f"layer{block}.sae.pt": make_tensors({"W_enc": (20, width), "b_enc": 20, "W_dec": (width, 20), "b_dec": width})
        for block, width in enumerate([16, 8])
    }
    with pytest.raises(UserError, match="differ in input width: 16 in block 0, 8 in block 1"):
        load_external(write_files(tmp_path, files), "qwen-scope", top_k=3)


def test_saelens_transcoder_between_blocks_is_rejected(tiny_directory, tmp_path):
    write_saelens(tmp_path, architecture="transcoder", hook_name_out="blocks.2.hook_resid_pre")
    with pytest.raises(UserError, match="expected one block for both"):
        load_external(tmp_path, "saelens", tiny_directory, centred=False)


def test_centred_dictionary_with_uncentred_encoder_exports_for_raw_stream(tiny_directory, tmp_path):
    dictionary = create_random_dictionary("sae", [1], centred=True)
    dictionary.spec = dataclasses.replace(dictionary.spec, models=(ModelFingerprint(str(tiny_directory)),))
    export_dictionary(dictionary, "saelens", tmp_path / "export")
    reimported = load_external(tmp_path / "export", "saelens", tiny_directory)
    torch.testing.assert_close(reimported.encode(X).to_dense(), dictionary.encode(X).to_dense())
