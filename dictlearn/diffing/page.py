"""The ranking of a diff's features, as a table and on a page."""

from collections.abc import Mapping
from typing import Any

from ..features.ids import Feature
from ..pages import Page
from ..stats.intervals import Estimate
from .confirmation import DifferenceEffects
from .ranking import MIN_DIVERGENCE, MIN_DIVERGENCE_MULTIPLE, Differences

LISTED_COUNT = 20


def _quote_tokens(tokens: list[str]) -> str:
    return " ".join(map(repr, tokens))


def format_rows(differences: Differences, count: int) -> list[dict[str, Any]]:
    """Return the first `count` features, for display."""
    return [
        {
            "feature": str(feature),
            "shift": f"{Estimate(row['shift'], row['shift_error']):z.0%}",
            "divergence": f"{Estimate(row['divergence'], row['divergence_error']):.2f}",
            "stands out": "yes" if row["is_finding"] else "no",
            "rate": f"{row['rate']:.3%}",
            "fires on": _quote_tokens(row["fires_on"]),
            "first model promotes": _quote_tokens(row["first_promotes"]),
            "second model promotes": _quote_tokens(row["second_promotes"]),
        }
        for feature, row in zip(differences.ranking, differences.list_rows(count))
    ]


def format_effects(feature: Feature, effects: DifferenceEffects) -> str:
    return (
        f"{feature} is {'confirmed' if effects.confirmed else 'not confirmed'}, on {effects.text_count} texts. "
        f"Removing its difference from the second model closes {effects.removed} of the gap between the models' "
        f"predictions, and adding it to the first closes {effects.added}."
    )


def _add_features(page: Page, differences: Differences, count: int) -> None:
    page.add_table(format_rows(differences, count))
    for rank, feature in enumerate(differences.ranking[:count]):
        with page.add_collapsible(f"Examples of {feature}", is_open=rank < 3):
            examples = differences.records.get_examples("top", feature.index)
            for example in examples:
                page.add_tokens(example.pieces, example.activations, examples[0].activation)


def add_differences(page: Page, differences: Differences, effects: Mapping[Feature, DifferenceEffects]) -> None:
    """Add the summary and the largest differences. If none stands out, the ranking is collapsed."""
    page.add_text(differences.summary)
    page.add_bullets(format_effects(*item) for item in effects.items())
    if differences.findings:
        _add_features(page, differences, LISTED_COUNT)
    else:
        with page.add_collapsible("The ranking, in which no feature stands out"):
            _add_features(page, differences, LISTED_COUNT)
    page.add_text(
        "The shift is how far the second model's activations are from the first's where a feature fires, along the "
        "difference of its two decoders, as a share of their norm. The divergence is the KL divergence of the "
        "predictions there, in nats. ± is a 95% interval over documents. A feature stands out if its shift is above a "
        f"typical token's, and its divergence above {MIN_DIVERGENCE:g} nats and {MIN_DIVERGENCE_MULTIPLE:g} times the "
        "average, beyond the intervals."
    )
