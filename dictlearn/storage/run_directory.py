"""The layout of a run directory, and the paths of the result files that describe a dictionary."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CorruptFileError, UserError
from .files import get_temporary_path, read_json
from .fingerprints import get_legacy_fingerprint, is_same_dictionary
from .outputs import lock_file

logger = logging.getLogger(__name__)

SPEC_NAME = "config.json"  # marks a directory as a dictionary
FAMILIES_NAME = "families"


def find_unused_path(path: Path) -> Path:
    """Return the first of STEM-1.SUFFIX, STEM-2.SUFFIX and so on that does not exist."""
    candidates = (path.with_stem(f"{path.stem}-{index}") for index in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def _list_dictionaries(parent: Path) -> dict[str, Path]:
    return {spec_file.parent.name: spec_file.parent for spec_file in parent.glob(f"*/{SPEC_NAME}")}


class RunDirectory:
    """The paths of one training run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file, self.manifest_file = path / "config.yaml", path / "run.json"
        self.metrics_file, self.summary_file = path / "metrics.jsonl", path / "summary.json"
        self.curves_file = path / "training.html"
        self.checkpoints, self.dictionaries = path / "checkpoints", path / "dictionaries"

    @classmethod
    def find_containing(cls, dictionary_directory: Path) -> RunDirectory | None:
        """Return the run that contains a finished or checkpointed dictionary, or None."""
        return next((run for run in map(cls, dictionary_directory.resolve().parents[1:3]) if run.has_started), None)

    @property
    def has_started(self) -> bool:
        return self.config_file.exists() and (self.manifest_file.exists() or self.metrics_file.exists())

    def get_checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}"

    def list_checkpoints(self) -> list[Path]:
        """Return the complete checkpoints, oldest first."""
        return sorted(self.checkpoints.glob("step-*"))

    def find_latest_checkpoint(self) -> Path | None:
        return max(self.list_checkpoints(), default=None)

    def remove_partial_outputs(self) -> None:
        """Delete the temporary outputs of a killed process. The caller must hold the directory's lock."""
        for path in [*self.checkpoints.glob(".step-*.partial"), get_temporary_path(self.dictionaries)]:
            shutil.rmtree(path, ignore_errors=True)

    def read_summary(self) -> dict[str, Any]:
        """Return the held-out metrics by dictionary name; empty if the run has never finished."""
        return read_json(self.summary_file) if self.summary_file.exists() else {}

    def raise_if_diverged(self, summary: Mapping[str, Any]) -> None:
        for name, metrics in summary.items():
            if "ruined" in metrics:
                raise UserError(
                    f"{name} diverged and is marked as ruined: {metrics['ruined']}. Its weights are in "
                    f"{self.checkpoints} and were not saved to dictionaries/. Lower train.learning_rate, or check the "
                    "input activations"
                )

    def list_finished_dictionaries(self) -> dict[str, Path]:
        return _list_dictionaries(self.dictionaries)

    def list_dictionaries(self) -> dict[str, Path]:
        """Return paths by name: the finished dictionaries, else the latest checkpoint's, else those in `path`."""
        if finished := self.list_finished_dictionaries():
            return finished
        if checkpoint := self.find_latest_checkpoint():
            self.raise_if_diverged(self.read_summary())
            logger.warning("%s has not finished; using its checkpoint %s", self.path, checkpoint.name)
        return _list_dictionaries(checkpoint or self.path)


class ResultFile(NamedTuple):
    """A file that describes one set of weights, such as its labels.

    It is NAME.SUFFIX for the current weights, and NAME.FINGERPRINT.SUFFIX for earlier weights with the same name.
    """

    default_path: Path
    fingerprint: str  # of the weights
    is_current: bool  # False for a checkpoint, and for a dictionary saved before its run was extended
    read_fingerprint: Callable[[Path], str]  # returns the fingerprint stored in a result file

    @classmethod
    def locate(
        cls, dictionary_directory: Path, pattern: str, fingerprint: str, read_fingerprint: Callable[[Path], str]
    ) -> ResultFile:
        """Return the result file of a dictionary.

        `pattern`, such as "labels/{}.json", is relative to the run directory, or without a run to the dictionary's.
        """
        directory, run = dictionary_directory.resolve(), RunDirectory.find_containing(dictionary_directory)
        path = (run.path if run else dictionary_directory) / pattern.format(directory.name)
        return cls(path, fingerprint, not run or directory.parent == run.dictionaries, read_fingerprint)

    def _get_keyed_path(self, fingerprint: str) -> Path:
        return self.default_path.with_stem(f"{self.default_path.stem}.{fingerprint}")

    def _read_hash(self, path: Path) -> str | None:
        """Return the fingerprint stored at `path`, None if there is no file, or "damaged" if it is corrupt."""
        try:
            return self.read_fingerprint(path) if path.exists() else None
        except CorruptFileError:
            return "damaged"

    def _describes_weights(self, path: Path) -> bool:
        return is_same_dictionary(self._read_hash(path), self.fingerprint)

    @property
    def path(self) -> Path:
        keyed_path, legacy = self._get_keyed_path(self.fingerprint), get_legacy_fingerprint(self.fingerprint)
        if keyed_path.exists():
            return keyed_path
        if legacy and self._describes_weights(self._get_keyed_path(legacy)):
            return self._get_keyed_path(legacy)
        return self.default_path if self.is_current or self._describes_weights(self.default_path) else keyed_path

    def find_saved(self) -> Path | None:
        """Return the path of the saved result, if there is an undamaged one for these weights."""
        stored = self._read_hash(path := self.path)
        if stored == "damaged":
            logger.warning("%s is damaged, and is ignored.", path)
        return path if is_same_dictionary(stored, self.fingerprint) else None

    @contextmanager
    def open_for_writing(self) -> Iterator[Path]:
        """Lock and yield the output path. An existing file that is corrupt or for other weights is renamed first."""
        with lock_file(self.default_path):
            stored = self._read_hash(path := self.path)
            if stored is not None and not is_same_dictionary(stored, self.fingerprint):
                path.replace(self._get_keyed_path(stored))
            yield path


def list_family_files(dictionary_directory: Path) -> list[Path]:
    """Return the saved family searches that may include a dictionary, from its directory or run, oldest first."""
    run = RunDirectory.find_containing(dictionary_directory)
    parents = [dictionary_directory, dictionary_directory.resolve().parent, *([run.path] if run else [])]
    files = {path.resolve() for parent in parents for path in parent.glob(f"{FAMILIES_NAME}/famil*.json")}
    # A family's own file is never older than its entry in families.json, whatever a copy has done to the times.
    return sorted(files, key=lambda path: (path.name.startswith("family-"), path.stat().st_mtime))
