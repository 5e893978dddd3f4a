"""Which solver takes which objective."""

from ..objectives import Objective
from .als import ALS
from .base import Solver, is_built_in
from .gradient import ProjectedGradient
from .hals import HALS
from .multiplicative import MultiplicativeUpdates
from .newton import Newton

# Fastest first. One of the first three takes every objective.
SOLVERS: tuple[Solver, ...] = (HALS(), Newton(), ProjectedGradient(), MultiplicativeUpdates(), ALS())


def default_solver(objective: Objective) -> Solver:
    return next(solver for solver in SOLVERS if solver.refusal(objective) is None)


def precise_solver(solver: Solver, objective: Objective) -> Solver:
    """For solving to a tight tolerance. Built-in solvers all end alike, so the fastest stands in."""
    return default_solver(objective) if is_built_in(solver) else solver


def check_solver(solver: Solver | None, objective: Objective) -> Solver:
    """The solver to use, or an error that names those that would work."""
    if solver is None:
        return default_solver(objective)
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be None or an instance such as jnmf.HALS(), not {solver!r}.")
    reason = solver.refusal(objective)
    if reason:
        able = [f"{type(other).__name__}()" for other in SOLVERS if other.refusal(objective) is None]
        raise ValueError(
            f"{type(solver).__name__} cannot minimise this objective: {reason}. "
            f"Use {' or '.join(able)}, or leave solver=None."
        )
    return solver
