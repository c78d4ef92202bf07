"""Migrations for runs of earlier format versions. Their weights need no conversion."""

from pathlib import Path
from typing import Any

import torch

from dictlearn_kernels.adam import compute_tile_means

from ..activations.tensors import ActivationFingerprint
from ..config.parser import flatten_settings, parse_config
from ..config.schema import Config
from ..dictionary.serialization import MATRIX_NAMES
from ..errors import UserError
from ..progress import ProgressBar
from ..storage.run_manifest import RunManifest
from ..storage.shards import ShardedTensorReader
from ..text.corpus import compute_digest
from .train_step import DictionaryTrainer

ADDED_KEYS = (
    "data.chat_tokens",
    "data.revision",
    "dictionary.start",
    "model.products",
    "train.optimizer",
    "train.state_dtype",
)
LEGACY_DEFAULTS = {"sparsity.revive_after": 100.0}


def upgrade_manifest(config_file: Path, finished: bool) -> RunManifest:
    """Build the manifest of a run that has only config.yaml.

    A value that equals its legacy default is treated as a request for the current default.
    """
    all_settings = flatten_settings(parse_config(config_file))
    settings = {key: value for key, value in all_settings.items() if key not in ADDED_KEYS}
    defaults = flatten_settings(Config())
    replacements = {key: defaults[key] for key, legacy in LEGACY_DEFAULTS.items() if settings[key] == legacy}
    return RunManifest(settings | replacements, settings, finished=finished)


def add_new_settings(manifest: RunManifest) -> RunManifest:
    """Give `manifest` the settings that it predates. Such a run is flat, and keeps float32 state on any device."""
    for settings in manifest.settings, manifest.asked:
        settings.setdefault("dictionary.nesting", [])
    manifest.settings.setdefault("train.state_dtype", "float32")
    manifest.asked.setdefault("train.state_dtype", "auto")
    return manifest


def upgrade_state(state: dict[str, Any], history: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state.json in the current format. `history` is the source's state before any read."""
    if state["format_version"] < 2:
        state = _upgrade_v1_state(state, history)
    if state["format_version"] < 3 and "shards" in state["history"]:
        # The saved position assumes that files are read from their starts. Continue with a sample of all files instead.
        _, fill_count, _, *counts = state["buffer"]
        state = state | {"buffer": [(), fill_count + 1, 0, *counts]}
    return state


def _upgrade_v1_state(state: dict[str, Any], history: dict[str, Any]) -> dict[str, Any]:
    """Add a history to a version 1 state. That has a digest instead, which is verified against the source."""
    if "tensors" in history:  # The run trained on every token, so none can be held out.
        history = {"tensors": ActivationFingerprint(), "holds_out": 0}
    elif "cache" in history:
        history = {"cache": state["data"]}
    elif state["data"]:
        sizes = [(shard["name"], int(shard["stamp"].split()[0])) for shard in history["shards"]]
        if f"{compute_digest(str(sizes)):08x}" != state["data"]:
            raise UserError("the files of data.source have changed since the run read them")
    history = {key: value for key, value in history.items() if key != "extra_digests"}  # The run trained on those.
    return state | {"history": history, "steps": None, "warm_from": 0}


def read_full_moments(reader: ShardedTensorReader, trainer: DictionaryTrainer) -> None:
    """Read the optimizer state of format versions 1 to 4, which has both moments of every weight.

    A tile's second moment is the mean of its weights'. The features with the largest encoder moments keep their first
    moments, for `MomentumPool.read_moments`. Counts that the checkpoint predates start at 0.
    """
    dictionary, optimizer, shard = trainer.dictionary, trainer.optimizer, trainer.dictionary.shard
    local = shard.features
    tiled_keys = [f"{name}.square" for name in MATRIX_NAMES if optimizer.pool]
    saved_keys = reader.files[0].entries.keys() - tiled_keys
    saved_state = {key: tensor for key, tensor in trainer.state.items() if key in saved_keys}
    reader.read_into(saved_state, local, shard.select_rows)
    optimizer.encoder_norms.copy_(shard.encoder.compute_norms(dictionary.w_enc))
    for key in tiled_keys:
        indices = shard.select_rows(key, len(trainer.state[key])).indices
        progress_bar = ProgressBar("Converting the optimizer state", indices, unit="matrix")
        for index, tiles in zip(progress_bar, trainer.state[key]):
            tiles.copy_(compute_tile_means(reader.read_matrix(key, index)[local.start : local.stop]))
    if pool := optimizer.pool:
        # Each rank finds the same features without a collective, which a rank that failed to read would not join.
        groups = shard.decoded_groups
        scores = torch.stack([reader.read_matrix("w_enc.square", group).float().mean(1) for group in groups])
        rows = torch.cat([torch.arange(len(file.features)) for file in reader.files])
        pool.slots.copy_(torch.where(pool.select_largest(scores), rows[local.start : local.stop], -1))
