"""Browser tests that compare the graph page with graph.json."""

import json
import struct
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from xml.etree import ElementTree

import pytest

import dictlearn
from dictlearn.attribution.neuronpedia import serialize_graph
from dictlearn.features.labels import FamilyMembership
from dictlearn.graph_viewer.page import write_page

PROMPT = "the value </script><img src=x onerror=alert(1)>\x07 of\nthe"
GROUP_NAMES = ["<b>early</b> & co", "late"]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def features(tiny_run):
    features = dictlearn.Features(dictlearn.load(tiny_run / "dictionaries/wcc-64"))
    features.gather(None, 500)
    return features


@pytest.fixture(scope="module")
def saved(features, tmp_path_factory):
    """A page with several outputs, and two groups whose blocks interleave, so that each can feed the other."""
    graph, path = features.attribute(PROMPT, 60), tmp_path_factory.mktemp("page") / "index.html"
    pruned = graph.pruned(0.95, 0.999)
    graph_json = serialize_graph(graph, pruned, {}, {})
    feature_nodes = sorted(filter(lambda node: node["activation"], graph_json["nodes"]), key=lambda n: n["influence"])
    ids = [node["node_id"] for node in feature_nodes]
    groups = [[name, *ids[start:12:2]] for start, name in enumerate(GROUP_NAMES)]
    graph_json["qParams"] |= {"supernodes": groups, "pinnedIds": ids[:12]}
    write_page(path, features, graph, pruned, graph_json, None)
    outputs = [node["node_id"] for node in graph_json["nodes"] if node["feature_type"] == "logit"]
    assert len(outputs) > 3
    return SimpleNamespace(
        path=path, graph=graph, pruned=pruned, json=graph_json, groups=groups, outputs=outputs, unpinned_ids=ids[12:]
    )


def parse_number(text):
    return float(text.replace("−", "-").replace(",", ""))


def read_rows(page, selector):
    return page.eval_on_selector_all(
        f"{selector} tr:has(td)", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def click_node(page, node_id, **options):
    page.locator(f"[data-id='{node_id}']").click(**options)


def download_file(page, button_name):
    with page.expect_download() as download:
        click_button(page, button_name)
    return Path(download.value.path()).read_bytes()


def load_groups(page, content):
    with page.expect_file_chooser() as chooser:
        click_button(page, "Load groups")
    chooser.value.set_files({"name": "groups.json", "mimeType": "application/json", "buffer": content})


def sum_links(links, names):
    """Return the summed weights by (source name, target name), for the nodes that `names` maps to a name."""
    sums = defaultdict(float)
    for link in links:
        if link["source"] in names and link["target"] in names:
            sums[names[link["source"]], names[link["target"]]] += link["weight"]
    return sums


def test_saved_diagram_matches_json(saved, open_page):
    page, links = open_page(saved.path), saved.json["links"]
    names = {node_id: name for name, *ids in saved.groups for node_id in ids} | {
        node_id: f"output {json.dumps(output.label, ensure_ascii=False)}"
        for node_id, output in zip(saved.outputs[:3], saved.graph.outputs)
    }
    sums, magnitudes = sum_links(links, names), defaultdict(float)
    for link in links:
        magnitudes[names.get(link["target"])] += abs(link["weight"])
    shares = {pair: abs(weight) / magnitudes[pair[1]] for pair, weight in sums.items()}
    expected = {pair: sums[pair] for pair in sums if pair[0] != pair[1] and shares[pair] >= 0.02}

    svg = ElementTree.fromstring(download_file(page, "Save SVG"))
    labels = {
        (group.get("data-source"), group.get("data-target")): [text.text for text in group.iter(SVG + "text")]
        for group in svg.findall(".//*[@class='edge']")
    }
    assert {pair: parse_number(lines[0]) for pair, lines in labels.items()} == pytest.approx(expected, rel=0.01)
    assert len({target for _, target in expected}) >= 4
    for pair, lines in labels.items():
        assert int(lines[1].partition("%")[0]) == pytest.approx(100 * shares[pair], abs=0.6)
    table = [parse_number(row[2]) for row in read_rows(page, "#summed-edges")]
    assert sorted(table) == pytest.approx(sorted(sums.values()), rel=0.01)
    prompt = "".join(text.text or "" for text in svg.findall(".//*[@data-position]"))
    assert prompt.translate(str.maketrans("⏎\xa0␇", "\n \x07")) == "".join(saved.json["metadata"]["prompt_tokens"])
    assert f"{len(saved.outputs) - 3} more output" in " ".join(svg.find(".//*[@class='key']").itertext())
    assert not page.locator("main img, main b").count()

    png_size = struct.unpack(">II", download_file(page, "Save PNG")[16:24])
    assert png_size == (3 * int(svg.get("width")), 3 * int(svg.get("height")))


def test_diagram_boxes_and_labels_do_not_overlap(saved, open_page):
    pinned_ids = [*saved.outputs, *saved.unpinned_ids[:8]]
    page = open_page(saved.path, "#" + quote(json.dumps({"pinnedIds": pinned_ids})))
    assert page.locator("#diagram .unit").count() == len(pinned_ids) + 2
    boxes = page.eval_on_selector_all(
        "#diagram :is(.unit, .edge, .prompt, .key)", "items => items.map(item => item.getBoundingClientRect().toJSON())"
    )
    frame = page.evaluate("document.getElementById('diagram').getBoundingClientRect().toJSON()")
    for index, box in enumerate(boxes):
        for low, high in ("left", "right"), ("top", "bottom"):
            assert frame[low] <= box[low] and box[high] <= frame[high]
        for other in boxes[:index]:
            is_left_or_right = box["right"] <= other["left"] or other["right"] <= box["left"]
            assert is_left_or_right or box["bottom"] <= other["top"] or other["bottom"] <= box["top"]


def test_answer_names_the_largest_input(saved, open_page):
    links = [link for link in saved.json["links"] if link["target"] == saved.outputs[0]]
    largest = max(links, key=lambda link: link["weight"])
    page = open_page(saved.path, "#" + quote(json.dumps({"supernodes": [["mine", largest["source"]]]})))
    first_sentence = page.locator("main p").first.inner_text().partition(". ")[0].rstrip(".")
    subject, _, weight = first_sentence.rpartition(", ")
    assert subject.endswith("the group “mine”") and parse_number(weight) == pytest.approx(largest["weight"], rel=0.01)


def test_panel_rows_sum_to_the_models_value(saved, open_page):
    page, graph = open_page(saved.path), saved.graph
    node_indices = dict(zip((node["node_id"] for node in saved.json["nodes"]), saved.pruned.nodes.tolist()))
    assert page.locator("#graph .token").count() == len(graph.prompt.ids)
    targets = [link["target"] for link in saved.json["links"]]
    for node_id in saved.outputs[1], saved.groups[0][1], max(targets, key=targets.count):
        page.keyboard.press("Escape")
        click_node(page, node_id)
        weights = [link["weight"] for link in saved.json["links"] if link["target"] == node_id]
        weights.sort(key=abs, reverse=True)
        value = float(graph.values[node_indices[node_id]])
        *rows, total = read_rows(page, "#inputs")
        terms = [parse_number(row[1]) for row in rows]
        assert terms[:-3] == pytest.approx([*weights[:15], *([sum(weights[15:])] if weights[15:] else [])], rel=0.01)
        assert parse_number(total[1]) == pytest.approx(value, rel=0.01)
        assert sum(terms) == pytest.approx(value, abs=0.005 * sum(map(abs, terms)))
        for _, weight, loadings in rows[: len(weights[:15])]:
            parts = [parse_number(line.rpartition(" ")[2]) for line in loadings.split("\n")]
            assert sum(parts) == pytest.approx(parse_number(weight), abs=0.011 * sum(map(abs, parts)))
    page.locator("#inputs button").click()
    assert len(weights) > 15 and len(read_rows(page, "#inputs")) == len(weights) + 4


def test_search_selection_and_dashboard_link(saved, open_page):
    page, node_id = open_page(saved.path), saved.groups[1][1]
    feature, initial_heading = "/".join(node_id.split("_")[:2]), page.inner_text("#panel > h3")
    page.set_viewport_size({"width": 1200, "height": 400})  # The panel must be taller than the window to scroll.
    assert page.evaluate("panel.scrollTop = 10, panel.scrollTop") == 10
    page.get_by_label("Search nodes").fill("LATE")
    assert len(read_rows(page, "#matches")) == len(saved.groups[1]) - 1
    page.get_by_label("Search nodes").fill(f"{feature} at")
    page.locator("#matches a").first.click()
    page.locator("#panel > h3", has_text=feature).wait_for()
    assert page.evaluate("panel.scrollTop") == 0
    assert page.get_by_role("link", name="dashboard").get_attribute("href") == f"../dashboard/index.html#{feature}"
    page.keyboard.press("Escape")
    assert page.inner_text("#panel > h3") == initial_heading


def test_groups_take_only_ticked_pins_and_round_trip_through_python(saved, open_page, tmp_path):
    page, (ticked_id, other_id) = open_page(saved.path), saved.unpinned_ids[:2]
    click_button(page, "Clear pins")
    page.reload()
    identity = {"dictionary_fingerprint": saved.graph.fingerprint}
    assert json.loads(download_file(page, "Save groups")) == {"supernodes": [], "pinnedIds": []} | identity
    for node_id in ticked_id, other_id:
        click_node(page, node_id, modifiers=["Shift"])
    page.locator(f"#pinned [value='{ticked_id}']").check()
    page.get_by_label("Group name").fill("数 mine")
    click_button(page, "Group")
    content = download_file(page, "Save groups")
    assert (
        json.loads(content) == {"supernodes": [["数 mine", ticked_id]], "pinnedIds": [ticked_id, other_id]} | identity
    )

    click_button(page, "Reset")
    click_button(page, "Pin the next 3 by influence")
    pinned_ids = saved.json["qParams"]["pinnedIds"] + saved.unpinned_ids[:3]
    assert (
        json.loads(download_file(page, "Save groups"))
        == {"supernodes": saved.groups, "pinnedIds": pinned_ids} | identity
    )

    (tmp_path / "page.json").write_bytes(content)
    saved.graph.load_groups(tmp_path / "page.json")
    saved.graph.save_groups(tmp_path / "python.json")
    load_groups(page, (tmp_path / "python.json").read_text(encoding="utf-8").encode("utf-16"))
    page.get_by_label("Rename 数 mine").wait_for()
    page.reload()
    assert json.loads(download_file(page, "Save groups"))["supernodes"] == [["数 mine", ticked_id]]


def test_redraw_keeps_input_and_group_names_stay_distinct(saved, open_page):
    page, node_id = open_page(saved.path), saved.groups[0][1]
    page.locator(f"#pinned [value='{node_id}']").check()
    page.get_by_label("Group name").fill("\x1b[31mred")
    click_button(page, "Pin the next 3 by influence")
    assert page.locator("#pinned :checked").get_attribute("value") == node_id
    diagram, window = page.locator("#diagram").bounding_box(), page.viewport_size
    assert diagram["x"] + diagram["width"] <= window["width"] and diagram["height"] <= window["height"]
    click_button(page, "Group")
    assert not page.locator("#pinned :checked").count() and not page.get_by_label("Group name").input_value()
    assert "␛[31mred" in ElementTree.fromstring(download_file(page, "Save SVG")).itertext()

    page.get_by_label("Rename late").fill(GROUP_NAMES[0])
    page.keyboard.press("Enter")
    alert = page.get_by_role("alert")
    assert "already a group" in alert.inner_text() and page.evaluate("scrollY") > 0 <= alert.bounding_box()["y"]
    groups = json.loads(download_file(page, "Save groups"))["supernodes"]
    assert [group[0] for group in groups] == [*GROUP_NAMES, "\x1b[31mred"]


def test_diagram_gives_the_variable_of_a_field(tiny_run, open_page, tmp_path):
    features = dictlearn.Features(dictlearn.load(tiny_run / "dictionaries/wcc-64"))
    features.gather(None, 500)
    graph = features.attribute(PROMPT, 20)
    node = graph.nodes[len(graph.outputs)]
    membership = FamilyMembership("boundary", (0, 9), None, {"token": "", "context": ""}, "characters_remaining")
    graph.families = features.families = {node.feature: [membership]}
    graph.set_group("boundary", [node])
    page = open_page(dictlearn.write_graph_page(features, graph, tmp_path / "graph"))
    assert "characters remaining 0 to 9" in " ".join(page.locator(".unit text").all_text_contents())
    click_node(page, graph.node_ids[node])
    assert "dot product with this feature's decoder" in page.inner_text("#panel")


def test_bad_link_or_groups_file_gives_a_message(saved, open_page):
    page = open_page(saved.path, "#" + quote(json.dumps({"supernodes": saved.groups}))[:-20])
    assert "incomplete" in page.get_by_role("alert").inner_text() and page.locator("#pinned .group").count() == 2
    node_id = saved.unpinned_ids[0]
    for groups, expected in [
        ([1], '"supernodes" to be a list'),
        ({"supernodes": [["a", node_id], ["b", node_id]]}, f"{node_id} is in more than one group"),
        ({"supernodes": [["a", node_id]], "dictionary_fingerprint": "0" * 32}, "another dictionary"),
        ({"supernodes": [["a", "9_9_9"]]}, "none of its nodes"),
        ({"supernodes": [["a", "9_9_9", node_id]]}, "1 node that this graph does not have: 9_9_9"),
    ]:
        assert page.locator("#pinned .group").count() == 2
        load_groups(page, json.dumps(groups).encode())
        page.get_by_role("alert").filter(has_text=expected).wait_for()
    assert page.locator("#pinned .group").count() == 1


def test_logit_difference_shows_no_probability(features, open_page, tmp_path):
    graph = features.attribute("the value", 5, (" of", " the"))
    pruned = graph.pruned()
    write_page(tmp_path / "index.html", features, graph, pruned, serialize_graph(graph, pruned, {}, {}), None)
    assert open_page(tmp_path / "index.html").text_content("#panel > h3") == 'output " of less  the"'
