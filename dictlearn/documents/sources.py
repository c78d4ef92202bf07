"""Read and tokenize the documents of a corpus, or of a list in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..features.inputs import tokenize_prompts
from ..model.token_origin import verify_tokenizer_metadata
from ..model.tokens import TokenizedSequence, TokenizerAdapter
from ..text.corpus import Corpus, open_corpus
from ..text.documents import CHARS_PER_TOKEN, Chat, Document, count_characters
from ..text.readers import Location
from ..text.stream import sample_passages

BATCH_CHARS, BATCH_DOCUMENTS = 1 << 16, 1024  # limits of what is tokenized in one call

# A file, a directory, a glob or a dataset, as for data.source; or texts, chats or lists of token ids in memory.
Texts = str | Path | Iterable[Any]


class SourceDocument(NamedTuple):
    source: str | None  # the file and the row; None for a text in memory
    sequence: TokenizedSequence


def _describe_row(corpus: Corpus, shard_index: int, location: Location) -> str:
    """Name a row without reading its file, as converting a byte offset to a line would."""
    return corpus.shards[shard_index].describe_location(f"byte {location}" if isinstance(location, int) else location)


def _read_rows(corpus: Corpus, token_count: int | None) -> Iterator[tuple[str | None, Document]]:
    """Yield all documents in order, or if `token_count` is set in an order of which any prefix is a sample."""
    if token_count is None:
        rows = ((index, *row) for index in range(len(corpus.shards)) for row in corpus.read_rows(index))
    else:
        passages = sample_passages(corpus, lambda _, document, __: [document], token_count * CHARS_PER_TOKEN)
        rows = (passage[1:] for passage in passages)
    return ((_describe_row(corpus, index, location), document) for index, location, document in rows)


def _list_prompts(texts: Iterable[Any]) -> Iterator[tuple[str | None, Any]]:
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise UserError(f"got a {type(texts).__name__}; expected its column of texts")
    for index, text in enumerate(texts):
        if isinstance(text, Mapping | Path) or not isinstance(text, Iterable):
            raise UserError(f"item {index} is {text!r:.40}; expected a text, a chat or a list of token ids")
        yield None, text


def _tokenize_documents(tokens: TokenizerAdapter, documents: list[Document]) -> list[TokenizedSequence]:
    """Tokenize documents of a corpus. Unlike prompts, token ids get BOS, and chats get no generation header."""

    def convert_document(document: Document) -> Any:
        if isinstance(document, Chat):
            return tokens.encode_chat(document).text
        return document if isinstance(document, str) else tokens.bos_ids + document

    return tokenize_prompts(tokens, [*map(convert_document, documents)])


def _batch_rows(rows: Iterator[tuple[str | None, Any]]) -> Iterator[list[tuple[str | None, Any]]]:
    batch, char_count = [], 0
    for row in rows:
        batch.append(row)
        char_count += count_characters(row[1])
        if char_count >= BATCH_CHARS or len(batch) >= BATCH_DOCUMENTS:
            yield batch
            batch, char_count = [], 0
    if batch:
        yield batch


def read_documents(
    tokens: TokenizerAdapter, texts: Texts, column: str | None, token_count: int | None
) -> Iterator[SourceDocument]:
    """Open `texts`, and return an iterator over its tokenized documents. Training documents are included.

    Args:
        token_count: Stop after the document that reaches this many tokens. A corpus is then sampled at random.
    """
    if isinstance(texts, str | Path):
        if " " in str(texts) and "/" not in str(texts) and not (os.path.exists(texts) or glob(str(texts))):
            raise UserError(f"there is no file {str(texts)[:60]!r}; to pass one text, put it in a list")
        corpus = open_corpus(str(texts), column)
        verify_tokenizer_metadata(corpus, tokens)
        rows = _read_rows(replace(corpus, unpack_ids=tokens.vocabulary.unpack_row), token_count)
    else:
        rows = _list_prompts(texts)
    tokenize = _tokenize_documents if isinstance(texts, str | Path) else tokenize_prompts

    def iterate_documents() -> Iterator[SourceDocument]:
        read_count = 0
        for batch in _batch_rows(rows):
            for (source, _), sequence in zip(batch, tokenize(tokens, [document for _, document in batch])):
                yield SourceDocument(source, sequence)
                read_count += len(sequence.ids)
                if token_count is not None and read_count >= token_count:
                    return
        if not read_count:
            raise UserError(f"{texts if isinstance(texts, str | Path) else 'the list of texts'} has no document")

    return iterate_documents()
