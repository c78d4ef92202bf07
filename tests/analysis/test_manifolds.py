import json

import numpy as np
import pytest
import torch
from scipy import sparse

import analysis
from analysis.commands import run_analysis
from analysis.manifolds import study
from analysis.manifolds.candidates import build_correlation_graph
from analysis.manifolds.groups import Group, Split
from analysis.manifolds.report import _format_example
from analysis.manifolds.results import Manifold, ManifoldSearch
from analysis.manifolds.search import find_groups
from analysis.manifolds.shapes import Score, fit_shape
from analysis.manifolds.token_types import find_token_manifolds
from benchmarks.planted_manifolds import plant_tiles
from dictlearn import Features, UserError
from support import create_random_dictionary, read_prose, wait_for_plot

HTML_INJECTION = "</script><img/src=x/onerror=alert(1)>"


def to_split(acts, token_ids=0):
    return Split(sparse.csr_array(acts, dtype=np.float32), np.broadcast_to(token_ids, acts.shape[:1]))


def split_and_search(decoders, acts, token_ids=0):
    return find_groups(np.float32(decoders), *to_split(acts, token_ids).divide_at(acts.shape[0] // 2))


def to_unit_gram(points):
    points = points / np.linalg.norm(points, axis=1, keepdims=True)
    return points @ points.T


@pytest.mark.parametrize("turns, closed", [(1, True), (0.75, False), (0.3, False)])
def test_fit_shape_recovers_order_and_closedness(turns, closed):
    rng = np.random.default_rng(0)
    ranks = rng.permutation(12)
    angles = 2 * np.pi * turns * ranks / 12
    gram = to_unit_gram(np.c_[np.cos(angles), np.sin(angles), np.ones(12), 0.7 * np.eye(12)])
    shape = fit_shape(gram)
    assert (shape.dimension, shape.closed) == (1, closed)
    order = np.arctan2(*shape.positions.T).argsort() if closed else shape.positions[:, 0].argsort()
    assert set(np.diff(ranks[order]) % 12) in ({1}, {11})
    assert shape.compute_score(gram).value > 5
    assert shape.compute_score(to_unit_gram(rng.normal(size=(12, 50)))).explained < 0.2


def test_fit_shape_scores_hierarchy_below_null():
    gram = to_unit_gram(np.c_[np.eye(12), np.eye(3)[np.arange(12) % 3]])
    assert fit_shape(gram).compute_score(gram).value < 0


def test_correlation_graph_matches_numpy():
    acts = np.random.default_rng(0).normal(size=(500, 3)) @ np.random.default_rng(1).normal(size=(3, 10))
    acts, expected = acts.clip(0), np.corrcoef(acts.clip(0).T) - np.eye(10)
    graph = build_correlation_graph(sparse.csr_array(acts))
    np.testing.assert_allclose(graph.toarray(), expected * (expected >= 0.03), atol=1e-9)


def test_find_groups_orders_tiles_and_rejects_clusters():
    decoders, acts, circles = plant_tiles(124, 128, 20_000, 2, l0=2)
    groups = split_and_search(decoders, acts)
    assert sorted(sorted(group.columns) for group in groups) == circles.tolist()
    for group in groups:
        assert group.closed and set(np.diff(group.columns) % 12) in ({1}, {11})
    assert not split_and_search(decoders[24:], acts[:, 24:])


def test_find_groups_rejects_shape_that_is_absent_from_held_out_split():
    decoders, acts, _ = plant_tiles(12 + 10, 128, 20_000, 1, l0=2)
    assert find_groups(decoders, to_split(acts), to_split(acts))
    assert not find_groups(decoders, to_split(acts), to_split(acts[:, np.r_[np.arange(12) * 5 % 12, 12:22]]))


@pytest.mark.parametrize("dimension", [1, 2])
def test_find_groups_recovers_manifold_from_signed_axes(dimension):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(4000, dimension + 1))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    axes = np.r_[np.eye(dimension + 1), -np.eye(dimension + 1)]
    acts = np.zeros((40_000, len(axes)))
    acts[::10] = (points @ axes.T).clip(0)
    (group,) = split_and_search(np.c_[axes, np.zeros((len(axes), 8))], acts)
    assert (group.dimension, group.closed, len(group.columns)) == (dimension, True, len(axes))
    coordinates = group.embed_coordinates(group.compute_coordinates(to_split(acts)))
    assert np.isnan(coordinates[1::10]).all()
    assert np.linalg.lstsq(coordinates[::10], points)[1].sum() / len(points) < 0.05


@pytest.mark.parametrize("is_ring", [True, False])
def test_find_groups_orders_token_types_among_their_context_features(is_ring):
    rng = np.random.default_rng(0)
    token_ids, angles = rng.integers(30, size=12_000), 2 * np.pi * np.arange(12) / 12
    decoders = rng.normal(size=(51, 96)) / 96**0.5
    decoders[:12] += is_ring * 0.8 * np.c_[np.cos(angles), np.sin(angles)] @ rng.normal(size=(2, 96)) / 96**0.5
    is_member = token_ids < 12  # These types also share one feature that is always active, and 20 of their contexts.
    contexts = (rng.random((len(token_ids), 20)) < 0.3) * is_member[:, None]
    groups = split_and_search(decoders, np.c_[np.eye(30)[token_ids], 2 * is_member, contexts], token_ids)
    assert len(groups) == is_ring
    for group in groups:
        assert group.closed and sorted(group.columns) == [*range(12)]
        assert set(np.diff(group.columns) % 12) in ({1}, {11})


@pytest.mark.parametrize(("type_count", "own_activation"), [(48, 0), (100, 0.3), (200, 0.3)])
def test_token_search_finds_loop_that_few_features_tile(type_count, own_activation):
    rng = np.random.default_rng(0)
    token_ids, angles = rng.integers(type_count + 30, size=24_000), 2 * np.pi * np.arange(8) / 8
    decoders = rng.normal(size=(8 + type_count + 30, 96)) / 96**0.5
    decoders[:8] = decoders[:8] / 2 + np.c_[np.cos(angles), np.sin(angles)] @ rng.normal(size=(2, 96)) / 96**0.5
    is_member = token_ids < type_count
    distances = np.abs((token_ids[:, None] / type_count * 8 - np.arange(8) + 4) % 8 - 4)
    own = np.eye(type_count + 30)[token_ids] * np.where(is_member, own_activation, 1)[:, None]
    acts = np.c_[(1 - distances).clip(0) * is_member[:, None], own]
    is_alive = acts.any(0)
    splits = [*to_split(acts[:, is_alive], token_ids).divide_at(12_000)]
    groups = find_token_manifolds(np.float32(decoders[is_alive]), splits, "cpu")
    group = max(groups, key=lambda group: group.score.value)
    assert group.closed and group.held_out_score.value > 8
    true_angles = 2 * np.pi * group.columns / (type_count if own_activation else 8)
    fitted = np.exp(2j * np.pi * group.to_coordinates(group.positions))
    assert max(abs(np.mean(fitted * np.exp(sign * 1j * true_angles))) for sign in (1, -1)) > 0.95


@pytest.mark.parametrize("code", ["fields", "categories", "independent"])
def test_find_groups_recovers_variable_of_one_token_type_from_shared_features(code):
    rng = np.random.default_rng(0)
    token_ids, values, centres = rng.integers(4, size=12_000), rng.random(12_000), np.linspace(0, 1, 12)
    fields = {
        "fields": (1 - np.abs(values[:, None] - centres) / 0.45).clip(0),
        "categories": np.eye(12)[(12 * values).astype(int)],
        "independent": (rng.random((12_000, 12)) - 0.4).clip(0),
    }[code]
    # On the other types, the same features are active at random, which hides their correlations.
    acts = np.where(token_ids[:, None] == 0, fields, 3 * (rng.random(fields.shape) < 0.3))
    groups = split_and_search(rng.normal(size=(12, 64)), acts, token_ids)
    assert len(groups) == (code == "fields")
    for group in groups:
        coordinates = group.compute_coordinates(to_split(acts, token_ids))
        assert (group.token_id, group.closed) == (0, False) and np.isnan(coordinates[token_ids != 0]).all()
        assert abs(np.corrcoef(coordinates[token_ids == 0], values[token_ids == 0])[0, 1]) > 0.97
        assert set(np.diff(group.columns)) in ({1}, {-1})


@pytest.fixture
def fixed_groups(monkeypatch):
    """Replace the search, since an untrained model has no manifold, with one group of each shape."""

    def select_groups(decoders, fit_split, *_):
        columns, score = np.argsort(-(fit_split.acts > 0).sum(0), kind="stable")[:12], Score(9.0, 0.9, 0.5, 20.0)
        positions = (
            np.array([[0], [0.3], [0.6], [1]]),
            np.r_[np.eye(2), -np.eye(2)],
            np.r_[np.eye(3), [[-0.6, -0.8, 0]]],
        )
        shapes = zip(columns.reshape(3, 4), (1, 1, 2), (False, True, True), positions)
        return [Group(*shape, score, score) for shape in shapes]

    monkeypatch.setattr(study, "find_groups", select_groups)


def test_manifold_steer_moves_activations_toward_coordinate(tiny_run, fixed_groups):
    features = Features(tiny_run / "dictionaries" / "wcc-64")
    result = analysis.find_manifolds(features, tokens=3000)
    manifold = result.manifolds[0]
    assert len(manifold.coordinates) == len(result.tokens)
    prompt, amounts = "We met in the spring", []
    acts = features.read([prompt])
    weights = np.stack(
        [acts.matrix[:, [feature.to_flat_index(features.spec)]].toarray()[:, 0] for feature in manifold.features], 1
    )
    with np.errstate(invalid="ignore"):
        expected = weights @ [0, 0.3, 0.6, 1] / weights.sum(1)
    np.testing.assert_allclose(manifold.compute_coordinates([prompt]), expected, rtol=1e-5)
    with manifold.steer(0.0):
        steered = features.logits(prompt)
    assert not torch.allclose(steered, features.logits(prompt))
    features.clamp = lambda values, *_, **__: amounts.append(list(values.values()))
    for coordinate in 0.2, 0.7:
        manifold.steer(coordinate)
        assert np.average(manifold.positions, weights=amounts[-1]) == pytest.approx(coordinate, abs=0.1)
    for coordinate in 2, np.nan, "March", [0, 0, 1]:
        with pytest.raises(UserError, match="expected a number from 0 to 1"):
            manifold.steer(coordinate)


@pytest.mark.parametrize("kind", ["sae", "clt", "acausal"])
def test_find_manifolds_returns_valid_features_for_each_kind(tiny, fixed_groups, kind):
    features = Features(create_random_dictionary(kind, width=32, model=tiny), tiny)
    manifolds = analysis.find_manifolds(features, text="builtin:pydoc", tokens=1000).manifolds
    assert len(manifolds) == 3 * (features.spec.group_count if kind == "sae" else 1)
    assert len({feature for manifold in manifolds for feature in manifold.features}) == 4 * len(manifolds)


def test_find_manifolds_rejects_bad_arguments(tiny_run, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(UserError, match=r"expected a dictlearn\.Features"):
        analysis.find_manifolds(tiny_run)
    for options, message in ({"tokens": 5}, "tokens is 5"), ({"text": tmp_path / "short.txt"}, "short.txt has"):
        with pytest.raises(UserError, match=message):
            analysis.find_manifolds(Features(tiny_run / "dictionaries" / "wcc-64"), **options)


def test_manifolds_command_shows_each_manifold_with_examples(tiny_run, fixed_groups, tmp_path, open_page):
    (tmp_path / "text.txt").write_text("\n".join(read_prose())[:9000].replace(" the ", f" {HTML_INJECTION} "))
    run_analysis(
        "manifolds",
        [str(tiny_run), "--text", str(tmp_path / "text.txt"), "--tokens", "3k", "--out", str(tmp_path / "out")],
    )
    results = json.loads((tmp_path / "out" / "manifolds.json").read_text())["wcc-64"]
    assert [result["shape"] for result in results] == ["open curve", "loop", "sphere"]
    page = open_page(tmp_path / "out" / "report.html")
    assert page.locator("main p").first.inner_text().startswith("wcc-64 has 1 open curve, 1 loop, 1 sphere.")
    wait_for_plot(page, "centroids")
    table = page.locator("details table").first
    assert table.locator("td:nth-child(2)").all_inner_texts() == [
        "{}/{}".format(*pair) for pair in results[0]["features"]
    ]
    assert all("⟦" in text for text in table.locator("td:nth-child(4)").all_inner_texts())
    assert not page.locator("main img").count()
    overview = page.locator("main table").first
    assert overview.locator("td:nth-child(3)").all_inner_texts() == [result["verdict"] for result in results]
    loop, sphere = (page.locator("details").nth(index).locator(".plot").first for index in (1, 2))
    loop.evaluate("plot => plot.draw()")
    path, members = loop.evaluate("plot => plot.data")
    assert (path["x"][0], path["y"][0]) == (path["x"][-1], path["y"][-1])
    assert [label.split()[-1] for label in members["text"]] == [f"{at:.2f}" for at in results[1]["positions"]]
    sphere.evaluate("plot => plot.draw()")
    assert sphere.evaluate("plot => plot.data[0].marker.color") == [at[0] for at in results[2]["positions"]]


def test_example_is_the_whole_line():
    tokens = np.array(["a", "\n", "b", " c", " d", "\n", "e", "f"], object)
    search = ManifoldSearch([], "text", tokens, np.array([0] * 7 + [1]), 7)
    assert [_format_example(search, row) for row in (3, 5, 6)] == ["b⟦ c⟧ d⏎", "b c d⟦⏎⟧", "⟦e⟧"]


@pytest.mark.parametrize(
    ("score", "is_by_token", "expected"),
    [(5, False, "weak"), (9, True, "arrangement of tokens"), (9, False, "variable of the context")],
)
def test_verdict_follows_score_and_token_dependence(tiny_run, score, is_by_token, expected):
    values, other_values = np.random.default_rng(0).integers(4, size=(2, 400))
    held_out = Score(score, 0.9, 0.5, 20.0)
    group = Group(np.arange(4), 1, False, np.linspace(0, 1, 4)[:, None], held_out, held_out)
    tokens = to_split(np.eye(4)[values], values if is_by_token else other_values)
    features = Features(tiny_run / "dictionaries/wcc-64")
    assert Manifold.from_group(group, features, tokens, np.eye(4)).verdict == expected


def test_manifold_of_one_token_type_steers_only_that_type(tiny_run, monkeypatch):
    features, prompt = Features(tiny_run / "dictionaries" / "wcc-64"), "We met in the spring"
    token_id, score = features.token_id(" the"), Score(9.0, 0.9, 0.5, 20.0)

    def select_group(decoders, fit_split, *_):
        columns = np.argsort(-fit_split.acts[fit_split.token_ids == token_id].sum(0))[:3]
        return [Group(columns, 1, False, np.array([[0], [0.5], [1]]), score, score, token_id)]

    monkeypatch.setattr(study, "find_groups", select_group)
    (manifold,) = analysis.find_manifolds(features, tokens=3000).manifolds
    position = features.token_ids(prompt).index(token_id)
    assert np.flatnonzero(np.isfinite(manifold.compute_coordinates([prompt]))).tolist() == [position]
    with manifold.steer(0.0):
        steered = features.logits(prompt)
    assert (steered != features.logits(prompt)).any(-1).nonzero()[0] == position
