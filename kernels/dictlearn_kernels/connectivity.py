"""The layers that each group of features reads or writes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.linalg import vector_norm


@dataclass(frozen=True)
class LayerConnectivity:
    """The slots (layers) of a dense tensor that each group of features is connected to.

    Weights are [matrices, features, width], with one matrix for each connected (group, slot), in that order.
    """

    spans: tuple[range, ...]
    first_matrices: tuple[int, ...] = ()  # Per group. Set if the weights also have matrices for other slots.

    @classmethod
    def create_diagonal(cls, group_count: int) -> LayerConnectivity:
        """Connect group i to slot i only."""
        return cls(tuple(range(group, group + 1) for group in range(group_count)))

    @property
    def connections(self) -> list[tuple[int, int]]:
        """The (group, slot) of each matrix."""
        return [(group, slot) for group, span in enumerate(self.spans) for slot in span]

    @property
    def slot_count(self) -> int:
        return max(span.stop for span in self.spans)

    def get_matrix_slice(self, group: int) -> slice:
        """Return the slice of a stacked weight that holds the matrices of `group`."""
        first = self.first_matrices[group] if self.first_matrices else sum(map(len, self.spans[:group]))
        return slice(first, first + len(self.spans[group]))

    def restrict_slots(self, slots: range) -> LayerConnectivity:
        """Return the connections to `slots` only, reindexed from 0, for decoding with the same weights."""
        spans = [range(max(span.start, slots.start), min(span.stop, slots.stop)) for span in self.spans]
        first_matrices = [
            self.get_matrix_slice(group).start + span.start - self.spans[group].start
            for group, span in enumerate(spans)
        ]
        local_spans = tuple(range(span.start - slots.start, span.stop - slots.start) for span in spans)
        return LayerConnectivity(local_spans, tuple(first_matrices))

    def compute_norms(self, weight: Tensor) -> Tensor:
        """Return [groups, features]: each feature's norm over all its matrices in `weight`."""
        groups = (weight[self.get_matrix_slice(group)] for group in range(len(self.spans)))
        return torch.stack([vector_norm(matrices, dim=-1, dtype=torch.float32).norm(dim=0) for matrices in groups])

    @cache  # noqa: B019  (there are few distinct instances, and CUDA graphs read the tensors)
    def get_index_table(self, device: torch.device) -> Tensor:
        """Return [groups, 3] for compiled kernels: the first slot, the slot count and the first matrix."""
        rows = [(span.start, len(span), self.get_matrix_slice(group).start) for group, span in enumerate(self.spans)]
        return torch.tensor(rows, device=device)
