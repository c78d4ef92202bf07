"""The data path from text to batches: tokenization, forward batches, buffer dtype and GPU defaults."""

import json
import os
import random
import re
import time
from contextlib import closing
from threading import Event

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import dictlearn
from dictlearn import LanguageModel, UserError
from dictlearn.activations import forward_batches
from dictlearn.activations.sources import Layout, restore_activations
from dictlearn.cli import main
from dictlearn.config.schema import DataConfig
from dictlearn.distributed import DistributedContext
from dictlearn.model.passage_encoder import PassageEncoder
from dictlearn.model.sites import HookPoint
from dictlearn.text.documents import Chat
from dictlearn.training.inputs import resolve_inputs
from dictlearn.training.run import estimate_run
from support import (
    PYTHIA,
    format_flags,
    load_run_weights,
    make_activations,
    read_metrics,
    read_prose,
    tiny_model,
    tiny_tokenizer,
    train_sentencepiece_tokenizer,
    write_rows,
)


def open_source(settings, model=None):
    config = dictlearn.load_config(settings)
    return closing(resolve_inputs(config, DistributedContext(), model).open_source(config, Event(), None))


@pytest.mark.parametrize(
    "create_tokenizer", [tiny_tokenizer, train_sentencepiece_tokenizer, lambda: tiny_tokenizer(False)]
)
def test_passage_encoder_matches_evaluation_ids(tiny, create_tokenizer):
    tokenizer, rng = create_tokenizer(), random.Random(0)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer(read_prose()[:2], truncation=True, max_length=5)  # leaves truncation enabled in the backend tokenizer
    tokens = LanguageModel(tiny.module, tokenizer).tokens
    pieces = ["<s>", "</s>", " the", "\n", "  ", "日本", "\ud800", "value", "🙂"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(1, 30))) for _ in range(200)]
    rows = [rng.choices(range(5), k=rng.randrange(30)) for _ in range(200)]
    encoder = PassageEncoder.create_factory(tokens, DataConfig(context=8))()
    for documents in texts, rows, [Chat([{"role": "user", "content": text}]) for text in read_prose()[:5]]:
        assert "tokens" not in vars(encoder)  # creating it would import transformers
        actual = encoder.encode_passages([(0, 0, "", document) for document in documents]).to_lists()
        assert actual == [window.ids for windows in tokens.tokenize_passages(documents, 8) for window in windows]


def test_training_leaves_no_worker_process(settings, tmp_path):
    before = set(psutil.Process().children())
    dictlearn.train(settings | {"train.tokens": 256}, tmp_path / "run")
    assert set(psutil.Process().children()) <= before


def test_row_order_does_not_change_weights(settings, tmp_path):
    for name, texts in ("sorted", sorted(read_prose())), ("reversed", sorted(read_prose(), reverse=True)):
        dictlearn.train(settings | {"data.source": write_rows(tmp_path / f"{name}.jsonl", texts)}, tmp_path / name)
    torch.testing.assert_close(
        load_run_weights(tmp_path / "sorted"), load_run_weights(tmp_path / "reversed"), rtol=0, atol=0
    )


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operations that would synchronize the host with a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function.__name__.split(".")[0] in ("nonzero", "_local_scalar_dense", "masked_select", "equal")
        return function(*arguments, **options or {})


def test_forward_batch_size_changes_neither_chunk_nor_sync_count(settings, monkeypatch):
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)  # as on a GPU
    chunks, counts = [], []
    for batch_size in None, 1:
        with open_source(settings | {"model.batch_size": batch_size}) as source, SynchronizationCounter() as counter:
            chunks.append(source.read_chunk(()))
        counts.append(counter.count)
    torch.testing.assert_close(chunks[0].batch.inputs, chunks[1].batch.inputs, atol=1e-4, rtol=1e-4)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("layout", ["gpt2", "gpt_neox", "llama", "qwen3", "gemma2"])
def test_cached_forward_pass_does_not_synchronize(layout):
    model, ids = LanguageModel(tiny_model(layout), tiny_tokenizer()), torch.arange(2, 42).view(2, 20)
    expected = model.capture_sites(ids, [HookPoint(1)], None, None)[0]
    with SynchronizationCounter() as counter:
        actual = model.capture_sites(ids, [HookPoint(1)], None, None, use_cache=True)[0]
    torch.testing.assert_close(actual, expected)
    assert counter.count == 0


def test_forward_batch_size_fits_free_memory(monkeypatch):
    for free_bytes, expected in (10**12, 32_768), (10**10, 4096), (10, 1):
        monkeypatch.setattr(forward_batches, "get_free_memory", lambda _, free_bytes=free_bytes: free_bytes)
        assert forward_batches.choose_batch_tokens(10**6, 1024, torch.device("cuda")) == expected


@pytest.mark.parametrize("layout", ["gpt2", "gpt_neox", "gemma3"])
def test_blocks_after_last_site_are_freed(settings, tmp_path, layout):
    tiny_model(layout, num_hidden_layers=6).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model, job = LanguageModel.load(str(tmp_path), device="cpu"), settings | {"model.name": tmp_path, "model.layers": 1}
    with open_source(job) as truncated, open_source(job, model) as complete:
        assert torch.equal(truncated.read_chunk(()).batch.inputs, complete.read_chunk(()).batch.inputs)
        assert truncated.layout.models == (model.fingerprint,)
        has_weights = [any(map(torch.numel, block.parameters())) for block in truncated.model.blocks]
        assert has_weights == [True] * 2 + [False] * 4
    assert all(weight.numel() for weight in model.blocks.parameters())


def test_hook_point_after_last_block_keeps_full_model(settings, tiny):
    job = settings | {"model.layers": 0, "model.reads": "gpt_neox.final_layer_norm", "dictionary.kind": "sae"}
    with open_source(job) as loaded, open_source(job, tiny) as in_memory:
        assert torch.equal(loaded.read_chunk(()).batch.inputs, in_memory.read_chunk(()).batch.inputs)


def test_bfloat16_buffer_preserves_activations_with_large_offset(settings, tiny):
    with tiny.apply_edits({HookPoint(2): lambda stream: stream + 1000 * (torch.arange(32) == 3)}):
        model, chunks = LanguageModel(tiny.module, tiny.tokenizer), []
        model.mask.median_norms = [1e9] * 3
        for dtype in "float32", "bfloat16":
            with open_source(settings | {"train.dtype": dtype}, model) as source:
                chunks.append(source.read_chunk(()))
    expected, actual = (
        restore_activations(chunk.batch, chunk.centre.tensors if chunk.centre else ()).inputs for chunk in chunks
    )
    assert chunks[1].batch.inputs.dtype == torch.bfloat16
    assert (actual - expected).square().mean() < 1e-5 * expected.var(1).mean()
    assert (expected.bfloat16() - expected).square().mean() > 1e-3 * expected.var(1).mean()


def test_bfloat16_training_matches_float32_with_large_offset(tmp_path):
    activations = make_activations(8192)[0] + 300
    job = {"dictionary.features": 64, "dictionary.target_l0": 6, "train.batch_size": 128, "train.tokens": 20_000}
    summaries = [
        dictlearn.train(job | {"train.dtype": dtype}, tmp_path / dtype, activations=activations.split(50))["wcc-64"]
        for dtype in ("float32", "bfloat16")
    ]
    assert summaries[1]["fvu"] == pytest.approx(summaries[0]["fvu"], rel=0.1)


def test_bfloat16_cache_is_half_size_and_loads_in_either_dtype(settings, tmp_path):
    settings = settings | {"train.eval_tokens": 2500}
    for dtype in "float32", "bfloat16":
        main(["cache", *format_flags(settings | {"train.dtype": dtype}), "--out", str(tmp_path / dtype)])
    sizes = [sum(file.stat().st_size for file in (tmp_path / dtype).glob("*s")) for dtype in ("float32", "bfloat16")]
    assert sizes[1] == pytest.approx(sizes[0] / 2, rel=0.02)
    assert load_file(tmp_path / "bfloat16/000000.safetensors")["resid@0"].dtype == torch.bfloat16
    expected = dictlearn.train(settings | {"train.dtype": "bfloat16"}, tmp_path / "direct")["wcc-50"]
    for cached, dtype in ("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16"):
        job = settings | {"data.source": tmp_path / cached, "train.dtype": dtype}
        summary = dictlearn.train(job, tmp_path / f"{cached}-{dtype}")["wcc-50"]
        assert summary["fvu"] == pytest.approx(expected["fvu"], rel=0.03) and summary["tokens"] == 2500
    torch.testing.assert_close(
        load_run_weights(tmp_path / "bfloat16-bfloat16"), load_run_weights(tmp_path / "direct"), rtol=0, atol=0
    )


def test_held_out_tokens_are_streamed(settings, tmp_path, monkeypatch):
    token_counts, allocate = [], Layout.empty
    monkeypatch.setattr(Layout, "empty", lambda *arguments: token_counts.append(arguments[1]) or allocate(*arguments))
    summary = dictlearn.train(settings | {"train.eval_tokens": "100M"}, tmp_path / "run")
    assert summary["wcc-50"]["tokens"] > 2 * max(token_counts)


@pytest.mark.parametrize("is_cached", [False, True])
def test_dictionary_start_continues_with_unread_text(settings, tmp_path, is_cached):
    """The second run starts with the batches that the first run would have read next."""
    if is_cached:
        main(["cache", *format_flags(settings | {"train.tokens": 20_000}), "--out", str(tmp_path / "cache")])
    job = settings | {"seed": 3} | ({"data.source": tmp_path / "cache"} if is_cached else {})
    dictlearn.train(job, tmp_path / "first")
    dictlearn.train(job | {"seed": 0, "dictionary.start": tmp_path / "first"}, tmp_path / "second")
    starts = []
    for name in "first", "second":
        (state,) = (tmp_path / name).glob("checkpoints/*/state.json")
        starts.append(json.loads(state.read_text())["buffer"][:2])
    chunk_count = starts[0][1] + 1 + starts[1][1]
    with open_source(job) as source:
        position = ()
        for _ in range(chunk_count):
            position = source.read_chunk(position).next_position
    assert json.loads(json.dumps(position)) == starts[1][0]


def test_default_batch_and_buffer_sizes_depend_on_device():
    def get_sizes(device, **overrides):
        job = {"model.name": PYTHIA, "train.device": device, "train.tokens": "100M", "dictionary.features": 16_384}
        plan = estimate_run(dictlearn.load_config(job | overrides), 1)
        return plan.batch_size, plan.buffer_tokens

    assert get_sizes("cpu") == (1024, 65_536) and get_sizes("cuda") == (4096, 1 << 20)
    assert get_sizes("cuda", **{"train.tokens": "900k"})[0] == 1024
    assert get_sizes("cuda", **{"buffer.tokens": 3000}) == (2048, 3000)
    assert get_sizes("cuda", **{"train.batch_size": 512})[0] == 512


def test_default_gpu_batch_fits_in_cache_chunk(settings, tmp_path):
    main(["cache", *format_flags(settings | {"buffer.tokens": 2560}), "--out", str(tmp_path)])
    job = {"data.source": tmp_path, "train.device": "cuda", "train.tokens": "100M"}
    assert estimate_run(dictlearn.load_config(job), 1).batch_size == 2048


def test_resolved_defaults_are_saved_and_kept_on_extension(settings, tmp_path):
    job = {key: value for key, value in settings.items() if key not in ("buffer.tokens", "train.batch_size")}
    dictlearn.train(job, tmp_path)
    saved = dictlearn.load_config(tmp_path / "config.yaml")
    assert (saved.train.batch_size, saved.buffer.tokens) == (1024, 65_536)
    dictlearn.train(job | {"train.tokens": 8192, "model.batch_size": 2, "train.backend": "dense"}, tmp_path)
    assert read_metrics(tmp_path)[-1]["step"] == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [({"train.eval_tokens": "1e30"}, "eval_tokens must be at most"), ({"data.source": " "}, "data.source is empty")],
)
def test_config_rejects_excessive_or_empty_values(change, message):
    with pytest.raises(UserError, match=message):
        dictlearn.load_config(change)


def test_killed_worker_is_reported(settings):
    before = set(psutil.Process().children())
    with open_source(settings) as source, pytest.raises(OSError, match="process that prepares the text has ended"):
        for child in set(psutil.Process().children()) - before:
            os.kill(child.pid, 9)
        source.read_chunk(())


def test_slow_refill_reports_progress_of_forward_passes(settings, tiny, monkeypatch, capsys):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr("dictlearn.progress.DELAY_SECONDS", 0.05)
    monkeypatch.setattr("dictlearn.progress.LOG_INTERVAL_SECONDS", 0.05)
    with open_source(settings | {"model.batch_size": 4}, tiny) as source:
        hook = tiny.blocks[0].register_forward_pre_hook(lambda *_: time.sleep(0.2))
        with hook:
            source.read_chunk(())
    stderr = capsys.readouterr().err
    assert "Scanning text" in stderr and len(set(re.findall(r"Running the model: +(\d+)%", stderr))) > 1
