"""Weighted least-squares fits with few jumps to images, by accelerated ascent on the dual problem.

Its variables are the forces between neighbouring pixels, none stronger than the penalty (Beck and Teboulle
2009).
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ..numerics import ROUNDING, Real, epsilon
from .lines import as_piecewise

Images = Float[Array, "images height width"]
# Between each pixel and the next one down, and the next one to the right. The last ones are zero.
Forces = tuple[Images, Images]
AXES = (1, 2)

# The steps of a round. From no forces at all, the rounds are longer, and there are at most so many.
STEPS, LONG_STEPS, MAX_ROUNDS = 12, 100, 300


def _shifted(a: Array, axis: int, by: int, fill: float = 0) -> Array:
    """Each pixel gets the value of the next one, or with `by` of -1, of the one before."""
    edges = [(-by, by, 0) if other == axis else (0, 0, 0) for other in range(a.ndim)]
    return lax.pad(a, jnp.asarray(fill, a.dtype), edges)


def _net(forces: Forces) -> Images:
    down, right = (_shifted(force, axis, -1) - force for force, axis in zip(forces, AXES, strict=True))
    return down + right


def fitted(Z: Images, metric: Images, forces: Forces) -> Images:
    return Z - _net(forces) / metric


def improved(Z: Images, metric: Images, strength: Real, forces: Forces, steps: int = STEPS) -> Forces:
    """The `forces` after one round."""
    Z, metric, strength, forces = lax.stop_gradient((Z, metric, strength, forces))
    give = 1 / metric
    # Each pixel has four neighbours, so these steps are safe whatever the weights.
    rates = [1 / (4 * (give + _shifted(give, axis, 1, jnp.inf))) for axis in AXES]

    def step(count: Array, carry: tuple[Forces, Forces]) -> tuple[Forces, Forces]:
        (forces, ahead), momentum = carry, count.astype(Z.dtype) / (count + 3).astype(Z.dtype)
        F = Z - _net(ahead) * give
        down, right = (
            jnp.clip(force + rate * (_shifted(F, axis, 1) - F), -strength, strength)
            for force, rate, axis in zip(ahead, rates, AXES, strict=True)
        )
        return (down, right), (down + momentum * (down - forces[0]), right + momentum * (right - forces[1]))

    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, (forces, forces))[0]


def converged(Z: Images, metric: Images, strength: Real) -> Forces:
    """From no forces at all, until a round no longer moves the fit."""
    Z, metric, strength = lax.stop_gradient((Z, metric, strength))

    def one_round(carry: tuple[Forces, Array, Array]) -> tuple[Forces, Array, Array]:
        forces = improved(Z, metric, strength, carry[0], LONG_STEPS)
        F, before = fitted(Z, metric, forces), fitted(Z, metric, carry[0])
        moved = jnp.maximum(jnp.abs(F - before) - ROUNDING * epsilon(Z) * jnp.abs(Z), 0)
        return (
            forces,
            (metric * moved**2).sum() > ROUNDING * epsilon(Z) * (metric * (Z - F) ** 2).sum(),
            carry[2] + 1,
        )

    start = (jnp.zeros_like(Z), jnp.zeros_like(Z)), jnp.array(True), jnp.int32(0)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < MAX_ROUNDS), one_round, start)[0]


def _regions(joined: list[Array]) -> Int[Array, "images height width"]:
    """A number for each region of pixels that are `joined` to the next ones."""
    size = joined[0].size

    def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = carry[0]
        for links, axis in zip(joined, AXES, strict=True):
            numbers = jnp.minimum(numbers, jnp.where(links, _shifted(numbers, axis, 1, size), size))
            numbers = jnp.minimum(numbers, _shifted(jnp.where(links, numbers, size), axis, -1, size))
        numbers = numbers.ravel()[numbers]  # each takes the number that its own has got by now
        return numbers, (numbers != carry[0]).any()

    own = jnp.arange(size, dtype=jnp.int32).reshape(joined[0].shape)
    return lax.while_loop(lambda carry: carry[1], spread, (own, jnp.array(True)))[0]


def flattened_images(Z: Images, metric: Images, strength: Real, forces: Forces) -> Images:
    """The fit under these `forces`, with the derivative that it has if they are the best."""
    held = lax.stop_gradient(strength)
    joined = [jnp.abs(force) < held for force in forces]
    down, right = (jnp.where(links, 0, jnp.sign(force)) for force, links in zip(forces, joined, strict=True))
    F = lax.stop_gradient(fitted(Z, metric, forces))
    return as_piecewise(F, _regions(joined), Z, metric, strength * _net((down, right)))
