"""Test bfloat16 weights and moments, and padded patterns, on every back end."""

from itertools import pairwise

import pytest
import torch

from dictlearn_kernels import AdamScalars, AdamUpdate, KernelDispatcher, LayerConnectivity, RoundingSeed, SparsePattern
from dictlearn_kernels.candidates import get_padded_count
from dictlearn_kernels.check import find_mismatches
from dictlearn_kernels.gpu.segments import sum_segments
from support import DEVICE

BACKENDS = ["reference", "cpu", "triton"]


def create_kernels(name, dtype=torch.float32):
    return KernelDispatcher(DEVICE if name == "triton" else "cpu", name, dtype, crossover=1.0)


@pytest.mark.parametrize(
    ("name", "dtype"), [("cpu", torch.float32), ("triton", torch.float32), ("triton", torch.bfloat16)]
)
def test_backend_rounding_matches_reference(name, dtype, bfloat16_as_on_a_gpu):
    assert find_mismatches(create_kernels(name, dtype), torch.bfloat16, tokens=10, width=24) == []


def update_constant_weights(kernels, feature_count, first_feature=0, steps=range(1, 2), width=64):
    """Apply Adam steps of 0.0005, an eighth of the bfloat16 spacing below 1, to weights of 1, and return them."""
    weight = torch.ones(1, feature_count, width, dtype=torch.bfloat16, device=kernels.device)
    moments, upstream = [torch.zeros_like(weight) for _ in range(2)], torch.ones(1, 1, width, device=kernels.device)
    pattern = SparsePattern.from_flat((1, 1, feature_count), torch.arange(feature_count, device=kernels.device))
    for step in steps:
        scalars = upstream.new_tensor(AdamScalars.from_step(step, 5e-4, rounding_key=step))
        adam = AdamUpdate(*moments, scalars, first_feature=first_feature)
        kernels.backward(
            pattern, upstream.new_ones(feature_count), upstream, weight, LayerConnectivity.create_diagonal(1), adam=adam
        )
    return weight.float().cpu()


@pytest.mark.parametrize("name", BACKENDS)
def test_rounding_accumulates_updates_below_one_ulp(name, bfloat16_as_on_a_gpu):
    weight = update_constant_weights(create_kernels(name), 4, steps=range(1, 17), width=256)
    assert 1 - weight.mean() == pytest.approx(16 * 5e-4, rel=0.06)
    assert torch.tensor(1 - 5e-4).bfloat16() == 1  # Rounding to nearest would never change the weight.


@pytest.mark.parametrize("name", BACKENDS)
def test_rounding_depends_only_on_key_and_global_index(name, bfloat16_as_on_a_gpu):
    kernels = create_kernels(name)
    unsharded = update_constant_weights(kernels, 8)
    assert torch.equal(update_constant_weights(kernels, 3, first_feature=5), unsharded[:, 5:])
    assert not torch.equal(unsharded[:, 0], unsharded[:, 1])
    scaled = []
    for key in 1.0, 2.0:
        weight = torch.ones(2, 3, 64, dtype=torch.bfloat16, device=kernels.device)
        factors = weight.new_tensor([[1, 1.003, 1]] * 2, dtype=torch.float32)
        kernels.scale_rows(weight, factors, RoundingSeed(factors.new_tensor(key)))
        assert weight[:, ::2].eq(1).all() and not torch.equal(weight[0], weight[1])
        scaled.append(weight)
    assert not torch.equal(*scaled)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("seed", range(2))
def test_padding_changes_no_result(name, seed):
    torch.manual_seed(seed)
    kernels, connectivity = create_kernels(name), LayerConnectivity((range(2), range(1, 2)))
    x, weight = torch.randn(2, 5, 8, device=kernels.device), torch.randn(3, 6, 8, device=kernels.device)
    pattern, pre = kernels.encode(x, weight[:2], zeros := x.new_zeros(2, 6), zeros)
    results = []
    for entries, values in pattern.select_entries(pre > 1, pre), pattern.select_padded(pre > 1, pre, len(pre)):
        values = values + 1  # This makes the padding values nonzero too.
        kernels.decode(entries, values, weight, connectivity, out := torch.zeros_like(x))
        gradients = kernels.backward(entries, values, x, weight, connectivity, dots=True)
        sums = entries.sum_by_feature(values), entries.sum_by_token(values), entries.to_padded_rows(values, 6)
        results.append([out, gradients.grad, entries.to_dense(gradients.dots), *sums, len(values)])
    assert results[0].pop() < results[1].pop()
    torch.testing.assert_close(*results)


def test_segment_sums_match_float64():
    torch.manual_seed(0)
    values, order = torch.randn(700, device=DEVICE), torch.randperm(700, device=DEVICE)
    starts = torch.tensor([0, 0, 1, 400, 400, 403, 690], device=DEVICE)
    expected = [values[order[start:stop]].double().sum().item() for start, stop in pairwise(starts)]
    assert sum_segments(values, order, starts).tolist() == pytest.approx(expected, abs=1e-4)


def test_padded_count_has_few_sizes_and_bounded_overhead():
    counts = range(1024, 1 << 20, 97)
    assert all(count <= get_padded_count(count) < 1.25 * count for count in counts)
    assert len({*map(get_padded_count, counts)}) <= 41
