"""Confidence intervals and causal evidence, on inputs with known results."""

import numpy as np
import pytest
import torch

from analysis.data.labelling import generate_batches, get_token_ids, pad_label
from analysis.families.causal import sample_frequency_matched_controls
from analysis.line_breaking.logit_gradients import LogitGradients
from analysis.line_breaking.task import NEXT_WORD_SLOPE
from analysis.line_breaking.vocabulary import classify_tokens
from analysis.stats.effects import InterventionEvaluator, estimate_metric
from analysis.stats.means import compute_weighted_r2
from analysis.tasks import WRAPPED
from dictlearn import Features
from dictlearn.features.columns import FeatureColumns
from dictlearn.stats.intervals import Estimate
from support import create_random_dictionary, make_passages


@pytest.mark.parametrize("document_count", [4, 12, 60])
def test_estimate_covers_95_percent_with_unequal_documents(document_count):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1500):
        source = np.repeat(np.arange(document_count), rng.integers(5, 60, document_count))
        estimate = Estimate.from_samples(rng.normal(size=document_count)[source] + rng.normal(size=len(source)), source)
        covered += abs(estimate.value) <= estimate.error
    assert 0.935 <= covered / 1500 <= 0.975


def test_controls_are_unused_and_match_layer_and_frequency():
    columns, counts = FeatureColumns({"d": create_random_dictionary(features=100)}), np.tile(1.1 ** np.arange(100), 3)
    controls, *others = sample_frequency_matched_controls([20, 21, 180], [19, 22, 179], counts, columns)
    assert len(others) == 2
    assert len(set(controls) - {19, 20, 21, 22, 179, 180}) == 3
    assert np.abs(np.array(controls) - [20, 21, 180]).max() <= 5


def test_controls_are_empty_if_one_layer_has_too_few_non_members():
    columns, counts = FeatureColumns({"d": create_random_dictionary(features=4)}), np.ones(12)
    assert len(sample_frequency_matched_controls([0, 1, 4], [], counts, columns)[0]) == 3
    assert sample_frequency_matched_controls([0, 1, 2, 4], [], counts, columns) == []


@pytest.mark.parametrize("kind", ["wcc", "clt"])
def test_logit_gradients_match_finite_differences(tiny, kind):
    features = Features(create_random_dictionary(kind, width=32, model=tiny), tiny)
    (batch,) = generate_batches(tiny, WRAPPED, make_passages()[3:], 1)
    near_end, vocab = pad_label(batch, "will_not_fit").isfinite(), classify_tokens(tiny)
    weights = tiny.run_with_cache(get_token_ids(batch), logits_at=near_end).logits[:, vocab.word_ids].softmax(1).mean(0)

    def measure_logits(amount):
        with features.steer({(0, 5): amount}, at=near_end[0].nonzero()[:, 0]):
            logits = tiny.run_with_cache(get_token_ids(batch), logits_at=near_end).logits
        slope = np.polyfit(vocab.lengths[vocab.word_ids], logits[:, vocab.word_ids].mean(0), 1, w=weights.sqrt())[0]
        return np.array([vocab.compute_newline_log_odds(logits).mean(), slope])

    predicted = [*LogitGradients(features.collection, batch).compute_effects("overflow", 5).values()]
    assert predicted == pytest.approx((measure_logits(0.01) - measure_logits(-0.01)) / 0.02, rel=0.02, abs=1e-4)


def test_next_word_slope_controls_for_characters_remaining(tiny):
    trial = InterventionEvaluator(tiny, list(generate_batches(tiny, WRAPPED, make_passages(), 6000)), WRAPPED.behaviour)
    labels = trial.labels[NEXT_WORD_SLOPE]
    log_odds = 0.3 * labels["next_word_length"].clip(max=16) - labels["characters_remaining"].clip(0) ** 2
    assert estimate_metric(NEXT_WORD_SLOPE, log_odds, labels) == pytest.approx((0.3, 0), abs=1e-3)
    assert trial.measure_effect(torch.no_grad()).newline_loss.value == 0


def test_overlay_r_squared_is_share_of_variance():
    means, token_counts = np.c_[np.arange(4.0), [0, 3, 3, 0]], np.ones(4)
    assert compute_weighted_r2(means, means + 7, token_counts) == 1
    assert compute_weighted_r2(means, means * [1, 0], token_counts) == pytest.approx(5 / 14)
