"""Tests of the GPU benchmark driver, run on the CPU."""

import pytest

from benchmarks import gpu
from support import find_peers_python, start_python, wait_for_exit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "phrases"),
    [
        (["checks", "runs", "autoencoder-step"], ["1 passed", "two layer groups", "tokens/s", "× our time"]),
        (["peers"], ["saelens-bf16", "sparsify-bf16", "| dictlearn"]),
    ],
)
def test_gpu_benchmark_rehearsal_reports_every_part(parts, phrases, tmp_path):
    flags = ["--parts", *parts, "--out", tmp_path / "report.txt"]
    flags += ["--peers", find_peers_python()] if "peers" in parts else []
    wait_for_exit(start_python("-m", "benchmarks.gpu", "--rehearse", *flags))
    assert all(phrase in (tmp_path / "report.txt").read_text() for phrase in phrases)


def test_run_part_continues_after_failure_and_timeout(tmp_path):
    commands = [["no_such_module"], ["timeit", "import time; time.sleep(99)"], ["platform"]]
    with (tmp_path / "report.txt").open("a") as report:
        assert gpu.run_part(gpu.CommandGroup(3, commands), report) == ["failed", "timed out", "passed"]
    assert "No module named" in (tmp_path / "report.txt").read_text()
    assert sum(part.timeout_seconds for part in gpu.list_parts(False).values()) < 14 * 60
