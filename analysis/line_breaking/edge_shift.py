"""The edge shift, which tests whether a feature compares the next word's length with the characters remaining.

The characters remaining are regressed on the next word's length, with each word end weighted by the activation. The
slope is the shift of the feature's field per character of the word:

    1/2   for a step, active where length > remaining
    1/3   for a ramp, max(0, length − remaining)
    0     for any gain(token, word) · field(remaining), regardless of the variation in gain

Word ends that had a line break earlier in the passage are excluded. Repeated text soon wraps at the same positions, so
a feature that only copies those breaks would otherwise pass.
"""

from collections.abc import Iterable

import numpy as np

from dictlearn.stats.groups import build_indicators, subtract_group_means
from dictlearn.stats.intervals import Jackknife

from ..data.chunks import FeatureChunk
from ..data.splits import MAX_SOURCES
from ..data.variables import Axis
from .task import LINE_END_WINDOW


def _compute_slope(sums: np.ndarray) -> np.ndarray:
    """Return the weighted least-squares slope from its five sufficient statistics, or 0 if the length is constant."""
    weight, remaining, length, product, square = sums
    variance = square * weight - length**2
    return np.where(variance > 1e-6 * weight**2, (product * weight - remaining * length) / variance, 0)


def measure_edge_shifts(
    chunks: Iterable[FeatureChunk], word_length: Axis, columns: np.ndarray | None = None
) -> Jackknife:
    """Estimate the edge shift of each column, [columns], over the word ends near a line's end.

    Args:
        word_length: The length of the next word or of the expected word.
        columns: The column indices to measure. None means all.
    """
    totals = np.zeros(())  # [sums, sources, columns]
    for full_chunk in chunks:
        chunk = full_chunk.filter_by_label("new_overflow", columns)
        remaining = chunk.labels["characters_remaining"].clip(0).astype(int)
        # Models expect shorter words near a line's end. Without centring, a fixed field would appear to shift.
        length = subtract_group_means(chunk.labels[word_length.label].clip(max=LINE_END_WINDOW + 1), remaining)
        by_source = build_indicators(chunk.source, MAX_SOURCES)
        factors = np.ones(len(length)), remaining, length, remaining * length, length**2
        totals = totals + np.array([(by_source.multiply(factor) @ chunk.acts).toarray() for factor in factors])
    return Jackknife.from_totals(totals, _compute_slope, np.count_nonzero(totals[0], 0))
