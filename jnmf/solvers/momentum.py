"""Momentum that grows while it helps, and restarts when a step turns against it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ..numerics import Flag
from ..programs import array_module, fetch

# Chosen on images, spectra, text and counts. With a higher ceiling, early steps start to swing.
FIRST, GROWTH, CUT, CEILING = 0.5, 1.15, 0.83, 0.9
# Stiff problems need more, so while all goes well the ceiling creeps up to this.
HIGHEST = 0.99


class Momentum(NamedTuple):
    """For a whole pair of factors, or one per row."""

    now: Array
    size: Array
    ceiling: Array

    @classmethod
    def start(cls, shape: tuple[int, ...], dtype: DTypeLike) -> "Momentum":
        return cls(*(jnp.full(shape, value, dtype) for value in (0, FIRST / GROWTH, CEILING)))

    def after_step(self, restart: Flag) -> "Momentum":
        grown = jnp.minimum(jnp.maximum(self.size * GROWTH, FIRST), self.ceiling)
        size = jnp.where(restart, self.size * CUT, grown)
        return Momentum(jnp.where(restart, 0, size), size, self.ceiling)

    def after_check(self, rose: Flag) -> "Momentum":
        """Restarts do not catch every swing, so a rise in the objective lowers the ceiling."""
        ceiling = fetch(self.ceiling)
        return self._replace(
            ceiling=array_module().where(rose, ceiling * 0.7, ceiling + (HIGHEST - ceiling) / 16)
        )
