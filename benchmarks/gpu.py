"""Run every GPU check and benchmark from a clone, without network access, in under 14 minutes.

Each part runs in subprocesses with a timeout, so a failure does not stop the others. Output is streamed to --out.
"""

import argparse
import os
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import torch

from dictlearn.tables import format_table

ROOT = Path(__file__).parents[1]
GPU_TESTS = "triton or test_gpu or test_devices or test_fallback or test_mps or not (cpu or reference or dense)"
TEST_FILES = (
    "kernels/test_backends.py",
    "training/test_gradients.py",
    "training/test_gpu.py",
    "test_devices.py",
    "kernels/test_rounding.py",
    "kernels/test_row_update.py",
    "kernels/test_fallback.py",
    "model/test_mps.py",
    "training/test_static_step.py",
)


class CommandGroup(NamedTuple):
    timeout_seconds: float
    commands: list[list[str]]  # arguments of `python -m`; they run concurrently, so a timed part has only one


def list_parts(
    is_rehearsal: bool, peers_python: str = sys.executable, model: str | None = None
) -> dict[str, CommandGroup]:
    """Return the parts by name. `model` is the one that the peers' whole runs use; by default it is random."""
    step = ["benchmarks.step", "--peers", peers_python, "--seconds", "0.01" if is_rehearsal else "0.5", "--shapes"]
    checks = [["pytest", "-q", f"tests/{name}", "-k", GPU_TESTS] for name in TEST_FILES]
    peers = ["benchmarks.time_to_quality", "--peers", peers_python]
    if is_rehearsal:
        peers += ["--model", model or "random:tiny", "--text", "builtin:pydoc", "--layers", "0", "--features", "64"]
        return {
            "peers": CommandGroup(400, [[*peers, "--l0", "4", "--tokens", "8192", "--fractions", "1"]]),
            "checks": CommandGroup(400, [["pytest", "-q", "tests/training/test_gpu.py"], ["benchmarks.two_ranks"]]),
            "runs": CommandGroup(200, [["benchmarks.whole_run", "--cases", "tiny"]]),
            "autoencoder-step": CommandGroup(200, [[*step, "1,16,64,64,4", "--against", "eager", "--no-stages"]]),
            "mesh-rank": CommandGroup(
                200, [["benchmarks.mesh_rank", "--shape", "8,64,64,64,8", "--ranks", "4", "--seconds", "0.01"]]
            ),
        }
    installed_source = str(Path(sysconfig.get_path("purelib"), "**/*.py"))  # Real text that every machine has.
    peers += ["--model", model or "random:pythia-70m", "--text", installed_source, "--features", "16384", "--l0", "60"]
    peers += ["--tokens", "20M", "--batch", "4096", "--rate", "2e-3", "--fractions", "0.1", "0.2", "0.4", "1"]
    return {
        "peers": CommandGroup(240, [peers]),
        "checks": CommandGroup(130, [*checks, ["benchmarks.two_ranks"]]),
        "runs": CommandGroup(130, [["benchmarks.whole_run"]]),
        "autoencoder-step": CommandGroup(80, [[*step, "gpu-tiny", "gpu-layer"]]),
        "crosscoder-step": CommandGroup(120, [[*step, "gpu-small", "gpu-large"]]),
        "deep-step": CommandGroup(60, [[*step, "gpu-deep", "--kinds", "clt", "--against"]]),
        "mesh-rank": CommandGroup(70, [["benchmarks.mesh_rank", "--seconds", "0.5"]]),
    }


def run_part(part: CommandGroup, report: IO[str]) -> list[str]:
    """Run the commands of `part` concurrently, and return "passed", "failed" or "timed out" for each.

    The first command writes directly to `report`. The output of the others is appended after it.
    """
    deadline = time.monotonic() + part.timeout_seconds
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    outputs = [report, *(TemporaryFile("w+") for _ in part.commands[1:])]  # noqa: SIM115
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
        )
        for command, output in zip(part.commands, outputs)
    ]
    outcomes = []
    try:
        for process, output in zip(processes, outputs):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            outcomes.append({0: "passed", None: "timed out"}.get(process.poll(), "failed"))
            if output is not report:
                output.seek(0)
                print(output.read(), file=report, flush=True)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return outcomes


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-benchmark.txt"), help="file to append to")
    parser.add_argument("--parts", nargs="+", choices=list_parts(False), help="default: all")
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="the peer libraries' interpreter")
    parser.add_argument("--model", help="a Hub id or directory for the peers' whole runs; default: a random model")
    parser.add_argument("--rehearse", action="store_true", help="run at tiny sizes, which needs no GPU")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available() and not arguments.rehearse:
        sys.exit("no CUDA device is available; pass --rehearse to run the same steps on the CPU at tiny sizes")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    with arguments.out.open("a") as report:
        device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        print(f"# {device_name}, torch {torch.__version__}", file=report, flush=True)
        for name, part in list_parts(arguments.rehearse, arguments.peers, arguments.model).items():
            if name in (arguments.parts or [name]):
                print(f"Running {name}; its output goes to {arguments.out}", flush=True)
                print(f"\n## {name}\n", file=report, flush=True)
                start_time, outcomes = time.monotonic(), run_part(part, report)
                seconds = round(time.monotonic() - start_time)
                rows += [
                    {"part": name, "command": " ".join(command[:3]), "outcome": outcome, "part's seconds": seconds}
                    for command, outcome in zip(part.commands, outcomes)
                ]
        print(f"\n{format_table(rows)}", file=report)
    print(format_table(rows))
    sys.exit(any(row["outcome"] != "passed" for row in rows))


if __name__ == "__main__":
    main()
