"""The family search on cyclic and categorical variables, with planted features."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

import analysis
from analysis.data.chunks import FeatureChunk
from analysis.families.definitions import Axis, Family
from analysis.families.description import collect_examples_and_correlations, summarise_members
from analysis.families.findings import FamilyResult
from analysis.families.member_report import _build_curve, sort_for_display
from analysis.families.membership import search_family
from analysis.families.power import measure_planted_recall
from analysis.families.report import build_report
from analysis.families.serialization import serialize_study
from analysis.families.study import resolve_token_control
from analysis.families.verdicts import classify_verdict, format_causal_verdict, format_coverage
from analysis.stats.coding import Coding
from analysis.tasks import WRAPPED, Behaviour, Task
from dictlearn import Features, UserError
from dictlearn.features.labels import FamilyMembership
from support import create_random_dictionary, make_effects, read_prose, write_rows

LETTERS = np.array(list("abcdefghijklmnop"))  # More than 12 values, so that curves are smoothed.
FIELDS = ["opab", "f", "hij", "dl"]  # The first wraps around the cycle, and the last is not contiguous.


def make_splits(names, seed, transfer_fields=FIELDS, is_token_random=False):
    """Return three splits whose label indexes `names`. The letters and activations depend only on `seed`."""
    rng, splits = np.random.default_rng(seed), []
    for fields in FIELDS, FIELDS, transfer_fields:
        tokens, document = rng.integers(len(LETTERS), size=1600), np.arange(1600) // 80
        letters = LETTERS[tokens]
        acts = np.stack([np.isin(letters, list(field)) for field in fields], 1) * rng.lognormal(0, 0.2, (1600, 4))
        acts = np.c_[acts + 3 * (rng.random(acts.shape) < 0.002), rng.random((1600, 4)) < 0.1]
        labels = {
            "letter": np.array([list(names).index(letter) for letter in letters], float),
            "token": rng.integers(50, size=1600) if is_token_random else tokens,
            "source": document,
        }
        splits.append([FeatureChunk(labels, sparse.csr_array(acts.astype(np.float32)), document, letters)])
    return splits


def search_letters(kind, names, splits):
    family = Family("letter", "", WRAPPED, Axis.from_names("letter", names, kind))
    family = resolve_token_control(family, splits[0])
    candidates = search_family(family, splits, [range(8)], lambda label, column: make_effects(0, 0)).candidates
    collect_examples_and_correlations(family, candidates, splits[1])
    indices = [index for index, candidate in enumerate(candidates) if not candidate.failure]
    findings = FamilyResult(family, 1600, candidates, {"d": indices}, {"d": []})
    directions = np.ones((len(indices), 1, 1))
    findings.summaries["d"] = summarise_members(findings.get_members("d"), directions, np.ones((16, 1, 1)), np.ones(1))
    return findings


def describe_search(kind, names, seed):
    """Return the names and the numbers of a search's results, neither of which may depend on the order of `names`."""
    splits = make_splits(names, seed)
    findings = search_letters(kind, names, splits)
    members, summary = findings.get_members("d"), findings.summaries["d"]
    texts = [(m.column, m.tuning.field_name, m.tuning.peak_name, m.examples[0].pieces) for m in members]
    numbers = [
        [m.effect, np.log(m.p_value), m.sensitivity, m.precision, m.tuning.field_width, m.tuning.smooth_curve().height]
        for m in members
    ]
    recall = measure_planted_recall(findings.family, splits, 1000)
    return (texts, summary.gap_names), [*np.ravel(numbers), summary.coverage, recall]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "fields", "gaps"),
    [
        ("cyclic", ["o to b", "f", "h to j"], ["c to e", "g", "k to n"]),
        ("categorical", ["a, b, o, p", "f", "h, i, j", "d, l"], list("cegkmn")),
    ],
)
def test_search_is_invariant_to_origin_and_category_order(kind, fields, gaps, seed):
    rng = np.random.default_rng(seed)
    (members, gap_names), numbers = expected = describe_search(kind, LETTERS, seed)
    assert [member[1] for member in members] == fields and gap_names == gaps and numbers[-1] == 1
    for shift in rng.choice(range(1, 16), 3, replace=False):
        actual = describe_search(kind, np.roll(LETTERS, shift) if kind == "cyclic" else rng.permutation(LETTERS), seed)
        assert actual[0] == expected[0]
        assert actual[1] == pytest.approx(expected[1], rel=1e-3)


def test_token_control_is_kept_unless_token_determines_label():
    family = Family("letter", "", WRAPPED, Axis.from_names("letter", LETTERS))
    assert not resolve_token_control(family, make_splits(LETTERS, 0)[0]).by_token
    assert resolve_token_control(family, make_splits(LETTERS, 0, is_token_random=True)[0]).by_token


def test_peak_field_and_examples_agree_with_plotted_curve():
    for member in search_letters("ordered", LETTERS, make_splits(LETTERS, 0)).get_members("d"):
        tuning = member.tuning
        curve = _build_curve("", tuning, tuning.height)
        assert curve["x"][curve["y"].argmax()] == tuning.peak_name and curve["y"].max() == 1
        above_half = LETTERS[curve["y"] >= (1 + curve["y"].min()) / 2]
        assert set(LETTERS[tuning.in_field]) == set(above_half) or FIELDS[member.column] in ("opab", "dl")
        assert len(member.examples) == 2  # The strongest activations are spurious, and mostly outside the field.
        for example in member.examples:
            assert (
                example.pieces[-1] in LETTERS[tuning.in_field] and example.activations[-1] == example.activations.max()
            )


def test_verdict_requires_transfer_and_lists_transferring_members_first():
    partial = search_letters("cyclic", LETTERS, make_splits(LETTERS, 0, ["e", "m", "hij", "c"]))
    assert classify_verdict(partial) == "found" and partial.summaries["d"].transfer_coverage == 3 / 16
    assert sort_for_display(partial.get_members("d"))[0].column == 2
    splits = make_splits(LETTERS, 0, "emnc")
    assert classify_verdict(search_letters("cyclic", LETTERS, splits)) == "found in one genre only"
    splits[2][0].labels["letter"][10:] = np.nan
    assert classify_verdict(search_letters("cyclic", LETTERS, splits)) == "found, but untested on another genre"


def test_coverage_gaps_count_only_against_curve():
    findings = search_letters("cyclic", LETTERS, make_splits(LETTERS, 0))
    assert "cover 50% of its values, and miss c to e" in format_coverage(
        replace(findings, coding=Coding("curve", 0.5, 0)), "d"
    )
    magnitude = format_coverage(replace(findings, coding=Coding("magnitude", 0.9, 0)), "d")
    assert "need not tile" in magnitude and "miss" not in magnitude


@pytest.mark.parametrize(
    "fields",
    [{"kind": "circular"}, {"edges": [0, 2, 1]}, {"names": ["a", "a", "b"]}, {"edges": [0, 1, 3], "kind": "cyclic"}],
)
def test_family_rejects_invalid_axis(fields):
    with pytest.raises(UserError, match=f"variable 'x' has {next(iter(fields))}="):
        Family("x", "", WRAPPED, Axis("x", range(3))._replace(**fields))


WORDS = Axis.from_names("word", ["the", "of", "and", "to", "in"], "cyclic")


def make_word_family(name, sign, select=lambda labels: np.isfinite(labels["word"])):
    """Return a family whose label the token determines, and whose loss is `sign` times one logit."""
    behaviour = Behaviour(name, select, lambda predictions: sign * predictions.logits[:, 5])
    task = Task(
        name,
        lambda _, rng: (" " + " ".join(rng.choice(WORDS.names, 24)), {}),
        lambda tokens: {"word": WORDS.encode_names(tokens.pieces)},
        behaviour=behaviour,
    )
    return Family(name, "tuned to the word", task, WORDS)


def test_find_families_names_field_and_scores_task_behaviour(tiny, tmp_path):
    """Feature 1 is active on "in" and "the", which are adjacent across the cycle's origin. No other is active."""
    dictionary = create_random_dictionary("sae", (0,), 4, 32, model=tiny).requires_grad_(False)
    features, words = Features(dictionary, tiny), np.random.default_rng(0).choice(WORDS.names, 100)
    token_ids, reads = features.token_ids(" " + " ".join(words)), dictionary.spec.reads
    x = tiny.run_with_cache([token_ids], reads).stack_activations(reads)[-100:, 0]
    x = (x - dictionary.input_mean[0]) / dictionary.input_scale[0]
    weights = np.linalg.lstsq(np.c_[x, np.ones(100)], np.isin(words, ["in", "the"]), rcond=1e-5)[0]
    dictionary.w_enc[0], dictionary.b_enc[0], dictionary.threshold[0] = 0, 0, 0.5
    dictionary.w_enc[0, 1], dictionary.b_enc[0, 1] = torch.tensor(weights[:-1]), weights[-1]
    text = write_rows(tmp_path / "text.jsonl", read_prose()[:60])
    options = {"text": text, "other_genre": text, "tokens": 4000, "causal_tokens": 500}
    families = [make_word_family("up", 1), make_word_family("down", -1)]
    study = analysis.find_families(Features(dictionary, tiny), families=families, only=["up", "down"], **options)

    assert [*map(classify_verdict, study.findings.values())] == ["found", "found"]
    results = json.loads(json.dumps(serialize_study(study), allow_nan=False))
    ((member,),) = [by_family["up"] for by_family in results["dictionaries"].values()]
    assert (member["feature"], member["field"], member["field_width"]) == (1, [4, 0], 2)
    assert str(FamilyMembership("up", member["field"], member["field_name"])) == "up in to the"
    (up,), (down,) = (study.findings[name].causal.values() for name in ("up", "down"))
    assert next(iter(up.ablated)) == up.metric == "up_loss" and up.control.loss.value == 0
    assert up.patched is None  # The loss does not depend on the labels, so a patch has no predicted direction.
    assert up.ablated.loss.value == -down.ablated.loss.value != 0
    assert (up.confirmed, down.confirmed) == (up.ablated.loss.value > 0, down.ablated.loss.value > 0)
    page_text = str(build_report(study).elements)
    assert "the up loss" in page_text and "newline" not in page_text

    assert "fire 0% as often" in format_causal_verdict(study, study.findings["up"])
    assert "The down family shares 0/1" in format_causal_verdict(study, study.findings["up"])

    dictionary.w_enc[0], dictionary.b_enc[0] = dictionary.w_enc[0, 1].clone(), weights[-1]  # All features are members.
    study = analysis.find_families(Features(dictionary, tiny), families=families[0], only="up", **options)
    (up,) = study.findings["up"].causal.values()
    assert up.confirmed is None and up.control is None
    assert "no matched control" in str(build_report(study).elements)

    unscored = make_word_family("none", 1, lambda labels: labels["word"] > 9)
    with pytest.raises(UserError, match="behaviour 'none' of task 'none' selects no token"):
        analysis.find_families(Features(dictionary, tiny), families=[unscored], only=["none"], **options)
