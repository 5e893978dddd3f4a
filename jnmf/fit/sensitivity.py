"""How a solution moves when a force is added to its gradient: a matrix-free Newton system."""

from collections.abc import Callable
from typing import NamedTuple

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
    diagonal = subproblem.loss.curvature(pair[side]) + subproblem.quadratic(pair[side]).diagonal
    return lax.stop_gradient(
        diagonal if subproblem.feasible.proximal is None else subproblem.metric(diagonal)
    )


def snap(problem: Problem, pair: Pair, sides: tuple[int, ...]) -> Pair:
    """Zero the entries that a Newton step would, since some solvers only ever approach a bound."""
    snapped = list(pair)
    for side in sides:
        subproblem, F = problem.subproblem(side, pair), pair[side]
        if not subproblem.feasible.restricted:
            step = subproblem.feasible.step(F, subproblem.gradient(F), subproblem.curvature(F))
            snapped[side] = subproblem.feasible.enter(jnp.where(step < F, F, 0))
    return snapped[0], snapped[1]


def step_to(problem: Problem, pair: Pair, side: int) -> tuple[Factor, Factor]:
    """The target and the metric of a gradient step that `project` takes back to this solution."""
    subproblem = problem.near(pair).subproblem(side, pair)
    metric = lax.stop_gradient(subproblem.feasible.judging_metric(subproblem.curvature(pair[side])))
    return pair[side] - subproblem.gradient(pair[side]) / metric, metric


class Freedom(NamedTuple):
    """How a factor can move: by `spread(v)` for any `v`. `gather` is the transpose of that.

    Under bounds or a proximal step, `spread` is the derivative of `project` in this `metric`.
    """

    spread: Callable[[Factor], Factor]
    gather: Callable[[Factor], Factor]
    metric: Factor | None = None

    @classmethod
    def of(cls, problem: Problem, pair: Pair, side: int, diagonal: Factor, pin: Pin | None) -> "Freedom":
        feasible, F = problem.feasible[side], pair[side]
        if feasible.restricted:
            target, metric = step_to(problem, pair, side)
            _, spread = jax.linearize(lambda Z: feasible.project(Z, metric), target)
            return cls(spread, lambda force: jax.linear_transpose(spread, F)(force)[0], metric)
        movable = (feasible.mask(F) > 0) & (diagonal > 0)

        def restrict(change: Factor) -> Factor:
            change = feasible.tangent(change, movable)
            # Rescaling a component changes nothing, so that direction is left out.
            return change if pin is None else change - _along(jnp.where(movable, pin.normal(F), 0), change)

        return cls(restrict, restrict)


def _along(normal: Factor, change: Factor) -> Factor:
    along, length = ((normal * a).sum(axis=1, keepdims=True) for a in (change, normal))
    return normal * divide(along, length)


def sensitivity(
    problem: Problem,
    pair: Pair,
    sides: tuple[int, ...],
    forces: Factors,
    direct: Pair,
    kkt: Array,
    uncertainty: Array,
    limit: int,
) -> Factors:
    """`−Hessian⁻¹ forces` for the factors `sides`, within the changes that they are free to make.

    The `forces` include those of the `direct` changes, which come from fixed entries and constraints.
    `kkt` and `uncertainty` are the solution's residual against its misfit and against the size of the
    data: one each for a whole fit, and one per row when solving for `W` alone.
    """
    by_row = sides == (W_SIDE,) and problem.subproblem(W_SIDE, pair).separable
    kkt, uncertainty = (a[None] if by_row else a.max() for a in (kkt, uncertainty))

    def gradients(*factors: Factor) -> Factors:
        at = factors[0], (factors[1] if H_SIDE in sides else pair[H_SIDE])
        return gradients_at(problem.near(at), at, sides)

    _, hessian = jax.linearize(gradients, *(pair[side] for side in sides))
    diagonals = [_diagonal(problem.near(pair), pair, side) for side in sides]
    pin = _gauge(problem) if H_SIDE in sides else None
    freedoms = [
        Freedom.of(problem, pair, side, diagonals[side], pin if side == H_SIDE else None) for side in sides
    ]
    damping = DAMPING * jnp.clip(jnp.nan_to_num(uncertainty, nan=1), epsilon(uncertainty), 1)

    def held_back(side: int, change: Factor, slack: Factor) -> Factor | float:
        """The force of a proximal step that gives way by `slack`, and of a spring that holds the scale."""
        if (metric := freedoms[side].metric) is None:
            return 0.0
        if pin is None or side == W_SIDE:
            return metric * slack
        stiffness = diagonals[side].mean(axis=1, keepdims=True)
        return metric * slack + stiffness * _along(pin.normal(pair[side]), change)

    def spread(vectors: Factors) -> Factors:
        return tuple(freedom.spread(v) for freedom, v in zip(freedoms, vectors, strict=True))

    def times(vectors: Factors) -> Factors:
        changes = spread(vectors)
        parts = zip(sides, hessian(*changes), vectors, changes, diagonals, strict=True)
        return tuple(
            freedoms[side].gather(bent + damping * diagonal * c + held_back(side, c, v - c))
            for side, bent, v, c, diagonal in parts
        )

    def precondition(residuals: Factors) -> Factors:
        eased = (divide(r, d) for r, d in zip(residuals, diagonals, strict=True))
        return tuple(e if f.metric is not None else f.spread(e) for f, e in zip(freedoms, eased, strict=True))

    def inner(a: Factors, b: Factors) -> PyTree:
        return sum((x * y).sum(axis=0 if by_row else None, keepdims=True) for x, y in zip(a, b, strict=True))

    tol = jnp.clip(ACCURACY * kkt, 10 * epsilon(kkt), LOOSEST)

    # The two sides go through as one array, as JAX cannot transpose a solve of which part is zero.
    def apart(both: Array) -> Factors:
        return tuple(jnp.split(both, [pair[W_SIDE].shape[1]], axis=1)[: len(sides)])

    def packed(fn: Callable[[Factors], Factors]) -> Callable[[Array], Array]:
        return lambda both: jnp.concatenate(fn(apart(both)), axis=1)

    def solve(target: Factors) -> Factors:
        return _conjugate_gradients(times, precondition, inner, target, tol, limit)

    pushes = -jnp.concatenate(
        [freedoms[s].gather(forces[s] + held_back(s, direct[s], -direct[s])) for s in sides], axis=1
    )
    both = lax.custom_linear_solve(packed(times), pushes, lambda _, b: packed(solve)(b), symmetric=True)
    return spread(apart(both))


def gradients_at(problem: Problem, pair: Pair, sides: tuple[int, ...]) -> Factors:
    """By the factors `sides`. A restricted `H` may be moved off its pinned scale, and they allow for that."""
    by_W, *by_H = (problem.subproblem(side, pair).gradient(pair[side]) for side in sides)
    return by_W + (_by_pin(problem, pair) if by_H and problem.feasible[H_SIDE].restricted else 0), *by_H


def _by_pin(problem: Problem, pair: Pair) -> Factor | int:
    """What the gradient by `W` lacks where `H` is off its pinned scale. The Hessian needs it."""
    if problem.pin is None:
        return 0
    pinned, lengths = problem.pin.apply(pair), problem.pin.lengths(pair[H_SIDE])
    return sum(
        lengths * term.quadratic(pinned, W_SIDE).gradient - term.quadratic(pair, W_SIDE).gradient
        for term in problem.objective.penalties
        if W_SIDE in term.sides
    )


def _gauge(problem: Problem) -> Pin | None:
    """The pin; or, where nothing at all sets the scale, one that keeps each row's length."""
    if problem.pin is not None or problem.objective.penalties or problem.feasible[W_SIDE].axis is not None:
        return problem.pin
    return Pin.of(2, (problem.feasible[W_SIDE].fixed, problem.feasible[H_SIDE].fixed), problem.objective)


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
