"""An external merge sort, for more records than should be kept in memory."""

import heapq
import os
import pickle
import tempfile
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

RUN_BYTES = 1 << 23  # Bytes of records that are sorted in memory at a time.
CHUNK_BYTES = 1 << 14  # Bytes of each run that are in memory while merging.
RECORD_OVERHEAD_BYTES = 256

Record = tuple[Any, ...]  # The first item is the sort key.


class ExternalSorter:
    """Spills sorted runs to an unnamed file in `directory`, which is deleted when the process exits."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._records: list[Record] = []
        self._byte_count = 0
        self._file: IO[bytes] | None = None
        self._runs: list[range] = []  # Byte ranges of the file.

    def add_record(self, record: Record, byte_count: int) -> None:
        """Add `record`, whose payload has about `byte_count` bytes."""
        self._records.append(record)
        self._byte_count += byte_count + RECORD_OVERHEAD_BYTES
        if self._byte_count >= RUN_BYTES:
            self._spill_run()

    def _spill_run(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
        self._records.sort(key=itemgetter(0))
        start, stride = self._file.tell(), max(1, len(self._records) * CHUNK_BYTES // self._byte_count)
        for first in range(0, len(self._records), stride):
            chunk = pickle.dumps(self._records[first : first + stride])
            self._file.write(len(chunk).to_bytes(8, "little") + chunk)
        self._file.flush()
        self._runs.append(range(start, self._file.tell()))
        self._records, self._byte_count = [], 0

    def _read_run(self, run: range) -> Iterator[Record]:
        assert self._file
        descriptor, offset = self._file.fileno(), run.start
        while offset < run.stop:
            size = int.from_bytes(os.pread(descriptor, 8, offset), "little")
            yield from pickle.loads(os.pread(descriptor, size, offset + 8))
            offset += 8 + size

    def __iter__(self) -> Iterator[Record]:
        self._records.sort(key=itemgetter(0))
        try:
            yield from heapq.merge(*map(self._read_run, self._runs), self._records, key=itemgetter(0))
        finally:
            if self._file:
                self._file.close()
