"""Writing a run directory: the settings at the start of training, and the results at the end."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..config.parser import flatten_settings, parse_config, to_yaml
from ..config.schema import Config
from ..dictionary.serialization import open_weights, read_spec, write_weights
from ..dictionary.spec import DictionarySpec
from ..distributed import DistributedContext
from ..errors import CorruptFileError, UserError
from ..progress import ProgressBar
from ..storage.files import commit_atomically, get_temporary_path, write_json, write_text
from ..storage.outputs import lock_directory
from ..storage.run_directory import RunDirectory, find_unused_path
from ..storage.run_manifest import RunManifest
from ..storage.shards import ShardContents
from .config_resolution import load_config
from .curves import write_curves
from .migrations import add_new_settings, upgrade_manifest
from .resharding import complete_exchanges

logger = logging.getLogger(__name__)


def commit_collectively(path: Path, ranks: DistributedContext, write: Callable[[], object]) -> None:
    """Call `write` on every rank to fill the temporary path of `path`, then rename it to `path` atomically."""
    try:
        with ranks.synchronize_errors():
            write()
        with ranks.synchronize_errors():
            if ranks.is_main_process:
                commit_atomically(path)
    except OSError:
        shutil.rmtree(get_temporary_path(path), ignore_errors=True)  # Frees space if the disk is full.
        raise


class RunWriter(RunDirectory):
    manifest: RunManifest

    def __init__(self, path: Path, ranks: DistributedContext) -> None:
        super().__init__(path)
        self.ranks = ranks

    @contextmanager
    def acquire_lock(self, config: Config) -> Iterator[Config]:
        """Lock the directory, and yield `config` with the settings that an existing run there has resolved."""
        with ExitStack() as stack:
            manifest = None
            with self.ranks.synchronize_errors():
                if self.ranks.is_main_process:
                    stack.enter_context(lock_directory(self.path))
                    manifest = self._read_manifest(flatten_settings(config))
                    self.remove_partial_outputs()
            self.manifest = self.ranks.broadcast_object(manifest)
            yield parse_config(config, self.manifest.settings)

    def _read_manifest(self, requested: dict[str, Any]) -> RunManifest:
        outputs = self.metrics_file, self.summary_file, self.checkpoints, self.dictionaries
        if self.manifest_file.exists():
            manifest = add_new_settings(RunManifest.read(self.manifest_file))
        elif self.has_started:
            manifest = add_new_settings(upgrade_manifest(self.config_file, self.dictionaries.exists()))
        elif existing := next(filter(Path.exists, outputs), None):
            raise UserError(f"{existing} exists and is not part of a run; choose another --out")
        else:  # The user may keep the run's config in the run directory.
            settings = flatten_settings(load_config(self.config_file)) if self.config_file.exists() else requested
            manifest = RunManifest(settings, settings)
        manifest = manifest.continue_with(requested, self.path)
        manifest.finished = manifest.finished and self._has_intact_results()
        return manifest

    def _has_intact_results(self) -> bool:
        """Return False if the final files are missing, or are corrupt and can be rewritten from the checkpoint."""
        try:
            self.read_summary()
            for directory in self.list_finished_dictionaries().values():
                open_weights(directory, read_spec(directory)).verify_checksums()
        except CorruptFileError as error:
            if not self.find_latest_checkpoint():
                raise
            logger.warning("%s. The results are restored from the checkpoint.", error)
            return False
        return self.dictionaries.exists() and self.summary_file.exists()

    def write_settings(self, config: Config) -> None:
        """Save the resolved `config`. An existing config.yaml is kept unless train.tokens or data.source differs."""
        self.manifest.settings = flatten_settings(config)
        with self.ranks.synchronize_errors():
            if self.ranks.is_main_process:
                self.manifest.write(self.manifest_file)
                saved = load_config(self.config_file) if self.config_file.exists() else None
                if not saved or (saved.train.tokens, saved.data.source) != (config.train.tokens, config.data.source):
                    write_text(self.config_file, to_yaml(config))
        if self.ranks.all_reduce_any(not self.path.is_dir() or self.config_file not in self.path.iterdir()):
            raise UserError(f"some ranks cannot read {self.path}; --out must be on a file system that all nodes share")

    def write_results(
        self, dictionaries: dict[str, tuple[DictionarySpec, ShardContents]], summary: dict[str, Any], history: Any
    ) -> None:
        """Save the dictionaries, the summary and the curves, and mark the run as finished.

        Earlier dictionaries are kept as dictionaries-1, dictionaries-2 and so on.
        """
        staging = get_temporary_path(self.dictionaries)

        def write_dictionaries() -> None:
            with complete_exchanges([contents for _, contents in dictionaries.values()]):
                staging.mkdir(exist_ok=True)
                for name, (spec, contents) in ProgressBar("Saving", dictionaries.items(), unit="dictionary"):
                    write_weights(staging / name, spec, contents)
            if self.ranks.is_main_process and self.dictionaries.exists():
                self.dictionaries.rename(find_unused_path(self.dictionaries))

        commit_collectively(self.dictionaries, self.ranks, write_dictionaries)
        self.manifest.history, self.manifest.finished = history, True
        with self.ranks.synchronize_errors():
            if self.ranks.is_main_process:
                write_json(self.summary_file, summary)
                self.manifest.write(self.manifest_file)
                if find_spec("plotly"):  # Training also runs from a clone without the package's dependencies.
                    models = next((spec.models for spec, _ in dictionaries.values()), ())
                    model_name = " and ".join(model.name for model in models) or self.manifest.settings["model.name"]
                    write_curves(self.metrics_file, summary, self.manifest.settings, model_name, self.curves_file)
