"""Labelled activations of one split, kept in a temporary file so that memory holds one site at a time."""

from collections.abc import Iterable, Sequence
from tempfile import TemporaryFile

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from dictlearn import LanguageModel
from dictlearn.cli import ProgressBar
from dictlearn.toolkit import HookPoint

from .behaviours import Behaviour
from .chunks import FeatureChunk
from .labelling import (
    LabelledSequence,
    concatenate_labels,
    generate_batches,
    get_token_ids,
    mask_labels,
    pad_label,
    select_scored_batches,
)
from .splits import Splits
from .tasks import Task

INTERVENTION_TOKENS = 4096


class ActivationStore:
    """Activations and labels, with one row per token. The labels of masked tokens are NaN."""

    def __init__(
        self,
        model: LanguageModel,
        batches: Iterable[list[LabelledSequence]],
        sites: Sequence[HookPoint],
        description: str,
    ) -> None:
        self.batches = list(batches)
        self.documents = [document for batch in self.batches for document in batch]
        lengths = [len(ids) for ids in get_token_ids(self.documents)]
        self.document = np.repeat(np.arange(len(lengths)), lengths)  # Each row's document index.
        self.starts = np.cumsum([0, *lengths])  # Each document's first row, then the row count.
        self._acts: dict[HookPoint, np.ndarray] = {}
        keep_mask, offset = np.zeros(len(self.document), bool), 0
        for batch in ProgressBar(f"Reading {description}", self.batches, unit="batch"):
            forward, is_token = (
                model.run_with_cache(get_token_ids(batch), sites),
                pad_label(batch, "position").isfinite(),
            )
            rows = slice(offset, offset + int(is_token.sum()))
            for site in sites:
                self._get_memmap(site, forward.acts[site].shape[-1])[rows] = forward.acts[site].cpu()[is_token].numpy()
            keep_mask[rows], offset = forward.token_mask.cpu()[is_token].numpy(), rows.stop
        self.labels = mask_labels(concatenate_labels(self.documents), keep_mask)

    def _get_memmap(self, site: HookPoint, width: int) -> np.ndarray:
        if site not in self._acts:
            with TemporaryFile() as file:
                self._acts[site] = np.memmap(file, np.float32, "w+", shape=(len(self.document), width))
        return self._acts[site]

    def find_rows(self, label: str, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """Return the indices of the rows at which `label` is in [low, high]."""
        return np.flatnonzero((low <= self.labels[label]) & (self.labels[label] <= high))

    def get_activations(self, site: HookPoint, rows: np.ndarray | slice) -> Tensor:
        """Return the activations at `site`, [rows, width]."""
        return torch.from_numpy(np.asarray(self._acts[site][rows]))

    def to_chunk(self, rows: np.ndarray | slice = slice(None)) -> FeatureChunk:
        """Return the labels of `rows` as a chunk with no features."""
        labels, document = {name: values[rows] for name, values in self.labels.items()}, self.document[rows]
        return FeatureChunk(labels, sparse.csr_array((len(document), 0)), document, np.empty(len(document)))

    def select_intervention_batches(self, behaviour: Behaviour) -> list[list[LabelledSequence]]:
        """Return batches of the first documents in which `behaviour` scores a token, up to INTERVENTION_TOKENS."""
        return select_scored_batches(self.batches, behaviour, INTERVENTION_TOKENS)

    def shuffle_label(self, label: str, rows: np.ndarray) -> np.ndarray:
        """Return the values of `label` at `rows` with whole documents permuted, as a control."""
        order = np.random.default_rng(0).permutation(len(self.documents))[self.document[rows]]
        return self.labels[label][rows[np.argsort(order, kind="stable")]]


def read_splits(
    model: LanguageModel,
    task: Task,
    prose: Splits,
    code: Splits | None,
    sites: Sequence[HookPoint],
    split_tokens: float,
) -> list[ActivationStore]:
    """Record `sites` on the discovery and the confirmation passages of `task`, which may read source code."""
    halves = (code if task.reads_code and code else prose)[:2]
    return [
        ActivationStore(model, generate_batches(model, task, half, split_tokens), sites, task.name) for half in halves
    ]
