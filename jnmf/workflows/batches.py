"""Running many jobs as vmapped batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ..data.matrix import tile_cells
from ..fit import Fit, Status
from ..fit.arguments import FACTOR_COPIES
from ..fit.job import Job
from ..fit.result import CHECKS

# A CPU gains from a batch only while its members' factors and tiles stay in cache.
CPU_BATCH_BYTES = 2**21
MAX_BATCH = 256
# Where the first batch pauses. Later ones pause once most members have been seen to finish.
FIRST_PAUSE, PAUSE_QUANTILE = 100, 0.75


def batch_size(
    shape: tuple[int, ...], rank: int, itemsize: int, sparse: bool, extra: int, memory: float
) -> int:
    """How many members go together, if each holds `extra` bytes of its own data or weights."""
    factors = rank * sum(shape) * itemsize
    tile = (
        tile_cells() // 16 * rank if sparse else min(tile_cells(), shape[0] * shape[1])
    ) * itemsize
    # Paused members wait with their state, so each may be there twice.
    size = memory // (2 * FACTOR_COPIES * factors + 3 * tile + 3 * extra)
    if jax.default_backend() == "cpu":
        size = min(size, CPU_BATCH_BYTES // (FACTOR_COPIES * factors + tile))
    return int(np.clip(size, 1, MAX_BATCH))


def even_size(count: int, limit: int) -> int:
    """The size of equal batches of at most `limit`, so that the last is not mostly padding."""
    return -(-count // -(-count // limit))


def to_host(fit: Fit) -> Fit:
    """A plain `Fit` of NumPy arrays, without its state."""
    fields = (getattr(fit, name) for name in Fit.__dataclass_fields__ if name != "state")
    return jax.tree.map(np.array, Fit(*fields, state=None))  # type: ignore[misc,call-arg]


def member(batch: Any, i: int) -> Any:
    return jax.tree.map(lambda a: a[i], batch)


@dataclass
class Queue:
    """Jobs that can share a program. Arrays that all of them have in common are not copied."""

    size: int
    waiting: list[tuple[int, Job]] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)
    finished_at: list[int] = field(default_factory=list)

    def run_batch(self) -> Iterator[tuple[int, Fit]]:
        batch, self.waiting = self.waiting[: self.size], self.waiting[self.size :]
        stride = (
            int(np.quantile(self.finished_at, PAUSE_QUANTILE)) if self.finished_at else FIRST_PAUSE
        )
        # With nothing else to do, the last members have no one to hold up.
        pauses = [_next_check(int(job.controls.start.steps) + stride) for _, job in batch]
        jobs = [job.pausing(pause) for (_, job), pause in zip(batch, pauses, strict=True)]
        fits = self._run(jobs + [jobs[-1].pausing(0)] * (self.size - len(jobs)))
        for i, (index, job) in enumerate(batch):
            fit = member(fits, i)
            left = int(job.controls.max_steps) - int(fit.steps - job.controls.start.steps)
            if fit.steps == pauses[i] and left > 0 and fit.status != Status.DIVERGED:
                job = replace(job, controls=job.controls._replace(max_steps=np.int32(left)))
                self.waiting.append((index, job.starting_from(fit.state)))
            else:
                self.finished_at.append(int(fit.steps))
                yield index, to_host(fit)

    def _run(self, jobs: list[Job]) -> Fit:
        structure = jax.tree.structure(jobs[0])
        columns = list(zip(*map(jax.tree.leaves, jobs), strict=True))
        given = len(jax.tree.leaves(jobs[0].inputs))
        for i, column in enumerate(columns):
            if (
                i >= given
                or np.ndim(column[0]) == 0
                or any(leaf is not column[0] for leaf in column)
            ):
                self.varying.add(i)
        axes = tuple(0 if i in self.varying else None for i in range(len(columns)))
        leaves = [
            c[0] if axis is None else np.stack(c) for c, axis in zip(columns, axes, strict=True)
        ]
        return jax.device_get(_run_batch(structure, axes, leaves))


@jax.jit(static_argnums=(0, 1))
def _run_batch(structure: Any, axes: tuple[int | None, ...], leaves: list[Any]) -> Fit:
    return jax.vmap(lambda *leaves: jax.tree.unflatten(structure, leaves).run(), axes)(*leaves)


def _next_check(step: int) -> int:
    return int(CHECKS[min(np.searchsorted(CHECKS, max(step, 1)), len(CHECKS) - 1)])


def run_jobs(jobs: Iterable[tuple[int, Job]], size: int) -> Iterator[tuple[int, Fit]]:
    """Run numbered jobs, `size` at a time, and yield each fit as it ends.

    A member that is slower than most is paused and joins a later batch. It continues exactly, so
    no result depends on how the batches fell.
    """
    queues: dict[Any, Queue] = {}
    for index, job in jobs:
        if size == 1:
            yield index, to_host(job.run())
            continue
        job = job.begun()
        leaves, structure = jax.tree.flatten(job)
        queue = queues.setdefault((structure, *(leaf.shape for leaf in leaves)), Queue(size))
        queue.waiting.append((index, job))
        while len(queue.waiting) >= size:
            yield from queue.run_batch()
    for queue in queues.values():
        while queue.waiting:
            yield from queue.run_batch()
