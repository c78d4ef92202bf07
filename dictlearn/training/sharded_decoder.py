"""The decoder's forward and backward passes on one rank of a mesh."""

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dictlearn_kernels import AdamUpdate, BackwardOutput, LayerConnectivity, Pattern, SparsePattern

from ..dictionary.module import Dictionary
from ..mesh import Mesh
from .candidate_exchange import CandidateExchange
from .feature_order import compute_levels

MAX_DECODE_STAGES = 4


class DecoderPart(NamedTuple):
    """The decoder matrices of this rank's own groups, or of the remote ones."""

    groups: slice  # Of `DictionaryShard.decoded_groups`.
    matrices: slice
    connectivity: LayerConnectivity
    levels: Tensor  # [groups, features]: each feature's level in a nested dictionary.


class ShardedDecoder:
    """Applies this rank's decoder matrices to the candidates of every layer group.

    The rank's own candidates are decoded while the others arrive. In the backward pass the order is reversed, so that
    the others' gradients travel while the rank computes its own.

    Each (token, level) of a nested dictionary is a row of its own for the kernels, so one pass decodes every level.
    """

    def __init__(self, dictionary: Dictionary, mesh: Mesh) -> None:
        self.dictionary, shard = dictionary, dictionary.shard
        self.level_count = len(dictionary.spec.nesting) + 1
        self.exchange = CandidateExchange(shard, mesh.layer_axis) if shard.remote_groups else None
        self._own = self._create_part(slice(0, len(shard.groups)))
        self._remote = self._create_part(slice(len(shard.groups), len(shard.decoded_groups)))
        self._remote_entries: tuple[Pattern, Tensor] | None = None
        slot_count = len(shard.slots)
        stage_count = min(MAX_DECODE_STAGES, slot_count) if mesh.feature_axis.world_size > 1 else 1
        bounds = pairwise(slot_count * stage // stage_count for stage in range(stage_count + 1))
        last_part = self._remote if self.exchange else self._own
        self._stages = [(slice(*pair), last_part.connectivity.restrict_slots(range(*pair))) for pair in bounds]

    def _create_part(self, groups: slice) -> DecoderPart:
        dictionary, spans = self.dictionary, self.dictionary.shard.decoder.spans
        first_matrix, last_matrix = (sum(map(len, spans[:bound])) for bound in (groups.start, groups.stop))
        levels = compute_levels(dictionary.spec.nesting, dictionary.shard.features, dictionary.b_dec.device)
        connectivity = LayerConnectivity(spans[groups])
        return DecoderPart(groups, slice(first_matrix, last_matrix), connectivity, levels.repeat(len(spans[groups]), 1))

    def prepare(self, entry_count: int, token_count: int) -> Hashable:
        """Call this before each `decode`. It returns what the step's replay key must include."""
        return self.exchange and self.exchange.prepare(entry_count, token_count)

    def _split_levels(self, part: DecoderPart, pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
        if self.level_count == 1:
            return pattern, values
        levels = part.levels, self.level_count
        return pattern.split_levels(*levels), pattern.split_values(values, *levels)

    def decode(self, pattern: Pattern, acts: Tensor, rows: Tensor) -> Iterator[slice]:
        """Add the decoded features to `rows`, [local sites, tokens·levels, d_out], and yield each finished range."""
        kernels, weight, part = self.dictionary.kernels, self.dictionary.w_dec, self._own
        if self.exchange:
            assert isinstance(pattern, SparsePattern)
            receive_candidates = self.exchange.start_candidates(pattern, acts)
            kernels.decode(*self._split_levels(part, pattern, acts), weight[part.matrices], part.connectivity, rows)
            part, self._remote_entries = self._remote, receive_candidates()
            pattern, acts = self._remote_entries
        pattern, acts = self._split_levels(part, pattern, acts)
        for slots, connectivity in self._stages:
            if connectivity.connections:
                kernels.decode(pattern, acts, weight[part.matrices], connectivity, rows[slots])
            yield slots

    def backward(
        self, pattern: Pattern, acts: Tensor, scales: Tensor, upstream: Tensor, decay: Tensor, adam: AdamUpdate | None
    ) -> BackwardOutput:
        """Run the backward pass of the last `decode`. The dot products are summed over all layer groups.

        Args:
            scales: [tokens]. They multiply `upstream` in the weights' gradient, but not in the dot products.
            upstream: [local sites, tokens·levels, d_out].
            decay: [decoded groups, features]. This multiple of the decoder is added to its gradient.
        """

        def run_part(part: DecoderPart, pattern: Pattern, acts: Tensor) -> BackwardOutput:
            weight = self.dictionary.w_dec[part.matrices]
            if not len(weight):  # Every remote group reads a later layer than any that this rank writes to.
                return BackwardOutput(torch.zeros_like(acts), None if adam else weight.float())
            values = acts * pattern.gather_by_token(scales.expand(pattern.shape[0], -1))
            part_adam = adam and adam.select_groups(part.groups, part.matrices)
            dots, grad = self.dictionary.kernels.backward(
                *self._split_levels(part, pattern, values),
                upstream, weight, part.connectivity, decay[part.groups], part_adam, dots=True,
            )  # fmt: skip
            return BackwardOutput(pattern.merge_values(dots, part.levels) if self.level_count > 1 else dots, grad)

        if not self.exchange:
            return run_part(self._own, pattern, acts)
        assert self._remote_entries
        remote = run_part(self._remote, *self._remote_entries)
        add_gradients = self.exchange.start_gradients(remote.dots)
        own = run_part(self._own, pattern, acts)
        grad = None if own.grad is None or remote.grad is None else torch.cat([own.grad, remote.grad])
        return BackwardOutput(add_gradients(own.dots), grad)
