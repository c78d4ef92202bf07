"""Time each call of `dictlearn.Features` against a minimal baseline, on one short prompt and on 100,000 tokens.

The baseline for reading is transformers' forward pass on tokenized text, plus one dense matmul for each encoder.
Calls and their baselines are interleaved, so that drift in the machine's speed affects both equally.
"""

import argparse
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from itertools import islice
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import dictlearn
from dictlearn.allocator import keep_freed_memory
from dictlearn.model.hooks import StopForward, register_edit_hook
from dictlearn.model.language_model import pad_sequences
from dictlearn.tables import format_table
from dictlearn.text.corpus import open_corpus
from dictlearn.text.passages import split_document

from .onednn import use_onednn

PROMPT = "Fellow citizens of the Senate and House of Representatives, the state of our"
NEW_TOKEN_COUNT = 40


def time_call(
    name: str, round_count: int, target: Callable[[], object], baseline: Callable[[], object] | None = None
) -> dict[str, Any]:
    """Print and return a table row with the median milliseconds of `target` and `baseline`, and their ratio."""
    calls = [target, baseline] if baseline else [target]
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(round_count):
        for call, times in zip(calls, seconds):
            start_time = time.perf_counter()
            call()
            times.append(time.perf_counter() - start_time)
    row: dict[str, Any] = {"call": name, "ms": 1000 * median(seconds[0])}
    if baseline:
        row |= {"bare, ms": 1000 * median(seconds[1]), "ratio": median(seconds[0]) / median(seconds[1])}
    print(row, flush=True)
    return row


@torch.no_grad()
def read_baseline(features: dictlearn.Features, dense: dictlearn.Dictionary, batches: list[Tensor]) -> None:
    """Run the model and the dense encoders on `batches`. The dictionary `dense` must read the blocks' outputs."""

    def encode(group: int, x: Tensor) -> Tensor:
        pre = torch.nn.functional.linear(x, dense.w_enc[group], dense.b_enc[group])
        pre.mul_(pre > dense.threshold[group])
        if group == len(dense.layers) - 1:
            raise StopForward
        return x

    with ExitStack() as hooks:
        for group, layer in enumerate(dense.layers):
            hooks.enter_context(register_edit_hook(features.model.blocks[layer], False, partial(encode, group)))
        for ids in batches:
            with suppress(StopForward):
                features.model.module(input_ids=ids, use_cache=False)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("dictionary", help="an autoencoder or a weakly causal crosscoder")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--onednn", action="store_true", help="run the baselines on oneDNN, as dictlearn does")
    parser.add_argument("--only", default="", help="time only the calls whose names match this regex")
    args = parser.parse_args()
    keep_freed_memory()
    if args.onednn:
        use_onednn()
    features, dense = dictlearn.Features(args.dictionary), dictlearn.load(args.dictionary).folded()
    stream = (str(passage) for document in open_corpus("builtin:sotu") for passage in split_document(document, 256))
    texts = list(islice(stream, args.tokens // 162))
    ids = sorted(map(features.token_ids, texts), key=len)
    batches = [pad_sequences(ids[first : first + 8]) for first in range(0, len(ids), 8)]
    first, middle = ((layer, 5) for layer in (dense.layers[0], dense.layers[len(dense.layers) // 2]))
    last_position = len(features.token_ids(PROMPT)) - 1
    prompts = (f"{index} {PROMPT}" for index in range(10**6))  # unique, to prevent cache hits

    def generate_text() -> str | list[str]:
        return features.generate(next(prompts), NEW_TOKEN_COUNT, min_new_tokens=NEW_TOKEN_COUNT)

    def save_activations(pool: bool) -> None:
        with TemporaryDirectory() as directory:
            features.save_activations(texts, directory, pool)

    def compute_logits() -> Tensor:
        return features.logits(next(prompts))

    def call_with(intervention: Callable[[], AbstractContextManager], call: Callable[[], object]) -> None:
        with intervention():
            call()

    steer = partial(features.steer, {middle: 5.0})
    intervene = partial(features.intervene, [first], {middle: 5.0}, {(middle[0], 6): 2.0})
    ablate = partial(features.ablate, [middle], at=[last_position])
    baseline = partial(read_baseline, features, dense)
    activations = features.read(texts)
    calls: list[tuple] = [
        (
            "features(prompt)",
            50,
            partial(features, PROMPT),
            partial(baseline, [pad_sequences([features.token_ids(PROMPT)])]),
        ),
        (f"read, {len(activations.masked):,} tokens", 2, partial(features.read, texts), partial(baseline, batches)),
        ("its tokens()", 3, activations.tokens),
        ("its table()", 3, activations.table),
        ("save_activations", 3, partial(save_activations, pool=False), partial(baseline, batches)),
        ("save_activations, pooled", 3, partial(save_activations, pool=True), partial(baseline, batches)),
        (f"steer and generate {NEW_TOKEN_COUNT} tokens", 15, partial(call_with, steer, generate_text), generate_text),
        ("ablate, steer, clamp and generate", 15, partial(call_with, intervene, generate_text), generate_text),
        ("ablate at one position, logits", 50, partial(call_with, ablate, compute_logits), compute_logits),
        ("gradients(prompt)", 20, partial(features.gradients, PROMPT, " Union")),
        (f"gather, {args.tokens:,} tokens", 1, partial(features.gather, tokens=args.tokens)),
        ("features[block, index]", 20, lambda: features[middle]._repr_html_()),
        (f"match, {args.tokens:,} tokens", 1, partial(features.match, features, tokens=args.tokens)),
    ]
    print(format_table([time_call(*call) for call in calls if re.search(args.only, call[0])]))


if __name__ == "__main__":
    main()
