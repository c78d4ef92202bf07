"""The entry points for training, estimating a run's resources, and caching activations."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..activations.cache import write_cache
from ..activations.model_source import ModelSource
from ..activations.sources import ActivationSource
from ..allocator import keep_freed_memory
from ..config.parser import ConfigSource
from ..config.schema import Config
from ..dictionary.serialization import read_spec
from ..distributed import DistributedContext, resolve_device_type, start_ranks
from ..errors import STOP_SIGNALS, Interrupted, UserError
from ..mesh import open_mesh
from ..model.hook_points import migrate_format_1_site
from ..model.language_model import LanguageModel
from ..storage.files import require_space
from ..storage.outputs import create_output_directory
from ..text.shards import InvalidRowError
from . import checkpoints
from .config_resolution import choose_batch_size, load_config, resolve_config
from .inputs import resolve_inputs
from .migrations import upgrade_state
from .resource_estimate import ResourceEstimate, estimate_resources
from .run_writer import RunWriter
from .trainer import TrainingLoop
from .warm_start import check_warm_start, find_unread_position


@contextmanager
def _stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on any of STOP_SIGNALS, except an ignored SIGHUP, as under nohup. Repeated signals have no effect."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [sig for sig in STOP_SIGNALS if sig != signal.SIGHUP or signal.getsignal(sig) != signal.SIG_IGN]
    previous_handlers = {sig: signal.signal(sig, lambda *_: stop.set()) for sig in signals if is_main_thread}
    try:
        yield
    except Interrupted:
        raise Interrupted("Stopped by a signal.") from None
    finally:
        for sig, handler in previous_handlers.items():
            signal.signal(sig, handler)


def train(
    config: Config | Mapping[str, Any] | str | Path,
    out: str | Path,
    *,
    model: Any = None,
    tokenizer: Any = None,
    activations: Iterable[Any] | None = None,
) -> dict[str, Any]:
    """Train the dictionaries of `config`, or resume the run in `out`.

    Args:
        config: A config, a mapping of settings, or the path of a YAML file.
        out: The run directory. The trained dictionaries are saved in out/dictionaries.
        model: A Hugging Face model or a `LanguageModel` in memory, used instead of model.name.
        tokenizer: The tokenizer of a Hugging Face `model`.
        activations: An iterable of [tokens, layers, d_model] tensors, or of (inputs, targets) pairs, used instead of
            both the model and the text.

    Returns:
        The held-out metrics of each dictionary, by name.
    """
    config = load_config(config)
    keep_freed_memory()
    if model is not None and not isinstance(model, LanguageModel):
        model = LanguageModel(model, tokenizer)
    with start_ranks(config.train.device) as ranks:
        writer = RunWriter(Path(out).expanduser(), ranks)
        with writer.acquire_lock(config) as config:
            summary = _run_training(config, writer, ranks, model, activations)
    writer.raise_if_diverged(summary)
    return summary


def _run_training(
    config: Config,
    writer: RunWriter,
    ranks: DistributedContext,
    model: LanguageModel | None,
    activations: Iterable[Any] | None,
) -> dict[str, Any]:
    stop = threading.Event()
    with ranks.synchronize_errors():
        inputs = resolve_inputs(config, ranks, model, activations)
        config = resolve_config(config, inputs, ranks.device, ranks.world_size)
    config = min(ranks.all_gather_object(config), key=lambda config: config.buffer_tokens)  # The GPUs may differ.
    with ExitStack() as resources:
        with ranks.synchronize_errors():
            requirements = estimate_resources(config, inputs, ranks.device, ranks.world_size)
            if not writer.manifest.finished:
                requirements.check_capacity(ranks.device, writer.path, resuming=writer.checkpoints.exists())
            source = resources.enter_context(closing(inputs.open_source(config, stop, writer.path)))
            state = _resume_source(writer, source)
            if config.dictionary.start and not state and not writer.manifest.finished:
                check_warm_start(config, requirements.dictionaries[0].spec, source.layout)
        if writer.manifest.finished:
            return writer.read_summary()
        resources.enter_context(_stop_on_signals(stop))
        mesh = resources.enter_context(open_mesh(ranks, requirements.plan.partition))
        try:
            return TrainingLoop(config, source, writer, mesh, stop, state, requirements).run_training()
        except InvalidRowError as error:
            with ranks.synchronize_errors():
                if ranks.is_main_process:
                    checkpoints.record_invalid_shard(writer, error.shard_index)
            raise


def _resume_source(writer: RunWriter, source: ActivationSource) -> dict[str, Any]:
    """Verify that the model and the data match the run's, and resume `source`.

    Returns:
        The state of the latest checkpoint, or an empty dict if there is no checkpoint.
    """
    manifest, checkpoint = writer.manifest, writer.find_latest_checkpoint()
    if not checkpoint and not manifest.finished and writer.dictionaries.exists():
        raise UserError(f"{writer.path} has no checkpoint to go on from; use --dictionary.start and another --out")
    for spec_file in (checkpoint or writer.dictionaries).glob("*/config.json"):
        for saved_model, current_model in zip(read_spec(spec_file.parent).models, source.layout.models):
            saved_model.verify_same_model(current_model)
            if saved_model.is_format_1 and isinstance(source, ModelSource):
                _verify_same_sites(source)
    state = upgrade_state(checkpoints.read_state(checkpoint), source.state_dict()) if checkpoint else {}
    if history := (manifest.history if manifest.finished else None) or state.get("history"):
        source.load_state_dict(history, manifest.finished)
    return state


def _verify_same_sites(source: ModelSource) -> None:
    for site in source.layout.reads + source.layout.writes:
        if (legacy_site := migrate_format_1_site(source.model.get_model(site.model).resolver, site)) != site:
            raise UserError(
                f"this run used format version 1, which misread {site} of {source.model.name} as {legacy_site.hook}. "
                "Its dictionaries still load; to continue on the correct site, use --dictionary.start and another --out"
            )


def estimate_run(config: ConfigSource, world_size: int) -> ResourceEstimate:
    """Estimate the resources of a run on `world_size` ranks, without loading the model's weights."""
    config = load_config(config)
    ranks = DistributedContext(device=torch.device(resolve_device_type(config.train.device)))
    inputs = resolve_inputs(config, ranks)
    config = resolve_config(config, inputs, ranks.device, world_size)
    return estimate_resources(config, inputs, ranks.device, world_size)


def cache_activations(config: ConfigSource, out: str | Path) -> None:
    """Save the activations that `config` would train on, for use as data.source. An incomplete cache is resumed."""
    config, stop = load_config(config), threading.Event()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, expected 1; write a cache without torchrun")
    with start_ranks(config.train.device) as ranks, create_output_directory(out, is_resumable=True) as directory:
        inputs = resolve_inputs(config, ranks)
        batch_size = config.train.batch_size or choose_batch_size(config, ranks.device)
        config = config.override({**inputs.settings, "train.batch_size": batch_size})
        token_count = config.source_batch_count * config.batch_size + config.train.eval_tokens
        written_bytes = sum(path.stat().st_size for path in directory.iterdir())
        required_bytes = token_count * inputs.layout.token_bytes - written_bytes
        require_space(Path(out), required_bytes, "this cache needs", "lower train.tokens")
        with closing(inputs.open_source(config, stop, directory)) as source:
            write_cache(source, config, directory, find_unread_position(config, source))
