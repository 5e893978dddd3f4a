"""Pinning the scale: `(W s)(H / s)` fits equally well, so rows of `H` are held at unit length.

The penalty is read at the rescaled pair, `R(W·diag‖h‖, H/‖h‖)`. No rescaling then changes the
objective, so solvers move `H` freely and the result is renormalised afterwards.
"""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from ..numerics import Factor, is_traced, root
from .feasible import Fixed
from .terms import H_SIDE, W_SIDE, Objective, Pair, Penalty, acting

# The norm in which the rows of `H` are held. "unless held" is the 2-norm, for the components whose scale
# the penalties turn out not to hold.
Order = Literal[1, 2, "unless held"] | None


class Pin(eqx.Module):
    """Holds the `components` that can be rescaled at unit norm of this `order`, 1 or 2."""

    components: Bool[Array, "rank 1"] | bool
    order: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, order: Order, fixed: tuple[Fixed | None, Fixed | None], penalties: tuple[Penalty, ...]
    ) -> "Pin":
        free: Any = ~_held(penalties) if order == "unless held" else True
        for part in fixed:
            if part is not None:
                free &= (part.values == 0).all(axis=1, keepdims=True)
        return cls(free, 1 if order == 1 else 2)

    def lengths(self, H: Factor) -> Array:
        total = (H**self.order).sum(axis=1, keepdims=True)
        return jnp.where(self.components, total if self.order == 1 else root(total), 1)

    def apply(self, pair: Pair) -> Pair:
        lengths = self.lengths(pair[H_SIDE])
        return pair[W_SIDE] * lengths, pair[H_SIDE] / jnp.where(lengths > 0, lengths, 1)

    def normal(self, H: Factor) -> Factor:
        """The gradient of each length, at a pinned `H`."""
        return jnp.where(self.components, H if self.order == 2 else jnp.ones_like(H), 0)


def _held(penalties: tuple[Penalty, ...]) -> Any:
    """The components that can grow in neither factor."""
    W, H = (acting(t for t in penalties if t.holds_scale and side in t.sides) for side in (W_SIDE, H_SIDE))
    return W & H


def pin_order(objective: Objective, normalize: Any) -> Order:
    """The norm in which rows of `H` are held, if any. A term of strength zero holds nothing."""
    if normalize is not None and not (isinstance(normalize, str) and normalize in ("auto", "H")):
        raise ValueError(f'normalize must be "auto", "H" or None, not {normalize!r}.')
    if objective.simplex_sides:
        if normalize == "H":
            raise ValueError('A simplex already sets the scale. Drop normalize="H".')
        # On `H` alone, a simplex is only a choice of scale, which every solver can keep.
        return 1 if objective.simplex_sides == {H_SIDE} else None
    held = {side for term in objective.penalties if term.holds_scale for side in term.sides}
    if normalize is None:
        return None
    if normalize == "auto" and len(held) == 2:
        components = _held(objective.penalties)
        if is_traced(components) or components.any() != components.all():
            return "unless held"
        return None if components.all() else 2
    for term in objective.penalties:
        if term.constant_when_pinned() and (is_traced(term) or term.acts_on.any()):
            raise ValueError(
                f"{term.name} on H would do nothing: the rows of H are held at unit length, because "
                'otherwise W could grow to escape the penalty. Add a penalty on="W" as well and '
                'leave normalize at "auto", or move this one to W.'
            )
    return 2
