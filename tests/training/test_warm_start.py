"""Warm starts from an existing dictionary, and extension of a finished run."""

import copy
import shutil

import pytest
import torch

import dictlearn
from dictlearn import UserError
from dictlearn.cli import main
from dictlearn.dictionary.spec import KINDS
from dictlearn.interop.conversion import export_dictionary, import_dictionary
from support import (
    create_random_dictionary,
    format_flags,
    load_run_weights,
    read_metrics,
    read_prose,
    start_python,
    wait_for_exit,
    write_rows,
)

SHORT_JOB = {"train.tokens": 15_000, "train.batch_size": 128, "train.eval_tokens": 1000, "train.log_every": 1}


def get_max_fvu(rows):
    return max(row["fvu"] for row in rows)


@pytest.fixture(scope="module")
def base_run(settings, tmp_path_factory):
    """The directory of a finished run, and its dictionary's summary metrics."""
    run = tmp_path_factory.mktemp("first") / "run"
    overrides = {"dictionary.kind": "sae", "model.layers": [1], "train.tokens": 15_000}
    return run, dictlearn.train(settings | overrides, run)["sae-50"]


@pytest.mark.parametrize("kind", KINDS)
def test_rescale_preserves_reconstruction(kind):
    source = create_random_dictionary(kind, skip=kind == "clt")
    other, scaled = create_random_dictionary(kind, seed=1), copy.deepcopy(source)
    scaled.set_normalization(other.input_mean, other.input_scale, other.output_mean, other.output_scale)
    x = torch.randn(40, len(source.layers), 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        scaled.decode(scaled.encode(x), x), source.decode(source.encode(x), x), atol=1e-4, rtol=1e-4
    )
    assert torch.equal(scaled.input_scale, other.input_scale)


def test_warm_start_inherits_model_text_and_target_l0(base_run, tmp_path):
    run, before = base_run
    main(["train", "--dictionary.start", str(run), *format_flags(SHORT_JOB), "--out", str(tmp_path)])
    after = dictlearn.train(SHORT_JOB | {"dictionary.start": run}, tmp_path)["sae-50"]
    assert after["target_l0"] == 12 and after["l0"] == pytest.approx(12, rel=0.1)
    assert after["fvu"] < before["fvu"]
    assert get_max_fvu(read_metrics(tmp_path)) < 1.2 * get_max_fvu(read_metrics(run)[-20:])
    old, new = (dictlearn.load(path).directions(0)[:, 0] for path in (run, tmp_path))
    assert torch.cosine_similarity(old, new).median() > 0.8


@pytest.mark.parametrize("activation", ["jumprelu", "batchtopk"])
def test_warm_start_from_rescaled_import_keeps_its_l0(base_run, settings, tmp_path, activation):
    run, before = base_run
    dictionary = dictlearn.load(run).requires_grad_(False)
    for tensor in dictionary.w_enc, dictionary.b_enc, dictionary.threshold:
        tensor *= 300
    dictionary.w_dec /= 300
    export_dictionary(dictionary, "saelens", tmp_path / "exported")
    import_dictionary(tmp_path / "exported", "saelens", settings["model.name"], tmp_path / "imported")
    overrides = {key: value for key, value in settings.items() if key.startswith("data.")}
    overrides |= {"dictionary.start": tmp_path / "imported", "dictionary.activation": activation}
    for _ in range(2):  # the second call finds the run finished, and returns the measured target L0
        after = dictlearn.train(SHORT_JOB | overrides, tmp_path / "run")["sae-50"]
    assert after["target_l0"] == pytest.approx(12, rel=0.1) and after["l0"] == pytest.approx(12, rel=0.15)
    assert after["fvu"] < 1.03 * before["fvu"] and read_metrics(tmp_path / "run")[0]["fvu"] < 1.2 * before["fvu"]


def test_warm_start_with_new_model_text_and_target_on_two_ranks(base_run, settings, tiny, tmp_path):
    tuned = copy.deepcopy(tiny.module).requires_grad_(False)
    tuned.get_input_embeddings().weight.mul_(1.2)
    tuned.save_pretrained(shutil.copytree(settings["model.name"], tmp_path / "tuned"))
    job = SHORT_JOB | {
        "dictionary.start": base_run[0],
        "dictionary.target_l0": 6,
        "model.name": tmp_path / "tuned",
        "data.source": write_rows(tmp_path / "other.jsonl", [text.lower() for text in read_prose()]),
    }
    assert dictlearn.train(job, tmp_path / "one")["sae-50"]["l0"] == pytest.approx(6, rel=0.1)
    assert dictlearn.load(tmp_path / "one").spec.models[0].name == str(tmp_path / "tuned")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "recipes/train_wcc.py"
    job["train.tokens"] = 2000
    dictlearn.train(job, tmp_path / "short")
    wait_for_exit(start_python(*torchrun, *format_flags(job), "--out", tmp_path / "two"))
    torch.testing.assert_close(
        load_run_weights(tmp_path / "two"), load_run_weights(tmp_path / "short"), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dictionary.features": 1024}, r"dictionary.features \[50\], and this run has \[1024\]"),
        ({"dictionary.kind": "transcoder"}, "dictionary.kind sae"),
        ({"model.layers": 2}, "resid@1, and this run has resid@2"),
        ({"dictionary.start": "./nowhere"}, "no directory"),
    ],
)
def test_warm_start_rejects_incompatible_settings(base_run, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        dictlearn.train({"dictionary.start": base_run[0]} | change, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_larger_token_budget_extends_finished_run(base_run, settings, tmp_path):
    run, before = shutil.copytree(base_run[0], tmp_path / "run"), base_run[1]
    extended = dictlearn.load_config(run / "config.yaml", {"train.tokens": 45_000})
    assert dictlearn.train(extended, run)["sae-50"]["fvu"] < before["fvu"]
    assert read_metrics(run)[:118] == read_metrics(base_run[0]) and [row["step"] for row in read_metrics(run)] == list(
        range(1, 353)
    )
    assert get_max_fvu(read_metrics(run)[118:]) < 1.3 * get_max_fvu(read_metrics(run)[98:118])
    assert dictlearn.load_config(run / "config.yaml").train.tokens == 45_000
    assert torch.equal(dictlearn.load(run / "dictionaries-1").w_dec, dictlearn.load(base_run[0]).w_dec)
    shutil.rmtree(run / "checkpoints")
    assert dictlearn.train(extended, run)["sae-50"]["fvu"] < before["fvu"]
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        dictlearn.train(dictlearn.load_config(extended, {"train.tokens": 90_000}), run)
