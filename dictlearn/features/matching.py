"""Match the features of two dictionaries of the same model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence
from ..progress import ProgressBar
from ..stats.correlation import Moments
from .encoding import encode_batch
from .ids import Feature
from .weights import TopKResult, find_nearest_decoders, merge_top_scores

if TYPE_CHECKING:
    from pandas import DataFrame

CANDIDATE_COUNT = 8  # nearest decoders per feature, which are then ranked by activation correlation


class Matches(NamedTuple):
    """The best match in the target dictionary of each source feature that shares an output site with it."""

    features: list[Feature]
    matches: list[Feature]
    cosine: np.ndarray  # between the decoders, at the first site that both write
    correlation: np.ndarray  # between the activations; NaN if either feature was never active
    mutual: np.ndarray  # whether the feature is also its match's best match

    def table(self) -> DataFrame:
        """Return one row per source feature, with its match, cosine, correlation and mutual flag."""
        from pandas import DataFrame

        pairs = [(*feature, *match) for feature, match in zip(self.features, self.matches)]
        table = DataFrame(pairs, columns=["layer", "feature", "match_layer", "match_feature"])
        return table.assign(cosine=self.cosine, correlation=self.correlation, mutual=self.mutual)


def _find_nearest_decoders(source: Dictionary, target: Dictionary) -> TopKResult:
    """Find the `target` features whose decoders have the highest cosine with each `source` feature's decoder.

    Returns:
        Cosines and flat `target` indices, [layers·features, CANDIDATE_COUNT]. Candidates come from every layer that
            writes a site in common with the source layer. A missing candidate has cosine −∞.
    """
    parts = []
    for group, span in enumerate(ProgressBar("Comparing decoders", source.spec.decoder.spans, unit="layer")):
        connections_by_slot: dict[int, list[tuple[int, int]]] = {span[0]: []}
        for target_group, target_span in enumerate(target.spec.decoder.spans):
            target_slots = {target.spec.writes[slot]: slot for slot in target_span}
            if (slot := next((slot for slot in span if source.spec.writes[slot] in target_slots), None)) is not None:
                connections_by_slot.setdefault(slot, []).append((target_group, target_slots[source.spec.writes[slot]]))
        results = [
            find_nearest_decoders(source.get_decoder_vectors(group, slot), target, connections, CANDIDATE_COUNT)
            for slot, connections in connections_by_slot.items()
        ]
        parts.append(merge_top_scores(results, CANDIDATE_COUNT))
    return TopKResult(*map(np.concatenate, zip(*parts)))


def _compute_correlations(matrices: Iterable[sparse.csr_array], left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of columns `left[i]` and `right[i]` over batches of [tokens, columns]."""
    token_count = 0
    sums = squares = products = np.zeros(())
    for matrix in matrices:
        by_column = matrix.astype(np.float64).tocsc()
        token_count += matrix.shape[0]
        sums, squares = sums + by_column.sum(0), squares + by_column.power(2).sum(0)
        products = products + (by_column[:, left] * by_column[:, right]).sum(0)
    moments = Moments(sums / token_count, squares / token_count)
    return moments.select(left).correlate(moments.select(right), products / token_count)


def _select_candidates(nearest: TopKResult, correlation: np.ndarray) -> np.ndarray:
    """Return the index of each row's most correlated candidate, [rows]; 0, the nearest decoder, if all are NaN."""
    return np.where(np.isfinite(nearest.values), np.nan_to_num(correlation, nan=-2), -3).argmax(1)


def match_features(
    model: LanguageModel, source: Dictionary, target: Dictionary, batches: Iterable[list[TokenizedSequence]]
) -> Matches:
    """Match each `source` feature to the most correlated of the `target` features with the nearest decoders."""
    if not set(source.spec.writes) & set(target.spec.writes):
        raise UserError("the dictionaries write no site in common, so their decoders cannot be compared")
    forward, backward = _find_nearest_decoders(source, target), _find_nearest_decoders(target, source)
    source_count, target_count = len(forward.indices), len(backward.indices)

    def encode_batches() -> Iterator[sparse.csr_array]:
        for batch in ProgressBar("Correlating activations", batches, unit="batch"):
            encoded = encode_batch(model, {"source": source, "target": target}, [sequence.ids for sequence in batch])
            yield encoded.to_csr_matrix()[encoded.keep_mask]

    left = np.repeat(np.arange(source_count + target_count), CANDIDATE_COUNT)
    right = np.concatenate([forward.indices + source_count, backward.indices]).ravel()
    correlation = _compute_correlations(encode_batches(), left, right).reshape(-1, CANDIDATE_COUNT)
    rows = np.flatnonzero(np.isfinite(forward.values[:, 0]))
    best = _select_candidates(forward, correlation[:source_count])[rows]
    matched = forward.indices[rows, best]
    matched_back = backward.indices[np.arange(target_count), _select_candidates(backward, correlation[source_count:])]
    return Matches(
        features=[Feature.from_flat_index(source.spec, column) for column in rows.tolist()],
        matches=[Feature.from_flat_index(target.spec, column) for column in matched],
        cosine=forward.values[rows, best],
        correlation=correlation[rows, best],
        mutual=matched_back[matched] == rows,
    )
