"""Check exports and imports against the peer libraries' loaders."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dictlearn
from dictlearn.evaluation.metrics import evaluate_dictionaries
from dictlearn.interop import saelens
from dictlearn.interop.conversion import READERS, export_dictionary
from dictlearn.interop.dictionary_learning import CLASSES
from dictlearn.model.fingerprint import ModelFingerprint
from dictlearn.model.sites import HookPoint
from support import EXPORT_CASES, create_random_dictionary, load_external, perturb_vectors, run_peer_script, tiny_model

X = 2 * torch.randn(50, 3, 16, generator=torch.Generator().manual_seed(0))
DISTILGPT2 = "distilbert/distilgpt2"
# The --format that reads the files of each of SAELens's loaders. None is its own format.
FORMATS_BY_LOADER = {
    None: "saelens",
    **dict.fromkeys(["gemma_2", "gemma_2_transcoder", "gemma_3"], "gemma-scope"),
    **dict.fromkeys(["mwhanna_transcoder", "mntss_clt_layer_transcoder"], "circuit-tracer"),
    **dict.fromkeys(["llama_scope", "llama_scope_r1_distill"], "llama-scope"),
    "dictionary_learning_1": "dictionary-learning",
    "qwen_scope": "qwen-scope",
}
SAEBENCH_CASES = {
    "jumprelu": {"kind": "sae"},
    "topk": {"kind": "sae", "top_k": 3},
    "transcoder": {"kind": "transcoder"},
}


def create_saebench_dictionary(name):
    dictionary = create_random_dictionary(layers=[1], width=768, **SAEBENCH_CASES[name])
    dictionary.spec = replace(dictionary.spec, models=(ModelFingerprint(DISTILGPT2),))
    return dictionary


@pytest.fixture(scope="module")
def distilgpt2():
    return dictlearn.LanguageModel.load(DISTILGPT2)


@pytest.fixture(scope="module")
def peer_results(tmp_path_factory):
    root = tmp_path_factory.mktemp("peers")
    save_file({"x": X}, root / "x.safetensors")
    for index, (format, kind, options) in enumerate(EXPORT_CASES):
        export_dictionary(create_random_dictionary(kind, **options), format, root / "ours" / f"{format}-{index}")
    for name in SAEBENCH_CASES:
        export_dictionary(create_saebench_dictionary(name), "saelens", root / "saebench" / name)
    run_peer_script(Path(__file__).with_name("peer.py"), root)
    return root


def assert_outputs_match(dictionary, x, directory):
    expected, acts = load_file(directory / "io.safetensors"), dictionary.encode(x)
    assert acts.values().numel()
    for name, actual in ("acts", acts.to_dense()), ("out", dictionary.decode(acts, x)):
        torch.testing.assert_close(actual, expected[name].view_as(actual), atol=2e-3, rtol=2e-4)


@pytest.mark.parametrize("index", range(len(EXPORT_CASES)))
def test_export_gives_same_outputs_in_peer_library(peer_results, index):
    format, kind, options = EXPORT_CASES[index]
    dictionary = create_random_dictionary(kind, **options)
    assert_outputs_match(dictionary, X[:, : len(dictionary.layers)], peer_results / "ours" / f"{format}-{index}")


@pytest.mark.parametrize(
    ("format", "directory", "reads", "writes"),
    [
        *(
            ("saelens", f"saelens-{name}", "resid_mid@1", "resid_mid@1")
            for name in ("standard", "jumprelu", "topk", "gated")
        ),
        ("saelens", "saelens-topk_transcoder", "mlp_in@1", "mlp_out@1"),
        ("sparsify", "sparsify/layers.1", "resid@1", "resid@1"),
        ("sparsify", "sparsify/layers.2.mlp", "mlp_in@2", "mlp_out@2"),
        ("sparsify", "sparsify-legacy/layers.2.mlp", "mlp_in@2", "mlp_out@2"),
        *(("dictionary-learning", f"dictionary-learning/{name}", "resid@3", "resid@3") for name in CLASSES),
        ("qwen-scope", "Qwen/*", "resid@5", "resid@5"),
        ("llama-scope", "fnlp/*-LXR-8x/*", "resid@8", "resid@8"),
        ("llama-scope", "fnlp/*-R1-Distill/*/*", "resid@15", "resid@15"),
        ("gemma-scope", "google/gemma-scope-2b-pt-res/embedding/*/*", "resid_pre@0", "resid_pre@0"),
        ("gemma-scope", "google/gemma-scope-2-1b-pt/transcoder/layer*", "mlp_in@13", "mlp_out@13"),
    ],
)
def test_import_matches_peer_outputs(peer_results, tiny_directory, format, directory, reads, writes):
    (directory,) = (path.parent for path in (peer_results / "theirs").glob(f"{directory}/io.safetensors"))
    dictionary = load_external(directory, format, tiny_directory)
    assert (str(dictionary.spec.reads[0]), str(dictionary.spec.writes[0])) == (reads, writes)
    assert_outputs_match(dictionary, load_file(directory / "io.safetensors").get("x", X[:, 0])[:, None], directory)


@pytest.mark.parametrize("owner", ["jbloom", "tommmcgrath"])
def test_centred_release_on_raw_model_matches_saelens(peer_results, distilgpt2, owner):
    (io_path,) = (peer_results / "theirs" / owner).rglob("io.safetensors")
    dictionary, expected = load_external(io_path.parent, "saelens", DISTILGPT2), load_file(io_path)
    model, ids = distilgpt2, expected["ids"].tolist()
    assert_outputs_match(
        dictionary,
        model.run_with_cache([ids], dictionary.spec.reads).stack_activations(dictionary.spec.reads),
        io_path.parent,
    )
    fvu = (expected["out"] - expected["target"]).square().sum() / (
        expected["target"] - expected["target"].mean(0)
    ).square().sum()
    assert evaluate_dictionaries(model, {"d": dictionary}, lambda: [[ids]], "").dictionaries["d"].fvu == pytest.approx(
        float(fvu), rel=1e-4
    )
    assert dictionary.spec.context == 128


@pytest.mark.parametrize("name", ["jumprelu", "topk"])
def test_saebench_adapter_computes_same_function_with_unit_decoders(peer_results, distilgpt2, name):
    dictionary, actual = (
        create_saebench_dictionary(name),
        load_file(peer_results / "saebench" / name / "io.safetensors"),
    )
    sites = dictionary.spec.reads
    acts = dictionary.encode(distilgpt2.run_with_cache([actual["ids"].tolist()], sites).stack_activations(sites))
    expected_acts = acts.to_dense()[:, 0] * dictionary.get_decoder_vectors(0, 0).norm(dim=1)
    torch.testing.assert_close(actual["acts"], expected_acts, atol=1e-2, rtol=2e-4)
    torch.testing.assert_close(actual["out"], dictionary.decode(acts)[:, 0], atol=2e-3, rtol=2e-4)
    assert float(actual["l0"]) == pytest.approx(int(expected_acts.count_nonzero()) / len(acts))


def test_saebench_adapter_refuses_transcoder(peer_results):
    assert "contains a jumprelu_transcoder" in (peer_results / "saebench/transcoder/error.txt").read_text()


def test_renamed_release_with_flags_matches_saelens(peer_results, tiny_directory, tmp_path):
    (io_path,) = (peer_results / "theirs/tommmcgrath").rglob("io.safetensors")
    directory = shutil.copytree(io_path.parent, tmp_path / "renamed")
    with pytest.raises(dictlearn.UserError, match="--centred or --no-centred is required"):
        load_external(directory, "saelens", tiny_directory)
    with pytest.raises(dictlearn.UserError, match="--input-scale is required"):
        load_external(directory, "saelens", tiny_directory, centred=True)
    dictionary = load_external(directory, "saelens", tiny_directory, centred=True, input_scale=1.6411935)
    assert dictionary.spec.centred
    assert_outputs_match(dictionary, load_file(io_path)["target"][:, None] + 3, directory)


def test_registry_coverage(peer_results):
    """Count the releases whose loader has a reader here, less those that normalize each token, which are refused.

    `pytest -s` prints the figure in docs/formats.md. Later versions of SAELens may add releases.
    """
    releases = json.loads((peer_results / "registry.json").read_text())
    readable_count = sum(
        FORMATS_BY_LOADER.get(release.get("conversion_func")) in READERS
        and not release["repo_id"].split("/")[1].startswith(("GPT2-Small-OAI-v5-", *saelens.RESCALED_AT_RUN_TIME))
        for release in releases
    )
    print(f"{readable_count} of {len(releases)} releases ({readable_count / len(releases):.0%}) have a reader")
    assert readable_count >= 161


def test_saelens_overrides_match_registry(peer_results):
    centred, rescaled, scales = set(), set(), {}
    for release in json.loads((peer_results / "registry.json").read_text()):
        if release.get("conversion_func"):
            continue
        name, overrides = release["repo_id"].split("/")[1], release.get("config_overrides") or {}
        assert overrides.keys() <= {"dataset_path", "model_from_pretrained_kwargs", "normalize_activations"}
        centred |= {name} if "model_from_pretrained_kwargs" in overrides else set()
        rescaled |= {name} if "normalize_activations" in overrides else set()
        if re.match("gpt2|pythia", release["model"]):
            assert name.startswith(saelens.UNCENTRED_RELEASE_PREFIXES) != (name in centred)
        for sae in release["saes"]:
            if sae.get("norm_scaling_factor"):
                scales[name, int(re.search(r"blocks\.(\d+)", sae["path"])[1])] = sae["norm_scaling_factor"]
    assert (centred, rescaled) == (set(saelens.CENTRED_RELEASES), set(saelens.RESCALED_AT_RUN_TIME))
    assert pytest.approx(scales) == saelens.INPUT_SCALES


@pytest.mark.parametrize("flags", [{}, {"reads": "mlp_in", "writes": "mlp_out"}])
def test_gemma_scope_1_transcoder_reads_before_norm_gain(tmp_path, flags):
    directory = tmp_path / ("" if flags else "gemma-scope-2b-pt-transcoders") / "layer_1/width_16k"
    directory.mkdir(parents=True)
    ones, zeros = np.eye(32, dtype="f4"), np.zeros(32, "f4")
    np.savez(directory / "params.npz", W_enc=ones, W_dec=ones, b_enc=zeros, b_dec=zeros, threshold=zeros)
    features = dictlearn.Features(
        load_external(directory, "gemma-scope", **flags), perturb_vectors(tiny_model("gemma2"))
    )
    stream = features.model.run_with_cache([[0, 5, 6]], [HookPoint(1, "resid_mid")]).acts[HookPoint(1, "resid_mid")][
        0, 1:
    ]
    expected = torch.nn.functional.rms_norm(stream, [32], eps=1e-6).relu()
    np.testing.assert_allclose(features.read([[0, 5, 6]]).matrix.toarray()[1:], expected, atol=1e-5)


def test_mlp_hook_out_resolves_before_gemma_post_norm(tiny_directory, tmp_path):
    export_dictionary(create_random_dictionary("transcoder"), "circuit-tracer", tmp_path / "d")
    config = tmp_path / "d/config.yaml"
    config.write_text(config.read_text().replace("hook_mlp_out", "mlp.hook_out"))
    tiny_model("gemma2").save_pretrained(tmp_path / "gemma")
    assert load_external(tmp_path / "d", "circuit-tracer", tiny_directory).spec.writes[0].hook == "mlp_out"
    assert (
        load_external(tmp_path / "d", "circuit-tracer", tmp_path / "gemma").spec.writes[0].hook
        == "model.layers.{layer}.mlp"
    )
