"""Warm starts from the trained or imported dictionary that dictionary.start names."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..activations.sources import ActivationSource, Batch, Layout
from ..config.parser import parse_settings
from ..config.schema import Config
from ..dictionary.activation_functions import get_activation_type
from ..dictionary.loading import find_dictionary, get_training_corpora
from ..dictionary.module import Dictionary
from ..dictionary.serialization import read_spec
from ..dictionary.spec import KINDS, DictionarySpec
from ..errors import UserError
from ..mesh import Mesh
from ..storage.run_directory import RunDirectory
from ..text.provenance import is_local
from .normalization import ActivationNormalizer

MIN_THRESHOLD = 0.02  # A ReLU's threshold is 0, but thresholds are optimized in log space.
MAX_NORM_RATIO = 2.0  # Activations are rescaled if the encoder and decoder norms differ by more than this factor.


def read_inherited_settings(start: str) -> dict[str, Any]:
    """Return the settings implied by the dictionary `start` and by the run that contains it, by dotted key."""
    directory = find_dictionary(start)
    spec = read_spec(directory)
    default, reads, writes = KINDS[spec.kind], spec.reads[0].hook, spec.writes[0].hook
    settings: dict[str, Any] = {
        "dictionary.kind": spec.kind,
        "dictionary.features": spec.features,
        "dictionary.skip": spec.skip,
        "dictionary.nesting": spec.nesting,
        "dictionary.target_l0": [],
        "model.layers": sorted({site.layer for site in spec.sites}),
        "model.reads": None if reads == default.reads else reads,
        "model.writes": None if writes == (reads if default.reads == default.writes else default.writes) else writes,
    }
    for key, model in zip(("model.name", "model.compare"), spec.models):
        settings[key] = model.name
    if spec.models:
        settings |= {"model.revision": spec.models[0].revision, "model.dtype": spec.models[0].dtype}
    settings["dictionary.activation"] = spec.activation
    for corpus in get_training_corpora(directory)[-1:] if spec.corpora else ():
        settings |= {f"data.{key}": value for key, value in corpus.settings.items()}
    settings |= _read_run_settings(directory)
    settings["data.context"] = spec.context  # A run on a cache uses the cache's context length.
    if spec.top_k:
        settings["dictionary.target_l0"] = spec.top_k * spec.group_count
    return settings


def _read_run_settings(directory: Path) -> dict[str, Any]:
    if not (run := RunDirectory.find_containing(directory)):
        return {}
    saved = parse_settings(run.config_file)
    settings = {key: value for key, value in saved.items() if key.startswith("data.") or key == "dictionary.activation"}
    if not is_local(settings.get("data.source", "")) and read_spec(directory).corpora:
        settings.pop("data.source", None)  # The path in the spec stays valid after a move, and from any directory.
    settings["dictionary.target_l0"] = run.read_summary().get(directory.name, {}).get("target_l0", [])
    return settings


def check_warm_start(config: Config, run_spec: DictionarySpec, layout: Layout) -> None:
    """Raise UserError if the run's settings are incompatible with the weights of dictionary.start."""
    assert config.dictionary.start
    spec = read_spec(find_dictionary(config.dictionary.start))
    pairs = {
        "dictionary.kind": (spec.kind, run_spec.kind),
        "dictionary.features": ([spec.features], config.dictionary.features),
        "dictionary.skip": (spec.skip, run_spec.skip),
        "the sites read": (", ".join(map(str, spec.reads)), ", ".join(map(str, layout.reads))),
        "the sites written": (", ".join(map(str, spec.writes)), ", ".join(map(str, layout.writes))),
        "the widths": ((spec.d_in, spec.d_out), (layout.d_in, layout.d_out)),
    }
    for label, (expected, actual) in pairs.items():
        if expected != actual:
            raise UserError(f"dictionary.start has {label} {expected}, and this run has {actual}")
    if len(config.dictionary.seeds) > 1:
        raise UserError(f"dictionary.seeds is {config.dictionary.seeds}, expected one seed with dictionary.start")


def find_unread_position(config: Config, source: ActivationSource) -> Sequence[Any]:
    """Return the position in `source` at which dictionary.start stopped, or () (the start) if it never read it."""
    if not config.dictionary.start or not source.layout.corpora:
        return ()
    for corpus in reversed(get_training_corpora(find_dictionary(config.dictionary.start))):
        if source.position_key in (corpus.positions or ()) and corpus.has_same_text(source.layout.corpora[-1]):
            return (corpus.positions or {})[source.position_key]
    return ()


@torch.no_grad()
def load_initial_weights(
    module: Dictionary, scaling: ActivationNormalizer, sample: Batch, config: Config, mesh: Mesh
) -> float:
    """Load dictionary.start into `module` and convert it to this run's units, preserving its function.

    Returns:
        Its L0 on the normalized `sample`.
    """
    assert config.dictionary.start
    ranks, shard = mesh.world, module.shard
    with ranks.synchronize_errors():
        start = find_dictionary(config.dictionary.start)
        module.read_shard(start)
    current = [corpus._replace(positions=None) for corpus in module.spec.corpora]
    earlier = [corpus for corpus in get_training_corpora(start) if corpus._replace(positions=None) not in current]
    module.spec = replace(module.spec, corpora=(*earlier, *module.spec.corpora))
    module.set_normalization(*scaling)

    # The learning rates assume similar encoder and decoder norms. Other libraries use other units.
    decoder_norms = shard.start_norm_sum(shard.decoder.compute_norms(module.w_dec), mesh.layer_axis)()
    norms = torch.stack([module.w_enc.norm(dim=-1), decoder_norms[: len(shard.groups)]])
    encoder, decoder = mesh.feature_axis.all_reduce_sum(norms.square().sum(-1, keepdim=True)).sqrt()
    ratio = (decoder / encoder).nan_to_num(1.0, 1.0).clamp(1e-6, 1e6)
    factor = torch.where(ratio.log().abs() > math.log(MAX_NORM_RATIO), ratio.sqrt(), 1.0).expand_as(module.threshold)
    has_shared_threshold = get_activation_type(config.dictionary.activation).has_shared_threshold
    if has_shared_threshold and not ranks.all_reduce_any(bool((module.threshold <= 0).any())):
        feature_count = module.spec.group_count * module.spec.features
        shared = ranks.all_reduce_sum((factor * module.threshold).sum()) / feature_count
        factor = shared / module.threshold  # This activation function has one threshold for all features.
    module.w_enc *= factor[..., None]
    module.b_enc *= factor
    module.threshold.mul_(factor).clamp_(min=MIN_THRESHOLD)
    decoded_factor = shard.start_group_sum(factor, mesh.layer_axis)()
    module.w_dec /= decoded_factor[[group for group, _ in shard.decoder.connections], :, None]

    inputs = module.group_inputs(sample.inputs)
    pattern, pre = module.kernels.encode(inputs, module.w_enc, module.b_enc, module.threshold)
    l0 = float(ranks.all_reduce_sum((pre > pattern.gather_by_feature(module.threshold)).sum())) / pattern.shape[1]
    if not l0:
        raise UserError(f"no feature of dictionary.start ({start}) is active; check model.name and model.layers")
    return float(f"{l0:.3g}")
