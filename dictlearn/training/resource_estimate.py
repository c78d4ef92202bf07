"""The dictionaries of a sweep, and estimates of the memory, disk space and network traffic that they require."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from dictlearn_kernels.adam import count_tiles
from dictlearn_kernels.kernels import CROSSOVER_DENSITY

from ..activations.forward_batches import estimate_token_bytes, get_max_batch_tokens
from ..activations.sources import Layout
from ..config.schema import Config
from ..dictionary.activation_functions import get_activation_type
from ..dictionary.module import MATRIX_NAMES, get_tensor_shapes
from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..memory import get_gpu_memory, get_host_memory
from ..model.precision import has_cpu_bfloat16
from ..storage.files import require_space
from ..tables import format_table
from .inputs import SourceSpec
from .momentum import count_slots
from .normalization import SAMPLE_TOKENS

GB = 1e9
RUNTIME_BYTES = 0.75 * GB  # Python, torch, transformers and the text workers; or the CUDA context and NCCL.
FEATURE_STATE_BYTES = 24  # Two norms, the tokens since the last activation, a rate and a slot.
CANDIDATE_BYTES = 120  # The indices and values that a step stores per candidate.
MATRIX_COPIES = 4  # A dense step updates one matrix at a time.
DENSE_ENTRY_BYTES = 28  # Seven tensors with one value per token and feature.


class SweepEntry(NamedTuple):
    name: str
    spec: DictionarySpec
    target_l0: float  # The target L0, or 0 if it is to be measured on dictionary.start.
    seed: int


def expand_sweep(config: Config, layout: Layout, world_size: int) -> list[SweepEntry]:
    """Return one entry for each combination of dictionary.features, dictionary.target_l0 and dictionary.seeds."""
    options, entries = config.dictionary, []
    layout_fields = {name: value for name, value in vars(layout).items() if name != "dtype"}
    for feature_count, target_l0, seed in product(options.features, options.target_l0 or [0.0], options.seeds):
        spec = DictionarySpec(
            options.kind, features=feature_count, activation=options.activation, skip=options.skip, **layout_fields
        )
        spec = replace(spec, nesting=tuple(size for size in options.nesting if size < feature_count))
        if target_l0 > spec.group_count * feature_count:
            raise UserError(
                f"dictionary.target_l0 is {target_l0:g}, above the {spec.group_count * feature_count} features in all "
                "layers"
            )
        if feature_count < world_size:
            raise UserError(f"dictionary.features is {feature_count}, expected at least {world_size} (one per rank)")
        spec = get_activation_type(options.activation).configure_spec(spec, target_l0)
        name = f"{options.kind}-{feature_count}"
        name += f"-l0-{target_l0:g}" * (len(options.target_l0) > 1) + f"-seed{seed}" * (len(options.seeds) > 1)
        entries.append(SweepEntry(name, spec, target_l0, seed))
    return entries


def count_parameters(spec: DictionarySpec, feature_count: int) -> int:
    """Return the number of trainable parameters with `feature_count` features per group."""
    return sum(
        math.prod(shape)
        for name, shape in get_tensor_shapes(spec, feature_count).items()
        if name[:2] in ("w_", "b_", "th")
    )


def get_state_dtype(config: Config) -> torch.dtype:
    """Return train.state_dtype as a torch dtype. The setting must already be resolved."""
    return torch.bfloat16 if config.train.state_dtype == "bfloat16" else torch.float32


def count_state_bytes(entry: SweepEntry, config: Config, world_size: int, is_worst_rank: bool = False) -> int:
    """Return the size of one rank's weights and optimizer state.

    Args:
        is_worst_rank: Count the first rank of a nested dictionary, which has the most features with momentum.
    """
    spec = entry.spec
    feature_count, item_bytes = -(-spec.features // world_size), get_state_dtype(config).itemsize
    shapes = [get_tensor_shapes(spec, feature_count)[name] for name in MATRIX_NAMES]
    matrix_count = sum(map(math.prod, shapes))
    vector_bytes = 3 * 4 * (count_parameters(spec, feature_count) - matrix_count)
    vector_bytes += FEATURE_STATE_BYTES * spec.group_count * feature_count
    if config.train.optimizer == "adam":
        return vector_bytes + 3 * item_bytes * matrix_count
    slot_count = count_slots(spec, entry.target_l0, config.batch_size)
    slot_count = min(feature_count, slot_count if is_worst_rank and spec.nesting else -(-slot_count // world_size))
    tile_count = sum(count * feature_count * count_tiles(width) for count, _, width in shapes)
    return vector_bytes + item_bytes * matrix_count // feature_count * (feature_count + slot_count) + 4 * tile_count


class ResourceEstimate(NamedTuple):
    """The estimated resource requirements of a run. Sizes are in bytes."""

    dictionaries: list[SweepEntry]
    world_size: int
    batch_size: int
    buffer_tokens: int
    reuse: int
    state_dtype: str
    memory: dict[str, float]  # Device memory per rank, by component.
    dense_fallback_bytes: float  # Additional memory for a step with many candidates; 0 if `memory` includes it.
    state_bytes: float  # Checkpoint size per rank.
    traffic_bytes: float  # Sent per rank and step.
    held_out_bytes: int  # Host memory per rank.

    @property
    def total_bytes(self) -> float:
        return sum(self.memory.values())

    @property
    def checkpoint_bytes(self) -> float:
        return self.state_bytes * self.world_size

    @property
    def disk_bytes(self) -> float:
        """The size of two checkpoints, because one is complete before the previous one is deleted.

        The final weights are smaller than the second checkpoint.
        """
        return 2 * self.checkpoint_bytes

    def __str__(self) -> str:
        sizes = [
            {
                "dictionary": entry.name,
                "features": entry.spec.group_count * entry.spec.features,
                "parameters": count_parameters(entry.spec, entry.spec.features),
            }
            for entry in self.dictionaries
        ]
        parts = [*self.memory.items(), ("total", self.total_bytes)]
        memory = [{f"memory a rank, with {self.world_size}": part, "GB": size / GB} for part, size in parts]
        extra_sizes = {
            "memory a rank, if a step falls back to dense products": self.dense_fallback_bytes,
            "host memory a rank, to save in the background": self.state_bytes,
            "host memory a rank, for held-out tensors": self.held_out_bytes,
            "disk, for two checkpoints": self.disk_bytes,
        }
        extras = [{"besides": part, "GB": size / GB} for part, size in extra_sizes.items() if size]
        traffic = f"traffic: each rank sends {self.traffic_bytes / 1e6:,.0f} MB a step"
        settings = (
            f"train.batch_size: {self.batch_size}\nbuffer.tokens: {self.buffer_tokens}\nbuffer.reuse: {self.reuse}"
        )
        return "\n\n".join(
            [
                format_table(sizes),
                format_table(memory),
                format_table(extras),
                f"{settings}\ntrain.state_dtype: {self.state_dtype}\n{traffic}",
            ]
        )

    def can_copy_state(self, device: torch.device) -> bool:
        """Return whether host memory can hold a copy of this rank's training state."""
        return self.state_bytes + self._get_host_bytes(device) <= 0.8 * get_host_memory()

    def _get_host_bytes(self, device: torch.device) -> float:
        return self.held_out_bytes + (self.total_bytes if device.type == "cpu" else RUNTIME_BYTES)

    def check_capacity(self, device: torch.device, directory: Path, resuming: bool) -> None:
        """Raise UserError if the run exceeds the device memory, the host memory or the disk space at `directory`."""
        is_gpu = device.type == "cuda"
        available = get_gpu_memory(device) if is_gpu else get_host_memory()
        advice = "lower dictionary.features or buffer.tokens, or add ranks; --dry-run shows the breakdown"
        if self.total_bytes > available:
            raise UserError(
                f"this run needs about {self.total_bytes / GB:,.1f} GB on each rank, mostly for "
                f"{max(self.memory, key=self.memory.__getitem__)}, and each has {available / GB:,.1f} GB; {advice}"
            )
        if self.held_out_bytes and self._get_host_bytes(device) > get_host_memory():
            raise UserError(
                f"the held-out tensors need {self.held_out_bytes / GB:,.1f} GB of host memory on each rank, and each "
                f"has {get_host_memory() / GB:,.1f} GB in all; lower train.eval_tokens"
            )
        required_bytes = self.checkpoint_bytes if resuming else self.disk_bytes
        require_space(
            directory, required_bytes, "this run's checkpoints need", "free disk space, or choose another --out"
        )


def estimate_resources(config: Config, inputs: SourceSpec, device: torch.device, world_size: int) -> ResourceEstimate:
    """Estimate the resources of a run on `world_size` ranks."""
    layout, train = inputs.layout, config.train
    entries = expand_sweep(config, layout, world_size)
    is_gpu = device.type == "cuda"
    batch, fill_tokens = config.batch_size, inputs.fill_tokens or config.refill_tokens
    token_bytes = 4 * layout.values_per_token  # Batches are float32.
    level_count = 1 + max(len(entry.spec.nesting) for entry in entries)
    residual = 4 * batch * level_count * len(layout.writes) * layout.d_out
    state_dtype = get_state_dtype(config)
    gradients = [4 * count_parameters(entry.spec, -(-entry.spec.features // world_size)) for entry in entries]
    candidates = max(2 * entry.target_l0 for entry in entries) * batch / world_size
    gradient_bytes = max(gradients) * bool(train.clip or config.sparsity.preactivation)
    step = candidates * CANDIDATE_BYTES + gradient_bytes
    if is_gpu:
        # bfloat16 copies of the encoder and the batch, and the backward kernel's partial sums (2 bytes per 128 values).
        encoder = (
            max(entry.spec.group_count * entry.spec.group_width * entry.spec.features for entry in entries) / world_size
        )
        step += 2 * encoder * (state_dtype != layout.dtype) + residual / 2
        step += candidates * len(layout.writes) * layout.d_out / 64
        step += encoder / layout.d_in * len(layout.writes) * 4 * count_tiles(layout.d_out)  # Partial norms.

    crossover = 0.0 if train.backend in ("dense", "reference") else CROSSOVER_DENSITY["triton" if is_gpu else "cpu"]
    dense_fallback = 0.0
    for entry in entries:
        feature_count = entry.spec.group_count * entry.spec.features
        matrix_bytes = 4 * entry.spec.features * max(entry.spec.group_width, layout.d_out) / world_size
        dense_bytes = (DENSE_ENTRY_BYTES + 8 * (level_count - 1)) * batch * feature_count / world_size
        dense_bytes += gradient_bytes + MATRIX_COPIES * matrix_bytes
        if 2 * entry.target_l0 > crossover * feature_count:
            step = max(step, dense_bytes)
        dense_fallback = max(dense_fallback, dense_bytes)

    # The default forward batch shrinks to fit the free memory, so a GPU requires only an eighth of it.
    default_tokens = get_max_batch_tokens(layout.d_in, device.type) // (8 if is_gpu else 1)
    forward_tokens = config.model.batch_size * layout.context if config.model.batch_size else default_tokens
    forward = bool(inputs.model_bytes) * forward_tokens * estimate_token_bytes(layout, layout.d_in, device.type)
    # CPU matmuls may use a bfloat16 copy of the weights.
    has_copy = config.model.products == "auto" and config.model.dtype == "float32" and not is_gpu and has_cpu_bfloat16()
    sample = min(SAMPLE_TOKENS, fill_tokens) * token_bytes
    memory = {
        "the language model": inputs.model_bytes + 2.0 * inputs.executed_parameters * has_copy,
        "the dictionaries and their optimizer state": sum(
            count_state_bytes(entry, config, world_size, True) for entry in entries
        ),
        # The second term is the order in which the tokens are read.
        "the buffer": 1.02 * fill_tokens * (layout.token_bytes / world_size + 16 * config.reuse),
        "batches and working space": 3 * batch * token_bytes + len(entries) * residual + max(step + forward, sample),
        "the runtime": RUNTIME_BYTES,
    }
    return ResourceEstimate(
        dictionaries=entries,
        world_size=world_size,
        batch_size=batch,
        buffer_tokens=config.buffer_tokens,
        reuse=config.reuse,
        state_dtype=config.train.state_dtype,
        memory=memory,
        dense_fallback_bytes=max(0.0, dense_fallback - step),
        state_bytes=sum(count_state_bytes(entry, config, world_size) for entry in entries),
        # A ring all-gather sends (n − 1)/n of the data, and a ring all-reduce sends twice that.
        traffic_bytes=(world_size - 1)
        / world_size
        * (batch * token_bytes + 2 * len(entries) * residual)
        * layout.dtype.itemsize
        / 4,
        held_out_bytes=inputs.held_out_bytes,
    )
