import json
import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, stats

from dictlearn import Features, LanguageModel, UserError
from dictlearn.cli import main
from dictlearn.features import examples, gathering
from dictlearn.features.neighbours import search_clusters
from dictlearn.model.tokens import TokenizedSequence
from support import (
    create_random_dictionary,
    read_prose,
    start_python,
    tiny_model,
    tiny_tokenizer,
    wait_for_exit,
    write_rows,
)

HTML_INJECTION = '</script><img src=x onerror="alert(1)"> <b>bold</b> &amp; <!--'
CHINESE = "今天早上我们在河边散步，看见很多鸟儿在树上唱歌。"


@pytest.fixture
def dictionary_path(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("records")) / "dictionaries/wcc-32"


def collect_examples(acts, indices, batch_size):
    """Collect the sequences `indices` of `acts`, [sequences, 30, features]. A sequence's text is its index."""
    collector = examples.ExampleCollector(acts.shape[2])
    for start in range(0, len(indices), batch_size):
        batch = indices[start : start + batch_size]
        sequences = [TokenizedSequence([0] * 30, str(index), [0] * 30) for index in batch]
        collector.add_batch(sequences, sparse.csr_array(acts[batch].reshape(-1, acts.shape[2])), 30 * len(batch))
    return collector


def list_locations(result):
    """Return each feature's sorted (text, position) pairs, for each kind of example."""
    return [
        sorted((result.sequences[index].text, position) for index, position in zip(*row) if index >= 0)
        for slots in result.examples.values()
        for row in zip(slots.sequence, slots.position)
    ]


def make_sparse_activations(feature_count, density, seed=0):
    values, draws = np.random.default_rng(seed).random((2, 60, 30, feature_count), np.float32)
    return values * (draws < density)


def test_example_collector_finds_exact_top_examples():
    acts = make_sparse_activations(3, 0.2)
    result = collect_examples(acts, range(60), 5).get_result()
    assert result.histogram.sum(1).tolist() == np.count_nonzero(acts, (0, 1)).tolist()
    assert np.array_equal(np.sort(result.examples["top"].scores), np.sort(acts.max(1).T)[:, -5:])  # one per sequence
    padded = np.pad(acts, [(0, 0), (examples.TOKENS_BEFORE, examples.TOKENS_AFTER), (0, 0)])
    for slots in result.examples.values():
        for feature, slot in np.ndindex(slots.scores.shape):
            index, position = int(result.sequences[slots.sequence[feature, slot]].text), slots.position[feature, slot]
            assert np.array_equal(slots.values[feature, slot], padded[index, position : position + 20, feature])
    assert len(result.sequences) <= 27


def test_sampled_examples_are_uniform():
    slots = (result := collect_examples(make_sparse_activations(500, 0.2), range(60), 5).get_result()).examples[
        "sampled"
    ]
    indices = [int(result.sequences[index].text) for index in slots.sequence.flat]
    assert min(stats.chisquare(np.bincount(values)).pvalue for values in (indices, slots.position.ravel())) > 0.001


@pytest.mark.parametrize("density", [0.002, 0.2])
def test_merged_collectors_equal_one_collector_despite_duplicates(density):
    acts = make_sparse_activations(40, density)
    order = np.random.default_rng(0).integers(60, size=150).tolist()
    expected, merged = collect_examples(acts, order, 8).get_result(), collect_examples(acts, order[::2], 3)
    merged.merge(collect_examples(acts, order[1::2], 5).get_result())
    assert list_locations(merged.get_result()) == list_locations(expected)
    assert np.array_equal(merged.histogram, expected.histogram) and merged.token_count == expected.token_count


def test_records_header_does_not_grow_with_features(tiny, tmp_path):
    sizes = []
    for feature_count in 10, 2000:
        features = Features(create_random_dictionary("sae", [0], feature_count, 32, model=tiny), tiny)
        features.gather("builtin:pydoc", 100).save(tmp_path / "records.safetensors")
        sizes.append(int.from_bytes((tmp_path / "records.safetensors").read_bytes()[:8], "little"))
    assert sizes[1] < 1.1 * sizes[0]


def test_cluster_search_finds_planted_neighbours():
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(2000, 64, generator=generator).repeat(2, 1) + 0.5 * torch.randn(4000, 64, generator=generator)
    nearest = search_clusters(torch.nn.functional.normalize(vectors), 2)
    assert np.array_equal(nearest.indices[:, 0], np.arange(4000))
    assert np.mean(nearest.indices[:, 1] == (np.arange(4000) + 2000) % 4000) > 0.95


def stop_gathering(arguments, batch_count, monkeypatch):
    """Run `dictlearn records` with a checkpoint after each batch, and interrupt it after `batch_count` batches."""
    add_batch, remaining = examples.ExampleCollector.add_batch, iter(range(batch_count))

    def add_or_interrupt(*batch):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        add_batch(*batch)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(gathering, "CHECKPOINT_SECONDS", 0)
        patch.setattr(gathering, "MAX_CHECKPOINT_FRACTION", np.inf)
        patch.setattr(examples.ExampleCollector, "add_batch", add_or_interrupt)
        main(arguments)


def assert_equal_records(actual, expected):
    """Top examples are compared by activation, since passages that start with the same token have equal ones."""
    assert actual.about == expected.about
    np.testing.assert_allclose(
        *(np.sort(records.collected.examples["top"].scores) for records in (actual, expected)), 1e-5
    )
    sampled = [list_locations(records.collected)[records.feature_count :] for records in (actual, expected)]
    assert sampled[0] == sampled[1]
    assert np.array_equal(actual.count_activations(), expected.count_activations())


def test_stopped_gathering_continues_unless_text_changed(dictionary_path, tmp_path, monkeypatch, caplog):
    rows = [f"{text} Not trained on." for text in read_prose()]
    text = write_rows(tmp_path / "rows.jsonl", rows[:100])
    arguments = ["records", str(dictionary_path), "--text", str(text), "--tokens", "3k"]
    stop_gathering(arguments, 3, monkeypatch)
    with patch.object(gathering, "encode_batch", wraps=gathering.encode_batch) as encode:
        main(arguments)
        resumed_count, expected = encode.call_count, Features(dictionary_path).gather(text, 3000)
        assert encode.call_count == 2 * resumed_count + 3
    assert_equal_records(Features(dictionary_path).load_saved_records(), expected)
    assert not [*dictionary_path.parents[1].glob("records/*.gathering")]

    stop_gathering(arguments, 3, monkeypatch)
    write_rows(text, rows[100:200])
    main(arguments)
    assert "other text" in caplog.text
    assert_equal_records(Features(dictionary_path).load_saved_records(), Features(dictionary_path).gather(text, 3000))


@pytest.mark.slow
def test_gathering_continues_under_torchrun(dictionary_path, monkeypatch):
    arguments = ["records", str(dictionary_path), "--tokens", "5k"]
    stop_gathering(arguments, 3, monkeypatch)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    assert "again" not in wait_for_exit(start_python(*launcher, "-m", "dictlearn", *arguments))
    assert_equal_records(Features(dictionary_path).load_saved_records(), Features(dictionary_path).gather(tokens=5000))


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
