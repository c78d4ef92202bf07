"""Selection of the corpus files in a directory or a glob."""

import codecs
import glob
import logging
import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from . import readers

logger = logging.getLogger(__name__)

GENERATED_DIRECTORIES = "__pycache__", "node_modules", "site-packages", "__MACOSX"
ENVIRONMENT_MARKERS = "pyvenv.cfg", "conda-meta"
SNIFFED_BYTES = 1 << 20
MIN_SOURCE_FILES = 5  # Fewer are treated as a dataset's licence and scripts, unless they are most of its bytes.


class FileListing(NamedTuple):
    files: list[Path]
    verbatim: bool  # True for source code: each file is read unmodified, regardless of its suffix.
    ignored: Sequence[Path] = ()  # Excluded by a .gitignore.


def _walk_directory(directory: Path, skipped: Counter[str]) -> list[Path]:
    """List files recursively, and count in `skipped` the hidden, generated, environment and visited entries."""
    files, visited = [], set()
    for root, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(Path(root).resolve())
        for name in list(subdirectories):
            subdirectory = Path(root, name)
            is_environment = any((subdirectory / marker).exists() for marker in ENVIRONMENT_MARKERS)
            is_excluded = name.startswith(".") or name in GENERATED_DIRECTORIES or is_environment
            if is_excluded or subdirectory.resolve() in visited:
                subdirectories.remove(name)
                skipped[f"{name}/"] += 1
        files += [Path(root, name) for name in names if not name.startswith(".")]
        skipped["hidden"] += sum(name.startswith(".") for name in names)
    return files


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(SNIFFED_BYTES)
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(prefix)
    except UnicodeError:
        return False


def _sum_file_sizes(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


@cache
def _warn_once(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        logger.warning(message)


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in (+counts).most_common())


def _select_files(files: list[Path]) -> FileListing:
    """Select all text files if most are in no supported data format, as in a repository; else only the data files."""
    data_files = [file for file in files if readers.is_readable(file)]
    source_files = [file for file in files if not readers.is_readable(file) and _is_text(file)]
    has_many_sources = len(source_files) >= max(MIN_SOURCE_FILES, len(data_files))
    if has_many_sources or _sum_file_sizes(source_files) > _sum_file_sizes(data_files):
        return FileListing(sorted([*source_files, *filter(_is_text, data_files)], key=str), verbatim=True)
    # A dataset directory often contains a dataset card next to the data.
    return FileListing([file for file in data_files if file.name.lower() != "readme.md"] or data_files, verbatim=False)


def _apply_gitignore(path: Path, files: list[Path]) -> FileListing:
    """Exclude the files that git ignores, unless they are a dataset that is ignored entirely."""
    base = Path(*takewhile(lambda part: path.is_dir() or not glob.has_magic(part), path.parts))
    rules, resolved_base = IgnoreRules(base), base.resolve()
    ignored = {file for file in files if rules.is_ignored(resolved_base / file.relative_to(base))}
    tracked = _select_files([file for file in files if file not in ignored])._replace(ignored=sorted(ignored))
    is_checkout = path.is_dir() and (path / ".git").exists()
    if not ignored or is_checkout or (tracked.verbatim and len(tracked.files) >= MIN_SOURCE_FILES):
        return tracked
    unfiltered = _select_files(files)
    return unfiltered if not unfiltered.verbatim and ignored.issuperset(unfiltered.files) else tracked


def list_files(source: str) -> FileListing:
    """List the corpus files of `source`: a file, a directory or a glob. Report skipped files on stderr."""
    path = Path(source).expanduser()
    if path.is_file():
        is_known = readers.is_readable(path) or not readers.get_format(path)
        if not is_known and not (path.stat().st_size and _is_text(path)):
            raise UserError(f"cannot read {path}; the formats are {' '.join(readers.READERS)} and other UTF-8 text")
        return FileListing([path], verbatim=not is_known)
    skipped: Counter[str] = Counter()
    paths = _walk_directory(path, skipped) if path.is_dir() else [*map(Path, glob.glob(str(path), recursive=True))]
    files = sorted((file for file in paths if file.is_file()), key=str)
    listing = _apply_gitignore(path, files)
    if not listing.files:
        cause = f"{len(listing.ignored):,} are excluded by .gitignore, and " * bool(listing.ignored)
        formats = " ".join(readers.READERS)
        raise UserError(f"no text files at {source!r}; {cause}the formats are {formats} and other UTF-8 text")
    skipped["in .gitignore"] = len(listing.ignored)
    skipped.update(file.suffix or file.name for file in set(files) - {*listing.files, *listing.ignored})
    if +skipped or listing.verbatim:
        suffixes = _format_counts(Counter(file.suffix or file.name for file in listing.files))
        mode = " as source code" * listing.verbatim
        _warn_once(f"Reading {source}{mode}: {suffixes}. Skipped: {_format_counts(skipped) or 'none'}.")
    return listing


class IgnoreRules:
    """The .gitignore files in and under `directory`, and those above it in the same repository.

    Rules from above do not apply if they exclude `directory` itself, since the user requested it explicitly.
    """

    def __init__(self, directory: Path) -> None:
        self._specs: dict[Path, list[tuple[Path, Any]]] = {}
        self._is_ignored_directory: dict[Path, bool] = {}
        directory = directory.resolve()
        self.root = next((path for path in (directory, *directory.parents) if (path / ".git").exists()), directory)
        if self.is_ignored(directory, is_directory=True):
            self.root, self._specs, self._is_ignored_directory = directory, {}, {}

    def _load_specs(self, directory: Path) -> list[tuple[Path, Any]]:
        """Return (base directory, rules) for the rules that apply in `directory`, the deepest first."""
        if directory not in self._specs:
            is_root = directory == self.root
            files = [directory / ".git/info/exclude"] * is_root + [directory / ".gitignore"]
            texts = [file.read_text("utf-8-sig", "replace") for file in files if file.is_file()]
            specs = [] if is_root else self._load_specs(directory.parent)
            if texts:
                from pathspec import GitIgnoreSpec

                specs = [(directory, GitIgnoreSpec.from_lines("\n".join(texts).splitlines())), *specs]
            self._specs[directory] = specs
        return self._specs[directory]

    def is_ignored(self, path: Path, is_directory: bool = False) -> bool:
        """Match the absolute `path`. As in git, nothing inside an ignored directory can be included again."""
        if path == self.root or not path.is_relative_to(self.root):
            return False
        if path.parent not in self._is_ignored_directory:
            self._is_ignored_directory[path.parent] = self.is_ignored(path.parent, is_directory=True)
        if self._is_ignored_directory[path.parent]:
            return True
        for base, spec in self._load_specs(path.parent):
            is_excluded = spec.check_file(path.relative_to(base).as_posix() + "/" * is_directory).include
            if is_excluded is not None:
                return is_excluded
        return False
