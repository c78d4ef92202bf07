"""Training starts on any device: settings follow from the target, and a failing kernel gives way to dense products."""

import sys
from functools import partial

import pytest
import torch
from triton.runtime.errors import OutOfResources

import dictlearn
from benchmarks.workload import Shape, Workload
from dictlearn.dictionary import backend
from dictlearn.mesh import Mesh
from dictlearn.training.train_step import DictionaryTrainer
from dictlearn_kernels import GpuTarget, KernelDispatcher, KernelLaunchError, kernels
from dictlearn_kernels.check import find_mismatches
from dictlearn_kernels.gpu import backward, decode, encode, launch, rounding, segments
from support import DEVICE

KERNELS = {
    "encode_kernel": encode,
    "decode_kernel": decode,
    "backward_kernel": backward,
    "scale_rows_kernel": rounding,
    "segment_sum_kernel": segments,
}


class FailingKernel:
    def __getitem__(self, grid):
        raise OutOfResources(73728, 65536, "shared memory")


@pytest.fixture(autouse=True)
def select_triton_by_default(monkeypatch):
    monkeypatch.setitem(kernels.DEVICE_BACKENDS, DEVICE, "triton")
    yield
    kernels._report_fallback.cache_clear()
    backend._check_triton.cache_clear()


def train_weights(dispatcher, activation):
    work = Workload(Shape(2, 8, 12, 6, 4), "wcc", activation, DEVICE)
    dictionary = work.create_dictionary()
    dictionary.kernels = dispatcher
    config = dictlearn.load_config({"dictionary.activation": activation, "train.tokens": 10 * 1024})
    trainer = DictionaryTrainer("test", dictionary, config, 4, Mesh.from_device(DEVICE))
    for step, batch in enumerate(work.create_batches(), 1):
        trainer.step(batch, step)
    return dictionary.state_dict()


@pytest.mark.parametrize("activation", ["jumprelu", "topk"])
@pytest.mark.parametrize("name", [name for name in KERNELS if DEVICE != "cpu" or name != "segment_sum_kernel"])
def test_launch_failure_within_a_step_continues_on_the_dense_backend(name, activation, monkeypatch, caplog):
    monkeypatch.setattr(KERNELS[name], name, FailingKernel())
    actual = train_weights(dispatcher := KernelDispatcher(DEVICE, crossover=1.0), activation)
    assert dispatcher.name == "dense" and len(caplog.text.splitlines()) == 1 and "OutOfResources" in caplog.text
    torch.testing.assert_close(actual, train_weights(KernelDispatcher(DEVICE, "dense"), activation), atol=1e-4, rtol=0)


def test_dense_backend_launches_no_triton_kernel(monkeypatch):
    for name, module in KERNELS.items():
        monkeypatch.setattr(module, name, FailingKernel())
    assert train_weights(KernelDispatcher(DEVICE, "dense"), "topk")["w_dec"].isfinite().all()


@pytest.mark.parametrize(
    ("attribute", "replacement", "reason"),
    [("encode_kernel", FailingKernel(), "shared memory"), ("write_candidates", None, "disagree with the reference")],
)
def test_startup_check_falls_back_with_one_line(attribute, replacement, reason, monkeypatch, caplog):
    write_candidates = encode.write_candidates
    monkeypatch.setattr(backend, "find_mismatches", partial(find_mismatches, tokens=20, width=16))
    monkeypatch.setattr(encode, attribute, replacement or (lambda x, *rest: write_candidates(-x, *rest)))
    assert {backend.create_verified_kernels(torch.device(DEVICE)).name for _ in range(2)} == {"dense"}
    assert len(caplog.text.splitlines()) == 1 and reason in caplog.text


def test_missing_triton_falls_back_unless_requested_by_name(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "dictlearn_kernels.gpu", None)
    assert KernelDispatcher(DEVICE).name == "dense" and "dense back end" in caplog.text
    with pytest.raises(KernelLaunchError):
        KernelDispatcher(DEVICE, "triton")


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        (GpuTarget("cuda", 61), torch.float32),
        (GpuTarget("cuda", 75), torch.float16),
        (GpuTarget("cuda", 86), torch.bfloat16),
        (GpuTarget("hip", "gfx942"), torch.bfloat16),
        (GpuTarget("hip", "gfx1030"), torch.float32),
    ],
)
def test_product_dtype_follows_the_target(target, dtype):
    assert target.product_dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_turing_settings_match_the_reference(dtype, monkeypatch):
    monkeypatch.setattr(GpuTarget, "from_device", lambda device: GpuTarget("cuda", 75))
    monkeypatch.setattr(encode, "MAX_PRODUCT_ENTRIES", 70 * 9)  # Three products for each group.
    assert find_mismatches(KernelDispatcher(DEVICE, "triton", dtype), tokens=20, width=16) == []


def test_kernel_is_launched_on_the_device_of_its_tensor(monkeypatch):
    events, tensor = [], torch.zeros(1)

    class RecordedContext:
        def __init__(self, argument):
            self.argument = argument

        def __enter__(self):
            events.append(self.argument)

        def __exit__(self, *_):
            events.append("restored")

    monkeypatch.setattr(torch.cuda, "device_of", RecordedContext)
    launch.launch_kernel({(1,): lambda *_, **__: events.append("launched")}, (1,), tensor)
    assert events[0] is tensor and events[1:] == ["launched", "restored"]
