"""Covering sets, following the July 2024 Circuits update.

Sensitivity is P(active | concept). Precision is P(concept | active); the update and the JSON call it specificity.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

MIN_PRECISION = 0.6  # the default minimum precision of a covering set
MAX_MEMBERS, MAX_CANDIDATES = 16, 256
MIN_GAIN = 0.01  # the fraction of positive samples that a feature must add to be selected

Samples = Iterable[tuple[sparse.csr_array, np.ndarray]]  # activations [samples, features], boolean labels [samples]


class CoveringSet(NamedTuple):
    """A covering set, selected on training samples and evaluated on test samples.

    Element `i` of `sensitivity` and `precision` is for the union of the first `i + 1` features.
    """

    columns: list[int]
    sensitivity: list[float]
    precision: list[float]
    base_rate: float

    def as_json(self) -> dict[str, Any]:
        """Return the fields as a dict, with `precision` under the key "specificity"."""
        return {"specificity" if key == "precision" else key: value for key, value in self._asdict().items()}


def find_covering_sets(
    train_data: Samples, test_data: Samples, column_ranges: Sequence[range], min_precision: float = MIN_PRECISION
) -> list[CoveringSet]:
    """For each range in `column_ranges`, find a small set of features whose union has high sensitivity.

    Sets are selected on `train_data`, subject to `min_precision`, and evaluated on `test_data`.
    """
    true_positives = active_counts = np.zeros(())
    for acts, is_positive in train_data:
        true_positives = true_positives + np.bincount(acts[is_positive].indices, minlength=acts.shape[1])
        active_counts = active_counts + np.bincount(acts.indices, minlength=acts.shape[1])
    eligible = np.flatnonzero((true_positives >= min_precision * active_counts) & (true_positives >= 3))
    eligible = eligible[np.argsort(-true_positives[eligible], kind="stable")]
    shortlists = [
        eligible[(span.start <= eligible) & (eligible < span.stop)][:MAX_CANDIDATES] for span in column_ranges
    ]
    return [_select_cover(train_data, test_data, candidates, min_precision) for candidates in shortlists]


def _select_cover(train_data: Samples, test_data: Samples, candidates: np.ndarray, min_precision: float) -> CoveringSet:
    """Select a covering set from `candidates` greedily and evaluate it. The set may not be minimal."""
    patterns, counts = _count_patterns(train_data, candidates)
    selected: list[int] = []
    while len(selected) < min(MAX_MEMBERS, len(candidates)):
        covered = patterns[:, selected].any(1)
        true_count, false_count = counts[covered].sum(0)
        added_true, added_false = counts[~covered].T @ patterns[~covered]
        is_precise = true_count + added_true >= min_precision * (true_count + false_count + added_true + added_false)
        gain = added_true * is_precise
        if gain.max() < max(1, MIN_GAIN * counts[:, 0].sum()):
            break
        selected.append(int(gain.argmax()))
    patterns, counts = _count_patterns(test_data, candidates[selected])
    true_count, false_count = counts.T @ np.logical_or.accumulate(patterns, 1)
    positive_count, negative_count = counts.sum(0)
    return CoveringSet(
        columns=candidates[selected].tolist(),
        sensitivity=(true_count / max(1, positive_count)).tolist(),
        precision=(true_count / np.maximum(1, true_count + false_count)).tolist(),
        base_rate=positive_count / max(1, positive_count + negative_count),
    )


def _count_patterns(samples: Samples, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the samples that have each distinct pattern of active features among `columns`.

    Returns:
        The boolean patterns, [patterns, columns], and their positive and negative sample counts, [patterns, 2].
    """
    keys, counts = np.empty((0, len(columns) // 8 + 1), np.uint8), np.empty((0, 2))
    for acts, is_positive in samples:
        is_active = np.c_[acts[:, columns].astype(bool).toarray(), np.zeros(len(is_positive), bool)]
        all_keys = np.r_[keys, np.packbits(is_active, 1)]
        _, first_indices, inverse = np.unique(
            all_keys.view(f"V{all_keys.shape[1]}")[:, 0], return_index=True, return_inverse=True
        )
        all_counts = np.r_[counts, np.c_[is_positive, ~is_positive]]
        keys = all_keys[first_indices]
        counts = np.stack([np.bincount(inverse, column, len(first_indices)) for column in all_counts.T], 1)
    return np.unpackbits(keys, 1, len(columns)).astype(bool), counts
