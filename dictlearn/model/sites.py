"""Hook point identifiers."""

from typing import NamedTuple

from ..errors import UserError

MODEL_NAMES = "first", "second"  # of a comparison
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


def parse_model_name(name: str) -> int:
    """Return the `HookPoint.model` of one of `MODEL_NAMES`."""
    if name not in MODEL_NAMES:
        raise UserError(f'model is {name!r}; expected "first", for model.name, or "second", for model.compare')
    return MODEL_NAMES.index(name)
