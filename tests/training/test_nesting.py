"""Matryoshka dictionaries."""

import pytest
import torch

import dictlearn
from dictlearn import UserError
from dictlearn.activations.sources import Batch
from dictlearn.cli import main
from dictlearn.mesh import Mesh
from dictlearn.training import checkpoints, feature_order
from dictlearn.training.train_step import DictionaryTrainer
from support import create_random_dictionary, make_activations


def measure_prefix_fvu(dictionary, x, feature_count):
    acts = dictionary.encode(x).to_dense()
    acts[..., feature_count:] = 0
    return float((dictionary.decode(acts) - x).square().sum() / (x - x.mean(0)).square().sum())


@pytest.mark.parametrize("activation", ["jumprelu", "topk", "batchtopk"])
def test_nested_prefix_reconstructs_better_than_a_flat_one(activation, tmp_path):
    x, _ = make_activations(layers=1)
    config = {"dictionary": {"kind": "sae", "features": 48, "target_l0": 4, "activation": activation}}
    config["train"] = {"tokens": 30_000, "batch_size": 128, "device": "cpu"}
    dictlearn.train(config, tmp_path / "flat", activations=[x])
    dictlearn.train(config | {"dictionary.nesting": [12, 6]}, tmp_path / "nested", activations=[x])
    flat, nested = (dictlearn.load(tmp_path / name / "dictionaries/sae-48") for name in ("flat", "nested"))
    assert nested.spec.nesting == (6, 12)
    assert measure_prefix_fvu(nested, x, 12) < 0.7 * measure_prefix_fvu(flat, x, 12)
    prefix = nested.extract_prefix(12)
    assert measure_prefix_fvu(prefix, x, 12) == pytest.approx(measure_prefix_fvu(nested, x, 12), rel=0.15)
    with pytest.raises(UserError, match=r"dictionary\.nesting was"):
        dictlearn.train(config, tmp_path / "nested", activations=[x])


def test_exported_prefix_computes_the_first_features(tmp_path):
    dictionary, x = create_random_dictionary("clt", skip=True, nesting=(4, 10)), torch.randn(40, 3, 16)
    dictionary.save(tmp_path / "d")
    arguments = ["export", str(tmp_path / "d"), "--format", "dictlearn", "--out", str(tmp_path / "prefix"), "--prefix"]
    with pytest.raises(SystemExit, match="no prefix of 5"):
        main([*arguments, "5"])
    main([*arguments, "10"])
    prefix, acts = dictlearn.load(tmp_path / "prefix"), dictionary.encode(x).to_dense()
    acts[..., 10:] = 0
    assert prefix.spec.nesting == (4,) and acts.any()
    torch.testing.assert_close(prefix.decode(prefix.encode(x), x), dictionary.decode(acts, x))


@pytest.mark.parametrize("kind", ["wcc", "clt", "acausal"])
def test_sorting_permutes_whole_features_by_frequency(kind, monkeypatch):
    config = dictlearn.load_config({"train.tokens": 100 * 64, "train.batch_size": 64})
    torch.manual_seed(0)
    batches = [Batch(*torch.randn(2, 3, 64, 16)) for _ in range(feature_order.MIN_INTERVAL_STEPS)]
    trainers = []
    for last_sort_progress in 1, 0:
        monkeypatch.setattr(feature_order, "LAST_SORT_PROGRESS", last_sort_progress)
        trainers.append(DictionaryTrainer("d", create_random_dictionary(kind, nesting=(4, 10)), config, 6, Mesh()))
        for step, batch in enumerate(batches, 1):
            trainers[-1].step(batch, step)
    actual, expected = (trainer.state | trainer.dictionary.state_dict() for trainer in trainers)
    del expected["momentum_slots"]  # A sort also selects the features with momentum again.
    order = (actual["b_enc"][..., None] == expected["b_enc"][:, None]).int().argmax(2)
    counts = expected.pop("activation_counts").gather(1, order)
    assert (order != torch.arange(24)).any() and (order.sort().values == torch.arange(24)).all()
    for size in 4, 10:
        assert (counts[:, :size].amin(1) >= counts[:, size:].amax(1)).all()
    decoder_order = order[[group for group, _ in trainers[0].dictionary.spec.decoder.connections]]
    for name, tensor in expected.items():
        if tensor.shape[1:2] == (24,):
            orders = decoder_order if name.startswith("w_dec") else order
            tensor = torch.stack([matrix[indices] for matrix, indices in zip(tensor, orders, strict=True)])
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=0, msg=name)


def test_nested_checkpoint_without_activation_counts_resumes(tmp_path, monkeypatch):
    x, _ = make_activations(layers=1)
    config = {"dictionary": {"kind": "sae", "features": 48, "target_l0": 4, "nesting": [12]}, "train.batch_size": 128}
    config["train.optimizer"] = "adam"  # Its state is otherwise that of format 3.
    write_shard = checkpoints.write_shard

    def write_without_counts(directory, stem, contents):
        layouts = {k: v for k, v in contents.layouts.items() if k not in ("activation_counts", "encoder_norms")}
        parts = [part for part in contents.parts if part.name in layouts]
        write_shard(directory, stem, contents._replace(layouts=layouts, parts=parts))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_shard", write_without_counts)
        first = dictlearn.train(config | {"train.tokens": 4000}, tmp_path, activations=[x])
    second = dictlearn.train(config | {"train.tokens": 12_000}, tmp_path, activations=[x])
    assert second["sae-48"]["fvu"] < first["sae-48"]["fvu"]
