"""Encodes text as tokens, and decodes tokens to text. All decoding goes through this module."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..errors import UserError
from ..text.documents import Chat, Document, MaskedTokenIds
from .chat import ChatTemplate, count_common_prefix, has_template
from .vocabulary import Vocabulary

REPLACEMENT_CHARACTER = "\ufffd"  # A tokenizer decodes an incomplete character to this.
MAX_DROPPED_CHARS = 32  # Maximum number of characters, such as spaces, that a tokenizer drops between two tokens.
MAX_PARTIAL_TOKENS = 32  # Maximum number of consecutive tokens that each end inside a character.


class TokenizedSequence(NamedTuple):
    """A tokenized sequence. Token i is text[ends[i - 1] : ends[i]]; a split character belongs to its first token."""

    ids: list[int]
    text: str
    ends: list[int]

    @property
    def pieces(self) -> list[str]:
        """The text of each token. Their concatenation is `text`."""
        return [self.text[start:end] for start, end in pairwise([0, *self.ends])]


def _detect_prefix(tokenizer: Any, model_name: str) -> list[int]:
    """Return the ids that `tokenizer` prepends to a text. Raise UserError unless they are constant special tokens."""
    prefixes = []
    # The texts come from the vocabulary, since a word-level tokenizer may reject any other.
    for fifths in 2, 3, 4:
        text = tokenizer.decode([len(tokenizer) * fifths // 5], skip_special_tokens=True) or "a"
        plain_ids, ids = (tokenizer(text, add_special_tokens=add)["input_ids"] for add in (False, True))
        if plain_ids:
            starts = [start for start in range(len(ids)) if ids[start : start + len(plain_ids)] == plain_ids]
            prefixes.append(ids[: starts[0]] if starts else None)
    prefix = prefixes[0] if prefixes else []
    if prefix is None or prefixes.count(prefix) < len(prefixes):
        raise UserError(
            f"the tokenizer of {model_name} encodes a text differently with add_special_tokens; expected it to add "
            "only a constant prefix or suffix"
        )
    if prefix and (ordinary_ids := set(prefix) - {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}):
        raise UserError(
            f"the tokenizer of {model_name} prepends the ordinary token ids {sorted(ordinary_ids)} to every text; "
            "expected special tokens, which can be masked"
        )
    return prefix


class TokenizerAdapter:
    """Encodes and decodes the tokens of a model.

    Args:
        tokenizer: None for a model that accepts only token ids.
        row_count: The number of rows of the model's embedding.
        second_tokenizer: The tokenizer of a compared model. Its chat template is used if `tokenizer` has none.

    Attributes:
        bos_ids: The prefix of every input: the tokens that the tokenizer prepends, or else its BOS, or else none.
    """

    def __init__(self, tokenizer: Any, row_count: int, model_name: str, second_tokenizer: Any = None) -> None:
        self._tokenizer, self.row_count, self.model_name = tokenizer, row_count, model_name
        bos, eos, padding = (getattr(tokenizer, f"{kind}_token_id", None) for kind in ("bos", "eos", "pad"))
        own_prefix = [] if tokenizer is None else _detect_prefix(tokenizer, model_name)
        self.bos_ids: list[int] = own_prefix or ([] if bos is None else [bos])
        self._template = next(map(ChatTemplate, filter(has_template, (tokenizer, second_tokenizer))), None)
        boundary_ids = frozenset(token for token in (*self.bos_ids, bos, eos, padding) if token is not None)
        probe_ids = self._template.encode_probe() if self._template else []
        markers = set(probe_ids[max(1, count_common_prefix(probe_ids, self.bos_ids)) :])
        self.special_ids: list[int] = sorted(boundary_ids - markers)  # These tokens never have features.
        self.vocabulary = Vocabulary(row_count, self.bos_ids, boundary_ids, boundary_ids - markers)
        # Embedding rows beyond the tokenizer's vocabulary are padding.
        self.vocabulary_size: int = row_count if tokenizer is None else min(row_count, len(tokenizer))
        self._text_cache: dict[int, str] = {}

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise UserError(f"the model {self.model_name!r} has no tokenizer; add one, or use token ids")
        return self._tokenizer

    def encode(self, texts: Sequence[str]) -> list[TokenizedSequence]:
        """Encode each text. `bos_ids` is prepended unless the text starts with it."""
        if not texts:
            return []
        texts = [text.encode(errors="replace").decode() for text in texts]  # Lone surrogates become '?'.
        if not getattr(self.tokenizer, "is_fast", True):
            return [self._encode_without_offsets(text) for text in texts]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        sequences = []
        for text, ids, spans in zip(texts, encoded["input_ids"], encoded["offset_mapping"]):
            ends = list(accumulate((end for _, end in spans), max))
            if ends:
                ends[-1] = len(text)  # Some tokenizers trim spaces from their offsets.
            start = [] if self.vocabulary.count_prefix(ids) else self.bos_ids
            sequences.append(TokenizedSequence(start + ids, text, [0] * len(start) + ends))
        return sequences

    def _encode_without_offsets(self, text: str) -> TokenizedSequence:
        """Encode with a Python tokenizer, which gives no offsets. Each decoded token is located in `text` instead."""
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ends, end, skipped_chars = [], 0, 0
        for piece in self._decode_pieces(ids):
            candidates = piece, piece.strip()
            stop = end + skipped_chars + len(piece) + MAX_DROPPED_CHARS
            matches = ((text.find(candidate, end, stop), len(candidate)) for candidate in candidates)
            match_end = min((start + length for start, length in matches if start >= 0 and length), default=None)
            # A token that is absent from `text`, such as the unknown token, leaves its characters to the next one.
            end, skipped_chars = (match_end, 0) if match_end else (end, skipped_chars + len(piece))
            ends.append(end)
        ends[-1:] = [len(text)] * bool(ends)
        start = [] if self.vocabulary.count_prefix(ids) else self.bos_ids
        return TokenizedSequence(start + ids, text, [0] * len(start) + ends)

    def encode_chat(self, chat: Chat, assistant_only: bool = False, is_prompt: bool = False) -> TokenizedSequence:
        """Encode `chat` with the chat template.

        Args:
            assistant_only: Mask all tokens except the assistant's turns and the marker that ends each.
            is_prompt: Append the generation header, unless the last message is the assistant's.
        """
        if self._template is None:
            raise UserError(f"{self.model_name} has no chat template; use its chat version, or pass the chats as text")
        text = self._template.render_messages(chat.messages, is_prompt)
        (sequence,) = self.encode([text])
        if not assistant_only:
            return sequence
        pieces, starts = sequence.pieces, [0, *sequence.ends[:-1]]
        is_assistant = [False] * len(pieces)
        for span in self._template.find_assistant_spans(chat, text):
            first, stop = bisect_right(sequence.ends, span.start), bisect_left(starts, span.end)
            while stop < len(pieces) and not pieces[stop]:  # The remaining tokens of a split character.
                stop += 1
            if not span.includes_end_marker:
                next_index = next((index for index in range(stop, len(pieces)) if pieces[index].strip(" ")), None)
                if next_index is not None and sequence.ids[next_index] in self._template.added_token_ids:
                    stop = next_index + 1
            is_assistant[first:stop] = [True] * (stop - first)
        return sequence._replace(ids=MaskedTokenIds(sequence.ids, is_assistant))

    def encode_ids(self, text: str) -> list[int]:
        """Return the token ids of `text`, with BOS as in `encode`."""
        return self.encode([text])[0].ids

    def get_token_id(self, token: str | int) -> int:
        """Return the id of one token, specified as an id or as its text in the middle of a sequence."""
        if not isinstance(token, str):
            self.vocabulary.check_ids([token])
            return int(token)
        standalone_ids = self.encode_ids(token)[len(self.bos_ids) :]
        newline_ids = self.encode_ids("\n" + token)[-1:]  # Some tokenizers prepend a space to a text's first token.
        for candidate in standalone_ids[-1:] + newline_ids:
            if self.get_token_texts([candidate]) == [token]:
                return candidate
        raise UserError(f"{token!r} is not one token: it is tokenized as {self.get_token_labels(standalone_ids)}")

    def decode(self, ids: Sequence[int], continuing: bool = False) -> TokenizedSequence:
        """Decode `ids`. If `continuing` is true, they follow other text, so a leading space is preserved."""
        ids = list(ids)
        self.vocabulary.check_ids(ids)
        pieces = self.get_token_labels(ids) if self._tokenizer is None else self._decode_pieces(ids)
        if self._tokenizer is not None and not continuing:
            first = self.vocabulary.count_prefix(ids)
            pieces[:first] = [""] * first
            has_space = ids[first:] and pieces[first].startswith(" ")
            if has_space and not self._decode_raw([ids[first]]).startswith(" "):
                pieces[first] = pieces[first][1:]  # The tokenizer added this space.
        return TokenizedSequence(ids, "".join(pieces), list(accumulate(map(len, pieces))))

    def _decode_pieces(self, ids: list[int]) -> list[str]:
        pieces = self.get_token_texts(ids)
        stop = 0
        for start in range(len(ids)):
            if start < stop or not pieces[start].endswith(REPLACEMENT_CHARACTER):
                continue
            # Extend the span one token at a time, until it ends on a complete character.
            ends, text = [0], ""
            for stop in range(start + 1, min(len(ids), start + MAX_PARTIAL_TOKENS) + 1):
                text = self._decode_in_context(ids[start:stop])
                complete_length = len(text.rstrip(REPLACEMENT_CHARACTER))
                ends.append(max(ends[-1], min(len(text), complete_length + 1)))
                if complete_length == len(text):
                    break
            ends[-1] = len(text)
            pieces[start:stop] = [text[left:right] for left, right in pairwise(ends)]
        return pieces

    def _decode_raw(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _anchor(self) -> tuple[int, int]:
        """The id of a token to prepend when decoding, and the length of its text."""
        anchor = (self.bos_ids + self.tokenizer("a", add_special_tokens=False)["input_ids"])[-1]
        return anchor, len(self._decode_raw([anchor]))

    def _decode_in_context(self, ids: Sequence[int]) -> str:
        anchor, anchor_length = self._anchor
        return self._decode_raw([anchor, *(token for token in ids if token < self.vocabulary_size)])[anchor_length:]

    def get_token_texts(self, ids: Sequence[int]) -> list[str]:
        """Return each token's text in the middle of a sequence. Decoded alone, some tokens lose a leading space."""
        for token in set(ids) - self._text_cache.keys():
            self._text_cache[token] = self._decode_in_context([token])
        return [self._text_cache[token] for token in ids]

    def get_token_labels(self, ids: Sequence[int]) -> list[str]:
        """Return display labels for single tokens: as `texts`, with incomplete characters as bytes, such as \\xe4."""
        if self._tokenizer is None:
            return [f"<{token}>" for token in ids]
        return [
            self._format_bytes(token) if REPLACEMENT_CHARACTER in text else text
            for token, text in zip(ids, self.get_token_texts(ids))
        ]

    @cached_property
    def _byte_decoder(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}

    def _format_bytes(self, token: int) -> str:
        name = self.tokenizer.convert_ids_to_tokens(token)  # SentencePiece byte tokens already have names like <0xE4>.
        if not set(name) <= self._byte_decoder.keys():
            return name
        return bytes(self._byte_decoder[character] for character in name).decode(errors="backslashreplace")

    def split_windows(self, sequence: TokenizedSequence, context: int) -> list[TokenizedSequence]:
        """Split `sequence` into windows of at most `context` tokens, each starting with `bos_ids`."""
        windows = []
        for window in self.vocabulary.split_windows(sequence.ids, context):
            offset = sequence.ends[window.start - 1] if window.start else 0
            ends = [end - offset for end in sequence.ends[window]]
            ids = self.bos_ids + sequence.ids[window]
            if isinstance(sequence.ids, MaskedTokenIds):
                ids = MaskedTokenIds(ids, [False] * len(self.bos_ids) + sequence.ids.mask[window])
                if not any(ids.mask[1:]):
                    continue
            text = sequence.text[offset : offset + ends[-1]]
            windows.append(TokenizedSequence(ids, text, [0] * len(self.bos_ids) + ends))
        return windows

    def tokenize_passages(
        self, passages: Sequence[Document], context: int, assistant_only: bool = False
    ) -> list[list[TokenizedSequence]]:
        """Tokenize each passage, and split it into windows of at most `context` tokens."""
        encoded = iter(self.encode([passage for passage in passages if isinstance(passage, str)]))
        windows = []
        for passage in passages:
            if isinstance(passage, Chat):
                sequence = self.encode_chat(passage, assistant_only)
            elif assistant_only:
                raise UserError("data.chat_tokens is assistant, but a passage is not a list of chat messages")
            elif isinstance(passage, str):
                sequence = next(encoded)
                length = self.vocabulary.count_without_trailing_special(sequence.ids)
                sequence = sequence._replace(ids=sequence.ids[:length], ends=sequence.ends[:length])
            else:
                sequence = self.decode(self.bos_ids + self.vocabulary.strip_padding(passage))
            self.vocabulary.check_ids(sequence.ids)
            windows.append(self.split_windows(sequence, context))
        return windows
