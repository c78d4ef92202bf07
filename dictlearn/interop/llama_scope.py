"""The Llama Scope formats: JumpReLU autoencoders and transcoders of activations scaled to a mean norm of √d_model.

The Llama 3.1 releases have hyperparams.json and checkpoints/final.safetensors, with one threshold for all features. The
R1-Distill release has config.json and sae_weights.safetensors, which also holds the thresholds and the mean norms.
"""

import math
import re
from functools import partial
from typing import Any

from ..storage.files import read_json
from .external_files import ExternalFiles
from .hooks import HookNameTranslator
from .layers import (
    ExternalDictionary,
    ImportOptions,
    LayerWeights,
    read_tensors,
    validate_same_block,
    validate_settings,
)

TENSOR_NAMES = "encoder.weight", "encoder.bias", "decoder.weight", "decoder.bias", "log_jumprelu_threshold"
NORM_KEY = "dataset_average_activation_norm"
CONTEXT_LENGTH = 1024
SUPPORTED_SETTINGS = {
    "act_fn": ("jumprelu",),
    "norm_activation": ("dataset-wise",),
    "apply_decoder_bias_to_pre_encoder": (None, False),
    "use_glu_encoder": (None, False),
}


def _read_layer(files: ExternalFiles, config: dict[str, Any]) -> LayerWeights:
    is_first_release = "hyperparams.json" in files
    norm_names = {side: f"{NORM_KEY}.{config[f'hook_point_{side}']}" for side in ("in", "out")}
    name = "checkpoints/final.safetensors" if is_first_release else "sae_weights.safetensors"
    tensors = read_tensors(files[name], [*TENSOR_NAMES, *norm_names.values()])
    w_enc, b_enc, w_dec = tensors["encoder.weight"], tensors["encoder.bias"], tensors["decoder.weight"].T
    norms = (config[NORM_KEY][side] if is_first_release else tensors[key] for side, key in norm_names.items())
    input_scale, output_scale = (math.sqrt(w_enc.shape[1]) / float(norm) for norm in norms)

    is_norm_weighted = config.get("sparsity_include_decoder_norm", True)
    if is_first_release:  # Its threshold applies after the scales are folded into the biases and the decoder.
        scale = output_scale if is_norm_weighted else input_scale
        threshold = b_enc.new_full(b_enc.shape, config["jump_relu_threshold"] * scale)
    else:
        threshold = tensors["log_jumprelu_threshold"].exp()
    if is_norm_weighted:  # The threshold is compared with the pre-activation times the decoder norm.
        threshold = threshold / w_dec.norm(dim=1).clamp(min=1e-12)
    w_dec, b_dec = w_dec[:, None] / output_scale, tensors["decoder.bias"] / output_scale
    return LayerWeights(w_enc * input_scale, b_enc, threshold, w_dec, b_dec)


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Parse the config of one dictionary, and return the metadata with a lazy loader."""
    if "hyperparams.json" not in files and "sae_weights.safetensors" not in files:
        raise files.make_missing_file_error("hyperparams.json", "sae_weights.safetensors")
    config = read_json(files["hyperparams.json" if "hyperparams.json" in files else "config.json"])
    input_name = config["hook_point_in"]
    validate_settings(config, SUPPORTED_SETTINGS)
    validate_same_block(input_name, config["hook_point_out"])
    return ExternalDictionary(
        layers=[partial(_read_layer, files, config)],
        blocks=[*map(int, re.findall(r"^blocks\.(\d+)\.", input_name))],
        reads=hooks.translate_lens_name(input_name),
        writes=hooks.translate_lens_name(config["hook_point_out"]),
        context=CONTEXT_LENGTH,
    )
