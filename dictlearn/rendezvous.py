"""Process group initialization for the processes that torchrun started."""

import ipaddress
import os
import socket
import time
import uuid
from contextlib import suppress

import torch.distributed as dist

from .errors import UserError

POLL_SECONDS = 0.01
JOIN_TIMEOUT = dist.constants.default_pg_timeout


def _negotiate_attempt_id(store: dist.Store, rank: int, world_size: int) -> str:
    """Return an id that is unique to this launch of the workers, and the same on all ranks.

    torchrun's store may outlive a restart and contain the previous attempt's addresses. Its restart count cannot be the
    id, since each node has a separate count. So every rank posts a random request id, and rank 0 replies with its
    request id. A stale request from an earlier attempt also gets a reply, but never acknowledges it.
    """
    request = uuid.uuid4().hex
    if rank:
        store.set(f"request/{rank}", request)
        attempt = store.get(f"reply/{request}").decode()
        store.set(f"acknowledged/{attempt}/{rank}", "")
        return attempt
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    for peer in range(1, world_size):
        while not store.check([f"acknowledged/{request}/{peer}"]):
            if time.monotonic() > deadline:
                raise UserError(f"rank {peer} of {world_size} did not join within {JOIN_TIMEOUT}")
            store.set(f"reply/{store.get(f'request/{peer}').decode()}", request)
            time.sleep(POLL_SECONDS)
    return request


def _advertises_loopback() -> bool:
    """Return whether gloo would advertise a loopback address, as it also does if the hostname does not resolve."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        return ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except OSError:
        return True


def _verify_hosts_reachable(store: dist.Store, rank: int, world_size: int) -> None:
    """Raise UserError if the ranks are on several hosts and one of them advertises a loopback address."""
    host_id = socket.gethostname()
    with suppress(OSError):  # Containers on one host may share its hostname.
        host_id += f" ({os.readlink('/proc/self/ns/net')})"
    store.set(f"host/{rank}", f"{int(_advertises_loopback())}{host_id}")
    hosts = {value.decode() for value in store.multi_get([f"host/{peer}" for peer in range(world_size)])}
    store.set(f"checked/{rank}", "")
    store.wait([f"checked/{peer}" for peer in range(world_size)] if rank == 0 else [])  # Its exit may close the store.
    unreachable = sorted(host[1:] for host in hosts if host.startswith("1"))
    if unreachable and len({host[1:] for host in hosts}) > 1:
        raise UserError(
            f"the hostname of {unreachable[0]} resolves to a loopback address, which other nodes cannot reach; set "
            "GLOO_SOCKET_IFNAME on every node to the network interface that connects them, such as eth0"
        )


def init_default_group(backend: str) -> None:
    """Initialize the default process group from the environment, with store keys unique to this attempt."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore("dictlearn", store)
    store = dist.PrefixStore(_negotiate_attempt_id(store, rank, world_size), store)
    _verify_hosts_reachable(store, rank, world_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
