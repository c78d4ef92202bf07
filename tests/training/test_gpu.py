import pytest
import torch

import dictlearn
from benchmarks.workload import Shape, Workload
from dictlearn.model.precision import list_candidates
from dictlearn.model.sites import HookPoint
from dictlearn_kernels import KernelDispatcher
from support import DEVICE, tiny_model, tiny_tokenizer

EAGER_MASK_XFAIL = pytest.mark.xfail(raises=RuntimeError, reason="transformers' eager mask copies a scalar to the GPU")


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_triton_run_matches_dense_run(settings, tmp_path, dtype):
    settings = settings | {"train.device": "cuda", "train.dtype": dtype, "dictionary.features": 2000}
    (triton,), (dense,) = (
        dictlearn.train(settings | {"train.backend": name}, tmp_path / name).values() for name in ("triton", "dense")
    )
    assert triton["fvu"] == pytest.approx(dense["fvu"], rel=0.03)


def test_dictionary_keeps_assigned_kernels():
    dictionary = Workload(Shape(1, 16, 8, 4, 2), "sae", "jumprelu", DEVICE).create_dictionary()
    dictionary.kernels = kernels = KernelDispatcher(DEVICE, "dense")
    assert dictionary.kernels is kernels


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("activation", ["jumprelu", "topk", "batchtopk"])
def test_repeated_gpu_runs_are_bitwise_identical(settings, tmp_path, activation):
    settings = settings | {"train.device": "cuda", "dictionary.features": 2000, "dictionary.activation": activation}
    settings |= {"train.state_dtype": "bfloat16"}
    for name in "first", "second":
        dictlearn.train(settings, tmp_path / name)
    first, second = (sorted((tmp_path / name / "dictionaries").rglob("*.safetensors")) for name in ("first", "second"))
    assert first and [file.read_bytes() for file in first] == [file.read_bytes() for file in second]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("layout", ["gpt_neox", "gpt2", "llama", pytest.param("gemma2", marks=EAGER_MASK_XFAIL)])
def test_every_precision_runs_without_synchronization(layout):
    model, sites = (
        dictlearn.LanguageModel(tiny_model(layout).cuda(), tiny_tokenizer()),
        [HookPoint(0, "mlp_out"), HookPoint(2)],
    )
    ids = torch.randint(2, 600, (4, 64), device="cuda")
    exact = model.capture_sites(ids, sites, None, None)[0][HookPoint(2)]
    for candidate in list_candidates(model, sites):
        products = candidate.create_matmul_mode()
        model.capture_sites(ids, sites, None, products, use_cache=True)
        torch.cuda.set_sync_debug_mode("error")
        try:
            rounded = model.capture_sites(ids, sites, None, products, use_cache=True)[0][HookPoint(2)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert 0 < (rounded - exact).square().mean() / exact.var() < 0.02, candidate.name
