"""A seeded order of a local corpus's passages, any prefix of which is a sample of the whole corpus.

Each passage has a pseudo-random *priority*, a hash of its content, and an epoch is the passages in priority order. A
*cursor*, epoch × PRIORITY_RANGE + priority, is therefore a complete position. The passages of a window of cursors are
found by one scan, and sorted on disk.

A large corpus is not scanned whole for each window. It is divided into parts, and each part's priorities are confined
to an arc of the range. The arcs are spaced so that those which cover any priority come evenly from all of the corpus.
If the parts are large or the shards are many, `lanes` orders the corpus instead.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..progress import ProgressBar
from ..worker import PolledProgressBar
from .corpus import Corpus, compute_digest
from .documents import Document, count_characters
from .external_sort import ExternalSorter
from .readers import Location

PRIORITY_RANGE = 1 << 62
UINT64_MASK = (1 << 64) - 1
MIXED_BYTES = 1 << 26  # At least this much of the corpus covers any priority. Up to twice as much is fully mixed.
MIXED_PARTS = 32  # At least this many parts cover any priority.
MIN_PART_BYTES, MAX_PART_COUNT = 1 << 16, 1 << 16
MIN_WINDOW_CHARS = 1 << 22
WINDOW_GROWTH = 4
MAX_COUNTED_DOCUMENTS = 1 << 18  # Distinct documents whose copies are indexed by content. Later ones use position.
GOLDEN_STEP = int(PRIORITY_RANGE * (math.sqrt(5) - 1) / 2)  # Any number of its multiples are evenly spaced.

# (shard index, document, its digest) -> the passages to sample; none for a document that is excluded.
SelectPassages = Callable[[int, Document, int], Sequence[Document]]
Passage = tuple[int, int, Location, Document]  # cursor, shard index, location of its row, content


def mix_bits(value: Any) -> Any:
    """Apply SplitMix64 to an integer, or to each element of a uint64 array."""
    value = (value + 0x9E3779B97F4A7C15) & UINT64_MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & UINT64_MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & UINT64_MASK
    return value ^ value >> 31


def hash_integers(*values: int) -> int:
    """Hash `values`, modulo 2**64, to a uniform value in range(PRIORITY_RANGE). Each is mixed in by SplitMix64."""
    state = 0
    for value in values:
        state = mix_bits(state + value)
    return state >> 2


class PassageHasher:
    """Hashes passages by their document's content. With `numbers_copies`, each duplicate gets different hashes."""

    def __init__(self, seed: int, epoch: int, numbers_copies: bool = True) -> None:
        self.numbers_copies = numbers_copies
        self.salt = hash_integers(seed, epoch)
        self.copy_counts: dict[int, int] = {}
        self.document_count = 0

    def hash_document(self, document_digest: int, char_count: int, passage_count: int) -> list[int]:
        """Return one hash in range(PRIORITY_RANGE) for each of a document's passages."""
        key = document_digest | (char_count % 2**32) << 32
        self.document_count += 1
        if not self.numbers_copies:
            copy_index = 0
        elif key in self.copy_counts or len(self.copy_counts) < MAX_COUNTED_DOCUMENTS:
            copy_index = self.copy_counts[key] = self.copy_counts.get(key, -1) + 1
        else:
            copy_index = self.document_count
        state = (self.salt ^ key) + copy_index * GOLDEN_STEP
        if passage_count == 1:
            return [mix_bits(state) >> 2]
        state = mix_bits(state)
        return [mix_bits(state + index) >> 2 for index in range(passage_count)]


class CorpusPart(NamedTuple):
    """An independently readable part of a shard, and the arc of priorities that its passages can have."""

    shard_index: int
    extent: range | None  # The `part` argument of `Shard.read_rows`.
    byte_count: int
    arc_start: int
    arc_length: int

    def overlaps(self, cursors: range) -> bool:
        """Return whether any of the part's passages can have a cursor in `cursors`."""
        distance = (self.arc_start - cursors.start) % PRIORITY_RANGE
        width = cursors.stop - cursors.start
        return width > 0 and (distance < width or distance + self.arc_length > PRIORITY_RANGE)


def _round_up_to_power_of_two(value: float) -> float:
    """Round `value` up, so that the parts and their arcs are stable under small changes in a file's size."""
    return 2.0 ** math.ceil(math.log2(value))


def is_large(corpus: Corpus) -> bool:
    """Return whether `corpus` is too large to be scanned whole for each window."""
    return corpus.byte_count >= 2 * MIXED_BYTES


def choose_part_bytes(corpus: Corpus) -> int:
    return int(_round_up_to_power_of_two(max(MIN_PART_BYTES, corpus.byte_count / MAX_PART_COUNT)))


def split_corpus(corpus: Corpus, seed: int) -> list[CorpusPart]:
    """Split `corpus` into parts, and assign an arc of priorities to each."""
    total_bytes, part_bytes, is_split = max(1, corpus.byte_count), choose_part_bytes(corpus), is_large(corpus)
    parts: list[CorpusPart] = []
    first_start = hash_integers(seed)
    for shard_index, shard in enumerate(ProgressBar("Indexing shards", corpus.shards, unit="shard")):
        extents: Sequence[tuple[range | None, int]] = shard.split_into_parts(part_bytes) if is_split else ()
        for extent, byte_count in extents or [(None, shard.byte_count)]:
            fraction = _round_up_to_power_of_two(max(MIXED_BYTES, MIXED_PARTS * byte_count) / total_bytes)
            start = (first_start + len(parts) * GOLDEN_STEP) % PRIORITY_RANGE if fraction < 1 else 0
            parts.append(CorpusPart(shard_index, extent, byte_count, start, int(min(1, fraction) * PRIORITY_RANGE)))
    return parts


class ScanWindow(NamedTuple):
    """The passages whose cursors are in a range."""

    cursors: range
    passages: ExternalSorter
    checksums: Counter[int]  # By shard index: the sum of document digests in the parts scanned for the first time.


@dataclass
class WindowSampler(ABC):
    """Scans windows of a local corpus.

    Args:
        expected_bytes: The corpus bytes that the caller expects to use. It affects window sizes, never the order.
        spill_directory: The directory for a large window's temporary file. None selects the system default.
        numbers_copies: Whether the copies of a document are spread over an epoch. Otherwise they have equal hashes.
    """

    corpus: Corpus
    select: SelectPassages
    seed: int
    expected_bytes: float = 0
    spill_directory: Path | None = None
    numbers_copies: bool = True
    progress: tuple[int, int] = (0, 0)  # The completed and the total work of the current scan, in any unit.

    @property
    def expected_width(self) -> int:
        """The number of cursors that hold `expected_bytes`."""
        return int(PRIORITY_RANGE * self.expected_bytes / max(1, self.corpus.byte_count))

    @abstractmethod
    def plan_window(self, start: int) -> range:
        """Return the cursors of the next window, which never extends beyond its epoch."""

    def scan_window(self, cursors: range, scanned: range = range(0)) -> ScanWindow:
        """Collect the passages with these cursors. `scanned` is the cursors of the earlier windows."""
        window = ScanWindow(cursors, ExternalSorter(self.spill_directory), Counter())
        with PolledProgressBar("Scanning text", lambda: self.progress):
            self._fill_window(window, scanned)
        return window

    @abstractmethod
    def _fill_window(self, window: ScanWindow, scanned: range) -> None:
        """Add the passages and the checksums of `window.cursors` to `window`."""

    @abstractmethod
    def read_first_documents(self) -> Iterator[Document]:
        """Yield the documents that the narrowest first window scans, which are all those of a small corpus."""

    @abstractmethod
    def compute_checksums(self, scanned: range, shard_indices: set[int]) -> Counter[int]:
        """Recompute from the current files the summed checksums of the windows in `scanned`, for `shard_indices`."""

    def read_epoch(self, max_empty_windows: float = math.inf) -> Iterator[Passage]:
        """Yield the passages of the first epoch, until `max_empty_windows` consecutive windows have none."""
        start = empty_count = 0
        while start < PRIORITY_RANGE and empty_count < max_empty_windows:
            cursors = self.plan_window(start)
            empty_count += 1
            for passage in self.scan_window(cursors).passages:
                empty_count = 0
                yield passage
            start = cursors.stop


@dataclass
class CorpusSampler(WindowSampler):
    """Scans, for each window, the parts whose arcs overlap it."""

    def __post_init__(self) -> None:
        self.parts = split_corpus(self.corpus, self.seed)
        total_bytes = max(1, self.corpus.byte_count)
        # A window as wide as the mean arc contains half of the text that is scanned for it, so time stays linear.
        mean_arc = sum(part.byte_count * part.arc_length for part in self.parts) // total_bytes
        self.max_width = mean_arc or PRIORITY_RANGE
        self._width = max(PRIORITY_RANGE * MIN_WINDOW_CHARS // total_bytes, self.expected_width * 3 // 2)

    def plan_window(self, start: int) -> range:
        width, self._width = min(self._width, self.max_width), min(WINDOW_GROWTH * self._width, self.max_width)
        return range(start, min(start + width, (start // PRIORITY_RANGE + 1) * PRIORITY_RANGE))

    def _fill_window(self, window: ScanWindow, scanned: range) -> None:
        epoch = window.cursors.start // PRIORITY_RANGE
        create_hasher = partial(PassageHasher, self.seed, epoch, self.numbers_copies)
        shared_hasher = create_hasher()
        parts = [part for part in self.parts if part.overlaps(window.cursors)]
        self.progress = 0, sum(part.byte_count for part in parts)
        for part in parts:
            # Copies can be numbered together only in the parts that every window scans.
            hasher = shared_hasher if part.arc_length == PRIORITY_RANGE else create_hasher()
            checksum = self._scan_part(part, hasher, window)
            if not part.overlaps(scanned):
                window.checksums[part.shard_index] += checksum

    def _scan_part(self, part: CorpusPart, hasher: PassageHasher, window: ScanWindow) -> int:
        epoch_start = window.cursors.start // PRIORITY_RANGE * PRIORITY_RANGE
        start, stop = window.cursors.start - epoch_start, window.cursors.stop - epoch_start
        shard_index, extent, byte_count, arc_start, arc_length = part
        checksum, (scanned_bytes, total_bytes) = 0, self.progress
        for fraction, (location, document) in self.corpus.read_measured_rows(shard_index, extent):
            document_digest, char_count = compute_digest(document), count_characters(document)
            checksum += document_digest
            self.progress = scanned_bytes + int(fraction * byte_count), total_bytes
            if not (passages := self.select(shard_index, document, document_digest)):
                continue
            for passage, value in zip(passages, hasher.hash_document(document_digest, char_count, len(passages))):
                if start <= (priority := (arc_start + value % arc_length) % PRIORITY_RANGE) < stop:
                    record = epoch_start + priority, shard_index, location, passage
                    window.passages.add_record(record, count_characters(passage))
        self.progress = scanned_bytes + byte_count, total_bytes
        return checksum

    def read_first_documents(self) -> Iterator[Document]:
        parts = [part for part in self.parts if part.overlaps(range(1))]
        for part in sorted(parts, key=lambda part: -part.arc_start):  # So that a prefix is spread over the corpus.
            yield from (document for _, document in self.corpus.read_rows(part.shard_index, part.extent))

    def compute_checksums(self, scanned: range, shard_indices: set[int]) -> Counter[int]:
        checksums: Counter[int] = Counter()
        parts = [part for part in self.parts if part.shard_index in shard_indices and part.overlaps(scanned)]
        for part in ProgressBar("Verifying text", parts, unit="part"):
            rows = self.corpus.read_rows(part.shard_index, part.extent)
            checksums[part.shard_index] += sum(compute_digest(document) for _, document in rows)
        return checksums
