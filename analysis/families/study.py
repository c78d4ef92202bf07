"""The study pipeline: record activations, search for members, summarise them and run interventions."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from dictlearn import LanguageModel, UserError
from dictlearn.cli import ProgressBar, report_wait
from dictlearn.features.columns import FeatureColumns
from dictlearn.toolkit import DictionaryGroup

from ..data.chunks import ChunkSpool, FeatureChunk, count_activations
from ..data.encoding import build_label_chunks, encode_batches
from ..data.labelling import (
    LabelledSequence,
    generate_batches,
    get_token_ids,
    select_scored_batches,
    select_scored_passages,
)
from ..data.splits import CONTEXT_LENGTH, Passage, Splits
from ..data.tasks import Task
from ..stats.bin_means import BinMeans, measure_coding
from ..stats.effects import InterventionEvaluator
from ..stats.patching import create_patch_test
from ..stats.regression import is_determined_by_token
from ..stats.similarity import compute_cosines
from .causal import (
    INTERVENTION_PASS_COUNT,
    measure_causal_effects,
    patch_family,
    sample_frequency_matched_controls,
)
from .covering import find_covering_sets
from .definitions import Family, FamilyCatalog
from .description import collect_examples_and_correlations, summarise_members
from .findings import FamilyResult, Study
from .membership import NEAR_MISS_COUNT, SearchResult, apply_exclusions, score_near_miss, search_family
from .power import PowerAnalysis, estimate_required_tokens, measure_planted_recall
from .splitting import FeatureMatcher

SPLIT_FRACTIONS = 0.4, 0.4, 0.2  # of the tokens, for discovery, confirmation and transfer
CAUSAL_FRACTION = 0.15  # of the tokens read, spent on interventions by default
MIN_INTERVENTION_TOKENS = 8 * CONTEXT_LENGTH
MAX_BUILT_IN_TARGETS = 4  # built-in families that are tested by default, if no main one has members


def _group_names(names: Iterable[str], pattern: str) -> dict[str, list[str]]:
    """Group the `names` that are equal after the first match of the regular expression `pattern` is removed."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(pattern, "", name, count=1)].append(name)
    return groups


class TaskInputs(NamedTuple):
    """The input text of each task, and the division of the token budget between tasks."""

    model: LanguageModel
    prose: Splits
    code: Splits | None
    tasks: Sequence[Task]

    def iter_batches(self, task: Task, split_index: int, token_count: int) -> Iterator[list[LabelledSequence]]:
        """Return the batches of one task and split, limited to their fraction of the total `token_count`."""
        fraction = SPLIT_FRACTIONS[split_index] * task.share / sum(other.share for other in self.tasks)
        return generate_batches(self.model, task, self.get_passages(task, split_index), token_count * fraction)

    def get_passages(self, task: Task, split_index: int) -> list[Passage]:
        splits = self.code if task.reads_code and self.code else self.prose
        return (splits.discovery, splits.confirmation, splits.transfer)[split_index]

    def iter_intervention_batches(self, task: Task) -> Iterator[list[LabelledSequence]]:
        """Return all batches of the confirmation passages, formatted with another seed than the search uses."""
        return generate_batches(self.model, task, self.get_passages(task, 1), np.inf, seed=1)

    def check_behaviours(self, token_count: int) -> None:
        """Raise UserError if a task's behaviour selects no token of its confirmation split. The model is not run."""
        for task in self.tasks:
            if task.behaviour and not any(
                select_scored_passages(self.iter_batches(task, 1, token_count), task.behaviour)
            ):
                raise UserError(
                    f"the behaviour {task.behaviour.name!r} of task {task.name!r} selects no token within "
                    f"tokens={token_count}; check its `select`, or increase --tokens"
                )


def _record_activations(
    collection: DictionaryGroup,
    text: TaskInputs,
    families: Sequence[Family],
    token_count: int,
    means: dict[str, list[BinMeans]],
    stack: ExitStack,
) -> dict[Task, list[ChunkSpool]]:
    """Encode the text into one spool per task and split.

    `means` has each family's accumulators for the discovery and confirmation splits, which are updated in place.
    """
    spools: dict[Task, list[ChunkSpool]] = {task: [] for task in text.tasks}

    def track_progress(stream: Iterable[list[LabelledSequence]]) -> Iterator[list[LabelledSequence]]:
        for batch in stream:
            yield batch
            progress.update(min(sum(map(len, get_token_ids(batch))), token_count - progress.n))

    with ProgressBar("Reading text", total=token_count, unit="tok", unit_scale=True) as progress:
        for task, split_index in product(spools, range(len(SPLIT_FRACTIONS))):
            measured = [family for family in families if family.task is task and family.has_range and split_index < 2]
            chunks = encode_batches(
                collection,
                task,
                track_progress(text.iter_batches(task, split_index, token_count)),
                [means[family.name][split_index].add_batch for family in measured],
            )
            spools[task].append(stack.enter_context(ChunkSpool(chunks)))
            if not spools[task][-1].token_count:
                raise UserError(
                    f"the text has 0 {Splits._fields[split_index]} tokens for task {task.name!r}, expected at least 1"
                )
    return spools


def resolve_token_control(family: Family, discovery: Iterable[FeatureChunk]) -> Family:
    """Return `family`, without the control for token identity if the token determines its label in `discovery`."""
    return replace(family, by_token=family.by_token and not is_determined_by_token(family.axis, discovery))


def _build_findings(family: Family, result: SearchResult, columns: FeatureColumns) -> FamilyResult:
    """Sort the candidates by peak, and select each dictionary's members and near misses."""
    candidates = sorted(result.candidates, key=lambda candidate: (candidate.tuning.peak, candidate.column))
    findings = FamilyResult(family, result.token_count, candidates, {}, {}, result.tuned_columns)
    extras = [family.extra_test and candidate.tuning.details[family.extra_test.name].value for candidate in candidates]
    scores = [score_near_miss(family, candidate.effect, extra) for candidate, extra in zip(candidates, extras)]
    for name, span in columns.ranges.items():
        indices = [index for index, candidate in enumerate(candidates) if candidate.column in span]
        failed = [index for index in indices if candidates[index].failure]
        findings.members[name] = [index for index in indices if not candidates[index].failure]
        findings.near_misses[name] = sorted(failed, key=lambda index: -scores[index])[:NEAR_MISS_COUNT]
        if passes_both := [
            all(candidates[index].passes_by_split) for index in indices if any(candidates[index].passes_by_split)
        ]:
            findings.stability[name] = float(np.mean(passes_both))
    return findings


def _describe_members(findings: FamilyResult, study: Study, chunks: ChunkSpool, means: list[BinMeans]) -> None:
    """Add examples, the coding, summaries, feature splits and universality to `findings`, in place."""
    candidates, members, columns = findings.candidates, findings.members, study.columns
    coactivation = collect_examples_and_correlations(findings.family, candidates, chunks)
    directions = np.array([columns.get_direction(candidate.column) for candidate in candidates])
    scale = columns.get_dictionary(0).output_scale.cpu().numpy()
    if findings.family.has_range:
        site_index, findings.coding = measure_coding(means, findings.family.by_token, scale)
        findings.coding_layer = columns.get_dictionary(0).spec.writes[site_index].layer
    for name, indices in members.items():
        if indices and findings.family.has_range:
            findings.summaries[name] = summarise_members(
                findings.get_members(name), directions[indices], means[1].compute_means(), scale
            )
    matcher = FeatureMatcher(
        candidates, coactivation, compute_cosines((directions / scale[:, None]).reshape(len(candidates), -1))
    )
    findings.splits = {
        key: matcher.find_splits([members[name] for name in names]) for key, names in study.series.items()
    }
    for seeds in _group_names(members, r"-seed\d+$").values():
        findings.universality |= matcher.measure_universality({name: members[name] for name in seeds})


@dataclass
class _ConceptSamples:
    """An iterable of (activations, `low <= label <= high`) over the tokens in `chunks` that have `label`."""

    chunks: Iterable[FeatureChunk]
    label: str
    low: float
    high: float

    def __iter__(self) -> Iterator:
        for full_chunk in self.chunks:
            chunk = full_chunk.filter_by_label(self.label)
            yield chunk.acts, (self.low <= chunk.labels[self.label]) & (chunk.labels[self.label] <= self.high)


def _select_default_targets(catalog: FamilyCatalog, families: Sequence[Family]) -> list[str]:
    """Return the names of the custom and the main `families`. Without a main one, add the first few built-in ones."""
    tasks = {family.name: family.task for family in catalog.families}
    built_in = [family.name for family in families if tasks.get(family.name) is family.task]
    main_names = [name for name in built_in if name in catalog.main_names]
    custom_names = [family.name for family in families if family.name not in built_in]
    return custom_names + (main_names or built_in[:MAX_BUILT_IN_TARGETS])


def _run_interventions(
    study: Study,
    collection: DictionaryGroup,
    text: TaskInputs,
    spools: dict[Task, list[ChunkSpool]],
    token_count: int | None,
) -> None:
    """Run the interventions and store their results in `study`.

    If `token_count` is set, every dictionary is tested on that many tokens. Otherwise only the largest is tested, with
    a budget of `CAUSAL_FRACTION` of the tokens already read, and on at least `MIN_INTERVENTION_TOKENS`.
    """
    names = list(collection.dictionaries) if token_count else list(collection.dictionaries)[-1:]
    targets = [(findings, name) for findings in study.findings.values() for name in names if findings.members[name]]
    if not token_count:
        default_names = _select_default_targets(study.catalog, [findings.family for findings, _ in targets])
        targets = [(findings, name) for findings, name in targets if findings.family.name in default_names]
    if not targets or collection.first.spec.kind == "diff":
        return
    budget = CAUSAL_FRACTION * sum(study.tokens.values()) / (1 + INTERVENTION_PASS_COUNT * len(targets))
    budget = token_count or max(budget, MIN_INTERVENTION_TOKENS)
    evaluators: dict[tuple, InterventionEvaluator] = {}
    excluded = [
        candidate.column
        for findings in study.findings.values()
        for candidate in findings.candidates
        if not candidate.failure
    ]
    for findings, name in ProgressBar("Patching families", targets, unit="family"):
        family, members = findings.family, findings.get_members(name)
        discovery, confirmation, _ = spools[family.task]
        member_columns = [member.column for member in members]
        counts = count_activations(confirmation, family.axis.label, study.columns.size)
        # A feature that is tuned to the variable but fails another test may carry it too, so it is no control.
        ineligible = excluded + findings.tuned_columns
        controls = sample_frequency_matched_controls(member_columns, ineligible, counts, study.columns)
        key = family.task, family.task.behaviour or family.axis.label  # The default behaviour depends on the label.
        if key not in evaluators:
            batches = select_scored_batches(text.iter_intervention_batches(family.task), family.behaviour, budget)
            evaluators[key] = InterventionEvaluator(collection.model, batches, family.behaviour)
        passages = chain.from_iterable(text.iter_intervention_batches(family.task))
        test = (
            None if family.supports else create_patch_test(collection.model, passages, budget, family.axis, family.task)
        )
        patched = patch_family(test, family, study.columns, [member_columns, *controls], discovery) if test else None
        findings.causal[name] = measure_causal_effects(
            evaluators[key], patched, study.columns, members, family, controls, counts, bool(token_count)
        )


def _measure_power(study: Study, text: TaskInputs, spools: dict[Task, list[ChunkSpool]], token_count: int) -> None:
    """Set `power` for each family that has no member in at least one dictionary."""
    feature_count = max(map(len, study.columns.ranges.values()))
    incomplete = [findings for findings in study.findings.values() if not all(findings.members.values())]
    for findings in ProgressBar("Measuring statistical power", incomplete, unit="family"):
        family, splits = findings.family, spools[findings.family.task]
        findings.power = PowerAnalysis(
            measure_planted_recall(family, splits, feature_count), family.measure_baseline(splits[1])
        )

    def make_spools(task: Task, budget: int) -> list[ChunkSpool]:
        return [ChunkSpool(build_label_chunks(task, text.iter_batches(task, split, budget))) for split in (0, 1)]

    underpowered = [findings.family for findings in incomplete if findings.power and not findings.power.enough_text]
    adequate_names = study.findings.keys() - {family.name for family in underpowered}
    underpowered = [family for family in underpowered if family.power_reference not in adequate_names]
    with report_wait("Estimating the required --tokens"):
        required_tokens = estimate_required_tokens(underpowered, token_count, feature_count, make_spools)
    for name, required in required_tokens.items():
        power = study.findings[name].power
        study.findings[name].power = power and power._replace(tokens_needed=required)


@contextmanager
def _time_stage(study: Study, stage: str) -> Iterator[None]:
    """Record the duration of the `with` statement in `study.seconds[stage]`."""
    start = time.perf_counter()
    yield
    study.seconds[stage] = time.perf_counter() - start


def search_families(
    collection: DictionaryGroup,
    splits: Splits,
    code: Splits | None,
    families: Sequence[Family],
    token_count: int,
    causal_tokens: int | None,
    catalog: FamilyCatalog,
) -> Study:
    """Search every dictionary of `collection` for `families`, then summarise and intervene on the members.

    Args:
        splits: The prose passages.
        code: The source-code passages, for tasks that read code.
        token_count: The maximum number of tokens to read, over all tasks and splits.
        causal_tokens: The tokens for interventions on every dictionary. None tests only the largest dictionary.
    """
    if len({dictionary.spec.sites for dictionary in collection.dictionaries.values()}) > 1:
        raise UserError(
            f"dictionaries {list(collection.dictionaries)} read different layers, expected the same hook points; "
            "analyse them one at a time"
        )
    columns = FeatureColumns(collection.dictionaries)
    column_ranges = list(columns.ranges.values())
    study = Study(
        collection.model.name,
        splits.name,
        splits.transfer_name,
        columns,
        _group_names(collection.dictionaries, r"-\d+"),
        catalog,
    )
    study.code = code.name if code else None
    text = TaskInputs(collection.model, splits, code, [*dict.fromkeys(family.task for family in families)])
    text.check_behaviours(token_count)
    means = {family.name: [BinMeans(family.axis), BinMeans(family.axis)] for family in families}
    with ExitStack() as stack:
        with _time_stage(study, "model and encoders"):
            spools = _record_activations(collection, text, families, token_count, means, stack)
            for index, name in enumerate(Splits._fields[: len(SPLIT_FRACTIONS)]):
                study.tokens[name] = sum(task_spools[index].token_count for task_spools in spools.values())
            probes = {}
            for task in spools:
                batches = generate_batches(collection.model, task, text.get_passages(task, 1), 4 * CONTEXT_LENGTH)
                probes[task] = task.create_effect_probe(collection, next(batches))

        with _time_stage(study, "statistics"):
            families = [resolve_token_control(family, spools[family.task][0]) for family in families]
            searches = {}
            for family in ProgressBar("Searching for members", families, unit="family"):
                searches[family.name] = search_family(family, spools[family.task], column_ranges, probes[family.task])
            apply_exclusions(families, searches)
            for family in ProgressBar("Describing members", families, unit="family"):
                confirmation = spools[family.task][1]
                study.findings[family.name] = _build_findings(family, searches[family.name], columns)
                _describe_members(study.findings[family.name], study, confirmation, means[family.name])
            _measure_power(study, text, spools, token_count)
            concepts = [(task, *concept) for task in spools for concept in task.concepts.items()]
            for task, concept, rule in ProgressBar("Finding covering sets", concepts, unit="concept"):
                train_data, test_data = (_ConceptSamples(spool, *rule) for spool in spools[task][:2])
                study.covers[concept] = dict(
                    zip(columns.ranges, find_covering_sets(train_data, test_data, column_ranges))
                )

        with _time_stage(study, "interventions"):
            _run_interventions(study, collection, text, spools, causal_tokens)
    return study
