"""A feature's tuning curve, and the peak and field derived from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.ndimage import convolve1d

from ..data.variables import Axis

MIN_BIN_TOKENS = 20  # for a bin to be plotted, or to be part of a peak or field


def find_runs(axis: Axis, mask: np.ndarray) -> list[np.ndarray]:
    """Return the bin indices of each run of adjacent bins in `mask`, [bins].

    On a cycle, a run may continue from the last bin to the first. All categories in `mask` are one run.
    """
    start = mask.argmin() if axis.kind == "cyclic" else 0
    indices = np.flatnonzero(np.roll(mask, -start))
    breaks = np.flatnonzero((np.diff(indices) > 1) & (axis.kind != "categorical")) + 1
    return [(run + start) % len(mask) for run in np.split(indices, breaks) if len(run)]


@dataclass(frozen=True)
class TuningCurve:
    """A feature's mean activation in each bin of a label."""

    axis: Axis
    edges: np.ndarray  # [bins + 1]: each bin's lower bound, then the maximum label value + 1
    centres: np.ndarray  # [bins]: the mean label value
    token_counts: np.ndarray  # [bins]: token counts
    activation_counts: np.ndarray  # [bins]: counts of nonzero activations
    mean: np.ndarray  # [bins]: the mean activation
    error: np.ndarray  # [bins]: the 95% interval's half-width, with source documents as the independent units
    map_tokens: np.ndarray  # [bins of the second map axis, bins of the first]
    map_sums: np.ndarray
    profiles: dict[str, np.ndarray]  # for each other label, the fraction of the activation in each of its bins
    details: Mapping[str, Any]  # by name, the measurements that are particular to the family or its task

    @cached_property
    def is_measured(self) -> np.ndarray:
        """A mask, [bins], of the bins that have enough tokens."""
        return self.token_counts >= min(MIN_BIN_TOKENS, self.token_counts.max())

    @cached_property
    def response(self) -> np.ndarray:
        """The curve minus its minimum, [bins]. It is 0 in bins with too few tokens."""
        curve = np.nan_to_num(self.mean)
        return (curve - curve[self.is_measured].min()) * self.is_measured

    def smooth_curve(self) -> TuningCurve:
        """Return a copy that is smoothed over adjacent bins. Categories, and up to 12 bins, are not smoothed."""
        if len(self.mean) <= 12 or self.axis.kind == "categorical":
            return self
        total, weight = convolve1d(
            np.array([np.nan_to_num(self.mean), np.ones(len(self.mean))]) * self.is_measured,
            [1.0, 2.0, 1.0],
            mode="wrap" if self.axis.kind == "cyclic" else "constant",
        )
        return replace(self, mean=total / np.maximum(weight, 1e-9))

    @cached_property
    def peak_bin(self) -> int:
        """The index of the bin with the highest mean. Ties are broken by token count, then by name."""
        name_rank = np.argsort(self.axis.names).argsort() if len(self.axis.names) else -self.edges[:-1]
        return int(np.lexsort([name_rank, self.token_counts, self.response])[-1])

    @cached_property
    def field_bins(self) -> np.ndarray:
        """The indices of the run of bins around the peak in which `response` is at least half its maximum."""
        runs = find_runs(self.axis, self.is_measured & (self.response >= self.response.max() / 2))
        return next(run for run in runs if self.peak_bin in run)

    @cached_property
    def in_field(self) -> np.ndarray:
        """A mask, [bins], of `field_bins`."""
        return np.isin(np.arange(len(self.mean)), self.field_bins)

    @property
    def peak(self) -> float:
        """The mean label value in the peak bin."""
        return float(self.centres[self.peak_bin])

    @property
    def height(self) -> float:
        """The mean activation in the peak bin."""
        return float(self.mean[self.peak_bin])

    @property
    def bin_widths(self) -> np.ndarray:
        """The number of label values in each bin, [bins]."""
        return np.ones(len(self.mean)) if self.axis.kind == "categorical" else np.diff(self.edges)

    def get_bounds(self, run: np.ndarray) -> tuple[float, float]:
        """Return the first and last label value of a run of bins. On a cycle, the first may be the greater."""
        return float(self.edges[run[0]]), float(self.edges[run[-1]] + self.bin_widths[run[-1]] - 1)

    def format_run(self, run: np.ndarray) -> str:
        """Return a run of bins as a range of named values, or for categories as an alphabetical list."""
        if self.axis.kind == "categorical":
            return ", ".join(sorted(map(self.axis.format_value, self.edges[run])))
        return self.axis.format_range(*self.get_bounds(run))

    @property
    def field(self) -> tuple[float, float]:
        """The first and last label value in the field. Categories have no range, so both are the peak."""
        return (self.peak, self.peak) if self.axis.kind == "categorical" else self.get_bounds(self.field_bins)

    @property
    def field_width(self) -> float:
        """The number of label values in the field."""
        return float(self.bin_widths[self.field_bins].sum())

    def compute_field_overlap(self, other: TuningCurve) -> float:
        """Return the intersection over union of the label values in the two fields."""
        shared, either = self.in_field & other.in_field, self.in_field | other.in_field
        return float(self.bin_widths[shared].sum() / self.bin_widths[either].sum())

    @property
    def field_name(self) -> str:
        return self.format_run(self.field_bins)

    @property
    def peak_name(self) -> str:
        return self.axis.format_value(self.peak if len(self.axis.names) else round(self.peak, 1))

    @property
    def concentration(self) -> float:
        """The fraction of the curve's area above half maximum that is inside the field."""
        excess = np.maximum(self.response - self.response.max() / 2, 0)
        return float(excess[self.in_field].sum() / max(excess.sum(), 1e-12))

    @property
    def is_field_consistent(self) -> bool:
        """Whether the field is present in each third of the heat map's second axis.

        The mean activation inside the field must be at least 0.2 * `height`, and at least twice the mean outside it.
        """
        for token_counts, sums in zip(np.array_split(self.map_tokens, 3), np.array_split(self.map_sums, 3)):
            inside, outside = (
                sums[:, mask].sum() / max(1, token_counts[:, mask].sum()) for mask in (self.in_field, ~self.in_field)
            )
            if inside < max(2 * outside, 0.2 * self.height):
                return False
        return True


def correlate_curves(first: TuningCurve, second: TuningCurve) -> float:
    """Return the correlation of two curves, with each bin weighted by the smaller of its two token counts."""
    weights = np.minimum(first.token_counts, second.token_counts)
    if np.count_nonzero(weights) < 2:
        return 0.0
    covariance = np.cov(np.nan_to_num([first.mean, second.mean]), aweights=weights, ddof=0)
    variances = covariance[0, 0] * covariance[1, 1]
    return float(covariance[0, 1] / np.sqrt(variances)) if variances > 0 else 0.0
