"""A graph's node is named and grouped by the family that applies at its token, or by none."""

import json
import re

import pytest

import dictlearn
from analysis.data.tasks import Scope, Task
from analysis.data.variables import Axis
from analysis.families.definitions import Family
from analysis.line_breaking.families import FAMILIES
from dictlearn.attribution.neuronpedia import serialize_graph
from dictlearn.features.labels import FamilyMembership
from support import create_random_dictionary, get_scope

PROSE, CODE = "one | two\nthree four\nfive", "def f(x):\n    return x"
TABLE = "| a | b |\n| --- | --- |\n| c | d |"


def split_tokens(text):
    return re.findall(r"\n| ?\w+| ?[^\w\s]+| ", text)


def select_tokens(scope, text):
    pieces = split_tokens(text)
    return [
        piece
        for end, piece in enumerate(pieces, 1)
        if FamilyMembership("", (0, 1), scope=scope).applies_at(piece, "".join(pieces[:end]))
    ]


def test_every_built_in_family_has_a_scope():
    assert all(family.scope for family in FAMILIES)


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("line_width", PROSE, ["\n", "\n"]),
        ("line_width", CODE, []),
        ("boundary", PROSE, ["three", " four", "five"]),
        ("boundary", "one line only", []),
        ("table_row", PROSE, []),
        ("table_row", TABLE, ["|", " |", " |"]),
        ("table_row", TABLE + "\n\nx | y", ["|", " |", " |"]),
        ("bracket_depth", "a (short) remark", []),
        ("indentation_depth", CODE, ["(", "x", "):", " return", " x"]),
    ],
)
def test_built_in_scope_selects_tokens(family, text, expected):
    assert select_tokens(get_scope(family), text) == expected


def test_custom_variable_applies_as_declared_or_at_its_names_or_nowhere():
    task = Task("custom", None, None, scopes={"depth": Scope(r"\S", r"\n  ")})
    axes = Axis("depth", range(3)), Axis.from_names("month", ["May", "June"]), Axis("other", range(3))
    depth, month, other = (Family("name", "", task, axis).scope for axis in axes)
    assert select_tokens(depth._asdict(), "x y\n  z") == [" z"]
    assert select_tokens(month._asdict(), "Mayor in May") == [" May"]
    assert other is None and not select_tokens(other, "a b")
    assert dict([FamilyMembership("boundary", (0, 9), "0 to 9")]) == {"boundary": (0, 9)}
    with pytest.raises(dictlearn.UserError, match=r"scope of 'depth' has the invalid pattern '\('"):
        Task("custom", None, None, scopes={"depth": Scope("(")})


def test_graph_names_each_node_by_the_family_at_its_token(tiny, tmp_path):
    """Every feature is in three families. The strongest, table_row, applies nowhere in the prompt."""
    (dictionary := create_random_dictionary(width=32, model=tiny)).save(tmp_path)
    members = {
        family: [
            {"layer": layer, "feature": index, "field": [0, 9], "effect": effect}
            for layer in range(3)
            for index in range(24)
        ]
        for family, effect in [("table_row", 0.9), ("line_width", 0.5), ("boundary", 0.2)]
    }
    search = {"fingerprints": {"d": dictionary.compute_fingerprint()}, "text": "", "dictionaries": {"d": members}}
    search["families"] = {family: {"scope": get_scope(family)} for family in members}
    (tmp_path / "families").mkdir()
    (tmp_path / "families/families.json").write_text(json.dumps(search))
    features = dictlearn.Features(tmp_path, tiny)
    graph = features.attribute("of the\nof the", None, "\n")
    graph_json = serialize_graph(graph, graph.pruned(1, 1), {}, features.families)

    newline, expected = graph.prompt.pieces.index("\n"), {"": set(), "line width": set(), "boundary": set()}
    for node in filter(lambda node: node["activation"], graph_json["nodes"]):
        name = "" if node["ctx_idx"] < newline else "line width" if node["ctx_idx"] == newline else "boundary"
        assert node["clerp"] == (name and f"{name} 0 to 9")
        expected[name].add(node["node_id"])
    assert all(expected.values()) and expected.pop("")
    assert {name: set(ids) for name, *ids in graph_json["qParams"]["supernodes"]} == expected
    assert set(graph_json["qParams"]["pinnedIds"]) == expected["line width"] | expected["boundary"]
    assert {node.position > newline for node in graph.groups["boundary"]} == {True}
