"""The dictionary_learning format, which SAEBench's dictionaries use: config.json and ae.pt in a trainer's directory."""

import re
from functools import partial

import torch

from ..errors import UserError
from ..storage.files import read_json
from .external_files import ExternalFiles
from .hooks import HookNameTranslator
from .layers import ExternalDictionary, ImportOptions, LayerWeights, convert_gated_encoder, read_tensors

THRESHOLD_CLASSES = "JumpReluAutoEncoder", "BatchTopKSAE", "MatryoshkaBatchTopKSAE"
CLASSES = "AutoEncoder", "AutoEncoderTopK", "GatedAutoEncoder", *THRESHOLD_CLASSES
ALIASES = {"encoder.bias": "b_enc", "bias": "b_dec", "decoder_bias": "b_dec"}
TENSOR_NAMES = (
    *("w_enc", "encoder.weight", "b_enc", "threshold", "w_dec", "decoder.weight", "b_dec", *ALIASES),
    *("r_mag", "mag_bias", "gate_bias"),
    *("k", "group_sizes"),  # buffers that repeat config.json
)


def _read_layer(files: ExternalFiles, class_name: str) -> LayerWeights:
    tensors = {ALIASES.get(name, name): tensor for name, tensor in read_tensors(files["ae.pt"], TENSOR_NAMES).items()}
    w_enc = tensors["w_enc"].T if "w_enc" in tensors else tensors["encoder.weight"]
    w_dec = tensors["w_dec"] if "w_dec" in tensors else tensors["decoder.weight"].T
    if class_name == "GatedAutoEncoder":
        gate = tensors["r_mag"], tensors["mag_bias"], tensors["gate_bias"]
        w_enc, b_enc, threshold = convert_gated_encoder(w_enc, *gate)
    else:
        b_enc = tensors["b_enc"]
        # AutoEncoderTopK also stores a threshold, which its default encoding does not use.
        threshold = tensors["threshold"].relu() if class_name in THRESHOLD_CLASSES else torch.zeros(())
    if class_name != "JumpReluAutoEncoder":
        b_enc = b_enc - w_enc @ tensors["b_dec"]
    return LayerWeights(w_enc, b_enc, threshold.expand_as(b_enc), w_dec[:, None], tensors["b_dec"])


def read_dictionary(files: ExternalFiles, hooks: HookNameTranslator, options: ImportOptions) -> ExternalDictionary:
    """Parse the config.json of one trainer, and return the metadata with a lazy loader."""
    if "ae.pt" not in files:
        raise files.make_missing_file_error("ae.pt")
    config = read_json(files["config.json"])
    trainer, buffer = config["trainer"], config.get("buffer", {})
    if (class_name := trainer["dict_class"]) not in CLASSES:
        raise UserError(f"cannot import dict_class={class_name!r}; expected one of {', '.join(CLASSES)}")
    # submodule_name is free text. Only SAEBench's convention for it, which its paths repeat, identifies a hook point.
    is_residual = re.search(r"(^|/)resid_post_layer_\d", trainer.get("submodule_name") or files.location)
    hook = "resid" if is_residual and buffer.get("io", "out") == "out" else None
    return ExternalDictionary(
        layers=[partial(_read_layer, files, class_name)],
        blocks=[trainer["layer"]] if isinstance(trainer.get("layer"), int) else None,
        reads=hook,
        writes=hook,
        top_k=trainer["k"] if class_name == "AutoEncoderTopK" else None,
        context=buffer.get("ctx_len") or ExternalDictionary._field_defaults["context"],
    )
