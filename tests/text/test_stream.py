"""The order of a corpus's passages: sampled from all of it, and restorable at any position."""

import csv
import gzip
import json
import random
import tracemalloc
import zipfile
from collections import Counter
from itertools import islice

import datasets
import pyarrow.parquet
import pytest

from dictlearn import UserError
from dictlearn.text import external_sort, interleaving, readers, sampling, shards
from dictlearn.text.corpus import is_held_out, open_corpus
from dictlearn.text.history import ScanHistory, describe_history, verify_history
from dictlearn.text.sampling import PRIORITY_RANGE
from dictlearn.text.stream import TextPosition, TextReader
from support import open_mock_hub_corpus, write_rows

SORTED_TEXTS = [f"{'code' if index < 2000 else 'prose'} {index} " + "é" * (index % 90) for index in range(3000)]
SORTED_TEXTS = [text.strip() for text in SORTED_TEXTS]


def start_reader(corpus, position=None, expected_tokens=1000):
    reader = TextReader(corpus, 64, corpus.choose_split(), None)
    reader.start_training(position or TextPosition(0), ScanHistory(range(0), Counter()), expected_tokens)
    return reader


def iterate_training(corpus, position=None, expected_tokens=1000):
    """Yield each passage and the position after it."""
    reader, seed = start_reader(corpus, position, expected_tokens), position.seed if position else 0
    while True:
        chunk = reader.read_chunk(5000)
        for (cursor, *_, text), offsets in zip(chunk.passages, chunk.offsets):
            yield text, TextPosition(seed, cursor + 1, offsets)


def read_training(corpus, count, **options):
    return [text for text, _ in islice(iterate_training(corpus, **options), count)]


def read_held_out(corpus, char_count=10**9):
    reader = TextReader(corpus, 64, corpus.choose_split(), None)
    reader.start_held_out(1000)
    return [passage[-1] for passage in reader.read_chunk(char_count).passages]


def get_code_fraction(texts):
    return sum(text.count("code") for text in texts) / sum(text.count("code") + text.count("prose") for text in texts)


def write_corpus(directory, file_format, texts=SORTED_TEXTS):
    path, table = directory / f"corpus.{file_format}", pyarrow.table({"text": texts})
    lines = "\ufeff" + "".join(json.dumps({"text": text}, ensure_ascii=False) + "\r\n" for text in texts)
    if file_format in ("jsonl", "jsonl.gz"):
        path.write_bytes((gzip.compress if file_format.endswith("gz") else bytes)(lines.encode()))
    elif file_format == "json":
        path.write_text(json.dumps(table.to_pylist()))
    elif file_format == "txt":
        path.write_text("\n".join(text.ljust(100, ".") for text in texts))
    elif file_format in ("csv", "tsv"):
        with path.open("w") as file:
            csv.writer(file, delimiter="," if file_format == "csv" else "\t").writerows([["text"], *zip(texts)])
    elif file_format == "parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=10)
    elif file_format == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("rows.jsonl", lines)
    elif file_format == "saved":
        datasets.Dataset(table).save_to_disk(path)
    else:
        path.mkdir()
        for first in range(0, len(texts), 15):
            write_rows(path / f"{first:05d}.jsonl", texts[first : first + 15])
    return open_corpus(str(path))


@pytest.fixture(params=["small", "large"])
def corpus_scale(request, monkeypatch):
    """With `large`, the limits are lowered until these corpora need parts, several windows and temporary files."""
    if request.param == "large":
        for name, value in {"MIXED_BYTES": 8000, "MIN_PART_BYTES": 256, "MIN_WINDOW_CHARS": 2000}.items():
            monkeypatch.setattr(sampling, name, value)
        monkeypatch.setattr(external_sort, "RUN_BYTES", 20_000)
    return request.param


@pytest.mark.parametrize("name", ["jsonl", "jsonl.gz", "json", "txt", "csv", "tsv", "parquet", "zip", "saved", "files"])
def test_training_and_held_out_prefixes_sample_a_sorted_corpus(tmp_path, corpus_scale, name):
    corpus = write_corpus(tmp_path, name)
    assert get_code_fraction(read_training(corpus, 300)) == pytest.approx(2 / 3, abs=0.1)
    if name != "txt":  # The text file has too few documents for a tenth of them to be a sample.
        assert get_code_fraction(read_held_out(corpus, 6000)) == pytest.approx(2 / 3, abs=0.15)


@pytest.mark.parametrize("name", ["jsonl", "jsonl.gz", "parquet", "saved", "files"])
def test_epoch_is_new_permutation_of_training_passages(tmp_path, corpus_scale, name):
    corpus, expected = write_corpus(tmp_path, name), sorted(text for text in SORTED_TEXTS if not is_held_out(text))
    texts = read_training(corpus, 2 * len(expected))
    first_epoch, second_epoch = texts[: len(expected)], texts[len(expected) :]
    assert sorted(first_epoch) == sorted(second_epoch) == expected and first_epoch != second_epoch
    assert sorted(read_held_out(corpus)) == sorted(filter(is_held_out, SORTED_TEXTS))


def test_order_is_independent_of_rows_files_and_format(tmp_path):
    texts = SORTED_TEXTS + SORTED_TEXTS[:50] * 3
    shuffled = random.Random(0).sample(texts, len(texts))
    corpora = write_corpus(tmp_path, "jsonl", texts), write_corpus(tmp_path, "files", shuffled)
    assert read_training(corpora[0], 4000) == read_training(corpora[1], 4000)
    assert read_held_out(corpora[0]) == read_held_out(corpora[1])
    assert read_training(corpora[0], 40, position=TextPosition(1)) != read_training(corpora[0], 40)


@pytest.mark.parametrize("name", ["jsonl", "hub"])
def test_stream_resumes_from_any_position(tmp_path, corpus_scale, monkeypatch, name):
    monkeypatch.setattr(interleaving, "POOL_CHARS", 20_000)
    corpus = open_mock_hub_corpus(tmp_path, SORTED_TEXTS, 20) if name == "hub" else write_corpus(tmp_path, name)
    uninterrupted = list(islice(iterate_training(corpus), 6000))
    assert uninterrupted[-1][1].epoch == 2
    for index in range(0, 5900, 590):
        position = TextPosition.parse(json.loads(json.dumps(uninterrupted[index][1])))
        assert list(islice(iterate_training(corpus, position, 10**6), 100)) == uninterrupted[index + 1 : index + 101]


@pytest.mark.parametrize("max_counted_documents", [10, 10**6])
def test_duplicates_are_shuffled_in_training_and_held_out_once(tmp_path, monkeypatch, max_counted_documents):
    monkeypatch.setattr(sampling, "MAX_COUNTED_DOCUMENTS", max_counted_documents)
    trained, held_out = (
        next(text for text in SORTED_TEXTS[100:] if is_held_out(text) == expected_held_out)
        for expected_held_out in (0, 1)
    )
    corpus = write_corpus(tmp_path, "jsonl", SORTED_TEXTS + [trained, held_out] * 900)
    assert read_training(corpus, 400).count(trained) == pytest.approx(100, abs=30)
    assert read_held_out(corpus).count(held_out) == 1


def test_held_out_text_subsamples_large_document(tmp_path):
    bodies = (" ".join(f"code{seed}-{index}" for index in range(250_000)) for seed in range(99))
    other_texts = [f"prose {index} " + "word " * 45 for index in range(80_000)]
    texts = read_held_out(write_corpus(tmp_path, "jsonl", [next(filter(is_held_out, bodies)), *other_texts]), 200_000)
    assert sum(text.startswith("code") for text in texts) / len(texts) == pytest.approx(0.14, abs=0.06)


def test_small_corpus_has_no_held_out_text(tmp_path):
    assert read_held_out(write_corpus(tmp_path, "jsonl", SORTED_TEXTS[:15])) == []


@pytest.mark.parametrize("corpus_scale", ["large"], indirect=True)
@pytest.mark.parametrize(("name", "max_first_fraction"), [("jsonl", 0.2), ("files", 0.6), ("jsonl.gz", 1.01)])
def test_rows_parsed_are_proportional_to_rows_served(tmp_path, corpus_scale, monkeypatch, name, max_first_fraction):
    corpus, parsed_rows, parse_row = write_corpus(tmp_path, name), [], readers.parse_row
    monkeypatch.setattr(readers, "parse_row", lambda *row: parsed_rows.append(1) or parse_row(*row))
    read_training(corpus, 10)
    assert len(parsed_rows) < max_first_fraction * len(SORTED_TEXTS)
    parsed_rows.clear()
    read_training(corpus, 2500, expected_tokens=40_000)
    assert len(parsed_rows) < 3 * len(SORTED_TEXTS)


def test_window_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(external_sort, "RUN_BYTES", 1 << 20)
    corpus = write_corpus(tmp_path, "jsonl", [f"{index} " + "word " * 400 for index in range(6000)])
    tracemalloc.start()
    try:
        read_training(corpus, 10, expected_tokens=10**9)
        assert tracemalloc.get_traced_memory()[1] < corpus.byte_count / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("line", [b"{oops\n", b'{"text": "\xff"}\n', b'{"text": 3}\n'])
def test_invalid_row_error_names_line_in_any_part(tmp_path, corpus_scale, line):
    path = write_rows(tmp_path / "rows.jsonl", SORTED_TEXTS)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:2500], line, *lines[2500:]]))
    with pytest.raises(shards.InvalidRowError, match=r"rows\.jsonl: line 2501: "):
        read_training(open_corpus(str(path)), 3000)


def test_history_accepts_touched_file_and_rejects_edited_file(tmp_path, corpus_scale):
    path = write_rows(tmp_path / "rows.jsonl", SORTED_TEXTS)
    corpus = open_corpus(str(path))
    chunk = start_reader(corpus).read_chunk(30_000)
    saved = json.loads(json.dumps(describe_history(corpus, 0, chunk.history)))
    write_rows(path, SORTED_TEXTS)
    assert verify_history(open_corpus(str(path)), saved) == chunk.history
    write_rows(path, [text.upper() if text == chunk.passages[-1][-1] else text for text in SORTED_TEXTS])
    with pytest.raises(UserError, match=r"rows\.jsonl differs"):
        verify_history(open_corpus(str(path)), saved)


def test_hub_dataset_interleaves_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(interleaving, "POOL_CHARS", 20_000)
    corpus, expected = (
        open_mock_hub_corpus(tmp_path, SORTED_TEXTS, 48),
        [text for text in SORTED_TEXTS if not is_held_out(text)],
    )
    epoch = list(islice(iterate_training(corpus), len(expected) + 1))
    assert get_code_fraction([text for text, _ in epoch[:300]]) == pytest.approx(2 / 3, abs=0.1)
    assert sorted(text for text, _ in epoch[:-1]) == sorted(expected) and epoch[-1][1].cursor > PRIORITY_RANGE
    assert get_code_fraction(read_held_out(corpus, 6000)) == pytest.approx(2 / 3, abs=0.15)


def test_hub_resume_skips_earlier_pools_and_detects_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(interleaving, "POOL_CHARS", 5000)
    corpus, parsed_rows, parse_row = open_mock_hub_corpus(tmp_path / "first", SORTED_TEXTS, 3), [], readers.parse_row
    _, position = next(islice(iterate_training(corpus), 2400, None))
    monkeypatch.setattr(readers, "parse_row", lambda *row: parsed_rows.append(1) or parse_row(*row))
    read_training(corpus, 1, position=position)
    assert len(parsed_rows) < 450
    with pytest.raises(UserError, match="has changed since the run read it"):
        read_training(open_mock_hub_corpus(tmp_path / "second", SORTED_TEXTS[::-1], 3), 1, position=position)
