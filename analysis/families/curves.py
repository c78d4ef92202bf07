"""Measurement of tuning curves, in one pass over the data for any number of features."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from dictlearn.stats.groups import build_indicators
from dictlearn.stats.intervals import Jackknife, compute_ratio

from ..data.chunks import FeatureChunk
from ..data.splits import MAX_SOURCES
from ..stats.regression import DesignMatrix
from .definitions import Family
from .tuning import TuningCurve


def _sum_chunk(family: Family, design: DesignMatrix, chunk: FeatureChunk) -> dict[str, Any]:
    """Return one chunk's contribution to each running total, as arrays of [bins] or [bins, features]."""
    acts, bin_count, bins = chunk.acts, len(family.axis.edges), family.axis.assign_bins(chunk.labels)
    x_axis, y_axis = family.map_axes
    cell = y_axis.assign_bins(chunk.labels) * (len(x_axis.edges) + 1) + x_axis.assign_bins(chunk.labels)
    to_cell = build_indicators(cell, (len(y_axis.edges) + 1) * (len(x_axis.edges) + 1))
    to_source_and_bin = build_indicators(chunk.source * bin_count + bins, MAX_SOURCES * bin_count)
    return {
        "source_tokens": to_source_and_bin.sum(1),
        "source_sums": to_source_and_bin @ acts,
        "labels": np.bincount(bins, family.axis.wrap_values(chunk.labels[family.axis.label]), bin_count),
        "fired": build_indicators(bins, bin_count) @ acts.sign(),
        "map_tokens": to_cell.sum(1),
        "map_sums": to_cell @ acts,
        "profiles": design.build_indicators(chunk).T @ acts,
    }


def measure_curves(
    family: Family, design: DesignMatrix, chunks: Iterable[FeatureChunk], columns: np.ndarray
) -> list[TuningCurve]:
    """Return the tuning curve over `family.axis` of each feature in `columns`."""
    variable = family.axis
    totals: dict[str, Any] = defaultdict(float)
    max_label = variable.edges[-1]
    for full_chunk in chunks:
        chunk = full_chunk.filter_by_label(variable.label, columns)
        max_label = chunk.labels[variable.label].max(initial=max_label)
        for name, increment in _sum_chunk(family, design, chunk).items():
            totals[name] += (increment.toarray() if sparse.issparse(increment) else increment).astype(np.float64)

    source_tokens = totals["source_tokens"].reshape(MAX_SOURCES, -1, 1)
    source_sums = totals["source_sums"].reshape(*source_tokens.shape[:2], -1)
    source_totals = np.array(np.broadcast_arrays(source_sums, source_tokens))
    curves = Jackknife.from_totals(source_totals, compute_ratio, np.count_nonzero(source_tokens, 0))
    token_counts, mean, error = source_tokens.sum((0, 2)), curves.value, curves.error

    x_axis, y_axis = family.map_axes
    map_shape = len(y_axis.edges) + 1, len(x_axis.edges) + 1, -1  # the last bins hold the missing labels
    map_tokens = totals["map_tokens"].reshape(map_shape)[:-1, :-1, 0]
    map_sums = totals["map_sums"].reshape(map_shape)[:-1, :-1]
    profiles = {
        covariate.label: totals["profiles"][design.get_columns([covariate])]
        / np.maximum(source_sums.sum((0, 1)), 1e-12)
        for covariate in design.variables[1:]
    }
    end = variable.edges[0] + variable.period if variable.kind == "cyclic" else max_label + 1
    return [
        TuningCurve(
            axis=variable,
            edges=np.array([*variable.edges, end], float),
            centres=np.where(token_counts > 0, totals["labels"] / np.maximum(token_counts, 1), variable.edges),
            token_counts=token_counts,
            activation_counts=totals["fired"][:, i],
            mean=mean[:, i],
            error=error[:, i],
            map_tokens=map_tokens,
            map_sums=map_sums[..., i],
            profiles={label: fractions[:, i] for label, fractions in profiles.items()},
            details={},
        )
        for i in range(len(columns))
    ]
