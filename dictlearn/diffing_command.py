"""`dictlearn differences`: write differences.json and report.html, and print the largest differences."""

import argparse

from .api.features import open_features
from .diffing.page import add_differences, format_effects, format_rows
from .pages import Page, to_json_value
from .storage.files import write_json
from .storage.outputs import replace_results, resolve_results_directory
from .tables import escape_controls, format_table

TITLE, JSON_NAME = "Differences between", "differences.json"
PRINTED_COUNT = 5


def main(arguments: argparse.Namespace) -> None:
    directory = resolve_results_directory(arguments.out, arguments.dictionary, "differences")
    with replace_results(directory, TITLE, [JSON_NAME]) as staging:
        features = open_features(arguments)
        differences = features.rank_differences(arguments.text, arguments.tokens, arguments.column)
        effects = {
            feature: differences.confirm(feature) for feature in differences.findings[: max(0, arguments.confirm)]
        }
        names = [features.model.get_model(index).name for index in (0, 1)]
        tested = {feature: effect._asdict() | {"confirmed": effect.confirmed} for feature, effect in effects.items()}
        write_json(staging / JSON_NAME, to_json_value({"models": names, "effects": tested} | differences.to_json(), 6))
        page = Page(f"{TITLE} {names[0]} and {names[1]}")
        add_differences(page, differences, effects)
        page.write(staging / "report.html", charts=False)
    print(escape_controls(differences.summary), format_table(format_rows(differences, PRINTED_COUNT)), sep="\n")
    print(*(format_effects(*item) for item in effects.items()), directory / "report.html", sep="\n")
