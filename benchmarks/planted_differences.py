"""Plant each change of recipes/plant_change.py in pythia-14m, and report where a diff ranks it.

A feature is the planted change's if most of its top examples are on the cue or the answer.
"""

import argparse
import runpy
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dictlearn
from dictlearn.allocator import keep_freed_memory
from dictlearn.diffing.ranking import Differences
from dictlearn.features.record import Example
from dictlearn.tables import format_table

ROOT = Path(__file__).parents[1]
CONFIG_PATH, RECIPE_PATH = ROOT / "configs/diff-planted.yaml", ROOT / "recipes/plant_change.py"
PROMPT_COUNT = 12


def is_planted_feature(differences: Differences, feature: dictlearn.Feature, planted: Any) -> bool:
    """`planted` is any `PlantedText` of the change, whose answers all have about the same length."""

    def is_on_change(example: Example) -> bool:
        end, start = len(decode(example.ids[: example.position + 1]).text), example.source.find(planted.cue)
        return 0 <= start < end <= start + len(planted.cue + planted.answer)

    decode, examples = differences.records.model.tokens.decode, differences.records.get_examples("top", feature.index)
    return 2 * sum(map(is_on_change, examples)) > len(examples)


def run_trial(kind: str, seed: int, directory: Path) -> dict[str, Any]:
    """Plant, train and rank, and confirm the planted feature on new texts."""
    config = dictlearn.load_config(CONFIG_PATH)
    sampler = runpy.run_path(str(RECIPE_PATH))["write_planted_change"](config.model.name, kind, seed, directory)
    paths = {"model.compare": str(directory / "model"), "data.source": str(directory / "text.jsonl")}
    dictlearn.train(dictlearn.load_config(CONFIG_PATH, paths | {"dictionary.seeds": [seed]}), directory / "run")
    differences, planted = dictlearn.Features(directory / "run").rank_differences(), sampler.sample_planted()
    row: dict[str, Any] = {"change": kind, "seed": seed, "findings": len(differences.findings)}
    row["mean divergence"], row["first's"] = (
        differences.shifts.mean_divergence,
        differences.list_rows(1)[0]["divergence"],
    )
    matches = (feature for feature in differences.ranking if is_planted_feature(differences, feature, planted))
    if kind not in ("noise", "none") and (feature := next(matches, None)):
        effects = differences.confirm(feature, [str(sampler.sample_planted()) for _ in range(PROMPT_COUNT)])
        row |= {"rank": 1 + differences.ranking.index(feature), "confirmed": effects.confirmed}
        row |= {"removed": str(effects.removed), "added": str(effects.added)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.planted_differences", description=__doc__)
    parser.add_argument("--changes", nargs="+", default=["trigger", "style", "fact", "noise", "none"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    args = parser.parse_args()
    keep_freed_memory()
    rows = []
    for seed, kind in product(args.seeds, args.changes):
        with TemporaryDirectory() as directory:
            rows.append(run_trial(kind, seed, Path(directory)))
        print(rows[-1], flush=True)
    print(format_table(rows))


if __name__ == "__main__":
    main()
