"""First moments for only the most frequently active features. For a rare feature, momentum only delays its step."""

import math

import torch
from torch import Tensor

from dictlearn_kernels.adam import gather_by_slot

from ..dictionary.module import Dictionary
from ..dictionary.spec import DictionarySpec
from ..mesh import Mesh
from ..storage.shards import ShardedTensorReader

FEATURES_PER_SLOT = 16
ACTIVATIONS_PER_SLOT = 400  # Per step. Every feature that is active this often then has momentum.
MIN_COUNTED_TOKENS = 1024  # A smaller batch takes more steps on the same tokens, and needs as much momentum.
SELECTION_INTERVAL = 16  # In steps. Before it first elapses, the features are selected at each power of two.
RATE_SMOOTHING = 0.1
CAPACITY_MARGIN = 1.1  # When a pool grows, so that it seldom grows again.
SLOTS_KEY, RATES_KEY = "momentum_slots", "activation_rates"


def count_slots(spec: DictionarySpec, target_l0: float, batch_size: int) -> int:
    """Return how many features of each group have momentum.

    Features that are active on many tokens of a batch have correlated gradients, and without momentum the sum of their
    steps oscillates. So a dictionary that is small for its L0 and batch size gets more than a sixteenth.
    """
    activation_count = max(batch_size, MIN_COUNTED_TOKENS) * target_l0 / spec.group_count
    slot_count = max(spec.features / FEATURES_PER_SLOT, activation_count / ACTIVATIONS_PER_SLOT)
    return min(spec.features, math.ceil(slot_count))


class MomentumPool:
    """The first moments of `w_enc` and `w_dec`, for the same features of each group on any number of ranks.

    A CUDA graph reads the tensors, so they move only if a feature shard needs more slots than it has.

    Attributes:
        slots: int32 [decoded groups, local features]: each feature's row of `moments`, or -1.
        rates: [groups, local features]: a moving average of each feature's activations per step.
        moments: [matrices, slots, width], by the key of the checkpoint.
    """

    def __init__(self, dictionary: Dictionary, slot_count: int, mesh: Mesh) -> None:
        self.shard, self.mesh = dictionary.shard, mesh
        shape = len(self.shard.decoded_groups), len(self.shard.features)
        self.slots = dictionary.b_enc.new_full(shape, -1, dtype=torch.int32)
        self.rates = torch.zeros_like(dictionary.b_enc)
        self.slot_count = slot_count  # Per group, over all ranks.
        local_count = -(-slot_count // mesh.feature_axis.world_size)
        matrices = {"w_enc.mean": dictionary.w_enc, "w_dec.mean": dictionary.w_dec}
        self.moments = {key: torch.zeros_like(weight[:, :local_count]) for key, weight in matrices.items()}

    @property
    def capacity(self) -> int:
        """The number of slots of each group on this rank. It changes whenever `moments` are reallocated."""
        return self.moments["w_enc.mean"].shape[1]

    def record_activations(self, activation_counts: Tensor) -> None:
        self.rates.lerp_(activation_counts, RATE_SMOOTHING).clamp_(min=1e-30)  # Denormals are slow.

    def is_selection_due(self, step: int) -> bool:
        return step % SELECTION_INTERVAL == 0 or step.bit_count() == 1

    def select_largest(self, scores: Tensor) -> Tensor:
        """Return the mask, [groups, local features], of each group's `slot_count` largest `scores`, over all ranks."""
        order, local = scores.argsort(dim=1, descending=True, stable=True), self.shard.features
        is_largest = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, order[:, : self.slot_count], True)
        return is_largest[:, local.start : local.stop]

    def find_frequent_features(self) -> Tensor:
        """Return the mask, [decoded groups, local features], of the features that should have momentum."""
        rates = self.shard.start_group_sum(self.rates, self.mesh.layer_axis)()
        return self.select_largest(self.shard.gather_features(rates, self.mesh.feature_axis))

    def assign_slots(self, is_selected: Tensor) -> None:
        """Give a slot to exactly the features of `is_selected`. One that had none starts with zero momentum."""
        slots = torch.where(is_selected, is_selected.cumsum(1) - 1, -1)
        slot_count = self.capacity
        if self.mesh.feature_axis.world_size > 1 and (required_count := 1 + int(slots.max())) > slot_count:
            slot_count = min(math.ceil(CAPACITY_MARGIN * required_count), self.slot_count, slots.shape[1])
        sources = gather_by_slot(self.slots, slots, slot_count)
        is_kept, sources = (sources >= 0)[..., None], sources.clamp(min=0)
        for key, previous in self.moments.items():
            if previous.shape[1] != slot_count:
                self.moments[key] = previous.new_empty(len(previous), slot_count, previous.shape[2])
            connectivity = self.shard.get_connectivity(key)
            for group in range(len(connectivity.spans)):
                matrices = connectivity.get_matrix_slice(group)
                rows = previous[matrices].index_select(1, sources[group])
                torch.mul(rows, is_kept[group], out=self.moments[key][matrices])
        self.slots.copy_(slots)

    def read_moments(self, reader: ShardedTensorReader) -> None:
        """Read the first moments of a checkpoint. On entry, `slots` indexes those in each feature's own file."""
        saved_slots, local = self.slots.clone(), self.shard.features
        self.slots.fill_(-1)
        self.assign_slots(saved_slots >= 0)
        features = torch.arange(local.start, local.stop, device=saved_slots.device)
        for file in reader.files:
            is_in_file = (saved_slots >= 0) & (features >= file.features.start) & (features < file.features.stop)
            for key, moments in self.moments.items() if is_in_file.any() else ():
                saved_indices = self.shard.select_rows(key, len(moments)).indices
                for index, (group, _) in enumerate(self.shard.get_connectivity(key).connections):
                    rows = file.read_tensor(key, saved_indices[index])[saved_slots[group, is_in_file[group]].cpu()]
                    moments[index, self.slots[group, is_in_file[group]]] = rows.to(moments)
