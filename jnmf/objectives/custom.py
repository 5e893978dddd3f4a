"""Terms made from users' own functions."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jax.typing import ArrayLike
from jaxtyping import PyTree

from ..data import Matrix, Sum
from ..inputs import MatrixLike
from ..numerics import Factor, at_least, epsilon, tiny
from ..programs import Record
from .quadratic import Quadratic, tangent
from .sides import Pair, Shapes
from .sizes import Size
from .terms import LossTerm, Objective, PenaltyTerm, Term


@dataclass(frozen=True)
class Traced:
    """A traced function. Two are equal if they come from the same code and read the same."""

    source: Hashable
    text: str
    jaxpr: Jaxpr = field(compare=False)


class Function(Record):
    """A user's callable as a pytree, with the arrays that it holds as leaves."""

    arrays: list[Array]
    rest: PyTree = eqx.field(static=True)
    name: str = eqx.field(static=True)
    program: Traced | None = eqx.field(static=True, default=None)

    @classmethod
    def of(cls, fn: Callable[..., Array]) -> "Function":
        if not callable(fn):
            raise TypeError(f"The argument must be a function, not {fn!r}.")
        leaves, structure = jax.tree.flatten(fn)
        rest = tuple(None if eqx.is_array(leaf) else _Identity(leaf) for leaf in leaves)
        name = getattr(fn, "__name__", type(fn).__name__)
        return cls([leaf for leaf in leaves if eqx.is_array(leaf)], (structure, rest), name)

    @property
    def source(self) -> str:
        """Once traced, what it computes, without the addresses that differ from run to run."""
        return re.sub(r"0x[0-9a-f]+", "", "" if self.program is None else self.program.text)

    def traced(self, *arguments: jax.ShapeDtypeStruct, returns: tuple[int, ...] = ()) -> "Function":
        """Trace it afresh, so that whatever it closes over becomes a leaf too.

        Those values can then be differentiated, and a changed one is never served from a cache.
        """
        if self.program is not None:
            return self
        closed, result = jax.make_jaxpr(lambda *a: self(*a), return_shape=True)(*arguments)
        if returns and getattr(result, "shape", None) != returns:
            raise ValueError(
                f"{self.name} must return a factor of the shape that it is given, {returns}, but it returns "
                f"{getattr(result, 'shape', result)}."
            )
        if getattr(result, "shape", None) != returns:
            raise ValueError(
                f"{self.name} must return one number, but for arguments of shape "
                f"{[a.shape for a in arguments]} it returns {getattr(result, 'shape', result)}. "
                "A penalty should end in a sum, and a loss should work entry by entry."
            )
        source = (
            self.rest[0],
            tuple(getattr(leaf and leaf.value, "__code__", None) for leaf in self.rest[1]),
        )
        program = Traced((source, _inner_constants(closed.jaxpr)), str(closed.jaxpr), closed.jaxpr)
        return Function(list(closed.consts), None, self.name, program)

    def __call__(self, *arguments: Array) -> Array:
        if self.program is not None:
            (result,) = jaxpr_as_fun(ClosedJaxpr(self.program.jaxpr, self.arrays))(*arguments)
            return jnp.asarray(result, arguments[0].dtype)
        (structure, rest), arrays = self.rest, iter(self.arrays)
        leaves = [next(arrays) if other is None else other.value for other in rest]
        return jax.tree.unflatten(structure, leaves)(*arguments)


@dataclass(frozen=True, eq=False)
class _Identity:
    """Lets a leaf be static even if it cannot be hashed."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and (self.value is other.value or self.value == other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


def _inner_constants(jaxpr: Jaxpr) -> tuple[int, ...]:
    """Identifies the arrays that nested functions hold, which a program's text does not show."""
    found: list[int] = []
    for inner in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if hasattr(inner, "eqns"):
            found += [*map(id, getattr(inner, "consts", ())), *_inner_constants(inner)]
    return tuple(found)


class CustomPenalty(PenaltyTerm):
    fn: Function

    holds_function: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.fn.name

    def value(self, *factors: Array) -> Array:
        return self._unless_absent(self.fn(*factors))

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        # Roots and norms have no gradient at zero, so it is taken a rounding error away.
        W, H = (F + lax.stop_gradient(at_least(epsilon(F) * F.mean(), tiny(F) ** 0.5)) for F in pair)
        return tangent(self._unless_absent(jax.grad(self.total)((W, H))[side]))

    def _unless_absent(self, a: Array) -> Array:
        """At strength zero, not even a NaN of the function's may show."""
        return jnp.where((self.strength == 0) & ~jnp.isfinite(a), 0, a)

    def fitted_to(self, shapes: Shapes) -> Term:
        fn = self.fn.traced(*(jax.ShapeDtypeStruct(shapes.of(s), shapes.dtype) for s in self.sides))
        return self.but(strength=self.strength.astype(shapes.dtype), fn=fn)


class CustomLoss(LossTerm):
    fn: Function
    # The first and the second derivative by `y`, where they are given.
    derivatives: tuple[Function | None, Function | None] = (None, None)

    holds_function: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.fn.name

    def entry(self, x: Array, y: Array) -> Array:
        return jax.vmap(jax.vmap(self.fn))(x, y)

    def derivative(self, x: Array, y: Array) -> Array:
        return jax.vmap(jax.vmap(self.derivatives[0] or jax.grad(self.fn, argnums=1)))(x, y)

    def second_derivative(self, x: Array, y: Array) -> Array:
        given = self.derivatives[1]
        return super().second_derivative(x, y) if given is None else jax.vmap(jax.vmap(given))(x, y)

    def sum_of(self, fn: Callable[[Array, Array], Array], onto: Factor | None = None, times: int = 0) -> Sum:
        """A logarithm or a ratio is fine in a loss, as predictions are kept off zero."""
        return Sum(
            lambda x, y: fn(x, at_least(y, at_least(epsilon(y) ** 2 * jnp.abs(x), tiny(y) ** 0.5))), onto
        )

    def size(self, X: Matrix) -> Size:
        def at(share: float) -> Array:
            return X.apply(Sum(lambda x, y: jnp.nan_to_num(self.entries.fn(x, share * x), posinf=0)))

        # For a squared loss this is exactly Σ x².
        return Size(8 * jnp.abs(at(0.5) - at(1.0)), at(1.0))

    def fitted_to(self, shapes: Shapes) -> Term:
        two_numbers = [jax.ShapeDtypeStruct((), shapes.dtype)] * 2
        fn, first, second = (fn and fn.traced(*two_numbers) for fn in (self.fn, *self.derivatives))
        bare = LossTerm.fitted_to(
            self.but(fn=None, derivatives=None), shapes
        )  # what they hold keeps its types
        return bare.but(fn=fn, derivatives=(first, second))


def penalty(fn: Callable[..., Array], strength: ArrayLike = 1.0, on: str | None = None) -> Objective:
    """Make a penalty from a differentiable function of your own. Every solver can minimise it.

        strength · fn(F)

    For a function with corners, such as an absolute value, `prox` is the better choice.

    Args:
        fn: A JAX function that returns one number, or a callable pytree such as an Equinox module. It gets
            `W` as samples x rank, and `H` as rank x features.
        strength: A non-negative number that multiplies the penalty.
        on: The factor that `fn` is called with, `"W"` or `"H"`. With `None` it is called as `fn(W, H)`.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        def roughness(H):
            return (jnp.diff(H, axis=1) ** 2).sum()

        objective = jnmf.frobenius() + jnmf.penalty(roughness, 2.0, on="H")
        value = objective(X, fit.W, fit.H)
        ```
    """
    return Objective((CustomPenalty(Function.of(fn), strength=strength, on=on),))


def loss(
    fn: Callable[[Array, Array], Array], weights: MatrixLike = None, *, missing: str = "shrink"
) -> Objective:
    """Make a loss from a function of your own.

        Σ Ω fn(x, y)

    The sum is over the entries `x` of `X` and their predictions `y` in `W @ H`.

    Args:
        fn: A differentiable JAX function of two numbers that is smallest where `y` equals `x`. It gets a `y`
            that is just above zero at the least, so it may take a logarithm of it or divide by it.
        weights: The weights `Ω`, as for `frobenius`. An entry of weight zero is missing.
        missing: `"shrink"` or `"ignore"`, which say how missing entries are treated, as for `frobenius`.

    Returns:
        An `Objective` that holds this loss.

    Example:
        ```python
        def cauchy(x, y):
            return jnp.log1p((x - y) ** 2)

        value = jnmf.loss(cauchy)(X, fit.W, fit.H)
        ```
    """
    return Objective((CustomLoss(Function.of(fn), weights=weights, missing=missing),))
