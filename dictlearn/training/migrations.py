"""Migrations for runs of format versions 1 and 2. Their weights and optimizer state need no conversion."""

from pathlib import Path
from typing import Any

from ..activations.tensors import ActivationFingerprint
from ..config.parser import flatten_settings, parse_config
from ..config.schema import Config
from ..errors import UserError
from ..storage.run_manifest import RunManifest
from ..text.corpus import compute_digest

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
    settings = {
        key: value for key, value in flatten_settings(parse_config(config_file)).items() if key not in ADDED_KEYS
    }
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
