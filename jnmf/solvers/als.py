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
    """Alternating non-negative least squares, which solves for each factor in turn to a tight tolerance.

    Each solve is iterative and works on the Gram matrix of the other factor, so penalties can be included. It
    takes the same objectives as `HALS`, and also a `simplex` on `W`. It cannot be used with `Unrolled`. Its
    default limit is 10,000 steps.

    Args:
        accelerate: Whether to use momentum, which starts each step from a point extrapolated from the last
            two. It is off by default.

    Example:
        ```python
        solver = jnmf.ALS()  # pass it to factorize as solver=
        ```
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
