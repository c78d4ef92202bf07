"""Tests of charts in a real browser against their input data."""

import csv
import json
import re

import numpy as np
import pytest

import dictlearn
from dictlearn.config.parser import flatten_settings
from dictlearn.config.schema import Config
from dictlearn.pages import Page
from dictlearn.pages.glossary import GLOSSARY
from dictlearn.training.curves import write_curves
from support import ROOT, read_metrics, wait_for_plot

INJECTION_TEXT = "=1+1<a href='x'><b>bold</b></a>"


def write_page(tmp_path, draw):
    draw(page := Page("A page"))
    page.write(tmp_path / "page.html")
    return tmp_path / "page.html"


def test_line_chart_fits_band_and_supports_isolate_zoom_export(tmp_path, open_page):
    series = [
        {"name": INJECTION_TEXT, "x": [1, 4], "edges": [0, 3, 6], "y": [1.0, 2.0], "error": [5.0, 0.5]},
        {"name": "other", "x": [1, 4], "y": [0.0, 1.5]},
    ]
    page = open_page(write_page(tmp_path, lambda page: page.add_line_chart("Curves", "count", "mean", series)))
    plot = wait_for_plot(page, "Curves")
    low, high = plot.evaluate("plot => plot.layout.yaxis.range")
    assert low <= -4 and high >= 6 and plot.evaluate("plot => plot.data[1].x") == [-0.5, 2.5, 2.5, 5.5]
    assert plot.locator(".legendtext").first.text_content() == INJECTION_TEXT and not plot.locator("svg a").count()
    plot.locator(".legendtoggle").last.dblclick()
    page.wait_for_function(
        "document.querySelector('.plot').data.filter(trace => trace.visible === 'legendonly').length === 3"
    )
    area = plot.locator(".nsewdrag")
    area.drag_to(area, source_position={"x": 40, "y": 40}, target_position={"x": 140, "y": 140}, force=True)
    assert not plot.evaluate("plot => plot.layout.xaxis.autorange")
    downloads = {}
    for kind in "CSV", "PNG", "SVG":
        with page.expect_download() as download:
            page.get_by_role("button", name=kind).click()
        downloads[kind] = download.value.path().read_bytes()
    assert downloads["PNG"][1:4] == b"PNG" and downloads["SVG"].startswith(b"<svg")
    assert list(csv.reader(downloads["CSV"].decode().splitlines()))[1] == [f"'{INJECTION_TEXT}", "1", "1", "5", ""]


def test_many_bands_appear_only_for_isolated_curve(tmp_path, open_page):
    series = [{"name": f"s{index}", "x": [0, 1], "y": [0, index], "error": [1, 1]} for index in range(6)]
    page = open_page(write_page(tmp_path, lambda page: page.add_line_chart("Curves", "x", "y", series)))
    plot = wait_for_plot(page, "Curves")
    assert plot.evaluate("plot => plot.data.filter(trace => trace.fill).map(trace => trace.opacity)") == [0] * 6
    plot.locator(".legendtoggle").first.dblclick()
    page.wait_for_function("document.querySelector('.plot').data[0].opacity === 1", timeout=5000)


def test_printing_draws_charts_that_were_never_in_view(tmp_path, open_page):
    def add_charts(page):
        for index in range(12):
            page.add_line_chart(f"Chart {index}", "x", "y", [{"name": "a", "x": [0, 1], "y": [0, index]}])

    page = open_page(write_page(tmp_path, add_charts))
    wait_for_plot(page, "Chart 0")
    count_curves = "document.querySelectorAll('.js-line').length"
    assert page.evaluate(count_curves) < 12
    page.evaluate(f"addEventListener('afterprint', () => {{ window.printedCount = {count_curves}; }})")
    page.pdf()
    assert page.evaluate("printedCount") == 12


def test_numbers_are_rounded_once(tmp_path, open_page):
    expected = {0.20554: "0.206", 0.205496: "0.205", 0.12349: "0.123", -0.0: "0", 1234.56: "1,235", -4e-4: "-0.0004"}

    def draw(page):
        page.add_table([{"value": value} for value in expected])
        page.add_line_chart("Curve", "x", "y", [{"name": "a", "x": [1], "y": [0.12349]}])

    page = open_page(write_page(tmp_path, draw))
    assert page.locator("td").all_inner_texts() == [*expected.values()]
    assert wait_for_plot(page, "Curve").evaluate("plot => plot.data[0].text[0]").endswith("y: 0.1235")


def test_saved_chart_has_title_complete_legend_distinct_colours_and_own_name(tmp_path, open_page):
    series = [{"name": f"3/{index}", "x": [0, 1], "y": [0, index]} for index in range(24)]

    def draw(page):
        for heading in "Count", "Width", "Width":
            page.add_heading(heading)
            page.add_line_chart(INJECTION_TEXT, "x", "y", series, note="A note.")

    page, file_names = open_page(write_page(tmp_path, draw)), set()
    for button in page.get_by_role("button", name="SVG").all():
        with page.expect_download() as download:
            button.click()
        file_names.add(download.value.suggested_filename)
    download.value.save_as(tmp_path / "chart.svg")
    image = open_page(tmp_path / "chart.svg")
    assert len(file_names) == 3 and image.locator(".gtitle").text_content() == INJECTION_TEXT
    assert image.locator(".gtitle-subtitle").text_content() == "A page · WidthA note."
    for chart in image.locator("svg").first, wait_for_plot(page, "bold"):
        entries, legend = chart.locator(".legendtext"), chart.locator(".legend .bg").bounding_box()
        assert entries.all_text_contents() == [curve["name"] for curve in series]
        last, frame = entries.last.bounding_box(), chart.bounding_box()
        assert last["y"] + last["height"] <= legend["y"] + legend["height"] <= frame["y"] + frame["height"] + 1
        assert len({*chart.locator(".legend .js-line").evaluate_all("all => all.map(line => line.style.stroke)")}) == 24


def test_3d_plot_hover_labels_point(tmp_path, open_page):
    points = np.array([[-1, -1, -1], [0, 0, 0], [1, 1, 1], [-1, 1, -1], [1, -1, 1]])
    series = {"name": "count", "points": points, "values": [10, 100, 30, 40, 50], "notes": [*"abcde"], "style": "cross"}
    page = open_page(
        write_page(tmp_path, lambda page: page.add_3d_plot("Helix", "count", [series | {"style": "line"}]))
    )
    scene = wait_for_plot(page, "Helix").locator("#scene").bounding_box()
    for offset in 1, 0:  # The point (0, 0, 0) is at the centre of the view.
        page.mouse.move(scene["x"] + scene["width"] / 2 + offset, scene["y"] + scene["height"] / 2)
        page.wait_for_timeout(300)
    assert page.locator(".hovertext").text_content() == "count: b"


def test_charts_render_lazily_on_scroll(tmp_path, open_page):
    def draw(page):
        for index in range(100):
            page.add_heatmap(f"Map {index}.", "x", "y", [1, 2], ["a"], [[index, np.nan]])

    page = open_page(write_page(tmp_path, draw))
    wait_for_plot(page, "Map 0.")
    assert page.locator(".js-plotly-plot").count() < 6
    assert wait_for_plot(page, "Map 99.").evaluate("plot => plot.data[0].z") == [[99, None]]


def test_training_page_plots_metrics(tiny_run, open_page):
    page = open_page(tiny_run / "training.html")
    assert page.title().endswith(dictlearn.load(tiny_run / "dictionaries/wcc-64").spec.models[0].name)
    curve = wait_for_plot(page, "FVU").evaluate("plot => plot.data[1].y")
    np.testing.assert_allclose(
        curve, [row["fvu"] for row in read_metrics(tiny_run) if row["dictionary"] == "wcc-64"], 1e-3
    )


@pytest.mark.parametrize(
    ("control", "has_summary", "l0_verdict"),
    [
        ("target", True, "Missed the target L0: falling (52.0 against 40). Reached the target L0 of 40: flat, noisy."),
        ("target", False, "Missed the target L0: falling (52.0 against 40). Reached the target L0 of 40: flat, noisy."),
        ("fixed", True, "No target L0 was set: flat, falling, noisy."),
    ],
)
def test_training_page_opens_with_target_and_convergence(tmp_path, open_page, control, has_summary, l0_verdict):
    """Every FVU curve is flat during the decay, so only the earlier steps distinguish them."""
    steps, l0 = np.arange(1, 101), {"flat": 41.0, "falling": 52.0, "noisy": 39.0}
    fvu = {"flat": 0.2 + 0.001 * (-1) ** steps, "falling": 1 / steps.clip(1, 70), "noisy": 0.2 + 0.1 * (-1) ** steps}
    rows = [
        {"dictionary": name, "step": step, "tokens": 10 * step, "fvu": value, "l0": l0[name]}
        for name in fvu
        for step, value in enumerate(fvu[name], 1)
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = {name: {"tokens": 99, "fvu": 0.20554, "l0": l0[name], "target_l0": 40} for name in l0 if has_summary}
    overrides = {"sparsity.control": control, "dictionary.target_l0": [40]}
    write_curves(
        tmp_path / "metrics.jsonl",
        summary,
        flatten_settings(Config()) | overrides,
        "some/model",
        tmp_path / "page.html",
    )
    page = open_page(tmp_path / "page.html")
    assert page.locator("noscript + p").inner_text() == (
        f"{l0_verdict} Converged: flat. Not converged, with the FVU still falling: falling. "
        "FVU too noisy to judge convergence: noisy."
    )
    assert page.title().endswith("on some/model")
    assert page.locator("td").all_inner_texts()[:3] == ["flat", "0.206" if has_summary else "–", "41"]
    if control == "target" and has_summary:
        assert wait_for_plot(page, "L0").evaluate("plot => plot.data[3].y") == [40, 40]


def test_docs_glossary_contains_page_terms():
    rows = dict(re.findall(r"^\| (.+?) \| (.+?) \|$", (ROOT / "docs/glossary.md").read_text(), re.M))
    assert GLOSSARY.items() <= rows.items()
