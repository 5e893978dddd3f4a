"""An easier problem to fit first, where a start would otherwise lead to a poor minimum.

A few heavy rows or columns draw every component to themselves, and leave the rest to be fitted at a crawl.
A non-convex penalty keeps whatever the first rough steps did. The easier problem has neither.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..data import Weights, divide
from ..objectives.terms import H_SIDE, W_SIDE, Objective, Penalty, acting
from .solve import Inputs

# Data is uneven if capping its heavy rows, or its heavy columns, leaves less than this share of its mass.
EVEN = 0.5
# The most steps that a warm-up takes.
WARM_UP_STEPS = 2_000


def is_uneven(inputs: Inputs, rank: int) -> Array:
    rows, columns = (size.capped(rank).sum() < EVEN * size.mass.sum() for size in inputs.problem(None).sizes)
    return rows | columns


def has_traps(objective: Objective) -> Any:
    return acting(term for term in objective.penalties if term.traps).any()


def without_penalties(inputs: Inputs) -> Inputs:
    terms = tuple(term for term in inputs.objective.terms if not isinstance(term, Penalty))
    return inputs._replace(objective=Objective(terms))


def evened_out(inputs: Inputs, rank: int, uneven: Array) -> Inputs:
    """If it is `uneven`, with weights that cap the heavy rows and columns."""
    given = inputs.objective.loss.weights or Weights()
    caps = [jnp.ones(size, inputs.X.dtype) for size in inputs.X.shape]

    def weighted() -> Inputs:
        return inputs._replace(objective=inputs.objective.with_weights(given.times(*caps)))

    # A heavy column makes some rows look heavy too, so the rows are judged again without it.
    for side in (W_SIDE, H_SIDE, W_SIDE):
        caps[side] = jnp.ones_like(caps[side])
        size = weighted().problem(None).sizes[side]
        caps[side] = jnp.where(uneven, divide(size.capped(rank), size.mass, 1), 1)
    return weighted()
