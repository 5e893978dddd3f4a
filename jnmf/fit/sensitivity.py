"""How a solution moves when a force is added to its gradient: a matrix-free Newton system."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from ..numerics import Factor, divide, epsilon
from ..objectives import H_SIDE, W_SIDE, Pair, Pin, Problem

Factors = tuple[Factor, ...]

# The Hessian is known only as well as the solution is, and is damped by this multiple of the uncertainty.
DAMPING = 3
# Conjugate gradients stop at this multiple of `kkt`, within these bounds.
ACCURACY, LOOSEST = 100, 1e-3


def _diagonal(problem: Problem, pair: Pair, side: int) -> Factor:
    subproblem = problem.subproblem(side, pair)
    return lax.stop_gradient(
        subproblem.loss.curvature(pair[side]) + subproblem.quadratic(pair[side]).diagonal
    )


def snap(problem: Problem, pair: Pair, sides: tuple[int, ...]) -> Pair:
    """Zero the entries that a Newton step would, since some solvers only ever approach a bound."""
    snapped = list(pair)
    for side in sides:
        subproblem, F = problem.subproblem(side, pair), pair[side]
        step = subproblem.feasible.step(F, subproblem.gradient(F), subproblem.curvature(F))
        snapped[side] = subproblem.feasible.enter(jnp.where(step < F, F, 0))
    return snapped[0], snapped[1]


def sensitivity(
    problem: Problem,
    pair: Pair,
    sides: tuple[int, ...],
    forces: Factors,
    kkt: Array,
    uncertainty: Array,
    limit: int,
) -> Factors:
    """`−Hessian⁻¹ forces` for the factors `sides`, among the entries that are not zero.

    `kkt` and `uncertainty` are the solution's residual against its misfit and against the size of the
    data: one each for a whole fit, and one per row when solving for `W` alone.
    """
    by_row = sides == (W_SIDE,) and problem.subproblem(W_SIDE, pair).separable
    kkt, uncertainty = (a[None] if by_row else a.max() for a in (kkt, uncertainty))

    def gradients(*factors: Factor) -> Factors:
        at = factors[0], (factors[1] if H_SIDE in sides else pair[H_SIDE])
        near = problem.near(at)
        return tuple(near.subproblem(side, at).gradient(at[side]) for side in sides)

    _, hessian = jax.linearize(gradients, *(pair[side] for side in sides))
    diagonals = [_diagonal(problem.near(pair), pair, side) for side in sides]
    movable = [(problem.feasible[side].mask(pair[side]) > 0) & (diagonals[side] > 0) for side in sides]
    pin = _gauge(problem) if H_SIDE in sides else None

    def restrict(changes: Factors) -> Factors:
        kept = [
            problem.feasible[side].tangent(c, movable[side]) for side, c in zip(sides, changes, strict=True)
        ]
        if pin is not None:  # rescaling a component changes nothing, so that direction is left out
            normal = jnp.where(movable[H_SIDE], pin.normal(pair[H_SIDE]), 0)
            along, length = ((normal * a).sum(axis=1, keepdims=True) for a in (kept[H_SIDE], normal))
            kept[H_SIDE] -= normal * divide(along, length)
        return tuple(kept)

    damping = DAMPING * jnp.clip(jnp.nan_to_num(uncertainty, nan=1), epsilon(uncertainty), 1)

    def times(changes: Factors) -> Factors:
        changes = restrict(changes)
        bent = zip(hessian(*changes), changes, diagonals, movable, strict=True)
        return restrict(tuple(b + damping * jnp.where(m, d, 0) * c for b, c, d, m in bent))

    def precondition(residuals: Factors) -> Factors:
        return restrict(tuple(divide(r, d) for r, d in zip(residuals, diagonals, strict=True)))

    def inner(a: Factors, b: Factors) -> PyTree:
        return sum((x * y).sum(axis=0 if by_row else None, keepdims=True) for x, y in zip(a, b, strict=True))

    tol = jnp.clip(ACCURACY * kkt, 10 * epsilon(kkt), LOOSEST)

    # The two sides go through as one array, as JAX cannot transpose a solve of which part is zero.
    def apart(both: Array) -> Factors:
        return tuple(jnp.split(both, [pair[W_SIDE].shape[1]], axis=1)[: len(sides)])

    def packed(fn: Callable[[Factors], Factors]) -> Callable[[Array], Array]:
        return lambda both: jnp.concatenate(fn(apart(both)), axis=1)

    def solve(target: Factors) -> Factors:
        return _conjugate_gradients(times, precondition, inner, restrict(target), tol, limit)

    pushes = -jnp.concatenate(restrict(forces), axis=1)
    both = lax.custom_linear_solve(packed(times), pushes, lambda _, b: packed(solve)(b), symmetric=True)
    return restrict(apart(both))


def _gauge(problem: Problem) -> Pin | None:
    """The pin; or, where nothing at all sets the scale, one that keeps each row's length."""
    if problem.pin is not None or problem.objective.penalties or problem.feasible[W_SIDE].axis is not None:
        return problem.pin
    return Pin.of(2, (problem.feasible[W_SIDE].fixed, problem.feasible[H_SIDE].fixed), ())


def _conjugate_gradients(
    times: Callable[[Factors], Factors],
    precondition: Callable[[Factors], Factors],
    inner: Callable[[Factors, Factors], Array],
    target: Factors,
    tol: Array,
    limit: int,
) -> Factors:
    """Unlike JAX's own, this solves one system per entry of `inner`, and stops at negative curvature."""

    def plus(a: Factors, scale: Array, b: Factors) -> Factors:
        return tuple(x + scale * y for x, y in zip(a, b, strict=True))

    def one_iteration(carry: PyTree) -> PyTree:
        x, residual, direction, size, active, count = carry
        bent = times(direction)
        curvature = inner(direction, bent)
        active &= curvature > 0
        length = jnp.where(active, divide(size, curvature), 0)
        x, residual = plus(x, length, direction), plus(residual, -length, bent)
        eased = precondition(residual)
        new_size = inner(residual, eased)
        direction = plus(eased, jnp.where(active, divide(new_size, size), 0), direction)
        return x, residual, direction, new_size, active & (new_size > tol**2 * first), count + 1

    # The system is linear, and is solved at unit size so that its squares stay in range.
    unit = inner(tuple(map(jnp.abs, target)), tuple(map(jnp.ones_like, target)))
    target = tuple(divide(t, unit) for t in target)
    eased = precondition(target)
    first = inner(target, eased)
    start = (tuple(map(jnp.zeros_like, target)), target, eased, first, first > 0, 0)
    x = lax.while_loop(lambda carry: carry[4].any() & (carry[5] < limit), one_iteration, start)[0]
    return tuple(part * unit for part in x)
