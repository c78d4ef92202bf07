import dataclasses
import json
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import dictlearn
from dictlearn import UserError
from dictlearn.cli import main
from dictlearn.interop.conversion import export_dictionary
from dictlearn.interop.hub import push_dictionary
from dictlearn.model.fingerprint import ModelFingerprint
from support import EXPORT_CASES, create_random_dictionary, load_external, start_python, wait_for_exit

X = 2 * torch.randn(50, 3, 16, generator=torch.Generator().manual_seed(0))


def compute_outputs(dictionary):
    x = X[:, : len(dictionary.layers)]
    return {"acts": dictionary.encode(x).to_dense(), "out": dictionary.decode(dictionary.encode(x), x)}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("format", "kind", "options"), EXPORT_CASES)
def test_export_import_round_trip_preserves_spec_and_outputs(tmp_path, format, kind, options):
    (dictionary := create_random_dictionary(kind, **options)).save(tmp_path / "ours")
    main(["export", str(tmp_path / "ours"), "--format", format, "--out", str(tmp_path / "theirs")])
    main(
        [
            "import",
            str(tmp_path / "theirs"),
            "--format",
            format,
            "--model",
            "some/model",
            "--out",
            str(tmp_path / "back"),
        ]
    )
    reimported = dictlearn.load(tmp_path / "back")
    assert reimported.spec == dictionary.spec
    assert_close(compute_outputs(reimported), compute_outputs(dictionary))


@pytest.mark.parametrize(
    ("format", "kind", "options", "reason"),
    [
        ("saelens", "wcc", {}, "span several"),
        ("saelens", "diff", {"layers": [1]}, "span several"),
        ("saelens", "strict", {"layers": [0, 1]}, "span several"),
        ("circuit-tracer", "wcc", {}, "replace MLPs"),
        ("circuit-tracer", "clt", {"skip": True}, "skip connection"),
        ("circuit-tracer", "clt", {"layers": [1, 2]}, "every block from 0"),
        ("circuit-tracer", "transcoder", {"top_k": 2}, "TopK"),
    ],
)
def test_export_rejects_unsupported_dictionaries(tmp_path, format, kind, options, reason):
    with pytest.raises(UserError, match=reason):
        export_dictionary(create_random_dictionary(kind, **options), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_import_folds_centring_into_encoder(tiny_directory, tmp_path):
    export_dictionary(dictionary := create_random_dictionary("sae", [1]), "saelens", tmp_path / "d")
    config = tmp_path / "d" / "cfg.json"
    config.write_text(config.read_text().replace('"center_writing_weights": false', '"center_writing_weights": true'))
    x, reimported = X[:, :1] + 3, load_external(tmp_path / "d", "saelens", tiny_directory)
    assert reimported.spec.centred
    assert_close(reimported.encode(x).to_dense(), dictionary.encode(x - x.mean(-1, keepdim=True)).to_dense())


def test_saelens_round_trip_uses_lens_model_name_and_keeps_context(tmp_path):
    dictionary = create_random_dictionary("sae", [1], context=128)
    dictionary.spec = dataclasses.replace(dictionary.spec, models=(ModelFingerprint("distilbert/distilgpt2"),))
    export_dictionary(dictionary, "saelens", tmp_path / "d")
    assert json.loads((tmp_path / "d/cfg.json").read_text())["metadata"]["model_name"] == "distilgpt2"
    assert load_external(tmp_path / "d", "saelens", "some/model").spec.context == 128


def test_circuit_tracer_requires_all_blocks_and_applies_activation_config(tiny, tmp_path):
    with pytest.raises(UserError, match="every block from 0 to the last"):
        export_dictionary(create_random_dictionary("clt", [0, 1], model=tiny), "circuit-tracer", tmp_path / "d")
    export_dictionary(create_random_dictionary("transcoder", model=tiny), "circuit-tracer", tmp_path / "d")
    config = tmp_path / "d/config.yaml"
    config.write_text(config.read_text() + "activation: topk\nk: 8\n")
    assert compute_outputs(load_external(tmp_path / "d", "circuit-tracer"))["acts"].count_nonzero(-1).max() == 8
    config.write_text(config.read_text().replace("topk", "gated"))
    with pytest.raises(UserError, match="activation: gated"):
        load_external(tmp_path / "d", "circuit-tracer")


def test_gemma_scope_import_reads_each_layout(tmp_path):
    """The test files follow the published layouts, and the expected outputs follow the published formula."""
    torch.manual_seed(0)
    w_enc, w_dec, b_enc, b_dec, threshold = (
        torch.randn(3, 16, 9),
        torch.randn(3, 9, 3, 16),
        torch.randn(3, 9),
        torch.randn(3, 16),
        torch.rand(3, 9),
    )
    w_dec *= torch.ones(3, 3).triu()[:, None, :, None]
    preactivations = torch.einsum("tld,ldf->tlf", X, w_enc) + b_enc
    acts, skip = preactivations * (preactivations > threshold), torch.randn(16, 16)
    layers = [
        {"w_enc": w_enc[i], "b_enc": b_enc[i], "b_dec": b_dec[i], "threshold": threshold[i], "w_dec": w_dec[i]}
        for i in range(3)
    ]
    first_layer, single_layer_output = (
        layers[0] | {"w_dec": w_dec[0, :, 0].contiguous()},
        acts[:, 0] @ w_dec[0, :, 0] + b_dec[0],
    )
    for name in "layer_7/width_16k", "two", "many":
        (tmp_path / name).mkdir(parents=True)

    np.savez(
        tmp_path / "layer_7/width_16k/params.npz",
        **{key.replace("w_", "W_"): tensor.numpy() for key, tensor in first_layer.items()},
    )
    dictionary = load_external(tmp_path / "layer_7/width_16k", "gemma-scope", "m", reads="resid", writes="resid")
    assert_close(compute_outputs(dictionary)["out"][:, 0], single_layer_output)
    assert dictionary.layers == [7]

    save_file(first_layer | {"affine_skip_connection": skip}, tmp_path / "two/params.safetensors")
    assert_close(
        compute_outputs(load_external(tmp_path / "two", "gemma-scope", "m", [4], "mlp_in", "mlp_out"))["out"][:, 0],
        single_layer_output + X[:, 0] @ skip,
    )

    for index, layer in enumerate(layers):
        save_file(layer, tmp_path / f"many/params_layer_{index}.safetensors")
    dictionary = load_external(tmp_path / "many", "gemma-scope", "m", [7, 13, 17], "resid", "resid")
    assert_close(compute_outputs(dictionary)["out"], torch.einsum("tlf,lfsd->tsd", acts, w_dec) + b_dec)
    assert dictionary.spec.kind == "wcc"
    with pytest.raises(UserError, match="--layers"):
        load_external(tmp_path / "many", "gemma-scope", "m")


def test_push_then_load_by_hub_id_round_trips(tiny_run, tmp_path, monkeypatch):
    """The three Hub client calls are mocked with their real signatures."""
    import shutil
    from unittest.mock import create_autospec

    import huggingface_hub

    api = create_autospec(huggingface_hub.HfApi)
    api.return_value.create_repo.return_value = huggingface_hub.RepoUrl(
        "https://huggingface.co/me/features", "https://huggingface.co"
    )
    api.return_value.upload_folder.side_effect = lambda folder_path, **_: shutil.copytree(folder_path, tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        create_autospec(huggingface_hub.snapshot_download, return_value=tmp_path / "hub"),
    )
    dictionary = dictlearn.load(tiny_run / "dictionaries" / "wcc-32")
    assert push_dictionary(dictionary, "me/features") == "https://huggingface.co/me/features"
    assert api.return_value.create_repo.call_args.kwargs["private"] is True
    assert fnmatch("weights-00000012.safetensors", api.return_value.upload_folder.call_args.kwargs["delete_patterns"])
    api.return_value.repo_info.return_value.private = False
    with pytest.raises(UserError, match="is public"):
        push_dictionary(dictionary, "me/features")
    assert api.return_value.upload_folder.call_count == 1
    torch.testing.assert_close(dictlearn.load("me/features").state_dict(), dictionary.state_dict())
    card, config = (
        (tmp_path / "hub" / "README.md").read_text(),
        json.loads((tmp_path / "hub" / "config.json").read_text()),
    )
    assert "dictlearn.load('me/features')" in card and dictionary.spec.models[0].name not in card + str(config)
    assert Path(dictionary.spec.models[0].name).is_dir()


def test_load_refuses_foreign_repository_before_downloading(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    names, downloaded = ["layer_0/params.npz", "layer_0/config.json", "layer_1/sae_weights.safetensors"], []

    def download(repository, allow_patterns):
        downloaded.extend(filter_repo_objects(names, allow_patterns=allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match="dictlearn import"):
        dictlearn.load("owner/foreign")
    assert not downloaded


def test_import_fetches_only_selected_layers(tmp_path, monkeypatch):
    import huggingface_hub

    export_dictionary(dictionary := create_random_dictionary("clt"), "circuit-tracer", tmp_path / "hub")
    (tmp_path / "hub/features").mkdir()
    (tmp_path / "hub/features/layer_0.safetensors").touch()
    fetched = []
    names = [str(path.relative_to(tmp_path / "hub")) for path in (tmp_path / "hub").rglob("*.*")]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo_id, revision: names)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda repo_id, name, revision: fetched.append(name) or tmp_path / "hub" / name,
    )
    subset = load_external("me/clt", "circuit-tracer", layers=[0, 2])
    assert set(fetched) == {"config.yaml", *(f"W_{side}_{i}.safetensors" for side in ("enc", "dec") for i in (0, 2))}
    assert_close(subset.encode(X[:, ::2]).to_dense(), dictionary.encode(X).to_dense()[:, ::2])
    assert_close(subset.directions(0), dictionary.directions(0)[:, ::2])
    with pytest.raises(UserError, match="hold blocks"):
        load_external("me/clt", "circuit-tracer", layers=[5])

    export_dictionary(dictionary := create_random_dictionary("transcoder"), "circuit-tracer", tmp_path / "hub/set")
    (listing := tmp_path / "listing").mkdir()
    entries = [f"hf://me/clt/set/layer_{i}.safetensors?revision=main" for i in range(3)]
    (listing / "config.yaml").write_text((tmp_path / "hub/set/config.yaml").read_text() + f"transcoders: {entries}")
    assert_close(compute_outputs(load_external(listing, "circuit-tracer")), compute_outputs(dictionary))


def test_import_keeps_one_layer_in_memory(tmp_path):
    layer = {"W_enc": torch.ones(16_384, 512), "W_dec": torch.ones(16_384, 512), "b_enc": torch.ones(16_384)}
    save_file(layer | {"b_dec": torch.ones(512)}, tmp_path / "layer_0.safetensors")  # 67 MB
    for block in range(1, 10):
        (tmp_path / f"layer_{block}.safetensors").symlink_to(tmp_path / "layer_0.safetensors")
    script = f"""
from dictlearn.interop.conversion import import_dictionary
def peak(): return int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1000
before = peak()
import_dictionary({str(tmp_path)!r}, 'circuit-tracer', 'm', {str(tmp_path / "out")!r}, None, 'mlp_in', 'mlp_out')
print(peak() - before)"""
    assert float(wait_for_exit(start_python("-c", script)).split()[-1]) < 3 * 67
    assert dictlearn.load(tmp_path / "out", lazy=True).get_weight_matrix("w_dec", 9).mean() == 1
