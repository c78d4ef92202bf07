"""Line charts in which each dictionary keeps its colour."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..pages import Page


def add_dictionary_chart(
    page: Page,
    labels: tuple[str, str, str],
    names: Sequence[str],
    series: Mapping[str, Mapping[str, Any]],
    guides: Sequence[Mapping[str, Any]] = (),
    **options: Any,
) -> None:
    """Add a line chart, unless `series` is empty.

    Args:
        labels: The title, and the labels of the x and y axes.
        names: All dictionaries. A series' colour depends on its index, so those not in `series` get an empty one.
        series: By dictionary name.
        guides: Further series, which are dashed.
    """
    if series:
        padded = [{"name": name, **series.get(name, {"x": [], "y": []})} for name in names]
        page.add_line_chart(*labels, [*padded, *({**guide, "dashed": True} for guide in guides)], **options)
