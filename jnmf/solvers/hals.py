"""Hierarchical alternating least squares: exact coordinate descent, one component at a time."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..data import Coupling, across, descent_for
from ..numerics import Factor, diagonal_of, divide, dot, root
from ..objectives import Objective, ShrunkRowLoss, SquaredRowLoss, Subproblem, simplex_axes
from .base import BuiltIn, Move
from .damping import damped, verified

SWEEPS = 3
# Half-steps cycle through this many different orders of the components.
ORDERS = 31


class Memory(NamedTuple):
    turn: Array
    damping: Array


class HALS(BuiltIn):
    """Coordinate descent for squared losses, and the default for them.

    Each half-step forms `H Xᵀ` and `H Hᵀ` once, then sweeps the components a few times, each in
    closed form. With `accelerate`, every step starts from a point extrapolated from the last two.
    """

    accelerate: bool = eqx.field(static=True, default=True)

    @property
    def max_steps(self) -> int:
        return 20_000 if self.accelerate else 50_000

    def refusal(self, objective: Objective) -> str | None:
        if not objective.loss.squared:
            return f"it needs a squared loss, not {objective.loss.name}"
        if any(axis is not None for axis in simplex_axes(objective)):
            return "it cannot keep a simplex on W"
        return None

    def init(self, subproblem: Subproblem, F: Factor) -> Memory:
        return Memory(jnp.zeros((), jnp.int32), jnp.zeros((), F.dtype))

    def update(self, subproblem: Subproblem, F: Factor, memory: Memory) -> tuple[Move, Memory]:
        """Descend on `½ Fᵀ(gram + diagonal)F − crossᵀF`, which is the objective unless there are weights."""
        loss, penalty = subproblem.loss, damped(subproblem, F, memory.damping)
        assert isinstance(loss, SquaredRowLoss | ShrunkRowLoss)
        curvature = loss.curvature(F)
        if isinstance(loss, SquaredRowLoss) and not loss.X.weighted:
            gram = loss.gram if penalty.gram is None else loss.gram + penalty.gram
            couplings, cross, gradient = [Coupling(gram)], loss.cross, None
        else:  # each row has a Hessian of its own, for which `gram` stands in, rescaled to its diagonal
            scale, gradient = root(divide(curvature, diagonal_of(loss.gram))), loss.gradient(F)
            couplings = [
                Coupling(loss.gram, scale),
                *([] if penalty.gram is None else [Coupling(penalty.gram)]),
            ]
            cross = scale * dot("kl,ln->kn", loss.gram, scale * F) - gradient
        cross -= penalty.gradient - penalty.diagonal * F - penalty.coupled(F)
        parts = (diagonal_of(A) * (1 if S is None else S * S) for A, S in couplings)
        diagonal = jnp.asarray(sum(parts, penalty.diagonal))

        # With no curvature the objective is linear: the entry goes to zero if it rises, or else stays.
        inverse_diagonal = subproblem.feasible.mask(divide(1, diagonal))
        offset = subproblem.feasible.hold(
            jnp.where(diagonal > 0, cross * inverse_diagonal, jnp.where(cross < 0, 0, F))
        )
        others = [Coupling(jnp.where(np.eye(len(F), dtype=bool), 0, A), S) for A, S in couplings]
        order = lax.dynamic_index_in_dim(_orders(len(F)), memory.turn, 0, False, allow_negative_indices=False)
        new = descent_for(loss.X, F, others)(F, order, others, offset, inverse_diagonal)

        if gradient is not None:  # the stand-in gave a direction, along which the search is exact
            change = new - F
            descent = -across((gradient + penalty.gradient) * change)
            length = jnp.clip(divide(descent, loss.along(change) + penalty.along(change), 1), 0, 1)
            new = jnp.maximum(F + length[None] * change, 0)
        move = Move.to(new, F, curvature + penalty.diagonal)
        move, damping = verified(subproblem, F, penalty, memory.damping, move)
        return move, Memory((memory.turn + 1) % ORDERS, damping)


def _orders(rank: int) -> np.ndarray:
    """Each line lists the components for `SWEEPS` sweeps. One fixed order is slow if they all correlate.

    The first components keep their relative order whatever the rank.
    """
    draws = np.random.default_rng(0).random((rank, ORDERS * SWEEPS))
    return draws.T.argsort(axis=1).astype(np.int32).reshape(ORDERS, -1)
