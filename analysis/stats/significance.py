"""Whether the tuning fitted on the discovery documents predicts a feature on the confirmation documents.

Neither the tokens nor the passages of one document are independent. With a the feature's activation and p the
prediction, on the confirmation tokens:

- The shuffle test compares Σ a·p with the same sum when whole passages of p are shuffled.
- The document test checks whether a, minus what the fixed variables explain, rises with p across source documents.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from dictlearn.stats.groups import build_indicators
from dictlearn.stats.intervals import Jackknife, compute_ratio

from ..data.chunks import FeatureChunk
from ..data.splits import MAX_SOURCES
from ..data.variables import Axis
from .regression import DesignMatrix, FeatureSums

SHUFFLE_COUNT = 48
FEATURE_BATCH_SIZE = 64


class Coefficients(NamedTuple):
    """Coefficients on the confirmation documents' centred indicators. Both are [features, indicators]."""

    prediction: np.ndarray  # The discovered tuning, orthogonalized against the fixed variables.
    explained: np.ndarray  # The part that the fixed variables explain.


def _fit_coefficients(
    designs: Sequence[DesignMatrix], sums: Sequence[FeatureSums], fixed: Sequence[Axis]
) -> Coefficients:
    discovery, confirmation = designs
    variable = discovery.terms.variable
    indicators = confirmation.get_columns([variable])
    source_basis, target_basis = (
        discovery.compute_unique_basis(variable, fixed),
        confirmation.compute_unique_basis(variable, fixed),
    )
    curve = source_basis[indicators] @ (source_basis.T @ sums[0].products)
    prediction = target_basis @ (target_basis.T @ confirmation.gram[:, indicators] @ curve)
    explained = confirmation.fit_coefficients(sums[1].products, fixed)
    return Coefficients(prediction.T.astype(np.float32), explained.T.astype(np.float32))


def _compute_upper_tail(difference: np.ndarray, variance: np.ndarray, dof: int) -> np.ndarray:
    std = np.sqrt(np.maximum(variance, 0))
    t = np.divide(difference, std, out=np.zeros_like(std), where=std > 1e-9)
    return stats.t.sf(t, max(1, dof))


class ShuffleTest:
    """A permutation test. The shuffles estimate the mean and variance of the null distribution.

    Its tail is taken from Student's t, since a score is a sum over documents.
    """

    def __init__(self, feature_count: int) -> None:
        self.scores = np.zeros((feature_count, 1 + SHUFFLE_COUNT))  # Column 0 is the unshuffled order.
        self.rng = np.random.default_rng(0)

    def draw_permutations(self, rows_by_document: Sequence[np.ndarray]) -> None:
        """Draw the passage permutations for a new chunk."""
        count = len(rows_by_document)
        orders = [range(count), *(self.rng.permutation(count) for _ in range(SHUFFLE_COUNT))]
        self.permuted_rows = np.stack([np.concatenate([rows_by_document[i] for i in order]) for order in orders], 1)

    def add_chunk(self, features: slice, values: np.ndarray, predicted: np.ndarray) -> None:
        """Accumulate the scores of `features`. `values` and `predicted` are [features, tokens]."""
        for scores, activations, prediction in zip(self.scores[features], values, predicted):
            active = np.flatnonzero(activations)
            scores += activations[active] @ prediction[self.permuted_rows[active]]

    def compute_p_values(self) -> np.ndarray:
        observed, null = self.scores[:, 0], self.scores[:, 1:]
        return _compute_upper_tail(
            observed - null.mean(1), null.var(1, ddof=1) * (1 + 1 / SHUFFLE_COUNT), SHUFFLE_COUNT - 1
        )


class DocumentTest:
    """Tests whether the slope of the residual on the prediction is above 0.

    A test of the documents' summed products would count their unequal lengths as noise.
    """

    def __init__(self, feature_count: int) -> None:
        self.totals = np.zeros((2, MAX_SOURCES, feature_count))

    def add_chunk(
        self, features: slice, by_source: sparse.csc_array, residual: np.ndarray, predicted: np.ndarray
    ) -> None:
        """Accumulate each source document's sums. `residual` and `predicted` are [features, tokens]."""
        self.totals[:, :, features] += [by_source @ (residual * predicted).T, by_source @ np.square(predicted).T]

    def compute_p_values(self, document_count: int) -> np.ndarray:
        return Jackknife.from_totals(self.totals, compute_ratio, np.array(document_count)).p_value


def run_significance_tests(
    designs: Sequence[DesignMatrix], sums: Sequence[FeatureSums], chunks: Iterable[FeatureChunk], columns: np.ndarray
) -> np.ndarray:
    """Return each feature's largest p-value over all tests, [columns].

    The tests are the shuffle test, the document test, and the document test with each confound held fixed.
    `designs` and `sums` are for the discovery split, then the confirmation split.
    """
    terms = designs[0].terms
    fits = [_fit_coefficients(designs, sums, fixed) for fixed in [[], *([confound] for confound in terms.confounds)]]
    shuffle_test, document_tests = ShuffleTest(len(columns)), [DocumentTest(len(columns)) for _ in fits]
    is_present = np.zeros(MAX_SOURCES, bool)
    for unfiltered in chunks:
        chunk = unfiltered.filter_by_label(terms.variable.label, columns)
        if not len(chunk.document):
            continue
        centred, acts = designs[1].build_centred_indicators(chunk).T, chunk.acts.tocsc()
        by_source = build_indicators(chunk.source, MAX_SOURCES)
        is_present[chunk.source] = True
        shuffle_test.draw_permutations(
            np.split(np.arange(len(chunk.document)), np.flatnonzero(np.diff(chunk.document)) + 1)
        )
        for start in range(0, len(columns), FEATURE_BATCH_SIZE):
            features = slice(start, start + FEATURE_BATCH_SIZE)
            values = acts[:, features].toarray().T
            for fit, test in zip(fits, document_tests):
                predicted = fit.prediction[features] @ centred
                residual = values - values.mean(1, keepdims=True) - fit.explained[features] @ centred
                test.add_chunk(features, by_source, residual, predicted)
                if fit is fits[0]:
                    shuffle_test.add_chunk(features, values, predicted)
    return np.max(
        [shuffle_test.compute_p_values(), *(test.compute_p_values(int(is_present.sum())) for test in document_tests)], 0
    )
