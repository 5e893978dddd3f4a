"""Running many jobs at once: as vmapped batches spread over the devices, or on threads on one CPU."""

import contextlib
import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..data import fits_per_device, local_devices, tile_numbers
from ..fit import (
    FACTOR_COPIES,
    STRIDE,
    Fit,
    Job,
    State,
    iterate_traced,
    next_check,
    report,
    run_on_host,
    shared_start,
)
from ..numerics import AnyArray, Count
from ..programs import Skeleton, large_program, split_arrays, steps_per_call

# Where the first batch pauses. Later ones pause once most members have been seen to finish.
FIRST_PAUSE, PAUSE_QUANTILE = 100, 0.75


def batch_size(
    shape: tuple[int, ...], rank: int, itemsize: int, sparse: bool, extra: int, memory: float
) -> int:
    """How many members go together, if each holds `extra` bytes of its own data or weights."""
    factors = rank * sum(shape) * itemsize
    tile = tile_numbers(shape, rank, sparse) * itemsize
    # Paused members wait with their state, so each may be there twice.
    size = memory // (2 * FACTOR_COPIES * factors + 3 * tile + 3 * extra)
    if (each := fits_per_device()) is None:
        from joblib import cpu_count  # which knows of affinity and of a container's quota

        return int(np.clip(size, 1, cpu_count() + 1))
    return int(np.clip(size, 1, each)) * len(local_devices())


def members_mesh() -> Mesh | None:
    return Mesh(np.array(local_devices()), "members") if len(local_devices()) > 1 else None


def filled(size: int) -> int:
    """The size of a batch that gives every device as many members."""
    return size + -size % len(local_devices())


def spread[Tree](tree: Tree, divided: bool = True) -> Tree:
    """On all the devices: divided along the members, or whole on each."""
    mesh = members_mesh()
    return (
        tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, P("members") if divided else P()))
    )


def on_threads(jobs: Iterable[tuple[int, Job]], workers: int) -> Iterator[tuple[int, Fit]]:
    """The first job of each kind runs alone, so that it is compiled only once."""
    x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device  # type: ignore[attr-defined]
    abandoned = threading.Event()

    def stop_if_abandoned(_: State) -> None:
        if abandoned.is_set():
            raise CancelledError

    def task(index: int, job: Job) -> tuple[int, Fit]:
        with jax.enable_x64(x64), jax.default_device(device):  # these are set per thread
            return index, run_on_host(job, stop_if_abandoned)

    seen: set[Skeleton] = set()
    running: set[Future[tuple[int, Fit]]] = set()
    with ThreadPoolExecutor(workers) as pool, contextlib.ExitStack() as on_leaving:
        on_leaving.callback(abandoned.set)
        for index, job in jobs:
            if (kind := split_arrays(job)[1]) not in seen:
                seen.add(kind)
                yield task(index, job)
                continue
            if len(running) == workers:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
            running.add(pool.submit(task, index, job))
        yield from (future.result() for future in as_completed(running))


def even_size(count: int, limit: int) -> int:
    """The size of equal batches of at most `limit`, so that the last is not mostly padding."""
    return -(-count // -(-count // limit))


def plain(fit: Fit) -> Fit:
    """Without its state, or what a subclass adds."""
    return fit.as_a(Fit).but(state=None)


def to_host(fit: Fit) -> Fit:
    return jax.tree.map(np.array, plain(fit))


def member[Tree](batch: Tree, i: int) -> Tree:
    return jax.tree.map(lambda a: a[i], batch)


@dataclass
class Queue:
    """Jobs that can share a program, with their states. Arrays that all of them have are not copied."""

    size: int
    waiting: list[tuple[int, Job, State]] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)
    finished_at: list[int] = field(default_factory=list)
    copies: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    # The most steps between two pauses, so that Ctrl-C gets its turn.
    pace: int = STRIDE

    def run_batch(self) -> Iterator[tuple[int, Fit]]:
        batch, self.waiting = self.waiting[: self.size], self.waiting[self.size :]
        usual = int(np.quantile(self.finished_at, PAUSE_QUANTILE)) if self.finished_at else FIRST_PAUSE
        steps, began = max(min(usual, self.pace), 1), time.perf_counter()
        members = [(job, state, next_check(state.steps + steps - 1)) for _, job, state in batch]
        idle = (*members[-1][:2], np.int32(0))
        states, fits = self._run(members + [idle] * (filled(self.size) - len(members)))
        self.pace = steps_per_call(steps, time.perf_counter() - began)
        for i, (index, job, _) in enumerate(batch):
            if (state := member(states, i)).finished:
                self.finished_at.append(int(state.steps))
                yield index, to_host(member(fits, i))
            else:
                self.waiting.append((index, job, state))

    def _run(self, members: list[tuple[Job, State, Count]]) -> tuple[State, Fit]:
        columns = list(zip(*(split_arrays(member)[0] for member in members), strict=True))
        given = len(split_arrays(members[0][0])[0])
        for i, column in enumerate(columns):
            if i >= given or np.ndim(column[0]) == 0 or any(leaf is not column[0] for leaf in column):
                self.varying.add(i)
            elif i not in self.copies or self.copies[i][0] is not column[0]:
                self.copies[i] = column[0], spread(column[0], divided=False)
        axes = tuple(0 if i in self.varying else None for i in range(len(columns)))
        arrays = [
            spread(np.stack(c)) if i in self.varying else self.copies[i][1] for i, c in enumerate(columns)
        ]
        return jax.device_get(
            jax.block_until_ready(_run_batch(split_arrays(members[0])[1], axes, members_mesh(), arrays))
        )


@large_program
def _run_batch(
    skeleton: Skeleton, axes: tuple[int | None, ...], mesh: Mesh | None, arrays: list[AnyArray]
) -> tuple[State, Fit]:
    def until_pause(*arrays: AnyArray) -> tuple[State, Fit]:
        job, state, pause = skeleton.filled(arrays)
        state = iterate_traced(job.problem(), job.solver, job.rule, state, pause)
        return state, plain(report(job, state))

    batched = jax.vmap(until_pause, axes)
    if mesh is not None:  # each device has a loop of its own, and waits for no other
        specs = tuple(P() if axis is None else P("members") for axis in axes)
        batched = jax.shard_map(batched, mesh=mesh, in_specs=specs, out_specs=P("members"), check_vma=False)
    return batched(*arrays)


def run_jobs(jobs: Iterable[tuple[int, Job]], size: int) -> Iterator[tuple[int, Fit]]:
    """Run numbered jobs, `size` at a time, and yield each fit as it ends.

    A member that is slower than most is paused and joins a later batch. It continues exactly, so
    no result depends on how the batches fell.
    """
    if size == 1:
        yield from ((index, run_on_host(job)) for index, job in jobs)
        return
    if fits_per_device() is None:
        yield from on_threads(jobs, size)
        return
    queues: dict[Hashable, Queue] = {}
    for index, job in jobs:
        state = replace(job, init=shared_start(job)).first_state(job.problem())
        job = replace(job, init="auto", key=None)
        arrays, skeleton = split_arrays((job, state))
        queue = queues.setdefault((skeleton, *map(np.shape, arrays)), Queue(size))
        queue.waiting.append((index, job, state))
        while len(queue.waiting) >= size:
            yield from queue.run_batch()
    for queue in queues.values():
        while queue.waiting:
            yield from queue.run_batch()
