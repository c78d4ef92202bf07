"""Table rows and chart series shared by several reports."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dictlearn.stats.intervals import Estimate


def format_effect_row(title: str, effect: Mapping[str, Estimate]) -> dict[str, str]:
    """Format an intervention's effect as a table row."""
    cells = {name.replace("_", " "): str(value) for name, value in effect.items()}
    return {"intervention": title, **cells}


def make_series(name: str, points: Mapping[Any, Any] | np.ndarray, dashed: bool = False) -> dict[str, Any]:
    """Build a `Page.add_line_chart` series from a mapping of x to y, or from an array of y values at x = 1, 2, …"""
    pairs = points if isinstance(points, Mapping) else dict(enumerate(points, 1))
    return {"name": name, "x": list(pairs), "y": list(pairs.values()), "dashed": dashed}


def make_curve(name: str, points: np.ndarray, values: Any, style: str = "line") -> dict[str, Any]:
    """Build a `Page.add_3d_plot` curve from the first three columns of `points`, [values, components]."""
    notes = [f"{value:g}" for value in values]
    return {"name": name, "points": points[:, :3], "values": values, "notes": notes, "style": style}
