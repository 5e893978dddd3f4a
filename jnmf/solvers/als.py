"""Alternating non-negative least squares."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import PyTree

from ..numerics import Factor, epsilon
from ..objectives import Objective, Simplex, Subproblem
from .base import BuiltIn, Move, Solver
from .gradient import ProjectedGradient
from .hals import HALS
from .rows import solve_rows

# Inner iterations per half-step. Only a nearly singular Gram matrix needs so many.
INNER_LIMIT = 1_000


class ALS(BuiltIn):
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
        return HALS().refusal(
            objective.but(terms=tuple(t for t in objective.terms if not isinstance(t, Simplex)))
        )

    def _inner(self, subproblem: Subproblem) -> Solver:
        return HALS() if subproblem.feasible.axis is None else ProjectedGradient()

    def init(self, subproblem: Subproblem, F: Factor) -> PyTree:
        return self._inner(subproblem).init(subproblem, F)

    def update(self, subproblem: Subproblem, F: Factor, memory: PyTree) -> tuple[Move, PyTree]:
        tol = epsilon(F) ** 0.6  # 7e-5 in float32, 4e-10 in float64
        new, memory, _ = solve_rows(self._inner(subproblem), subproblem, F, memory, tol, INNER_LIMIT)
        return Move.to(new, F, subproblem.loss.curvature(F)), memory
