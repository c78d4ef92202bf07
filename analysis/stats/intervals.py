"""95% confidence intervals, with source documents as the independent units.

The standard error is a leave-one-document-out jackknife, and the quantile is from Student's t. With a dozen documents
of unequal size, the usual cluster-robust variance with 1.96 would cover much less than 95%.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats


class Jackknife(NamedTuple):
    """A statistic, its jackknife standard error, and the number of documents that have data."""

    value: np.ndarray
    standard_error: np.ndarray
    document_count: np.ndarray

    @classmethod
    def from_totals(
        cls, totals: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], document_count: np.ndarray
    ) -> "Jackknife":
        """Compute `statistic` and its leave-one-document-out standard error.

        Args:
            totals: The sums of each source document, [sums, sources, ...].
            statistic: A function of an array [sums, ...].
            document_count: The number of documents that have data. With fewer than 2, the standard error is NaN.
        """
        sums = totals.sum(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            value = statistic(sums)
            variance = (
                np.square(statistic(sums[:, None] - totals) - value).sum(0) * (document_count - 1) / document_count
            )
        return cls(value, np.where(document_count > 1, np.sqrt(np.abs(variance)), np.nan), document_count)

    @property
    def error(self) -> np.ndarray:
        """The half-width of the 95% confidence interval."""
        return stats.t.ppf(0.975, np.maximum(self.document_count - 1, 1)) * self.standard_error

    def list_estimates(self) -> list["Estimate"]:
        return [*map(Estimate, self.value.tolist(), self.error.tolist())]

    @property
    def p_value(self) -> np.ndarray:
        """The one-sided p-value for a value above 0."""
        t = self.value / np.maximum(self.standard_error, 1e-12)
        return np.nan_to_num(stats.t.sf(t, np.maximum(self.document_count - 1, 1)), nan=1.0)


def compute_ratio(sums: np.ndarray) -> np.ndarray:
    return sums[0] / sums[1]


class Estimate(NamedTuple):
    """A scalar with its 95% confidence interval."""

    value: float
    error: float  # The half-width of the interval.

    @classmethod
    def from_samples(cls, values: np.ndarray, source: np.ndarray, weights: np.ndarray | None = None) -> "Estimate":
        """Estimate the mean, or with `weights` Σ values / Σ weights. `source` is each value's document index."""
        totals = np.array([np.bincount(source, values), np.bincount(source, weights)], float)
        result = Jackknife.from_totals(totals, compute_ratio, np.array(len(np.unique(source))))
        return cls(float(result.value), float(result.error))

    def exceeds_control(self, control: "Estimate") -> bool:
        """Return whether the value exceeds both 0 and `control` by more than the combined error."""
        return bool(self.value - max(0, control.value) > np.hypot(self.error, control.error))

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, self.error)

    def __str__(self) -> str:
        return f"{self.value:+z.3f} ± {self.error:.3f}" if np.isfinite(self.error) else f"{self.value:+z.3f}"
