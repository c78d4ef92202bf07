"""The training step's explicit gradients are compared with autograd on the dense float64 loss."""

import copy
from itertools import pairwise

import pytest
import torch

from dictlearn import load_config
from dictlearn.activations.sources import Batch
from dictlearn.mesh import Mesh
from dictlearn.training import momentum
from dictlearn.training.optimizer import L0_CLIP_RATIO
from dictlearn.training.train_step import JUMP_GRADIENT_SCALE, DictionaryTrainer
from dictlearn_kernels import KernelDispatcher
from support import DEVICE, create_random_dictionary

BANDWIDTH, COEFFICIENT, TARGET = 0.5, 0.7, 6


def compute_dense_loss(dictionary, params, batch, settings):
    """Compute the loss. The derivative of a clipped ramp is the rectangle kernel, so no custom backward is needed."""
    pre = dictionary.group_inputs(batch.inputs.double()) @ params["w_enc"].mT + params["b_enc"][:, None]
    threshold, activation = params["threshold"][:, None], settings.get("dictionary.activation")
    ramp = ((pre - threshold) / BANDWIDTH).clamp(-0.5, 0.5)
    slope, mask = ramp - ramp.detach(), (pre > threshold).double()
    if settings.get("train.optimizer") != "adam":  # the jump's gradient is scaled for `pre`, but not for θ
        scaled_pre = JUMP_GRADIENT_SCALE * pre + (1 - JUMP_GRADIENT_SCALE) * pre.detach()
        ramp = ((scaled_pre - threshold) / BANDWIDTH).clamp(-0.5, 0.5)
        slope = ramp - ramp.detach()
    acts, active = pre * mask + threshold.detach() * slope, mask + slope
    if activation:
        kth_value = (
            pre.topk(dictionary.spec.top_k).values[..., -1:]
            if activation == "topk"
            else pre.flatten().topk(TARGET * pre.shape[1]).values[-1]
        )
        acts = pre.relu() * (pre >= kth_value)
    matrices = list(enumerate(dictionary.spec.decoder.connections))
    skip = batch.inputs.double() @ params["w_skip"].mT if dictionary.spec.skip else 0
    bounds = [0, *dictionary.spec.nesting, dictionary.spec.features]
    levels = [
        torch.stack(
            [
                sum(acts[g, :, start:stop] @ params["w_dec"][m, start:stop] for m, (g, s) in matrices if s == slot)
                for slot in range(len(dictionary.spec.writes))
            ]
        )
        for start, stop in pairwise(bounds)
    ]
    levels[0] = levels[0] + params["b_dec"][:, None] + skip - batch.targets
    # Half of the full error, and half of each prefix's error with the earlier levels held constant.
    residuals = [sum(level.detach() for level in levels[:index]) + levels[index] for index in range(len(levels))]
    squared_error = sum(residual.square().sum((0, 2)) for residual in [sum(levels), *residuals]) / 2
    norms = torch.stack(
        [
            params["w_dec"][dictionary.spec.decoder.get_matrix_slice(g)].transpose(0, 1).flatten(1).norm(dim=1)
            for g in range(len(pre))
        ]
    )[:, None]
    token_count, token_l0 = pre.shape[1], (acts != 0).sum((0, 2))
    penalty = torch.zeros_like(squared_error)
    if settings.get("sparsity.penalty") == "tanh":
        penalty = COEFFICIENT * torch.tanh(4 * acts * norms).sum((0, 2))
    elif settings.get("sparsity.control") == "quadratic":  # the gradient of λ·(L0 − target)²/(2·target)
        penalty = COEFFICIENT * (token_l0.double().mean() / TARGET - 1) * active.sum((0, 2))
    elif not activation:
        penalty = COEFFICIENT * active.sum((0, 2))
    preactivation_loss = settings.get("sparsity.preactivation", 0) * ((threshold - pre).relu() * norms).sum((0, 2))
    weight = (
        1
        if settings.get("train.optimizer") == "adam"
        else (L0_CLIP_RATIO * token_l0.double().mean().clamp(min=1) / token_l0).clamp(max=1)
    )
    return (weight * (squared_error + penalty) + preactivation_loss).sum() / token_count


CASES = [
    ("wcc", {}, {}),
    ("wcc", {}, {"train.optimizer": "adam"}),
    ("wcc", {}, {"sparsity.penalty": "tanh"}),
    ("wcc", {}, {"sparsity.penalty": "tanh", "sparsity.preactivation": 0.3, "train.clip": 1.0}),
    ("strict", {}, {"sparsity.control": "quadratic"}),
    ("acausal", {}, {}),
    ("clt", {"skip": True}, {}),
    ("wcc", {"top_k": 2}, {"dictionary.activation": "topk"}),
    ("sae", {}, {"dictionary.activation": "batchtopk"}),
    ("clt", {"skip": True, "nesting": (2, 5)}, {}),
    ("wcc", {"top_k": 2, "nesting": (3,)}, {"dictionary.activation": "topk"}),
]


@pytest.mark.parametrize(("kind", "options", "settings"), CASES)
@pytest.mark.parametrize("backend", ["reference", "dense", "cpu", "triton"])
def test_step_gradients_match_autograd(backend, kind, options, settings, monkeypatch):
    monkeypatch.setattr(momentum, "FEATURES_PER_SLOT", 1)  # Every feature has a first moment, which shows its gradient.
    device = torch.device(DEVICE if backend == "triton" else "cpu")
    dictionary = create_random_dictionary(kind, layers=(0, 1), features=7, width=8, **options)
    torch.manual_seed(0)
    batch = Batch(2 * torch.randn(len(dictionary.spec.reads), 21, 8), torch.randn(len(dictionary.spec.writes), 21, 8))
    batch.inputs[:, 2:] *= 0.4  # the first two tokens then have a far higher L0 than the rest
    batch.inputs[:, :2] *= 2
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in dictionary.named_parameters()}
    (first_bias_grad,) = torch.autograd.grad(compute_dense_loss(dictionary, exact, batch, settings), exact["b_dec"])

    fixed = {"sparsity.control": "fixed", "sparsity.coefficient": COEFFICIENT, "dictionary.bandwidth": BANDWIDTH}
    dictionary.to(device).kernels = KernelDispatcher(device, backend, crossover=None if backend == "dense" else 1.0)
    trainer = DictionaryTrainer("d", dictionary, load_config(fixed | settings), TARGET, Mesh.from_device(device))
    if pool := trainer.optimizer.pool:
        pool.assign_slots(torch.ones_like(pool.slots, dtype=torch.bool))
    trainer.step(Batch(*(tensor.to(device) for tensor in batch)), 1)

    if pool:  # b_dec moves halfway to its optimum first, and the other gradients are taken there
        exact["b_dec"] = dictionary.b_dec.detach().cpu().double().requires_grad_()
    compute_dense_loss(dictionary, exact, batch, settings).backward()
    grads = {name: tensor.grad for name, tensor in exact.items() if tensor.grad is not None}
    if pool:
        torch.testing.assert_close(grads.pop("b_dec"), first_bias_grad / 2, atol=1e-4, rtol=1e-4)
    if "dictionary.activation" in settings:
        del grads["threshold"]
    else:
        grads["threshold"] *= exact["threshold"].detach()  # the threshold is optimized in log space
    if "train.clip" in settings:
        norm = torch.cat([tensor.flatten() for tensor in grads.values()]).norm()
        grads = {name: tensor / norm for name, tensor in grads.items()}
    assert len(grads) >= 3
    for name, grad in grads.items():  # after one step, Adam's first moment is 1 − β₁ times the gradient
        assert grad.any()
        torch.testing.assert_close(
            (trainer.state | trainer.pooled_state)[f"{name}.mean"].cpu().double() / (1 - trainer.optimizer.betas[0]),
            grad,
            atol=1e-4,
            rtol=1e-4,
            msg=name,
        )


def test_forward_gradients_match_autograd():
    dictionary = create_random_dictionary("clt", skip=True).folded()
    torch.manual_seed(0)
    x, targets = torch.randn(70, 3, 16, requires_grad=True), torch.randn(70, 3, 16)
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in dictionary.named_parameters()}
    exact_x = copy.deepcopy(x)
    compute_dense_loss(
        dictionary, exact, Batch(exact_x.transpose(0, 1), targets.transpose(0, 1)), {"train.optimizer": "adam"}
    ).backward()
    out = dictionary(x, BANDWIDTH)
    ((out.reconstruction - targets).square().sum() / 70 + COEFFICIENT * out.l0).backward()
    for name, tensor in dictionary.named_parameters():
        torch.testing.assert_close(tensor.grad.double(), exact[name].grad, atol=1e-4, rtol=1e-4, msg=name)
    torch.testing.assert_close(x.grad, exact_x.grad, atol=1e-4, rtol=1e-4)
    dictionary.zero_grad()
    dictionary(x).acts.values().sum().backward()
    assert dictionary.w_enc.grad.any()
