"""Run all attention-head measurements on one model. Heads are selected on one split and measured on another."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dictlearn import LanguageModel, UserError
from dictlearn.cli import report_wait
from dictlearn.toolkit import AttentionDecomposition, Head, HookPoint, verify_decomposition

from ..data.activation_store import INTERVENTION_TOKENS, ActivationStore
from ..data.behaviours import Behaviour
from ..data.labelling import generate_batches, get_token_ids
from ..data.splits import Splits
from ..data.tasks import LINE_BREAKING, WRAPPED, Task
from ..data.variables import CHARACTER_COUNT, CHARACTERS_REMAINING, Axis
from ..intervention_metrics import InterventionEvaluator
from ..stats.readout import EMBEDDING_SITE, find_levels, run_linear_probes
from . import circuits, illusions
from .pivots import Pivot, build_pivot_tables
from .ranking import (
    BOUNDARY_TERMS,
    COUNTING_TERMS,
    HeadAblation,
    ablate_heads,
    attribute_behaviour,
    score_heads,
    select_top_heads,
)

BOUNDARY_HEADS, COUNTING_HEADS, PROBED_HEADS = 3, 5, 11
BEHAVIOUR_HEADS = 3
LINE_BREAKING_PARTS = "boundary", "counting", "pivots"
DEFAULT_BEHAVIOURS = {"line_breaking": CHARACTERS_REMAINING}  # Name -> a variable of the behaviour's task.
MIN_TOKENS = 4000


class HeadTwist(NamedTuple):
    """The QK alignment of one boundary head, with two baselines."""

    head: str
    counts: np.ndarray
    widths: np.ndarray
    through_qk: circuits.QKAlignment
    residual: circuits.QKAlignment
    control: circuits.QKAlignment | None  # the block's unselected head nearest to the median score, if there is one


class BoundaryHeads(NamedTuple):
    """The heads whose outputs best follow characters remaining."""

    boundary_scores: np.ndarray  # [layers, heads], on held-out documents
    boundary: HeadAblation
    twists: list[HeadTwist]
    tiling: circuits.BoundaryTiling


class CountingHeads(NamedTuple):
    """The heads whose outputs best follow the character count."""

    count_layer: int
    counting_scores: np.ndarray  # [layers, heads], on held-out documents
    counting: HeadAblation
    counting_circuit: circuits.CountingCircuit
    illusions: illusions.IllusionResults | None


class BehaviourHeads(NamedTuple):
    """The heads whose ablation most raises a behaviour's loss, to first order."""

    scores: np.ndarray  # [layers, heads], on held-out documents
    ablation: HeadAblation


class MechanismResults(NamedTuple):
    """The results of the mechanism study of one model. A part that was not selected is None or empty."""

    model: str
    text: str
    tokens: int
    errors: dict[str, float]  # relative error of each decomposition against the model's forward pass
    behaviours: dict[str, BehaviourHeads]
    boundary_heads: BoundaryHeads | None
    counting_heads: CountingHeads | None
    pivots: list[Pivot]

    def to_json(self) -> dict[str, Any]:
        """Return the contents of mechanisms.json, with the boundary and counting heads' fields at the top level."""
        results = self._asdict()
        for part in filter(None, [results.pop("boundary_heads"), results.pop("counting_heads")]):
            results |= part._asdict()
        return results


def _measure_twist(
    block: AttentionDecomposition, head: Head, selected: Collection[Head], scores: np.ndarray, split: ActivationStore
) -> HeadTwist:
    """Measure the QK alignment of `head`, one of `selected`. `scores` has the scores of `block`, [heads]."""
    alignments = circuits.measure_twists(block, split)
    lower_half = np.argsort(scores)[: block.head_count // 2].tolist()
    controls = [index for index in lower_half if Head(head.layer, index) not in selected]
    return HeadTwist(
        head=str(head),
        counts=alignments.counts,
        widths=alignments.widths,
        through_qk=alignments.heads[head.head],
        residual=alignments.residual,
        control=alignments.heads[controls[-1]] if controls else None,
    )


def _find_boundary_heads(
    blocks: Sequence[AttentionDecomposition], splits: Sequence[ActivationStore], evaluator: InterventionEvaluator
) -> BoundaryHeads:
    selection, held_out = splits
    scores = score_heads(blocks, BOUNDARY_TERMS, selection)
    heads = select_top_heads(scores, BOUNDARY_HEADS)
    return BoundaryHeads(
        boundary_scores=score_heads(blocks, BOUNDARY_TERMS, held_out),
        boundary=ablate_heads(evaluator, blocks, heads, selection),
        twists=[_measure_twist(blocks[head.layer], head, heads, scores[head.layer], held_out) for head in heads],
        tiling=circuits.measure_tiling(blocks, heads, splits),
    )


def _find_counting_heads(
    blocks: Sequence[AttentionDecomposition],
    splits: Sequence[ActivationStore],
    evaluator: InterventionEvaluator,
    passages: Splits,
) -> CountingHeads:
    selection, held_out = splits
    count_layer = run_linear_probes(CHARACTER_COUNT, splits, range(len(blocks))).layer
    probed_heads = select_top_heads(score_heads(blocks, COUNTING_TERMS, selection)[: count_layer + 1], PROBED_HEADS)
    heads = probed_heads[:COUNTING_HEADS]
    prompts = illusions.select_prompts(evaluator.model, (passage.text for passage in passages.confirmation))
    return CountingHeads(
        count_layer=count_layer,
        counting_scores=score_heads(blocks, COUNTING_TERMS, held_out),
        counting=ablate_heads(evaluator, blocks, heads, selection),
        counting_circuit=circuits.measure_counting_circuit(blocks, probed_heads, COUNTING_HEADS, count_layer, splits),
        illusions=illusions.measure_illusions(blocks, heads, prompts) if prompts else None,
    )


def _find_behaviour_heads(
    blocks: Sequence[AttentionDecomposition], splits: Sequence[ActivationStore], evaluator: InterventionEvaluator
) -> BehaviourHeads:
    selection_scores, scores = (attribute_behaviour(blocks, evaluator.behaviour, split) for split in splits)
    heads = select_top_heads(selection_scores, BEHAVIOUR_HEADS)
    return BehaviourHeads(scores, ablate_heads(evaluator, blocks, heads, splits[0]))


def _check_line_breaking_text(splits: Sequence[ActivationStore], token_count: int) -> None:
    if min(len(find_levels(variable, splits).values) for variable in (CHARACTER_COUNT, CHARACTERS_REMAINING)) < 4:
        raise UserError(
            f"too little text to rank heads with --tokens {token_count}: {CHARACTER_COUNT.label} and "
            f"{CHARACTERS_REMAINING.label} each "
            "need at least 4 values that are frequent in both splits; increase --tokens or pass more --text"
        )


def run_mechanisms(
    model: LanguageModel,
    prose: Splits,
    code: Splits | None,
    token_count: int,
    parts: Collection[str],
    variables: Mapping[str, Axis],
) -> MechanismResults:
    """Select and ablate heads.

    Args:
        code: The source-code passages, for tasks that read code.
        token_count: The tokens of wrapped prose, over both splits. A behaviour is ranked on a fixed, smaller sample.
        parts: The members of LINE_BREAKING_PARTS to measure.
        variables: For each behaviour to rank heads by, its name in the results and a variable of its task.
    """
    if token_count < MIN_TOKENS:
        raise UserError(f"--tokens must be at least {MIN_TOKENS}; got {token_count}")

    @cache
    def read_splits(task: Task) -> list[ActivationStore]:
        sites, split_tokens = [block.mixed_site for block in blocks], min(token_count / 2, 2 * INTERVENTION_TOKENS)
        if task == WRAPPED and parts:
            sites, split_tokens = [EMBEDDING_SITE, *map(HookPoint, range(len(blocks))), *sites], token_count / 2
        splits = [
            ActivationStore(model, generate_batches(model, task, half, split_tokens), sites, task.name)
            for half in (code if task.reads_code and code else prose)[:2]
        ]
        errors.update(verify_decomposition(blocks, max(get_token_ids(splits[1].documents), key=len)))
        return splits

    @cache
    def build_evaluator(task: Task, behaviour: Behaviour) -> InterventionEvaluator:
        return InterventionEvaluator(model, read_splits(task)[1].select_intervention_batches(behaviour), behaviour)

    with model.use_float32():
        blocks = [AttentionDecomposition(model, layer) for layer in range(len(model.blocks))]
        errors = verify_decomposition(blocks, model.probe_ids[0].tolist())  # Refuses a model before it reads text.
        for block in blocks[1:]:  # A block's input is the previous block's output, so it is stored once.
            block.input_site = HookPoint(block.layer - 1)
        behaviours, boundary, counting = {}, None, None
        pivots: list[Pivot] = []
        if parts:
            wrapped = read_splits(WRAPPED)
            _check_line_breaking_text(wrapped, token_count)
        if "pivots" in parts:
            token_ids = wrapped[0].labels["token"][wrapped[0].find_rows("token")]
            with report_wait("Building pivot tables"):
                pivots, pivot_errors = build_pivot_tables(blocks[0], token_ids)
            errors |= {f"pivot_{name}": error for name, error in pivot_errors.items()}
        if "boundary" in parts:
            with report_wait("Measuring boundary heads"):
                boundary = _find_boundary_heads(blocks, wrapped, build_evaluator(WRAPPED, LINE_BREAKING))
        if "counting" in parts:
            with report_wait("Measuring counting heads"):
                counting = _find_counting_heads(blocks, wrapped, build_evaluator(WRAPPED, LINE_BREAKING), prose)
        for name, variable in variables.items():
            evaluator = build_evaluator(variable.task, variable.task.get_behaviour(variable.label))
            behaviours[name] = _find_behaviour_heads(blocks, read_splits(variable.task), evaluator)
    tasks = {variable.task for variable in variables.values()} | ({WRAPPED} if parts else set())
    tokens_read = sum(len(split.document) for task in tasks for split in read_splits(task))
    return MechanismResults(model.name, prose.name, tokens_read, errors, behaviours, boundary, counting, pivots)
