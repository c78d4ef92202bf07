"""Held-out text with its feature activations, in two splits: one to fit labels and one to score them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..api.features import Features
from ..errors import UserError
from ..features.encoding import encode_batch
from ..features.held_out_text import TextSources
from ..model.tokens import TokenizedSequence
from ..progress import ProgressBar

SCORING_STRIDE = 3  # One in this many sequences goes to the scoring split.


class SampleSplit(NamedTuple):
    sequences: list[TokenizedSequence]
    kept: np.ndarray  # The indices, in the concatenated sequences, of the tokens that have features.
    acts: sparse.csc_array  # [kept tokens, features]


class LabellingSample(NamedTuple):
    fitting: SampleSplit
    scoring: SampleSplit
    text: str


def read_sample(features: Features, text: TextSources, column: str | None, token_count: int) -> LabellingSample:
    """Encode `token_count` tokens of held-out text and split them by sequence.

    Duplicate sequences are removed, so that no label is scored on text that it was fitted on.
    """
    batches, name = features.unseen(text, column, token_count)
    distinct = list({sequence.text: sequence for batch in batches for sequence in batch}.values())
    if len(distinct) < SCORING_STRIDE:
        raise UserError(
            f"{name} is too short to fit and score labels: it has {len(distinct)} distinct sequences, expected at "
            f"least {SCORING_STRIDE}; pass more with --text"
        )
    splits = []
    for is_scored in False, True:
        sequences = [sequence for index, sequence in enumerate(distinct) if (index % SCORING_STRIDE == 0) == is_scored]
        matrices, masks = [], []
        for start in ProgressBar("Reading", range(0, len(sequences), 8), unit="batch"):
            ids = [sequence.ids for sequence in sequences[start : start + 8]]
            encoded = encode_batch(features.model, {"": features.dictionary}, ids)
            matrices.append(encoded.to_csr_matrix()[encoded.keep_mask])
            masks.append(encoded.keep_mask)
        splits.append(SampleSplit(sequences, np.flatnonzero(np.concatenate(masks)), sparse.vstack(matrices).tocsc()))
    return LabellingSample(splits[0], splits[1], name)
