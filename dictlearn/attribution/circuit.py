"""One circuit of groups from the graphs of many prompts, with 95% confidence intervals over the prompts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from scipy import stats

from ..errors import UserError
from ..progress import ProgressBar
from ..stats.intervals import Estimate
from ..storage.fingerprints import is_same_dictionary
from ..tables import escape_controls
from .graph import Graph
from .graph_data import GraphData
from .group_effects import ablate_group

if TYPE_CHECKING:
    from pandas import DataFrame

OUTPUT_GROUP = "output"


class Circuit(NamedTuple):
    """The groups of many graphs, matched by name. A column X has its 95% interval in X_low and X_high."""

    prompt_count: int
    groups: DataFrame  # By group: frequency, influence; with `ablate`, also effect, control_effect and excess_effect.
    edges: DataFrame  # By (source, target), largest magnitude first: weight, and total over all paths.
    members: DataFrame  # By (group, feature): the number of prompts in which the group contains the feature.

    def __repr__(self) -> str:
        tables = (table.to_string(float_format="{:.3g}".format) for table in (self.groups, self.edges))
        return escape_controls("\n\n".join([f"Circuit of {self.prompt_count} prompts", *tables]))


def _estimate_mean(name: str, samples: Sequence[float], sample_count: int) -> dict[str, float]:
    """Return the mean of `samples`, padded with zeros to `sample_count`, and its Student's t interval."""
    values = np.pad(np.array(samples, float), (0, sample_count - len(samples)))
    mean, error = Estimate.from_samples(values, np.arange(sample_count))
    return {name: mean, f"{name}_low": mean - error, f"{name}_high": mean + error}


def _estimate_frequency(count: int, sample_count: int) -> dict[str, float]:
    low, high = stats.binomtest(count, sample_count).proportion_ci(method="wilson")
    return {"frequency": count / sample_count, "frequency_low": low, "frequency_high": high}


class _CircuitSamples:
    """Measurements of each group and edge, with one value for each graph that has it."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.edges: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)  # (direct, total)
        self.members: Counter[tuple[str, str]] = Counter()

    def add_graph(self, graph: GraphData) -> None:
        groups = graph.groups
        indices = {name: [*map(graph.get_node_index, members)] for name, members in groups.items()}
        for name, members in groups.items():
            self.groups[name]["influence"].append(float(graph.influence[indices[name]].sum() / graph.weights.sum()))
            self.members.update({(name, str(node.feature)) for node in members if node.feature})
        rows = {name: [index for index in group if index < len(graph.edges)] for name, group in indices.items()}
        rows[OUTPUT_GROUP] = sorted({0, *rows.get(OUTPUT_GROUP, ())})
        totals = {name: graph.compute_total_effects(group) for name, group in indices.items()}
        for source, target in product(indices, rows):
            weight = float(graph.edges[rows[target]][:, indices[source]].sum())
            total = float(totals[source][rows[target]].sum())
            if weight or abs(total) > 0:
                self.edges[source, target].append((weight, total))

    def add_ablations(self, graph: GraphData) -> None:
        for name, members in graph.groups.items():
            if all(node.feature for node in members):
                result = ablate_group(cast(Graph, graph), name)
                control_effect = float(result.control_effects.mean()) if len(result.control_effects) else np.nan
                self.groups[name]["effect"].append(result.effect)
                self.groups[name]["control_effect"].append(control_effect)
                self.groups[name]["excess_effect"].append(result.effect - control_effect)

    def summarize(self, prompt_count: int) -> Circuit:
        from pandas import DataFrame

        group_rows = []
        for name, samples in self.groups.items():
            row = {"group": name, **_estimate_frequency(len(samples["influence"]), prompt_count)}
            for column, values in samples.items():
                if len(values) == len(samples["influence"]):
                    row |= _estimate_mean(column, values, prompt_count)
            group_rows.append(row)
        edge_rows = []
        for (source, target), pairs in self.edges.items():
            weights, totals = zip(*pairs)
            estimates = _estimate_mean("weight", weights, prompt_count) | _estimate_mean("total", totals, prompt_count)
            edge_rows.append({"source": source, "target": target, **estimates})
        columns = [name + suffix for name in ("weight", "total") for suffix in ("", "_low", "_high")]
        edges = DataFrame(edge_rows, columns=["source", "target", *columns])
        member_rows = sorted(((*key, count) for key, count in self.members.items()), key=lambda row: (-row[2], row))
        return Circuit(
            prompt_count,
            DataFrame(group_rows).set_index("group").sort_values("influence", ascending=False),
            edges.set_index(["source", "target"]).sort_values(["weight", "total"], key=abs, ascending=False),
            DataFrame(member_rows, columns=["group", "feature", "prompts"]).set_index(["group", "feature"]),
        )


def merge_graphs(graphs: Iterable[GraphData], *, ablate: bool = False) -> Circuit:
    """Merge the graphs of two or more prompts into one circuit, matching their groups by name.

    An edge's `weight` is the sum of the direct, unpruned edges between two groups, or from a group to "output", each
    graph's first output. Its `total` also counts the paths through other expanded features.
    Means are over all prompts; a prompt that lacks a group contributes 0.

    Args:
        graphs: Graphs of one dictionary, and of distinct prompts. A generator needs the memory of only one at a time.
        ablate: Whether to call `ablate_group` on each group of features in each graph. `control_effect` and
            `excess_effect` are NaN for a group that has no matched control in one of the graphs.

    Returns:
        The tables `groups`, `edges` and `members`, with 95% confidence intervals over the prompts.
    """
    samples, fingerprints, prompts = _CircuitSamples(), set[str](), set()
    is_iterable = isinstance(graphs, Iterable) and not isinstance(graphs, str)
    for index, graph in enumerate(ProgressBar("Merging graphs", graphs if is_iterable else [graphs], unit="graph")):
        if not isinstance(graph, GraphData):
            raise UserError(f"graphs[{index}] is a {type(graph).__name__}; expected a graph")
        fingerprints.add(graph.fingerprint)
        prompts.add(tuple(graph.prompt.ids))
        if not all(is_same_dictionary(graph.fingerprint, other) for other in fingerprints):
            raise UserError(f"graphs[{index}] is of another dictionary than graphs[0]; expected one dictionary")
        if len(prompts) <= index:
            raise UserError(f"graphs[{index}] repeats an earlier prompt; the intervals require distinct prompts")
        samples.add_graph(graph)
        if ablate:
            samples.add_ablations(graph)
    if len(prompts) < 2:
        raise UserError(f"an interval over prompts requires at least 2 graphs, got {len(prompts)}")
    if not samples.groups:
        raise UserError("none of the graphs has a group; call graph.set_group, or run the family search")
    return samples.summarize(len(prompts))
