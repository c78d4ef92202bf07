"""Saving and restoring the training state. A background thread writes the files while training continues.

Checkpoints use safetensors instead of torch.distributed.checkpoint, whose metadata is a pickle.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from ..dictionary.serialization import SHARDED_NAMES, write_weights
from ..distributed import DistributedContext
from ..progress import BACKGROUND_THREAD_PREFIX, report_wait
from ..storage.files import get_temporary_path, read_json, sync_tree, write_json
from ..storage.run_directory import RunDirectory
from ..storage.run_manifest import RUN_FORMAT_VERSION
from ..storage.shards import ShardContents, ShardedTensorReader, write_shard
from .migrations import read_full_moments
from .optimizer import ENCODER_NORMS_KEY
from .resharding import Resharder, complete_exchanges
from .run_writer import commit_collectively
from .train_step import DictionaryTrainer

MIN_INTERVAL_SECONDS = 60
INTERVAL_PER_COST = 60  # Keeps checkpointing under 2% of the run time.
ASSUMED_BYTES_PER_SECOND = 5e8  # Used until a checkpoint has been timed.


def read_state(checkpoint: Path) -> dict[str, Any]:
    return read_json(checkpoint / "state.json", RUN_FORMAT_VERSION)


def record_invalid_shard(run: RunDirectory, shard_index: int) -> None:
    """Record in the latest checkpoint that this shard has an invalid row, so that the user may edit the shard."""
    if checkpoint := run.find_latest_checkpoint():
        state = read_state(checkpoint)
        if "invalid_shards" in state.get("history", ()):
            state["history"]["invalid_shards"].append(shard_index)
            write_json(checkpoint / "state.json", state)


def restore_checkpoint(checkpoint: Path, trainer: DictionaryTrainer) -> None:
    """Load this rank's weights and optimizer state from `checkpoint` into `trainer`, in place."""
    directory, dictionary, shard = checkpoint / trainer.name, trainer.dictionary, trainer.dictionary.shard
    dictionary.read_shard(directory)
    reader = ShardedTensorReader(directory, "optimizer", trainer.sharded_keys, dictionary.spec.features)
    if ENCODER_NORMS_KEY in reader.files[0].entries:
        reader.read_into(trainer.state, shard.features, shard.select_rows)
    else:
        read_full_moments(reader, trainer)
    if trainer.optimizer.pool:
        trainer.optimizer.pool.read_moments(reader)
    if shard.remote_groups:  # The saved norms cover all matrices.
        trainer.optimizer.decoder_norms.copy_(shard.decoder.compute_norms(dictionary.w_dec))


def collect_weights(trainer: DictionaryTrainer) -> ShardContents:
    """Return the contents of this rank's weights file. This is a collective."""
    resharder = Resharder(trainer.dictionary.shard, trainer.mesh.layer_axis)
    return resharder.collect_contents(trainer.dictionary.state_dict(), SHARDED_NAMES)


def _collect_state(trainer: DictionaryTrainer) -> ShardContents:
    shard, layer_axis = trainer.dictionary.shard, trainer.mesh.layer_axis
    state = trainer.state | {"norms": shard.start_norm_sum(trainer.optimizer.decoder_norms, layer_axis)()}
    return Resharder(shard, layer_axis).collect_contents(state, trainer.sharded_keys, trainer.pooled_state)


class CheckpointWriter:
    """Writes one checkpoint at a time. Every rank must call `start_write` and `finish_write` at the same steps."""

    def __init__(self, run: RunDirectory, ranks: DistributedContext, step: int, state_bytes: float) -> None:
        self.run, self.ranks = run, ranks
        self.cost_seconds = state_bytes / ASSUMED_BYTES_PER_SECOND  # Training time lost to the latest checkpoint.
        self.started_step = self.saved_step = step  # Steps of the latest started and the latest completed checkpoint.
        self.start_time = time.monotonic()
        self._executor = ThreadPoolExecutor(1, BACKGROUND_THREAD_PREFIX)
        self._background_write: Future | None = None
        self._finish_files: Callable[[], float] | None = None

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing."""
        return self._background_write is not None and not self._background_write.done()

    def is_due(self, interval_minutes: float | None) -> bool:
        """Return whether the interval has elapsed. The default interval grows with the cost of a checkpoint."""
        default_seconds = max(MIN_INTERVAL_SECONDS, INTERVAL_PER_COST * self.cost_seconds)
        return time.monotonic() - self.start_time > (60 * interval_minutes if interval_minutes else default_seconds)

    @property
    def _path(self) -> Path:
        return self.run.get_checkpoint_path(self.started_step)

    def start_write(self, trainers: list[DictionaryTrainer], state: dict[str, Any], copy: bool) -> None:
        """Start writing a checkpoint, after completing the previous one.

        Args:
            state: The contents of state.json.
            copy: Whether to copy the tensors to host memory, and write them in the background. If False,
                `finish_write` writes them, and they must not change until then.
        """
        self.finish_write()
        self.started_step, self.start_time = state["step"], time.monotonic()
        directory = get_temporary_path(self._path)

        files = [collect(trainer) for trainer in trainers for collect in (collect_weights, _collect_state)]
        files = [contents.copy_to_host() for contents in files] if copy else files

        def write_files() -> float:
            """Return the CPU seconds that a background write takes from a run on a CPU, or 0 without `copy`."""
            start_time = time.thread_time()
            with complete_exchanges(files):
                for trainer, weights, optimizer in zip(trainers, files[0::2], files[1::2]):
                    write_weights(directory / trainer.name, trainer.dictionary.spec, weights)
                    write_shard(directory / trainer.name, "optimizer", optimizer)
            if self.ranks.is_main_process:
                write_json(directory / "state.json", {"format_version": RUN_FORMAT_VERSION, **state})
            sync_tree(directory)
            return (time.thread_time() - start_time) * copy

        self._background_write = self._executor.submit(write_files) if copy else None
        self._finish_files = self._background_write.result if self._background_write else cache(write_files)
        self.cost_seconds = time.monotonic() - self.start_time

    def finish_write(self) -> None:
        """Wait for the pending write, if any, then commit its checkpoint and delete the older ones."""
        if self._finish_files is None:
            return
        finish_files, self._finish_files = self._finish_files, None
        start_time = time.monotonic()
        with report_wait(f"Writing the checkpoint of step {self.started_step}"):
            commit_collectively(self._path, self.ranks, finish_files)
        self.cost_seconds += time.monotonic() - start_time + finish_files()
        self.saved_step = self.started_step
        if self.ranks.is_main_process:
            for old_path in set(self.run.list_checkpoints()) - {self._path}:
                self._executor.submit(shutil.rmtree, old_path.replace(get_temporary_path(old_path)))

    def close(self) -> None:
        self._executor.shutdown()
