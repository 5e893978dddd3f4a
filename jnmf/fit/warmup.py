"""An easier problem to fit first, where a start would otherwise lead to a poor minimum.

A few heavy rows or columns draw every component to themselves, and leave the rest to be fitted at a crawl.
A non-convex term keeps whatever the first rough steps did. The easier problem has neither.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from ..data import Stored, on_devices
from ..numerics import Flag, PerRow, Real, divide, is_traced
from ..objectives import H_SIDE, W_SIDE, LossTerm, Objective, Pair, Problem, acting
from ..programs import (
    array_module,
    choose,
    eager_if_concrete,
    fetch,
    is_tracing,
    possibly,
    program,
    repeat_while,
)
from .job import Job
from .loop import State, Watch, iterate, start

# Heavy rows and columns are capped, and the caps are raised by these factors in turn. Before the last, heavy
# lines are fitted nearly as closely as they will be in the end, but steps still make headway. The first is a
# plain fit, which competes, since a heavy line that deserves a component may lose it under the caps.
RELIEFS = np.array([np.inf, 1, 10, 100, 1000, np.inf], np.float32)
# The most steps that each stage takes.
WARM_UP_STEPS = 2_000


def has_traps(objective: Objective) -> Flag:
    penalised = acting(term for term in objective.penalties if term.traps).any()
    return penalised | any(term.traps for term in objective.constraints)


def could_be_uneven(job: Job) -> bool:
    """Under a transformation, concrete data is looked at first, so that no needless warm-up is compiled."""
    if not isinstance(job.init, str) or not possibly(job.rule.tol > 0):
        return False
    data = job.X, job.objective.loss
    if not is_tracing() or is_traced(data):
        return True
    with eager_if_concrete():
        return possibly(on_devices(job.X, _is_uneven)(*data))


def _is_uneven(X: Stored, loss: LossTerm) -> Flag:
    return Problem.of(X, Objective((loss,))).uneven


def warmed_up(job: Job, may_be_uneven: bool, watch: Watch, problem: Problem | None = None) -> Pair | State:
    """Where the job begins: at its `init`, or at a fit to the easier problem from its named start."""
    if not isinstance(job.init, str):
        return job.init
    problem, traps = problem or job.problem(), has_traps(job.objective)
    uneven = problem.uneven if may_be_uneven and possibly(problem.uneven) else None
    if uneven is None and not (possibly(traps) and possibly(job.rule.tol > 0)):
        return job.first_pair(problem)
    # Without penalties the scale is free, and stays shared between the factors as the start has it.
    plain = replace(job, objective=job.objective.without_penalties(), norm=1 if job.norm == 1 else None)
    return _warm_up(plain, uneven, traps, watch)


def _warm_up(job: Job, uneven: Flag | None, traps: Flag, watch: Watch) -> Pair:
    """Where there is no need, it takes no steps. `uneven` is `None` if the data is known to be even."""
    xp = array_module()
    limit = xp.minimum(job.rule.max_steps, WARM_UP_STEPS) * (job.rule.tol > 0)

    def settle(problem: Problem, pair: Pair, needed: Flag) -> tuple[Pair, Array]:
        rule = job.rule._replace(max_steps=limit * needed, row_tol=None)
        state = start(problem, job.solver, rule, pair)
        best = iterate(problem, job.solver, rule, state, watch, job.fused).best
        return best.pair, best.score.value

    if uneven is None:
        problem = job.problem()
        return settle(problem, job.first_pair(problem), traps)[0]
    caps, needed = _caps(job.X, job.objective), fetch(uneven) & (limit > 0)

    def stage(carry: PyTree) -> PyTree:
        number, (pair, _), plain = carry
        problem = job.problem(_raised(caps, xp.asarray(RELIEFS)[number]))
        if is_tracing():
            pair = lax.cond(number < 2, lambda: job.first_pair(problem), lambda: pair)
        elif number < 2:
            pair = job.first_pair(problem)
        fitted = settle(problem, pair, needed | (traps & (number == 0)))
        return number + 1, fitted, choose(number == 0, fitted, plain)

    W, H = (xp.zeros((job.shapes.rank, size), job.X.dtype) for size in job.X.shape)
    blank = (W, H), xp.zeros((), job.X.dtype)
    _, capped, plain = repeat_while(lambda carry: carry[0] < len(RELIEFS), stage, (np.int32(0), blank, blank))
    return choose(needed & ~(plain[1] < capped[1]), capped[0], plain[0])


@program
def _caps(X: Stored, objective: Objective) -> list[PerRow]:
    """Weights under which no row or column is heavy."""
    weights = [jnp.ones(size, X.dtype) for size in X.shape]
    # A heavy column makes some rows look heavy too, so the rows are judged again without it.
    for side in (W_SIDE, H_SIDE, W_SIDE):
        weights[side] = jnp.ones_like(weights[side])
        size = Problem.of(X, objective, caps=weights).sizes[side]
        weights[side] = divide(size.capped(), size.mass, 1)
    return weights


@program
def _raised(caps: list[PerRow], relief: Real) -> list[PerRow]:
    return [jnp.minimum(cap * relief, 1) for cap in caps]
