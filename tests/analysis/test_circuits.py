"""Graph measurements, on graphs with planted paths."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from analysis.data.splits import Splits
from analysis.line_breaking.discovery import _compare_fields, run_discovery
from analysis.line_breaking.discovery_report import build_report
from analysis.line_breaking.graph_metrics import find_paths, measure_pairing
from dictlearn import Feature, Features
from dictlearn.api.prompts import NextToken
from dictlearn.attribution.nodes import Node
from dictlearn.attribution.qk import ScoreSide
from dictlearn.features.labels import FamilyMembership
from support import make_passages

ROLES = {"count": {Feature(0, 1)}, "width": {Feature(0, 2)}, "boundary": {Feature(2, 3)}}
NODES = [
    Node("output", 3, 9, 0),
    *(Node("feature", *fields) for fields in [(2, 9, 3), (1, 9, 7), (0, 8, 1), (0, 5, 2), (0, 6, 2)]),
]


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([(0, 1), (1, 2), (2, 3), (1, 4)], (True, True, True, True)),
        ([(0, 1), (0, 3), (1, 4)], (True, False, True, False)),  # The count feature bypasses the boundary feature.
        ([(0, 1), (1, 3), (1, 5)], (True, True, False, False)),  # The width feature is not on a newline.
        ([(0, 3)], (False, False, False, False)),
    ],
)
def test_paths_detect_planted_routes(edges, expected):
    graph = SimpleNamespace(nodes=NODES, prompt=SimpleNamespace(ids=range(10)), influence=torch.ones(6))
    targets, sources = torch.tensor(edges).T
    pruned = SimpleNamespace(nodes=torch.tensor(edges).unique(), targets=targets, sources=sources)
    assert find_paths(graph, pruned, ROLES, [5])[:4] == expected


def test_pairing_ignores_non_feature_nodes():
    queries = ScoreSide([Node("bias", 0, -1, 0), NODES[3], NODES[2]], torch.tensor([[9.0], [3], [-1]]))
    keys = ScoreSide([NODES[4], NODES[2]], torch.tensor([[4.0], [1]]))
    assert measure_pairing(SimpleNamespace(queries=queries, keys=keys), ROLES) == pytest.approx((0.75, 0.8, 0.6, True))


def test_control_is_estimated_on_matched_prompts_only():
    samples = [[[1, 1], [1, 1]], [[1, 1], [1, 0]], [[1, 1], [0, 0]]]
    unmatched_roles = [set(), {"width"}, {"count", "width"}]
    comparisons = _compare_fields(samples, ("count_queries", "width_keys"), np.arange(3), unmatched_roles)
    assert comparisons["count_queries"].control.value == 1
    assert np.isnan(comparisons["width_keys"].control.value)


def test_discovery_finds_boundary_features_in_graphs(tiny_run, tmp_path, monkeypatch):
    """Every feature is labelled as a boundary feature, so none is left for the control."""
    features = Features(tiny_run / "dictionaries/wcc-32")
    features.families = {
        Feature.from_flat_index(features.spec, index): [FamilyMembership("boundary", (0, 9))] for index in range(96)
    }
    monkeypatch.setattr(features, "next_tokens", lambda *_: [NextToken("\n", 0, 1)])
    discovery = run_discovery(features, Splits(*[make_passages()] * 3, "prose", ""), 6, 50)
    assert discovery.paths["boundary"].families.value > 0.5
    assert str(discovery.paths["boundary"]).endswith("(no matched control)")
    build_report(discovery).write(tmp_path / "report.html")
    assert "Over 6 line breaks" in (tmp_path / "report.html").read_text()
