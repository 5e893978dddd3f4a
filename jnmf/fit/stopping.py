"""When a fit is settled. Every entry point stops by this one rule."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics import is_traced
from .result import CHECKS

# At the default tolerance, the last half of the steps may have gained this share of the loss.
FALL = 1e-3
# A slow drift hardly shows in few steps, so before this many the share is smaller in proportion.
PATIENCE = 100


class Score(NamedTuple):
    """A pair's objective, its loss, its stationarity residual, and the misfit that gains are held against."""

    value: Array
    loss: Array
    kkt: Array
    misfit: Array


class Tolerance(NamedTuple):
    """The bounds on `kkt`, and on the objective's fall as a share of the misfit."""

    kkt: Any
    fall: Any

    @classmethod
    def of(cls, tol: Any, default: float) -> "Tolerance":
        return cls(tol, FALL * tol / default)


def is_settled(score: Score, history: Any, first: Any, steps: Any, tolerance: Tolerance) -> Any:
    """Whether a fit is stationary, and the last half of its steps gained next to nothing.

    The residual alone is also small on a plateau. `history` holds the objective at each of `CHECKS`, and
    this problem has been worked on from step number `first` to `steps`. NumPy input compiles nothing.
    """
    xp: Any = jnp if is_traced((score, history, steps)) else np
    taken = steps - first
    halfway = history[(xp.asarray(CHECKS) <= first + taken // 2).sum() - 1]
    allowed = tolerance.fall * xp.minimum(taken / PATIENCE, 1) * score.misfit
    level = (taken > 0) & (halfway - score.value <= allowed)
    return (score.kkt <= tolerance.kkt) & (level | (score.kkt == 0))
