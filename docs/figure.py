"""Draw the README's figure, after `make demo` and `make control`: python docs/figure.py. Needs Chromium on PATH."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import sync_playwright

from dictlearn.pages import Page

DEMO_PATH, CONTROL_PATH = "runs/demo/families/families.json", "runs/control/run/families/families.json"
PANELS = [
    ("character_count", "characters since the newline", DEMO_PATH, "wcc-1024", "pythia-70m"),
    ("line_width", "line width, on newlines", DEMO_PATH, "wcc-1024", "pythia-70m"),
    ("boundary", "characters remaining", DEMO_PATH, "wcc-1024", "pythia-70m"),
    (
        "break_predictor",
        "next word's length less characters remaining",
        CONTROL_PATH,
        "wcc-128",
        "a model made for the purpose",
    ),
]
MAX_CURVES = 6


def build_curve(member):
    """Return a member's tuning curve divided by its peak, omitting bins with fewer than 20 tokens."""
    mean, error = (np.array(member["curve"][part], float) for part in ("mean", "error"))
    mean[np.array(member["curve"]["tokens"]) < 20] = np.nan
    peak = np.nanmax(mean)
    return {
        "name": f"{member['layer']}/{member['feature']}",
        "x": member["curve"]["x"],
        "y": mean / peak,
        "error": error / peak,
    }


page = Page("")
with page.add_row():
    for family, axis, path, dictionary, model in PANELS:
        members = json.loads(Path(path).read_text())["dictionaries"][dictionary][family]
        strongest = sorted(members, key=lambda member: (not member["transfer"]["holds"], -member["effect"]))[
            :MAX_CURVES
        ]
        curves = [build_curve(member) for member in sorted(strongest, key=lambda member: member["peak"])]
        page.add_line_chart(
            f"{family.replace('_', ' ').capitalize()} features, in {model}", axis, "mean / peak", curves
        )

with TemporaryDirectory() as directory, sync_playwright() as playwright:
    page.write(Path(directory, "page.html"))
    tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
        viewport={"width": 1200, "height": 900}
    )
    tab.goto(Path(directory, "page.html").as_uri())
    tab.add_style_tag(content="button { display: none } .plot { height: 260px }")
    tab.evaluate("dispatchEvent(new Event('resize'))")
    tab.wait_for_timeout(2000)
    tab.locator(".row").screenshot(path=Path(__file__).with_name("families.png"))
