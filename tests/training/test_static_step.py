"""After the encoder a step is static, so that a GPU can replay it. Triton is interpreted where there is no GPU."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from benchmarks.mesh_rank import create_rank_trainer
from benchmarks.workload import Shape, Workload
from dictlearn import load_config
from dictlearn.activations.sources import Batch
from dictlearn.dictionary.spec import KINDS
from dictlearn.graph_breaks import handle_graph_breaks
from dictlearn.mesh import Mesh
from dictlearn.training import replay_check
from dictlearn.training.mesh_plan import MeshPlan
from dictlearn.training.replay import CudaGraphCapture, ReplayCache
from dictlearn.training.train_step import DictionaryTrainer
from dictlearn_kernels import KernelDispatcher
from dictlearn_kernels.gpu import backward, decode, encode, rounding, segments
from support import DEVICE, create_random_dictionary

KERNELS = [
    (encode, "encode_kernel"),
    (decode, "decode_kernel"),
    (backward, "backward_kernel"),
    (rounding, "scale_rows_kernel"),
    (segments, "segment_sum_kernel"),
]
SYNCHRONIZING = "_local_scalar_dense", "nonzero", "masked_select", "equal", "tolist", "_unique2", "repeat_interleave"
CASES = [
    *((kind, "jumprelu", {}) for kind in KINDS),
    ("clt", "topk", {"dictionary.skip": True}),
    ("acausal", "topk", {}),
    ("wcc", "jumprelu", {"dictionary.nesting": [1, 3]}),
    ("wcc", "batchtopk", {}),
    ("wcc", "jumprelu", {"sparsity.penalty": "tanh", "sparsity.control": "ramp", "train.state_dtype": "bfloat16"}),
    ("sae", "jumprelu", {"sparsity.preactivation": 0.1, "train.clip": 1.0, "train.state_dtype": "bfloat16"}),
]


def create_trainer(kind, activation, settings):
    settings = settings | {"train.learning_rate": 1e-4}  # so that TopK's last cutoff always has enough candidates
    config = load_config(settings | {"dictionary.activation": activation, "train.tokens": 20 * 1024})
    options = {"top_k": 2 if activation == "topk" else None, "skip": config.dictionary.skip}
    options["nesting"] = tuple(config.dictionary.nesting)
    dictionary = create_random_dictionary(kind, layers=(0, 1), features=6, width=8, **options).to(DEVICE)
    dictionary.convert_matrices(torch.bfloat16 if "train.state_dtype" in settings else torch.float32)
    dictionary.kernels = KernelDispatcher(DEVICE, "triton", crossover=1.0)
    trainer = DictionaryTrainer("test", dictionary, config, 2 * dictionary.spec.group_count, Mesh.from_device(DEVICE))
    generator = torch.Generator().manual_seed(0)
    sizes = len(dictionary.spec.reads), len(dictionary.spec.writes)
    return trainer, Batch(*(torch.randn(size, 5, 8, generator=generator).to(DEVICE) for size in sizes))


def describe_argument(value):
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


class LaunchRecorder(TorchDispatchMode):
    """Lists the operations that would be launched, Triton's too, with their tensors' shapes and other arguments."""

    def __init__(self, monkeypatch, runs_kernels=True):
        super().__init__()
        self.launches, self.is_paused, self.runs_kernels = [], False, runs_kernels
        for module, name in KERNELS:
            monkeypatch.setattr(module, name, RecordedKernel(self, name, getattr(module, name)))
        to_list = torch.Tensor.tolist
        monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: self.record("tolist", ()) or to_list(tensor))

    def record(self, name, arguments):
        if not self.is_paused:
            self.launches.append((name, tree_map(describe_argument, arguments)))

    @contextmanager
    def pause(self):
        was_paused, self.is_paused = self.is_paused, True
        yield
        self.is_paused = was_paused

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.__name__.split(".")[0]
        if not function.is_view and "empty" not in name:
            self.record(name, (arguments, options))
        return function(*arguments, **options or {})


class RecordedKernel:
    def __init__(self, recorder, name, kernel):
        self.recorder, self.name, self.kernel = recorder, name, kernel

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.recorder.record(self.name, (grid, arguments, options))
            with self.recorder.pause():
                if self.recorder.runs_kernels:
                    self.kernel[grid](*arguments, **options)

        return launch


@pytest.mark.parametrize(("kind", "activation", "settings"), CASES)
def test_step_has_one_synchronization_few_launches_and_a_static_graph(kind, activation, settings, monkeypatch):
    (trainer, batch), recorder, graphs = create_trainer(kind, activation, settings), LaunchRecorder(monkeypatch), []

    def replay(function):
        start_index = len(recorder.launches)
        result = function()
        graphs.append(recorder.launches[start_index:])
        recorder.launches[start_index:] = [("replay", ())]
        return result

    trainer.replays.capture = lambda function: lambda: replay(function)
    for step in 1, 2, 3, 19:  # steps in the warm-up, and one with learning rate decay and threshold rescaling
        recorder.launches.clear()
        with recorder:
            trainer.step(batch, step)
    names = [name for name, _ in recorder.launches]
    assert names.count("replay") == 1 and len(names) <= 40
    assert sum(name in SYNCHRONIZING for name in names) == 1
    assert len(graphs[0]) > 80 and not any(name in SYNCHRONIZING for name, _ in graphs[0])
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize(("kind", "activation", "settings"), CASES)
def test_captured_function_runs_on_fake_tensors(kind, activation, settings, monkeypatch):
    """A fake tensor has no values, so reading one, or taking a shape from one, raises."""
    (trainer, batch), functions = create_trainer(kind, activation, settings), []
    trainer.replays.capture = functions.append
    for step in 1, 2:
        trainer.step(batch, step)
    LaunchRecorder(monkeypatch, runs_kernels=False)
    with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        result = functions[0]()
    assert result.activation_counts.shape == trainer.dictionary.b_enc.shape and result.activation_counts.fake_mode


def test_step_on_a_mesh_is_static_between_its_collectives(monkeypatch):
    work = Workload(Shape(4, 8, 6, 5, 4), "wcc", "jumprelu", DEVICE)
    trainer = create_rank_trainer(work, MeshPlan(((0, 3), (1, 2)), 2), 1, "triton")
    trainer.dictionary.kernels.crossover, functions, collectives = 1.0, [], []
    trainer.replays.capture = functions.append
    for step, batch in enumerate(2 * work.create_batches(2), 1):
        trainer.step(batch, step)
    LaunchRecorder(monkeypatch, runs_kernels=False)
    with FakeTensorMode(allow_non_fake_inputs=True), handle_graph_breaks(collectives.append):
        functions[0]()
    # A start and a wait for the norms, the candidates, two ranges of sites, the L0 and the gradients.
    assert len(collectives) == 2 * 6


def capture_without_gpu(function):
    return function


def capture_with_frozen_lr(function):
    """Simulate a learning rate passed as a Python scalar, which a CUDA graph would freeze at capture."""
    lr = function.func.__self__.optimizer.build_adam_update("b_enc").scalars
    captured_lr = lr.clone()
    return lambda: (lr.copy_(captured_lr), function())[1]


def fail_to_capture(function):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        (capture_without_gpu, ""),
        (capture_with_frozen_lr, "differs from the eager one"),
        (fail_to_capture, "capture failed (operation not permitted"),
    ],
)
def test_enable_replays_requires_match_with_eager_step(capture, message, caplog, monkeypatch):
    monkeypatch.setattr(replay_check, "ROW_COUNT", 4)
    monkeypatch.setattr(replay_check, "FEATURE_COUNT", 4)
    trainer, _ = create_trainer("acausal", "jumprelu", {})
    replay_check.enable_replays(trainer, lambda: capture)
    assert (trainer.replays.capture is None) == bool(message)
    assert message in caplog.text


def test_replay_cache_runs_each_call_once_and_separates_keys():
    calls = []
    cache = ReplayCache(lambda function: lambda: calls.append("replay"))
    for key in "a", "a", "b", "a", None, None, None, "b", "b":
        cache.run_function(key, lambda key=key: calls.append(key))
    assert calls == ["a", "a", "b", "replay", None, None, None, "b", "replay"]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize(("kind", "activation", "settings"), CASES)
def test_cuda_graph_matches_the_eager_step(kind, activation, settings):
    trainer, _ = create_trainer(kind, activation, settings)
    assert replay_check.find_replay_difference(trainer, CudaGraphCapture()) is None
