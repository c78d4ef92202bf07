"""Sparsity patterns: sets of entries of the [groups, tokens, features] matrix.

Elementwise operations on `values` are the same for both patterns, so a loss is written once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Shape = tuple[int, int, int]  # groups, tokens, features
PADDING_PREACTIVATION = -1e4  # Far below any threshold, so that padding is inactive and has no gradient.


def find_segment_starts(sorted_ids: Tensor, segment_count: int) -> Tensor:
    """Return [segment_count + 1]: the offset at which each of 0..segment_count begins in ascending `sorted_ids`."""
    segment_ids = torch.arange(segment_count + 1, device=sorted_ids.device, dtype=sorted_ids.dtype)
    return torch.searchsorted(sorted_ids, segment_ids)


def sum_segments(values: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Return [segments], where element i is the sum of values[order[starts[i] : starts[i + 1]]], in a fixed order."""
    return torch.segment_reduce(values.index_select(0, order), "sum", offsets=starts, unsafe=True)


class ColumnSortedEntries(NamedTuple):
    """The entries of a `SparsePattern` in ascending (column, row) order."""

    order: Tensor  # Each entry's index in the `SparsePattern`.
    column: Tensor  # int32
    token: Tensor  # int32
    starts: Tensor  # [groups·features + 1]


@dataclass(frozen=True)
class SparsePattern:
    """A list of entries in ascending (row, column) order. Values are [entries].

    The list may end in padding, so that its length is static. A padding entry's row and column are one past the last,
    so it belongs to no row or column segment and to no sum.
    """

    shape: Shape
    row: Tensor  # group·tokens + token
    column: Tensor  # group·features + feature
    sum_segments: Callable[[Tensor, Tensor, Tensor], Tensor] = sum_segments  # On a GPU, which avoids atomic additions.

    @classmethod
    def from_flat(cls, shape: Shape, flat: Tensor) -> SparsePattern:
        """Create a pattern from ascending indices into the flattened matrix."""
        _, token_count, feature_count = shape
        row = flat // feature_count
        return cls(shape, row, row // token_count * feature_count + flat % feature_count)

    @cached_property
    def row_starts(self) -> Tensor:
        """The offset of each row's first entry, [groups·tokens + 1]."""
        return find_segment_starts(self.row, self.shape[0] * self.shape[1])

    @cached_property
    def sorted_by_column(self) -> ColumnSortedEntries:
        group_count, token_count, feature_count = self.shape
        column, order = self.column.int().sort(stable=True)
        token = self.row.int().index_select(0, order) % token_count
        return ColumnSortedEntries(order, column, token, find_segment_starts(column, group_count * feature_count))

    @property
    def flat_indices(self) -> Tensor:
        """Each entry's index in the flattened matrix."""
        return self.row * self.shape[2] + self.column % self.shape[2]

    def gather_by_feature(self, per_feature: Tensor) -> Tensor:
        """Gather `per_feature`, [groups, features], into one value per entry."""
        return pad(per_feature.flatten(), (0, 1)).index_select(0, self.column)

    def sum_by_feature(self, values: Tensor) -> Tensor:
        """Sum `values` over tokens, giving [groups, features]."""
        group_count, _, feature_count = self.shape
        if values.is_cuda and len(values):
            entries = self.sorted_by_column
            return self.sum_segments(values, entries.order, entries.starts).view(group_count, feature_count)
        sums = values.new_zeros(group_count * feature_count + 1).index_add_(0, self.column, values)
        return sums[:-1].view(group_count, feature_count)

    def sum_by_token(self, values: Tensor) -> Tensor:
        """Sum values over features, to [groups, tokens]."""
        group_count, token_count, _ = self.shape
        if values.is_cuda and len(values):  # atomic additions would all contend for the padding's row
            order = torch.arange(len(values), device=values.device)
            return self.sum_segments(values, order, self.row_starts).view(group_count, token_count)
        sums = values.new_zeros(group_count * token_count + 1).index_add_(0, self.row, values)
        return sums[:-1].view(group_count, token_count)

    def to_dense(self, values: Tensor) -> Tensor:
        """Scatter `values` into a [groups, tokens, features] tensor of zeros."""
        return values.new_zeros(math.prod(self.shape) + 1).scatter_(0, self.flat_indices, values)[:-1].view(self.shape)

    def gather_from_dense(self, dense: Tensor) -> Tensor:
        """Gather `dense`, [groups, tokens, features], into one value per entry."""
        return dense.flatten().index_select(0, self.flat_indices.clamp(max=dense.numel() - 1))

    def select_entries(self, mask: Tensor, values: Tensor) -> tuple[SparsePattern, Tensor]:
        """Return the pattern and the values of the entries where `mask` is true."""
        selected = mask.nonzero().squeeze(1)
        row, column, values = (tensor.index_select(0, selected) for tensor in (self.row, self.column, values))
        return replace(self, row=row, column=column), values

    def select_padded(self, mask: Tensor, values: Tensor, length: int) -> tuple[SparsePattern, Tensor]:
        """Like `select_entries`, with a static length: keep at most `length` entries, and pad the remainder."""
        group_count, token_count, feature_count = self.shape
        selected = mask.nonzero_static(size=min(length, len(mask)), fill_value=len(mask)).squeeze(1)
        paddings = (self.row, group_count * token_count), (self.column, group_count * feature_count), (values, 0)
        row, column, values = (pad(tensor, (0, 1), value=fill).index_select(0, selected) for tensor, fill in paddings)
        return replace(self, row=row, column=column), values

    def to_padded_rows(self, values: Tensor, width: int) -> Tensor:
        """Return each row's values, zero-padded to [groups, tokens, width]. No row may exceed `width` entries."""
        group_count, token_count, _ = self.shape
        offsets = torch.arange(len(values), device=values.device) - self.row_starts.index_select(0, self.row)
        indices = (self.row * width + offsets).clamp_(max=group_count * token_count * width)
        rows = values.new_zeros(group_count * token_count * width + 1).scatter_(0, indices, values)
        return rows[:-1].view(group_count, token_count, -1)

    def gather_by_token(self, per_row: Tensor) -> Tensor:
        """Gather `per_row`, [groups, tokens], into one value per entry."""
        return pad(per_row.flatten(), (0, 1)).index_select(0, self.row)

    def split_levels(self, levels: Tensor, level_count: int) -> SparsePattern:
        """Return the pattern with `level_count` rows for each token: an entry moves to that of its feature's level.

        `levels`, [groups, features], must ascend in each group, so that the entries stay in order.
        """
        group_count, token_count, feature_count = self.shape
        row = self.row * level_count + self.gather_by_feature(levels)
        return replace(self, shape=(group_count, token_count * level_count, feature_count), row=row)

    def split_values(self, values: Tensor, levels: Tensor, level_count: int) -> Tensor:
        """Convert `values` to those of the pattern that `split_levels` returns."""
        return values

    def merge_values(self, values: Tensor, levels: Tensor) -> Tensor:
        """The inverse of `split_values`."""
        return values


@dataclass(frozen=True)
class DensePattern:
    """The pattern of all entries. Values are [groups, tokens, features]. `SparsePattern` documents the methods."""

    shape: Shape

    def gather_by_feature(self, per_feature: Tensor) -> Tensor:
        return per_feature[:, None]

    def sum_by_feature(self, values: Tensor) -> Tensor:
        return values.sum(1)

    def sum_by_token(self, values: Tensor) -> Tensor:
        return values.sum(2)

    def to_dense(self, values: Tensor) -> Tensor:
        return values

    def gather_from_dense(self, dense: Tensor) -> Tensor:
        return dense

    def select_entries(self, mask: Tensor, values: Tensor) -> tuple[SparsePattern, Tensor]:
        flat = mask.flatten().nonzero().squeeze(1)
        return SparsePattern.from_flat(self.shape, flat), values.flatten()[flat]

    def select_padded(self, mask: Tensor, values: Tensor, length: int) -> tuple[SparsePattern, Tensor]:
        size = mask.numel()
        flat = mask.flatten().nonzero_static(size=min(length, size), fill_value=size).squeeze(1)
        pattern = SparsePattern.from_flat(self.shape, flat)
        return pattern, pattern.gather_from_dense(values) * (flat < size)

    def to_padded_rows(self, values: Tensor, width: int) -> Tensor:
        return pad(values, (0, width - self.shape[2])) if width > self.shape[2] else values

    def gather_by_token(self, per_row: Tensor) -> Tensor:
        return per_row[..., None]

    def split_levels(self, levels: Tensor, level_count: int) -> DensePattern:
        return DensePattern((self.shape[0], self.shape[1] * level_count, self.shape[2]))

    def split_values(self, values: Tensor, levels: Tensor, level_count: int) -> Tensor:
        is_in_level = levels[:, None, None] == torch.arange(level_count, device=levels.device)[:, None]
        return (values[:, :, None] * is_in_level).flatten(1, 2)

    def merge_values(self, values: Tensor, levels: Tensor) -> Tensor:
        return values.unflatten(1, (self.shape[1], -1)).take_along_dim(levels[:, None, None], 2).squeeze(2)


Pattern = SparsePattern | DensePattern
