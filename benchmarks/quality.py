"""Compare dictlearn's defaults with SAELens's tuned recipes on one layer, at equal size and L0, on the same batches.

Run it with the Python of the peers' environment, on a cache from `dictlearn cache`, or on `synthetic`: activations
from SAELens's generator, which has ground-truth features. SAELens uses its trainer on batches normalized as in
dictlearn. By default, dictlearn trains on the same number of tokens and on half that number.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

import torch
from torch import Tensor

import dictlearn
from dictlearn.activations.buffer import ActivationBuffer, ShardedActivationChunk
from dictlearn.activations.sources import ActivationSource
from dictlearn.allocator import keep_freed_memory
from dictlearn.config.parser import parse_positive_int
from dictlearn.config.schema import Config
from dictlearn.dictionary.fvu import RunningFVU
from dictlearn.distributed import DistributedContext, resolve_device_type
from dictlearn.mesh import Mesh
from dictlearn.tables import format_table
from dictlearn.training.inputs import resolve_inputs
from dictlearn.training.normalization import SAMPLE_TOKENS, ActivationNormalizer

from .onednn import use_onednn

RECIPES = "batchtopk", "jumprelu"


def create_saelens_model(recipe: str, d_model: int, config: Config) -> Any:
    import sae_lens

    sizes = {"d_in": d_model, "d_sae": config.dictionary.features[0]}
    l0 = config.dictionary.target_l0[0]
    if recipe == "batchtopk":
        return sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(**sizes, k=l0))
    settings = sae_lens.JumpReLUTrainingSAEConfig(
        **sizes,
        jumprelu_sparsity_loss_mode="quadratic",
        target_l0=l0,
        l0_warm_up_steps=config.step_count // 10,
        jumprelu_init_threshold=0.5,
        jumprelu_bandwidth=0.5,
        jumprelu_ste_to_input=True,
        pre_act_loss_coefficient=3e-6,
    )
    return sae_lens.JumpReLUTrainingSAE(settings)


def fit_saelens(
    config: Config, tensors: Tensor | None, create_model: Callable[[int], Any], lr: float
) -> tuple[Any, ActivationSource, ActivationNormalizer]:
    """Train the SAELens model that `create_model` makes from d_model, on dictlearn's normalized batches."""
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    ranks, train = DistributedContext(device=torch.device(resolve_device_type(config.train.device))), config.train
    source = resolve_inputs(config, ranks, activations=tensors).open_source(config, Event(), None)
    buffer = ActivationBuffer(source, config, Mesh.from_device(ranks.device))
    normalizer = ActivationNormalizer.from_sample(buffer.sample_tokens(SAMPLE_TOKENS))

    def iterate_batches() -> Iterator[Tensor]:
        while True:
            yield normalizer.normalize_batch(next(buffer)).inputs[0]

    torch.manual_seed(0)
    settings = SAETrainerConfig(
        config.step_count * config.batch_size,
        config.batch_size,
        lr,
        lr / 10,
        lr_warm_up_steps=int(train.warmup * config.step_count),
        lr_decay_steps=int(train.decay * config.step_count),
        dead_feature_window=100,
        device=str(ranks.device),
        autocast=ranks.device.type == "cuda",
    )
    model = create_model(source.layout.d_in).to(ranks.device)
    return SAETrainer(settings, model, iterate_batches()).fit(), source, normalizer


def train_saelens(config: Config, tensors: Tensor | None, recipe: str, lr: float) -> tuple[dict[str, float], Tensor]:
    """Train `recipe` with SAELens. Return the held-out FVU and L0, and the decoder vectors, [features, d_model]."""
    model, source, normalizer = fit_saelens(config, tensors, partial(create_saelens_model, recipe, config=config), lr)
    running_fvu, active_count = RunningFVU(), 0
    with torch.no_grad():
        chunks = (
            ShardedActivationChunk(chunk, Mesh()) for chunk in source.read_validation_chunks(config.train.eval_tokens)
        )
        eval_batches = (batch for chunk in chunks for batch in chunk.read_batches(chunk.usable_indices, 4096))
        for batch in map(normalizer.normalize_batch, eval_batches):
            acts = model.encode(batch.inputs[0])
            running_fvu.add_batch(batch.targets, model.decode(acts) - batch.targets)
            active_count += int((acts > 0).sum())
    return {"FVU": running_fvu.fvu, "L0": active_count / running_fvu.token_count}, model.W_dec.detach()


def train_dictlearn(config: Config, tensors: Tensor | None) -> tuple[dict[str, float], Tensor]:
    """Train with dictlearn. Return the held-out FVU and L0, and the decoder vectors, [features, d_model]."""
    with TemporaryDirectory() as run:
        (metrics,) = dictlearn.train(config, run, activations=tensors).values()
        return {"FVU": metrics["fvu_without_outliers"], "L0": metrics["l0"]}, dictlearn.load(run).directions(0)[:, 0]


def generate_activations(feature_count: int, l0: int, token_count: int) -> tuple[Tensor, Tensor]:
    """Sample at least `token_count` activations from features with Zipfian rates, correlations and varying magnitudes.

    Returns:
        The activations, [tokens, 256], and the ground-truth feature vectors, [features, 256].
    """
    from sae_lens import synthetic

    def create_model(max_prob: float) -> Any:
        rates = synthetic.ZipfianFiringProbabilityConfig(exponent=0.7, max_prob=max_prob, min_prob=max_prob / 400)
        correlation = synthetic.LowRankCorrelationConfig(rank=16)
        return synthetic.SyntheticModel(
            synthetic.SyntheticModelConfig(
                feature_count, 256, rates, correlation=correlation, std_firing_magnitudes=0.25, seed=0
            )
        )

    torch.manual_seed(0)
    trial_l0 = float((create_model(0.1).sample_with_features(4096)[1] > 0).sum()) / 4096
    model = create_model(min(1.0, 0.1 * l0 / trial_l0))
    activations = torch.cat([model.sample(8192) for _ in range(-(-token_count // 8192))])
    return activations.detach(), model.feature_dict.feature_vectors.detach()


def main() -> None:
    from sae_lens.synthetic import mean_correlation_coefficient

    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("cache", help="an activation cache directory, or synthetic")
    for flag, default in {"layer": 3, "features": 2048, "l0": 32, "tokens": 512_000, "batch": 1024}.items():
        parser.add_argument(f"--{flag}", type=parse_positive_int, default=default)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-3, 3e-3, 1e-2], help="SAELens learning rates")
    parser.add_argument("--recipes", nargs="*", default=RECIPES, choices=RECIPES, help="SAELens recipes")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.5, 1], help="dictlearn's token fractions")
    args = parser.parse_args()
    keep_freed_memory()
    use_onednn()
    config = dictlearn.load_config(
        {
            "data.source": args.cache,
            "model.layers": args.layer,
            "train.tokens": args.tokens,
            "train.batch_size": args.batch,
        }
        | {"dictionary": {"kind": "sae", "features": args.features, "target_l0": args.l0}}
    )
    tensors, true_vectors = (
        generate_activations(args.features, args.l0, args.tokens) if args.cache == "synthetic" else (None, None)
    )
    rows: list[dict[str, Any]] = []

    def add_row(trainer: str, tokens: int, metrics: dict[str, float], directions: Tensor) -> None:
        recovery = (
            {} if true_vectors is None else {"matched cosine": mean_correlation_coefficient(true_vectors, directions)}
        )
        rows.append({"trainer": trainer, "tokens": tokens, **metrics, **recovery})
        print(rows[-1], flush=True)

    for tokens in (int(fraction * args.tokens) for fraction in args.shares):
        add_row(
            "dictlearn, defaults",
            tokens,
            *train_dictlearn(dictlearn.load_config(config, {"train.tokens": tokens}), tensors),
        )
    for recipe, lr in product(args.recipes, args.rates):
        add_row(f"SAELens {recipe}, rate {lr:g}", args.tokens, *train_saelens(config, tensors, recipe, lr))
    print(format_table(rows))


if __name__ == "__main__":
    main()
