"""The magnitude-or-curve criterion, on planted codes."""

import numpy as np
import pytest
import torch

from analysis.data.variables import Axis
from analysis.stats.bin_means import BinMeans, measure_coding
from analysis.stats.coding import classify_coding

X = np.linspace(0, 1, 30)


def make_arc(turns):
    return np.c_[np.cos(2 * np.pi * turns * X), np.sin(2 * np.pi * turns * X)]


def make_tiles(count):
    return np.exp(-0.5 * ((X[:, None] - np.linspace(0, 1, count)) * count * 1.5) ** 2)


def sample_halves(code, noise, rng):
    """Embed `code`, [bins, rank], in 64 dimensions with an offset, and return two noisy copies, [2, bins, 64]."""
    basis = np.linalg.qr(rng.normal(size=(64, code.shape[1])))[0]
    means = code @ basis.T / np.linalg.norm(code.std(0))
    return means + rng.normal(size=64) + rng.normal(0, noise / 8, (2, *means.shape))


CODES = {
    "line": (X[:, None], "magnitude"),
    "saturating": (np.tanh(4 * X)[:, None], "magnitude"),
    "falling step": ((X < 0.6)[:, None] * 1.0, "magnitude"),
    "quarter circle": (make_arc(0.25), "magnitude"),
    "three-quarter circle": (make_arc(0.75), "curve"),
    "circle": (make_arc(1), "curve"),
    "helix": (np.c_[make_arc(2), 2 * X], "curve"),
    "one bump": (make_tiles(3)[:, 1:2], "curve"),
    "4 tiles": (make_tiles(4), "curve"),
    "10 tiles": (make_tiles(10), "curve"),
}


@pytest.mark.parametrize("name", CODES)
def test_classify_coding_recovers_planted_code_and_abstains_under_noise(name):
    code, expected = CODES[name]
    rng = np.random.default_rng(0)
    assert {classify_coding(sample_halves(code, 0.5, rng)).kind for _ in range(20)} == {expected}
    noisy = [classify_coding(sample_halves(code, noise, rng)).kind for noise in np.geomspace(1, 30, 60)]
    assert set(noisy) <= {expected, "undetermined"} and noisy[-1] == "undetermined"


@pytest.mark.parametrize("bin_count", [2, 3, 5, 30])
def test_classify_coding_abstains_on_pure_noise(bin_count):
    samples = np.random.default_rng(0).normal(size=(200, 2, bin_count, 64))
    assert np.mean([classify_coding(halves).kind == "undetermined" for halves in samples]) >= 0.99


def test_classify_coding_share_matches_half_circle_theory():
    share = classify_coding(sample_halves(make_arc(0.5), 0, np.random.default_rng(0))).share
    assert share == pytest.approx(0.5 / (1 - 4 / np.pi**2), abs=0.02)


def test_classify_coding_is_invariant_to_origin_and_category_order():
    rng = np.random.default_rng(0)
    halves, weights = sample_halves(make_tiles(6), 0.5, rng), rng.integers(0, 50, 30)
    for kind, shape, order in (
        ("cyclic", "curve", np.roll(range(30), 7)),
        ("categorical", "clusters", rng.permutation(30)),
    ):
        expected = classify_coding(halves, kind, weights)
        assert expected.kind == shape
        assert classify_coding(halves[:, order], kind, weights[order]) == pytest.approx(expected)


def test_measure_coding_controls_for_token_identity():
    """At site 1 the variable is a line, under token embeddings whose frequencies depend on the variable."""
    rng = np.random.default_rng(0)
    embeddings, halves = rng.normal(0, 3, (12, 2, 16)), [BinMeans(Axis("value", range(10))) for _ in range(2)]
    for half in halves * 3:
        values = rng.integers(10, size=500)
        tokens = values + rng.integers(3, size=500)
        x = embeddings[tokens] + rng.normal(0, 0.1, (500, 2, 16))
        x[:, 1, 0] += values
        half.add_batch({"value": np.where(values == 9, np.nan, values), "token": tokens}, torch.tensor(x).float())
    assert np.diff(halves[0].compute_means(by_token=True)[:9, 1, 0]) == pytest.approx(np.ones(8), abs=0.06)
    site_index, coding = measure_coding(halves, True, np.ones(2))
    assert (site_index, coding.kind) == (1, "magnitude")
    assert measure_coding(halves, False, np.ones(2))[1].kind == "curve"
