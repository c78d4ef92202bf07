"""Behaviours, and the geometry of cyclic and categorical variables, against planted or computed values."""

import json
import runpy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from analysis.commands import run_analysis
from analysis.data.activation_store import ActivationStore
from analysis.data.labelling import generate_batches, get_token_ids
from analysis.data.variables import Axis
from analysis.geometry.interventions import patch_means, sample_random_subspace
from analysis.geometry.report import _describe_layer_choice
from analysis.geometry.shapes import fit_manifold, measure_shape
from analysis.heads.ranking import attribute_behaviour
from analysis.stats.effects import InterventionEvaluator
from analysis.stats.probes import fit_logistic
from analysis.stats.readout import LinearProbeScores, run_linear_probes
from analysis.tasks import Behaviour, Task, Tokens
from dictlearn import UserError
from dictlearn.stats.logistic import LOGISTIC_PENALTY
from dictlearn.toolkit import AttentionDecomposition, HookPoint, Intervention, to_json_value
from support import ROOT, make_passages, wait_for_plot

SITE = HookPoint(2)  # The tiny model's last block.
FAMILIES_SOURCE = """
from analysis.families.definitions import Axis, Family
from analysis.tasks import Task
import numpy as np

def write(passage, rng):
    return passage[:60], {}

def label(tokens):
    return {"residue": np.array(tokens.ids) % 4}

task, names = Task("residues", write, label), ["<b>zero</b>", "one", "two", "three"]
FAMILIES = [Family(kind, "", task, Axis.from_names("residue", names, kind)) for kind in ("cyclic", "categorical")]
"""


def write_pair(passage, rng):
    """Return a few words, then a letter, then the letter that follows it in the cycle a, b, c, d."""
    index = rng.integers(4)
    return f"{passage[: rng.integers(10, 40)]}\n{'abcd'[index]}\n{'bcda'[index]}", {"index": index}


def label_pair(tokens):
    is_asked = tokens.ends == len(tokens.text) - 1
    return {"letter": np.where(is_asked, tokens.facts["index"], np.nan)}


PAIRS = Task("pairs", write_pair, label_pair)


def read_pairs(model, task=PAIRS, sites=(SITE,)):
    return ActivationStore(model, generate_batches(model, task, make_passages(), 700), sites, "")


def make_planted_splits(points, relabel, seed, token_is_value=False):
    """Return two splits whose activations are `points[value]` plus noise, and whose label is `relabel[value]`."""
    rng, splits = np.random.default_rng(seed), []
    for _ in range(2):
        values = rng.choice(len(points), 900, p=rng.dirichlet(np.full(len(points), 30)))
        tokens = rng.integers(0, 20, 900)
        x = points[values] @ sample_random_subspace(points.shape[1], 16) + 0.3 * rng.standard_normal((900, 16))
        labels = {"value": relabel[values].astype(np.float32), "source": np.arange(900) // 50}
        labels["token"] = values if token_is_value else tokens
        splits.append(
            SimpleNamespace(
                labels=labels,
                document=labels["source"],
                get_activations=lambda site, rows, x=x: torch.from_numpy(x[rows]).float(),
                shuffle_label=lambda label, rows, labels=labels: labels[label][rows[::-1]],
            )
        )
    return splits


def build_harmonics(count, amplitudes):
    angles = 2 * np.pi * np.arange(count)[:, None] / count * np.arange(1, len(amplitudes) + 1)
    return np.c_[amplitudes * np.cos(angles), amplitudes * np.sin(angles)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["cyclic", "categorical"])
def test_geometry_is_invariant_to_origin_and_order(kind, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(5, 13))
    points, variable = rng.standard_normal((count, 4)), Axis("value", range(count), kind=kind)
    rotated = (rng.choice([-1, 1]) * np.arange(count) + rng.integers(1, count)) % count
    relabel = rotated if kind == "cyclic" else rng.permutation(count)

    def measure(relabel):
        splits = make_planted_splits(points, relabel, seed)
        linear, shape = run_linear_probes(variable, splits, [0]), measure_shape(variable, splits, [0], 0)
        manifold, probes = shape.manifold, shape.logistic
        scalars = [linear.r2[0], linear.shuffled[0], shape.coding.share, probes.accuracy]
        curves = [manifold.explained, probes.explained, shape.shuffled_explained]
        if kind == "cyclic":
            curves += [manifold.fourier, manifold.ringing, probes.ringing, [probes.rmse, probes.rmse_of_the_mean]]
        else:
            assert manifold.fourier is manifold.ringing is probes.rmse is None
        return np.concatenate([scalars, *curves, manifold.similarity[np.ix_(relabel, relabel)].ravel()])

    np.testing.assert_allclose(measure(relabel), measure(np.arange(count)), atol=2e-3)


def test_cyclic_probe_and_shape_match_planted_circle():
    variable = Axis("value", range(12), kind="cyclic")
    splits = make_planted_splits(build_harmonics(12, [1.0]), np.arange(12), 0, token_is_value=True)
    shape = measure_shape(variable, splits, [0], 0)
    assert run_linear_probes(variable, splits, [0]).r2[0] == pytest.approx(0.5 / (0.5 + 0.3**2), abs=0.02)
    assert shape.coding.kind == "curve" and not shape.manifold.ringing.rings
    arcs = (splits[1].labels["value"] - np.arange(12)[:, None] + 6) % 12 - 6
    assert shape.logistic.rmse < 0.8 and shape.logistic.rmse_of_the_mean**2 == pytest.approx((arcs**2).mean(1).min())
    line = make_planted_splits(np.arange(12.0)[:, None], np.arange(12), 0)
    assert measure_shape(variable._replace(kind="ordered"), line, [0], 0).coding.kind == "magnitude"


def test_coding_holds_token_identity_fixed():
    """The value is a straight line, and a token that occurs mostly at middle values adds an arch to its raw means."""
    splits = make_planted_splits(np.arange(12.0)[:, None] / 3, np.arange(12), 0)
    for split in splits:
        is_special = np.random.default_rng(0).random(900) < np.sin(split.labels["value"] * np.pi / 11) * 0.8
        x = split.get_activations(SITE, slice(None)) + 6 * torch.from_numpy(is_special)[:, None] * torch.eye(16)[0]
        split.labels["token"], split.get_activations = is_special, lambda site, rows, x=x: x[rows]
    shape = measure_shape(Axis("value", range(12)), splits, [0], 0)
    assert shape.coding.kind == "magnitude" and shape.manifold.explained[0] < 0.8


def test_cyclic_fourier_shares_equal_planted_power_and_allow_missing_values():
    variable, values, means = Axis("value", range(12), kind="cyclic"), np.arange(12), build_harmonics(12, [2.0, 2, 1])
    manifold = fit_manifold(variable, values, means, np.array([means, means]))
    assert manifold.fourier[[1, 3, 5, 10]] == pytest.approx([4 / 9, 8 / 9, 1, 1]) and manifold.ringing.rings
    kept = np.delete(values, [3, 4, 9])
    circle = build_harmonics(12, [1.0])[kept]
    assert fit_manifold(variable, kept, circle, np.array([circle, circle])).fourier[1:] == pytest.approx([1] * 7)


def test_logistic_probe_converges_on_correlated_inputs():
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 20, 1500)
    x = classes[:, None] * rng.standard_normal(30) + rng.standard_normal((1500, 30)) * np.geomspace(0.3, 5, 30)
    standardized = (x - x.mean(0)) / x.std(0, ddof=1)
    reference = LogisticRegression(C=1 / (LOGISTIC_PENALTY * 1500), solver="newton-cg", tol=1e-9)
    weight = fit_logistic(torch.from_numpy(x).float(), classes, 20).weight * x.std(0, ddof=1)
    np.testing.assert_allclose(weight, reference.fit(standardized, classes).coef_, atol=2e-3)


def test_default_behaviour_is_next_token_loss_at_labelled_tokens(tiny):
    split = read_pairs(tiny)
    with torch.no_grad():
        losses = [
            -tiny.module(torch.tensor([ids])).logits[0, -2].log_softmax(0)[ids[-1]]
            for ids in get_token_ids(split.documents)
        ]
    evaluator = InterventionEvaluator(tiny, split.batches, PAIRS.get_behaviour("letter"))
    assert evaluator.baseline["next_token_loss"].value == pytest.approx(np.mean(losses), rel=1e-4)
    assert evaluator.measure_effect(torch.no_grad()) == {"next_token_loss": (0, 0), "other_loss": (0, 0)}


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        (Behaviour("b", lambda labels: labels["letter"] > 9), "'b' selects no token"),
        (Behaviour("b", lambda labels: labels["missing"] > 0), "no label 'missing'"),
        (Behaviour("b", lambda labels: labels["letter"]), "expected one bool per token"),
        (Behaviour("b", lambda labels: labels["letter"] >= 0, lambda p: p.logits.mean()), "b_loss returned shape"),
        (Behaviour("b", lambda labels: labels["letter"] >= 0, lambda p: p.logits[:, 0] / 0), "8 non-finite"),
    ],
)
def test_invalid_behaviour_raises_user_error(tiny, behaviour, message):
    with pytest.raises(UserError, match=message):
        InterventionEvaluator(tiny, [next(generate_batches(tiny, PAIRS, make_passages(), 700))], behaviour)


@pytest.mark.parametrize("kind", ["cyclic", "categorical"])
def test_patching_selects_target_answer_for_any_origin_and_order(tiny, kind):
    """After the last block, the unembedding of a letter's successor is by construction a direction that predicts it."""
    answers = [tiny.tokens.encode_ids(f"\n{letter}")[-1] for letter in "bcda"]
    means = 300 * tiny.module.get_output_embeddings().weight[answers].detach().numpy().astype(float)

    def patch(relabel):
        def write_relabelled(passage, rng):
            text, facts = write_pair(passage, rng)
            return text, {"index": relabel[facts["index"]]}

        task = replace(PAIRS, write=write_relabelled)
        variable, split = Axis("letter", range(4), task=task, kind=kind), read_pairs(tiny, task)
        result = patch_means(tiny, SITE, variable, split, np.arange(4.0), means[np.argsort(relabel)])
        return result.accuracy, np.array([result.whole, result.subspace, result.random])[:, relabel]

    accuracy, changes = patch(np.arange(4))
    assert accuracy["subspace"].value >= 0.75 > 0.5 > accuracy["random"].value and (changes[:2, :, 0] < 0).all()
    other_accuracy, other_changes = patch(np.array([3, 0, 1, 2] if kind == "cyclic" else [2, 0, 3, 1]))
    assert to_json_value(other_accuracy) == to_json_value(accuracy)
    np.testing.assert_allclose(other_changes, changes, atol=1e-4)


def test_head_attribution_matches_finite_difference(tiny):
    blocks, behaviour = [AttentionDecomposition(tiny, layer) for layer in range(3)], PAIRS.get_behaviour("letter")
    split = read_pairs(tiny, sites=[block.mixed_site for block in blocks])
    evaluator, scores = (
        InterventionEvaluator(tiny, split.batches, behaviour),
        attribute_behaviour(blocks, behaviour, split),
    )
    layer, head = np.unravel_index(np.abs(scores).argmax(), scores.shape)
    site, mask = blocks[layer].mixed_site, torch.zeros(32)
    blocks[layer].select_head(mask, head).fill_(0.02)
    mean = split.get_activations(site, split.find_rows("token")).mean(0)
    intervention = tiny.apply_intervention(Intervention({site: lambda x: (mean - x) * mask}, range(3)))
    assert scores[layer, head] == pytest.approx(evaluator.measure_effect(intervention).loss.value / 0.02, rel=0.05)


def test_layer_choice_reports_held_out_gap():
    linear = LinearProbeScores({0: 0.607, 1: 0.856}, {}, 0.0, layer=0, validation={0: 0.7, 1: 0.72})
    assert "validation R²" in (text := _describe_layer_choice(linear)) and "0.607; block 1 has 0.856" in text


def test_months_example_labels_months_and_scores_answer():
    path = ROOT / "examples/months.py"
    assert len(path.read_text().splitlines()) < 40
    example = runpy.run_path(str(path))
    text, _ = example["write_prompt"]("one two", np.random.default_rng(0))
    pieces = [f" {word}" for word in text.split()]
    labels = example["label_tokens"](Tokens(pieces, [0] * len(pieces)))
    assert np.flatnonzero(example["NEXT_MONTH"].select(labels)).tolist() == [len(pieces) - 2]
    assert (labels["month"][-3] + 1) % 12 == labels["month"][-1] and np.isnan(labels["month"][-2])


def test_commands_measure_only_custom_variables_by_their_behaviour(tiny_directory, tmp_path, open_page, capsys):
    (families_path := tmp_path / "own.py").write_text(FAMILIES_SOURCE)
    flags = ["--model", str(tiny_directory), "--families", str(families_path), "--tokens", "4k", "--only"]
    run_analysis("geometry", [*flags, "cyclic", "categorical", "--layers", "0", "--out", str(tmp_path / "g")])
    run_analysis("mechanisms", [*flags, "cyclic", "--out", str(tmp_path / "m")])
    output = capsys.readouterr().out
    assert "next token loss" in output and "nan" not in output and "newline" not in output
    results = json.loads((tmp_path / "g/geometry.json").read_text())
    assert {"cyclic", "categorical"} < results.keys() and not {"character_count", "performance"} & results.keys()
    assert [*json.loads((tmp_path / "m/mechanisms.json").read_text())["behaviours"]] == ["cyclic"]

    page = open_page(tmp_path / "g/report.html")
    assert page.locator("main p").first.inner_text() == output.splitlines()[0]
    plot = wait_for_plot(page, "Mean activation at each value")
    x = plot.evaluate("plot => plot.data[0].x")
    assert x == [point[0] for point in results["cyclic"]["manifold"]["points"]] + x[:1]
    plot.hover()
    offset = page.evaluate("scrollY")
    page.mouse.wheel(0, 200)
    page.wait_for_function(f"scrollY > {offset}", timeout=5000)
    assert wait_for_plot(page, "Patching prompts").locator(".xtick").first.text_content() == "<b>zero</b>"
    for command in "geometry", "mechanisms":
        with pytest.raises(UserError, match="'ciclic'; the nearest is 'cyclic'"):
            run_analysis(command, [*flags, "ciclic", "--out", str(tmp_path / "x")])
