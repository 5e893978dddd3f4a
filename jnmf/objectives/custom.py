"""Terms made from users' own functions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from ..data import Matrix, Sum, as_weights
from ..inputs import all_non_negative, scalar
from ..numerics import at_least, epsilon, tiny
from .losses import shrinks
from .row_losses import Size
from .terms import H_SIDE, W_SIDE, Loss, Model, Objective, Pair, Penalty, Shapes, Term, side_of


@dataclass(frozen=True)
class Program:
    """A traced function. Two are equal if they come from the same code and read the same."""

    source: Any
    text: str
    jaxpr: Any = field(compare=False)


class Function(eqx.Module):
    """A user's callable as a pytree, with the arrays that it holds as leaves."""

    arrays: list[Any]
    rest: Any = eqx.field(static=True)
    name: str = eqx.field(static=True)
    program: Program | None = eqx.field(static=True, default=None)

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> "Function":
        if not callable(fn):
            raise TypeError(f"The first argument must be a function, not {fn!r}.")
        leaves, structure = jax.tree.flatten(fn)
        rest = tuple(None if eqx.is_array(leaf) else _Identity(leaf) for leaf in leaves)
        name = getattr(fn, "__name__", type(fn).__name__)
        return cls([leaf for leaf in leaves if eqx.is_array(leaf)], (structure, rest), name)

    @property
    def source(self) -> str:
        """Once traced, what it computes, without the addresses that differ from run to run."""
        return re.sub(r"0x[0-9a-f]+", "", "" if self.program is None else self.program.text)

    def traced(self, *arguments: jax.ShapeDtypeStruct) -> "Function":
        """Trace it afresh, so that whatever it closes over becomes a leaf too.

        Those values can then be differentiated, and a changed one is never served from a cache.
        """
        if self.program is not None:
            return self
        closed, result = jax.make_jaxpr(lambda *a: self(*a), return_shape=True)(*arguments)
        if getattr(result, "shape", None) != ():
            raise ValueError(
                f"{self.name} must return one number, but for arguments of shape "
                f"{[a.shape for a in arguments]} it returns {getattr(result, 'shape', result)}. "
                "A penalty should end in a sum, and a loss should work entry by entry."
            )
        source = (
            self.rest[0],
            tuple(getattr(leaf and leaf.value, "__code__", None) for leaf in self.rest[1]),
        )
        program = Program((source, _inner_constants(closed.jaxpr)), str(closed.jaxpr), closed.jaxpr)
        return Function(list(closed.consts), None, self.name, program)

    def __call__(self, *arguments: Array) -> Any:
        if self.program is not None:
            (result,) = jaxpr_as_fun(ClosedJaxpr(self.program.jaxpr, self.arrays))(*arguments)
            return jnp.asarray(result, arguments[0].dtype)
        (structure, rest), arrays = self.rest, iter(self.arrays)
        leaves = [next(arrays) if other is None else other.value for other in rest]
        return jax.tree.unflatten(structure, leaves)(*arguments)


@dataclass(frozen=True, eq=False)
class _Identity:
    """Lets a leaf be static even if it cannot be hashed."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and (self.value is other.value or self.value == other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


def _inner_constants(jaxpr: Any) -> tuple[int, ...]:
    """Identifies the arrays that nested functions hold, which a program's text does not show."""
    found: list[int] = []
    for inner in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if hasattr(inner, "eqns"):
            found += [*map(id, getattr(inner, "consts", ())), *_inner_constants(inner)]
    return tuple(found)


class Custom(Term):
    fn: eqx.AbstractVar[Function]

    is_custom: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.fn.name


class CustomPenalty(Custom, Penalty):
    strength: Array
    fn: Function

    majorises: ClassVar[bool] = False
    separable: ClassVar[bool] = False
    holds_scale: ClassVar[bool] = True
    traps: ClassVar[bool] = True

    def _unless_absent(self, a: Array) -> Array:
        """At strength zero, not even a NaN of the function's may show."""
        return jnp.where((self.strength == 0) & ~jnp.isfinite(a), 0, a)

    def value(self, pair: Pair) -> Array:
        factors = (pair[s].T if s == W_SIDE else pair[s] for s in self.sides)
        return self.strength * self._unless_absent(self.fn(*factors))

    def model(self, pair: Pair, side: int) -> Model:
        # Roots and norms have no gradient at zero, so it is taken a rounding error away.
        near = [F + jax.lax.stop_gradient(at_least(epsilon(F) * F.mean(), tiny(F) ** 0.5)) for F in pair]
        gradient = self._unless_absent(jax.grad(self.value)((near[0], near[1]))[side])
        return Model(gradient, jnp.maximum(-gradient, 0))

    def fitted_to(self, shapes: Shapes) -> Self:
        fn = self.fn.traced(*(jax.ShapeDtypeStruct(shapes.of(s), shapes.dtype) for s in self.sides))
        return replace(self, strength=self.strength.astype(shapes.dtype), fn=fn)

    def valid(self) -> Any:
        return all_non_negative(self.strength)


class CustomLoss(Custom, Loss):
    fn: Function

    tol: ClassVar[float] = 1e-2
    takes_negative: ClassVar[bool] = True

    def _positive(self, x: Array, y: Array) -> Array:
        # A logarithm or a ratio is fine in a loss: predictions are kept off zero.
        return at_least(y, at_least(epsilon(y) ** 2 * jnp.abs(x), tiny(y) ** 0.5))

    def entry(self, x: Array, y: Array) -> Array:
        return jax.vmap(jax.vmap(self.fn))(x, self._positive(x, y))

    def derivative(self, x: Array, y: Array) -> Array:
        return jax.vmap(jax.vmap(jax.grad(self.fn, argnums=1)))(x, self._positive(x, y))

    def size(self, X: Matrix) -> Size:
        def at(share: float) -> Array:
            return X.apply(Sum(lambda x, y: jnp.nan_to_num(self.entry(x, share * x), posinf=0)))

        # For a squared loss this is exactly Σ x².
        return Size(8 * jnp.abs(at(0.5) - at(1.0)), at(1.0))

    def fitted_to(self, shapes: Shapes) -> Self:
        fn = self.fn.traced(*[jax.ShapeDtypeStruct((), shapes.dtype)] * 2)
        return replace(self.with_weights_for(shapes), fn=fn)

    def valid(self) -> Any:
        return all_non_negative(self.weights)


def penalty(fn: Callable[..., Any], strength: Any = 1.0, on: str | None = None) -> Objective:
    """`strength · fn(F)` for the factor `on`, or `strength · fn(W, H)` without `on`.

    `fn` is any JAX function that returns one number, or a callable pytree such as an Equinox
    module. Every solver takes it.

    ```python
    def roughness(H):
        return ((H[:, 1:] - H[:, :-1]) ** 2).sum()

    jnmf.frobenius() + jnmf.penalty(roughness, 2.0, on="H")
    ```
    """
    sides = (W_SIDE, H_SIDE) if on is None else (side_of(on),)
    return Objective((CustomPenalty(sides=sides, strength=scalar(strength, "strength"), fn=Function.of(fn)),))


def loss(fn: Callable[[Array, Array], Any], weights: Any = None, *, missing: str = "shrink") -> Objective:
    """The loss `Σ Ω fn(x, y)` over entries `x` of `X` and `y` of `W H`.

    `fn` is any JAX function of two numbers that is smallest where `y` equals `x`.
    """
    return Objective((CustomLoss(as_weights(weights), Function.of(fn), shrinks=shrinks(missing)),))
