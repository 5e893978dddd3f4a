"""Coordinate descent on a quadratic model of a subproblem, which HALS and Newton steps share."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import Coupling, descent_for, pick
from ..numerics import Factor, Gram, cosines, diagonal_of, divide, dot, epsilon, root
from ..objectives import Quadratic, Subproblem

SWEEPS = 3
# Half-steps cycle through this many different orders of the components.
ORDERS = 31


def with_scaled_hessians(
    subproblem: Subproblem,
    F: Factor,
    gradient: Factor,
    curvature: Factor,
    penalty: Quadratic,
    turn: Array,
    lower: Factor | float = 0.0,
) -> Factor:
    """Descend from `F`, but not below `lower`, where each row has a Hessian of its own.

    The loss has this `gradient`. Its `gram`, rescaled to the row's `curvature`, stands in for its Hessian. In
    the variables `Z = √curvature (F − lower)`, all rows have the same one.
    """
    gradient = gradient + penalty.gradient
    couplings = [Coupling(off_diagonal(cosines(subproblem.loss.gram)))]
    scale = root(curvature)
    unit, Z = divide(1, scale), scale * (F - lower)
    own, pull = penalty.diagonal, dot("kl,ln->kn", couplings[0].gram, Z)
    if penalty.gram is not None:
        couplings.append(Coupling(off_diagonal(penalty.gram), unit))
        own += diagonal_of(penalty.gram)
        pull += unit * dot("kl,ln->kn", couplings[1].gram, unit * Z)
    share = subproblem.feasible.mask(divide(curvature, curvature + own))
    Z = sweeps_for(subproblem, Z, turn, couplings)(Z + share * (pull - unit * gradient), share)[0]
    # Only the penalties move an entry that the loss does not see, or sees too faintly to count.
    step = divide(gradient, own + jnp.zeros_like(F), jnp.where(gradient > 0, F, 0))
    unseen = jnp.maximum(F - step, jnp.where(curvature > 0, lower, 0))
    return subproblem.feasible.hold(jnp.where(curvature > epsilon(F) ** 2 * own, lower + unit * Z, unseen))


def off_diagonal(A: Gram) -> Gram:
    return jnp.where(np.eye(len(A), dtype=bool), 0, A)


def sweeps_for(
    subproblem: Subproblem, F: Factor, turn: Array, couplings: list[Coupling]
) -> Callable[[Factor, Array], tuple[Factor, None]]:
    """The sweeps from `F` in the order of this `turn`, as a function of `offset` and `inverse_diagonal`."""
    return functools.partial(
        descent_for(subproblem.loss.X, F, couplings), F, order_of(len(F), turn), couplings
    )


def order_of(rank: int, turn: Array) -> Array:
    return pick(_orders(rank), turn)


def _orders(rank: int) -> np.ndarray:
    """Each line lists the components for `SWEEPS` sweeps. One fixed order is slow if they all correlate.

    The first components keep their relative order whatever the rank.
    """
    draws = np.random.default_rng(0).random((rank, ORDERS * SWEEPS))
    return draws.T.argsort(axis=1).astype(np.int32).reshape(ORDERS, -1)
