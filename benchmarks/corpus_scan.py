"""Measure the time and peak memory of a run's text reader process over one epoch, for several corpus sizes."""

import argparse
import gzip
import json
import multiprocessing
import resource
import time
from collections import Counter
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dictlearn.config.parser import parse_positive_int
from dictlearn.tables import format_table
from dictlearn.text.corpus import open_corpus
from dictlearn.text.documents import CHARS_PER_TOKEN
from dictlearn.text.history import ScanHistory
from dictlearn.text.passages import chunk_text
from dictlearn.text.sampling import PRIORITY_RANGE
from dictlearn.text.stream import TextPosition, TextReader

CHUNK_CHARS, DOCUMENT_CHARS = 1 << 20, 4000


def write_copies(path: Path, copy_count: int) -> None:
    """Write `copy_count` copies of the demo corpus, split into documents and prefixed with the index of the copy."""
    documents = [part for speech in open_corpus("builtin:sotu") for part in chunk_text([str(speech)], DOCUMENT_CHARS)]
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        for index, document in product(range(copy_count), documents):
            file.write(json.dumps({"text": f"{index} {document}"}) + "\n")


def read_epoch(path: Path, char_count: int) -> dict[str, Any]:
    start_time = time.perf_counter()
    reader = TextReader(open_corpus(str(path)), 256, True, path.parent)
    reader.start_training(TextPosition(0), ScanHistory(range(0), Counter()), char_count // CHARS_PER_TOKEN)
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
    arguments, rows = parser.parse_args(), []
    copy_chars = sum(len(document) for document in open_corpus("builtin:sotu"))
    for suffix, copy_count in product(arguments.suffixes, arguments.copies):
        with TemporaryDirectory() as directory, multiprocessing.get_context("spawn").Pool(1) as pool:
            write_copies(path := Path(directory, f"text{suffix}"), copy_count)
            metrics = pool.apply(read_epoch, (path, copy_count * copy_chars))
        rows.append({"format": suffix, "text, MB": copy_count * copy_chars // 10**6, **metrics})
    print(format_table(rows))


if __name__ == "__main__":
    main()
