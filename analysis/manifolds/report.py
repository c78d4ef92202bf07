"""The page and the JSON of the manifolds that are found without labels."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from dictlearn.toolkit import Page

from .results import CLEAR_SCORE, Manifold, ManifoldSearch
from .search import MIN_SCORE

TITLE = "Manifolds found without labels in"
MAX_DETAILED, OPEN_COUNT = 30, 3  # manifolds per dictionary that are drawn, and that are initially expanded
MAX_LABELS = 12
EXAMPLE_COUNT, TOP_TOKEN_COUNT = 2, 3  # per feature
MAX_TOKENS_BEFORE, MAX_TOKENS_AFTER = 48, 16  # in an example
VERDICTS = {
    "variable of the context": "The shape is clear, and one token takes many positions on it, as with a line's width.",
    "arrangement of tokens": "The shape is clear, but each token has its own position. That is so for the months, and "
    "also for words that are merely similar, so check that the order means something.",
    "weak": f"The score is under {CLEAR_SCORE:g}, where chains of related words are common. Do not rely on it.",
}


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
    """Return the line that has the token at `row`. A newline belongs to the line that it ends."""
    first, stop = np.searchsorted(search.sequence_indices, search.sequence_indices[row] + np.arange(2))
    before = "".join(search.tokens[max(first, row - MAX_TOKENS_BEFORE) : row]).rpartition("\n")[2]
    after = "".join(search.tokens[row + 1 : min(stop, row + 1 + MAX_TOKENS_AFTER)]).partition("\n")
    rest = "" if "\n" in search.tokens[row] else after[0] + after[1]
    return f"{before}⟦{search.tokens[row]}⟧{rest}".replace("\n", "⏎")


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
    counts = Counter(manifold.shape for manifold in search.manifolds)
    summary = ", ".join(f"{count} {shape}{'s' * (count > 1)}" for shape, count in counts.most_common())
    best = min(search.manifolds, key=lambda manifold: [*VERDICTS].index(manifold.verdict))
    return (
        f"{name} has {summary}. The most trustworthy is the {best.shape} of {len(best.features)} features with the top "
        f"tokens {_format_tokens(search, best)}. {VERDICTS[best.verdict]}"
    )


def _build_path(manifold: Manifold, points: np.ndarray) -> dict[str, Any]:
    """Return a chart series of the members' `points`, averaged by their activations at each value of the coordinate."""
    centres, means = manifold.compute_tuning_curves()
    bins = np.flatnonzero(means.sum(1) > 0)
    bins = np.r_[bins, bins[: int(manifold.closed)]]
    path = means[bins] @ points / means[bins].sum(1, keepdims=True)
    notes = [f"coordinate {centre:.2f}" for centre in centres[bins]]
    return {"name": "tokens, in order", "x": path[:, 0], "y": path[:, 1], "notes": notes, "bold": True}


def _add_details(page: Page, search: ManifoldSearch, manifold: Manifold) -> None:
    page.add_text(VERDICTS[manifold.verdict])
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
            labels = [f"{_format_token(top[0])} {at:.2f}" for top, at in zip(top_tokens, manifold.positions)]
            members = {"name": "features", "x": points[:, 0], "y": points[:, 1], "notes": notes, "labels": labels}
            caption = f"{title}, each with its top token and coordinate"
            page.add_line_chart(caption, "component 1", "component 2", [_build_path(manifold, points), members])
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
        f"does. It must reach {MIN_SCORE:g}, and from {CLEAR_SCORE:g} the shape is clear. A high “explained” means "
        "little if the null's is high too. No label is used: read the examples in order to name a manifold. "
        "⟦ ⟧ marks the active token."
    )
    for name, search in ordered:
        page.add_heading(name)
        if name != ordered[0][0]:
            page.add_text(_format_answer(name, search))
        page.add_table(
            [
                {"rank": rank, "shape": manifold.shape, "verdict": manifold.verdict}
                | {"features": len(manifold.features), "score": manifold.score}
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
