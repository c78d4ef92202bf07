import json
import shutil
import tracemalloc
from threading import Event

import pytest
import torch

import dictlearn
from dictlearn import UserError
from dictlearn.activations.buffer import ActivationBuffer
from dictlearn.cli import main
from dictlearn.dictionary.fvu import RunningFVU
from dictlearn.dictionary.spec import KINDS
from dictlearn.distributed import DistributedContext
from dictlearn.mesh import Mesh
from dictlearn.model.sites import HookPoint
from dictlearn.training.inputs import resolve_inputs
from support import format_flags, load_run_weights, make_activations, read_metrics, read_prose, tiny_model, write_rows

TENSOR_JOB = {"train.batch_size": 256, "buffer.tokens": 4096, "train.device": "cpu"}


def test_short_run_reaches_each_target_l0(settings, tmp_path):
    overrides = {"dictionary.target_l0": [6, 15, 40], "train.tokens": 25_000, "train.eval_tokens": 4000}
    summary = dictlearn.train(settings | overrides, tmp_path / "run")
    assert [row["l0"] for row in summary.values()] == pytest.approx([6, 15, 40], rel=0.1)
    assert [row["fvu"] for row in summary.values()] == sorted((row["fvu"] for row in summary.values()), reverse=True)


@pytest.mark.parametrize("activation", ["jumprelu", "batchtopk", "topk"])
def test_known_features_are_recovered(tmp_path, activation):
    x, atoms = make_activations(60_000, layers=1, width=48, atom_count=64)
    config = {
        "dictionary": {"kind": "sae", "features": 96, "target_l0": 4, "activation": activation},
        "train.tokens": 250_000,
    }
    dictlearn.train(TENSOR_JOB | config, tmp_path / "run", activations=x.split(1000))
    dictionary = dictlearn.load(tmp_path / "run")
    learned = torch.nn.functional.normalize(dictionary.directions(0)[:, 0])
    assert (atoms[:, 0] @ learned.T).amax(1).mean() > 0.95
    assert (dictionary.spec.top_k is None) == (activation != "topk")  # BatchTopK saves as JumpReLU
    assert len(dictionary.encode(x[:4000]).values()) / 4000 == pytest.approx(4, rel=0.15)


def test_excess_features_are_revived_without_instability(tmp_path):
    x, _ = make_activations(30_000, layers=1, width=32, atom_count=48)
    config = {"dictionary": {"kind": "sae", "features": 300, "target_l0": 4}, "train.tokens": 200_000}
    dictlearn.train(TENSOR_JOB | config | {"train.log_every": 1}, tmp_path / "run", activations=x.split(1000))
    late_rows = read_metrics(tmp_path / "run")[200:]
    assert max(row["l0"] for row in late_rows) < 8 and max(row["fvu"] for row in late_rows) < 0.25
    assert (dictlearn.load(tmp_path / "run").encode(x).to_dense().sum(0) == 0).float().mean() < 0.05


def test_sparse_and_dense_steps_give_same_curve(settings, tmp_path):
    curves = []
    for backend in "cpu", "dense":
        dictlearn.train(settings | {"train.backend": backend, "dictionary.features": 200}, tmp_path / backend)
        curves.append([row["fvu"] for row in read_metrics(tmp_path / backend)])
    # The curves agree to float32 precision until rounding puts a pre-activation on different sides of its threshold.
    assert curves[0][:10] == pytest.approx(curves[1][:10], rel=1e-5)
    assert curves[0] == pytest.approx(curves[1], rel=2e-2) and curves[0][-1] < 0.8 * curves[0][0]
    assert read_metrics(tmp_path / "cpu")[-1]["candidates"] < 40 < read_metrics(tmp_path / "dense")[-1]["candidates"]


@pytest.mark.parametrize("kind", KINDS)
def test_saved_dictionary_reproduces_summary_fvu(settings, tiny, tmp_path, kind):
    overrides = {"dictionary.kind": kind, "dictionary.skip": kind == "clt"}
    if kind == "diff":
        shutil.copytree(settings["model.name"], tmp_path / "other")
        tiny_model(seed=1).save_pretrained(tmp_path / "other")
        overrides["model.compare"] = str(tmp_path / "other")
    (summary,) = dictlearn.train(settings | overrides, tmp_path / "run").values()
    config = dictlearn.load_config(settings | overrides)
    source = resolve_inputs(config, DistributedContext()).open_source(config, Event(), None)
    x, y = (
        torch.cat(parts, 1).transpose(0, 1)
        for parts in zip(*(chunk.batch for chunk in source.read_validation_chunks(1000)))
    )
    for directory in tmp_path / "run", *(tmp_path / "run").glob("checkpoints/step-*"):
        saved = dictlearn.load(directory)
        error = (saved.decode(saved.encode(x), x) - y).square().sum((0, 2)) / (y - y.mean(0)).square().sum((0, 2))
        assert float(error.mean()) == pytest.approx(summary["fvu"], rel=1e-3)
    assert summary["fvu"] < 0.9 * read_metrics(tmp_path / "run")[0]["fvu"]


def test_published_recipe_keeps_float32_state_with_bfloat16_compute(settings, tmp_path):
    config = dictlearn.load_config(
        "configs/anthropic-2025.yaml", settings | {"train.dtype": "bfloat16", "model.dtype": "bfloat16"}
    )
    dictlearn.train(config, tmp_path / "run")
    from safetensors.torch import load_file

    saved = {
        k: v for file in (tmp_path / "run").glob("checkpoints/*/*/*.safetensors") for k, v in load_file(file).items()
    }
    assert {tensor.dtype for name, tensor in saved.items() if name != "silent"} == {torch.float32}
    assert (saved["threshold"] != config.dictionary.threshold).float().mean() > 0.9


def test_in_memory_model_and_cache_give_same_weights(settings, tiny, tmp_path):
    dictlearn.train(settings, tmp_path / "named")
    dictlearn.train(settings | {"model.name": ""}, tmp_path / "memory", model=tiny.module, tokenizer=tiny.tokenizer)
    main(["cache", *format_flags(settings), "--out", str(tmp_path / "cache")])
    dictlearn.train(settings | {"data.source": tmp_path / "cache"}, tmp_path / "cached")
    for run in "memory", "cached":
        torch.testing.assert_close(
            load_run_weights(tmp_path / run), load_run_weights(tmp_path / "named"), rtol=0, atol=0
        )
    dictlearn.train(
        settings | {"data.source": tmp_path / "cache", "model.layers": [1], "dictionary.kind": "sae"}, tmp_path / "one"
    )
    assert dictlearn.load(tmp_path / "one").spec.reads == (HookPoint(1),)


def test_training_on_token_ids_needs_no_tokenizer(settings, tmp_path):
    tiny_model().save_pretrained(tmp_path / "bare")
    rows = write_rows(tmp_path / "ids.jsonl", torch.randint(2, 600, (60, 100)).tolist(), "input_ids")
    overrides = {"model.name": tmp_path / "bare", "data.source": rows, "data.wrap_share": 0}
    dictlearn.train(settings | overrides, tmp_path / "run")
    assert read_metrics(tmp_path / "run")[-1]["step"] == 40


def test_buffer_serves_each_token_reuse_times_and_restores_position():
    x = torch.arange(1200.0)[:, None, None].expand(-1, 1, 2)
    config = dictlearn.load_config(
        {"train.tokens": 2400, "train.batch_size": 50, "buffer.tokens": 400, "buffer.reuse": 2, "train.eval_tokens": 0}
    )

    def create_buffer(*position):
        return ActivationBuffer(
            resolve_inputs(config, DistributedContext(), activations=iter(x.split(77))).open_source(
                config, Event(), None
            ),
            config,
            Mesh(),
            *position,
        )

    buffer = create_buffer()
    positions, batches = zip(*[(buffer.position, next(buffer).inputs[0, :, 0]) for _ in range(48)])
    assert torch.cat(batches).long().bincount().tolist() == [2] * 1200
    assert batches[0].diff().max() > 1
    for position, batch in zip(positions, batches):
        assert torch.equal(next(create_buffer(position)).inputs[0, :, 0], batch)


def test_running_fvu_is_one_for_mean_and_invariant_to_batching_and_offset():
    torch.manual_seed(0)
    y, error = torch.randn(2, 300, 5) + torch.linspace(0, 9, 300)[:, None], torch.randn(2, 300, 5)
    assert RunningFVU().add_batch(y, y - y.mean(1, keepdim=True)).fvu == pytest.approx(1)
    batched = RunningFVU()
    for batch in zip((y + 1000).split([1, 0, 99, 200], 1), error.split([1, 0, 99, 200], 1)):
        batched.add_batch(*batch)
    assert batched.fvu == pytest.approx(RunningFVU().add_batch(y, error).fvu, rel=1e-4)


def test_normalization_ignores_outliers(tmp_path):
    x = 70 + 2 * torch.randn(4000, 1, 16, generator=torch.Generator().manual_seed(0))
    x[::100] *= 150
    dictlearn.train(
        TENSOR_JOB | {"train.tokens": 8000, "dictionary.features": 64, "dictionary.target_l0": 8},
        tmp_path,
        activations=x,
    )
    dictionary = dictlearn.load(tmp_path)
    assert float(dictionary.input_scale) == pytest.approx(2, rel=0.02)
    assert float(dictionary.input_mean.mean()) == pytest.approx(70, abs=0.1)


def test_dropped_sinks_are_counted(settings, tiny, tmp_path):
    with tiny.apply_edits({HookPoint(0): lambda x: x * torch.where(torch.arange(x.shape[1]) == 9, 50, 1)[:, None]}):
        dictlearn.train(settings | {"buffer.tokens": 2048}, tmp_path / "run", model=tiny)
    dropped = [row["sinks_dropped"] for row in read_metrics(tmp_path / "run")]
    assert 20 < dropped[0] < dropped[-1]


def test_small_corpus_logs_repeat_count(settings, tiny, tmp_path, caplog):
    rows = write_rows(tmp_path / "small.jsonl", read_prose()[:4])
    dictlearn.train(settings | {"data.source": rows, "data.wrap_share": 0}, tmp_path / "run")
    token_count = sum(len(tiny.tokens.encode_ids(text)) - 1 for text in read_prose()[:4])
    repeat_count = caplog.text.split("repeats it ")[1].split()[0]
    assert float(repeat_count) == pytest.approx(2560 / token_count, rel=0.05)


def test_memory_does_not_grow_across_buffer_refills(tmp_path):
    """Compare the live tensor count and Python's allocations after 20 and after 200 buffer refills."""
    import gc

    x, samples = make_activations(256)[0], []

    def generate_chunks():
        for index in range(220):
            if index in (20, 200):
                gc.collect()
                tensors = [obj for obj in gc.get_objects() if type(obj) is torch.Tensor]
                samples.append((len(tensors), tracemalloc.get_traced_memory()[0]))
                del tensors
                tracemalloc.start()
            yield x

    try:
        dictlearn.train(
            TENSOR_JOB
            | {"buffer.tokens": 256, "train.tokens": 210 * 256, "dictionary.features": 64, "dictionary.target_l0": 4},
            tmp_path / "run",
            activations=generate_chunks(),
        )
    finally:
        tracemalloc.stop()
    assert samples[1][0] <= samples[0][0] + 5 and samples[1][1] < 500_000


def test_dry_run_counts_parameters_without_model_weights(settings, tiny_run, tmp_path, capsys):
    shutil.copytree(settings["model.name"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    main(
        [
            "train",
            *format_flags(settings | {"model.name": tmp_path / "model", "dictionary.features": 64}),
            "--dry-run",
            "--ranks",
            "2",
        ]
    )
    count = sum(tensor.numel() for tensor in dictlearn.load(tiny_run / "dictionaries" / "wcc-64").parameters())
    assert f"{count:,}" in (output := capsys.readouterr().out) and "traffic" in output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.name": "./no/such/model"}, "cannot load the model"),
        ({"model.layers": [3]}, "blocks are 0 to 2"),
        ({"dictionary.target_l0": 151}, "above the 150 features"),
        ({"dictionary.features": "10B"}, "this run needs about"),
        ({"data.source": "empty.txt"}, "has no text"),
        ({"data.source": "missing.txt"}, "no text files"),
        ({"data.column": "body"}, "the columns are 'text'"),
        ({"data.context": 9999}, "takes 512 tokens"),
        ({"dictionary.kind": "diff"}, "model.compare"),
        ({"model.name": "cut"}, "cannot load the model"),
    ],
)
def test_invalid_input_gives_one_line_error_and_no_run_directory(settings, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n \n")
    file = shutil.copytree(settings["model.name"], tmp_path / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(SystemExit, match=message) as error:
        main(["train", *format_flags(settings | change), "--out", "runs/bad"])
    assert "\n" not in str(error.value) and not (tmp_path / "runs").exists()


def test_tensors_incompatible_with_kind_are_rejected(tmp_path):
    x = make_activations(512)[0]
    for kind, items in ("sae", [(x, x + 1)]), ("transcoder", [x]):
        with pytest.raises(UserError, match="pairs"):
            dictlearn.train({"dictionary.kind": kind}, tmp_path / "run", activations=items)


def test_exhausted_iterator_leaves_checkpoint(tmp_path):
    with pytest.raises(UserError, match="ran out after 8192 tokens"):
        dictlearn.train(
            TENSOR_JOB | {"dictionary.features": 64},
            tmp_path / "run",
            activations=iter(make_activations()[0].split(500)),
        )
    assert json.loads(next((tmp_path / "run").glob("checkpoints/*/state.json")).read_text())["step"] == 32
    assert dictlearn.load(tmp_path / "run").layers == [0, 1]
