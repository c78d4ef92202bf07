"""Creating trainers: new, from dictionary.start, or from a checkpoint. The result is independent of the world size."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from dictlearn_kernels import GpuTarget

from ..activations.sources import Batch, Layout
from ..config.schema import Config
from ..dictionary.backend import create_verified_kernels
from ..dictionary.module import Dictionary
from ..dictionary.serialization import read_spec
from ..dictionary.shard import DictionaryShard
from ..mesh import Mesh
from ..progress import ProgressBar, report_wait
from . import checkpoints
from .normalization import ActivationNormalizer
from .resource_estimate import get_state_dtype
from .sweep import SweepEntry, expand_sweep
from .train_step import DictionaryTrainer
from .warm_start import load_initial_weights

FIT_TOKENS = 1024
CHUNK_FEATURES = 2048  # Features initialized at a time.
ROW_NORM = 0.45  # Norm of each encoder and decoder row.
NOISE = 2.0  # Relative to the token's norm. Without noise, features initialized from one word stay duplicates.


@torch.no_grad()
def initialize_weights(
    module: Dictionary, scaling: ActivationNormalizer, sample: Batch, threshold: float, l0: float, seed: list[int]
) -> None:
    """Initialize each feature from a noisy token of the normalized `sample`, with equal activation frequencies.

    Args:
        l0: The target L0, summed over all groups, from which the encoder biases are set.
    """
    for name, value in scaling._asdict().items():
        getattr(module, name).copy_(value)
    spec, shard, x = module.spec, module.shard, module.group_inputs(sample.inputs)
    module.threshold.fill_(threshold)
    for group, global_group in enumerate(ProgressBar("Initializing", shard.groups, unit="layer")):
        covariance, decoder = x[group].T @ x[group] / x.shape[1], module.w_dec[shard.decoder.get_matrix_slice(group)]
        rng = np.random.default_rng([*seed, global_group, 3])
        for first, tokens, encoder in _sample_encoders(x[group], spec.features, shard.features, rng):
            std = ((encoder @ covariance) * encoder).sum(-1).clamp(min=1e-12).sqrt()
            if first == 0:  # Estimate the z-score of the target activation frequency from the first 256 features.
                scores = (x[group] @ encoder[:256].T / std[:256]).flatten()
                z_score = scores.topk(max(1, round(l0 / (spec.group_count * spec.features) * len(scores)))).values[-1]
            start, stop = max(first, shard.features.start), min(first + len(encoder), shard.features.stop)
            if start < stop:
                rows = slice(start - first, stop - first)
                local = slice(start - shard.features.start, stop - shard.features.start)
                module.w_enc[group, local], module.b_enc[group, local] = encoder[rows], threshold - z_score * std[rows]
                if spec.reads == spec.writes:
                    tied = encoder[rows].unflatten(1, (-1, spec.d_in)).transpose(0, 1)
                    decoder[: len(tied), local] = tied
                else:
                    targets = sample.targets[shard.decoder.spans[group].start, tokens[rows]]
                    decoder[0, local] = ROW_NORM * normalize(targets)


def _sample_encoders(
    x: Tensor, feature_count: int, local_range: range, rng: np.random.Generator
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield, per chunk of features, the first feature index, the token indices and the encoder rows.

    Every rank draws the same random numbers.

    Args:
        x: The inputs of one group, [tokens, group width].
    """
    token_indices = torch.from_numpy(np.resize(rng.permutation(len(x)), feature_count)).to(x.device)
    for first in range(0, local_range.stop, CHUNK_FEATURES):
        tokens = token_indices[first : first + CHUNK_FEATURES]
        noise = torch.from_numpy(rng.standard_normal((len(tokens), x.shape[1]), np.float32))
        if first == 0 or first + CHUNK_FEATURES > local_range.start:
            yield first, tokens, ROW_NORM * normalize(normalize(x[tokens]) + NOISE * normalize(noise.to(x.device)))


def _get_product_dtype(config: Config, layout: Layout, device: torch.device) -> torch.dtype:
    """Return the input dtype of the dictionary's products. Normalized values, unlike raw ones, fit float16."""
    is_automatic = device.type == "cuda" and config.train.dtype == "auto"
    return GpuTarget.from_device(device).product_dtype if is_automatic else layout.dtype


def allocate_dictionary(shard: DictionaryShard, device: torch.device, matrix_dtype: torch.dtype) -> Dictionary:
    """Return what `Dictionary` constructs, without gradients, and without allocating the matrices in float32 first."""
    with torch.device("meta"):
        dictionary = Dictionary(shard.spec, shard).requires_grad_(False)
    dictionary.convert_matrices(matrix_dtype)
    for name, tensor in dictionary.to_empty(device=device).state_dict().items():
        tensor.fill_(float(name.endswith("scale")))
    return dictionary


def _create_dictionary(
    entry: SweepEntry, config: Config, layout: Layout, mesh: Mesh, matrix_dtype: torch.dtype
) -> Dictionary:
    """Create this rank's shard of the dictionary, with zero weights."""
    dictionary = allocate_dictionary(DictionaryShard.from_mesh(entry.spec, mesh), mesh.device, matrix_dtype)
    with mesh.world.synchronize_errors():
        dtypes = _get_product_dtype(config, layout, mesh.device), get_state_dtype(config)
        dictionary.kernels = create_verified_kernels(mesh.device, config.train.backend, *dtypes)
    return dictionary


def create_trainers(config: Config, layout: Layout, mesh: Mesh, sample: Batch) -> list[DictionaryTrainer]:
    """Create and initialize one trainer for each dictionary of the sweep.

    If dictionary.target_l0 is empty, the target is the L0 of dictionary.start on the first FIT_TOKENS of `sample`.

    Args:
        sample: Unnormalized activations, [sites, tokens, d_model]. Normalized in place.
    """
    with mesh.world.synchronize_errors():
        scaling = ActivationNormalizer.from_sample(sample)
    scaling.normalize_batch(sample)
    fit_sample = Batch.from_tensors([stack[:, :FIT_TOKENS] for stack in sample.tensors])
    trainers = []
    for entry in expand_sweep(config, layout, mesh.world.world_size):
        dtype = torch.float32 if config.dictionary.start else get_state_dtype(config)  # A start is rescaled first.
        dictionary, target_l0 = _create_dictionary(entry, config, layout, mesh, dtype), entry.target_l0
        if config.dictionary.start:
            start_l0 = load_initial_weights(dictionary, scaling, fit_sample, config, mesh)
            target_l0 = target_l0 or start_l0
        else:
            seed = [config.seed, entry.seed]
            initialize_weights(dictionary, scaling, sample, config.dictionary.threshold, target_l0, seed)
        dictionary.convert_matrices(get_state_dtype(config))
        trainers.append(DictionaryTrainer(entry.name, dictionary, config, target_l0, mesh))
        if not config.dictionary.start:
            with report_wait("Compiling the kernels"):
                trainers[-1].fit_decoder_scale(fit_sample)
    return trainers


def restore_trainers(
    config: Config, layout: Layout, mesh: Mesh, checkpoint: Path, state: dict[str, Any]
) -> list[DictionaryTrainer]:
    """Restore one trainer for each dictionary of the sweep from `checkpoint`, whose state.json is `state`."""
    trainers = []
    for entry in expand_sweep(config, layout, mesh.world.world_size):
        dictionary = _create_dictionary(entry, config, layout, mesh, get_state_dtype(config))
        trainers.append(DictionaryTrainer(entry.name, dictionary, config, entry.target_l0, mesh))
    is_extended = config.step_count > (state["steps"] or config.step_count)
    with mesh.world.synchronize_errors():
        for trainer in ProgressBar("Reading the checkpoint", trainers, unit="dictionary"):
            checkpoints.restore_checkpoint(checkpoint, trainer)
            module = trainer.dictionary  # Its dictionary.start may have been trained on other corpora.
            corpora = read_spec(checkpoint / trainer.name).corpora or module.spec.corpora
            module.spec = replace(module.spec, corpora=corpora)
            trainer.optimizer.warmup_start = state["step"] if is_extended else state["warm_from"]
    return trainers
