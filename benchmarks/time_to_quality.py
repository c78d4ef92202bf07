"""Measure the wall time, in whole processes, from a text file to a dictionary that matches a baseline's FVU.

The baseline (--rivals) trains first. dictlearn then trains with its defaults on increasing token counts, until it
matches the baseline's held-out FVU. Both dictionaries are scored here, on the same exact activations of held-out text.
The peers have no crosscoders, so their baseline is `plain`: dictlearn with plain Adam, exact matmuls and no reuse.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import dictlearn
from dictlearn.config.parser import parse_positive_int
from dictlearn.dictionary.fvu import RunningFVU
from dictlearn.interop.conversion import import_dictionary
from dictlearn.model.sites import HookPoint
from dictlearn.tables import format_table
from dictlearn.text.corpus import is_held_out, open_corpus
from dictlearn.text.passages import split_document

from .peer_runner import CONTEXT, PeerSettings
from .synthetic_inputs import save_random_model

TOKEN_FRACTIONS = 0.2, 0.25, 0.28, 0.32, 0.4, 0.5, 0.64, 0.8, 1.0, 1.25, 1.6  # of the baseline's tokens
PLAIN_FLAGS = "--train.optimizer", "adam", "--model.products", "exact", "--buffer.reuse", 1
RIVALS = "saelens", "saelens-bf16", "sparsify", "sparsify-bf16", "plain"
HELD_OUT_PASSAGES, MIN_PASSAGES, WARM_UP_TOKENS = 128, 20_000, 8192


def time_command(*command: object) -> float:
    """Run `command` and return its wall time in seconds. If it fails, exit with its stderr."""
    start_time = time.perf_counter()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start_time


def split_text(source: str, path: Path, token_count: int) -> list[Any]:
    """Write training passages for `token_count` tokens to `path`, and return held-out ones.

    They are shuffled, because a baseline reads sequentially.
    """
    splits: dict[bool, list[Any]] = {True: [], False: []}
    for document in open_corpus(source):
        splits[is_held_out(document)] += split_document(document, CONTEXT)
        if len(splits[False]) > max(MIN_PASSAGES, 2 * token_count // CONTEXT):
            break
    for passages in splits.values():
        np.random.default_rng(0).shuffle(passages)
    path.write_text("".join(json.dumps({"text": passage}) + "\n" for passage in splits[False]))
    return splits[True][:HELD_OUT_PASSAGES]


def compute_metrics(path: Path, x: torch.Tensor) -> dict[str, float]:
    """Return the FVU and L0 of the dictionary at `path` on the activations `x`, [tokens, layers, d_model]."""
    dictionary = dictlearn.load(path, x.device)
    acts = dictionary.encode(x)
    fvu = RunningFVU().add_batch(x.transpose(0, 1), (dictionary.decode(acts) - x).transpose(0, 1)).fvu
    return {"FVU": fvu, "L0": len(acts.values()) / len(x)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_quality", description=__doc__)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="the peer libraries' interpreter")
    parser.add_argument("--rivals", nargs="+", default=["saelens-bf16", "sparsify-bf16"], choices=RIVALS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or random:SHAPE, which needs no network")
    parser.add_argument("--text", default="builtin:sotu", help="a corpus, as for data.source")
    parser.add_argument("--layers", type=int, nargs="+", default=[2], help="several make a weakly causal crosscoder")
    for flag, default in {"features": 6144, "l0": 40, "tokens": 512_000, "batch": 1024}.items():
        parser.add_argument(f"--{flag}", type=parse_positive_int, default=default)
    parser.add_argument("--rate", type=float, default=3e-3, help="SAELens's learning rate")
    parser.add_argument("--fractions", type=float, nargs="+", default=TOKEN_FRACTIONS, help="of the rivals' tokens")
    args = parser.parse_args()
    sites = [HookPoint(layer) for layer in args.layers]
    with TemporaryDirectory() as temporary:
        directory, corpus = Path(temporary), Path(temporary, "text.jsonl")
        if args.model.startswith("random:"):
            args.model = save_random_model(args.model.removeprefix("random:"), directory / "model")
        model = dictlearn.LanguageModel.load(args.model)
        held_out = split_text(args.text, corpus, args.tokens)
        sequences = [windows[0].ids for windows in model.tokens.tokenize_passages(held_out, CONTEXT)]
        x = torch.cat(
            [
                model.run_with_cache(sequences[i : i + 8], sites).stack_activations(sites)
                for i in range(0, len(sequences), 8)
            ]
        )

        def train_dictlearn(name: str, token_count: int, *flags: object) -> dict[str, Any]:
            run_path = directory / f"{name}-{token_count}"
            seconds = time_command(
                sys.executable, "-m", "dictlearn", "train", "--model.name", args.model,
                "--model.layers", *args.layers, "--data.source", corpus,
                "--dictionary.features", args.features, "--dictionary.target-l0", args.l0,
                "--train.tokens", token_count, "--train.eval-tokens", 0, "--out", run_path, *flags,
            )  # fmt: skip
            return {
                "trainer": name,
                "tokens": token_count,
                **compute_metrics(run_path, x),
                "seconds": seconds,
            }

        def train_peer(name: str) -> dict[str, Any]:
            layer, library, output_directory = sites[0].layer, name.removesuffix("-bf16"), directory / name
            block_path = next(path for path, module in model.module.named_modules() if module is model.blocks[layer])
            settings = PeerSettings(
                name, args.model, block_path, layer, x.shape[-1], str(corpus), args.features, args.l0, args.tokens,
                args.batch, args.rate if library == "saelens" else None, str(output_directory),
            )  # fmt: skip
            runner = Path(__file__).with_name("peer_runner.py")
            seconds = time_command(args.peers, "-P", runner, json.dumps(settings._asdict()))
            imported = directory / f"{name}-imported"
            import_dictionary(output_directory, library, args.model, imported, args.layers, "resid", "resid")
            return {"trainer": name, "tokens": args.tokens, **compute_metrics(imported, x), "seconds": seconds}

        train_dictlearn("warm-up", WARM_UP_TOKENS)  # Compiled kernels are cached on disk, as after a user's first run.
        baselines, runs = [], []
        for name in args.rivals:
            baselines.append(train_dictlearn(name, args.tokens, *PLAIN_FLAGS) if name == "plain" else train_peer(name))
            print(baselines[-1], flush=True)
        for fraction in args.fractions:
            runs.append(train_dictlearn("dictlearn", int(fraction * args.tokens)))
            print(runs[-1], flush=True)
            if runs[-1]["FVU"] <= min(baseline["FVU"] for baseline in baselines):
                break
    for baseline in baselines:
        if matched := [run for run in runs if run["FVU"] <= baseline["FVU"]]:
            baseline["× our time"] = baseline["seconds"] / matched[0]["seconds"]
    print(format_table(baselines + runs))


if __name__ == "__main__":
    main()
