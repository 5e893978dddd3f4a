"""Solving for `W` alone: what `transform` does, and how a fit ends."""

import contextlib
import threading
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool

from ..numerics import Count, Factor, Flag, Real
from ..objectives import H_SIDE, W_SIDE, Feasible, Objective, Pair, Problem, Slopes, Subproblem, restrictions
from ..programs import fetch, is_tracing, large_program, possibly, program, repeat_while
from ..solvers import (
    Solver,
    even_start,
    finish_rows,
    independence,
    is_built_in,
    precise_solver,
    solve_rows,
    with_exact_zeros,
)

# The solver's half-steps that a solve may take, and the active-set steps that may finish it.
ROW_LIMIT, FINISH_LIMIT = 500, 200
# The same residual means a larger error as components grow less independent, so below `SAFE` the tolerance
# shrinks with that. Below `DEPENDENT`, rounding hides the error, and a few half-steps only give a start.
SAFE, DEPENDENT, FEW_STEPS = 0.1, 1e-3, 20
# The most rounds for new rows, and a weight on missing cells that is as good as none.
ROUNDS, NEGLIGIBLE_WEIGHT = 30, 1e-4
# On a CPU, batched factorizations wait for XLA's pool of threads from within it. Several at once can fill the
# pool with waiting threads, and never end.
ONE_AT_A_TIME = threading.Lock()


class Solution(NamedTuple):
    """`W`, its `unsolved` rows, and those that active-set steps should finish."""

    W: Factor
    unsolved: Bool[Array, " rows"]
    unsure: Bool[Array, " rows"]
    any_unsure: Flag


def solve_W(
    problem: Problem, solver: Solver, pair: Pair, tol: Real, limit: Count, warm: bool
) -> tuple[Factor, Array]:
    """The best `W` for the `H` of `pair`, and the rows that are not solved.

    Unless `warm`, it does not depend on the `W` there. A user's solver has the last word.
    """
    solver, problem = precise_solver(solver, problem.objective), problem.for_W_alone()
    found = _by_half_steps(problem, solver, pair, tol, limit, warm)
    # Active-set steps are seldom needed, and take as long to compile as all the rest of a fit.
    if _can_finish(problem, solver) and possibly(found.any_unsure):
        with contextlib.nullcontext() if is_tracing() else ONE_AT_A_TIME:
            return jax.block_until_ready(_by_active_sets(problem, found, pair[H_SIDE], tol, limit))
    return found.W, found.unsolved


def _can_finish(problem: Problem, solver: Solver) -> bool:
    return is_built_in(solver) and not problem.feasible[W_SIDE].restricted


@program
def _by_half_steps(
    problem: Problem, solver: Solver, pair: Pair, tol: Real, limit: Count, warm: bool
) -> Solution:
    H, rows = pair[H_SIDE], problem.X.shape[0]
    apart = independence(H * problem.feature_scales(H)) if is_built_in(solver) else jnp.array(SAFE, H.dtype)
    dependent = apart < DEPENDENT

    def solve(subproblem: Subproblem, by_row: tuple[Factor, Array, Array]) -> tuple[Factor, Array, Array]:
        F = by_row[0] if warm else even_start(subproblem)
        few = dependent & subproblem.separable & _can_finish(problem, solver)
        steps = jnp.where(few, jnp.minimum(limit, FEW_STEPS), limit)
        memory = jax.tree.map(jnp.asarray, solver.init(subproblem, F))
        F, _, unsolved = solve_rows(solver, subproblem, F, memory, tol * jnp.clip(apart / SAFE, 0, 1), steps)
        unsure = (dependent | (unsolved & subproblem.separable)) & (limit > 0)
        F = with_exact_zeros(subproblem, F, limit > 0) if is_built_in(solver) else F
        return F, jnp.broadcast_to(unsolved[0], F.shape[1:]), jnp.broadcast_to(unsure[0], F.shape[1:])

    blank = jnp.ones(rows, bool)
    W = pair[W_SIDE] if warm else jnp.zeros((len(H), rows), H.dtype)
    W, unsolved, unsure = problem.by_rows(W_SIDE, (W, H), solve)((W, blank, blank))
    return Solution(W, unsolved, unsure, unsure.sum(dtype=W.dtype) > 0)


@large_program
def _by_active_sets(
    problem: Problem, found: Solution, H: Factor, tol: Real, limit: Count
) -> tuple[Factor, Array]:
    scales = problem.feature_scales(H)

    def solve(subproblem: Subproblem, by_row: tuple[Factor, Array, Array]) -> tuple[Factor, Array, Array]:
        F, unsolved, unsure = by_row

        def finished(carry: tuple[Array, Factor, Array]) -> tuple[Array, Factor, Array]:
            _, F, unsolved = carry
            rows = subproblem.pooled(unsure) > 0
            new, left = finish_rows(subproblem, scales, F, rows, tol, jnp.minimum(limit, FINISH_LIMIT))
            new = with_exact_zeros(subproblem, new, limit > 0)
            return jnp.array(False), jnp.where(rows, new, F), jnp.where(unsure, left[0], unsolved)

        # A loop and not a `cond`, which under `vmap` would always run, and factorize H once for each row.
        needed = unsure.sum(dtype=F.dtype) > 0
        _, F, unsolved = lax.while_loop(lambda carry: carry[0], finished, (needed, F, unsolved))
        return F, unsolved, unsure

    return problem.by_rows(W_SIDE, (found.W, H), solve)(found[:3])[:2]


def solve_for_fit(problem: Problem, solver: Solver, pair: Pair, tol: Real, wanted: Flag) -> Pair:
    """The pair with which a fit ends. Where it can, it starts afresh, and so gives what `transform` would."""
    traps = any(term.traps for term in problem.objective.penalties)
    warm = (
        traps
        or problem.feasible[W_SIDE].restricted
        or not (problem.objective.separates_samples and is_built_in(solver))
    )
    W, _ = solve_W(problem, solver, pair, tol, wanted * np.int32(ROW_LIMIT), warm)
    H = pair[H_SIDE]
    keeps_unused = problem.objective.simplex_sides or any(
        t.may_set_scale for t in problem.objective.constraints
    )
    return W, H if keeps_unused else _only_used(problem.feasible[H_SIDE], W, H)


@program
def _only_used(feasible: Feasible, W: Factor, H: Factor) -> Factor:
    return feasible.hold(jnp.where(W.sum(axis=1, keepdims=True) > 0, H, 0))


class Round(NamedTuple):
    """New rows after so many `rounds`, and which of them are still `moving`."""

    W: Factor
    unsolved: Bool[Array, " rows"]
    slopes: Slopes | None
    moving: Bool[Array, " rows"]
    rounds: Count
    goes_on: Flag


def solve_new_rows(
    problem: Problem, solver: Solver, pair: Pair, tol: Real, limit: Count, warm: bool
) -> tuple[Factor, Array]:
    """`solve_W` for new rows, in rounds where the problem depends on its solution.

    Missing cells weigh by how well their row is fitted. A non-convex penalty starts from the solution
    without it, as in a fit.
    """
    traps, H = not warm and any(term.traps for term in problem.objective.penalties), pair[H_SIDE]
    if not warm and problem.feasible[W_SIDE].restricted:
        pair, warm, traps = _from_unrestricted(problem, solver, pair, tol, limit), True, False
    if problem.shrinkage is None and not traps:
        return solve_W(problem, solver, pair, tol, limit, warm)

    def one_round(now: Round) -> Round:
        postponed = traps & (fetch(now.rounds) == 0)
        objective = problem.objective.with_strengths(~postponed, lambda term: term.traps)
        W, unsolved = solve_W(
            replace(problem, objective=objective, slopes=now.slopes), solver, (now.W, H), tol, limit, True
        )
        return _after_round(problem, now, (W, H), unsolved, tol, postponed)

    return repeat_while(lambda now: now.goes_on, one_round, _first_round(problem, pair, warm))[:2]


def _from_unrestricted(problem: Problem, solver: Solver, pair: Pair, tol: Real, limit: Count) -> Pair:
    """The allowed `W` nearest to the unrestricted solution, which active-set steps can find."""
    feasible, H = problem.feasible[W_SIDE], pair[H_SIDE]
    terms = problem.objective.terms
    objective = Objective(
        tuple(t for t in terms if not any(t is other for other in restrictions(problem.objective)))
    )
    plain = replace(problem, objective=objective, feasible=(Feasible(), Feasible()))
    W, _ = solve_new_rows(plain, solver, pair, tol, np.int32(ROW_LIMIT) * (limit > 0), warm=False)
    return _nearest_allowed(replace(plain, feasible=(feasible, Feasible())), (W, H)), H


@program
def _nearest_allowed(problem: Problem, pair: Pair) -> Factor:
    subproblem, W = problem.subproblem(W_SIDE, pair), pair[W_SIDE]
    W = problem.lifted(W_SIDE, W) if problem.fears_zeros else W
    return subproblem.project(W, subproblem.curvature(W))


@program
def _first_round(problem: Problem, pair: Pair, warm: bool) -> Round:
    problem, every = problem.near(pair) if warm else problem, jnp.ones(problem.X.shape[0], bool)
    W = pair[W_SIDE] if warm else even_start(problem.subproblem(W_SIDE, pair))
    return Round(W, every, problem.slopes_at(pair), every, jnp.int32(0), jnp.array(True))


@program
def _after_round(
    problem: Problem, now: Round, pair: Pair, unsolved: Array, tol: Real, postponed: Flag
) -> Round:
    pair = jnp.where(now.moving[None], pair[W_SIDE], now.W), pair[H_SIDE]
    slopes, moving = problem.near(pair).slopes, jnp.full_like(now.moving, postponed)
    if slopes is not None and now.slopes is not None:
        new, old = (s.missing / s.observed for s in (slopes, now.slopes))
        changed = jnp.abs(new - old) > 10 * tol * (new + NEGLIGIBLE_WEIGHT)
        moving |= problem.subproblem(W_SIDE, pair).pooled(changed)[0] > 0
    moving, rounds = now.moving & moving, now.rounds + 1
    goes_on = (moving.sum(dtype=pair[0].dtype) > 0) & (rounds < ROUNDS)
    return Round(pair[W_SIDE], jnp.where(now.moving, unsolved, now.unsolved), slopes, moving, rounds, goes_on)
