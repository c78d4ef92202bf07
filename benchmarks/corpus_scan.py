"""Measure a run's text reader: one epoch of a single file, or the start on a corpus of many shards."""

import argparse
import json
import multiprocessing
import os
import resource
import time
from collections import Counter
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
import psutil
import pyarrow.parquet

from dictlearn.config.parser import parse_positive_int
from dictlearn.config.schema import DataConfig
from dictlearn.tables import format_table
from dictlearn.text.corpus import open_corpus
from dictlearn.text.documents import CHARS_PER_TOKEN
from dictlearn.text.history import ScanHistory
from dictlearn.text.lanes import should_use_lanes
from dictlearn.text.passages import chunk_text
from dictlearn.text.provenance import TrainingCorpusInfo
from dictlearn.text.sampling import PRIORITY_RANGE
from dictlearn.text.stream import TextPosition, TextReader

CHUNK_CHARS, DOCUMENT_CHARS = 1 << 20, 4000


def write_copies(path: Path, copy_count: int) -> None:
    """Write `copy_count` copies of the demo corpus, split into documents and prefixed with the index of the copy."""
    documents = [part for speech in open_corpus("builtin:sotu") for part in chunk_text([str(speech)], DOCUMENT_CHARS)]
    rows = ({"text": f"{index} {document}"} for index, document in product(range(copy_count), documents))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with fsspec.open(path, "wt", compression="infer") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def start_reader(source: Path, token_count: int) -> TextReader:
    """Do what a run does with its corpus before it reads the first chunk."""
    corpus = open_corpus(str(source))
    split = TrainingCorpusInfo.from_corpus(corpus, DataConfig(str(source))).split
    reader = TextReader(corpus, 256, split, source.parent)
    position = TextPosition(0, uses_lanes=should_use_lanes(corpus))
    reader.start_training(position, ScanHistory(range(0), Counter()), token_count)
    return reader


def read_first_chunk(shard: Path, shard_count: int) -> dict[str, Any]:
    """Start on `shard_count` symbolic links to `shard`. They share the page cache, so no disk is timed."""
    with TemporaryDirectory(dir=shard.parent) as directory:
        for index in range(shard_count):
            os.symlink(shard, Path(directory, f"{index:05d}{shard.name}"))
        initial_seconds, initial_bytes = time.process_time(), psutil.Process().io_counters().read_chars
        start_reader(Path(directory), CHUNK_CHARS // CHARS_PER_TOKEN).read_chunk(CHUNK_CHARS)
        return {
            "corpus, GB": shard_count * shard.stat().st_size / 1e9,
            "CPU, s": time.process_time() - initial_seconds,
            "read, MB": (psutil.Process().io_counters().read_chars - initial_bytes) // 10**6,
        }


def read_epoch(path: Path, char_count: int) -> dict[str, Any]:
    start_time = time.perf_counter()
    reader = start_reader(path, char_count // CHARS_PER_TOKEN)
    cursor = reader.read_chunk(CHUNK_CHARS).passages[-1][0]
    first_seconds = time.perf_counter() - start_time
    while cursor < PRIORITY_RANGE * (1 - 2 * CHUNK_CHARS / char_count):  # the last chunk would begin the next epoch
        cursor = reader.read_chunk(CHUNK_CHARS).passages[-1][0]
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    return {"first chunk, s": first_seconds, "epoch, s": time.perf_counter() - start_time, "peak MB": peak_megabytes}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corpus_scan", description=__doc__)
    parser.add_argument(
        "--copies", type=parse_positive_int, nargs="+", default=[1, 10, 100], help="copies of the demo corpus"
    )
    parser.add_argument("--suffixes", nargs="+", default=[".jsonl", ".jsonl.gz"])
    parser.add_argument("--shards", type=parse_positive_int, nargs="+", help="measure the start on this many shards")
    arguments, rows = parser.parse_args(), []
    copy_chars = sum(len(document) for document in open_corpus("builtin:sotu"))
    for suffix, copy_count in product(arguments.suffixes, arguments.copies):
        with TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool(1) as pool:
            write_copies(path := Path(directory, f"text{suffix}"), copy_count)
            row = {"format": suffix, "text, MB": copy_count * copy_chars // 10**6}
            for shard_count in arguments.shards or ():
                rows.append(row | {"shards": shard_count} | pool.apply(read_first_chunk, (path, shard_count)))
            if not arguments.shards:
                rows.append(row | pool.apply(read_epoch, (path, copy_count * copy_chars)))
    print(format_table(rows))


if __name__ == "__main__":
    main()
