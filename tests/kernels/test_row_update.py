"""The row-wise update of every back end, against a float64 formula that shares no code with it."""

import pytest
import torch

from dictlearn_kernels import AdamScalars, AdamUpdate, KernelDispatcher, LayerConnectivity, SparsePattern
from support import DEVICE

CONNECTIVITY = LayerConnectivity((range(0, 2), range(1, 2)))
GROUPS = [0, 0, 1]  # of each matrix
BETAS, LR, EPS, MAX_STEP = (0.7, 0.9), 0.1, 0.05, 1.2
TOKEN_COUNT, SLOT_COUNT = 6, 5


def create_case(name, feature_count, width, seed, dtype=torch.float32):
    """Return the kernels, the arguments of `backward`, the update, and which features have no entry, decay or slot."""
    torch.manual_seed(seed)
    kernels = KernelDispatcher(DEVICE if name == "triton" else "cpu", name, dtype, crossover=1.0)
    mask = (torch.rand(2, TOKEN_COUNT, feature_count) < 0.4) & (torch.rand(2, 1, feature_count) < 0.6)
    decay = torch.randn(2, feature_count) * (torch.rand(2, feature_count) < 0.1)
    slots = torch.stack([torch.randperm(feature_count) for _ in range(2)]).int()
    slots[slots >= SLOT_COUNT - 1] = -1  # The last slot is unused.
    values = torch.randn(int(mask.sum())).relu()  # An inactive candidate has the value 0.
    upstream, weight = torch.randn(2, TOKEN_COUNT, width), torch.randn(3, feature_count, width)
    moments = torch.randn(3, SLOT_COUNT, width), torch.rand(3, feature_count, -(-width // 128))
    scalars, norms = torch.tensor(AdamScalars(LR, EPS, 0)), CONNECTIVITY.compute_norms(weight)
    tensors = [mask, values, upstream, weight, decay, slots, norms, scalars, *moments]
    mask, values, upstream, weight, decay, slots, norms, *state = (tensor.to(kernels.device) for tensor in tensors)
    pattern = SparsePattern.from_flat(mask.shape, mask.flatten().nonzero().squeeze(1))
    adam = AdamUpdate(*state[1:], state[0], BETAS, tied=torch.zeros_like(weight[:2]), slots=slots, norms=norms)
    adam = adam._replace(max_step=MAX_STEP)
    is_idle = ~mask.any(1) & (decay == 0) & (slots < 0)
    return kernels, (pattern, values, upstream, weight, CONNECTIVITY, decay), adam, is_idle


def compute_expected(arguments, adam):
    pattern, values, upstream, weight, _, decay = arguments
    acts, weight = pattern.to_dense(values).double(), weight.double()
    first, second, delta = adam.exp_avg.double(), adam.exp_avg_sq.double(), torch.zeros_like(weight)
    for matrix, (group, site) in enumerate(CONNECTIVITY.connections):
        grads = acts[group].T @ upstream[site].double() + decay[group, :, None] * weight[matrix]
        for feature, grad in enumerate(grads):
            direction, slot = grad, int(adam.slots[group, feature])
            if slot >= 0:
                direction = first[matrix, slot] = BETAS[0] * first[matrix, slot] + (1 - BETAS[0]) * grad
            for tile, start in enumerate(range(0, len(grad), 128)):
                columns = slice(start, start + 128)
                second[matrix, feature, tile] += (1 - BETAS[1]) * grad[columns].square().mean()
                step = direction[columns] / (second[matrix, feature, tile].sqrt() + EPS)
                if slot < 0:
                    step = step / (step.square().mean().sqrt() / MAX_STEP).clamp(min=1)
                delta[matrix, feature, columns] = -LR * step
    return weight + delta, delta[[0, 2]], first, second, CONNECTIVITY.compute_norms((weight + delta).float()).double()


@pytest.mark.parametrize(("feature_count", "width", "seed"), [(9, 1, 0), (12, 128, 1), (7, 300, 2)])
@pytest.mark.parametrize("name", ["reference", "cpu", "triton"])
def test_row_update_matches_float64(name, feature_count, width, seed):
    kernels, arguments, adam, _ = create_case(name, feature_count, width, seed)
    expected = compute_expected(arguments, adam)
    kernels.backward(*arguments, adam, dots=True)
    actual = arguments[3], adam.tied, adam.exp_avg, adam.exp_avg_sq, adam.norms
    torch.testing.assert_close(tuple(tensor.double() for tensor in actual), expected, rtol=1e-4, atol=1e-5)


def test_tensor_core_update_matches_float64():
    kernels, arguments, adam, _ = create_case("triton", 70, 136, 3, torch.float16)
    expected = compute_expected(arguments, adam)
    kernels.backward(*arguments, adam, dots=True)
    actual = arguments[3], adam.tied, adam.exp_avg, adam.exp_avg_sq, adam.norms
    torch.testing.assert_close(tuple(tensor.double() for tensor in actual), expected, rtol=5e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "dtype"), [("cpu", torch.float32), ("triton", torch.float32), ("triton", torch.float16)]
)
def test_idle_rows_are_neither_read_nor_written(name, dtype):
    """Reading an infinite row would give an infinite norm, and updating it would give NaN, from 0·∞."""
    kernels, arguments, adam, is_idle = create_case(name, 24, 16, 4, dtype)
    weight, previous_norms = arguments[3], adam.norms.clone()
    weight[is_idle[GROUPS]] = torch.inf
    dots = kernels.backward(*arguments, adam, dots=True).dots
    assert is_idle.any() and torch.equal(weight.isposinf().all(2), is_idle[GROUPS]) and not weight.isnan().any()
    assert dots.isfinite().all() and torch.equal(adam.norms[is_idle], previous_norms[is_idle])
