"""Collect each feature's top examples, sampled examples and activation histogram in one streaming pass.

Memory use depends on the feature count, not on the length of the text.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..model.tokens import TokenizedSequence

TOKENS_BEFORE, TOKENS_AFTER = 14, 5  # context tokens on each side of an example
TOP_COUNT, SAMPLED_COUNT = 5, 4
BINS_PER_OCTAVE, MIN_OCTAVE, BIN_COUNT = 4, -10, 112  # the histogram's range is 2⁻¹⁰ to 2¹⁸
PRUNE_AFTER = 4096  # stored sequences


class NonzeroActivations:
    """The nonzero activations of a batch, sorted by feature and then by token."""

    def __init__(self, matrix: sparse.csr_array, lengths: np.ndarray) -> None:
        by_feature = matrix.tocsc()
        self.lengths, self.values = lengths, by_feature.data
        self.feature = np.repeat(np.arange(matrix.shape[1]), np.diff(by_feature.indptr))
        self.keys = self.feature * matrix.shape[0] + by_feature.indices  # ascending
        self.sequence = np.repeat(np.arange(len(lengths)), lengths)[by_feature.indices]
        self.position = by_feature.indices - (lengths.cumsum() - lengths)[self.sequence]

    def get_windows(self, entries: np.ndarray) -> np.ndarray:
        """Return each entry's feature activations on nearby tokens, [entries, window]; 0 outside its sequence."""
        offsets = np.arange(-TOKENS_BEFORE, TOKENS_AFTER + 1)
        position = self.position[entries, None] + offsets
        in_bounds = (position >= 0) & (position < self.lengths[self.sequence[entries], None])
        keys = self.keys[entries, None] + offsets
        nearest = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return self.values[nearest] * (in_bounds & (self.keys[nearest] == keys))


class TopExamples:
    """The `example_count` highest-scoring examples of each feature so far."""

    def __init__(self, feature_count: int, example_count: int) -> None:
        self.scores = np.zeros((feature_count, example_count), np.float32)
        self.sequence = np.full((feature_count, example_count), -1, np.int32)  # −1 for an empty slot
        self.position = np.zeros((feature_count, example_count), np.int32)
        self.values = np.zeros((feature_count, example_count, TOKENS_BEFORE + TOKENS_AFTER + 1), np.float32)

    def insert_candidates(
        self, nonzeros: NonzeroActivations, scores: np.ndarray, first_sequence: int, one_per_sequence: bool
    ) -> None:
        """Replace each feature's lowest-scoring examples with higher-scoring entries of `nonzeros`.

        Args:
            scores: Score of each entry, [entries]. An entry with score 0 is never inserted.
            first_sequence: Global index of the batch's first sequence.
            one_per_sequence: Whether to insert at most one entry per feature from each sequence.
        """
        entries = np.flatnonzero(scores > self.scores.min(1)[nonzeros.feature])
        entries = entries[np.argsort(-scores[entries], kind="stable")]
        if one_per_sequence:
            pairs = nonzeros.feature[entries] * len(nonzeros.lengths) + nonzeros.sequence[entries]
            entries = entries[np.sort(np.unique(pairs, return_index=True)[1])]
        for _ in range(self.scores.shape[1]):  # each iteration inserts every feature's best remaining entry
            features, first = np.unique(nonzeros.feature[entries], return_index=True)
            best, entries = entries[first], np.delete(entries, first)
            min_slots = self.scores[features].argmin(1)
            is_higher = scores[best] > self.scores[features, min_slots]
            best, slots = best[is_higher], (features[is_higher], min_slots[is_higher])
            self.scores[slots] = scores[best]
            self.sequence[slots] = first_sequence + nonzeros.sequence[best]
            self.position[slots] = nonzeros.position[best]
            self.values[slots] = nonzeros.get_windows(best)


class ExampleCollector:
    """Accumulates histograms, top examples and uniformly sampled examples over batches."""

    def __init__(self, feature_count: int) -> None:
        self.token_count = 0  # count of unmasked tokens
        self.histogram = np.zeros((feature_count, BIN_COUNT), np.int32)
        self.top, self.sampled = TopExamples(feature_count, TOP_COUNT), TopExamples(feature_count, SAMPLED_COUNT)
        self.sequences: dict[int, TokenizedSequence] = {}  # by global index; includes every referenced sequence
        self._texts: set[str] = set()
        self._sequence_count, self._prune_threshold = 0, PRUNE_AFTER
        self._rng = np.random.default_rng(0)

    def add_batch(
        self, sequences: Sequence[TokenizedSequence], matrix: sparse.csr_array, kept_token_count: int
    ) -> None:
        """Add a batch.

        Args:
            matrix: Activations on the concatenated `sequences`, [tokens, features].
            kept_token_count: Number of unmasked tokens in the batch.
        """
        nonzeros = NonzeroActivations(matrix, np.array([len(sequence.ids) for sequence in sequences]))
        self.token_count += kept_token_count
        bins = (np.log2(nonzeros.values.clip(1e-30)) - MIN_OCTAVE) * BINS_PER_OCTAVE
        np.add.at(self.histogram, (nonzeros.feature, bins.clip(0, BIN_COUNT - 1).astype(int)), 1)

        is_new = self._store_sequences(sequences)[nonzeros.sequence]
        uniform = self._rng.random(len(bins), np.float32)
        self.top.insert_candidates(nonzeros, nonzeros.values * is_new, self._sequence_count, one_per_sequence=True)
        self.sampled.insert_candidates(nonzeros, uniform * is_new, self._sequence_count, one_per_sequence=False)
        self._sequence_count += len(sequences)
        if len(self.sequences) > self._prune_threshold:
            self.prune_sequences()

    def _store_sequences(self, sequences: Sequence[TokenizedSequence]) -> np.ndarray:
        """Store the sequences whose text is not stored yet, and return a mask of them, [sequences].

        Duplicates are skipped because they would fill all of a feature's example slots.
        """
        is_new = []
        for index, sequence in enumerate(sequences, self._sequence_count):
            is_new.append(sequence.text not in self._texts)
            if is_new[-1]:
                self.sequences[index] = sequence
                self._texts.add(sequence.text)
        return np.array(is_new)

    def prune_sequences(self) -> None:
        """Discard the stored sequences that no example refers to."""
        referenced = set(np.union1d(self.top.sequence, self.sampled.sequence).tolist())
        self.sequences = {index: sequence for index, sequence in self.sequences.items() if index in referenced}
        self._texts = {sequence.text for sequence in self.sequences.values()}
        self._prune_threshold = PRUNE_AFTER + 2 * len(self.sequences)
