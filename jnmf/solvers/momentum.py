"""Momentum that grows while it helps, and restarts when a step turns against it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

# Chosen on images, spectra, text and counts. Above the ceiling, alternating steps start to swing.
FIRST, GROWTH, CUT, CEILING = 0.5, 1.15, 1.2, 0.9


class Momentum(NamedTuple):
    """For a whole pair of factors, or one per row."""

    size: Array
    ceiling: Array

    @classmethod
    def start(cls, shape: tuple[int, ...], dtype: Any) -> "Momentum":
        return cls(jnp.full(shape, FIRST / GROWTH, dtype), jnp.full(shape, CEILING, dtype))

    def after_step(self, restart: Array) -> "Momentum":
        grown = jnp.minimum(jnp.maximum(self.size * GROWTH, FIRST), self.ceiling)
        return Momentum(jnp.where(restart, self.size / CUT, grown), self.ceiling)

    def after_check(self, rose: Array) -> "Momentum":
        """Restarts do not catch every swing, so a rise in the objective lowers the ceiling."""
        recovered = jnp.minimum(self.ceiling + (1 - self.ceiling) / 8, CEILING)
        ceiling = jnp.where(rose, self.ceiling * 0.7, recovered)
        return Momentum(jnp.minimum(self.size, ceiling), ceiling)
