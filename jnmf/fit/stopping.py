"""When a fit is checked, and when it is settled. Every entry point stops by this one rule."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..numerics import Count, Flag, Real, is_traced
from ..objectives import LossTerm, Score
from ..programs import array_module, is_tracing, possibly

MAX_STEPS = 10**9
# Checks come at multiples of this many steps.
STRIDE = 10
# At the default tolerance, the last half of the steps may have gained this share of the loss.
FALL = 1e-3
# A slow drift hardly shows in few steps, so before this many the share is smaller in proportion.
PATIENCE = 100


def _schedule() -> np.ndarray:
    """A check costs about a step, so they thin out. That also bounds the length of the history."""
    steps = [0]
    while steps[-1] < MAX_STEPS:
        steps.append(steps[-1] + STRIDE * (1 + steps[-1] // 100))
    return np.array(steps, np.int32)


CHECKS = _schedule()
# The objective at each of `CHECKS`, and past the last one that was reached, the latest value.
Values = Float[Array, " checks"]


class StoppingRule(NamedTuple):
    """The bounds on the residual, on the objective's `fall` as a share of the misfit, and on a call's steps.

    With a `tol` of zero, all the steps are taken and nothing more is done.
    `row_tol` bounds each row's residual in the closing solve for `W`. With `None` there is no such solve.
    """

    tol: Real
    fall: Real
    max_steps: Count
    row_tol: Real | None = None

    @classmethod
    def of(cls, loss: LossTerm, tol: Real, max_steps: Count) -> "StoppingRule":
        row_tol = loss.row_tol * (jnp if is_traced(tol) else np).minimum(tol / loss.tol, 1)
        return cls(tol, FALL * tol / loss.tol, max_steps, row_tol if possibly(tol > 0) else None)

    def is_met(self, score: Score, history: Values, first: Count | int, steps: Count) -> Flag:
        """Whether a fit is stationary, and the last half of its steps gained next to nothing.

        The residual alone is also small on a plateau. This problem has been worked on from step number
        `first` to `steps`.
        """
        xp, taken = array_module(), steps - first
        halfway = history[checks_up_to(first + taken // 2) - 1]
        allowed = self.fall * xp.minimum(taken / PATIENCE, 1) * score.misfit
        level = (taken > 0) & (halfway - score.value <= allowed)
        return (score.kkt <= self.tol) & (level | (score.kkt == 0))


def recorded(history: Values, steps: Count, value: Array) -> Values:
    return array_module().where(steps <= CHECKS, value, history)


def next_check(steps: Count) -> Count:
    return array_module().asarray(CHECKS)[checks_up_to(steps, CHECKS[:-1])]


def checks_up_to(steps: Count, checks: np.ndarray = CHECKS) -> Count:
    """How many are scheduled at this step number or before."""
    if is_tracing():
        return jnp.sum(steps >= checks)
    return np.asarray(checks.searchsorted(steps, "right"))
