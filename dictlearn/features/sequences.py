"""Tokenized sequences in flat, memory-mapped arrays. A sequence is decoded only when it is accessed."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike

from ..model.tokens import TokenizedSequence
from ..storage.spools import ArraySpool

# `lengths` has each sequence's number of `ids` and `ends`, and `bytes` the size of its UTF-8 `text`.
ARRAY_DTYPES = {"ids": np.int32, "ends": np.int32, "lengths": np.int32, "text": np.uint8, "bytes": np.int32}


def hash_text(sequence: TokenizedSequence) -> int:
    """Return a 64-bit hash of the text of `sequence`."""
    return int.from_bytes(blake2b(sequence.text.encode(), digest_size=8).digest())


class PackedSequences:
    """A read-only list of sequences. `arrays` has the keys of `ARRAY_DTYPES`."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.token_starts, self._byte_starts = (np.r_[0, arrays[name].cumsum()] for name in ("lengths", "bytes"))

    def __len__(self) -> int:
        return len(self.token_starts) - 1

    def __iter__(self) -> Iterator[TokenizedSequence]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> TokenizedSequence:
        tokens = slice(self.token_starts[index], self.token_starts[index + 1])
        text = self.arrays["text"][self._byte_starts[index] : self._byte_starts[index + 1]].tobytes().decode()
        return TokenizedSequence(self.arrays["ids"][tokens].tolist(), text, self.arrays["ends"][tokens].tolist())


class SequenceWriter:
    """Appends sequences to temporary files."""

    def __init__(self, sequences: Iterable[TokenizedSequence] = ()) -> None:
        self._spools = {name: ArraySpool(dtype) for name, dtype in ARRAY_DTYPES.items()}
        for sequence in sequences:
            self.append(sequence)

    def append(self, sequence: TokenizedSequence) -> None:
        text = np.frombuffer(sequence.text.encode(), np.uint8)
        parts: tuple[ArrayLike, ...] = sequence.ids, sequence.ends, len(sequence.ids), text, len(text)
        for spool, values in zip(self._spools.values(), parts):
            spool.extend(values)

    def pack(self) -> PackedSequences:
        """Return the sequences so far."""
        return PackedSequences({name: spool.map_array() for name, spool in self._spools.items()})
