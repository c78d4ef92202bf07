"""Conversion of dataset rows to documents. A document is a text, a list of token ids or a chat."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from ..errors import UserError

DEFAULT_COLUMNS = ["text", "input_ids", "messages", "conversations"]  # Tried in order if no column is specified.
LAYOUT_COLUMNS = "attention_mask", "position_ids", "seq_lengths"  # Columns that delimit a row's documents.
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"  # The name depends on the template or the server.
BODY_FIELDS = "content", "tool_calls", *REASONING_FIELDS
CHARS_PER_TOKEN = 4  # Sizes passages so that most fit in one sequence. Longer ones continue in the next.


class Chat(NamedTuple):
    """A list of messages. Its `str` is hashed for the held-out split, so it must be stable across versions."""

    messages: list[dict[str, Any]]  # In the input format of a chat template.


Document = str | list[int] | Chat


class MaskedTokenIds(list[int]):
    """Token ids with a mask. The model receives all of them, and features are computed only where `mask` is true."""

    def __init__(self, ids: Iterable[int], mask: list[bool]) -> None:
        super().__init__(ids)
        self.mask = mask


def count_feature_tokens(ids: list[int]) -> int:
    """Count the tokens of a sequence that can have features. The first token never does."""
    return sum(ids.mask[1:]) if isinstance(ids, MaskedTokenIds) else len(ids) - 1


def count_characters(document: Document) -> int:
    """Return the length of `document` in characters, which is an estimate for token ids."""
    if isinstance(document, str):
        return len(document)
    if isinstance(document, Chat):
        return sum(len(str(message.get(field, ""))) for message in document.messages for field in BODY_FIELDS)
    return len(document) * CHARS_PER_TOKEN


def find_column(names: Iterable[str], requested: str | None) -> str:
    """Return the name that matches `requested`, or else `DEFAULT_COLUMNS`, ignoring case and surrounding whitespace."""
    names_by_key = {name.strip().casefold(): name for name in names}
    for candidate in [requested] if requested else DEFAULT_COLUMNS:
        if candidate.strip().casefold() in names_by_key:
            return names_by_key[candidate.strip().casefold()]
    available = ", ".join(map(repr, names_by_key.values()))
    raise UserError(f"no column {requested or 'text'!r}; the columns are {available}. Set data.column")


def _parse_message(raw_message: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize a message in OpenAI or ShareGPT format. Drop None values, which Parquet stores for missing keys."""
    message = {key: value for key, value in raw_message.items() if value is not None}
    if "from" in message and "value" in message:
        message = {"role": SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
    if "role" not in message or message.keys().isdisjoint(BODY_FIELDS):
        raise UserError(f"a message needs a role and content; got {raw_message!r:.80}")
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"a message's content must be text; got {content!r:.80}")
    return dict(sorted((message | {"content": content.replace("\r\n", "\n")}).items()))


def parse_chat(messages: Iterable[Mapping[str, Any]]) -> Chat:
    """Validate and normalize `messages`, which are in OpenAI or ShareGPT format."""
    return Chat([*map(_parse_message, messages)])


def _split_token_row(row: Mapping[str, Any], ids: list[int]) -> Iterator[list[int]]:
    """Yield the documents of a row that may be padded or packed. The mask may hold segment ids, as in 1 1 2 2 2 0."""
    mask, positions, lengths = (row.get(name) for name in LAYOUT_COLUMNS)
    if not (lengths or positions) and (mask is None or mask == [1] * len(ids)):
        yield from [ids] if ids else []
        return
    if lengths:
        positions = [position for length in lengths for position in range(length)]
    for name, values in ("attention_mask", mask), ("seq_lengths" if lengths else "position_ids", positions):
        if values is not None and (not isinstance(values, list) or len(values) != len(ids)):
            raise UserError(f"{name} must be a list with one entry for each of the {len(ids)} token ids")
    restarts = accumulate(current <= previous for previous, current in pairwise([0, *(positions or range(len(ids)))]))
    segment_keys = zip(mask or [1] * len(ids), restarts)
    for (mask_value, _), tokens in groupby(zip(segment_keys, ids), itemgetter(0)):
        if mask_value:
            yield [token for _, token in tokens]


def parse_row(row: Mapping[str, Any] | str, column: str | None) -> list[Document]:
    """Return the documents in `column` of `row`: none if the value is blank, and several if it is packed."""
    if isinstance(row, (dict, Mapping)):  # The check for dict is ten times as fast.
        name = column or DEFAULT_COLUMNS[0]
        value = row[name if name in row else find_column(row, column)]
    else:
        value = row
    if isinstance(value, str):
        return [value.replace("\r\n", "\n")] if value and not value.isspace() else []
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return [*_split_token_row(row if isinstance(row, Mapping) else {}, value)]
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return [parse_chat(value)]
    if value is not None:
        raise UserError(f"expected text, token ids or messages, found {value!r:.60}. Set data.column")
    return []
