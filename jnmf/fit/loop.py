"""The driver of every fit: `start`, then `step` and `check` until it is settled, then `finish`.

`iterate` runs the last three: in Python for concrete input, and in `lax.while_loop` under a transformation.
Between the two, a fused fit has `step` and `check` in such a loop, and leaves `finish` to Python.
"""

import functools
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ..data import across
from ..numerics import ROUNDING, Count, Factor, Flag, PerRow, epsilon
from ..objectives import SIDES, Feasible, Pair, Parameters, Point, Problem, Score, Subproblem
from ..programs import (
    Record,
    array_module,
    choose,
    fetch,
    is_tracing,
    possibly,
    program,
    same_shapes,
    steps_per_call,
)
from ..solvers import Momentum, Solver, as_move
from .coefficients import solve_for_fit
from .stopping import CHECKS, MAX_STEPS, StoppingRule, Values, next_check, recorded

# Momentum whose ceiling has sunk this low is not what made the objective infinite.
HOPELESS = 0.05
# How often a fit goes on because solving for W has unsettled it.
RETRIES = 10
# A fused fit is small, so even its first call may take this many steps.
FUSED_PACE = 200
ZERO = np.int32(0)


class Walk(NamedTuple):
    """What one step hands to the next: the latest `pair`, the one before it, and a memory for each factor."""

    pair: Pair
    previous: Pair
    momentum: Momentum
    memory: tuple[PyTree, PyTree]


class State(Record):
    """All that is needed to go on exactly."""

    walk: Walk
    # The best point at a scheduled check, to which the walk falls back; and the best at the latest check.
    anchor: Point
    best: Point
    history: Values
    # Step numbers: the last that this call may reach, the present one, and that of the latest check.
    last_step: Count
    steps: Count = ZERO
    checked: Count = ZERO - 1  # before the first
    # The data and the objective have been the same since this step.
    unchanged_since: Count = ZERO
    # How many scheduled checks in a row found no improvement, and how often this call has solved for W.
    setbacks: Count = ZERO
    solves: Count = ZERO
    # Whether `best` meets the stopping rule, the objective is not finite, and `finish` has ended the fit.
    settled: Flag = np.False_
    diverged: Flag = np.False_
    finished: Flag = np.False_
    # It continues exactly only in a fit with the same signature.
    signature: Hashable = eqx.field(default=None, static=True)


# Is called between programs, and stops the fit if it raises.
Watch = Callable[[State], object] | None
# NumPy would warn where a fit that has diverged compares infinities.
quiet = np.errstate(all="ignore")


def iterate(
    problem: Problem,
    solver: Solver,
    rule: StoppingRule,
    state: State,
    watch: Watch = None,
    fused: bool = False,
) -> State:
    """Run a fit that has been started until it is finished.

    If `fused`, its checks are compiled together with its steps, which pays over many small fits.
    """
    if is_tracing():
        return iterate_traced(problem, solver, rule, state, np.int32(MAX_STEPS + 1))
    pace = FUSED_PACE if fused else 1  # the most steps in one call, so that Ctrl-C gets its turn
    while not state.finished:
        while needs_steps(rule, state):
            began, before = time.perf_counter(), int(state.steps)
            pause = np.int32(min(before + pace, MAX_STEPS + 1))
            if fused:
                state = _fetched(_stretches(problem, solver, rule, state, pause))
            else:
                due = min(next_check(state.checked), state.last_step)
                if count := min(due, pause) - state.steps:
                    walk = step(problem, solver, state.walk, state.anchor.parameters, count)
                    state = state.but(walk=walk, steps=state.steps + count)
                state = check(problem, solver, rule, state) if due <= pause else jax.block_until_ready(state)
            pace = steps_per_call(int(state.steps) - before, time.perf_counter() - began)
            if watch is not None:
                watch(state)
        state = finish(problem, solver, rule, state, fused)
    return state


def iterate_traced(problem: Problem, solver: Solver, rule: StoppingRule, state: State, pause: Count) -> State:
    """The same loops within one program. They also end at the scheduled check at step number `pause`."""

    def attempt(state: State) -> State:
        return finish(problem, solver, rule, _stretches(problem, solver, rule, state, pause))

    return lax.while_loop(lambda now: ~now.finished & (now.steps < pause), attempt, state)


@program
def _stretches(problem: Problem, solver: Solver, rule: StoppingRule, state: State, pause: Count) -> State:
    """Steps and checks, up to the first check at or after step number `pause`."""

    def stretch(state: State) -> State:
        due = jnp.minimum(next_check(state.checked), state.last_step)
        walk = step(problem, solver, state.walk, state.anchor.parameters, due - state.steps)
        return check(problem, solver, rule, state.but(walk=walk, steps=due))

    return lax.while_loop(lambda now: needs_steps(rule, now) & (now.steps < pause), stretch, state)


def _fetched(state: State) -> State:
    """For Python to steer by. The walk holds the solver's memory, which NumPy may have no type for."""
    return jax.tree.map(fetch, state.but(walk=None)).but(walk=state.walk)


def _fused_measure(problem: Problem, solver: Solver, rule: StoppingRule, state: State, pair: Pair) -> Point:
    """As the start of a fit that takes no steps, for which nothing more is compiled."""
    unchecked = state.but(walk=state.walk._replace(pair=pair), steps=ZERO, checked=ZERO - 1, last_step=ZERO)
    return _fetched(_stretches(problem, solver, rule, unchecked, ZERO + 1)).best


def needs_steps(rule: StoppingRule, state: State) -> Flag:
    """A fit goes on until it is settled, unless its tolerance is zero. Before all, its start is checked."""
    wanted = (state.steps < state.last_step) & (~state.settled | (rule.tol == 0))
    return (state.checked < 0) | (wanted & ~state.diverged)


@quiet
def start(problem: Problem, solver: Solver, rule: StoppingRule, init: Pair | State) -> State:
    """From a pair, or from the state of an earlier fit, whose data or objective may have been different."""
    xp = array_module()
    if not isinstance(init, State):
        walk, parameters = _first_walk(problem, solver, init)
        unknown: Any = np.full((), np.inf, problem.X.dtype)
        point = Point(walk.pair, Score(*[unknown] * len(Score._fields)), parameters)
        return State(walk, point, point, xp.full(len(CHECKS), unknown), rule.max_steps)

    walk, pair = _continued_walk(problem, solver, init.walk, init.anchor.pair)
    anchor, latest = problem.measure(pair), xp.where(init.steps >= CHECKS, CHECKS, 0).max()
    # Values under other data or another objective say nothing of how far this fit has come.
    changed = ~(abs(anchor.score.value - init.anchor.score.value) <= anchor.score.noise)
    state = init.but(
        walk=walk,
        anchor=anchor,
        history=xp.where(changed & (latest == CHECKS), anchor.score.value, init.history),
        last_step=xp.minimum(init.steps + rule.max_steps, MAX_STEPS),
        unchanged_since=xp.where(changed, latest, init.unchanged_since),
        solves=ZERO,
        finished=np.False_,
    )
    return check(problem, solver, rule, state)


@program
def step(problem: Problem, solver: Solver, walk: Walk, parameters: Parameters, count: Count) -> Walk:
    """Take `count` steps, with the `parameters` held fixed."""
    once = functools.partial(one_step, problem.holding(parameters), solver, solver.treats_rows_alone)
    return lax.fori_loop(0, count, once, walk)


def one_step(problem: Problem, solver: Solver, tiled: bool, _: Array, walk: Walk) -> Walk:
    """Extrapolate, update `W`, update `H`, and pin the scale. It has no reverse derivative if `tiled`."""
    pair, memory, barrier = list(walk.pair), list(walk.memory), problem.loss.barrier
    if solver.accelerate:
        for side in SIDES:
            ahead = solver.extrapolate(pair[side], walk.previous[side], walk.momentum.now, barrier)
            pair[side] = problem.feasible[side].enter(ahead)
        if problem.objective.penalties:
            pair = list(problem.pinned((pair[0], pair[1])))

    def half_step(subproblem: Subproblem, by_row: tuple[Factor, Factor, PyTree, PerRow]) -> PyTree:
        # Tiles write their results in place, so the rise comes in as a blank.
        F, before, memory, _ = by_row
        move, memory = as_move(subproblem, F, memory, solver.update(subproblem, F, memory))
        return move.F, before, memory, across(move.uphill * (move.F - before))

    total_rise, previous = jnp.zeros((), pair[0].dtype), list(walk.pair)
    for side in SIDES:
        by_row = pair[side], previous[side], memory[side], jnp.zeros_like(pair[side][0])
        update = problem.by_rows(side, (pair[0], pair[1]), half_step, tiled)
        # Keeping the `previous` that comes back through the tiles spares XLA a copy of it.
        pair[side], previous[side], memory[side], rise = update(by_row)
        total_rise += rise.sum()
    new, old = problem.pinned((pair[0], pair[1]), walk.pair), (previous[0], previous[1])
    momentum = walk.momentum
    if solver.accelerate:
        new, old = problem.balanced(new, old)
        momentum = momentum.after_step(total_rise > 0)
    return Walk(new, old, momentum, (memory[0], memory[1]))


@quiet
def check(problem: Problem, solver: Solver, rule: StoppingRule, state: State) -> State:
    """Measure the walk. If momentum has made it worse, it falls back to the anchor.

    Only scheduled checks steer, so that stopping and resuming changes nothing.
    """
    xp, point, first = array_module(), problem.measure(state.walk.pair), state.checked < 0
    scheduled = state.steps == next_check(state.checked)
    improved = _is_within(state, point, state.anchor.score)
    best = choose(first | improved, point, state.anchor)
    hopeless = fetch(state.walk.momentum.ceiling) < HOPELESS if solver.accelerate else True
    diverged = ~xp.isfinite(best.score.value) | (~xp.isfinite(point.score.value) & hopeless)
    anchor = choose(scheduled, best, state.anchor)
    state = _with_best(rule, state, best).but(anchor=anchor, checked=state.steps, diverged=diverged)
    if not solver.accelerate:
        return state
    steers, momentum = scheduled & ~first, state.walk.momentum
    walk = state.walk._replace(momentum=choose(steers, momentum.after_check(~improved), momentum))
    setbacks = xp.where(steers, xp.where(improved, 0, state.setbacks + 1), state.setbacks)
    return _fall_back(solver, state.but(walk=walk, setbacks=setbacks), steers & ~improved)


@quiet
def finish(problem: Problem, solver: Solver, rule: StoppingRule, state: State, fused: bool = False) -> State:
    """Solve for `W` as `transform` does. If that finds a way off a plateau, the fit is not finished."""
    xp, steps_done, old = array_module(), ~needs_steps(rule, state), state.best.score
    solving = steps_done & (rule.tol > 0) & ~state.diverged
    if rule.row_tol is not None and possibly(solving):
        near = problem.holding(state.best.parameters)
        pair = solve_for_fit(near, solver, state.best.pair, rule.row_tol, solving)
        point = _fused_measure(problem, solver, rule, state, pair) if fused else problem.measure(pair)
        candidate = _with_best(rule, state, point)
        # It may be worse within the tolerance, but never worse than the start.
        first_value = state.history[(state.unchanged_since > CHECKS).sum()]
        highest = xp.minimum(old.value + rule.tol**2 * abs(old.loss), first_value)
        # A fit that cannot go on keeps a settled pair.
        must_settle = state.settled & ((state.steps >= state.last_step) | (state.solves >= RETRIES))
        no_worse = _is_within(state, candidate.best, old._replace(value=highest))
        accepted = solving & no_worse & (candidate.settled | ~must_settle)
        unsettled = accepted & state.settled & ~candidate.settled & solver.accelerate
        state = state.but(
            best=choose(accepted, candidate.best, state.best),
            anchor=choose(unsettled, candidate.best, state.anchor),
            history=xp.where(accepted, candidate.history, state.history),
            settled=xp.where(accepted, candidate.settled, state.settled),
            solves=state.solves + solving,
        )
        state = _fall_back(solver, state, unsettled)
    return state.but(finished=steps_done & ~needs_steps(rule, state))


def _is_within(state: State, point: Point, bound: Score) -> Flag:
    """Each setback widens the allowance, so that a luckily low value cannot block the way."""
    value, allowance = point.score.value, (1 + state.setbacks).astype(bound.noise.dtype) * bound.noise
    return array_module().isfinite(value) & (value <= bound.value + allowance)


def _with_best(rule: StoppingRule, state: State, best: Point) -> State:
    history = recorded(state.history, state.steps, best.score.value)
    settled = rule.is_met(best.score, history, state.unchanged_since, state.steps)
    return state.but(best=best, history=history, settled=settled)


def _fall_back(solver: Solver, state: State, needed: Flag) -> State:
    if not (solver.accelerate and possibly(needed)):
        return state
    pair = state.anchor.pair
    walk = Walk(pair, pair, state.walk.momentum, _retreat(solver, state.walk.memory))
    return state.but(walk=choose(needed, walk, state.walk))


@program
def _retreat(solver: Solver, memory: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    return solver.retreat(memory[0]), solver.retreat(memory[1])


@program
def _first_walk(problem: Problem, solver: Solver, pair: Pair) -> tuple[Walk, Parameters]:
    pair = problem.entered(pair)
    walk = Walk(pair, pair, Momentum.start((), pair[0].dtype), _first_memory(problem, solver, pair))
    return walk, Parameters(
        problem.slopes_at(pair), jnp.zeros((), pair[0].dtype) if problem.loss.estimates else None
    )


def _first_memory(problem: Problem, solver: Solver, pair: Pair) -> tuple[PyTree, PyTree]:
    of_W, of_H = (solver.init(problem.subproblem(side, pair), pair[side]) for side in SIDES)
    return jax.tree.map(jnp.asarray, (of_W, of_H))


@program
def _continued_walk(problem: Problem, solver: Solver, walk: Walk, anchor: Pair) -> tuple[Walk, Pair]:
    pair, previous, anchor = (
        (_kept(problem.feasible[0], W), _kept(problem.feasible[1], H)) for W, H in (*walk[:2], anchor)
    )
    fresh = _first_memory(problem, solver, pair)  # which a solver with other settings may need
    fits = same_shapes(fresh, walk.memory)
    return Walk(pair, previous, walk.momentum, walk.memory if fits else fresh), anchor


def _kept(feasible: Feasible, F: Factor) -> Factor:
    """`F` to the last digit, unless the fixed entries or the constraints have changed."""
    if not feasible.restricted:
        return feasible.hold(F)
    allowed = feasible.enter(F)
    same = jnp.abs(allowed - F) <= ROUNDING * epsilon(F) * F.max(axis=1, keepdims=True)
    return jnp.where(same.all(), feasible.hold(F), allowed)
