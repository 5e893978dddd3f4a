"""Solving for one factor: a solver's half-step, repeated until every row is stationary."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..data import across
from ..numerics import ROUNDING, Count, Factor, PerRow, Real, divide, epsilon
from ..objectives import Subproblem
from .base import Solver, as_move
from .momentum import Momentum

# Half-steps between two looks at the rows' losses.
ROUND = 5


class Progress(NamedTuple):
    F: Factor
    previous: Factor
    momentum: Momentum
    memory: PyTree
    gain: Array


def even_start(subproblem: Subproblem) -> Factor:
    """Equal shares of every live component, which depend on no other row."""
    X, G = subproblem.loss.X, subproblem.loss.G
    shares = divide(1, G.sum(axis=1, keepdims=True))
    predicted = X.project_weights((shares * G).sum(axis=0, keepdims=True))
    return subproblem.feasible.enter(shares * divide(X.row_sums(jnp.abs)[None], predicted))


def solve_rows(
    solver: Solver,
    subproblem: Subproblem,
    F: Factor,
    memory: PyTree,
    tol: Real,
    limit: Count | int,
    brief: bool = False,
) -> tuple[Factor, PyTree, Array]:
    """Take up to `limit` half-steps from `F`, until each row's residual is within `tol`.

    Returns `F`, the solver's memory, and the rows that did not get there.

    Rows that stand alone have their own momentum and stop on their own, so that a row's result
    does not depend on the others. If the limit is often `brief`, more is compiled so that the last round
    does not evaluate the loss.
    """
    size, barrier, pooled = subproblem.loss.size, subproblem.loss.loss.barrier, subproblem.pooled

    def step(_: Array, progress: Progress) -> Progress:
        F, previous, momentum, memory, _ = progress
        ahead = solver.extrapolate(F, previous, momentum.now, barrier) if solver.accelerate else F
        start = subproblem.feasible.enter(ahead)
        move, memory = as_move(subproblem, start, memory, solver.update(subproblem, start, memory))
        restart = pooled(across(move.uphill * (move.F - F))) > 0
        return Progress(move.F, F, momentum.after_step(restart), memory, pooled(move.gain))

    def one_round(carry: tuple[Progress, Array, Array, Array]) -> tuple[Progress, Array, Array, Array]:
        before, active, gain, count = carry
        after = lax.fori_loop(0, ROUND, step, before)
        # No residual can fall below the rounding error of the gradient.
        floor = (ROUNDING * epsilon(F)) ** 2 * size.mass
        values: Callable[[Factor], PerRow] = subproblem.loss.values
        if brief:
            values = functools.partial(lax.cond, count + ROUND < limit, values, lambda _: size.mass)
        wanted = pooled(tol**2 * size.misfit(values(after.F)) + floor)
        swinging = ~(after.gain <= 4 * gain)
        after = after._replace(
            F=jnp.where(active, after.F, before.F), momentum=after.momentum.after_check(swinging)
        )
        return after, active & (after.gain > wanted), after.gain, count + ROUND

    unknown = pooled(jnp.full(F.shape[1], jnp.inf, F.dtype))
    first = Progress(F, F, Momentum.start(unknown.shape, F.dtype), memory, unknown)
    start = (first, unknown > 0, unknown, jnp.zeros((), jnp.int32))
    last, active, *_ = lax.while_loop(
        lambda carry: (carry[1].sum(dtype=F.dtype) > 0) & (carry[3] < limit), one_round, start
    )
    return last.F, last.memory, active
