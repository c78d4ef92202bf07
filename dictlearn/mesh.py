"""The ranks of a run as a mesh of layer groups × feature shards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from .distributed import DistributedContext, get_backend_name, open_group

# The ascending layers of each layer group, as indices into a dictionary's sites. Empty if there is one layer group.
LayerPartition = tuple[tuple[int, ...], ...]
AXIS_NAMES = "layer_group", "feature_shard"


@dataclass(frozen=True)
class Mesh:
    """One rank's view of the mesh. The default is a single process on the CPU.

    Attributes:
        world: All ranks. The shards of a layer group are consecutive, so that they share a node.
        layer_axis: The ranks that have this rank's features of the other layers. They exchange candidates.
        feature_axis: The ranks that have the other features of this rank's layers. They sum reconstructions.
    """

    world: DistributedContext = field(default_factory=DistributedContext)
    layer_axis: DistributedContext = field(default_factory=DistributedContext)
    feature_axis: DistributedContext = field(default_factory=DistributedContext)
    partition: LayerPartition = ()

    @classmethod
    def from_device(cls, device: torch.device | str) -> Mesh:
        """Return the mesh of a single process."""
        ranks = DistributedContext(device=torch.device(device))
        return cls(ranks, ranks, ranks)

    @property
    def device(self) -> torch.device:
        return self.world.device

    def average_sites(self, values: Tensor) -> float:
        """Return the mean of `values`, [local sites, ...], over the sites of all layer groups."""
        return float(torch.cat(self.layer_axis.all_gather_object(values.cpu())).mean())


@contextmanager
def open_mesh(ranks: DistributedContext, partition: LayerPartition) -> Iterator[Mesh]:
    """Create the process groups of the mesh that has the layer groups of `partition`, and destroy them on exit."""
    if ranks.world_size == 1:
        yield Mesh.from_device(ranks.device)
        return
    group_count = len(partition) or 1
    device_mesh = init_device_mesh(
        ranks.device.type,
        (group_count, ranks.world_size // group_count),
        mesh_dim_names=AXIS_NAMES,
        backend_override=dict.fromkeys(AXIS_NAMES, get_backend_name(ranks.device)),
    )
    with (
        open_group(device_mesh.get_group(0), ranks.device) as layer_axis,
        open_group(device_mesh.get_group(1), ranks.device) as feature_axis,
    ):
        yield Mesh(ranks, layer_axis, feature_axis, partition)
