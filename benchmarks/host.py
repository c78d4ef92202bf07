"""Measure host overhead: time a run with a tiny model and dictionary against its tokenizer, model and steps alone.

Both are timed in the same processes, after imports and a warm-up run. In the baseline, each rank tokenizes its shard of
in-memory passages, runs transformers' forward pass on it, and runs all training steps on one batch.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import torch
import torch.distributed as dist

import dictlearn
from dictlearn.activations.buffer import ActivationBuffer
from dictlearn.config.parser import parse_positive_int
from dictlearn.distributed import DistributedContext
from dictlearn.mesh import Mesh
from dictlearn.model.language_model import pad_sequences
from dictlearn.tables import format_table
from dictlearn.text.corpus import open_corpus
from dictlearn.text.passages import split_document
from dictlearn.training.initialization import create_trainers
from dictlearn.training.inputs import resolve_inputs
from dictlearn.training.normalization import SAMPLE_TOKENS

from .synthetic_inputs import create_model, train_tokenizer, write_corpus

DOCUMENT_WORDS = {"short": 15, "long": 3000}
FORWARD_TOKENS = 8192  # the fastest size for this model


def measure_seconds(ranks: DistributedContext, task: Callable[[], Any]) -> tuple[float, Any]:
    """Run `task` between two barriers. Return the elapsed seconds and its result."""
    ranks.all_gather_object(None)
    start_time, result = time.perf_counter(), task()
    ranks.all_gather_object(None)
    return time.perf_counter() - start_time, result


@torch.no_grad()
def run_forward_passes(model: Any, sequences: list[list[int]]) -> None:
    sequences, start = sorted(sequences, key=len, reverse=True), 0
    while start < len(sequences):
        stop = start + FORWARD_TOKENS // len(sequences[start])
        model.base_model(input_ids=pad_sequences(sequences[start:stop]), use_cache=False)
        start = stop


def measure_baseline_stages(
    config: dictlearn.Config, model: dictlearn.LanguageModel, ranks: DistributedContext
) -> dict[str, float]:
    passages = [text for document in open_corpus(config.data.source) for text in split_document(document, 256)]
    tokens_per_passage = sum(map(len, model.tokenizer(passages[:1000])["input_ids"])) / len(passages[:1000])
    shard = passages[ranks.rank : round(config.train.tokens / tokens_per_passage) : ranks.world_size]
    encode = model.tokenizer.backend_tokenizer.encode_batch_fast
    tokenizer_seconds, sequences = measure_seconds(ranks, lambda: [[0, *encoding.ids] for encoding in encode(shard)])
    forward_seconds, _ = measure_seconds(ranks, lambda: run_forward_passes(model.module, sequences))
    mesh = Mesh(world=ranks, feature_axis=ranks)
    sample_config = dictlearn.load_config(config, {"buffer.tokens": SAMPLE_TOKENS})
    with closing(resolve_inputs(sample_config, ranks, model).open_source(sample_config, Event(), None)) as source:
        sample = ActivationBuffer(source, sample_config, mesh).sample_tokens(SAMPLE_TOKENS)
        (trainer,) = create_trainers(config, source.layout, mesh, sample)
    batch = type(sample).from_tensors([sample.inputs[:, : config.batch_size].contiguous()])
    step_seconds, _ = measure_seconds(ranks, lambda: all(trainer.step(batch, 1 + i) for i in range(config.step_count)))
    return {"tokenizer, s": tokenizer_seconds, "forward, s": forward_seconds, "steps, s": step_seconds}


def run_worker(source: Path, token_count: int, buffer_tokens: int) -> None:
    dist.init_process_group("gloo")
    ranks = DistributedContext(dist.get_rank(), dist.get_world_size())
    model = dictlearn.LanguageModel(create_model("tiny", "cpu"), train_tokenizer())
    config = dictlearn.load_config(
        {
            "data.source": source,
            "model.layers": 1,
            "dictionary": {"kind": "sae", "features": 256, "target_l0": 8},
            "buffer": {"tokens": buffer_tokens, "reuse": 1},
            "train": {"tokens": token_count, "device": "cpu"},
        }
    )
    directory = source.with_name(f"{source.stem}-{ranks.world_size}")
    dictlearn.train(dictlearn.load_config(config, {"train.tokens": 20_000}), directory / "warm-up", model=model)
    run_seconds, _ = measure_seconds(ranks, lambda: dictlearn.train(config, directory / "timed", model=model))
    baseline = measure_baseline_stages(config, model, ranks)
    if ranks.is_main_process:
        print(json.dumps(baseline | {"run, s": run_seconds, "run / bare": run_seconds / sum(baseline.values())}))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--ranks", type=parse_positive_int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--tokens", type=parse_positive_int, default=2_000_000)
    parser.add_argument("--buffer", type=parse_positive_int, default=500_000)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        run_worker(arguments.worker, arguments.tokens, arguments.buffer)
        return
    rows = []
    with TemporaryDirectory() as directory:
        for (name, word_count), rank_count in product(DOCUMENT_WORDS.items(), arguments.ranks):
            source = write_corpus(Path(directory, f"{name}.jsonl"), arguments.tokens, word_count)
            thread_count = str(max(1, (os.cpu_count() or 1) // rank_count))
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={rank_count}"]
            options = [f"--worker={source}", f"--tokens={arguments.tokens}", f"--buffer={arguments.buffer}"]
            threads = dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], thread_count)
            output = subprocess.check_output(
                [*launcher, "-m", "benchmarks.host", *options], env=os.environ | threads | {"TQDM_DISABLE": "1"}
            )
            rows.append({"documents": name, "ranks": rank_count, **json.loads(output.splitlines()[-1])})
    print(format_table(rows))


if __name__ == "__main__":
    main()
