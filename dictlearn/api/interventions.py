"""The methods of `Features` that measure the effects of features."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..errors import UserError, make_unknown_name_error
from ..features import interventions
from ..features.generation import generate_ids
from ..features.gradients import Gradients, compute_feature_gradients
from ..features.ids import Feature, FeatureLike
from ..features.inputs import tokenize_prompts
from ..features.steering import SteeringSweep, score_continuation
from ..progress import ProgressBar, report_wait
from .prompts import Prompt
from .records import RecordMethods

Indices = int | Sequence[int] | Tensor
Unit = Literal["activation", "peak"]


class InterventionMethods(RecordMethods):
    """Edits feature activations, and differentiates with respect to them."""

    def intervene(
        self,
        ablate: FeatureLike | Iterable[FeatureLike] = (),
        steer: Mapping[Any, Any] | None = None,
        clamp: Mapping[Any, Any] | None = None,
        *,
        at: Indices | None = None,
        on: Indices | None = None,
        unit: Unit = "activation",
        model: str = "first",
    ) -> AbstractContextManager[None]:
        """Return a context manager that edits feature activations in every forward pass of the model.

        The edits apply to each unmasked token that both `at` and `on` select. Nest contexts to edit different features
        at different positions. An amount is a number, or an array of the shape of the model's input, [sequences,
        positions], in which NaN leaves a token unchanged.

        Args:
            ablate: Features whose activations are set to 0.
            steer: Maps each feature to an amount that is added to its activation.
            clamp: Maps each feature to the value that its activation is set to.
            at: Positions to edit, where BOS is 0. None selects all.
            on: Token ids to edit. None selects all.
            unit: "peak" multiplies each amount by its feature's highest activation in `records`.
            model: For a diff, the model to edit, with its own decoder: "first" or "second".
        """
        if unit not in get_args(Unit):
            raise make_unknown_name_error("unit", unit, get_args(Unit))
        edits = interventions.parse_feature_edits(self.dictionary, ablate, steer or {}, clamp or {})
        for feature, edit in edits.items() if unit == "peak" else ():
            if edit.amount.any():
                edits[feature] = edit._replace(amount=edit.amount * self._get_peak(feature))
        return interventions.InterventionContext(self.model, self.dictionary, edits, at, on, self._select_model(model))

    def ablate(
        self,
        features: FeatureLike | Iterable[FeatureLike],
        on: Indices | None = None,
        *,
        at: Indices | None = None,
        model: str = "first",
    ) -> AbstractContextManager[None]:
        """Return a context manager that subtracts the contribution of `features`. See `intervene`.

        Args:
            features: Features whose activations are set to 0.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
            model: For a diff, the model to edit, with its own decoder: "first" or "second".
        """
        return self.intervene(ablate=features, at=at, on=on, model=model)

    def steer(
        self,
        amounts: Mapping[Any, Any],
        on: Indices | None = None,
        *,
        at: Indices | None = None,
        unit: Unit = "activation",
        model: str = "first",
    ) -> AbstractContextManager[None]:
        """Return a context manager that adds to feature activations. See `intervene`.

        Args:
            amounts: Maps each feature to an amount that is added to its activation.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
            unit: "peak" multiplies each amount by its feature's highest activation in `records`.
            model: For a diff, the model to edit, with its own decoder: "first" or "second".
        """
        return self.intervene(steer=amounts, at=at, on=on, unit=unit, model=model)

    def clamp(
        self,
        amounts: Mapping[Any, Any],
        on: Indices | None = None,
        *,
        at: Indices | None = None,
        unit: Unit = "activation",
        model: str = "first",
    ) -> AbstractContextManager[None]:
        """Return a context manager that sets feature activations. See `intervene`.

        Args:
            amounts: Maps each feature to the value that its activation is set to.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
            unit: "peak" multiplies each amount by its feature's highest activation in `records`.
            model: For a diff, the model to edit, with its own decoder: "first" or "second".
        """
        return self.intervene(clamp=amounts, at=at, on=on, unit=unit, model=model)

    def _get_peak(self, feature: Feature) -> float:
        if not (peak := float(self.records.get_peaks(feature.to_flat_index(self.spec)))):
            raise UserError(
                f"feature {feature} has no peak, since it is never active in {self.records}; call gather() on text "
                "where it fires, or give the amount in units of activation"
            )
        return peak

    def sweep_steering(
        self,
        feature: FeatureLike,
        prompts: Any,
        strengths: Sequence[float] = (0, 0.25, 0.5, 1, 2, 4),
        samples: int = 16,
        max_new_tokens: int = 32,
        seed: int = 0,
        model: str = "first",
    ) -> SteeringSweep:
        """Sample continuations with one feature steered at each strength, and have the unedited model read them.

        Args:
            feature: (block, index) or "block/index".
            prompts: One prompt or several.
            strengths: The amounts to add at every token, in units of the feature's peak activation in `records`.
            samples: The number of continuations of each prompt at each strength, sampled at temperature 1.
            max_new_tokens: The maximum length of a continuation.
            seed: The seed of the sampling, which is the same at every strength.
            model: For a diff, the model to edit, with its own decoder: "first" or "second".

        Returns:
            A sweep whose `table()` has the `effect`, which is the mean of the feature's highest activation on each
            continuation as a fraction of its peak, beside the continuations' `loss` and `repetition`.
        """
        parsed, sequences = Feature.parse(self.spec, feature), tokenize_prompts(self.model.tokens, prompts)
        for name, count in ("prompts", len(sequences)), ("strengths", len(strengths)), ("samples", samples):
            if count < 1:
                raise UserError(f"the number of {name} is {count}; expected at least 1")
        model_index, sweep = self._select_model(model), SteeringSweep(parsed, self._get_peak(parsed), {})
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": samples}
        options["repetition_penalty"] = 1.0  # A model's own generation config may set any of these.
        for strength in ProgressBar("Sweeping strengths", [*map(float, strengths)], unit="strength"):
            with torch.random.fork_rng(), self.steer({parsed: strength}, unit="peak", model=model):
                torch.manual_seed(seed)
                rows = [
                    (sequence.ids, ids)
                    for sequence in sequences
                    for ids in generate_ids(self.model.get_model(model_index), sequence.ids, max_new_tokens, options)
                ]
            sweep.samples[strength] = [
                score_continuation(self.model, self.dictionary, parsed, model_index, *row) for row in rows
            ]
        return sweep

    def gradients(
        self,
        prompt: Prompt,
        target: str | int | Callable[[Tensor], Tensor],
        position: int = -1,
        *,
        model: str | None = None,
    ) -> Gradients:
        """Compute the gradient of a logit with respect to every feature at every position.

        Args:
            prompt: A text, a chat or a list of token ids.
            target: A token, a token id, or a function that maps the logits, [vocabulary], to a scalar tensor.
            position: The position whose logits are differentiated. A negative value counts from the end.
            model: For a diff, "first" or "second". The default is the one being edited, or else the first.

        Returns:
            Gradients whose `values` are [tokens, layers, features], inactive features included, and 0 on masked tokens.
        """
        sequence = self._tokenize_nonempty(prompt)
        if not -len(sequence.ids) <= position < len(sequence.ids):
            raise UserError(f"position {position} is out of range for a prompt of {len(sequence.ids)} tokens")
        objective = target if callable(target) else itemgetter(self.model.tokens.get_token_id(target))
        acts = self._encode_sequences([sequence])
        position %= len(sequence.ids)
        with report_wait("Computing gradients"):
            return compute_feature_gradients(
                self.model, self.dictionary, acts, position, objective, self._select_model(model)
            )
