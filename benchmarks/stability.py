"""Check that the default recipe is stable at the extremes of its parameter range, on two models.

Activation caches of about 16 GB are written once, to the directory in the first argument.
"""

import argparse
import json
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

import dictlearn
from dictlearn.activations.cache import CacheSource
from dictlearn.dictionary.fvu import RunningFVU
from dictlearn.distributed import DistributedContext
from dictlearn.model.sites import HookPoint
from dictlearn.tables import format_table
from dictlearn.training.run import cache_activations

MODELS = {
    "pythia": ("EleutherAI/pythia-70m", 3, "2.5M"),
    "gpt2": ("distilbert/distilgpt2", 2, "1M"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", 5, "400k"),
}
MEDIAN_WINDOW = 50  # steps in the running median
MAX_SPIKE, MAX_DEAD_FRACTION, MAX_OUTLIER_EFFECT = 3.0, 0.1, 0.1


class StabilityCase(NamedTuple):
    model: str
    kind: str
    activation: str
    features: int  # per layer; a crosscoder has two layers
    batch: int
    l0: int
    tokens: int


CORNER_CASES = [
    StabilityCase("pythia", "sae", "jumprelu", 1024, 64, 4, 200_000),
    StabilityCase("pythia", "sae", "jumprelu", 1024, 16_384, 500, 2_000_000),
    StabilityCase("gpt2", "sae", "jumprelu", 1024, 64, 500, 200_000),
    StabilityCase("gpt2", "sae", "jumprelu", 1024, 1024, 4, 10_000_000),
    StabilityCase("pythia", "sae", "batchtopk", 1024, 16_384, 60, 2_000_000),
    StabilityCase("gpt2", "sae", "topk", 1024, 16_384, 4, 200_000),
    StabilityCase("pythia", "sae", "jumprelu", 16_384, 64, 60, 200_000),
    StabilityCase("pythia", "sae", "jumprelu", 65_536, 1024, 500, 200_000),
    StabilityCase("pythia", "sae", "jumprelu", 65_536, 16_384, 60, 200_000),
    StabilityCase("gpt2", "sae", "jumprelu", 65_536, 1024, 4, 200_000),
    StabilityCase("pythia", "sae", "batchtopk", 65_536, 1024, 60, 200_000),
    StabilityCase("gpt2", "sae", "topk", 16_384, 1024, 60, 200_000),
    StabilityCase("pythia", "wcc", "jumprelu", 16_384, 1024, 500, 200_000),
    StabilityCase("gpt2", "wcc", "jumprelu", 1024, 64, 4, 200_000),
    StabilityCase("pythia", "wcc", "batchtopk", 1024, 64, 60, 200_000),
    StabilityCase("gpt2", "wcc", "topk", 4096, 4096, 500, 200_000),
    StabilityCase("pythia", "clt", "jumprelu", 16_384, 1024, 60, 200_000),
    StabilityCase("gpt2", "clt", "jumprelu", 1024, 16_384, 500, 1_000_000),
    StabilityCase("gpt2", "clt", "batchtopk", 8192, 1024, 4, 200_000),
    StabilityCase("pythia", "clt", "topk", 1024, 64, 60, 200_000),
]


def ensure_cache(directory: Path, model: str, kind: str) -> Path:
    """Return the path of the activation cache for `model` and `kind`, creating the cache if it does not exist."""
    name, layer, token_count = MODELS[model]
    path = directory / f"{model}-{kind}"
    if not path.exists():
        single_layer = {"model.layers": layer, "train.tokens": token_count, "train.eval_tokens": "150k"}
        multi_layer = {"model.layers": [layer - 1, layer], "train.tokens": "200k", "train.eval_tokens": "16k"}
        settings = {"model.name": name, "dictionary.kind": kind, "data.wrap_share": 0.5, "train.dtype": "float32"}
        cache_activations(dictlearn.load_config(settings | (single_layer if kind == "sae" else multi_layer)), path)
    return path


def compute_max_spike(curve: list[float]) -> float:
    """Return the largest ratio of a step's FVU to the median of the `MEDIAN_WINDOW` preceding steps.

    Steps in the first tenth of `curve` are not checked.
    """
    steps = range(max(1, len(curve) // 10), len(curve))
    return max(curve[step] / median(curve[max(0, step - MEDIAN_WINDOW) : step]) for step in steps)


def run_case(
    case: StabilityCase, directory: Path, eval_tokens: int = 16_384, overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Train `case` on its cache in `directory`. Return a table row; "holds" means a spike of at most `MAX_SPIKE`."""
    settings = {
        "data.source": ensure_cache(directory, case.model, case.kind),
        "dictionary": {
            "kind": case.kind,
            "activation": case.activation,
            "features": case.features,
            "target_l0": case.l0,
        },
        "train": {"batch_size": case.batch, "tokens": case.tokens, "eval_tokens": eval_tokens, "log_every": 1},
    }
    with TemporaryDirectory() as run_directory:
        (metrics,) = dictlearn.train(dictlearn.load_config(settings, overrides), run_directory).values()
        curve = [json.loads(line)["fvu"] for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]
    spike = compute_max_spike(curve)
    row = case._asdict() | {
        "FVU": metrics["fvu_without_outliers"],
        "L0": metrics["l0"],
        "silent": metrics["dead"],
        "spike": spike,
    }
    print(row, overrides or "", flush=True)
    return row | {"holds": spike <= MAX_SPIKE}


def check_widths(directory: Path, model: str, sizes: list[int]) -> list[dict[str, Any]]:
    """Train each of `sizes` on 100 tokens per feature. Each must reach a lower FVU than the previous size."""
    rows = [
        run_case(StabilityCase(model, "sae", "jumprelu", size, 1024, 60, 100 * size), directory, 150_000)
        for size in sizes
    ]
    for row, previous_fvu in zip(rows, [1.0, *(row["FVU"] for row in rows)]):
        row["holds"] &= row["FVU"] < previous_fvu and row["silent"] < MAX_DEAD_FRACTION
    return rows


def check_outliers(directory: Path, model: str) -> list[dict[str, Any]]:
    """Compare the FVU on inlier tokens with and without scaling one training token in 1,000 by 100."""
    source, site = CacheSource(ensure_cache(directory, model, "sae"), DistributedContext()), HookPoint(MODELS[model][1])
    source.set_layout((site,), (site,), torch.float32)
    tokens = torch.cat([source.read_chunk([index]).batch.inputs[0] for index in range(4)])
    inliers = next(source.read_validation_chunks(16_384)).batch.inputs
    inliers = inliers[:, inliers[0].norm(dim=-1) < 3 * inliers[0].norm(dim=-1).median()]
    settings = {"dictionary": {"kind": "sae", "features": 4096}, "train.tokens": 256_000}
    fvus = {}
    for name, factor in ("clean", 1), ("with outliers", 100):
        tokens[::1000] *= factor
        with TemporaryDirectory() as run_directory:
            dictlearn.train(settings, run_directory, activations=tokens)
            dictionary = dictlearn.load(run_directory)
        reconstruction = dictionary.decode(dictionary.encode(inliers.transpose(0, 1))).transpose(0, 1)
        fvus[name] = RunningFVU().add_batch(inliers, reconstruction - inliers).fvu
    return [{"model": model, **fvus, "holds": abs(fvus["with outliers"] / fvus["clean"] - 1) < MAX_OUTLIER_EFFECT}]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stability", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=["corners", "widths", "outliers"])
    parser.add_argument("--models", nargs="+", default=["pythia", "gpt2"], choices=MODELS)
    parser.add_argument("--kinds", nargs="+", default=["sae", "wcc", "clt"], help="kinds of corner case to run")
    parser.add_argument("--widths", nargs="+", type=int, default=[1024, 4096, 16_384, 65_536])
    args = parser.parse_args()
    parts = {
        "corners": lambda model: [
            run_case(case, args.directory) for case in CORNER_CASES if case.model == model and case.kind in args.kinds
        ],
        "widths": lambda model: check_widths(args.directory, model, args.widths),
        "outliers": lambda model: check_outliers(args.directory, model),
    }
    passed = True
    for part in args.parts:
        rows = [row for model in args.models for row in parts[part](model)]
        print(format_table(rows), flush=True)
        passed &= all(row["holds"] for row in rows)
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
