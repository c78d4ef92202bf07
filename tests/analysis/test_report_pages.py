"""Browser tests of the reports against their JSON, on planted features and results. No model is run."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import sparse

from analysis.commands import run_analysis
from analysis.data.chunks import FeatureChunk
from analysis.data.variables import Axis
from analysis.families import concept_report as sensitivity
from analysis.families.concepts import SensitivityResult
from analysis.families.covering import CoveringSet
from analysis.families.definitions import Family
from analysis.families.findings import Study
from analysis.families.membership import search_family
from analysis.families.splitting import FeatureMatcher, classify_split
from analysis.families.study import _build_findings
from analysis.line_breaking import discovery_report as discovery
from analysis.line_breaking.discovery import Comparison, DiscoveryResult
from analysis.line_breaking.families import CATALOG, FAMILIES
from analysis.tasks import WRAPPED
from dictlearn.features.columns import FeatureColumns
from dictlearn.stats.intervals import Estimate
from support import create_random_dictionary, make_effects, wait_for_plot

DEPTH = Family(
    "depth", "tuned to the depth", WRAPPED, Axis.from_names("depth", [f"<d{i}>" for i in range(12)], "ordered")
)
BREAK_PREDICTOR = next(family for family in FAMILIES if family.name == "break_predictor")
DEPTH_FIELDS = {0: (0, 7), 1: (10, 11), 6: (0, 3), 7: (4, 7), 8: (10, 11)}  # by column; column 0 splits into 6 and 7
PREDICTOR_COLUMN, COLUMN_COUNT = 9, 18
DOCUMENT_COUNT, DOCUMENT_TOKENS = 40, 150

# Returns the number of points of the edges that lie inside a label's bounding box.
COUNT_CROSSINGS = """plot => {
  const boxes = [...plot.querySelectorAll(".textpoint text")].map(text => text.getBoundingClientRect());
  const points = [...plot.querySelectorAll(".js-line")].flatMap(line => Array.from(
    { length: line.getTotalLength() }, (_, i) => line.getPointAtLength(i).matrixTransform(line.getScreenCTM())));
  const isInside = ({ x, y }) => boxes.some(box => box.left < x && x < box.right && box.top < y && y < box.bottom);
  return [points.length, points.filter(isInside).length];
}"""


def plant_chunk(seed):
    rng, document = np.random.default_rng(seed), np.arange(DOCUMENT_COUNT).repeat(DOCUMENT_TOKENS)
    ranges = {"depth": (0, 12), "characters_remaining": (0, 15), "next_word_length": (2, 13), "line_width": (15, 40)}
    labels = {name: rng.integers(*bounds, len(document)).astype(float) for name, bounds in ranges.items()}
    labels["overflow"] = labels["new_overflow"] = labels["next_word_length"] - labels["characters_remaining"]
    labels |= {"source": document, "token": rng.integers(0, 5, len(document))}
    acts = (rng.random((len(document), COLUMN_COUNT)) < 0.01).astype(np.float32)
    for column, (low, high) in DEPTH_FIELDS.items():
        acts[:, column] += (low <= labels["depth"]) & (labels["depth"] <= high)
    acts[:, PREDICTOR_COLUMN] += labels["overflow"] > 0
    return FeatureChunk(labels, sparse.csr_array(acts), document, np.full(len(document), " a", object))


def plant_study(families):
    """Search two dictionaries of planted activations for `families`."""
    columns = FeatureColumns(
        {"small": create_random_dictionary(features=2), "large": create_random_dictionary(features=4)}
    )
    study = Study("planted", "text", "other text", columns, {"wcc": ["small", "large"]}, CATALOG)
    splits = [[plant_chunk(seed)] for seed in range(3)]
    for family in families:
        result = search_family(family, splits, [*columns.ranges.values()], lambda label, column: make_effects(1, 0))
        findings = study.findings[family.name] = _build_findings(family, result, columns)
        acts = splits[1][0].acts[:, [candidate.column for candidate in findings.candidates]]
        correlation = np.corrcoef(acts.toarray().T)
        matcher = FeatureMatcher(findings.candidates, correlation, correlation)
        findings.splits = {"wcc": matcher.find_splits([*findings.members.values()])}
    return study


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    """A function that runs the command on planted families, and returns the contents of families.json."""

    def run_command(*families):
        monkeypatch.setattr("analysis.outputs.find_families", lambda *_, **__: plant_study(families))
        run_analysis("feature_families", [str(tmp_path), "--out", str(tmp_path)])
        return json.loads((tmp_path / "families.json").read_text())

    return run_command


def format_feature(entry):
    return f"{entry['layer']}/{entry['feature']}"


def test_split_tree_matches_json_and_edges_avoid_labels(write_report, tmp_path, open_page):
    results, page = write_report(DEPTH), open_page(tmp_path / "report.html")
    splits = results["families"]["depth"]["splits"]
    assert [(split["kind"], len(split["children"])) for split in splits] == [("finer fields", 2), ("persists", 1)]
    tree = wait_for_plot(page, "what becomes of it")
    small, large = (results["dictionaries"][name]["depth"] for name in ("small", "large"))
    assert tree.locator(".textpoint text").all_text_contents() == [
        *(f"{format_feature(member)} [{member['field_name']}] {split['kind']}" for member, split in zip(small, splits)),
        *(f"{format_feature(member)} [{member['field_name']}]" for member in large),
    ]
    point_count, crossing_count = tree.evaluate(COUNT_CROSSINGS)
    assert point_count > 300 and crossing_count == 0 and tree.locator(".js-line").count() == 3
    curves = wait_for_plot(page, "what it splits into")
    assert curves.locator(".legendtext").all_text_contents() == [
        f"parent {format_feature(splits[0])}",
        *map(format_feature, splits[0]["children"]),
    ]
    assert curves.locator(".xtick").first.text_content() == "<d0>"


def test_report_and_output_open_with_table_of_families(write_report, tmp_path, open_page, capsys):
    results, page = write_report(DEPTH, BREAK_PREDICTOR), open_page(tmp_path / "report.html")
    counts = [len(by_family["depth"]) for by_family in results["dictionaries"].values()]
    assert counts == [2, 3] and len(results["dictionaries"]["large"]["break_predictor"]) == 1
    expected = [
        ["Break predictor", "1 in large", "1 of 1", "not tested", "0 → 1"],
        ["Depth", "3 in large", "3 of 3", "not tested", "2 → 3: 1 split into finer fields, 1 kept"],
    ]
    tables = page.locator("main > .scroll")
    assert [tables.nth(index).locator("td").all_inner_texts() for index in (0, 1)] == expected
    assert page.locator("noscript + .scroll").count() == 1 and not page.locator("details[open]").count()
    lines = capsys.readouterr().out.splitlines()
    assert [[cell.strip() for cell in lines[index].split("|")[1:-1]] for index in (2, 6)] == expected


def test_feature_keeps_its_colour_and_tree_csv_has_every_feature(write_report, tmp_path, open_page):
    write_report(DEPTH)
    page = open_page(tmp_path / "report.html")
    get_colours = "plot => Object.fromEntries(plot.data.filter(t => t.name).map(t => [t.name, t.line.color]))"
    captions = "Tuning curves", "on another genre", "what it splits into"
    card, transfer, split = (wait_for_plot(page, caption).evaluate(get_colours) for caption in captions)
    assert card == transfer and len(set(card.values())) == len(set(split.values())) == 3
    assert len(card.items() & split.items()) == 2
    with page.expect_download() as download:
        page.locator("figure.wide").get_by_role("button", name="CSV").click()
    _, *rows = csv.reader(download.value.path().read_text().splitlines())
    assert [(row[0], bool(row[2])) for row in rows] == [("small", False)] * 2 + [("large", True)] * 3


def test_nested_fields_are_finer_fields():
    first, second = (plant_study([DEPTH]).findings["depth"].get_members(name)[0] for name in ("small", "large"))
    assert (first.tuning.field, second.tuning.field) == ((0, 7), (0, 3))
    assert classify_split([first, second]) == "finer fields" and classify_split([first, first]) == "same field"


def test_control_character_in_name_stays_text(write_report, tmp_path, open_page, capsys):
    axis = DEPTH.axis._replace(names=[f"\x1b[31m{index}" for index in range(12)])
    write_report(Family("de\x1b[2Jpth", "tuned", WRAPPED, axis))
    output, page = capsys.readouterr().out, open_page(tmp_path / "report.html")
    assert "\x1b" not in output and "De␛[2jpth" in output
    with page.expect_download() as download:
        page.get_by_role("button", name="SVG").first.click()
    assert "␛[31m0" in ElementTree.parse(download.value.path()).getroot().itertext()


def test_break_predictor_matches_json_and_reports_of_either_title_replace_each_other(write_report, tmp_path, open_page):
    write_report(DEPTH)
    assert open_page(tmp_path / "report.html").title() == "Feature families in planted"
    results, page = write_report(BREAK_PREDICTOR), open_page(tmp_path / "report.html")
    (member,) = results["dictionaries"]["large"]["break_predictor"]
    assert page.title() == "Line-breaking features in planted" and format_feature(member) == "0/3"
    table = page.locator("details details table").first
    row = dict(zip(table.locator("th").all_inner_texts(), table.locator("td").all_inner_texts()))
    assert (row["block/feature"], row["field"]) == ("0/3", member["field_name"]) and member["field"][0] == 1
    shown = float(row["effect"]), float(row["newline logit"]), float(row["edge shift"].split()[0])
    assert shown == pytest.approx((member["effect"], member["newline_logit"], member["edge_shift"]["value"]), 5e-3)
    write_report(DEPTH)
    assert open_page(tmp_path / "report.html").title() == "Feature families in planted"


def test_discovery_and_sensitivity_reports_open_with_answer(tmp_path, open_page):
    comparison = Comparison(Estimate(0.75, 0.1), Estimate(0.25, 0.05))
    paths = dict.fromkeys(discovery.STAGE_LABELS, comparison)
    discovery.build_report(DiscoveryResult("m", "text", 8, None, paths, {}, Estimate(0.5, 0.1))).write(
        tmp_path / "d.html"
    )
    page = open_page(tmp_path / "d.html")
    assert "newline in 75% ± 10% (control 25% ± 5%)" in page.locator("noscript + p").inner_text()
    assert wait_for_plot(page, "each path").evaluate("plot => plot.data[1].error_y.array") == [0.05] * 4
    covers = {"a": CoveringSet([1, 2], [0.5, 0.8], [0.9, 0.7], 0.1), "b": CoveringSet([], [], [], 0.1)}
    result = SensitivityResult("war", "rater", "", 5, np.arange(10), covers, {"a": ["0/1", "0/2"], "b": []}, [])
    sensitivity.build_report(result, "text").write(tmp_path / "s.html")
    answer = open_page(tmp_path / "s.html").locator("noscript + p").inner_text()
    assert "2 features of a fires on 80%" in answer and "precision of 70%" in answer
