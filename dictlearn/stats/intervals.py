"""95% confidence intervals, over independent units such as documents.

The standard error is a jackknife, or for statistics that are not functions of sums a bootstrap, and the quantile is
from Student's t. With a dozen documents of unequal size, the cluster-robust variance with 1.96 would cover far less.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLE_COUNT = 200


def compute_error(standard_error: Any, unit_count: Any) -> Any:
    """Return the half-width of a 95% interval."""
    return stats.t.ppf(0.975, np.maximum(unit_count - 1, 1)) * standard_error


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
        return compute_error(self.standard_error, self.document_count)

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

    def __format__(self, spec: str) -> str:
        """Format as "value ± error". `spec` applies to both, and its sign option to the value alone."""
        spec = spec or "+z.3f"
        return format(self.value, spec) + (f" ± {self.error:{spec.lstrip('+')}}" if np.isfinite(self.error) else "")

    def __str__(self) -> str:
        return format(self)


class Bootstrap:
    """Seeded resamples of the units. Statistics of the same `units` are paired, so they can be subtracted.

    Args:
        units: Each example's unit id, [examples].

    Attributes:
        unit_indices: Each example's column in `counts`, [examples].
        counts: How often each unit is drawn, [1 + resamples, units]. Row 0 is the original sample.
    """

    def __init__(self, units: np.ndarray) -> None:
        distinct, self.unit_indices = np.unique(units, return_inverse=True)
        self.unit_count = count = len(distinct)
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
        self.counts = np.vstack([np.ones(count), draws])

    def compute_means(self, values: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        """Return the mean of `values`, [examples], over `mask` in each sample, [1 + resamples]. NaN if it is empty."""
        weights = np.broadcast_to(mask, values.shape)
        sums, totals = (self.counts @ np.bincount(self.unit_indices, part) for part in (values * weights, weights))
        return sums / np.where(totals > 0, totals, np.nan)

    def summarize_samples(self, samples: np.ndarray) -> Estimate:
        """Return the estimate for `samples`, [1 + resamples]. Student's t widens the interval when units are few."""
        resampled, freedom = samples[1:][np.isfinite(samples[1:])], self.unit_count - 1
        if not freedom or len(resampled) < 2:
            return Estimate(float(samples[0]), np.nan)
        standard_error = resampled.std(ddof=1) * np.sqrt(self.unit_count / freedom)
        return Estimate(float(samples[0]), float(compute_error(standard_error, self.unit_count)))
