"""Sums and means of rows, by an integer label."""

import math
from typing import Any

import numpy as np
from scipy import sparse


def build_indicators(groups: np.ndarray, group_count: int) -> sparse.csr_array:
    """Return [group_count, rows], whose product with a matrix sums its rows by group.

    A row whose entry of `groups` is not in range(group_count) belongs to no group.
    """
    rows = np.flatnonzero((groups >= 0) & (groups < group_count))
    return sparse.csr_array((np.ones(len(rows), np.float32), (groups[rows], rows)), (group_count, len(groups)))


def compute_group_means(values: Any, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the mean of the dense `values`, [rows, ...], in each group: [group_count, ...], and 0 for an empty one."""
    indicators = build_indicators(groups, group_count)
    sums = indicators @ np.asarray(values).reshape(len(groups), math.prod(values.shape[1:]))
    return (sums / np.maximum(indicators.sum(1), 1)[:, None]).reshape(group_count, *values.shape[1:])


def subtract_group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values - compute_group_means(values, groups, groups.max(initial=0) + 1)[groups]
