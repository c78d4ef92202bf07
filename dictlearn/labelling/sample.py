"""Held-out text with its feature activations, in two splits: one to fit labels and one to score them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..api.features import Features
from ..errors import UserError
from ..features.columns import transpose_on_disk
from ..features.encoding import encode_batch
from ..features.held_out_text import TextSources
from ..features.sequences import PackedSequences, SequenceWriter, hash_text
from ..model.tokens import TokenizedSequence
from ..progress import ProgressBar, report_wait
from ..storage.spools import ArraySpool, Spool

SCORING_STRIDE = 3  # One in this many sequences goes to the scoring split.


class SampleSplit(NamedTuple):
    """The arrays are memory-mapped."""

    sequences: PackedSequences
    kept: np.ndarray  # The indices, in the concatenated sequences, of the tokens that have features.
    acts: sparse.csc_array  # [kept tokens, features]


class LabellingSample(NamedTuple):
    fitting: SampleSplit
    scoring: SampleSplit
    text: str


class _SplitWriter:
    def __init__(self) -> None:
        self.sequences, self.kept, self.acts = SequenceWriter(), ArraySpool(np.int64), Spool[sparse.csr_array]()
        self.token_count = 0

    def add_sequence(self, sequence: TokenizedSequence, keep_mask: np.ndarray, acts: sparse.csr_array) -> None:
        self.sequences.append(sequence)
        self.kept.extend(self.token_count + np.flatnonzero(keep_mask))
        self.acts.append(acts[keep_mask])
        self.token_count += len(keep_mask)

    def finish(self, column_count: int) -> SampleSplit:
        with self.acts, report_wait("Sorting activations by feature"):
            return SampleSplit(self.sequences.pack(), self.kept.map_array(), transpose_on_disk(self.acts, column_count))


def read_sample(features: Features, text: TextSources, column: str | None, token_count: int) -> LabellingSample:
    """Encode `token_count` tokens of held-out text and split them by sequence.

    Duplicate sequences are removed, so that no label is scored on text that it was fitted on.
    """
    batches, name = features.unseen(text, column, token_count)
    fitting, scoring, text_hashes = _SplitWriter(), _SplitWriter(), set[int]()
    with ProgressBar("Reading", total=token_count, unit="tok", unit_scale=True) as progress:
        for batch in batches:
            encoded = encode_batch(features.model, {"": features.dictionary}, [sequence.ids for sequence in batch])
            acts, keep_mask = encoded.to_csr_matrix(), encoded.keep_mask
            for sequence, (start, stop) in zip(batch, pairwise([0, *encoded.lengths.cumsum()])):
                if (text_hash := hash_text(sequence)) not in text_hashes:
                    writer = fitting if len(text_hashes) % SCORING_STRIDE else scoring
                    writer.add_sequence(sequence, keep_mask[start:stop], acts[start:stop])
                    text_hashes.add(text_hash)
            progress.update(min(len(keep_mask), token_count - progress.n))
    if len(text_hashes) < SCORING_STRIDE:
        raise UserError(
            f"{name} is too short to fit and score labels: it has {len(text_hashes)} distinct sequences, expected at "
            f"least {SCORING_STRIDE}; pass more with --text"
        )
    column_count = features.dictionary.b_enc.numel()
    return LabellingSample(fitting.finish(column_count), scoring.finish(column_count), name)
