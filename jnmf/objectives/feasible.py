"""Where one factor may lie: non-negative, with fixed entries, and perhaps on a simplex."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from ..numerics import Factor, divide


class Fixed(NamedTuple):
    """Entries that a fit does not change. `values` is zero wherever they are `free`."""

    free: Bool[Array, "rank rows"]
    values: Factor


class Feasible(NamedTuple):
    fixed: Fixed | None = None
    # The axis along which the factor, as components x rows, sums to one.
    axis: int | None = None

    def hold(self, F: Factor) -> Factor:
        return F if self.fixed is None else jnp.where(self.fixed.free, F, self.fixed.values)

    def mask(self, change: Factor) -> Factor:
        return change if self.fixed is None else jnp.where(self.fixed.free, change, 0)

    def enter(self, F: Factor) -> Factor:
        """Make a non-negative `F` feasible by rescaling, which leaves positive entries positive."""
        if self.axis is None:
            return self.hold(F)
        F, ones = self.mask(F), self.mask(jnp.ones_like(F))
        F = jnp.where(self._sum(F) > 0, F, ones)
        return self.hold(F * divide(self._room(), self._sum(F)))

    def project(self, Z: Factor, metric: Array | float = 1.0, lower: Array | float = 0.0) -> Factor:
        """The feasible point, at or above `lower`, that is nearest to `Z` in `Σ metric · change²`."""
        if self.axis is None:
            return self.hold(jnp.maximum(Z, lower))
        lower = self.mask(jnp.broadcast_to(lower, Z.shape).astype(Z.dtype))
        Z, give = Z - lower, jnp.broadcast_to(1 / metric, Z.shape).astype(Z.dtype)
        room = self._room() - self._sum(lower)

        def lowered(support: Array) -> Factor:
            excess = self._sum(jnp.where(support, Z, 0)) - room
            return Z - give * divide(excess, self._sum(jnp.where(support, give, 0)))

        def shrink(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Michelot's method: an entry that goes negative never comes back.
            support = carry[0] & (lowered(carry[0]) > 0)
            return support, (support != carry[0]).any()

        everything = self.mask(jnp.ones_like(Z)) > 0
        support, _ = lax.while_loop(lambda carry: carry[1], shrink, (everything, jnp.array(True)))
        return self.enter(lower + jnp.where(support, jnp.maximum(lowered(support), 0), 0))

    def step(self, F: Factor, gradient: Factor, curvature: Factor) -> Factor:
        """What a diagonal Newton step would take off `F`. It is zero only at a stationary point."""
        if self.axis is None:
            return self.mask(jnp.minimum(F, gradient / curvature))
        return F - self.project(F - gradient / curvature, curvature)

    def tangent(self, change: Factor, movable: Array) -> Factor:
        """The nearest change that moves only `movable` entries and keeps the sums."""
        change = jnp.where(movable, change, 0)
        if self.axis is None:
            return change
        mean = divide(self._sum(change), self._sum(movable.astype(change.dtype)))
        return jnp.where(movable, change - mean, 0)

    def _sum(self, F: Factor) -> Array:
        return F.sum(axis=self.axis, keepdims=True)

    def _room(self) -> Array | int:
        return 1 if self.fixed is None else jnp.maximum(1 - self._sum(self.fixed.values), 0)
