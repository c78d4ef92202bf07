"""The effect of an intervention on a task's behaviour."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from dictlearn import LanguageModel, UserError
from dictlearn.cli import ProgressBar
from dictlearn.stats.groups import subtract_group_means
from dictlearn.stats.intervals import Estimate
from dictlearn.toolkit import ForwardOutput, HookPoint

from ..data.behaviours import Behaviour, Labels, Metric, Predictions, make_no_token_error
from ..data.labelling import LabelledSequence, build_token_mask, gather_labels, get_token_ids


class InterventionEffect(dict[str, Estimate]):
    """The change in each of a behaviour's metrics, by name, with the loss first. The names are also attributes."""

    def __getattr__(self, name: str) -> Estimate:
        if name not in self:
            raise AttributeError(f"the behaviour has no metric {name!r}; expected one of {', '.join(self)}")
        return self[name]

    @property
    def loss(self) -> Estimate:
        """The change in the behaviour's loss. It is positive if the intervention degrades the behaviour."""
        return next(iter(self.values()))

    @property
    def loss_title(self) -> str:
        """The name of the loss as text, such as "newline loss"."""
        return next(iter(self)).replace("_", " ")


def run_prompts(
    model: LanguageModel, prompts: Sequence[Sequence[int]], sites: Sequence[HookPoint] = ()
) -> ForwardOutput:
    """Run the model, with logits at each prompt's last token, [prompts, vocabulary]."""
    lengths = torch.tensor([len(ids) for ids in prompts])
    return model.run_with_cache(prompts, sites, torch.arange(int(lengths.max())) == lengths[:, None] - 1)


def compute_metric(metric: Metric, predictions: Predictions) -> Tensor:
    """Return `metric.compute(predictions)`, [tokens]. Raise UserError unless it is one finite value per token."""
    values, token_count = torch.as_tensor(metric.compute(predictions)), len(predictions.logits)
    if values.shape != (token_count,) or not values.isfinite().all():
        raise UserError(
            f"the metric {metric.name} returned shape {tuple(values.shape)} with {int((~values.isfinite()).sum())} "
            f"non-finite values; expected {token_count} finite values, one per token"
        )
    return values


def estimate_metric(metric: Metric, values: np.ndarray, labels: Labels) -> Estimate:
    """Return the mean or slope of `values`, [tokens], with its interval. `labels` are at the same tokens."""
    source = labels["source"].astype(int)
    if metric.get_regressor is None:
        return Estimate.from_samples(values, source)
    regressor, group = metric.get_regressor(labels)
    regressor = subtract_group_means(regressor, group)
    return Estimate.from_samples(subtract_group_means(values, group) * regressor, source, regressor**2)


class InterventionEvaluator:
    """Compares interventions with the unmodified model on `batches`, by the metrics of `behaviour`.

    Get `behaviour` from `Task.get_behaviour`. A metric other than the loss is omitted if it selects no token.

    Attributes:
        baseline: The unmodified model's value of each metric, by name.
    """

    def __init__(self, model: LanguageModel, batches: Sequence[list[LabelledSequence]], behaviour: Behaviour) -> None:
        self.model, self.batches, self.behaviour = model, batches, behaviour
        masks = {metric: [build_token_mask(batch, metric.select) for batch in batches] for metric in behaviour.metrics}
        self.masks = {metric: by_batch for metric, by_batch in masks.items() if any(mask.any() for mask in by_batch)}
        if behaviour.loss not in self.masks:
            raise make_no_token_error(behaviour)
        self.labels = {metric: gather_labels(batches, by_batch) for metric, by_batch in self.masks.items()}
        self._baseline_values = self._compute_values()
        self.baseline = self._estimate_metrics(self._baseline_values)

    def _compute_values(self) -> dict[Metric, np.ndarray]:
        """Return each metric's values at its tokens, from one forward pass per batch."""
        parts: dict[Metric, list[Tensor]] = {metric: [] for metric in self.masks}
        batches = ProgressBar("Scoring predictions", self.batches, unit="batch")
        for batch, *masks in zip(batches, *self.masks.values()):
            is_scored = torch.stack(masks).any(0)
            logits = self.model.run_with_cache(get_token_ids(batch), logits_at=is_scored).logits
            for metric, mask in zip(self.masks, masks):
                if mask.any():
                    predictions = Predictions(logits[mask[is_scored]], gather_labels([batch], [mask]), self.model)
                    parts[metric].append(compute_metric(metric, predictions).float().cpu())
        return {metric: torch.cat(values).numpy() for metric, values in parts.items()}

    def _estimate_metrics(self, by_metric: dict[Metric, np.ndarray]) -> dict[str, Estimate]:
        return {
            metric.name: estimate_metric(metric, values, self.labels[metric]) for metric, values in by_metric.items()
        }

    def measure_effect(self, intervention: AbstractContextManager) -> InterventionEffect:
        """Run the model inside the context manager `intervention`, and return the differences from the baseline."""
        with intervention:
            changes = {
                metric: values - self._baseline_values[metric] for metric, values in self._compute_values().items()
            }
        return InterventionEffect(self._estimate_metrics(changes))
