"""Resolves hook points to modules. A block layout is used only if its branches sum to the block's output."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, make_unknown_name_error
from .architectures import ARCHITECTURES, OUTPUT_PROJECTION_NAMES, Architecture
from .hooks import EditFunction, StopForward, disable_compilation, register_edit_hook, suspend_hooks
from .norms import AffineNorm
from .sites import NAMED_HOOKS, HookPoint
from .weights import count_weights, get_input_device

_MLP_NORMS = "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2"


MIN_TOLERANCE = 1e-5  # Relative to the summed norms of the terms. 16-bit dtypes use their larger epsilon.

BlockActivations = dict[tuple[str, bool], Tensor]  # (module path, is_input) -> [tokens, width]


def unwrap_model(module: Any) -> Any:
    """Return the Hugging Face model inside a torch.compile, PEFT or other wrapper."""
    from transformers import PreTrainedModel

    for submodule in module.modules() if isinstance(module, nn.Module) else ():
        if isinstance(submodule, PreTrainedModel) and submodule.get_output_embeddings() is not None:
            return submodule
    raise UserError(f"{type(module).__name__} is not a Hugging Face causal language model, and does not contain one")


class HookPointResolver:
    """The transformer blocks of a model and their hook points.

    Until `detect_layouts` has run, only block inputs, block outputs and module paths can be resolved.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        root = module.get_decoder()  # ModernBERT gives that name to its unembedding.
        parents = {
            child: parent
            for parent in (module if root is module.get_output_embeddings() else root).modules()
            for child in parent.children()
            if isinstance(child, nn.ModuleList)
        }
        if not parents:
            raise UserError(f"{type(module).__name__} has no list of transformer blocks; expected an nn.ModuleList")
        self.blocks: nn.ModuleList = max(parents, key=count_weights)
        self.decoder: nn.Module = parents[self.blocks]  # Calls the blocks, whichever outer model was called.
        self.config = module.config.get_text_config()
        self.branch_scale: float = getattr(self.config, "residual_multiplier", 1.0)  # Set by Granite.
        self.architectures: list[Architecture | None] = []  # One per block; None if no layout matches.

    @torch.no_grad()
    def detect_layouts(self, ids: Tensor) -> list[Tensor]:
        """Detect each block's layout from one forward pass over `ids`, [1, tokens].

        Returns:
            The output of each block, [tokens, d_model], in float32.
        """
        captured: list[BlockActivations] = [{} for _ in self.blocks]

        def record_activation(layer: int, key: tuple[str, bool], value: Tensor) -> Tensor:
            if key == ("", False) and key in captured[layer]:
                raise UserError(f"{type(self.module).__name__} runs block {layer} several times in one pass")
            if isinstance(value, Tensor):
                captured[layer][key] = value.to(ids.device, copy=True).reshape(-1, value.shape[-1])
            return value

        def stop_forward(stream: Tensor) -> Tensor:
            raise StopForward

        paths = {"", *(path for layout in ARCHITECTURES for path in layout.paths)}
        with suspend_hooks(self.module), disable_compilation(), ExitStack() as hooks, suppress(StopForward):
            for layer, block in enumerate(self.blocks):
                for path, submodule in block.named_modules():
                    for is_input in (True, False) if path in paths else ():
                        record = partial(record_activation, layer, (path, is_input))
                        hooks.enter_context(register_edit_hook(submodule, is_input, record))
            hooks.enter_context(register_edit_hook(self.module.get_output_embeddings(), True, stop_forward))
            self.module(input_ids=ids, use_cache=False)
        outputs = [values.get(("", False)) for values in captured]
        if any(output is None or len(output) != ids.shape[1] for output in outputs):
            raise UserError(f"the blocks of {type(self.module).__name__} do not all output one vector per token")
        self.architectures = [
            next((layout for layout in ARCHITECTURES if self._matches_layout(layout, block, values)), None)
            for block, values in zip(self.blocks, captured)
        ]
        return [values["", False].float() for values in captured]

    def _matches_layout(self, layout: Architecture, block: nn.Module, captured: BlockActivations) -> bool:
        if not all((path, False) in captured for path in layout.paths):
            return False
        resid_pre, resid = captured["", True], captured["", False]
        attention = self.branch_scale * captured[layout.attention_output_path, False]
        mlp = self.branch_scale * captured[layout.mlp_out, False]
        if not resid_pre.shape == attention.shape == mlp.shape == resid.shape:
            return False
        resid_mid = resid_pre if layout.parallel else resid_pre + attention
        normed = block.get_submodule(layout.mlp_norm).forward(resid_mid) if layout.mlp_norm else resid_mid
        terms = [resid_pre, attention, mlp, *([captured[layout.extra_out, False]] if layout.extra_out else [])]
        scaled_terms = [term * getattr(block, "layer_scalar", 1) for term in terms]
        return _is_sum_close(scaled_terms, resid) and _is_sum_close([normed], captured[layout.mlp, True])

    def get_architecture(self, layer: int) -> Architecture:
        """Return the layout of block `layer`. Raise UserError if no layout matched it."""
        if (layout := self.architectures[layer]) is None:
            raise UserError(
                f"block {layer} of {type(self.module).__name__} has an unknown layout: the branches of no supported "
                "layout sum to its output. Use the hook points resid and resid_pre, or module paths"
            )
        return layout

    @property
    def has_learned_positions(self) -> bool:
        return sum(isinstance(submodule, nn.Embedding) for submodule in self.decoder.children()) > 1

    def get_attention_projection(self, layer: int) -> nn.Module:
        """Return the attention output projection, whose input is the concatenated head outputs."""
        attention = self.blocks[layer].get_submodule(self.get_architecture(layer).attention)
        for path, submodule in attention.named_modules():
            if path.rpartition(".")[2] in OUTPUT_PROJECTION_NAMES:
                return submodule
        raise UserError(
            f"attention has an unknown layout: {type(attention).__name__} has none of {OUTPUT_PROJECTION_NAMES}"
        )

    def run_mlp(self, layer: int, mlp_in: Tensor) -> Tensor:
        """Return the MLP output for `mlp_in`, [tokens, d_model], before any norm or scale that the block applies."""
        block: Any = self.blocks[layer]
        layout = self.get_architecture(layer)
        if layout.mlp == "fc1":  # OPT has no separate MLP module.
            return block.fc2(block.activation_fn(block.fc1(mlp_in)))
        mlp = block.get_submodule(layout.mlp)
        adds_residual = layout.mlp_out.startswith(f"{layout.mlp}.")  # True for BLOOM.
        output = mlp(mlp_in[None], torch.zeros_like(mlp_in)) if adds_residual else mlp(mlp_in[None])
        return (output[0] if isinstance(output, tuple) else output).reshape(mlp_in.shape)

    def get_norm(self, layer: int, path: str | None) -> AffineNorm:
        """Return the norm at `path` in block `layer`. `path` comes from its `Architecture`; None means no norm."""
        template = torch.zeros(self.config.hidden_size, dtype=self.module.dtype, device=get_input_device(self.module))
        return AffineNorm.from_module(self.blocks[layer].get_submodule(path) if path else None, template)

    def validate_site(self, site: HookPoint) -> None:
        """Raise UserError if the layer of `site` is out of range, or its module path does not exist."""
        if not 0 <= site.layer < len(self.blocks):
            raise UserError(f"layer {site.layer} is out of range: this model's blocks are 0 to {len(self.blocks) - 1}")
        if site.hook not in NAMED_HOOKS:
            self.get_module(site)

    def get_module(self, site: HookPoint) -> nn.Module:
        path = site.hook.removesuffix(":input").replace("{layer}", str(site.layer))
        try:
            return self.module.get_submodule(path)
        except AttributeError:
            choices = [*dict(self.module.named_modules()), *NAMED_HOOKS]
            raise make_unknown_name_error("hook point", path, choices) from None

    def get_module_path(self, submodule: nn.Module) -> str:
        return next(path for path, candidate in self.module.named_modules() if candidate is submodule)

    @contextmanager
    def attach_edit(self, site: HookPoint, edit: EditFunction, first: bool = False) -> Iterator[None]:
        """Within this context, replace the activations at `site` with the result of `edit`.

        If `first` is true, `edit` runs before the hooks that are already registered.
        """
        self.validate_site(site)
        with ExitStack() as hooks:
            for module, is_input, hook, prepend in self._build_hooks(site, edit, first):
                hooks.enter_context(register_edit_hook(module, is_input, hook, prepend))
            yield

    def _build_hooks(
        self, site: HookPoint, edit: EditFunction, first: bool
    ) -> list[tuple[nn.Module, bool, EditFunction, bool]]:
        """Return the arguments of `register_edit_hook` for each hook that `site` requires."""
        block = self.blocks[site.layer]
        if site.hook not in NAMED_HOOKS:
            return [(self.get_module(site), site.hook.endswith(":input"), edit, first)]
        if site.hook in ("resid", "resid_pre"):
            return [(block, site.hook == "resid_pre", edit, first)]
        layout = self.get_architecture(site.layer)
        if site.hook == "resid_mid" and layout.parallel:
            return [(block, True, edit, first)]
        if site.hook == "attn_heads":
            return [(self.get_attention_projection(site.layer), True, edit, first)]
        if site.hook == "mlp_normed":
            if not layout.mlp_norm:
                raise UserError(f"{type(self.module).__name__} has no norm before its MLPs; use mlp_in")
            pre_gain = _PreGainEdit(edit, self.get_norm(site.layer, layout.mlp_norm))
            mlp_edit = _BranchEdit(pre_gain, 1.0, False)
            return [
                (block, True, mlp_edit.save_input, False),
                (block.get_submodule(layout.mlp_norm), True, pre_gain.save_input, False),
                (block.get_submodule(layout.mlp), True, mlp_edit, first),
            ]
        branch = _BranchEdit(edit, 1.0 if site.hook == "mlp_in" else self.branch_scale, site.hook == "resid_mid")
        path = {"mlp_in": layout.mlp, "mlp_out": layout.mlp_out}.get(site.hook, layout.attention_output_path)
        submodule = block.get_submodule(path)
        return [(block, True, branch.save_input, False), (submodule, site.hook == "mlp_in", branch, first)]


class _BranchEdit:
    """Applies an edit to a submodule's tensor, converted to the hook point's representation.

    The tensor is reshaped to [sequences, tokens, width], multiplied by the block's branch `scale` and, if
    `adds_residual` is true, added to the block's input. resid_mid is edited through the attention output, because an
    edit at the MLP's norm would not reach the skip connection.
    """

    def __init__(self, edit: EditFunction, scale: float, adds_residual: bool) -> None:
        self.edit, self.scale, self.adds_residual = edit, scale, adds_residual

    def save_input(self, stream: Tensor) -> Tensor:
        self.stream = stream
        return stream

    def __call__(self, activation: Tensor) -> Tensor:
        value = activation.view(*self.stream.shape[:-1], -1)  # OPT's MLP takes flattened tokens.
        if self.scale != 1:
            value = value * self.scale
        if self.adds_residual:
            value = self.stream.to(value.device) + value
        edited = self.edit(value)
        if edited is value:
            return activation
        if self.scale == 1 and not self.adds_residual:
            return edited.reshape(activation.shape)
        return activation + (edited - value).reshape(activation.shape) / self.scale


class _PreGainEdit:
    """Applies an edit to the MLP's input as it is before the gain and shift of its norm."""

    def __init__(self, edit: EditFunction, norm: AffineNorm) -> None:
        self.edit, self.norm = edit, norm

    def save_input(self, stream: Tensor) -> Tensor:
        self.stream = stream
        return stream

    def __call__(self, mlp_in: Tensor) -> Tensor:
        normed = self.norm.normalize_input(self.stream.float()).view(mlp_in.shape)
        if (edited := self.edit(normed)) is normed:
            return mlp_in
        return mlp_in + ((edited - normed) * self.norm.gain.to(normed.device)).to(mlp_in)


def _is_sum_close(terms: Sequence[Tensor], total: Tensor) -> bool:
    """Return whether `terms` sum to `total` at every token, within the rounding error of the dtype."""
    tolerance = max(MIN_TOLERANCE, torch.finfo(total.dtype).eps)
    if any(term.shape != total.shape for term in terms):
        return False
    stacked = torch.stack([*(term.to(total.device) for term in terms), -total]).double()
    return bool((stacked.sum(0).norm(dim=-1) <= tolerance * stacked.norm(dim=-1).sum(0)).all())


def migrate_format_1_site(resolver: HookPointResolver, site: HookPoint) -> HookPoint:
    """Return the hook point that a format 1 dictionary was trained on: `site` itself, or a module path."""
    resolver.validate_site(site)
    children: dict[str, nn.Module] = dict(resolver.blocks[site.layer].named_children())
    if site.hook not in ("resid_mid", "mlp_in", "mlp_out") or "mlp" not in children:
        return site
    layout = resolver.architectures[site.layer]
    if site.hook == "mlp_in":
        legacy_name, is_unchanged = "mlp", layout is not None
    elif site.hook == "mlp_out":
        legacy_name = "post_feedforward_layernorm" if "post_feedforward_layernorm" in children else "mlp"
        is_unchanged = layout is not None and layout.mlp_out == legacy_name and resolver.branch_scale == 1
    else:
        legacy_name = next((name for name in _MLP_NORMS if name in children), "mlp")
        is_unchanged = layout is not None and layout.mlp_norm == legacy_name
    if is_unchanged:
        return site
    path = resolver.get_module_path(children[legacy_name])
    return site._replace(hook=path if site.hook == "mlp_out" else f"{path}:input")
