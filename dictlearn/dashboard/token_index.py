"""An inverted index from a token's text to the features that fire on it or promote it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..features.record import Example, LogitEffect

FILE_INTEGERS = 1 << 16  # A postings file ends with the first token that takes it past this size.


class TokenIndex:
    """A posting is four integers: a column, its examples on the token, all its examples, and whether one is a top one.

    A feature that promotes the token has a separate posting, with 0 examples.
    """

    def __init__(self) -> None:
        self._postings: defaultdict[str, array] = defaultdict(lambda: array("i"))

    def add_feature(
        self, column: int, top: list[Example], sampled: list[Example], promotes: Sequence[LogitEffect]
    ) -> None:
        top_tokens = {example.token for example in top}
        for token, count in Counter(example.token for example in top + sampled).items():
            self._postings[token].extend((column, count, len(top) + len(sampled), token in top_tokens))
        for effect in promotes:
            self._postings[effect.token].extend((column, 0, 0, 0))

    def iterate_files(self) -> Iterator[tuple[str, Any]]:
        """Yield the stem and the contents of each postings-N file, and last of the list of tokens."""
        files: list[list[str]] = []
        size = FILE_INTEGERS
        for token in sorted(self._postings, key=lambda text: text.strip().lower()):
            if size >= FILE_INTEGERS:
                files.append([])
                size = 0
            files[-1].append(token)
            size += len(self._postings[token])
        for index, tokens in enumerate(files):
            yield f"postings-{index}", [self._postings[token].tolist() for token in tokens]
        yield "tokens", files
