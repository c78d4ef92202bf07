"""Planted cases and nulls for sparse probing, absorption and agreement between seeds."""

import copy
import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.metrics import roc_auc_score

from dictlearn.cli import main
from dictlearn.dictionary.spec import KINDS
from dictlearn.errors import UserError
from dictlearn.evaluation.absorption import FirstLetterProbe
from dictlearn.evaluation.agreement import compute_correlation_samples, measure_agreement
from dictlearn.evaluation.concepts import Skipped, build_context_dataset, build_labelled_dataset
from dictlearn.evaluation.labelled_files import LabelledTexts, read_labelled_texts
from dictlearn.evaluation.probing import ProbingTask, compute_auc_samples, project_principal_components
from dictlearn.evaluation.quality import FeatureQuality
from dictlearn.evaluation.quality_report import add_quality_details, add_quality_overview
from dictlearn.evaluation.representations import RandomFeatures, SiteFeatures, represent_dataset
from dictlearn.model.language_model import LanguageModel
from dictlearn.pages import Page, to_json_value
from dictlearn.stats.intervals import Bootstrap
from support import create_random_dictionary, read_prose, wait_for_plot

LETTERS = np.array([*"abcd"])


def test_probing_finds_planted_feature_among_100k_and_not_in_null():
    rng = np.random.default_rng(0)
    planted, null = rng.random((2, 1000)) < 0.3
    noise = sparse.random_array((1000, 100_000), density=0.003, rng=rng)
    acts = sparse.hstack([noise, sparse.csr_array(planted[:, None] * 0.01)], "csr")
    task = ProbingTask({"planted": planted, "null": null, "rare": np.arange(1000) < 4}, np.arange(1000), "word")
    samples = {"dictionary": task.probe_matrix(acts), "random": task.probe_matrix(noise.tocsr())}
    result = task.summarize_probes(samples)
    assert [auc.value for auc in result.concepts["planted"]["dictionary"].values()] == [1, 1, 1]
    assert all(auc.value == pytest.approx(0.5, abs=0.05) for auc in result.concepts["null"]["dictionary"].values())
    assert result.advantage["random"][1].value == pytest.approx(0.25, abs=0.03)
    assert "4 of 1,000" in result.skipped_concepts["rare"]


def test_probing_selects_on_training_split_and_splits_by_unit():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(60), 10)
    labels = (rng.random(60) < 0.5)[units]
    task = ProbingTask({"concept": labels}, units, "document")
    test_only = (labels * ~task.is_training)[:, None]
    acts = sparse.csr_array(np.hstack([np.eye(60)[units], test_only]))
    assert task.probe_matrix(acts)["concept"][:, 0].tolist() == [0.5, 0.5, 0.5]


def test_pca_baseline_finds_rotated_concept_that_neurons_miss():
    rng = np.random.default_rng(0)
    labels = rng.random(800) < 0.5
    acts = rng.normal(size=(800, 64)) + 0.6 * labels[:, None]
    task = ProbingTask({"concept": labels}, np.arange(800), "word")
    assert task.probe_matrix(project_principal_components(acts, task.is_training))["concept"][0, 0] > 0.98
    assert task.probe_matrix(acts)["concept"][0, 0] < 0.75


def test_resampled_statistics_match_references():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(20), 15)
    labels, bootstrap = rng.random(300) < 0.4, Bootstrap(units)
    scores, weights = rng.integers(4, size=300) + labels, bootstrap.counts[7, units]
    expected = [roc_auc_score(labels, scores), roc_auc_score(labels, scores, sample_weight=weights)]
    assert compute_auc_samples(scores, labels, bootstrap)[[0, 7]] == pytest.approx(expected)
    columns = [sparse.csr_array(values[:, None]) for values in (scores, labels)]
    covariance = np.cov(scores, labels, fweights=weights.astype(int))
    expected = covariance[0, 1] / np.sqrt(covariance.diagonal().prod())
    assert compute_correlation_samples(*columns, bootstrap)[7] == pytest.approx(expected)


def test_intervals_cover_mean_of_clustered_examples():
    rng, units = np.random.default_rng(0), np.repeat(np.arange(8), 50)
    bootstrap = Bootstrap(units)
    samples = (rng.normal(size=8)[units] + rng.normal(size=400) for _ in range(400))
    estimates = [bootstrap.summarize_samples(bootstrap.compute_means(values)) for values in samples]
    assert 0.92 < np.mean([abs(value) < margin for value, margin in estimates]) < 0.98


def plant_letters(absorbed_fraction):
    """Return letters, activations, and an exact dictionary of 4 letter and 400 word-group features.

    In `absorbed_fraction` of the groups, the group's decoder includes the letter, whose own feature is inactive.
    """
    rng, groups = np.random.default_rng(0), np.arange(2400) % 400
    letters, is_absorbed = groups % 4, np.arange(400) < 400 * absorbed_fraction
    group_vectors = np.hstack([np.eye(4)[np.arange(400) % 4] * is_absorbed[:, None], rng.normal(0, 0.2, (400, 28))])
    decoders = torch.tensor(np.vstack([np.eye(4, 32), group_vectors]))
    acts = np.hstack([np.eye(4)[letters] * ~is_absorbed[groups, None], np.eye(400)[groups]])
    return LETTERS[letters], acts @ decoders.numpy(), sparse.csr_array(acts), decoders


@pytest.mark.parametrize("absorbed_fraction", [0, 0.3])
def test_absorption_recovers_planted_fraction(absorbed_fraction):
    letters, activations, acts, decoders = plant_letters(absorbed_fraction)
    result = FirstLetterProbe(activations, letters).measure_absorption(acts, decoders.__getitem__)
    assert abs(result.absorption.value - absorbed_fraction) <= result.absorption.error < 0.05
    assert [entry.main_features for entry in result.letters.values()] == [[0], [1], [2], [3]]
    assert result.main_f1.value == pytest.approx(2 * (1 - absorbed_fraction) / (2 - absorbed_fraction), abs=0.03)


def test_page_shows_absorption_overall_and_by_letter(tmp_path, open_page):
    letters, activations, acts, decoders = plant_letters(0.3)
    result = FirstLetterProbe(activations, letters).measure_absorption(acts, decoders.__getitem__)
    report, quality = Page("Absorption"), FeatureQuality("resid@1", absorption=result)
    add_quality_overview(report, {"sae": quality})
    add_quality_details(report, quality)
    report.write(tmp_path / "report.html")
    page, saved = open_page(tmp_path / "report.html"), to_json_value(result, 17)
    page.get_by_text("Absorption by letter").click()
    page.locator("details td").first.wait_for()
    expected = [
        "{value:.3f} ± {error:.3f}".format(**entry["absorption"]) for entry in (saved, *saved["letters"].values())
    ]
    assert page.locator("td:nth-child(3)").all_inner_texts() == expected and len(expected) == 5


def test_absorption_ignores_split_and_missing_letter_features():
    letters, activations, acts, decoders = plant_letters(0)
    probe, is_first_half = FirstLetterProbe(activations, letters), np.arange(2400)[:, None] < 1200
    split = sparse.hstack([acts[:, :4] * is_first_half, acts[:, :4] * ~is_first_half, acts[:, 4:]], "csr")
    result = probe.measure_absorption(split, torch.cat([decoders[:4], decoders]).__getitem__)
    assert (result.absorption.value, result.main_f1.value, result.letters_with_features) == (0, 1, 4)
    result = probe.measure_absorption(acts[:, 4:], decoders[4:].__getitem__)
    assert (result.absorption.value, result.letters_with_features) == (0, 0)
    shuffled = FirstLetterProbe(activations, np.random.default_rng(0).permutation(letters))
    assert "detects no first letter" in shuffled.measure_absorption(acts, decoders.__getitem__).skipped


@pytest.mark.parametrize("shared_count", [0, 100, 200])
def test_agreement_recovers_planted_fraction_of_permuted_features(shared_count):
    first, second = (create_random_dictionary("sae", [1], features=200, width=64, seed=seed) for seed in (0, 1))
    first.w_dec.data[0, 0, 0] = 1  # this decoder is 0 otherwise
    rng = np.random.default_rng(0)
    first_acts, second_acts = rng.random((2, 2000, 200)) < 0.1
    targets = rng.permutation(200)[:shared_count]
    second.w_dec.data[0, targets] = 3 * first.w_dec.data[0, :shared_count]
    second_acts[:, targets] = first_acts[:, :shared_count]
    names = "sae-seed0", "sae-seed1", "sae-l0-8-seed1"
    features = dict(zip(names, map(SiteFeatures, (first, second, first))))
    acts = dict(zip(names, map(sparse.csr_array, (first_acts, second_acts, first_acts))))
    result = measure_agreement(names[0], features, acts, np.arange(2000) // 50)
    assert (result.seeds, result.shared.value) == (["sae-seed1"], shared_count / 200)
    assert result.shared_by_chance.value == 0
    assert result.correlation.value == pytest.approx(shared_count / 200, abs=0.01)
    assert isinstance(measure_agreement(names[2], features, acts, np.arange(2000)), Skipped)


def test_agreement_of_unrelated_narrow_dictionaries_equals_chance():
    features = {f"d-seed{seed}": SiteFeatures(create_random_dictionary("sae", [1], 1000, 8, seed)) for seed in (0, 1)}
    acts = dict.fromkeys(features, sparse.eye_array(1000, format="csr"))
    result = measure_agreement("d-seed0", features, acts, np.arange(1000) // 50)
    assert 0.3 < result.shared_by_chance.value == pytest.approx(result.shared.value, abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_pooled_features_match_direct_encoding(tiny, kind):
    model = LanguageModel(copy.deepcopy(tiny.module), tiny.tokenizer, tiny) if kind == "diff" else tiny
    dictionary = create_random_dictionary(kind, width=32, model=tiny)
    dictionary.threshold.data[:] = 0
    features, spec = SiteFeatures(dictionary, layer=1), dictionary.spec
    texts = [text[:length] for text, length in zip(read_prose(), (40, 200, 15))]
    dataset = build_labelled_dataset(model.tokens, "file", LabelledTexts(texts, {}), 32)
    calibration = model.run_with_cache(dataset.sequences, spec.sites)
    random = RandomFeatures(features, calibration)
    mean, last = represent_dataset(model, dataset, {"dictionary": features}, [random]).values()
    for index, windows in enumerate(model.tokens.tokenize_passages(texts, 32)):
        forward = model.run_with_cache([window.ids for window in windows], spec.sites)
        acts = dictionary.encode(forward.stack_activations(spec.reads)).to_dense()
        expected = acts[:, features.groups].flatten(1).numpy()
        np.testing.assert_allclose(mean.matrices[features].toarray()[index], expected.mean(0), atol=1e-4)
        prefix, ids = model.tokens.bos_ids, model.tokens.encode_ids(texts[index])
        final_window = prefix + ids[len(prefix) :][len(prefix) - 32 :]
        final_inputs = model.run_with_cache([final_window], spec.sites).stack_activations(spec.reads)
        expected_last = dictionary.encode(final_inputs).to_dense()[-1, features.groups].flatten()
        np.testing.assert_allclose(last.matrices[features].toarray()[index], expected_last, atol=1e-4)
    written = torch.from_numpy(expected) @ features.get_decoders(np.arange(expected.shape[1]))
    torch.testing.assert_close(written, (dictionary.decode(acts) - dictionary.decode(0 * acts))[:, features.slot])
    assert last.matrices[random].shape == last.matrices[features].shape
    random_l0, l0 = ((encoder.encode_tokens(calibration) != 0).sum(1).mean() for encoder in (random, features))
    assert random_l0 == pytest.approx(l0, abs=len(features.groups) / 2)


def test_last_token_pooling_skips_attention_sinks(pythia):
    dataset = build_labelled_dataset(pythia.tokens, "file", LabelledTexts(["We saw it.", "We saw it"], {}), 32)
    features = SiteFeatures(create_random_dictionary("sae", [2], width=512))
    assert pythia.run_with_cache(dataset.sequences, [features.site]).sink_mask[0, -1]
    last = represent_dataset(pythia, dataset, {"dictionary": features}, [])["file, last token"]
    with_period, without_period = last.matrices[features.site]
    np.testing.assert_allclose(with_period, without_period, atol=1e-3)


def test_context_concepts_label_tokens_by_preceding_text(pythia):
    (window,) = pythia.tokens.encode(["We saw the dog. Then, in Cuba (an island) we saw"])
    concepts = build_context_dataset([(0, window)]).concepts
    assert {name: "".join(np.array(window.pieces)[labels]) for name, labels in concepts.items()} == {
        "follows . ! or ?": " Then",
        "follows the, a or an": " dog island",
        "follows a comma in its sentence": " in Cuba (an island) we saw",
        "follows 100 characters of its sentence": "",
        "inside parentheses": "an island)",
        "repeats a token": " saw",
    }


def test_labelled_file_formats_give_equal_results(tmp_path):
    table = pd.DataFrame({"text": [f'text, "{index}"\nend' for index in range(80)], "label": np.arange(80) % 2})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table[::-1].to_json(tmp_path / "b.json", orient="records")
    table.to_parquet(tmp_path / "c.parquet")
    table.set_axis(["prompt", "target"], axis=1).to_csv(tmp_path / "d.csv.zst", index=False)
    saved = pd.concat([table, pd.DataFrame({"text": ["unlabelled"]})]).set_axis([" Text", "Label "], axis=1)
    saved.to_parquet(tmp_path / "floats.parquet")
    saved.to_json(tmp_path / "floats.json", orient="records")
    saved.to_csv(tmp_path / "e.csv", sep=";", float_format="%g", encoding="utf-8-sig", lineterminator="\r\n")
    (tmp_path / "f.tsv.gz").write_bytes(gzip.compress(table.to_csv(sep="\t", index=False).encode()))
    first, *others = map(read_labelled_texts, sorted(tmp_path.iterdir()))
    assert sorted(np.array(first.texts)[first.concepts["1"]]) == sorted(table.text[1::2])
    for other in others:
        np.testing.assert_equal(tuple(other), tuple(first))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"review,stars\ngood,5\n", r"columns are \['review', 'stars'\]. Set --label-columns"),
        ("a.csv", b"text,label\n" + b"good,5\n" * 99, "at least 30 texts in it and as many outside"),
        ("a.csv", b"text,label\ncaf\xe9,5\n", "not UTF-8"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text"\n', "line 2: not JSON"),
        ("a.jsonl", b'{"text": "a", "label": [1, 2]}\n', "line 1: expected a string and one label"),
        ("a.txt", b"text", "--labels must be one of"),
    ],
)
def test_invalid_labelled_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        read_labelled_texts(tmp_path / name)


def test_eval_reports_labelled_files_and_seeds(tiny_run, tmp_path, open_page, capsys):
    for seed in 0, 1:
        (tmp_path / f"copy-seed{seed}").symlink_to(tiny_run / "dictionaries/wcc-64")
    texts = [text[:30] for text in read_prose()[:120]]
    rows = [{"text": text + ".?"[index % 2], "label": "<b>" * (index % 2) + "x"} for index, text in enumerate(texts)]
    pd.DataFrame(rows).to_csv(tmp_path / "marks.csv")
    paths = [*sorted(tmp_path.glob("copy*")), "--labels", tmp_path / "marks.csv", "--out", tmp_path / "out"]
    main(["eval", *map(str, paths), "--tokens", "1500"])
    (_, first), (name, _) = json.loads((tmp_path / "out/eval.json").read_text())["dictionaries"].items()
    auc = first["probing"]["marks.csv, last token"]["auc"]
    assert [*auc] == ["dictionary", "neurons", "pca", "random"] and auc["dictionary"]["5"]["value"] > 0.9
    assert first["agreement"]["correlation"]["value"] == pytest.approx(1)
    page, output = open_page(tmp_path / "out/report.html"), capsys.readouterr().out
    for text in page.inner_text("main"), output:
        assert "{value:.3f} ± {margin:.3f}".format(**first["agreement"]["correlation"]) in text
        assert f"No absorption: {first['absorption']['skipped']}." in text
    kls = {block: spliced["kl"] for block, spliced in first["spliced"].items()}
    assert f"worst layer is {max(kls, key=kls.get)} " in page.locator("main p").first.inner_text()
    headline = page.locator("main p").first.inner_text()
    assert f"on average over {len(kls)} separate blocks" in headline and "“marks.csv, last token”, probes" in headline
    assert page.locator("figcaption").first.inner_text().startswith("KL by layer")
    assert wait_for_plot(page, "KL by layer").evaluate("plot => plot.data[0].y") == pytest.approx([*kls.values()], 1e-3)
    plots = [wait_for_plot(page, caption) for caption in ("KL by layer", "Sparsity against KL", "probing: context")]
    plots.append(page.locator("figure", has_text="Firing rates").last.locator(".plot"))
    plots[-1].evaluate("plot => plot.draw()")
    get_colour = "(plot, name) => plot.data.find(trace => trace.name == name && trace.x.length).line.color"
    assert len({plot.evaluate(get_colour, name) for plot in plots}) == 1


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
def test_class_names_stay_text(tmp_path, suffix):
    names = ["3.1", "3.10", "1", "1.0", "01", "1e3", "1000", "nan", "na", "none", "null", "x2", "x²"]
    table = pd.DataFrame({"text": [f"text {index}" for index in range(30 * len(names))], "label": names * 30})
    path = tmp_path / f"labels{suffix}"
    if suffix == ".parquet":
        table.to_parquet(path)
    elif "json" in suffix:
        table.to_json(path, orient="records", lines=suffix == ".jsonl")
    else:
        table.to_csv(path, sep="," if suffix == ".csv" else "\t", index=False)
    assert {name: mask.sum() for name, mask in read_labelled_texts(path).concepts.items()} == dict.fromkeys(names, 30)


def test_json_number_labels_keep_their_digits(tmp_path):
    labels = ["3.1", "3.10", "4", "4.0", "NaN"] * 30
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "a", "label": {label}}}\n' for label in labels))
    counts = {name: mask.sum() for name, mask in read_labelled_texts(tmp_path / "a.jsonl").concepts.items()}
    assert counts == {"3.1": 30, "3.10": 30, "4": 60}


def test_labels_in_either_unicode_form_are_one_class(tmp_path):
    labels = ["caf\u00e9", "cafe\u0301", "tea", "tea"] * 20
    pd.DataFrame({"text": [f"text {index}" for index in range(80)], "label": labels}).to_csv(tmp_path / "a.csv")
    assert {name: int(mask.sum()) for name, mask in read_labelled_texts(tmp_path / "a.csv").concepts.items()} == {
        "tea": 40
    }
