"""Renders a chat as text with the tokenizer's chat template, and locates the assistant's turns in that text."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from ..errors import UserError, get_first_line
from ..text.documents import REASONING_FIELDS, Chat

ASSISTANT_ROLES = "assistant", "model"
SENTINEL = "Qz7xJk"  # Alphanumeric, so that no template escapes or trims it.
SENTINEL_PATTERN = re.compile(rf"{SENTINEL}(\d+){SENTINEL}")  # The number is a message's index.
THINK_TAG_PATTERN = re.compile("(</?think>)")
LAST_TAG_PATTERN = re.compile(r"\s*<[^<>\s]*>$")
UNLOCATED_MESSAGE = (
    "the chat template rewrites the assistant's {}, so they cannot be located; set data.chat_tokens to all"
)
PROBE_CHAT = Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 2)
PROBE_QUESTION, PROBE_REPLY = {"role": "user", "content": f"a{SENTINEL}"}, {"role": "assistant", "content": SENTINEL}


class TurnSpan(NamedTuple):
    """The character offsets of an assistant's turn, excluding its header."""

    start: int
    end: int
    includes_end_marker: bool


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    mismatches = (index for index, (left, right) in enumerate(zip(first, second)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def _enclose_text(text: str, sentinel: str) -> str:
    """Enclose `text` in `sentinel`. Think tags and outer whitespace stay outside, since templates match them."""
    parts = THINK_TAG_PATTERN.split(text)
    parts[::2] = [
        part.replace(part.strip(), sentinel + part.strip() + sentinel) if part.strip() else part for part in parts[::2]
    ]
    return "".join(parts)


def _insert_sentinels(message: dict[str, Any], index: int, mark_empty: bool) -> dict[str, Any]:
    """Return a copy of `message` whose content and reasoning are enclosed in the sentinel for `index`."""
    sentinel = f"{SENTINEL}{index}{SENTINEL}"
    fields = [field for field in ("content", *REASONING_FIELDS) if isinstance(message.get(field), str)]
    marked = message | {field: _enclose_text(message[field], sentinel) for field in fields}
    if mark_empty and not marked["content"].rstrip().endswith(sentinel):
        marked["content"] += sentinel  # An empty reply still has an end marker.
    return marked


def _find_tool_calls(text: str, calls: str, start: int, stop: int) -> TurnSpan:
    """Return the first span of `calls` in text[start:stop]. Their end marker may differ before another turn."""
    unterminated_calls = LAST_TAG_PATTERN.sub("", calls)
    if (offset := text.find(unterminated_calls, start, stop)) < 0:
        raise UserError(UNLOCATED_MESSAGE.format("tool calls"))
    has_marker = text.startswith(calls, offset)
    return TurnSpan(offset, offset + len(calls if has_marker else unterminated_calls), has_marker)


class ChatTemplate:
    """The chat template of `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render_messages(self, messages: list[dict[str, Any]], is_prompt: bool = False) -> str:
        """Render `messages`. A prompt gets the generation header, unless its last message is the assistant's."""
        add_header = is_prompt and messages[-1]["role"] not in ASSISTANT_ROLES
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_header)
        except Exception as error:  # A template can raise any exception.
            raise UserError(f"the chat template refuses {messages!r:.100}: {get_first_line(error)}") from None

    def encode_probe(self) -> list[int]:
        """Return the token ids of the rendered PROBE_CHAT, which include the turn markers."""
        try:
            return self.tokenizer(self.render_messages(PROBE_CHAT.messages), add_special_tokens=False)["input_ids"]
        except UserError:  # The template's error is raised later, if a chat is encoded.
            return []

    @cached_property
    def added_token_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.added_tokens_decoder)

    @cached_property
    def _assistant_header(self) -> str:
        """The text that precedes every reply. It excludes a think tag that only the generation header has."""
        between_turns, after_question, after_prompt = (
            [*self.render_messages(messages, is_prompt).split(SENTINEL), ""][1]
            for messages, is_prompt in [
                ([PROBE_QUESTION, PROBE_REPLY, *PROBE_CHAT.messages[:2]], False),
                ([PROBE_QUESTION], False),
                ([PROBE_QUESTION], True),
            ]
        )
        start, stop = (count_common_prefix(between_turns, text) for text in (after_question, after_prompt))
        return between_turns[start:stop] or between_turns

    def _render_tool_calls(self, message: dict[str, Any]) -> str:
        """Return the tool calls of `message` with the marker that ends the turn, or "" if none is rendered."""
        if not message.get("tool_calls"):
            return ""
        calls_only = PROBE_REPLY | {"content": "", "tool_calls": message["tool_calls"]}
        with_calls, with_reply = (self.render_messages([PROBE_QUESTION, reply]) for reply in (calls_only, PROBE_REPLY))
        calls = with_calls[count_common_prefix(with_calls, with_reply) :].strip()
        return "" if with_reply.rstrip().endswith(calls) else calls

    def _locate_fields(self, chat: Chat, text: str, tool_calls: dict[int, str]) -> dict[int, list[int]]:
        """Return the offsets in `text` at which content and reasoning start or end, by message index.

        They are those of the sentinels in a second rendering, which must otherwise equal `text`.
        """
        for mark_empty in True, False:  # Some templates render an empty reply differently from any other.
            marked_messages = list(chat.messages)
            for index, calls in tool_calls.items():
                marked_messages[index] = _insert_sentinels(chat.messages[index], index, mark_empty and not calls)
            parts = SENTINEL_PATTERN.split(self.render_messages(marked_messages))
            if "".join(parts[::2]) == text:
                offsets: dict[int, list[int]] = {index: [] for index in tool_calls}
                for offset, sentinel_index in zip(accumulate(map(len, parts[::2])), parts[1::2]):
                    offsets[int(sentinel_index)].append(offset)
                return offsets
        raise UserError(UNLOCATED_MESSAGE.format("turns"))

    def find_assistant_spans(self, chat: Chat, text: str) -> Iterator[TurnSpan]:
        """Yield the spans of the assistant's turns in `text`, the rendered `chat`, with reasoning and tool calls."""
        replies = {index: message for index, message in enumerate(chat.messages) if message["role"] in ASSISTANT_ROLES}
        tool_calls = {index: self._render_tool_calls(message) for index, message in replies.items()}
        offsets, previous_end = self._locate_fields(chat, text, tool_calls), 0
        for index, calls in tool_calls.items():
            spans = [TurnSpan(offset, offset, False) for offset in offsets[index]]
            if calls:
                next_start = next((later[0] for key, later in offsets.items() if key > index and later), len(text))
                spans.append(_find_tool_calls(text, calls, previous_end, next_start))
            if spans:
                start, last = min(spans).start, spans[-1]
                if (header_start := text.rfind(self._assistant_header, previous_end, start)) >= 0:
                    start = header_start + len(self._assistant_header)
                yield last._replace(start=start)
                previous_end = last.end
                # Content may follow the calls, and in Gemma 4 also their results, which are not the assistant's.
                if trailing_offsets := [offset for offset in offsets[index] if calls and offset >= last.end]:
                    previous_end = trailing_offsets[-1]
                    yield TurnSpan(trailing_offsets[0], previous_end, False)
