"""The compiled programs behind `factorize` and `transform`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..data import Stored
from ..objectives import H_SIDE, W_SIDE, Fixed, Objective, Order, Pair, Problem, Profile
from ..programs import alike, choose
from ..solvers import Solver, default_solver
from .coefficients import ROW_LIMIT, solve_W
from .loop import Run, State, advance, begin, resume, unroll
from .result import CHECKS, MAX_STEPS, Fit, Status, status_of
from .starts import named_start
from .stopping import Tolerance

# How often a fit goes on because solving for W has unsettled it.
RETRIES = 10
# A loss is rough if rounding may have moved it by this share.
ROUGH = 1e-4


class Inputs(NamedTuple):
    """What defines a problem, and can be differentiated."""

    X: Stored
    objective: Objective
    fixed: tuple[Fixed | None, Fixed | None]
    profile: Profile | None = None

    def problem(self, order: Order, caps: Sequence[Array] | None = None) -> Problem:
        return Problem.of(self.X, self.objective, self.fixed, order, self.profile, caps)


class Controls(NamedTuple):
    """How it is solved. `start` is a key, a pair `(W, H)` or a state.

    At step number `pause` it returns, without the work that ends a fit. Unless `finish`, it stops at the
    tolerance without solving for `W`.
    """

    start: Any
    tol: Any
    max_steps: Any
    valid: Any
    pause: Any = np.int32(MAX_STEPS)
    finish: Any = np.True_


@dataclass(frozen=True)
class Plan:
    """The static choices: each distinct plan is one compilation.

    `init` names the start, `order` is the norm of the pin, and `unrolled` a fixed number of steps.
    Without `newton`, a fit whose last solve needs Newton steps returns before that, to be continued.
    """

    rank: int
    solver: Solver
    init: str | None
    order: Order
    unrolled: int | None = None
    newton: bool = False


def signature(solver: Solver, order: Order, objective: Objective) -> Any:
    """A state continues exactly only under the same signature. One that was pickled may have other fields."""
    return type(solver), solver.accelerate, order, objective.simplex_sides, tuple(State.__dataclass_fields__)


def first_pair(problem: Problem, plan: Plan, key: Any) -> Pair:
    assert plan.init is not None
    return named_start(problem, plan.init, plan.rank, key, plan.solver.needs_positive_start)


def initial_state(problem: Problem, plan: Plan, inputs: Inputs, start: Any) -> State:
    kind = signature(plan.solver, plan.order, inputs.objective)
    if plan.init is not None:
        return begin(problem, plan.solver, first_pair(problem, plan, start), kind)
    if not isinstance(start, State):
        return begin(problem, plan.solver, (start[0].T, start[1]), kind)

    def held(pair: Pair) -> Pair:
        return problem.feasible[0].hold(pair[0]), problem.feasible[1].hold(pair[1])

    walk = start.walk._replace(pair=held(start.walk.pair), previous=held(start.walk.previous))
    fresh = begin(problem, plan.solver, walk.pair, kind).walk.memory
    if not alike(fresh, walk.memory):  # another optimiser
        walk = walk._replace(memory=fresh)
    return replace(start, walk=walk, anchor=held(start.anchor))


def _converge(
    problem: Problem, plan: Plan, objective: Objective, run: Run, controls: Controls
) -> tuple[Run, Array]:
    """Step until settled, solve for `W` as `transform` does, and see that it is still settled.

    Also returns whether the solve was put off, for want of Newton steps.
    """
    allowed = jnp.where(controls.valid, controls.max_steps, 0)
    tol, end = controls.tol, jnp.minimum(run.state.steps + allowed, MAX_STEPS)
    tolerance = Tolerance.of(tol, problem.loss.tol)
    pause = jnp.where(controls.pause < end, controls.pause, MAX_STEPS + 1)
    row_tol = problem.loss.row_tol * jnp.minimum(tol / problem.loss.tol, 1)
    warm = not problem.half(W_SIDE, run.best).separable or any(term.traps for term in problem.penalties)

    def attempt(carry: tuple[Run, Array, Array, Array]) -> tuple[Run, Array, Array, Array]:
        run, solved_at, tries, _ = carry
        run = advance(problem, plan.solver, run, tolerance, jnp.minimum(end, pause))
        steps, (_, H) = run.state.steps, run.best
        solving = controls.finish & (tol > 0) & (steps > solved_at) & (steps < pause) & ~run.diverged
        W, unsolved = solve_W(
            problem.near(run.best),
            default_solver(objective),
            run.best,
            row_tol,
            solving * ROW_LIMIT,
            warm,
            plan.newton,
        )
        put_off = solving & (unsolved.sum(dtype=W.dtype) > 0) & (not plan.newton)
        solving &= ~put_off
        if not objective.simplex_sides:
            H = problem.feasible[H_SIDE].hold(jnp.where(W.sum(axis=1, keepdims=True) > 0, H, 0))
        # An offer that falls short sends the fit on; if it cannot go on, it keeps a converged pair.
        last_word = run.settled & ((steps >= end) | (tries >= RETRIES))
        # It may be worse within the tolerance, but never worse than the start.
        opening = run.state.history[(run.state.unchanged_since > CHECKS).sum()]
        highest = jnp.minimum(run.score.value + tol**2 * jnp.abs(run.score.loss), opening)
        best = choose(solving, (W, H), run.best)
        return (
            run._replace(best=best, highest=highest, must_settle=last_word, offered=solving),
            steps,
            tries + 1,
            put_off,
        )

    start = (run, jnp.int32(-1), jnp.int32(0), jnp.array(False))
    run, *_, put_off = lax.while_loop(lambda carry: carry[0].offered, attempt, start)
    return run, put_off


def report(problem: Problem, run: Run, controls: Controls, recount: bool) -> Fit:
    state, (W, H) = run.state, run.best
    loss = problem.total_loss((W, H)) if recount else run.score.loss
    value = problem.value((W, H), loss) if recount else run.score.value
    invalid, diverged = ~controls.valid | ~jnp.isfinite(run.opening), run.diverged | ~jnp.isfinite(value)
    status = status_of(W, H, problem.sizes[W_SIDE].mass.sum(), run.settled, diverged)
    status = jnp.where(invalid, Status.INVALID_INPUT, status).astype(jnp.int32)
    W, H, value, loss, kkt = (
        a + jnp.where(invalid, jnp.nan, 0) for a in (W.T, H, value, loss, run.score.kkt)
    )
    return Fit(W, H, value, loss, kkt, state.steps, status, state.history, state)


def fit(plan: Plan, inputs: Inputs, controls: Controls) -> tuple[Fit, Array, Array]:
    """The fit, whether its loss is so rough that it must be recounted, and whether it needs Newton steps."""
    problem = inputs.problem(plan.order)
    run = resume(initial_state(problem, plan, inputs, controls.start))
    put_off = jnp.array(False)
    if plan.unrolled is None:
        run, put_off = _converge(problem, plan, inputs.objective, run, controls)
    else:
        run = unroll(problem, plan.solver, run, Tolerance.of(controls.tol, problem.loss.tol), plan.unrolled)
    # On sparse data a recount rarely helps, and is worth compiling only when it does.
    recount = plan.unrolled is not None
    rough = problem.noise(run.score.loss) > ROUGH * run.score.loss
    return report(problem, run, controls, recount), rough & (not recount), put_off
