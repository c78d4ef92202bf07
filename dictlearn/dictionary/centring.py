"""Invariance to each token's mean, which lets a centred dictionary read the raw stream and the centred one equally."""

import torch

from ..model.sites import STREAM_HOOKS
from .module import Dictionary
from .spec import DictionarySpec

CENTRED_HOOKS = *STREAM_HOOKS, "attn_out", "mlp_out"  # changed by TransformerLens's center_writing_weights


def has_centred_input(spec: DictionarySpec) -> bool:
    """Return whether an export of the dictionary is applied to inputs from which each token's mean is subtracted."""
    return spec.centred and spec.reads[0].hook in CENTRED_HOOKS


@torch.no_grad()
def centre_input_weights(dictionary: Dictionary) -> None:
    """Subtract the mean from each row of `w_enc` and `w_skip`, in place and separately for each input site."""
    for weight in dictionary.w_enc.unflatten(-1, (-1, dictionary.spec.d_in)), dictionary.w_skip:
        weight -= weight.mean(-1, keepdim=True)
