import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch

import dictlearn
from dictlearn.cli import main
from dictlearn.config.schema import DataConfig
from dictlearn.dictionary.dead_fraction import compute_dead_fraction
from dictlearn.evaluation.metrics import evaluate_dictionaries
from dictlearn.evaluation.report import build_overview_rows
from dictlearn.features.held_out_text import HeldOutText
from dictlearn.pages import to_json_value
from dictlearn.text.corpus import is_held_out, open_corpus
from dictlearn.text.provenance import TrainingCorpusInfo
from support import create_random_dictionary, read_prose, wait_for_plot, write_rows


@torch.no_grad()
def make_identity_dictionary(tiny, kind):
    """Return a dictionary that computes ReLU(x) − ReLU(−x) = x at each layer."""
    dictionary = create_random_dictionary(kind, features=64, width=32, model=tiny)
    signs = torch.cat([torch.eye(32), -torch.eye(32)])
    dictionary.w_enc[:], dictionary.w_dec[:], dictionary.b_enc[:], dictionary.b_dec[:], dictionary.threshold[:] = (
        signs,
        signs,
        0,
        0,
        0,
    )
    return dictionary


def test_evaluate_scores_perfect_and_dead_dictionaries(tiny):
    batches = [[tiny.tokens.encode_ids(text)[:60] for text in read_prose()[first : first + 4]] for first in (0, 4)]
    dead = make_identity_dictionary(tiny, "sae")
    sites = dead.spec.reads
    dead.threshold.data[:] = 1e9
    dead.output_mean[:] = torch.cat(
        [tiny.run_with_cache(batch, sites).stack_activations(sites) for batch in batches]
    ).mean(0)
    results = evaluate_dictionaries(
        tiny, {"perfect": make_identity_dictionary(tiny, "sae"), "silent": dead}, lambda: batches, "prose"
    )
    perfect, dead = results.dictionaries.values()
    assert (perfect.fvu, perfect.l0) == (pytest.approx(0, abs=1e-9), pytest.approx(96)) and perfect.dense > 0.5
    assert (dead.fvu, dead.l0, dead.dead) == (pytest.approx(1), 0, 1)
    for perfect_splice, dead_splice in zip(perfect.spliced.values(), dead.spliced.values()):
        assert (perfect_splice.loss, perfect_splice.kl, perfect_splice.recovered) == pytest.approx(
            (results.loss, 0, 1), abs=1e-3
        )
        assert (dead_splice.loss, dead_splice.kl) == pytest.approx(
            (dead_splice.ablated_loss, dead_splice.ablated_kl), abs=1e-4
        ) and dead_splice.kl > 0.05


def test_small_sample_gives_no_dead_dense_or_recovered(tiny):
    dictionary = create_random_dictionary("sae", [1], features=512, width=32, model=tiny, top_k=4)
    evaluation = evaluate_dictionaries(tiny, {"d": dictionary}, lambda: [[[0, *range(5, 55)]]], "")
    saved = to_json_value(evaluation.to_json())["dictionaries"]["d"]
    assert (saved["dead"], saved["dense"], saved["spliced"]["1"]["recovered"]) == (None, None, None)
    (row,) = build_overview_rows(evaluation)
    assert row["dead"] == row["dense"] == row["recovered"] == "too few tokens"


def test_training_summary_gives_no_dead_fraction_for_small_sample(settings, tmp_path):
    overrides = {"dictionary.features": 512, "train.tokens": 1280, "train.eval_tokens": 50}
    (metrics,) = dictlearn.train(settings | overrides, tmp_path / "run").values()
    assert metrics["dead"] is None and metrics["l0"] > 0


@pytest.mark.parametrize(
    ("inactive_count", "activation_count", "expected"), [(29, 400, None), (29, 3000, 0.29), (0, 400, 0), (100, 0, 1)]
)
def test_dead_fraction_requires_enough_activations(inactive_count, activation_count, expected):
    assert compute_dead_fraction(inactive_count, 100, activation_count) == expected


def test_eval_matches_training_metrics_and_plots_sweep(tiny_run, tmp_path, open_page):
    main(["eval", str(tiny_run), "--tokens", "4000", "--out", str(tmp_path)])
    results, trained = (
        json.loads((tmp_path / "eval.json").read_text()),
        json.loads((tiny_run / "summary.json").read_text()),
    )
    for name, metrics in results["dictionaries"].items():
        assert (metrics["fvu"], metrics["l0"]) == pytest.approx((trained[name]["fvu"], trained[name]["l0"]), rel=0.06)
    page = open_page(tmp_path / "report.html")
    sweep, by_layer = wait_for_plot(page, "Sparsity against FVU"), wait_for_plot(page, "FVU by layer")
    wide = results["dictionaries"]["wcc-64"]
    assert sweep.evaluate(
        "plot => [plot.layout.xaxis.range[0], plot.data.find(each => each.name === 'wcc-64').y[0]]"
    ) == pytest.approx([0, wide["fvu"]], rel=1e-3)
    assert by_layer.evaluate("plot => plot.data[1].y") == pytest.approx([*wide["fvu_by_site"].values()], rel=1e-3)
    assert f"{results['tokens']:,} tokens of held-out rows.jsonl" in page.inner_text("main")
    assert "wcc-64" in page.locator("table").first.inner_text()


def test_dashboard_rejects_mismatched_model(tiny_run, pythia, tmp_path):
    with pytest.raises(SystemExit, match="pythia-70m has a different weights"):
        main(
            [
                "dashboard",
                str(tiny_run / "dictionaries" / "wcc-32"),
                "--model",
                pythia.name,
                "--out",
                str(tmp_path / "d"),
            ]
        )
    assert not list(tmp_path.iterdir())


def test_held_out_text_excludes_training_documents_in_renamed_files(tiny, tmp_path, monkeypatch):
    (corpus := tmp_path / "corpus").mkdir()
    write_rows(corpus / "a.jsonl", read_prose()[:40]), write_rows(corpus / "b.jsonl", read_prose()[40:90])
    (copy := tmp_path / "copy.jsonl.gz").write_bytes(gzip.compress((corpus / "a.jsonl").read_bytes()))
    shuffled = write_rows(tmp_path / "shuffled.jsonl", read_prose()[89:39:-1])
    other = write_rows(tmp_path / "other.jsonl", read_prose()[90:95])
    recorded = TrainingCorpusInfo.from_corpus(open_corpus(str(corpus)), DataConfig(str(corpus)))
    mixed = write_rows(tmp_path / "mixed.jsonl", read_prose()[60:100])
    expected = sorted(filter(is_held_out, read_prose()[60:90]))  # The new documents cannot be told from edited ones.
    assert sorted(HeldOutText(mixed, None, [recorded], tiny.tokens).sample_documents(1000)) == expected
    monkeypatch.setattr("dictlearn.text.provenance.SAMPLED_DOCUMENTS", 60)
    sampled = TrainingCorpusInfo.from_corpus(open_corpus(str(corpus)), DataConfig(str(corpus)))
    assert recorded.is_whole and not sampled.is_whole
    for trained_on in (
        recorded,
        sampled,
        TrainingCorpusInfo({"source": f"{corpus}/*.jsonl"}),
    ):  # the last is a format 1 record
        unseen = HeldOutText([copy, shuffled, other], None, [trained_on], tiny.tokens, strict=True)
        assert sorted(unseen.sample_documents(1000)) == sorted(
            [*filter(is_held_out, read_prose()[:90]), *read_prose()[90:95]]
        )
        assert unseen.name == "held-out copy.jsonl.gz, held-out shuffled.jsonl, other.jsonl"


def test_eval_recognizes_all_training_corpora_after_move(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (
        write_rows(Path("first.jsonl"), read_prose()[:150]),
        write_rows(Path("second.jsonl"), read_prose()[150:]),
    )
    dictlearn.train(settings | {"data.source": str(first)}, "one")
    summary = dictlearn.train(settings | {"data.source": str(second), "dictionary.start": "one"}, "two")
    assert summary["wcc-50"]["text"] == "second.jsonl"
    shutil.move("two/dictionaries/wcc-50", moved := tmp_path / "elsewhere")
    monkeypatch.chdir(moved)

    def get_eval_text_name(*flags):
        main(["eval", ".", "--tokens", "300", *flags])
        return json.loads((moved / "eval/eval.json").read_text())["text"]

    assert get_eval_text_name() == "held-out second.jsonl"
    (tmp_path / first).rename(tmp_path / "renamed.jsonl")
    assert get_eval_text_name("--text", str(tmp_path / "renamed.jsonl")) == "held-out renamed.jsonl"
    (tmp_path / second).unlink()
    with pytest.raises(SystemExit, match=r"second\.jsonl does not exist"):
        get_eval_text_name()


@pytest.mark.parametrize("name", ["report.html", "eval.json", "decoder_norms.safetensors"])
def test_eval_overwrites_only_its_previous_results(tiny_run, tmp_path, name):
    command = ["eval", str(tiny_run), "--tokens", "300", "--out", str(tmp_path)]
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match="not written by this command"):
        main(command)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    (tmp_path / name).unlink()
    main(command)
    main([*command, "--tokens", "900"])
    assert json.loads((tmp_path / "eval.json").read_text())["tokens"] > 800
