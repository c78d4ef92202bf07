"""Test that a saved result is tied to all the weights that it describes."""

import copy
import dataclasses
import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import dictlearn
from dictlearn import Dictionary, UserError
from dictlearn.dictionary.serialization import SHARDED_NAMES, create_weights_writer, write_spec
from dictlearn.storage import shards
from dictlearn.storage.digests import compute_matrix_digest
from support import create_random_dictionary

DATA = Path(__file__).parents[1] / "data"
LEGACY_RESULTS = DATA / "legacy-results"


@pytest.fixture
def dictionary():
    return create_random_dictionary("clt", skip=True)


@pytest.mark.parametrize("name", create_random_dictionary().state_dict())
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fingerprint_changes_with_the_last_bit_of_any_tensor(dictionary, tmp_path, name, dtype):
    dictionary.save(tmp_path / "saved")
    loaded = dictlearn.load(tmp_path / "saved", dtype=dtype, lazy=True)
    assert loaded.compute_fingerprint() == dictionary.compute_fingerprint()
    getattr(loaded, name).data.view(-1)[-1:].view(torch.uint8)[0] ^= 1
    assert loaded.compute_fingerprint() != dictionary.compute_fingerprint()


def test_fingerprint_changes_with_permutations_signs_and_architecture(dictionary):
    weight = dictionary.w_dec.detach().clone()
    fingerprints = set()
    for edited in weight, -weight, weight.flip(0), weight.flip(1), weight.flip(2):
        dictionary.w_dec.data.copy_(edited)
        fingerprints.add(dictionary.compute_fingerprint())
    dictionary.spec = dataclasses.replace(dictionary.spec, activation="topk", top_k=3)
    assert len(fingerprints | {dictionary.compute_fingerprint()}) == 6


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_matrix_digest_is_stable_across_releases_and_devices(device):
    matrix = (torch.arange(12.0).view(3, 4) - 5.5).to(device)
    assert compute_matrix_digest("w_dec", 2, matrix, 7) == 0xA5A19E31CD5B6B18


@pytest.mark.parametrize("boundaries", [(0, 24), (0, 10, 24), (0, 1, 13, 24)])
def test_fingerprint_is_independent_of_shards_dtype_and_laziness(dictionary, tmp_path, boundaries):
    for start, stop in pairwise(boundaries):
        shard, weights = Dictionary(dictionary.spec, range(start, stop)), dictionary.state_dict()
        shard.load_state_dict(weights | {name: weights[name][:, start:stop] for name in SHARDED_NAMES})
        shard.write_shard(tmp_path)
    for dtype in "float32", "bfloat16", "float16":
        loaded = dictlearn.load(tmp_path, dtype=dtype, lazy=True)
        assert loaded.compute_fingerprint() == dictionary.compute_fingerprint()
        assert not any(name in ("w_enc", "w_dec") for file in loaded.reader.files for name, _ in file.verified)
        assert copy.deepcopy(loaded).compute_fingerprint() == dictionary.compute_fingerprint()


def test_shard_writer_digest_counts_unwritten_matrices_as_zero(dictionary, tmp_path):
    dictionary.w_dec.data[1] = 0
    writer = create_weights_writer(tmp_path, dictionary.shard.get_tensor_shapes())
    for name, tensor in dictionary.state_dict().items():
        for index, value in enumerate(tensor):
            if (name, index) != ("w_dec", 1):
                writer.write_slice(name, index, value)
    writer.finish()
    write_spec(dictionary.spec, tmp_path)
    assert dictlearn.load(tmp_path, lazy=True).compute_fingerprint() == dictionary.compute_fingerprint()


def test_file_without_digest_is_hashed_once_until_it_changes(dictionary, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MIN_CACHED_DIGEST_BYTES", 0)
    write_spec(dictionary.spec, tmp_path)
    for _ in range(2):
        dictionary.w_dec.data.neg_()
        save_file(dictionary.state_dict(), tmp_path / "weights-00000000.safetensors", {"start": "0"})
        for expects_read in True, False:
            loaded = dictlearn.load(tmp_path, lazy=True)
            assert loaded.compute_fingerprint() == dictionary.compute_fingerprint()
            assert (("w_dec", 0) in loaded.reader.files[0].verified) == expects_read


def test_graph_and_groups_are_refused_after_a_decoder_edit(tiny, tmp_path):
    features = dictlearn.Features(create_random_dictionary(width=32, model=tiny), tiny)
    graph = features.attribute("the value of", None)
    graph.set_group("first", [0])
    graph.save(tmp_path / "graph.safetensors")
    graph.save_groups(tmp_path / "groups.json")
    features.dictionary.w_dec.data *= 1.01
    edited_graph = features.attribute("the value of", None)
    for call in (
        lambda: features.load_graph(tmp_path / "graph.safetensors"),
        lambda: edited_graph.load_groups(tmp_path / "groups.json"),
        lambda: dictlearn.ablate_group(graph, "first"),
        lambda: dictlearn.merge_graphs([graph, edited_graph]),
    ):
        with pytest.raises(UserError, match="another dictionary"):
            call()


@pytest.fixture(scope="module")
def control_model():
    return dictlearn.LanguageModel.load(str(DATA / "control/model-made-for-the-purpose"), device=torch.device("cpu"))


def copy_legacy_results(directory):
    """Copy the legacy results into the dictionary `directory`, and add a family search with their fingerprint."""
    shutil.copytree(LEGACY_RESULTS, directory, dirs_exist_ok=True)
    fingerprint = json.loads((directory / "labels/wcc-64.json").read_text())["dictionary"]
    members = {"line_width": [{"layer": 0, "feature": 3, "field": [40, 60], "effect": 0.5}]}
    search = {"fingerprints": {"wcc-64": fingerprint}, "text": "", "dictionaries": {"wcc-64": members}}
    (directory / "families").mkdir()
    (directory / "families/families.json").write_text(json.dumps(search))
    return fingerprint


@pytest.mark.parametrize("storage", ["original", "saved again", "keyed results"])
def test_legacy_results_are_found_for_their_own_weights(control_model, tmp_path, storage, caplog):
    directory = tmp_path / "wcc-64"
    if storage == "saved again":
        dictlearn.load(DATA / "control/wcc-64").save(directory)
    else:
        shutil.copytree(DATA / "control/wcc-64", directory)
    fingerprint = copy_legacy_results(directory)
    if storage == "keyed results":
        for path in directory.glob("*/wcc-64.*"):
            path.rename(path.with_stem(f"wcc-64.{fingerprint}"))
    features = dictlearn.Features(directory, control_model)
    assert features.load_saved_records() and [*features.families] == [(0, 3)]
    features.set_label((0, 4), "new")
    labels = dictlearn.Features(directory, control_model, dtype="bfloat16").labels
    assert {feature: str(label) for feature, (label,) in labels.items()} == {(0, 3): "old", (0, 4): "new"}

    graph = features.load_graph(directory / "graph.safetensors")
    graph.load_groups(directory / "groups.json")
    assert [*graph.groups] == ["old"] and "may be of another dictionary" in caplog.text
    features.attribute("Another prompt", 5).save(tmp_path / "new.safetensors")
    paths = directory / "graph.safetensors", tmp_path / "new.safetensors"
    assert dictlearn.merge_graphs(map(dictlearn.load_graph, paths)).prompt_count == 2


@pytest.mark.parametrize("name", ["w_enc", "w_dec", "output_scale"])
def test_legacy_results_are_refused_after_an_edit(control_model, tmp_path, name):
    edited = dictlearn.load(DATA / "control/wcc-64", lazy=True)
    getattr(edited, name).data *= 1.001
    edited.save(directory := tmp_path / "wcc-64")
    copy_legacy_results(directory)
    saved = dictlearn.Features(directory, control_model)
    assert not saved.labels and not saved.families and saved.load_saved_records() is None
    for features in saved, dictlearn.Features(edited, control_model):
        with pytest.raises(UserError, match="another dictionary"):
            features.load_records(directory / "records/wcc-64.safetensors")
        with pytest.raises(UserError, match="another dictionary"):
            features.load_graph(directory / "graph.safetensors")
