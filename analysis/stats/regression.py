"""How much of a feature's variance a label explains once other labels are held fixed.

Every label enters a linear model as indicators of its bins. Token identity has too many values for that, so it is
removed by subtracting each token id's mean from the indicators. The fit then depends on a feature only through its
product with those indicators, so any number of features is fitted in one streaming pass.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from dictlearn.stats.groups import build_indicators

from ..data.chunks import FeatureChunk
from ..data.variables import Axis

# Below this share of a label's variance within token ids, a member's effect would be within noise of the least effect.
MIN_WITHIN_TOKEN_SHARE = 0.2


class RegressionTerms(NamedTuple):
    """The variables of a regression."""

    variable: Axis  # The variable whose effect is tested.
    covariates: tuple[Axis, ...] = ()  # Always held fixed.
    confounds: tuple[Axis, ...] = ()  # Held fixed one at a time.
    by_token: bool = True  # Whether token identity is also held fixed.


class FeatureSums(NamedTuple):
    """Sufficient statistics of a set of features, over the tokens that have the label."""

    products: np.ndarray  # [indicators, features], with the centred indicators
    variance: np.ndarray  # [features], summed over tokens
    activation_counts: np.ndarray  # [features], the number of tokens on which each is active


class DesignMatrix:
    """The design matrix of bin indicators for one split, built from the labels alone."""

    def __init__(self, terms: RegressionTerms, chunks: Iterable[FeatureChunk]) -> None:
        self.terms = terms
        self.variables = [terms.variable, *terms.covariates, *terms.confounds]
        self.bounds = np.cumsum([0] + [len(variable.edges) + 1 for variable in self.variables])
        size = self.bounds[-1]
        gram, by_token = np.zeros((size, size)), sparse.csr_array((1, size))
        for chunk in chunks:
            chunk = chunk.filter_by_label(terms.variable.label, np.empty(0, int))
            indicators, tokens = self.build_indicators(chunk), self._get_token_ids(chunk)
            by_token.resize(max(by_token.shape[0], tokens.max(initial=0) + 1), size)
            by_token = by_token + build_indicators(tokens, by_token.shape[0]) @ indicators
            gram += (indicators.T @ indicators).toarray()
        counts = by_token.sum(1) / len(self.variables)
        self.token_count = round(float(counts.sum()))
        self.token_means = (sparse.diags_array(1 / np.maximum(counts, 1)) @ by_token).tocsr()
        self.distinct_token_count, self.indicator_counts = np.count_nonzero(counts), gram.diagonal()
        self.gram = gram - (by_token.T @ self.token_means).toarray()

    def _get_token_ids(self, chunk: FeatureChunk) -> np.ndarray:
        return chunk.labels["token"].astype(np.int64) * self.terms.by_token

    def build_indicators(self, chunk: FeatureChunk) -> sparse.csr_array:
        """Return the one-hot bin indicators of all variables, [tokens, indicators]."""
        columns = np.stack(
            [variable.assign_bins(chunk.labels) + offset for variable, offset in zip(self.variables, self.bounds)], 1
        )
        starts = np.arange(len(columns) + 1) * len(self.variables)
        return sparse.csr_array((np.ones(columns.size), columns.ravel(), starts), (len(columns), self.bounds[-1]))

    def build_centred_indicators(self, chunk: FeatureChunk) -> np.ndarray:
        """Return the indicators minus their mean for each token's id, [tokens, indicators]."""
        return (
            (self.build_indicators(chunk) - self.token_means[self._get_token_ids(chunk)]).astype(np.float32).toarray()
        )

    def get_columns(self, variables: Sequence[Axis]) -> np.ndarray:
        """Return the indices of the indicators that belong to `variables`."""
        indices = [self.variables.index(variable) for variable in variables]
        return np.array([column for i in indices for column in range(self.bounds[i], self.bounds[i + 1])], int)

    def fit_coefficients(self, products: np.ndarray, fixed: Sequence[Axis]) -> np.ndarray:
        """Return the least-squares coefficients on the variables in `terms.given` and `fixed`.

        `products` and the result are both [indicators, targets].
        """
        columns, coefficients = self.get_columns([*self.terms.covariates, *fixed]), np.zeros_like(products)
        coefficients[columns] = linalg.pinvh(self.gram[np.ix_(columns, columns)], atol=1e-6) @ products[columns]
        return coefficients

    def compute_unique_basis(self, variable: Axis, fixed: Sequence[Axis]) -> np.ndarray:
        """Return an orthonormal basis, [indicators, rank], of the part of `variable` orthogonal to `fixed`."""
        indicators = self.get_columns([variable])
        basis = np.eye(len(self.gram))[:, indicators]
        basis -= self.fit_coefficients(self.gram[:, indicators], fixed)
        values, vectors = np.linalg.eigh(basis.T @ self.gram @ basis)
        return basis @ vectors[:, values > 1e-3] / np.sqrt(values[values > 1e-3])

    def accumulate_sums(self, chunks: Iterable[FeatureChunk], columns: np.ndarray | None = None) -> FeatureSums:
        """Accumulate the sufficient statistics of the features in `columns` (default: all)."""
        products = total = squares = counts = np.zeros(())
        for chunk in chunks:
            chunk = chunk.filter_by_label(self.terms.variable.label, columns)
            acts = chunk.acts
            products = products + (acts.T @ self.build_centred_indicators(chunk)).T.astype(np.float64)
            values = acts.data.astype(np.float64)
            total = total + np.bincount(acts.indices, values, acts.shape[1])
            squares = squares + np.bincount(acts.indices, values**2, acts.shape[1])
            counts = counts + np.bincount(acts.indices, minlength=acts.shape[1])
        return FeatureSums(products, squares - total**2 / max(1, self.token_count), counts)

    def compute_effect(self, sums: FeatureSums, variable: Axis, fixed: Sequence[Axis] = ()) -> np.ndarray:
        """Return the share of each feature's variance that `variable` adds to `fixed`, [features].

        The share that the same number of random columns would explain is subtracted.
        """
        basis = self.compute_unique_basis(variable, fixed)
        explained = np.square(basis.T @ sums.products).sum(0)
        varies = sums.variance > 1e-6
        return (explained / np.where(varies, sums.variance, 1) - basis.shape[1] / max(1, self.token_count)) * varies


def is_determined_by_token(variable: Axis, chunks: Iterable[FeatureChunk]) -> bool:
    """Return whether token identity leaves less than `MIN_WITHIN_TOKEN_SHARE` of the variance of `variable`'s bins."""
    design = DesignMatrix(RegressionTerms(variable), chunks)
    total = 1 - np.square(design.indicator_counts / max(1, design.token_count)).sum()
    within = design.gram.trace() / max(1, design.token_count - design.distinct_token_count)
    return bool(design.token_count and within < MIN_WITHIN_TOKEN_SHARE * total)
