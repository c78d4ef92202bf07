"""Recovery of known features on SynthSAEBench (Chanin and Garriga-Alonso, 2026), scored by SAELens's own evaluation.

Run it with the peers' interpreter. The default is a quarter of the published size. A GPU is used if there is one.
"""

import argparse
import time
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import dictlearn
from dictlearn.allocator import keep_freed_memory
from dictlearn.config.parser import parse_positive_int
from dictlearn.config.schema import Config
from dictlearn.distributed import resolve_device_type
from dictlearn.tables import format_table

from .onednn import use_onednn
from .quality import fit_saelens

# True features, d_model, root nodes, orthogonalization steps and their rate, dictionary features, and L0.
SIZES = {
    "eighth": (2048, 192, 16, 20, 1e-3, 512, 8),
    "quarter": (4096, 256, 32, 20, 1e-3, 1024, 12),
    "full": (16_384, 768, 128, 100, 3e-4, 4096, 25),
}
PREFIX_RATIOS = 32, 8, 2
DEVICE = resolve_device_type("auto")
BATCH_SIZE, WARMUP_STEPS = 1024, 30


def create_generator(size: str, seed: int) -> Any:
    from sae_lens import synthetic

    true_count, d_model, root_count, step_count, rate, *_ = SIZES[size]
    hierarchy = {"mutually_exclusive_portion": 1.0, "compensate_probabilities": True, "scale_children_by_parent": True}
    settings = synthetic.SyntheticModelConfig(
        num_features=true_count,
        hidden_dim=d_model,
        firing_probability=synthetic.ZipfianFiringProbabilityConfig(exponent=0.5, max_prob=0.4, min_prob=5e-4),
        hierarchy=synthetic.HierarchyConfig(total_root_nodes=root_count, branching_factor=4, max_depth=3, **hierarchy),
        orthogonalization=synthetic.OrthogonalizationConfig(num_steps=step_count, lr=rate),
        correlation=synthetic.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        mean_firing_magnitudes=synthetic.LinearMagnitudeConfig(start=5.0, end=4.0),
        std_firing_magnitudes=synthetic.FoldedNormalMagnitudeConfig(mean=0.5, std=0.5),
        seed=seed,
    )
    return synthetic.SyntheticModel(settings, device=DEVICE)


class SaelensAdapter(torch.nn.Module):
    """The part of an SAE's interface that SAELens's evaluation uses, on raw activations."""

    def __init__(self, encode: Any, decode: Any, decoder: Tensor) -> None:
        super().__init__()
        self.encode, self.decode, self.W_dec = encode, decode, decoder


def train_dictlearn(config: Config, samples: Tensor, nested: bool) -> SaelensAdapter:
    config = config if nested else config.override({"dictionary.nesting": []})
    with TemporaryDirectory() as run:
        dictlearn.train(config, run, activations=samples)
        dictionary = dictlearn.load(run, device=DEVICE)
    return SaelensAdapter(
        lambda x: dictionary.encode(x[:, None]).to_dense()[:, 0],
        lambda acts: dictionary.decode(acts[:, None])[:, 0],
        dictionary.directions(0)[:, 0],
    )


def train_matryoshka(config: Config, samples: Tensor, rate: float) -> SaelensAdapter:
    import sae_lens

    options = config.dictionary
    widths = [*options.nesting, *options.features]
    settings = sae_lens.MatryoshkaBatchTopKTrainingSAEConfig(
        d_in=samples.shape[1], d_sae=widths[-1], k=options.target_l0[0], matryoshka_widths=widths
    )
    model, _, normalizer = fit_saelens(
        config, samples, lambda _: sae_lens.MatryoshkaBatchTopKTrainingSAE(settings), rate
    )
    mean, scale = normalizer.input_mean[0], normalizer.input_scale[0]
    return SaelensAdapter(
        lambda x: model.encode((x - mean) / scale), lambda acts: model.decode(acts) * scale + mean, model.W_dec.detach()
    )


def score_recovery(model: SaelensAdapter, generator: Any, sample_count: int) -> dict[str, float]:
    from sae_lens.synthetic import eval_sae_on_synthetic_data

    torch.manual_seed(1)
    result = eval_sae_on_synthetic_data(
        model, generator.feature_dict, generator.activation_generator, sample_count, BATCH_SIZE
    )
    scores = result.classification
    metrics = {"F1": scores.f1_score, "precision": scores.precision, "recall": scores.recall}
    return metrics | {
        "matched cosine": result.mcc,
        "variance explained": result.explained_variance,
        "L0": result.sae_l0,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feature_recovery", description=__doc__)
    parser.add_argument("--size", default="quarter", choices=SIZES)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--samples", type=parse_positive_int, default=819_200, help="distinct samples")
    parser.add_argument("--tokens", type=parse_positive_int, default=4_000_000, help="draws from them")
    parser.add_argument("--eval-samples", type=parse_positive_int, default=100_000)
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-3], help="for SAELens's Matryoshka")
    arguments = parser.parse_args()
    keep_freed_memory()
    use_onednn()
    torch.manual_seed(arguments.seed)
    generator, (*_, feature_count, l0) = create_generator(arguments.size, arguments.seed), SIZES[arguments.size]
    samples = torch.cat([generator.sample(BATCH_SIZE).detach() for _ in range(-(-arguments.samples // BATCH_SIZE))])
    nesting = [feature_count // ratio for ratio in PREFIX_RATIOS]
    config = dictlearn.load_config(
        {
            "dictionary": {"kind": "sae", "features": feature_count, "target_l0": l0, "nesting": nesting},
            "train": {"tokens": arguments.tokens, "batch_size": BATCH_SIZE},
        }
    )
    trainers = {"flat": partial(train_dictlearn, nested=False), "nested": partial(train_dictlearn, nested=True)}
    trainers |= {f"SAELens at {rate:g}": partial(train_matryoshka, rate=rate) for rate in arguments.rates}
    rows = []
    for name, train in trainers.items():
        train(config.override({"train.tokens": WARMUP_STEPS * BATCH_SIZE}), samples)  # Compiles the kernels.
        start_time = time.perf_counter()
        model = train(config, samples)
        row = {"trainer": name, "seconds": time.perf_counter() - start_time}
        rows.append(row | score_recovery(model, generator, arguments.eval_samples))
        print(rows[-1], flush=True)
    print(format_table(rows))


if __name__ == "__main__":
    main()
