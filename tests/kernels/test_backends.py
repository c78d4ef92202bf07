"""Compare every back end with a dense float64 formula. Triton runs on a GPU if available, else in its interpreter."""

from unittest.mock import Mock

import pytest
import torch

from dictlearn_kernels import (
    AdamScalars,
    AdamUpdate,
    DensePattern,
    KernelDispatcher,
    LayerConnectivity,
    SparsePattern,
    linear,
)
from dictlearn_kernels.check import find_mismatches
from dictlearn_kernels.cpu import CpuBackend
from support import DEVICE

BACKENDS = ["reference", "dense", "cpu", "cpu-screened", "triton"]
CAUSAL = LayerConnectivity((range(0, 3), range(1, 3), range(2, 3)))
CHECK_TOKENS = 40 if DEVICE == "cpu" else 300  # The interpreter takes 0.1 s for each token.
# (connectivity, token_count, feature_count, width)
SHAPES = [
    (CAUSAL, 1, 1, 1),
    (CAUSAL, 67, 9, 19),
    (LayerConnectivity.create_diagonal(2), 5, 70, 3),
    (LayerConnectivity((range(2),)), 3, 5, 300),
]


def create_kernels(name, dtype=torch.float32):
    if name == "triton":
        pytest.importorskip("triton")
    kernels = KernelDispatcher(
        DEVICE if name == "triton" else "cpu", name.split("-")[0], dtype, None if name == "dense" else 1.0
    )
    if name.startswith("cpu"):
        kernels.sparse = CpuBackend(screen=name == "cpu-screened")
    return kernels


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=tolerance, atol=tolerance * max(1, float(expected.abs().max()))
    )


def check_backend(kernels, connectivity, token_count, feature_count, width, cutoff, seed=0, tolerance=2e-5):
    """Compare the results of encode, decode and backward with float64. Return the dense mask of the candidates."""
    torch.manual_seed(seed)
    group_count, matrix_count = len(connectivity.spans), len(connectivity.connections)
    x, encoder = (
        torch.randn(group_count, token_count, width),
        torch.randn(group_count, feature_count, width) / width**0.5,
    )
    x[:, 1::4] = 0  # These tokens have no candidates unless the cutoff is low.
    bias, decay = 0.1 * torch.randn(group_count, feature_count), torch.randn(group_count, feature_count)
    decoder, upstream = (
        torch.randn(matrix_count, feature_count, width),
        torch.randn(connectivity.slot_count, token_count, width),
    )
    cutoff = cutoff + 0.1 * torch.rand(group_count, feature_count)
    expected_pre = x.double() @ encoder.double().mT + bias.double()[:, None]

    def to_device(tensor):
        return tensor.to(kernels.device, copy=True)

    pattern, pre = kernels.encode(*map(to_device, (x, encoder, bias, cutoff)))
    entry_mask = pattern.to_dense(torch.ones_like(pre)).cpu().bool()
    if isinstance(pattern, SparsePattern):
        # Entries within rounding error of the cutoff may be included or excluded.
        is_unambiguous = (expected_pre - cutoff[:, None]).abs() > 5 * tolerance
        assert torch.equal(entry_mask[is_unambiguous], (expected_pre > cutoff[:, None])[is_unambiguous])
        assert (pattern.flat_indices.diff() > 0).all()
    assert_close(pattern.to_dense(pre), expected_pre * entry_mask, tolerance)

    values = pre * (pre.abs() > 0.8)  # Candidates below their threshold have the value 0.
    acts, weight = pattern.to_dense(values).cpu().double().requires_grad_(), decoder.double().requires_grad_()
    slots = [
        sum(acts[g] @ weight[b] for b, (g, s) in enumerate(connectivity.connections) if s == slot)
        for slot in range(connectivity.slot_count)
    ]
    out = to_device(torch.ones_like(upstream))
    kernels.decode(pattern, values, to_device(decoder), connectivity, out)
    assert_close(out, 1 + torch.stack(slots).detach(), tolerance)

    decay_loss = sum(
        (decay[g, :, None] * weight[b] ** 2).sum() / 2 for b, (g, _) in enumerate(connectivity.connections)
    )
    ((torch.stack(slots) * upstream).sum() + decay_loss).backward()
    gradients = kernels.backward(
        pattern, values, to_device(upstream), to_device(decoder), connectivity, to_device(decay), dots=True
    )
    assert_close(gradients.grad, weight.grad, tolerance)
    assert_close(pattern.to_dense(gradients.dots), acts.grad * entry_mask, tolerance)

    # Two fused updates, including the first step, equal torch's Adam on the same gradients.
    fused_weight, moments = to_device(decoder), [to_device(torch.zeros_like(decoder)) for _ in range(2)]
    optimizer = torch.optim.Adam([weight], lr=0.1, eps=0.1)
    site_count = min(map(len, connectivity.spans))
    tied = to_device(torch.zeros(group_count, feature_count, site_count * width))
    lr_scales, previous_weight = torch.rand(group_count, feature_count), weight.detach().clone()
    norms = connectivity.compute_norms(fused_weight)
    for step in 1, 2:
        grad = kernels.backward(pattern, values, to_device(upstream), fused_weight, connectivity, to_device(decay)).grad
        adam = AdamUpdate(
            *moments,
            to_device(torch.tensor(AdamScalars.from_step(step, 0.1, eps=0.1))),
            tied=tied,
            lr_scales=to_device(lr_scales),
            norms=norms,
        )
        gradients = kernels.backward(
            pattern, values, to_device(upstream), fused_weight, connectivity, to_device(decay), adam
        )
        weight.grad = grad.cpu().double()
        optimizer.step()
        previous_weight = (
            weight.data.sub_(previous_weight)
            .mul_(lr_scales[[g for g, _ in connectivity.connections], :, None])
            .add_(previous_weight)
            .clone()
        )
        assert gradients.grad is None
        assert_close(fused_weight, weight.detach(), tolerance)
    deltas = [
        torch.cat([*(weight.detach() - decoder)[connectivity.get_matrix_slice(group)][:site_count]], 1)
        for group in range(group_count)
    ]
    assert_close(tied, torch.stack(deltas), tolerance)
    expected_norms = [
        weight[connectivity.get_matrix_slice(group)].detach().square().sum((0, 2)).sqrt()
        for group in range(group_count)
    ]
    assert_close(norms, torch.stack(expected_norms), tolerance)
    return entry_mask


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", BACKENDS)
def test_backend_matches_float64_on_odd_shapes(name, shape):
    check_backend(create_kernels(name), *shape, cutoff=0.6)


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "dense"])
def test_backend_handles_empty_and_full_patterns(name):
    assert not check_backend(create_kernels(name), CAUSAL, 9, 4, 8, cutoff=1e3).any()
    assert check_backend(create_kernels(name), CAUSAL, 9, 4, 8, cutoff=-1e3).all()


@pytest.mark.parametrize("name", ["cpu", "cpu-screened"])
@pytest.mark.parametrize("seed", range(8))
def test_cpu_backend_matches_float64_on_random_shapes(name, seed):
    token_count, feature_count, width = torch.randint(
        1, 400, (3,), generator=torch.Generator().manual_seed(seed)
    ).tolist()
    check_backend(create_kernels(name), CAUSAL, token_count, feature_count, width, cutoff=0.4 * seed - 0.5, seed=seed)


def test_cpu_encoder_handles_multiple_tiles():
    check_backend(create_kernels("cpu-screened"), LayerConnectivity.create_diagonal(1), 300, 9000, 80, cutoff=2.5)


@pytest.fixture
def force_screening(monkeypatch):
    monkeypatch.setattr("dictlearn_kernels.cpu.MAX_SCREENED_FRACTION", 1)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_int8_screen_drops_no_entry_at_maximum_error(scale, force_screening):
    """Nearly every input rounds down by almost half a quantization step, which minimizes the int8 scores."""
    row = torch.tensor([127.0, *[3.49] * 255])
    x, weight = scale * row.repeat(1, 64, 1), row.repeat(1, 8, 1)
    x[..., :2] = x[..., :2].flip(-1)  # The two large elements must not multiply each other.
    pattern, _ = create_kernels("cpu-screened").encode(x, weight, torch.zeros(1, 8), 0.9999 * (x @ weight.mT)[:, 0])
    assert len(pattern.row) == 64 * 8


@pytest.mark.parametrize(("feature_count", "width"), [(1, 1), (1, 7), (7, 1), (65, 2), (130, 1000)])
def test_int8_screen_is_bit_exact_on_heavy_tailed_rows(feature_count, width, force_screening):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(2, 40, width) ** 5,
        torch.randn(2, feature_count, width) ** 3,
        torch.randn(2, feature_count),
    )
    (pattern, pre), (expected, expected_pre) = (
        create_kernels(name).encode(x, weight, bias, bias + 1) for name in ("cpu-screened", "cpu")
    )
    assert len(pre) and torch.equal(pattern.flat_indices, expected.flat_indices) and torch.equal(pre, expected_pre)


def test_candidate_buffer_grows_on_overflow():
    kernels = create_kernels("triton")
    kernels.sparse.capacity = 7
    assert check_backend(kernels, LayerConnectivity.create_diagonal(1), 40, 6, 8, cutoff=0.0).sum() > 7
    assert kernels.sparse.capacity > 7


@pytest.mark.parametrize(
    ("shape", "cutoff"),
    [((CAUSAL, 20, 5, 40), 0.5), ((CAUSAL, 20, 5, 19), 0.5), ((LayerConnectivity((range(2),)), 140, 37, 136), 1.0)],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_triton_matches_float64_in_half_precision(dtype, shape, cutoff, bfloat16_as_on_a_gpu):
    check_backend(create_kernels("triton", dtype), *shape, cutoff, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.skipif(DEVICE == "cpu", reason="too slow for the interpreter")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(("width", "cutoff"), [(100, 2.0), (768, -5.0), (2304, 2.5)])
def test_triton_matches_float64_over_many_tiles(dtype, tolerance, width, cutoff):
    check_backend(create_kernels("triton", dtype), CAUSAL, 2200, 601, width, cutoff, tolerance=tolerance)


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_encode_returns_dense_pattern_above_crossover(name):
    kernels = create_kernels(name)
    kernels.crossover = 0.2
    x, weight, bias = (torch.randn(*shape, device=kernels.device) for shape in ((1, 30, 4), (1, 10, 4), (1, 10)))
    assert isinstance(kernels.encode(x, weight, bias, bias - 100)[0], DensePattern)
    assert isinstance(kernels.encode(x, weight, bias, bias + 100)[0], SparsePattern)


def test_cpu_backend_is_independent_of_thread_count():
    torch.manual_seed(0)
    kernels, original_thread_count, results = create_kernels("cpu"), torch.get_num_threads(), []
    x, weight, bias = torch.randn(3, 200, 64), torch.randn(6, 50, 64), torch.zeros(3, 50)
    for thread_count in 1, 2:
        torch.set_num_threads(thread_count)
        pattern, pre = kernels.encode(x, weight[:3], bias, bias + 8)
        results.append(kernels.backward(pattern, pre, x, weight, CAUSAL, dots=True))
        assert torch.get_num_threads() == thread_count
    torch.set_num_threads(original_thread_count)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_startup_check_reports_only_mismatched_results(monkeypatch, dtype, bfloat16_as_on_a_gpu):
    kernels = create_kernels("triton", dtype)
    assert find_mismatches(kernels, tokens=CHECK_TOKENS) == []
    monkeypatch.setattr(kernels.sparse, "decode", lambda *arguments: None)
    assert find_mismatches(kernels, tokens=CHECK_TOKENS) == ["reconstruction"]


@pytest.mark.skipif(
    DEVICE == "cpu" or torch.cuda.get_device_properties().total_memory < 60e9, reason="needs a 60 GB GPU"
)
def test_triton_handles_offsets_beyond_int32():
    """Only the last rows are nonzero, so a wrapped offset reads zeros or faults."""
    kernels, feature_count, width, token_count = create_kernels("triton", torch.bfloat16), 2**21 + 8, 1024, 1030
    weight, bias, connectivity = (
        torch.zeros(1, feature_count, width, device="cuda"),
        torch.zeros(1, feature_count, device="cuda"),
        LayerConnectivity.create_diagonal(1),
    )
    x = torch.zeros(1, token_count, width, device="cuda")
    x[0, -1], weight[0, -1] = 1, 0.5
    pattern, pre = kernels.encode(x, weight, bias, bias + 1)
    assert pattern.flat_indices.tolist() == [token_count * feature_count - 1] and pre.tolist() == [512]
    kernels.decode(pattern, pre, weight, connectivity, out := torch.zeros_like(x))
    assert out[0, -1].eq(256).all() and not out[0, :-1].any()
    adam = AdamUpdate(torch.zeros_like(weight), torch.zeros_like(weight), x.new_tensor(AdamScalars.from_step(1, 0.25)))
    assert kernels.backward(pattern, pre, x, weight, connectivity, adam=adam, dots=True).dots.tolist() == [512]
    torch.testing.assert_close(weight[0, -1], torch.full((width,), 0.25, device="cuda"))
    assert not weight[0, :8].any()


def test_linear_passes_onednn_no_right_operand_with_gaps(monkeypatch):
    """Generation reads the last position of each sequence, and with such gaps a product took 11 s instead of 25 ms."""
    x, weight = torch.randn(8, 7, 16)[:, -1:], torch.randn(100, 16)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", spy := Mock(wraps=torch.ops.mkldnn._linear_pointwise))
    torch.testing.assert_close(linear(x, weight), x @ weight.T)
    assert spy.call_args.args[1].is_contiguous()
