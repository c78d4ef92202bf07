"""The infinite stream of training passages, and the sample of held-out passages."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from .corpus import HELD_OUT_MODULUS, Corpus, HeldOutSplit, compute_digest
from .documents import CHARS_PER_TOKEN, Document, count_characters
from .history import ScanHistory
from .interleaving import LaneOffset, ShardInterleaver
from .lanes import get_sampler_type, should_use_lanes
from .passages import split_document
from .sampling import PRIORITY_RANGE, Passage, ScanWindow, SelectPassages, WindowSampler, hash_integers

HELD_OUT_SEED = 0  # Every command and every run reads the same held-out sample.
# A held-out document above both limits is subsampled. Otherwise it would be overrepresented tenfold.
MAX_DOCUMENT_FRACTION, MIN_SUBSAMPLED_CHARS = 0.01, 1 << 18


class TextPosition(NamedTuple):
    """The stream continues with the first passage whose cursor is at least `cursor`."""

    seed: int
    cursor: int = 0
    offsets: tuple[LaneOffset, ...] = ()  # For a streamed dataset: the start of the passage's pool.
    uses_lanes: bool = False  # Whether `cursor` is in the order of `LaneSampler`. Absent in earlier releases.

    @classmethod
    def parse(cls, saved: Sequence[Any]) -> "TextPosition":
        seed, cursor, offsets, *rest = saved
        return cls(seed, cursor, tuple((shard_count, row_count) for shard_count, row_count in offsets), *rest)

    @property
    def epoch(self) -> int:
        return self.cursor // PRIORITY_RANGE


class TextChunk(NamedTuple):
    passages: list[Passage]
    offsets: list[tuple[LaneOffset, ...]]  # The start of each passage's pool.
    history: ScanHistory | None = None  # Set if it has changed since the previous chunk.


def create_held_out_sampler(
    corpus: Corpus,
    select: SelectPassages,
    expected_bytes: float = 0,
    numbers_copies: bool = True,
    allows_lanes: bool = True,
) -> WindowSampler:
    """Return the sampler whose order every command uses for a local corpus. See `WindowSampler` for the arguments."""
    sampler_type = get_sampler_type(allows_lanes and should_use_lanes(corpus))
    return sampler_type(corpus, select, HELD_OUT_SEED, expected_bytes, None, numbers_copies)


def sample_passages(corpus: Corpus, select: SelectPassages, expected_bytes: float) -> Iterator[Passage]:
    """Iterate once over the selected passages, in an order of which any prefix is a sample."""
    if corpus.is_streamed:
        return ShardInterleaver(corpus, select, HELD_OUT_SEED).read_epoch()
    return create_held_out_sampler(corpus, select, expected_bytes).read_epoch()


def sample_held_out_passages(
    corpus: Corpus,
    select: SelectPassages,
    expected_tokens: int,
    allows_lanes: bool = True,
    max_empty_windows: float = math.inf,
) -> Iterator[Passage]:
    """Like `sample_passages`, for a `select` that keeps the held-out documents. Duplicates are yielded once."""
    max_chars = max(MIN_SUBSAMPLED_CHARS, MAX_DOCUMENT_FRACTION * corpus.byte_count)

    def select_subsampled(shard_index: int, document: Document, document_digest: int) -> Sequence[Document]:
        passages = select(shard_index, document, document_digest)
        if len(passages) < 2 or count_characters(document) <= max_chars:
            return passages
        limit = PRIORITY_RANGE * max(1 / HELD_OUT_MODULUS, max_chars / count_characters(document))
        return [passage for index, passage in enumerate(passages) if hash_integers(document_digest, index) < limit]

    expected_bytes = expected_tokens * CHARS_PER_TOKEN * HELD_OUT_MODULUS
    if corpus.is_streamed:
        passages = ShardInterleaver(corpus, select_subsampled, HELD_OUT_SEED, numbers_copies=False).read_epoch()
    else:
        sampler = create_held_out_sampler(corpus, select_subsampled, expected_bytes, False, allows_lanes)
        passages = sampler.read_epoch(max_empty_windows)
    served_digests: set[int] = set()
    for passage in passages:
        if (passage_digest := compute_digest(passage[-1])) not in served_digests:
            served_digests.add(passage_digest)
            yield passage


def select_split(context: int, split: HeldOutSplit, is_held_out: bool) -> SelectPassages:
    """Return a selector of the held-out documents' passages if `is_held_out`, and otherwise of the training ones."""

    def select(shard_index: int, document: Document, document_digest: int) -> Sequence[Document]:
        is_selected = split.contains(document_digest) == is_held_out
        return split_document(document, context) if is_selected else ()

    return select


class TextReader:
    """Serves chunks of a run's training text and held-out text. It runs in a separate process.

    Args:
        context: Tokens in a sequence, which sets the passages' length.
        spill_directory: The directory for temporary files.
    """

    def __init__(self, corpus: Corpus, context: int, split: HeldOutSplit, spill_directory: Path | None) -> None:
        self.corpus, self.context, self.split, self.spill_directory = corpus, context, split, spill_directory
        self._stream: Iterator[tuple[Passage, tuple[LaneOffset, ...]]] = iter(())
        self._prefetched: deque[tuple[Passage, tuple[LaneOffset, ...]]] = deque()
        self._prefetched_chars = 0
        self._failure: Exception | None = None
        self._new_history: ScanHistory | None = None
        self._thread = ThreadPoolExecutor(1)  # Reads the next window or pool while the current one is served.

    def set_split(self, split: HeldOutSplit) -> None:
        self.split = split

    def _reset_stream(self, stream: Iterator[tuple[Passage, tuple[LaneOffset, ...]]]) -> None:
        self._stream, self._prefetched, self._prefetched_chars, self._failure = stream, deque(), 0, None

    def start_training(self, position: TextPosition, history: ScanHistory, expected_tokens: int) -> None:
        """Start serving training passages from `position`."""
        select = select_split(self.context, self.split, is_held_out=False)
        if self.corpus.is_streamed:
            self._reset_stream(self._read_pools(ShardInterleaver(self.corpus, select, position.seed), position))
        else:
            expected_bytes, sampler_type = expected_tokens * CHARS_PER_TOKEN, get_sampler_type(position.uses_lanes)
            sampler = sampler_type(self.corpus, select, position.seed, expected_bytes, self.spill_directory)
            self._reset_stream(self._read_windows(sampler, position.cursor, history))

    def start_held_out(self, expected_tokens: int, allows_lanes: bool = True) -> None:
        """Start serving held-out passages. There are none unless the split is enabled."""
        select = select_split(self.context, self.split, is_held_out=True)
        passages = sample_held_out_passages(self.corpus, select, expected_tokens, allows_lanes)
        self._reset_stream((passage, ()) for passage in (passages if self.split.is_enabled else ()))

    def _defer_task(self, task: Callable[[], Any], is_needed_soon: bool) -> Callable[[], Any]:
        """Return a function that returns the result of `task`, which starts in the background if `is_needed_soon`."""
        return self._thread.submit(task).result if is_needed_soon else task

    def _read_windows(
        self, sampler: WindowSampler, start: int, history: ScanHistory
    ) -> Iterator[tuple[Passage, tuple]]:
        history = history if history.scanned else ScanHistory(range(start, start), Counter())
        get_window: Callable[[], ScanWindow]
        get_window = partial(sampler.scan_window, sampler.plan_window(start), history.scanned)
        last_cursor = start
        while True:
            window = get_window()
            self._new_history = history = history.add_window(window)
            scan_next = partial(sampler.scan_window, sampler.plan_window(window.cursors.stop), history.scanned)
            get_window = self._defer_task(scan_next, window.cursors.stop < start + sampler.expected_width)
            for passage in window.passages:
                last_cursor = passage[0]
                yield passage, ()
            self._require_text(window.cursors.stop - last_cursor)

    def _read_pools(self, interleaver: ShardInterleaver, position: TextPosition) -> Iterator[tuple[Passage, tuple]]:
        epoch, offsets = position.epoch, position.offsets or interleaver.get_first_offsets()
        pool, first_cursor = interleaver.read_pool(epoch, offsets), position.cursor
        if position.offsets and all(passage[0] != first_cursor - 1 for passage in pool.passages):
            raise UserError(f"{self.corpus.name} has changed since the run read it; set data.revision to that commit")
        last_cursor = position.cursor
        while True:
            next_epoch, next_offsets = epoch + (not pool.next_offsets), pool.next_offsets
            next_offsets = next_offsets or interleaver.get_first_offsets()
            get_pool = self._defer_task(partial(interleaver.read_pool, next_epoch, next_offsets), is_needed_soon=True)
            for passage in pool.passages:
                if passage[0] >= first_cursor:
                    last_cursor = passage[0]
                    yield passage, offsets
            self._require_text(next_epoch * PRIORITY_RANGE - last_cursor)
            pool, epoch, offsets, first_cursor = get_pool(), next_epoch, next_offsets, 0

    def _require_text(self, cursors_since_last_passage: int) -> None:
        if cursors_since_last_passage > 2 * PRIORITY_RANGE:
            raise UserError(f"data.source {self.corpus.name!r} has no text to train on")

    def prefetch(self, char_count: float) -> None:
        """Prepare the next chunk. A failure is raised by the `read_chunk` that reaches it."""
        try:
            while self._prefetched_chars < char_count and (item := next(self._stream, None)):
                self._prefetched.append(item)
                self._prefetched_chars += 1 + count_characters(item[0][-1])
        except (UserError, OSError) as error:
            self._failure = error

    def read_chunk(self, char_count: float) -> TextChunk:
        """Return the next passages, about `char_count` characters in total. Held-out text ends with an empty chunk."""
        self.prefetch(char_count)
        if self._failure and not self._prefetched:
            raise self._failure
        chunk, self._new_history = TextChunk([], [], self._new_history), None
        remaining_chars = self._prefetched_chars - char_count
        while self._prefetched and self._prefetched_chars > remaining_chars:
            passage, offsets = self._prefetched.popleft()
            chunk.passages.append(passage)
            chunk.offsets.append(offsets)
            self._prefetched_chars -= 1 + count_characters(passage[-1])
        return chunk
