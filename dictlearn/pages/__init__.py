"""Self-contained HTML pages.

Python lists the elements, and render.js and Plotly draw them without parsing text as HTML.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..storage.files import write_text
from .glossary import GLOSSARY

EXACT_DIGITS = 17  # Significant digits that preserve every float64.


def to_json_value(value: Any, digits: int = 4) -> Any:
    """Convert `value` to JSON values.

    Named tuples become objects, floats are rounded to `digits` significant digits, and non-finite floats become null.
    """
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item, digits) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [to_json_value(item, digits) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if np.isfinite(value) else None
    return value


def to_script_json(value: Any) -> str:
    """Serialize `value` as JSON with "<" escaped, so that it cannot close the enclosing script element.

    Floats are exact, because the page rounds them for display.
    """
    return json.dumps(to_json_value(value, EXACT_DIGITS), separators=(",", ":")).replace("<", "\\u003c")


class Page:
    """A builder for one HTML page, as a list of elements."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.elements: list[dict[str, Any]] = []

    def _add_element(self, kind: str, **fields: Any) -> None:
        self.elements.append({"kind": kind, **fields})

    def _add_chart(self, kind: str, **fields: Any) -> None:
        """Add a chart. Its data is rounded to limit the page's size, and tooltips show every remaining digit."""
        self._add_element(kind, **to_json_value(fields))

    @contextmanager
    def _add_container(self, kind: str, **fields: Any) -> Iterator[None]:
        outer, self.elements = self.elements, []
        yield
        outer.append({"kind": kind, "blocks": self.elements, **fields})
        self.elements = outer

    def add_row(self) -> Any:
        """Return a context manager whose elements are laid out side by side."""
        return self._add_container("row")

    def add_card(self) -> Any:
        """Return a context manager whose elements are grouped as one item of a row."""
        return self._add_container("card")

    def add_terms(self, *names: str) -> None:
        """Add the glossary definitions of `names`."""
        self._add_element("terms", terms={name: GLOSSARY[name] for name in names})

    def add_collapsible(self, summary: str, is_open: bool = False) -> Any:
        """Return a context manager whose elements are in a collapsible section, initially open if `is_open`."""
        return self._add_container("folded", summary=summary, shown=is_open)

    def add_heading(self, text: str, level: int = 2) -> None:
        self._add_element("heading", text=text, level=level)

    def add_text(self, text: str) -> None:
        self._add_element("text", text=text)

    def add_bullets(self, items: Iterable[str]) -> None:
        self._add_element("bullets", items=list(items))

    def add_table(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add a table whose header is the first row's keys. Add nothing if `rows` is empty."""
        if rows:
            self._add_element("table", head=list(rows[0]), rows=[list(row.values()) for row in rows])

    def add_line_chart(
        self, title: str, x_label: str, y_label: str, series: Sequence[Mapping[str, Any]], **options: Any
    ) -> None:
        """Add a line chart.

        Args:
            series: Each has name, x and y, and optionally error (a band), edges (of bins), notes, dashed, bold, guide
                (a line without markers), labels (named markers without a line) and colour (an index into the palette).
            options: `dots`; `from_zero` and `log`, whose values name axes, such as "x" or "xy"; and `note`, a sentence
                for the subtitle of the saved image.
        """
        self._add_chart("lines", title=title, x_label=x_label, y_label=y_label, series=series, **options)

    def add_heatmap(self, title: str, x_label: str, y_label: str, x: Any, y: Any, values: Any) -> None:
        """Add a heatmap of `values`, [len(y), len(x)]."""
        self._add_chart("heat", title=title, x_label=x_label, y_label=y_label, x=x, y=y, values=values)

    def add_tokens(self, pieces: Sequence[str], values: Any, scale: float) -> None:
        """Add text in which each piece is shaded by its value / `scale` and newlines are visible."""
        self._add_element("tokens", pieces=pieces, values=values, scale=scale)

    def add_3d_plot(self, title: str, key: str, series: Sequence[Mapping[str, Any]], first: int = 1) -> None:
        """Add a 3D plot of three components, numbered from `first` and coloured by `key`.

        Each series has name, points [n, 3], values of the key, notes, and a style: line, dashed or cross.
        """
        self._add_chart("space", title=title, key=key, series=series, first=first)

    def add_tree(
        self, title: str, columns: Sequence[str], nodes: Sequence[Mapping[str, Any]], edges: Sequence[Any]
    ) -> None:
        """Add a node-link diagram.

        Each node has column, text and note, and `nodes` is in drawing order. Each edge is (node, node, strength).
        """
        self._add_chart("tree", title=title, columns=columns, nodes=nodes, edges=edges)

    def write(self, path: Path, script: str = "", charts: bool = True) -> None:
        """Write the page to `path`.

        Args:
            script: Trusted JavaScript, which runs unescaped after the elements are drawn.
            charts: Whether to embed Plotly.
        """
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
        plotly_path = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
        plotly = plotly_path.read_text(encoding="utf-8") if charts else ""
        blocks = to_script_json(self.elements)
        write_text(path, template.render(title=self.title, blocks=blocks, script=script, plotly=plotly))
