"""The page and the JSON of the manifolds that are found without labels."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from dictlearn.toolkit import Page

from .results import Manifold, ManifoldSearch

TITLE = "Manifolds found without labels in"
MAX_DETAILED, OPEN_COUNT = 30, 3  # manifolds per dictionary that are drawn, and that are initially expanded
MAX_LABELS = 12
EXAMPLE_COUNT, CONTEXT_TOKENS, TOP_TOKEN_COUNT = 2, 14, 3  # per feature


def _get_top_rows(manifold: Manifold, count: int) -> list[np.ndarray]:
    """Return the tokens on which each member is most active, strongest first."""
    acts = manifold.get_activations().tocsc()
    columns = (acts[:, [member]] for member in range(acts.shape[1]))
    return [column.indices[np.argsort(-column.data, kind="stable")[:count]] for column in columns]


def _get_top_tokens(search: ManifoldSearch, manifold: Manifold) -> list[list[str]]:
    """Return the most frequent tokens among each member's 20 strongest activations."""
    counters = (Counter(search.tokens[rows]) for rows in _get_top_rows(manifold, 20))
    return [[token for token, _ in counter.most_common(TOP_TOKEN_COUNT)] for counter in counters]


def _format_token(token: str) -> str:
    return token.replace("\n", "⏎").strip() or repr(token)


def _format_tokens(search: ManifoldSearch, manifold: Manifold) -> str:
    labels = [_format_token(tokens[0]) for tokens in _get_top_tokens(search, manifold)]
    separator = " → " if manifold.dimension == 1 else " · "
    return separator.join(labels[:MAX_LABELS]) + " …" * (len(labels) > MAX_LABELS)


def _format_example(search: ManifoldSearch, row: int) -> str:
    start = max(row - CONTEXT_TOKENS, np.searchsorted(search.sequence_indices, search.sequence_indices[row]))
    return f"{''.join(search.tokens[start:row])}⟦{search.tokens[row]}⟧".replace("\n", "⏎")


def serialize_searches(searches: Mapping[str, ManifoldSearch]) -> dict[str, Any]:
    """Return the contents of manifolds.json: each dictionary's manifolds, and the name of the text."""
    results: dict[str, Any] = {}
    for name, search in searches.items():
        results[name] = [
            row
            | {"features": [*map(list, manifold.features)], "positions": manifold.positions}
            | {"tokens": _get_top_tokens(search, manifold)}
            for row, manifold in zip(search.table(), search.manifolds)
        ]
    return results | {"text": next(iter(searches.values())).text}


def _format_answer(name: str, search: ManifoldSearch) -> str:
    if not search.manifolds:
        return f"{name} has no group of features that a curve or a sphere explains better than clusters do."
    counts, best = Counter(manifold.shape for manifold in search.manifolds), search.manifolds[0]
    summary = ", ".join(f"{count} {shape}{'s' * (count > 1)}" for shape, count in counts.most_common())
    return (
        f"{name} has {summary}. The best is the {best.shape} of {len(best.features)} features with the top tokens "
        f"{_format_tokens(search, best)}."
    )


def _add_details(page: Page, search: ManifoldSearch, manifold: Manifold) -> None:
    if manifold.token_id is not None:
        token = search.tokens[_get_top_rows(manifold, 1)[0][0]]
        page.add_text(f"This is a variable of the token {_format_token(token)}. Other tokens have no coordinate.")
    names, top_tokens = [*map(str, manifold.features)], _get_top_tokens(search, manifold)
    examples = [
        [_format_example(search, row) for row in rows.tolist()] for rows in _get_top_rows(manifold, EXAMPLE_COUNT)
    ]
    notes = [f"{name}: {texts[0]}" for name, texts in zip(names, examples)]
    points, title = manifold.compute_projection(), "The features' centroids"
    with page.add_row():
        if manifold.dimension == 2:
            series = {"name": "features", "points": points, "notes": notes, "style": "cross"}
            page.add_3d_plot(title, "first coordinate", [series | {"values": manifold.positions[:, 0]}])
        else:
            order = [*range(len(names)), *[0] * manifold.closed]
            curve = {"name": manifold.shape, "x": points[order, 0], "y": points[order, 1]}
            page.add_line_chart(title, "component 1", "component 2", [curve | {"notes": [notes[i] for i in order]}])
            centres, means = manifold.compute_tuning_curves()
            page.add_heatmap("Mean activation along the coordinate", "coordinate", "feature", centres, names, means.T)
    page.add_table(
        [
            {
                "coordinate": ", ".join(f"{value:.2f}" for value in np.atleast_1d(position)),
                "feature": name,
                "top tokens": " · ".join(map(_format_token, tokens)),
                **{f"example {number}": text for number, text in enumerate(texts, 1)},
            }
            for position, name, tokens, texts in zip(manifold.positions, names, top_tokens, examples)
        ]
    )


def build_report(model_name: str, searches: Mapping[str, ManifoldSearch]) -> Page:
    """Build a page with the answer, then a table for each dictionary and the examples along each manifold."""
    page, ordered = Page(f"{TITLE} {model_name}"), [*reversed(list(searches.items()))]
    page.add_text(_format_answer(*ordered[0]))
    page.add_text(
        f"Groups are selected on half of the text, {ordered[0][1].text}, and scored on the other half. The score "
        "compares how much of a group's geometry its shape explains with how much the null, a hierarchy of clusters, "
        "does. No label is used: read the examples in order to name a manifold. ⟦ ⟧ marks the active token."
    )
    for name, search in ordered:
        page.add_heading(name)
        if name != ordered[0][0]:
            page.add_text(_format_answer(name, search))
        page.add_table(
            [
                {"rank": rank, "shape": manifold.shape, "features": len(manifold.features), "score": manifold.score}
                | {"explained": manifold.explained, "by the null": manifold.null_explained}
                | {"top token of each feature": _format_tokens(search, manifold)}
                for rank, manifold in enumerate(search.manifolds, 1)
            ]
        )
        for rank, manifold in enumerate(search.manifolds[:MAX_DETAILED], 1):
            with page.add_collapsible(
                f"{rank}. {manifold.shape}: {_format_tokens(search, manifold)}", rank <= OPEN_COUNT
            ):
                _add_details(page, search, manifold)
    return page
