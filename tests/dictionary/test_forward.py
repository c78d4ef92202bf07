"""Test that all code paths of a dictionary share one forward pass."""

import copy

import pytest
import torch

import dictlearn
from dictlearn.dictionary.activation_functions import ACTIVATION_FUNCTIONS, ActivationFunction, CandidateActivations
from support import create_random_dictionary, make_activations


@pytest.mark.parametrize(
    ("kind", "options"), [("wcc", {}), ("acausal", {}), ("clt", {"skip": True}), ("sae", {"top_k": 3})]
)
@pytest.mark.parametrize("is_dense", [False, True])
def test_decode_gradients_match_forward(kind, options, is_dense):
    dictionary = create_random_dictionary(kind, **options)
    x = torch.randn(70, 3, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    leaves = {"x": x, **dict(dictionary.named_parameters())}

    def compute_gradients(reconstruction):
        gradients = torch.autograd.grad(reconstruction.square().mean(), [*leaves.values()], allow_unused=True)
        return {name: gradient for name, gradient in zip(leaves, gradients) if gradient is not None}

    expected = compute_gradients(dictionary(x).reconstruction)
    acts = dictionary(x).acts
    actual = compute_gradients(dictionary.decode(acts.to_dense() if is_dense else acts, x))
    assert {"x", "w_enc", "b_enc", "w_dec", "b_dec"} <= expected.keys()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_forward_trains_the_decoder_of_a_frozen_encoder():
    dictionary = create_random_dictionary().requires_grad_(False)
    dictionary.w_dec.requires_grad_()
    dictionary(torch.randn(9, 3, 16)).reconstruction.sum().backward()
    assert dictionary.w_dec.grad.any()


def test_forward_activations_save_as_a_plain_tensor(tmp_path):
    with torch.no_grad():
        acts = create_random_dictionary()(torch.randn(9, 3, 16)).acts
    torch.save(acts, tmp_path / "acts.pt")
    for restored in torch.load(tmp_path / "acts.pt"), copy.deepcopy(acts):
        assert torch.equal(restored.to_dense(), acts.to_dense())


class SoftThreshold(ActivationFunction):
    """The example of docs/extending.md: a = ReLU(h − θ)."""

    def activate(self, pattern, pre):
        acts = (pre - pattern.gather_by_feature(self.threshold)).relu()
        return CandidateActivations(pattern, pre, acts, acts.sign())

    def backward(self, code, d_acts, d_active):
        distance = code.pre - code.pattern.gather_by_feature(self.threshold)
        d_pre = d_acts * code.active + d_active * (distance.abs() < self.bandwidth / 2) / self.bandwidth
        return d_pre, -d_pre


def test_registered_activation_trains_saves_and_encodes(tmp_path, monkeypatch):
    monkeypatch.setitem(ACTIVATION_FUNCTIONS, "soft", SoftThreshold)
    x, _ = make_activations(layers=1)
    settings = {"kind": "sae", "features": 48, "target_l0": 4, "activation": "Soft"}
    train = {"tokens": 40_000, "batch_size": 128, "device": "cpu"}
    (metrics,) = dictlearn.train({"dictionary": settings, "train": train}, tmp_path, activations=[x]).values()
    assert metrics["fvu"] < 0.5 and metrics["l0"] == pytest.approx(4, rel=0.3)
    dictionary = dictlearn.load(tmp_path).folded()
    expected = (x[:, 0] @ dictionary.w_enc[0].T + dictionary.b_enc - dictionary.threshold).relu()
    for acts in dictionary.encode(x), dictionary(x).acts:
        torch.testing.assert_close(acts.to_dense()[:, 0], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        dictionary.build_feature_encoder(0, [3])(x[:, 0]), expected[:, [3]], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 3}])
@pytest.mark.parametrize("token_count", [5, 50])
def test_encoding_in_blocks_of_features_changes_nothing(options, token_count, monkeypatch):
    def compute_results():
        dictionary = create_random_dictionary(**options)
        output = dictionary(x)
        (output.reconstruction.square().sum() + output.l0).backward()
        acts = dictionary.encode(x)
        return acts.indices(), acts.values(), output.reconstruction, dictionary.w_enc.grad

    x = torch.randn(token_count, 3, 16, generator=torch.Generator().manual_seed(0))
    expected = compute_results()
    monkeypatch.setattr("dictlearn.dictionary.coder.CPU_BLOCK_FEATURES", 7)
    torch.testing.assert_close(compute_results(), expected, atol=1e-3, rtol=1e-4)
