"""The outputs that a graph explains: the likeliest next tokens, one token, a logit difference, or a feature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from ..features.ids import Feature
from .replacement import LinearTargets, ReplacementModel

MAX_LOGITS, COVERED_PROBABILITY = 10, 0.95

TargetSpec = str | int | Sequence[str] | Sequence[int] | None


class Output(NamedTuple):
    label: str
    token: int | None  # The token id of a logit, or the first token id of a difference.
    probability: float | None


class Outputs(NamedTuple):
    descriptions: list[Output]
    targets: LinearTargets
    weights: Tensor  # [outputs]: each output's weight in the influence.


def _build_feature_output(replacement: ReplacementModel, target: Any) -> Outputs:
    """Build the output for a feature, where `target` is (block, position, index) or (block, index)."""
    block, *optional_position, index = target
    feature, length = Feature.parse(replacement.spec, (block, index)), len(replacement.ids)
    position = optional_position[0] if optional_position else -1
    if not -length <= position < length or not replacement.keep[position]:
        raise UserError(f"position {position} has no features: it is masked, or beyond the prompt's {length} tokens")
    position, index = torch.tensor([[position % length], [feature.index]], device=replacement.keep.device)
    targets = replacement.build_feature_targets(feature.layer, position, index)
    return Outputs([Output(f"feature {feature}", None, None)], targets, torch.ones_like(targets.biases))


def resolve_outputs(replacement: ReplacementModel, target: TargetSpec) -> Outputs:
    """Resolve `target`, as documented in `Features.attribute`, to the outputs of a graph."""
    tokens, probabilities = replacement.model.tokens, replacement.logits.softmax(0).cpu()
    if target is None:
        top_probabilities, ids = probabilities[: tokens.vocabulary_size].topk(min(MAX_LOGITS, tokens.vocabulary_size))
        ids = ids[: 1 + int(torch.searchsorted(top_probabilities.cumsum(0), COVERED_PROBABILITY))]
        mixture, weights = torch.eye(len(ids)), probabilities[ids]
    elif not isinstance(target, tuple | list):
        ids, mixture, weights = torch.tensor([tokens.get_token_id(target)]), torch.eye(1), torch.ones(1)  # type: ignore[arg-type]
    elif len(target) == 2 and all(isinstance(item, str) for item in target):
        ids = torch.tensor([*map(tokens.get_token_id, target)])
        mixture, weights = torch.tensor([[1.0, -1.0]]), torch.ones(1)
    elif len(target) in (2, 3):
        return _build_feature_output(replacement, target)
    else:
        raise UserError(f"target is {target!r}; expected a token, a pair of tokens, or (block, position, index)")
    labels = tokens.get_token_labels(ids.tolist())
    if len(mixture) < len(ids):
        labels = [" less ".join(labels)]
    descriptions = [*map(Output, labels, ids.tolist(), probabilities[ids].tolist())]
    return Outputs(descriptions, replacement.build_logit_targets(mixture, ids), weights.to(replacement.keep.device))
