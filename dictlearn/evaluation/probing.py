"""Sparse probing: how well a few columns of a representation detect a concept on a test split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from ..stats.correlation import Moments
from ..stats.intervals import Bootstrap, Estimate
from ..stats.logistic import minimize_cross_entropy
from .concepts import select_training_examples

FEATURE_COUNTS = 1, 5, 20
MIN_EXAMPLES, MIN_UNITS = 5, 3  # of each class, in each split

AucSamples = dict[str, np.ndarray]  # by concept, [FEATURE_COUNTS, 1 + resamples]
AucTable = dict[str, dict[int, Estimate]]  # by representation, then by feature count


class ProbingResult(NamedTuple):
    """The test AUCs of one task."""

    unit: str  # what is split and resampled
    test_units: int
    test_examples: int
    auc: AucTable  # the mean over the concepts
    advantage: AucTable  # the dictionary's mean AUC minus each baseline's, with a paired interval
    concepts: dict[str, AucTable]
    skipped_concepts: dict[str, str]


def project_principal_components(acts: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """Return `acts`, [examples, d_model], in the basis of the training examples' principal components."""
    centred = acts - acts[is_training].mean(0)
    training = centred[is_training]
    return centred @ np.linalg.eigh(training.T @ training).eigenvectors[:, ::-1][:, : len(training) - 1]


def rank_columns(matrix: Any, labels: np.ndarray) -> np.ndarray:
    """Rank the columns of `matrix`, [examples, columns], by absolute correlation with `labels`, [concepts, examples].

    Returns:
        The best column indices, [concepts, at most 20]. `matrix` may be sparse.
    """
    matrix = matrix.astype(np.float64)
    label_moments = Moments.from_columns(labels.T.astype(np.float64)).select(np.s_[:, None])
    correlations = Moments.from_columns(matrix).correlate(
        label_moments, labels.astype(np.float64) @ matrix / labels.shape[1]
    )
    scores = np.nan_to_num(np.abs(correlations)).round(10)  # Rare features tie, and rounding must not order them.
    return np.argsort(-scores, kind="stable")[:, : max(FEATURE_COUNTS)]


def compute_auc_samples(scores: np.ndarray, labels: np.ndarray, bootstrap: Bootstrap) -> np.ndarray:
    """Return the area under the ROC curve in each sample, [1 + resamples]. A tie counts as half."""
    levels, ranks = np.unique(scores, return_inverse=True)
    shape = len(levels), bootstrap.unit_count
    positives, negatives = (
        sparse.csr_array((np.ones(mask.sum()), (ranks[mask], bootstrap.unit_indices[mask])), shape) @ bootstrap.counts.T
        for mask in (labels, ~labels)
    )
    pair_counts = positives.sum(0) * negatives.sum(0)
    return (positives * (negatives.cumsum(0) - negatives / 2)).sum(0) / np.where(pair_counts > 0, pair_counts, np.nan)


class ProbingTask:
    """Concepts over the same examples, of which half of the units are the training split.

    Args:
        concepts: Boolean labels, [examples].
        units: Each example's unit id, [examples].
        unit: The name of the unit.
    """

    def __init__(self, concepts: Mapping[str, np.ndarray], units: np.ndarray, unit: str) -> None:
        self.unit, self.is_training = unit, select_training_examples(units, 0.5)
        self.concepts, self.skipped_concepts = {}, {}
        for name, labels in concepts.items():
            cells = [
                units[split & mask] for split in (self.is_training, ~self.is_training) for mask in (labels, ~labels)
            ]
            if all(len(cell) >= MIN_EXAMPLES and len(np.unique(cell)) >= MIN_UNITS for cell in cells):
                self.concepts[name] = labels
            else:
                self.skipped_concepts[name] = (
                    f"{labels.sum():,} of {len(labels):,} examples are positive; each split needs {MIN_EXAMPLES} of "
                    f"each class, from {MIN_UNITS} {unit}s"
                )
        if self.concepts:
            self.bootstrap = Bootstrap(units[~self.is_training])

    def _score_columns(self, columns: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Fit a logistic regression to `columns`, [examples, k], and return its test AUCs, [1 + resamples]."""
        training = columns[self.is_training]
        inputs = (columns - training.mean(0)) / np.where(training.std(0) > 0, training.std(0), np.inf)
        weights = np.zeros(inputs.shape[1])
        if inputs.any():
            examples = torch.from_numpy(inputs[self.is_training]), torch.from_numpy(labels[self.is_training]).long()
            weights = minimize_cross_entropy(*examples, 2 / len(training), is_balanced=True)[0].diff(dim=0).numpy()
        scores = (inputs[~self.is_training] * weights).sum(1)  # unlike a matmul, gives equal rows equal scores
        return compute_auc_samples(scores, labels[~self.is_training], self.bootstrap)

    def probe_matrix(self, matrix: Any) -> AucSamples:
        """Select columns of `matrix`, [examples, columns], and fit probes on the training split; then test them."""
        training_labels = np.stack([*self.concepts.values()])[:, self.is_training]
        samples = {}
        for (name, labels), best in zip(self.concepts.items(), rank_columns(matrix[self.is_training], training_labels)):
            columns = (matrix[:, best].toarray() if sparse.issparse(matrix) else matrix[:, best]).astype(np.float64)
            samples[name] = np.stack([self._score_columns(columns[:, :count], labels) for count in FEATURE_COUNTS])
        return samples

    def _build_table(self, samples: Mapping[str, np.ndarray]) -> AucTable:
        summarize = self.bootstrap.summarize_samples
        return {name: dict(zip(FEATURE_COUNTS, map(summarize, rows))) for name, rows in samples.items()}

    def summarize_probes(self, samples: Mapping[str, AucSamples]) -> ProbingResult:
        """Combine the results of `probe_matrix` for "dictionary" and for each baseline."""
        means = {name: np.mean([*by_concept.values()], 0) for name, by_concept in samples.items()}
        advantages = {name: means["dictionary"] - mean for name, mean in means.items() if name != "dictionary"}
        return ProbingResult(
            unit=self.unit,
            test_units=self.bootstrap.unit_count,
            test_examples=int((~self.is_training).sum()),
            auc=self._build_table(means),
            advantage=self._build_table(advantages),
            concepts={
                concept: self._build_table({name: by_concept[concept] for name, by_concept in samples.items()})
                for concept in self.concepts
            },
            skipped_concepts=self.skipped_concepts,
        )
