"""Resolving a config to a source of activations. Inexpensive checks run before the model's weights are loaded."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import torch

from dictlearn_kernels import GpuTarget

from ..activations.cache import CacheSource
from ..activations.model_source import ModelSource
from ..activations.sources import ActivationSource, Layout
from ..activations.tensors import HELD_OUT_STRIDE, TensorSource
from ..config.schema import Config, DataConfig
from ..dictionary.spec import resolve_hook_points
from ..distributed import DistributedContext
from ..errors import UserError
from ..model import loading
from ..model.hook_points import HookPointResolver
from ..model.language_model import LanguageModel
from ..model.mps import move_if_equivalent
from ..model.token_origin import verify_token_ids
from ..model.weights import count_weights
from ..storage.files import CACHE_MANIFEST
from ..text.corpus import Corpus, open_corpus, resolve_revision


class SourceSpec(NamedTuple):
    """A source of activations that is not yet open, with the sizes that the resource estimate needs."""

    layout: Layout  # Until the model is loaded, both widths are assumed to be its d_model.
    open_source: Callable[[Config, Event, Path | None], ActivationSource]  # (resolved config, stop, spill directory)
    model_bytes: int = 0
    executed_parameters: int = 0  # Parameter count of the blocks that a token passes through.
    fill_tokens: int | None = None  # Chunk size in tokens, if the source determines it instead of the config.
    held_out_bytes: int = 0  # Host memory that the source uses for held-out activations.
    settings: Mapping[str, Any] = {}  # Settings that the source determines, by dotted key.


def resolve_dtype(config: Config, device: torch.device) -> torch.dtype:
    """Return the dtype that train.dtype selects on `device`."""
    has_bfloat16 = device.type == "cuda" and GpuTarget.from_device(device).has_bfloat16
    is_bfloat16 = config.train.dtype == "bfloat16" or (config.train.dtype == "auto" and has_bfloat16)
    return torch.bfloat16 if is_bfloat16 else torch.float32


def _wrap_tensors(items: Iterable[Any], config: Config, ranks: DistributedContext) -> SourceSpec:
    source = TensorSource(items, config, ranks)
    kind, site_count = config.dictionary.kind, source.shapes[0][0]
    layers = config.model.layers or list(range(site_count // 2 if kind == "diff" else site_count + (kind == "strict")))
    source.set_layout(*resolve_hook_points(kind, config.model, layers), resolve_dtype(config, ranks.device))
    held_out_count = min(config.train.eval_tokens, config.train.tokens // HELD_OUT_STRIDE)
    held_out_bytes = 4 * held_out_count * source.layout.values_per_token
    return SourceSpec(source.layout, lambda *_: source, held_out_bytes=held_out_bytes)


def _wrap_cache(directory: Path, config: Config, ranks: DistributedContext) -> SourceSpec:
    source = CacheSource(directory, ranks)
    layers = config.model.layers or sorted({site.layer for site in source.widths})
    reads, writes = resolve_hook_points(config.dictionary.kind, config.model, layers)
    source.set_layout(reads, writes, resolve_dtype(config, ranks.device))
    cached_name, model_name = source.layout.models[0].name, config.model.name
    if model_name and cached_name not in (model_name, str(Path(model_name).resolve())):
        raise UserError(f"model.name is {model_name}, but the cache {directory} has activations of {cached_name}")
    return SourceSpec(source.layout, lambda *_: source, fill_tokens=max(source.manifest["tokens"]))


def _open_training_corpus(data: DataConfig, revision: str | None) -> Corpus:
    corpus = open_corpus(data.source, data.column, data.subset, data.split, revision)
    if next(iter(corpus), None) is None:
        raise UserError(f"data.source {data.source!r} has no text")
    return corpus


def _broadcast_corpus(data: DataConfig, ranks: DistributedContext) -> Corpus:
    """Pin the revision and list the shards on rank 0, and return the corpus on every rank."""
    with ranks.synchronize_errors():
        corpus = _open_training_corpus(data, data.revision) if ranks.is_main_process else None
    return ranks.broadcast_object(corpus)


def _wrap_model(model: LanguageModel | None, config: Config, ranks: DistributedContext) -> SourceSpec:
    options, data = config.model, config.data
    # These collectives come first, since any later statement may raise on only some ranks. A single process lists the
    # shards in `open_source`, which a dry run does not call.
    shared_corpus = _broadcast_corpus(data, ranks) if ranks.world_size > 1 else None
    module: Any = (
        model.module if model else loading.create_meta_module(loading.load_architecture(options.name, options.revision))
    )
    if config.dictionary.kind == "diff" and not (model.second if model else options.compare):
        raise UserError("dictionary.kind=diff requires a second model; set model.compare")
    resolver = HookPointResolver(module)
    blocks = resolver.blocks
    reads, writes = resolve_hook_points(config.dictionary.kind, options, options.layers or list(range(len(blocks))))
    for site in reads + writes:
        resolver.validate_site(site)

    width = module.config.get_text_config().hidden_size
    layout = Layout(reads, writes, width, width, context=data.context, dtype=resolve_dtype(config, ranks.device))

    def load_model(name: str, revision: str | None, corpus: Corpus, second: LanguageModel | None) -> LanguageModel:
        is_quantized = hasattr(module.config, "quantization_config")  # Its weights are packed for one type of device.
        device = ranks.device if is_quantized else torch.device("cpu")
        loaded = LanguageModel.load(name, revision, options.dtype, device, second)
        if ranks.is_main_process and second is None:  # Of compared models, the second has any added tokens.
            verify_token_ids(corpus, loaded)
        loaded.truncate_blocks(reads + writes, ranks.device)
        return loaded

    def open_source(config: Config, stop: Event, spill_directory: Path | None) -> ActivationSource:
        corpus = shared_corpus or _open_training_corpus(data, config.data.revision)
        if model:
            verify_token_ids(corpus, model)
        second = load_model(options.compare, None, corpus, None) if options.compare and not model else None
        loaded = model or load_model(options.name, options.revision, corpus, second)
        if not model and config.train.device == "auto" and torch.backends.mps.is_available():
            move_if_equivalent(loaded, reads + writes, data.context, torch.device("mps"))
        return ModelSource(loaded, corpus, layout, config, ranks, stop, spill_directory)

    model_count = 1 + reads[-1].model
    run_count = count_weights(blocks[: 1 + max(site.layer for site in reads + writes)])
    truncated_count = count_weights(resolver.decoder) - count_weights(blocks) + run_count
    loaded_count = count_weights(module) if model else truncated_count
    commit = shared_corpus.revision if shared_corpus else resolve_revision(data.source, data.revision)
    settings = {"data.revision": commit or data.revision}
    if model:
        settings |= {"model.name": model.name, "model.dtype": str(module.dtype).removeprefix("torch.")}
    model_bytes = loaded_count * (4 if settings.get("model.dtype", options.dtype) == "float32" else 2) * model_count
    return SourceSpec(layout, open_source, model_bytes, run_count * model_count, settings=settings)


def resolve_inputs(
    config: Config,
    ranks: DistributedContext,
    model: LanguageModel | None = None,
    activations: Iterable[Any] | None = None,
) -> SourceSpec:
    """Select the source: `activations` if passed, else the cache at data.source, else the model run on data.source."""
    if activations is not None:
        return _wrap_tensors(activations, config, ranks)
    path = Path(config.data.source).expanduser()
    return _wrap_cache(path, config, ranks) if (path / CACHE_MANIFEST).exists() else _wrap_model(model, config, ranks)
