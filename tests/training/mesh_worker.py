"""The runs of test_mesh.py. Under torchrun, this trains every case on four ranks, in the directory that it is given."""

import contextlib
import errno
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

import dictlearn
from dictlearn.errors import Interrupted
from dictlearn.storage.shards import ShardWriter
from dictlearn.training.train_step import DictionaryTrainer

FORMAT_3 = Path(__file__).parents[1] / "data/format-3/long"
LAYER_COUNT, STEP_COUNT = 5, 8
SORTED = {"train.tokens": 24 * 64}  # A nested dictionary is first sorted at step 20.
# The settings of each case, by name.
CASES = {
    "wcc": {},
    "wcc-shards": {"train.layer_groups": 2},
    "wcc-one-group": {"train.layer_groups": 1},
    "strict": {"dictionary.kind": "strict"},
    "sae": {"dictionary.kind": "sae"},
    "transcoder": {"dictionary.kind": "transcoder", "dictionary.skip": True, "train.layer_groups": 2},
    "clt": {"dictionary.kind": "clt", "dictionary.skip": True},
    "acausal": {"dictionary.kind": "acausal", "train.layer_groups": None},
    "topk": {"dictionary.activation": "topk", "train.layer_groups": 2},
    "batchtopk": {"dictionary.activation": "batchtopk"},
    "nested": SORTED | {"dictionary.nesting": [4, 20], "train.layer_groups": 2},
    "nested-topk": SORTED | {"dictionary.nesting": [10], "dictionary.activation": "topk"},
    "tanh": {"sparsity.penalty": "tanh"},
    "unfused": {"sparsity.preactivation": 1e-3, "train.clip": 1.0, "train.optimizer": "adam", "train.layer_groups": 2},
    "dense": {"train.backend": "dense"},
    "sweep": {"dictionary.features": [30, 50]},
    "bfloat16": {"train.state_dtype": "bfloat16", "train.dtype": "bfloat16", "train.tokens": 2 * 64},
    "warm-start": {"dictionary.start": "start", "train.layer_groups": 2},
}
RESUMED = SORTED | {"dictionary.nesting": [5]}


def train_case(settings, directory, is_sharded=False, input_ulps=0):
    """Train a case. Scaling the input by `input_ulps` changes only the rounding, since the run normalizes it."""
    config = {"dictionary.features": 50, "dictionary.target_l0": 10, "train.layer_groups": 4, "train.device": "cpu"}
    config |= {"train.tokens": STEP_COUNT * 64, "train.batch_size": 64, "train.eval_tokens": 64, "train.log_every": 1}
    config |= {"buffer.tokens": 320} | settings | ({} if is_sharded else {"train.layer_groups": None})
    if start := config.get("dictionary.start"):
        config["dictionary.start"] = str(directory.parent / start)
    generator, kind = torch.Generator().manual_seed(0), config.get("dictionary.kind")
    x = torch.randn(4000, 1, 12, generator=generator) + torch.randn(4000, LAYER_COUNT, 12, generator=generator) / 2
    x *= 1 + input_ulps * 2**-23
    has_targets = kind in ("strict", "clt", "transcoder")
    return dictlearn.train(config, directory, activations=[(x, x.flip(2) + x.abs())] if has_targets else x)


def resume_format_3(directory, layer_groups=None):
    config = dictlearn.load_config(directory / "config.yaml", {"train.layer_groups": layer_groups})
    dictlearn.train(config, directory, activations=load_file(FORMAT_3 / "x.safetensors")["x"])


def stop_after(stop_step):
    """Return a context in which a run saves after `stop_step`, and stops."""
    original_step = DictionaryTrainer.step

    def step_until_stopped(trainer, batch, step):
        if step == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(trainer, batch, step)

    stack = contextlib.ExitStack()
    stack.enter_context(contextlib.suppress(Interrupted))
    stack.enter_context(patch.object(DictionaryTrainer, "step", step_until_stopped))
    return stack


def fill_disk_of_one_rank(directory, rank):
    original_write = ShardWriter.write_tensor

    def write_until_full(writer, name, *arguments):
        if rank == 1 and name == "w_dec":
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write(writer, name, *arguments)

    try:
        with patch.object(ShardWriter, "write_tensor", write_until_full):
            train_case({}, directory / "full-disk", is_sharded=True)
    except OSError as error:
        (directory / f"full-disk-{rank}.txt").write_text(str(error))


def main(directory):
    from benchmarks.traffic import measure_run
    from benchmarks.workload import Shape

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    for name, settings in CASES.items():
        train_case(settings, directory / name, is_sharded=True)
    for group_count, stop_step in (4, 5), (2, 11), (1, 17), (4, 21), (2, 99):
        with stop_after(stop_step):
            train_case(RESUMED | {"train.layer_groups": group_count}, directory / "resumed", is_sharded=True)
    if rank == 0:
        shutil.copytree(FORMAT_3 / "run", directory / "format-3")
    torch.distributed.barrier()
    with stop_after(153):
        resume_format_3(directory / "format-3", layer_groups=2)
    fill_disk_of_one_rank(directory, rank)
    row = measure_run(Shape(12, 128, 64, 128, 24), directory / "traffic", {})
    (directory / f"traffic-{rank}.txt").write_text(str(row["bytes a value, all ranks"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
