"""Training with weights and Adam moments stored in bfloat16 with stochastic rounding."""

import json

import pytest
import torch
from safetensors.torch import load_file

import dictlearn
from dictlearn.cli import main
from dictlearn.training.run import estimate_run
from dictlearn.training.train_step import DictionaryTrainer
from support import format_flags, load_run_weights, start_python, wait_for_exit


@pytest.fixture(scope="module")
def bfloat16_settings(settings):
    return settings | {"train.state_dtype": "bfloat16", "dictionary.features": 200, "train.checkpoint_every": 10}


@pytest.fixture(scope="module")
def run_directory(bfloat16_settings, tmp_path_factory):
    dictlearn.train(bfloat16_settings, directory := tmp_path_factory.mktemp("bfloat16") / "run")
    return directory


def read_fvu(directory):
    return json.loads((directory / "summary.json").read_text())["wcc-200"]["fvu"]


def test_checkpoint_has_planned_dtypes_and_size(bfloat16_settings, run_directory):
    tensors = {name: t for file in run_directory.glob("checkpoints/*/*/*s") for name, t in load_file(file).items()}
    bfloat16_names = {name for name, tensor in tensors.items() if tensor.dtype == torch.bfloat16}
    assert bfloat16_names == {matrix + suffix for matrix in ("w_enc", "w_dec") for suffix in ("", ".mean")}
    planned_bytes = estimate_run(dictlearn.load_config(bfloat16_settings), 1).state_bytes
    assert planned_bytes == pytest.approx(sum(tensor.nbytes for tensor in tensors.values()), rel=0.04)


@pytest.mark.parametrize(
    "change",
    [{"train.state_dtype": "float32"}, {"train.backend": "dense"}, {"train.backend": "dense", "train.clip": 1e9}],
)
def test_fvu_is_close_in_float32_and_on_dense_backend(bfloat16_settings, run_directory, tmp_path, change):
    dictlearn.train(bfloat16_settings | change, tmp_path)
    assert read_fvu(tmp_path) == pytest.approx(read_fvu(run_directory), rel=0.03)


def test_resume_is_exact(bfloat16_settings, run_directory, tmp_path, monkeypatch):
    step = DictionaryTrainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            DictionaryTrainer, "step", lambda trainer, batch, index: step(trainer, batch, index + 0 // (index - 29))
        )
        dictlearn.train(bfloat16_settings, tmp_path)
    dictlearn.train(bfloat16_settings, tmp_path)
    torch.testing.assert_close(load_run_weights(tmp_path), load_run_weights(run_directory), rtol=0, atol=0)


def test_rounding_on_two_ranks_matches_one_rank(bfloat16_settings, tmp_path):
    """The float32 sums differ in the last bits, which affects only the few values near a rounding boundary."""
    bfloat16_settings = bfloat16_settings | {"train.tokens": 256}
    dictlearn.train(bfloat16_settings, tmp_path / "one")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "recipes/train_wcc.py"
    wait_for_exit(start_python(*torchrun, *format_flags(bfloat16_settings), "--out", tmp_path / "two"))
    one, two = (load_run_weights(tmp_path / name)["wcc-200.w_dec"] for name in ("one", "two"))
    assert (one == two).float().mean() > 0.97


def test_commands_load_bfloat16_dictionary(bfloat16_settings, run_directory, tmp_path):
    dictionary = str(run_directory / "dictionaries/wcc-200")
    for command, *options in ["eval"], ["dashboard"], ["records"], ["graph", "--prompt", "the value of"]:
        main([command, dictionary, *options, "--tokens", "1000", "--out", str(tmp_path / command)])
    main(["label", dictionary, "--tokens", "3000"])
    evaluated = json.loads((tmp_path / "eval/eval.json").read_text())["dictionaries"]["wcc-200"]["fvu"]
    assert evaluated == pytest.approx(read_fvu(run_directory), rel=0.05)
    dictlearn.train(bfloat16_settings | {"dictionary.kind": "sae", "train.tokens": 1024}, tmp_path / "sae")
    main(["export", str(tmp_path / "sae"), "--format", "saelens", "--out", str(tmp_path / "exported")])
    assert load_file(tmp_path / "exported/layer_0/sae_weights.safetensors")["W_dec"].dtype == torch.float32
    continued = dictlearn.train(bfloat16_settings | {"dictionary.start": dictionary}, tmp_path / "continued")
    assert continued["wcc-200"]["fvu"] < read_fvu(run_directory)


@pytest.mark.parametrize(
    ("device", "batch_size", "expected"),
    [("cpu", 1024, "float32"), ("cuda", 1024, "bfloat16"), ("cuda", 64, "float32")],
)
def test_state_is_bfloat16_by_default_on_a_gpu_with_large_batches(settings, device, batch_size, expected):
    config = dictlearn.load_config(settings | {"train.device": device, "train.batch_size": batch_size})
    assert estimate_run(config, 1).state_dtype == expected
