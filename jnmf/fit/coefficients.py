"""Solving for `W` alone: what `transform` does, and how a fit ends."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..numerics import Factor
from ..objectives import H_SIDE, W_SIDE, Half, Pair, Problem, Shrunk, Slopes
from ..solvers import Solver, even_start, finish_rows, independence, solve_rows, with_exact_zeros

# The solver's half-steps that a solve may take, and the Newton steps that may finish it.
ROW_LIMIT, FINISH_LIMIT = 500, 200
# The same residual means a larger error as components grow less independent, so below `SAFE` the tolerance
# shrinks with that. Below `DEPENDENT`, rounding hides the error, and a few half-steps only give a start.
SAFE, DEPENDENT, FEW_STEPS = 0.1, 1e-3, 20
# The most rounds for new rows, and a weight on missing cells that is as good as none.
ROUNDS, NEGLIGIBLE_WEIGHT = 30, 1e-4


class Round(NamedTuple):
    W: Factor
    unsolved: Array
    slopes: Slopes | None
    moving: Array
    steps: Array


def solve_W(
    problem: Problem, solver: Solver, pair: Pair, tol: Any, limit: Any, warm: bool, newton: bool = True
) -> tuple[Factor, Array]:
    """The best `W` for the `H` of `pair`, and the rows that are not solved.

    Unless `warm`, it does not depend on the `W` there. Without `newton`, the rows that need Newton steps
    count as not solved: those are seldom needed, and take as long to compile as all the rest of a fit.
    """
    whole = problem.half(W_SIDE, pair)
    scales = problem.feature_scales(whole.G)
    apart = independence(whole.G * scales)
    dependent = apart < DEPENDENT
    finishing = jnp.minimum(limit, FINISH_LIMIT)

    def solve(half: Half, tree: tuple[Factor, Array]) -> tuple[Factor, Array]:
        F, tighter = tree[0], tol * jnp.clip(apart / SAFE, 0, 1)
        steps = jnp.where(dependent & half.separable, jnp.minimum(limit, FEW_STEPS), limit)
        F, _, unsolved = solve_rows(solver, half, F, solver.init(half, F), tighter, steps)
        doubtful = (dependent | (unsolved & half.separable)) & (limit > 0)
        left = doubtful
        if newton:
            F, left = lax.cond(
                doubtful.sum(dtype=F.dtype) > 0,
                lambda: finish_rows(half, scales, F, doubtful, tol, finishing),
                lambda: (F, doubtful),
            )
        if not problem.loss.squared and half.feasible.axis is None:
            F = with_exact_zeros(half, F, limit > 0)
        return F, jnp.broadcast_to(jnp.where(doubtful, left, unsolved)[0], F.shape[1:])

    W = pair[W_SIDE] if warm else even_start(whole)
    return whole.by_rows(solve, (W, jnp.ones(W.shape[1], bool)))


def solve_new_rows(
    problem: Problem, solver: Solver, pair: Pair, tol: Any, limit: Any, warm: bool, newton: bool = True
) -> tuple[Factor, Array]:
    """`solve_W` for new rows, in rounds where the problem depends on its solution.

    Missing cells weigh by how well their row is fitted. A non-convex penalty starts from the solution
    without it, as in a fit.
    """
    traps = not warm and any(term.traps for term in problem.penalties)
    if problem.shrinkage is None and not traps:
        return solve_W(problem, solver, pair, tol, limit, warm, newton)
    H, rows = pair[H_SIDE], problem.X.shape[0]
    half = (problem.near(pair) if warm else problem).half(W_SIDE, pair)

    def one_round(now: Round) -> Round:
        acts = warm | (now.steps > 0)
        terms = tuple(replace(t, strength=t.strength * acts) if t.traps else t for t in problem.penalties)
        W, unsolved = solve_W(
            replace(problem, penalties=terms, slopes=now.slopes), solver, (now.W, H), tol, limit, True, newton
        )
        W, unsolved = jnp.where(now.moving[None], W, now.W), jnp.where(now.moving, unsolved, now.unsolved)
        slopes, moving = problem.near((W, H)).slopes, jnp.full(rows, traps & ~acts)
        if slopes is not None and now.slopes is not None:
            new, old = (s.missing / s.observed for s in (slopes, now.slopes))
            moving |= half.pooled(jnp.abs(new - old) > 10 * tol * (new + NEGLIGIBLE_WEIGHT))[0] > 0
        return Round(W, unsolved, slopes, now.moving & moving, now.steps + 1)

    slopes = half.loss.slopes if isinstance(half.loss, Shrunk) else None
    every = jnp.ones(rows, bool)
    start = Round(pair[W_SIDE] if warm else even_start(half), every, slopes, every, jnp.int32(0))
    last = lax.while_loop(
        lambda now: (now.moving.sum(dtype=H.dtype) > 0) & (now.steps < ROUNDS), one_round, start
    )
    return last.W, last.unsolved
