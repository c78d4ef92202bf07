"""Check that runs on two ranks match a run on one, under NCCL if there is a GPU and otherwise under gloo.

With a single GPU, the ranks share it. NCCL then treats them as two hosts connected by the loopback interface.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from dictlearn.tables import format_table

from .synthetic_inputs import create_model, train_tokenizer, write_corpus

RECIPE = Path(__file__).parents[1] / "recipes/train_wcc.py"
# The tolerances are relative. Rounding differences grow over a run, so the first steps are the sensitive comparison.
MAX_EARLY_DIFFERENCE = {"float32": 1e-4, "bfloat16": 2**-7}
MAX_FVU_DIFFERENCE, EARLY_STEP_COUNT = 0.03, 10


def get_rank_environment(rank: int, port: int) -> dict[str, str]:
    environment = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    if torch.cuda.device_count() == 1:
        environment |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    return environment


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.two_ranks", description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=MAX_EARLY_DIFFERENCE)
    arguments, train_flags = parser.parse_known_args()
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        create_model("tiny", "cpu").save_pretrained(directory / "model")
        train_tokenizer().save_pretrained(directory / "model")
        source = write_corpus(directory / "text.jsonl", 100_000, 200)
        command = [sys.executable, str(RECIPE), f"--model.name={directory / 'model'}", f"--data.source={source}"]
        command += ["--dictionary.features=1024", "--dictionary.target-l0=8", "--buffer.tokens=16k"]
        command += ["--train.tokens=60k", "--train.batch-size=512", "--train.eval-tokens=4k", "--train.log-every=1"]
        command += [f"--train.dtype={arguments.dtype}", "--model.products=exact", *train_flags]
        launches: list[tuple[str, int, dict[str, str]]] = [("one rank", 1, {})]
        for name, group_count in ("two feature shards", 1), ("two layer groups", 2):
            port = find_free_port()
            launches += [(name, group_count, get_rank_environment(rank, port)) for rank in range(2)]
        processes = [
            subprocess.Popen(
                [*command, f"--train.layer-groups={group_count}", f"--out={directory / name}"],
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
                stdout=subprocess.DEVNULL,
            )
            for name, group_count, environment in launches
        ]
        if any([process.wait() for process in processes]):
            sys.exit("a training process exited with a nonzero status")
        rows = [
            compare_runs(directory / name, directory / "one rank") for name in dict.fromkeys(n for n, *_ in launches)
        ]
    print(f"{'NCCL' if torch.cuda.is_available() else 'gloo'}, {arguments.dtype}\n{format_table(rows)}")
    if any(row["early difference"] > MAX_EARLY_DIFFERENCE[arguments.dtype] for row in rows):
        sys.exit(f"the FVUs of the first {EARLY_STEP_COUNT} steps differ by more than rounding")
    if any(abs(row["fvu"] / rows[0]["fvu"] - 1) > MAX_FVU_DIFFERENCE for row in rows):
        sys.exit(f"the FVUs differ by more than {MAX_FVU_DIFFERENCE:.0%}")


def compare_runs(run: Path, baseline: Path) -> dict[str, Any]:
    """Return the held-out metrics of `run`, and the largest relative difference of its first FVUs from `baseline`'s."""
    actual, expected = (
        [json.loads(row)["fvu"] for row in (path / "metrics.jsonl").read_text().splitlines()[:EARLY_STEP_COUNT]]
        for path in (run, baseline)
    )
    (summary,) = json.loads((run / "summary.json").read_text()).values()
    difference = max(abs(fvu / expected_fvu - 1) for fvu, expected_fvu in zip(actual, expected))
    return {"run": run.name, "fvu": summary["fvu"], "l0": summary["l0"], "early difference": difference}


if __name__ == "__main__":
    main()
