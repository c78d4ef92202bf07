"""Convert the accepted prompt formats to tokenized sequences."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from ..errors import UserError
from ..model.tokens import TokenizedSequence, TokenizerAdapter
from ..text.documents import parse_chat


def _to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(token, Integral) for token in value)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(message, Mapping) for message in value)


def tokenize_prompts(tokens: TokenizerAdapter, prompts: Any) -> list[TokenizedSequence]:
    """Convert `prompts` to tokenized sequences.

    Args:
        prompts: A text, a chat, a list of token ids, an iterable of these, or a tokenizer's output. Token ids are used
            unchanged, except that a batch is unpadded with its `attention_mask`. A chat gets the generation
            header unless its last message is the assistant's.
    """
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        rows, masks = _to_list(prompts["input_ids"]), _to_list(prompts.get("attention_mask"))
        if masks is not None and not _is_ids(rows):
            rows = [[token for token, is_attended in zip(row, mask) if is_attended] for row, mask in zip(rows, masks)]
        prompts = rows
    prompts = _to_list(prompts)
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        prompts = [prompts]
    items = [_to_list(item) for item in prompts]
    if items and (_is_ids(items) or _is_chat(items)):
        items = [items]
    items = [tokens.encode_chat(parse_chat(item), is_prompt=True).text if _is_chat(item) else item for item in items]
    for item in items:
        if not isinstance(item, str) and not _is_ids(item):
            raise UserError(f"expected a text or a list of token ids, got {type(item).__name__} {str(item)[:40]}")
    encoded = iter(tokens.encode([item for item in items if isinstance(item, str)]))
    return [next(encoded) if isinstance(item, str) else tokens.decode(item) for item in items]


def tokenize_prompt(tokens: TokenizerAdapter, prompt: Any) -> TokenizedSequence:
    """Convert `prompt` as `tokenize_prompts` does. Raise UserError unless the result is exactly one sequence."""
    sequences = tokenize_prompts(tokens, prompt)
    if len(sequences) != 1:
        raise UserError(f"expected one text or one list of token ids, got {len(sequences)} sequences")
    return sequences[0]
