"""Operations on token ids that need no tokenizer, so that a worker process can run them without importing one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ..errors import UserError


@dataclass(frozen=True)
class Vocabulary:
    row_count: int  # The number of rows of the model's embedding.
    bos_ids: list[int]  # The prefix of every input. It is usually BOS, and may be empty or have several tokens.
    padding: frozenset[int]  # The prefix, BOS, EOS and padding ids, which may precede or follow a document.
    special_ids: frozenset[int]  # The ids in `padding` that do not mark a chat's turns.

    def check_ids(self, ids: Sequence[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.row_count:
            raise UserError(
                f"token ids must be 0 to {self.row_count - 1}, got {min(ids)} to {max(ids)}; "
                "check that they come from this model's tokenizer"
            )

    def count_prefix(self, ids: list[int]) -> int:
        """Return the length of `bos_ids` if `ids` starts with it, and otherwise 0."""
        return len(self.bos_ids) if ids[: len(self.bos_ids)] == self.bos_ids else 0

    def strip_padding(self, ids: list[int]) -> list[int]:
        first = next((index for index, token in enumerate(ids) if token not in self.padding), len(ids))
        last = next((index for index in reversed(range(len(ids))) if ids[index] not in self.padding), 0)
        return ids[first : last + 1]

    def unpack_row(self, row: list[int]) -> list[list[int]]:
        """Return the documents of `row`, which may be padded on either side or packed with BOS or EOS separators."""
        self.check_ids(row)
        ids = self.strip_padding(row)
        if self.special_ids.isdisjoint(ids):
            return [ids] if ids else []
        return [list(run) for is_separator, run in groupby(ids, self.special_ids.__contains__) if not is_separator]

    def count_without_trailing_special(self, ids: Sequence[int]) -> int:
        length = len(ids)
        while length and ids[length - 1] in self.special_ids:
            length -= 1
        return length

    def split_windows(self, ids: list[int], context: int) -> list[slice]:
        """Return slices of `ids`, excluding any prefix, that each fit in `context` tokens after `bos_ids`."""
        size = context - len(self.bos_ids)
        if size < 1:
            raise UserError(f"context is {context}; expected more than the {len(self.bos_ids)} prefix tokens")
        return [slice(offset, offset + size) for offset in range(self.count_prefix(ids), len(ids), size)]
