import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import zipfile
from itertools import pairwise

import datasets
import pytest

from dictlearn import UserError
from dictlearn.text import hub, shards
from dictlearn.text.corpus import Corpus, open_corpus
from dictlearn.text.passages import chunk_text, wrap_text
from support import open_mock_hub_corpus

ROWS = ["Café, naïve “quotes”", "two\nlines", "NA", '日本語 "x"; 🙂', "  indented"]


def format_csv(delimiter=",", header=("id", "text")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(ROWS)])
    return buffer.getvalue()


CLEAN_FILES = {
    "a.jsonl": "".join(json.dumps({"id": 1, "text": row}, ensure_ascii=False) + "\n" for row in ROWS),
    "a.csv": format_csv(),
    "semicolons.csv": format_csv(";", ("id", "Text ")),
    "spaced.csv": "id, text\n" + "".join(f'1, "{row.replace(chr(34), 2 * chr(34))}"\n' for row in ROWS),
    "A.TSV": format_csv("\t"),
    "commas.tsv": format_csv(),
    "a.txt": "\n\n".join(ROWS) + "\n",
}
VARIANTS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n" + text.replace("\n\n", "\n \n\n") + "\n\n",
    "no final newline": lambda text: text[:-1],
}


def compress_zstd(data):
    import zstandard

    return zstandard.compress(data)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CLEAN_FILES)
def test_open_corpus_reads_formatting_variants(tmp_path, name, variant):
    directory = tmp_path / "mes données [1]"
    directory.mkdir()
    (directory / name).write_bytes(VARIANTS[variant](CLEAN_FILES[name]).encode())
    for source in directory / name, directory:
        assert list(open_corpus(str(source))) == (["\n\n".join(ROWS)] if name == "a.txt" else ROWS)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", compress_zstd)],
)
def test_open_corpus_reads_compressed_files_by_glob(tmp_path, suffix, compress):
    for name in "a.jsonl", "a.csv":
        (tmp_path / f"{name}.{suffix}").write_bytes(compress(CLEAN_FILES[name].encode()))
    assert list(open_corpus(str(tmp_path / "a.*"))) == ROWS * 2


def test_open_corpus_reads_parquet_and_saved_datasets(tmp_path):
    table = datasets.Dataset.from_dict({"body": [*ROWS, None, " "], "input_ids": [[1, 2]] * 7})
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for source in "a.parquet", "saved":
        assert list(open_corpus(str(tmp_path / source), "body")) == ROWS
        assert list(open_corpus(str(tmp_path / source))) == [[1, 2]] * 7


def test_pinned_hub_dataset_skips_commit_lookup(tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *arguments, **_: requests.append(arguments))
    corpus = open_mock_hub_corpus(tmp_path, ROWS * 3, 3)
    assert len(corpus.shards) == 3 and list(corpus) == ROWS * 3
    assert corpus.revision == "a" * 40 and not requests


@pytest.mark.parametrize("subset", [None, "fr"])
def test_missing_subset_error_lists_subsets(tmp_path, monkeypatch, subset):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "data").mkdir()
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("de", "en"))
    (directory / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    for name in "de", "en":
        (directory / f"{name}.jsonl").write_text(CLEAN_FILES["a.jsonl"])
    load, list_subsets = datasets.load_dataset, datasets.get_dataset_config_names
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *rest, **options: load("data", *rest, **options))
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda _, **options: list_subsets("data", **options))
    with pytest.raises(UserError, match=r"data\.subset is .* one of de, en"):
        open_corpus("some/corpus", subset=subset, revision="a" * 40)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"body": "x", "id": 1}\n', "the columns are 'body', 'id'"),
        ("a.csv", b"body,id\nx,1\n", "the columns are 'body', 'id'"),
        ("a.csv", b"text\nunquoted, with a comma\n", "line 2 has more cells"),
        ("a.jsonl", b'{"text": "x"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", b'{"text": 3}\n', "expected text, token ids or messages"),
        ("a.txt", "é".encode("latin-1"), "not UTF-8"),
        ("a.csv.gz", gzip.compress(b"text\n" + b"row\n" * 9000 + b"\xff\n", mtime=0), "line 9002: not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"words " * 99, mtime=0)[:-12], "a.txt.gz"),
        ("a.parquet", b"not parquet", "a.parquet"),
        ("a.docx", b"", "the formats are"),
        ("a.jsonl", b'{"text": "x"}\n{"id": 2}\n', "line 2: no column"),
        ("a.json", b'[{"text": "x"}, {"id": 2}]', "row 2: no column"),
        ("a.csv", b"id,x,text\n1,a,one\n2,two\n3,c,three\n", "line 3 has 2 cells"),
        ("a.csv", b'id,text\n1,one\n2,"two\n3,three\n', "line 3: .*quotes"),
        ("a.tsv", b'id\ttext\n1\t"Stop, he said\n2\tsecond\n3\tit was 12"\n', "line 2: a cell opens a quote"),
        ("a.csv", b'input_ids\n"[1, 2, ..., 9]"\n', "line 2: expected token ids"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}\n', "line 1: attention_mask"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(open_corpus(str(tmp_path / name)))


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.tsv", "text\nRain fell, and the river rose\n", ["Rain fell, and the river rose"]),
        ("a.tsv", 'id\ttext\n1\t"Stop," he said.\n2\t12" wide\n', ['"Stop," he said.', '12" wide']),
        ("a.json", '[{"text": "one"},\n {"text": "two"}]', ["one", "two"]),
        ("a.json", '{"text": "one"}\n{"text": "two"}\n', ["one", "two"]),
        ("a.csv", "Speeches, 1790 to 2020\n\nid;text\n1;one, two\n", ["one, two"]),
        ("a.csv", 'input_ids,attention_mask\n"[1, 2, 3]","[0, 1, 1]"\n[4 5],[1 1]\n', [[2, 3], [4, 5]]),
        ("a.jsonl", '{"input_ids": [9, 9, 4, 5], "attention_mask": [0, 0, 1, 1]}\n', [[4, 5]]),
    ],
)
def test_open_corpus_reads_alternative_row_layouts(tmp_path, name, content, documents):
    (tmp_path / name).write_text(content)
    assert list(open_corpus(str(tmp_path / name))) == documents


def test_archive_members_are_read_by_suffix(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in "a.jsonl", "A.TSV":
            archive.writestr(f"data/{name}", CLEAN_FILES[name])
        archive.writestr("data/b.txt", "plain")
        archive.writestr("__MACOSX/data/._b.txt", b"\0\5")
    assert list(open_corpus(str(tmp_path / "a.zip"))) == list(open_corpus(str(tmp_path))) == [*ROWS, *ROWS, "plain"]
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("z.jsonl", "{")
    with pytest.raises(UserError, match=r"a\.zip: z\.jsonl: line 1"):
        list(open_corpus(str(tmp_path / "a.zip")))


def test_repository_is_read_verbatim_and_reports_skipped_files(tmp_path, caplog):
    code = "def f():\n\tif x:\n\n\n\n        return 1  "
    kept = {f"src/m{index}.py": code for index in range(5)} | {"package.json": '{"a": 1}', "README.md": "a\n\n\n\nb"}
    skipped = {".git/config": "x", ".env": "KEY=1", "env/pyvenv.cfg": "", "env/lib/a.py": "x", "logo.png": "\0PNG"}
    for name, text in (kept | skipped).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(open_corpus(str(tmp_path))) == sorted(kept.values())
    assert list(open_corpus(f"{tmp_path}/**/m*.py")) == [code] * 5
    stderr = caplog.text
    assert all(part in stderr for part in ("as source code: 5 .py", "1 .git/", "1 env/", "1 .png", "1 hidden"))


def test_dataset_directory_skips_scripts(tmp_path, caplog):
    for name, text in {"a.jsonl": CLEAN_FILES["a.jsonl"], "prepare.py": "pass", "README.md": "A card"}.items():
        (tmp_path / name).write_text(text)
    assert list(open_corpus(str(tmp_path))) == ROWS and "1 .py" in caplog.text


class FlakyStream:
    """Fails once before each row index in `failures`."""

    num_shards = 1

    def __init__(self, failures):
        self.failures = failures

    def shard(self, *_):
        return self

    def skip(self, count):
        for index, row in enumerate(ROWS[count:], count):
            if self.failures and index == self.failures[0]:
                raise ConnectionError(self.failures.pop(0))
            yield row


def test_hub_shard_retries_from_same_row(monkeypatch):
    def read_all(failures):
        return list(Corpus("flaky", [shards.HubShard(FlakyStream(failures), 0, "flaky", None, None)]))

    monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0))
    assert read_all([1, 3, 3]) == ROWS
    with pytest.raises(UserError, match="could not read flaky"):
        read_all([2, 2, 2])


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def test_gitignore_excludes_files(tmp_path, caplog):
    tracked = {f"src/m{index}.py": f"code {index}" for index in range(5)} | {"src/keep.log": "kept"}
    ignored = dict.fromkeys(["secrets.yaml", "src/a.log", "src/local.py", "build/keep.log", "notes.txt"], "secret")
    rules = {".gitignore": "\ufeffsecrets.*\r\n*.log\r\nbuild/\r\n", "src/.gitignore": "!keep.log\n/local.py\n"}
    write_files(tmp_path, tracked | ignored | rules | {".git/info/exclude": "notes.txt"})
    for source in tmp_path, tmp_path / "src", f"{tmp_path}/**/*":
        assert sorted(open_corpus(str(source))) == sorted(tracked.values())
    assert "5 in .gitignore" in caplog.text


@pytest.mark.parametrize("rules", [{".gitignore": "data/"}, {".gitignore": "*.jsonl"}, {"data/.gitignore": "*"}])
def test_gitignore_keeps_fully_ignored_dataset(tmp_path, rules):
    write_files(tmp_path, rules | {".git/HEAD": "", "data/a.jsonl": CLEAN_FILES["a.jsonl"], "data/README.md": "A card"})
    assert list(open_corpus(str(tmp_path / "data"))) == list(open_corpus(f"{tmp_path}/data/*.jsonl")) == ROWS


def test_tsv_multiline_cell_is_searched_once(tmp_path, monkeypatch):
    cell, searched_lengths, search = 'a ""line""\n' * 500, [], re.search
    (tmp_path / "a.tsv").write_text(f'id\ttext\n1\t"{cell}"\n')
    monkeypatch.setattr(re, "search", lambda pattern, text: searched_lengths.append(len(text)) or search(pattern, text))
    assert list(open_corpus(str(tmp_path / "a.tsv"))) == [cell.replace('""', '"')]
    assert len(cell) < sum(searched_lengths) < 2 * len(cell)


@pytest.mark.parametrize("seed", range(20))
def test_wrapping_is_greedy_and_splitting_preserves_words(seed):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abé日-", k=rng.choice([1, 2, 5, 9, 19]))) for _ in range(200)]
    text, width = "".join(word + rng.choice([" ", "\n", "  "]) for word in words), rng.randint(5, 40)
    lines = wrap_text(text, width).split("\n")
    assert " ".join(lines).split(" ") == words
    assert all(len(line) <= width or " " not in line for line in lines)
    assert all(len(line) + 1 + len(next_line.split()[0]) > width for line, next_line in pairwise(lines))
    pieces = list(chunk_text([text], 50))
    assert " ".join(pieces).split() == words and max(map(len, pieces)) <= 50
    assert list(chunk_text(text.splitlines(keepends=True), 50)) == pieces
