"""A model's blocks as linear maps, with attention patterns and norm scales frozen at one prompt.

Each class applies the transpose of its map to the gradients of many targets at once.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from dictlearn_kernels import linear

from ..model.attention import AttentionDecomposition
from ..model.language_model import LanguageModel
from ..model.matmul import FrozenWeightsMode
from ..model.norms import AffineNorm
from ..model.sites import HookPoint
from ..model.verification import require_close, wrap_layout_errors

TOLERANCE = 1e-3  # Of the relative error of a frozen quantity against the model's own.


def verify_vectors(actual: Tensor, expected: Tensor, description: str) -> None:
    """Raise UserError unless each vector of `actual`, [..., width], equals that of `expected`.

    An error is relative to the vector's own norm, or to the median norm if that is larger.
    """
    norms = expected.norm(dim=-1)
    errors = (actual - expected).norm(dim=-1) / norms.clamp(min=norms.median()).clamp(min=1e-30)
    require_close(float(errors.max()), TOLERANCE, description)


class StreamGradient(NamedTuple):
    """The gradients of a batch of targets with respect to the residual stream.

    Until it passes through attention, each target's gradient is nonzero at one position, and is stored in sparse form.
    """

    rows: Tensor  # [positions, targets, d_model], or [1, targets, d_model] in sparse form.
    positions: Tensor | None = None  # [targets] in sparse form, and None in dense form.

    def align_positions(self, table: Tensor) -> Tensor:
        """Index `table`, [positions, width], so that the result broadcasts against `rows`."""
        return table[: len(self.rows), None] if self.positions is None else table[self.positions][None]

    def dot(self, table: Tensor) -> Tensor:
        """Return each target's dot product with `table`, [positions, d_model], summed over positions: [targets]."""
        if self.positions is None:
            return torch.bmm(self.rows, table[: len(self.rows), :, None]).sum((0, 2))
        return (self.rows[0] * table[self.positions]).sum(1)

    def add_to(self, dense: Tensor) -> Tensor:
        """Add this gradient to `dense`, [positions, targets, d_model], in place. Return `dense`."""
        if self.positions is None:
            return dense.add_(self.rows)
        dense[self.positions, torch.arange(len(self.positions))] += self.rows[0]
        return dense

    def to_dense(self, length: int) -> Tensor:
        """Return the dense form, [length, targets, d_model]."""
        return self.rows if self.positions is None else self.add_to(self.rows.new_zeros(length, *self.rows.shape[1:]))

    def gather(self, targets: Tensor, positions: Tensor) -> Tensor:
        """Return the gradient at each pair of a target index and a position, [pairs, d_model]."""
        if self.positions is None:
            return self.rows[positions, targets]
        return self.rows[0, targets] * (self.positions[targets] == positions)[:, None]


class FrozenNorm:
    """A norm whose scale at each position is frozen at the prompt."""

    def __init__(self, norm: AffineNorm, x: Tensor, factor: float = 1.0) -> None:
        """`x` is the norm's input at the prompt, [positions, d_model]. `factor` multiplies the output."""
        self.norm, self.scale = norm, norm.compute_scale(x)
        self.gain, self.shift = factor * norm.gain.to(x.device), factor * norm.shift.to(x.device)

    def forward(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """Apply the linear part of the norm to `vectors`, [vectors, d_model], at their `positions`."""
        return self.norm.centre_input(vectors) * self.scale[positions] * self.gain

    def apply_affine(self, x: Tensor) -> Tensor:
        """Apply the whole norm to `x`, [positions, d_model]."""
        return self.norm.centre_input(x) * self.scale * self.gain + self.shift

    def backward_from_unit(self, gradient: StreamGradient) -> StreamGradient:
        """Backpropagate from the normalised vector, before the gain and shift, to the input."""
        return gradient._replace(rows=self.norm.centre_input(gradient.rows) * gradient.align_positions(self.scale))

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        """Backpropagate from the output to the input."""
        return self.backward_from_unit(gradient._replace(rows=gradient.rows * self.gain))


class FrozenAttention:
    """Attention with a frozen pattern: attn_out = Σ_head pattern·x·w_vᵀ·w_o + constant."""

    def __init__(self, heads: AttentionDecomposition, logits: Tensor, acts: dict[HookPoint, Tensor]) -> None:
        """Overwrites `logits`, the model's own, [heads, queries, keys]. Each of `acts` is [positions, width]."""
        self.heads, self.input = heads, acts[heads.input_site]
        x, mixed, device = self.input.cpu(), acts[heads.mixed_site].cpu(), self.input.device
        with wrap_layout_errors(heads.description):
            w_v, b_v, value_scale = heads.linearize_values(x)
            self.w_v, self.w_o = heads.norm.centre_input(w_v).contiguous().to(device), heads.w_o.contiguous().to(device)
            # The pattern absorbs the norms' scales: the output's per query, and the value's and input's per key.
            pattern = logits.copy_(heads.apply_softmax(logits))
            pattern.mul_(heads.compute_output_scale(mixed)).mul_(value_scale[:, None])
            value_bias = pattern.sum(-1).T @ torch.bmm(b_v[:, None], heads.w_o)[:, 0]
            self.constant = (value_bias + heads.compute_output_bias(mixed)).to(device)
            self.pattern = pattern.mul_(heads.norm.compute_scale(x).T).to(device)
            verify_vectors(self._compute_output(), acts[heads.output_site], f"the output of {heads.description}")

    def _compute_output(self) -> Tensor:
        values = rearrange(linear(self.input, self.w_v.flatten(0, 1)), "t (head k) -> head t k", head=len(self.w_v))
        mixed = rearrange(self.pattern @ values, "head t k -> t (head k)")
        return linear(mixed, self.w_o.flatten(0, 1).T) + self.constant

    @cached_property
    def _w_v_transposed(self) -> Tensor:
        return self.w_v.flatten(0, 1).T.contiguous()

    def _backward_to_heads(self, rows: Tensor) -> Tensor:
        """Map `rows`, [positions, targets, d_model], to [positions, targets, heads, d_head]."""
        return linear(rows, self.w_o.flatten(0, 1)).unflatten(-1, self.w_o.shape[:2])

    def _backward_to_values(self, rows: Tensor) -> Tensor:
        """Map `rows`, [positions, targets, d_model], to [heads, positions, targets, d_head]."""
        length, target_count, _ = rows.shape
        head_grad = rearrange(self._backward_to_heads(rows), "q target head k -> head q (target k)")
        return torch.bmm(self.pattern[:, :length, :length].mT, head_grad).unflatten(-1, (target_count, -1))

    def backward(self, gradient: StreamGradient, length: int) -> Tensor:
        """Backpropagate from attn_out to the block's input. Return [length, targets, d_model]."""
        if gradient.positions is None:
            value_grad = rearrange(self._backward_to_values(gradient.rows), "head t b k -> t b (head k)")
            return linear(value_grad, self._w_v_transposed)
        # In sparse form, each head contributes one direction per target, weighted at each key by its pattern.
        directions = torch.bmm(self._backward_to_heads(gradient.rows)[0].transpose(0, 1), self.w_v)
        weights = self.pattern[:, gradient.positions, :length]
        return torch.bmm(weights.permute(1, 2, 0), directions.transpose(0, 1)).transpose(0, 1)

    def compute_head_loadings(
        self, gradient: StreamGradient, targets: Tensor, positions: Tensor, vectors: Tensor
    ) -> Tensor:
        """Return each head's part of the edge from each source vector to its target, [pairs, heads].

        Args:
            targets: Target indices in `gradient`, [pairs].
            positions: Source positions, [pairs].
            vectors: Source vectors, [pairs, d_model].
        """
        if gradient.positions is None:
            value_grad = self._backward_to_values(gradient.rows)[:, positions, targets].transpose(0, 1)
        else:
            attention = self.pattern[:, gradient.positions[targets], positions].T
            value_grad = self._backward_to_heads(gradient.rows)[0, targets] * attention[..., None]
        return (value_grad * linear(vectors, self.w_v.flatten(0, 1)).view_as(value_grad)).sum(-1)


class FrozenMLP:
    """An MLP and its two norms, linearised at the prompt."""

    def __init__(self, model: LanguageModel, layer: int, acts: dict[HookPoint, Tensor]) -> None:
        self.model, self.layer, self.architecture = model, layer, model.resolver.get_architecture(layer)
        self.parallel = self.architecture.parallel
        self.description = f"the MLP in block {layer} of {type(model.module).__name__}"
        self.input, self.output = acts[HookPoint(layer, "mlp_in")], acts[HookPoint(layer, "mlp_out")]
        stream = acts[HookPoint(layer, "resid_mid")]
        self.norm = FrozenNorm(model.resolver.get_norm(layer, self.architecture.mlp_norm), stream)
        verify_vectors(self.norm.apply_affine(stream), self.input, f"the input of {self.description}")

    @cached_property
    def post_norm(self) -> FrozenNorm:
        """The norm and scale that follow the MLP. A transcoder of mlp_out needs neither these nor the MLP itself."""
        resolver, path = self.model.resolver, self.architecture.mlp_post_norm
        if path is None:
            return FrozenNorm(resolver.get_norm(self.layer, None), self.output, resolver.branch_scale)
        with wrap_layout_errors(self.description), FrozenWeightsMode():
            raw_output = resolver.run_mlp(self.layer, self.input)
            norm = FrozenNorm(resolver.get_norm(self.layer, path), raw_output, resolver.branch_scale)
            verify_vectors(norm.apply_affine(raw_output), self.output, f"the output of {self.description}")
        return norm

    def backward_to_input(self, gradient: StreamGradient) -> tuple[StreamGradient, Tensor]:
        """Backpropagate from mlp_out to mlp_in. Also return the linearisation's constant term, [targets]."""
        norm = self.post_norm
        output_grad = norm.backward(gradient).rows
        with wrap_layout_errors(self.description):
            with torch.inference_mode(False), torch.enable_grad(), FrozenWeightsMode():
                x = gradient.align_positions(self.input).expand_as(output_grad).flatten(0, 1).clone().requires_grad_()
                output = self.model.resolver.run_mlp(self.layer, x)
                (rows,) = torch.autograd.grad(output, x, output_grad.flatten(0, 1))
            # Check one row for each position: in dense form, all targets have the same outputs.
            output = output.detach().view(output_grad.shape)
            output = output[:, :1] if gradient.positions is None else output
            actual = norm.norm.centre_input(output) * gradient.align_positions(norm.scale) * norm.gain + norm.shift
            verify_vectors(actual, gradient.align_positions(self.output), f"the output of {self.description}")
        input_grad = gradient._replace(rows=rows.view(output_grad.shape))
        return input_grad, gradient.dot(self.output) - input_grad.dot(self.input)
