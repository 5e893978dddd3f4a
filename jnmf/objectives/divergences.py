"""The bases of the built-in losses that are not squared."""

import abc
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import Matrix, Stored, Sum, Weights, as_weights, bind, is_sparse
from ..inputs import MatrixLike, Names, Table, all_non_negative, non_negative
from ..numerics import Factor, Flag, is_traced
from .sides import Shapes
from .terms import SplitLoss, Term


class Divergence(SplitLoss):
    """A loss whose derivative is `push(x, y) - pull(x, y)`, entry by entry."""

    tol: ClassVar[float] = 2e-2
    takes_negative: ClassVar[bool] = False

    def push(self, x: Array, y: Array) -> Array:
        raise NotImplementedError

    def pull(self, x: Array, y: Array) -> Array:
        raise NotImplementedError

    def derivative(self, x: Array, y: Array) -> Array:
        return self.push(x, y) - self.pull(x, y)

    @abc.abstractmethod
    def newton_curvature(self, x: Array, y: Array) -> Array:
        """The second derivative where `y = x`, and elsewhere a non-negative one that is safe to step by."""

    def parts(self, X: Matrix, F: Factor, G: Factor, *more: Sum) -> tuple[Array, ...]:
        """The two parts of the gradient, and any `more` sums from the same pass."""
        return X.reduce(F, G, self.sum_of(self.push, G, 1), self.sum_of(self.pull, G, 1), *more)


class WithUnits(Divergence):
    """A loss with one parameter, which may differ from cell to cell.

    Changing the parameter is the same as changing the unit of `x` and `y`. So it holds a typical value of the
    parameter, and for each cell the unit in which that value is the right one.
    """

    units: Weights | None = eqx.field(default=None, kw_only=True)

    # The power of the unit with which the loss grows.
    homogeneity: ClassVar[int]

    def sum_of(self, fn: Callable[[Array, Array], Array], onto: Factor | None = None, times: int = 0) -> Sum:
        return Sum(fn, onto, None, self.homogeneity - times)

    def data(self, X: Stored) -> Matrix:
        return bind(X, self.weights, self.units)

    def ignores_empty(self, side: int) -> bool:
        return self.units is None

    @property
    def tied_to_rows(self) -> bool:
        return super().tied_to_rows or (self.units is not None and self.units.tied_to_rows)

    def named(self, names: Names) -> Self:
        return super().named(names).but(units=self.units and self.units.named(names))

    def in_order(self, names: Names) -> Self:
        return super().in_order(names).but(units=self.units and self.units.in_order(names))

    def fitted_to(self, shapes: Shapes) -> Term:
        if self.units is None:
            return super().fitted_to(shapes)
        self.units.check(shapes[:2], f"values of {self.name}'s parameter")
        return Divergence.fitted_to(self.but(units=self.units.on_devices_of(shapes.split)), shapes)

    def valid(self) -> Flag:
        return all_non_negative(self)


def by_cell(values: MatrixLike, name: str) -> tuple[Array, Weights | None]:
    """A typical one of the `values`, and unless that is the only one, each of them as a multiple of it."""
    if not isinstance(values, Weights):
        if is_sparse(values):
            raise ValueError(f"{name} cannot be sparse. Pass a number, a row, a column or a dense matrix.")
        if (checked := non_negative(Table.of(values).X, name)).size == 1:
            return checked.reshape(()), None
        if checked.ndim > 2:
            raise ValueError(f"{name} must broadcast to X, but has shape {checked.shape}.")
        values = as_weights((None, values) if checked.ndim == 1 else values)
    xp = jnp if is_traced(values) else np
    (array,) = (xp.asarray(leaf) for leaf in jax.tree.leaves(values))
    positive = array > 0
    typical = xp.exp(xp.log(xp.where(positive, array, 1)).sum() / xp.maximum(positive.sum(), 1)).astype(
        array.dtype
    )
    return xp.asarray(typical), jax.tree.map(lambda _: array / typical, values)
