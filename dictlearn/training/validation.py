"""Validation at the end of a run: metrics on held-out tokens, and divergence detection."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ..activations.buffer import ShardedActivationChunk
from ..activations.sources import ActivationChunk, Batch
from ..dictionary.dead_fraction import compute_dead_fraction
from ..dictionary.fvu import RunningFVU
from ..progress import ProgressBar
from .normalization import ActivationNormalizer
from .train_step import DictionaryTrainer

MAX_FVU_RATIO = 3.0  # The final smoothed FVU divided by its minimum.
DIVERGED_FVU = 1.0  # The FVU of predicting the mean.
MIN_VALIDATION_TOKENS = 10  # The variance of n tokens is too low by 1/n, which inflates the FVU.
MEDIAN_WINDOW = 5
NEGLIGIBLE_FVU = 0.02  # An increase that ends below this FVU is noise around a near-perfect fit.


class ValidationAccumulator:
    """Accumulates one dictionary's errors and activation counts on held-out tokens."""

    def __init__(self, trainer: DictionaryTrainer) -> None:
        self.trainer = trainer
        self.all_tokens, self.without_outliers = RunningFVU(), RunningFVU()
        self.activation_counts = torch.zeros_like(trainer.dictionary.b_enc, dtype=torch.float64)

    def add_batch(self, batch: Batch, is_outliers: bool) -> None:
        result = self.trainer.forward(batch)
        self.all_tokens.add_batch(batch.targets, result.residual)
        if not is_outliers:
            self.without_outliers.add_batch(batch.targets, result.residual)
        self.activation_counts += result.activation_counts

    def compute_metrics(self) -> dict[str, Any]:
        spec, mesh, token_count = self.trainer.dictionary.spec, self.trainer.mesh, self.all_tokens.token_count
        counts = torch.stack([self.activation_counts.sum(), (self.activation_counts == 0).double().sum()])
        active_count, dead_count = mesh.world.all_reduce_sum(counts).tolist()
        inlier_error_fractions = (self.without_outliers.error / self.all_tokens.error).nan_to_num(1.0)
        return {
            "tokens": token_count,
            "fvu": mesh.average_sites(self.all_tokens.fvu_by_site),
            "l0": active_count / token_count,
            "target_l0": self.trainer.target_l0,
            "dead": compute_dead_fraction(dead_count, spec.group_count * spec.features, active_count),
            "outliers": token_count - self.without_outliers.token_count,
            "outlier_error_share": 1 - mesh.average_sites(inlier_error_fractions),
            "fvu_without_outliers": mesh.average_sites(self.without_outliers.fvu_by_site),
        }


def compute_validation_metrics(
    trainers: list[DictionaryTrainer],
    held_out: Iterator[ActivationChunk],
    scaling: ActivationNormalizer,
    batch_size: int,
) -> dict[str, Any]:
    """Return each dictionary's metrics by name, computed over every held-out token as in `dictlearn eval`.

    The result is empty if fewer than MIN_VALIDATION_TOKENS tokens are not outliers.
    """
    accumulators = [ValidationAccumulator(trainer) for trainer in trainers]
    with ProgressBar("Validating", unit="token", unit_scale=True) as progress_bar:
        for chunk in held_out:
            sharded = ShardedActivationChunk(chunk, trainers[0].mesh)
            for tokens, is_outliers in (sharded.usable_indices, False), (sharded.outlier_indices, True):
                for batch in map(scaling.normalize_batch, sharded.read_batches(tokens, batch_size)):
                    for accumulator in accumulators:
                        accumulator.add_batch(batch, is_outliers)
                    progress_bar.update(batch.inputs.shape[1])
            del chunk, sharded  # Free this chunk before the next one is allocated.
    return {
        accumulator.trainer.name: accumulator.compute_metrics()
        for accumulator in accumulators
        if accumulator.without_outliers.token_count >= MIN_VALIDATION_TOKENS
    }


def get_divergence_reason(trainer: DictionaryTrainer, metrics_file: Path, held_out_fvu: float | None) -> str | None:
    """Return the result of `detect_divergence` on every rank. The main rank computes it, because it wrote
    `metrics_file`.
    """
    reason = None
    if trainer.mesh.world.is_main_process:
        with metrics_file.open() as file:
            curve = [row["fvu"] for row in map(json.loads, file) if row["dictionary"] == trainer.name]
        reason = detect_divergence(curve, held_out_fvu, steered=trainer.config.sparsity.control == "target")
    return trainer.mesh.world.all_gather_object(reason)[0]


def detect_divergence(curve: list[float], held_out_fvu: float | None, steered: bool) -> str | None:
    """Return the reason why a dictionary has diverged, or None if it has not.

    Args:
        curve: The training FVU at each logged step.
        held_out_fvu: If None, the median of the last MEDIAN_WINDOW values of `curve` is used.
        steered: Whether L0 is controlled to a target. If not, an increasing FVU is not treated as divergence.
    """
    final_fvu = median(curve[-MEDIAN_WINDOW:] or [0.0]) if held_out_fvu is None else held_out_fvu
    if not final_fvu < DIVERGED_FVU:
        return f"its FVU is {final_fvu:.3g}, no better than predicting the mean"
    tail = curve[len(curve) // 10 :]
    smoothed = [median(tail[end - MEDIAN_WINDOW : end]) for end in range(MEDIAN_WINDOW, len(tail) + 1)]
    if steered and smoothed and smoothed[-1] > max(MAX_FVU_RATIO * min(smoothed), NEGLIGIBLE_FVU):
        return f"its FVU rose from {min(smoothed):.3g} to {smoothed[-1]:.3g}"
    return None
