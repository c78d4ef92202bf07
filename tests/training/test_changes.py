"""A run detects changes to its data, model, settings and files."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import dictlearn
from dictlearn import UserError
from dictlearn.cli import main
from dictlearn.training.train_step import DictionaryTrainer
from support import (
    ROOT,
    format_flags,
    load_run_weights,
    make_activations,
    read_metrics,
    read_prose,
    start_python,
    tiny_model,
    tiny_tokenizer,
    wait_for_exit,
    write_rows,
)

TENSOR_JOB = {"train.batch_size": 128, "train.tokens": 4096, "buffer.tokens": 512, "dictionary.features": 64}
TENSOR_JOB["dictionary.target_l0"] = 4


def train_and_abort(job, run, step=20, **options):
    """Train with a checkpoint every `step` steps, and abort just before the second checkpoint."""
    original_step = DictionaryTrainer.step

    def failing_step(trainer, batch, step_index):
        if step_index == 2 * step - 1:
            raise KeyError
        return original_step(trainer, batch, step_index)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(DictionaryTrainer, "step", failing_step)
        patch.setattr("dictlearn.training.resource_estimate.ResourceEstimate.can_copy_state", lambda *_: False)
        dictlearn.train(job | {"train.checkpoint_every": step}, run, **options)


@pytest.mark.parametrize("run_training", [train_and_abort, dictlearn.train])
@pytest.mark.parametrize("change", ["same size and time", "appended", "new file", "model"])
def test_resume_reports_changed_text_or_model(settings, tmp_path, run_training, change):
    (tmp_path / "text").mkdir()
    rows, model = write_rows(tmp_path / "text/rows.jsonl", read_prose()), tmp_path / "model"
    job = settings | {"data.source": rows.parent, "model.name": shutil.copytree(settings["model.name"], model)}
    run_training(job, tmp_path / "run")
    stat, text, message = rows.stat(), rows.read_text(), "rows.jsonl differs"
    if change == "new file":
        message = f"{write_rows(tmp_path / 'text/more.jsonl', read_prose()).name} is new"
    elif change == "model":
        tiny_model(seed=1).save_pretrained(model)
        message = "different weights"
    else:
        rows.write_text(text + '{"text": "more"}' if change == "appended" else text.replace("the", "eht"))
        os.utime(rows, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(UserError, match=message):
        dictlearn.train(job, tmp_path / "run")


def test_resume_accepts_reencoded_text(settings, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", read_prose())
    train_and_abort(settings | {"data.source": rows}, tmp_path / "run")
    rows.write_text(rows.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert dictlearn.train(settings | {"data.source": rows}, tmp_path / "run")


@pytest.mark.parametrize(
    ("column", "invalid", "message"), [("input_ids", [5, 9999], "token ids must be"), ("text", 7, "expected text")]
)
def test_invalid_row_is_reported_before_training(settings, tmp_path, column, invalid, message):
    valid = read_prose() if column == "text" else [[5, 6, index] for index in range(300)]
    rows = write_rows(tmp_path / "rows.jsonl", [*valid[:250], invalid, *valid[250:]], column)
    with pytest.raises(UserError, match=rf"rows\.jsonl: line 251: {message}"):
        dictlearn.train(settings | {"data.source": rows, "data.wrap_share": 0}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rejected_chat_is_reported_and_corrected_run_resumes(settings, tiny, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content if m.role == 'user' else raise_exception('no') }}{% endfor %}"
    )
    chats, model_arguments = (
        [[{"role": "user", "content": text}] for text in read_prose()],
        {"model": tiny.module, "tokenizer": tokenizer},
    )
    (tmp_path / "text").mkdir()
    first, second = (tmp_path / "text" / name for name in ("a.jsonl", "b.jsonl"))
    write_rows(first, chats[:200], "messages")
    write_rows(second, [*chats[200:], [{"role": "tool", "content": "x"}]], "messages")
    job = settings | {
        "data.source": first.parent,
        "data.wrap_share": 0,
        "train.tokens": 70_000,
        "train.batch_size": 512,
    }
    with pytest.raises(UserError, match=r"b\.jsonl: line 101: the chat template refuses"):
        dictlearn.train(job, tmp_path / "run", **model_arguments)
    before = read_metrics(tmp_path / "run")
    write_rows(second, [*chats[200:], [{"role": "user", "content": "x"}]], "messages")
    write_rows(first, chats[1:200], "messages")
    with pytest.raises(UserError, match=r"a\.jsonl differs"):
        dictlearn.train(job, tmp_path / "run", **model_arguments)
    write_rows(first, chats[:200], "messages")
    assert dictlearn.train(job, tmp_path / "run", **model_arguments)
    assert before and read_metrics(tmp_path / "run")[: len(before)] == before


def test_run_resumes_after_non_finite_tensor_is_corrected(tmp_path):
    x = make_activations(4096)[0]
    corrupted = x.clone()
    corrupted[3000] = torch.nan
    with pytest.raises(UserError, match="NaN or infinity, first at token 3,000"):
        dictlearn.train(TENSOR_JOB, tmp_path / "run", activations=corrupted)
    assert dictlearn.train(TENSOR_JOB, tmp_path / "run", activations=x) == dictlearn.train(
        TENSOR_JOB, tmp_path / "baseline", activations=x
    )


@pytest.mark.parametrize(
    "run_training", [lambda *arguments, **options: train_and_abort(*arguments, step=10, **options), dictlearn.train]
)
def test_resume_rejects_changed_tensors_but_accepts_recomputed(tmp_path, run_training):
    x = make_activations(4096)[0]
    run_training(TENSOR_JOB, tmp_path, activations=x)
    edited = x.clone()
    edited[700:710] = x[:10]
    for changed in x.flip(0), edited, 2 * x:
        with pytest.raises(UserError, match="activations have changed"):
            dictlearn.train(TENSOR_JOB, tmp_path, activations=changed)
    assert dictlearn.train(TENSOR_JOB, tmp_path, activations=iter((x * (1 + 1e-5)).split(77)))


def test_resume_reports_edited_config(tiny_run, tmp_path):
    config = shutil.copytree(tiny_run, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("bandwidth: 0.5", "bandwidth: 0.7"))
    with pytest.raises(UserError, match=r"dictionary\.bandwidth was 0\.5, now 0\.7"):
        dictlearn.train(config, tmp_path / "run")


def test_resume_keeps_initial_hub_dataset_revision(settings, tmp_path, monkeypatch):
    """The `datasets` loader is real. Each commit of the mock Hub is a local directory."""
    import datasets
    import huggingface_hub

    for commit, texts in ("aaa", read_prose()), ("bbb", read_prose()[::-1]):
        (tmp_path / commit).mkdir()
        write_rows(tmp_path / commit / "train.jsonl", texts)
    load, hub = datasets.load_dataset, SimpleNamespace(main="aaa")
    monkeypatch.setattr(
        huggingface_hub, "dataset_info", lambda name, revision: SimpleNamespace(sha=revision or hub.main)
    )
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, *arguments, revision, **options: load(str(tmp_path / (revision or hub.main)), *arguments, **options),
    )
    job = settings | {"data.source": "some/corpus"}
    dictlearn.train(job, tmp_path / "baseline")
    train_and_abort(job, tmp_path / "run")
    hub.main = "bbb"
    dictlearn.train(job, tmp_path / "run")
    torch.testing.assert_close(
        load_run_weights(tmp_path / "run"), load_run_weights(tmp_path / "baseline"), rtol=0, atol=0
    )
    assert dictlearn.load_config(tmp_path / "run/config.yaml").data.revision == "aaa"


def corrupt_file(file, byte):
    data = bytearray(file.read_bytes())
    data[-6000 : -6000 + 4096] = byte * 4096
    file.write_bytes(data)


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_corrupted_weights_moments_and_activations_are_rejected(settings, tmp_path, byte):
    main(["cache", *format_flags(settings), "--out", str(tmp_path / "cache")])
    job = settings | {"data.source": tmp_path / "cache"}
    train_and_abort(job, tmp_path / "run")
    for pattern, action in (
        ("cache/000000.safetensors", lambda: dictlearn.train(job, tmp_path / "other")),
        ("run/checkpoints/*/*/optimizer-*", lambda: dictlearn.train(job, tmp_path / "run")),
        ("run/checkpoints/*/*/weights-*", lambda: dictlearn.load(tmp_path / "run")),
    ):
        (file,) = tmp_path.glob(pattern)
        corrupt_file(file, byte)
        with pytest.raises(UserError, match=f"{file.name} is damaged.*checksum"):
            action()


def test_load_rejects_nan_in_file_without_checksums(tmp_path):
    (file,) = shutil.copytree(ROOT / "tests/data/format-1/dictionary", tmp_path / "d").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-8] + b"\xff" * 8)
    with pytest.raises(UserError, match=r"damaged.*NaN"):
        dictlearn.load(tmp_path / "d")


def test_format_1_run_resumes_with_original_settings(tmp_path):
    from safetensors.torch import load_file

    data_path = ROOT / "tests/data/format-1"
    run, x = shutil.copytree(data_path / "run", tmp_path / "run"), load_file(data_path / "expected.safetensors")["x"]
    job = {"buffer.tokens": 64, "dictionary": {"features": 8, "target_l0": 3}, "train.batch_size": 32}
    for tokens in 256, 2560:
        assert dictlearn.train(job | {"train.tokens": tokens}, run, activations=x) == {}  # it trained on all tokens
    assert (
        read_metrics(run)[:2] == read_metrics(data_path / "run")
        and read_metrics(run)[-1]["fvu"] < 0.8 * read_metrics(run)[1]["fvu"]
    )


@pytest.mark.parametrize("version", [1, 2])
def test_released_text_run_resumes_and_rejects_changed_text(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/data/format-{version}/text", tmp_path / "text"))
    job, rows = json.loads(Path("settings.json").read_text()), Path("rows.jsonl").read_text()
    shutil.copytree(ROOT / "tests/data/control/model-made-for-the-purpose", job["model.name"])
    before = read_metrics(Path("run"))
    Path("rows.jsonl").write_text(rows.split("\n", 1)[1])
    with pytest.raises(UserError, match="have changed"):
        dictlearn.train(job, "run")
    Path("rows.jsonl").write_text(rows)
    (continued,) = dictlearn.train(job, "run").values()
    assert read_metrics(Path("run"))[:4] == before[:4] and [row["step"] for row in read_metrics(Path("run"))] == [
        *range(1, 17)
    ]
    for dtype in "float32", "bfloat16":
        (cached,) = dictlearn.train(job | {"data.source": "cache", "train.dtype": dtype}, dtype).values()
        assert cached["tokens"] == 64 and cached["fvu"] == pytest.approx(continued["fvu"], rel=0.3)


def test_cache_completes_with_progress_bar_disabled(settings, tmp_path):
    wait_for_exit(
        start_python(
            "-m", "dictlearn", "cache", *format_flags(settings), "--out", tmp_path / "cache", env={"TQDM_DISABLE": "1"}
        )
    )
    assert 2560 <= sum(json.loads((tmp_path / "cache/activations.json").read_text())["tokens"]) < 4000
