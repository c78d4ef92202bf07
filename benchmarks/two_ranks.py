"""Check that a run on two ranks matches a run on one, under NCCL if there is a GPU and otherwise under gloo.

With a single GPU, the ranks share it. NCCL then treats them as two hosts connected by the loopback interface.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from dictlearn.tables import format_table

from .synthetic_inputs import create_model, train_tokenizer, write_corpus

RECIPE = Path(__file__).parents[1] / "recipes/train_wcc.py"
# The tolerances are relative. Rounding differences grow over a run, so the first steps are the sensitive comparison.
MAX_EARLY_DIFFERENCE, MAX_FVU_DIFFERENCE, EARLY_STEP_COUNT = 1e-4, 0.03, 10


def get_rank_environment(rank: int, port: int) -> dict[str, str]:
    environment = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment |= {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    if torch.cuda.device_count() == 1:
        environment |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    return environment


def main() -> None:
    with TemporaryDirectory() as temporary, socket.socket() as listener:
        directory = Path(temporary)
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        listener.close()
        create_model("tiny", "cpu").save_pretrained(directory / "model")
        train_tokenizer().save_pretrained(directory / "model")
        source = write_corpus(directory / "text.jsonl", 100_000, 200)
        command = [sys.executable, str(RECIPE), f"--model.name={directory / 'model'}", f"--data.source={source}"]
        command += ["--dictionary.features=1024", "--dictionary.target-l0=8", "--buffer.tokens=16k"]
        command += ["--train.tokens=60k", "--train.batch-size=512", "--train.eval-tokens=4k", "--train.log-every=1"]
        command += ["--train.dtype=float32", "--model.products=exact"]
        launches = [("one", {}), *(("two", get_rank_environment(rank, port)) for rank in range(2))]
        processes = [
            subprocess.Popen(
                [*command, f"--out={directory / name}"],
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
                stdout=subprocess.DEVNULL,
            )
            for name, environment in launches
        ]
        if any([process.wait() for process in processes]):
            sys.exit("a training process exited with a nonzero status")
        one, two = (json.loads((directory / name / "summary.json").read_text())["wcc-1024"] for name in ("one", "two"))
        rows = [(directory / name / "metrics.jsonl").read_text().splitlines() for name in ("one", "two")]
    ratios = [json.loads(row)["fvu"] / json.loads(expected)["fvu"] for expected, row in zip(*rows)]
    if max(abs(ratio - 1) for ratio in ratios[:EARLY_STEP_COUNT]) > MAX_EARLY_DIFFERENCE:
        sys.exit(f"the FVUs of the first {EARLY_STEP_COUNT} steps differ by more than {MAX_EARLY_DIFFERENCE}")
    backend = "NCCL" if torch.cuda.is_available() else "gloo"
    print(format_table([{"ranks": "1", **one}, {"ranks": f"2, {backend}", **two}]))
    if abs(two["fvu"] / one["fvu"] - 1) > MAX_FVU_DIFFERENCE:
        sys.exit(f"the FVUs differ by more than {MAX_FVU_DIFFERENCE:.0%}")


if __name__ == "__main__":
    main()
