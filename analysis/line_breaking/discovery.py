"""Attribution graphs of many line breaks, with a control in which other active features replace the families."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from dictlearn import Feature, Features, UserError
from dictlearn.cli import ProgressBar
from dictlearn.stats.controls import sample_control_group
from dictlearn.stats.intervals import Estimate
from dictlearn.toolkit import Graph, build_nodes

from ..data.labelling import generate_batches
from ..data.splits import Splits
from .graph_metrics import (
    BOUNDARY_ROLE,
    COUNT_ROLE,
    WIDTH_ROLE,
    CircuitPaths,
    QueryKeyPairing,
    Roles,
    compute_head_influence,
    find_paths,
    measure_pairing,
)
from .task import WRAPPED

ROLE_FAMILIES = {
    COUNT_ROLE: {"character_count"},
    WIDTH_ROLE: {"line_width"},
    BOUNDARY_ROLE: {"boundary", "break_predictor"},
}
# The 0-based line whose end is explained, the number of heads analysed, and the number of prompts that select them.
TARGET_LINE, HEAD_COUNT, SELECTION_PROMPTS = 3, 3, 8
MIN_MATCHED_FRACTION = 0.5
FIELD_ROLES = {  # The roles that each field of `CircuitPaths` and `QueryKeyPairing` depends on.
    "boundary": {BOUNDARY_ROLE},
    "from_count": {COUNT_ROLE, BOUNDARY_ROLE},
    "from_width": {WIDTH_ROLE, BOUNDARY_ROLE},
    "from_both": {COUNT_ROLE, WIDTH_ROLE, BOUNDARY_ROLE},
    "boundary_influence": {BOUNDARY_ROLE},
    "count_queries": {COUNT_ROLE},
    "width_keys": {WIDTH_ROLE},
    "share": {COUNT_ROLE, WIDTH_ROLE},
    "is_strongest": {COUNT_ROLE, WIDTH_ROLE},
}


class Prompt(NamedTuple):
    ids: list[int]
    newlines: list[int]  # Token positions.
    source: int


class Comparison(NamedTuple):
    families: Estimate
    control: Estimate  # NaN unless at least `MIN_MATCHED_FRACTION` of the prompts have a matched control.

    def __str__(self) -> str:
        families, control = (f"{estimate:.0%}" for estimate in self)
        return f"{families} (no matched control)" if np.isnan(self.control.value) else f"{families} (control {control})"


class DiscoveryResult(NamedTuple):
    model: str
    text: str
    prompts: int
    first: CircuitPaths  # For the first prompt only.
    paths: dict[str, Comparison]  # Keyed by the fields of `CircuitPaths`.
    heads: dict[str, dict[str, Comparison]]  # Keyed by head, then by the fields of `QueryKeyPairing`.
    replacement_score: Estimate

    def format_verdicts(self) -> list[str]:
        return [
            f"Over {self.prompts} line breaks, a boundary feature leads to the newline in {self.paths['boundary']}.",
            f"A count feature leads to such a one in {self.paths['from_count']}, a width feature in "
            f"{self.paths['from_width']}, and both in {self.paths['from_both']}.",
            *(
                f"Of the pairs of features in the score of {head} for the last newline, by weight, the query is a "
                f"count feature in {shares['count_queries']}, the key a width feature in {shares['width_keys']}, and "
                f"both in {shares['share']}. That is the strongest pair in {shares['is_strongest']}."
                for head, shares in self.heads.items()
            ),
        ]


def _generate_prompts(features: Features, splits: Splits, split_index: int) -> Iterator[Prompt]:
    """Yield prompts that end at the end of a line, where the model's likeliest next token is the newline.

    `split_index` is 0 for the discovery split and 1 for the confirmation split.
    """
    passages = splits.confirmation if split_index else splits.discovery
    for batch in generate_batches(features.model, WRAPPED, passages, np.inf, seed=2):
        for tokens, labels in batch:
            newlines = np.flatnonzero(tokens.count("\n")).tolist()
            if len(newlines) > TARGET_LINE and tokens.pieces[newlines[TARGET_LINE]] == "\n":
                ids = tokens.ids[: newlines[TARGET_LINE]]
                if features.next_tokens(ids, 1)[0].token == "\n":
                    yield Prompt(ids, newlines[:TARGET_LINE], int(labels["source"][0]))


def _sample_control_roles(
    graph: Graph, roles: Roles, prompt: Prompt, rng: np.random.Generator
) -> tuple[Roles, set[str]]:
    """For each member that is active at its role's position, sample another active feature of that token and layer.

    Also return the roles in which some member has no such feature.
    """
    unmatched_roles = set()
    active = [node for node in build_nodes(graph.replacement.sources) if node.feature]
    members = set().union(*roles.values())
    control: dict[str, set[Feature]] = {role: set() for role in roles}
    for role, position in (
        (COUNT_ROLE, len(prompt.ids) - 1),
        (WIDTH_ROLE, prompt.newlines[-1]),
        (BOUNDARY_ROLE, len(prompt.ids) - 1),
    ):
        candidates = [Feature(node.layer, node.index) for node in active if node.position == position]
        pools = [
            [other for other in candidates if other.layer == member.layer and other not in members]
            for member in candidates
            if member in roles[role]
        ]
        group = sample_control_group([[pool[index] for index in rng.permutation(len(pool))] for pool in pools], rng)
        control[role].update(group or ())
        if group is None:
            unmatched_roles.add(role)
    return control, unmatched_roles


def _compare_fields(
    samples: list[list], fields: tuple[str, ...], source: np.ndarray, unmatched_roles: list[set[str]]
) -> dict[str, Comparison]:
    """Estimate the mean of each field, and its control on the prompts in which all of the field's roles are matched.

    Args:
        samples: [prompts, 2, fields]: the families, then the control.
        unmatched_roles: The roles of each prompt that have no matched control.
    """
    comparisons = {}
    for name, (values, control_values) in zip(fields, np.array(samples, float).transpose(2, 1, 0)):
        is_matched = np.array([FIELD_ROLES[name].isdisjoint(roles) for roles in unmatched_roles])
        control = Estimate(np.nan, np.nan)
        if is_matched.mean() >= MIN_MATCHED_FRACTION:
            control = Estimate.from_samples(control_values[is_matched], source[is_matched])
        comparisons[name] = Comparison(Estimate.from_samples(values, source), control)
    return comparisons


def run_discovery(features: Features, splits: Splits, prompt_count: int, node_count: int) -> DiscoveryResult:
    """Select heads on the discovery split, then measure `prompt_count` graphs on the confirmation split.

    Args:
        node_count: The number of features to expand in each graph.
    """
    if not features.families:
        raise UserError("this dictionary has no saved families; run dictlearn feature_families on its run")
    roles = {
        role: {feature for feature, entries in features.families.items() if names & {entry.family for entry in entries}}
        for role, names in ROLE_FAMILIES.items()
    }
    head_influence: Counter = Counter()
    selection_prompts = islice(_generate_prompts(features, splits, 0), SELECTION_PROMPTS)
    for prompt in ProgressBar("Selecting heads", selection_prompts, total=SELECTION_PROMPTS, unit="prompt"):
        graph = features.attribute(prompt.ids, node_count, "\n")
        head_influence.update(compute_head_influence(graph, graph.pruned(), prompt.newlines[-1]))
    pairings: dict[str, list] = {head: [] for head, _ in head_influence.most_common(HEAD_COUNT)}

    candidates, rng = islice(_generate_prompts(features, splits, 1), prompt_count), np.random.default_rng(0)
    prompts = list(ProgressBar("Finding predicted line breaks", candidates, total=prompt_count, unit="prompt"))
    if len(prompts) < prompt_count:
        raise UserError(
            f"the model predicts only {len(prompts)} line breaks in this text; lower --prompts from {prompt_count}"
        )
    path_samples, scores, unmatched_roles = [], [], []
    for prompt in ProgressBar("Attributing", prompts, unit="prompt"):
        graph = features.attribute(prompt.ids, node_count, "\n")
        control_roles, unmatched = _sample_control_roles(graph, roles, prompt, rng)
        unmatched_roles.append(unmatched)
        pruned, conditions = graph.pruned(), (roles, control_roles)
        path_samples.append([find_paths(graph, pruned, condition, prompt.newlines) for condition in conditions])
        scores.append(graph.replacement_score)
        for head, samples in pairings.items():
            score = graph.qk(head, -1, prompt.newlines[-1])
            samples.append([measure_pairing(score, condition) for condition in conditions])
    source = np.array([prompt.source for prompt in prompts])
    return DiscoveryResult(
        model=features.model.name,
        text=splits.name,
        prompts=len(prompts),
        first=path_samples[0][0],
        paths=_compare_fields(path_samples, CircuitPaths._fields, source, unmatched_roles),
        heads={
            head: _compare_fields(samples, QueryKeyPairing._fields, source, unmatched_roles)
            for head, samples in pairings.items()
        },
        replacement_score=Estimate.from_samples(np.array(scores), source),
    )
