"""Hook point identifiers."""

from typing import NamedTuple

STREAM_HOOKS = "resid", "resid_pre", "resid_mid"
NAMED_HOOKS = *STREAM_HOOKS, "attn_heads", "attn_out", "mlp_normed", "mlp_in", "mlp_out"


class HookPoint(NamedTuple):
    """A hook point. `hook` is one of NAMED_HOOKS, or a module path with optional {layer} and :input."""

    layer: int
    hook: str = "resid"
    model: int = 0  # 1 for the second model of a comparison.

    @property
    def is_stream(self) -> bool:
        """Whether this hook point is on the residual stream, where skip connections propagate an edit."""
        return self.hook in STREAM_HOOKS

    def __str__(self) -> str:
        return f"{self.hook}@{self.layer}" + " (second model)" * self.model
