"""A dictionary's record of its training text, so that held-out text can be identified on any machine."""

from __future__ import annotations

import base64
import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.schema import DataConfig
from ..errors import UserError
from .corpus import Corpus, compute_digest, open_corpus
from .shards import BUILTIN_READERS

SAMPLED_DOCUMENTS, MIN_DOCUMENTS_PER_SHARD = 2048, 2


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
    digests: list[set[int]]  # One set for each shard.
    is_complete: bool  # Whether the digests cover every document.


def sample_digests(corpus: Corpus) -> DigestSample:
    """Return the digests of each shard's first documents, which identify a file regardless of its name or format.

    A Hub dataset is identified only by its name, since opening all its shards would be slow.
    """
    if not _is_available_locally(corpus.name):
        return DigestSample([set() for _ in corpus.shards], False)
    document_count, shard_indices = (
        max(MIN_DOCUMENTS_PER_SHARD, SAMPLED_DOCUMENTS // len(corpus.shards)),
        range(len(corpus.shards)),
    )
    prefixes = [
        [*map(compute_digest, islice(corpus.read_valid_prefix(index), document_count))] for index in shard_indices
    ]
    return DigestSample([*map(set, prefixes)], all(len(prefix) < document_count for prefix in prefixes))


class TrainingCorpusInfo(NamedTuple):
    """The settings and the content digests of a training corpus. The field names are stored in files."""

    settings: dict[str, Any]  # The data.* settings, with a local source as an absolute path.
    holds_out: bool | None = None  # None for a dictionary of format 1, for which only the run's settings are known.
    digests: str = ""  # Sorted little-endian uint32 values, in base64.
    is_whole: bool = False  # Whether `digests` covers every document.
    positions: dict[str, Any] | None = (
        None  # By `ActivationSource.position_key`: the first position that training did not read.
    )

    @classmethod
    def from_corpus(cls, corpus: Corpus, data: DataConfig) -> TrainingCorpusInfo:
        shard_digests, is_complete = sample_digests(corpus)
        digests = np.array(sorted(set().union(*shard_digests)), "<u4")
        settings = asdict(data) | {"source": resolve_source(data.source)}
        return cls(settings, corpus.has_held_out_split(), base64.b64encode(digests.tobytes()).decode(), is_complete)

    @property
    def data(self) -> DataConfig:
        return DataConfig(**self.settings)

    @property
    def sampled_digests(self) -> set[int]:
        """The decoded `digests`."""
        return set(np.frombuffer(base64.b64decode(self.digests), "<u4").tolist())

    @property
    def is_source_missing(self) -> bool:
        """Whether the corpus was local and no longer exists at its recorded source."""
        return bool(self.digests) and not _is_available_locally(self.data.source)

    def open_source(self, column: str | None = None) -> Corpus:
        """Open the recorded corpus. `column` overrides the recorded column."""
        data = self.data
        return open_corpus(data.source, column or data.column, data.subset, data.split, data.revision)

    def relocate(self, dictionary_directory: Path) -> TrainingCorpusInfo:
        """If the source is gone, look for the same content at the end of its path, under the dictionary's ancestors."""
        parts = Path(self.data.source).parts if self.is_source_missing else ()
        for start, ancestor in product(range(1, len(parts)), dictionary_directory.resolve().parents):
            moved = self._replace(settings=self.settings | {"source": str(ancestor.joinpath(*parts[start:]))})
            with suppress(UserError, OSError):
                if (
                    not moved.is_source_missing
                    and set().union(*sample_digests(moved.open_source()).digests) == self.sampled_digests
                ):
                    return moved
        return self

    def with_position(self, key: str, position: Sequence[Any]) -> TrainingCorpusInfo:
        return self._replace(positions=(self.positions or {}) | {key: position})

    def has_same_text(self, other: TrainingCorpusInfo) -> bool:
        """Compare the content and the settings that select it, ignoring the local path and the line wrapping."""
        keys = ["column", "subset", "split", "revision", "context"] + ["source"] * (not self.digests)
        return self.digests == other.digests and all(self.settings.get(key) == other.settings.get(key) for key in keys)

    def strip_source_path(self) -> TrainingCorpusInfo:
        """Return a copy for publishing, in which an absolute source path is reduced to its last component."""
        source = Path(self.data.source)
        return self._replace(settings=self.settings | {"source": source.name}) if source.is_absolute() else self
