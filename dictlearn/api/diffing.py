"""The methods of `Features` that compare the two models of a diff."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager

from ..diffing import ranking
from ..diffing.ranking import Differences
from ..features.held_out_text import HeldOutText, TextSources
from ..features.ids import FeatureLike
from ..features.interventions import InterventionContext, get_decoder_differences, parse_feature_edits
from .interventions import Indices, InterventionMethods
from .records import RECORD_TOKENS


class DiffingMethods(InterventionMethods):
    """Ranks and edits the differences between the models."""

    def rank_differences(
        self, text: TextSources = None, tokens: int = RECORD_TOKENS, column: str | None = None
    ) -> Differences:
        """Rank the features of a diff by how much the two models' activations and predictions differ where they fire.

        Args:
            text: Files, directories, globs or datasets; documents that training used are skipped. Defaults to the
                held-out text of the training corpus.
            tokens: The approximate maximum number of tokens to read.
            column: The column of `text` that contains the documents.

        Returns:
            A ranking with `table()`, largest first, `findings`, `records`, and `confirm(feature)`, which intervenes.
        """
        held_out = HeldOutText(text, column, self.collection.corpora, self.model.tokens)
        return ranking.rank_differences(self.model, self.dictionary, held_out, tokens)

    def ablate_difference(
        self,
        features: FeatureLike | Iterable[FeatureLike],
        on: Indices | None = None,
        *,
        at: Indices | None = None,
        model: str = "second",
    ) -> AbstractContextManager[None]:
        """Return a context manager in which one model of a diff gets the other's decoder vectors for `features`.

        Args:
            features: One feature or several.
            on: Token ids to edit. None selects all.
            at: Positions to edit, where BOS is 0. None selects all.
            model: "second" removes the features' differences from the second model, and "first" adds them to the first.
        """
        ranking.require_diff(self.dictionary)
        edits, model_index = parse_feature_edits(self.dictionary, features, {}, {}), self._select_model(model)
        directions = get_decoder_differences(self.dictionary, [feature.index for feature in edits], model_index)
        edits = {feature: edits[feature]._replace(direction=vector) for feature, vector in zip(edits, directions)}
        return InterventionContext(self.model, self.dictionary, edits, at, on, model_index)
