"""Analyses of trained dictionaries and their models, after "When Models Manipulate Manifolds" (Gurnee et al., 2025).

`families`, `geometry`, `manifolds` and `heads` work for any variable. `line_breaking` has the built-in ones.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import find_families, find_heads, measure_geometry
    from .manifolds.study import find_manifolds

__all__ = ["find_families", "find_heads", "find_manifolds", "measure_geometry"]


def __getattr__(name: str) -> Any:
    """Import `name` on first access, so that `--help` does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'analysis' has no attribute {name!r}")
    return getattr(import_module(".manifolds.study" if name == "find_manifolds" else ".api", __name__), name)
