"""Data in anonymous temporary files, so that memory does not grow with it. Only this process can read them."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from tempfile import TemporaryFile
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

T = TypeVar("T")


class Spool(AbstractContextManager, Generic[T]):
    """Items on disk that can be iterated repeatedly."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._file.seek(self._offsets[-1])
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
        self._offsets.append(self._file.tell())

    def __iter__(self) -> Iterator[T]:
        for offset in self._offsets[:-1]:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def __exit__(self, *_: object) -> None:
        self._file.close()


class ArraySpool:
    """A one-dimensional array on disk that can be extended."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._file, self._dtype = TemporaryFile(), np.dtype(dtype)  # noqa: SIM115

    def extend(self, values: ArrayLike) -> None:
        self._file.write(np.asarray(values, self._dtype).tobytes())

    def map_array(self) -> np.ndarray:
        """Return the values so far, memory-mapped. The array stays valid after this object is deleted."""
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype)) if self._file.tell() else np.empty(0, self._dtype)


def allocate_on_disk(size: int, dtype: DTypeLike) -> np.ndarray:
    """Return a memory-mapped array of `size` zeros."""
    with TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=size)) if size else np.empty(0, dtype)
