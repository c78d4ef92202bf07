"""Train sparse crosscoders and transcoders on language models, and study their features."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UserError, require_posix

if TYPE_CHECKING:
    from .activation_iterator import ActivationIterator
    from .api.features import Features
    from .attribution.circuit import merge_graphs
    from .attribution.graph_data import load_graph
    from .attribution.group_effects import ablate_group, patch_group
    from .config.schema import Config
    from .dictionary.loading import load
    from .dictionary.module import Dictionary
    from .features.ids import Feature
    from .graph_viewer.command import write_graph_page
    from .model.language_model import LanguageModel
    from .training.config_resolution import load_config
    from .training.run import train

__version__ = "0.4.0"
__all__ = [
    "ActivationIterator",
    "Config",
    "Dictionary",
    "Feature",
    "Features",
    "LanguageModel",
    "UserError",
    "ablate_group",
    "load",
    "load_config",
    "load_graph",
    "merge_graphs",
    "patch_group",
    "train",
    "write_graph_page",
]

# Imported on first use, so that `--help` does not wait for torch.
_MODULES = {
    "ActivationIterator": "activation_iterator",
    "Config": "config.schema",
    "Dictionary": "dictionary.module",
    "Feature": "features.ids",
    "Features": "api.features",
    "LanguageModel": "model.language_model",
    "ablate_group": "attribution.group_effects",
    "load": "dictionary.loading",
    "load_config": "training.config_resolution",
    "load_graph": "attribution.graph_data",
    "merge_graphs": "attribution.circuit",
    "patch_group": "attribution.group_effects",
    "train": "training.run",
    "write_graph_page": "graph_viewer.command",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dictlearn' has no attribute {name!r}")
    require_posix()
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
