"""Formats passages for a task, then tokenizes and labels them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dictlearn import LanguageModel, UserError

from .behaviours import Behaviour, Labels, TokenSelector
from .splits import CONTEXT_LENGTH, Passage
from .tasks import Task, Tokens, compute_common_labels, where

BATCH_SIZE = 8
MAX_REPEATS = 8  # A short text is reused at other line widths.
DERIVED_LABELS = ("new_token_length",)  # `encode_batches` adds these, from earlier batches.


class LabelledSequence(NamedTuple):
    tokens: Tokens
    labels: Labels


def label_text(
    model: LanguageModel, task: Task, text: str, facts: dict[str, float], source: int = 0
) -> LabelledSequence:
    """Tokenize and label the whole of `text`, then truncate the tokens and labels to the context length."""
    (sequence,) = model.tokens.encode([text])
    tokens = Tokens(sequence.pieces, sequence.ids, facts)
    common_labels = compute_common_labels(tokens) | {"source": np.full(len(tokens.ids), source)}
    task_labels, reserved_names = task.label(tokens), [*common_labels, *DERIVED_LABELS]
    if conflicts := [name for name in task_labels if name in reserved_names]:
        raise UserError(
            f"task {task.name!r} defines the label {conflicts[0]!r}, which is built in; rename it. "
            f"The reserved names are {', '.join(reserved_names)}"
        )
    labels = common_labels | task_labels
    for name, values in labels.items():
        if len(values) != len(tokens.ids):
            raise UserError(f"the label {name} has {len(values)} values; expected {len(tokens.ids)}, one per token")
    length = min(CONTEXT_LENGTH, model.max_context)
    return LabelledSequence(
        Tokens(tokens.pieces[:length], tokens.ids[:length], facts),
        {name: np.asarray(values[:length], np.float32) for name, values in labels.items()},
    )


def generate_batches(
    model: LanguageModel, task: Task, passages: Sequence[Passage], max_tokens: float, seed: int = 0
) -> Iterator[list[LabelledSequence]]:
    """Return batches of labelled passages, deterministically for the same arguments. See `batch_passages`."""
    rng = np.random.default_rng([seed, len(passages)])
    formatted = ((*task.write(text, rng), source) for _ in range(MAX_REPEATS) for text, source in passages)
    labelled = (label_text(model, task, text, dict(facts), source) for text, facts, source in formatted if text)
    return batch_passages(labelled, max_tokens)


def batch_passages(passages: Iterable[LabelledSequence], max_tokens: float) -> Iterator[list[LabelledSequence]]:
    """Yield batches of at most `max_tokens` tokens in total, except that the first passage is always included."""
    batch: list[LabelledSequence] = []
    for index, document in enumerate(passages):
        max_tokens -= len(document.tokens.ids)
        if max_tokens < 0 and index > 0:
            break
        batch.append(document)
        if len(batch) == BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


def get_token_ids(batch: Iterable[LabelledSequence]) -> list[list[int]]:
    return [document.tokens.ids for document in batch]


def pad_label(batch: Sequence[LabelledSequence], name: str) -> Tensor:
    """Return the label `name` as [sequences, positions], with NaN on padding."""
    rows = [torch.from_numpy(document.labels[name]) for document in batch]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)


def concatenate_labels(batch: Sequence[LabelledSequence]) -> Labels:
    """Concatenate the documents' values of each label."""
    return {name: np.concatenate([document.labels[name] for document in batch]) for name in batch[0].labels}


def select_tokens(document: LabelledSequence, select: TokenSelector) -> np.ndarray:
    """Return the mask, [tokens], of the tokens that `select` marks and that have a next token."""
    try:
        mask = np.asarray(select(document.labels))
    except KeyError as error:
        raise UserError(f"the task has no label {error}; expected one of {', '.join(document.labels)}") from error
    if mask.dtype != bool or mask.shape != (len(document.tokens.ids),):
        raise UserError(
            f"a behaviour's `select` returned {mask.dtype} of shape {mask.shape}; expected one bool per token, "
            f"shape ({len(document.tokens.ids)},)"
        )
    return mask & np.isfinite(document.labels["next_token"])


def build_token_mask(batch: Sequence[LabelledSequence], select: TokenSelector) -> Tensor:
    """Return `select_tokens` of each document as [sequences, positions], false on padding."""
    return pad_masks([select_tokens(document, select) for document in batch])


def pad_masks(masks: Sequence[np.ndarray]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, masks)], batch_first=True)


def gather_labels(batches: Sequence[Sequence[LabelledSequence]], masks: Sequence[Tensor]) -> Labels:
    """Return every label at the tokens that `masks` mark. Each batch has one mask, [sequences, positions]."""
    return {
        name: torch.cat([pad_label(batch, name)[mask] for batch, mask in zip(batches, masks)]).numpy()
        for name in batches[0][0].labels
    }


def mask_labels(labels: Labels, keep_mask: np.ndarray) -> Labels:
    """Return `labels` as float32, with NaN wherever `keep_mask` is false."""
    return {name: where(keep_mask, values).astype(np.float32) for name, values in labels.items()}


def select_scored_passages(
    batches: Iterable[list[LabelledSequence]], behaviour: Behaviour
) -> Iterator[LabelledSequence]:
    """Yield the passages in which `behaviour` selects at least one token."""
    return (passage for batch in batches for passage in batch if select_tokens(passage, behaviour.select).any())


def select_scored_batches(
    batches: Iterable[list[LabelledSequence]], behaviour: Behaviour, token_count: float
) -> list[list[LabelledSequence]]:
    """Return batches of the first `token_count` tokens of the passages that `behaviour` scores."""
    return [*batch_passages(select_scored_passages(batches, behaviour), token_count)]
