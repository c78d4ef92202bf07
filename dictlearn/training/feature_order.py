"""Moving the most frequently active features of a nested dictionary into its shortest prefixes."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..dictionary.module import Dictionary
from ..mesh import Mesh

SORTS_PER_RUN, MIN_INTERVAL_STEPS = 40, 20
LAST_SORT_PROGRESS = 0.9  # After this fraction of the run, the learning rate is too low for a moved feature to adapt.
COUNTS_KEY = "activation_counts"


class FeatureSorter:
    """Periodically swaps features between levels, so that each prefix has the most frequently active ones.

    Otherwise a frequent feature stays in the level where it happened to be learned, and the features of earlier levels
    mix in its direction to reduce their prefix's error.
    """

    def __init__(self, dictionary: Dictionary, step_count: int, mesh: Mesh) -> None:
        self.dictionary, self.step_count, self.mesh = dictionary, step_count, mesh
        self.activation_counts = torch.zeros_like(dictionary.b_enc, dtype=torch.int64)  # Since the last sort.

    def update_order(
        self, step: int, activation_counts: Tensor, sharded_tensors: Mapping[str, Tensor]
    ) -> Tensor | None:
        """Add the counts of `step`, and if a sort is due, permute the features of `sharded_tensors` in place.

        Returns:
            The mask of the features that moved, [decoded groups, local features], or None if no sort was due.
        """
        self.activation_counts += activation_counts.long()
        interval = max(MIN_INTERVAL_STEPS, self.step_count // SORTS_PER_RUN)
        if step % interval or step > LAST_SORT_PROGRESS * self.step_count:
            return None
        spec, shard = self.dictionary.spec, self.dictionary.shard
        local_counts = shard.start_group_sum(self.activation_counts, self.mesh.layer_axis)()
        counts = shard.gather_features(local_counts, self.mesh.feature_axis)
        self.activation_counts.zero_()
        levels = compute_levels(spec.nesting, range(spec.features), counts.device)
        is_moved = torch.zeros_like(counts, dtype=torch.bool)
        for group, group_counts in enumerate(counts):
            new_levels = torch.empty_like(levels)
            new_levels[group_counts.argsort(descending=True, stable=True)] = levels
            is_moved[group] = new_levels != levels
            destinations = is_moved[group].nonzero().squeeze(1)
            sources = destinations[new_levels[destinations].argsort(stable=True)]
            if len(sources):
                self._move_rows(self._iterate_matrices(sharded_tensors, group), sources, destinations)
        return is_moved[:, shard.features.start : shard.features.stop]

    def _iterate_matrices(self, sharded_tensors: Mapping[str, Tensor], group: int) -> Iterator[Tensor]:
        """Yield the views, [local features, ...], that belong to the features of `group`, which may be remote."""
        decoder_slice = self.dictionary.shard.decoder.get_matrix_slice(group)
        for name, tensor in sharded_tensors.items():
            yield from tensor[decoder_slice] if name.startswith("w_dec") else tensor[group : group + 1]

    def _move_rows(self, matrices: Iterator[Tensor], sources: Tensor, destinations: Tensor) -> None:
        """Copy the rows `sources` of each matrix to `destinations`. Both are indices over all ranks."""
        local = self.dictionary.shard.features
        is_local = ((indices >= local.start) & (indices < local.stop) for indices in (sources, destinations))
        sent, received = (mask.nonzero().squeeze(1) for mask in is_local)
        for matrix in matrices:
            rows = matrix.new_zeros(len(sources), *matrix.shape[1:])
            rows[sent] = matrix[sources[sent] - local.start]
            matrix[destinations[received] - local.start] = self.mesh.feature_axis.all_reduce_sum(rows)[received]


def compute_levels(nesting: tuple[int, ...], features: range, device: torch.device) -> Tensor:
    """Return, for each of `features`, the index of the shortest prefix that includes it."""
    indices = torch.arange(features.start, features.stop, device=device)
    return torch.bucketize(indices, indices.new_tensor(nesting), right=True)
