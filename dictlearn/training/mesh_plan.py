"""Choosing the mesh of a run from estimates of each rank's work, weights and traffic."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from ..activations.sources import Layout
from ..config.schema import Config
from ..dictionary.shard import DictionaryShard
from ..dictionary.spec import DictionarySpec
from ..errors import UserError
from ..mesh import LayerPartition
from .candidate_exchange import get_index_dtype
from .sweep import SweepEntry

MAX_IMBALANCE = 0.15  # Of the busiest layer group's work or weights, over the mean.
CANDIDATES_PER_ACTIVE = 2.0  # An upper estimate. Trained JumpReLU dictionaries have about 1.4.
GPU_COST_PER_SECOND = 1e14
LINK_SPEEDS = {"NVLink": 450e9, "50 GB/s": 50e9}  # Bytes per second in each direction. NVLink's is an H100's.


class StepCosts(NamedTuple):
    """The costs of a training step, in multiply-adds of the language model."""

    encoder_weight: float  # Per encoder weight and token.
    active_weight: float  # Per weight that an active feature reads or writes.
    updated_weight: float  # Per weight and step.
    launch: float  # Per step.


# CPU costs are measured. GPU costs are estimated from H100 throughput, with the model at GPU_COST_PER_SECOND.
STEP_COSTS = {"cpu": StepCosts(1.0, 20.0, 150.0, 0.0), "cuda": StepCosts(0.35, 100.0, 500.0, 5e10)}


def count_parameters(shard: DictionaryShard) -> int:
    """Return the number of trainable parameters of `shard`."""
    shapes = shard.get_tensor_shapes()
    return sum(math.prod(shape) for name, shape in shapes.items() if not name.startswith(("input", "output")))


def estimate_step_cost(shard: DictionaryShard, target_l0: float, batch_size: int, device_type: str) -> float:
    """Return the cost of a step on `shard`, in the units of `StepCosts`, if the L0 is equal in all groups."""
    costs, spec, weight_count = STEP_COSTS[device_type], shard.spec, count_parameters(shard)
    token_cost = costs.encoder_weight * len(shard.groups) * len(shard.features) * spec.group_width
    token_cost += costs.active_weight * target_l0 * weight_count / (spec.group_count * spec.features)
    return batch_size * token_cost + costs.updated_weight * weight_count + costs.launch


class MeshPlan(NamedTuple):
    """A mesh, with estimates for one step of its busiest rank."""

    partition: LayerPartition
    shard_count: int
    imbalance: float = 0.0
    traffic_bytes: float = 0.0
    gpu_seconds: float = 0.0  # Without the traffic.

    @property
    def group_count(self) -> int:
        return len(self.partition) or 1

    @property
    def world_size(self) -> int:
        return self.group_count * self.shard_count

    def list_shards(self, spec: DictionarySpec) -> list[DictionaryShard]:
        """Return the largest shard of each layer group."""
        return DictionaryShard(spec, range(-(-spec.features // self.shard_count)), self.partition).peers

    def estimate_step_seconds(self, bytes_per_second: float) -> float:
        """Return the time of a step on H100s, assuming that none of its traffic overlaps with it."""
        return self.gpu_seconds + self.traffic_bytes / bytes_per_second


@cache
def partition_layers(loads: tuple[tuple[float, ...], ...], group_count: int) -> tuple[LayerPartition, float]:
    """Divide layers into groups with nearly equal sums of each kind of `loads`, [layers, kinds].

    Returns:
        The groups, and the largest relative excess of a group's load over the mean.
    """
    shares = np.array(loads) * group_count / np.sum(loads, 0)
    owners, totals = np.zeros(len(shares), int), np.zeros((group_count, shares.shape[1]))
    for layer in np.argsort(-shares.sum(1), kind="stable"):
        owners[layer] = totals.sum(1).argmin()
        totals[owners[layer]] += shares[layer]
    while True:  # Swap two layers, or move one, while that lowers the sum of squared loads.
        best_gain, best_swap = 1e-9, None
        for layer, group in product(range(len(shares)), range(group_count)):
            difference = totals[owners[layer]] - totals[group]
            for other in [*np.flatnonzero(owners == group), None]:
                moved = shares[layer] - (0 if other is None else shares[other])
                if (gain := moved @ (difference - moved)) > best_gain:
                    best_gain, best_swap = gain, (layer, group, other, moved)
        if not best_swap:
            break
        layer, group, other, moved = best_swap
        totals[owners[layer]] -= moved
        totals[group] += moved
        if other is not None:
            owners[other] = owners[layer]
        owners[layer] = group
    groups = sorted(tuple(np.flatnonzero(owners == group).tolist()) for group in range(group_count))
    return tuple(groups), float(totals.max()) - 1


def _estimate_traffic(
    entries: Sequence[SweepEntry], plan: MeshPlan, config: Config, layout: Layout, layer_group: int
) -> float:
    """Return the bytes that a rank of `layer_group` sends in a step. An all-reduce sends 2·(n − 1)/n of its data."""
    batch_size, group_count, shard_count = config.batch_size, plan.group_count, plan.shard_count
    shards = [plan.list_shards(entry.spec)[layer_group] for entry in entries]
    site_fraction = len(shards[0].slots) / len(layout.writes)
    total = batch_size / plan.world_size * layout.token_bytes * (shard_count - site_fraction)
    for (_, spec, target_l0, _), shard in zip(entries, shards):
        residual_bytes = batch_size * (1 + len(spec.nesting)) * len(shard.slots) * spec.d_out * layout.dtype.itemsize
        total += 2 * (shard_count - 1) / shard_count * residual_bytes
        if shard.remote_groups:
            feature_count = spec.group_count * len(shard.features)
            entry_bytes = 4 + get_index_dtype(feature_count * batch_size).itemsize
            group_entries = CANDIDATES_PER_ACTIVE * target_l0 * batch_size / (spec.group_count * shard_count)
            bytes_per_entry = entry_bytes * len(shard.groups) * (group_count - 1) + 4 * len(shard.remote_groups)
            total += group_entries * bytes_per_entry
            total += 2 * (group_count - 1) / group_count * 4 * feature_count  # The decoder's norms.
    return total


def _plan_mesh(
    entries: Sequence[SweepEntry],
    config: Config,
    layout: Layout,
    device: torch.device,
    group_count: int,
    shard_count: int,
) -> MeshPlan:
    def measure_loads(plan: MeshPlan, device_type: str) -> np.ndarray:
        """Return the step cost and the parameter count of each layer group, [layer groups, 2]."""
        loads = np.zeros((plan.group_count, 2))
        for _, spec, l0, _ in entries:
            for load, shard in zip(loads, plan.list_shards(spec)):
                load += estimate_step_cost(shard, l0, config.batch_size, device_type), count_parameters(shard)
        return loads

    plan = MeshPlan((), shard_count)
    if group_count > 1:
        single_layers = MeshPlan(tuple((layer,) for layer in range(entries[0].spec.group_count)), shard_count)
        loads = measure_loads(single_layers, device.type) - (len(entries) * STEP_COSTS[device.type].launch, 0)
        partition, imbalance = partition_layers(tuple(map(tuple, loads.tolist())), group_count)
        plan = MeshPlan(partition, shard_count, imbalance)
    return plan._replace(
        traffic_bytes=max(_estimate_traffic(entries, plan, config, layout, index) for index in range(group_count)),
        gpu_seconds=measure_loads(plan, "cuda")[:, 0].max() / GPU_COST_PER_SECOND,
    )


def choose_mesh(
    entries: Sequence[SweepEntry], config: Config, layout: Layout, device: torch.device, world_size: int
) -> MeshPlan:
    """Return the mesh of train.layer_groups, or by default the balanced one with the least traffic."""
    group_counts = [count for count in range(1, entries[0].spec.group_count + 1) if world_size % count == 0]
    if requested := config.train.layer_groups:
        if requested not in group_counts:
            raise UserError(
                f"train.layer_groups is {requested}, expected one of {group_counts}: it must divide the {world_size} "
                f"ranks, and not exceed the dictionary's {entries[0].spec.group_count} groups of features"
            )
        return _plan_mesh(entries, config, layout, device, requested, world_size // requested)
    plans = [_plan_mesh(entries, config, layout, device, count, world_size // count) for count in group_counts]
    return min((plan for plan in plans if plan.imbalance <= MAX_IMBALANCE), key=lambda plan: plan.traffic_bytes)
