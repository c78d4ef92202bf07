"""A seeded order of a large local corpus, in which the first passage needs only a small slice of a few shards.

The corpus is partitioned into *lanes* of adjacent shards with about equal sizes, which are strata of the sample. Each
lane is read sequentially, at a rate proportional to its size, so that all lanes end with the epoch. The byte offset of
a row in its lane thus maps to a cursor. An epoch is divided into equal *rounds*, whose passages are shuffled.
A cursor is a complete position, as in `sampling`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..progress import ProgressBar
from . import sampling
from .corpus import Corpus, compute_digest
from .documents import Document, count_characters
from .readers import Location
from .sampling import PRIORITY_RANGE, Passage, PassageHasher, ScanWindow, WindowSampler, hash_integers

LANE_COUNT = 64
MIN_SEGMENT_COUNT = 16  # With fewer segments, their starts are not a sample of a sorted corpus.
SEGMENTS_PER_LANE = 4  # A seekable shard is split if it exceeds a segment of this size.
PARTS_PER_SEGMENT = 16  # The parts of a seekable shard are read in a seeded order.
ROUNDS_PER_MIXED_BYTES = 4  # A round has 16 to 32 MB of the files.
MAX_INDEXED_SHARDS = 2048  # `CorpusSampler` reads the metadata of every shard.
PROBED_SHARD_COUNT = 8


class Segment(NamedTuple):
    """A whole shard, or an independently readable part of one."""

    shard_index: int
    extent: range | None  # The `part` argument of `Shard.read_rows`.
    byte_count: int


class LaneRow(NamedTuple):
    span: range  # The cursors that the row's bytes map to. Its passages are spread over them.
    shard_index: int
    location: Location
    document: Document


def _split_segments(corpus: Corpus) -> list[Segment]:
    max_bytes = max(sampling.MIN_PART_BYTES, corpus.byte_count // (LANE_COUNT * SEGMENTS_PER_LANE))
    segments = []
    for shard_index, shard in enumerate(ProgressBar("Indexing shards", corpus.shards, unit="shard")):
        parts: Sequence[tuple[range | None, int]] = ()
        if shard.byte_count > max_bytes:
            parts = shard.split_into_parts(max_bytes)
        segments += [Segment(shard_index, *part) for part in parts or [(None, shard.byte_count)]]
    return [segment for segment in segments if segment.byte_count]


def should_use_lanes(corpus: Corpus) -> bool:
    """Return whether `CorpusSampler`, which mixes better, would read too much before its first passage."""
    if not sampling.is_large(corpus):
        return False
    if len(corpus.shards) > MAX_INDEXED_SHARDS:
        return True
    ends = np.cumsum([shard.byte_count for shard in corpus.shards])
    probed_indices = np.searchsorted(ends, np.linspace(1, ends[-1], PROBED_SHARD_COUNT))
    part_bytes = sampling.choose_part_bytes(corpus)
    largest_part_bytes = max(
        max((size for _, size in shard.split_into_parts(part_bytes)), default=shard.byte_count)
        for shard in (corpus.shards[index] for index in set(probed_indices.tolist()))
    )
    has_large_parts = largest_part_bytes * sampling.MIXED_PARTS > sampling.MIXED_BYTES
    return has_large_parts and len(_split_segments(corpus)) >= MIN_SEGMENT_COUNT


def _build_lanes(corpus: Corpus, seed: int) -> list[list[Segment]]:
    """Return each lane's segments in reading order. A segment is first with a probability proportional to its size."""
    segments, segments_by_lane = _split_segments(corpus), defaultdict(list)
    ends = list(accumulate(segment.byte_count for segment in segments))
    for segment, end in zip(segments, ends):
        midpoint = end - segment.byte_count / 2
        segments_by_lane[int(midpoint * LANE_COUNT / ends[-1])].append(segment)
    lanes = []
    for lane_index, members in segments_by_lane.items():
        shuffled = sorted(members, key=lambda segment: hash_integers(seed, segment.shard_index, _get_start(segment)))
        lane_ends = np.cumsum([segment.byte_count for segment in shuffled])
        drawn_offset = hash_integers(seed, lane_index) * int(lane_ends[-1]) // PRIORITY_RANGE
        first_index = int(np.searchsorted(lane_ends, drawn_offset, side="right"))
        lanes.append(shuffled[first_index:] + shuffled[:first_index])
    return lanes


def _get_start(segment: Segment) -> int:
    return segment.extent.start if segment.extent else 0


def _divide_span(span: range, weights: Sequence[int]) -> list[range]:
    """Divide `span` into consecutive ranges whose lengths are proportional to `weights`."""
    bounds = list(accumulate(weights, initial=0))
    cursors = (span.start + (span.stop - span.start) * bound // bounds[-1] for bound in bounds)
    return [range(start, stop) for start, stop in pairwise(cursors)]


@dataclass
class LaneSampler(WindowSampler):
    """Scans one round at a time. The files stay open between consecutive rounds."""

    def __post_init__(self) -> None:
        self.lanes = _build_lanes(self.corpus, self.seed)
        round_count = int(self.corpus.byte_count * ROUNDS_PER_MIXED_BYTES / sampling.MIXED_BYTES)
        self.round_width = PRIORITY_RANGE >> (max(1, round_count).bit_length() - 1)
        self._readers: list[Iterator[LaneRow]] = []
        self._next_rows: list[LaneRow | None] = []  # For each lane, the first row that has not been consumed.
        self._next_cursor: int | None = None  # The start of the round that `_readers` are positioned at.
        self._pending: defaultdict[int, list[Passage]] = defaultdict(list)  # By round, for rows that span several.

    def _split_parts(self, segment: Segment) -> list[Segment]:
        shard = self.corpus.shards[segment.shard_index]
        part_bytes = max(sampling.MIN_PART_BYTES, segment.byte_count // PARTS_PER_SEGMENT)
        extents = shard.split_into_parts(part_bytes) if segment.extent is None else []
        parts = [Segment(segment.shard_index, *extent) for extent in extents] or [segment]
        order = np.argsort([hash_integers(self.seed, segment.shard_index, index, 0) for index in range(len(parts))])
        return [parts[index] for index in order]

    def _read_part(self, part: Segment, span: range, start: int) -> Iterator[LaneRow]:
        """Yield the rows that end after the cursor `start`. The rows of one read share its cursors by length."""
        group_start = span.start
        measured_rows = self.corpus.read_measured_rows(part.shard_index, part.extent)
        for fraction, group in groupby(measured_rows, itemgetter(0)):
            group_stop = min(span.stop, span.start + int(fraction * (span.stop - span.start)))
            if group_stop > start:
                rows = [row for _, row in group]
                lengths = [1 + count_characters(document) for _, document in rows]
                for row_span, row in zip(_divide_span(range(group_start, group_stop), lengths), rows):
                    if row_span.stop > start:
                        yield LaneRow(row_span, part.shard_index, *row)
            group_start = group_stop

    def _read_lane(self, lane: list[Segment], start: int) -> Iterator[LaneRow]:
        """Yield the lane's rows from the cursor `start` to the end of its epoch. Earlier parts are not opened."""
        epoch_start = start - start % PRIORITY_RANGE
        epoch_span = range(epoch_start, epoch_start + PRIORITY_RANGE)
        for segment, span in zip(lane, _divide_span(epoch_span, [segment.byte_count for segment in lane])):
            if span.stop <= start:
                continue
            parts = self._split_parts(segment)
            for part, part_span in zip(parts, _divide_span(span, [part.byte_count for part in parts])):
                if part_span.stop > start:
                    yield from self._read_part(part, part_span, start)

    def _read_round(self, start: int) -> Iterator[LaneRow]:
        """Yield the unread rows that overlap the round at the cursor `start`."""
        if start != self._next_cursor or start % PRIORITY_RANGE == 0:
            self._readers = [self._read_lane(lane, start) for lane in self.lanes]
            self._next_rows = [None] * len(self.lanes)
            self._pending.clear()
        self._next_cursor, stop = None, start + self.round_width
        for index, reader in enumerate(self._readers):
            self.progress = index, len(self.lanes)
            row = self._next_rows[index] or next(reader, None)
            while row and row.span.start < stop:
                yield row
                row = next(reader, None)
            self._next_rows[index] = row
        self._next_cursor = stop

    def plan_window(self, start: int) -> range:
        return range(start, start - start % self.round_width + self.round_width)

    def _is_checksummed(self, row: LaneRow, round_start: int, scanned: range) -> bool:
        """Return whether `row` starts in this round, and the round is within one epoch of the start of `scanned`."""
        first_round_start = scanned.start - scanned.start % self.round_width
        return row.span.start >= round_start and round_start < first_round_start + PRIORITY_RANGE

    def _assign_cursors(self, row: LaneRow, document_digest: int, hasher: PassageHasher) -> Iterator[Passage]:
        passages = self.select(row.shard_index, row.document, document_digest)
        # The position distinguishes copies, since a count of them would depend on where the scan started.
        key = hash_integers(document_digest, row.span.start) if self.numbers_copies else document_digest
        for passage, value in zip(passages, hasher.hash_document(key, 0, len(passages))):
            drawn_cursor = row.span.start + value * (row.span.stop - row.span.start) // PRIORITY_RANGE
            round_start = drawn_cursor - drawn_cursor % self.round_width
            yield round_start + value % self.round_width, row.shard_index, row.location, passage

    def _fill_window(self, window: ScanWindow, scanned: range) -> None:
        cursors = window.cursors
        round_start = cursors.stop - self.round_width
        hasher = PassageHasher(self.seed, cursors.start // PRIORITY_RANGE, numbers_copies=False)
        for row in self._read_round(round_start):
            document_digest = compute_digest(row.document)
            if cursors.stop > scanned.stop and self._is_checksummed(row, round_start, scanned):
                window.checksums[row.shard_index] += document_digest
            for passage in self._assign_cursors(row, document_digest, hasher):
                if passage[0] >= cursors.start:
                    self._pending[passage[0] // self.round_width].append(passage)
        for passage in self._pending.pop(round_start // self.round_width, ()):
            window.passages.add_record(passage, count_characters(passage[-1]))

    def read_first_documents(self) -> Iterator[Document]:
        return (row.document for row in self._read_round(0))

    def compute_checksums(self, scanned: range, shard_indices: set[int]) -> Counter[int]:
        checksums: Counter[int] = Counter()
        first_round_start = scanned.start - scanned.start % self.round_width
        round_starts = range(first_round_start, min(scanned.stop, first_round_start + PRIORITY_RANGE), self.round_width)
        for round_start in ProgressBar("Verifying text", round_starts, unit="round"):
            for row in self._read_round(round_start):
                if row.shard_index in shard_indices and self._is_checksummed(row, round_start, scanned):
                    checksums[row.shard_index] += compute_digest(row.document)
        return checksums


def get_sampler_type(uses_lanes: bool) -> type[WindowSampler]:
    return LaneSampler if uses_lanes else sampling.CorpusSampler
