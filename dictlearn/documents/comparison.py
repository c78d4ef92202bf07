"""Find the features that tell two sets of documents apart."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse, stats

from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..features.columns import split_columns, transpose_on_disk
from ..features.ids import Feature
from ..features.labels import Label
from ..progress import report_wait
from ..stats.association import AssociationTest
from ..storage.spools import Spool
from .chunks import ActivationChunk, get_array, get_columns, get_document_rows, to_document_matrix
from .comparison_page import TABLE_NAME, build_page, open_output_directory
from .search import DocumentMatch, find_top_documents

if TYPE_CHECKING:
    from pandas import DataFrame

logger = logging.getLogger(__name__)

SET_NAMES = "first", "second"
FALSE_DISCOVERY_RATE = 0.05
MIN_DOCUMENTS = 2
MIN_OVERLAP = 0.25  # Below this, the summary says that length leaves little to test.
ILLUSTRATED_COUNT, EXAMPLE_COUNT = 100, 3  # features with examples, and examples of each


class DocumentSet(NamedTuple):
    """The statistics of one set. The last three have one entry for each feature."""

    name: str
    lengths: np.ndarray  # in unmasked tokens, [documents]
    rate: np.ndarray  # the fraction of tokens on which it fires
    document_share: np.ndarray  # the fraction of documents in which it fires
    mean: np.ndarray  # the mean activation of a token


def _summarize_set(spec: DictionarySpec, name: str, chunks: Iterable[ActivationChunk]) -> DocumentSet:
    totals, parts = np.zeros((3, spec.group_count * spec.features)), []
    for activations, documents in chunks:
        columns = get_columns(spec, activations)
        for total, values in zip(totals, (get_array(activations, "count"), np.ones(1), get_array(activations, "sum"))):
            np.add.at(total, columns, values.astype(np.float64))
        parts.append(get_array(documents, "token_count"))
    lengths = np.concatenate(parts)
    if len(lengths := lengths[lengths > 0]) < MIN_DOCUMENTS:
        raise UserError(
            f"{name} has {len(lengths)} documents with text; expected at least {MIN_DOCUMENTS}, since documents are "
            "the units of the test. A plain text file is one document, and JSON Lines has one on each line"
        )
    return DocumentSet(name, lengths, *totals / np.c_[[lengths.sum(), len(lengths), lengths.sum()]])


def _iterate_outcomes(spec: DictionarySpec, sets: Iterable[Iterable[ActivationChunk]]) -> Iterator[sparse.csr_array]:
    """Yield the square root of each feature's mean activation in each document, which limits the weight of outliers."""
    for chunks in sets:
        for chunk in chunks:
            lengths = get_array(chunk.documents, "token_count")
            means = get_array(chunk.activations, "sum") / lengths[get_document_rows(chunk)]
            yield to_document_matrix(spec, chunk, np.sqrt(means.clip(0), dtype=np.float32))[lengths > 0]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The features that fire in either of two sets of documents, in descending order of evidence of a difference."""

    spec: DictionarySpec
    sets: Sequence[DocumentSet]
    columns: np.ndarray  # flat indices; `z`, `p_values` and `q_values` are in the same order
    z: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    length_overlap: float | None  # the information left with length held fixed; None if it was not
    examples: dict[Feature, list[DocumentMatch]]  # of the first features, from the set in which each is higher
    labels: Mapping[Feature, Sequence[Label]]

    @property
    def findings(self) -> list[Feature]:
        """The features whose q-value is at most 0.05, best first."""
        columns = self.columns[self.q_values <= FALSE_DISCOVERY_RATE]
        return [Feature.from_flat_index(self.spec, column) for column in columns]

    @property
    def summary(self) -> str:
        first, second = (
            f"{name} ({len(lengths):,} documents, median {np.median(lengths):,.0f} tokens)"
            for name, lengths, *_ in self.sets
        )
        finding_count = int((self.q_values <= FALSE_DISCOVERY_RATE).sum())
        text = (
            f"{f'{finding_count:,}' if finding_count else 'None'} of {len(self.columns):,} active features "
            f"{'differs' if finding_count < 2 else 'differ'} between {first} and {second}, at a false discovery rate "
            f"of {FALSE_DISCOVERY_RATE:.0%}, with length {'ignored' if self.length_overlap is None else 'held fixed'}."
        )
        if self.length_overlap is not None and self.length_overlap < MIN_OVERLAP:
            text += (
                f" Length alone nearly separates the sets, and leaves {self.length_overlap:.0%} of the evidence. To "
                "include differences that length may explain, pass control_length=False or --no-control-length."
            )
        return text

    def __repr__(self) -> str:
        return self.summary

    def table(self) -> DataFrame:
        """Return one row per feature, best first, with its rates in both sets, its q-value and an example."""
        from pandas import DataFrame

        layers, indices = split_columns(self.spec, self.columns)
        table = {"layer": layers, "feature": indices, "higher_in": np.where(self.z > 0, *SET_NAMES)}
        for field in "rate", "document_share", "mean":
            table |= {
                f"{key}_{field}": getattr(documents, field)[self.columns]
                for key, documents in zip(SET_NAMES, self.sets)
            }
        excerpts = np.full(len(self.columns), None)
        excerpts[: len(self.examples)] = [matches[0].excerpt if matches else None for matches in self.examples.values()]
        return DataFrame(table | {"z": self.z, "p_value": self.p_values, "q_value": self.q_values, "example": excerpts})

    def write_page(self, output_directory: str | Path) -> Path:
        """Write report.html and comparison.parquet, which is `table()`, and return the page's path."""
        with open_output_directory(directory := Path(output_directory).expanduser()) as staging:
            self.write_files(staging)
        return directory / "report.html"

    def write_files(self, directory: Path) -> None:
        table = self.table()
        table.to_parquet(directory / TABLE_NAME)
        findings = table[table.q_value <= FALSE_DISCOVERY_RATE]
        page = build_page(
            [documents.name for documents in self.sets], self.summary, findings, self.examples, self.labels
        )
        page.write(directory / "report.html", charts=False)


def compare_documents(
    spec: DictionarySpec,
    names: Sequence[str],
    spools: Sequence[Spool[ActivationChunk]],
    control_length: bool,
    labels: Mapping[Feature, Sequence[Label]],
) -> Comparison:
    """Test every feature for a difference between the two sets of pooled chunks in `spools`."""
    sets = [_summarize_set(spec, name, spool) for name, spool in zip(names, spools)]
    lengths = np.concatenate([documents.lengths for documents in sets])
    test = AssociationTest(np.arange(len(lengths)) < len(sets[0].lengths), np.log(lengths) * control_length)
    with report_wait("Testing features"), Spool(_iterate_outcomes(spec, spools)) as outcomes:
        z, log_p_values = test.run(transpose_on_disk(outcomes, spec.group_count * spec.features))
    columns = np.flatnonzero(sets[0].rate + sets[1].rate)
    columns = columns[np.lexsort((-np.abs(z[columns]), log_p_values[columns]))]
    p_values, illustrated = np.exp(log_p_values[columns]), columns[:ILLUSTRATED_COUNT]
    matches: dict[int, list[DocumentMatch]] = {}
    with report_wait("Finding examples"):
        for spool, is_higher in zip(spools, (z[illustrated] > 0, z[illustrated] <= 0)):
            matches |= find_top_documents(spec, spool, illustrated[is_higher].tolist(), EXAMPLE_COUNT)
    comparison = Comparison(
        spec=spec,
        sets=sets,
        columns=columns,
        z=z[columns],
        p_values=p_values,
        q_values=stats.false_discovery_control(p_values),
        length_overlap=test.overlap if control_length else None,
        examples={Feature.from_flat_index(spec, column): matches[column] for column in illustrated.tolist()},
        labels=labels,
    )
    if test.overlap < MIN_OVERLAP:
        logger.warning(comparison.summary)
    return comparison
