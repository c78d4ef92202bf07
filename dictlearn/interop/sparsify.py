"""EleutherAI's sparsify format: cfg.json and sae.safetensors, in a directory named after the module."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import torch

from ..errors import UserError
from ..storage.files import read_json
from .external_files import ExternalFiles
from .hooks import HookNameTranslator
from .layers import ExternalDictionary, ImportOptions, LayerWeights, get_common_settings, read_tensors

TENSOR_NAMES = "encoder.weight", "encoder.bias", "w_dec", "b_dec", "w_skip"
CONTEXT_LENGTH = 2048  # sparsify's default; only the run's config.json records it


def _read_layer(files: ExternalFiles, directory: PurePosixPath, subtracts_bias: bool) -> LayerWeights:
    tensors = read_tensors(files[str(directory / "sae.safetensors")], TENSOR_NAMES)
    w_enc, b_enc = tensors["encoder.weight"], tensors["encoder.bias"]
    if subtracts_bias:
        b_enc = b_enc - w_enc @ tensors["b_dec"]
    threshold, w_dec = torch.zeros_like(b_enc), tensors["w_dec"][:, None]
    return LayerWeights(w_enc, b_enc, threshold, w_dec, tensors["b_dec"], tensors.get("w_skip"))


def _read_run_config(files: ExternalFiles) -> dict[str, Any]:
    """Return the trainer's config.json, which is next to the modules' directories, or {} if there is none."""
    if "cfg.json" in files:
        path = files.find_parent_file("config.json")
    else:
        path = files["config.json"] if "config.json" in files else None
    run_config = read_json(path) if path else {}
    return run_config if "sae" in run_config else {}


def _detect_transcoder(config: dict[str, Any], run_config: dict[str, Any]) -> bool | None:
    """Return whether cfg.json describes a transcoder, or None if that is unknown.

    Before February 2025, `transcode` was in the run's config and not in cfg.json.
    """
    if "transcode" in config:
        return bool(config["transcode"])
    if config.get("skip_connection") or run_config.get("transcode"):
        return True
    return None if "multi_topk" in config and not run_config else False  # multi_topk is older than transcoders


def _get_shared_settings(config: dict[str, Any], run_config: dict[str, Any], module_path: str | None) -> dict[str, Any]:
    """Return the settings of one layer that an imported dictionary stores once for all layers."""
    if config.get("activation", "topk") != "topk" or config.get("signed"):
        raise UserError(f"cannot import sparsify's {config.get('activation', 'signed')} activation, only plain TopK")
    return {"module": module_path, "k": config["k"], "transcode": _detect_transcoder(config, run_config)}


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Read the metadata and return a lazy loader per layer. Blocks and hook points come from directory names."""
    config_names = files.find_files("cfg.json") or [*files.find_numbered_files("*/cfg.json").values()]
    if not config_names:
        return ExternalDictionary([])
    directories, run_config = [PurePosixPath(name).parent for name in config_names], _read_run_config(files)
    configs = [read_json(files[name]) for name in config_names]
    modules = [directory.name or PurePosixPath(files.location).name for directory in directories]
    matches = [re.fullmatch(r"[\w.]*?[._](\d+)(?:\.([\w.]+))?", module) for module in modules]
    paths = [(match[2] or "") if match else None for match in matches]
    selected = options.select_layers([int(match[1]) if match else None for match in matches])
    by_layer = {modules[index]: _get_shared_settings(configs[index], run_config, paths[index]) for index in selected}
    settings = get_common_settings(by_layer)
    layers: list[Callable[[], LayerWeights]] = [  # Transcoders without this key were also trained on x − b_dec.
        partial(_read_layer, files, directory, subtracts_bias=not config.get("transcode"))
        for directory, config in zip(directories, configs)
    ]
    external = ExternalDictionary(layers, top_k=settings["k"], context=run_config.get("ctx_len", CONTEXT_LENGTH))

    if modules[0] in ("embed_tokens", "embed_in", "wte"):
        return external._replace(blocks=[0], reads=hooks.embedding_hook, writes=hooks.embedding_hook)
    if (path := settings["module"]) is None:
        return external
    module_input, module_output = (hooks.translate_module_path(path, is_input) for is_input in (True, False))
    is_transcoder = settings["transcode"]
    if is_transcoder is None and not options.reads:
        raise UserError(
            f"--reads is required: cfg.json has no `transcode`; pass {module_output} for an autoencoder, "
            f"or {module_input} for a transcoder"
        )
    return external._replace(
        blocks=[int(match[1]) for match in matches if match],
        reads=None if is_transcoder is None else module_input if is_transcoder else module_output,
        writes=module_output,
    )
