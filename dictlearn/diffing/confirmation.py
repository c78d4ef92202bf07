"""Whether moving one feature's difference between the two models moves their predictions, more than controls do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..dictionary.module import Dictionary
from ..errors import UserError
from ..features.activations import compute_activations
from ..features.ids import Feature
from ..features.interventions import FeatureEdit, InterventionContext, get_decoder_differences
from ..model.language_model import LanguageModel
from ..model.tokens import TokenizedSequence
from ..stats.controls import find_worst_control
from ..stats.intervals import Estimate
from .shifts import compute_divergences

SCORED_TOKENS = 8  # predictions in each text, from the token with the feature's highest activation


class GapClosure(NamedTuple):
    """The fraction of the KL divergence between the two models that an edit of one of them removes."""

    effect: Estimate
    control: Estimate | None  # the worst; None if there is no other feature

    @property
    def confirmed(self) -> bool:
        return self.control is not None and self.effect.exceeds_control(self.control)

    def __str__(self) -> str:
        return f"{self.effect:z.0%}" + (f" (control {self.control:z.0%})" if self.control else "")


class DifferenceEffects(NamedTuple):
    added: GapClosure  # to the first model
    removed: GapClosure  # from the second model
    text_count: int

    @property
    def confirmed(self) -> bool:
        """Whether both edits exceed their controls, beyond the intervals."""
        return self.added.confirmed and self.removed.confirmed


class _ScoredText(NamedTuple):
    ids: list[int]
    acts: Tensor  # the feature's, [1, tokens]
    scored_mask: Tensor  # [1, tokens]


def _prepare_texts(
    model: LanguageModel, dictionary: Dictionary, feature: Feature, sequences: Sequence[TokenizedSequence]
) -> list[_ScoredText]:
    """Return the sequences in which `feature` fires, each cut after its scored tokens."""
    all_acts = compute_activations(model, dictionary, sequences, None).of(feature)
    texts = []
    for sequence, acts in zip(sequences, np.split(all_acts, np.cumsum([len(item.ids) for item in sequences]))):
        if acts.any():
            ids = sequence.ids[: acts.argmax() + SCORED_TOKENS]
            scored_mask = torch.arange(len(ids)) >= int(acts.argmax())
            texts.append(_ScoredText(ids, torch.from_numpy(acts[None, : len(ids)]), scored_mask[None]))
    if not texts:
        raise UserError(f"feature {feature} fires in none of the {len(sequences)} texts, so it cannot be tested")
    return texts


def measure_difference_effects(
    model: LanguageModel,
    dictionary: Dictionary,
    feature: Feature,
    sequences: Sequence[TokenizedSequence],
    control_indices: Sequence[int],
) -> DifferenceEffects:
    """Add the feature's difference to the first model, and remove it from the second, on `sequences`.

    A control makes an edit of the same size at the same tokens, along the difference of one of `control_indices`.
    """
    texts = _prepare_texts(model, dictionary, feature, sequences)

    def predict(model_index: int, text: _ScoredText) -> Tensor:
        return model.get_model(model_index).run_with_cache([text.ids], logits_at=text.scored_mask).logits

    def compute_divergence(target: Tensor, actual: Tensor) -> float:
        return float(compute_divergences(actual, target).sum())

    def measure_closure(model_index: int, direction: Tensor) -> Estimate:
        before, after = [], []
        for text, predictions in zip(texts, unedited):
            edits = {feature: FeatureEdit(-text.acts, adds=True, direction=direction)}
            with InterventionContext(model, dictionary, edits, None, None, model_index):
                after.append(compute_divergence(predictions[1 - model_index], predict(model_index, text)))
            before.append(compute_divergence(predictions[1 - model_index], predictions[model_index]))
        return Estimate.from_samples(np.subtract(before, after), np.arange(len(texts)), np.array(before))

    unedited, closures = [(predict(0, text), predict(1, text)) for text in texts], []
    for model_index in 0, 1:
        differences = get_decoder_differences(dictionary, [feature.index, *control_indices], model_index)
        directions = normalize(differences) * differences[0].norm()
        effect, *controls = (measure_closure(model_index, direction) for direction in directions)
        closures.append(GapClosure(effect, controls[find_worst_control(effect, controls)] if controls else None))
    return DifferenceEffects(closures[0], closures[1], len(texts))
