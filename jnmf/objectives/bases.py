"""The bases of users' own classes. For each problem such a term is traced afresh, as a user's function is."""

import abc
import inspect
from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..inputs import listed
from ..numerics import is_traced
from .custom import CustomLoss, CustomPenalty, Function
from .sides import Shapes
from .terms import LossTerm, PenaltyTerm, Term

# What a subclass may define, of the names that its bases have.
OWN_NAMES = {"entry", "derivative", "second_derivative", "value", "weights", "missing", "strength", "on"}


class UsersTerm(Term):
    holds_function: ClassVar[bool] = True

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ == __name__:
            return
        reserved = {
            name for base in cls.__mro__ if base.__module__.startswith("jnmf.") for name in vars(base)
        }
        defined = {*vars(cls), *inspect.get_annotations(cls)}
        if taken := sorted(name for name in defined & reserved - OWN_NAMES if not name.startswith("_")):
            raise TypeError(
                f"{cls.__name__} defines {listed(taken)}, which jnmf uses itself. Choose another name."
            )

    def as_function(self, method: str, dtype: np.dtype) -> Function:
        """With its floats as arrays, so that new values are not compiled again."""

        def placed(leaf: PyTree) -> PyTree:
            if not (isinstance(leaf, float) or eqx.is_inexact_array(leaf)):
                return leaf
            return jax.device_put(leaf.astype(dtype) if is_traced(leaf) else np.asarray(leaf, dtype))

        own = self.but(weights=None) if isinstance(self, LossTerm) else self
        bound = jax.tree_util.Partial(getattr(type(self), method), jax.tree.map(placed, own))
        return Function.of(bound).but(name=self.name)


class Loss(UsersTerm, LossTerm):
    """The base class for a loss of your own that has parameters. A subclass needs to define only `entry`.

        Σ Ω entry(x, y)

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`. The fields of the subclass
    are the parameters of the loss, and can be swept, differentiated and saved. An instance can be used
    wherever an `Objective` can. Besides its own fields, it takes these keyword arguments.

    Args:
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Example:
        ```python
        class Cauchy(jnmf.Loss):
            width: float

            def entry(self, x, y):
                return jnp.log1p(((x - y) / self.width) ** 2)

        objective = Cauchy(2.0) + jnmf.l1(0.1, on="W")
        value = objective(X, fit.W, fit.H)
        ```
    """

    @abc.abstractmethod
    def entry(self, x: Array, y: Array) -> Array:
        """Return the loss of one entry, which must be smallest where the prediction equals the data.

        Args:
            x: One entry of the data.
            y: Its prediction. It is kept just above zero, so you may take its logarithm or divide by it.
        """

    def derivative(self, x: Array, y: Array) -> Array:
        """Return the derivative of `entry(x, y)` with respect to `y`. By default JAX computes it."""
        return jax.grad(self.entry, argnums=1)(x, y)

    def second_derivative(self, x: Array, y: Array) -> Array:
        """Return the second derivative of `entry(x, y)` with respect to `y`. By default JAX computes it."""
        return jax.grad(self.derivative, argnums=1)(x, y)

    def fitted_to(self, shapes: Shapes) -> Term:
        entry, first, second = (
            self.as_function(m, shapes.dtype) for m in ("entry", "derivative", "second_derivative")
        )
        loss = CustomLoss(entry, (first, second), weights=self.weights, missing=self.missing)
        return loss.fitted_to(shapes)


class Penalty(UsersTerm, PenaltyTerm):
    """The base class for a penalty of your own that has parameters. A subclass needs to define only `value`.

        strength · value(F)

    The fields of the subclass are the parameters of the penalty, and can be swept, differentiated and saved.
    An instance can be added to a loss. Besides its own fields, it takes these keyword arguments.

    Args:
        strength: A non-negative number that multiplies the penalty. The default is one.
        on: The factor that `value` is called with, `"W"` or `"H"`. With `None` it is called as `value(W, H)`.

    Example:
        ```python
        class Roughness(jnmf.Penalty):
            lag: int = 1

            def value(self, H):
                return ((H[:, self.lag :] - H[:, : -self.lag]) ** 2).sum()

        objective = jnmf.frobenius() + Roughness(lag=2, strength=2.0, on="H")
        value = objective(X, fit.W, fit.H)
        ```
    """

    @abc.abstractmethod
    def value(self, F: Array, /) -> Array:
        """Return the penalty at a strength of one, as a single number.

        Args:
            F: The factor. `W` is samples x rank, and `H` is rank x features.
        """

    def fitted_to(self, shapes: Shapes) -> Term:
        fn = self.as_function("value", shapes.dtype)
        return CustomPenalty(fn, strength=self.strength, on=self.on).fitted_to(shapes)
