"""Measure the effect of bfloat16 and a GPU's batch size on held-out FVU, on any device.

The activation caches are those of the stability benchmark. The parts are:

buffer   train.dtype, on three models
batch    train.batch_size of 4,096 against 1,024, in the shortest run for which a GPU defaults to 4,096
corners  train.state_dtype, on the stability benchmark's corner cases
long     train.state_dtype over 50,000 steps, against rounding to nearest, which is emulated on float32 state
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dictlearn.activations.sources import Batch
from dictlearn.dictionary.serialization import MATRIX_NAMES
from dictlearn.tables import format_table
from dictlearn.training.train_step import DictionaryTrainer, StepOutput

from .stability import CORNER_CASES, MODELS, StabilityCase, run_case

DTYPES = "float32", "bfloat16"
LONG_CASE = StabilityCase("pythia", "sae", "jumprelu", 256, 128, 8, 50_000 * 128)
LONG_LEARNING_RATES = None, 2e-4  # the default, and that of the large configs
_original_step = DictionaryTrainer.step


def step_rounding_to_nearest(trainer: DictionaryTrainer, batch: Batch, step: int) -> StepOutput:
    """Run one step, then round the weight matrices and their first moments to the nearest bfloat16 value."""
    result = _original_step(trainer, batch, step)
    for name in MATRIX_NAMES:
        for tensor in getattr(trainer.dictionary, name), trainer.pooled_state[f"{name}.mean"]:
            tensor.copy_(tensor.bfloat16())
    return result


def compare_values(
    case: StabilityCase, directory: Path, key: str, values: tuple, base: dict | None = None
) -> dict[str, Any]:
    """Train `case` with config `key` set to each of two `values`, on top of the overrides `base`. Compare the FVUs."""
    first, second = (run_case(case, directory, overrides=(base or {}) | {key: value}) for value in values)
    metrics = {f"FVU, {values[0]}": first["FVU"], f"FVU, {values[1]}": second["FVU"]}
    return case._asdict() | metrics | {"change, %": 100 * (second["FVU"] / first["FVU"] - 1), "spike": second["spike"]}


def measure_part(part: str, directory: Path, corner_indices: list[int]) -> Iterator[dict[str, Any]]:
    if part == "buffer":
        cases = (StabilityCase(model, "sae", "jumprelu", 2048, 1024, 32, 400_000) for model in MODELS)
        yield from (compare_values(case, directory, "train.dtype", DTYPES) for case in cases)
    elif part == "batch":
        case = StabilityCase("pythia", "sae", "jumprelu", 2048, 1024, 32, 4_096_000)
        yield compare_values(case, directory, "train.batch_size", (1024, 4096))
    elif part == "corners":
        yield from (
            compare_values(CORNER_CASES[index], directory, "train.state_dtype", DTYPES) for index in corner_indices
        )
    else:
        for lr in LONG_LEARNING_RATES:
            base = {"train.learning_rate": lr, "train.log_every": 50}
            row = compare_values(LONG_CASE, directory, "train.state_dtype", DTYPES, base)
            with patch.object(DictionaryTrainer, "step", step_rounding_to_nearest):
                nearest = run_case(LONG_CASE, directory, overrides=base | {"train.state_dtype": "float32"})
            yield row | {"rate": str(lr or "default"), "FVU, to nearest": nearest["FVU"]}


def main() -> None:
    parts = ["buffer", "batch", "corners", "long"]
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    parser.add_argument("directory", type=Path, help="directory of activation caches; existing caches are reused")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--corners", nargs="+", type=int, default=range(len(CORNER_CASES)), help="indices of the cases")
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(format_table(list(measure_part(part, arguments.directory, arguments.corners))), flush=True)


if __name__ == "__main__":
    main()
