"""Running many jobs at once: as vmapped batches spread over the devices, or on threads on one CPU.

On a CPU a batch is slower than a loop at every size measured, as its products are no faster and
each branch becomes a copy. Threads there fill the parts of a step that use only one core.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..data import on_cpu, tile_cells, tile_chunks
from ..fit import FACTOR_COPIES, Fit, Job

MAX_BATCH = 256
# Where the first batch pauses. Later ones pause once most members have been seen to finish.
FIRST_PAUSE, PAUSE_QUANTILE = 100, 0.75


def batch_size(
    shape: tuple[int, ...], rank: int, itemsize: int, sparse: bool, extra: int, memory: float
) -> int:
    """How many members go together, if each holds `extra` bytes of its own data or weights."""
    factors = rank * sum(shape) * itemsize
    tile = (tile_chunks() * 16 * rank if sparse else min(tile_cells(), shape[0] * shape[1])) * itemsize
    # Paused members wait with their state, so each may be there twice.
    size = memory // (2 * FACTOR_COPIES * factors + 3 * tile + 3 * extra)
    if not vectorised():
        from joblib import cpu_count  # which knows of affinity and of a container's quota

        return int(np.clip(size, 1, cpu_count() + 1))
    each = 1 if on_cpu() and len(devices()) > 1 else MAX_BATCH
    return int(np.clip(size, 1, each)) * len(devices())


def devices() -> list[Any]:
    """Those of this process, unless the caller has chosen a device or a mesh of their own."""
    chosen = jax.config.jax_default_device or not jax.sharding.get_abstract_mesh().empty  # type: ignore[attr-defined]
    return jax.local_devices()[: 1 if chosen else None]


def members_mesh() -> Mesh | None:
    return Mesh(np.array(devices()), "members") if len(devices()) > 1 else None


def vectorised() -> bool:
    return not on_cpu() or len(devices()) > 1


def filled(size: int) -> int:
    """The size of a batch that gives every device as many members."""
    return size + -size % len(devices())


def spread(tree: Any, divided: bool = True) -> Any:
    """On all the devices: divided along the members, or whole on each."""
    mesh = members_mesh()
    return (
        tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, P("members") if divided else P()))
    )


def on_threads(
    tasks: Iterable[tuple[int, Any, Callable[[], Fit]]], workers: int
) -> Iterator[tuple[int, Fit]]:
    """Run numbered tasks. The first of each kind runs alone, so that it is compiled only once."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]

    def run(index: int, task: Callable[[], Fit]) -> tuple[int, Fit]:
        with jax.enable_x64(x64), jax.default_device(device):  # these are set per thread
            return index, to_host(task())

    seen: set[Any] = set()
    running: set[Future[tuple[int, Fit]]] = set()
    with ThreadPoolExecutor(workers) as pool:
        for index, kind, task in tasks:
            if kind not in seen:
                seen.add(kind)
                yield index, to_host(task())
                continue
            if len(running) == workers:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
            running.add(pool.submit(run, index, task))
        yield from (future.result() for future in as_completed(running))


def even_size(count: int, limit: int) -> int:
    """The size of equal batches of at most `limit`, so that the last is not mostly padding."""
    return -(-count // -(-count // limit))


def plain(fit: Fit) -> Fit:
    """Without its state, or what a subclass adds."""
    return replace(fit.as_a(Fit), state=None)


def to_host(fit: Fit) -> Fit:
    return jax.tree.map(np.array, plain(fit))


def member(batch: Any, i: int) -> Any:
    return jax.tree.map(lambda a: a[i], batch)


@dataclass
class Queue:
    """Jobs that can share a program. Arrays that all of them have in common are not copied."""

    size: int
    waiting: list[tuple[int, Job]] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)
    finished_at: list[int] = field(default_factory=list)
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def run_batch(self) -> Iterator[tuple[int, Fit]]:
        batch, self.waiting = self.waiting[: self.size], self.waiting[self.size :]
        stride = int(np.quantile(self.finished_at, PAUSE_QUANTILE)) if self.finished_at else FIRST_PAUSE
        jobs = [job.pausing(max(stride, 1)) for _, job in batch]
        fits = self._run(jobs + [jobs[-1].pausing(0)] * (filled(self.size) - len(jobs)))
        for i, (index, _) in enumerate(batch):
            fit = member(fits, i)
            if jobs[i].is_paused(fit):
                self.waiting.append((index, jobs[i].continuing(fit)))
            else:
                self.finished_at.append(int(fit.steps))
                yield index, to_host(fit)

    def _run(self, jobs: list[Job]) -> Fit:
        structure = jax.tree.structure(jobs[0])
        columns = list(zip(*map(jax.tree.leaves, jobs), strict=True))
        given = len(jax.tree.leaves(jobs[0].inputs))
        for i, column in enumerate(columns):
            if i >= given or np.ndim(column[0]) == 0 or any(leaf is not column[0] for leaf in column):
                self.varying.add(i)
            elif i not in self.copies or self.copies[i][0] is not column[0]:
                self.copies[i] = column[0], spread(column[0], divided=False)
        axes = tuple(0 if i in self.varying else None for i in range(len(columns)))
        leaves = [
            spread(np.stack(c)) if i in self.varying else self.copies[i][1] for i, c in enumerate(columns)
        ]
        return jax.device_get(_run_batch(structure, axes, members_mesh(), leaves))


@jax.jit(static_argnums=(0, 1, 2))
def _run_batch(structure: Any, axes: tuple[int | None, ...], mesh: Mesh | None, leaves: list[Any]) -> Fit:
    run = jax.vmap(lambda *leaves: jax.tree.unflatten(structure, leaves).run(), axes)
    if mesh is not None:  # each device has a loop of its own, and waits for no other
        specs = tuple(P() if axis is None else P("members") for axis in axes)
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=P("members"), check_vma=False)
    return run(*leaves)


def run_jobs(jobs: Iterable[tuple[int, Job]], size: int) -> Iterator[tuple[int, Fit]]:
    """Run numbered jobs, `size` at a time, and yield each fit as it ends.

    A member that is slower than most is paused and joins a later batch. It continues exactly, so
    no result depends on how the batches fell.
    """
    if size == 1:
        yield from ((index, to_host(job.run())) for index, job in jobs)
        return
    if not vectorised():
        yield from on_threads(((i, jax.tree.structure(job), job.run) for i, job in jobs), size)
        return
    queues: dict[Any, Queue] = {}
    for index, job in jobs:
        job = job.begun()
        leaves, structure = jax.tree.flatten(job)
        queue = queues.setdefault((structure, *(leaf.shape for leaf in leaves)), Queue(size))
        queue.waiting.append((index, job))
        while len(queue.waiting) >= size:
            yield from queue.run_batch()
    for queue in queues.values():
        while queue.waiting:
            yield from queue.run_batch()
