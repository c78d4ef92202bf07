"""Find the documents in which features fire most, and the features that fire on a concept's examples."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..dictionary.spec import DictionarySpec
from ..features.examples import find_histogram_bins
from ..features.ids import Feature
from ..features.records import Records
from .chunks import ActivationChunk, get_array, get_columns, get_document_rows, pool_chunks

RANKINGS = "activation", "count", "sum"  # columns of a pooled table
CHARS_BEFORE, CHARS_AFTER = 70, 30
MAX_LISTED_TOKENS = 5


class DocumentMatch(NamedTuple):
    """One feature's activations in one document."""

    document: int  # its index among the documents that were read
    activation: float  # the highest
    count: int  # type: ignore[assignment]  # of tokens on which the feature is active
    sum: float
    start: int  # The token with the highest activation is text[start:end].
    end: int
    source: str | None  # the file and the row
    text: str

    @property
    def pieces(self) -> tuple[str, str, str]:
        """The text just before the token with the highest activation, that token, and the text just after it."""
        before = self.text[max(0, self.start - CHARS_BEFORE) : self.start]
        return before, self.text[self.start : self.end], self.text[self.end : self.end + CHARS_AFTER]

    @property
    def excerpt(self) -> str:
        """The token with the highest activation, between << and >>, in its context."""
        return "{}<<{}>>{}".format(*self.pieces)

    def __repr__(self) -> str:
        return f"DocumentMatch({self.document}, {self.activation:.3g}, {self.excerpt!r})"


def find_top_documents(
    spec: DictionarySpec, chunks: Iterable[ActivationChunk], columns: Sequence[int], count: int, by: str = "activation"
) -> dict[int, list[DocumentMatch]]:
    """Return the `count` documents with the highest value of `by`, one of `RANKINGS`, for each of `columns`."""

    def select_columns(chunk: ActivationChunk) -> ActivationChunk:
        return chunk._replace(
            activations=chunk.activations.filter(np.isin(get_columns(spec, chunk.activations), columns))
        )

    matches: dict[int, list[DocumentMatch]] = {column: [] for column in columns}
    for chunk in pool_chunks(spec, map(select_columns, chunks)):
        row_columns, document_rows = get_columns(spec, chunk.activations), get_document_rows(chunk)
        scores = get_array(chunk.activations, by)
        for column in np.unique(row_columns).tolist():
            best = matches[column]
            rows = np.flatnonzero(
                (row_columns == column) & (scores > (getattr(best[-1], by) if best[count - 1 :] else 0))
            )
            rows = rows[np.argsort(-scores[rows], kind="stable")[:count]]
            pairs = zip(chunk.activations.take(rows).to_pylist(), chunk.documents.take(document_rows[rows]).to_pylist())
            best += [DocumentMatch(*map((row | document).get, DocumentMatch._fields)) for row, document in pairs]
            matches[column] = sorted(best, key=lambda match: -getattr(match, by))[:count]
    return matches


class ConceptMatch(NamedTuple):
    """A feature that fires on a concept's examples."""

    feature: Feature
    score: float  # in nats
    example_share: float  # the fraction of the examples in which it fires
    counterexample_share: float | None
    rate: float  # the fraction of the records' tokens on which it fires
    tokens: list[str]  # on which it peaks in the examples


class SurpriseTotals(NamedTuple):
    """Means over documents, [layers·features]."""

    surprise: np.ndarray
    root_surprise: np.ndarray
    is_active: np.ndarray


def _compute_surprise(records: Records, chunk: ActivationChunk, columns: np.ndarray) -> np.ndarray:
    """Return −log of the chance that as many of the records' tokens as a document has would reach each activation."""
    distinct, indices = np.unique(columns, return_inverse=True)
    tail_counts = records.collected.histogram[distinct, ::-1].cumsum(1, np.int32)[:, ::-1]
    bins = find_histogram_bins(get_array(chunk.activations, "activation"))
    token_rates = (tail_counts[indices, bins] + 0.5) / (records.about.tokens + 1)
    lengths = get_array(chunk.documents, "token_count")[get_document_rows(chunk)]
    return -np.log(-np.expm1(lengths * np.log1p(-token_rates)))


def _average_surprise(records: Records, chunks: Iterable[ActivationChunk]) -> SurpriseTotals:
    sums, document_count = np.zeros((3, records.feature_count)), 0
    for chunk in chunks:
        columns = get_columns(records.spec, chunk.activations)
        surprise = np.abs(_compute_surprise(records, chunk, columns))
        for totals, values in zip(sums, (surprise, np.sqrt(surprise), 1.0)):
            np.add.at(totals, columns, values)
        document_count += len(chunk.documents)
    return SurpriseTotals(*sums / document_count)


def rank_concept_features(
    records: Records, examples: Iterable[ActivationChunk], counterexamples: Iterable[ActivationChunk] | None, count: int
) -> list[ConceptMatch]:
    """Return the `count` features whose activations on the examples are the most surprising, given their records.

    The mean is of square roots, so a feature that fires on every example beats one that fires strongly on a few. The
    mean surprise on the counterexamples is subtracted. Both arguments are pooled, and `examples` is iterated twice.
    """
    spec, positive = records.spec, _average_surprise(records, examples)
    negative = None if counterexamples is None else _average_surprise(records, counterexamples)
    scores = positive.root_surprise**2 - (negative.surprise if negative else 0)
    columns = [column for column in np.argsort(-scores, kind="stable")[:count].tolist() if scores[column] > 0]
    top_documents = find_top_documents(spec, examples, columns, MAX_LISTED_TOKENS)
    return [
        ConceptMatch(
            feature=Feature.from_flat_index(spec, column),
            score=float(scores[column]),
            example_share=float(positive.is_active[column]),
            counterexample_share=float(negative.is_active[column]) if negative else None,
            rate=float(records.get_rates(column)),
            tokens=[*dict.fromkeys(match.pieces[1] for match in top_documents[column])],
        )
        for column in columns
    ]
