"""Corpora of many large shards: the start reads little, and the sample is fair and restorable."""

import gzip
import json
import os
import random
from collections import Counter
from itertools import islice

import psutil
import pyarrow.parquet
import pytest
import zstandard

from dictlearn import UserError
from dictlearn.config.schema import DataConfig
from dictlearn.text import lanes, readers, sampling
from dictlearn.text.corpus import is_held_out, open_corpus
from dictlearn.text.history import ScanHistory, describe_history, verify_history
from dictlearn.text.passages import split_document
from dictlearn.text.provenance import TrainingCorpusInfo
from dictlearn.text.stream import TextPosition, TextReader

SUFFIXES = [".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"]
CONTEXT = 32


@pytest.fixture
def small_limits(monkeypatch):
    """Scale the byte limits down, so that a corpus of 1 MB is large."""
    monkeypatch.setattr(sampling, "MIXED_BYTES", 1 << 15)
    monkeypatch.setattr(sampling, "MIN_PART_BYTES", 1 << 11)
    monkeypatch.setattr(lanes, "ROUNDS_PER_MIXED_BYTES", 0.5)


def generate_document(label, word_count, rng):
    return " ".join(f"{label}{rng.getrandbits(40):010x}" for _ in range(word_count))


def write_shard(path, documents):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": documents}), path)
        return
    lines = "".join(json.dumps({"text": document}) + "\n" for document in documents).encode()
    path.write_bytes({".gz": gzip.compress, ".zst": zstandard.compress, ".jsonl": bytes}[path.suffix](lines))


def write_uneven_corpus(directory, suffix):
    """Write a sorted corpus: X is half of the text in 4 shards, Y a quarter in 60, and Z a quarter in long rows."""
    rng, documents = random.Random(0), []
    for label, shard_count, row_count, word_count in ("X", 4, 1500, 10), ("Y", 60, 50, 10), ("Z", 10, 10, 300):
        for index in range(shard_count):
            rows = [generate_document(label, word_count, rng) for _ in range(row_count)]
            write_shard(directory / f"{label}{index:03d}{suffix}", rows)
            documents += rows
    return open_corpus(str(directory)), documents


def start_reader(corpus, cursor=0):
    reader = TextReader(corpus, CONTEXT, corpus.choose_split(), None)
    position = TextPosition(0, cursor, uses_lanes=lanes.should_use_lanes(corpus))
    reader.start_training(position, ScanHistory(range(0), Counter()), 1000)
    return reader


def read_passages(reader, count):
    chunks = iter(lambda: reader.read_chunk(2000).passages, [])
    return list(islice((passage for chunk in chunks for passage in chunk), count))


def compute_label_fractions(passages):
    counts = Counter("".join(passage[-1] for passage in passages))
    return [counts[label] / sum(counts[label] for label in "XYZ") for label in "XYZ"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_lanes_sample_sorted_uneven_corpus_fairly(tmp_path, small_limits, suffix):
    corpus, _ = write_uneven_corpus(tmp_path, suffix)
    assert lanes.should_use_lanes(corpus)
    reader = start_reader(corpus)
    assert compute_label_fractions(read_passages(reader, 500)) == pytest.approx([0.5, 0.25, 0.25], abs=0.07)
    reader.start_held_out(1000)
    assert compute_label_fractions(read_passages(reader, 400)) == pytest.approx([0.5, 0.25, 0.25], abs=0.12)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_lanes_serve_each_passage_once_per_epoch_and_resume_exactly(tmp_path, small_limits, monkeypatch, suffix):
    monkeypatch.setattr(readers, "MEASURED_BLOCK_BYTES", 1 << 11)  # So that a compressed shard has several blocks.
    corpus, documents = write_uneven_corpus(tmp_path, suffix)
    expected = sorted(text for row in documents if not is_held_out(row) for text in split_document(row, CONTEXT))
    passages = read_passages(start_reader(corpus), 2 * len(expected))
    first_epoch, second_epoch = ([passage[-1] for passage in passages[i:][: len(expected)]] for i in (0, len(expected)))
    assert sorted(first_epoch) == sorted(second_epoch) == expected and first_epoch != second_epoch
    for index in [*range(0, len(passages) - 900, 3001), len(expected) - 50]:
        assert read_passages(start_reader(corpus, passages[index][0] + 1), 900) == passages[index + 1 : index + 901]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_first_passages_are_fair_with_default_limits(tmp_path, suffix):
    """The corpus has 2.4 GB of text in symbolic links, in the proportions of `write_uneven_corpus`."""
    rng, directory = random.Random(0), tmp_path / "corpus"
    directory.mkdir()
    layouts = ("X", 100, 10_000, 100), ("Y", 1000, 500, 100), ("Z", 50, 200, 5000)
    for label, link_count, row_count, word_count in layouts:
        shard = tmp_path / f"{label}{suffix}"
        write_shard(shard, [generate_document(label, word_count, rng) for _ in range(row_count)])
        for index in range(link_count):
            os.symlink(shard, directory / f"{label}{index:04d}{suffix}")
    corpus = open_corpus(str(directory))
    fractions = compute_label_fractions(read_passages(start_reader(corpus), 3000))
    assert fractions == pytest.approx([0.5, 0.25, 0.25], abs=0.05)


def test_lanes_sample_within_sorted_seekable_shards(tmp_path, small_limits):
    rng = random.Random(0)
    for index in range(300):
        write_shard(
            tmp_path / f"{index:03d}.jsonl", [generate_document(label, 40, rng) for label in sorted("XXYZ" * 9)]
        )
    corpus = open_corpus(str(tmp_path))
    assert lanes.should_use_lanes(corpus)
    fractions = compute_label_fractions(read_passages(start_reader(corpus), 1500))
    assert fractions == pytest.approx([0.5, 0.25, 0.25], abs=0.12)


def test_lane_history_accepts_touched_shards_and_rejects_edited_shard(tmp_path, small_limits):
    corpus, _ = write_uneven_corpus(tmp_path, ".jsonl")
    chunk = start_reader(corpus).read_chunk(300_000)
    saved = json.loads(json.dumps(describe_history(corpus, 0, chunk.history, uses_lanes=True)))
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    assert verify_history(open_corpus(str(tmp_path)), saved) == chunk.history
    (tmp_path / "X001.jsonl").write_text((tmp_path / "X001.jsonl").read_text().replace("X", "W"))
    with pytest.raises(UserError, match=r"X001\.jsonl differs"):
        verify_history(open_corpus(str(tmp_path)), saved)


def count_read_bytes(function):
    initial_bytes = psutil.Process().io_counters().read_chars
    function()
    return psutil.Process().io_counters().read_chars - initial_bytes


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc/self/io")
@pytest.mark.parametrize("suffix", [".jsonl.zst", ".parquet"])
def test_bytes_read_at_start_do_not_grow_with_corpus(tmp_path, suffix):
    rng = random.Random(0)
    write_shard(shard := tmp_path / f"shard{suffix}", [rng.randbytes(400).hex(" ", 4) for _ in range(30_000)])

    def start_run(directory):
        corpus = open_corpus(str(directory))
        TrainingCorpusInfo.from_corpus(corpus, DataConfig(str(directory)))
        assert start_reader(corpus).read_chunk(1000).passages

    (directory := tmp_path / "corpus").mkdir()
    for index in range(3000):  # About 40 GB, in symbolic links.
        os.symlink(shard, directory / f"{index:05d}{suffix}")
    assert count_read_bytes(lambda: start_run(directory)) < 400e6


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc/self/io")
def test_parts_within_long_row_do_not_read_to_its_end(tmp_path):
    write_shard(path := tmp_path / "rows.jsonl", [f"{index} " + "word " * 800_000 for index in range(3)])
    corpus, rows = open_corpus(str(path)), []
    parts = corpus.shards[0].split_into_parts(1 << 16)
    read_bytes = count_read_bytes(lambda: rows.extend(row for part, _ in parts for row in corpus.read_rows(0, part)))
    assert [document for _, document in rows] == list(corpus) and read_bytes < 3 * corpus.byte_count
