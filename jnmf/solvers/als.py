"""Alternating non-negative least squares."""

from typing import Any, ClassVar

import equinox as eqx

from ..numerics import Factor, epsilon
from ..objectives import Half, Objective
from .base import Move, Solver, move_to
from .gradient import ProjectedGradient
from .hals import HALS
from .rows import solve_rows

# Inner iterations per half-step. Only a nearly singular Gram matrix needs so many.
INNER_LIMIT = 1_000


class ALS(Solver):
    """Each half-step solves its non-negative least-squares problem to tolerance.

    The solve is iterative, on the Gram matrix, so it takes any penalty and needs no factorization
    that an indefinite one would break. With `accelerate`, steps start from extrapolated points.
    """

    accelerate: bool = eqx.field(static=True, default=False)

    unrolls: ClassVar[bool] = False

    @property
    def max_steps(self) -> int:
        return 10_000

    def refusal(self, objective: Objective) -> str | None:
        return None if objective.loss.squared else f"it needs a squared loss, not {objective.loss.name}"

    def _inner(self, half: Half) -> Solver:
        return HALS() if half.feasible.axis is None else ProjectedGradient()

    def init(self, half: Half, F: Factor) -> Any:
        return self._inner(half).init(half, F)

    def update(self, half: Half, F: Factor, memory: Any) -> tuple[Move, Any]:
        tol = epsilon(F) ** 0.6  # 7e-5 in float32, 4e-10 in float64
        new, memory, _ = solve_rows(self._inner(half), half, F, memory, tol, INNER_LIMIT)
        return move_to(new, F, half.loss.curvature(F)), memory
