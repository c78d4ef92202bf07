"""Names that conflict with built-in ones, and single values passed for lists."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import analysis
from analysis.data.encoding import build_label_chunks, encode_batches
from analysis.data.labelling import generate_batches, label_text
from analysis.data.tasks import compute_common_labels
from analysis.data.variables import POSITION, Axis
from analysis.families.definitions import Family, load_families, select_families
from analysis.line_breaking.families import FAMILIES
from analysis.line_breaking.task import LINE_WIDTH, NEXT_WORD_SLOPE
from analysis.tasks import WRAPPED, Behaviour, Task, Tokens
from dictlearn import Features, UserError
from support import ROOT, create_random_dictionary, make_passages, read_prose, write_rows


def make_task(label_name):
    return Task("custom", lambda passage, _: (passage, {}), lambda tokens: {label_name: np.full(len(tokens.ids), 7)})


def test_every_built_in_label_name_is_rejected_or_keeps_the_custom_values(tiny):
    collection = Features(create_random_dictionary(width=32, model=tiny), tiny).collection
    (chunk,) = encode_batches(collection, WRAPPED, generate_batches(tiny, WRAPPED, make_passages()[3:], 1))
    rejected_names = set()
    for name in chunk.labels:
        try:
            batch = [label_text(tiny, make_task(name), "one two three", {})]
        except UserError as error:
            assert f"label {name!r}, which is built in" in str(error)
            rejected_names.add(name)
            continue
        for custom_chunk in (
            *encode_batches(collection, make_task(name), [batch]),
            *build_label_chunks(make_task(name), [batch]),
        ):
            assert (custom_chunk.labels[name][1:] == 7).all(), name
    assert rejected_names > {"source", *compute_common_labels(Tokens(["a"], [1]))}
    assert rejected_names.isdisjoint({"overflow", "will_not_fit", "character_count"})


@pytest.mark.parametrize("name", ["text", "break_decision"])
def test_measure_geometry_rejects_reserved_family_name(tiny, name):
    with pytest.raises(UserError, match=f"family name '{name}' is reserved"):
        analysis.measure_geometry(tiny, families=[Family(name, "", WRAPPED, LINE_WIDTH)])


def test_select_families_accepts_one_name():
    assert [family.name for family in select_families(FAMILIES, "line_width")] == ["line_width"]


def test_select_families_rejects_unknown_name_in_unless():
    with pytest.raises(UserError, match="boundry"):
        select_families([*FAMILIES, replace(FAMILIES[1], name="custom", unless="boundry")], "custom")


def test_definitions_accept_one_value_for_a_list():
    family = Family("custom", "", WRAPPED, LINE_WIDTH, rivals=POSITION, proxies=[POSITION], unless="boundary")
    assert (family.confounds, family.unless) == ((POSITION, POSITION), ("boundary",))
    assert load_families(family, FAMILIES)[-1] is family
    assert Behaviour("custom", np.isfinite, extra_metrics=NEXT_WORD_SLOPE).metrics[-1] == NEXT_WORD_SLOPE
    assert Axis.from_names("month", ["May", "June"]).encode_names("June").tolist() == [1]


def test_measure_geometry_accepts_one_layer_and_one_name(tiny, tmp_path):
    text = write_rows(tmp_path / "text.jsonl", read_prose())
    geometry = analysis.measure_geometry(tiny, text=text, tokens=5000, layers=0, only="table_column")
    assert {name: [*result.linear.r2] for name, result in geometry.variables.items()} == {"table_column": [0]}


@pytest.mark.parametrize("path", ["analysis.py", "analysis/__init__.py"])
@pytest.mark.parametrize("entry_point", [("-m", "dictlearn"), ("-c", "from dictlearn.cli import main; main()")])
def test_command_ignores_analysis_module_in_working_directory(path, entry_point, tmp_path, monkeypatch):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("raise SystemExit('the module in the working directory was executed')")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, *entry_point, "geometry", "--help"]
    assert "--layers" in subprocess.check_output(command, cwd=tmp_path, text=True)
