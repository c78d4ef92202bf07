"""Measure the time and peak memory of one training step, against dense torch and the peer libraries."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

from dictlearn.errors import get_first_line
from dictlearn.tables import format_table

from . import worker
from .contenders import CONTENDERS, PEERS, is_applicable
from .workload import SHAPES, Shape, Workload


def run_contender(name: str, work: Workload, seconds: float, python: str) -> Any:
    """Measure contender `name` with the interpreter `python`.

    Peak CPU memory is available only per process, so on a CPU each contender runs in a subprocess.
    """
    if work.device == "cuda" and python == sys.executable:
        return worker.run_measurement(name, work, seconds)
    command = [python, "-m", "benchmarks.worker", json.dumps([name, work, seconds])]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError((process.stderr.strip() or "killed").splitlines()[-1])
    return json.loads(process.stdout.splitlines()[-1])


def compare_contenders(work: Workload, names: Sequence[str], seconds: float, peers_python: str) -> None:
    rows = [{"step": "dictlearn", **run_contender("dictlearn", work, seconds, sys.executable)}]
    for name in names:
        try:
            metrics = run_contender(name, work, seconds, peers_python if name in PEERS else sys.executable)
            rows.append({"step": name, **metrics, "× our time": metrics["ms"] / rows[0]["ms"]})
        except (ImportError, RuntimeError) as error:
            rows.append({"step": name, "not run": get_first_line(error)[:70]})
    print(f"\n{work.kind}, {work.activation}, {work.shape}\n{format_table(rows)}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    defaults = [name for name in SHAPES if name.startswith("gpu" if device == "cuda" else "cpu")]
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=defaults, help="names, or layers,d_model,features,tokens,L0")
    parser.add_argument("--kinds", nargs="+", help="default: sae for a shape of one layer, else wcc")
    parser.add_argument("--activation", default="jumprelu", choices=["jumprelu", "topk", "batchtopk"])
    parser.add_argument("--against", nargs="*", default=[*CONTENDERS][1:], choices=[*CONTENDERS][1:])
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="the peer libraries' interpreter")
    parser.add_argument("--seconds", type=float, default=4, help="measurement time per contender")
    parser.add_argument("--no-stages", action="store_true")
    arguments = parser.parse_args(argv)
    device_names = (
        [torch.cuda.get_device_name()]
        if device == "cuda"
        else re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    )
    print(f"{''.join(device_names[:1])}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for name, kind in product(arguments.shapes, arguments.kinds or [None]):
        shape = SHAPES.get(name) or Shape(*map(int, name.split(",")))
        work = Workload(shape, kind or ("sae" if shape.layers == 1 else "wcc"), arguments.activation, device)
        compare_contenders(
            work,
            [other for other in arguments.against if is_applicable(other, work)],
            arguments.seconds,
            arguments.peers,
        )
        if not arguments.no_stages:
            print(format_table(run_contender("stages", work, arguments.seconds, sys.executable)), flush=True)


if __name__ == "__main__":
    main()
