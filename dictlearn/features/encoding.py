"""Run the model and then the dictionaries' encoders on a batch of sequences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor

from ..dictionary.module import Dictionary
from ..model.language_model import ForwardOutput, LanguageModel
from ..model.sites import HookPoint
from .columns import to_csr_matrix

MAX_BATCH_TOKENS = 2048  # padding included


class EncodedBatch(NamedTuple):
    """An encoded batch of sequences. The rows of `acts` are the unmasked tokens, in sequence order."""

    lengths: np.ndarray  # [sequences]
    forward: ForwardOutput
    acts: dict[str, Tensor]  # by dictionary name; sparse [unmasked tokens, layers, features]

    @property
    def keep_mask(self) -> np.ndarray:
        """Whether each non-padding token of the concatenated sequences is unmasked, [tokens]."""
        keep = self.forward.token_mask.cpu().numpy()
        return keep[np.arange(keep.shape[1]) < self.lengths[:, None]]

    def to_csr_matrix(self) -> sparse.csr_array:
        """Return the activations on all non-padding tokens, [tokens, columns]. Rows of masked tokens are empty.

        The columns are the dictionaries' flat feature indices, concatenated in the order of `acts`.
        """
        parts = [to_csr_matrix(acts, self.keep_mask) for acts in self.acts.values()]
        return sparse.hstack(parts, "csr") if parts[1:] else parts[0]


def encode_batch(
    model: LanguageModel,
    dictionaries: Mapping[str, Dictionary],
    sequences: Sequence[Sequence[int]],
    extra_sites: Sequence[HookPoint] = (),
    logits_at: Tensor | None = None,
) -> EncodedBatch:
    """Run one forward pass and encode its activations with each dictionary.

    Args:
        extra_sites: Sites to capture in addition to those that the dictionaries read and write.
        logits_at: Mask of the positions at which to compute logits, [sequences, positions].
    """
    sites = [site for dictionary in dictionaries.values() for site in dictionary.spec.sites]
    forward = model.run_with_cache(sequences, [*sites, *extra_sites], logits_at)
    inputs = {
        reads: forward.stack_activations(reads)
        for reads in {dictionary.spec.reads for dictionary in dictionaries.values()}
    }
    acts = {name: dictionary.encode(inputs[dictionary.spec.reads]) for name, dictionary in dictionaries.items()}
    return EncodedBatch(np.array([len(ids) for ids in sequences]), forward, acts)


def batch_by_length(lengths: Sequence[int], max_tokens: int = MAX_BATCH_TOKENS) -> Iterator[list[int]]:
    """Yield batches of indices of non-empty sequences, grouped by similar length to reduce padding."""
    order = sorted((index for index, length in enumerate(lengths) if length), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        batch_size = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + batch_size]
        start += batch_size
