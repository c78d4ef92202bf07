"""Draw the README's figure from the demo's family report: python docs/figure.py [RUN]. Needs Chromium on PATH."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", nargs="?", default="runs/demo", type=Path)
report_path = parser.parse_args().run.resolve() / "families/report.html"

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    tab = browser.new_page(viewport={"width": 1200, "height": 1400})
    tab.goto(report_path.as_uri())
    tab.add_style_tag(content="button, nav, main > .row ~ * { display: none } main { padding-bottom: 0 }")
    tab.locator(".card .main-svg").last.wait_for()
    tab.wait_for_timeout(2000)
    tab.locator("main").screenshot(path=Path(__file__).with_name("families.png"))
