import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from dictlearn import Features, LanguageModel, UserError
from dictlearn.cli import main
from dictlearn.features import examples
from dictlearn.model.tokens import TokenizedSequence
from support import create_random_dictionary, read_prose, tiny_model, tiny_tokenizer, write_rows

HTML_INJECTION = '</script><img src=x onerror="alert(1)"> <b>bold</b> &amp; <!--'
CHINESE = "今天早上我们在河边散步，看见很多鸟儿在树上唱歌。"


@pytest.fixture
def dictionary_path(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("records")) / "dictionaries/wcc-32"


def test_example_collector_finds_exact_top_examples(monkeypatch):
    monkeypatch.setattr(examples, "PRUNE_AFTER", 4)
    rng = np.random.default_rng(0)
    acts = (rng.random((60, 30, 3)) * (rng.random((60, 30, 3)) < 0.2)).astype(np.float32)
    collector = examples.ExampleCollector(3)
    for start in range(0, 60, 5):
        sequences = [TokenizedSequence([0] * 30, str(index), [0] * 30) for index in range(start, start + 5)]
        collector.add_batch(sequences, sparse.csr_array(acts[start : start + 5].reshape(-1, 3)), 150)
    collector.prune_sequences()
    assert collector.histogram.sum(1).tolist() == np.count_nonzero(acts, (0, 1)).tolist()
    assert np.array_equal(np.sort(collector.top.scores), np.sort(acts.max(1).T)[:, -5:])  # one per sequence
    padded = np.pad(acts, [(0, 0), (examples.TOKENS_BEFORE, examples.TOKENS_AFTER), (0, 0)])
    for selection in collector.top, collector.sampled:
        for feature, slot in np.ndindex(selection.scores.shape):
            index, position = selection.sequence[feature, slot], selection.position[feature, slot]
            assert np.array_equal(selection.values[feature, slot], padded[index, position : position + 20, feature])
            assert collector.sequences[index].text == str(index)
    assert len(collector.sequences) <= 27


def test_examples_match_activations_on_source_text(dictionary_path, tmp_path):
    features = Features(dictionary_path)
    rows = [CHINESE] * 6 + [f"{text} Not trained on." for text in read_prose()[:6]]
    records = features.gather(write_rows(tmp_path / "rows.jsonl", rows))
    all_records = [records[layer, index] for layer in range(3) for index in range(32)]
    assert any(example.source in CHINESE for record in all_records for example in record.examples)
    for record in all_records[::4]:
        assert len({example.source for example in record.examples}) == len(record.examples)
        for example in record.examples + record.sampled:
            token = features(example.ids)[example.position]
            assert token.features[record.feature] == pytest.approx(example.activation, abs=1e-3)
            assert example.text in example.source and any(example.source in row for row in rows)
    assert pd.DataFrame(all_records[0].neighbours).shape == (6, 3)
    assert records.table()["rate"].sum() == pytest.approx(
        features.read(rows, 64).matrix.nnz / records.about.tokens, rel=0.1
    )


@torch.no_grad()
def test_logit_effects_and_neighbours_follow_decoders_and_skip_padding():
    module = tiny_model(vocab_size=608)
    head = module.get_output_embeddings().weight
    head[42] *= 3
    head[600:] = 10 * head[42]
    model = LanguageModel(module, tiny_tokenizer())
    dictionary = create_random_dictionary("sae", layers=[2], width=32, model=model)
    dictionary.w_dec[0, 1], dictionary.w_dec[0, 2], dictionary.w_dec[0, 3], dictionary.b_enc[0, 1:4] = (
        head[42],
        2 * head[42],
        -head[42],
        100,
    )
    features = Features(dictionary, model)
    features.gather("builtin:pydoc", 500)
    assert features[2, 1].promotes[0].id == features[2, 3].suppresses[0].id == 42
    assert features[2, 2].promotes[0].effect == pytest.approx(2 * features[2, 1].promotes[0].effect)
    assert features["2/1"].neighbours[0][:2] == ((2, 2), pytest.approx(1))


def test_records_are_shared_by_python_and_dashboard(dictionary_path, tmp_path, monkeypatch):
    main(["records", str(dictionary_path), "--tokens", "2k"])
    before = Features(dictionary_path).gather(tokens=2000)[1, 5]
    monkeypatch.setattr(Features, "gather", None)
    assert Features(dictionary_path)[1, 5] == before and before.examples
    main(["dashboard", str(dictionary_path), "--out", str(tmp_path / "site")])
    index = json.loads((tmp_path / "site/data/index.js").read_text().split(" = ", 1)[1].rstrip(";\n"))
    assert index["tokens"] == before.tokens


def test_records_reject_other_dictionary_and_do_not_overwrite_other_files(dictionary_path, tmp_path):
    features = Features(dictionary_path)
    assert features[0, 1].tokens and features.records_file.path.exists()
    other = Features(dictionary_path.with_name("wcc-64"))
    with pytest.raises(UserError, match="another dictionary"):
        other.load_records(features.records_file.path)
    shutil.copy(features.records_file.path, other.records_file.path)
    assert other.load_saved_records() is None
    (weights,) = dictionary_path.glob("*.safetensors")
    with pytest.raises(SystemExit, match="name another file"):
        main(["records", str(dictionary_path), "--out", str(weights)])


def test_record_html_escapes_example_text(dictionary_path, tmp_path, open_page):
    features = Features(dictionary_path)
    features.gather(write_rows(tmp_path / "rows.jsonl", [HTML_INJECTION]))
    record = features[next(iter(features(HTML_INJECTION)[12].features))]
    (tmp_path / "cell.html").write_text("<meta charset=utf-8>" + record._repr_html_())
    page = open_page(tmp_path / "cell.html")
    assert record.examples[0].text in page.inner_text("body") and "<" in record.examples[0].text
    assert "Promotes" in page.inner_text("body") and not page.locator("img, b, script").count()
    assert repr(record.examples[0].text) in repr(record)
