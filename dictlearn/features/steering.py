"""Measure the effect of steering one feature, and the loss of fluency, at several strengths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dictionary.module import Dictionary
from ..model.language_model import LanguageModel
from ..stats.intervals import Estimate
from ..tables import format_table
from .encoding import encode_batch
from .ids import Feature

if TYPE_CHECKING:
    from pandas import DataFrame


class Continuation(NamedTuple):
    """One steered sample, as the unedited model reads it."""

    text: str
    activation: float  # the feature's highest activation on it
    loss: float  # the mean negative log-likelihood of its tokens
    repetition: float  # the fraction of its pairs of adjacent tokens that occur earlier in it


def score_continuation(
    model: LanguageModel,
    dictionary: Dictionary,
    feature: Feature,
    model_index: int,
    prompt_ids: Sequence[int],
    ids: list[int],
) -> Continuation:
    """Read the generated tokens `ids` after `prompt_ids`. No intervention of the sweep may be active."""
    positions = torch.arange(len(prompt_ids) + len(ids))
    predicts_next: Tensor = (positions >= len(prompt_ids) - 1) & (positions < len(positions) - 1)
    sequences = [[*prompt_ids, *ids]]
    matrix = encode_batch(model, {"": dictionary}, sequences).to_csr_matrix()
    acts = matrix[len(prompt_ids) :, [feature.to_flat_index(dictionary.spec)]]
    logits = model.get_model(model_index).run_with_cache(sequences, logits_at=predicts_next[None]).logits
    loss = torch.nn.functional.cross_entropy(logits.cpu(), torch.tensor(ids))
    pairs = [*pairwise(ids)]
    repetition = 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
    return Continuation(model.tokens.decode(ids, continuing=True).text, float(acts.max()), float(loss), repetition)


@dataclass(frozen=True, repr=False)
class SteeringSweep:
    """Samples of the model with `feature` steered. `samples` is keyed by strength, in units of `peak`."""

    feature: Feature
    peak: float
    samples: dict[float, list[Continuation]]

    def _summarize_samples(self, strength: float) -> dict[str, Estimate]:
        _, activations, losses, repetitions = map(np.array, zip(*self.samples[strength]))
        metrics = {"effect": activations / self.peak, "loss": losses, "repetition": repetitions}
        return {name: Estimate.from_samples(values, np.arange(len(values))) for name, values in metrics.items()}

    def table(self) -> DataFrame:
        """Return one row per strength, with the effect, the loss and the repetition, their errors, and one sample."""
        from pandas import DataFrame

        rows = []
        for strength, samples in self.samples.items():
            row = {"strength": strength, "amount": strength * self.peak}
            for name, (value, error) in self._summarize_samples(strength).items():
                row |= {name: value, f"{name}_error": error}
            rows.append(row | {"text": samples[0].text})
        return DataFrame(rows)

    def __repr__(self) -> str:
        rows = [
            {"strength": f"{strength:g}"}
            | {name: f"{estimate:.2f}" for name, estimate in self._summarize_samples(strength).items()}
            | {"text": samples[0].text[:60]}
            for strength, samples in self.samples.items()
        ]
        return f"Steering {self.feature}, in units of its peak of {self.peak:.3g}:\n{format_table(rows)}"
