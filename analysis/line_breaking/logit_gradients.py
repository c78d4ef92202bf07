"""What a feature does to the logits near a line's end."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dictlearn.features.columns import FeatureColumns
from dictlearn.toolkit import DictionaryGroup

from ..data.labelling import LabelledSequence, get_token_ids, pad_label
from .vocabulary import classify_tokens

NEWLINE_LABELS = "width_at_newline", "slack"  # They are defined on newlines, and matter at the end of the next line.


class LogitGradients:
    """First-order effects of a feature on the logits near a line's end, through all later transformer blocks."""

    def __init__(self, collection: DictionaryGroup, batch: Sequence[LabelledSequence]) -> None:
        self.columns, self.spec = FeatureColumns(collection.dictionaries), collection.first.spec
        near_end_mask, newline_mask = (
            pad_label(batch, "will_not_fit").isfinite(),
            pad_label(batch, "width_at_newline").isfinite(),
        )
        vocab = classify_tokens(collection.model)
        sites = [site for site in self.spec.writes if not site.model]

        def compute_gradient(metric: Callable[[Tensor], Tensor]) -> Tensor:
            return collection.model.compute_gradients(
                get_token_ids(batch), sites, near_end_mask, lambda logits: metric(logits).sum()
            ).cpu()

        gradients = torch.stack(
            [compute_gradient(vocab.compute_newline_log_odds), compute_gradient(vocab.compute_length_slope)]
        )
        token_count = max(1, int(near_end_mask.sum()))
        self.near_end_gradients = gradients[:, near_end_mask].sum(1).numpy() / token_count  # [metrics, sites, d_model]
        self.newline_gradients = gradients[:, newline_mask].sum(1).numpy() / token_count

    def compute_effects(self, label: str, column: int) -> dict[str, float]:
        """Return the changes in the log-odds of a newline, and in a word's logit per character of the word.

        One unit of the feature at `column` is added at every token near a line's end, or if `label` is one of
        NEWLINE_LABELS at every newline.
        """
        gradient = self.newline_gradients if label in NEWLINE_LABELS else self.near_end_gradients
        slots = [*self.spec.get_intervention_slots(self.columns.get_feature(column).get_group_index(self.spec))]
        newline, length = np.einsum("msd,sd->m", gradient[:, slots], self.columns.get_direction(column)[slots]).tolist()
        return {"newline_logit": newline, "length_logit": length}
