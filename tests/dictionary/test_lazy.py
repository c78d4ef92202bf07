"""Test lazy dictionaries, which are read one layer at a time."""

import copy
import dataclasses
import shutil

import pytest
import torch

import dictlearn
from dictlearn import Dictionary, UserError
from dictlearn.dictionary import lazy
from dictlearn.dictionary.serialization import SHARDED_NAMES
from support import create_random_dictionary, start_python, wait_for_exit

BATCH = 2 * torch.randn(40, 3, 16, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def saved(tmp_path):
    """Return a dictionary and its directory, written as two shards."""
    source = create_random_dictionary("clt", skip=True)
    for features in range(10), range(10, 24):
        shard = Dictionary(source.spec, features)
        cols = slice(features.start, features.stop)
        shard.load_state_dict(
            {name: t[:, cols] if name in SHARDED_NAMES else t for name, t in source.state_dict().items()}
        )
        shard.write_shard(tmp_path / "d")
    return source, tmp_path / "d"


@pytest.mark.parametrize("can_cache", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lazy_dictionary_matches_eager_after_file_deletion(saved, monkeypatch, can_cache, dtype):
    source, directory = saved
    if not can_cache:
        monkeypatch.setattr(lazy, "get_free_memory", lambda device: 0)
    loaded = dictlearn.load(directory, dtype=dtype, lazy=True)
    shutil.rmtree(directory)
    for weight in source.w_enc, source.w_dec:
        weight.data.copy_(weight.to(dtype))
    torch.testing.assert_close(loaded.directions(1, [20, 3]), source.directions(1, [20, 3]))
    torch.testing.assert_close(loaded.decode(loaded.encode(BATCH), BATCH), source.decode(source.encode(BATCH), BATCH))
    assert {matrix.dtype for matrix in loaded._matrix_cache.values()} == ({dtype} if can_cache else set())
    eager = copy.deepcopy(loaded)
    assert type(eager) is Dictionary and eager.w_dec.dtype == dtype and eager.threshold.dtype == torch.float32
    torch.testing.assert_close(eager.float().state_dict(), source.state_dict())
    assert [name for name, _ in eager.named_parameters()] == [name for name, _ in source.named_parameters()]


def test_lazy_encode_detects_corrupt_matrix(saved):
    file = max(saved[1].glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    with pytest.raises(UserError, match="w_enc does not match its checksum"):
        dictlearn.load(saved[1], lazy=True).encode(BATCH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "device"),
        ({"device": "gpu"}, "device"),
        ({"dtype": "int8"}, "type"),
        ({"backend": "triton"}, "run on"),
    ],
)
def test_load_rejects_invalid_options(saved, options, message):
    with pytest.raises(UserError, match=message):
        dictlearn.load(saved[1], **options)


MEMORY_LIMIT_SCRIPT = """
import resource, sys, psutil, dictlearn
from dictlearn.cli import main
small, large, output, headroom_bytes = sys.argv[1:]

def run_commands(directory, output):
    features = dictlearn.Features(directory)
    with features.ablate([(0, 5)]):
        features.generate("Names refer to", 2)
    features.gradients("Names refer to", 7)
    flags = ["--text", "builtin:pydoc", "--tokens", "100"]
    main(["eval", directory, *flags, "--dtype", "bfloat16", "--device", "cpu", "--out", f"{output}/eval"])
    main(["dashboard", directory, *flags, "--out", f"{output}/site"])

run_commands(small, f"{output}/small")  # loads the libraries, whose size varies
limit = psutil.Process().memory_info().vms + int(headroom_bytes)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
run_commands(large, f"{output}/large")
try:
    dictlearn.load(large)
except RuntimeError:
    print("too large to load whole")
"""


@torch.no_grad()
@pytest.mark.slow
def test_lazy_dictionary_runs_when_larger_than_memory_limit(tmp_path):
    from support import tiny_model, tiny_tokenizer

    sizes = {"hidden_size": 256, "num_hidden_layers": 32}
    tiny_model(**sizes).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    model = dictlearn.LanguageModel.load(str(tmp_path / "model"))
    small = create_random_dictionary("clt", layers=range(32), features=8, width=256, model=model)
    small.save(tmp_path / "small")
    large = Dictionary(dataclasses.replace(small.spec, features=1024))
    large.w_enc[:, :8], large.w_dec[:, :8], large.threshold[:] = small.w_enc, small.w_dec, 1
    large.save(tmp_path / "large")
    byte_count = sum(file.stat().st_size for file in (tmp_path / "large").iterdir())
    assert byte_count > 580e6
    output = wait_for_exit(
        start_python("-c", MEMORY_LIMIT_SCRIPT, tmp_path / "small", tmp_path / "large", tmp_path, 450_000_000)
    )
    assert "too large to load whole" in output and (tmp_path / "large/site/index.html").exists()
