"""How large the data is in the units of a loss. Tolerances are held against that, and so have no units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..data import Matrix
from ..numerics import PerRow, divide
from ..programs import array_module, is_tracing, repeat_while

# A fit closer than this share of the data's own size counts as exact.
EXACT = 1e-6
# No row of even data holds more than one part in this many or, if there are few, this many mean rows.
PARTS, MEAN_ROWS = 32, 3


class Size(NamedTuple):
    """Each row's `mass`, its size in the units of twice the loss, and the least loss it can have."""

    mass: PerRow
    least: PerRow | float = 0.0
    # `typical_curvature`, once it has been taken over all the rows.
    curvature: PerRow | None = None

    def total(self) -> "Size":
        return Size(self.mass.sum(), jnp.sum(self.least, dtype=self.mass.dtype))

    def misfit(self, loss: Array) -> Array:
        """What a stationarity residual is measured against."""
        return jnp.maximum(2 * (loss - self.least), EXACT * self.mass)

    def typical_curvature(self, X: Matrix) -> PerRow:
        """The loss's second derivative at the scale of each row, or for an empty one, of the data."""
        if self.curvature is not None:
            return self.curvature
        energy = X.row_sums(jnp.square)
        return divide(self.mass, energy, divide(self.mass.sum(), energy.sum(), 1))

    def capped(self) -> PerRow:
        """The masses, with the few that dominate cut down to an ordinary share of the new total."""
        xp, mass = array_module(), lax.stop_gradient(self.mass) if is_tracing() else self.mass
        parts = xp.clip((mass > 0).sum(dtype=mass.dtype) / MEAN_ROWS, 1, PARTS)

        def lowered(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
            cap, _, rounds = carry
            room = parts - (mass > cap).sum(dtype=cap.dtype)
            fair = xp.where(mass > cap, 0, mass).sum() / xp.where(room > 0, room, 1)
            return xp.where(room > 0, xp.minimum(cap, fair), cap), cap, rounds + 1

        start: Any = mass.sum(), xp.full((), np.inf, mass.dtype), 0
        return xp.minimum(
            mass, repeat_while(lambda carry: (carry[0] < carry[1]) & (carry[2] < 8), lowered, start)[0]
        )
