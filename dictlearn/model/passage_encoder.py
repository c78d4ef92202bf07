"""Encodes passages as flat arrays of token ids for training. It runs in a worker process and does not import torch."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from ..config.schema import DataConfig
from ..errors import UserError
from ..text.documents import Document, MaskedTokenIds
from ..text.passages import wrap_passage
from ..text.sampling import Passage
from ..worker import PolledProgressBar, ThreadWorker, Worker, pickle_for_worker
from .tokens import TokenizerAdapter
from .vocabulary import Vocabulary

PROBE_TEXT = "  A naïve probe,\twith 1234 日本語 🙂\n\n    and code(x).  "
MAX_BATCH_SIZE = 4096  # Texts per tokenizer call. It bounds the tokenizer's output, about 100 bytes per token.


class InvalidPassageError(UserError):
    """A passage cannot be encoded. `args` holds the error message and the `Passage`."""


class TokenSequences(NamedTuple):
    """The concatenated token sequences of consecutive passages."""

    ids: np.ndarray  # [tokens], int32
    is_counted: np.ndarray  # [tokens]: false for the first token, the prefix and tokens outside data.chat_tokens.
    lengths: np.ndarray  # [sequences]
    sequence_counts: np.ndarray  # [passages]

    @classmethod
    def from_lists(cls, by_passage: Sequence[Sequence[list[int]]], prefix_length: int = 1) -> TokenSequences:
        sequences = list(chain.from_iterable(by_passage))
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        ids = np.fromiter(chain.from_iterable(sequences), np.int32, lengths.sum())
        starts, is_counted = np.cumsum(lengths) - lengths, np.ones(len(ids), bool)
        for start, sequence in zip(starts, sequences):
            if isinstance(sequence, MaskedTokenIds):
                is_counted[start : start + len(sequence)] = sequence.mask
        is_counted[starts[:, None] + np.arange(max(1, prefix_length))] = False
        return cls(ids, is_counted, lengths, np.fromiter(map(len, by_passage), np.int64, len(by_passage)))

    @classmethod
    def concatenate(cls, parts: Sequence[TokenSequences]) -> TokenSequences:
        return cls(*map(np.concatenate, zip(*parts)))

    @property
    def token_count(self) -> int:
        return int(np.count_nonzero(self.is_counted))

    def split_after(self, token_count: int) -> tuple[TokenSequences, TokenSequences]:
        """Split after the fewest leading passages that contain `token_count` counted tokens, or after all passages."""
        sequence_bounds = np.r_[0, np.cumsum(self.sequence_counts)]
        token_bounds = np.r_[0, np.cumsum(self.lengths)][sequence_bounds]
        counted_bounds = np.r_[0, np.cumsum(self.is_counted)][token_bounds]
        passage_count = min(int(np.searchsorted(counted_bounds, token_count)), len(self.sequence_counts))
        token_bound = token_bounds[passage_count]
        split_indices = token_bound, token_bound, sequence_bounds[passage_count], passage_count
        head = TokenSequences(*(array[:index] for array, index in zip(self, split_indices)))
        return head, TokenSequences(*(array[index:] for array, index in zip(self, split_indices)))

    def to_lists(self) -> list[list[int]]:
        return [ids.tolist() for ids in np.split(self.ids, np.cumsum(self.lengths))[:-1]]


class PassageEncoder:
    """Produces the same ids as `TokenizerAdapter.tokenize_passages`, with the Rust backend and without offsets.

    `load_tokens` imports transformers, so it is called only for chats, or if the backend does not encode
    `probe_text` as `probe_ids`.
    """

    def __init__(
        self,
        data: DataConfig,
        vocabulary: Vocabulary,
        load_tokens: Callable[[], TokenizerAdapter],
        pickled_backend: bytes,
        probe_text: str,
        probe_ids: list[int],
    ) -> None:
        self.data, self.vocabulary, self._load_tokens = data, vocabulary, load_tokens
        self.backend: Any = pickle.loads(pickled_backend)
        if self.backend:
            self.backend.no_truncation()
            self.backend.no_padding()
            if self.backend.encode(probe_text, add_special_tokens=False).ids != probe_ids:
                self.backend = None

    @classmethod
    def create_factory(cls, tokens: TokenizerAdapter, data: DataConfig) -> Callable[[], PassageEncoder] | None:
        """Return a constructor that can be sent to a worker process, or None if the tokenizer cannot be."""
        if not (pickled_tokens := pickle_for_worker(tokens)):
            return None
        backend, probe_text, probe_ids = None, "", []
        with suppress(UserError):  # A model without a tokenizer still accepts token ids.
            backend = getattr(tokens.tokenizer, "backend_tokenizer", None)
            probe_text = PROBE_TEXT + " ".join(tokens.tokenizer.all_special_tokens[:4])
            probe_ids = tokens.tokenizer(probe_text, add_special_tokens=False)["input_ids"]
        load_tokens = partial(pickle.loads, pickled_tokens)
        return partial(cls, data, tokens.vocabulary, load_tokens, pickle.dumps(backend), probe_text, probe_ids)

    @classmethod
    def start_worker(
        cls, tokens: TokenizerAdapter, data: DataConfig, stop: Event, environment: Mapping[str, str]
    ) -> Worker | ThreadWorker:
        """Start an encoder in a child process, or in a thread if a child cannot import the tokenizer's class."""
        if create_encoder := cls.create_factory(tokens, data):
            return Worker(create_encoder, stop, environment)
        return ThreadWorker(cls(data, tokens.vocabulary, lambda: tokens, pickle.dumps(None), "", []), stop)

    @cached_property
    def tokens(self) -> TokenizerAdapter:
        return self._load_tokens()

    def _split_ids(self, ids: list[int]) -> list[list[int]]:
        self.vocabulary.check_ids(ids)
        windows = self.vocabulary.split_windows(ids, self.data.context)
        return [self.vocabulary.bos_ids + ids[window] for window in windows]

    def _encode_documents(self, documents: list[Document]) -> list[list[list[int]]]:
        vocabulary, assistant_only = self.vocabulary, self.data.chat_tokens == "assistant"
        texts = [document.encode(errors="replace").decode() for document in documents if isinstance(document, str)]
        if self.backend and len(texts) == len(documents) and not assistant_only:
            rows = (encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False))
            return [self._split_ids(ids[: vocabulary.count_without_trailing_special(ids)]) for ids in rows]
        id_rows = [document for document in documents if isinstance(document, list)]
        if len(id_rows) == len(documents) and not assistant_only:
            return [self._split_ids(vocabulary.strip_padding(ids)) for ids in id_rows]
        windows = self.tokens.tokenize_passages(documents, self.data.context, assistant_only)
        return [[window.ids for window in passage_windows] for passage_windows in windows]

    def _encode_batch(self, passages: Sequence[Passage]) -> TokenSequences:
        documents = [wrap_passage(document, cursor, self.data) for cursor, *_, document in passages]
        try:
            return TokenSequences.from_lists(self._encode_documents(documents), len(self.vocabulary.bos_ids))
        except UserError:
            for passage, document in zip(passages, documents):
                try:
                    self._encode_documents([document])
                except UserError as error:
                    raise InvalidPassageError(str(error), passage) from None
            raise

    def encode_passages(self, passages: Sequence[Passage]) -> TokenSequences:
        """Encode `passages` in batches. Raise InvalidPassageError for the first passage that cannot be encoded."""
        starts = range(0, max(1, len(passages)), MAX_BATCH_SIZE)
        batches: list[TokenSequences] = []
        with PolledProgressBar("Tokenizing", lambda: (len(batches), len(starts))):
            for start in starts:
                batches.append(self._encode_batch(passages[start : start + MAX_BATCH_SIZE]))
        return TokenSequences.concatenate(batches)
