"""The training loop."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import replace
from itertools import product
from threading import Event
from typing import Any

import torch

from ..activations.buffer import ActivationBuffer, BufferState
from ..activations.sources import ActivationSource, Batch
from ..config.schema import Config
from ..dictionary.fvu import RunningFVU
from ..dictionary.module import Dictionary
from ..errors import Interrupted, UserError
from ..mesh import Mesh
from . import validation
from .checkpoints import CheckpointWriter, collect_weights
from .initialization import create_trainers, restore_trainers
from .metrics import MetricsLogger, StepTimer
from .normalization import SAMPLE_TOKENS, ActivationNormalizer
from .replay_check import enable_replays
from .resource_estimate import ResourceEstimate
from .run_writer import RunWriter
from .train_step import DictionaryTrainer, StepOutput
from .warm_start import find_unread_position


class TrainingLoop:
    """Runs the training loop for all dictionaries of a sweep.

    The dictionaries are restored from the latest checkpoint, whose state.json is `state`, or initialized if the run has
    no checkpoint.
    """

    def __init__(
        self,
        config: Config,
        source: ActivationSource,
        writer: RunWriter,
        mesh: Mesh,
        stop: Event,
        state: dict[str, Any],
        estimate: ResourceEstimate,
    ) -> None:
        self.config, self.source, self.writer, self.mesh, self.stop = config, source, writer, mesh, stop
        self.ranks = ranks = mesh.world
        # Without host memory for a copy of the state, training waits for each checkpoint write.
        self.saves_async = not ranks.all_reduce_any(not estimate.can_copy_state(ranks.device))
        self.step, self.metrics_bytes = state.get("step", 0), state.get("metrics_bytes", 0)
        position = BufferState(*state["buffer"]) if state else BufferState(find_unread_position(config, source))
        self.buffer = ActivationBuffer(source, config, mesh, position, self.step)
        if checkpoint := writer.find_latest_checkpoint():
            self.trainers = restore_trainers(config, source.layout, mesh, checkpoint, state)
            if self.step < config.step_count:
                self.buffer.get_current_chunk()  # Rejects changed input tensors before anything is written.
        else:
            self.trainers = create_trainers(config, source.layout, mesh, self.buffer.sample_tokens(SAMPLE_TOKENS))
        for trainer in self.trainers:
            enable_replays(trainer)
        self.scaling = ActivationNormalizer.from_dictionary(self.trainers[0].dictionary)
        self.checkpoints = CheckpointWriter(writer, ranks, self.step, estimate.state_bytes)
        self.timers = [StepTimer(ranks.device) for _ in self.trainers]
        self.checked_repeats = False

    def run_training(self) -> dict[str, Any]:
        """Train to the last step, save the dictionaries and return the summary."""
        train, is_main = self.config.train, self.ranks.is_main_process
        # If dictionary.target_l0 is empty, the target was measured on dictionary.start.
        target_l0 = self.config.dictionary.target_l0 or [self.trainers[0].target_l0]
        self.writer.write_settings(self.config.override({"dictionary.target_l0": target_l0}))
        log = MetricsLogger(self.writer.metrics_file, self.config, is_main, self.step, self.metrics_bytes)
        with log, closing(self.checkpoints):
            while self.step < self.config.step_count:
                batch = self._read_batch(log)
                self.step += 1
                results = []
                for trainer, timer in zip(self.trainers, self.timers):
                    with timer.measure_step():
                        results.append(trainer.step(batch, self.step))
                log.progress_bar.update()
                if self.step == self.config.step_count or self.step % train.log_every == 0:
                    log.write_rows([self._build_row(*args, batch) for args in zip(self.trainers, self.timers, results)])
            return self._finish_run(log)

    def _handle_events(self, log: MetricsLogger) -> None:
        """Decide on all ranks, with one all-reduce, whether to stop, to start a checkpoint or to complete one."""
        train = self.config.train
        is_due = self.checkpoints.is_due(train.checkpoint_minutes)
        flags = torch.tensor([self.stop.is_set(), is_due, self.checkpoints.is_writing], dtype=torch.int64)
        stopping, due, writing = self.ranks.all_reduce_sum(flags).tolist()
        if stopping:
            raise Interrupted
        if not writing:
            self.checkpoints.finish_write()
        if (due and not writing) or (train.checkpoint_every and self.step % train.checkpoint_every == 0):
            self._begin_checkpoint(log, copy=self.saves_async)
            if not self.saves_async:
                self.checkpoints.finish_write()

    def _read_batch(self, log: MetricsLogger) -> Batch:
        """Return the next normalized batch.

        The state is consistent between steps, so a signal or a failed read saves a checkpoint before the run stops.
        """
        try:
            self._handle_events(log)
            batch = self.scaling.normalize_batch(next(self.buffer))
        except (Interrupted, UserError, OSError):
            self.buffer.close()
            self._begin_checkpoint(log, copy=False)
            self.checkpoints.finish_write()
            log.log_warning(f"Saved at step {self.checkpoints.saved_step}. The same command continues the run.")
            raise
        if (epoch := self.source.epoch_tokens) and not self.checked_repeats:
            self.checked_repeats = True
            if (passes := self.config.train.tokens / self.config.reuse / epoch) > 1:
                log.log_warning(
                    f"The corpus has about {epoch:,} training tokens, so this run repeats it {passes:.1f} times."
                )
        return batch

    def _make_divergence_error(self, trainer: DictionaryTrainer) -> UserError:
        self.checkpoints.finish_write()
        return UserError(
            f"the loss of {trainer.name} is not finite at step {self.step}; the last good checkpoint is step "
            f"{self.checkpoints.saved_step}. Lower train.learning_rate"
        )

    def _build_row(
        self, trainer: DictionaryTrainer, timer: StepTimer, result: StepOutput, batch: Batch
    ) -> dict[str, Any]:
        """Return one row of metrics.jsonl. Raise UserError if the FVU is not finite."""
        fvu = self.mesh.average_sites(RunningFVU().add_batch(batch.targets, result.residual).fvu_by_site)
        if not math.isfinite(fvu):
            raise self._make_divergence_error(trainer)
        local_counts = torch.tensor([trainer.reviver.is_dead.sum().item(), result.candidate_count])
        dead_count, candidate_count = self.ranks.all_reduce_sum(local_counts).tolist()
        batch_size = self.config.batch_size
        return {
            "dictionary": trainer.name,
            "step": self.step,
            "tokens": self.step * batch_size,
            "l0": float(result.l0),
            "fvu": fvu,
            "step_seconds": timer.pop_mean_seconds(),
            "silent": dead_count / (trainer.dictionary.spec.group_count * trainer.dictionary.spec.features),
            "candidates": candidate_count / batch_size,
            "sinks_dropped": self.buffer.sink_count,
            "outliers": self.buffer.outlier_count,
            **{name: self.mesh.average_sites(value.flatten()) for name, value in trainer.replicated_state.items()},
        }

    def _record_position(self, dictionary: Dictionary) -> None:
        """Store the corpus position in the spec, so that a warm start from `dictionary` continues with unread text."""
        if corpora := self.source.layout.corpora:
            corpus = corpora[-1].with_position(self.source.position_key, self.buffer.unread_position)
            dictionary.spec = replace(dictionary.spec, corpora=(*dictionary.spec.corpora[:-1], corpus))

    def _begin_checkpoint(self, log: MetricsLogger, copy: bool) -> None:
        if self.step == self.checkpoints.started_step:
            return
        self.checkpoints.finish_write()
        for trainer in self.trainers:
            self._record_position(trainer.dictionary)
            tensors = [*trainer.dictionary.parameters(), *trainer.state.values(), *trainer.pooled_state.values()]
            if self.ranks.all_reduce_any(not all(tensor.sum().isfinite() for tensor in tensors)):
                raise self._make_divergence_error(trainer)
        state = {
            "step": self.step,
            "steps": self.config.step_count,
            "warm_from": self.trainers[0].optimizer.warmup_start,
            "buffer": self.buffer.position,
            "history": self.source.state_dict(),
            "metrics_bytes": log.sync_file(),
        }
        self.checkpoints.start_write(self.trainers, state, copy)

    def _finish_run(self, log: MetricsLogger) -> dict[str, Any]:
        train = self.config.train
        if outliers := self.buffer.outlier_count:
            log.log_warning(f"{outliers:,} tokens far larger than the rest were left out as outliers.")
        self.buffer.close()
        self._begin_checkpoint(log, copy=False)
        self.checkpoints.finish_write()  # First, so that a failure in validation loses no step.
        held_out = self.source.read_validation_chunks(train.eval_tokens)
        summary = validation.compute_validation_metrics(self.trainers, held_out, self.scaling, self.config.batch_size)
        for metrics, corpus in product(summary.values(), self.source.layout.corpora):
            metrics["text"] = corpus.strip_source_path().data.source
        usable = {}
        for trainer in self.trainers:
            fvu = summary.get(trainer.name, {}).get("fvu_without_outliers")
            if reason := validation.get_divergence_reason(trainer, self.writer.metrics_file, fvu):
                summary.setdefault(trainer.name, {})["ruined"] = reason
            else:
                usable[trainer.name] = trainer.dictionary.spec, collect_weights(trainer)
        self.writer.write_results(usable, summary, self.source.state_dict())
        return summary
