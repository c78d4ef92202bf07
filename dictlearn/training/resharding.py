"""Converting the tensors of a mesh into files that are sharded by feature alone, so that no format depends on it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dictionary.shard import DictionaryShard
from ..distributed import DistributedContext
from ..storage.shards import ShardContents, TensorPart
from .momentum import SLOTS_KEY

RowBounds = Callable[[int], Sequence[int]]  # For a matrix's global index, the rows at which each rank's share starts.


class Resharder:
    """Gives each rank on a layer axis every layer of a part of the axis's features. Every method is a collective."""

    def __init__(self, shard: DictionaryShard, layer_axis: DistributedContext) -> None:
        self.shard, self.ranks = shard, layer_axis
        self.bounds = [len(shard.features) * rank // layer_axis.world_size for rank in range(layer_axis.world_size + 1)]
        self.local = slice(*self.bounds[layer_axis.rank : layer_axis.rank + 2])

    def collect_contents(
        self, tensors: Mapping[str, Tensor], sharded: Collection[str], pooled: Mapping[str, Tensor] | None = None
    ) -> ShardContents:
        """Return the contents of this rank's file. Matrices are exchanged one at a time, as the parts are iterated.

        Args:
            sharded: The names of the tensors whose dimension 1 indexes features.
            pooled: Tensors whose dimension 1 indexes the momentum slots of `tensors`.
        """
        shard, pooled = self.shard, pooled or {}
        if not shard.partition:
            return ShardContents.from_tensors({**tensors, **pooled}, [*sharded, *pooled], shard.features)
        kept = {name: tensor for name, tensor in tensors.items() if name in sharded or shard.features.start == 0}
        vectors = {name: self._gather_groups(tensor) for name, tensor in kept.items() if tensor.ndim < 3}
        stacks: dict[str, tuple[Tensor, RowBounds]] = {}
        for name, stack in kept.items():
            if stack.ndim == 3:
                bounds = self.bounds if name in sharded else [0] + [stack.shape[1]] * self.ranks.world_size
                stacks[name] = stack, lambda _, bounds=bounds: bounds  # type: ignore[misc]
        if pooled:
            slot_bounds = self._renumber_slots(vectors[SLOTS_KEY])
            groups = {name: self._list_matrix_groups(name) for name in pooled}
            for name, stack in pooled.items():
                stacks[name] = stack, lambda index, name=name: slot_bounds[groups[name][index]]  # type: ignore[misc]
        vectors = {name: tensor[:, self.local] if name in sharded else tensor for name, tensor in vectors.items()}
        contents = ShardContents.from_tensors(vectors, sharded, shard.features[self.local])
        shapes = {name: self._get_stack_shape(name, *stacks[name]) for name in stacks}
        written = [name for name in stacks if name in sharded or name in pooled or contents.first_feature == 0]

        def iterate_parts() -> Iterator[TensorPart]:
            yield from contents.parts
            for name, (stack, get_bounds) in stacks.items():
                parts = self._exchange_matrices(name, stack, get_bounds, shapes[name][1])
                yield from (part for part in parts if part.name in written)

        layouts = {name: (shapes[name], stacks[name][0].dtype) for name in written}
        return ShardContents(contents.first_feature, {**contents.layouts, **layouts}, iterate_parts())

    def _gather_groups(self, tensor: Tensor) -> Tensor:
        """Return the rows of all groups, from those of each rank's own."""
        if not tensor.ndim:
            return tensor
        groups = list(self.shard.groups)
        gathered = tensor.new_zeros(self.shard.spec.group_count, *tensor.shape[1:])
        gathered[groups] = tensor[: len(groups)]
        return self.ranks.all_reduce_sum(gathered)

    def _list_matrix_groups(self, name: str) -> list[int]:
        spec = self.shard.spec
        return [group for group, _ in (spec.decoder if name.startswith("w_dec") else spec.encoder).connections]

    def _renumber_slots(self, slots: Tensor) -> list[list[int]]:
        """Make this rank's part of `slots`, which ascend, index its own file. Return each group's slot bounds."""
        bounds = pad((slots >= 0).cumsum(1), (1, 0))[:, self.bounds]
        local = slots[:, self.local]
        local.copy_(torch.where(local >= 0, local - bounds[:, self.ranks.rank, None], -1))
        return bounds.tolist()

    def _count_rows(self, bounds: Sequence[int]) -> int:
        return bounds[self.ranks.rank + 1] - bounds[self.ranks.rank]

    def _get_stack_shape(self, name: str, stack: Tensor, get_bounds: RowBounds) -> tuple[int, int, int]:
        matrix_count = self.shard.select_rows(name, len(stack)).row_count
        row_counts = [self._count_rows(get_bounds(index)) for index in range(matrix_count)]
        return matrix_count, max(row_counts, default=stack.shape[1]), stack.shape[2]

    def _exchange_matrices(
        self, name: str, stack: Tensor, get_bounds: RowBounds, row_count: int
    ) -> Iterator[TensorPart]:
        """Yield this rank's rows of every matrix, padded to `row_count`. In each round, every rank sends one matrix."""
        indices_by_rank = [
            peer.decoder_matrices if name.startswith("w_dec") else peer.groups if len(stack) else ()
            for peer in self.shard.peers
        ]
        for position in range(max(map(len, indices_by_rank))):
            indices = {
                rank: indices[position] for rank, indices in enumerate(indices_by_rank) if position < len(indices)
            }
            own_bounds = get_bounds(indices[self.ranks.rank]) if self.ranks.rank in indices else []
            sends = [(rank, stack[position, start:stop]) for rank, (start, stop) in enumerate(pairwise(own_bounds))]
            pieces = {rank: stack.new_zeros(row_count, stack.shape[2]) for rank in indices}
            receives = [(rank, pieces[rank][: self._count_rows(get_bounds(index))]) for rank, index in indices.items()]
            self.ranks.exchange_async(sends, receives)()
            del receives
            yield from (TensorPart(name, index, pieces.pop(rank)) for rank, index in indices.items())


@contextmanager
def complete_exchanges(files: Sequence[ShardContents]) -> Iterator[None]:
    """If the body fails to write `files`, which it does in order, run their other exchanges so that no rank hangs."""
    try:
        yield
    except OSError:
        for contents in files:
            for _ in contents.parts:
                pass
        raise
