"""Tests of rule labels on planted features, and of model labels from a small model on a local server."""

import json
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
from scipy import sparse

import dictlearn
from analysis.families.concepts import Rater
from dictlearn.cli import main
from dictlearn.features.sequences import SequenceWriter
from dictlearn.labelling.endpoint import Endpoint
from dictlearn.labelling.model_labels import build_cases, label_by_model
from dictlearn.labelling.rule_fitting import label_by_rules
from dictlearn.labelling.sample import LabellingSample, SampleSplit, read_sample
from dictlearn.text.passages import wrap_text
from support import read_prose, start_python

LABELLER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def count_line_characters(pieces):
    return np.array([len("".join(pieces[: position + 1]).rsplit("\n")[-1]) for position in range(len(pieces))])


PLANTED_RULES = {
    'on " the", " a"': lambda pieces, rng: np.isin(pieces, [" the", " a"]),
    'after " of"': lambda pieces, rng: np.r_[False, np.array(pieces[:-1]) == " of"],
    "at character count 20 to 30": lambda pieces, rng: abs(count_line_characters(pieces) - 25) <= 5,
    'on " is"; or at position 3 to 3': lambda pieces, rng: (np.array(pieces) == " is") | (np.arange(len(pieces)) == 3),
    "noise": lambda pieces, rng: rng.random(len(pieces)) < 0.05,
    "dense noise": lambda pieces, rng: rng.random(len(pieces)) < 0.8,
}


@pytest.fixture(scope="module")
def sample(pythia):
    def build_split(texts):
        sequences, rng = pythia.tokens.encode([wrap_text(text, 60) for text in texts]), np.random.default_rng(0)
        acts = np.concatenate(
            [np.stack([rule(sequence.pieces, rng) for rule in PLANTED_RULES.values()], 1) for sequence in sequences]
        )
        return SampleSplit(
            SequenceWriter(sequences).pack(), np.arange(len(acts)), sparse.csc_array(acts.astype(np.float32))
        )

    return LabellingSample(build_split(read_prose()[:200]), build_split(read_prose()[200:]), "prose")


def test_rule_fitting_recovers_planted_rules_and_skips_noise(sample):
    labels = label_by_rules(sample)
    assert {column: (label.text, label.score) for column, label in labels.items()} == {
        column: (text, 1) for column, text in enumerate([*PLANTED_RULES][:4])
    }


def test_saved_rules_reproduce_scores_and_are_displayed(tiny_run, tmp_path, open_page):
    dictlearn.load(tiny_run / "dictionaries/wcc-64").save(tmp_path / "d")
    flags = ["--text", "builtin:sotu", "--tokens", "9k"]
    main(["label", str(tmp_path / "d"), *flags])
    features = dictlearn.Features(tmp_path / "d")
    scoring = read_sample(features, "builtin:sotu", None, 9000).scoring
    assert len(features.labels) > 5
    for feature, (label,) in features.labels.items():
        matches = np.concatenate([label.rule.holds(sequence.pieces) for sequence in scoring.sequences])[scoring.kept]
        is_active = scoring.acts[:, [feature.to_flat_index(features.spec)]].toarray()[:, 0] > 0
        assert (label.precision, label.recall) == pytest.approx((is_active[matches].mean(), matches[is_active].mean()))
    assert str(label) in repr(features[feature])
    main(["dashboard", str(tmp_path / "d"), "--out", str(tmp_path / "site")])
    open_page(tmp_path / "site/index.html", f"#{feature}").get_by_text(f"(F1 {label.score:.2f})").wait_for()


def test_detection_scores_correct_labels_above_shuffled(sample):
    class FakeEndpoint:
        """A fake endpoint that labels a feature by its first marked token and detects by token match."""

        def request_answers(self, questions, max_tokens):
            marked = [re.search("<<(?! and >>)(.*?)>>", question)[1].strip() for question in questions]
            if "Description" not in questions[0]:
                return ["the a" if token in ("the", "a") else "nothing" for token in marked]
            return [
                "Yes." if token in question.split("\n")[0].split()[1:] else "No"
                for token, question in zip(marked, questions)
            ]

    labels, shuffled = label_by_model(FakeEndpoint(), build_cases(sample, [0, 4]))
    assert (labels[0].score, labels[4].score) == (1, 0.5) and shuffled < 0.65


@pytest.fixture(scope="module")
def server():
    with socket.socket() as port_probe:
        port_probe.bind(("127.0.0.1", 0))
        port = port_probe.getsockname()[1]
    arguments = "serve", LABELLER, "--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"
    process = start_python("-m", "transformers.cli.transformers", *arguments, stdout=subprocess.DEVNULL)
    try:
        for _ in range(240):
            assert process.poll() is None
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()


@pytest.mark.slow
def test_label_command_honours_dry_run_and_caches_answers(server, tiny_run, tmp_path, capsys):
    dictlearn.load(tiny_run / "dictionaries/wcc-32").save(tmp_path / "d")
    command = ["label", str(tmp_path / "d"), "--endpoint", server, "--labeller", LABELLER, "--features", "0/1", "1/2"]
    main([*command, "--dry-run"])
    assert "42 requests" in capsys.readouterr().err and not (tmp_path / "d/labels").exists()
    main(command)
    saved = json.loads((tmp_path / "d/labels/d.json").read_text())["labels"]["model"]
    assert saved["labels"] == "model-labelled" and 0 <= saved["shuffled"] <= 1
    assert all(
        label.text and "model-labelled" in str(label) for (label,) in dictlearn.Features(tmp_path / "d").labels.values()
    )
    answers = (tmp_path / "d/labels/d.answers.jsonl").read_text()
    main(command)
    assert (tmp_path / "d/labels/d.answers.jsonl").read_text() == answers and len(saved["features"]) == 2


def test_endpoint_rater_parses_numbers_and_rejects_other_answers(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    endpoint = Endpoint(server, LABELLER, tmp_path / "answers.jsonl")
    assert endpoint.client.api_key == "none"
    monkeypatch.setattr(endpoint, "request_answers", lambda questions, max_tokens: ["10", "Rating: 3/10"])
    assert Rater.from_endpoint(endpoint).rate_passages("war", ["a", "b"]).tolist() == [10, 3]
    monkeypatch.setattr(endpoint, "request_answers", lambda questions, max_tokens: ["It is", "about"])
    with pytest.raises(dictlearn.UserError, match="no number"):
        Rater.from_endpoint(endpoint).rate_passages("war", ["a", "b"])
