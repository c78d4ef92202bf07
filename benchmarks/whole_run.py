"""Time whole runs from text on random models of real shapes. Report tokens per second and the time by stage."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

import dictlearn
from dictlearn.activations.buffer import ShardedActivationChunk
from dictlearn.activations.model_source import ModelSource
from dictlearn.activations.token_stream import TokenStream
from dictlearn.tables import format_table
from dictlearn.training import checkpoints

from .synthetic_inputs import create_model, train_tokenizer, write_corpus
from .worker import read_clock

STAGES = {
    "text": (TokenStream, "read_training"),
    "model": (ModelSource, "_capture_chunk"),
    "outliers": (ShardedActivationChunk, "__init__"),
    "checkpoints": (checkpoints, "commit_collectively"),
}


class RunCase(NamedTuple):
    model: str
    layers: list[int]  # one for an autoencoder, several for a weakly causal crosscoder
    feature_count: int
    l0: int
    token_count: int


CASES = {
    "tiny": RunCase("tiny", [0, 1], 64, 8, 20_000),
    "pythia-70m-sae": RunCase("pythia-70m", [3], 16_384, 60, 16_000_000),
    "pythia-70m-wcc": RunCase("pythia-70m", list(range(6)), 4096, 100, 8_000_000),
    "pythia-410m-sae": RunCase("pythia-410m", [12], 32_768, 60, 8_000_000),
    "llama-1b-sae": RunCase("llama-1b", [8], 65_536, 100, 4_200_000),
}


@contextmanager
def time_stages() -> Iterator[Counter[str]]:
    """Patch the methods in `STAGES`, and yield a counter of the seconds spent in each stage.

    These methods run only a few times per buffer fill, so synchronizing the device in them adds little time.
    """
    seconds: Any = Counter()

    def wrap_method(stage: str, method: Any) -> Any:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            start_time, result = read_clock(), method(*arguments, **options)
            seconds[stage] += read_clock() - start_time
            return result

        return call_timed

    with ExitStack() as patches:
        for stage, (owner, name) in STAGES.items():
            patches.enter_context(patch.object(owner, name, wrap_method(stage, getattr(owner, name))))
        yield seconds


def run_case(case: RunCase, directory: Path, tokenizer: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Time one run of `case` and return its table row. A short warm-up run excludes imports and compilation."""
    module = create_model(case.model, "cuda" if torch.cuda.is_available() else "cpu")
    model = dictlearn.LanguageModel(module, tokenizer)
    settings = {
        "data.source": write_corpus(directory / "text.jsonl", max(case.token_count, 100_000), 700),
        "model.layers": case.layers,
        "dictionary": {
            "kind": "wcc" if case.layers[1:] else "sae",
            "features": case.feature_count,
            "target_l0": case.l0,
        },
        "train.tokens": case.token_count,
    } | overrides
    dictlearn.train(settings | {"train.tokens": min(case.token_count, 50_000)}, directory / "warm-up", model=model)
    with time_stages() as seconds:
        start_time = read_clock()
        (metrics,) = dictlearn.train(settings, directory / "run", model=model).values()
        total_seconds = read_clock() - start_time
    config = dictlearn.load_config(directory / "run/config.yaml")
    rows = [json.loads(line) for line in (directory / "run/metrics.jsonl").read_text().splitlines()]
    steps = [0, *(row["step"] for row in rows)]
    seconds["steps"] = sum(row["step_seconds"] * (row["step"] - previous) for row, previous in zip(rows, steps))
    fractions = {stage: value / total_seconds for stage, value in seconds.items()}
    return {
        "tokens/s": round(case.token_count / total_seconds),
        "seconds": total_seconds,
        **fractions,
        "other": 1 - sum(fractions.values()),
        "batch": config.batch_size,
        "buffer": config.buffer_tokens,
        "reuse": config.reuse,
        "FVU": metrics["fvu"],
        "precision": json.loads((directory / "run/run.json").read_text())["history"]["precision"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.whole_run", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES][1:])
    parser.add_argument("--overrides", type=json.loads, default={}, metavar="JSON", help="settings by dotted name")
    arguments, tokenizer = parser.parse_args(), train_tokenizer()
    for name in arguments.cases:
        with TemporaryDirectory() as directory:
            metrics = run_case(CASES[name], Path(directory), tokenizer, arguments.overrides)
        print(format_table([{"run": name, **metrics}]), flush=True)


if __name__ == "__main__":
    main()
