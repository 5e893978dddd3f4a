"""The quadratic by which solvers stand in for a penalty."""

from typing import NamedTuple

import jax.numpy as jnp

from ..data import across
from ..numerics import Factor, Gram, PerRow, dot


class Quadratic(NamedTuple):
    """A penalty near `F`: `⟨gradient, Δ⟩ + ½⟨diagonal, Δ²⟩ + ½⟨gram, Δ Δᵀ⟩` for a change `Δ`.

    `pull` is the negative part of the gradient, as multiplicative updates split it.
    """

    gradient: Factor | float = 0.0
    pull: Factor | float = 0.0
    diagonal: Factor | float = 0.0
    gram: Gram | None = None

    def plus(self, other: "Quadratic") -> "Quadratic":
        gram = other.gram if self.gram is None else self.gram + (0 if other.gram is None else other.gram)
        return Quadratic(
            self.gradient + other.gradient, self.pull + other.pull, self.diagonal + other.diagonal, gram
        )

    def coupled(self, change: Factor) -> Factor | float:
        return 0.0 if self.gram is None else dot("kl,ln->kn", self.gram, change)

    def along(self, change: Factor) -> PerRow:
        """Each row's second derivative in the direction `change`."""
        return across(change * (self.diagonal * change + self.coupled(change)))


def tangent(gradient: Factor) -> Quadratic:
    return Quadratic(gradient, jnp.maximum(-gradient, 0))
