"""Text is called held out only if each of its documents is known to be."""

import json
import os
import random
import shutil

import pytest
import torch

import dictlearn
from dictlearn import Features, UserError
from dictlearn.config.schema import DataConfig
from dictlearn.features.held_out_text import HeldOutText
from dictlearn.text import provenance, sampling
from dictlearn.text.corpus import is_held_out, open_corpus
from dictlearn.text.provenance import TrainingCorpusInfo
from support import load_run_weights, read_prose, write_rows

LINES = [f"line {index} " + "word " * random.Random(index).randrange(5, 40) + "end" for index in range(6000)]
HELD_OUT_LINES = sorted(filter(is_held_out, LINES))


def record_corpus(source, is_released=False):
    """Return the record of training on `source`. With `is_released`, omit the fields that format 3 first lacked."""
    info = TrainingCorpusInfo.from_corpus(open_corpus(str(source)), DataConfig(str(source)))
    return info._replace(held_out_digests=None, files="") if is_released else info


def read_documents(text, corpora, model):
    return sorted(HeldOutText(text, None, corpora, model.tokens, strict=True).sample_documents(1000))


def write_shards(directory, rows, row_count):
    directory.mkdir(exist_ok=True)
    for first in range(0, len(rows), row_count):
        write_rows(directory / f"{first:05d}.jsonl", rows[first : first + row_count])
    return directory


@pytest.mark.parametrize("is_released", [False, True])
def test_rechunked_text_file_is_never_named_held_out(tiny, tmp_path, is_released):
    (path := tmp_path / "book.txt").write_text("\n".join(LINES))
    info = record_corpus(path, is_released)
    assert read_documents(None, [info], tiny) == sorted(filter(is_held_out, open_corpus(str(path))))
    path.write_text("\n".join(line + "." for line in LINES[25:]))
    with pytest.raises(UserError, match="none of its documents is known to be held out"):
        read_documents(None, [info], tiny)
    assert HeldOutText(None, None, [info], tiny.tokens).name == "book.txt"


def test_edited_and_resplit_rows_keep_only_recorded_documents(tiny, tmp_path):
    info = record_corpus(write_rows(tmp_path / "rows.jsonl", LINES))
    edited = [line + "!" * (index > 3000 and index % 2) for index, line in enumerate(LINES)]
    expected = sorted(set(HELD_OUT_LINES) & set(edited))
    assert read_documents(write_shards(tmp_path / "shards", edited, 700), [info], tiny) == expected
    assert read_documents(write_rows(tmp_path / "rows.jsonl", edited), [info], tiny) == expected
    assert read_documents(write_shards(tmp_path / "same", LINES, 700), [info], tiny) == HELD_OUT_LINES


def test_large_corpus_trusts_only_unchanged_files(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MIXED_BYTES", 1 << 15)
    info = record_corpus(directory := write_shards(tmp_path / "shards", LINES, 200))
    assert 0 < len(info.known_held_out_digests) < len(HELD_OUT_LINES) / 2
    assert read_documents(shutil.copytree(directory, tmp_path / "copy"), [info], tiny) == HELD_OUT_LINES
    path = directory / "03000.jsonl"
    path.write_text(path.read_text().replace("word", "drow"))
    os.utime(path, (1, 1))
    assert read_documents(None, [info], tiny) == sorted(set(HELD_OUT_LINES) - set(LINES[3000:3200]))


def test_document_is_not_held_out_after_training_on_its_edited_copy(tiny, tmp_path):
    first = record_corpus(path := write_rows(tmp_path / "rows.jsonl", LINES))
    second = record_corpus(write_rows(path, [*LINES[:3000], *(line + "!" for line in LINES[3000:])]))
    assert read_documents(None, [first, second], tiny) == sorted(filter(is_held_out, LINES[:3000]))


def test_shared_boilerplate_does_not_make_text_a_training_corpus(tiny, tmp_path):
    info = record_corpus(write_rows(tmp_path / "train.jsonl", ["== History ==", *LINES]))
    other = write_rows(tmp_path / "test.jsonl", [*read_prose()[:50], "== History =="])
    text = HeldOutText(other, None, [info], tiny.tokens, strict=True)
    assert text.name == "test.jsonl" and set(text.sample_documents(1000)) >= set(read_prose()[:50])


def test_one_shared_file_is_left_out_of_other_text(tiny, tmp_path):
    first, second = write_shards(tmp_path / "first", LINES, 20), write_shards(tmp_path / "second", read_prose(), 50)
    shutil.copy(first / "00000.jsonl", second / "shared.jsonl")
    text = HeldOutText(second, None, [record_corpus(first)], tiny.tokens, strict=True)
    assert text.name == "second" and sorted(text.sample_documents(1000)) == sorted(read_prose())


def test_released_record_uses_run_history_to_detect_late_edit(tiny, settings, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", LINES)
    dictlearn.train(settings | {"data.source": path, "train.tokens": 256}, tmp_path / "run")
    directory = tmp_path / "run/dictionaries/wcc-50"
    released = record_corpus(path, is_released=True)
    for info in released, released.relocate(directory):
        assert read_documents(None, [info], tiny) == HELD_OUT_LINES
    write_rows(path, [*LINES[:4000], *(line + "!" for line in LINES[4000:])])
    expected = sorted(filter(is_held_out, LINES[: provenance.SAMPLED_DOCUMENTS]))
    assert read_documents(None, [released.relocate(directory)], tiny) == expected


@pytest.fixture
def unsplit_rows():
    """24 documents, none of which has a held-out digest."""
    return [text for text in dict.fromkeys(read_prose()) if not is_held_out(text)][:24]


def test_24_documents_give_held_out_text_that_is_not_trained_on(tiny, settings, tmp_path, unsplit_rows):
    path = write_rows(tmp_path / "rows.jsonl", unsplit_rows)
    job = settings | {"data.source": path, "train.tokens": 1024}
    assert dictlearn.train(job, tmp_path / "run")["wcc-50"]["tokens"] > 0
    features = Features(tmp_path / "run", tiny)
    assert features.gather(tokens=300).about.text == "held-out rows.jsonl"
    held_out = read_documents(None, features.spec.corpora, tiny)
    assert len(held_out) == 2
    replacements = [text for text in read_prose() if is_held_out(text)][:2]
    other = write_rows(tmp_path / "other.jsonl", [*(set(unsplit_rows) - set(held_out)), *replacements])
    dictlearn.train(job | {"data.source": other}, tmp_path / "other")
    torch.testing.assert_close(load_run_weights(tmp_path / "run"), load_run_weights(tmp_path / "other"), rtol=0, atol=0)


def test_continued_released_run_holds_out_no_further_documents(tiny, settings, tmp_path, unsplit_rows):
    job = settings | {"data.source": write_rows(tmp_path / "rows.jsonl", unsplit_rows), "train.tokens": 512}
    dictlearn.train(job, tmp_path / "run")
    for path in tmp_path / "run/run.json", *tmp_path.glob("run/checkpoints/*/state.json"):
        saved = json.loads(path.read_text())
        del saved["history"]["extra_digests"]
        path.write_text(json.dumps(saved))
    assert dictlearn.train(job | {"train.tokens": 2048}, tmp_path / "run") == {}
    assert Features(tmp_path / "run", tiny).gather(tokens=300).about.text == "rows.jsonl"
