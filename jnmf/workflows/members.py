"""The fits that make up a sweep: from a description of each to a stream of results."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ..data import SparseMatrix, Stored, as_sharded, check_entries, name_unobserved, readable, split_of
from ..fit import Fit, Job, has_traps, objective_for
from ..inputs import Table, listed
from ..objectives import Objective, Shapes
from ..programs import alike
from . import batches
from .batches import batch_size, even_size, member, plain, run_jobs, to_host

# Lower ranks share the program of a higher one while they fill this much of it, or it is small.
LEAST_FILL, SMALL_RANK = 1 / 3, 16
OPTIONS = {"solver", "normalize", "fixed", "tol", "max_steps", "allow_negative"}


@dataclass(frozen=True)
class Member:
    """One fit: its place in the table, its point of the grid, its rank and which start it is."""

    index: int
    point: int
    rank: int
    start: int


@dataclass(frozen=True)
class Design:
    """What the members have in common. `table` is the data as it was given, with its names."""

    X: Stored
    table: Table
    points: list[dict[str, Any]]
    key: Any
    first_init: str | None
    options: dict[str, Any]
    memory: float

    def start(self, start: int) -> tuple[Any, Any]:
        """The `init` and `key` of a start."""
        return (self.first_init or "auto") if start == 0 else "random", _fold(self.key, start)

    @functools.cached_property
    def _real_axes(self) -> set[str]:
        def real(name: str) -> bool:
            kinds = {np.asarray(p[name]).dtype.kind if np.isscalar(p[name]) else "O" for p in self.points}
            return "f" in kinds and kinds <= {"f", "i", "u"}

        return set(filter(real, self.points[0]))

    def split(self, point: int) -> tuple[dict[str, float], dict[str, Any]]:
        """A point's values on axes of real numbers, which can be traced, and its other values."""
        values = self.points[point]
        floats = {name: float(value) for name, value in values.items() if name in self._real_axes}
        return floats, {name: value for name, value in values.items() if name not in floats}

    def limit(self, rank: int, extra: int) -> int:
        if split_of(self.X):  # each member takes all the devices
            return 1
        sparse = isinstance(self.X, SparseMatrix)
        return batch_size(self.X.shape, rank, self.X.dtype.itemsize, sparse, extra, self.memory)


_fold = jax.jit(jax.random.fold_in)

# The data and weights that one start is fitted to, from those that were given.
Vary = Callable[[int, Stored, Any], tuple[Stored, Any]]


def objectives_by_rank(make: Any, design: Design, members: list[Member]) -> dict[int, list[Objective]]:
    """`make` is an objective, or builds one from a point of the grid."""
    if isinstance(make, Objective) and design.points != [{}]:
        raise ValueError("With a grid, pass a function that builds the objective from its values.")
    build = (lambda: make) if isinstance(make, Objective) else make
    by_rank: dict[int, list[Objective]] = {}
    built: list[Objective] = []
    for rank in dict.fromkeys(m.rank for m in members):
        if not built or any(objective.has_functions for objective in built):
            built = _build(build, design, Shapes.read(design.X, rank))
        by_rank[rank] = built
    return by_rank


def _build(make: Callable[..., Objective], design: Design, shapes: Shapes) -> list[Objective]:
    """One objective per point. Arrays that equal the first one's become the very same object."""
    objectives: list[Objective] = []
    programs: dict[Any, Any] = {}
    for i, point in enumerate(design.points):
        objective = make(**point)
        if not isinstance(objective, Objective):
            raise ValueError(f"make_objective must return an objective, but gave {objective!r}.")
        objective = objective_for(design.table, objective)
        floats, rest = design.split(i)
        if floats and objective.has_functions:
            objective = (
                _traced(
                    lambda **point: objective_for(design.table, make(**point)), floats, rest, shapes, programs
                )
                or objective
            )
        if objective.has_functions:
            objective = objective.fitted_to(shapes)
        if objectives and alike(objective, objectives[0]):
            objective = jax.tree.map(
                lambda a, b: b if a is b or np.array_equal(a, b) else a, objective, objectives[0]
            )
        objectives.append(objective)
    return objectives


def _traced(
    make: Any, floats: dict[str, float], rest: dict[str, Any], shapes: Shapes, programs: dict[Any, Any]
) -> Any:
    """A function that closes over a number is a new program for each value, unless that is traced."""
    label = tuple(map(id, rest.values()))
    if label not in programs:
        try:
            build = jax.make_jaxpr(lambda floats: make(**floats, **rest).fitted_to(shapes), return_shape=True)
            programs[label] = build(floats)
        except (TypeError, ValueError):  # it needs the number itself, and costs a compilation each
            programs[label] = None
    if programs[label] is None:
        return None
    program, like = programs[label]
    leaves = jaxpr_as_fun(program)(*jax.tree.leaves(floats))
    return jax.tree.unflatten(jax.tree.structure(like), map(readable, leaves))


def padded_ranks(ranks: set[int], possible: bool) -> dict[int, int]:
    """The rank whose program each one runs in, with the extra components switched off."""
    padded, top = {}, np.inf
    for rank in sorted(ranks, reverse=True):
        if not possible or (top > SMALL_RANK and rank < LEAST_FILL * top):
            top = rank
        padded[rank] = int(top)
    return padded


def run_objectives(
    design: Design,
    members: list[Member],
    todo: set[int],
    by_rank: dict[int, list[Objective]],
    vary: Vary | None,
) -> Iterator[tuple[int, Fit]]:
    options, objectives = design.options, by_rank[members[0].rank]
    if unknown := sorted(set(options) - OPTIONS):
        raise TypeError(
            f"There is no argument {unknown[0]!r} here. Each fit takes {listed(sorted(OPTIONS), 9)}."
        )
    possible = "fixed" not in options and all(objective.ignores_dead_components for objective in objectives)
    possible &= getattr(options.get("solver"), "ignores_dead_components", True)
    padded = padded_ranks({m.rank for m in members}, possible)
    shared = vary is None and all(o.loss.weights is None for o in objectives)
    extra = 0 if shared else 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(design.X))
    for weights in {id(w): w for w in (o.loss.weights for o in objectives)}.values():
        placed = weights and weights.beside(split_of(design.X))
        check_entries(as_sharded(design.X), placed, options.get("allow_negative", False))
        name_unobserved(as_sharded(design.X), placed, design.table.names)

    def jobs(group: list[Member], top: int) -> Iterator[tuple[int, Job]]:
        # Members are taken in an order in which the last data and start can often be used again.
        varied: dict[Any, Any] = {}
        pairs: dict[Any, Any] = {}
        masked = any(m.rank < top for m in group)
        masks = {m.rank: _mask(m.rank, top, design.X) for m in group if masked}
        for m in sorted((m for m in group if m.index in todo), key=lambda m: (m.start, m.rank)):
            X, objective = design.X, by_rank[m.rank][m.point]
            leaves = tuple(map(id, jax.tree.leaves(objective.loss.weights)))
            if vary is not None:
                if (m.start, leaves) not in varied:
                    varied = {(m.start, leaves): vary(m.start, X, objective.loss.weights)}
                X, weights = varied[m.start, leaves]
                objective = objective.with_weights(weights)
            init, key = design.start(m.start)
            given: dict[str, Any] = options | ({"fixed": masks[m.rank]} if masked else {})
            job = Job.of(X, top, objective, init=init, key=key, entries_checked=True, **given)
            # A start may be warmed up under the loss, whose numbers then matter too.
            numbers = tuple(map(id, jax.tree.leaves(by_rank[m.rank][m.point].loss)))
            loss = jax.tree.structure(objective.loss), numbers
            label = m.start, m.rank, loss, job.plan, objective.simplex_sides, bool(has_traps(objective))
            if label not in pairs:
                pairs = {label: job.first_pair()}
            yield m.index, job.starting_from(pairs[label])

    for top in sorted(set(padded.values())):
        group = [m for m in members if padded[m.rank] == top]
        for index, fit in run_jobs(jobs(group, top), even_size(len(group), design.limit(top, extra))):
            rank = members[index].rank
            yield index, replace(fit, W=fit.W[:, :rank].copy(), H=fit.H[:rank].copy())


def _mask(rank: int, top: int, X: Stored) -> np.ndarray:
    mask = np.zeros((top, X.shape[1]), X.dtype)
    mask[:rank] = np.nan
    return mask


def call_fit(design: Design, fit: Callable[..., Fit], m: Member, weights: Any, **given: Any) -> Fit:
    """One member of a sweep over a user's function."""
    init, key = design.start(m.start)
    arguments = design.options | design.points[m.point] | ({} if weights is None else {"weights": weights})
    if (m.start > 0 or design.first_init) and "init" in inspect.signature(fit).parameters:
        arguments["init"] = init
    arguments |= given
    key = arguments.pop("key", key)
    named = "key" in inspect.signature(fit).parameters
    result = fit(design.X, m.rank, key=key, **arguments) if named else fit(design.X, m.rank, key, **arguments)
    if not isinstance(result, Fit):
        raise ValueError(f"fit must return a Fit, but gave {result!r}.")
    return result


def run_function(
    design: Design, members: list[Member], todo: set[int], fit: Callable[..., Fit], weights: Any
) -> Iterator[tuple[int, Fit]]:
    def kind(m: Member) -> Any:
        return (m.rank, m.start > 0, *map(id, design.split(m.point)[1].values()))

    # Such a function cannot be paused, so a batch lasts as long as its slowest member.
    extra = 4 * sum(leaf.nbytes for leaf in jax.tree.leaves(design.X))
    for _, same in itertools.groupby(sorted(members, key=kind), kind):
        group = list(same)
        size = even_size(len(group), design.limit(group[0].rank, extra))
        waiting = [m for m in group if m.index in todo]
        if size == 1 or not batches.vectorised():  # a user's function may not be safe on threads
            yield from ((m.index, to_host(call_fit(design, fit, m, weights))) for m in waiting)
            continue
        for batch in (waiting[i : i + size] for i in range(0, len(waiting), size)):
            full = batch + batch[-1:] * (batches.filled(size) - len(batch))
            floats = jax.tree.map(lambda *v: np.array(v), *(design.split(m.point)[0] for m in full))
            keys = jax.vmap(_fold, (None, 0))(design.key, np.array([m.start for m in full]))

            def one(key: Any, floats: Any, m: Member = batch[0]) -> Fit:
                return plain(call_fit(design, fit, m, weights, key=key, **floats))

            fits = jax.device_get(jax.vmap(one)(*batches.spread((keys, floats))))
            yield from ((m.index, to_host(member(fits, i))) for i, m in enumerate(batch))
