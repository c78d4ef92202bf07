"""Analyses of line breaking, after "When Models Manipulate Manifolds" (Gurnee et al., 2025).

The commands are `python -m analysis.feature_families`, `.geometry`, `.mechanisms`, `.chains`, `.sensitivity` and
`.discovery`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .grouping.study import find_manifolds
    from .studies import find_families, measure_geometry

__all__ = ["find_families", "find_manifolds", "measure_geometry"]


def __getattr__(name: str) -> Any:
    """Import `name` on first access, so that `--help` does not import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'analysis' has no attribute {name!r}")
    module = ".grouping.study" if name == "find_manifolds" else ".studies"
    return getattr(import_module(module, __name__), name)
