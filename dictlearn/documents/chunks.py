"""A corpus's feature activations as a stream of Arrow tables, by token or pooled by document."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from ..dictionary.spec import DictionarySpec

DOCUMENT_SCHEMA = pa.schema(
    {"document": pa.int64(), "source": pa.string(), "token_count": pa.int64(), "text": pa.large_string()}
)
TOKEN_SCHEMA = pa.schema(
    {
        "document": pa.int64(),
        "position": pa.int32(),  # in the document's token ids, where BOS is 0
        "start": pa.int32(),  # The token is text[start:end].
        "end": pa.int32(),
        "token": pa.string(),
        "layer": pa.int16(),
        "feature": pa.int32(),
        "activation": pa.float32(),
    }
)
# A pooled row is that of the feature's highest activation in the document, with the sum and the count of all of them.
POOLED_SCHEMA = TOKEN_SCHEMA.append(pa.field("sum", pa.float32())).append(pa.field("count", pa.int32()))


class ActivationChunk(NamedTuple):
    """A part of a corpus. Documents are numbered consecutively, and a long one's rows may span several chunks."""

    activations: pa.Table  # one row per nonzero activation
    documents: pa.Table  # those that end in this chunk


def get_array(table: pa.Table, name: str) -> np.ndarray:
    return table[name].to_numpy()


def get_columns(spec: DictionarySpec, activations: pa.Table) -> np.ndarray:
    """Return each row's flat index into [layers·features]."""
    groups = np.searchsorted(spec.feature_layers, get_array(activations, "layer"))
    return groups * spec.features + get_array(activations, "feature")


def get_document_rows(chunk: ActivationChunk) -> np.ndarray:
    """Return the row of `chunk.documents` of each activation of a pooled chunk."""
    return get_array(chunk.activations, "document") - chunk.documents["document"][0].as_py()


def to_document_matrix(spec: DictionarySpec, chunk: ActivationChunk, values: np.ndarray) -> sparse.csr_array:
    """Arrange `values`, one for each activation of a pooled chunk, as [documents, layers·features]."""
    indptr = np.searchsorted(get_document_rows(chunk), np.arange(len(chunk.documents) + 1))
    shape = len(chunk.documents), spec.group_count * spec.features
    return sparse.csr_array((values, get_columns(spec, chunk.activations), indptr), shape)


def _pool_rows(spec: DictionarySpec, activations: pa.Table) -> pa.Table:
    """Reduce `activations` to one row for each document and feature, in that order."""
    if not len(activations):
        return POOLED_SCHEMA.empty_table()
    keys = get_array(activations, "document") * spec.group_count * spec.features + get_columns(spec, activations)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    values, lengths = get_array(activations, "activation")[order], np.diff(starts, append=len(order))
    peak_indices = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), lengths))
    peaks = activations.select(TOKEN_SCHEMA.names).take(order[peak_indices[np.searchsorted(peak_indices, starts)]])
    if "sum" in activations.column_names:
        totals = [np.add.reduceat(get_array(activations, name)[order], starts) for name in ("sum", "count")]
    else:
        totals = [np.add.reduceat(values, starts), lengths]
    return pa.table([*peaks.columns, *totals], schema=POOLED_SCHEMA)


def pool_chunks(spec: DictionarySpec, chunks: Iterable[ActivationChunk]) -> Iterator[ActivationChunk]:
    """Pool `chunks`, which may be pooled already. Each result has at least one document, and only whole ones."""
    unfinished = POOLED_SCHEMA.empty_table()
    for activations, documents in chunks:
        pooled = activations if "sum" in activations.column_names else _pool_rows(spec, activations)
        if len(unfinished):
            pooled = _pool_rows(spec, pa.concat_tables([unfinished, pooled]))
        last_document = documents["document"][-1].as_py() if len(documents) else -1
        row_count = np.searchsorted(get_array(pooled, "document"), last_document, "right")
        unfinished = pooled[row_count:]
        if len(documents):
            yield ActivationChunk(pooled[:row_count], documents)
