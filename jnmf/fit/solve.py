"""The compiled programs behind `factorize` and `transform`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..data import Factor, Stored
from ..data.numerics import choose
from ..objectives.feasible import Fixed
from ..objectives.problem import SIDES, Measure, Problem
from ..objectives.terms import H_SIDE, W_SIDE, Objective, Pair
from ..solvers import Solver, default_solver
from ..solvers.rows import even_start, solve_rows
from .loop import MAX_STEPS, Run, State, advance, begin, unchecked
from .result import Fit, Status
from .starts import named_start

# Half-steps allowed in a solve for W.
ROW_LIMIT = 500
# How often a fit goes on because solving for W has left H short of the tolerance.
RETRIES = 3


class Inputs(NamedTuple):
    """What defines a problem, and can be differentiated."""

    X: Stored
    objective: Objective
    fixed: tuple[Fixed | None, Fixed | None]

    def problem(self, order: int | None) -> Problem:
        return Problem.of(self.X, self.objective, self.fixed, order)


class Controls(NamedTuple):
    """How it is solved. `start` is a key, a pair `(W, H)` or a state."""

    start: Any
    tol: Any
    max_steps: Any
    valid: Any


@dataclass(frozen=True)
class Plan:
    """The static choices: each distinct plan is one compilation."""

    rank: int
    solver: Solver
    init: str | None
    order: int | None
    stops: bool


def signature(solver: Solver, order: int | None, objective: Objective) -> Any:
    """A state continues exactly only under the same signature."""
    return type(solver), solver.accelerate, order, objective.simplex_sides


def initial_state(problem: Problem, plan: Plan, inputs: Inputs, start: Any) -> State:
    kind = signature(plan.solver, plan.order, inputs.objective)
    if plan.init is not None:
        pair = named_start(problem, plan.init, plan.rank, start, plan.solver.needs_positive_start)
        return begin(problem, plan.solver, pair, kind)
    if not isinstance(start, State):
        return begin(problem, plan.solver, (start[0].T, start[1]), kind)

    def held(pair: Pair) -> Pair:
        return problem.feasible[0].hold(pair[0]), problem.feasible[1].hold(pair[1])

    walk = start.walk._replace(pair=held(start.walk.pair), previous=held(start.walk.previous))
    fresh = begin(problem, plan.solver, walk.pair, kind).walk.memory
    if jax.tree.structure(fresh) != jax.tree.structure(walk.memory):  # another optimiser
        walk = walk._replace(memory=fresh)
    return replace(start, walk=walk, anchor=held(start.anchor))


def solve_W(
    problem: Problem, objective: Objective, pair: Pair, tol: Any, limit: Any, warm: bool
) -> Factor:
    """The best `W` for the `H` of `pair`. Unless `warm`, it does not depend on the `W` there."""
    half, solver = problem.half(W_SIDE, pair), default_solver(objective)
    F = pair[W_SIDE] if warm else even_start(half)
    return solve_rows(solver, half, F, solver.init(half, F), tol, limit)[0]


class Ending(NamedTuple):
    run: Run
    pair: Pair
    measure: Measure
    target: Array
    tries: Array


def _converge(
    problem: Problem, plan: Plan, objective: Objective, run: Run, tol: Array, end: Array
) -> Ending:
    """Step to the tolerance, then solve for `W` as `transform` does, and check that it still holds."""
    row_tol = problem.loss.row_tol * jnp.minimum(tol / problem.loss.tol, 1)
    warm = not problem.half(W_SIDE, run.best).separable

    def attempt(ending: Ending) -> Ending:
        run = advance(problem, plan.solver, ending.run, ending.target, end)
        # The last try, when there must be one, returns the loop's own pair.
        solving = (ending.tries > 1) & ~run.diverged
        W = solve_W(problem, objective, run.best, row_tol, jnp.where(solving, ROW_LIMIT, 0), warm)
        H = run.best[H_SIDE]
        if not objective.simplex_sides:
            H = problem.feasible[H_SIDE].hold(jnp.where((W > 0).any(axis=1, keepdims=True), H, 0))
        pair = choose(solving, (W, H), run.best)
        measure = problem.measure(pair, accurate=True)
        worse = ~(measure.value <= run.value + problem.noise(run.value))
        short = (measure.kkt > tol) & (run.kkt <= tol)
        more = short & ~worse & (run.state.steps < end) & (ending.tries > 2)
        tries = jnp.where(more, ending.tries - 1, solving & (worse | short))
        return Ending(run, pair, measure, jnp.where(more, run.kkt * 0.7, tol), tries)

    start = Ending(run, run.best, Measure(tol, tol, tol), tol, jnp.int32(RETRIES + 2))
    return lax.while_loop(lambda ending: ending.tries > 0, attempt, start)


def report(
    problem: Problem, state: State, pair: Pair, measure: Measure, controls: Controls, diverged: Any
) -> Fit:
    alive = ((pair[W_SIDE] > 0).any(axis=1) & (pair[H_SIDE] > 0).any(axis=1)).any()
    failed = diverged | ~jnp.isfinite(measure.value)
    invalid = ~jnp.asarray(controls.valid) | ~jnp.isfinite(state.history.values[0])
    status = jnp.where(measure.kkt <= controls.tol, Status.CONVERGED, Status.MAX_STEPS)
    status = jnp.where(~alive & (problem.sizes[W_SIDE].mass.sum() > 0), Status.COLLAPSED, status)
    status = jnp.where(invalid, Status.INVALID_INPUT, jnp.where(failed, Status.DIVERGED, status))
    W, H, value, loss, kkt = (jnp.where(invalid, jnp.nan, a) for a in (*pair, *measure))
    return Fit(
        W.T, H, value, loss, kkt, state.steps, status.astype(jnp.int32), state.history, state
    )


def fit(plan: Plan, inputs: Inputs, controls: Controls) -> Fit:
    problem = inputs.problem(plan.order)
    state = initial_state(problem, plan, inputs, controls.start)
    end = jnp.minimum(state.steps + jnp.where(controls.valid, controls.max_steps, 0), MAX_STEPS)
    if plan.stops:
        run, pair, measure, *_ = _converge(
            problem, plan, inputs.objective, unchecked(state), controls.tol, end
        )
    else:
        run = advance(problem, plan.solver, unchecked(state), None, end)
        pair, measure = run.best, problem.measure(run.best, accurate=True)
    return report(problem, run.state, pair, measure, controls, run.diverged)


def coefficients(inputs: Inputs, H: Factor, tol: Any, max_steps: Any) -> Factor:
    problem = inputs.problem(None)
    return solve_W(problem, inputs.objective, (H, H), tol, max_steps, warm=False)
