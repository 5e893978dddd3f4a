"""Steps and convergence checks."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..data.numerics import choose
from ..objectives.problem import SIDES, Problem
from ..objectives.terms import H_SIDE, W_SIDE, Pair
from ..solvers import Solver
from ..solvers.momentum import Momentum
from .result import CHECKS, STRIDE

# Momentum whose ceiling has sunk this low is not what made the objective infinite.
HOPELESS = 0.05


class Walk(NamedTuple):
    """What one step hands to the next."""

    pair: Pair
    previous: Pair
    momentum: Momentum
    memory: tuple[Any, Any]


class State(eqx.Module):
    """All that is needed to go on exactly.

    `anchor` is the best pair seen at a scheduled check, and `passed` counts those checks.
    """

    walk: Walk
    anchor: Pair
    setbacks: Array
    steps: Array
    passed: Array
    history: Array
    signature: Any = eqx.field(static=True)


class Scored(NamedTuple):
    pair: Pair
    value: Array
    loss: Array
    kkt: Array


class Run(NamedTuple):
    """A state, its scored anchor, and the `best` pair: the one that would be returned now.

    While `offered`, the next check takes no steps, and measures `offer` instead. That replaces
    `best` if it scores no higher than `offer.value` and `offer.kkt`. `opening` is the first value seen.
    """

    state: State
    anchor: Scored
    best: Scored
    offer: Scored
    offered: Array
    opening: Array
    checked: Array
    diverged: Array


def begin(problem: Problem, solver: Solver, pair: Pair, signature: Any) -> State:
    W, H = (problem.feasible[side].enter(pair[side]) for side in SIDES)
    if problem.pin is not None and problem.pin.order == 1:  # a row of zeros is not on the simplex
        empty = problem.pin.lengths(H) == 0
        W, H = jnp.where(empty, 0, W), problem.feasible[H_SIDE].hold(jnp.where(empty, 1, H))
    pair = problem.pinned((W, H))
    memory = tuple(solver.init(problem.half(side, pair), pair[side]) for side in SIDES)
    walk = Walk(pair, pair, Momentum.start((), W.dtype), (memory[0], memory[1]))
    history = jnp.full(len(CHECKS), jnp.nan, W.dtype)
    return State(walk, pair, jnp.zeros((), W.dtype), jnp.int32(0), jnp.int32(1), history, signature)


def step(problem: Problem, solver: Solver, walk: Walk) -> Walk:
    """Update `W`, then `H`."""
    pair, barrier = list(walk.pair), problem.loss.barrier
    if solver.accelerate:
        for side in SIDES:
            ahead = solver.extrapolate(pair[side], walk.previous[side], walk.momentum.now, barrier)
            pair[side] = problem.feasible[side].enter(ahead)
        if problem.penalties:
            pair = list(problem.pinned((pair[0], pair[1])))
    memory, uphill = list(walk.memory), jnp.zeros((), pair[0].dtype)
    for side in SIDES:
        half = problem.half(side, (pair[0], pair[1]))
        move, memory[side] = solver.update(half, pair[side], memory[side])
        pair[side] = move.F
        uphill += (move.slope * (move.F - walk.pair[side])).sum()
    new = problem.settle((pair[W_SIDE], pair[H_SIDE]), walk.pair)
    momentum = walk.momentum.after_step(uphill > 0) if solver.accelerate else walk.momentum
    return Walk(new, walk.pair, momentum, (memory[0], memory[1]))


def resume(state: State) -> Run:
    """A run first measures its anchor, since the data or the objective may have changed."""
    unknown = jnp.full((), jnp.inf, state.setbacks.dtype)
    anchor = Scored(state.anchor, unknown, unknown, unknown)
    return Run(state, anchor, anchor, anchor, jnp.array(True), unknown, jnp.int32(-1), jnp.array(False))


def advance(problem: Problem, solver: Solver, run: Run, tol: Array, end: Array) -> Run:
    """Step until `best` is within `tol`, unless that is zero, or until step number `end`."""

    def unfinished(run: Run) -> Array:
        wanted = (run.state.steps < end) & ((run.best.kkt > tol) | (tol == 0))
        return (wanted | run.offered | (run.checked < run.state.steps)) & ~run.diverged

    return lax.while_loop(unfinished, lambda run: _stretch(problem, solver, run, end, lax.fori_loop), run)


def unroll(problem: Problem, solver: Solver, run: Run, count: int) -> Run:
    """`advance` by `count` steps, in loops that reverse mode can differentiate."""
    end = run.state.steps + count

    def repeat(first: Array, stop: Array, body: Any, walk: Walk) -> Walk:
        def once(walk: Walk, i: Array) -> tuple[Walk, None]:
            return lax.cond(first + i < stop, lambda walk: body(i, walk), lambda walk: walk, walk), None

        return lax.scan(jax.checkpoint(once, prevent_cse=False), walk, jnp.arange(STRIDE))[0]

    def block(run: Run, _: None) -> tuple[Run, None]:
        return _stretch(problem, solver, run, jnp.minimum(run.state.steps + STRIDE, end), repeat), None

    # One block measures the start, and one may be cut short by a check.
    return lax.scan(jax.checkpoint(block, prevent_cse=False), run, length=count // STRIDE + 3)[0]


def _stretch(problem: Problem, solver: Solver, run: Run, end: Array, repeat: Any) -> Run:
    """Step to the next check, by a loop like `fori_loop`, and make that check."""
    checks = jnp.asarray(CHECKS)
    state, first = run.state, run.offered & (run.checked < 0)
    following = checks[state.passed]
    steps = jnp.where(run.offered, state.steps, jnp.minimum(following, end))
    walk = repeat(state.steps, steps, lambda _, w: step(problem, solver, w), state.walk)
    pair, rival = choose(run.offered, (run.offer.pair, run.best), (walk.pair, run.anchor))
    scored = Scored(pair, *lax.stop_gradient(problem.measure(pair)))

    # Each setback widens the allowance, so that a luckily low value cannot block the way.
    allowance = (1 + state.setbacks) * problem.noise(rival.value)
    finite = jnp.isfinite(scored.value)
    good = finite & (scored.value <= jnp.where(run.offered, run.offer.value, rival.value) + allowance)
    good = first | (good & (~run.offered | (scored.kkt <= run.offer.kkt)))
    best = choose(good, scored, rival)

    # Only scheduled checks steer, so that stopping and resuming changes nothing.
    steer = steps == following
    anchor = choose(steer | first, best, run.anchor)
    setbacks, hopeless = state.setbacks, jnp.array(True)
    if solver.accelerate:
        hopeless = walk.momentum.ceiling < HOPELESS
        walk = walk._replace(momentum=choose(steer, walk.momentum.after_check(~good), walk.momentum))
        memory = solver.retreat(walk.memory[0]), solver.retreat(walk.memory[1])
        walk = choose(steer & ~good, Walk(anchor.pair, anchor.pair, walk.momentum, memory), walk)
        setbacks = jnp.where(steer, jnp.where(good, 0, setbacks + 1), setbacks)

    current = (checks[state.passed - 1] == steps) | ~first
    due = current & (checks >= steps)
    history = jnp.where(due, best.value, state.history)
    state = State(walk, anchor.pair, setbacks, steps, state.passed + steer, history, state.signature)
    diverged = ~finite & (first | (hopeless & ~run.offered))
    checked = jnp.where(current, steps, -1)
    return Run(
        state,
        anchor,
        best,
        run.offer,
        jnp.array(False),
        jnp.where(first, scored.value, run.opening),
        checked,
        diverged,
    )
