"""Test what a run directory preserves when the run is extended, corrupted or moved."""

import json
import os
import shutil

import pytest
import torch

import dictlearn
from analysis.commands import run_analysis
from dictlearn import Features
from dictlearn.cli import main
from support import (
    ROOT,
    generate_control_texts,
    load_run_weights,
    read_metrics,
    read_prose,
    tiny_model,
    tiny_tokenizer,
    write_rows,
)


@pytest.fixture
def run(settings, tmp_path):
    dictlearn.train(settings, tmp_path / "run")
    return tmp_path / "run"


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def test_result_files_are_keyed_by_weights(settings, run):
    current, previous = run / "dictionaries/wcc-50", run / "dictionaries-1/wcc-50"

    def generate_results(token_count):
        for command in "label", "records":
            main([command, str(current), "--tokens", str(token_count)])
        return read_results(current)

    def read_results(directory):
        features = Features(directory)
        return features.labels, features.load_saved_records().about

    first = generate_results(3000)
    dictlearn.train(settings | {"train.tokens": 8000}, run)
    assert first[0] and read_results(previous) == first and not Features(current).labels
    second = generate_results(2000)
    assert read_results(previous) == first != second
    main(["records", str(previous), "--tokens", "500"])
    assert read_results(current) == second
    assert json.loads((run / "labels/wcc-50.json").read_text())["dictionary"] == second[1].dictionary


def test_family_searches_are_found_after_a_search_for_another_family(tmp_path):
    control = ROOT / "tests/data/control"
    directory = shutil.copytree(control / "wcc-64", tmp_path / "run/dictionaries/wcc-64")
    for name in "config.yaml", "metrics.jsonl":
        (tmp_path / "run" / name).touch()
    model = str(control / "model-made-for-the-purpose")
    flags = ["--model", model, "--text", str(write_rows(tmp_path / "text.jsonl", generate_control_texts(60, 150)))]
    for family in "line_width", "token_length":
        run_analysis("feature_families", [str(directory), *flags, "--tokens", "30k", "--only", family])
    saved = json.loads((directory / "families/families.json").read_text())
    assert saved["families"].keys() == {"token_length"} and len([*directory.glob("families/family-*.json")]) == 2
    memberships = Features(directory, model).families.values()
    assert "line_width" in {membership.family for entries in memberships for membership in entries}


@pytest.mark.parametrize("pattern", ["dictionaries/*/weights*", "dictionaries/*/config.json", "summary.json"])
def test_train_restores_truncated_results(pattern, settings, run):
    expected_weights, expected_summary = load_run_weights(run), json.loads((run / "summary.json").read_text())
    truncate_file(next(run.glob(pattern)))
    assert dictlearn.train(settings, run) == expected_summary
    torch.testing.assert_close(load_run_weights(run), expected_weights, rtol=0, atol=0)


def test_train_continues_after_truncated_metrics(settings, run):
    truncate_file(run / "metrics.jsonl")
    dictlearn.train(settings | {"train.tokens": 6400}, run)
    assert read_metrics(run)[-1]["step"] == 50


def test_truncated_records_are_rebuilt(run, tmp_path):
    directory, copy = str(run / "dictionaries/wcc-50"), tmp_path / "copy.safetensors"
    for path, flags in (run / "records/wcc-50.safetensors", []), (copy, ["--out", str(copy)]):
        main(["records", directory, "--tokens", "500", *flags])
        truncate_file(path)
        assert Features(directory).load_saved_records() is None or flags
        main(["records", directory, "--tokens", "500", *flags])
        assert Features(directory).load_records(path).about.tokens


def test_moved_run_finds_its_corpus(settings, tmp_path):
    (tmp_path / "project/data").mkdir(parents=True)
    source = write_rows(tmp_path / "project/data/rows.jsonl", read_prose())
    dictlearn.train(settings | {"data.source": str(source)}, tmp_path / "project/runs/a")
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    write_rows(moved / "runs/rows.jsonl", ["Another file of the same name."])
    assert Features(moved / "runs/a").gather(tokens=300).about.text == "held-out rows.jsonl"
    moved_source = str(moved / "data/rows.jsonl")
    assert dictlearn.load_config({"dictionary.start": str(moved / "runs/a")}).data.source == moved_source
    dictlearn.train(settings | {"data.source": moved_source, "train.tokens": 6400}, moved / "runs/a")
    assert dictlearn.load_config(moved / "runs/a/config.yaml").data.source == moved_source


def test_config_records_the_dtype_of_a_model_in_memory(settings, tmp_path):
    for _ in range(2):
        dictlearn.train(settings, tmp_path, model=tiny_model().bfloat16(), tokenizer=tiny_tokenizer())
        assert dictlearn.load_config(tmp_path / "config.yaml").model.dtype == "bfloat16"
