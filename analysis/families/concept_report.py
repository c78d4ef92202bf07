"""The HTML report of a concept's covering sets."""

from dictlearn.toolkit import Page

from .concepts import SensitivityResult

TITLE = "Features for"


def _format_answer(result: SensitivityResult) -> str:
    """Describe the covering set with the highest held-out sensitivity."""
    covers = {name: cover for name, cover in result.covers.items() if cover.columns}
    if not covers:
        return f"No feature is precise enough for “{result.concept}”, as model-labelled."
    name = max(covers, key=lambda name: covers[name].sensitivity[-1])
    cover, feature_count = covers[name], len(covers[name].columns)
    return (
        f"A set of {feature_count} feature{'s' * (feature_count > 1)} of {name} fires on {cover.sensitivity[-1]:.0%} "
        f"of the passages model-labelled as “{result.concept}”, with a precision of {cover.precision[-1]:.0%} against "
        f"a base rate of {cover.base_rate:.0%}."
    )


def build_report(result: SensitivityResult, text_name: str) -> Page:
    """Build a page with the answer, each dictionary's covering set and the highest-rated passages."""
    page = Page(f"{TITLE} “{result.concept}”")
    page.add_text(_format_answer(result))
    page.add_text(
        f"{len(result.ratings)} passages are model-labelled: {result.rater} rated each from 0 to 10, and the "
        f"{(result.ratings >= result.least_rating).mean():.0%} rated {result.least_rating:g} or more count as the "
        "concept. Features are chosen on half of them and scored on the rest. "
        f"The text is {text_name}."
    )
    for name, cover in result.covers.items():
        page.add_heading(name)
        page.add_text("Each row adds one feature to the set." if cover.columns else "No feature is precise enough.")
        rows = [
            {"block/feature": feature, "sensitivity": sensitivity, "precision": precision, "base rate": cover.base_rate}
            for feature, sensitivity, precision in zip(result.features[name], cover.sensitivity, cover.precision)
        ]
        page.add_table(rows)
    page.add_heading("The highest-rated passages")
    page.add_table([{"rating": rating, "passage": passage} for rating, passage in result.examples])
    return page
