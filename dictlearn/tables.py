"""Text tables. No library is used, since training must run with only torch, transformers and their dependencies."""

from collections.abc import Mapping, Sequence
from typing import Any

_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | {0x7F: 0x2421}
_CONTROL_PICTURES |= dict.fromkeys(range(0x80, 0xA0), 0xFFFD)


def escape_controls(text: str) -> str:
    """Replace the control characters that a terminal would act on, other than newlines and tabs, by visible ones."""
    return text.translate(_CONTROL_PICTURES)


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format `rows` as a Markdown table, with columns padded for a terminal. Return an empty string for no rows."""

    def format_cell(value: Any) -> str:
        if value is None:
            return "not measured"
        if isinstance(value, float):
            return f"{value:,.{3 if abs(value) < 10 else 1}f}"
        return f"{value:,}" if type(value) is int else escape_controls(" ".join(str(value).split())).replace("|", "\\|")

    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, *([format_cell(row.get(key, "")) for key in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines) if rows else ""
