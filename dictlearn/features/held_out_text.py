"""Sample text that a dictionary was not trained on."""

import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain, islice, zip_longest
from operator import itemgetter
from pathlib import Path

from ..config.schema import DataConfig
from ..errors import UserError
from ..model.tokens import TokenizedSequence, TokenizerAdapter
from ..text.corpus import Corpus, is_held_out_digest, open_corpus
from ..text.documents import CHARS_PER_TOKEN, Chat, Document, count_feature_tokens
from ..text.passages import split_document, wrap_passage
from ..text.provenance import TrainingCorpusInfo, is_local, resolve_source, sample_digests
from ..text.sampling import Passage
from ..text.shards import BUILTIN_TITLES
from ..text.stream import sample_held_out_passages, sample_passages

logger = logging.getLogger(__name__)

BATCH_SIZE, TOKENIZE_CHUNK_SIZE = 8, 64  # sequences, passages

TextSources = str | Path | Sequence[str | Path] | None  # files, directories, globs or datasets, as for data.source


def _get_display_name(source: str) -> str:
    return Path(source).name if is_local(source) else BUILTIN_TITLES.get(source, source)


class HeldOutText:
    """The documents of `text` that training did not use.

    A file that training read contributes only its held-out documents, even if it has been renamed.

    Args:
        text: Sources to read. Defaults to the dictionary's most recent training corpus.
        corpora: The dictionary's training corpora, most recent last.
        strict: Whether to raise UserError for a training corpus with no held-out split, on which metrics would be
            optimistic. Otherwise all of that corpus is read.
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
        opened = [self._open_source(source, column) for source in sources]
        self.parts = [(corpus, self._find_training_corpora(corpus)) for corpus in opened]
        self.name = ", ".join(
            "held-out " * any(by_shard) + _get_display_name(corpus.name) for corpus, by_shard in self.parts
        )

    @staticmethod
    def _complete_corpus_info(corpus: TrainingCorpusInfo) -> TrainingCorpusInfo:
        """Fill in the metadata of a corpus for which only the settings were recorded, reading it if it is local."""
        if corpus.holds_out is not None:
            return corpus
        if is_local(corpus.data.source):
            return TrainingCorpusInfo.from_corpus(corpus.open_source(), corpus.data)
        return TrainingCorpusInfo(asdict(corpus.data), holds_out=True)

    def _get_default_source(self) -> str:
        if not self.corpora:
            logger.warning(f"The dictionary records no corpus, so {self.data_config.source} is read.")
        elif self.corpora[-1].is_source_missing:
            raise UserError(
                f"the dictionary's corpus {self.data_config.source} is not there; pass a source with --text"
            )
        return self.data_config.source

    def _open_source(self, source: str, column: str | None) -> Corpus:
        recorded = next((corpus for corpus in self.corpora if corpus.data.source == resolve_source(source)), None)
        corpus = recorded.open_source(column) if recorded else open_corpus(source, column)
        return replace(corpus, unpack_ids=self.tokens.vocabulary.unpack_row) if self.unpacks_ids else corpus

    def _find_training_corpora(self, corpus: Corpus) -> list[list[TrainingCorpusInfo]]:
        """Return, for each shard of `corpus`, the training corpora that contain it and have a held-out split."""
        by_shard: list[list[TrainingCorpusInfo]] = [[] for _ in corpus.shards]
        get_sample = cache(partial(sample_digests, corpus))
        for trained in self.corpora:
            is_same, sampled = resolve_source(corpus.name) == trained.data.source, trained.sampled_digests
            shards = [
                shard
                for shard in range(len(by_shard))
                if is_same or not sampled.isdisjoint(get_sample().digests[shard])
            ]
            if shards and not trained.holds_out:
                message = f"{corpus.name} is so short that training read all of it"
                if self.strict:
                    raise UserError(f"{message}; pass another source with --text")
                logger.warning(f"{message}, so none of it is held out.")
                continue
            for shard in shards:
                by_shard[shard].append(trained)
        return by_shard

    def _sample_corpus(
        self,
        corpus: Corpus,
        by_shard: list[list[TrainingCorpusInfo]],
        split: Callable[[Document], list[Document]],
        token_count: int,
    ) -> Iterator[Passage]:
        trained_digests = set().union(*(trained.sampled_digests for trained in self.corpora if trained.holds_out))
        # Whether every document of a shard that training read is among `trained_digests`.
        is_listed = [all(trained.is_whole for trained in trained_on) for trained_on in by_shard]

        def select(shard_index: int, document: Document, document_digest: int) -> list[Document]:
            is_new = is_listed[shard_index] and document_digest not in trained_digests
            return split(document) if is_new or is_held_out_digest(document_digest) else []

        if any(by_shard):
            return sample_held_out_passages(corpus, select, token_count)
        return sample_passages(corpus, select, token_count * CHARS_PER_TOKEN)

    def _sample_passages(self, split: Callable[[Document], list[Document]], token_count: int) -> Iterator[Passage]:
        """Mix local sources in proportion to size, then interleave them with streamed ones, whose size is unknown."""
        samples = [(part[0].is_streamed, self._sample_corpus(*part, split, token_count)) for part in self.parts]
        local = heapq.merge(*(passages for is_streamed, passages in samples if not is_streamed), key=itemgetter(0))
        interleaved = zip_longest(local, *(passages for is_streamed, passages in samples if is_streamed))
        return filter(None, chain.from_iterable(interleaved))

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
            is_chats = all(isinstance(passage, Chat) for passage in chunk)
            assistant_only = self.data_config.chat_tokens == "assistant" and is_chats
            for windows in self.tokens.tokenize_passages(chunk, context, assistant_only):
                yield from (window for window in windows if len(window.ids) > 1)
