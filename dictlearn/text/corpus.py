"""Opening `data.source`, and the split between training and held-out documents."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ..errors import UserError, get_first_line, make_unknown_name_error
from . import readers
from .documents import Document
from .file_listing import list_files
from .readers import Row
from .shards import BUILTIN_READERS, BuiltinShard, FileShard, HubShard, InvalidRowError, SavedDatasetShard, Shard

HELD_OUT_MODULUS = 10
MIN_DOCUMENTS_TO_HOLD_OUT = 20


def compute_digest(document: Document, initial_crc: int = 0) -> int:
    """Return the CRC-32 of `str(document)`, continuing from `initial_crc`."""
    return zlib.crc32(str(document).encode(errors="replace"), initial_crc)


def is_held_out_digest(document_digest: int) -> bool:
    """Assign a split by content, so that duplicates are in the same split and every command agrees."""
    return document_digest % HELD_OUT_MODULUS == 0


def is_held_out(document: Document) -> bool:
    return is_held_out_digest(compute_digest(document))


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

    @property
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

    def read_rows(self, shard_index: int, part: range | None = None) -> Iterator[Row]:
        """Yield the rows of a shard, or of one `part` of it. Raise `InvalidRowError` at an invalid row."""
        try:
            yield from self.unpack_rows(shard_index, self.shards[shard_index].read_rows(part))
        except UserError as error:
            raise InvalidRowError(str(error), shard_index) from None

    def read_valid_prefix(self, shard_index: int) -> Iterator[Document]:
        """Yield a shard's documents up to its first invalid row, which is reported when a run reaches it."""
        with suppress(UserError):
            yield from (document for _, document in self.read_rows(shard_index))

    def has_held_out_split(self) -> bool:
        """Return whether there is a held-out split.

        A corpus with fewer than MIN_DOCUMENTS_TO_HOLD_OUT documents, or only held-out ones, is used entirely for
        training.
        """
        is_large = len(list(islice(self, MIN_DOCUMENTS_TO_HOLD_OUT))) == MIN_DOCUMENTS_TO_HOLD_OUT
        return is_large and not all(map(is_held_out, self))

    def __iter__(self) -> Iterator[Document]:
        """Yield the documents in file and row order."""
        return (document for index in range(len(self.shards)) for _, document in self.read_rows(index))


def _is_dataset(source: str) -> bool:
    path = Path(source).expanduser()
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not readers.is_readable(path) and not path.exists()
    return bool(is_hub_id) or (path / "dataset_dict.json").exists() or (path / "state.json").exists()


def resolve_revision(source: str, revision: str | None) -> str | None:
    """Return the commit that `revision` names if `source` is a Hub dataset, and otherwise `revision`."""
    return (_is_dataset(source) and not Path(source).exists() and _resolve_commit(source, revision)) or revision


def _resolve_commit(dataset: str, revision: str | None) -> str | None:
    """Return the commit of `revision`, or None on failure; `datasets` then reports the cause or reads its cache."""
    if re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        return revision
    from huggingface_hub import dataset_info

    with suppress(Exception):  # The Hub client propagates its HTTP library's errors.
        return dataset_info(dataset, revision=revision).sha
    return None


def _open_dataset(source: str, column: str | None, subset: str | None, split: str, revision: str | None) -> Corpus:
    import datasets

    commit = None
    try:
        if Path(source).is_dir() and any(Path(source).glob("dataset_*.json")):  # Written by save_to_disk.
            saved = datasets.load_from_disk(source)
            dataset = saved[split] if isinstance(saved, dict) else saved
            return Corpus(source, [SavedDatasetShard(dataset, Path(source), column)])
        commit = _resolve_commit(source, revision)
        stream = datasets.load_dataset(source, subset, split=split, streaming=True, revision=commit or revision)
    except Exception as error:
        if re.search(r"Config name is missing|BuilderConfig .* not found", str(error)):
            subset_names = ", ".join(datasets.get_dataset_config_names(source, revision=commit or revision))
            raise UserError(f"data.subset is {subset!r}; for {source} it must be one of {subset_names}") from None
        raise UserError(
            f"data.source {source!r} is not a file, a directory or a readable Hub dataset: {get_first_line(error)}"
        ) from None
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
    listing = list_files(source)
    shards = [FileShard(file, column, listing.verbatim) for file in listing.files]
    return Corpus(source, shards, ignored_names=[file.name for file in listing.ignored])
