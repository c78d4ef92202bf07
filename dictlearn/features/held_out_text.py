"""Sample text that a dictionary was not trained on."""

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain, filterfalse, islice, starmap, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from ..config.schema import DataConfig
from ..errors import UserError
from ..model.token_origin import verify_tokenizer_metadata
from ..model.tokens import TokenizedSequence, TokenizerAdapter
from ..text.corpus import Corpus, open_corpus
from ..text.documents import CHARS_PER_TOKEN, Chat, Document, count_characters, count_feature_tokens
from ..text.overlap import CorpusOverlap, find_overlap, is_minor_overlap
from ..text.passages import split_document, wrap_passage
from ..text.provenance import TrainingCorpusInfo, is_local, resolve_source, sample_digests
from ..text.sampling import Passage, is_large
from ..text.shards import BUILTIN_TITLES
from ..text.stream import sample_held_out_passages, sample_passages

logger = logging.getLogger(__name__)

BATCH_SIZE, TOKENIZE_CHUNK_SIZE = 8, 64  # sequences, passages
MAX_EMPTY_WINDOWS = 3  # Ends the search for recorded documents in a large corpus that has changed.

TextSources = str | Path | Sequence[str | Path] | None  # files, directories, globs or datasets, as for data.source


def _get_display_name(source: str) -> str:
    return Path(source).name if is_local(source) else BUILTIN_TITLES.get(source, source)


class SourceText(NamedTuple):
    """One source of `HeldOutText`."""

    corpus: Corpus
    overlaps: list[CorpusOverlap]  # With the training corpora that share text with it. If empty, all of it is read.
    includes_trained: bool = False  # Whether documents that are recorded as trained on are read too.
    excluded_shards: frozenset[int] = frozenset()  # The few shards of training text in a source of other text.

    @property
    def is_unchanged(self) -> bool:
        """Whether every shard is as the training corpora that contain it had it."""
        unchanged_shards = set().union(*(overlap.unchanged_shards for overlap in self.overlaps))
        is_consistent = all(overlap.shared_shards <= overlap.unchanged_shards for overlap in self.overlaps)
        return is_consistent and len(unchanged_shards) == len(self.corpus.shards)

    def is_held_out(self, shard_index: int, document_digest: int) -> bool:
        """Return whether every training corpus that contains the shard, or else any, held the document out."""
        verdicts = [
            (shard_index in overlap.shared_shards, overlap.is_held_out(shard_index, document_digest))
            for overlap in self.overlaps
        ]
        return (True, False) not in verdicts and any(is_held_out for _, is_held_out in verdicts)


class HeldOutText:
    """The documents of `text` that training did not use.

    A source that shares text with a training corpus contributes only the documents that are known to be held out.

    Args:
        text: Sources to read. Defaults to the dictionary's most recent training corpus.
        corpora: The dictionary's training corpora, most recent last.
        strict: Whether to raise UserError for training text with no known held-out document, on which metrics would
            be optimistic. Otherwise all of it is read, and it is not named held-out.
    """

    def __init__(
        self,
        text: TextSources,
        column: str | None,
        corpora: Sequence[TrainingCorpusInfo],
        tokens: TokenizerAdapter,
        strict: bool = False,
    ) -> None:
        self.tokens, self.strict = tokens, strict
        # A dictionary of format 1 was trained on rows of token ids without unpacking, and held out whole rows.
        self.unpacks_ids = all(corpus.holds_out is not None for corpus in corpora)
        self.corpora = [self._complete_corpus_info(corpus) for corpus in corpora]
        self.data_config = self.corpora[-1].data if corpora else DataConfig()
        self.wraps_as_training = not text
        sources = [str(text)] if isinstance(text, str | Path) else [*map(str, text or [self._get_default_source()])]
        self.parts = [self._match_source(self._open_source(source, column), column) for source in sources]
        self.name = ", ".join(
            "held-out " * bool(part.overlaps) + _get_display_name(part.corpus.name) for part in self.parts
        )

    @staticmethod
    def _complete_corpus_info(corpus: TrainingCorpusInfo) -> TrainingCorpusInfo:
        """Fill in the metadata of a corpus for which only the settings were recorded, reading it if it is local."""
        if corpus.holds_out is not None:
            return corpus
        if is_local(corpus.data.source):
            return TrainingCorpusInfo.from_corpus(corpus.open_source(), corpus.data).with_extra_digests(())
        return TrainingCorpusInfo(asdict(corpus.data), holds_out=True)

    def _get_default_source(self) -> str:
        if not self.corpora:
            logger.warning(f"The dictionary records no corpus, so {self.data_config.source} is read.")
        elif self.corpora[-1].is_source_missing:
            raise UserError(
                f"the dictionary's corpus {self.data_config.source} does not exist; pass a source with --text"
            )
        return self.data_config.source

    def _open_source(self, source: str, column: str | None) -> Corpus:
        recorded = next((corpus for corpus in self.corpora if corpus.data.source == resolve_source(source)), None)
        corpus = recorded.open_source(column) if recorded else open_corpus(source, column)
        verify_tokenizer_metadata(corpus, self.tokens)
        return replace(corpus, unpack_ids=self.tokens.vocabulary.unpack_row) if self.unpacks_ids else corpus

    def _match_source(self, corpus: Corpus, column: str | None) -> SourceText:
        """Find the training text in `corpus`, and check that it has a document that is known to be held out."""
        get_sample = cache(partial(sample_digests, corpus))
        pairs = [(trained, find_overlap(corpus, column, get_sample, trained)) for trained in self.corpora]
        pairs = [(trained, overlap) for trained, overlap in pairs if overlap.shared_shards]
        source = SourceText(corpus, [overlap for _, overlap in pairs])
        if not pairs or (corpus.is_streamed and source.is_unchanged):
            return source
        shared_shards = set().union(*(overlap.shared_shards for overlap in source.overlaps))
        if is_minor_overlap(corpus, get_sample(), shared_shards):
            return SourceText(corpus, [], excluded_shards=frozenset(shared_shards))
        sampled = ((index, digest) for index, digests in get_sample().by_shard.items() for digest in digests)
        scanned = () if corpus.is_streamed else self._sample_source(source, lambda document: [document], 0)
        if any(starmap(source.is_held_out, sampled)) or any(scanned):
            if not source.is_unchanged and any(trained.files for trained, _ in pairs):
                logger.warning(
                    f"Files of {corpus.name} differ in size or modification time from those of training. Of those "
                    "files, only the held-out documents whose checksums were recorded are read."
                )
            return source
        if all(trained.holds_out for trained, _ in pairs):
            message = f"{corpus.name} has training text, and none of its documents is known to be held out"
        else:
            message = f"{corpus.name} has no held-out split, so training read all of it"
        if self.strict:
            raise UserError(f"{message}; pass another source with --text")
        logger.warning(f"{message}. It is read entirely, and is not held-out text.")
        return SourceText(corpus, [], includes_trained=True)

    def _sample_source(
        self, source: SourceText, split: Callable[[Document], list[Document]], token_count: int
    ) -> Iterator[Passage]:
        def select_held_out(shard_index: int, document: Document, document_digest: int) -> list[Document]:
            is_selected = document_digest not in trained_digests and source.is_held_out(shard_index, document_digest)
            return split(document) if is_selected else []

        def select_any(shard_index: int, document: Document, document_digest: int) -> list[Document]:
            is_excluded = shard_index in source.excluded_shards or document_digest in trained_digests
            return [] if is_excluded else split(document)

        trained_digests: set[int] = set()
        if not source.includes_trained:
            for trained in self.corpora:
                trained_digests.update(filterfalse(trained.split.contains, trained.sampled_digests))
        if not source.overlaps:
            return sample_passages(source.corpus, select_any, token_count * CHARS_PER_TOKEN)
        is_limited = is_large(source.corpus) and not source.is_unchanged
        max_empty_windows = MAX_EMPTY_WINDOWS if is_limited else math.inf
        return sample_held_out_passages(source.corpus, select_held_out, token_count, True, max_empty_windows)

    def _sample_passages(self, split: Callable[[Document], list[Document]], token_count: int) -> Iterator[Passage]:
        """Mix local sources in proportion to size, then interleave them with streamed ones, whose size is unknown."""
        samples = [(part.corpus.is_streamed, self._sample_source(part, split, token_count)) for part in self.parts]
        local = heapq.merge(*(passages for is_streamed, passages in samples if not is_streamed), key=itemgetter(0))
        return self.interleave([local, *(passages for is_streamed, passages in samples if is_streamed)])

    @staticmethod
    def interleave(sources: Iterable[Iterable[Any]]) -> Iterator[Any]:
        """Take one item from each of `sources` in turn, so that a short prefix covers the most of them."""
        return filter(None, chain.from_iterable(zip_longest(*sources)))

    def sample_documents(self, expected_tokens: int) -> Iterator[Document]:
        """Yield whole documents, ordered so that any prefix is a sample of all the text."""
        return (document for *_, document in self._sample_passages(lambda document: [document], expected_tokens))

    def sample_batches(self, context: int, token_count: int) -> Iterator[list[TokenizedSequence]]:
        """Yield batches of sequences of at most `context` tokens, up to about `token_count` tokens in total.

        Passages of the default source are wrapped as they were in training.
        """
        sequences, remaining_tokens = self._sample_sequences(context, token_count), token_count
        while remaining_tokens > 0 and (
            batch := list(islice(sequences, min(BATCH_SIZE, -(-remaining_tokens // context))))
        ):
            remaining_tokens -= sum(count_feature_tokens(sequence.ids) for sequence in batch)
            yield batch
        if remaining_tokens == token_count:
            raise UserError(f"no tokens were sampled from {self.name}; pass another source with --text")

    def _sample_sequences(self, context: int, token_count: int) -> Iterator[TokenizedSequence]:
        data = self.data_config if self.wraps_as_training else DataConfig()
        passages = self._sample_passages(partial(split_document, context=context), token_count)
        while chunk := [wrap_passage(text, cursor, data) for cursor, *_, text in islice(passages, TOKENIZE_CHUNK_SIZE)]:
            yield from (window for window in self._tokenize_passages(chunk, context) if len(window.ids) > 1)

    def _tokenize_passages(self, passages: list[Document], context: int) -> Iterator[TokenizedSequence]:
        is_chats = all(isinstance(passage, Chat) for passage in passages)
        assistant_only = self.data_config.chat_tokens == "assistant" and is_chats
        return chain.from_iterable(self.tokens.tokenize_passages(passages, context, assistant_only))

    def sample_windows(self, context: int, token_count: int) -> list[tuple[int, TokenizedSequence]]:
        """Return (document index, unwrapped sequence) pairs of about `token_count` tokens, from many documents."""
        by_document, windows, char_count = [], [], 0
        for index, document in enumerate(self.sample_documents(token_count)):
            passages = split_document(document, context)
            by_document.append([(index, passage) for passage in passages])
            char_count += sum(map(count_characters, passages[:1]))
            if char_count >= token_count * CHARS_PER_TOKEN:
                break
        for index, passage in self.interleave(by_document):
            for window in self._tokenize_passages([passage], context):
                windows.append((index, window))
                token_count -= len(window.ids)
            if token_count <= 0:
                break
        return windows
