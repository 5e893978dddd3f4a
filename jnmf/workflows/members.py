"""The fits that make up a sweep: from a description of each to a stream of results."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jaxtyping import PyTree

from ..data import (
    SparseMatrix,
    Stored,
    Weights,
    as_sharded,
    as_stored,
    check_entries,
    fits_per_device,
    name_unobserved,
    readable,
    split_of,
)
from ..fit import STRIDE, Fit, Job, Status, factorize, has_traps, objective_for, read_job, shared_start
from ..inputs import Table, listed, whole_number
from ..numerics import ROUNDING
from ..objectives import Objective, Shapes, Term, acting
from ..programs import alike
from .batches import batch_size, even_size, filled, member, plain, run_jobs, spread, to_host
from .checkpoints import Checkpoint

# Lower ranks share the program of a higher one while they fill this much of it, or it is small.
LEAST_FILL, SMALL_RANK = 1 / 3, 16
# Up to this many cells times components, checks in Python take a fair share of a fit's time. Over so many
# checks in all, they take longer than compiling them. A fit is expected to take the usual number of steps.
SMALL_STEP, CHECKS_TO_FUSE, USUAL_STEPS = 2**22, 1_500, 100
# A fused fit heeds Ctrl-C only at its checks, which past this many steps are far apart.
LONG_FIT = 10**5
# Keyword arguments, or the values of one point of a grid, by name.
Options = dict[str, Any]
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
    members: list[Member]
    points: list[Options]
    key: Array
    first_init: str | None
    options: Options
    memory: float

    def init(self, start: int) -> str:
        return (self.first_init or "auto") if start == 0 else "random"

    def key_of(self, start: int) -> Array:
        return _fold(self.key, start)

    @functools.cached_property
    def _real_axes(self) -> set[str]:
        def real(name: str) -> bool:
            kinds = {np.asarray(p[name]).dtype.kind if np.isscalar(p[name]) else "O" for p in self.points}
            return "f" in kinds and kinds <= {"f", "i", "u"}

        return set(filter(real, self.points[0]))

    def split(self, point: int) -> tuple[dict[str, float], Options]:
        """A point's values on axes of real numbers, which can be traced, and its other values."""
        values = self.points[point]
        floats = {name: float(value) for name, value in values.items() if name in self._real_axes}
        return floats, {name: value for name, value in values.items() if name not in floats}

    def limit(self, rank: int, extra: int) -> int:
        if split_of(self.X):  # each member takes all the devices
            return 1
        sparse = isinstance(self.X, SparseMatrix)
        return batch_size(self.X.shape, rank, self.X.dtype.itemsize, sparse, extra, self.memory)

    def is_fused(self, rank: int, count: int) -> bool:
        """Whether `count` fits are so small, and so many, that their checks are worth compiling."""
        if fits_per_device() is not None or split_of(self.X) or rank * math.prod(self.X.shape) > SMALL_STEP:
            return False
        given = self.options.get("max_steps")
        limit = USUAL_STEPS if given is None else whole_number(given, "max_steps", 0)
        checks = 1 + math.ceil(min(limit, USUAL_STEPS) / STRIDE)
        return limit <= LONG_FIT and count * checks >= CHECKS_TO_FUSE


_fold = jax.jit(jax.random.fold_in)

# The data and weights that one start is fitted to, from those that were given.
Vary = Callable[[int, Stored, Weights | None], tuple[Stored, Weights | None]]


def objectives_by_rank(
    make: Callable[..., Objective] | Objective | Term, design: Design
) -> dict[int, list[Objective]]:
    """`make` is an objective, or builds one from a point of the grid."""
    if isinstance(make, Objective | Term) and design.points != [{}]:
        raise ValueError("With a grid, pass a function that builds the objective from its values.")
    build = (lambda: make) if isinstance(make, Objective | Term) else make
    by_rank: dict[int, list[Objective]] = {}
    built: list[Objective] = []
    for rank in dict.fromkeys(m.rank for m in design.members):
        if not built or any(objective.has_functions for objective in built):
            built = _build(build, design, Shapes.read(design.X, rank))
        by_rank[rank] = built
    return by_rank


def _build(make: Callable[..., Objective | Term], design: Design, shapes: Shapes) -> list[Objective]:
    """One objective per point. Arrays that equal the first one's become the very same object."""
    objectives: list[Objective] = []
    programs: dict[Hashable, PyTree] = {}
    for i, point in enumerate(design.points):
        objective = make(**point)
        if not isinstance(objective, Objective | Term):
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
    make: Callable[..., Objective],
    floats: dict[str, float],
    rest: Options,
    shapes: Shapes,
    programs: dict[Hashable, PyTree],
) -> Objective | None:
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
    traced, example = programs[label]
    leaves = jaxpr_as_fun(traced)(*jax.tree.leaves(floats))
    return jax.tree.unflatten(jax.tree.structure(example), map(readable, leaves))


def padded_ranks(ranks: set[int], possible: bool) -> dict[int, int]:
    """The rank whose program each one runs in, with the extra components switched off."""
    padded, top = {}, np.inf
    for rank in sorted(ranks, reverse=True):
        if not possible or (top > SMALL_RANK and rank < LEAST_FILL * top):
            top = rank
        padded[rank] = int(top)
    return padded


@dataclass(frozen=True)
class OfObjectives:
    """The members of a sweep over objectives, of which there is one `by_rank` and point."""

    design: Design
    by_rank: dict[int, list[Objective]]
    vary: Vary | None

    def posed(self, m: Member) -> tuple[Stored, Weights | None]:
        """The data and the weights of a member."""
        given = self.design.X, self.by_rank[m.rank][m.point].loss.weights
        return given if self.vary is None else self.vary(m.start, *given)

    def confirm(self, checkpoint: Checkpoint, fits: dict[int, Fit]) -> None:
        """A fit of this problem, when it is measured again, stays as it is and has the stored value."""
        for index, stored in fits.items() if checkpoint.needs_proof else ():
            if stored.status is Status.INVALID_INPUT:  # it has no factors
                continue
            X, weights = self.posed(m := self.design.members[index])
            objective = self.by_rank[m.rank][m.point].with_weights(weights)
            options: Options = self.design.options | {"init": (stored.W, stored.H), "tol": 0, "max_steps": 0}
            # Under format 1, missing cells had no term, and a penalty of strength zero let go of the scale.
            idle = not all(acting([term]).all() for term in objective.penalties)
            earlier = objective.with_loss(objective.loss.but(missing="ignore"))
            readings = (objective, options), (earlier, ({"normalize": None} if idle else {}) | options)
            again = (factorize(X, len(stored.H), read, **given) for read, given in readings)
            tol = self.design.options.get("tol") or objective.loss.tol
            checkpoint.require(any(_agree(stored, fit, ["H", "value"], 1e-3) for fit in again))
            checkpoint.require(not stored.converged or bool(stored.kkt <= 1.001 * tol))

    def run(self, todo: Collection[int]) -> Generator[tuple[int, Fit]]:
        design, members = self.design, self.design.members
        options, objectives = design.options, self.by_rank[members[0].rank]
        if unknown := sorted(set(options) - OPTIONS):
            raise TypeError(
                f"There is no argument {unknown[0]!r} here. Each fit takes {listed(sorted(OPTIONS), 9)}."
            )
        possible = "fixed" not in options and all(
            objective.ignores_dead_components for objective in objectives
        )
        possible &= getattr(options.get("solver"), "treats_rows_alone", True)
        padded = padded_ranks({m.rank for m in members}, possible)
        shared = self.vary is None and all(o.loss.weights is None for o in objectives)
        extra = 0 if shared else 2 * sum(leaf.nbytes for leaf in jax.tree.leaves(design.X))
        for weights in {id(w): w for w in (o.loss.weights for o in objectives)}.values():
            placed = weights and weights.on_devices_of(split_of(design.X))
            check_entries(as_sharded(design.X), placed, options.get("allow_negative", False))
            name_unobserved(as_sharded(design.X), placed, design.X.shape, design.table.names)
        for top in sorted(set(padded.values())):
            group = [m for m in members if padded[m.rank] == top]
            size = even_size(len(group), design.limit(top, extra))
            for index, fit in run_jobs(self._jobs(group, top, todo), size):
                rank = members[index].rank
                yield index, fit.but(W=fit.W[:, :rank].copy(), H=fit.H[:rank].copy())

    def _jobs(self, group: list[Member], top: int, todo: Collection[int]) -> Iterator[tuple[int, Job]]:
        """At rank `top`. Members that differ only in their strengths follow each other, and share a start."""
        last_start, pair = None, None
        for m, job in self._read(group, top, todo):
            if len(self.design.points) > 1:
                # A start may be warmed up under the loss, whose numbers then matter too.
                objective = self.by_rank[m.rank][m.point]
                loss = jax.tree.structure(objective.loss), *map(id, jax.tree.leaves(objective.loss))
                start = m.start, m.rank, loss, job.X.shape, job.signature, bool(has_traps(objective))
                if pair is None or start != last_start:
                    last_start, pair = start, shared_start(job)
                job = replace(job, init=pair)
            yield m.index, job

    def _read(self, group: list[Member], top: int, todo: Collection[int]) -> Iterator[tuple[Member, Job]]:
        """Without weights, members share the padded data, and restarts share the reading of their job."""
        design, last_data, fused = self.design, None, self.design.is_fused(top, len(group))
        masked = any(m.rank < top for m in group)
        masks: dict[int, Options] = {
            m.rank: {"fixed": _mask(m.rank, top, design.X)} if masked else {} for m in group
        }
        # In a batch, members share the very same `X`, which padding would copy.
        options: Options = design.options | {"entries_checked": True, "may_pad": fits_per_device() is None}
        settings: dict[Hashable, Job] = {}
        for m in sorted((m for m in group if m.index in todo), key=lambda m: (m.start, m.rank)):
            objective = self.by_rank[m.rank][m.point]
            data = self.vary and m.start, *map(id, jax.tree.leaves(objective.loss.weights))
            if data != last_data:
                last_data, (X, weights) = data, self.posed(m)
                padded = functools.cache(functools.partial(as_stored, as_sharded(X)))
            setting = m.point, m.rank, (init := design.init(m.start))
            if weights is not None or (job := settings.get(setting)) is None:
                job = read_job(X, top, objective.with_weights(weights), init=init, **options | masks[m.rank])
            if weights is None:
                job = settings[setting] = replace(job, X=padded(shape=job.X.shape))
            yield m, replace(job, key=design.key_of(m.start) if init == "random" else None, fused=fused)


def _agree(stored: Fit, again: Fit, names: Iterable[str], share: float) -> bool:
    both = ([np.nan_to_num(getattr(fit, name)) for fit in (stored, again)] for name in names)
    # The value of an exact fit is all rounding.
    floor = ROUNDING * np.finfo(stored.W.dtype).eps * abs(np.nan_to_num(stored.history.values[0]))
    return all(
        a.shape == b.shape and np.linalg.norm(b - a) <= share * np.linalg.norm(a) + floor * (a.ndim == 0)
        for a, b in both
    )


def _mask(rank: int, top: int, X: Stored) -> np.ndarray:
    mask = np.zeros((top, X.shape[1]), X.dtype)
    mask[:rank] = np.nan
    return mask


@dataclass(frozen=True)
class OfFunction:
    """The members of a sweep over a user's function, which is given the `weights` of a hold-out."""

    design: Design
    fit: Callable[..., Fit]
    weights: Weights | None

    def call(self, m: Member, **given: PyTree) -> Fit:
        design, parameters = self.design, inspect.signature(self.fit).parameters
        arguments = design.options | design.points[m.point]
        arguments |= {} if self.weights is None else {"weights": self.weights}
        if (m.start > 0 or design.first_init) and "init" in parameters:
            arguments["init"] = design.init(m.start)
        arguments |= {"key": design.key_of(m.start)} | given
        result = self.fit(
            design.X, m.rank, *([] if "key" in parameters else [arguments.pop("key")]), **arguments
        )
        if not isinstance(result, Fit):
            raise ValueError(f"fit must return a Fit, but gave {result!r}.")
        return result

    def confirm(self, checkpoint: Checkpoint, fits: dict[int, Fit]) -> None:
        """A function can depend on anything, so one fit is redone, or in doubt one of each setting."""
        members = self.design.members
        why = "fit now gives other results, so something that it uses has changed"
        if not (checkpoint.same_version or checkpoint.needs_proof):  # it would not give the same fits
            return checkpoint.require(checkpoint.same_surroundings, "something that fit uses has changed")
        doubt = checkpoint.needs_proof or not checkpoint.same_surroundings
        chosen = {(members[i].point, members[i].rank) if doubt else None: i for i in fits}
        for index, again in self.run(set(chosen.values())):
            stored = fits[index]
            if checkpoint.needs_proof:  # an earlier version began at the same value, or ended at it
                began = np.isclose(stored.history.values[0], again.history.values[0], rtol=1e-3, atol=0)
                checkpoint.require(bool(began) or _agree(stored, again, ["value"], 1e-2), why)
            else:
                checkpoint.require(_agree(stored, again, ["W", "H", "value"], 1e-4), why)

    def run(self, todo: Collection[int]) -> Generator[tuple[int, Fit]]:
        design = self.design

        def kind(m: Member) -> tuple[int, ...]:
            return (m.rank, m.start > 0, *map(id, design.split(m.point)[1].values()))

        # Such a function cannot be paused, so a batch lasts as long as its slowest member.
        extra = 4 * sum(leaf.nbytes for leaf in jax.tree.leaves(design.X))
        for _, same in itertools.groupby(sorted(design.members, key=kind), kind):
            group = list(same)
            size = even_size(len(group), design.limit(group[0].rank, extra))
            waiting = [m for m in group if m.index in todo]
            if size == 1 or fits_per_device() is None:  # a user's function may not be safe on threads
                yield from ((m.index, to_host(self.call(m))) for m in waiting)
                continue
            for batch in (waiting[i : i + size] for i in range(0, len(waiting), size)):
                full = batch + batch[-1:] * (filled(size) - len(batch))
                floats = jax.tree.map(lambda *v: np.array(v), *(design.split(m.point)[0] for m in full))
                keys = jax.vmap(_fold, (None, 0))(design.key, np.array([m.start for m in full]))

                def one(key: Array, floats: dict[str, Array], m: Member = batch[0]) -> Fit:
                    return plain(self.call(m, key=key, **floats))

                fits = jax.device_get(jax.vmap(one)(*spread((keys, floats))))
                yield from ((m.index, to_host(member(fits, i))) for i, m in enumerate(batch))
