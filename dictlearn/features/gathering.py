"""Gather records from text, on one rank or several, with checkpoints from which a stopped job continues."""

import logging
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..dictionary.module import Dictionary
from ..distributed import DistributedContext
from ..errors import CorruptFileError
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence
from ..progress import ProgressBar
from ..storage.tensor_files import open_tensors
from ..text.corpus import compute_digest
from ..text.documents import count_feature_tokens
from .encoding import encode_batch
from .examples import CollectedExamples, ExampleCollector
from .record_files import RecordsMetadata, read_examples, write_examples
from .records import Records

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 60.0
MAX_CHECKPOINT_FRACTION = 0.05  # of the time; a slow checkpoint lengthens the interval
CHECKPOINT_NAME = "checkpoint.safetensors"

Batches = Iterator[list[TokenizedSequence]]


class StreamPosition(NamedTuple):
    """The batches that all ranks together have read."""

    batch_count: int = 0
    token_count: int = 0
    digest: int = 0  # of their token ids, which tells whether a checkpoint is of the same text

    def advance(self, batch: list[TokenizedSequence]) -> "StreamPosition":
        token_count = self.token_count + sum(count_feature_tokens(sequence.ids) for sequence in batch)
        digest = compute_digest([token for sequence in batch for token in sequence.ids], self.digest)
        return StreamPosition(self.batch_count + 1, token_count, digest)


class GatheringJob:
    """Collects the records of every feature. Stops and the number of ranks affect only how ties are broken.

    Args:
        open_batches: Returns the text's batches, the same on each call and rank, and its display name.
        directory: Holds the checkpoint and the ranks' partial results. With None, there are no checkpoints and
            `ranks` must be one rank.
    """

    def __init__(
        self,
        model: LanguageModel,
        dictionary: Dictionary,
        open_batches: Callable[[], tuple[Batches, str]],
        ranks: DistributedContext | None = None,
        directory: Path | None = None,
    ) -> None:
        model.unembedding  # noqa: B018  (raises for an unsupported unembedding before any text is read)
        self.model, self.dictionary, self.directory = model, dictionary, directory
        self.open_batches, self.ranks = open_batches, ranks or DistributedContext()
        self.batches, text_name = open_batches()
        self.about = RecordsMetadata(dictionary.compute_fingerprint(), text_name, 0)
        self.collector, self.position = ExampleCollector(dictionary.b_enc.numel()), StreamPosition()

    def _resume(self, path: Path) -> None:
        """Load the checkpoint at `path` and skip its batches, if it is of these weights and this text."""
        with open_tensors(path) as file:
            metadata = file.metadata()
        saved, collected = StreamPosition(*map(int, metadata["position"].split())), read_examples(path)
        position = StreamPosition()
        for batch in ProgressBar("Skipping gathered text", islice(self.batches, saved.batch_count), unit="batch"):
            position = position.advance(batch)
        if position != saved or metadata["dictionary"] != self.about.dictionary:
            logger.warning("The unfinished records in %s are of other text or weights; starting again.", path.parent)
            self.batches, _ = self.open_batches()
            return
        self.position = position
        self.collector.merge(collected)
        if not self.ranks.is_main_process:
            self.collector.reset_counts()

    def _write_state(self, path: Path) -> None:
        collected = self.collector.get_result()
        position = {"position": " ".join(map(str, self.position))}
        write_examples(path, self.about._replace(tokens=collected.token_count), collected, position)

    def _merge_ranks(self) -> None:
        """Move the counts and the examples of all ranks to rank 0."""
        if not self.directory:
            return
        paths = {rank: self.directory / f"rank-{rank}.safetensors" for rank in range(1, self.ranks.world_size)}
        with self.ranks.synchronize_errors():
            if not self.ranks.is_main_process:
                self._write_state(paths[self.ranks.rank])
                self.collector.reset_counts()
        with self.ranks.synchronize_errors():
            for path in paths.values() if self.ranks.is_main_process else ():
                self.collector.merge(read_examples(path))

    def _save_checkpoint(self, path: Path) -> float:
        """Write the state of all ranks to `path`, and return the time at which the next checkpoint is due."""
        start_time = time.monotonic()
        self._merge_ranks()
        with self.ranks.synchronize_errors():
            if self.ranks.is_main_process:
                self._write_state(path)
        return time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - start_time) / MAX_CHECKPOINT_FRACTION)

    def _collect_examples(self, token_count: int) -> CollectedExamples:
        checkpoint, ranks = self.directory and self.directory / CHECKPOINT_NAME, self.ranks
        due_time = time.monotonic() + CHECKPOINT_SECONDS
        initial = min(token_count, self.position.token_count)
        with ProgressBar("Gathering examples", total=token_count, initial=initial, unit="tok", unit_scale=True) as bar:
            while batches := list(islice(self.batches, ranks.world_size)):
                for batch in batches[ranks.rank : ranks.rank + 1]:
                    encoded = encode_batch(self.model, {"": self.dictionary}, [sequence.ids for sequence in batch])
                    self.collector.add_batch(batch, encoded.to_csr_matrix(), int(encoded.keep_mask.sum()))
                for batch in batches:
                    self.position = self.position.advance(batch)
                bar.update(min(token_count, self.position.token_count) - bar.n)
                if checkpoint and ranks.all_reduce_any(time.monotonic() >= due_time):
                    due_time = self._save_checkpoint(checkpoint)
        self._merge_ranks()
        return self.collector.get_result()

    def run(self, token_count: int) -> Records:
        """Read the text, of about `token_count` tokens. The result is complete only on rank 0."""
        if self.directory and (self.directory / CHECKPOINT_NAME).exists():
            try:
                self._resume(self.directory / CHECKPOINT_NAME)
            except CorruptFileError as error:
                logger.warning("%s. Starting again.", error)
        collected = self._collect_examples(token_count)
        return Records(self.model, self.dictionary, self.about._replace(tokens=collected.token_count), collected)
