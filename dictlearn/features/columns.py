"""Feature activations as a sparse matrix, [tokens, columns], and the features that its columns stand for."""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy import sparse
from torch import Tensor

from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..storage.spools import allocate_on_disk
from .ids import Feature


def to_csr_matrix(acts: Tensor, keep_mask: np.ndarray | None = None) -> sparse.csr_array:
    """Convert the result of `Dictionary.encode`, whose tokens are those of `keep_mask`. The other rows are empty."""
    token, group, feature = acts.indices().cpu().numpy()
    rows, row_count = (token, len(acts)) if keep_mask is None else (np.flatnonzero(keep_mask)[token], len(keep_mask))
    indptr = np.searchsorted(rows, np.arange(row_count + 1)).astype(np.int32)
    columns = (group * acts.shape[2] + feature).astype(np.int32)
    return sparse.csr_array((acts.values().cpu().numpy(), columns, indptr), (row_count, acts.shape[1] * acts.shape[2]))


def transpose_on_disk(batches: Iterable[sparse.csr_array], column_count: int) -> sparse.csc_array:
    """Stack `batches`, which are iterated twice, into a memory-mapped matrix from which columns are read quickly."""
    counts, row_count = np.zeros(column_count, np.int64), 0
    for batch in batches:
        np.add.at(counts, batch.indices, 1)
        row_count += batch.shape[0]
    indptr = np.r_[0, counts.cumsum()]
    index_dtype = sparse.get_index_dtype(maxval=max(indptr[-1], row_count, column_count))
    values, rows = allocate_on_disk(indptr[-1], np.float32), allocate_on_disk(indptr[-1], index_dtype)
    next_slots, first_row = indptr[:-1].copy(), 0
    for batch in batches:
        columns, compact_indices = np.unique(batch.indices, return_inverse=True)
        by_column = sparse.csr_array(
            (batch.data, compact_indices, batch.indptr), (batch.shape[0], len(columns))
        ).tocsc()
        batch_counts = np.diff(by_column.indptr)
        slots = np.repeat(next_slots[columns] - by_column.indptr[:-1], batch_counts) + np.arange(batch.nnz)
        values[slots], rows[slots] = by_column.data, by_column.indices.astype(index_dtype) + first_row
        next_slots[columns] += batch_counts
        first_row += batch.shape[0]
    return sparse.csc_array((values, rows, indptr.astype(index_dtype)), (row_count, column_count))


def split_columns(spec: DictionarySpec, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert the columns of one dictionary to (blocks, feature indices)."""
    groups, indices = np.divmod(columns, spec.features)
    return np.array(spec.feature_layers)[groups], indices


class FeatureColumns:
    """Maps column indices to dictionaries and their features. Each dictionary has a contiguous range."""

    def __init__(self, dictionaries: Mapping[str, Dictionary]) -> None:
        self.dictionaries = dictionaries
        self.ranges: dict[str, range] = {}
        self.size = 0
        for name, dictionary in dictionaries.items():
            self.ranges[name] = range(self.size, self.size + dictionary.b_enc.numel())
            self.size += dictionary.b_enc.numel()

    def get_dictionary_name(self, column: int) -> str:
        """Return the name of the dictionary that contains `column`."""
        return next(name for name, columns in self.ranges.items() if int(column) in columns)

    def get_dictionary(self, column: int) -> Dictionary:
        return self.dictionaries[self.get_dictionary_name(column)]

    def get_feature(self, column: int) -> Feature:
        return Feature.from_flat_index(
            self.get_dictionary(column).spec, column - self.ranges[self.get_dictionary_name(column)].start
        )

    def get_layer_columns(self, column: int) -> np.ndarray:
        """Return the columns of all features in the same dictionary and layer as `column`."""
        return column - self.get_feature(column).index + np.arange(self.get_dictionary(column).spec.features)

    def get_direction(self, column: int) -> np.ndarray:
        """Return the feature's decoder vectors in unnormalized units, [output sites, d_model]."""
        dictionary, feature = self.get_dictionary(column), self.get_feature(column)
        return dictionary.directions(feature.get_group_index(dictionary.spec), [feature.index])[0].cpu().numpy()
