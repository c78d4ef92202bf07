"""The SAELens format: cfg.json and sae_weights.safetensors, one directory per layer."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from ..dictionary.centring import CENTRED_HOOKS, has_centred_input
from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..model.loading import get_hub_commit, load_tokenizer
from ..storage.files import read_json, write_json
from ..storage.tensor_files import write_tensors
from .external_files import ExternalFiles
from .hooks import HookNameTranslator, get_lens_hook_name
from .layers import (
    ExternalDictionary,
    ImportOptions,
    LayerWeights,
    convert_gated_encoder,
    get_common_settings,
    get_lens_model_name,
    read_tensors,
    split_layers,
    validate_same_block,
    validate_settings,
)

logger = logging.getLogger(__name__)

ARCHITECTURE_PATTERN = r"standard|gated|jumprelu|topk|(jumprelu_|topk_)?(skip_)?transcoder"
TENSOR_NAMES = "w_enc", "b_enc", "threshold", "w_dec", "b_dec", "w_skip", "r_mag", "b_mag", "b_gate"
SUPPORTED_SETTINGS = {
    "normalize_activations": (None, False, "none"),
    "finetuning_scaling_factor": (None, False),
    "activation_fn_str": (None, "relu", "topk"),
    "activation_fn": (None, "relu", "topk"),
}

# Overrides that SAELens stores in its release registry, not in cfg.json. A test checks them against the registry.
CENTRED_RELEASES = (
    "GPT2-Small-SAEs-Reformatted",
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    "gpt2-small-mlp-out-saes",
)
UNCENTRED_RELEASE_PREFIXES = "GPT2-Small-OAI-v5-", "gpt2-small__res_", "pythia-70m-deduped__"  # of LayerNorm models
RESCALED_AT_RUN_TIME = {"Mistral-7B-Residual-Stream-SAEs": ("mistral-7b", 65536)}  # (model_name, d_sae) in cfg.json
# fmt: off
_GPT2_MLP_SCALES = (
    1.04931732, 2.36939840, 1.64119350, 1.89585222, 1.81673479, 1.55023447,
    1.32377428, 1.10429051, 0.91237628, 0.69553356, 0.36197289, 0.28515487,
)
# fmt: on
INPUT_SCALES: dict[tuple[str, int | None], float] = {
    **{("gpt2-small-mlp-out-saes", block): scale for block, scale in enumerate(_GPT2_MLP_SCALES)},
    ("Gemma-2b-Residual-Stream-SAEs", 12): 0.21381938,
}


def _detect_bos(spec: DictionarySpec) -> bool | None:
    """Return whether the model's tokenizer has a BOS token, or None if the tokenizer is unavailable."""
    # A model that was only named at import is not downloaded for this.
    for model in spec.models[:1]:
        if model.tokenizer or Path(model.name).is_dir() or get_hub_commit(model.name, None):
            with suppress(UserError):
                return getattr(load_tokenizer(model.name, model.revision), "bos_token_id", None) is not None
    logger.warning("cfg.json omits prepend_bos, because the model's tokenizer is not available.")
    return None


def _is_mean_invariant(layer: LayerWeights) -> bool:
    """Return whether the layer's output is independent of each token's mean, within bfloat16's rounding error."""
    weights = [weight for weight in (layer.w_enc, layer.w_skip) if weight is not None]
    return all(bool((weight.sum(1).abs() <= 2**-8 * weight.abs().sum(1)).all()) for weight in weights)


def write_dictionary(dictionary: Dictionary, directory: Path) -> None:
    """Write a single layer to `directory` itself, or several layers to its subdirectories layer_N."""
    spec = dictionary.spec
    is_diagonal = spec.decoder == spec.encoder and len(spec.reads) == spec.group_count
    if not is_diagonal or spec.reads[0].layer != spec.writes[0].layer:
        raise UserError(f"SAELens supports only single-layer features; those of kind {spec.kind} span several layers")
    is_transcoder = spec.reads != spec.writes
    if spec.activation not in ("jumprelu", "topk"):
        raise UserError(f"SAELens has no activation function {spec.activation}")
    architecture = spec.activation + "_skip" * spec.skip + "_transcoder" * is_transcoder
    has_bos = _detect_bos(spec)
    for layer, reads, writes in zip(split_layers(dictionary), spec.reads, spec.writes):
        tensors = {"W_enc": layer.w_enc.T, "b_enc": layer.b_enc, "W_dec": layer.w_dec[:, 0], "b_dec": layer.b_dec}
        tensors |= {} if spec.top_k else {"threshold": layer.threshold}
        tensors |= {} if layer.w_skip is None else {"W_skip": layer.w_skip}
        # Earlier releases of `finetune` did not keep the encoder centred. Such a layer must read the raw stream.
        is_centred = spec.centred and (not has_centred_input(spec) or _is_mean_invariant(layer))
        config = {
            "architecture": architecture,
            "d_in": spec.d_in,
            "d_sae": spec.features,
            **({"d_out": spec.d_out} if is_transcoder else {}),
            **({"k": spec.top_k, "rescale_acts_by_decoder_norm": False} if spec.top_k else {}),
            "dtype": "float32",
            "device": "cpu",
            "apply_b_dec_to_input": False,
            "normalize_activations": "none",
            "reshape_activations": "hook_z" if reads.hook == "attn_heads" else "none",
            "metadata": {
                "sae_lens_version": "6.0.0",  # earlier versions go through its legacy converter
                "model_name": get_lens_model_name(spec),
                "hook_name": f"blocks.{reads.layer}.{get_lens_hook_name(reads)}",
                **({"hook_name_out": f"blocks.{writes.layer}.{get_lens_hook_name(writes)}"} if is_transcoder else {}),
                "context_size": spec.context,
                **({} if has_bos is None else {"prepend_bos": has_bos}),
                "model_from_pretrained_kwargs": {"center_writing_weights": is_centred},
            },
        }
        layer_directory = directory / f"layer_{reads.layer}" if spec.group_count > 1 else directory
        write_tensors(layer_directory / "sae_weights.safetensors", tensors)
        write_json(layer_directory / "cfg.json", config)


def _resolve_centring(config: dict[str, Any], path_parts: set[str], requested: bool | None) -> bool | None:
    """Return whether the dictionary was trained on a centred stream, or None if that is unknown.

    Before version 6, cfg.json could omit this, and TransformerLens centred by default.
    """
    model_kwargs = config.get("model_from_pretrained_kwargs")
    if path_parts & set(CENTRED_RELEASES):
        recorded = True
    elif "center_writing_weights" in (model_kwargs or {}):
        recorded = bool(config["model_from_pretrained_kwargs"]["center_writing_weights"])
    elif requested is not None:
        return requested
    elif "metadata" in config or any(part.startswith(UNCENTRED_RELEASE_PREFIXES) for part in path_parts):
        return False
    else:
        is_like_res_jb = model_kwargs is None and "hook_point" in config and config.get("model_name") == "gpt2-small"
        return is_like_res_jb or None
    if requested not in (None, recorded):
        raise UserError(f"this dictionary has center_writing_weights={recorded}; omit --centred and --no-centred")
    return recorded


def _resolve_scale(config: dict[str, Any], path_parts: set[str], requested: float | None) -> dict[str, Any]:
    """Return the config values that describe the input's scale, from the registry or --input-scale."""
    recorded = next((scale for name in path_parts if (scale := INPUT_SCALES.get((name, config["block"])))), None)
    if path_parts & RESCALED_AT_RUN_TIME.keys():
        return {"normalize_activations": "constant_norm_rescale"}
    is_scaled = config.get("normalize_activations") in (True, "expected_average_only_in")
    if "metadata" not in config and (config.get("model_name"), config.get("d_sae")) in RESCALED_AT_RUN_TIME.values():
        if not requested:
            raise UserError(
                f"cfg.json matches {min(RESCALED_AT_RUN_TIME)}, whose rescaling of each token cannot be imported; "
                "if this is another dictionary, pass --input-scale, which is 1 for unscaled inputs"
            )
    elif requested and (recorded or not is_scaled):
        raise UserError(f"--input-scale is {requested}, but this dictionary's is {recorded or 1}; omit --input-scale")
    elif not is_scaled:
        return {}
    if not (scale := requested or recorded):
        raise UserError(
            f"--input-scale is required: normalize_activations={config['normalize_activations']!r}, and cfg.json does "
            "not record the factor (norm_scaling_factor in SAELens's registry)"
        )
    return {"input_scale": scale} | ({"normalize_activations": "none"} if is_scaled else {})


def _read_config(files: ExternalFiles, directory: PurePosixPath, options: ImportOptions) -> dict[str, Any]:
    """Read cfg.json of any SAELens version, flatten its metadata, and apply the registry's overrides."""
    saved = read_json(files[str(directory / "cfg.json")])
    config = {"architecture": "standard"} | saved | saved.get("metadata", {})
    hook = config.get("hook_name") or config.get("hook_point") or ""
    block = next(map(int, re.findall(r"\.(\d+)\b", hook)), 0 if hook == "hook_embed" else None)
    centred = _resolve_centring(config, set(files.location.split("/")), options.centred)
    return config | {"hook": hook, "block": block, "centred": centred}


def _validate_config(config: dict[str, Any]) -> None:
    """Raise UserError if `config` specifies a computation that an imported dictionary cannot reproduce."""
    if not re.fullmatch(ARCHITECTURE_PATTERN, config["architecture"]):
        raise UserError(f"cannot import SAELens's {config['architecture']} architecture")
    validate_settings(config, SUPPORTED_SETTINGS)
    validate_same_block(config["hook"], config.get("hook_name_out") or config["hook"])
    if (config.get("activation_fn_kwargs") or {}).get("signed"):
        raise UserError("cannot import a signed TopK dictionary")
    if any(config.get(key) is not None for key in ("hook_head_index", "hook_point_head_index")):
        raise UserError("cannot import a dictionary of one attention head")
    folds_norm = (config.get("model_from_pretrained_kwargs") or {}).get("fold_ln")
    if folds_norm and config["hook"].endswith("mlp.hook_in"):
        raise UserError("cannot import a dictionary of mlp.hook_in that was trained with fold_ln")


def _read_layer(
    files: ExternalFiles, directory: PurePosixPath, config: dict[str, Any], options: ImportOptions, centres_input: bool
) -> LayerWeights:
    config = config | _resolve_scale(config, set(files.location.split("/")), options.input_scale)
    _validate_config(config)
    tensors = read_tensors(files[str(directory / "sae_weights.safetensors")], TENSOR_NAMES)
    scale = config.get("input_scale", 1.0)
    w_enc, w_dec, b_dec = tensors["w_enc"].T * scale, tensors["w_dec"] / scale, tensors["b_dec"] / scale
    if config["architecture"] == "gated":
        w_enc, b_enc, threshold = convert_gated_encoder(w_enc, tensors["r_mag"], tensors["b_mag"], tensors["b_gate"])
    else:
        b_enc = tensors["b_enc"]
        threshold = tensors.get("threshold", torch.zeros_like(b_enc)).relu()  # SAELens also applies a ReLU
    if config.get("apply_b_dec_to_input", True) and "transcoder" not in config["architecture"]:
        b_enc = b_enc - w_enc @ b_dec
    w_skip = tensors.get("w_skip")
    if centres_input:
        w_enc = w_enc - w_enc.mean(1, keepdim=True)
        w_skip = None if w_skip is None else w_skip - w_skip.mean(1, keepdim=True)
    if config.get("rescale_acts_by_decoder_norm"):
        norms = w_dec.norm(dim=1, keepdim=True)
        w_enc, b_enc, w_dec = w_enc * norms, b_enc * norms[:, 0], w_dec / norms.clamp(min=1e-12)
    return LayerWeights(w_enc, b_enc, threshold, w_dec[:, None], b_dec, w_skip)


def _get_shared_settings(config: dict[str, Any], hooks: HookNameTranslator, options: ImportOptions) -> dict[str, Any]:
    """Return the settings of one layer that an imported dictionary stores once for all layers."""
    reads, writes = map(hooks.translate_lens_name, (config["hook"], config.get("hook_name_out") or config["hook"]))
    centres_input, centres_output = (
        hook in CENTRED_HOOKS and config["centred"] is not False and hooks.ignores_mean
        for hook in (reads or options.reads, writes or options.writes)
    )
    if config["centred"] is None and (centres_input or centres_output):
        raise UserError(
            "--centred or --no-centred is required: cfg.json does not record center_writing_weights, and the path "
            f"names no release in SAELens's registry. The centred releases are {', '.join(CENTRED_RELEASES)}"
        )
    has_k = "topk" in config["architecture"] and "k" in config
    return {
        "model_name": config.get("model_name"),
        "hook_name": reads or re.sub(r"\.\d+\b", ".N", config["hook"]),
        "hook_name_out": writes or re.sub(r"\.\d+\b", ".N", config.get("hook_name_out") or ""),
        "reads": reads,
        "writes": writes,
        "k": config["k"] if has_k else (config.get("activation_fn_kwargs") or {}).get("k"),
        "context_size": config.get("context_size") or ExternalDictionary._field_defaults["context"],
        "center_writing_weights": centres_input or centres_output,
        "centres_input": centres_input,
        "centres_output": centres_output,
    }


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Read the metadata of one dictionary, or of one subdirectory per block with the same hook point."""
    config_names = files.find_files("cfg.json") or files.find_files("*/cfg.json")
    directories = [PurePosixPath(name).parent for name in config_names]
    if not directories:
        return ExternalDictionary([])
    configs = {directory: _read_config(files, directory, options) for directory in directories}
    directories.sort(key=lambda directory: configs[directory]["block"] or 0)
    blocks = [configs[directory]["block"] for directory in directories]
    if len(set(blocks)) < len(blocks):
        raise UserError(
            f"{files.source} mixes hook points or repeats a block; pass one directory, such as {directories[0]}"
        )
    if options.input_scale and len(directories) > 1:
        raise UserError(f"--input-scale applies to one dictionary; pass one directory, such as {directories[0]}")
    selected = [directories[index] for index in options.select_layers(blocks)]
    by_layer = {str(directory): _get_shared_settings(configs[directory], hooks, options) for directory in selected}
    settings = get_common_settings(by_layer)
    return ExternalDictionary(
        layers=[
            partial(_read_layer, files, directory, configs[directory], options, settings["centres_input"])
            for directory in directories
        ],
        blocks=None if None in blocks else blocks,
        reads=settings["reads"],
        writes=settings["writes"],
        top_k=settings["k"],
        context=settings["context_size"],
        centred=settings["centres_output"],
    )
