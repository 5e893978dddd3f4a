"""Pinning the scale: `(W s)(H / s)` fits equally well, so rows of `H` are held at unit length.

The penalty is read at the rescaled pair, `R(W·diag‖h‖, H/‖h‖)`. No rescaling then changes the
objective, so solvers move `H` freely and the result is renormalised afterwards.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from ..numerics import Factor, PerComponent, divide, is_traced, root
from .feasible import Fixed
from .sides import H_SIDE, W_SIDE, Pair
from .terms import Objective, PenaltyTerm, acting

# The norm in which the rows of `H` are held. "unless held" is the 2-norm, for the components whose scale
# the penalties turn out not to hold.
Norm = Literal[1, 2, "unless held"] | None


class Pin(NamedTuple):
    """Holds the `components` that can be rescaled at unit length in this `norm`, 1 or 2."""

    components: Bool[Array, "rank 1"] | bool
    norm: int

    @classmethod
    def of(
        cls, norm: Norm, fixed: tuple[Fixed | None, Fixed | None], penalties: tuple[PenaltyTerm, ...]
    ) -> "Pin":
        loose: Any = ~_held(penalties) if norm == "unless held" else True
        return cls(loose & _rescalable(fixed), 1 if norm == 1 else 2)

    def lengths(self, H: Factor) -> Array:
        total = (H**self.norm).sum(axis=1, keepdims=True)
        return jnp.where(self.components, total if self.norm == 1 else root(total), 1)

    def apply(self, pair: Pair) -> Pair:
        lengths = self.lengths(pair[H_SIDE])
        return pair[W_SIDE] * lengths, pair[H_SIDE] / jnp.where(lengths > 0, lengths, 1)

    def normal(self, H: Factor) -> Factor:
        """The gradient of each length, at a pinned `H`."""
        return jnp.where(self.components, H if self.norm == 2 else jnp.ones_like(H), 0)


def balancing(penalties: tuple[PenaltyTerm, ...], fixed: Iterable[Fixed | None], pair: Pair) -> PerComponent:
    """The `s` for which `(W s)(H / s)` costs less in `penalties` that are powers, and is nearer the least.

    Half-steps find that balance only at a crawl, since each holds one factor at its old scale.
    """
    by_W, by_H = (
        (sum(t.quadratic(pair, side).gradient for t in penalties if side in t.sides) * F).sum(
            axis=1, keepdims=True
        )
        for side, F in enumerate(pair)
    )
    # Squares lie above lower powers, and for squares this is exact.
    return jnp.where(_rescalable(fixed) & (by_H > 0), root(root(divide(by_H, by_W, 1))), 1)


def _rescalable(fixed: Iterable[Fixed | None]) -> Bool[Array, "rank 1"] | bool:
    """The components that have no fixed entry other than zero."""
    free: Any = True
    for part in fixed:
        if part is not None:
            free &= (part.values == 0).all(axis=1, keepdims=True)
    return free


def _held(penalties: tuple[PenaltyTerm, ...]) -> Bool[Array, "#rank 1"]:
    """The components that can grow in neither factor."""
    W, H = (acting(t for t in penalties if t.holds_scale and side in t.sides) for side in (W_SIDE, H_SIDE))
    return W & H


def pinned_norm(objective: Objective, normalize: str | None) -> Norm:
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
        if term.constant_when_pinned() and (is_traced(term) or acting([term]).any()):
            raise ValueError(
                f"{term.name} on H would do nothing: the rows of H are held at unit length, because "
                'otherwise W could grow to escape the penalty. Add a penalty on="W" as well and '
                'leave normalize at "auto", or move this one to W.'
            )
    return 2
