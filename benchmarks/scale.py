"""Time the tools that look at a dictionary, and measure their memory, as features and tokens grow.

The model is tiny and random, so that the tools' own costs show. Each tool runs in a new process. Memory is the peak
growth of that process's anonymous memory, which excludes files that are mapped, and which only Linux reports.
"""

import argparse
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import analysis
import dictlearn
from dictlearn.cli import main as run_cli
from dictlearn.cli import parse_positive_int
from dictlearn.dictionary.spec import DictionarySpec
from dictlearn.model.sites import HookPoint
from dictlearn.tables import format_table

from .synthetic_inputs import MODEL_SHAPES, load_words, save_random_model, write_corpus

MODEL_SHAPE, TARGET_L0, DOCUMENT_WORDS = "minimal", 32, 300
TOOLS = "records", "one record", "graph", "dashboard", "labels", "families", "activations", "compare"


def save_random_dictionary(model_name: str, feature_count: int, directory: Path) -> None:
    """Save an autoencoder with random directions, of which about `TARGET_L0` are active on a token."""
    model = dictlearn.LanguageModel.load(model_name, device=torch.device("cpu"))
    sites, width = (HookPoint(0),), MODEL_SHAPES[MODEL_SHAPE][2]
    spec = DictionarySpec("sae", sites, sites, feature_count, width, width, models=(model.fingerprint,))
    dictionary = dictlearn.Dictionary(spec).requires_grad_(False)
    ids = model.tokens.encode_ids(" ".join(load_words()[:300]))[: spec.context]
    x = model.run_with_cache([ids], sites).stack_activations(sites)[:, 0]
    dictionary.input_mean[0], dictionary.input_scale[0] = x.mean(0), x.std()
    directions = torch.randn(feature_count, width, generator=torch.Generator().manual_seed(0))
    dictionary.w_enc[0] = dictionary.w_dec[0] = torch.nn.functional.normalize(directions)
    pre = (x - x.mean(0)) / x.std() @ dictionary.w_enc[0].T
    dictionary.threshold[:] = pre.flatten().topk(TARGET_L0 * len(x)).values[-1]
    dictionary.save(directory)


def list_tools(directory: Path, text: Path, token_count: int) -> dict[str, Callable[[], object]]:
    """Return the tools by name. Each may use the files of an earlier one."""

    def run_command(name: str, *flags: object) -> None:
        run_cli([name, str(directory), *map(str, flags)])

    reading, saved = ["--text", text, "--tokens", token_count], directory / "activations"
    return {
        "records": lambda: run_command("records", *reading),
        "one record": lambda: dictlearn.Features(directory)[0, 1],
        "graph": lambda: run_command("graph", "--prompt", "The value of the name", "--out", directory / "graph"),
        "dashboard": lambda: run_command("dashboard", "--out", directory / "dashboard"),
        "labels": lambda: run_command("label", *reading),
        "families": lambda: analysis.find_families(directory, tokens=token_count, only=["character_count"]),
        "activations": lambda: run_command("activations", *reading, "--pool", "--out", saved),
        "compare": lambda: run_command("compare", saved, saved, "--out", directory / "comparison"),
    }


def read_anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_tool(name: str, directory: Path, text: Path, token_count: int) -> str:
    """Run one tool, and format its CPU time and memory."""

    def watch_memory() -> None:
        while True:
            samples[1] = max(samples[1], read_anonymous_bytes())
            time.sleep(0.02)

    dictlearn.Features(directory)("Imports and compilation are not counted. " * 10)
    samples, start_time = [read_anonymous_bytes(), 0], time.process_time()
    threading.Thread(target=watch_memory, daemon=True).start()
    with redirect_stdout(None):
        list_tools(directory, text, token_count)[name]()
    return f"{time.process_time() - start_time:,.1f} s, {(samples[1] - samples[0]) / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    default_cases = ["100k,30k", "1M,30k", "1k,1M", "1k,10M"]
    parser.add_argument("--cases", nargs="+", default=default_cases, metavar="FEATURES,TOKENS")
    parser.add_argument("--tools", nargs="+", default=TOOLS, choices=TOOLS)
    args = parser.parse_args()
    rows: dict[str, dict[str, Any]] = {name: {"tool": name} for name in args.tools}
    for case in args.cases:
        feature_count, token_count = map(parse_positive_int, case.split(","))
        with TemporaryDirectory() as root, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            directory, text = Path(root, "dictionary"), write_corpus(Path(root, "t.jsonl"), token_count, DOCUMENT_WORDS)
            save_random_dictionary(save_random_model(MODEL_SHAPE, Path(root, "model")), feature_count, directory)
            for name in args.tools:
                rows[name][case] = pool.submit(measure_tool, name, directory, text, token_count).result()
                print(case, name, rows[name][case], flush=True)
    print(format_table([*rows.values()]))


if __name__ == "__main__":
    main()
