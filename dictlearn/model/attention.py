"""The attention of one block as per-head matrices, verified against the model's forward pass.

Norm gains and biases are folded into the weights, and grouped keys are repeated for their query heads. The rotary
embedding, the scale and the mask are inferred from the model's own attention logits.
"""

import inspect
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from ..errors import UserError
from .attention_logits import AttentionLogitRecorder
from .hooks import register_edit_hook
from .language_model import ForwardOutput, LanguageModel
from .matmul import create_exact_matmul_mode
from .norms import AffineNorm
from .sites import HookPoint
from .unembedding import apply_softcap
from .verification import compute_relative_error, require_close, require_plain_weights, wrap_layout_errors

TOLERANCE = 1e-4  # Relative to the largest absolute value.
MIN_LOGIT_MAGNITUDE = 0.1  # A head with smaller logits has the absolute tolerance of this magnitude.
SEARCH_TOKENS = 32  # The rotary layout is selected on this many tokens, and then verified on all.
HEAD_NORM_NAMES = {
    "q": ("q_norm", "q_layernorm", "query_layernorm", "qk_norm"),
    "k": ("k_norm", "k_layernorm", "key_layernorm", "qk_norm"),
    "v": ("v_norm",),
}
# The columns of a rotary table that hold each angle once: the table may repeat them as halves or as adjacent pairs.
ANGLE_COLUMNS = {
    "halves": lambda table: table[..., : table.shape[-1] // 2],
    "adjacent": lambda table: table[..., ::2],
    "all": lambda table: table,
}


class Head(NamedTuple):
    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


class RotaryLayout(NamedTuple):
    """How a block rotates the leading dimensions of its queries and keys. The default is no rotation."""

    angles: str | None = None  # A key of ANGLE_COLUMNS.
    is_interleaved: bool = False  # If true, adjacent dimensions form a pair; otherwise the two halves do.
    precedes_norm: bool = False  # If true, the query and key norms are applied after the rotation.

    def rotate_vectors(self, vectors: Tensor, table: Tensor) -> Tensor:
        """Rotate `vectors`, [..., tokens, heads, d_head], by the cosines and sines in `table`, [2, tokens, width]."""
        if self.angles is None:
            return vectors
        cos, sin = ANGLE_COLUMNS[self.angles](table)[:, :, None]
        width = 2 * cos.shape[-1]
        shape, pair_dim = ((-1, 2), -1) if self.is_interleaved else ((2, -1), -2)
        first, second = vectors[..., :width].unflatten(-1, shape).unbind(pair_dim)
        rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_dim)
        return torch.cat([rotated.flatten(-2), vectors[..., width:]], -1)


class LogitParameters(NamedTuple):
    """What a block's logits depend on besides its weights, as inferred at one sequence length."""

    rotary: RotaryLayout
    scales: Tensor  # [queries]: the factor on query·key. It grows with the position in Llama 4 and Ministral 3.
    mask: Tensor  # [queries, keys]: true where the query attends to the key.


@torch.no_grad()
def _get_affine_matrix(layer: Any) -> Tensor:
    """Return the weight and bias as [outputs, inputs + 1], bias last. GPT-2's Conv1D stores the transpose."""
    if not isinstance(layer, nn.Linear) and type(layer).__name__ != "Conv1D":  # Such as a LoRA layer.
        outputs = layer.forward(torch.eye(layer.in_features + 1)[:, :-1].to(layer.weight))
        return torch.cat([outputs[:-1] - outputs[-1], outputs[-1:]]).T.float().cpu()
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
    return torch.cat([weight, bias[:, None]], 1).float().cpu()


class AttentionDecomposition:
    """The per-head decomposition of the attention of block `layer`.

    attn_out = (Σ_head mixed[head]·w_o[head] + b_o)·output_scale(mixed), with mixed = pattern·values.
    """

    def __init__(self, model: LanguageModel, layer: int) -> None:
        resolver, block = model.resolver, model.blocks[layer]
        layout = resolver.get_architecture(layer)
        require_plain_weights(model, block)
        self.model, self.layer, self.config = model, layer, resolver.config
        mixer = block.get_submodule(layout.attention)
        self.description = f"{type(mixer).__name__} in block {layer} of {type(model.module).__name__}"
        self.input_site = HookPoint(layer, "resid_pre")
        self.mixed_site = HookPoint(layer, "attn_heads")
        self.output_site = HookPoint(layer, "attn_out")
        self.logit_parameters: LogitParameters | None = None

        names = {"q_proj", "qkv_proj", "c_attn", "query_key_value"}
        self.module: Any = next((module for module in mixer.modules() if names & module._modules.keys()), None)
        if self.module is None:
            raise UserError(
                f"{self.description} is not attention with query, key and value projections: recurrent, convolutional "
                "and latent-attention blocks cannot be decomposed into heads"
            )
        if getattr(self.module, "is_kv_shared_layer", False):
            raise UserError(f"{self.description} shares another block's keys and values, so it cannot be decomposed")
        self.sinks: Tensor | None = getattr(self.module, "sinks", None)  # gpt-oss's learned logits, [heads].
        self.softcap: float | None = getattr(self.module, "attn_logit_softcapping", None)
        self.has_alibi: bool = self.config.model_type == "bloom" or getattr(self.config, "alibi", False)

        with wrap_layout_errors(self.description):
            self.head_count: int = self.config.num_attention_heads
            self._output_affine = _get_affine_matrix(resolver.get_attention_projection(layer))
            has_post_norm = layout.attention_out and not layout.attention_out.startswith(layout.attention)
            self.norm = resolver.get_norm(layer, layout.attention_norm)
            self.post_norm = resolver.get_norm(layer, layout.attention_out if has_post_norm else None)
            output = self.post_norm.centre_input(self._output_affine.T) * self.post_norm.gain * resolver.branch_scale
            self.w_o = rearrange(output[:-1], "(head k) d -> head k d", head=self.head_count)
            self.b_o = output[-1]
            self.d_head = self.w_o.shape[1]

            self.weights: dict[str, Tensor] = {}  # "q", "k" or "v" -> [query or key-value heads, d_head, d_model]
            self.biases: dict[str, Tensor] = {}
            for name, affine in zip("qkv", self._split_qkv()):
                weight, bias = affine[..., :-1], affine[..., -1]
                self.weights[name] = weight * self.norm.gain
                self.biases[name] = weight @ self.norm.shift + bias

    def _split_qkv(self) -> Sequence[Tensor]:
        """Return the query, key and value projections, each [query or key-value heads, d_head, d_model + 1]."""
        module = self.module
        if hasattr(module, "query_key_value"):
            fused = _get_affine_matrix(module.query_key_value)
            group_count = (len(fused) // self.d_head - self.head_count) // 2  # A group is queries, one key, one value.
            grouped = rearrange(fused, "(group part k) d -> group part k d", group=group_count, k=self.d_head)
            return [grouped[:, :-2].flatten(0, 1), grouped[:, -2], grouped[:, -1]]
        if hasattr(module, "q_proj"):
            layers = module.q_proj, module.k_proj, module.v_proj or module.k_proj  # Gemma 4 may have no v_proj.
            return [_get_affine_matrix(layer).unflatten(0, (-1, self.d_head)) for layer in layers]
        fused = _get_affine_matrix(getattr(module, "qkv_proj", None) or module.c_attn).unflatten(0, (-1, self.d_head))
        return [fused[: self.head_count], *fused[self.head_count :].chunk(2)]

    # Queries, keys and values

    @cached_property
    def _head_norms(self) -> dict[str, AffineNorm]:
        """The norms of the queries, keys and values that exist. A gain spans one head, or all heads as in OLMo 2."""
        norms = {}
        for projection, names in HEAD_NORM_NAMES.items():
            for module in (getattr(self.module, name, None) for name in names):
                if isinstance(module, nn.Module) and not isinstance(module, nn.Identity):
                    shape = getattr(getattr(module, "weight", None), "shape", (self.d_head,))
                    norms[projection] = AffineNorm.from_module(module, torch.zeros(shape, device=self.model.device))
        return norms

    def _normalize_heads(self, projection: str, vectors: Tensor, is_linearized: bool) -> Tensor:
        """Apply any norm of `projection` to `vectors`, [..., rows, heads, d_head].

        If `is_linearized` is true, the rows are a weight matrix, its bias, and the value that sets the norm's scale.
        """
        if (norm := self._head_norms.get(projection)) is None:
            return vectors
        grouped = vectors.flatten(-2).unflatten(-1, (-1, *norm.gain.shape))
        normed = norm.centre_input(grouped) * norm.compute_scale(grouped[-1] if is_linearized else grouped) * norm.gain
        normed[-2 if is_linearized else 0 :] += norm.shift
        return normed.reshape(vectors.shape)

    def _transform_heads(
        self, projection: str, vectors: Tensor, rotary: RotaryLayout, table: Tensor, is_linearized: bool = False
    ) -> Tensor:
        """Normalize and rotate `vectors`, [..., tokens, heads, d_head]. Return [..., query heads, tokens, d_head]."""
        if rotary.precedes_norm:
            vectors = self._normalize_heads(projection, rotary.rotate_vectors(vectors, table), is_linearized)
        else:
            vectors = rotary.rotate_vectors(self._normalize_heads(projection, vectors, is_linearized), table)
        return vectors.transpose(-3, -2).repeat_interleave(self.head_count // vectors.shape[-2], -3)

    def _project(self, projection: str, normed: Tensor) -> Tensor:
        return torch.einsum("...td,hkd->...thk", normed, self.weights[projection]) + self.biases[projection]

    @torch.no_grad()
    def _compute_rotary_table(self, positions: Tensor) -> Tensor:
        """Return the model's cosines and sines, [2, tokens, width]. The width is 0 if the model has none."""
        decoder, device = self.model.resolver.decoder, self.model.device
        for name, table in decoder.named_buffers():
            if name.endswith("embed_positions"):  # GPT-J stores the sines, then the cosines.
                return torch.stack(table.cpu()[positions.round().long()].chunk(2, -1)[::-1]).float()
        candidates = *self.module.children(), *decoder.children()
        if (rotary := next((child for child in candidates if "Rotary" in type(child).__name__), None)) is None:
            return torch.empty(2, len(positions), 0)
        takes_layer_type = "layer_type" in inspect.signature(rotary.forward).parameters
        layer_type = [self.config.layer_types[self.layer]] if takes_layer_type else []
        tables = rotary(torch.zeros(1, device=device), positions[None].to(device), *layer_type)
        tables = (tables.real, tables.imag) if isinstance(tables, Tensor) else tables
        return torch.stack([table[0] for table in tables]).cpu()

    def normalize_input(self, x: Tensor) -> Tensor:
        """Normalize the block input `x`, [..., d_model], without applying the norm's gain or shift."""
        return self.norm.normalize_input(x)

    def project_qkv(self, projection: str, normed: Tensor, positions: Tensor | None = None) -> Tensor:
        """Compute queries, keys or values, [..., heads, tokens, d_head].

        Args:
            projection: "q", "k" or "v".
            normed: The normalized block input, [..., tokens, d_model].
            positions: The positions for the rotary embedding, [tokens]. If None, no rotation is applied.
        """
        rotary, table = RotaryLayout(), torch.empty(0)
        if positions is not None:
            rotary, table = self.get_logit_parameters(1).rotary, self._compute_rotary_table(positions)
        return self._transform_heads(projection, self._project(projection, normed), rotary, table)

    def linearize_projection(self, projection: str, head: int, normed: Tensor, position: int) -> tuple[Tensor, Tensor]:
        """Linearize one head's query or key at `position` as weight·normed + bias. A query includes the scale.

        The scale of any query or key norm is frozen at its value for `normed`, [d_model].

        Returns:
            The weight, [d_head, d_model], and the bias, [d_head].
        """
        rotary, scales, _ = self.get_logit_parameters(position + 1)
        table = self._compute_rotary_table(torch.arange(len(scales)))[:, position, None]  # LongRoPE uses the length.
        weight, bias = self.weights[projection].permute(2, 0, 1), self.biases[projection][None]
        rows = torch.cat([weight, bias, self._project(projection, normed[None])])
        rows = self._transform_heads(projection, rows, rotary, table, is_linearized=True)[head]
        rows = rows * scales[position] if projection == "q" else rows
        return rows[:-2].T, rows[-2]

    def linearize_values(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Express the values for `x`, [tokens, d_model], as scale·(weight·normed + bias), freezing any value norm.

        Returns:
            The weight, [heads, d_head, d_model], the bias, [heads, d_head], and the scale, [heads, tokens].
        """
        weight, bias = self.weights["v"], self.biases["v"]
        scale = torch.ones(len(weight), len(x))
        if (norm := self._head_norms.get("v")) is not None:
            scale = norm.compute_scale(self._project("v", self.normalize_input(x)))[..., 0].T
            weight, bias = (norm.centre_input(weight.mT) * norm.gain).mT, norm.centre_input(bias) * norm.gain
        repeat_count = self.head_count // len(weight)
        weight, bias, scale = (part.repeat_interleave(repeat_count, 0) for part in (weight, bias, scale))
        return weight, bias, scale

    # Logits and patterns

    def compute_alibi_bias(self, token_count: int) -> Tensor:
        """Return the ALiBi bias of the logits, [heads, 1, keys]. It is 0 in models without ALiBi."""
        if not self.has_alibi:
            return torch.zeros(self.head_count, 1, token_count)
        build_alibi = sys.modules[type(self.module).__module__].build_alibi_tensor
        scale = 1 if self.config.model_type == "bloom" else self.d_head**-0.5
        return build_alibi(torch.ones(1, token_count), self.head_count, torch.float32) * scale

    def _fit_scales(
        self, projected: Sequence[Tensor], rotary: RotaryLayout, table: Tensor, logits: Tensor
    ) -> tuple[Tensor, float]:
        """Fit each query's scale to `logits` by least squares, over the tokens of `logits`.

        Returns:
            The scales, [queries], and the largest error relative to a head's largest logit.
        """
        length, is_attended = logits.shape[-1], logits.isfinite()
        queries, keys = (
            self._transform_heads(name, vectors[:, :length], rotary, table[:, :length])
            for name, vectors in zip("qk", projected)
        )
        products, alibi = queries @ keys.mT, self.compute_alibi_bias(length)
        uncapped = logits = logits.nan_to_num(neginf=0)
        weighted = products * is_attended
        if self.softcap:  # Saturated logits cannot be inverted, so they get a negligible weight.
            ratios = (logits / self.softcap).clamp(-1 + 1e-6, 1 - 1e-6)
            uncapped, weighted = self.softcap * ratios.atanh(), weighted * (1 - ratios.square()).square()
        scales = ((weighted * (uncapped - alibi)).sum((0, 1, 3)) / (weighted * products).sum((0, 1, 3))).nan_to_num()
        errors = (apply_softcap(products * scales[:, None] + alibi, self.softcap) - logits) * is_attended
        magnitudes = logits.abs().amax((0, 2, 3)).clamp(min=MIN_LOGIT_MAGNITUDE)
        return scales, float((errors.abs().amax((0, 2, 3)) / magnitudes).max())

    def fit_logits(self, x: Tensor, logits: Tensor) -> float:
        """Set `logit_parameters` to those that reproduce the model's `logits`. Return the relative error.

        Args:
            x: The block's input, [sequences, tokens, d_model].
            logits: From `record_attention`, [sequences, heads, queries, keys].

        Raises:
            UserError: If the error exceeds TOLERANCE.
        """
        with wrap_layout_errors(self.description):
            table = self._compute_rotary_table(torch.arange(x.shape[1]))
            layouts = [RotaryLayout()] + [
                RotaryLayout(angles, is_interleaved, precedes_norm)
                for angles, is_interleaved, precedes_norm in product(ANGLE_COLUMNS, (False, True), (False, True))
                if 0 < 2 * ANGLE_COLUMNS[angles](table).shape[-1] <= self.d_head
                and (self._head_norms or not precedes_norm)
            ]
            fit_scales = partial(self._fit_scales, [self._project(name, self.normalize_input(x)) for name in "qk"])
            search_logits = logits[..., :SEARCH_TOKENS, :SEARCH_TOKENS]
            rotary = min(layouts, key=lambda layout: fit_scales(layout, table, search_logits)[1])
            scales, error = fit_scales(rotary, table, logits)
        require_close(error, TOLERANCE, f"the attention logits of {self.description} on {x.shape[1]:,} tokens")
        mask = logits[0, 0].isfinite()
        if not (logits.isfinite() == mask).all():
            raise UserError(f"the mask of {self.description} differs between heads or texts, expected one mask")
        self.logit_parameters = LogitParameters(rotary, scales, mask)
        return error

    def get_logit_parameters(self, token_count: int) -> LogitParameters:
        """Return parameters that hold for `token_count` tokens. They are verified once for each greater length."""
        if self.logit_parameters is None or len(self.logit_parameters.scales) < token_count:
            probe = self.model.probe_ids[0].tolist()
            verify_decomposition([self], [probe[index % len(probe)] for index in range(max(token_count, len(probe)))])
        assert self.logit_parameters is not None
        return self.logit_parameters

    def compute_logits(self, x: Tensor, rotate: bool = True) -> Tensor:
        """Compute the unmasked logits, [..., heads, queries, keys], from `x`, [..., tokens, d_model].

        If `rotate` is false, every token is at position 0.
        """
        length, normed = x.shape[-2] if rotate else 1, self.normalize_input(x)
        scales = self.get_logit_parameters(length).scales[:length, None]
        queries, keys = (self.project_qkv(name, normed, torch.arange(length)) for name in "qk")
        return apply_softcap(queries @ keys.mT * scales + self.compute_alibi_bias(length), self.softcap)

    def build_causal_mask(self, token_count: int) -> Tensor:
        """Return the model's mask, [queries, keys], including any sliding window or chunks. True means attended."""
        return self.get_logit_parameters(token_count).mask[:token_count, :token_count]

    def remove_sink_column(self, recorded: Tensor) -> Tensor:
        """Return the logits of the keys, [..., heads, queries, keys], from those of `AttentionLogitRecorder`.

        A model with learned sinks appends them and subtracts each row's maximum, which their column then determines.
        """
        if self.sinks is None:
            return recorded
        return recorded[..., :-1] - recorded[..., -1:] + self.sinks.detach().cpu()[:, None, None]

    def apply_softmax(self, logits: Tensor) -> Tensor:
        """Apply a softmax over keys to masked `logits`, [..., heads, queries, keys]. A learned sink takes its share."""
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.detach().to(logits)[:, None, None].expand_as(logits[..., :1])
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]

    def compute_pattern(self, x: Tensor) -> Tensor:
        """Compute the attention pattern, [..., heads, queries, keys], from `x`, [..., tokens, d_model]."""
        return self.apply_softmax(self.compute_logits(x).masked_fill(~self.build_causal_mask(x.shape[-2]), -torch.inf))

    # Outputs

    def mix_values(self, x: Tensor, pattern: Tensor) -> Tensor:
        """Compute the pattern-weighted values, [..., tokens, heads·d_head]: the activations at `mixed_site`."""
        mixed = pattern @ self.project_qkv("v", self.normalize_input(x))
        return rearrange(mixed, "... head tokens k -> ... tokens (head k)")

    def select_head(self, mixed: Tensor, head: int) -> Tensor:
        """Return a view, [..., d_head], of one head's slice of `mixed`, [..., heads·d_head]."""
        return mixed.unflatten(-1, (self.head_count, -1))[..., head, :]

    def compute_output_scale(self, mixed: Tensor) -> Tensor:
        """Return the scale, [..., 1], of the norm that follows attention, or 1 if the model has no such norm."""
        if self.post_norm.eps is None:
            return torch.ones_like(mixed[..., :1])
        return self.post_norm.compute_scale(mixed @ self._output_affine[:, :-1].T + self._output_affine[:, -1])

    def compute_output_bias(self, mixed: Tensor) -> Tensor:
        """Return the part of the attention output that belongs to no head, [..., tokens, d_model]."""
        return self.b_o * self.compute_output_scale(mixed) + self.post_norm.shift * self.model.resolver.branch_scale

    def compute_head_output(self, mixed: Tensor, head: int) -> Tensor:
        """Return the contribution of `head` to the residual stream, [..., tokens, d_model]."""
        return self.select_head(mixed, head) @ self.w_o[head] * self.compute_output_scale(mixed)


def record_attention(
    blocks: Sequence[AttentionDecomposition],
    sequences: list[list[int]],
    sites: Sequence[HookPoint],
    logits_at: Tensor | None = None,
) -> tuple[ForwardOutput, list[Tensor]]:
    """Call `run_with_cache` in float32, and record the attention logits of `blocks`.

    `sequences` must have equal lengths, and the pass must reach all of `blocks`.

    Returns:
        The forward pass's output, and each block's masked logits, [sequences, heads, queries, keys], on the CPU.
    """
    model, recorder, length = blocks[0].model, AttentionLogitRecorder(), len(sequences[0])
    recorded: dict[AttentionDecomposition, Tensor] = {}

    def discard_logits(value: Tensor) -> Tensor:
        recorder.logits.clear()
        return value

    def save_logits(block: AttentionDecomposition, value: Tensor) -> Tensor:
        shape = len(sequences), block.head_count, length, length + (block.sinks is not None)
        if [logits.shape for logits in recorder.logits] != [shape]:
            raise UserError(
                f"{block.description} does not compute one softmax over the keys of each head, as recurrent and linear "
                f"attention do not. Expected ordinary attention, with attn_implementation 'sdpa' or 'eager'; it is "
                f"{block.config._attn_implementation!r}"
            )
        logits = block.remove_sink_column(recorder.logits.pop())
        if (logits.amax((0, 1)) > -torch.inf).triu(1).any():
            raise UserError(f"{block.description} attends to later tokens, expected causal attention")
        recorded[block] = logits
        return value

    with model.use_float32(), create_exact_matmul_mode(model.device), ExitStack() as contexts:
        for module in model.blocks:
            contexts.enter_context(register_edit_hook(module, True, discard_logits))
        for block in blocks:
            contexts.enter_context(register_edit_hook(block.module, False, partial(save_logits, block)))
        forward = model.run_with_cache(sequences, sites, logits_at, recorder)
    return forward, [recorded.pop(block) for block in blocks]


def verify_decomposition(blocks: Sequence[AttentionDecomposition], ids: list[int]) -> dict[str, float]:
    """Return the maximum relative errors of the decomposition against the model's logits and outputs on `ids`.

    The reversed `ids` are also checked, so a scale or mask that depends on the text is rejected. Outputs are compared
    under the model's attention pattern.

    Raises:
        UserError: The model's logits cannot be recorded, or an error exceeds TOLERANCE.
    """
    sites = [site for block in blocks for site in (block.input_site, block.output_site)]
    forward, recorded = record_attention(blocks, [ids, ids[::-1]], sites)
    logit_errors, output_errors = [], []
    for block, logits in zip(blocks, recorded):
        x = forward.acts[block.input_site].cpu()
        logit_errors.append(block.fit_logits(x, logits))
        with wrap_layout_errors(block.description):
            mixed = block.mix_values(x, block.apply_softmax(logits))
            head_sum = mixed @ block.w_o.flatten(0, 1) * block.compute_output_scale(mixed)
            summed = block.compute_output_bias(mixed) + head_sum
        output_errors.append(compute_relative_error(summed, forward.acts[block.output_site]))
        require_close(output_errors[-1], TOLERANCE, f"the output of {block.description}")
    return {"logits": max(logit_errors), "outputs": max(output_errors)}
