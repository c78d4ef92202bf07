"""The Qwen-Scope format: TopK autoencoders of the residual stream, in one layerN.sae.pt per block."""

import re
from functools import partial

import torch

from ..storage.files import read_json
from .external_files import ExternalFiles
from .hooks import HookNameTranslator
from .layers import ExternalDictionary, ImportOptions, LayerWeights, read_tensors

TENSOR_NAMES = "w_enc", "b_enc", "w_dec", "b_dec"
CONTEXT_LENGTH = 1024  # SAELens's value; the files record none


def _read_layer(files: ExternalFiles, name: str) -> LayerWeights:
    tensors = read_tensors(files[name], TENSOR_NAMES)
    b_enc = tensors["b_enc"]
    return LayerWeights(tensors["w_enc"], b_enc, torch.zeros_like(b_enc), tensors["w_dec"].T[:, None], tensors["b_dec"])


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Return the metadata with a lazy loader for each layer. k comes from config.json or the repository's name."""
    if not (names := files.find_numbered_files("layer*.sae.pt")):
        return ExternalDictionary([])
    config = read_json(files["config.json"]) if "config.json" in files else {}
    name_match = re.search(r"-W\d+K-L0_(\d+)", files.location)
    hook = hooks.translate_lens_name(f"hook_{config.get('hook_point', 'resid_post')}")
    return ExternalDictionary(
        layers=[partial(_read_layer, files, name) for name in names.values()],
        blocks=list(names),
        reads=hook,
        writes=hook,
        top_k=options.resolve_top_k(config.get("k") or (int(name_match[1]) if name_match else None)),
        context=CONTEXT_LENGTH,
    )
