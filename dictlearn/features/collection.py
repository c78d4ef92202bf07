"""Load dictionaries together with the model that they were trained on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..dictionary.loading import find_device, find_dictionaries, get_training_corpora, load
from ..dictionary.module import Dictionary
from ..dictionary.serialization import read_spec
from ..errors import UserError
from ..model.hook_points import migrate_format_1_site
from ..model.language_model import LanguageModel
from ..model.sites import HookPoint
from ..text.provenance import TrainingCorpusInfo


class LoadOptions(NamedTuple):
    """The device, weight dtype and kernel back end with which dictionaries are loaded."""

    device: str | torch.device | None = None  # Default: that of a model in memory, or else the GPU if there is one.
    dtype: str | torch.dtype = "float32"
    backend: str = "auto"

    @classmethod
    def from_arguments(cls, arguments: Any) -> "LoadOptions":
        """Read --device, --dtype and --backend from parsed command-line arguments."""
        return cls(arguments.device, arguments.dtype, arguments.backend)


class DictionaryGroup(NamedTuple):
    """Dictionaries of one model, keyed by name."""

    dictionaries: dict[str, Dictionary]
    model: LanguageModel
    corpora: tuple[TrainingCorpusInfo, ...]  # All training corpora. The first dictionary's most recent one is last.
    directories: dict[str, Path]

    @property
    def first(self) -> Dictionary:
        return next(iter(self.dictionaries.values()))


def open_model(fingerprints: Sequence[Any], model: Any, options: LoadOptions, check: bool = True) -> LanguageModel:
    """Load `model`, by default the one that `fingerprints` names. If `check` is true, verify its fingerprint."""
    device = None if options.device is None else find_device(options.device)
    return LanguageModel.load_and_verify(fingerprints, model, device, check)


def open_dictionary(directory: Path, model: LanguageModel, options: LoadOptions) -> Dictionary:
    """Load the dictionary in `directory` lazily, by default onto the device of `model`."""
    return load(directory, options.device or model.device, options.dtype, lazy=True, backend=options.backend)


def bind_to_model(dictionary: Dictionary, model: LanguageModel) -> None:
    """Raise UserError unless `model` has the dictionary's hook points, with the same widths.

    The hook points of a format-1 dictionary are first migrated, in place, to those that it was trained on.
    """
    spec = dictionary.spec
    if spec.models and spec.models[0].is_format_1:

        def migrate(sites: Sequence[HookPoint]) -> tuple[HookPoint, ...]:
            return tuple(migrate_format_1_site(model.get_model(site.model).resolver, site) for site in sites)

        spec = dictionary.spec = dataclasses.replace(spec, reads=migrate(spec.reads), writes=migrate(spec.writes))
    acts = model.run_with_cache([[0, 0]], spec.sites).acts
    for verb, site, width in ("reads", spec.reads[0], spec.d_in), ("writes", spec.writes[0], spec.d_out):
        if acts[site].shape[-1] != width:
            raise UserError(f"the dictionary {verb} {width} dimensions; {model.name} has {acts[site].shape[-1]} there")


def open_collection(
    paths: str | Path | Sequence[str | Path], model: Any = None, options: LoadOptions | None = None
) -> DictionaryGroup:
    """Load every dictionary at `paths`, which may be run directories, and the model that they share."""
    options = options or LoadOptions()
    paths = [paths] if isinstance(paths, str | Path) else paths
    entries = [
        (f"{Path(path).name}/{name}" if len(paths) > 1 else name, directory)
        for path in paths
        for name, directory in find_dictionaries(path).items()
    ]
    sources = dict(entries)
    if len(sources) < len(entries):
        sources = {str(directory): directory for _, directory in entries}
    first_spec, *other_specs = (read_spec(directory) for directory in sources.values())
    language_model = open_model(first_spec.models, model, options)
    for spec in other_specs:
        LanguageModel.load_and_verify(spec.models, language_model)
    dictionaries = {name: open_dictionary(directory, language_model, options) for name, directory in sources.items()}
    for dictionary in dictionaries.values():
        bind_to_model(dictionary, language_model)
    corpora = [corpus for directory in reversed(sources.values()) for corpus in get_training_corpora(directory)]
    unique_corpora = tuple(corpus for index, corpus in enumerate(corpora) if corpus not in corpora[index + 1 :])
    return DictionaryGroup(dictionaries, language_model, unique_corpora, sources)
