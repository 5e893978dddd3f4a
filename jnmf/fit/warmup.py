"""An easier problem to fit first, where a start would otherwise lead to a poor minimum.

A few heavy rows or columns draw every component to themselves, and leave the rest to be fitted at a crawl.
A non-convex penalty keeps whatever the first rough steps did. The easier problem has neither.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..numerics import divide
from ..objectives import H_SIDE, W_SIDE, Objective, Pair, Penalty, Problem, acting
from .loop import advance, begin, resume
from .solve import Controls, Inputs, Plan, first_pair
from .stopping import Tolerance

# Data is uneven if capping its heavy rows, or its heavy columns, leaves less than this share of its mass.
EVEN = 0.5
# The caps are raised by these factors in turn. Before the last, heavy lines are fitted nearly as closely as
# they will be in the end, but steps still make headway.
RELIEFS = (1, 10, 100, 1000, float("inf"))
# The most steps that each stage takes.
WARM_UP_STEPS = 2_000


def is_uneven(inputs: Inputs) -> Array:
    rows, columns = (size.capped().sum() < EVEN * size.mass.sum() for size in inputs.problem(None).sizes)
    return rows | columns


def has_traps(objective: Objective) -> Any:
    return acting(term for term in objective.penalties if term.traps).any()


def without_penalties(inputs: Inputs) -> Inputs:
    terms = tuple(term for term in inputs.objective.terms if not isinstance(term, Penalty))
    return inputs._replace(objective=Objective(terms))


def _capping_weights(inputs: Inputs) -> list[Array]:
    weights = [jnp.ones(size, inputs.X.dtype) for size in inputs.X.shape]
    # A heavy column makes some rows look heavy too, so the rows are judged again without it.
    for side in (W_SIDE, H_SIDE, W_SIDE):
        weights[side] = jnp.ones_like(weights[side])
        size = inputs.problem(None, weights).sizes[side]
        weights[side] = divide(size.capped(), size.mass, 1)
    return weights


def warm_up(plan: Plan, inputs: Inputs, controls: Controls, uneven: Array | None, traps: Array) -> Pair:
    """The named start, fitted to `inputs` that have no penalties. Where there is no need, it takes no steps.

    `uneven` is `None` if the data is known to be even.
    """
    limit = jnp.minimum(controls.max_steps, WARM_UP_STEPS) * ((controls.tol > 0) & controls.valid)

    def settle(problem: Problem, pair: Pair, needed: Array) -> tuple[Pair, Array]:
        run = resume(begin(problem, plan.solver, pair, None))
        run = advance(problem, plan.solver, run, Tolerance.of(controls.tol, problem.loss.tol), limit * needed)
        return run.best, run.score.value

    if uneven is None:
        problem = inputs.problem(plan.order)
        return settle(problem, first_pair(problem, plan, controls.start), traps)[0]
    capping, uneven = _capping_weights(inputs), uneven & (limit > 0)

    def candidate(capped: Array) -> tuple[Pair, Array]:
        caps = [jnp.where(capped, cap, 1) for cap in capping]

        def stage(pair: Pair, relief: Array) -> tuple[Pair, Array]:
            problem = inputs.problem(plan.order, [jnp.minimum(cap * relief, 1) for cap in caps])
            return settle(problem, pair, jnp.where(capped, uneven, (uneven | traps) & (relief == jnp.inf)))

        start = first_pair(inputs.problem(plan.order, caps), plan, controls.start)
        pair, values = lax.scan(stage, start, jnp.array(RELIEFS, inputs.X.dtype))
        return pair, values[-1]

    # Heavy lines that deserve a component of their own may lose it under the caps, so a plain start competes.
    (W, H), values = lax.map(candidate, jnp.array([False, True]))
    better = uneven & ~(values[0] < values[1])
    return jnp.where(better, W[1], W[0]), jnp.where(better, H[1], H[0])
