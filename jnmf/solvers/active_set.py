"""Small non-negative least-squares problems, one for each row, solved exactly from QR factors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float

from ..numerics import Gram, divide, dot, epsilon, root

Vector = Float[Array, " rank"]
Mask = Bool[Array, " rank"]

# A ridge of this many rounding errors on the change keeps dependent components solvable.
RIDGE = 10


class Search(NamedTuple):
    """A feasible `change`, and the `support` of the entries that may be positive after it.

    Until it is `careful`, which it is from the first feasible solution on, it drops many entries at once.
    """

    change: Vector
    support: Mask
    careful: Array
    going: Array
    steps: Array


def best_change(
    A: Float[Array, "rank rank"],
    b: Vector,
    slope: Vector,
    ridge: Vector,
    w: Vector,
    free: Mask,
    simplex: bool,
) -> Vector:
    """The `Δ` that minimises `½‖AΔ + b‖² + slopeᵀΔ + ½ ridgeᵀΔ²` with `w + Δ ≥ 0`.

    Only `free` entries change, and on a `simplex` their sum does not. This is Lawson and Hanson's method.
    Working on the change lets a second call correct the rounding errors of the first.
    """
    rank = len(w)
    lengths = root((A * A).sum(axis=0) + ridge)
    free, damping = free & (lengths > 0), root(ridge) + RIDGE * epsilon(w) * lengths

    def on_support(support: Mask) -> tuple[Vector, Array]:
        """The best change that takes the other free entries to zero, and the simplex's multiplier."""
        dropped = jnp.where(free & ~support, -w, 0)
        top = jnp.column_stack([jnp.where(support[None], A, 0), b + dot("lk,k->l", A, dropped)])
        bottom = jnp.pad(jnp.diag(jnp.where(support, damping, 1)), ((0, 0), (0, 1)))
        factor = jnp.linalg.qr(jnp.concatenate([top, bottom]), mode="r")[:rank]
        R = factor[:, :rank]
        forces = jnp.where(support[:, None], jnp.column_stack([slope, jnp.ones_like(w)]), 0)
        by_slope, by_sum = solve_triangular(R, forces, trans="T").T
        target = factor[:, rank] + by_slope
        multiplier = divide(dropped.sum() - (by_sum * target).sum(), (by_sum * by_sum).sum()) * simplex
        return jnp.where(support, -solve_triangular(R, target + multiplier * by_sum), dropped), multiplier

    def iterate(search: Search) -> Search:
        change, support, careful, _, steps = search
        wanted, multiplier = on_support(support)
        blocked = support & (w + wanted <= 0)
        # Either go as far as the first bound, and drop that entry,
        reach = jnp.where(blocked, divide(w + change, change - wanted), jnp.inf)
        leaving = jnp.where(careful, reach <= reach.min(), True) & blocked
        partway = jnp.maximum(change + jnp.minimum(reach.min(), 1) * (wanted - change), -w)
        # or go all the way, and take in the entry that would gain most.
        gradient = dot("lk,l->k", A, b + dot("lk,k->l", A, wanted)) + slope + ridge * wanted + multiplier
        pull = jnp.where(free & ~support, divide(-gradient, lengths), 0)
        entering = (pull > 0) & (jnp.arange(rank) == pull.argmax())
        stopped = blocked.any()
        # An entry that leaves as soon as it has entered was drawn in by rounding.
        going = jnp.where(stopped, ~careful | (reach.min() > 0), entering.any())
        return Search(
            jnp.where(stopped, jnp.where(leaving, -w, partway), wanted),
            jnp.where(stopped, support & ~leaving, support | entering),
            careful | ~stopped,
            going,
            steps + 1,
        )

    start = Search(jnp.zeros_like(w), free & (w > 0), jnp.array(False), free.any(), jnp.int32(0))
    return lax.while_loop(lambda search: search.going & (search.steps < 4 * rank), iterate, start).change


def change_of_row(simplex: bool, lines: Float[Array, "lines rank"], R: Gram) -> Vector:
    """`best_change` for a row whose loss has the gradient `Rᵀ g` and the Hessian `Rᵀ B R`.

    The `lines` are `g`, `slope`, `ridge`, `w`, `free`, and the rows of `B` or its diagonal.
    """
    (g, slope, ridge, w, free), B = lines[:5], lines[5:]
    if len(B) == 1:
        A, b = root(B.T) * R, g / root(B[0])
    else:
        lower = jnp.linalg.cholesky(B)
        A, b = dot("lj,lk->jk", lower, R), solve_triangular(lower, g, lower=True)
    return best_change(A, b, slope, ridge, w, free > 0, simplex)
