"""Tests of each geometry method on planted structure with a known result."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from analysis.data.activation_store import ActivationStore
from analysis.data.labelling import generate_batches
from analysis.geometry.interventions import ablate_subspace, patch_means, sample_random_subspace
from analysis.geometry.shapes import fit_manifold
from analysis.line_breaking.break_decision import compute_joint_geometry, probe_break_signal
from analysis.line_breaking.task import CHARACTER_COUNT
from analysis.line_breaking.toy_models import build_low_rank_circle, compute_ring_distances, simulate_particles
from analysis.line_breaking.vocabulary import classify_tokens
from analysis.stats.effects import InterventionEvaluator
from analysis.stats.means import compute_label_means, compute_split_half_means
from analysis.stats.probes import compute_auc, fit_logistic, fit_ridge
from analysis.stats.similarity import compute_cosines, measure_ringing
from analysis.tasks import WRAPPED
from dictlearn.model.sites import HookPoint
from support import make_passages


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def embed_points(points, rng, noise, d_model=40):
    return torch.from_numpy(
        points @ sample_random_subspace(points.shape[1], d_model) + noise * rng.standard_normal((len(points), d_model))
    ).float()


def test_ridge_recovers_planted_r2_and_zero_for_noise(rng):
    y = rng.standard_normal((8000, 2))
    x = embed_points(y[:, :1], rng, noise=0.5) + 70
    assert fit_ridge(x[:4000], y[:4000]).compute_r2(x[4000:], y[4000:]) == pytest.approx([1 / 1.25, 0], abs=0.02)


def test_logistic_probes_separate_planted_classes(rng):
    classes = rng.integers(0, 12, 3000)
    x = embed_points(np.eye(12)[classes], rng, noise=0.15) + 5
    assert (fit_logistic(x[:2000], classes[:2000], 12)(x[2000:]).argmax(1) == classes[2000:]).mean() > 0.98


def test_stratified_auc_ignores_between_strata_signal(rng):
    strata = rng.integers(0, 10, 5000)
    labels, scores = rng.random(5000) < strata / 9, strata + rng.random(5000)
    assert compute_auc(scores, labels) > 0.8 and compute_auc(scores, labels, strata) == pytest.approx(0.5, abs=0.03)


def test_manifold_recovers_four_cosine_components_and_ringing(rng):
    values, labels = np.arange(60), rng.integers(0, 60, 24_000)
    x = embed_points(np.cos(np.pi * (labels[:, None] + 0.5) * np.arange(1, 5) / 60), rng, noise=1.0)
    result = fit_manifold(
        CHARACTER_COUNT,
        values,
        compute_label_means(x[:12_000], labels[:12_000], values),
        compute_split_half_means(x[12_000:], labels[12_000:], values, np.arange(12_000)),
    )
    for shares in result.explained, result.fourier:
        assert shares[[0, 1, 3, 9]] == pytest.approx([0.25, 0.5, 1, 1], abs=0.04)
    assert result.ringing.rings and not measure_ringing(compute_cosines(np.arange(60.0)[:, None] - 29.5)).rings


def test_low_rank_circle_equals_truncated_fourier_series():
    profile = np.exp(-0.5 * (compute_ring_distances(150)[0] / 5) ** 2)
    points = build_low_rank_circle()
    np.testing.assert_allclose((points @ points.T)[0], np.fft.irfft(np.fft.rfft(profile)[:3], 150), atol=1e-9)
    assert (
        measure_ringing(compute_cosines(points)[:75, :75]).rings
        and not measure_ringing(compute_cosines(build_low_rank_circle(rank=150))[:75, :75]).rings
    )


def test_particles_converge_to_smooth_curve_with_ringing():
    similarity = compute_cosines(simulate_particles())
    assert np.diagonal(similarity, 1).min() > 0.9 and measure_ringing(similarity[:50, :50]).rings


@pytest.mark.parametrize("encodes_length", [True, False])
def test_joint_geometry_and_break_signal_detect_length_encoding(rng, encodes_length):
    remaining, length = rng.integers(0, 16, (2, 6000)), rng.integers(2, 16, (2, 6000))
    x = [
        embed_points(
            np.c_[r, np.cos(r / 3), encodes_length * np.c_[n, np.cos(n / 3), 5.0 * (n > r)] * [1, 1, 0]], rng, 0.2
        )
        for r, n in zip(remaining, length)
    ]
    result = compute_joint_geometry(0, x, remaining, length)
    assert 0.7 < result.auc_of_remaining < 0.9
    assert (
        (result.auc > 0.99 and result.angle > 80)
        if encodes_length
        else result.auc_remaining_fixed == pytest.approx(0.5, abs=0.05)
    )

    def make_split(r, n):
        acts = embed_points(np.c_[r, encodes_length * (n > r)], rng, 0.05)
        labels = {"will_not_fit": 1.0 * (n > r), "characters_remaining": r, "next_word_length": n}
        return SimpleNamespace(labels=labels, find_rows=lambda _: np.arange(len(r)), get_activations=lambda *_: acts)

    signal = probe_break_signal([*map(make_split, remaining, length)], [0])
    assert (signal.r2[0] > 0.8) == encodes_length and abs(signal.shuffled[0]) < 0.01


def test_interventions_on_newline_direction_change_predictions(tiny):
    """After the last block, the newline's unembedding is by construction a direction that controls breaks."""
    site, split = (
        HookPoint(2),
        ActivationStore(tiny, generate_batches(tiny, WRAPPED, make_passages(), 3000), [HookPoint(2)], ""),
    )
    direction = tiny.module.get_output_embeddings().weight[classify_tokens(tiny).newline_ids[0]].detach().numpy()
    values = np.arange(1.0, 61)
    means = 0.2 * values[:, None] * direction + 1e-4 * np.random.default_rng(0).standard_normal((60, 32))
    patched = patch_means(tiny, site, CHARACTER_COUNT._replace(rank=1), split, values, means)
    full, subspace, random = (np.array([estimate.value for estimate in sweep]) for sweep in patched[2:5])
    assert (np.diff(full) > 0).all() and full[0] < 0 < full[-1] and subspace == pytest.approx(full, abs=0.01)
    assert np.ptp(random) < np.ptp(full) / 2
    ablated = ablate_subspace(
        InterventionEvaluator(tiny, split.batches, WRAPPED.behaviour), site, means, -50 * direction, 1
    )
    assert ablated.subspace.newline_loss.value > 2 + abs(ablated.random.newline_loss.value)
