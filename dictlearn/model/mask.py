"""The token mask shared by training, inference and interventions.

It excludes padding, each sequence's first token, attention sinks, and BOS and EOS unless they mark a chat's turns.
A token's mask value does not depend on later tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

SINK_NORM = 4.0  # Multiple of the block's median output norm.


class TokenMask:
    """Computes the token mask. `median_norms` has the median norm of each block's output on a few arbitrary tokens."""

    def __init__(self, special_ids: Sequence[int], median_norms: Sequence[float], device: torch.device) -> None:
        self.special_ids = torch.tensor(special_ids, dtype=torch.long, device=device)
        self.median_norms = median_norms

    def select_eligible_tokens(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the mask of tokens that are not special, first or padding.

        All tensors are [sequences, tokens]. `positions` is negative on padding.
        """
        return (positions > 0) & ~torch.isin(ids, self.special_ids)

    def compute_relative_norms(self, layers: Sequence[int], streams: Tensor) -> Tensor:
        """Return the norms, [..., layers], of block outputs, [..., layers, d_model], divided by the median norms."""
        norms = torch.linalg.vector_norm(streams.detach().float(), dim=-1)
        return norms / norms.new_tensor([self.median_norms[layer] for layer in layers])

    def detect_sinks(self, layer: int, stream: Tensor) -> Tensor:
        """Return the sink mask, [sequences, tokens], for the output of block `layer`, [sequences, tokens, d_model]."""
        return torch.linalg.vector_norm(stream.detach().float(), dim=-1) > SINK_NORM * self.median_norms[layer]
