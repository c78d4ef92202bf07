"""Tests of torchrun across two hosts, simulated by network namespaces that a veth pair connects."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest

import dictlearn
from support import format_flags, read_metrics, start_python, wait_for_exit

ADDRESSES = "10.77.0.1", "10.77.0.2"


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"dictlearn-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2 and permission to create network namespaces")
    try:
        run_ip("netns", "add", names[1])
        run_ip("link", "add", "veth0", "netns", names[0], "type", "veth", "peer", "name", "veth0", "netns", names[1])
        for name, address in zip(names, ADDRESSES):
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "veth0")
            for link in "lo", "veth0":
                run_ip("-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            kill_host_processes(name)
            subprocess.run(["ip", "netns", "delete", name])


def kill_host_processes(host):
    for pid in subprocess.run(["ip", "netns", "pids", host], capture_output=True).stdout.split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@pytest.mark.slow
def test_run_resumes_after_host_is_killed(hosts, settings, tmp_path):
    job, run = settings | {"train.tokens": 51_200, "train.checkpoint_every": 20}, tmp_path / "run"

    def start_node(rank):
        torchrun = "-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", rank, "--master-addr", ADDRESSES[0]
        command = *torchrun, "recipes/train_wcc.py", *format_flags(job), "--out", run
        return start_python(*command, before=["ip", "netns", "exec", hosts[rank]], env={"GLOO_SOCKET_IFNAME": "veth0"})

    main_node, killed_node = start_node(0), start_node(1)
    deadline = time.monotonic() + 120
    while not list(run.glob("checkpoints/step-*")):
        assert time.monotonic() < deadline and main_node.poll() is None
        time.sleep(0.01)
    kill_host_processes(hosts[1])
    wait_for_exit(killed_node, None)
    wait_for_exit(main_node, None)  # it must detect the failure and exit
    assert not (run / "dictionaries").exists()
    before = read_metrics(run)[:20]
    for node in [start_node(0), start_node(1)]:
        wait_for_exit(node)
    assert read_metrics(run)[:20] == before and [row["step"] for row in read_metrics(run)] == list(range(1, 401))
    baseline = dictlearn.train(job, tmp_path / "one")
    assert dictlearn.train(job, run)["wcc-50"]["fvu"] == pytest.approx(baseline["wcc-50"]["fvu"], rel=0.02)


def test_unreachable_hostname_is_reported(hosts, settings, tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", ADDRESSES[0], "--node-rank"
    command = "recipes/train_wcc.py", *format_flags(settings), "--out", tmp_path / "run"
    loopback_name = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"
    nodes = [
        start_python(*torchrun, rank, *command, before=["ip", "netns", "exec", host, *loopback_name])
        for rank, host in enumerate(hosts)
    ]
    assert all("set GLOO_SOCKET_IFNAME" in wait_for_exit(node, None) for node in nodes)
