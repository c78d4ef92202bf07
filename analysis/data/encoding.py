"""Runs labelled text through the model and the dictionary encoders."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from torch import Tensor

from dictlearn.toolkit import DictionaryGroup, encode_batch

from .behaviours import Labels, Predictions
from .chunks import FeatureChunk
from .labelling import LabelledSequence, concatenate_labels, get_token_ids, mask_labels, pad_masks
from .tasks import Task, where


def _mark_first_occurrences(tokens: np.ndarray, known_ids: set[float]) -> np.ndarray:
    """Return a [tokens] mask of the first occurrence of each id not in `known_ids`, and add those ids to it."""
    is_first = np.zeros(len(tokens), bool)
    for token_id, row in zip(*np.unique(tokens, return_index=True)):
        is_first[row] = np.isfinite(token_id) and token_id not in known_ids
    known_ids.update(tokens[is_first].tolist())
    return is_first


def _build_chunk(
    batch: list[LabelledSequence], labels: Labels, acts: sparse.csr_array, known_ids: set[float]
) -> FeatureChunk:
    is_new = _mark_first_occurrences(labels["token"], known_ids)
    return FeatureChunk(
        labels=labels | {"new_token_length": where(is_new, labels["token_length"])},
        acts=acts,
        document=np.repeat(np.arange(len(batch)), [*map(len, get_token_ids(batch))]),
        pieces=np.array([piece for document in batch for piece in document.tokens.pieces], object),
    )


def build_label_chunks(task: Task, batches: Iterable[list[LabelledSequence]]) -> Iterator[FeatureChunk]:
    """Yield chunks with no features, without running a model."""
    known_ids: set[float] = set()
    for batch in batches:
        labels = concatenate_labels(batch)
        labels |= task.label_predictions(labels, None)
        yield _build_chunk(batch, labels, sparse.csr_array((len(labels["token"]), 0)), known_ids)


def encode_batches(
    collection: DictionaryGroup,
    task: Task,
    batches: Iterable[list[LabelledSequence]],
    accumulators: Sequence[Callable[[Labels, Tensor], None]] = (),
) -> Iterator[FeatureChunk]:
    """Yield one chunk per batch, and pass its labels and its activations at the output sites to `accumulators`."""
    known_ids: set[float] = set()
    for batch in batches:
        labels = concatenate_labels(batch)
        logit_mask = pad_masks([task.select_predictions(document.labels) for document in batch])
        encoded = encode_batch(
            collection.model,
            collection.dictionaries,
            get_token_ids(batch),
            logits_at=logit_mask if logit_mask.any() else None,
        )
        labels |= task.label_predictions(labels, Predictions(encoded.forward.logits, labels, collection.model))
        chunk = _build_chunk(batch, mask_labels(labels, encoded.keep_mask), encoded.to_csr_matrix(), known_ids)
        if accumulators:
            outputs = encoded.forward.stack_activations(collection.first.spec.writes)
            kept_labels = {name: values[encoded.keep_mask] for name, values in chunk.labels.items()}
            for accumulate in accumulators:
                accumulate(kept_labels, outputs)
        yield chunk
