"""Rank the features of a diff by how much the two models differ where they fire."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..features.encoding import batch_by_length, encode_batch
from ..features.examples import ExampleCollector
from ..features.held_out_text import HeldOutText
from ..features.ids import Feature, FeatureLike
from ..features.inputs import tokenize_prompts
from ..features.record_files import RecordsMetadata
from ..features.records import Records
from ..model.language_model import LanguageModel
from ..model.sites import MODEL_NAMES
from ..progress import ProgressBar, report_wait
from ..stats.controls import POOL_SIZE, sample_control_groups
from .confirmation import DifferenceEffects, measure_difference_effects
from .shifts import ShiftAccumulator, Shifts, compute_divergences

if TYPE_CHECKING:
    from pandas import DataFrame

# A finding's divergence is above both limits. Noise in the weights moves some tokens by several times the mean.
MIN_DIVERGENCE, MIN_DIVERGENCE_MULTIPLE = 0.5, 10.0  # in nats, and times the mean of all tokens
MIN_DOCUMENTS = 10  # With fewer, as in one plain text file, the intervals are over passages.
BATCH_TOKENS = 512  # Both models' logits are in memory.
DESCRIBED_COUNT = 100  # the rows of the table that have tokens and logit effects


@dataclass(frozen=True, repr=False)
class Differences:
    """A diff's features, largest difference first. `records` has their examples in the text that was read."""

    records: Records
    shifts: Shifts

    @cached_property
    def _lower_bounds(self) -> np.ndarray:
        """The lower ends of the intervals of the shift and of the divergence, [2, features]; 0 if unknown."""
        return np.nan_to_num([estimate.value - estimate.error for estimate in self.shifts[:2]]).clip(0)

    @cached_property
    def _is_finding(self) -> np.ndarray:
        shift, divergence = self._lower_bounds
        min_divergence = max(MIN_DIVERGENCE, MIN_DIVERGENCE_MULTIPLE * self.shifts.mean_divergence)
        return (shift > self.shifts.typical_shift) & (divergence > min_divergence)

    @cached_property
    def ranking(self) -> list[Feature]:
        """The features that fire: the findings and then the others, each by the product of shift and divergence."""
        order = np.lexsort((-self._lower_bounds.prod(0), ~self._is_finding))
        columns = order[self.shifts.shift.document_count[order] > 0]
        return [Feature.from_flat_index(self.records.spec, column) for column in columns]

    @property
    def findings(self) -> list[Feature]:
        """The features at which the models differ far more than on other tokens, largest first."""
        return self.ranking[: self._is_finding.sum()]

    @property
    def summary(self) -> str:
        about, count = self.records.about, len(self.findings)
        subject = {0: "No feature stands out", 1: "1 feature stands out"}.get(count, f"{count:,} features stand out")
        return (
            f"{subject} in {about.tokens:,} tokens of {about.text}. The models' activations differ by "
            f"{self.shifts.typical_shift:.1%} of their norm on a typical token, and their predictions by "
            f"{self.shifts.mean_divergence:.3f} nats on average."
        )

    def __repr__(self) -> str:
        return self.summary

    def to_json(self, count: int | None = None) -> dict[str, Any]:
        """Return the figures of all tokens, and the first `count` rows of `table()`."""
        overall = {"typical_shift": self.shifts.typical_shift, "mean_divergence": self.shifts.mean_divergence}
        return self.records.about._asdict() | overall | {"features": self.list_rows(count)}

    def list_rows(self, count: int | None = None) -> list[dict[str, Any]]:
        """Return the first `count` rows of `table()`."""
        features, columns = self.ranking[:count], {"is_finding": self._is_finding, "rate": self.records.get_rates()}
        for name, result in ("shift", self.shifts.shift), ("divergence", self.shifts.divergence):
            columns |= {name: result.value, f"{name}_error": result.error}
        rows = [
            {"layer": layer, "feature": index} | {name: values[index] for name, values in columns.items()}
            for layer, index in features
        ]
        indices = [feature.index for feature in features[:DESCRIBED_COUNT]]
        all_effects = self.records.compute_logit_effects(self.records.spec.feature_layers[0], indices)
        for row, index, by_model in zip(rows, indices, all_effects):
            row["fires_on"] = self.records.get_top_tokens(index)
            for name, effects in zip(MODEL_NAMES, by_model):
                row[f"{name}_promotes"] = [effect.token for effect in effects.promotes[:3]]
        return rows

    def table(self) -> DataFrame:
        """Return one row per feature that fires, largest first, with its `shift`, its `divergence` and their errors."""
        from pandas import DataFrame

        return DataFrame(self.list_rows())

    def _sample_controls(self, feature: Feature) -> list[int]:
        """Sample features that fire about as often as `feature`, and are not findings."""
        log_counts = np.log1p(self.records.count_activations())
        indices = np.array([other.index for other in self.ranking[len(self.findings) :] if other != feature], int)
        nearest = indices[np.argsort(np.abs(log_counts[indices] - log_counts[feature.index]), kind="stable")]
        return [index for (index,) in sample_control_groups([nearest[:POOL_SIZE].tolist()])]

    def confirm(self, feature: FeatureLike, prompts: Any = None) -> DifferenceEffects:
        """Test by intervention whether a feature's difference changes the predictions, against matched controls.

        Args:
            feature: (block, index) or "block/index".
            prompts: Texts, chats or lists of token ids in which it fires. The default is its examples.
        """
        records, parsed = self.records, Feature.parse(self.records.spec, feature)
        if prompts is None:
            indices = {index for slots in records.collected.examples.values() for index in slots.sequence[parsed.index]}
            sequences = [records.collected.sequences[index] for index in sorted(indices - {-1})]
        else:
            sequences = tokenize_prompts(records.model.tokens, prompts)
        with report_wait(f"Testing {parsed}"):
            return measure_difference_effects(
                records.model, records.dictionary, parsed, sequences, self._sample_controls(parsed)
            )


def require_diff(dictionary: Dictionary) -> None:
    if dictionary.spec.kind != "diff":
        raise UserError(f"the dictionary is of the kind {dictionary.spec.kind}; expected diff, which reads two models")


def rank_differences(model: LanguageModel, dictionary: Dictionary, text: HeldOutText, token_count: int) -> Differences:
    """Read about `token_count` tokens of `text` with both models, and rank the features of the diff `dictionary`."""
    require_diff(dictionary)
    if model.is_edited:
        raise UserError("the ranking describes the unmodified models; leave the intervention context first")
    windows = text.sample_windows(min(dictionary.spec.context, model.max_context), token_count)
    if len({document for document, _ in windows}) < MIN_DOCUMENTS:
        windows = [*enumerate(sequence for _, sequence in windows)]
    if len(windows) < 2:
        raise UserError(f"{text.name} has {len(windows)} passages; expected at least 2, for the intervals")
    accumulator, collector = ShiftAccumulator(dictionary), ExampleCollector(dictionary.spec.features)
    batches = [*batch_by_length([len(sequence.ids) for _, sequence in windows], BATCH_TOKENS)]
    for batch in ProgressBar("Comparing the models", batches, unit="batch"):
        documents, sequences = zip(*(windows[index] for index in batch))
        ids = [sequence.ids for sequence in sequences]
        is_token = model.pad_inputs(ids) >= 0
        encoded = encode_batch(model, {"": dictionary}, ids, logits_at=is_token)
        second_logits = model.get_model(1).run_with_cache(ids, logits_at=is_token).logits
        divergences = compute_divergences(encoded.forward.logits, second_logits)
        accumulator.add_batch(encoded, divergences[encoded.keep_mask], documents)
        collector.add_batch(sequences, encoded.to_csr_matrix(), int(encoded.keep_mask.sum()))
    about = RecordsMetadata(dictionary.compute_fingerprint(), text.name, collector.token_count)
    return Differences(Records(model, dictionary, about, collector.get_result()), accumulator.compute_shifts())
