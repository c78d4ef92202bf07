"""Pearson correlations between the columns of matrices, which may be sparse and read in parts."""

from typing import Any, NamedTuple

import numpy as np

MIN_RELATIVE_VARIANCE = 1e-12  # Below this fraction of its mean square, a column's variance is rounding.


class Moments(NamedTuple):
    """The means and mean squares of columns."""

    mean: np.ndarray
    mean_square: np.ndarray

    @classmethod
    def from_columns(cls, matrix: Any) -> "Moments":
        return cls(matrix.mean(0), (matrix * matrix).mean(0))

    def select(self, index: Any) -> "Moments":
        return Moments(self.mean[index], self.mean_square[index])

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviations, which are NaN for constant columns."""
        variance = self.mean_square - self.mean**2
        return np.sqrt(np.where(variance > MIN_RELATIVE_VARIANCE * self.mean_square, variance, np.nan))

    def correlate(self, other: "Moments", mean_products: np.ndarray) -> np.ndarray:
        """Return the correlations with the columns of `other`, with broadcasting; NaN if either is constant."""
        return (mean_products - self.mean * other.mean) / (self.deviation * other.deviation)
