"""Markdown tables, labelled with their rows and columns."""

from collections.abc import Mapping
from itertools import cycle, islice

import numpy as np

from ..data.behaviours import Labels
from ..data.tasks import Scope, Task, Tokens, where
from ..data.variables import Axis

TABLE_RULE = r"\|[ :]*-{3,}"


def _write_table(passage: str, rng: np.random.Generator) -> tuple[str, Mapping[str, float]]:
    words = cycle([word for word in passage.split() if word.isalpha()] or ["cell"])
    column_count = int(rng.integers(3, 10))
    rows = [[" ".join(islice(words, int(rng.integers(1, 4)))) for _ in range(column_count)] for _ in range(16)]
    rows.insert(1, ["---"] * column_count)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows), {"columns": column_count}


def _label_table(tokens: Tokens) -> Labels:
    """Label the separators that close a cell of the table body. Rows and columns are numbered from 1."""
    separators, column_count = tokens.count("|"), tokens.facts["columns"]
    row, column = np.divmod(separators.cumsum() - 1, column_count + 1)
    closes_cell = (separators == 1) & (row >= 2) & (column > 0)
    return {
        "table_row": where(closes_cell, row - 1),
        "table_column": where(closes_cell, column),
        "table_columns": np.full(len(separators), column_count),
        "columns_remaining": column_count - column,
    }


_SEPARATOR = Scope(r"\|", rf"{TABLE_RULE}.*(\n.*\|.*)+\Z", description="on a table's separators")
TABLES = Task(
    "markdown tables",
    _write_table,
    _label_table,
    share=0.15,
    scopes=dict.fromkeys(["table_row", "table_column"], _SEPARATOR),
)
TABLE_ROW = Axis("table_row", range(1, 13), rank=3, task=TABLES)
TABLE_COLUMN = Axis("table_column", range(1, 10), rank=3, task=TABLES)
