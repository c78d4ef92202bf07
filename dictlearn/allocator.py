"""Settings of the C allocator and of the garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Configure glibc to retain up to 512 MB of freed memory for reuse, for the rest of the process.

    By default glibc returns a forward pass's tensors to the kernel and page-faults them in again on the next pass,
    which is about a quarter of a small model's time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 512 << 20)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection during a large import, whose millions of live objects it would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
