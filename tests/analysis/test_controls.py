"""End-to-end tests of the family search on the two control models, whose ground truth is known."""

import json

import numpy as np
import pytest

import analysis
from analysis.commands import run_analysis
from analysis.data.activation_store import ActivationStore
from analysis.data.labelling import generate_batches
from analysis.families.verdicts import format_headline
from analysis.stats.readout import measure_layer_coding
from analysis.tasks import WRAPPED
from dictlearn import Features, LanguageModel
from dictlearn.text.corpus import open_corpus
from dictlearn.toolkit import DEFAULT_WRAP_WIDTHS, HookPoint, wrap_text
from support import ROOT, generate_control_texts, start_python, wait_for_exit, write_rows

DATA_DIRECTORY, RECIPE_PATH = ROOT / "tests/data", ROOT / "recipes/control_model.py"
MAIN_FAMILIES = "character_count", "line_width", "boundary", "break_predictor"
PREDICTABLE_FRACTIONS = {"control": 0.85, "twin": 0.0}
DICTIONARY = "wcc-128"
FRESH_SEEDS = range(1000, 1010)  # None of these texts was used to choose the models or the dictionaries.


def run_control_study(name, seed, tmp_path, causal_tokens=None):
    text = write_rows(tmp_path / "text.jsonl", generate_control_texts(500, 240, PREDICTABLE_FRACTIONS[name], seed))
    model = str(DATA_DIRECTORY / name / "model-made-for-the-purpose")
    options = {"only": MAIN_FAMILIES, "tokens": 120_000, "causal_tokens": causal_tokens}
    return analysis.find_families(DATA_DIRECTORY / name / DICTIONARY, model=model, text=text, **options)


def list_verdicts(study):
    return [[causal.confirmed for causal in study.findings[name].causal.values()] for name in MAIN_FAMILIES]


def test_find_families_confirms_four_families_in_control_model(tmp_path):
    study = run_control_study("control", 7, tmp_path)
    assert list_verdicts(study) == [[True]] * 4
    assert study.findings["character_count"].summaries[DICTIONARY].coverage >= 0.9

    # The geometry judges a variable's coding by the same rule, so it gives the same answer on other text.
    model, layers = LanguageModel.load(str(DATA_DIRECTORY / "control/model-made-for-the-purpose")), [0, 1, 2, 3]
    passages = [(text, source) for source, text in enumerate(generate_control_texts(160, 240, 0.85, 8))]
    halves = (generate_batches(model, WRAPPED, passages[start::2], 10_000) for start in (0, 1))
    splits = [ActivationStore(model, half, [*map(HookPoint, layers)], "text") for half in halves]
    count = study.findings["character_count"]
    layer, coding = measure_layer_coding(count.family.axis, splits, layers)
    assert (layer, coding.kind) == (count.coding_layer, count.coding.kind)


def test_find_families_finds_no_break_predictor_in_twin_model(tmp_path):
    study = run_control_study("twin", 7, tmp_path)
    assert list_verdicts(study) == [[True], [True], [True], []]
    # The twin's boundary features decide the break alone, so they move it by the whole of the patched distance.
    assert study.findings["boundary"].causal[DICTIONARY].patched.distance.value == pytest.approx(16, abs=2)
    predictors = study.findings["break_predictor"]
    assert study.members("boundary") and study.members("long_word_suppressor") and not study.members("break_predictor")
    assert predictors.power.enough_text and predictors.power.own_behaviour.edge_shift.value == pytest.approx(
        0, abs=0.05
    )
    assert "not found, though" in format_headline(study, predictors)


@pytest.mark.slow
@pytest.mark.parametrize("name", PREDICTABLE_FRACTIONS)
@pytest.mark.parametrize("seed", FRESH_SEEDS)
def test_find_families_finds_expected_families_on_fresh_text(name, seed, tmp_path):
    study = run_control_study(name, seed, tmp_path, causal_tokens=300)  # Membership does not depend on interventions.
    assert [bool(study.members(family)) for family in MAIN_FAMILIES] == [True, True, True, name == "control"]
    assert name == "control" or study.findings["break_predictor"].power.enough_text


@pytest.mark.slow
def test_python_api_matches_command_output(tmp_path):
    text = write_rows(tmp_path / "text.jsonl", generate_control_texts(300, 240))
    dictionary, model = (
        str(DATA_DIRECTORY / "control/wcc-64"),
        str(DATA_DIRECTORY / "control/model-made-for-the-purpose"),
    )
    flags = ["--model", model, "--text", str(text), "--tokens", "40k", "--only", "line_width"]
    run_analysis("feature_families", [dictionary, *flags, "--out", str(tmp_path / "out")])
    saved_members = json.loads((tmp_path / "out/families.json").read_text())["dictionaries"]["wcc-64"]["line_width"]
    features = Features(dictionary, model)
    study = analysis.find_families(features, text=text, tokens=40_000, only=["line_width"], causal_tokens=300)
    assert study.members("line_width") == [(member["layer"], member["feature"]) for member in saved_members]
    assert len(study.table()) == len(saved_members) > 0
    geometry = analysis.measure_geometry(features, study=study, text=text, layers=[2], tokens=12_000)
    assert geometry.table().set_index("variable").best_r2["character_count"] > 0.4
    patched = geometry.variables["characters_remaining"].patched
    assert patched.confirmed and patched.distance.value > patched.predicted_distance / 4
    assert geometry.variables["line_width"].overlay.names == [*map(str, study.members("line_width"))]


def test_control_recipe_saves_model_with_word_level_tokenizer(tmp_path):
    wait_for_exit(start_python(RECIPE_PATH, "--steps", "2", "--out", tmp_path))
    model = LanguageModel.load(str(tmp_path / "model-made-for-the-purpose"))
    text = next(iter(open_corpus(str(tmp_path / "text.jsonl"))))
    assert len(model.tokens.encode_ids(text)) == 1 + len(text.split())


def test_find_manifolds_recovers_line_width_in_control_model(tmp_path):
    widths = np.resize(DEFAULT_WRAP_WIDTHS, 560)
    texts = [*map(wrap_text, generate_control_texts(560, 90), widths.tolist())]
    features = Features(DATA_DIRECTORY / "control/wcc-64", str(DATA_DIRECTORY / "control/model-made-for-the-purpose"))
    result = analysis.find_manifolds(features, text=write_rows(tmp_path / "text.jsonl", texts[:500]), tokens=40_000)
    manifold = result.manifolds[0]
    assert (manifold.shape, manifold.token_id) == ("open curve", features.token_id("\n"))
    coordinates = [np.nanmedian(manifold.compute_coordinates([text[:500]])) for text in texts[500:]]
    assert abs(np.corrcoef(coordinates, widths[500:])[0, 1]) > 0.9
