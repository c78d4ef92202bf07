"""The Gemma Scope 1 (params.npz) and 2 (safetensors, config.json) formats. File paths encode the hook points."""

import math
import re
from functools import partial

from ..storage.files import read_json
from .external_files import ExternalFiles
from .hooks import HookNameTranslator
from .layers import ExternalDictionary, ImportOptions, LayerWeights, read_tensors

TENSOR_NAMES = "w_enc", "b_enc", "threshold", "w_dec", "b_dec", "affine_skip_connection"
CONTEXT_LENGTH = 1024

# (input hook, output hook) by path pattern. Gemma Scope 1 transcoders read before the norm's gain.
HOOKS_BY_PATH = {
    r"gemma-scope-\w+-\w+-transcoders/": ("mlp_normed", "mlp_out"),
    r"gemma-scope-\w+-\w+-res/|/resid_post(_all)?/layer_|/crosscoder/layer_": ("resid", "resid"),
    r"gemma-scope-\w+-\w+-mlp/|/mlp_out(_all)?/layer_": ("mlp_out", "mlp_out"),
    r"gemma-scope-\w+-\w+-att/|/attn_out(_all)?/layer_": ("attn_heads", "attn_heads"),
    r"/transcoder(_all)?/layer_|/clt/width_": ("mlp_in", "mlp_out"),
}
# Hook points by Gemma Scope 2 name, without the prefix model.layers.N.
HOOKS_BY_NAME = {
    "output": "resid",
    "self_attn.o_proj.input": "attn_heads",
    "pre_feedforward_layernorm.output": "mlp_in",
    "post_feedforward_layernorm.output": "mlp_out",
}


def read_layer(files: ExternalFiles, name: str, layer_index: int) -> LayerWeights:
    """Read the file `name`. A cross-layer decoder is sliced to the output layers from `layer_index` on."""
    tensors = read_tensors(files[name], TENSOR_NAMES)
    # A cross-layer file also stores decoders for earlier layers.
    w_dec = tensors["w_dec"][:, None] if tensors["w_dec"].ndim == 2 else tensors["w_dec"][:, layer_index:]
    w_skip = tensors["affine_skip_connection"].T if "affine_skip_connection" in tensors else None
    return LayerWeights(tensors["w_enc"].T, tensors["b_enc"], tensors["threshold"], w_dec, tensors["b_dec"], w_skip)


def _read_embedding(files: ExternalFiles) -> LayerWeights:
    """Read an embedding SAE and rescale it: it was trained on embeddings before Gemma multiplies them by √d_model."""
    layer = read_layer(files, "params.npz", 0)
    scale = math.sqrt(layer.w_enc.shape[1])
    return layer._replace(w_enc=layer.w_enc / scale, w_dec=layer.w_dec * scale, b_dec=layer.b_dec * scale)


def _infer_blocks(files: ExternalFiles, hook_name: str, layer_count: int) -> list[int]:
    if name_match := re.search(r"layers\.(\d+)\.", hook_name):
        return [int(name_match[1])]
    if path_matches := re.findall(r"layer((?:_\d+)+)(?:/|_width|$)", files.location):
        return [*map(int, path_matches[-1].split("_")[1:])]
    return [*range(layer_count)] if "/clt/" in files.location else []


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Infer blocks and hook points from config.json or the path, and return them with a lazy loader for each layer."""
    if "params.npz" in files and "/embedding/" in files.location:
        read_layer_weights = partial(_read_embedding, files)
        return ExternalDictionary([read_layer_weights], [0], "resid_pre", "resid_pre", context=CONTEXT_LENGTH)
    single_file = [name for name in ("params.npz", "params.safetensors") if name in files][:1]
    names = [*files.find_numbered_files("params_layer_*.safetensors").values()] or single_file
    config = read_json(files["config.json"]) if "config.json" in files else {}
    input_name = config.get("hf_hook_point_in") or ""
    hook_names = input_name, config.get("hf_hook_point_out") or input_name
    config_hooks = [HOOKS_BY_NAME.get(re.sub(r"^.*layers\.[^.]+\.", "", name)) for name in hook_names]
    matching_hooks = (pair for pattern, pair in HOOKS_BY_PATH.items() if re.search(pattern, files.location))
    path_hooks = next(matching_hooks, (None, None))
    blocks = _infer_blocks(files, "" if names[1:] else input_name, len(names))
    return ExternalDictionary(
        layers=[partial(read_layer, files, name, layer_index) for layer_index, name in enumerate(names)],
        blocks=blocks if len(blocks) == len(names) else None,
        reads=config_hooks[0] or path_hooks[0],
        writes=config_hooks[1] or path_hooks[1],
        context=CONTEXT_LENGTH,
        reads_before_gain=names == ["params.npz"],
    )
