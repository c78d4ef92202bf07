"""The part of a dictionary that one rank of a mesh has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain

import torch
from torch import Tensor

from dictlearn_kernels import LayerConnectivity

from ..distributed import DistributedContext
from ..mesh import LayerPartition, Mesh
from ..storage.shards import RowSelection
from .spec import KINDS, DictionarySpec


@cache
def get_index_tensor(indices: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return `indices` on `device`. The tensor is cached, because a CUDA graph cannot contain the copy."""
    return torch.tensor(indices, dtype=dtype, device=device)


@dataclass(frozen=True)
class DictionaryShard:
    """A range of the features, with the encoders of some layers and every decoder matrix that writes to those layers.

    In a crosscoder, features of *remote* groups, whose encoders are on other ranks, also write to this rank's layers.
    A tensor with a row for each group lists the rank's own groups first, and then the remote ones if it covers them.

    Attributes:
        layer_group: This rank's index in `partition`.
    """

    spec: DictionarySpec
    features: range
    partition: LayerPartition = ()
    layer_group: int = 0

    @classmethod
    def from_mesh(cls, spec: DictionarySpec, mesh: Mesh) -> DictionaryShard:
        return cls(spec, mesh.feature_axis.get_shard_range(spec.features), mesh.partition, mesh.layer_axis.rank)

    @property
    def groups(self) -> tuple[int, ...]:
        """The groups whose encoders this rank has."""
        return self.partition[self.layer_group] if self.partition else tuple(range(self.spec.group_count))

    @property
    def slots(self) -> tuple[int, ...]:
        """The indices in `spec.writes` of the sites that this rank reconstructs."""
        return self.groups if self.partition else tuple(range(len(self.spec.writes)))

    @cached_property
    def remote_groups(self) -> tuple[int, ...]:
        """The groups of the other layer groups, in rank order. Empty if no feature writes to another layer."""
        if KINDS[self.spec.kind].scope == "own":
            return ()
        return tuple(chain.from_iterable(groups for groups in self.partition if groups != self.groups))

    @property
    def decoded_groups(self) -> tuple[int, ...]:
        return self.groups + self.remote_groups

    @cached_property
    def encoder(self) -> LayerConnectivity:
        return LayerConnectivity.create_diagonal(len(self.groups))

    @cached_property
    def decoder(self) -> LayerConnectivity:
        """The connections from `decoded_groups` to `slots`, by local indices."""
        spans = self.spec.decoder.spans

        def count_slots_before(bound: int) -> int:
            return sum(slot < bound for slot in self.slots)

        local_spans = (map(count_slots_before, (spans[g].start, spans[g].stop)) for g in self.decoded_groups)
        return LayerConnectivity(tuple(range(*bounds) for bounds in local_spans))

    @cached_property
    def decoder_matrices(self) -> tuple[int, ...]:
        """The index in the whole `w_dec` of each of this rank's matrices."""
        indices = {connection: index for index, connection in enumerate(self.spec.decoder.connections)}
        return tuple(indices[self.decoded_groups[group], self.slots[slot]] for group, slot in self.decoder.connections)

    @cached_property
    def peers(self) -> list[DictionaryShard]:
        """The shard of each rank on this rank's layer axis."""
        return [replace(self, layer_group=index) for index in range(len(self.partition) or 1)]

    def get_connectivity(self, name: str) -> LayerConnectivity:
        """Return the connectivity of a matrix stack, or of optimizer state whose `name` starts with the stack's."""
        return self.decoder if name.startswith("w_dec") else self.encoder

    def get_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter and buffer."""
        spec, group_count, feature_count = self.spec, len(self.groups), len(self.features)
        input_count, output_count = group_count if self.partition else len(spec.reads), len(self.slots)
        return {
            "w_enc": (group_count, feature_count, spec.group_width),
            "b_enc": (group_count, feature_count),
            "threshold": (group_count, feature_count),
            "w_dec": (len(self.decoder.connections), feature_count, spec.d_out),
            "b_dec": (output_count, spec.d_out),
            "w_skip": (input_count * spec.skip, spec.d_out, spec.d_in),
            "input_mean": (input_count, spec.d_in),
            "input_scale": (input_count,),
            "output_mean": (output_count, spec.d_out),
            "output_scale": (output_count,),
        }

    def select_rows(self, name: str, row_count: int) -> RowSelection:
        """Locate the `row_count` rows of this rank's weight or optimizer state `name` in the whole tensor."""
        if not self.partition or not row_count:
            return RowSelection(tuple(range(row_count)), row_count)
        if name.startswith("w_dec"):
            return RowSelection(self.decoder_matrices, len(self.spec.decoder.connections))
        return RowSelection(self.decoded_groups[:row_count], self.spec.group_count)

    def start_group_sum(self, values: Tensor, layer_axis: DistributedContext) -> Callable[[], Tensor]:
        """Start summing `values` over the layer axis, and return a function that waits for [decoded groups, ...].

        Args:
            values: A row for each of `decoded_groups`; or for each of `groups`, which makes the sum a gather.
        """
        if not self.remote_groups:
            return lambda: values
        indices = get_index_tensor(self.decoded_groups, values.device)
        totals = values.new_zeros(len(indices), *values.shape[1:]).index_copy_(0, indices[: len(values)], values)
        wait = layer_axis.all_reduce_sum_async(totals)
        return lambda: (wait(), totals.index_select(0, indices))[1]

    def start_norm_sum(self, partial_norms: Tensor, layer_axis: DistributedContext) -> Callable[[], Tensor]:
        """Like `start_group_sum`, from decoder norms over this rank's matrices to norms over all matrices."""
        if not self.remote_groups:
            return lambda: partial_norms
        wait = self.start_group_sum(partial_norms.square(), layer_axis)
        return lambda: wait().sqrt_()

    def gather_features(self, values: Tensor, feature_axis: DistributedContext) -> Tensor:
        """Gather `values`, [groups, local features], into [groups, all features]."""
        gathered = values.new_zeros(len(values), self.spec.features)
        gathered[:, self.features.start : self.features.stop] = values
        return feature_axis.all_reduce_sum(gathered)
