"""The row-wise optimizer state: its size, the features that have momentum, and checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import dictlearn
from benchmarks.contenders import create_trainer
from benchmarks.workload import Shape, Workload
from dictlearn.mesh import Mesh
from dictlearn.training.momentum import MomentumPool
from support import ROOT, create_random_dictionary, read_metrics, start_python, wait_for_exit

RESHARDING_WORKER = """
import contextlib, os, signal, sys, torch, dictlearn
from dictlearn.errors import Interrupted
from dictlearn.training.train_step import DictionaryTrainer
run, stop_step = sys.argv[1], int(sys.argv[2])
step = DictionaryTrainer.step
def step_until_stopped(trainer, batch, index):
    if index == stop_step:
        os.kill(os.getpid(), signal.SIGTERM)  # The run saves after this step.
    return step(trainer, batch, index)
DictionaryTrainer.step = step_until_stopped
x = torch.randn(4000, 2, 12, generator=torch.Generator().manual_seed(0))
config = {"features": 50, "target_l0": 6, "nesting": [5]}
train = {"tokens": 60 * 64, "batch_size": 64, "eval_tokens": 0, "device": "cpu"}
with contextlib.suppress(Interrupted):
    dictlearn.train({"dictionary": config, "train": train}, run, activations=x)
"""


@pytest.mark.parametrize(("state_dtype", "max_bytes"), [("bfloat16", 2.5), ("float32", 4.5)])
@pytest.mark.parametrize("kind", ["sae", "wcc"])
def test_checkpoint_bytes_per_parameter(kind, state_dtype, max_bytes, tmp_path):
    config = {"dictionary": {"kind": kind, "features": 500, "target_l0": 8}, "train.state_dtype": state_dtype}
    dictlearn.train(
        config | {"train.tokens": 256, "train.batch_size": 128}, tmp_path, activations=torch.randn(600, 2, 256)
    )
    parameter_count = sum(tensor.numel() for tensor in dictlearn.load(tmp_path).parameters())
    assert sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*/*/*")) <= max_bytes * parameter_count


@pytest.mark.parametrize("seed", range(3))
def test_selection_keeps_the_momentum_of_features_that_stay(seed):
    torch.manual_seed(seed)
    dictionary = create_random_dictionary("wcc", features=64)
    pool, groups = (
        MomentumPool(dictionary, 4, Mesh()),
        [g for g, _ in dictionary.spec.decoder.connections],
    )
    moments, expected = pool.moments["w_dec.mean"], torch.zeros_like(dictionary.w_dec)
    for _ in range(4):
        pool.rates += torch.rand_like(pool.rates)
        pool.assign_slots(pool.find_frequent_features())
        has_slot = pool.slots >= 0
        assert torch.equal(has_slot, pool.rates >= pool.rates.topk(4).values[:, -1:])
        assert pool.moments["w_dec.mean"] is moments  # A CUDA graph reads this address.
        expected = expected * has_slot[groups, :, None]
        for matrix, group in enumerate(groups):
            slots = pool.slots[group, has_slot[group]]
            assert torch.equal(moments[matrix, slots], expected[matrix, has_slot[group]])
            expected[matrix, has_slot[group]] = moments[matrix].normal_()[slots]


@pytest.mark.parametrize("activation", ["jumprelu", "topk"])
def test_step_keeps_norms_current_and_leaves_silent_rows_unchanged(activation):
    work = Workload(Shape(3, 16, 400, 16, 6), "wcc", activation, "cpu")
    trainer, batches = create_trainer(work), work.create_batches()
    trainer.config = trainer.optimizer.config = trainer.config.override(
        {"train.learning_rate": 0.02, "train.warmup": 0}
    )
    dictionary, spec = trainer.dictionary, trainer.dictionary.spec
    for step in range(1, 20):
        previous, has_slot = dictionary.w_dec.clone(), trainer.optimizer.pool.slots >= 0
        is_active = trainer.step(batches[step % 2], step).activation_counts > 0
        is_changed = spec.decoder.compute_norms(dictionary.w_dec - previous) > 0
        assert is_changed[is_active].all() and not is_changed[~is_active & ~has_slot].any()
    torch.testing.assert_close(trainer.optimizer.decoder_norms, spec.decoder.compute_norms(dictionary.w_dec))
    torch.testing.assert_close(trainer.optimizer.encoder_norms, spec.encoder.compute_norms(dictionary.w_enc))


def test_stopped_format_3_run_continues_without_a_spike(tmp_path):
    saved = ROOT / "tests/data/format-3/long"
    run = shutil.copytree(saved / "run", tmp_path / "run")
    dictlearn.train(run / "config.yaml", run, activations=load_file(saved / "x.safetensors")["x"])
    actual = torch.tensor([row["fvu"] for row in read_metrics(run)[150:]])
    expected = torch.tensor(json.loads((saved / "fvu.json").read_text()))
    # The two trajectories separate, and a single step's FVU then differs by about 10% either way. So compare peaks.
    assert actual[:20].max() < 1.05 * expected[:20].max() and actual[-50:].mean() < 1.02 * expected[-50:].mean()


@pytest.mark.slow
def test_nested_run_resumes_on_other_rank_counts(tmp_path):
    (script := tmp_path / "worker.py").write_text(RESHARDING_WORKER)
    wait_for_exit(start_python(script, tmp_path / "expected", 99))
    for world_size, stop_step in (3, 23), (1, 37), (2, 99):
        torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", world_size
        wait_for_exit(start_python(*torchrun, script, tmp_path / "actual", stop_step))
    actual, expected = (dictlearn.load(tmp_path / name).state_dict() for name in ("actual", "expected"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
