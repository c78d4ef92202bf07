"""The tokenizer with which two compared models read the same text."""

from typing import Any

from ..errors import UserError


def select_shared_tokenizer(first: Any, second: Any) -> Any:
    """Return `first`, unless `second` has added tokens of its own and no fewer tokens.

    Raise UserError if the two differ in any token that is not an added one. Either may be None.
    """
    if first is None or second is None:
        if first is not second:
            raise UserError("only one of the compared models has a tokenizer; expected both or neither")
        return None
    vocabularies = [set(tokenizer.get_vocab().items()) for tokenizer in (first, second)]
    added = {*first.get_added_vocab().items(), *second.get_added_vocab().items()}
    differences = vocabularies[0] ^ vocabularies[1]
    if ordinary := sorted((index, token) for token, index in differences - added):
        raise UserError(
            f"{first.name_or_path} and {second.name_or_path} have different tokenizers, so they cannot be compared: "
            f"only one has {ordinary[0][1]!r} as token {ordinary[0][0]}. Expected them to differ only by added tokens"
        )
    return second if differences and len(second) >= len(first) else first
