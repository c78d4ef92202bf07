"""The methods of `Features` that measure the effects of features."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

from torch import Tensor

from ..errors import UserError
from ..features import interventions
from ..features.gradients import Gradients, compute_feature_gradients
from ..features.ids import FeatureLike
from ..progress import report_wait
from .prompts import Prompt, PromptMethods

Indices = int | Sequence[int] | Tensor


class InterventionMethods(PromptMethods):
    """Edits feature activations, and differentiates with respect to them."""

    def intervene(
        self,
        ablate: FeatureLike | Iterable[FeatureLike] = (),
        steer: Mapping[Any, Any] | None = None,
        clamp: Mapping[Any, Any] | None = None,
        *,
        at: Indices | None = None,
        on: Indices | None = None,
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
        """
        edits = interventions.parse_feature_edits(self.dictionary, ablate, steer or {}, clamp or {})
        return interventions.InterventionContext(self.model, self.dictionary, edits, at, on)

    def ablate(
        self, features: FeatureLike | Iterable[FeatureLike], on: Indices | None = None, *, at: Indices | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager that subtracts the contribution of `features`. See `intervene`.

        Args:
            features: Features whose activations are set to 0.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        return self.intervene(ablate=features, at=at, on=on)

    def steer(
        self, amounts: Mapping[Any, Any], on: Indices | None = None, *, at: Indices | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager that adds to feature activations. See `intervene`.

        Args:
            amounts: Maps each feature to an amount that is added to its activation.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        return self.intervene(steer=amounts, at=at, on=on)

    def clamp(
        self, amounts: Mapping[Any, Any], on: Indices | None = None, *, at: Indices | None = None
    ) -> AbstractContextManager[None]:
        """Return a context manager that sets feature activations. See `intervene`.

        Args:
            amounts: Maps each feature to the value that its activation is set to.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
        """
        return self.intervene(clamp=amounts, at=at, on=on)

    def gradients(
        self, prompt: Prompt, target: str | int | Callable[[Tensor], Tensor], position: int = -1
    ) -> Gradients:
        """Compute the gradient of a logit with respect to every feature at every position.

        Args:
            prompt: A text, a chat or a list of token ids.
            target: A token, a token id, or a function that maps the logits, [vocabulary], to a scalar tensor.
            position: The position whose logits are differentiated. A negative value counts from the end.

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
            return compute_feature_gradients(self.model, self.dictionary, acts, position, objective)
