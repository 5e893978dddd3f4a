"""Steps and convergence checks."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..data import across
from ..numerics import Factor
from ..objectives import H_SIDE, SIDES, W_SIDE, Half, Pair, Problem
from ..programs import choose
from ..solvers import Momentum, Solver
from .result import CHECKS, STRIDE
from .stopping import Score, Tolerance, is_settled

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

    `anchor` is the best pair seen at a scheduled check, and `passed` counts those checks. The data and
    the objective have been the same since step number `unchanged_since`.
    """

    walk: Walk
    anchor: Pair
    anchor_value: Array
    setbacks: Array
    steps: Array
    unchanged_since: Array
    passed: Array
    history: Array
    signature: Any = eqx.field(static=True)


class Run(NamedTuple):
    """A state, its anchor's score, and the `best` pair with its `score`: what would be returned now.

    While `offered`, `best` holds a candidate, and the next check measures it without taking steps. It
    stays if its value is no higher than `highest` and, if it `must_settle`, it is settled. If not, the pair
    that it displaced comes back: the walk's if that was `leading`, or else the anchor. `opening` is the first
    value seen.
    """

    state: State
    anchor: Score
    best: Pair
    score: Score
    settled: Array
    highest: Array
    must_settle: Array
    offered: Array
    leading: Array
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
    zero, first = jnp.zeros((), W.dtype), jnp.int32(0)
    return State(walk, pair, zero, zero, first, first, jnp.int32(1), history, signature)


def step(problem: Problem, solver: Solver, tiled: bool, walk: Walk) -> Walk:
    """Update `W`, then `H`. Reverse mode cannot differentiate a `tiled` step."""
    pair, barrier = list(walk.pair), problem.loss.barrier
    if solver.accelerate:
        for side in SIDES:
            ahead = solver.extrapolate(pair[side], walk.previous[side], walk.momentum.now, barrier)
            pair[side] = problem.feasible[side].enter(ahead)
        if problem.penalties:
            pair = list(problem.pinned((pair[0], pair[1])))
    memory, uphill = list(walk.memory), jnp.zeros((), pair[0].dtype)

    def update(half: Half, tree: tuple[Factor, Factor, Any, Any]) -> tuple[Factor, Factor, Any, Any]:
        F, before, memory, _ = tree
        move, memory = solver.update(half, F, memory)
        return move.F, before, memory, across(move.slope * (move.F - before))

    for side in SIDES:
        half = problem.half(side, (pair[0], pair[1]))
        tree = pair[side], walk.pair[side], memory[side], jnp.zeros_like(pair[side][0])
        pair[side], _, memory[side], rise = half.by_rows(update, tree) if tiled else update(half, tree)
        uphill += rise.sum()
    new = problem.settle((pair[W_SIDE], pair[H_SIDE]), walk.pair)
    momentum = walk.momentum.after_step(uphill > 0) if solver.accelerate else walk.momentum
    return Walk(new, walk.pair, momentum, (memory[0], memory[1]))


def resume(state: State) -> Run:
    """A run first measures its anchor, since the data or the objective may have changed."""
    unknown = jnp.full((), jnp.inf, state.setbacks.dtype)
    blank, no = Score(unknown, unknown, unknown, unknown), jnp.array(False)
    return Run(state, blank, state.anchor, blank, no, unknown, no, ~no, no, unknown, jnp.int32(-1), no)


def advance(problem: Problem, solver: Solver, run: Run, tolerance: Tolerance, end: Array) -> Run:
    """Step until `best` is settled, unless the tolerance is zero, or until step number `end`."""

    def unfinished(run: Run) -> Array:
        wanted = (run.state.steps < end) & (~run.settled | (tolerance.kkt == 0))
        return (wanted | run.offered | (run.checked < run.state.steps)) & ~run.diverged

    def stretch(run: Run) -> Run:
        return _stretch(problem, solver, run, tolerance, end, lax.fori_loop, tiled=solver.rowwise)

    return lax.while_loop(unfinished, stretch, run)


def unroll(problem: Problem, solver: Solver, run: Run, tolerance: Tolerance, count: int) -> Run:
    """`advance` by `count` steps, in loops that reverse mode can differentiate."""
    end = run.state.steps + count

    def repeat(first: Array, stop: Array, body: Any, walk: Walk) -> Walk:
        def once(walk: Walk, i: Array) -> tuple[Walk, None]:
            return lax.cond(first + i < stop, lambda walk: body(i, walk), lambda walk: walk, walk), None

        return lax.scan(jax.checkpoint(once, prevent_cse=False), walk, jnp.arange(STRIDE))[0]

    def block(run: Run, _: None) -> tuple[Run, None]:
        stop = jnp.minimum(run.state.steps + STRIDE, end)
        return _stretch(problem, solver, run, tolerance, stop, repeat, tiled=False), None

    # One block measures the start, and one may be cut short by a check.
    return lax.scan(jax.checkpoint(block, prevent_cse=False), run, length=count // STRIDE + 3)[0]


def _stretch(
    problem: Problem, solver: Solver, run: Run, tolerance: Tolerance, end: Array, repeat: Any, tiled: bool
) -> Run:
    """Step to the next check, by a loop like `fori_loop`, and make that check."""
    checks = jnp.asarray(CHECKS)
    state, first = run.state, run.offered & (run.checked < 0)
    latest, following = checks[state.passed - 1], checks[state.passed]
    steps = jnp.where(run.offered, state.steps, jnp.minimum(following, end))
    problem = problem.near(state.anchor)
    walk = repeat(state.steps, steps, lambda _, w: step(problem, solver, tiled, w), state.walk)
    pair, rival = choose(run.offered, (run.best, run.score), (walk.pair, run.anchor))
    scored = Score(*lax.stop_gradient(problem.measure(pair)))

    # Values under other data or another objective say nothing of how far this fit has come.
    changed = first & ~(jnp.abs(scored.value - state.anchor_value) <= problem.noise(scored.value))
    since = jnp.where(changed, latest, state.unchanged_since)
    history = jnp.where(changed & (checks == latest), scored.value, state.history)
    scores = jax.tree.map(lambda *both: jnp.stack(both), scored, rival)
    settles, rival_settles = is_settled(scores, history, since, steps, tolerance)

    # Each setback widens the allowance, so that a luckily low value cannot block the way.
    allowance = (1 + state.setbacks) * problem.noise(rival.value)
    finite = jnp.isfinite(scored.value)
    good = finite & (scored.value <= jnp.where(run.offered, run.highest, rival.value) + allowance)
    good = first | (good & (settles | ~(run.offered & run.must_settle)))
    displaced = choose(run.offered & run.leading, walk.pair, state.anchor)
    best, score, settled = choose(good, (pair, scored, settles), (displaced, rival, rival_settles))

    # Only scheduled checks steer, so that stopping and resuming changes nothing. A solve for W that
    # unsettles a fit has found a way off its plateau, and the steps go on from there.
    steer = steps == following
    unsettled = run.offered & run.settled & ~settled & solver.accelerate
    anchor, anchor_score = choose(steer | first | unsettled, (best, score), (state.anchor, run.anchor))
    setbacks, hopeless = state.setbacks, jnp.array(True)
    if solver.accelerate:
        hopeless = walk.momentum.ceiling < HOPELESS
        walk = walk._replace(momentum=choose(steer, walk.momentum.after_check(~good), walk.momentum))
        memory = solver.retreat(walk.memory[0]), solver.retreat(walk.memory[1])
        walk = choose((steer & ~good) | unsettled, Walk(anchor, anchor, walk.momentum, memory), walk)
        setbacks = jnp.where(steer, jnp.where(good, 0, setbacks + 1), setbacks)

    current = (latest == steps) | ~first
    history = jnp.where(current & (checks >= steps), score.value, history)
    state = State(
        walk,
        anchor,
        anchor_score.value,
        setbacks,
        steps,
        since,
        state.passed + steer,
        history,
        state.signature,
    )
    return run._replace(
        state=state,
        anchor=anchor_score,
        best=best,
        score=score,
        settled=settled,
        offered=jnp.array(False),
        leading=good & ~run.offered,
        opening=jnp.where(first, scored.value, run.opening),
        checked=jnp.where(current, steps, -1),
        diverged=~finite & (first | (hopeless & ~run.offered)),
    )
