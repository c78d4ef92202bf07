"""Text tables. No library is used, since training must run with only torch, transformers and their dependencies."""

from collections.abc import Mapping, Sequence
from typing import Any


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format `rows` as a Markdown table, with columns padded for a terminal. Return an empty string for no rows."""

    def format_cell(value: Any) -> str:
        if value is None:
            return "not measured"
        if isinstance(value, float):
            return f"{value:,.{3 if abs(value) < 10 else 1}f}"
        return f"{value:,}" if type(value) is int else " ".join(str(value).split()).replace("|", "\\|")

    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, *([format_cell(row.get(key, "")) for key in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines) if rows else ""
