"""The page of a comparison of two sets of documents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from ..features.ids import Feature
from ..features.labels import Label
from ..pages import Page
from ..storage.outputs import replace_results
from .search import DocumentMatch

if TYPE_CHECKING:
    from pandas import DataFrame

TITLE, TABLE_NAME = "Comparison of", "comparison.parquet"


def open_output_directory(directory: Path) -> AbstractContextManager[Path]:
    return replace_results(directory, TITLE, [TABLE_NAME])


def _add_findings(
    page: Page,
    findings: DataFrame,
    examples: Mapping[Feature, list[DocumentMatch]],
    labels: Mapping[Feature, Sequence[Label]],
) -> None:
    rows = {Feature(row.layer, row.feature): row for row in findings.itertuples()}
    page.add_table(
        [
            {
                "feature": str(feature),
                "fires on": " ".join(dict.fromkeys(repr(match.pieces[1]) for match in examples[feature])),
                **({"label": next((label.text for label in labels.get(feature, ())), None)} if labels else {}),
                "documents, first": f"{row.first_document_share:.1%}",
                "documents, second": f"{row.second_document_share:.1%}",
                "tokens, first": f"{row.first_rate:.3%}",
                "tokens, second": f"{row.second_rate:.3%}",
                "q-value": f"{row.q_value:.1e}",
            }
            for feature, row in rows.items()
        ]
    )
    for rank, feature in enumerate(rows):
        with page.add_collapsible(f"Examples of {feature}", is_open=rank < 3):
            for match in examples[feature]:
                page.add_tokens(match.pieces, [0, match.activation, 0], examples[feature][0].activation)


def build_page(
    names: Sequence[str],
    summary: str,
    findings: DataFrame,
    examples: Mapping[Feature, list[DocumentMatch]],
    labels: Mapping[Feature, Sequence[Label]],
) -> Page:
    """Build a page with the summary, then those of the rows `findings` that have `examples`, by set."""
    page = Page(f"{TITLE} {names[0]} and {names[1]}")
    page.add_text(summary)
    if not len(findings):
        return page
    shown = findings[: len(examples)]
    page.add_text(
        f"The tables give the share of documents and of tokens in which each of the {len(shown):,} strongest findings "
        f"fires. {TABLE_NAME} lists every feature. The q-value is the expected share of false findings among the "
        "features with at least as much evidence."
    )
    for key, name in zip(("first", "second"), names):
        if len(rows := shown[shown.higher_in == key]):
            page.add_heading(f"Higher in {name}")
            _add_findings(page, rows, examples, labels)
    return page
