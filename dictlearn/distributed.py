"""Collective operations over the processes of one run. With a single process every collective is a no-op."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import Interrupted, UserError
from .graph_breaks import run_outside_graph
from .rendezvous import init_default_group

T = TypeVar("T")
Wait = Callable[[], object]  # Returns when a collective's result can be read.
Transfers = Sequence[tuple[int, Tensor]]  # Each is the other rank and a tensor.


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device, and the world size and process group of the run."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: dist.ProcessGroup | None = None  # Uses gloo for CPU tensors and objects, and NCCL for GPU tensors.

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_shard_range(self, count: int) -> range:
        """Return this rank's shard of range(count). The shards differ in length by at most one."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks, in place. Return `tensor`."""
        self.all_reduce_sum_async(tensor)()
        return tensor

    def all_reduce_sum_async(self, tensor: Tensor, wire_buffer: Tensor | None = None) -> Wait:
        """Start summing `tensor` over all ranks, in place. Call the returned function before reading `tensor`.

        Args:
            wire_buffer: A tensor of the same shape, in whose dtype the values are sent.
        """
        if self.world_size == 1:
            return lambda: None
        sent = tensor if wire_buffer is None else wire_buffer.copy_(tensor)
        wait = self._start_requests(lambda: [dist.all_reduce(sent, group=self.group, async_op=True)])
        return lambda: (wait(), sent is tensor or tensor.copy_(sent))

    def exchange_async(self, sends: Transfers, receives: Transfers) -> Wait:
        """Start an all-to-all of contiguous tensors. Transfers between two ranks are matched in order.

        Unlike `all_to_all_single`, this sends one tensor to several ranks without copying it.
        """
        local_sends, local_receives = ([t for rank, t in side if rank == self.rank] for side in (sends, receives))
        for source, destination in zip(local_sends, local_receives, strict=True):
            destination.copy_(source)
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=rank)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in transfers
            if rank != self.rank and tensor.numel()
        ]
        return self._start_requests(lambda: dist.batch_isend_irecv(operations)) if operations else lambda: None

    def _start_requests(self, start: Callable[[], list[Any]]) -> Wait:
        """Call `start`, and return a function that waits for its requests. Neither is part of a CUDA graph."""
        requests: list[Any] = []

        def wait_for_requests() -> None:
            while requests:
                requests.pop().wait()

        run_outside_graph(lambda: requests.extend(start()))
        return lambda: run_outside_graph(wait_for_requests)

    def all_gather_concat(self, shard: Tensor) -> Tensor:
        """Concatenate the ranks' shards, which have equal shapes, along the last dimension."""
        if self.world_size == 1:
            return shard
        sent, shards = shard.contiguous(), list(shard.new_empty(self.world_size, *shard.shape))
        self._start_requests(lambda: [dist.all_gather(shards, sent, self.group, async_op=True)])()
        return torch.cat(shards, -1)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_object(self, value: T | None) -> T:
        """Return rank 0's `value` on every rank."""
        values: list[Any] = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank. This uses host memory, so it never waits for a GPU."""
        return bool(self.all_reduce_sum(torch.tensor([int(flag)])))

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """If the body raises UserError, OSError or Interrupted on any rank, raise it on every rank.

        Exiting is a barrier. The body must not call a collective: a rank that raised would skip it, and the others
        would hang.
        """
        local_error: Exception | None = None
        try:
            yield
        except (UserError, OSError, Interrupted) as error:
            local_error = error
        for rank_error in self.all_gather_object(local_error):
            if rank_error:
                raise local_error or rank_error


def resolve_device_type(device: str) -> str:
    """Return "cuda" or "cpu" for `device`, a value of train.device."""
    return "cuda" if device == "cuda" or (device == "auto" and torch.cuda.is_available()) else "cpu"


def get_backend_name(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


@contextmanager
def open_group(group: Any, device: torch.device) -> Iterator[DistributedContext]:
    """Yield the context of the process group `group`, and destroy the group on exit."""
    ranks = DistributedContext(group.rank(), group.size(), device, group)
    try:
        # NCCL connects in the first call, which needs every rank. A rank with nothing to exchange would skip it.
        ranks.all_reduce_sum(torch.zeros(1, device=device))
        yield ranks
    except BaseException:
        # Destroying a group waits for NCCL's pending collectives, which a failed rank never joins.
        (dist.distributed_c10d._abort_process_group if device.type == "cuda" else dist.destroy_process_group)(group)
        raise
    dist.destroy_process_group(group)


@contextmanager
def start_ranks(device: str = "auto") -> Iterator[DistributedContext]:
    """Connect to the other ranks if torchrun started this process. The caller's default group is left unchanged."""
    world_size, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    is_gpu = resolve_device_type(device) == "cuda"
    if is_gpu and local_rank >= torch.cuda.device_count():
        raise UserError(f"there is no GPU {local_rank}; lower --nproc-per-node, or set train.device to cpu")
    local_device = torch.device("cuda", local_rank) if is_gpu else torch.device("cpu")
    if is_gpu:
        torch.cuda.set_device(local_device)
    if world_size == 1:
        yield DistributedContext(device=local_device)
        return
    backend = get_backend_name(local_device)
    if dist.is_initialized():
        group = dist.new_group(backend=backend)  # The caller's group may have only NCCL.
    else:
        init_default_group(backend)
        group = dist.group.WORLD
    with open_group(group, local_device) as ranks:
        yield ranks
