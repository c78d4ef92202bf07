"""Feature absorption: how often other features carry a word's first letter instead of the letter's own features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ..stats.intervals import Bootstrap, Estimate
from .concepts import Skipped, select_training_examples

MIN_LETTER_WORDS = 40
MIN_PROBE_F1 = 0.6  # below it, the site does not represent the letter linearly
MIN_F1_GAIN = 0.03  # for a further main feature
MIN_FEATURE_F1 = 0.5  # of the main features, for a letter to count as having features of its own
MAX_ABSORBING_FEATURES, MIN_COSINE, MIN_PROJECTION_FRACTION = 3, 0.1, 0.4


class LetterAbsorption(NamedTuple):
    """The result for one letter, on the test words."""

    absorption: Estimate
    words: int  # that start with the letter, according to both the spelling and the probe
    probe_f1: float
    main_f1: float  # of "any main feature is active"
    main_features: list[int]  # flat indices among the features that write to the site


class AbsorptionResult(NamedTuple):
    """The means over the test words of all letters that the probe detects."""

    absorption: Estimate
    main_f1: Estimate
    letters_with_features: int
    letters: dict[str, LetterAbsorption]


def compute_f1(predicted: np.ndarray, labels: np.ndarray) -> float:
    return float(2 * (predicted & labels).sum() / max(1, predicted.sum() + labels.sum()))


def select_main_features(is_active: sparse.csr_array, labels: np.ndarray) -> list[int]:
    """Greedily select the columns of `is_active`, [words, features], whose union has the highest F1 for `labels`."""
    selected: list[int] = []
    covered = np.zeros(len(labels), bool)
    while True:
        true_positives = (covered & labels).sum() + (~covered & labels) @ is_active
        f1 = 2 * true_positives / (covered.sum() + ~covered @ is_active + labels.sum())
        if f1.max() < compute_f1(covered, labels) + MIN_F1_GAIN:
            return selected
        selected.append(int(f1.argmax()))
        covered = is_active[:, selected].sum(1) > 0


def compute_absorbed_fractions(
    acts: sparse.csr_array, decoders: np.ndarray, is_main: np.ndarray, direction: np.ndarray, projections: np.ndarray
) -> np.ndarray:
    """Return, for each word, the absorbing features' share of what they and the main features add along `direction`.

    Args:
        acts: Feature activations, [words, features].
        decoders: [features, d_model].
        is_main: [features].
        direction: The probe's unit vector, [d_model].
        projections: Of the centred activations on `direction`, [words].
    """
    alignments = decoders @ direction
    main = (acts @ (alignments * is_main)).clip(0)
    can_absorb = ~is_main & (alignments >= MIN_COSINE * np.linalg.norm(decoders, axis=1))
    by_word = np.split(acts.data * (alignments * can_absorb)[acts.indices], acts.indptr[1:-1])
    absorbing = np.array([np.sort(row)[-MAX_ABSORBING_FEATURES:].sum() for row in by_word])
    absorbed = np.minimum(absorbing, projections - main).clip(0) * (absorbing >= MIN_PROJECTION_FRACTION * projections)
    return absorbed / np.where(absorbed > 0, absorbed + main, 1)


class FirstLetterProbe:
    """A linear probe for the first letter, fitted to three quarters of the words.

    Args:
        activations: At one site, [words, d_model].
        letters: [words].
    """

    def __init__(self, activations: np.ndarray, letters: np.ndarray) -> None:
        self.letters, self.is_training = letters, select_training_examples(np.arange(len(letters)), 0.75)
        self.directions: dict[str, np.ndarray] = {}  # of the letters that the probe detects
        distinct, counts = np.unique(letters, return_counts=True)
        if (counts >= MIN_LETTER_WORDS).sum() < 3:
            self.failure = f"fewer than 3 letters begin {MIN_LETTER_WORDS} words of the vocabulary"
            return
        self.failure = f"a linear probe detects no first letter at this site with an F1 of {MIN_PROBE_F1}"
        centred = activations - activations[self.is_training].mean(0)
        inputs = centred / (centred[self.is_training].std() or 1)
        probe = LogisticRegression(C=0.1, tol=1e-3, max_iter=1000)
        probe.fit(inputs[self.is_training], letters[self.is_training])
        self.test_letters, self.test_activations = letters[~self.is_training], centred[~self.is_training]
        self.predicted = probe.predict(inputs[~self.is_training])
        for letter, weights in zip(probe.classes_.tolist(), probe.coef_):
            if letter in distinct[counts >= MIN_LETTER_WORDS] and self.compute_letter_f1(letter) >= MIN_PROBE_F1:
                self.directions[letter] = weights / np.linalg.norm(weights)

    def compute_letter_f1(self, letter: str) -> float:
        return compute_f1(self.predicted == letter, self.test_letters == letter)

    def measure_absorption(
        self, acts: sparse.csr_array, get_decoders: Callable[[np.ndarray], Tensor]
    ) -> AbsorptionResult | Skipped:
        """Measure absorption on the test words.

        Args:
            acts: Feature activations, [words, features].
            get_decoders: Maps feature indices to their decoder vectors at the site, [features, d_model].
        """
        if not self.directions:
            return Skipped(self.failure)
        if not acts.nnz:
            return Skipped("no feature is active on any word")
        is_active, test_acts = (acts[self.is_training] > 0).astype(np.float64), acts[~self.is_training]
        bootstrap = Bootstrap(np.arange(len(self.test_letters)))
        fractions, f1_samples, results = np.zeros(len(self.test_letters)), [], {}
        is_detected = (self.predicted == self.test_letters) & np.isin(self.predicted, [*self.directions])
        for letter, direction in self.directions.items():
            main = select_main_features(is_active, self.letters[self.is_training] == letter)
            labels, predicted = self.test_letters == letter, test_acts[:, main].sum(1) > 0
            words = is_detected & labels
            features = np.unique(test_acts[words].indices)
            fractions[words] = compute_absorbed_fractions(
                test_acts[words][:, features],
                get_decoders(features).cpu().numpy(),
                np.isin(features, main),
                direction,
                self.test_activations[words] @ direction,
            )
            size_samples = bootstrap.compute_means(predicted / 2 + labels / 2)
            f1_samples.append(bootstrap.compute_means(predicted & labels) / size_samples.clip(1e-12))
            absorption = bootstrap.summarize_samples(bootstrap.compute_means(fractions, words))
            results[letter] = LetterAbsorption(
                absorption, int(words.sum()), self.compute_letter_f1(letter), float(f1_samples[-1][0]), main
            )
        return AbsorptionResult(
            absorption=bootstrap.summarize_samples(bootstrap.compute_means(fractions, is_detected)),
            main_f1=bootstrap.summarize_samples(np.mean(f1_samples, 0)),
            letters_with_features=sum(result.main_f1 >= MIN_FEATURE_F1 for result in results.values()),
            letters=results,
        )
