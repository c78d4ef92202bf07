"""The circuit-tracer format: a cross-layer transcoder or a set of transcoders, with config.yaml."""

from functools import partial
from pathlib import Path

import torch
import yaml

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..storage.files import write_text
from ..storage.tensor_files import write_tensors
from . import gemma_scope
from .external_files import ExternalFiles
from .hooks import HookNameTranslator, get_lens_hook_name
from .layers import ExternalDictionary, ImportOptions, LayerWeights, get_lens_model_name, read_tensors, split_layers

TENSOR_NAMES = "w_enc", "b_enc", "threshold", "w_dec", "b_dec", "w_skip"
TOP_K_BY_REPOSITORY = {"crv-8b-instruct-transcoders": 128}  # circuit-tracer hard-codes this; config.yaml has no k


def write_dictionary(dictionary: Dictionary, directory: Path) -> None:
    """Write config.yaml and per-layer safetensors files. Raise UserError if the format cannot store `dictionary`."""
    spec, is_cross_layer = dictionary.spec, dictionary.spec.kind == "clt"
    block_count = (spec.models[0].block_count if spec.models else None) or spec.group_count
    unsupported = {
        f"supports only transcoders, which replace MLPs; got kind {spec.kind}": spec.kind not in ("transcoder", "clt"),
        f"supports neither TopK nor custom activations; got {spec.activation}": spec.activation != "jumprelu",
        "cannot store a cross-layer transcoder's skip connection": is_cross_layer and spec.skip,
        f"requires every block from 0 to the last; got {dictionary.layers}": dictionary.layers != [*range(block_count)],
    }
    for reason in filter(unsupported.get, unsupported):
        raise UserError(f"circuit-tracer {reason}")
    config = {
        "model_name": get_lens_model_name(spec),
        "model_kind": "cross_layer_transcoder" if is_cross_layer else "transcoder_set",
        "feature_input_hook": get_lens_hook_name(spec.reads[0]),
        "feature_output_hook": get_lens_hook_name(spec.writes[0]),
    }
    write_text(directory / "config.yaml", yaml.safe_dump(config))
    for i, layer in enumerate(split_layers(dictionary)):
        tensors = {"W_enc": layer.w_enc, "b_enc": layer.b_enc, "b_dec": layer.b_dec}
        if is_cross_layer:
            encoder = {f"{name}_{i}": tensor for name, tensor in (tensors | {"threshold": layer.threshold}).items()}
            write_tensors(directory / f"W_enc_{i}.safetensors", encoder)
            write_tensors(directory / f"W_dec_{i}.safetensors", {f"W_dec_{i}": layer.w_dec})
        else:
            tensors |= {"W_dec": layer.w_dec[:, 0], "activation_function.threshold": layer.threshold}
            tensors |= {} if layer.w_skip is None else {"W_skip": layer.w_skip}
            write_tensors(directory / f"layer_{i}.safetensors", tensors)


def _read_layer(files: ExternalFiles, name: str, decoder_name: str | None = None) -> LayerWeights:
    tensors = read_tensors(files[name], TENSOR_NAMES)
    w_dec = read_tensors(files[decoder_name], TENSOR_NAMES)["w_dec"] if decoder_name else tensors["w_dec"][:, None]
    threshold = tensors.get("threshold", torch.zeros(())).squeeze().expand_as(tensors["b_enc"])
    return LayerWeights(tensors["w_enc"], tensors["b_enc"], threshold, w_dec, tensors["b_dec"], tensors.get("w_skip"))


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Parse config.yaml, if present, and return the metadata with a lazy loader for each layer."""
    config = yaml.safe_load(files["config.yaml"].read_bytes()) if "config.yaml" in files else {}
    activation = str(config.get("activation") or "relu").lower()
    if activation not in ("relu", "jumprelu", "jump_relu", "topk"):
        raise UserError(f"cannot import circuit-tracer `activation: {activation}`; expected relu, jumprelu or topk")

    layers = {}
    for block, name in enumerate(config.get("transcoders", ())):
        is_gemma_scope = "gemma-scope" in name or name.endswith(".npz")  # referenced in its original format
        read_layer = partial(gemma_scope.read_layer, layer_index=block) if is_gemma_scope else _read_layer
        layers[block] = partial(read_layer, files, name)
    if not layers:
        for block, name in files.find_numbered_files("W_enc_*.safetensors").items():
            layers[block] = partial(_read_layer, files, name, f"W_dec_{block}.safetensors")
    if not layers:
        for block, name in files.find_numbered_files("layer_*.safetensors").items():
            layers[block] = partial(_read_layer, files, name)
    top_k = config.get("k") or next(filter(None, map(TOP_K_BY_REPOSITORY.get, files.location.split("/"))), None)
    return ExternalDictionary(
        layers=list(layers.values()),
        blocks=list(layers),
        reads=hooks.translate_lens_name(config.get("feature_input_hook")),
        writes=hooks.translate_lens_name(config.get("feature_output_hook")),
        top_k=options.resolve_top_k(top_k) if activation == "topk" else None,
    )
