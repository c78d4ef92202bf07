"""End-to-end tests of the analysis commands, from command-line flags to reports rendered in a browser."""

import json
import re

import numpy as np
import pytest
import torch

import analysis
import dictlearn
from analysis.commands import run_analysis
from analysis.data.labelling import generate_batches
from analysis.data.splits import split_passages
from analysis.families.concepts import rate_passage
from analysis.families.verdicts import format_headline
from analysis.line_breaking.vocabulary import classify_tokens
from analysis.stats.effects import InterventionEvaluator
from analysis.tasks import WRAPPED
from support import PYTHIA, ROOT, create_random_dictionary, read_prose, wait_for_plot

HTML_INJECTION = "</script><img/src=x/onerror=alert(1)><b>"
MAIN_FAMILIES = ["character_count", "line_width", "boundary", "break_predictor", "break_suppressor"]


@pytest.fixture(scope="module")
def pythia_run(tmp_path_factory):
    """Train briefly on pythia-70m's first two blocks, run the family study and return the run directory."""
    run_directory = tmp_path_factory.mktemp("real") / "run"
    config = {
        "model": {"name": PYTHIA, "layers": [0, 1]},
        "data.wrap_share": 1,
        "dictionary": {"features": [128, 256], "target_l0": 64},
    }
    dictlearn.train(
        config | {"train": {"tokens": "700k", "batch_size": 512, "eval_tokens": 0, "device": "cpu"}, "buffer.reuse": 6},
        run_directory,
    )
    run_analysis(
        "feature_families",
        [str(run_directory), "--tokens", "70k", "--only", "character_count", "line_width", "token_length"],
    )
    return run_directory


def expand_details(page):
    for _ in range(3):
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        page.wait_for_timeout(100)


def read_results(directory, name):
    return json.loads((directory / f"{name}.json").read_text())


@pytest.mark.slow
def test_families_command_finds_causal_count_and_width_features(pythia_run):
    results = read_results(pythia_run / "families", "families")
    assert list(results["dictionaries"]) == ["wcc-128", "wcc-256"] and set(MAIN_FAMILIES) <= set(
        results["dictionaries"]["wcc-128"]
    )
    for family in "character_count", "line_width":
        members = [member for by_family in results["dictionaries"].values() for member in by_family[family]]
        assert any(member["transfer"]["holds"] for member in members)
        assert all(
            member["layer"] in (0, 1) and member["field"][0] <= member["peak"] <= member["field"][1] + 1
            for member in members
        )
    features = dictlearn.Features(pythia_run / "dictionaries/wcc-256")
    model, newline_ids = features.model, classify_tokens(features.model).newline_ids
    text = split_passages(model, None, None, features.spec.corpora, 9000).confirmation
    evaluator = InterventionEvaluator(model, list(generate_batches(model, WRAPPED, text, 9000)), WRAPPED.behaviour)
    # A width feature may also mark the newline itself. Zero is then no width at all, so patch in two real widths.
    strongest = max(results["dictionaries"]["wcc-256"]["line_width"], key=lambda member: member["effect"])
    feature, curve = (strongest["layer"], strongest["feature"]), strongest["curve"]
    narrow, wide = (
        evaluator.measure_effect(
            features.clamp({feature: float(np.interp(width, curve["x"], curve["mean"]))}, newline_ids)
        ).newline_log_odds
        for width in (15, 70)
    )
    assert narrow.value - wide.value > narrow.error + wide.error
    assert (
        results["dictionaries"]["wcc-256"]["break_predictor"] == []
        and results["nearest"]["wcc-256"]["break_predictor"][0]["failure"]
    )


@pytest.mark.slow
def test_families_report_matches_json(pythia_run, open_page):
    page, results = (
        open_page(pythia_run / "families" / "report.html"),
        read_results(pythia_run / "families", "families"),
    )
    cards = page.locator(".card")
    assert cards.count() == 4 and cards.last.bounding_box()["y"] < 700
    assert "planted members" in cards.last.inner_text() and cards.nth(1).locator("p").count() == 1
    width = results["families"]["line_width"]["causal"]["wcc-256"]
    assert ("Confirmed: " if width["confirmed"] else "Not confirmed: ") in cards.nth(1).inner_text()
    name, curve = wait_for_plot(page, "Tuning curves").evaluate("plot => [plot.data[2].name, plot.data[2].text]")
    members = [member for by_family in results["dictionaries"].values() for member in by_family["character_count"]]
    means = [member["curve"]["mean"][4] for member in members if f"{member['layer']}/{member['feature']}" == name]
    assert "character count: 10 to 12" in curve[4] and any(f"mean {mean:.4g} over" in curve[4] for mean in means)
    expand_details(page)
    assert "⏎" in page.locator(".tokens").first.inner_text() and page.locator(".tokens span[style]").count()
    assert "NaN" not in page.inner_text("main") and "undefined" not in page.inner_text("main")


@pytest.mark.slow
def test_find_families_respects_token_limit_and_reports_low_power(pythia_run):
    study = analysis.find_families(pythia_run / "dictionaries/wcc-256", tokens=6000, only=["line_width"])
    findings = study.findings["line_width"]
    assert 5000 < sum(study.tokens.values()) <= 6000 < findings.power.tokens_needed
    assert "too little text to tell" in format_headline(study, findings)


@pytest.mark.slow
def test_geometry_command_overlays_family_on_manifold(pythia_run, tmp_path, open_page, monkeypatch):
    monkeypatch.setattr("analysis.geometry.interventions.TARGETS", 2)  # only the first and last target are asserted
    run_analysis(
        "geometry",
        ["--model", PYTHIA, "--run", str(pythia_run), "--layers", "0", "1", "--tokens", "24k", "--out", str(tmp_path)],
    )
    count, width = (read_results(tmp_path, "geometry")[name] for name in ("character_count", "line_width"))
    assert count["r2"]["1"] > 0.55 > count["r2"]["0"] and abs(count["shuffled"]["1"]) < 0.2
    narrowest, *_, widest = (estimate["value"] for estimate in width["patching"]["whole"])
    assert widest < min(0, narrowest)  # patching in a larger width makes a newline less likely
    assert max(result["overlay"]["rebuilt"] for result in (count, width) if result["overlay"]) > 0
    assert all(result["overlay"]["rebuilt"] <= 1 for result in (count, width) if result["overlay"])
    page = open_page(tmp_path / "report.html")
    assert f"after block {count['layer']} with R² {count['r2'][str(count['layer'])]:.2f}" in page.inner_text("main")
    assert wait_for_plot(page, "Mean activation at each value").evaluate("plot => plot.data[0].x") == [
        point[0] for point in count["manifold"]["points"]
    ]


def test_mechanisms_command_renders_report(tiny_directory, tmp_path, open_page):
    run_analysis("mechanisms", ["--model", str(tiny_directory), "--tokens", "24k", "--out", str(tmp_path / "m")])
    results = read_results(tmp_path / "m", "mechanisms")
    assert max(results["errors"].values()) < 1e-4 and len(results["illusions"]["probability"]) == 180
    assert open_page(tmp_path / "m" / "report.html").locator("figure").count() > 10


def test_families_command_finds_no_line_end_features_in_untrained_model(tiny_run, tmp_path):
    run_analysis("feature_families", [str(tiny_run), "--tokens", "80k", "--out", str(tmp_path)])
    for by_family in read_results(tmp_path, "families")["dictionaries"].values():
        assert [
            by_family[family]
            for family in ("boundary", "break_predictor", "break_suppressor", "expected_break_predictor")
        ] == [[]] * 4


@pytest.mark.parametrize("kind", ["sae", "transcoder", "clt", "strict", "acausal", "diff"])
def test_families_command_supports_every_dictionary_kind(tiny, tmp_path, kind):
    dictionary = create_random_dictionary(kind, width=32, model=tiny)
    dictionary.spec = type(dictionary.spec)(
        **vars(dictionary.spec) | {"models": dictionary.spec.models * (1 + (kind == "diff"))}
    )
    dictionary.save(tmp_path / "d")
    run_analysis("feature_families", [str(tmp_path / "d"), "--tokens", "3k", "--only", "boundary"])
    near_misses = read_results(tmp_path / "d" / "families", "families")["nearest"]["d"]["boundary"]
    assert len(near_misses) == 3 and all(
        candidate["layer"] in dictionary.spec.feature_layers for candidate in near_misses
    )


@pytest.mark.slow
def test_commands_accept_custom_family_and_escape_html(tiny_run, tiny_directory, tmp_path, open_page):
    """The custom family is the example in docs/families.md."""
    (families_path := tmp_path / "own.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "families.md").read_text(), re.S)[0]
    )
    (text_path := tmp_path / "<i>.txt").write_text(
        "\n\n".join(paragraph.replace(" the ", f" {HTML_INJECTION} ") for paragraph in read_prose())
    )
    common_flags = ["--families", str(families_path), "--text", str(text_path), "--tokens", "20k"]
    run_analysis(
        "feature_families",
        [str(tiny_run), *common_flags, "--only", "indentation", "character_count", "--out", str(tmp_path / "f")],
    )
    assert read_results(tmp_path / "f", "families")["families"]["indentation"]["tokens"] > 50
    page = open_page(tmp_path / "f" / "report.html")
    expand_details(page)
    assert (
        "<img/src" in page.inner_text("main")
        and "<i>.txt" in page.inner_text("main")
        and not page.locator("main img, main b, main i").count()
    )
    run_analysis(
        "geometry",
        ["--run", str(tiny_run), "--model", str(tiny_directory), *common_flags, "--out", str(tmp_path / "g")],
    )
    assert set(read_results(tmp_path / "g", "geometry")["indentation"]["r2"]) == {"0", "1", "2"}


def test_rating_is_expected_value_when_ten_is_two_tokens(tiny, monkeypatch):
    zero, one, four = (tiny.tokenizer.convert_tokens_to_ids(digit) for digit in "014")
    logits = torch.full((3, 600), -torch.inf)
    logits[0, [one, four]], logits[1, [zero, 5]], logits[2] = 0, 0, 0
    result = tiny.run_with_cache([[0]])._replace(logits=logits)
    monkeypatch.setattr(tiny, "run_with_cache", lambda *arguments, **options: result)
    assert rate_passage(tiny, "war", "text") == pytest.approx(0.5 * 4 + 0.25 * 1 + 0.25 * 10)


@pytest.mark.slow
def test_sensitivity_command_covers_concept_and_reports_model_labelled(
    pythia_run, tiny_directory, tmp_path, monkeypatch
):
    """The rater is mocked with a substring match and one feature is planted, so the expected cover is known."""
    monkeypatch.setattr(
        "analysis.families.concepts.rate_passage", lambda _, concept, passage: 10.0 * (concept in passage)
    )
    features = dictlearn.Features(pythia_run / "dictionaries" / "wcc-256")
    dictionary, model = features.dictionary.requires_grad_(False), features.model
    x = model.run_with_cache([features.token_ids("I ask the Congress")], dictionary.spec.reads).stack_activations(
        dictionary.spec.reads
    )[-1, 0]
    x = (x - dictionary.input_mean[0]) / dictionary.input_scale[0]
    dictionary.w_enc[0, 0], dictionary.b_enc[0, 0], dictionary.threshold[0, 0] = x / x.square().sum(), 0, 0.7
    dictionary.save(tmp_path / "d")
    flags = ["--concept", "Congress", "--rater", str(tiny_directory), "--tokens", "15k", "--out", str(tmp_path)]
    run_analysis("sensitivity", [str(tmp_path / "d"), *flags])
    results = read_results(tmp_path, "sensitivity")
    cover = results["covers"]["d"]
    assert results["labels"] == "model-labelled" and results["features"]["d"][0] == "0/0"
    assert min(cover["specificity"][0], cover["sensitivity"][0]) > 0.8 > 2 * cover["base_rate"]
