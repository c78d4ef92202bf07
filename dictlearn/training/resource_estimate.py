"""Estimates of the memory, disk space and step time that a run requires."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from dictlearn_kernels.adam import count_tiles
from dictlearn_kernels.kernels import CROSSOVER_DENSITY

from ..activations.forward_batches import estimate_token_bytes, get_max_batch_tokens
from ..activations.sources import Layout
from ..config.schema import Config
from ..dictionary.serialization import MATRIX_NAMES
from ..dictionary.shard import DictionaryShard
from ..errors import UserError
from ..memory import get_gpu_memory, get_host_memory
from ..model.precision import has_cpu_bfloat16
from ..storage.files import require_space
from ..tables import format_table
from .inputs import SourceSpec
from .mesh_plan import CANDIDATES_PER_ACTIVE, LINK_SPEEDS, MeshPlan, choose_mesh, count_parameters
from .momentum import count_slots
from .normalization import SAMPLE_TOKENS
from .sweep import SweepEntry, expand_sweep

GB = 1e9
RUNTIME_BYTES = 0.75 * GB  # Python, torch, transformers and the text workers; or the CUDA context and NCCL.
FEATURE_STATE_BYTES = 24  # Two norms, the tokens since the last activation, a rate and a slot.
CANDIDATE_BYTES = 120  # The indices and values that a step stores per candidate.
MATRIX_COPIES = 4  # A dense step updates one matrix at a time.
DENSE_ENTRY_BYTES = 28  # Seven tensors with one value per token and feature.


def get_state_dtype(config: Config) -> torch.dtype:
    """Return train.state_dtype as a torch dtype. The setting must already be resolved."""
    return torch.bfloat16 if config.train.state_dtype == "bfloat16" else torch.float32


def count_state_bytes(entry: SweepEntry, config: Config, shard: DictionaryShard, is_worst_rank: bool = False) -> int:
    """Return the size of the weights and optimizer state of `shard`.

    Args:
        is_worst_rank: Count the first shard of a nested dictionary, which has the most features with momentum.
    """
    spec, feature_count, item_bytes = entry.spec, len(shard.features), get_state_dtype(config).itemsize
    shapes = [shard.get_tensor_shapes()[name] for name in MATRIX_NAMES]
    matrix_count = sum(map(math.prod, shapes))
    vector_bytes = 3 * 4 * (count_parameters(shard) - matrix_count)
    vector_bytes += FEATURE_STATE_BYTES * len(shard.groups) * feature_count
    if config.train.optimizer == "adam":
        return vector_bytes + 3 * item_bytes * matrix_count
    slot_count = count_slots(spec, entry.target_l0, config.batch_size)
    slot_share = 1.0 if is_worst_rank and spec.nesting else feature_count / spec.features
    slot_count = min(feature_count, math.ceil(slot_count * slot_share))
    tile_count = sum(count * feature_count * count_tiles(width) for count, _, width in shapes)
    return vector_bytes + item_bytes * matrix_count // feature_count * (feature_count + slot_count) + 4 * tile_count


class ResourceEstimate(NamedTuple):
    """The estimated resource requirements of a run. Sizes are in bytes."""

    dictionaries: list[SweepEntry]
    plan: MeshPlan
    batch_size: int
    buffer_tokens: int
    reuse: int
    state_dtype: str
    memory: dict[str, float]  # Device memory of the rank that needs most, by component.
    dense_fallback_bytes: float  # Additional memory for a step with many candidates; 0 if `memory` includes it.
    state_bytes: float  # Checkpoint size per rank.
    held_out_bytes: int  # Host memory per rank.

    @property
    def total_bytes(self) -> float:
        return sum(self.memory.values())

    @property
    def checkpoint_bytes(self) -> float:
        return self.state_bytes * self.plan.world_size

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
                "parameters": count_parameters(DictionaryShard(entry.spec, range(entry.spec.features))),
            }
            for entry in self.dictionaries
        ]
        parts = [*self.memory.items(), ("total", self.total_bytes)]
        memory = [{f"memory a rank, with {self.plan.world_size}": part, "GB": size / GB} for part, size in parts]
        extra_sizes = {
            "memory a rank, if a step falls back to dense products": self.dense_fallback_bytes,
            "host memory a rank, to save in the background": self.state_bytes,
            "host memory a rank, for held-out tensors": self.held_out_bytes,
            "disk, for two checkpoints": self.disk_bytes,
        }
        extras = [{"besides": part, "GB": size / GB} for part, size in extra_sizes.items() if size]
        settings = f"train.batch_size: {self.batch_size}\nbuffer.tokens: {self.buffer_tokens}\n"
        settings += f"buffer.reuse: {self.reuse}\ntrain.state_dtype: {self.state_dtype}"
        return "\n\n".join([*map(format_table, (sizes, memory, extras)), settings, self._describe_mesh()])

    def _describe_mesh(self) -> str:
        plan, reads = self.plan, self.dictionaries[0].spec.reads
        lines = [f"mesh: {plan.group_count} layer groups × {plan.shard_count} feature shards"]
        for index, groups in enumerate(plan.partition):
            lines.append(f"  group {index}: blocks {', '.join(str(reads[group].layer) for group in groups)}")
        lines += [f"  the busiest is {plan.imbalance:.0%} above the mean"] * bool(plan.partition)
        lines.append(f"traffic: each rank sends {plan.traffic_bytes / 1e6:,.0f} MB a step")
        times = (f"{1000 * plan.estimate_step_seconds(speed):,.1f} ms on {name}" for name, speed in LINK_SPEEDS.items())
        lines.append(f"step time on H100s, an estimate without the language model: {', '.join(times)}")
        return "\n".join(lines)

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
        advice = "free disk space, or choose another --out"
        require_space(directory, required_bytes, "this run's checkpoints need", advice)


def _estimate_step_bytes(
    entry: SweepEntry, shard: DictionaryShard, config: Config, layout: Layout, device: torch.device
) -> tuple[float, float]:
    """Return the working memory of a step on `shard`, and that of a step with dense products."""
    spec, train, batch, feature_count = entry.spec, config.train, config.batch_size, len(shard.features)
    is_gpu, output_width = device.type == "cuda", len(shard.slots) * spec.d_out
    feature_fraction = len(shard.decoded_groups) * feature_count / (spec.group_count * spec.features)
    candidates = CANDIDATES_PER_ACTIVE * entry.target_l0 * batch * feature_fraction
    gradient_bytes = 4 * count_parameters(shard) * bool(train.clip or config.sparsity.preactivation)
    gradient_bytes *= 1 + bool(shard.remote_groups)  # The two parts of the decoder's gradient are concatenated.
    sparse_bytes = candidates * CANDIDATE_BYTES + gradient_bytes
    if is_gpu:
        # bfloat16 copies of the encoder and the batch, and the backward kernel's partial sums (2 bytes per 128 values).
        encoder_size = len(shard.groups) * spec.group_width * feature_count
        sparse_bytes += 2 * encoder_size * (get_state_dtype(config) != layout.dtype)
        sparse_bytes += 2 * batch * (1 + len(spec.nesting)) * output_width + candidates * output_width / 64
        sparse_bytes += 4 * len(shard.decoded_groups) * feature_count * len(shard.slots) * count_tiles(spec.d_out)
    is_always_dense = train.backend in ("dense", "reference")
    dense_groups = shard.decoded_groups if is_always_dense else shard.groups
    matrix_bytes = 4 * feature_count * max(spec.group_width, spec.d_out)
    dense_bytes = (DENSE_ENTRY_BYTES + 8 * len(spec.nesting)) * batch * len(dense_groups) * feature_count
    dense_bytes += gradient_bytes + MATRIX_COPIES * matrix_bytes
    crossover = 0.0 if is_always_dense else CROSSOVER_DENSITY["triton" if is_gpu else "cpu"]
    is_dense = CANDIDATES_PER_ACTIVE * entry.target_l0 > crossover * spec.group_count * spec.features
    # Saving exchanges one matrix at a time between layer groups.
    return max(sparse_bytes, dense_bytes * is_dense, matrix_bytes * bool(shard.partition)), dense_bytes


def estimate_resources(config: Config, inputs: SourceSpec, device: torch.device, world_size: int) -> ResourceEstimate:
    """Choose the mesh of a run on `world_size` ranks, and estimate the resources of its busiest rank."""
    layout = inputs.layout
    entries = expand_sweep(config, layout, world_size)
    plan = choose_mesh(entries, config, layout, device, world_size)
    is_gpu = device.type == "cuda"
    batch, fill_tokens = config.batch_size, inputs.fill_tokens or config.refill_tokens
    shards = [(entry, shard) for entry in entries for shard in plan.list_shards(entry.spec)]
    step, dense_fallback = map(max, zip(*(_estimate_step_bytes(*pair, config, layout, device) for pair in shards)))
    site_fraction = max(len(shard.slots) for _, shard in shards) / len(layout.writes)
    token_bytes = 4 * layout.values_per_token * site_fraction  # Batches are float32.
    level_count = 1 + max(len(entry.spec.nesting) for entry in entries)
    residual = 4 * batch * level_count * len(layout.writes) * layout.d_out * site_fraction

    def list_state_bytes(is_worst_rank: bool) -> list[int]:
        """Return the size of each layer group's state."""
        sizes = [count_state_bytes(entry, config, shard, is_worst_rank) for entry, shard in shards]
        return [sum(sizes[index :: plan.group_count]) for index in range(plan.group_count)]

    # The default forward batch shrinks to fit the free memory, so a GPU requires only an eighth of it.
    default_tokens = get_max_batch_tokens(layout.d_in, device.type) // (8 if is_gpu else 1)
    forward_tokens = config.model.batch_size * layout.context if config.model.batch_size else default_tokens
    forward = bool(inputs.model_bytes) * forward_tokens * estimate_token_bytes(layout, layout.d_in, device.type)
    # CPU matmuls may use a bfloat16 copy of the weights.
    has_copy = config.model.products == "auto" and config.model.dtype == "float32" and not is_gpu and has_cpu_bfloat16()
    sample = min(SAMPLE_TOKENS, fill_tokens) * token_bytes
    memory = {
        "the language model": inputs.model_bytes + 2.0 * inputs.executed_parameters * has_copy,
        "the dictionaries and their optimizer state": max(list_state_bytes(True)),
        # The second term is the order in which the tokens are read.
        "the buffer": 1.02 * fill_tokens * (layout.token_bytes / world_size + 16 * config.reuse),
        "batches and working space": 3 * batch * token_bytes + len(entries) * residual + max(step + forward, sample),
        "the runtime": RUNTIME_BYTES,
    }
    return ResourceEstimate(
        dictionaries=entries,
        plan=plan,
        batch_size=batch,
        buffer_tokens=config.buffer_tokens,
        reuse=config.reuse,
        state_dtype=config.train.state_dtype,
        memory=memory,
        dense_fallback_bytes=max(0.0, dense_fallback - step),
        state_bytes=sum(list_state_bytes(False)) / plan.group_count,
        held_out_bytes=inputs.held_out_bytes,
    )
