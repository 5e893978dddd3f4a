"""Pinning the scale: `(W s)(H / s)` fits equally well, so rows of `H` are held at unit length.

The penalty is read at the rescaled pair, `R(W·diag‖h‖, H/‖h‖)`. No rescaling then changes the
objective, so solvers move `H` freely and the result is renormalised afterwards.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool

from ..numerics import Factor, PerComponent, divide, is_traced, root
from .constraints import Bounds
from .feasible import Feasible, Fixed
from .sides import H_SIDE, NAMES, W_SIDE, Pair
from .terms import Objective, PenaltyTerm, acting

# The norm in which the rows of `H` are held. "unless held" is the 2-norm, for the components whose scale
# the penalties turn out not to hold.
Norm = Literal[1, 2, "unless held"] | None
# The factors by which a start may be rescaled to suit its constraints.
SCALES = 2.0 ** np.array(sorted(range(-40, 41), key=abs))


class Pin(NamedTuple):
    """Holds the `components` that can be rescaled at unit length in this `norm`, 1 or 2."""

    components: Bool[Array, "rank 1"] | bool
    norm: int

    @classmethod
    def of(cls, norm: Norm, fixed: tuple[Fixed | None, Fixed | None], objective: Objective) -> "Pin":
        loose: Any = ~_held(objective.penalties) if norm == "unless held" else True
        for term in objective.constraints:
            loose &= term.allows_rescaling()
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


def nearest_scale(feasible: Sequence[Feasible], pair: Pair) -> PerComponent:
    """The power of two `s` at which `(W s)(H / s)` is nearest to being allowed. Ties go to the least change.

    Components that are far outside their bounds would all be cut down to the same flat one.
    """
    pair = lax.stop_gradient(pair)

    def outside(scale: Array) -> Array:
        scaled = [
            (own, F)
            for own, F in zip(feasible, (pair[0] * scale, pair[1] / scale), strict=True)
            if own.restricted
        ]
        units = [jnp.where(F.any(axis=1, keepdims=True), F.max(axis=1, keepdims=True), 1) for _, F in scaled]
        return sum(
            divide((((own.enter(F) - F) / unit) ** 2).sum(axis=1), ((F / unit) ** 2).sum(axis=1))
            for (own, F), unit in zip(scaled, units, strict=True)
        )  # type: ignore[return-value]

    scales = jnp.asarray(SCALES, pair[0].dtype)
    distances = jnp.nan_to_num(lax.stop_gradient(lax.map(outside, scales)), nan=jnp.inf)
    best = (distances <= 1.001 * distances.min(axis=0, keepdims=True) + 1e-9).argmax(axis=0)
    return jnp.where(_rescalable(own.fixed for own in feasible), scales[best][:, None], 1)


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
    for term in objective.constraints:
        if term.may_set_scale:
            if normalize == "H" or objective.simplex_sides == {H_SIDE}:
                other = 'normalize="H"' if normalize == "H" else "a simplex on H"
                raise ValueError(
                    f"{term.name} on {term.on} sets the scale, and so does {other}. Drop one of them."
                )
            if not is_traced(term.allows_rescaling()):
                return None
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
    for penalty in objective.penalties:
        if penalty.constant_when_pinned() and (is_traced(penalty) or acting([penalty]).any()):
            raise ValueError(
                f"{penalty.name} on H would do nothing: the rows of H are held at unit length, because "
                'otherwise W could grow to escape the penalty. Add a penalty on="W" as well and '
                'leave normalize at "auto", or move this one to W.'
            )
    return 2


def check_no_escape(objective: Objective) -> None:
    """Under bounds nothing is pinned, so something else must keep a penalised factor from shrinking."""
    bounds = [term for term in objective.constraints if isinstance(term, Bounds)]
    if not bounds or objective.simplex_sides or is_traced(bounds):
        return
    if any(t.may_set_scale for t in objective.constraints if not isinstance(t, Bounds)):
        return  # a user's own constraint may
    penalties = [
        t for t in objective.penalties if not t.is_relative and (is_traced(t.strength) or acting([t]).any())
    ]
    for term in (t for t in penalties if t.on is not None):
        (side,) = term.sides
        cannot_shrink = any(b.side == side and np.atleast_2d(b.limits.low).any(axis=1).all() for b in bounds)
        cannot_grow = any(b.side != side and np.isfinite(np.asarray(b.high)).all() for b in bounds)
        if not (cannot_shrink or cannot_grow or any(1 - side in t.sides for t in penalties)):
            other = NAMES[1 - side]
            raise ValueError(
                f"{term.name} on {term.on} would do nothing: under bounds the rows of H are not held at unit "
                f"length, so {term.on} could shrink for ever while {other} grows. Give all of {other} an "
                "upper bound, or add a penalty or a simplex on it."
            )
