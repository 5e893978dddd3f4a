"""Finishing a solve for one factor where a solver's half-steps cannot: on nearly dependent components.

Those work on `G Gᵀ`, which squares the condition number. Here each step is a Newton step in the basis of a QR
factor of `G`, from true residuals. For an unweighted squared loss it is exact, and the next one only corrects
its rounding. Where the rows' own Hessians would take too much room, they all get that factor's shape.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..data import across
from ..numerics import (
    ROUNDING,
    Count,
    Factor,
    Flag,
    PerRow,
    Real,
    cosines,
    divide,
    dot,
    epsilon,
    gram,
)
from ..objectives import Subproblem
from .active_set import change_of_row

# The size of a row's Hessian changes by at most this factor in a step.
MAX_RATIO = 10
# A step shows less than is left to gain, so the steps go on to this share of the squared tolerance.
AIM = 0.03
# The most numbers that the rows' own Hessians may hold.
HESSIAN_CELLS = 2**23


def independence(G: Factor) -> Array:
    """The least eigenvalue of the live components' cosines: one if they are orthogonal, zero if dependent."""
    between = jnp.where(jnp.eye(len(G), dtype=bool), 1, cosines(gram(G)))
    return jnp.linalg.eigvalsh(between, symmetrize_input=False)[0]


class Trial(NamedTuple):
    """`F`, its loss, and the derivatives there. Those of the loss are in the orthogonal basis."""

    F: Factor
    loss: Array
    by_loss: Factor
    by_penalty: Factor
    hessian: Array


class Descent(NamedTuple):
    """The `change` to try next, and what the last one that was taken had to `gain`, in tolerances.

    `stiffness` is the size of each row's Hessian, as a multiple of what was expected.
    """

    point: Trial
    change: Factor
    stiffness: Array
    gain: Array
    steps: Array


def finish_rows(
    subproblem: Subproblem, scales: Array, F: Factor, rows: Array, tol: Real, limit: Count
) -> tuple[Factor, Array]:
    """Take up to `limit` steps on these `rows`. Returns `F`, and the rows that are still not solved."""
    loss, rank, pooled, rounding = subproblem.loss, len(F), subproblem.pooled, ROUNDING * epsilon(F)
    Q, R = jnp.linalg.qr(jnp.pad((subproblem.loss.G * scales).T, ((0, max(rank - scales.size, 0)), (0, 0))))
    basis = Q[: scales.size].T / scales

    def times_R(F: Factor) -> Factor:
        return dot("lk,kn->ln", R, F)

    exact = subproblem.loss.loss.squared and not loss.X.weighted
    usual: PerRow = jnp.ones_like(F[0]) if exact else divide(loss.size.mass, across(times_R(F) ** 2))
    usual = jnp.where(usual > 0, usual, 1)[None, None]
    own_hessians = not exact and rank > 1 and rank**2 * max(loss.X.shape) <= HESSIAN_CELLS

    def hessian(F: Factor) -> Array:
        """Each row's, in the orthogonal basis: as a matrix, or else as its diagonal."""
        if not own_hessians:
            return jnp.broadcast_to(usual, (1, *F.shape))
        products = (basis[:, None] * basis[None]).reshape(rank * rank, -1)
        B = loss.curvature_onto(F, products).reshape(rank, rank, -1)
        eye = jnp.eye(rank, dtype=F.dtype)[..., None]
        # A flat direction gets the least curvature that a Cholesky factor can keep.
        return B + eye * 2 * rounding * (usual * rank + (B * eye).sum(axis=(0, 1), keepdims=True))

    solve = functools.partial(change_of_row, subproblem.feasible.axis is not None)

    def step(now: Descent) -> Descent:
        old, change, first = now.point, now.change, now.steps == 0
        trial = subproblem.feasible.enter(jnp.maximum(old.F + change, 0))
        penalty, values = subproblem.quadratic(trial), loss.values(trial)
        new = Trial(
            trial,
            pooled(values),
            loss.gradient_onto(trial, basis),
            penalty.gradient + jnp.zeros_like(F),
            hessian(trial),
        )
        wanted = pooled(tol**2 * loss.size.misfit(values) + rank * rounding**2 * loss.size.mass)

        # Values cancel long before gradients do, so they only catch a step that is far too long.
        turned, penalty_rise = times_R(change), pooled(across(change * old.by_penalty))
        descent = -pooled(across(turned * old.by_loss)) - penalty_rise
        bent = pooled(
            across(turned * (new.by_loss - old.by_loss) + change * (new.by_penalty - old.by_penalty))
        )
        no_higher = new.loss + penalty_rise <= old.loss + rank * rounding * pooled(
            loss.size.mass + jnp.abs(values)
        )
        taken = (now.gain > AIM) & (first | (no_higher & (bent <= 2 * descent + AIM * wanted)))

        length = pooled(
            across(turned * (old.hessian * (turned[:, None] if own_hessians else turned[None])).sum(axis=0))
        )
        seen = divide(bent - pooled(across(penalty.diagonal * change**2)), length, 1)
        # A row's own Hessian is right at the new point, whatever the last step met on its way.
        seen = jnp.where(
            taken, 1 if own_hessians and subproblem.separable else seen, jnp.fmax(seen, 2 * now.stiffness)
        )
        stiffness = jnp.clip(seen, now.stiffness / MAX_RATIO, now.stiffness * MAX_RATIO)
        stiffness = jnp.where(first | (exact and not subproblem.penalties), 1, stiffness)
        # A step that was cut short by stiffness has more left to gain than it shows.
        gain = divide(length * now.stiffness * jnp.maximum(now.stiffness, 1), wanted)
        gain = jnp.where(taken & ~first, gain, now.gain)

        point = jax.tree.map(
            lambda *both: jnp.where(taken.reshape((1,) * (both[0].ndim - 1) + (-1,)), *both), new, old
        )
        free = subproblem.feasible.mask(jnp.ones_like(F)) * (gain > AIM)
        parts = point.by_loss, point.by_penalty, penalty.diagonal + jnp.zeros_like(F), point.F, free
        change = loss.X.map_rows(
            solve, jnp.concatenate([jnp.stack(parts), stiffness[None] * point.hessian]), R
        )
        return Descent(point, change, stiffness, gain, now.steps + 1)

    zeros, ones = jnp.zeros_like(F), jnp.ones_like(pooled(F[0]))
    start = Descent(
        Trial(F, ones, zeros, zeros, jnp.zeros((rank if own_hessians else 1, *F.shape), F.dtype)),
        zeros,
        ones,
        ones * jnp.where(rows, jnp.inf, 0),
        jnp.int32(0),
    )
    last = lax.while_loop(
        lambda now: ((now.gain > AIM).sum(dtype=F.dtype) > 0) & (now.steps <= limit), step, start
    )
    return last.point.F, last.gain > 1


def with_exact_zeros(subproblem: Subproblem, F: Factor, wanted: Flag) -> Factor:
    """If `wanted`, put the entries that belong at zero there, as some solvers only ever approach it."""
    if subproblem.loss.loss.squared or subproblem.feasible.axis is not None or subproblem.feasible.restricted:
        return F

    def prune(_: Array, carry: tuple[Factor, Array]) -> tuple[Factor, Array]:
        # Those that a Newton step would take to zero are tried there, and stay if they are still pushed down.
        trial, candidates = carry
        _, gradient, curvature = subproblem.loss.survey(trial)
        candidates &= trial * curvature < gradient + subproblem.quadratic(trial).gradient
        return subproblem.feasible.hold(jnp.where(candidates, 0, F)), candidates

    return lax.fori_loop(0, 2 * jnp.int32(wanted), prune, (F, jnp.ones(F.shape, bool)))[0]
