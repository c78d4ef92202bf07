"""Stability of the default recipe at extreme sizes and on difficult inputs."""

import json

import pytest
import torch

import dictlearn
from benchmarks.stability import compute_max_spike
from dictlearn import UserError
from dictlearn.activations.buffer import ShardedActivationChunk
from dictlearn.activations.sources import ActivationChunk, Batch
from dictlearn.cli import main
from dictlearn.mesh import Mesh
from dictlearn.training.validation import detect_divergence
from support import PYTHIA, format_flags, make_activations, read_metrics

SMALL_JOB = {
    "dictionary": {"kind": "sae", "features": 128, "target_l0": 4},
    "train.batch_size": 256,
    "train.tokens": "100k",
}


def compute_fvu(run, x):
    dictionary = dictlearn.load(run)
    return float((dictionary.decode(dictionary.encode(x)) - x).square().sum() / (x - x.mean(0)).square().sum())


def measure_spike(run):
    return compute_max_spike([row["fvu"] for row in read_metrics(run)])


@pytest.fixture(scope="module")
def pythia_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache") / "pythia"
    settings = {"model.name": PYTHIA, "model.layers": 3, "train.tokens": "60k", "train.eval_tokens": 4000}
    main(["cache", *format_flags(settings | {"data.wrap_share": 0.5}), "--out", str(directory)])
    return {"data.source": directory, "dictionary.kind": "sae", "train.log_every": 1}


@pytest.mark.slow
def test_wide_dictionary_is_stable_and_has_lower_fvu(pythia_job, tmp_path):
    sizes = {"dictionary.features": [1024, 16_384], "train.tokens": "200k"}
    narrow, wide = dictlearn.train(pythia_job | sizes, tmp_path).values()
    assert wide["fvu"] < narrow["fvu"] < 0.22
    assert compute_max_spike([row["fvu"] for row in read_metrics(tmp_path) if row["dictionary"] == "sae-16384"]) < 3


@pytest.mark.slow
def test_wide_dictionary_is_stable_at_high_l0(pythia_job, tmp_path):
    overrides = {"dictionary.features": 16_384, "dictionary.target_l0": 500, "train.tokens": "60k"}
    assert dictlearn.train(pythia_job | overrides, tmp_path)["sae-16384"]["fvu"] < 0.15
    assert measure_spike(tmp_path) < 3


@pytest.mark.slow
def test_training_is_stable_with_small_batches(pythia_job, tmp_path):
    overrides = {
        "dictionary.features": 2048,
        "dictionary.target_l0": 32,
        "train.batch_size": 64,
        "train.tokens": "200k",
    }
    assert dictlearn.train(pythia_job | overrides, tmp_path)["sae-2048"]["fvu"] < 0.24
    assert measure_spike(tmp_path) < 3


@pytest.mark.parametrize("activation", ["jumprelu", "batchtopk", "topk"])
def test_training_is_stable_with_excess_features(tmp_path, activation):
    x, _ = make_activations(30_000, layers=1, width=32, atom_count=48)
    overrides = {"dictionary.features": 3000, "dictionary.activation": activation, "train.tokens": "200k"}
    dictlearn.train(SMALL_JOB | overrides | {"train.log_every": 1}, tmp_path, activations=x)
    assert measure_spike(tmp_path) < 3 and compute_fvu(tmp_path, x) < 0.2


@pytest.mark.parametrize("fault", ["scaled", "constant", "target"])
def test_outliers_are_counted_and_do_not_affect_training(tmp_path, fault):
    x, _ = make_activations(51_200, layers=1, width=32, atom_count=64)
    corrupted, period = x.clone(), 256 if fault == "constant" else 1000
    corrupted[::period] = 100 * (x[0] + 1 if fault == "constant" else x[::period] + 0.3)
    kind = {"dictionary.kind": "transcoder" if fault == "target" else "sae"}
    for name, data in ("clean", x), ("corrupted", corrupted):
        items = [(x, data)] if fault == "target" else data
        (summary,) = dictlearn.train(SMALL_JOB | kind, tmp_path / name, activations=items).values()
        assert summary["fvu_without_outliers"] == pytest.approx(compute_fvu(tmp_path / name, x), rel=0.15)
        assert read_metrics(tmp_path / name)[-1]["fvu"] == pytest.approx(summary["fvu_without_outliers"], rel=0.3)
    assert compute_fvu(tmp_path / "corrupted", x) < 1.1 * compute_fvu(tmp_path / "clean", x)
    assert read_metrics(tmp_path / "clean")[-1]["outliers"] == 0
    assert read_metrics(tmp_path / "corrupted")[-1]["outliers"] == pytest.approx(100_000 / period, rel=0.05)


@pytest.mark.parametrize(("period", "is_learned"), [(33, True), (333, False)])
def test_summary_counts_every_token_and_common_large_tokens_are_learned(tmp_path, period, is_learned):
    x, _ = make_activations(51_200, layers=1, width=32, atom_count=64)
    x[::period] += 10 * make_activations(len(x[::period]), layers=1, width=32, atom_count=8, seed=1)[0]
    (summary,) = dictlearn.train(SMALL_JOB, tmp_path, activations=x).values()
    assert summary["fvu"] == pytest.approx(compute_fvu(tmp_path, x[31::32]), rel=1e-3)
    assert (summary["outliers"] == 0) == (summary["outlier_error_share"] == 0) == is_learned
    assert (compute_fvu(tmp_path, x[::period]) < 0.1) == is_learned


def test_held_out_tensors_are_never_trained_on(tmp_path):
    """Noise can only be memorized, so training tokens are reconstructed far better than held-out tokens."""
    x = torch.randn(320, 1, 64, generator=torch.Generator().manual_seed(0))
    overrides = {"dictionary.features": 512, "dictionary.target_l0": 30, "train.tokens": "200k"}
    (summary,) = dictlearn.train(SMALL_JOB | overrides, tmp_path, activations=x.split(50)).values()
    assert summary["tokens"] == 10 and summary["fvu"] == pytest.approx(compute_fvu(tmp_path, x[31::32]), rel=1e-3)
    assert compute_fvu(tmp_path, x[30::32]) < 0.2 * summary["fvu"]


@pytest.mark.parametrize(("value", "message"), [(0.0, "nothing to learn"), (torch.nan, "NaN")])
def test_constant_or_nan_activations_are_rejected(tmp_path, value, message):
    with pytest.raises(UserError, match=message):
        dictlearn.train(SMALL_JOB, tmp_path / "run", activations=torch.full((4096, 1, 8), value))
    assert not (tmp_path / "run").exists()


def test_diverged_run_always_raises_and_saves_no_dictionary(settings, tmp_path):
    for _ in range(2):
        with pytest.raises(SystemExit, match="wcc-50 diverged and is marked as ruined: its FVU is"):
            main(["train", *format_flags(settings | {"train.learning_rate": 1}), "--out", str(tmp_path)])
    for path in tmp_path, tmp_path / "dictionaries/wcc-50":
        with pytest.raises(dictlearn.UserError, match="wcc-50 diverged"):
            dictlearn.load(path)
    assert "ruined" in json.loads((tmp_path / "summary.json").read_text())["wcc-50"]
    assert not list((tmp_path / "dictionaries").iterdir())


def test_rising_fvu_is_divergence_only_with_l0_control():
    curve = [0.9, 0.3, *[0.1] * 20, *[0.5] * 10]
    assert detect_divergence(curve, 0.5, steered=True) == "its FVU rose from 0.1 to 0.5"
    assert detect_divergence(curve, 0.5, steered=False) is None
    assert detect_divergence([*curve, *[0.1] * 5], 0.4, steered=True) is None


def test_large_token_is_outlier_only_if_its_direction_is_rare():
    generator = torch.Generator().manual_seed(0)
    x, (common, rare) = torch.randn(20_000, 64, generator=generator), 16 * torch.eye(64)[:2]
    x[100:140] += common
    x[[7, 9000]] += rare
    chunk = ShardedActivationChunk(ActivationChunk(Batch.from_tensors([x[None]])), Mesh())
    assert sorted(set(range(20_000)) - set(chunk.usable_indices.tolist())) == [7, 9000]
    x[::20] *= 2.2  # many large tokens, in unrelated directions
    assert ShardedActivationChunk(ActivationChunk(Batch.from_tensors([x[None]])), Mesh()).outlier_indices.size <= 8
