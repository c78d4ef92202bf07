"""The map from the residual stream to the logits, as matrices that are verified against the model."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ..errors import UserError
from .hook_points import HookPointResolver
from .hooks import disable_compilation, register_edit_hook, suspend_hooks
from .norms import AffineNorm
from .weights import read_weight

CHUNK_ROWS = 8192  # Number of unembedding rows converted to float32 at a time.


def apply_softcap(logits: Tensor, cap: float | None) -> Tensor:
    """Soft-cap `logits` as cap·tanh(logits / cap). If `cap` is None or 0, return them unchanged."""
    return cap * torch.tanh(logits / cap) if cap else logits


class Unembedding:
    """logits = cap(scale · W_U · project(norm(stream))). A model with any other formula raises UserError."""

    @torch.no_grad()
    def __init__(self, resolver: HookPointResolver, ids: Tensor) -> None:
        """Detect the final norm and the soft cap by comparison with the model's logits on `ids`, [1, tokens]."""
        module, config = resolver.module, resolver.config
        streams: list[Tensor] = []

        def record_stream(stream: Tensor) -> Tensor:
            streams.append(stream[0].clone())
            return stream

        with (
            suspend_hooks(module),
            disable_compilation(),
            register_edit_hook(resolver.blocks[-1], False, record_stream),
        ):
            model_logits = module(input_ids=ids, use_cache=False).logits[0].float().cpu()
        norms = [child for child in resolver.decoder.children() if "Norm" in type(child).__name__]
        norms = [norm for norm in norms if all(weight.shape == streams[0].shape[1:] for weight in norm.parameters())]
        head = module.get_output_embeddings()
        self.weight, self.bias = read_weight(head), read_weight(head, "bias") if hasattr(head, "bias") else None
        self.project = getattr(resolver.decoder, "project_out", None)  # Present in OPT-350m.
        self.scale: float = (getattr(config, "logit_scale", None) or 1.0) / getattr(config, "logits_scaling", 1.0)
        tolerance = max(1e-3, 4 * torch.finfo(streams[0].dtype).eps) * model_logits.norm()
        is_matrix = self.weight.shape == (model_logits.shape[1], streams[0].shape[1]) or self.project is not None
        for norm in [*reversed(norms), None] if is_matrix else ():
            for self.softcap in getattr(config, "final_logit_softcapping", None), None:
                self.norm = AffineNorm.from_module(norm, streams[0][0])
                if (self.compute_logits(streams[0].float().cpu()) - model_logits).norm() <= tolerance:
                    return
        raise UserError(
            f"{type(module).__name__} computes its logits in an unknown way, so logit effects are unavailable"
        )

    @torch.no_grad()
    def _compute_rows(self, ids: Tensor | slice) -> Tensor:
        """Return the unembedding vectors of `ids`, [ids, d_model], which multiply the final norm's output."""
        rows = self.weight[ids].float()
        if self.project is not None:
            rows = rows @ read_weight(self.project).float()
        return rows.cpu() if self.scale == 1 else rows.cpu() * self.scale

    def compute_logits(self, stream: Tensor, ids: Tensor | slice = slice(None)) -> Tensor:
        """Compute the logits, [..., ids], on the CPU, from the last block's output `stream`, [..., d_model]."""
        normed = self.norm.normalize_input(stream) * self.norm.gain + self.norm.shift
        logits = normed @ self._compute_rows(ids).T.detach()
        if self.bias is not None:
            logits += self.scale * self.bias[ids].detach().float().cpu()
        return apply_softcap(logits, self.softcap)

    def compute_centred_weights(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Express each logit minus the mean logit, before any soft cap, as weight·norm(stream) + bias.

        Returns:
            The weight, [ids, d_model], and the bias, [ids].
        """
        bias = torch.zeros(len(self.weight)) if self.bias is None else self.bias.detach().float().cpu()
        return self._compute_rows(ids) - self._mean_row, self.scale * (bias[ids] - bias.mean())

    @cached_property
    def _mean_row(self) -> Tensor:
        starts = range(0, len(self.weight), CHUNK_ROWS)
        sums = [self._compute_rows(slice(start, start + CHUNK_ROWS)).detach().sum(0) for start in starts]
        return torch.stack(sums).sum(0) / len(self.weight)

    def compute_logit_effects(self, token_count: int) -> Tensor:
        """Return the matrix, [token_count, d_model], that maps a direction to its direct effect on each logit.

        The mean effect is subtracted, and the final norm's scale is taken to be 1.
        """
        table = self.norm.centre_input(self._compute_rows(slice(token_count)).detach() * self.norm.gain)
        return table.sub_(table.mean(0))
