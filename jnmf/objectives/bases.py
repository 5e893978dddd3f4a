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
    """The base of your own loss, `Σ Ωᵢⱼ entry(xᵢⱼ, yᵢⱼ)` for `Y = W H`. A subclass needs only `entry`.

    Its fields are the loss's parameters, which can be swept, differentiated and saved. Like every loss,
    it also takes `weights=` and `missing=`.

    ```python
    class Cauchy(jnmf.Loss):
        width: float

        def entry(self, x, y):
            return jax.numpy.log1p(((x - y) / self.width) ** 2)

    jnmf.factorize(X, 5, Cauchy(2.0) + jnmf.l1(0.1, on="W"))
    ```
    """

    @abc.abstractmethod
    def entry(self, x: Array, y: Array) -> Array:
        """The loss of one entry `x` of the data under its prediction `y`, smallest where they are equal.

        `y` is kept just above zero, so a logarithm or a ratio is fine.
        """

    def derivative(self, x: Array, y: Array) -> Array:
        """Of `entry`, by `y`. The default differentiates it."""
        return jax.grad(self.entry, argnums=1)(x, y)

    def second_derivative(self, x: Array, y: Array) -> Array:
        """The curvature of `entry` in `y`. The default differentiates `derivative`."""
        return jax.grad(self.derivative, argnums=1)(x, y)

    def fitted_to(self, shapes: Shapes) -> Term:
        entry, first, second = (
            self.as_function(m, shapes.dtype) for m in ("entry", "derivative", "second_derivative")
        )
        loss = CustomLoss(entry, (first, second), weights=self.weights, missing=self.missing)
        return loss.fitted_to(shapes)


class Penalty(UsersTerm, PenaltyTerm):
    """The base of your own penalty, `strength · value(F)` for the factor `on`. A subclass needs only `value`.

    Its fields are the penalty's parameters, which can be swept, differentiated and saved. It also takes
    `strength=` and `on=`, which is `"W"`, `"H"`, or `None` for `value(W, H)`.

    ```python
    class Roughness(jnmf.Penalty):
        lag: int = 1

        def value(self, H):
            return ((H[:, self.lag :] - H[:, : -self.lag]) ** 2).sum()

    jnmf.frobenius() + Roughness(strength=2.0, on="H")
    ```
    """

    @abc.abstractmethod
    def value(self, F: Array, /) -> Array:
        """The penalty at unit strength, as one number. `W` is samples x rank, and `H` is rank x features."""

    def fitted_to(self, shapes: Shapes) -> Term:
        fn = self.as_function("value", shapes.dtype)
        return CustomPenalty(fn, strength=self.strength, on=self.on).fitted_to(shapes)
