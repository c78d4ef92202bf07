"""The resource estimates and defaults that a run computes before it starts."""

import shutil
from types import SimpleNamespace

import pytest

import dictlearn
from dictlearn import UserError
from dictlearn.cli import main
from dictlearn.training.run import estimate_run
from support import PYTHIA, format_flags


def make_plan(settings, ranks=1):
    return estimate_run(dictlearn.load_config(settings), ranks)


def test_disk_estimate_equals_two_checkpoints(settings, tmp_path):
    job = settings | {"dictionary.features": 2000, "train.tokens": 256}
    dictlearn.train(job, tmp_path)
    checkpoint_bytes = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*/*/*"))
    assert make_plan(job).disk_bytes == pytest.approx(2 * checkpoint_bytes, rel=0.03)
    assert make_plan(job, ranks=4).state_bytes == pytest.approx(checkpoint_bytes / 4, rel=0.03)
    assert all(phrase in str(make_plan(job)) for phrase in ("disk", "host memory", "dense products"))


def test_memory_estimate_counts_dense_steps_only_when_used(settings):
    sparse = settings | {"dictionary.features": 100_000, "train.batch_size": 1024}
    dense_bytes = 4 * 1024 * 3 * 100_000
    assert make_plan(sparse).dense_fallback_bytes > 5 * dense_bytes > make_plan(sparse).total_bytes
    for dense in {"train.backend": "dense"}, {"dictionary.target_l0": 60_000}:
        assert (
            make_plan(sparse | dense).total_bytes > 5 * dense_bytes
            and not make_plan(sparse | dense).dense_fallback_bytes
        )


def test_oversized_job_is_rejected_before_writing(settings, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"this cache needs about 192,000\.0 GB of disk"):
        main(["cache", *format_flags(settings | {"train.tokens": "1000B"}), "--out", str(tmp_path / "cache")])
    with pytest.raises(SystemExit, match=r"buffer\.reuse must be at most"):
        main(["train", *format_flags(settings | {"buffer.reuse": "1e9"}), "--dry-run"])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(UserError, match="checkpoints need"):
        dictlearn.train(settings, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_default_reuse_follows_model_to_step_cost_ratio():
    def get_reuse(layer, size, **overrides):
        job = {"model.name": PYTHIA, "model.layers": layer, "dictionary.kind": "sae", "dictionary.features": size}
        return make_plan(job | overrides).reuse

    assert 1 == get_reuse(0, 65_536) < get_reuse(5, 8192) < get_reuse(5, 1024) == 4
    assert get_reuse(5, 1024, **{"buffer.reuse": 1}) == 1


def test_default_reuse_is_saved_and_run_resumes(settings, tmp_path):
    job = settings | {"buffer.reuse": None}
    assert dictlearn.train(job, tmp_path) == dictlearn.train(job, tmp_path)
    assert dictlearn.load_config(tmp_path / "config.yaml").buffer.reuse == make_plan(job).reuse
