"""Reading the arguments of `factorize` and `transform`. Bad ones raise before any work."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..data import (
    as_matrix,
    as_sharded,
    as_stored,
    check_entries,
    is_complete,
    name_unobserved,
    padded_shape,
    padded_weights,
    readable,
    require_memory,
    stored_bytes,
)
from ..inputs import (
    KeyLike,
    MatrixLike,
    Table,
    all_non_negative,
    as_real,
    non_negative,
    read_key,
    scalar,
    whole_number,
)
from ..numerics import Count, is_traced
from ..objectives import (
    H_SIDE,
    NAMES,
    SIDES,
    W_SIDE,
    Fixed,
    FixedPair,
    Objective,
    Pair,
    Shapes,
    Term,
    check_fixed,
    check_no_escape,
    check_together,
    pinned_norm,
)
from ..programs import is_tracing
from ..solvers import Solver, check_solver
from .alignment import objective_for, start_in_order
from .job import Job, resized_pair, resized_state
from .loop import State
from .result import Fit, Init
from .starts import OVERSAMPLING, STARTS
from .stopping import MAX_STEPS, StoppingRule

# The most arrays the size of the factors that are alive at once, as measured under Frobenius and KL.
FACTOR_COPIES, DIVERGENCE_COPIES = 12, 24


def read_job(
    X: MatrixLike,
    rank: int,
    objective: Objective | Term,
    *,
    solver: Solver | None = None,
    init: Init = "auto",
    key: KeyLike = None,
    normalize: str | None = "auto",
    fixed: MatrixLike = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    allow_negative: bool = False,
    entries_checked: bool = False,
    may_pad: bool = True,
) -> Job:
    """From the arguments of `factorize`."""
    rank, table = whole_number(rank, "rank", 1), Table.of(X)
    init, fixed = start_in_order(init, table.names, "init"), start_in_order(fixed, table.names, "fixed")
    job = read_data(
        table, rank, objective_for(table, objective), solver, allow_negative, SIDES if may_pad else ()
    )
    objective, shapes = job.objective, job.shapes
    known = read_fixed(fixed, shapes, objective)
    job = replace(job, fixed=resized_pair(known, job.X.shape), norm=pinned_norm(objective, normalize))
    random = isinstance(init, str) and init == "random"
    job = replace(job, init=_read_init(init, job), key=read_key(key) if random else None)
    valid = job.valid & all_non_negative((known, job.init if isinstance(job.init, tuple) else None))
    for side in SIDES:
        valid &= check_fixed(objective, side, known[side])
    if normalize == "auto" and not any(part and (is_traced(part) or part.values.any()) for part in known):
        check_no_escape(objective)
    if not entries_checked:
        valid &= check_entries(job.X, objective.loss.weights, allow_negative)
        name_unobserved(job.X, objective.loss.weights, shapes[:2], table.names)
    tol = scalar(objective.loss.tol if tol is None else tol, "tol").astype(shapes.dtype)
    if is_traced((tol, max_steps)):
        valid &= all_non_negative((tol, jnp.asarray(0 if max_steps is None else max_steps, float)))
    steps = read_steps(job.solver.max_steps if max_steps is None else max_steps) * valid  # none if invalid
    return replace(job, rule=StoppingRule.of(objective.loss, tol, steps), valid=valid)


def check_negative(objective: Objective, allow_negative: bool) -> None:
    if allow_negative and not objective.loss.takes_negative:
        raise ValueError(
            f"{objective.loss.name} is not defined for negative data. With allow_negative, use "
            "jnmf.frobenius() or jnmf.huber(delta)."
        )


def read_data(
    table: Table,
    rank: int,
    objective: Objective,
    solver: Solver | None,
    allow_negative: bool,
    padded_sides: Sequence[int],
    new_rows: bool = False,
) -> Job:
    """A job that is still to get its start and its rule.

    Each of the `padded_sides` is padded if the solver and every term allow it.
    """
    check_negative(objective, allow_negative)
    X = as_sharded(as_matrix(table.X, "X", sharded=True))
    shapes = Shapes.read(X, rank)
    lines = (shapes.samples if shapes.split is None else shapes.split.each) + shapes.features
    width = rank + OVERSAMPLING
    copies = FACTOR_COPIES if objective.loss.squared else DIVERGENCE_COPIES
    numbers = (copies * rank + 3 * OVERSAMPLING) * lines + 6 * width * width
    require_memory(
        stored_bytes(X) + numbers * shapes.dtype.itemsize,
        f"Factorizing a {shapes.samples:,} x {shapes.features:,} matrix at rank {rank:,}",
    )
    objective = objective.fitted_to(shapes)
    check_together(objective)
    solver, weights, shape = check_solver(solver, objective), objective.loss.weights, shapes[:2]
    if solver.treats_rows_alone and not is_tracing():
        sides = [side for side in padded_sides if all(term.ignores_empty(side) for term in objective.terms)]
        shape = padded_shape(X, weights, sides)
    stored = as_stored(X, frozen=weights is None, shape=shape)
    if weights is not None:
        weights = padded_weights(weights, shapes[:2], shape)
        # In a fit, a column with no weight at all is left out. To a new row it is missing like any other.
        ignored = objective.loss.missing == "ignore" or is_complete(stored, weights, new_rows)
        objective = objective.with_loss(
            objective.loss.but(weights=weights, missing="ignore" if ignored else "shrink")
        )
    return Job(stored, objective, solver, shapes, StoppingRule(0.0, 0.0, np.int32(0)), objective.valid())


def read_factor(value: MatrixLike, name: str, shape: tuple[int, int], dtype: np.dtype) -> Array:
    factor = non_negative(value, name)
    if factor.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, but has {factor.shape}. W is samples x rank, and H is "
            "rank x features."
        )
    return factor.astype(dtype)


def _read_init(init: Init, job: Job) -> str | Pair | State:
    if isinstance(init, str) and init in STARTS:
        return init
    shapes = job.shapes
    if isinstance(init, Fit):
        same = (init.W.shape, init.H.shape, init.W.dtype) == (*map(shapes.of, SIDES), shapes.dtype)
        if same and init.state is not None and init.state.signature == job.signature:
            return init.state if job.X.shape == shapes[:2] else resized_state(init.state, job.X.shape)
        init = (init.W, init.H)
    if not isinstance(init, tuple | list) or len(init) != 2:
        names = ", ".join(f'"{name}"' for name in STARTS)
        given = repr(init) if isinstance(init, str) else f"a {type(init).__name__}"
        raise ValueError(f"init must be one of {names}, a pair (W, H) or a Fit, not {given}.")
    W, H = (
        read_factor(F, f"init's {NAMES[side]}", shapes.of(side), shapes.dtype) for side, F in enumerate(init)
    )
    return resized_pair((readable(W).T, H), job.X.shape)


def read_steps(max_steps: ArrayLike) -> Count:
    if is_traced(max_steps):
        return jnp.clip(max_steps, 0, MAX_STEPS).astype(jnp.int32)
    return np.int32(min(whole_number(max_steps, "max_steps", 0), MAX_STEPS))


def read_fixed(fixed: MatrixLike, shapes: Shapes, objective: Objective) -> FixedPair:
    """`fixed` is the known part of `H`, or a pair of those of `W` and `H`. NaN marks what is free."""
    parts = fixed if isinstance(fixed, tuple) else (None, fixed)
    if len(parts) != 2:
        raise ValueError("fixed must be known rows of H, or a pair (of W, of H) in which one may be None.")
    W, H = (None if part is None else _read_known(part, side, shapes) for side, part in enumerate(parts))
    for side in objective.simplex_sides:
        _check_simplex((W, H), side, alone=objective.simplex_sides == {H_SIDE})
    return W, H


def _read_known(part: MatrixLike, side: int, shapes: Shapes) -> Fixed:
    name = f"fixed {NAMES[side]}"
    known = as_real(part, name).astype(shapes.dtype)
    xp = jnp if is_traced(known) else np
    lines = xp.asarray(known).T if side == W_SIDE else xp.asarray(known)
    if known.ndim != 2 or len(lines) > shapes.rank or lines.shape[1] != shapes[side]:
        raise ValueError(
            f"{name} must have shape {shapes.of(side)}, or hold only the first components of that, "
            f"but has {known.shape}. Put NaN in the entries that are to be learnt."
        )
    non_negative(xp.where(xp.isnan(known), 0, known), name)
    lines = xp.pad(lines, ((0, shapes.rank - len(lines)), (0, 0)), constant_values=np.nan)
    return Fixed(xp.isnan(lines), xp.where(xp.isnan(lines), 0, lines))


def _check_simplex(fixed: FixedPair, side: int, alone: bool) -> None:
    if is_traced(fixed):
        return
    own = fixed[side]
    if own is not None:
        sums, complete = own.values.sum(axis=side), ~own.free.any(axis=side)
        wrong = (sums > 1 + 1e-4) | (complete & (sums < 1 - 1e-4) & (sums > 0))
        if wrong.any():
            raise ValueError(
                f"Row {wrong.argmax()} of fixed {NAMES[side]} sums to {sums[wrong.argmax()]:.6g}, "
                "which breaks the simplex. Divide it by its sum."
            )
    if alone:
        rigid = sum(part.values.any(axis=1) for part in fixed if part is not None) > 0
        if np.any(rigid & (True if own is None else own.free.any(axis=1))):
            raise ValueError(
                "With a simplex on H, a component can have non-zero fixed entries only if its whole "
                "row of H is fixed. Fix whole rows or only zeros, or drop the simplex."
            )
