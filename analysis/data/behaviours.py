"""Behaviours: the tokens at which a task's predictions matter, and the metrics that score those predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn import LanguageModel, UserError

from .arguments import to_tuple

Labels = dict[str, np.ndarray]
TokenSelector = Callable[[Labels], np.ndarray]  # One document's labels -> a boolean mask, [tokens]
OTHER_TOKEN_STRIDE = 8  # Other tokens are subsampled, since logits cost more than the rest of a small model.


class Predictions(NamedTuple):
    """The argument of a metric."""

    logits: Tensor  # [tokens, vocabulary]
    labels: Labels  # At the same tokens.
    model: LanguageModel


def compute_next_token_loss(predictions: Predictions) -> Tensor:
    """Return the negative log-probability of the text's next token, [tokens]."""
    next_ids = torch.as_tensor(predictions.labels["next_token"], device=predictions.logits.device).long()
    return torch.nn.functional.cross_entropy(predictions.logits, next_ids, reduction="none")


def select_strided_tokens(labels: Labels) -> np.ndarray:
    return labels["position"] % OTHER_TOKEN_STRIDE == 0


class Metric(NamedTuple):
    """The mean of `compute` over the tokens that `select` marks.

    With `get_regressor`, the metric is the slope of `compute` on a regressor, within groups of tokens.
    """

    name: str  # The key in results.
    select: TokenSelector
    compute: Callable[[Predictions], Tensor] = compute_next_token_loss  # Returns [tokens].
    get_regressor: Callable[[Labels], tuple[np.ndarray, np.ndarray]] | None = None  # Returns values and group indices.


@dataclass(frozen=True)
class Behaviour:
    """What interventions on a task are scored by. By default, the right answer is the text's next token."""

    name: str  # The loss is reported as NAME_loss.
    select: TokenSelector  # The tokens whose predictions matter.
    compute_loss: Callable[[Predictions], Tensor] = compute_next_token_loss  # Returns [tokens]; lower is better.
    extra_metrics: tuple[Metric, ...] = ()  # Also reported. One named "other_loss" replaces the default.
    patch_metric: Metric | None = None  # What patching reports, instead of the loss.

    def __post_init__(self) -> None:
        object.__setattr__(self, "extra_metrics", to_tuple(self.extra_metrics, Metric))

    @property
    def loss(self) -> Metric:
        return Metric(f"{self.name}_loss", self.select, self.compute_loss)

    @property
    def metrics(self) -> list[Metric]:
        """The loss, the next-token loss at a sample of the other tokens, and the extra metrics."""
        other = Metric("other_loss", lambda labels: select_strided_tokens(labels) & np.logical_not(self.select(labels)))
        return [*{metric.name: metric for metric in (self.loss, other, *self.extra_metrics)}.values()]


def make_no_token_error(behaviour: Behaviour) -> UserError:
    return UserError(
        f"the behaviour {behaviour.name!r} selects no token that has a next token; check its `select`, "
        "or increase --tokens"
    )
