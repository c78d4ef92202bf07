"""Total and free memory of the host and the GPU."""

import os
from pathlib import Path

import torch

ASSUMED_GPU_BYTES = 80 * 10**9  # For a dry run on a machine without a GPU.


def read_cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limits, in bytes, of this process's control group and its ancestors, in cgroup v1 or v2."""
    membership = root / "proc/self/cgroup"
    files: list[Path] = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            relative = Path(cgroup.lstrip("/"))
            files += [root / "sys/fs/cgroup" / mount / ancestor / name for ancestor in (relative, *relative.parents)]
    limits = [text for file in files if os.access(file, os.R_OK) for text in file.read_text().split()]
    return [int(limit) for limit in limits if limit.isdigit()]


def _read_slurm_limits() -> list[int]:
    """Return the job's memory limits in bytes. Without cgroups, SLURM enforces --mem by polling its processes."""
    names = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"
    per_node, per_cpu, cpu_count = (int(os.environ.get(name, 0)) for name in names)
    return [megabytes << 20 for megabytes in (per_node, per_cpu * cpu_count) if megabytes]


def get_host_memory() -> int:
    """Return the host memory per rank in bytes: physical memory, or the container's or job's limit if it is lower."""
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    node_bytes = min([physical_bytes, *read_cgroup_limits(), *_read_slurm_limits()])
    return node_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_gpu_memory(device: torch.device) -> int:
    """Return the total memory of `device` in bytes, or ASSUMED_GPU_BYTES if CUDA is unavailable."""
    return torch.cuda.get_device_properties(device).total_memory if torch.cuda.is_available() else ASSUMED_GPU_BYTES


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate, under the host's, container's and `ulimit`'s limits."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    import resource

    import psutil

    usage = psutil.Process().memory_info()
    free_bytes = [psutil.virtual_memory().available, get_host_memory() - usage.rss]
    for rlimit, used in (resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, getattr(usage, "data", usage.rss)):
        if (limit := resource.getrlimit(rlimit)[0]) != resource.RLIM_INFINITY:
            free_bytes.append(limit - used)
    return min(free_bytes)
