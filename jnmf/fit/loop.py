"""Steps and convergence checks."""

import itertools
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..data.numerics import choose
from ..objectives.problem import SIDES, Problem
from ..objectives.terms import H_SIDE, W_SIDE, Pair
from ..solvers import Solver
from ..solvers.momentum import Momentum
from .result import History

MAX_STEPS = 10**9
# A check costs about a step, so they thin out; this also bounds the length of the history.
CHECKS = np.array(
    list(
        itertools.takewhile(
            lambda step: step < 2 * MAX_STEPS,
            itertools.accumulate(
                itertools.repeat(0), lambda step, _: step + 10 * (1 + step // 100)
            ),
        )
    ),
    np.int32,
)
# Momentum whose ceiling has sunk this low is not what made the objective infinite.
HOPELESS = 0.05


class Walk(NamedTuple):
    """What one step hands to the next."""

    pair: Pair
    previous: Pair
    momentum: Momentum
    memory: tuple[Any, Any]


class State(eqx.Module):
    """All that is needed to go on exactly. `anchor` is the best pair at a scheduled check."""

    walk: Walk
    anchor: Pair
    setbacks: Array
    steps: Array
    history: History
    signature: Any = eqx.field(static=True)


class Run(NamedTuple):
    """A state, and the pair that would be returned now, with its rough value and its residual."""

    state: State
    best: Pair
    value: Array
    kkt: Array
    anchor_value: Array
    anchor_kkt: Array
    checked: Array
    diverged: Array


def begin(problem: Problem, solver: Solver, pair: Pair, signature: Any) -> State:
    W, H = (problem.feasible[side].enter(pair[side]) for side in SIDES)
    pair = problem.settle(
        (W, H), (W, problem.pinned((W, problem.feasible[H_SIDE].hold(jnp.ones_like(H))))[H_SIDE])
    )
    memory = tuple(solver.init(problem.half(side, pair), pair[side]) for side in SIDES)
    walk = Walk(pair, pair, Momentum.start((), W.dtype), (memory[0], memory[1]))
    history = History(jnp.full(len(CHECKS), -1, jnp.int32), jnp.full(len(CHECKS), jnp.nan, W.dtype))
    return State(walk, pair, jnp.zeros((), W.dtype), jnp.zeros((), jnp.int32), history, signature)


def step(problem: Problem, solver: Solver, walk: Walk) -> Walk:
    """Update `W`, then `H`."""
    pair, barrier = list(walk.pair), problem.loss.barrier
    if solver.accelerate:
        for side in SIDES:
            ahead = solver.extrapolate(pair[side], walk.previous[side], walk.momentum.size, barrier)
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
    if not solver.accelerate:
        return Walk(new, walk.previous, walk.momentum, (memory[0], memory[1]))
    previous = choose(uphill > 0, new, walk.pair)
    return Walk(new, previous, walk.momentum.after_step(uphill > 0), (memory[0], memory[1]))


def unchecked(state: State) -> Run:
    unknown = jnp.full((), jnp.inf, state.setbacks.dtype)
    return Run(
        state, state.anchor, unknown, unknown, unknown, unknown, jnp.int32(-2), jnp.array(False)
    )


def advance(problem: Problem, solver: Solver, run: Run, target: Array | None, end: Array) -> Run:
    """Step until `kkt` is within `target`, if there is one, or until step number `end`."""
    checks = jnp.asarray(CHECKS)

    def unfinished(run: Run) -> Array:
        wanted = (run.state.steps < end) & (True if target is None else run.kkt > target)
        return (wanted | (run.checked < run.state.steps)) & ~run.diverged

    def stretch(run: Run) -> Run:
        # A call first measures its anchor, since the data or the objective may have changed.
        state, first = run.state, run.checked < -1
        following = checks[(checks <= state.steps).sum()]
        steps = jnp.where(first, state.steps, jnp.minimum(following, end))
        walk = lax.fori_loop(state.steps, steps, lambda _, w: step(problem, solver, w), state.walk)
        pair = choose(first, state.anchor, walk.pair)
        value, _, kkt = problem.measure(pair)
        kkt = run.kkt if target is None else kkt

        # Each setback widens the allowance, so that a luckily low value cannot block the way.
        allowance = (1 + state.setbacks) * problem.noise(run.anchor_value)
        finite = jnp.isfinite(value)
        good = first | (finite & (value <= run.anchor_value + allowance))
        best = choose(good, (pair, value, kkt), (state.anchor, run.anchor_value, run.anchor_kkt))

        # Only scheduled checks steer, so that stopping and resuming changes nothing.
        slot = (checks < steps).sum()
        scheduled = checks[slot] == steps
        steer = scheduled & ~first
        anchor = choose(steer | first, best, (state.anchor, run.anchor_value, run.anchor_kkt))
        setbacks, hopeless = state.setbacks, jnp.array(True)
        if solver.accelerate:
            retreat = (solver.retreat(walk.memory[0]), solver.retreat(walk.memory[1]))
            back = choose(good, walk, Walk(state.anchor, state.anchor, walk.momentum, retreat))
            back = back._replace(momentum=walk.momentum.after_check(~good))
            walk, hopeless = choose(steer, back, walk), walk.momentum.ceiling < HOPELESS
            setbacks = jnp.where(steer, jnp.where(good, 0, setbacks + 1), setbacks)

        current = scheduled | ~first
        entry = History(steps, best[1] if solver.accelerate else value)
        history = History(
            *(
                h.at[slot].set(jnp.where(current, e, h[slot]))
                for h, e in zip(state.history, entry, strict=True)
            )
        )
        state = State(walk, anchor[0], setbacks, steps, history, state.signature)
        checked = jnp.where(current, steps, -1)
        return Run(state, *best, *anchor[1:], checked, ~finite & (first | hopeless))

    return lax.while_loop(unfinished, stretch, run)
