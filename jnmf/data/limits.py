"""What this process can do at all. Both checks come before anything is put on a device."""

import functools
import os
from pathlib import Path

import jax
import psutil

# Where Linux shows a container its own limit, under the two versions of control groups.
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class TooLargeError(MemoryError, ValueError):
    """A problem that cannot fit in memory."""


@functools.cache
def host_memory() -> int:
    """Bytes of the computer, or of the container if it has fewer."""
    limits = (path.read_text().strip() for path in CONTAINER_LIMITS if path.exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


@functools.cache
def _first_process() -> int:
    return os.getpid()


def memory_limit() -> int:
    """Bytes on the default device."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had used JAX, and would wait for ever for threads that it "
            'lacks. Start workers with multiprocessing.get_context("spawn"), or use jnmf.sweep.'
        )
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()


def require_memory(size: float, what: str) -> None:
    if size > (limit := memory_limit()):
        raise TooLargeError(
            f"{what} needs about {size / 2**30:,.1f} GiB, but the device has {limit / 2**30:,.1f} GiB. Use a "
            "lower rank, fewer rows or columns, or a sparse matrix."
        )
