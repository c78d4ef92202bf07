"""Recording the attention logits that a model computes, with fused or eager attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MASKED_LOGIT = -1e30  # Additive masks hold the dtype's minimum or −inf.


def _mark_masked_keys(logits: Tensor) -> Tensor:
    """Return a copy of `logits` with −inf wherever an additive mask was applied."""
    return logits.masked_fill(logits < MASKED_LOGIT, -torch.inf)


class AttentionLogitRecorder(TorchFunctionMode):
    """Records the logits of each attention that the model computes, on the CPU, with −inf at masked keys.

    torch's fused attention is replaced by its definition, so that the model's output follows from exactly the recorded
    logits. Those of some models reach 10⁵, where the order of float32 operations alone changes the softmax.
    """

    def __init__(self) -> None:
        super().__init__()
        self.logits: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention:
            return self._compute_attention(*args, **(kwargs or {}))
        if func in (nn.functional.softmax, torch.softmax, Tensor.softmax) and args[0].ndim == 4:  # Eager attention.
            self.logits.append(_mark_masked_keys(args[0].detach().float()).cpu())
        return func(*args, **(kwargs or {}))

    def _compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        key, value = (part.float().repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
        logits = (query.float() @ key.mT).mul_(scale or query.shape[-1] ** -0.5)
        if is_causal:
            logits.masked_fill_(logits.new_ones(logits.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        if attn_mask is not None and attn_mask.is_floating_point():
            logits = logits + _mark_masked_keys(attn_mask.float())
        elif attn_mask is not None:
            logits = logits.where(attn_mask, -torch.inf)
        self.logits.append(logits.detach().cpu())
        return (logits.softmax(-1) @ value).to(query.dtype)
