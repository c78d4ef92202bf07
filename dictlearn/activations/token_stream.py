"""A run's token sequences, which are the same on every rank.

A worker process of rank 0 reads the text. Each rank's tokenizer worker encodes a shard of every text chunk, and the
ranks all-gather the ids. While the ranks train, the next chunk is tokenized and the one after it is read.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from ..config.schema import Config
from ..distributed import DistributedContext
from ..errors import UserError
from ..model.passage_encoder import InvalidPassageError, PassageEncoder, TokenSequences
from ..model.tokens import TokenizerAdapter
from ..text.corpus import Corpus, HeldOutSplit
from ..text.documents import CHARS_PER_TOKEN, count_characters
from ..text.history import ScanHistory, describe_history, verify_history
from ..text.lanes import should_use_lanes
from ..text.sampling import PRIORITY_RANGE
from ..text.shards import InvalidRowError
from ..text.stream import TextChunk, TextPosition, TextReader
from ..worker import Worker

CHUNK_MARGIN = 1.03  # So that one text chunk usually suffices for an activation chunk.
MIN_CHUNK_TOKENS = 256
MAX_CHUNK_CHARS = 1 << 25


class TokenStream:
    """Reads and tokenizes a corpus in worker processes. Every rank must make the same calls, in the same order."""

    def __init__(
        self,
        corpus: Corpus,
        split: HeldOutSplit,
        tokenizer: TokenizerAdapter,
        config: Config,
        ranks: DistributedContext,
        stop: Event,
        spill_directory: Path | None,
    ) -> None:
        self.corpus, self.config, self.ranks = corpus, config, ranks
        self.epoch_tokens: int | None = None  # An estimate.
        self._history, self._history_seed = ScanHistory(range(0), Counter()), config.seed
        self.split, self._uses_lanes = split, should_use_lanes(corpus)
        create_reader = partial(TextReader, corpus, config.data.context, split, spill_directory)
        self._reader = Worker(create_reader, stop, {}) if ranks.is_main_process else None
        thread_count = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        environment = {"RAYON_NUM_THREADS": str(min(thread_count, 32))}
        self._encoder = PassageEncoder.start_worker(tokenizer, config.data, stop, environment)
        self._reset_queue(None)

    def _reset_queue(self, position: TextPosition | None) -> None:
        self._first_position = self._position = position
        self._queue = TokenSequences.from_lists([])
        self._queued_positions: list[tuple[int, tuple]] = []  # Each queued passage's cursor and pool offsets.
        self._pending: TextChunk | None = None  # The chunk that is being tokenized.
        self._char_count = self._token_count = 0  # Totals over all chunks since the last reset.

    def close(self) -> None:
        for worker in filter(None, (self._reader, self._encoder)):
            worker.close()

    def describe_history(self) -> dict[str, Any]:
        history = describe_history(self.corpus, self._history_seed, self._history, self._uses_lanes)
        return history | {"extra_digests": sorted(self.split.extra_digests)}

    def verify_history(self, saved: dict[str, Any]) -> None:
        """Verify the corpus against `saved`, and continue with the order and the split that the run started with."""
        if "scanned" in saved:
            self._uses_lanes = saved.get("uses_lanes", False)
        self.split = self.split._replace(extra_digests=frozenset(saved.get("extra_digests", ())))
        if self._reader:
            self._history, self._history_seed = verify_history(self.corpus, saved), saved.get("seed", self.config.seed)
            self._reader.submit("set_split", self.split)

    def parse_position(self, saved: Sequence[Any]) -> TextPosition:
        """Return the position that `saved` stores, or the run's first position if it is empty."""
        return TextPosition.parse(saved) if saved else TextPosition(self.config.seed, uses_lanes=self._uses_lanes)

    def _estimate_chars(self, token_count: int) -> float:
        chars_per_token = self._char_count / max(1, self._token_count) or CHARS_PER_TOKEN
        return min(MAX_CHUNK_CHARS, CHUNK_MARGIN * chars_per_token * max(MIN_CHUNK_TOKENS, token_count))

    def _start_chunk(self, token_count: int) -> TextChunk:
        """Read and broadcast text for about `token_count` tokens, and start tokenizing this rank's shard."""
        chunk = None
        with self.ranks.synchronize_errors():
            if self._reader:
                self._reader.submit("read_chunk", self._estimate_chars(token_count))
                chunk = self._reader.wait_for_result("Scanning text")
                self._history = chunk.history or self._history
        chunk = self.ranks.broadcast_object(chunk)
        shard = self.ranks.get_shard_range(len(chunk.passages))
        self._encoder.submit("encode_passages", chunk.passages[shard.start : shard.stop])
        return chunk

    def _finish_chunk(self, chunk: TextChunk) -> None:
        """Wait for the tokenization of `chunk`, and append the sequences of all ranks to the queue."""
        with self.ranks.synchronize_errors():
            try:
                local_sequences = self._encoder.wait_for_result("Tokenizing")
            except InvalidPassageError as error:
                cause, (_, shard_index, location, _) = error.args
                description = self.corpus.shards[shard_index].describe_location(location)
                raise InvalidRowError(f"{description}: {cause}", shard_index) from None
        sequences = TokenSequences.concatenate(self.ranks.all_gather_object(local_sequences))
        self._queue = TokenSequences.concatenate([self._queue, sequences])
        self._queued_positions += [(passage[0], offsets) for passage, offsets in zip(chunk.passages, chunk.offsets)]
        self._char_count += sum(count_characters(passage[-1]) for passage in chunk.passages)
        self._token_count += sequences.token_count

    def _dequeue_passages(self, token_count: int) -> tuple[TokenSequences, tuple[int, tuple] | None]:
        """Dequeue whole passages that contain `token_count` counted tokens, or all that remain.

        Returns:
            The sequences, and the last passage's cursor and pool offsets, or None if there is no passage.
        """
        while (missing_count := token_count - self._queue.token_count) > 0:
            chunk, self._pending = self._pending or self._start_chunk(missing_count), None
            if not chunk.passages:
                break
            self._finish_chunk(chunk)
            self._estimate_epoch_tokens()
        sequences, self._queue = self._queue.split_after(token_count)
        passage_count = len(sequences.sequence_counts)
        last_position = self._queued_positions[passage_count - 1] if passage_count else None
        del self._queued_positions[:passage_count]
        return sequences, last_position

    def _estimate_epoch_tokens(self) -> None:
        if not (start := self._first_position):
            return
        cursor, offsets = self._queued_positions[-1]
        if not self._token_count and cursor > start.cursor + 2 * PRIORITY_RANGE:
            uses_all_tokens = self.config.data.chat_tokens == "all"
            expected = "sequence of two tokens or more" if uses_all_tokens else "turn of the assistant"
            raise UserError(f"data.source {self.corpus.name!r} has no {expected}")
        epoch_count = (cursor + 1 - start.cursor) / PRIORITY_RANGE
        # A streamed dataset's cursors measure progress only over whole epochs.
        is_measurable = not offsets or (not start.offsets and epoch_count > 1)
        if is_measurable:
            self.epoch_tokens = round(self._token_count / epoch_count)

    def read_training(
        self, position: TextPosition, token_count: int, is_last: bool
    ) -> tuple[TokenSequences, TextPosition]:
        """Return the sequences at `position` and the next position. Unless `is_last`, prefetch the next sequences."""
        if position != self._position:
            self._reset_queue(position)
            self._history_seed, self._uses_lanes = position.seed, position.uses_lanes
            if self._reader:
                expected_tokens = self.config.source_batch_count * self.config.batch_size
                self._reader.submit("start_training", position, self._history, expected_tokens)
        sequences, last_position = self._dequeue_passages(token_count)
        assert last_position
        self._position = position._replace(cursor=last_position[0] + 1, offsets=last_position[1])
        missing_count = token_count - self._queue.token_count
        if not is_last and not self._pending and missing_count > 0:
            self._pending = self._start_chunk(missing_count)
            if self._reader:
                self._reader.submit("prefetch", self._estimate_chars(token_count))
        return sequences, self._position

    def read_held_out(self, token_count: int, chunk_tokens: int) -> Iterator[TokenSequences]:
        """Yield about `token_count` held-out tokens, or all if there are fewer, `chunk_tokens` at a time."""
        self._reset_queue(None)
        if self._reader:
            self._reader.submit("start_held_out", token_count, self._uses_lanes)
        while token_count > 0 and (sequences := self._dequeue_passages(min(token_count, chunk_tokens))[0]).token_count:
            token_count -= sequences.token_count
            yield sequences
