"""Collective operations over the processes of one run. With a single process every collective is a no-op."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import Interrupted, UserError
from .rendezvous import init_default_group

T = TypeVar("T")

# An all-to-all gather sends `world_size` copies of each shard. Shards of a random batch are below
# MAX_SHARD_RATIO times their mean length plus SHARD_LENGTH_MARGIN; a longer one is broadcast instead.
MAX_SHARD_RATIO, SHARD_LENGTH_MARGIN = 1.5, 32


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

    def all_reduce_sum_async(self, tensor: Tensor, wire_dtype: torch.dtype | None = None) -> Callable[[], object]:
        """Start summing `tensor` over all ranks, in place. Call the returned function before reading `tensor`.

        Args:
            wire_dtype: The dtype that is sent; by default that of `tensor`.
        """
        if self.world_size == 1:
            return lambda: None
        wire_tensor = tensor.to(wire_dtype or tensor.dtype)
        work = dist.all_reduce(wire_tensor, group=self.group, async_op=True)
        return lambda: (work.wait(), wire_tensor is tensor or tensor.copy_(wire_tensor))

    def all_gather_concat_async(self, shard: Tensor, bounds: list[int]) -> Callable[[], Tensor]:
        """Start concatenating the ranks' shards along dimension 1. Shards of unequal length are sent without padding.

        Args:
            bounds: Rank r has the indices from bounds[r] up to bounds[r + 1].

        Returns:
            A function that waits for the result, which is not contiguous.
        """
        if self.world_size == 1:
            return lambda: shard
        lengths = [stop - start for start, stop in pairwise(bounds)]
        rows = shard.transpose(0, 1)
        output = rows.new_empty(bounds[-1], *rows.shape[1:])
        if max(lengths) > MAX_SHARD_RATIO * bounds[-1] / self.world_size + SHARD_LENGTH_MARGIN:
            parts = output.split(lengths)
            parts[self.rank].copy_(rows)
            requests = [
                dist.broadcast(part, rank, self.group, async_op=True) for rank, part in enumerate(parts) if len(part)
            ]
        else:
            copies, send_lengths = rows.repeat(self.world_size, 1, 1), [len(rows)] * self.world_size
            requests = [dist.all_to_all_single(output, copies, lengths, send_lengths, self.group, async_op=True)]

        def wait() -> Tensor:
            for request in requests:
                request.wait()
            return output.transpose(0, 1)

        return wait

    def all_gather_concat(self, shard: Tensor) -> Tensor:
        """Concatenate the ranks' shards, which have equal shapes, along the last dimension."""
        if self.world_size == 1:
            return shard
        shards = [torch.empty_like(shard) for _ in range(self.world_size)]
        dist.all_gather(shards, shard.contiguous(), self.group)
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
    backend = "cpu:gloo,cuda:nccl" if is_gpu else "gloo"
    if dist.is_initialized():
        group = dist.new_group(backend=backend)  # The caller's group may have only NCCL.
    else:
        init_default_group(backend)
        group = dist.group.WORLD
    try:
        yield DistributedContext(dist.get_rank(), world_size, local_device, group)
    except BaseException:
        # Destroying a group waits for NCCL's pending collectives, which a failed rank never joins.
        (dist.distributed_c10d._abort_process_group if is_gpu else dist.destroy_process_group)(group)
        raise
    dist.destroy_process_group(group)
