"""Runs labelled text through the model and the dictionary encoders."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from torch import Tensor

from dictlearn.toolkit import DictionaryGroup, encode_batch

from .chunks import FeatureChunk
from .labelling import LabelledSequence, concatenate_labels, get_token_ids, mask_labels, pad_label
from .tasks import Labels, where
from .vocabulary import Vocabulary, get_vocabulary

# A task that has all of these labels wraps lines. A custom task may use some of the names for other variables.
LINE_END_LABELS = {"will_not_fit", "overflow", "characters_remaining", "next_word_length"}


def _label_predictions(labels: Labels, vocab: Vocabulary, logits: Tensor) -> Labels:
    """Return labels for the word that the model expects next and for its p(newline).

    Args:
        logits: [positions, vocabulary], at the tokens near a line's end, where `will_not_fit` is not NaN.
    """
    expected, newline = np.full((2, len(labels["token"])), np.nan, np.float32)
    near_end = np.isfinite(labels["will_not_fit"])
    expected[near_end] = vocab.predict_word_length(logits).cpu().numpy()
    newline[near_end] = vocab.compute_newline_log_odds(logits).sigmoid().cpu().numpy()
    overflow = expected - labels["characters_remaining"]
    return {"expected_length": expected, "expected_overflow": overflow, "newline_probability": newline}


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


def build_label_chunks(batches: Iterable[list[LabelledSequence]]) -> Iterator[FeatureChunk]:
    """Yield chunks with no features, without running a model. The actual next word is used as the expected one."""
    known_ids: set[float] = set()
    for batch in batches:
        labels = concatenate_labels(batch)
        if labels.keys() >= LINE_END_LABELS:
            labels |= {"expected_length": labels["next_word_length"], "expected_overflow": labels["overflow"]}
        yield _build_chunk(batch, labels, sparse.csr_array((len(labels["token"]), 0)), known_ids)


def encode_batches(
    collection: DictionaryGroup,
    batches: Iterable[list[LabelledSequence]],
    accumulators: Sequence[Callable[[Labels, Tensor], None]] = (),
) -> Iterator[FeatureChunk]:
    """Yield one chunk per batch, and pass its labels and its activations at the output sites to `accumulators`."""
    known_ids: set[float] = set()
    for batch in batches:
        labels = concatenate_labels(batch)
        near_end = pad_label(batch, "will_not_fit").isfinite() if labels.keys() >= LINE_END_LABELS else None
        encoded = encode_batch(collection.model, collection.dictionaries, get_token_ids(batch), logits_at=near_end)
        if near_end is not None:
            labels |= _label_predictions(labels, get_vocabulary(collection.model), encoded.forward.logits)
        chunk = _build_chunk(batch, mask_labels(labels, encoded.keep_mask), encoded.to_csr_matrix(), known_ids)
        if accumulators:
            outputs = encoded.forward.stack_activations(collection.first.spec.writes)
            kept_labels = {name: values[encoded.keep_mask] for name, values in chunk.labels.items()}
            for accumulate in accumulators:
                accumulate(kept_labels, outputs)
        yield chunk
