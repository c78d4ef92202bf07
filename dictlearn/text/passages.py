"""Splitting text into passages and wrapping it to a fixed width."""

import re
from collections.abc import Iterable, Iterator

from ..config.schema import DataConfig
from ..errors import UserError
from .documents import CHARS_PER_TOKEN, Chat, Document

DRAW_RANGE = 1 << 20


def wrap_text(text: str, width: int) -> str:
    """Remove the line breaks, then break at the last space within `width` characters.

    A word longer than `width` gets a separate line.
    """
    return "\n".join(re.findall(rf"\S.{{0,{width - 1}}}(?= |$)|\S+", " ".join(text.split())))


def chunk_text(chunks: Iterable[str], max_chars: int) -> Iterator[str]:
    """Join `chunks` and yield pieces of at most `max_chars` characters, split at a line break or else a space."""
    buffer = ""
    for chunk in chunks:
        buffer, start = buffer + chunk, 0
        while len(buffer) - start > max_chars:
            ends = (buffer.rfind(separator, start + max_chars // 2, start + max_chars + 1) for separator in "\n ")
            end = next((end for end in ends if end > start), start + max_chars)
            if buffer[start:end].strip():
                yield buffer[start:end].strip("\n")
            start = end + buffer[end].isspace()
        buffer = buffer[start:]
    if buffer.strip():
        yield buffer.strip("\n")


def split_document(document: Document, context: int) -> list[Document]:
    """Split `document` into passages of about `context` tokens. A chat is one passage."""
    if isinstance(document, str):
        max_chars = CHARS_PER_TOKEN * context
        return [document.strip("\n")] if len(document) <= max_chars else list(chunk_text([document], max_chars))
    if isinstance(document, Chat):
        return [document]
    return [document[start : start + context] for start in range(0, len(document), context)]


def wrap_passage(passage: Document, cursor: int, data: DataConfig) -> Document:
    """Wrap a fraction `data.wrap_share` of the passages. `cursor` determines the selection and the width."""
    width_draw, wrap_draw = divmod(cursor, DRAW_RANGE)
    if data.wrap_share and not isinstance(passage, str):
        raise UserError("token ids and chats cannot be rewrapped; set data.wrap_share to 0")
    if wrap_draw >= data.wrap_share * DRAW_RANGE or not isinstance(passage, str):
        return passage
    return wrap_text(passage, data.wrap_widths[width_draw % len(data.wrap_widths)])
