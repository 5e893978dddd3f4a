"""A loss as a function of one factor, with the other held fixed. It is a sum over rows."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data import Matrix, Sum, across
from ..numerics import (
    ROUNDING,
    Factor,
    Gram,
    PerRow,
    diagonal_of,
    divide,
    dot,
    epsilon,
    finite,
    mean_of_positive,
    root,
)
from .divergences import Divergence
from .missing import MissingCells, Slopes
from .sizes import Size
from .terms import LossTerm

# Curvature is taken to be at least this share of the loss's typical one.
FLATTEST = 0.1
# A step is short if it bends the loss by less than this many rounding errors.
SHORT = 100


def above_tangent(by_values: Array, by_gradients: Array, size: Array) -> tuple[Array, Array]:
    """How far a step ends above its tangent, from two estimates; and the size of the terms that were rounded.

    Values cancel long before gradients do, and a step that short is as good as quadratic.
    """
    short = jnp.abs(by_values) < SHORT * epsilon(size) * size
    rounded = jnp.where(short, root(jnp.abs(by_gradients)) * root(size), size)
    return jnp.where(short, by_gradients, by_values), rounded


def column_scales(loss: LossTerm, G: Factor, weights: PerRow | None) -> Float[Array, "1 columns"]:
    """How much an error in each column counts: the root of the loss's curvature, up to a factor."""
    scales = jnp.ones_like(G[0])
    if loss.barrier:
        typical = dot("k,km->m", divide(1 / len(G), G.sum(axis=1)), G)
        scales = loss.stiffness(typical + mean_of_positive(typical))
    if weights is not None:
        scales *= jnp.where(weights > 0, weights, mean_of_positive(weights))
    return root(jnp.where(scales > 0, divide(scales, scales.max()), 1))[None]


class Expansion(NamedTuple):
    """A loss near `F`. A Newton step takes its `curvature`, and stationarity is judged by the other.

    `needed` is what each entry must be for the data that no other component predicts.
    """

    gradient: Factor
    curvature: Factor
    judging_curvature: Factor
    needed: Factor | float = 0.0


@dataclass(frozen=True)
class RowLoss:
    """The loss of each row of `X` as a function of `F`, for the other factor `G`."""

    loss: LossTerm
    X: Matrix
    G: Factor
    size: Size
    # The total weight of each column of `X`, if there are weights.
    column_weights: PerRow | None = field(default=None, kw_only=True)

    @property
    def gram(self) -> Gram:
        """The shape of the rows' Hessians. One for each row would take `rank` times the work and memory."""
        return self.X.gram(self.G * column_scales(self.loss, self.G, self.column_weights))

    def expansion(self, F: Factor, by_others: Factor | float) -> Expansion:
        """`by_others` is the gradient of the other terms."""
        gradient, curvature = self.X.reduce(
            F, self.G, self._first_derivatives(self.G), self._second_derivatives(self.G**2)
        )
        return Expansion(gradient, self._not_flat(curvature), self._not_flat(curvature))

    def values(self, F: Factor) -> PerRow:
        return self.X.reduce(F, self.G, self.loss.entries)[0]

    def gradient(self, F: Factor) -> Factor:
        return self.gradient_onto(F, self.G)

    def gradient_onto(self, F: Factor, basis: Factor) -> Factor:
        """The derivatives by the entries of the prediction, projected on `basis` in place of `G`."""
        return self.X.reduce(F, self.G, self._first_derivatives(basis))[0]

    def curvature_onto(self, F: Factor, onto: Factor) -> Factor:
        """The second derivatives by the entries of the prediction, where positive, projected on `onto`."""
        return self.X.reduce(F, self.G, self._second_derivatives(onto))[0]

    def curvature(self, F: Factor) -> Factor:
        """The Hessian's diagonal, made positive where the loss is flat or concave."""
        return self._not_flat(self.curvature_onto(F, self.G**2))

    def survey(self, F: Factor) -> tuple[PerRow, Factor, Factor]:
        """The values, the gradient, and the curvature by which stationarity is judged."""
        values, gradient = self._values_and_gradient(F)
        return values, gradient, self.curvature(F)

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        """`push` and `pull`, whose difference is the gradient, and the curvature of `survey`."""
        raise NotImplementedError

    def excess(self, F: Factor, change: Factor, gradient: Factor) -> tuple[PerRow, PerRow]:
        """How far the loss at `F + change` lies above its tangent, and the size of the terms."""
        before, (after, steeper) = self.values(F), self._values_and_gradient(F + change)
        return above_tangent(
            after - before - across(gradient * change),
            across((steeper - gradient) * change) / 2,
            jnp.abs(before) + self.size.mass,
        )

    def _values_and_gradient(self, F: Factor) -> tuple[Array, ...]:
        return self.X.reduce(F, self.G, self.loss.entries, self._first_derivatives(self.G))

    def _first_derivatives(self, onto: Factor) -> Sum:
        return self.loss.sum_of(self.loss.derivative, onto, 1)

    def _second_derivatives(self, onto: Factor) -> Sum:
        def convex(x: Array, y: Array) -> Array:
            return jnp.nan_to_num(jnp.maximum(self.loss.second_derivative(x, y), 0), posinf=0)

        return self.loss.sum_of(convex, onto, 2)

    def _not_flat(self, curvature: Factor) -> Factor:
        flattest = FLATTEST * self.size.typical_curvature(self.X)[None] * self.X.project_weights(self.G**2)
        return jnp.maximum(curvature, flattest)


@dataclass(frozen=True)
class SplitRowLoss(RowLoss):
    loss: Divergence

    def _bounded_curvature(self, F: Factor, push: Factor, pull: Factor) -> Factor:
        # The true one is unbounded near zero, where any point would then look stationary.
        mass = jnp.maximum(self.size.mass, across(F * push))[None]
        return finite(divide(push, mass) * jnp.maximum(push, pull))

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        push, pull = self.loss.parts(self.X, F, self.G)
        return push, pull, self._bounded_curvature(F, push, pull)

    def expansion(self, F: Factor, by_others: Factor | float) -> Expansion:
        bends = self.loss.sum_of(self.loss.newton_curvature, self.G**2, 2)
        push, pull, curvature = self.loss.parts(self.X, F, self.G, bends)
        bounded, total_push = self._bounded_curvature(F, push, pull), push + jnp.maximum(by_others, 0)
        unshared = jnp.fmin(F * curvature, pull)  # a curvature that has overflowed can be NaN
        # Far below the data, a Newton step would only double an entry. At `push / F` it is multiplicative.
        highest = divide(total_push, jnp.where(unshared > total_push, F, 0), jnp.finfo(F.dtype).max)
        curvature = jnp.maximum(jnp.fmin(curvature, highest), bounded)
        return Expansion(push - pull, curvature, bounded, divide(F * unshared, total_push))

    def survey(self, F: Factor) -> tuple[PerRow, Factor, Factor]:
        push, pull, values = self.loss.parts(self.X, F, self.G, self.loss.entries)
        return values, push - pull, self._bounded_curvature(F, push, pull)


@dataclass(frozen=True)
class SquaredRowLoss(RowLoss):
    """A squared loss. Row `i` has the Hessian `G diag(Ωᵢ) Gᵀ`, which without weights is `gram`."""

    cross: Factor
    diagonal: Array
    exact_gram: Gram | None

    @classmethod
    def of(cls, loss: LossTerm, X: Matrix, G: Factor, size: Size, column_weights: PerRow | None) -> Self:
        gram = X.gram(G) if column_weights is None else None
        diagonal = X.project_weights(G**2) if gram is None else diagonal_of(gram)
        return cls(loss, X, G, size, X.project(G), diagonal, gram, column_weights=column_weights)

    @property
    def gram(self) -> Gram:
        return super().gram if self.exact_gram is None else self.exact_gram

    def hessian_times(self, F: Factor) -> Factor:
        if self.X.weighted:
            return self.X.reduce(F, self.G, Sum(lambda x, y: y, self.G, 1))[0]
        return dot("kl,ln->kn", self.gram, F)

    def along(self, change: Factor) -> PerRow:
        """Each row's second derivative in the direction `change`."""
        if self.X.weighted:
            return self.X.reduce(change, self.G, Sum(lambda x, y: y * y, None, 2))[0]
        return across(change * self.hessian_times(change))

    def values(self, F: Factor) -> PerRow:
        if self.X.weighted:
            return super().values(F)
        return self.size.mass / 2 + across(F * (self.hessian_times(F) / 2 - self.cross))

    def gradient(self, F: Factor) -> Factor:
        return super().gradient(F) if self.X.weighted else self.hessian_times(F) - self.cross

    def _values_and_gradient(self, F: Factor) -> tuple[Array, ...]:
        return super()._values_and_gradient(F) if self.X.weighted else (self.values(F), self.gradient(F))

    def curvature(self, F: Factor) -> Factor:
        return self.diagonal

    def expansion(self, F: Factor, by_others: Factor | float) -> Expansion:
        return Expansion(self.gradient(F), self.diagonal, self.diagonal)

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        push = jnp.maximum(self.hessian_times(F), 0) + jnp.maximum(-self.cross, 0)
        return push, jnp.maximum(self.cross, 0), self.diagonal

    def excess(self, F: Factor, change: Factor, gradient: Factor) -> tuple[PerRow, PerRow]:
        excess = self.along(change) / 2
        return excess, excess + ROUNDING * epsilon(F) * self.size.mass  # as the change itself is rounded


@dataclass(frozen=True)
class ShrunkRowLoss(RowLoss):
    """The loss on the observed cells plus `M`, each times its slope. What lowers this lowers `L + λ M`."""

    observed: RowLoss
    missing: MissingCells
    slopes: Slopes

    def _mixed(self, observed: Array, missing: Array) -> Array:
        a, b = (slope.reshape((1,) * (missing.ndim - 1) + (-1,)) for slope in self.slopes)
        return a * observed + b * missing

    def values(self, F: Factor) -> PerRow:
        return self._mixed(self.observed.values(F), self.missing.values(F))

    def gradient_onto(self, F: Factor, basis: Factor) -> Factor:
        return self._mixed(self.observed.gradient_onto(F, basis), self.missing.gradient_onto(F, basis))

    def curvature(self, F: Factor) -> Factor:
        return self._mixed(self.observed.curvature(F), self.missing.curvature())

    def curvature_onto(self, F: Factor, onto: Factor) -> Factor:
        return self._mixed(self.observed.curvature_onto(F, onto), self.missing.project_weights(onto))

    def survey(self, F: Factor) -> tuple[PerRow, Factor, Factor]:
        """Its values are those of the observed cells alone, which is what a residual is held against."""
        values, gradient, curvature = self.observed.survey(F)
        gradient = self._mixed(gradient, self.missing.gradient_onto(F, self.G))
        return values, gradient, self._mixed(curvature, self.missing.curvature())

    def expansion(self, F: Factor, by_others: Factor | float) -> Expansion:
        by_missing = self.missing.gradient_onto(F, self.G)
        by_others = (by_others + self.slopes.missing[None] * by_missing) / self.slopes.observed[None]
        gradient, *curvatures, needed = self.observed.expansion(F, by_others)
        newton, judging = (self._mixed(curvature, self.missing.curvature()) for curvature in curvatures)
        return Expansion(self._mixed(gradient, by_missing), newton, judging, needed)

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        missing = self.missing.split(F)
        push, pull, curvature = map(self._mixed, self.observed.split(F), missing)
        # Under a divergence a quadratic term would make the update overshoot, unless it damps both parts.
        damping = 0 if self.loss.squared else self._mixed(jnp.zeros_like(F), missing[0])
        return push + damping, pull + damping, curvature

    def excess(self, F: Factor, change: Factor, gradient: Factor) -> tuple[PerRow, PerRow]:
        excess, size = self.observed.excess(F, change, self.observed.gradient(F))
        bent = self.missing.squares(change, self.G) / 2
        return self._mixed(excess, bent), self._mixed(size, bent)

    def along(self, change: Factor) -> PerRow:
        assert isinstance(self.observed, SquaredRowLoss)
        return self._mixed(self.observed.along(change), self.missing.squares(change, self.G))
