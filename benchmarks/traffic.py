"""Count the bytes that each rank of a run sends over gloo, and its peak memory, as the number of ranks grows.

The bytes are those that Linux reports the process to have written, so they include every collective and its headers.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

import dictlearn
from dictlearn.activations.sources import Batch
from dictlearn.tables import format_table
from dictlearn.training.train_step import DictionaryTrainer, StepOutput

from .worker import read_memory_bytes
from .workload import Shape

FIRST_STEP, LAST_STEP = 17, 49  # The counted steps include one refill of the buffer, and two selections of momentum.
BUFFER_BATCHES = 32


def read_written_bytes() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def generate_activations(shape: Shape) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    while True:
        yield torch.randn(256, shape.layers, shape.d_model, generator=generator)


def measure_run(shape: Shape, directory: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Train under the default process group, and return the run's row of the table."""
    written, original_step, row = {}, DictionaryTrainer.step, {}

    def count_step(trainer: DictionaryTrainer, batch: Batch, step: int) -> StepOutput:
        written[step] = read_written_bytes()
        row["mesh"] = f"{trainer.mesh.layer_axis.world_size} × {trainer.mesh.feature_axis.world_size}"
        return original_step(trainer, batch, step)

    config = {"dictionary.features": shape.features, "dictionary.target_l0": shape.l0, "train.device": "cpu"}
    config |= {"train.batch_size": shape.tokens, "train.tokens": LAST_STEP * shape.tokens, "train.eval_tokens": 0}
    config |= {"buffer.tokens": BUFFER_BATCHES * shape.tokens, "buffer.reuse": 1, "train.checkpoint_minutes": 1e6}
    base_bytes = read_memory_bytes("VmRSS")
    with patch.object(DictionaryTrainer, "step", count_step):
        dictlearn.train(
            config | {"train.dtype": "bfloat16"} | settings, directory, activations=generate_activations(shape)
        )
    step_bytes = (written[LAST_STEP] - written[FIRST_STEP]) / (LAST_STEP - FIRST_STEP)
    sizes = torch.zeros(dist.get_world_size(), 2, dtype=torch.float64)
    sizes[dist.get_rank()] = torch.tensor([step_bytes, read_memory_bytes("VmHWM") - base_bytes])
    dist.all_reduce(sizes)
    metrics = json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])
    return {
        "ranks": len(sizes),
        **row,
        "bytes a value, all ranks": float(sizes[:, 0].sum()) / (shape.tokens * shape.layers * shape.d_model),
        "MB a step, busiest rank": float(sizes[:, 0].max()) / 1e6,
        "peak MB, largest rank": round(float(sizes[:, 1].max()) / 1e6),
        "candidates a token": metrics["candidates"],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--shape", default="24,1024,256,256,60", help="layers,d_model,features,tokens,L0")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--layer-groups", type=int, help="default: the automatic choice")
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)  # Set for the processes that torchrun starts.
    arguments = parser.parse_args(argv)
    if arguments.out:
        dist.init_process_group("gloo")
        shape = Shape(*map(int, arguments.shape.split(",")))
        row = measure_run(shape, arguments.out / "run", {"train.layer_groups": arguments.layer_groups})
        if dist.get_rank() == 0:
            (arguments.out / "row.json").write_text(json.dumps(row))
        return
    rows, environment = [], os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    for world_size in arguments.ranks:
        with TemporaryDirectory() as directory:
            torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world_size}"
            command = *torchrun, "-m", "benchmarks.traffic", *(argv or sys.argv[1:]), f"--out={directory}"
            subprocess.run(command, env=environment, check=True)
            rows.append(json.loads(Path(directory, "row.json").read_text()))
    print(format_table(rows))


if __name__ == "__main__":
    main()
