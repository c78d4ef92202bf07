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
from ..stats.intervals import Estimate
from .confirmation import DifferenceEffects, measure_difference_effects
from .shifts import ShiftAccumulator, Shifts

if TYPE_CHECKING:
    from pandas import DataFrame

MIN_TYPICAL_MULTIPLE = 3.0  # A finding's whole interval is above this multiple of the typical token's difference.
DESCRIBED_COUNT = 100  # the rows of the table that have tokens and logit effects


@dataclass(frozen=True, repr=False)
class Differences:
    """A diff's features, largest difference first. `records` has their examples in the text that was read."""

    records: Records
    shifts: Shifts

    @cached_property
    def _lower_bounds(self) -> np.ndarray:
        return np.nan_to_num(self.shifts.by_feature.value - self.shifts.by_feature.error, nan=-np.inf)

    @cached_property
    def ranking(self) -> list[Feature]:
        """The features that fire, by the lower end of their difference's interval."""
        order = np.argsort(-self._lower_bounds, kind="stable")
        columns = order[self.shifts.by_feature.document_count[order] > 0]
        return [Feature.from_flat_index(self.records.spec, column) for column in columns]

    @property
    def findings(self) -> list[Feature]:
        """The features at which the models differ far more than on a typical token, largest first."""
        return self.ranking[: (self._lower_bounds > MIN_TYPICAL_MULTIPLE * self.shifts.typical).sum()]

    def get_difference(self, feature: Feature) -> Estimate:
        result = self.shifts.by_feature
        return Estimate(float(result.value[feature.index]), float(result.error[feature.index]))

    @property
    def summary(self) -> str:
        about, count = self.records.about, len(self.findings)
        subject = {0: "No feature stands out", 1: "1 feature stands out"}.get(count, f"{count:,} features stand out")
        largest = f", and by {self.get_difference(self.ranking[0]):.0%} where {self.ranking[0]} fires" if count else ""
        return (
            f"{subject} in {about.tokens:,} tokens of {about.text}. The models' activations differ by "
            f"{self.shifts.typical:.1%} of their norm on a typical token{largest}."
        )

    def __repr__(self) -> str:
        return self.summary

    def list_rows(self, count: int | None = None) -> list[dict[str, Any]]:
        """Return the first `count` rows of `table()`."""
        features, finding_count, result = self.ranking[:count], len(self.findings), self.shifts.by_feature
        errors, rates = result.error, self.records.get_rates()
        rows = [
            {"layer": layer, "feature": index, "difference": result.value[index], "error": errors[index]}
            | {"is_finding": rank < finding_count, "rate": rates[index]}
            for rank, (layer, index) in enumerate(features)
        ]
        indices = [feature.index for feature in features[:DESCRIBED_COUNT]]
        all_effects = self.records.compute_logit_effects(self.records.spec.feature_layers[0], indices)
        for row, index, by_model in zip(rows, indices, all_effects):
            row["fires_on"] = self.records.get_top_tokens(index)
            for name, effects in zip(MODEL_NAMES, by_model):
                row[f"{name}_promotes"] = [effect.token for effect in effects.promotes[:3]]
        return rows

    def table(self) -> DataFrame:
        """Return one row per feature that fires, largest first, with its `difference` and that interval's `error`."""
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
    accumulator, collector = ShiftAccumulator(dictionary), ExampleCollector(dictionary.spec.features)
    batches = [*batch_by_length([len(sequence.ids) for _, sequence in windows])]
    for batch in ProgressBar("Comparing the models", batches, unit="batch"):
        documents, sequences = zip(*(windows[index] for index in batch))
        encoded = encode_batch(model, {"": dictionary}, [sequence.ids for sequence in sequences])
        accumulator.add_batch(encoded, documents)
        collector.add_batch(sequences, encoded.to_csr_matrix(), int(encoded.keep_mask.sum()))
    if (document_count := len({document for document, _ in windows})) < 2:
        raise UserError(f"{document_count} documents were read from {text.name}; the intervals need at least 2")
    about = RecordsMetadata(dictionary.compute_fingerprint(), text.name, collector.token_count)
    return Differences(Records(model, dictionary, about, collector.get_result()), accumulator.compute_shifts())
