"""Resuming after a kill, a signal, a full disk or a change of world size, tested with real processes."""

import errno
import json
import os
import re
import signal
import socket
from threading import Event

import pytest
import torch
from filelock import FileLock

import dictlearn
from dictlearn import UserError
from dictlearn.activations.model_source import ModelSource
from dictlearn.storage import tensor_files
from dictlearn.training import checkpoints
from dictlearn.training.train_step import DictionaryTrainer
from support import format_flags, load_run_weights, read_metrics, read_prose, start_python, wait_for_exit, write_rows

RECIPE = "recipes/train_wcc.py"
TORCHRUN = "-m", "torch.distributed.run"

# This script runs the recipe and sends itself a signal at the nth call of a dictlearn function.
FAULT_SCRIPT = """
import importlib, os, runpy, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
module, name, call_index, signum, rank = os.environ["FAULT"].split()
*path, name = name.split(".")
owner = importlib.import_module(module)
owner = getattr(owner, path[0]) if path else owner
inner, calls = getattr(owner, name), []
def wrapped(*arguments, **options):
    calls.append(1)
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if len(calls) == int(call_index) and os.environ.get("RANK", "0") == rank and is_first_attempt:
        os.kill(os.getpid(), int(signum))
    return inner(*arguments, **options)
setattr(owner, name, wrapped)
runpy.run_path("recipes/train_wcc.py", run_name="__main__")
"""
STEP, PUBLISH, WRITE = (
    "dictlearn.training.train_step DictionaryTrainer.step",
    "dictlearn.training.run_writer commit_atomically",
    "dictlearn.storage.shards ShardWriter.finish",
)


@pytest.fixture(scope="module")
def job(settings):
    return settings | {"train.checkpoint_every": 7, "dictionary.features": 200}


@pytest.fixture(scope="module")
def baseline(job, tmp_path_factory):
    """The directory of an uninterrupted run."""
    run = tmp_path_factory.mktemp("baseline") / "run"
    wait_for_exit(start_python(RECIPE, *format_flags(job), "--out", run))
    return run


@pytest.fixture
def start_faulty(job, tmp_path):
    (script := tmp_path / "inject_fault.py").write_text(FAULT_SCRIPT)

    def start_process(target, call_index, signum, rank=0, launcher=(), settings=None):
        environment = {"FAULT": f"{target} {call_index} {int(signum)} {rank}"}
        return start_python(
            *launcher, script, *format_flags(job | (settings or {})), "--out", tmp_path / "run", env=environment
        )

    return start_process


def assert_same_run(run, baseline, tolerance=0.0):
    torch.testing.assert_close(load_run_weights(run), load_run_weights(baseline), rtol=0, atol=tolerance)
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 41))
    assert [row["fvu"] for row in read_metrics(run)] == pytest.approx(
        [row["fvu"] for row in read_metrics(baseline)], rel=tolerance, abs=0
    )


def get_saved_step(run):
    return int(max(run.glob("checkpoints/step-*")).name[5:])


def test_repeatedly_killed_run_is_bitwise_identical(job, baseline, start_faulty, tmp_path):
    run = tmp_path / "run"
    for target, call_index, steps in (
        (WRITE, 4, [7]),
        (STEP, 13, [7, 14]),  # the checkpoint of step 14 may not be complete yet
        (PUBLISH, 2, [14, 21]),
        ("dictlearn.training.run_writer RunWriter.write_results", 1, [40]),
    ):
        wait_for_exit(start_faulty(target, call_index, signal.SIGKILL), -signal.SIGKILL)
        assert get_saved_step(run) in steps and not (run / "dictionaries").exists()
    wait_for_exit(start_python(RECIPE, *format_flags(job), "--out", run))
    assert_same_run(run, baseline)
    assert len(list((run / "checkpoints").iterdir())) == 1


@pytest.mark.slow
def test_signal_saves_on_all_ranks_and_run_resumes_at_any_world_size(job, baseline, start_faulty, tmp_path):
    """A run with 200 features and one data file uses three ranks, then one (stopped by SIGINT), then two."""
    run = tmp_path / "run"
    output = wait_for_exit(
        start_faulty(STEP, 10, signal.SIGTERM, 1, [*TORCHRUN, "--standalone", "--nproc-per-node", 3]), None
    )
    assert "Saved at step 10" in output and len(list(run.glob("checkpoints/*/*/weights-*"))) == 3
    output = wait_for_exit(start_faulty(STEP, 9, signal.SIGINT), None)
    assert get_saved_step(run) == 19 and "Traceback" not in output
    wait_for_exit(
        start_python(*TORCHRUN, "--standalone", "--nproc-per-node", 2, RECIPE, *format_flags(job), "--out", run)
    )
    assert_same_run(run, baseline, 1e-3)


def test_sigusr1_and_sighup_save_checkpoint(start_faulty, tmp_path):
    for expected_step, signum in (3, signal.SIGUSR1), (6, signal.SIGHUP):
        wait_for_exit(start_faulty(STEP, 3, signum), 1)
        assert get_saved_step(tmp_path / "run") == expected_step


def test_default_checkpoint_interval_follows_its_cost(tmp_path, monkeypatch):
    saver = checkpoints.CheckpointWriter(tmp_path, dictlearn.distributed.DistributedContext(), 0, state_bytes=0)
    for cost_seconds, elapsed_seconds, expected in (0.1, 59, False), (0.1, 61, True), (10, 500, False), (10, 700, True):
        saver.cost_seconds = cost_seconds
        monkeypatch.setattr(checkpoints.time, "monotonic", lambda elapsed=elapsed_seconds: saver.start_time + elapsed)
        assert saver.is_due(None) == expected


def test_write_tensors_writes_valid_safetensors_in_chunks(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    copied_bytes, copy_to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copied_bytes.append(tensor.nbytes) or copy_to_host(tensor))
    tensors = {"flags": torch.rand(3) > 0.5, "stack": torch.randn(3, 20, 100).mT, "empty": torch.zeros(0, 4, 4)}
    tensors |= {"half": torch.randn(999, 3).bfloat16(), "scalar": torch.tensor(1.5), "counts": torch.arange(500)}
    tensor_files.write_tensors(tmp_path / "a.safetensors", tensors)
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), tensors, rtol=0, atol=0)
    with tensor_files.open_tensors(tmp_path / "a.safetensors") as file:
        assert all(tensor_files.read_verified_tensor(file, name).equal(tensor) for name, tensor in tensors.items())
    assert max(copied_bytes) <= 1000


@pytest.mark.slow
def test_torchrun_restarts_job_after_rank_is_killed(job, start_faulty, tmp_path):
    launcher = *TORCHRUN, "--standalone", "--nproc-per-node", 2, "--max-restarts", 1
    wait_for_exit(start_faulty(STEP, 17, signal.SIGKILL, 1, launcher))
    wait_for_exit(start_python(*launcher, RECIPE, *format_flags(job), "--out", tmp_path / "uninterrupted"))
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_two_nodes_on_loopback_match_one_process(job, tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    job = job | {"dictionary.activation": "topk", "dictionary.kind": "clt", "dictionary.skip": True, "train.clip": 1.0}
    job |= {"dictionary.nesting": "20 150"}  # sorting moves features between levels, and so between ranks
    launcher = *TORCHRUN, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port
    nodes = [
        start_python(*launcher, "--node-rank", rank, RECIPE, *format_flags(job), "--out", tmp_path / "two")
        for rank in range(2)
    ]
    dictlearn.train(job, tmp_path / "one")
    for node in nodes:
        wait_for_exit(node)
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-3)


def read_files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


def test_changed_settings_or_locked_run_are_rejected_without_writes(job, baseline):
    before = read_files(baseline)
    with pytest.raises(UserError, match=r"train\.tokens was 5120, now 4000"):
        dictlearn.train(job | {"train.tokens": 4000}, baseline)
    with FileLock(baseline / ".lock"), pytest.raises(UserError, match="another process"):
        dictlearn.train(job, baseline)
    assert dictlearn.train(job | {"train.checkpoint_every": 3}, baseline) == json.loads(
        (baseline / "summary.json").read_text()
    )
    assert read_files(baseline) == before


def test_full_disk_keeps_last_valid_checkpoint(job, tmp_path, monkeypatch):
    write = checkpoints.write_shard

    def failing_write(path, *arguments):
        write(path, *arguments)
        if int(re.findall(r"step-(\d+)", str(path))[0]) >= 21:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints, "write_shard", failing_write)
        dictlearn.train(job, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000000014"]
    for name in "run", "baseline":
        dictlearn.train(job, tmp_path / name)
    assert_same_run(tmp_path / "run", tmp_path / "baseline")


@pytest.mark.parametrize("log_every", [1, 1000])
def test_non_finite_loss_keeps_last_valid_checkpoint(job, tmp_path, monkeypatch, log_every):
    step = DictionaryTrainer.step

    def overflowing_step(trainer, batch, step_index):
        if step_index == 24:
            trainer.dictionary.b_dec.fill_(torch.inf)
        return step(trainer, batch, step_index)

    monkeypatch.setattr(DictionaryTrainer, "step", overflowing_step)
    with pytest.raises(UserError, match=r"not finite.*checkpoint is step 21"):
        dictlearn.train(job | {"train.log_every": log_every}, tmp_path / "run")
    assert all(tensor.isfinite().all() for tensor in dictlearn.load(tmp_path / "run").parameters())


def test_async_checkpoint_writes_snapshot_while_training_continues(job, tmp_path, monkeypatch):
    write, step, advanced, written, expected = checkpoints.write_weights, DictionaryTrainer.step, Event(), [], []

    def blocking_write(directory, spec, contents):
        if "000007" in str(directory):
            written.append(advanced.wait(30) and torch.stack([t for name, _, t in contents.parts if name == "w_dec"]))
        write(directory, spec, contents)

    def recording_step(trainer, batch, step_index):
        if step_index == 8:
            expected.append(trainer.dictionary.w_dec.clone())
        if step_index == 12:
            advanced.set()
        return step(trainer, batch, step_index)

    monkeypatch.setattr(checkpoints, "write_weights", blocking_write)
    monkeypatch.setattr(DictionaryTrainer, "step", recording_step)
    dictlearn.train(job, tmp_path / "run")
    assert torch.equal(*written, *expected)


@pytest.mark.slow
def test_checkpoint_minutes_triggers_checkpoints(job, baseline, start_faulty, tmp_path):
    timed = {"train.checkpoint_every": 1000, "train.checkpoint_minutes": 1e-6}
    wait_for_exit(start_faulty(PUBLISH, 2, signal.SIGKILL, settings=timed), -signal.SIGKILL)
    assert 0 < get_saved_step(tmp_path / "run") < 40
    wait_for_exit(start_python(RECIPE, *format_flags(job), "--out", tmp_path / "run"))
    assert_same_run(tmp_path / "run", baseline)


def test_persistent_read_failure_saves_checkpoint_and_changed_files_are_rejected(job, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", read_prose())
    job, read_chunk = job | {"data.source": rows, "train.checkpoint_every": 1000}, ModelSource.read_chunk

    def fail_after_first_chunk(source, position, is_last):
        if position:
            raise UserError("the Hub is down")
        return read_chunk(source, position, is_last)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="the Hub is down"):
        patch.setattr(ModelSource, "read_chunk", fail_after_first_chunk)
        dictlearn.train(job | {"train.tokens": 12_800}, tmp_path / "run")
    assert 0 < get_saved_step(tmp_path / "run") == read_metrics(tmp_path / "run")[-1]["step"]
    write_rows(rows, read_prose()[1:])
    with pytest.raises(UserError, match="have changed"):
        dictlearn.train(job | {"train.tokens": 12_800}, tmp_path / "run")


LOCAL_HUB = (
    "import huggingface_hub as hub, types; hub.dataset_info = lambda *a, **k: types.SimpleNamespace(sha=40 * 'a')\n"
    "import datasets; load = datasets.load_dataset; datasets.load_dataset = lambda _, *a, **k: load({!r}, *a, **k)"
)


@pytest.mark.parametrize("through_datasets", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_run_ending_inside_parquet_file_exits_cleanly(job, tmp_path, through_datasets):
    """Reading Parquet directly must also work without datasets, wandb and scipy, which a GPU machine may lack."""
    import pyarrow.parquet

    (directory := tmp_path / "data").mkdir()
    pyarrow.parquet.write_table(
        pyarrow.table({"text": read_prose() * 300}), directory / "train.parquet", row_group_size=500
    )
    preamble = (
        LOCAL_HUB.format(str(directory))
        if through_datasets
        else "sys.modules.update(datasets=None, wandb=None, scipy=None)"
    )
    (script := tmp_path / "run.py").write_text(
        f"import runpy, sys\n{preamble}\nrunpy.run_path({RECIPE!r}, run_name='__main__')"
    )
    job = job | {"data.source": "some/corpus" if through_datasets else directory, "data.wrap_share": 0}
    wait_for_exit(start_python(script, *format_flags(job), "--out", tmp_path / "run"))
    assert len(read_metrics(tmp_path / "run")) == 40


def read_wandb_steps(directory):
    from wandb.proto.wandb_internal_pb2 import Record

    # A .wandb file is a 7-byte header, then LevelDB log blocks of 32 KiB.
    data, offset, payload, steps = next(directory.glob("*.wandb")).read_bytes(), 7, b"", []
    while offset + 7 <= len(data):
        if (padding := -offset % 32768) and padding < 7:
            offset += padding
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        payload, offset = payload + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):
            record, payload = Record.FromString(payload), b""
            steps += [record.history.step.num] * record.HasField("history")
    return steps


def test_wandb_logs_each_step_once_after_resume(job, start_faulty, tmp_path):
    wait_for_exit(start_faulty(STEP, 12, signal.SIGKILL), -signal.SIGKILL)
    dictlearn.train(job | {"wandb.project": "test", "wandb.mode": "offline"}, tmp_path / "run")
    assert read_wandb_steps(max((tmp_path / "run" / "wandb").glob("offline-run-*"))) == list(range(1, 41))


@pytest.mark.parametrize("fault", ["raise SystemError", "input('log in: ')", "import time; time.sleep(999)"])
def test_wandb_failure_does_not_stop_run(job, tmp_path, monkeypatch, fault):
    (tmp_path / "wandb.py").write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("dictlearn.training.metrics.WANDB_GRACE_SECONDS", 1)
    dictlearn.train(job | {"wandb.project": "test", "wandb.mode": "offline"}, tmp_path / "run")
    assert dictlearn.load(tmp_path / "run").spec.features == 200 and not (tmp_path / "run" / "wandb").exists()
