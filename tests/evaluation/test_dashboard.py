"""Browser tests that compare the dashboard with the records that it displays."""

import re
import shutil

import pytest

import dictlearn
from dictlearn.cli import main
from dictlearn.dashboard.site import write_dashboard
from dictlearn.features.labels import FamilyMembership, ManualLabel
from support import get_scope, read_prose, write_rows

HTML_INJECTION = '</script><img src=x onerror="alert(1)"> <b>bold</b> &amp; <!--\nzebra'


@pytest.fixture(scope="module")
def site(tiny_run, tmp_path_factory):
    directory, dictionary = tmp_path_factory.mktemp("dashboard"), tiny_run / "dictionaries" / "wcc-64"
    text = write_rows(directory / "rows.jsonl", [HTML_INJECTION] * 30 + [read_prose()[0][:80], read_prose()[1][:80]])
    main(["dashboard", str(dictionary), "--text", str(text), "--out", str(directory / "site")])
    return directory / "site/index.html", dictlearn.Features(dictionary).gather(text)


def get_listed_features(page):
    page.locator("#view:not([aria-busy]) table").first.wait_for()
    page.wait_for_timeout(200)
    return page.locator("#view table").first.locator("td:first-child").all_inner_texts()


def test_feature_page_shows_distinct_escaped_examples(site, open_page):
    path, records = site
    row = records.table().sort_values("rate").iloc[-1]
    page, record = open_page(path, f"#{row.layer}/{row.feature}"), records[row.layer, row.feature]
    first = page.locator(".tokens").first
    assert first.inner_text() == record.examples[0].text.replace("\n", "⏎") and first.bounding_box()["y"] < 400
    top = page.locator(".tokens").all_inner_texts()[: len(record.examples)]
    assert len(set(top)) == len(top) and not page.locator("main img, main b").count()


def test_sort_and_filters_match_records_and_persist_in_url(site, open_page):
    path, records = site
    page, table = open_page(path), records.table()
    page.get_by_label("Block").select_option("1")
    page.get_by_label("Sort").select_option("strongest")
    page.get_by_label("Least rate").fill("0.05")
    expected = table[(table.layer == 1) & (table.rate >= 0.05)].sort_values("peak", ascending=False)
    assert get_listed_features(page) == [f"1/{index}" for index in expected.feature] != []
    page.locator("#view td a").first.click()
    page.get_by_text("Top examples").wait_for()
    page.go_back()
    page.reload()
    assert len(get_listed_features(page)) == len(expected) and page.get_by_label("Least rate").input_value() == "0.05"


@pytest.mark.parametrize(("query", "text"), [(r"\n", "\n"), ('" the"', " the"), ("ZEBRA", None)])
def test_search_finds_newlines_quoted_tokens_and_words(site, open_page, query, text):
    path, records = site
    page, table = open_page(path), records.table()
    page.get_by_label("Search").fill(query)
    results = get_listed_features(page)
    if text:
        expected = {f"{row.layer}/{row.feature}" for row in table.itertuples() if text in row.fires_on}
        assert expected and set(results[: len(expected)]) == expected
    else:
        matching = [
            name
            for name in results
            if any("z" in example.text for example in records[name].examples + records[name].sampled)
        ]
        assert matching == results != []


def test_search_defaults_to_activating_token_and_gives_reasons(site, open_page):
    path, records = site
    page, table = open_page(path), records.table()
    by_name = {f"{row.layer}/{row.feature}": records[row.layer, row.feature] for row in table.itertuples()}
    examples = {name: record.examples + record.sampled for name, record in by_name.items()}
    by_token = {name for name in examples if any("\n" in example.token for example in examples[name])}
    by_context = {name for name in examples if any("\n" in example.text for example in examples[name])}
    page.get_by_label("Search").fill(r"\n")
    page.get_by_label("Sort").select_option("rarest")
    assert set(get_listed_features(page)) == by_token and 0 < len(by_token) < len(by_context)
    assert all(reason.startswith(r'fires on "\n" in ') for reason in page.locator("td:nth-child(2)").all_inner_texts())
    page.get_by_role("link", name=f"context ({len(by_context)})").click()
    assert set(get_listed_features(page)) <= by_context and page.get_by_label("Match").input_value() == "context"
    assert page.locator("td:nth-child(2)").first.inner_text().startswith("in the context of ")


def test_back_restores_scroll_offset(site, open_page):
    page = open_page(site[0])
    link = page.locator("#view td a").nth(90)
    link.scroll_into_view_if_needed()
    offset = page.evaluate("scrollY")
    link.click()
    page.get_by_text("Fired on").wait_for()
    assert page.evaluate("scrollY") == 0 < offset
    page.go_back()
    page.wait_for_function(f"scrollY === {offset}", timeout=5000)


def test_feature_shows_each_family_with_its_tokens(site, open_page, tmp_path):
    records = site[1]
    row = next(row for row in records.table().itertuples() if "\n" in row.fires_on)
    feature = dictlearn.Feature(row.layer, row.feature)
    families = [
        FamilyMembership(name, field, scope=get_scope(name))
        for name, field in [("table_row", (1, 2)), ("line_width", (100, 150))]
    ]
    write_dashboard(tmp_path, "name", records, {feature: [*families, ManualLabel("my label")]})
    names = ["line width 100 to 150, on newline tokens", "table row 1 to 2, on a table's separators"]
    page = open_page(tmp_path / "index.html", "#?kind=labelled")
    assert page.locator("td:nth-child(2)").inner_text().splitlines() == ["my label", *names]
    page.locator("td a").click()
    page.get_by_text("my label. Fired on").wait_for()
    cells = page.locator("#view table").first.locator("td").all_inner_texts()
    assert cells[::3] == names and cells[2::3] == [r'"\n"', ""] and cells[4].startswith("0 of ")


def test_dashboard_reports_missing_shard_and_unknown_feature(site, open_page, tmp_path):
    shutil.copytree(site[0].parent, tmp_path / "site")
    (tmp_path / "site/data/1.js").unlink()
    assert "no feature 9/1" in open_page(tmp_path / "site/index.html", "#9/1").get_by_role("alert").inner_text()
    page = open_page(tmp_path / "site/index.html", "#0/1")
    page.get_by_text("Feature 0/1").wait_for()
    page.evaluate("location.hash = '2/63'")
    assert "1.js could not be loaded" in page.get_by_role(
        "alert"
    ).inner_text() and "Feature 0/1" not in page.inner_text("#view")


def test_labels_and_families_are_found_and_the_search_is_kept(site, open_page, tmp_path):
    first, second = dictlearn.Feature(0, 1), dictlearn.Feature(1, 2)
    names = {first: [ManualLabel(r'after "\n"')], second: [FamilyMembership("line_width", (100, 150))]}
    write_dashboard(tmp_path, "name", site[1], names)
    page = open_page(tmp_path / "index.html")
    page.get_by_label("Search").fill("line_width")
    assert get_listed_features(page) == [str(second)]
    page.get_by_label("Match").select_option("label")
    page.get_by_label("Search").fill(r"\n")
    assert get_listed_features(page) == [str(first)]
    page.locator("#view td a").click()
    page.get_by_role("link", name="Back to the results").click()
    assert get_listed_features(page) == [str(first)] and page.get_by_label("Search").input_value() == r"\n"
    page.get_by_role("link", name="All features").click()
    assert len(get_listed_features(page)) > 1
    page.get_by_label("Family").select_option("line width")
    assert get_listed_features(page) == [str(second)]


def test_sorted_search_lists_weak_matches_last(site, open_page):
    page = open_page(site[0], "#?q=e&sort=most+frequent&rows=1000")
    get_listed_features(page)
    counts = [text.split()[-4::2] for text in page.locator("#view td:nth-child(2)").all_inner_texts()]
    is_weak = [2 * int(matching) < int(total) for matching, total in counts]
    assert is_weak == sorted(is_weak) and set(is_weak) == {False, True}


def test_large_dashboard_loads_only_what_it_shows(site, open_page, tmp_path, monkeypatch):
    records = site[1]
    monkeypatch.setattr("dictlearn.dashboard.site.SHARD_SIZE", 4)
    monkeypatch.setattr("dictlearn.dashboard.site.SCAN_SIZE", 8)
    monkeypatch.setattr("dictlearn.dashboard.token_index.FILE_INTEGERS", 64)
    monkeypatch.setattr("dictlearn.features.neighbours.MAX_EXACT_FEATURES", 8)
    write_dashboard(tmp_path, "name", records, {})

    def list_loaded_files(page, kind):
        return [stem for stem in page.evaluate("Object.keys(DATA)") if re.fullmatch(rf"{kind}\d+", stem)]

    page = open_page(tmp_path / "index.html", "#?rows=8")
    assert len(get_listed_features(page)) == 8 and page.evaluate("Object.keys(DATA).length") == 3
    page = open_page(tmp_path / "index.html", "#1/1")
    page.get_by_text("Fired on").wait_for()
    assert list_loaded_files(page, "") == ["16"] and len(list_loaded_files(page, "rows-")) <= 7
    assert str(records[1, 1].neighbours[0].feature) in page.locator("#view td a").all_inner_texts()

    page = open_page(tmp_path / "index.html", '#?q="%5Cn"')
    expected = {f"{row.layer}/{row.feature}" for row in records.table().itertuples() if "\n" in row.fires_on}
    assert set(get_listed_features(page)) >= expected != set()
    assert len(list_loaded_files(page, "postings-")) == 1 and not list_loaded_files(page, "")
    page.get_by_role("link", name="context (not searched yet)").click()
    page.get_by_role("link", name="context beyond the first 8 features").click()
    page.get_by_role("link", name="context beyond the first 16 features").wait_for()
    assert len(list_loaded_files(page, "")) == 4
