"""Precision and recall of the manifold search, with autoencoders that are trained on planted manifolds.

Each seed has a mixed case and a case with only clusters, in each layout. --block-sparse needs the peers' interpreter.
"""

import argparse
import time
from collections import Counter
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

import dictlearn
from analysis.manifolds.groups import Split
from analysis.manifolds.search import find_groups
from dictlearn.allocator import keep_freed_memory
from dictlearn.config.schema import Config
from dictlearn.tables import format_table

from .planted_manifolds import (
    CLUSTERS,
    MANIFOLDS,
    MEAN_ACTIVE_COUNT,
    PlantedCase,
    Structure,
    plant_on_tokens,
    plant_structures,
    plant_tiles,
)

# d_model, copies of each kind of structure, dictionary features, and L0.
SIZES = {"small": (64, 2, 384, 5), "medium": (96, 3, 640, 6), "large": (128, 4, 1024, 5)}
TRAINING_SAMPLES, TRAINING_TOKENS, SEARCH_TOKENS = 160_000, 1_000_000, 40_000
LAYOUTS = {"independent": plant_structures, "tokens": plant_on_tokens}
BLOCK_SIZE = 4
MIN_TOKEN_F1, MIN_CORRELATION = 0.7, 0.9


class Detection(NamedTuple):
    """A reported manifold."""

    topology: tuple[int, bool] | None  # (dimension, closed), if the method reports them
    strength: np.ndarray  # [tokens], 0 where it is inactive
    coordinates: np.ndarray  # [tokens, components]


def create_config(size: str) -> Config:
    *_, feature_count, l0 = SIZES[size]
    dictionary = {"kind": "sae", "features": feature_count, "target_l0": l0}
    return dictlearn.load_config({"dictionary": dictionary, "train": {"tokens": TRAINING_TOKENS, "eval_tokens": 0}})


def train_and_encode(config: Config, activations: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
    """Train on all but the last `SEARCH_TOKENS` rows. Return the decoders, and the activations on those last rows."""
    samples = torch.from_numpy(activations)
    with TemporaryDirectory() as run:
        dictlearn.train(config, run, activations=samples[:-SEARCH_TOKENS])
        dictionary = dictlearn.load(run, device="cpu")
    acts = dictionary.encode(samples[-SEARCH_TOKENS:, None]).to_dense()[:, 0]
    return dictionary.directions(0)[:, 0].numpy(), sparse.csr_array(acts.numpy())


def detect_by_grouping(decoders: np.ndarray, acts: sparse.csr_array, token_ids: np.ndarray) -> list[Detection]:
    tokens, detections = Split(acts, token_ids), []
    for group in find_groups(decoders, *tokens.divide_at(len(token_ids) // 2)):
        coordinates = group.embed_coordinates(group.compute_coordinates(tokens))
        detections.append(Detection((group.dimension, group.closed), np.isfinite(coordinates[:, 0]), coordinates))
    return detections


def is_recovered(structure: Structure, detection: Detection) -> bool:
    """Whether `detection` is active on the tokens of `structure`, and a linear map of it gives the true position."""
    is_searched = structure.rows >= TRAINING_SAMPLES
    rows, truth = structure.rows[is_searched] - TRAINING_SAMPLES, structure.truth[is_searched]
    is_active = detection.strength[rows] > 0
    if 2 * is_active.sum() < MIN_TOKEN_F1 * (len(rows) + np.count_nonzero(detection.strength)):
        return False
    inputs, truth = np.c_[detection.coordinates[rows[is_active]], np.ones(is_active.sum())], truth[is_active]
    residuals = truth - inputs @ np.linalg.lstsq(inputs, truth)[0]
    return 1 - residuals.var(0).sum() / truth.var(0).sum() >= MIN_CORRELATION**2


def count_matches(structures: list[Structure], detections: list[Detection]) -> Counter:
    """Count the manifolds of each kind that a detection recovers, with the right dimension and closedness."""
    return Counter(
        structure.kind
        for structure in structures
        if any(
            detection.topology == MANIFOLDS.get(structure.kind) and is_recovered(structure, detection)
            for detection in detections
        )
    )


def plant_case(size: str, seed: int, layout: str, has_manifolds: bool) -> PlantedCase:
    width, copy_count, *_ = SIZES[size]
    kinds = [*(MANIFOLDS if has_manifolds else CLUSTERS), *CLUSTERS] * copy_count
    return LAYOUTS[layout](kinds, width, TRAINING_SAMPLES + SEARCH_TOKENS, 2 * seed + has_manifolds)


def detect_by_blocks(config: Config, activations: np.ndarray, block_size: int, rate: float) -> list[Detection]:
    """Train SAELens's block-sparse autoencoder, with as many latents as `config`. Return one detection per block."""
    import sae_lens

    from .quality import fit_saelens

    samples = torch.from_numpy(activations)
    settings = sae_lens.BatchTopKTrainingBSFConfig(
        d_in=samples.shape[1], d_sae=config.dictionary.features[0], k=MEAN_ACTIVE_COUNT, block_size=block_size
    )
    model, _, normalizer = fit_saelens(
        config, samples[:-SEARCH_TOKENS], lambda _: sae_lens.BatchTopKTrainingBSF(settings), rate
    )
    inputs = (samples[-SEARCH_TOKENS:] - normalizer.input_mean[0]) / normalizer.input_scale[0]
    blocks = model.encode(inputs).detach().unflatten(1, (-1, block_size)).unbind(1)
    return [
        Detection(None, block.norm(dim=1).numpy(), torch.nn.functional.normalize(block).numpy()) for block in blocks
    ]


def score_case(size: str, seed: int, layout: str, has_manifolds: bool, rates: list[float]) -> dict[str, Any]:
    """Return one row of the results. `rates` are the learning rates of the block-sparse autoencoder."""
    config, (activations, structures, token_ids) = create_config(size), plant_case(size, seed, layout, has_manifolds)
    detections = detect_by_grouping(*train_and_encode(config, activations), token_ids[-SEARCH_TOKENS:])
    manifolds = [structure for structure in structures if structure.kind in MANIFOLDS]
    matches = count_matches(manifolds, detections)
    row: dict[str, Any] = {"size": size, "seed": seed, "layout": layout}
    row |= {"planted": len(manifolds), "reported": len(detections), "right": matches.total()}
    row |= {kind: matches[kind] for kind in MANIFOLDS}
    for rate in rates:
        blocks = detect_by_blocks(config, activations, BLOCK_SIZE, rate) if manifolds else []
        row[f"blocks at {rate:g}"] = sum(any(is_recovered(item, block) for block in blocks) for item in manifolds)
    return row


def time_search(feature_count: int) -> None:
    """Print the time and recall of a search of synthetic activations, in which 1% of the features tile circles."""
    decoders, acts, circles = plant_tiles(feature_count, 768, 80_000, feature_count // 1200, l0=60)
    start_time = time.process_time()
    token_ids = np.random.default_rng(0).zipf(1.1, 80_000) % 50_000
    groups = find_groups(decoders, *Split(acts, token_ids).divide_at(40_000))
    seconds, expected = time.process_time() - start_time, {frozenset(circle) for circle in circles}
    exact_count = sum(group.closed and frozenset(group.columns) in expected for group in groups)
    print(f"{seconds:.0f} CPU s; {len(groups)} reported, of which {exact_count} are among the {len(circles)} circles")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.manifold_recovery", description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["large"], choices=SIZES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100])
    parser.add_argument(
        "--block-sparse", type=float, nargs="+", default=[], metavar="RATE", help="also train SAELens's"
    )
    parser.add_argument("--time-features", type=int, metavar="COUNT", help="only time a search of this many features")
    arguments = parser.parse_args()
    keep_freed_memory()
    if arguments.time_features:
        return time_search(arguments.time_features)
    rows = []
    for size, seed, layout, has_manifolds in product(arguments.sizes, arguments.seeds, LAYOUTS, (True, False)):
        rows.append(score_case(size, seed, layout, has_manifolds, arguments.block_sparse))
        print(rows[-1], flush=True)
    print(format_table(rows))
    planted, reported, right = (sum(row[name] for row in rows) for name in ("planted", "reported", "right"))
    print(f"precision {right / max(reported, 1):.2f}, recall {right / planted:.2f}")


if __name__ == "__main__":
    main()
