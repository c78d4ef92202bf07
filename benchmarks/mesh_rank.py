"""Time one rank of a large mesh, on one device. The other ranks are simulated, and transfers are copies."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, cycle

import torch
from torch import Tensor

from dictlearn.activations.sources import Layout
from dictlearn.config.schema import Config
from dictlearn.dictionary.shard import DictionaryShard
from dictlearn.distributed import DistributedContext, Transfers, Wait
from dictlearn.mesh import Mesh
from dictlearn.tables import format_table
from dictlearn.training.candidate_exchange import get_index_dtype
from dictlearn.training.mesh_plan import LINK_SPEEDS, MeshPlan, choose_mesh
from dictlearn.training.replay import CudaGraphCapture
from dictlearn.training.sweep import SweepEntry
from dictlearn.training.train_step import DictionaryTrainer
from dictlearn_kernels import KernelDispatcher, SparsePattern

from .contenders import create_trainer
from .worker import measure_median_ms
from .workload import BANDWIDTH, SHAPES, THRESHOLD, Shape, Workload


@dataclass(frozen=True)
class SimulatedRanks(DistributedContext):
    """Peers that send the same candidates on every step, and zeros otherwise. Each call still splits a CUDA graph."""

    candidates: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # Each peer's indices and values.

    def all_reduce_sum_async(self, tensor: Tensor, wire_buffer: Tensor | None = None) -> Wait:
        if tensor.shape == (self.world_size,) and tensor.dtype == torch.int64:  # The counts of candidates.
            for rank, (indices, _) in self.candidates.items():
                tensor[rank] = len(indices)
        return self._start_requests(list)

    def exchange_async(self, sends: Transfers, receives: Transfers) -> Wait:
        if len(receives) == 2 * len(self.candidates):
            for rank, tensor in receives:
                tensor.copy_(self.candidates[rank][tensor.is_floating_point()])
        return self._start_requests(list)


def plan_mesh(work: Workload, world_size: int) -> MeshPlan:
    """Return the mesh that a run on GPUs would choose."""
    spec = work.spec
    layout = Layout(spec.reads, spec.writes, spec.d_in, spec.d_out, dtype=torch.bfloat16)
    config = Config().override({"train.batch_size": work.shape.tokens})
    return choose_mesh([SweepEntry("timed", spec, work.shape.l0, 0)], config, layout, torch.device("cuda"), world_size)


def find_peer_candidates(work: Workload, shard: DictionaryShard) -> tuple[Tensor, Tensor]:
    """Return the indices and values that the rank of `shard` sends."""
    dtype = torch.bfloat16 if work.device == "cuda" else torch.float32
    dictionary, (batch, _) = work.create_dictionary(dtype, shard), work.create_batches(len(shard.groups))
    cutoff = dictionary.threshold - BANDWIDTH / 2
    kernels = KernelDispatcher(work.device, dtype=dtype, crossover=1.0)
    pattern, pre = kernels.encode(batch.inputs, dictionary.w_enc, dictionary.b_enc, cutoff)
    assert isinstance(pattern, SparsePattern)
    group_size = work.shape.tokens * len(shard.features)
    indices = pattern.flat_indices + group_size * sum(map(len, shard.partition[: shard.layer_group]))
    return indices.to(get_index_dtype(group_size * shard.spec.group_count)), pre * (pre > THRESHOLD)


def create_rank_trainer(work: Workload, plan: MeshPlan, layer_group: int, backend: str = "auto") -> DictionaryTrainer:
    """Create the trainer of the first rank of `layer_group`."""
    device, shards = torch.device(work.device), plan.list_shards(work.spec)
    candidates = {rank: find_peer_candidates(work, shard) for rank, shard in enumerate(shards) if rank != layer_group}
    layer_axis = SimulatedRanks(layer_group, plan.group_count, device, candidates=candidates)
    feature_axis = SimulatedRanks(0, plan.shard_count, device) if plan.shard_count > 1 else DistributedContext()
    world = replace(layer_axis, world_size=plan.world_size, candidates={})
    return create_trainer(work, backend, mesh=Mesh(world, layer_axis, feature_axis, plan.partition))


def measure_rank(work: Workload, plan: MeshPlan, layer_group: int, seconds: float) -> dict[str, object]:
    trainer, steps = create_rank_trainer(work, plan, layer_group), count(1)
    shard, is_gpu = trainer.dictionary.shard, work.device == "cuda"
    batches = cycle(work.create_batches(len(shard.slots)))
    if is_gpu:
        trainer.replays.capture = CudaGraphCapture()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(4):  # Each batch's step is captured on its second use.
        trainer.step(next(batches), next(steps))
    ms = measure_median_ms(lambda: trainer.step(next(batches), next(steps)), seconds)
    row = {"layer group": layer_group, "layers": len(shard.groups), "matrices": len(shard.decoder_matrices), "ms": ms}
    memory = {"peak GB": torch.cuda.max_memory_allocated() / 1e9} if is_gpu else {}
    return {**row, "replayed steps": trainer.replays.replay_count, **memory}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mesh_rank", description=__doc__)
    parser.add_argument("--shape", default="mesh-qwen3-8b", help="a name, or layers,d_model,features,tokens,L0")
    parser.add_argument("--kind", default="clt", choices=["clt", "wcc"])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--groups", type=int, nargs="+", help="the layer groups to time; default: all")
    parser.add_argument("--seconds", type=float, default=1, help="measurement time per rank")
    arguments = parser.parse_args(argv)
    shape = SHAPES.get(arguments.shape) or Shape(*map(int, arguments.shape.split(",")))
    work = Workload(shape, arguments.kind, "jumprelu", "cuda" if torch.cuda.is_available() else "cpu")
    plan = plan_mesh(work, arguments.ranks)
    rows = [measure_rank(work, plan, group, arguments.seconds) for group in arguments.groups or range(plan.group_count)]
    print(f"{work.kind}, {shape}, on {plan.group_count} layer groups × {plan.shard_count} feature shards")
    print(format_table(rows))
    transfers = (f"{1000 * plan.traffic_bytes / speed:.1f} ms on {name}" for name, speed in LINK_SPEEDS.items())
    print(f"Estimates: {1000 * plan.gpu_seconds:.0f} ms on an H100, and transfers of up to {', '.join(transfers)}")


if __name__ == "__main__":
    main()
