"""The heads that find a line's boundary, and those that count its characters."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dictlearn import UserError
from dictlearn.toolkit import AttentionDecomposition, Head

from ..data.activation_store import ActivationStore
from ..data.variables import POSITION
from ..heads.ranking import HeadAblation, ablate_heads, score_heads, select_top_heads
from ..heads.study import HeadContext
from ..stats.readout import find_levels, run_linear_probes
from ..stats.regression import RegressionTerms
from .head_circuits import (
    BoundaryTiling,
    CountingCircuit,
    QKAlignment,
    measure_counting_circuit,
    measure_tiling,
    measure_twists,
)
from .illusions import IllusionResults, measure_illusions, select_prompts
from .task import CHARACTER_COUNT, CHARACTERS_REMAINING, LINE_BREAKING, LINE_WIDTH, WRAPPED

BOUNDARY_HEADS, COUNTING_HEADS, PROBED_HEADS = 3, 5, 11
DEFAULT_BEHAVIOURS = {"line_breaking": CHARACTERS_REMAINING}  # Name -> a variable of the behaviour's task.
# tokens_in_line is not a confound here, because heads estimate the character count by counting tokens.
COUNTING_TERMS = RegressionTerms(CHARACTER_COUNT, confounds=(CHARACTERS_REMAINING, LINE_WIDTH, POSITION))
BOUNDARY_TERMS = RegressionTerms(CHARACTERS_REMAINING, confounds=(LINE_WIDTH, POSITION, CHARACTER_COUNT))


class HeadTwist(NamedTuple):
    """The QK alignment of one boundary head, with two baselines."""

    head: str
    counts: np.ndarray
    widths: np.ndarray
    through_qk: QKAlignment
    residual: QKAlignment
    control: QKAlignment | None  # the block's unselected head nearest to the median score, if there is one


class BoundaryHeads(NamedTuple):
    """The heads whose outputs best follow characters remaining."""

    boundary_scores: np.ndarray  # [layers, heads], on held-out documents
    boundary: HeadAblation
    twists: list[HeadTwist]
    tiling: BoundaryTiling


class CountingHeads(NamedTuple):
    """The heads whose outputs best follow the character count."""

    count_layer: int
    counting_scores: np.ndarray  # [layers, heads], on held-out documents
    counting: HeadAblation
    counting_circuit: CountingCircuit
    illusions: IllusionResults | None


def _measure_twist(
    block: AttentionDecomposition, head: Head, selected: Collection[Head], scores: np.ndarray, split: ActivationStore
) -> HeadTwist:
    """Measure the QK alignment of `head`, one of `selected`. `scores` has the scores of `block`, [heads]."""
    alignments = measure_twists(block, split)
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


def find_boundary_heads(context: HeadContext) -> BoundaryHeads:
    blocks, splits, evaluator = (
        context.blocks,
        read_wrapped_splits(context),
        context.get_evaluator(WRAPPED, LINE_BREAKING),
    )
    selection, held_out = splits
    scores = score_heads(blocks, BOUNDARY_TERMS, selection)
    heads = select_top_heads(scores, BOUNDARY_HEADS)
    return BoundaryHeads(
        boundary_scores=score_heads(blocks, BOUNDARY_TERMS, held_out),
        boundary=ablate_heads(evaluator, blocks, heads, selection),
        twists=[_measure_twist(blocks[head.layer], head, heads, scores[head.layer], held_out) for head in heads],
        tiling=measure_tiling(blocks, heads, splits),
    )


def find_counting_heads(context: HeadContext) -> CountingHeads:
    blocks, splits, evaluator = (
        context.blocks,
        read_wrapped_splits(context),
        context.get_evaluator(WRAPPED, LINE_BREAKING),
    )
    selection, held_out = splits
    count_layer = run_linear_probes(CHARACTER_COUNT, splits, range(len(blocks))).layer
    probed_heads = select_top_heads(score_heads(blocks, COUNTING_TERMS, selection)[: count_layer + 1], PROBED_HEADS)
    heads = probed_heads[:COUNTING_HEADS]
    prompts = select_prompts(evaluator.model, (passage.text for passage in context.prose.confirmation))
    return CountingHeads(
        count_layer=count_layer,
        counting_scores=score_heads(blocks, COUNTING_TERMS, held_out),
        counting=ablate_heads(evaluator, blocks, heads, selection),
        counting_circuit=measure_counting_circuit(blocks, probed_heads, COUNTING_HEADS, count_layer, splits),
        illusions=measure_illusions(blocks, heads, prompts) if prompts else None,
    )


def read_wrapped_splits(context: HeadContext) -> list[ActivationStore]:
    splits = context.get_splits(WRAPPED, with_stream=True)
    if min(len(find_levels(variable, splits).values) for variable in (CHARACTER_COUNT, CHARACTERS_REMAINING)) < 4:
        raise UserError(
            f"too little text to rank heads with --tokens {context.token_count}: {CHARACTER_COUNT.label} and "
            f"{CHARACTERS_REMAINING.label} each "
            "need at least 4 values that are frequent in both splits; increase --tokens or pass more --text"
        )
    return splits
