"""Config resolution: the defaults that dictionary.start implies, and the settings that depend on the device.

Device-dependent settings are computed from shapes and total GPU memory, never from timings, so they are deterministic.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from dictlearn_kernels import GpuTarget

from ..config.parser import FIELDS, ConfigSource, parse_config, parse_settings
from ..config.schema import CPU_BATCH_SIZE, CPU_BUFFER_TOKENS, OPERATIONAL_SETTINGS, Config
from ..dictionary.shard import DictionaryShard
from ..memory import get_gpu_memory
from .inputs import SourceSpec
from .mesh_plan import estimate_step_cost
from .resource_estimate import estimate_resources
from .sweep import expand_sweep
from .warm_start import read_inherited_settings

MAX_GPU_BATCH_SIZE, MIN_GPU_STEPS = 4096, 1000
MIN_BFLOAT16_BATCH_SIZE = 1024  # At batch size 64, rounding raised the FVU by up to 3%.
MAX_GPU_BUFFER_TOKENS = 1 << 20
BUFFER_FRACTION = 0.5  # Fraction of the memory that the rest of the run leaves free.
MAX_AUTO_REUSE = 4  # Further passes over the same tokens give little improvement.


def load_config(source: ConfigSource = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Return a validated config from a YAML file, a dict (nested or with dotted keys) or another config.

    Settings that neither `source` nor `overrides` names take their defaults from dictionary.start, if that is set.
    """
    settings = parse_settings(source, overrides)
    if not settings.get("dictionary.start") or settings.keys() >= FIELDS.keys() - set(OPERATIONAL_SETTINGS):
        return parse_config(settings)
    defaults = read_inherited_settings(settings["dictionary.start"])
    if "model.name" in settings:
        defaults.pop("model.revision", None)
    if "data.source" in settings:
        defaults = {key: value for key, value in defaults.items() if key == "data.context" or key[:5] != "data."}
    return parse_config(defaults | settings)


def resolve_config(config: Config, inputs: SourceSpec, device: torch.device, world_size: int) -> Config:
    """Return `config` with the settings that `inputs` determine, and with its device-dependent defaults filled in."""
    train, buffer = config.train, config.buffer
    batch_size = train.batch_size or choose_batch_size(config, device, inputs.fill_tokens)
    config = config.override({**inputs.settings, "train.batch_size": batch_size})
    state_dtype = choose_state_dtype(config, device) if train.state_dtype == "auto" else train.state_dtype
    reuse = buffer.reuse or choose_reuse(config, inputs, device)
    config = config.override({"train.state_dtype": state_dtype, "buffer.reuse": reuse})
    return config.override({"buffer.tokens": buffer.tokens or choose_buffer_tokens(config, inputs, device, world_size)})


def choose_batch_size(config: Config, device: torch.device, fill_tokens: int | None = None) -> int:
    """Return the default batch size. A larger batch utilizes a GPU better, but too few steps give a worse result.

    Args:
        fill_tokens: The chunk size in tokens, if the source is a cache.
    """
    batch_size = MAX_GPU_BATCH_SIZE if device.type == "cuda" else CPU_BATCH_SIZE
    max_size = min(config.train.tokens // MIN_GPU_STEPS, fill_tokens or config.buffer.tokens or batch_size)
    while batch_size > max(CPU_BATCH_SIZE, max_size):
        batch_size //= 2
    return batch_size


def choose_state_dtype(config: Config, device: torch.device) -> Literal["float32", "bfloat16"]:
    has_bfloat16 = device.type == "cuda" and GpuTarget.from_device(device).has_bfloat16
    return "bfloat16" if has_bfloat16 and config.batch_size >= MIN_BFLOAT16_BATCH_SIZE else "float32"


def choose_reuse(config: Config, inputs: SourceSpec, device: torch.device) -> int:
    """Return the buffer.reuse, up to MAX_AUTO_REUSE, at which the model costs about as much as the training steps."""
    step_cost = sum(
        estimate_step_cost(DictionaryShard(spec, range(spec.features)), target_l0, config.batch_size, device.type)
        for _, spec, target_l0, _ in expand_sweep(config, inputs.layout, 1)
    )
    return max(1, min(MAX_AUTO_REUSE, round(inputs.executed_parameters * config.batch_size / step_cost)))


def choose_buffer_tokens(config: Config, inputs: SourceSpec, device: torch.device, world_size: int) -> int:
    """Return the default buffer.tokens. On a GPU, it is limited to BUFFER_FRACTION of the free memory."""
    min_tokens = max(CPU_BUFFER_TOKENS, config.batch_size)
    if device.type != "cuda":
        return min_tokens
    min_config = config.override({"buffer.tokens": config.batch_size})
    free_bytes = get_gpu_memory(device) - estimate_resources(min_config, inputs, device, world_size).total_bytes
    token_count = MAX_GPU_BUFFER_TOKENS
    while token_count > 1 and token_count * inputs.layout.token_bytes > BUFFER_FRACTION * free_bytes * world_size:
        token_count //= 2
    return max(token_count, config.batch_size)
