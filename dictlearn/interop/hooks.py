"""Translate other libraries' hook point names. The meaning of some names depends on the model architecture."""

import re
from functools import cached_property

from ..errors import UserError
from ..model import loading
from ..model.architectures import ARCHITECTURES
from ..model.hook_points import HookPointResolver
from ..model.sites import HookPoint

# TransformerLens names. Like mlp_in, mlp.hook_in is after the norm; hook_mlp_in is before it.
LENS_HOOKS = {
    "resid": "hook_resid_post",
    "resid_pre": "hook_resid_pre",
    "resid_mid": "hook_resid_mid",
    "attn_heads": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "mlp_normed": "ln2.hook_normalized",
    "mlp_in": "mlp.hook_in",
    "mlp_out": "hook_mlp_out",
}
HOOKS_BY_LENS_NAME = {lens_name: hook for hook, lens_name in LENS_HOOKS.items()} | {"hook_mlp_in": "resid_mid"}


def get_lens_hook_name(site: HookPoint) -> str:
    """Return the TransformerLens name of `site.hook`, without the block prefix."""
    if site.hook not in LENS_HOOKS:
        raise UserError(f"hook point {site.hook} has no TransformerLens name; expected one of {', '.join(LENS_HOOKS)}")
    return LENS_HOOKS[site.hook]


class HookNameTranslator:
    """Translates hook point names for one model. Only its config is fetched, and only when a name requires it."""

    def __init__(self, model: str) -> None:
        self.model = model

    @cached_property
    def resolver(self) -> HookPointResolver:
        return HookPointResolver(loading.create_meta_module(loading.load_architecture(self.model)))

    @property
    def ignores_mean(self) -> bool:
        """Whether the model's norms subtract each token's mean. TransformerLens centres only such models."""
        return not any("RMSNorm" in type(module).__name__ for module in self.resolver.blocks[0].modules())

    @property
    def embedding_hook(self) -> str:
        """The hook point of the token embeddings: resid_pre, or the embedding module if positions are learned."""
        if not self.resolver.has_learned_positions:
            return "resid_pre"
        return self.resolver.get_module_path(self.resolver.module.get_input_embeddings())

    def translate_module_path(self, path: str, is_input: bool = False) -> str:
        """Return the hook point of the module at `path` within a block. An empty `path` means the block itself."""
        if not path:
            return "resid_pre" if is_input else "resid"
        if path == "mlp" and is_input:
            return "mlp_in"
        children = dict(self.resolver.blocks[0].named_children())
        has_post_norm = any(row.mlp_post_norm in children for row in ARCHITECTURES)
        is_added_unchanged = not has_post_norm and self.resolver.branch_scale == 1
        if path == "mlp" and is_added_unchanged and self.resolver.config.model_type != "bloom":
            return "mlp_out"
        return f"{self.resolver.get_module_path(self.resolver.blocks)}.{{layer}}.{path}" + ":input" * is_input

    def translate_lens_name(self, name: str | None) -> str | None:
        """Return the hook point for the TransformerLens hook `name`, or None if the name is unknown."""
        suffix = re.sub(r"^blocks\.\d+\.", "", name or "")
        if suffix == "hook_embed":
            return self.embedding_hook
        return self.translate_module_path("mlp") if suffix == "mlp.hook_out" else HOOKS_BY_LENS_NAME.get(suffix)
