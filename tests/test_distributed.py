"""Rank startup and shutdown, communication volume and host memory limits, tested with real processes."""

import json
import socket

import pytest

from dictlearn import memory
from support import format_flags, start_python, wait_for_exit

TORCHRUN = "-m", "torch.distributed.run"
TWO_RANKS = *TORCHRUN, "--standalone", "--nproc-per-node", 2

RESTARTING_WORKER = """
import os, pathlib, sys, time
from dictlearn.distributed import start_ranks
failed = pathlib.Path(sys.argv[1], "failed")
is_restart = failed.exists()
with start_ranks("cpu") as ranks:
    ranks.all_gather_object(0)
    if not is_restart and ranks.rank == 1:
        failed.touch()
        os._exit(1)
    time.sleep(0 if is_restart else 600)  # outside gloo, as under NCCL, so this node's restart count stays 0
"""

COUNTING_WORKER = """
import collections, json, os, runpy, sys
import torch.distributed as dist
from dictlearn.activations.token_stream import TokenStream
from dictlearn.worker import Worker
counts = collections.Counter()
def count_calls(owner, name, key, measure):
    inner = getattr(owner, name)
    def call(*arguments, **options):
        counts[key] += measure(*arguments)
        return inner(*arguments, **options)
    setattr(owner, name, call)
count_calls(dist, "all_reduce", "bytes", lambda tensor: tensor.nbytes)  # a 2-rank ring sends half the tensor twice
count_calls(dist, "batch_isend_irecv", "bytes", lambda ops: sum(op.tensor.nbytes for op in ops if op.op is dist.isend))
count_calls(Worker, "submit", "passages", lambda _, name, *rest: len(rest[0]) if name == "encode_passages" else 0)
count_calls(TokenStream, "_finish_chunk", "all_passages", lambda _, chunk: len(chunk.passages))
dist.init_process_group("gloo")  # the caller's process group must remain usable after training
runpy.run_path("recipes/train_wcc.py", run_name="__main__")
dist.barrier()
open(f"{sys.argv[-1]}-{os.environ['RANK']}.json", "w").write(json.dumps(counts))
"""

GATHERING_WORKER = """
import itertools
import numpy as np
import torch
from dictlearn.activations.buffer import ShardedActivationChunk
from dictlearn.activations.sources import ActivationChunk, Batch
from dictlearn.distributed import start_ranks
from dictlearn.mesh import Mesh
with start_ranks("cpu") as ranks:
    for lengths in [598, 1, 1], [1, 499, 100], [210, 190, 200]:
        bounds = list(itertools.accumulate(lengths, initial=0))
        expected = torch.arange(2 * 600 * 64).view(2, 600, 64).float()
        shard = expected[:, bounds[ranks.rank] : bounds[ranks.rank + 1]].contiguous()
        chunk = ShardedActivationChunk(ActivationChunk(Batch(shard, shard)), Mesh(ranks, feature_axis=ranks))
        with torch.profiler.profile(profile_memory=True) as profile:
            gathered = chunk.start_read(np.arange(600))()
        assert torch.equal(gathered.inputs, expected)
        assert max(event.cpu_memory_usage for event in profile.events()) < 1.1 * expected.nbytes
"""


def write_script(directory, text):
    (directory / "worker.py").write_text(text)
    return directory / "worker.py"


def test_gather_of_unequal_shards_allocates_one_batch(tmp_path):
    script = write_script(tmp_path, GATHERING_WORKER)
    wait_for_exit(start_python(*TORCHRUN, "--standalone", "--nproc-per-node", 3, script))


def test_nodes_rejoin_with_different_restart_counts(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{listener.getsockname()[1]}"
    options = "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=test"
    command = *TORCHRUN, *options, "--local-addr=127.0.0.1", write_script(tmp_path, RESTARTING_WORKER), tmp_path
    for agent in [start_python(*command, env={"GLOO_SOCKET_IFNAME": "lo"}) for _ in range(2)]:
        wait_for_exit(agent)
    assert (tmp_path / "failed").exists()


def test_feature_shards_split_tokenization_and_send_six_bytes_per_value(settings, tmp_path):
    job = settings | {
        "train.dtype": "bfloat16",
        "train.tokens": 51_200,
        "buffer.tokens": 16_384,
        "train.eval_tokens": 0,
        "train.layer_groups": 1,
    }
    wait_for_exit(
        start_python(*TWO_RANKS, write_script(tmp_path, COUNTING_WORKER), *format_flags(job), "--out", tmp_path / "run")
    )
    counts = [json.loads((tmp_path / f"run-{rank}.json").read_text()) for rank in range(2)]
    assert sum(count["passages"] for count in counts) == counts[0]["all_passages"]
    assert counts[0]["passages"] == pytest.approx(counts[1]["passages"], rel=0.05)
    value_count = 51_200 * 3 * 32  # the ranks send 6 bytes per value in total, plus overhead for startup and L0
    assert 6 <= sum(count["bytes"] for count in counts) / value_count < 6.8


def test_rank_exception_ends_job_with_traceback(tmp_path):
    text = "from dictlearn.distributed import start_ranks\n"
    text += "with start_ranks('cpu') as ranks:\n    ranks.all_gather_object(1 / ranks.rank)"
    assert "ZeroDivisionError" in wait_for_exit(start_python(*TWO_RANKS, write_script(tmp_path, text)), None)


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_cgroup_limits_include_ancestors(tmp_path, membership, limit_file):
    files = {
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/slurm/memory.max": "max",
        f"sys/fs/cgroup/{limit_file}": "4096",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.read_cgroup_limits(tmp_path) == [4096]


def test_host_memory_divides_slurm_limit_among_local_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.get_host_memory() == 1 << 29
