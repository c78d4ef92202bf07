"""Collect each feature's top examples, sampled examples and activation histogram in one streaming pass.

Memory is about 1.3 KB for each feature. The examples' text is on disk, and a batch's time depends only on its nonzeros.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..model.tokens import TokenizedSequence
from ..text.sampling import mix_bits
from .sequences import PackedSequences, SequenceWriter, hash_text

TOKENS_BEFORE, TOKENS_AFTER = 14, 5  # context tokens on each side of an example
WINDOW_SIZE = TOKENS_BEFORE + 1 + TOKENS_AFTER
EXAMPLE_COUNTS = {"top": 5, "sampled": 4}
BINS_PER_OCTAVE, MIN_OCTAVE, BIN_COUNT = 4, -10, 112  # the histogram's range is 2⁻¹⁰ to 2¹⁸


def find_histogram_bins(activations: np.ndarray) -> np.ndarray:
    return ((np.log2(activations.clip(1e-30)) - MIN_OCTAVE) * BINS_PER_OCTAVE).clip(0, BIN_COUNT - 1).astype(int)


class NonzeroActivations:
    """The nonzero activations of a batch, sorted by token and then by feature."""

    def __init__(self, matrix: sparse.csr_array, lengths: np.ndarray) -> None:
        matrix.sort_indices()
        rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        self.lengths, self.values, self.feature_count = lengths, matrix.data, matrix.shape[1]
        self.feature = matrix.indices.astype(np.int64)
        self.keys = rows * self.feature_count + self.feature  # ascending
        self.sequence = np.repeat(np.arange(len(lengths)), lengths)[rows]
        self.position = rows - (lengths.cumsum() - lengths)[self.sequence]

    def get_windows(self, entries: np.ndarray) -> np.ndarray:
        """Return each entry's feature activations on nearby tokens, [entries, window]; 0 outside its sequence."""
        offsets = np.arange(-TOKENS_BEFORE, TOKENS_AFTER + 1)
        position = self.position[entries, None] + offsets
        in_bounds = (position >= 0) & (position < self.lengths[self.sequence[entries], None])
        keys = self.keys[entries, None] + offsets * self.feature_count
        nearest = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return self.values[nearest] * (in_bounds & (self.keys[nearest] == keys))

    def draw_priorities(self, text_hashes: Sequence[int]) -> np.ndarray:
        """Return a pseudo-random positive score for each entry, which does not depend on the batch that it is in."""
        offsets = (self.position * self.feature_count + self.feature).astype(np.uint64)
        draws = mix_bits(np.array(text_hashes, np.uint64)[self.sequence] + offsets)
        return (1 / (draws + 1.0)).astype(np.float32)  # float32 keeps the smallest draws distinct


class ExampleArrays(NamedTuple):
    """Examples in slots. Each array starts with the dimensions [features, slots], or with [examples]."""

    scores: np.ndarray  # 0 for an empty slot
    sequence: np.ndarray  # −1 for an empty slot
    position: np.ndarray
    values: np.ndarray  # [..., window]


class TopExamples:
    """The `slot_count` highest-scoring examples of each feature so far."""

    def __init__(self, feature_count: int, slot_count: int, one_per_sequence: bool) -> None:
        shape, self.one_per_sequence = (feature_count, slot_count), one_per_sequence
        self.slots = ExampleArrays(
            scores=np.zeros(shape, np.float32),
            sequence=np.full(shape, -1, np.int32),
            position=np.zeros(shape, np.int32),
            values=np.zeros((*shape, WINDOW_SIZE), np.float32),
        )
        self.min_scores = np.zeros(feature_count, np.float32)

    def select_entries(self, nonzeros: NonzeroActivations, scores: np.ndarray) -> np.ndarray:
        """Return the entries whose `scores` exceed their feature's lowest example's, in descending order of score."""
        entries = np.flatnonzero(scores > self.min_scores[nonzeros.feature])
        entries = entries[np.argsort(-scores[entries], kind="stable")]
        if self.one_per_sequence:
            pairs = nonzeros.feature[entries] * len(nonzeros.lengths) + nonzeros.sequence[entries]
            entries = entries[np.sort(np.unique(pairs, return_index=True)[1])]
        return entries

    def insert_entries(
        self, nonzeros: NonzeroActivations, entries: np.ndarray, scores: np.ndarray, stored_indices: np.ndarray
    ) -> None:
        """Insert the result of `select_entries`. `stored_indices` maps the batch's sequences to stored ones."""
        while len(entries):  # Each iteration inserts every feature's best remaining entry.
            features, first = np.unique(nonzeros.feature[entries], return_index=True)
            best, entries = entries[first], np.delete(entries, first)
            location = stored_indices[nonzeros.sequence[best]], nonzeros.position[best]
            self._replace_lowest(features, ExampleArrays(scores[best], *location, nonzeros.get_windows(best)))
            entries = entries[scores[entries] > self.min_scores[nonzeros.feature[entries]]]

    def merge(self, other: ExampleArrays) -> None:
        """Insert the examples of `other`, [features, slots], except those that are present already."""
        for slot in range(other.scores.shape[1]):
            is_same = self.slots.sequence == other.sequence[:, slot, None]
            if not self.one_per_sequence:
                is_same &= self.slots.position == other.position[:, slot, None]
            features = np.flatnonzero((other.scores[:, slot] > self.min_scores) & ~is_same.any(1))
            self._replace_lowest(features, ExampleArrays(*(array[features, slot] for array in other)))

    def _replace_lowest(self, features: np.ndarray, examples: ExampleArrays) -> None:
        lowest_slots = self.slots.scores[features].argmin(1)
        for array, values in zip(self.slots, examples):
            array[features, lowest_slots] = values
        self.min_scores[features] = self.slots.scores[features].min(1)


class CollectedExamples(NamedTuple):
    """The result of an `ExampleCollector`."""

    token_count: int  # of unmasked tokens
    histogram: np.ndarray  # [features, bins]
    examples: Mapping[str, ExampleArrays]  # by the keys of `EXAMPLE_COUNTS`
    sequences: PackedSequences  # those that the examples refer to


class ExampleCollector:
    """Accumulates histograms, top examples and uniformly sampled examples. The order of batches only breaks ties."""

    def __init__(self, feature_count: int) -> None:
        self.feature_count = feature_count
        self.examples = {
            kind: TopExamples(feature_count, count, one_per_sequence=kind == "top")
            for kind, count in EXAMPLE_COUNTS.items()
        }
        self._writer = SequenceWriter()
        self._indices: dict[int, int] = {}  # of the stored sequences, by text hash
        self.reset_counts()

    def reset_counts(self) -> None:
        """Set the token count and the histograms to 0, and keep the examples."""
        self.token_count = 0
        self.histogram = np.zeros((self.feature_count, BIN_COUNT), np.int32)

    def _store_sequence(self, sequence: TokenizedSequence, text_hash: int) -> int:
        if text_hash not in self._indices:
            self._indices[text_hash] = len(self._indices)
            self._writer.append(sequence)
        return self._indices[text_hash]

    def add_batch(self, sequences: Sequence[TokenizedSequence], matrix: sparse.csr_array, token_count: int) -> None:
        """Add a batch. A repeated text is counted but gives no example, since its copies would fill every slot.

        Args:
            matrix: Activations on the concatenated `sequences`, [tokens, features].
            token_count: The number of unmasked tokens in the batch.
        """
        nonzeros = NonzeroActivations(matrix, np.array([len(sequence.ids) for sequence in sequences]))
        self.token_count += token_count
        flat_bins = nonzeros.feature * BIN_COUNT + find_histogram_bins(nonzeros.values)
        np.add.at(self.histogram.reshape(-1), flat_bins, np.int32(1))

        hashes = [*map(hash_text, sequences)]
        is_new = np.array([key not in self._indices and hashes.index(key) == index for index, key in enumerate(hashes)])
        stored_indices = np.full(len(sequences), -1)
        for kind, all_scores in ("top", nonzeros.values), ("sampled", nonzeros.draw_priorities(hashes)):
            scores = all_scores * is_new[nonzeros.sequence]
            entries = self.examples[kind].select_entries(nonzeros, scores)
            for index in np.unique(nonzeros.sequence[entries]):
                stored_indices[index] = self._store_sequence(sequences[index], hashes[index])
            self.examples[kind].insert_entries(nonzeros, entries, scores, stored_indices)

    def merge(self, other: CollectedExamples) -> None:
        """Add the result of another collector."""
        self.token_count += other.token_count
        self.histogram += other.histogram
        indices = np.array([self._store_sequence(sequence, hash_text(sequence)) for sequence in other.sequences] + [-1])
        for kind, arrays in other.examples.items():
            self.examples[kind].merge(arrays._replace(sequence=indices[arrays.sequence]))

    def get_result(self) -> CollectedExamples:
        """Return the state so far, without unreferenced sequences. It shares arrays with this collector."""
        stored = self._writer.pack()
        is_referenced = np.zeros(len(stored) + 1, bool)  # The last entry is for empty slots.
        for examples in self.examples.values():
            is_referenced[examples.slots.sequence] = True
        new_indices = np.r_[is_referenced[:-1].cumsum() - 1, -1].astype(np.int32)
        arrays = {
            kind: examples.slots._replace(sequence=new_indices[examples.slots.sequence])
            for kind, examples in self.examples.items()
        }
        sequences = SequenceWriter(stored[index] for index in np.flatnonzero(is_referenced[:-1]).tolist()).pack()
        return CollectedExamples(self.token_count, self.histogram, arrays, sequences)
