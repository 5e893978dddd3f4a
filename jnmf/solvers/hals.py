"""Hierarchical alternating least squares: exact coordinate descent, one component at a time."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ..data import Coupling, across
from ..numerics import Factor, Gram, diagonal_of, divide
from ..objectives import (
    Objective,
    Proximal,
    Quadratic,
    ShrunkRowLoss,
    SquaredRowLoss,
    Subproblem,
    restrictions,
)
from . import restricted
from .base import BuiltIn, Move, refusal_of_simplex
from .coordinates import ORDERS, off_diagonal, sweeps_for, with_scaled_hessians
from .damping import damped, verified


class Memory(NamedTuple):
    turn: Array
    damping: Array
    inner: restricted.Memory | None = None


class HALS(BuiltIn):
    """Hierarchical alternating least squares, the default solver for the squared loss.

    It is coordinate descent. To update `W`, it forms `H Xᵀ` and `H Hᵀ` once and then goes through the
    components a few times, solving for each in closed form. `H` is updated in the same way.

    It needs the loss `frobenius` and cannot keep a `simplex` on `W`. With weights or missing entries, it
    takes `bounds` but no other constraint on the shape of a factor and no penalty that is not smooth. Its
    default limit is 20,000 steps, or 50,000 without momentum.

    Args:
        accelerate: Whether to use momentum, which starts each step from a point extrapolated from the last
            two.

    Example:
        ```python
        fit = jnmf.factorize(X, 3, solver=jnmf.HALS())
        ```
    """

    accelerate: bool = eqx.field(static=True, default=True)

    @property
    def max_steps(self) -> int:
        return 20_000 if self.accelerate else 50_000

    def refusal(self, objective: Objective) -> str | None:
        if not objective.loss.squared:
            return f"it needs a squared loss, not {objective.loss.name}"
        stepped = [term.name for term in restrictions(objective) if isinstance(term, Proximal)]
        if stepped and objective.loss.weights is not None:
            return f"it cannot take {stepped[0]} together with weights or missing cells"
        return refusal_of_simplex(objective)

    def init(self, subproblem: Subproblem, F: Factor) -> Memory:
        return Memory(
            jnp.zeros((), jnp.int32), jnp.zeros((), F.dtype), restricted.first_memory(subproblem, F)
        )

    def update(self, subproblem: Subproblem, F: Factor, memory: Memory) -> tuple[Move, Memory]:
        loss, penalty = subproblem.loss, damped(subproblem, F, memory.damping)
        assert isinstance(loss, SquaredRowLoss | ShrunkRowLoss)
        curvature, inner, feasible = loss.curvature(F), memory.inner, subproblem.feasible
        exact = isinstance(loss, SquaredRowLoss) and not loss.X.weighted
        gradient = loss.gradient(F)  # which is left uncomputed where the closed form needs none
        if feasible.restricted:
            model = restricted.QuadraticModel.of(subproblem, F, gradient, curvature, penalty)
            new, inner = model.descended(memory.turn, inner)
        elif isinstance(loss, SquaredRowLoss) and exact:
            gram = loss.gram if penalty.gram is None else loss.gram + penalty.gram
            sweeps = sweeps_for(subproblem, F, memory.turn, [Coupling(off_diagonal(gram))])
            new, _ = sweeps(*_closed_form(subproblem, F, gram, loss.cross, penalty))
        else:
            new = with_scaled_hessians(subproblem, F, gradient, curvature, penalty, memory.turn)
        if not exact:  # the model gives only a direction, along which the search is exact
            change = new - F
            descent = -across((gradient + penalty.gradient) * change)
            length = jnp.clip(divide(descent, loss.along(change) + penalty.along(change), 1), 0, 1)
            new = feasible.project(F + length[None] * change)
        move = Move.to(new, F, curvature + penalty.diagonal)
        move, damping = verified(subproblem, F, penalty, memory.damping, move)
        return move, Memory((memory.turn + 1) % ORDERS, damping, inner)


def _closed_form(
    subproblem: Subproblem, F: Factor, gram: Gram, cross: Factor, penalty: Quadratic
) -> tuple[Factor, Array]:
    """The offset and inverse diagonal of sweeps that minimise `½ Fᵀ gram F − crossᵀF` and the penalty."""
    cross -= penalty.gradient - penalty.diagonal * F - penalty.coupled(F)
    diagonal = diagonal_of(gram) + penalty.diagonal
    inverse_diagonal = subproblem.feasible.mask(divide(1, diagonal))
    # With no curvature the objective is linear: the entry goes to zero if it rises, or else stays.
    offset = jnp.where(diagonal > 0, cross * inverse_diagonal, jnp.where(cross < 0, 0, F))
    return subproblem.feasible.hold(offset), inverse_diagonal
