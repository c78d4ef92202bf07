"""The gradient of a logit with respect to every feature, from one backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dictlearn_kernels import linear

from ..dictionary.module import Dictionary
from ..model.language_model import LanguageModel
from .activations import Activations

if TYPE_CHECKING:
    from pandas import DataFrame


class Gradients(NamedTuple):
    """Gradients of an objective: its first-order change per unit of steering, for each position and feature."""

    values: Tensor  # [positions, layers, features], including inactive features; 0 on masked tokens
    activations: Activations

    def table(self) -> DataFrame:
        """Return the active features, sorted by descending absolute attribution (activation × gradient)."""
        table = self.activations.table().drop(columns="sequence")
        gradient = self.values.flatten(1).numpy()[table["position"], self.activations.matrix.indices]
        table = table.assign(gradient=gradient, attribution=gradient * table["activation"])
        return table.sort_values("attribution", key=abs, ascending=False, ignore_index=True)


def compute_feature_gradients(
    model: LanguageModel,
    dictionary: Dictionary,
    activations: Activations,
    position: int,
    objective: Callable[[Tensor], Tensor],
    model_index: int,
) -> Gradients:
    """Differentiate `objective` with respect to every feature at every position.

    Args:
        activations: Feature activations of exactly one sequence.
        position: Non-negative index of the token whose logits are passed to `objective`.
        objective: Maps logits, [vocabulary], to a scalar.
        model_index: 1 to differentiate the second model of a diff.
    """
    model = model.get_model(model_index)
    spec, (sequence,) = dictionary.spec, activations.sequences
    slots = sorted(
        {slot for group in range(spec.group_count) for slot in spec.get_intervention_slots(group, model_index)}
    )
    position_mask = torch.arange(position + 1)[None] == position
    ids, sites = sequence.ids[: position + 1], [spec.writes[slot]._replace(model=0) for slot in slots]
    by_site = model.compute_gradients([ids], sites, position_mask, lambda logits: objective(logits[0]))[0]
    by_site = by_site.to(dictionary.b_enc.device)
    values = torch.zeros(len(sequence.ids), spec.group_count, spec.features)
    for group in range(spec.group_count):
        for slot in spec.get_intervention_slots(group, model_index):
            upstream = by_site[:, slots.index(slot)] * dictionary.output_scale[slot]
            matrix_index = spec.get_matrix_index(group, slot)
            values[: position + 1, group] += linear(upstream, dictionary.get_weight_matrix("w_dec", matrix_index)).cpu()
    values[torch.from_numpy(activations.masked)] = 0
    return Gradients(values, activations)
