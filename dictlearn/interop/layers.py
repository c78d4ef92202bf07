"""The intermediate representation for import and export: one set of tensors per layer, in unnormalized units."""

import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..dictionary.module import Dictionary
from ..dictionary.serialization import create_weights_writer, write_spec
from ..dictionary.shard import DictionaryShard
from ..dictionary.spec import DictionarySpec
from ..errors import CorruptFileError, UserError, get_first_line
from ..model.fingerprint import ModelFingerprint
from ..model.sites import HookPoint
from ..progress import ProgressBar
from ..storage.tensor_files import translate_corruption_errors


class LayerWeights(NamedTuple):
    """The weights of one layer of features, in unnormalized units."""

    w_enc: Tensor  # [features, d_in]
    b_enc: Tensor
    threshold: Tensor
    w_dec: Tensor  # [features, layers written, d_out], starting at this layer
    b_dec: Tensor
    w_skip: Tensor | None = None  # [d_out, d_in]


class ExternalDictionary(NamedTuple):
    """The metadata and layer loaders of an external dictionary. Its files may omit the blocks and hook points."""

    layers: list[Callable[[], LayerWeights]]  # each call fetches and reads one layer
    blocks: Sequence[int] | None = None
    reads: str | None = None
    writes: str | None = None
    top_k: int | None = None
    context: int = DictionarySpec.context
    centred: bool = False
    reads_before_gain: bool = False  # applies only if the dictionary reads an MLP input


class ImportOptions(NamedTuple):
    """The flags of `dictlearn import` that describe the files or select from them. None means an absent flag."""

    reads: str | None = None
    writes: str | None = None
    top_k: int | None = None
    centred: bool | None = None
    input_scale: float | None = None
    layers: Sequence[int] | None = None

    def select_layers(self, blocks: Sequence[int | None]) -> list[int]:
        """Return the indices in `blocks` of those that --layers selects, or all indices if it identifies none."""
        selected = [index for index, block in enumerate(blocks) if block in (self.layers or ())]
        return selected if selected and None not in blocks else [*range(len(blocks))]

    def resolve_top_k(self, recorded: int | None) -> int:
        """Return the k of a TopK dictionary: `recorded`, or else --top-k."""
        if not (top_k := recorded or self.top_k):
            raise UserError("--top-k is required: this is a TopK dictionary, and its files do not record k")
        return top_k


def validate_settings(config: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Raise UserError if a value in `config` is not among the `supported` values of its key. None means absent."""
    for key, values in supported.items():
        if config.get(key) not in values:
            raise UserError(f"cannot import {key}={config.get(key)!r}; expected one of {values}")


def get_common_settings(settings_by_layer: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Any]:
    """Return the settings that a dictionary stores once for all layers. Raise UserError if two layers differ."""
    (first_name, first), *others = settings_by_layer.items()
    for name, settings in others:
        for key, value in settings.items():
            if value != first[key]:
                raise UserError(
                    f"the layers differ in {key}: {first[key]!r} in {first_name}, {value!r} in {name}; "
                    "import them separately with --layers"
                )
    return first


def validate_same_block(input_name: str, output_name: str) -> None:
    """Raise UserError if two TransformerLens hook names specify different blocks."""
    if len({*re.findall(r"blocks\.(\d+)\.", f"{input_name} {output_name}")}) > 1:
        raise UserError(f"cannot import a transcoder from {input_name} to {output_name}; expected one block for both")


def convert_gated_encoder(w_gate: Tensor, r_mag: Tensor, b_mag: Tensor, b_gate: Tensor) -> tuple[Tensor, ...]:
    """Return `w_enc`, `b_enc` and `threshold` of the JumpReLU encoder that equals a gated encoder.

    With z = w_gate·x, a gated feature is relu(exp(r_mag)·z + b_mag) where z + b_gate > 0, and 0 elsewhere.

    Args:
        w_gate: [features, d_in]. The other arguments are [features].
    """
    gain = r_mag.exp()
    return w_gate * gain[:, None], b_mag, (b_mag - gain * b_gate).relu()


def split_layers(dictionary: Dictionary) -> Iterator[LayerWeights]:
    """Yield each layer's weights on the CPU, with normalization folded in. One layer is in memory at a time."""
    for group in ProgressBar("Exporting", range(dictionary.spec.group_count), unit="layer"):
        layer = dictionary.extract_group(group).requires_grad_(False).cpu()
        layer.fold_normalization()
        w_dec, w_skip = layer.w_dec.transpose(0, 1), layer.w_skip[0] if layer.spec.skip else None
        yield LayerWeights(layer.w_enc[0], layer.b_enc[0], layer.threshold[0], w_dec, layer.b_dec[0], w_skip)
        del layer, w_dec


def _build_spec(
    external: ExternalDictionary, first_layer: LayerWeights, blocks: Sequence[int], model: str
) -> DictionarySpec:
    assert external.reads and external.writes
    is_cross_layer = first_layer.w_dec.shape[1] > 1
    if is_cross_layer and len(blocks) == 1:
        raise UserError(f"cross-layer features require at least two blocks in --layers; got {list(blocks)}")
    if external.top_k and not 0 < external.top_k <= len(first_layer.w_enc):
        raise UserError(f"k is {external.top_k}; expected 1 to the feature count, {len(first_layer.w_enc)}")
    return DictionarySpec(
        kind=[["transcoder", "sae"], ["clt", "wcc"]][is_cross_layer][external.reads == external.writes],
        reads=tuple(HookPoint(block, external.reads) for block in blocks),
        writes=tuple(HookPoint(block, external.writes) for block in blocks),
        features=first_layer.w_enc.shape[0],
        d_in=first_layer.w_enc.shape[1],
        d_out=first_layer.w_dec.shape[2],
        activation="topk" if external.top_k else "jumprelu",
        top_k=external.top_k,
        skip=first_layer.w_skip is not None,
        models=(ModelFingerprint(model),),
        context=external.context,
        centred=external.centred,
    )


def assemble_dictionary(
    external: ExternalDictionary, layer_indices: Sequence[int], model: str, directory: Path
) -> None:
    """Write the layers at `layer_indices` to `directory` as one dictionary. One layer is in memory at a time."""
    assert external.blocks
    shapes: dict[str, dict[str, int]] = {}
    for group, layer_index in enumerate(ProgressBar("Importing", layer_indices, unit="layer")):
        layer = external.layers[layer_index]()
        if group == 0:
            spec = _build_spec(external, layer, [external.blocks[i] for i in layer_indices], model)
            shard = create_weights_writer(directory, DictionaryShard(spec, range(spec.features)).get_tensor_shapes())
        shapes[f"block {external.blocks[layer_index]}"] = {
            "feature count": len(layer.w_enc),
            "input width": layer.w_enc.shape[1],
            "output width": layer.w_dec.shape[2],
            "skip connection": layer.w_skip is not None,
        }
        get_common_settings(shapes)
        for name in "w_enc", "b_enc", "threshold", "b_dec", *["w_skip"] * spec.skip:
            shard.write_slice(name, group, getattr(layer, name))
        for name in "input_scale", "output_scale":
            shard.write_slice(name, group, torch.tensor(1.0))
        for slot in spec.decoder.spans[group]:
            offset = layer_indices[slot] - layer_index
            shard.write_slice("w_dec", spec.get_matrix_index(group, slot), layer.w_dec[:, offset])
        del layer
    shard.finish()
    write_spec(spec, directory)


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    """Load a .pt file with torch's restricted unpickler, which runs no code from the file."""
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{path} is damaged or holds objects other than tensors, which are never loaded") from None
        except (RuntimeError, EOFError, OSError, IndexError) as error:
            raise CorruptFileError(f"{path} is damaged or cut short: {get_first_line(error)}") from None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(f"{path} is not a state dict; expected only named tensors")
    return {name: tensor.detach() for name, tensor in state.items()}


def read_tensors(path: Path, known_names: Collection[str]) -> Mapping[str, Tensor]:
    """Load a .npz, .pt or safetensors file as float32 tensors.

    Names are lower-cased, and the `activation_function.` prefix and any layer suffix are removed.

    Raises:
        UserError: A name is not in `known_names`. Ignoring that tensor would change the dictionary's function.
    """
    if path.suffix == ".pt":
        tensors = _load_state_dict(path)
    elif path.suffix == ".npz":
        with translate_corruption_errors(path), np.load(path, allow_pickle=False) as archive:
            tensors = {name: torch.from_numpy(archive[name]) for name in archive}
    else:
        with translate_corruption_errors(path):
            tensors = load_file(path)
    tensors = {re.sub(r"^activation_function\.|_\d+$", "", name).lower(): tensor for name, tensor in tensors.items()}
    if "scaling_factor" in tensors and bool((tensors["scaling_factor"] == 1).all()):  # in older SAELens files
        del tensors["scaling_factor"]
    if unknown := tensors.keys() - set(known_names):
        raise UserError(f"{path} has an unsupported tensor {min(unknown)}; expected only {', '.join(known_names)}")
    return {name: tensor.float() for name, tensor in tensors.items()}


def get_lens_model_name(spec: DictionarySpec) -> str | None:
    """Return the model's TransformerLens name, which for GPT-2 models omits the Hub owner, or None if unrecorded."""
    return re.sub(r"^(openai-community|distilbert)/", "", spec.models[0].name) if spec.models else None
