"""Export, search and comparison of documents, against `Features.read` and planted differences."""

import duckdb
import numpy as np
import pandas as pd
import polars
import pytest
import torch
from scipy import sparse, stats

import dictlearn
from dictlearn import Features, UserError
from dictlearn.cli import main
from dictlearn.stats.association import AssociationTest
from support import create_random_dictionary, read_prose, write_rows

HTML_INJECTION = '</script><img src=x onerror="alert(1)"><b>'
MARKER, MARKER_FEATURE = "~", (0, 5)


@pytest.fixture(scope="module")
def directory(tiny, tmp_path_factory):
    """A sparse random dictionary of two blocks, with one feature that detects `MARKER`."""
    dictionary = create_random_dictionary("sae", [0, 2], 100, 32, model=tiny).requires_grad_(False)
    sites, texts = dictionary.spec.reads, [f"{text[:60]}{MARKER} {text[60:120]}" for text in read_prose()[:100]]
    output = tiny.run_with_cache(ids := [*map(tiny.tokens.encode_ids, texts)], sites)
    x = output.stack_activations(sites)
    is_marker = (tiny.pad_inputs(ids) == tiny.tokens.get_token_id(MARKER))[output.token_mask]
    dictionary.input_mean[:], dictionary.input_scale[:] = x.mean(0), x.std((0, 2))
    dictionary.threshold[:] = torch.linspace(3, 6, 100)
    inputs = (x[:, 0] - x[:, 0].mean(0)) / dictionary.input_scale[0]
    weight = torch.linalg.lstsq(inputs, is_marker.float()[:, None]).solution[:, 0]
    dictionary.w_enc[0, 5], dictionary.b_enc[0, 5] = weight / (inputs @ weight)[is_marker].mean(), 0
    dictionary.threshold[0, 5] = 0.7
    dictionary.save(path := tmp_path_factory.mktemp("documents") / "dictionary")
    return path


@pytest.fixture(scope="module")
def features(directory, tiny):
    features = Features(directory, tiny)
    features.gather(write_rows(directory.parent / "rows.jsonl", [*read_prose()[:100], f"a{MARKER} b"]), 10_000)
    return features


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("dictlearn.documents.encoding.CHUNK_TOKENS", 300)


def sample_excerpts(count, seed, min_words=8, max_words=40):
    words, rng = " ".join(read_prose()).split(), np.random.default_rng(seed)
    spans = zip(rng.integers(len(words) - max_words, size=count), rng.integers(min_words, max_words, count))
    return [" ".join(words[start : start + length]) for start, length in spans]


def plant_marker(texts):
    return [text.replace(" ", f"{MARKER} ", 1) for text in texts]


def test_saved_activations_equal_read_in_every_library(features, tmp_path, small_chunks):
    texts = [read_prose()[0], " ".join(read_prose()[1:12]), "", "今天 ünï", *read_prose()[20:24]]
    path = features.save_activations(texts, tmp_path / "tokens") / "activations.parquet"
    read = features.read(texts, context=min(features.spec.context, features.model.max_context))
    assert max(len(sequence.ids) for sequence in read.sequences) > 900
    expected = read.table().rename(columns={"sequence": "document", "text": "token"}).astype({"token": str})
    for table in pd.read_parquet(path), duckdb.read_parquet(str(path)).df(), polars.read_parquet(path).to_pandas():
        pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, atol=1e-3)
    assert all(texts[row.document][row.start : row.end] == row.token for row in table.itertuples())
    documents = duckdb.read_parquet(str(tmp_path / "tokens/documents.parquet")).df()
    assert documents.text.tolist() == texts
    assert documents.token_count.tolist() == [sum(not token.masked for token in tokens) for tokens in read]

    groups = table.groupby(["document", "layer", "feature"]).activation
    for name, source in ("from texts", texts), ("from file", path):
        pooled = pd.read_parquet(features.save_activations(source, tmp_path / name, pool=True) / path.name)
        assert np.allclose(pooled[["activation", "sum", "count"]], groups.agg(["max", "sum", "count"]))
        assert pooled.position.tolist() == table.position[groups.idxmax()].tolist()


@pytest.mark.parametrize("by", ["activation", "count", "sum"])
def test_find_documents_ranks_alike_on_texts_and_files(features, tmp_path, small_chunks, by):
    texts, feature = sample_excerpts(60, 0), (2, 1)
    table = features.read(texts).table().query("layer == 2 and feature == 1")
    scores = table.groupby("sequence").activation.agg({"activation": "max"}.get(by, by))
    expected = scores.sort_values(ascending=False, kind="stable").index[:4].tolist()
    rows = write_rows(tmp_path / "rows.jsonl", texts)
    saved = [features.save_activations(rows, tmp_path / str(pool), pool) for pool in (False, True)]
    for source in texts, rows, *saved:
        matches = features.find_documents(feature, source, 4, by)
        assert [match.document for match in matches] == expected and matches[0].text == texts[expected[0]]
    assert matches[0].source.startswith(str(rows))


def test_token_limit_samples_a_sorted_file_evenly(features, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [f"{index} and more" for index in range(2000)])
    documents = pd.read_parquet(features.save_activations(rows, tmp_path / "out", tokens=1000) / "documents.parquet")
    assert 50 < len(documents) < 300 and 800 < documents.text.str.split().str[0].astype(int).mean() < 1200


def test_bad_input_is_refused(features, tiny, tmp_path):
    saved = features.save_activations(["some text"], tmp_path / "saved", pool=True)
    other = Features(create_random_dictionary("sae", [0], 8, 32, model=tiny), tiny)
    for call, message in [
        (lambda: other.find_documents((0, 1), saved), "another dictionary"),
        (lambda: features.save_activations(["text"], saved), "already exists"),
        (lambda: features.save_activations(saved, tmp_path / "by token"), "pooled"),
        (lambda: features.compare([], ["a b", "c d"]), "no document"),
        (lambda: features.compare(["a b", ""], ["a b", "c d"]), "the first set has 1 documents"),
        (lambda: features.compare(["a b", None], ["a b", "c d"]), "item 1 is None"),
        (lambda: features.find_features("One sentence. " * 30), "put it in a list"),
        (lambda: features.find_features(pd.DataFrame({"text": ["a"]})), "its column"),
        (lambda: features.find_documents((0, 1), ["a"], by="cuont"), "'count'"),
        (lambda: features.steer({(0, 0): 1}, unit="peak"), "never active"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    pd.read_parquet(saved / "activations.parquet").to_parquet(saved / "activations.parquet")
    with pytest.raises(UserError, match="write them again"):
        features.find_documents((0, 1), saved)


def test_find_features_ranks_concept_first_unless_counterexamples_share_it(features):
    examples = plant_marker(sample_excerpts(4, 1))
    best = features.find_features(examples, sample_excerpts(4, 2))[0]
    assert best.feature == features.find_features(examples)[0].feature == MARKER_FEATURE
    assert best.tokens == [MARKER] and best.example_share == 1
    shared = features.find_features(examples, plant_marker(sample_excerpts(4, 2)), count=3)
    assert len(shared) == 3 and MARKER_FEATURE not in [match.feature for match in shared]


@pytest.mark.parametrize("seed", range(3))
def test_compare_ranks_planted_difference_first_and_finds_none_in_one_source(features, seed):
    first, second = sample_excerpts(100, 2 * seed), sample_excerpts(300, 2 * seed + 1)
    assert not features.compare(first, second).findings
    comparison = features.compare(plant_marker(first[:25]) + first[25:], second)
    best = comparison.table().iloc[0]
    assert (best.layer, best.feature) == comparison.findings[0] == MARKER_FEATURE and best.higher_in == "first"
    assert best.first_document_share >= 0.2 > best.second_document_share and f"<<{MARKER}>>" in best.example


def test_compare_holds_length_fixed(features, caplog):
    short, long = sample_excerpts(300, 0, 2, 25), sample_excerpts(300, 1, 10, 60)
    assert features.compare(short, long, control_length=False).findings
    assert not features.compare(short, long).findings and not caplog.text
    assert features.compare(short, plant_marker(long[:100]) + long[100:]).findings[0] == MARKER_FEATURE
    assert not features.compare(sample_excerpts(100, 0, 2, 5), long).findings and "nearly separates" in caplog.text


@pytest.mark.parametrize(("first_count", "second_count"), [(15, 1000), (8, 8), (300, 300)])
def test_p_values_are_calibrated_for_rare_confounded_variables(first_count, second_count, monkeypatch):
    monkeypatch.setattr("dictlearn.stats.association.BLOCK_ENTRIES", 50_000)
    rng, is_first = np.random.default_rng(0), np.arange(first_count + second_count) < first_count
    lengths = np.ceil(rng.lognormal(4 + 0.7 * is_first, 0.8))
    counts = rng.poisson(lengths[:, None] * np.geomspace(1e-5, 1e-2, 10_000))
    result = AssociationTest(is_first, np.log(lengths)).run(sparse.csc_array(np.sqrt(counts / lengths[:, None])))
    for level in 1e-2, 1e-3, 1e-4:
        assert (result.log_p_value < np.log(level)).sum() <= stats.binom.ppf(0.999, 10_000, level)
    assert first_count < 300 or (result.log_p_value < np.log(0.01)).sum() > 50
    assert first_count != 15 or (np.abs(result.z) > stats.norm.isf(0.5e-4)).sum() > 20  # The normal tail fails.


def test_commands_export_search_and_compare(directory, features, tmp_path, capsys, open_page):
    planted = [text + HTML_INJECTION for text in plant_marker(sample_excerpts(40, 0, 2, 3))]
    first = write_rows(tmp_path / "<i>first.jsonl", planted + sample_excerpts(40, 2))
    second = write_rows(tmp_path / "second.jsonl", sample_excerpts(80, 1))
    main(["activations", str(directory), "--text", str(second), "--pool", "--out", str(tmp_path / "saved")])
    main(["search", str(directory), "--feature", "0/5", "--text", str(first), "--count", "1"])
    assert f"<<{MARKER}>>" in capsys.readouterr().out
    features.records.save(features.records_file.path)
    main(["search", str(directory), "--examples", *plant_marker(sample_excerpts(4, 1)), "--count", "1"])
    assert "| 0/5 " in capsys.readouterr().out
    main(["compare", str(directory), str(first), str(tmp_path / "saved"), "--out", str(tmp_path / "out")])
    page, table = open_page(tmp_path / "out/report.html"), pd.read_parquet(tmp_path / "out/comparison.parquet")
    assert page.locator("main p").first.inner_text() == capsys.readouterr().out.splitlines()[0]
    best, cells = table[table.higher_in == "first"].iloc[0], page.locator("td").all_inner_texts()
    assert cells[0] == f"{best.layer}/{best.feature}" and cells[2] == f"{best.first_document_share:.1%}"
    assert "<img src" in page.inner_text("main") and not page.locator("main img, main b, main i").count()


def test_peak_unit_scales_amounts_by_the_top_example(features):
    prompt, peak = read_prose()[0][:80], features[2, 1].examples[0].activation
    for edit in features.steer, features.clamp:
        with edit({(2, 1): 0.5}, unit="peak"):
            actual = features.logits(prompt)
        with edit({(2, 1): 0.5 * peak}):
            assert torch.allclose(actual, features.logits(prompt), atol=1e-5)


def test_steering_sweep_shows_effect_and_loss_of_fluency(directory, features, tiny):
    steerable = Features(dictlearn.load(directory).requires_grad_(False), tiny)
    head = tiny.module.get_output_embeddings().weight[tiny.tokens.get_token_id(MARKER)]
    steerable.dictionary.w_dec[0, 5], steerable.records = 20 * head, features.records
    state = torch.get_rng_state()
    sweep = steerable.sweep_steering(MARKER_FEATURE, ["The value", "A name"], [0, 12], samples=4, max_new_tokens=12)
    plain, steered = sweep.table().itertuples()
    assert steered.effect - steered.effect_error > plain.effect + plain.effect_error and MARKER in steered.text
    assert steered.loss > plain.loss and steered.repetition > plain.repetition
    assert len(sweep.samples[12]) == 8 and "repetition" in repr(sweep) and torch.equal(state, torch.get_rng_state())
