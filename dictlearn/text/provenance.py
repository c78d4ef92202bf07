"""A dictionary's record of its training text, so that held-out text can be identified on any machine."""

from __future__ import annotations

import base64
import glob
import heapq
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.parser import parse_config
from ..config.schema import DataConfig
from ..errors import UserError
from ..progress import ProgressBar
from ..storage.files import read_json
from ..storage.run_directory import RunDirectory
from ..storage.run_manifest import RUN_FORMAT_VERSION
from .corpus import Corpus, HeldOutSplit, compute_digest, is_held_out_digest, open_corpus
from .documents import count_characters
from .sampling import is_large
from .shards import BUILTIN_READERS
from .stream import create_held_out_sampler

SAMPLED_DOCUMENTS, MIN_DOCUMENTS_PER_SHARD = 2048, 2
MAX_SAMPLED_SHARDS, MAX_SAMPLED_CHARS = 32, 1 << 25  # The limits of `sample_digests` in a large corpus.
MAX_LISTED_DOCUMENTS, MAX_LISTING_CHARS = 1 << 15, 1 << 27  # The limits of `list_held_out_digests`.


def _encode_array(values: Iterable[Any], dtype: str) -> str:
    return base64.b64encode(np.array(sorted(values), dtype).tobytes()).decode()


def _decode_digests(encoded: str) -> set[int]:
    return set(np.frombuffer(base64.b64decode(encoded), "<u4").tolist())


class FileIdentity(NamedTuple):
    """The metadata of a shard, which survives a move, `cp -p` and `rsync -a`."""

    byte_count: int
    name_digest: int
    mtime_digest: int

    @classmethod
    def from_stamp(cls, name: str, stamp: str) -> FileIdentity:
        """Parse a `Shard.stamp`, which has a size, an mtime and a ctime for each file."""
        fields = stamp.split()
        return cls(sum(map(int, fields[::3])), compute_digest(name), compute_digest(" ".join(fields[1::3])))


FILE_IDENTITY_DTYPE = "<u8,<u4,<u4"


def is_local(source: str) -> bool:
    """Return whether `source` is an existing path, or a glob with at least one match."""
    path = Path(source).expanduser()
    return path.exists() or any(glob.iglob(str(path), recursive=True))


def resolve_source(source: str) -> str:
    """Return a local `source` as an absolute path, and any other unchanged."""
    return str(Path(source).expanduser().resolve()) if is_local(source) else source


def _is_available_locally(source: str) -> bool:
    return source in BUILTIN_READERS or is_local(source)


class DigestSample(NamedTuple):
    by_shard: dict[int, dict[int, int]]  # By shard index: each document's length by its digest, in row order.
    is_complete: bool  # Whether the digests cover every document.

    @property
    def digests(self) -> set[int]:
        return set().union(*self.by_shard.values())


def sample_digests(corpus: Corpus) -> DigestSample:
    """Return the digests of each shard's first documents, which identify a file regardless of its name or format.

    In a large corpus, evenly spaced shards are read. A Hub dataset is identified only by its name.
    """
    if not _is_available_locally(corpus.name):
        return DigestSample({}, False)
    shard_count, is_limited = len(corpus.shards), is_large(corpus)
    document_count = max(MIN_DOCUMENTS_PER_SHARD, SAMPLED_DOCUMENTS // shard_count)
    shard_indices = range(0, shard_count, -(-shard_count // MAX_SAMPLED_SHARDS) if is_limited else 1)
    by_shard: dict[int, dict[int, int]] = {}
    is_complete = len(shard_indices) == shard_count
    for shard_index in ProgressBar("Identifying the corpus", shard_indices, unit="shard"):
        lengths, remaining_chars = by_shard.setdefault(shard_index, {}), MAX_SAMPLED_CHARS // len(shard_indices)
        for read_count, document in enumerate(corpus.read_valid_prefix(shard_index), 1):
            lengths[compute_digest(document)] = char_count = count_characters(document)
            remaining_chars -= char_count
            if read_count == document_count or (is_limited and remaining_chars < 0):
                is_complete = False
                break
    return DigestSample(by_shard, is_complete)


def list_held_out_digests(corpus: Corpus, split: HeldOutSplit) -> tuple[set[int], bool]:
    """Return the digests of held-out documents, and whether they are all of them.

    In a large corpus, they are the documents that the held-out sample begins with.
    """
    digests, is_limited = set(split.extra_digests), is_large(corpus)
    if corpus.is_streamed or not split.is_enabled:
        return digests, not split.is_enabled
    with ProgressBar("Listing held-out documents", unit="char", unit_scale=True) as progress_bar:
        try:
            for document in create_held_out_sampler(corpus, lambda *_: ()).read_first_documents():
                if is_held_out_digest(document_digest := compute_digest(document)):
                    digests.add(document_digest)
                progress_bar.update(count_characters(document))
                if is_limited and progress_bar.n > MAX_LISTING_CHARS:
                    break
        except UserError:  # An invalid row is reported when the run reaches it.
            is_limited = True
    is_complete = not is_limited and len(digests) <= MAX_LISTED_DOCUMENTS
    return set(heapq.nsmallest(MAX_LISTED_DOCUMENTS, digests)), is_complete


class TrainingCorpusInfo(NamedTuple):
    """The settings and the content digests of a training corpus. The field names are stored in files."""

    settings: dict[str, Any]  # The data.* settings, with a local source as an absolute path.
    holds_out: bool | None = None  # None for a dictionary of format 1, for which only the run's settings are known.
    digests: str = ""  # Sorted little-endian uint32 values, in base64.
    is_whole: bool = False  # Whether `digests` covers every document.
    # By `ActivationSource.position_key`: the first position that training did not read.
    positions: dict[str, Any] | None = None
    # Encoded as `digests`: the held-out documents, or a sample of them. None in earlier releases.
    held_out_digests: str | None = None
    # FILE_IDENTITY_DTYPE values in base64. Empty if `held_out_digests` is complete, and for a Hub dataset.
    files: str = ""

    @classmethod
    def from_corpus(cls, corpus: Corpus, data: DataConfig) -> TrainingCorpusInfo:
        split, sample = corpus.choose_split(), sample_digests(corpus)
        held_out_digests, is_complete = list_held_out_digests(corpus, split)
        shards = () if is_complete or corpus.is_streamed else corpus.shards
        files = (FileIdentity.from_stamp(shard.name, shard.stamp) for shard in shards)
        return cls(
            settings=asdict(data) | {"source": resolve_source(data.source)},
            holds_out=split.is_enabled,
            digests=_encode_array(sample.digests, "<u4"),
            is_whole=sample.is_complete,
            held_out_digests=_encode_array(held_out_digests, "<u4"),
            files=_encode_array(files, FILE_IDENTITY_DTYPE),
        )

    @property
    def data(self) -> DataConfig:
        return DataConfig(**self.settings)

    @property
    def sampled_digests(self) -> set[int]:
        """The decoded `digests`."""
        return _decode_digests(self.digests)

    @property
    def known_held_out_digests(self) -> set[int]:
        """The digests of the documents that are recorded as held out."""
        if self.held_out_digests is not None:
            return _decode_digests(self.held_out_digests)
        return {*filter(HeldOutSplit(bool(self.holds_out)).contains, self.sampled_digests)}

    @property
    def file_identities(self) -> list[FileIdentity]:
        """The decoded `files`."""
        values = np.frombuffer(base64.b64decode(self.files), FILE_IDENTITY_DTYPE).tolist()
        return [FileIdentity(*value) for value in values]

    @property
    def split(self) -> HeldOutSplit:
        extra_digests = frozenset(digest for digest in self.known_held_out_digests if not is_held_out_digest(digest))
        return HeldOutSplit(bool(self.holds_out), extra_digests)

    def with_extra_digests(self, extra_digests: Iterable[int]) -> TrainingCorpusInfo:
        """Return a copy whose split has these `HeldOutSplit.extra_digests`."""
        digests = {*filter(is_held_out_digest, self.known_held_out_digests), *extra_digests}
        return self._replace(held_out_digests=_encode_array(digests, "<u4"))

    def _add_run_files(self, dictionary_directory: Path) -> TrainingCorpusInfo:
        """For a record of an earlier release, copy `files` from the history of the run that contains the dictionary."""
        run = RunDirectory.find_containing(dictionary_directory)
        if self.held_out_digests is not None or self.is_whole or not self.digests or not run:
            return self
        for path in dictionary_directory.parent / "state.json", run.manifest_file:
            saved = read_json(path, RUN_FORMAT_VERSION) if path.exists() else {}
            shards = (saved.get("history") or {}).get("shards")
            # A run that started from another dictionary has the history of only its own corpus.
            if shards and Path(parse_config(run.config_file).data.source).name == Path(self.data.source).name:
                files = [FileIdentity.from_stamp(shard["name"], shard["stamp"]) for shard in shards]
                return self._replace(files=_encode_array(files, FILE_IDENTITY_DTYPE))
        return self

    def matches_digests(self, digests: set[int]) -> bool:
        """Return whether `digests`, from `sample_digests`, identify this corpus. Earlier releases sampled more."""
        is_subset_expected = self.held_out_digests is None and not self.is_whole and bool(digests)
        return digests <= self.sampled_digests if is_subset_expected else digests == self.sampled_digests

    @property
    def is_source_missing(self) -> bool:
        """Whether the corpus was local and no longer exists at its recorded source."""
        return bool(self.digests) and not _is_available_locally(self.data.source)

    def open_source(self, column: str | None = None) -> Corpus:
        """Open the recorded corpus. `column` overrides the recorded column."""
        data = self.data
        return open_corpus(data.source, column or data.column, data.subset, data.split, data.revision)

    def relocate(self, dictionary_directory: Path) -> TrainingCorpusInfo:
        """Return this record, completed with what the dictionary's surroundings contain: its run, and its source."""
        return self._add_run_files(dictionary_directory)._find_moved_source(dictionary_directory)

    def _find_moved_source(self, dictionary_directory: Path) -> TrainingCorpusInfo:
        """If the source is gone, look for the same content at the end of its path, under the dictionary's ancestors."""
        parts = Path(self.data.source).parts if self.is_source_missing else ()
        for start, ancestor in product(range(1, len(parts)), dictionary_directory.resolve().parents):
            moved = self._replace(settings=self.settings | {"source": str(ancestor.joinpath(*parts[start:]))})
            with suppress(UserError, OSError):
                if not moved.is_source_missing and self.matches_digests(sample_digests(moved.open_source()).digests):
                    return moved
        return self

    def with_position(self, key: str, position: Sequence[Any]) -> TrainingCorpusInfo:
        return self._replace(positions=(self.positions or {}) | {key: position})

    def has_same_text(self, other: TrainingCorpusInfo) -> bool:
        """Compare the content and the settings that select it, ignoring the local path and the line wrapping."""
        keys = ["column", "subset", "split", "revision", "context"] + ["source"] * (not self.digests)
        has_same_settings = all(self.settings.get(key) == other.settings.get(key) for key in keys)
        return has_same_settings and self.matches_digests(other.sampled_digests)

    def strip_source_path(self) -> TrainingCorpusInfo:
        """Return a copy for publishing, in which an absolute source path is reduced to its last component."""
        source = Path(self.data.source)
        return self._replace(settings=self.settings | {"source": source.name}) if source.is_absolute() else self
