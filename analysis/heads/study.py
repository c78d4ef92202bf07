"""Run all attention-head measurements on one model. Heads are selected on one split and measured on another."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dictlearn import LanguageModel, UserError
from dictlearn.cli import report_wait
from dictlearn.toolkit import AttentionDecomposition, HookPoint, verify_decomposition

from ..data.activation_store import INTERVENTION_TOKENS, ActivationStore, read_splits
from ..data.behaviours import Behaviour
from ..data.labelling import get_token_ids
from ..data.splits import Splits
from ..data.tasks import Task
from ..data.variables import Axis
from ..sections import Section, merge_fields
from ..stats.effects import InterventionEvaluator
from ..stats.readout import EMBEDDING_SITE
from .ranking import HeadAblation, ablate_heads, attribute_behaviour, select_top_heads

BEHAVIOUR_HEADS = 3
MIN_TOKENS = 4000


class BehaviourHeads(NamedTuple):
    """The heads whose ablation most raises a behaviour's loss, to first order."""

    scores: np.ndarray  # [layers, heads], on held-out documents
    ablation: HeadAblation


class MechanismResults(NamedTuple):
    """The heads behind each behaviour in one model."""

    model: str
    text: str
    tokens: int
    errors: dict[str, float]  # relative error of each decomposition against the model's forward pass
    behaviours: dict[str, BehaviourHeads]
    sections: dict[str, Section]  # by experiment

    def to_json(self) -> dict[str, Any]:
        """Return the contents of mechanisms.json, with the experiments' fields at the top level."""
        results = self._asdict()
        return results | merge_fields(results.pop("sections").values())


class HeadContext:
    """A model's attention blocks, with each task's activations and evaluator, which are built on first use."""

    def __init__(self, model: LanguageModel, prose: Splits, code: Splits | None, token_count: int) -> None:
        self.model, self.prose, self.code, self.token_count = model, prose, code, token_count
        self.blocks = [AttentionDecomposition(model, layer) for layer in range(len(model.blocks))]
        self.errors = verify_decomposition(self.blocks, model.probe_ids[0].tolist())  # Before any text is read.
        for block in self.blocks[1:]:  # A block's input is the previous block's output, so it is stored once.
            block.input_site = HookPoint(block.layer - 1)
        self.splits: dict[Task, list[ActivationStore]] = {}
        self.get_evaluator = cache(self._build_evaluator)

    def get_splits(self, task: Task, with_stream: bool = False) -> list[ActivationStore]:
        """Return the heads' outputs on both splits. The first call decides whether they have the residual stream."""
        if task not in self.splits:
            sites, split_tokens = [block.mixed_site for block in self.blocks], self.token_count / 2
            if with_stream:
                sites = [EMBEDDING_SITE, *map(HookPoint, range(len(self.blocks))), *sites]
            else:  # Ranking by a behaviour needs only a small sample.
                split_tokens = min(split_tokens, 2 * INTERVENTION_TOKENS)
            self.splits[task] = splits = read_splits(self.model, task, self.prose, self.code, sites, split_tokens)
            self.errors |= verify_decomposition(self.blocks, max(get_token_ids(splits[1].documents), key=len))
        return self.splits[task]

    def _build_evaluator(self, task: Task, behaviour: Behaviour) -> InterventionEvaluator:
        batches = self.get_splits(task)[1].select_intervention_batches(behaviour)
        return InterventionEvaluator(self.model, batches, behaviour)


def _find_behaviour_heads(
    blocks: Sequence[AttentionDecomposition], splits: Sequence[ActivationStore], evaluator: InterventionEvaluator
) -> BehaviourHeads:
    selection_scores, scores = (attribute_behaviour(blocks, evaluator.behaviour, split) for split in splits)
    heads = select_top_heads(selection_scores, BEHAVIOUR_HEADS)
    return BehaviourHeads(scores, ablate_heads(evaluator, blocks, heads, splits[0]))


def rank_heads(
    model: LanguageModel,
    prose: Splits,
    code: Splits | None,
    token_count: int,
    experiments: Mapping[str, Callable[[HeadContext], Section]],
    variables: Mapping[str, Axis],
) -> MechanismResults:
    """Run `experiments`, then select and ablate the heads behind the behaviour of each of `variables`' tasks.

    Args:
        code: The source-code passages, for tasks that read code.
        token_count: The tokens for the experiments, over both splits.
    """
    if token_count < MIN_TOKENS:
        raise UserError(f"--tokens must be at least {MIN_TOKENS}; got {token_count}")
    with model.use_float32():
        context, behaviours, sections = HeadContext(model, prose, code, token_count), {}, {}
        for name, run_experiment in experiments.items():
            with report_wait(f"Measuring {name}"):
                sections[name] = run_experiment(context)
        for name, variable in variables.items():
            evaluator = context.get_evaluator(variable.task, variable.task.get_behaviour(variable.label))
            behaviours[name] = _find_behaviour_heads(context.blocks, context.get_splits(variable.task), evaluator)
    tokens_read = sum(len(split.document) for splits in context.splits.values() for split in splits)
    return MechanismResults(model.name, prose.name, tokens_read, context.errors, behaviours, sections)
