"""Per-site normalization of activations."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..activations.sources import Batch
from ..dictionary.module import Dictionary
from ..errors import UserError

SAMPLE_TOKENS = 8192  # Tokens from which the statistics and the initial weights are computed.


class ActivationNormalizer(NamedTuple):
    """Centers each site, and divides it by one scalar so that the mean variance per dimension is 1.

    The means are [sites, d_model] and the scales are [sites]. The field names are tensor keys in saved dictionaries.
    """

    input_mean: Tensor
    input_scale: Tensor
    output_mean: Tensor
    output_scale: Tensor

    @classmethod
    def from_sample(cls, sample: Batch) -> "ActivationNormalizer":
        moments = [tuple(map(torch.stack, zip(*map(_compute_moments, tensor)))) for tensor in sample.tensors]
        return cls(*moments[0], *moments[-1])

    @classmethod
    def from_dictionary(cls, dictionary: Dictionary) -> "ActivationNormalizer":
        return cls(*(getattr(dictionary, name) for name in cls._fields))

    def normalize_batch(self, batch: Batch) -> Batch:
        """Subtract each site's mean and divide by its scale, in place. Return `batch`."""
        for tensor, mean, scale in zip(batch.tensors, self[0::2], self[1::2]):
            tensor.sub_(mean[:, None]).div_(scale[:, None, None])
        return batch


def _compute_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean, [d_model], and the scalar scale of `rows`, [tokens, d_model]."""
    if (rows == rows[0]).all():
        raise UserError(
            f"a layer's activations are equal on all {len(rows):,} sampled tokens; there is nothing to learn"
        )
    mean = rows.mean(0)
    return mean, (rows - mean).square_().mean().sqrt()
