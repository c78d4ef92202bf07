"""Parses the arguments of a decoder call: its tokens, their positions, and its key-value cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError

UNKNOWN_ID = -1
STATE_PARAMETERS = "state", "mems", "cache", "cache_params", "past_key_values", "past_buckets_states"


class DecoderCall:
    """One decoder call: padded on either side or packed, with ids or embeddings, and with or without a cache."""

    def __init__(self, decoder: nn.Module, parameter_names: Sequence[str], args: tuple, kwargs: dict[str, Any]) -> None:
        self.decoder, self.args, self.kwargs = decoder, args, kwargs
        self.arguments = dict(zip(parameter_names, args)) | kwargs
        # The name of the cache parameter depends on the model and on the version of transformers.
        self.cache = next((value for value in self.arguments.values() if hasattr(value, "get_seq_length")), None)
        for name, value in self.arguments.items():
            if name in STATE_PARAMETERS and value is not None and value is not self.cache:
                raise UserError(
                    f"interventions cannot tell positions from this model's `{name}`; generate with use_cache=False"
                )
        self.cached_token_count: int = 0 if self.cache is None else int(self.cache.get_seq_length())

    def rerun_decoder(self) -> Any:
        """Run the decoder again with the same arguments, bypassing the hooks on the decoder module itself."""
        return self.decoder.forward(*self.args, **self.kwargs)

    def recover_token_ids(self, embed: nn.Module, candidate_ids: Tensor) -> Tensor:
        """Recover token ids, [sequences, tokens], from `inputs_embeds`.

        An embedding that matches none of `candidate_ids` gets UNKNOWN_ID.
        """
        embeddings = self.arguments["inputs_embeds"].detach().float()
        if not len(candidate_ids):
            return candidate_ids.new_full(embeddings.shape[:2], UNKNOWN_ID)
        table = embed.forward(candidate_ids).detach().float()
        distances = torch.cdist(embeddings, table[None], compute_mode="donot_use_mm_for_euclid_dist")
        distance, nearest = distances.min(-1)
        return torch.where(distance <= 1e-4 * table.norm(dim=-1)[nearest], candidate_ids[nearest], UNKNOWN_ID)

    def compute_positions(self, ids: Tensor) -> Tensor:
        """Return each token's index among its sequence's non-padding tokens, [sequences, tokens]; −1 on padding."""
        sequence_count, token_count = ids.shape
        mask = self._get_attention_mask(token_count)
        if mask is not None:
            positions = mask.cumsum(1)[:, -token_count:] - 1
            return positions.masked_fill(~mask[:, -token_count:], -1).expand(sequence_count, -1)
        position_ids = self.arguments.get("position_ids")
        if position_ids is not None and position_ids.ndim == 2:  # Each packed sequence restarts at 0.
            return position_ids.expand(sequence_count, -1)
        positions = torch.arange(self.cached_token_count, self.cached_token_count + token_count, device=ids.device)
        return positions.expand(sequence_count, -1)

    def _get_attention_mask(self, token_count: int) -> Tensor | None:
        """Return the non-padding mask, [sequences, cached and new tokens], or None if the call has no mask."""
        mask, length = self.arguments.get("attention_mask"), self.cached_token_count + token_count
        if isinstance(mask, dict):  # One mask per layer type.
            mask = mask.get("full_attention", next(iter(mask.values())))
        if not isinstance(mask, Tensor):
            return None
        if mask.ndim == 4:  # [sequences, heads, queries, keys]: no query attends to padding.
            visible = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
            mask = visible.any(1)
        is_token = mask[:, :length].bool()
        pad_count = length - is_token.shape[1]  # A sliding window's mask omits the earliest tokens.
        return nn.functional.pad(is_token, (pad_count, 0), value=True) if pad_count else is_token
