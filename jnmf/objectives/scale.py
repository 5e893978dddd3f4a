"""Pinning the scale: `(W s)(H / s)` fits equally well, so rows of `H` are held at unit length.

The penalty is read at the rescaled pair, `R(W·diag‖h‖, H/‖h‖)`. No rescaling then changes the
objective, so solvers move `H` freely and the result is renormalised afterwards.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from ..data import Factor
from ..data.numerics import root
from .feasible import Fixed
from .terms import H_SIDE, W_SIDE, Objective, Pair


class Pin(eqx.Module):
    """Holds the `components` that can be rescaled at unit norm of this `order`, 1 or 2."""

    components: Bool[Array, "rank 1"] | bool
    order: int = eqx.field(static=True)

    @classmethod
    def of(cls, order: int, fixed: tuple[Fixed | None, Fixed | None]) -> "Pin":
        free: Any = True
        for part in fixed:
            if part is not None:
                free &= (part.values == 0).all(axis=1, keepdims=True)
        return cls(free, order)

    def lengths(self, H: Factor) -> Array:
        total = (H**self.order).sum(axis=1, keepdims=True)
        return jnp.where(self.components, total if self.order == 1 else root(total), 1)

    def apply(self, pair: Pair) -> Pair:
        lengths = self.lengths(pair[H_SIDE])
        return pair[W_SIDE] * lengths, pair[H_SIDE] / jnp.where(lengths > 0, lengths, 1)

    def normal(self, H: Factor) -> Factor:
        """The gradient of each length, at a pinned `H`."""
        return jnp.where(self.components, H if self.order == 2 else jnp.ones_like(H), 0)


def pin_order(objective: Objective, normalize: Any) -> int | None:
    """The norm in which rows of `H` are held, if any. It follows from terms, never their values."""
    if normalize is not None and not (isinstance(normalize, str) and normalize in ("auto", "H")):
        raise ValueError(f'normalize must be "auto", "H" or None, not {normalize!r}.')
    if objective.simplex_sides:
        if normalize == "H":
            raise ValueError('A simplex already sets the scale. Drop normalize="H".')
        # On `H` alone, a simplex is only a choice of scale, which every solver can keep.
        return 1 if objective.simplex_sides == {H_SIDE} else None
    held = {side for term in objective.penalties if term.holds_scale for side in term.sides}
    if normalize is None or (normalize == "auto" and len(held) == 2):
        return None
    for term in objective.penalties:
        if term.constant_when_pinned():
            raise ValueError(
                f"{term.name} on H would do nothing: the rows of H are held at unit length, because "
                'otherwise W could grow to escape the penalty. Add a penalty on="W" as well and '
                'leave normalize at "auto", or move this one to W.'
            )
    return 2
