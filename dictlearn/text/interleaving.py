"""A seeded order of a streamed dataset's passages. Several shards are read at once, and shuffled in pools."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ..worker import PolledProgressBar
from .corpus import Corpus, compute_digest
from .documents import count_characters
from .readers import Row
from .sampling import PRIORITY_RANGE, Passage, PassageHasher, SelectPassages, hash_integers
from .shards import HubShard

LANE_COUNT = 16  # Shards that are open at once.
POOL_CHARS = 16_000_000

LaneOffset = tuple[int, int]  # (finished shards in the lane, rows read from the next shard)


class PassagePool(NamedTuple):
    passages: list[Passage]  # In ascending cursor order.
    next_offsets: tuple[LaneOffset, ...]  # Empty at the end of an epoch.


class ShardInterleaver:
    """Partitions the shards into lanes of adjacent shards, each read in a seeded order. A pool reads from all lanes."""

    def __init__(self, corpus: Corpus, select: SelectPassages, seed: int, numbers_copies: bool = True) -> None:
        self.corpus, self.select, self.seed, self.numbers_copies = corpus, select, seed, numbers_copies
        self.lanes = np.array_split(np.arange(len(corpus.shards)), min(LANE_COUNT, len(corpus.shards)))
        self._char_counts = [0] * len(self.lanes)  # By lane: the characters read for the current pool.
        self._open_readers: dict[tuple[int, int, LaneOffset], Iterator[tuple[LaneOffset, int, list[Row]]]] = {}

    def get_first_offsets(self) -> tuple[LaneOffset, ...]:
        return ((0, 0),) * len(self.lanes)

    def _read_lane(self, epoch: int, lane: int, offset: LaneOffset) -> Iterator[tuple[LaneOffset, int, list[Row]]]:
        """For each row from `offset` on, yield the next offset, its shard's index and its documents."""
        order = np.random.default_rng([self.seed, epoch, lane]).permutation(self.lanes[lane]).tolist()
        for finished_count in range(offset[0], len(order)):
            shard_index = order[finished_count]
            shard = self.corpus.shards[shard_index]
            assert isinstance(shard, HubShard)
            for row_number, rows in shard.read_numbered_rows(offset[1] if finished_count == offset[0] else 0):
                yield (finished_count, row_number), shard_index, list(self.corpus.unpack_rows(shard_index, rows))

    def _read_lane_rows(self, epoch: int, lane: int, offset: LaneOffset) -> tuple[list[tuple[int, Row]], LaneOffset]:
        """Return one lane's (shard index, row) pairs for a pool, and the lane's next offset."""
        reader = self._open_readers.pop((epoch, lane, offset), None) or self._read_lane(epoch, lane, offset)
        lane_rows: list[tuple[int, Row]] = []
        char_count = 0
        for next_offset, shard_index, rows in reader:
            lane_rows += [(shard_index, row) for row in rows]
            char_count += sum(count_characters(document) for _, document in rows)
            self._char_counts[lane] = char_count
            if char_count * len(self.lanes) >= POOL_CHARS:
                self._open_readers[epoch, lane, next_offset] = reader
                return lane_rows, next_offset
        return lane_rows, (len(self.lanes[lane]), 0)

    def read_pool(self, epoch: int, offsets: Sequence[LaneOffset]) -> PassagePool:
        """Read about POOL_CHARS characters, starting at each lane's offset, and sort the passages by cursor."""
        self._char_counts = [0] * len(self.lanes)
        progress_bar = PolledProgressBar("Streaming text", lambda: (sum(self._char_counts), POOL_CHARS))
        with progress_bar, ThreadPoolExecutor(len(self.lanes)) as executor:
            results = executor.map(self._read_lane_rows, repeat(epoch), range(len(self.lanes)), offsets)
            rows_by_lane, next_offsets = zip(*results)
        hasher = PassageHasher(hash_integers(self.seed, *np.ravel(offsets).tolist()), epoch, self.numbers_copies)
        passages: list[Passage] = []
        for shard_index, (location, document) in (row for lane_rows in rows_by_lane for row in lane_rows):
            document_digest = compute_digest(document)
            selected = self.select(shard_index, document, document_digest)
            priorities = hasher.hash_document(document_digest, count_characters(document), len(selected))
            cursors = (epoch * PRIORITY_RANGE + priority for priority in priorities)
            passages += [(cursor, shard_index, location, passage) for cursor, passage in zip(cursors, selected)]
        passages.sort(key=itemgetter(0))
        is_last = all(finished_count == len(lane) for (finished_count, _), lane in zip(next_offsets, self.lanes))
        return PassagePool(passages, () if is_last else next_offsets)

    def read_epoch(self) -> Iterator[Passage]:
        offsets = self.get_first_offsets()
        while offsets:
            passages, offsets = self.read_pool(0, offsets)
            yield from passages
