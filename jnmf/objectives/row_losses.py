"""A loss as a function of one factor, with the other held fixed. It is a sum over rows."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from ..data import Matrix, Rows, Sum, across
from ..numerics import Factor, PerRow, diagonal_of, divide, dot, epsilon, root

if TYPE_CHECKING:
    from .losses import Divergence
    from .terms import Loss

# A fit closer than this share of the data's own size counts as exact.
EXACT = 1e-6
# Curvature is taken to be at least this share of the loss's typical one.
FLATTEST = 0.1
# A step is short if it bends the loss by less than this many rounding errors.
SHORT = 100
# No row of even data holds more than one part in this many or, if there are few, this many mean rows.
PARTS, MEAN_ROWS = 32, 3


class Size(NamedTuple):
    """Each row's `mass`, its size in the units of twice the loss, and the least loss it can have."""

    mass: PerRow
    least: Any = 0.0

    def total(self) -> "Size":
        return Size(self.mass.sum(), jnp.sum(self.least, dtype=self.mass.dtype))

    def misfit(self, loss: Array) -> Array:
        """What a stationarity residual is measured against."""
        return jnp.maximum(2 * (loss - self.least), EXACT * self.mass)

    def capped(self) -> PerRow:
        """The masses, with the few that dominate cut down to an ordinary share of the new total."""
        parts = jnp.clip((self.mass > 0).sum(dtype=self.mass.dtype) / MEAN_ROWS, 1, PARTS)

        def lower(_: Array, cap: Array) -> Array:
            over = self.mass > cap
            room = parts - over.sum(dtype=cap.dtype)
            return jnp.minimum(cap, divide(jnp.where(over, 0, self.mass).sum(), room, cap))

        return jnp.minimum(self.mass, lax.fori_loop(0, 8, lower, self.mass.sum()))


def above_tangent(by_values: Array, by_gradients: Array, size: Array) -> tuple[Array, Array]:
    """How far a step ends above its tangent, from two estimates; and the size of the terms that were rounded.

    Values cancel long before gradients do, and a step that short is as good as quadratic.
    """
    short = jnp.abs(by_values) < SHORT * epsilon(size) * size
    rounded = jnp.where(short, root(jnp.abs(by_gradients)) * root(size), size)
    return jnp.where(short, by_gradients, by_values), rounded


@dataclass(frozen=True)
class Partial:
    loss: "Loss"
    X: Matrix
    G: Factor
    size: Size
    # What `_typical` gave for all the rows, of which a cut sees too few.
    typical: PerRow | None = field(default=None, kw_only=True)

    def before_cuts(self) -> Self:
        return replace(self, typical=self._typical())

    def cut(self, rows: Rows) -> Self:
        assert self.typical is not None
        return replace(self, X=self.X.cut(rows), size=rows.of(self.size), typical=rows.of(self.typical))

    def _typical(self) -> PerRow:
        """The loss's second derivative at the scale of each row, or for an empty one, of the data."""
        if self.typical is not None:
            return self.typical
        energy = self.X.row_sums(jnp.square)
        return divide(self.size.mass, energy, divide(self.size.mass.sum(), energy.sum(), 1))

    def _degree(self, order: int) -> int | None:
        return None if self.loss.degree is None else self.loss.degree - order

    def values(self, F: Factor) -> PerRow:
        return self.X.reduce(F, self.G, self.loss.entries)[0]

    def gradient(self, F: Factor) -> Factor:
        return self.X.reduce(F, self.G, self._derivatives())[0]

    def gradient_onto(self, F: Factor, basis: Factor) -> Factor:
        """The derivatives by the entries of the prediction, projected on `basis` in place of `G`."""
        return self.X.reduce(F, self.G, self._derivatives()._replace(onto=basis))[0]

    def curvature_onto(self, F: Factor, onto: Factor) -> Factor:
        """The second derivatives by the entries of the prediction, where positive, projected on `onto`."""

        def convex(x: Array, y: Array) -> Array:
            return jnp.nan_to_num(jnp.maximum(self.loss.second_derivative(x, y), 0), posinf=0)

        return self.X.reduce(F, self.G, Sum(convex, onto, self._degree(2)))[0]

    def curvature(self, F: Factor) -> Factor:
        """The Hessian's diagonal, made positive where the loss is flat or concave."""
        flattest = FLATTEST * self._typical()[None] * self.X.project_weights(self.G**2)
        return jnp.maximum(self.curvature_onto(F, self.G**2), flattest)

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
        return self.X.reduce(F, self.G, self.loss.entries, self._derivatives())

    def _derivatives(self) -> Sum:
        return Sum(self.loss.derivative, self.G, self._degree(1))


@dataclass(frozen=True)
class SplitPartial(Partial):
    loss: "Divergence"

    def _bounded_curvature(self, F: Factor, push: Factor, pull: Factor) -> Factor:
        # The true one is unbounded near zero, where any point would then look stationary.
        mass = jnp.maximum(self.size.mass, across(F * push))[None]
        return divide(push, mass) * jnp.maximum(push, pull)

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        push, pull = self.loss.parts(self.X, F, self.G)
        return push, pull, self._bounded_curvature(F, push, pull)

    def survey(self, F: Factor) -> tuple[PerRow, Factor, Factor]:
        push, pull, values = self.loss.parts(self.X, F, self.G, self.loss.entries)
        return values, push - pull, self._bounded_curvature(F, push, pull)


@dataclass(frozen=True)
class Squares(Partial):
    """A squared loss. Row `i` has the Hessian `G diag(Ωᵢ) Gᵀ`, whose diagonal is `diagonal[:, i]`.

    With weights, `gram` is only the shape of those Hessians, to be rescaled to each diagonal: a
    Gram matrix per row would take `rank` times the work and memory.
    """

    gram: Array
    cross: Factor
    diagonal: Array

    @classmethod
    def of(cls, loss: "Loss", X: Matrix, G: Factor, size: Size) -> "Squares":
        if X.weighted:
            shape = X.T.gram(G * root(X.T.row_weights())[None])
            return cls(loss, X, G, size, shape, X.project(G), X.project_weights(G**2))
        exact = X.T.gram(G)
        return cls(loss, X, G, size, exact, X.project(G), diagonal_of(exact))

    def cut(self, rows: Rows) -> Self:
        return replace(
            super().cut(rows),
            cross=self.X.cut_projection(rows, self.G, self.cross),
            diagonal=rows.of(self.diagonal),
        )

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

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        push = jnp.maximum(self.hessian_times(F), 0) + jnp.maximum(-self.cross, 0)
        return push, jnp.maximum(self.cross, 0), self.diagonal

    def excess(self, F: Factor, change: Factor, gradient: Factor) -> tuple[PerRow, PerRow]:
        excess = self.along(change) / 2
        return excess, excess
