"""Passages for discovery, confirmation and transfer. Each records its source document, the unit of all statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dictlearn import LanguageModel, UserError
from dictlearn.cli import ProgressBar
from dictlearn.toolkit import CHARS_PER_TOKEN, HeldOutText, TextSources, TrainingCorpusInfo, chunk_text, compute_digest

CONTEXT_LENGTH = 256
MIN_PASSAGES, MAX_PASSAGES = 4, 1024  # The minimum is in total; the maximum is per document.
MIN_DOCUMENTS, PART_PASSAGES = 8, 8  # Fewer documents are split into parts that count as documents.
MAX_SOURCES = 64  # Per split. Further documents reuse these source indices.
DEFAULT_PROSE, OTHER_GENRE, DEFAULT_CODE = "builtin:sotu", "builtin:pydoc", "builtin:stdlib"


class Passage(NamedTuple):
    text: str  # Unmodified, as in its document.
    source: int


class Splits(NamedTuple):
    """Sets of passages from different documents. `transfer` is from another genre."""

    discovery: list[Passage]
    confirmation: list[Passage]
    transfer: list[Passage]
    name: str  # The name of the discovery and confirmation text.
    transfer_name: str


def _read_documents(text: HeldOutText, token_count: int) -> list[list[str]]:
    """Return the passages of each distinct document, reading enough for `token_count` tokens plus a margin."""
    by_digest: dict[int, list[str]] = {}
    remaining = 4 * token_count // CONTEXT_LENGTH + MAX_PASSAGES
    for document in ProgressBar(f"Sampling {text.name}", text.sample_documents(4 * token_count), unit="document"):
        if not isinstance(document, str):
            raise UserError(f"--text must contain text, not token ids or chats; got {text.name}")
        if compute_digest(document) not in by_digest:
            by_digest[compute_digest(document)] = passages = list(
                chunk_text([document], CHARS_PER_TOKEN * CONTEXT_LENGTH)
            )[:MAX_PASSAGES]
            remaining -= len(passages)
        if remaining < 0 and len(by_digest) >= 2 * MAX_SOURCES:
            break
    if len(by_digest) >= MIN_DOCUMENTS:
        return list(by_digest.values())
    size = int(np.clip(sum(map(len, by_digest.values())) // MIN_DOCUMENTS, 1, PART_PASSAGES))
    return [
        passages[start : start + size] for passages in by_digest.values() for start in range(0, len(passages), size)
    ]


def _interleave_passages(documents: Sequence[list[str]]) -> list[Passage]:
    """Take random passages from the documents round-robin, so that a short prefix covers the most documents."""
    rng = np.random.default_rng(0)
    shuffled = [
        [Passage(passages[index], source % MAX_SOURCES) for index in rng.permutation(len(passages))]
        for source, passages in enumerate(documents)
    ]
    return [*HeldOutText.interleave(shuffled)]


def split_passages(
    model: LanguageModel,
    text: TextSources,
    column: str | None,
    corpora: Sequence[TrainingCorpusInfo],
    token_count: int,
    other_genre: TextSources = None,
) -> Splits:
    """Assign documents alternately to discovery and confirmation, so that every command splits a text identically.

    Args:
        corpora: The training corpora. Text that training read is excluded.
        other_genre: The text of the transfer split.
    """
    main = HeldOutText(text or DEFAULT_PROSE, column, corpora, model.tokens)
    documents = _read_documents(main, token_count)
    if sum(map(len, documents)) < MIN_PASSAGES:
        min_characters = MIN_PASSAGES * CHARS_PER_TOKEN * CONTEXT_LENGTH
        raise UserError(
            f"{main.name} is too short; expected at least {min_characters:,} characters that training did not read"
        )
    transfer = HeldOutText(other_genre or OTHER_GENRE, None, corpora, model.tokens)
    halves = _interleave_passages(documents[::2]), _interleave_passages(documents[1::2])
    return Splits(*halves, _interleave_passages(_read_documents(transfer, token_count)), main.name, transfer.name)
