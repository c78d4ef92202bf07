"""Opening `data.source`, and the split between training and held-out documents."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, make_unknown_name_error
from ..progress import ProgressBar, report_wait
from . import hub, readers
from .documents import Document
from .file_listing import list_files
from .readers import MeasuredRow, Row
from .shards import BUILTIN_READERS, BuiltinShard, FileShard, HubShard, InvalidRowError, SavedDatasetShard, Shard

HELD_OUT_MODULUS = 10
MIN_DOCUMENTS_TO_HOLD_OUT = 20
MAX_SPLIT_DOCUMENTS = 1000  # Read at most this many documents to find one of each split.


def compute_digest(document: Document, initial_crc: int = 0) -> int:
    """Return the CRC-32 of `str(document)`, continuing from `initial_crc`."""
    return zlib.crc32(str(document).encode(errors="replace"), initial_crc)


def is_held_out_digest(document_digest: int) -> bool:
    """Assign a split by content, so that duplicates are in the same split and every command agrees."""
    return document_digest % HELD_OUT_MODULUS == 0


def is_held_out(document: Document) -> bool:
    return is_held_out_digest(compute_digest(document))


class HeldOutSplit(NamedTuple):
    """Which documents of a corpus are held out of training."""

    is_enabled: bool
    extra_digests: frozenset[int] = frozenset()  # Held out in addition to those that `is_held_out_digest` selects.

    def contains(self, document_digest: int) -> bool:
        return self.is_enabled and (is_held_out_digest(document_digest) or document_digest in self.extra_digests)


@dataclass(frozen=True)
class Corpus:
    """A named sequence of shards. Iterating over it yields documents."""

    name: str
    shards: Sequence[Shard]
    revision: str | None = None  # The commit of a Hub dataset.
    unpack_ids: Callable[[list[int]], list[list[int]]] | None = None  # Splits a row of token ids into documents.
    ignored_names: Sequence[str] = ()  # Names of the files that a .gitignore excludes.

    @property
    def is_streamed(self) -> bool:
        return isinstance(self.shards[0], HubShard)

    @cached_property
    def byte_count(self) -> int:
        return sum(shard.byte_count for shard in self.shards)

    def unpack_rows(self, shard_index: int, rows: Iterable[Row]) -> Iterator[Row]:
        """Apply `unpack_ids` to rows of the shard `shard_index`."""
        for location, document in rows:
            if not (self.unpack_ids and isinstance(document, list)):
                yield location, document
                continue
            try:
                documents = self.unpack_ids(document)
            except UserError as error:
                raise UserError(f"{self.shards[shard_index].describe_location(location)}: {error}") from None
            yield from ((location, ids) for ids in documents)

    def read_measured_rows(self, shard_index: int, part: range | None = None) -> Iterator[MeasuredRow]:
        """Yield the rows of a shard, or of one `part` of it. Raise `InvalidRowError` at an invalid row."""
        try:
            for fraction, row in self.shards[shard_index].read_measured_rows(part):
                if isinstance(row[1], list):
                    yield from ((fraction, unpacked) for unpacked in self.unpack_rows(shard_index, [row]))
                else:
                    yield fraction, row
        except UserError as error:
            raise InvalidRowError(str(error), shard_index) from None

    def read_rows(self, shard_index: int, part: range | None = None) -> Iterator[Row]:
        """Like `read_measured_rows`, without the fractions."""
        return (row for _, row in self.read_measured_rows(shard_index, part))

    def read_valid_prefix(self, shard_index: int) -> Iterator[Document]:
        """Yield a shard's documents up to its first invalid row, which is reported when a run reaches it."""
        with suppress(UserError):
            yield from (document for _, document in self.read_rows(shard_index))

    def choose_split(self) -> HeldOutSplit:
        """Return the split of this corpus.

        A corpus with fewer than MIN_DOCUMENTS_TO_HOLD_OUT documents, or only held-out ones, is used entirely for
        training. If no digest is held out by chance, the tenth of the documents with the lowest digests is.
        """
        digests: list[int] = []
        for document in islice(self, MAX_SPLIT_DOCUMENTS):
            digests.append(compute_digest(document))
            if len(digests) >= MIN_DOCUMENTS_TO_HOLD_OUT and len({*map(is_held_out_digest, digests)}) == 2:
                return HeldOutSplit(True)
        if len(digests) == MAX_SPLIT_DOCUMENTS:  # They are copies of a few documents, or were selected by digest.
            return HeldOutSplit(not all(map(is_held_out, self)))
        if len(digests) < MIN_DOCUMENTS_TO_HOLD_OUT or is_held_out_digest(digests[0]):
            return HeldOutSplit(False)
        distinct_digests = sorted(set(digests))
        return HeldOutSplit(True, frozenset(distinct_digests[: len(distinct_digests) // HELD_OUT_MODULUS]))

    def __iter__(self) -> Iterator[Document]:
        """Yield the documents in file and row order."""
        return (document for index in range(len(self.shards)) for _, document in self.read_rows(index))


def _is_dataset(source: str) -> bool:
    path = Path(source).expanduser()
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not readers.is_readable(path) and not path.exists()
    return bool(is_hub_id) or (path / "dataset_dict.json").exists() or (path / "state.json").exists()


def resolve_revision(source: str, revision: str | None) -> str | None:
    """Return the commit that `revision` names if `source` is a Hub dataset, and otherwise `revision`."""
    is_hub_dataset = _is_dataset(source) and not Path(source).expanduser().exists()
    return (is_hub_dataset and hub.resolve_commit(source, revision)) or revision


def _open_dataset(source: str, column: str | None, subset: str | None, split: str, revision: str | None) -> Corpus:
    import datasets

    commit = None if Path(source).is_dir() else hub.resolve_commit(source, revision)
    try:
        if Path(source).is_dir() and any(Path(source).glob("dataset_*.json")):  # Written by save_to_disk.
            with report_wait(f"Opening {source}"):
                saved = datasets.load_from_disk(source)
            dataset = saved[split] if isinstance(saved, dict) else saved
            return Corpus(source, [SavedDatasetShard(dataset, Path(source), column)])
        load = partial(datasets.load_dataset, source, subset, split=split, streaming=True, revision=commit or revision)
        stream = hub.retry_request(f"Listing the shards of {source}", load)
    except Exception as error:
        if re.search(r"Config name is missing|BuilderConfig .* not found", str(error)):
            subset_names = ", ".join(datasets.get_dataset_config_names(source, revision=commit or revision))
            raise UserError(f"data.subset is {subset!r}; for {source} it must be one of {subset_names}") from None
        raise hub.make_unreadable_source_error(source, error) from None
    return Corpus(source, [HubShard(stream, i, source, column, commit) for i in range(stream.num_shards)], commit)


def open_corpus(
    source: str, column: str | None = None, subset: str | None = None, split: str = "train", revision: str | None = None
) -> Corpus:
    """Open a file, a directory, a glob, a `builtin:` corpus, or a saved or Hub dataset.

    Args:
        column: The column to read. None selects the first of `DEFAULT_COLUMNS` that exists.
        subset, split, revision: Select the part and the version of a dataset.
    """
    if not source.strip():
        raise UserError("the text source is empty; expected a file, a directory, a glob or a Hub dataset")
    if source.startswith("builtin:"):
        if source not in BUILTIN_READERS:
            raise make_unknown_name_error("corpus", source, BUILTIN_READERS)
        return Corpus(source, [BuiltinShard(source)])
    if _is_dataset(source):
        return _open_dataset(source, column, subset, split, revision)
    with report_wait(f"Listing {source}"):
        listing = list_files(source)
    files = ProgressBar("Reading file sizes", listing.files, unit="file")
    shards = [FileShard(file, column, listing.verbatim) for file in files]
    return Corpus(source, shards, ignored_names=[file.name for file in listing.ignored])
