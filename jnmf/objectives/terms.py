"""Objectives: one loss plus any number of penalties and constraints."""

import abc
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data import (
    Matrix,
    Split,
    Stored,
    Sum,
    Weights,
    as_matrix,
    as_sharded,
    as_stored,
    bind,
    over_devices,
    split_of,
)
from ..inputs import Names, Table, all_non_negative, as_real, factors_in_order, float_type, scalar
from ..numerics import Factor, divide, is_traced
from .missing import Profile, Shrinkage
from .row_losses import Partial, Size

# Both factors, each as components x rows: `(W.T, H)`. A side is an index into the pair.
Pair = tuple[Factor, Factor]
W_SIDE, H_SIDE = 0, 1
NAMES = ("W", "H")


class Shapes(NamedTuple):
    """The problem that a term is about to be applied to."""

    samples: int
    features: int
    rank: int
    dtype: Any
    split: Split | None = None

    @classmethod
    def read(cls, X: Any, rank: int) -> "Shapes":
        return cls(int(X.shape[0]), int(X.shape[1]), rank, float_type(X.dtype), split_of(X))

    def of(self, side: int) -> tuple[int, int]:
        """The shape of a factor as users see it."""
        return (self.samples, self.rank) if side == W_SIDE else (self.rank, self.features)


def side_of(on: Any) -> int:
    if not isinstance(on, str) or on not in NAMES:
        raise ValueError(f'on must be "W" (the coefficients) or "H" (the components), not {on!r}.')
    return NAMES.index(on)


class Term(eqx.Module):
    """One summand of an objective. Its numbers are array leaves, so they can be traced."""

    is_custom: ClassVar[bool] = False

    @property
    def ignores_dead_components(self) -> bool:
        """Whether components that are all zero leave it as it would be without them."""
        return True

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def tied_to_rows(self) -> bool:
        """Whether it holds something for each training sample, and so means nothing for others."""
        return False

    def named(self, names: Names) -> Self:
        """Where it holds bare arrays over samples or features, with these `names` for those."""
        return self

    def in_order(self, names: Names) -> Self:
        """For an `X` with these `names`, and from then on by position."""
        return self

    def scaled(self, factor: Any) -> Self:
        return self

    def fitted_to(self, shapes: Shapes) -> Self:
        """This term in the problem's dtype, after checking that its arrays have the right shapes."""

        def cast(leaf: Any) -> Any:
            needed = leaf.dtype.kind == "f" and leaf.dtype != shapes.dtype
            return leaf.astype(shapes.dtype) if needed else leaf

        return jax.tree.map(cast, self)

    def valid(self) -> Any:
        """Whether the traced numbers are in range. The others were checked on construction."""
        return all_non_negative(self)


class Loss(Term):
    """`Σ Ωᵢⱼ entry(xᵢⱼ, yᵢⱼ)`, where `Y = W H`."""

    weights: Weights | None
    # Whether the objective also holds the predictions for cells of weight zero within reason.
    shrinks: bool = eqx.field(static=True, default=True, kw_only=True)

    # The default bound on `fit.kkt`, and on each row's residual in a solve for `W` alone.
    tol: ClassVar[float] = 2e-2
    row_tol: ClassVar[float] = 5e-3
    # `entry(0, y)` is a multiple of `y**degree`, if it is a power at all.
    degree: ClassVar[int | None] = None
    squared: ClassVar[bool] = False
    takes_negative: ClassVar[bool] = False
    # Whether a prediction of zero can cost without bound.
    barrier: ClassVar[bool] = True
    # The share of a row's mean that it adds to both data and prediction.
    floor: ClassVar[float] = 0.0

    @abc.abstractmethod
    def entry(self, x: Array, y: Array) -> Array: ...

    @abc.abstractmethod
    def size(self, X: Matrix) -> Size: ...

    def derivative(self, x: Array, y: Array) -> Array:
        """Of `entry`, by `y`."""
        return jax.jvp(lambda y: self.entry(x, y), (y,), (jnp.ones_like(y),))[1]

    def second_derivative(self, x: Array, y: Array) -> Array:
        return jax.jvp(lambda y: self.derivative(x, y), (y,), (jnp.ones_like(y),))[1]

    def stiffness(self, x: Array) -> Array:
        """The curvature that a prediction meets on its way from `x` to twice that. `x` is a vector."""
        x = x[None]
        return divide(divide(2 * (self.entry(x, 2 * x) - self.entry(x, x)), x), x)[0]

    def data(self, X: Stored) -> Matrix:
        return bind(X, self.weights)

    def shrinkage(self, X: Matrix, size: Size, profile: Profile | None = None) -> Shrinkage | None:
        needed = self.shrinks and self.weights is not None and self.weights.can_miss_cells
        return Shrinkage.of(self, X, size, profile) if needed else None

    @property
    def entries(self) -> Sum:
        return Sum(self.entry, None, self.degree)

    def given(self, X: Matrix, G: Factor, size: Size) -> Partial:
        """This loss as a function of the other factor."""
        return Partial(self, X, G, size)

    @property
    def tied_to_rows(self) -> bool:
        return self.weights is not None and self.weights.tied_to_rows

    def fitted_to(self, shapes: Shapes) -> Self:
        return Term.fitted_to(self.with_weights_for(shapes), shapes)

    def named(self, names: Names) -> Self:
        return self if self.weights is None else replace(self, weights=self.weights.named(names))

    def in_order(self, names: Names) -> Self:
        return self if self.weights is None else replace(self, weights=self.weights.in_order(names))

    def scaled(self, factor: Any) -> Self:
        raise TypeError(
            "A loss cannot be multiplied by a number. Dividing the penalties by it gives the same fit."
        )

    def with_weights_for(self, shapes: Shapes) -> Self:
        if self.weights is None:
            return self
        self.weights.check(shapes[:2])
        return replace(self, weights=self.weights.beside(shapes.split))


class SplitLoss(Loss):
    """A loss whose gradient is a difference of non-negative parts, for multiplicative updates."""

    @abc.abstractmethod
    def powers(self) -> tuple[Any, Any]:
        """`p` and `q` such that, as `F` grows by a ratio `r`, `push rᵖ - pull / r^q` majorises."""


class Model(NamedTuple):
    """A penalty near `F`: `⟨gradient, Δ⟩ + ½⟨diagonal, Δ²⟩ + ½⟨gram, Δ Δᵀ⟩` for a change `Δ`.

    `pull` is the negative part of the gradient, as multiplicative updates split it.
    """

    gradient: Any = 0.0
    pull: Any = 0.0
    diagonal: Any = 0.0
    gram: Array | None = None

    def plus(self, other: "Model") -> "Model":
        grams = [model.gram for model in (self, other) if model.gram is not None]
        parts = (a + b for a, b in zip(self[:3], other[:3], strict=True))
        return Model(*parts, gram=sum(grams) if grams else None)  # type: ignore[misc,arg-type]


class Penalty(Term):
    """A function of the factors alone. `sides` says of which."""

    sides: tuple[int, ...] = eqx.field(static=True)
    strength: eqx.AbstractVar[Array]

    # Whether `model` lies above the penalty everywhere. If not, solvers add damping until it does.
    majorises: ClassVar[bool] = True
    linear: ClassVar[bool] = False
    # Whether it is a sum over the samples (on `W`) or the features (on `H`).
    separable: ClassVar[bool] = True
    # Whether it keeps its factor from growing, so that one on each factor fixes the scale.
    holds_scale: ClassVar[bool] = False
    # Whether it may have local minima that catch a rough start, such as every zero under a root.
    traps: ClassVar[bool] = False

    def strengths(self) -> Array:
        """The strength, to broadcast to a factor as components x rows."""
        full = (jnp if is_traced(self.strength) else np).atleast_2d(self.strength)
        return full.T if self.sides == (W_SIDE,) else full

    @property
    def acts_on(self) -> Any:
        """Which components it has any strength on, as a column. With none, it is as good as absent."""
        return (self.strengths() > 0).any(axis=1, keepdims=True)

    @abc.abstractmethod
    def value(self, pair: Pair) -> Array: ...

    @abc.abstractmethod
    def model(self, pair: Pair, side: int) -> Model: ...

    @property
    def ignores_dead_components(self) -> bool:
        return self.majorises

    def scaled(self, factor: Any) -> Self:
        return replace(self, strength=self.strength * factor)

    def constant_when_pinned(self) -> bool:
        return False


def acting(penalties: Iterable[Penalty]) -> Any:
    """Which components any of the `penalties` acts on."""
    return sum((term.acts_on for term in penalties), np.zeros((1, 1), bool))


class Simplex(Term):
    """Each row of a factor sums to one."""

    side: int = eqx.field(static=True)

    @property
    def ignores_dead_components(self) -> bool:
        return self.side == H_SIDE


class Objective(eqx.Module):
    """A sum of terms. Build one with `+`, and call it for the value that `factorize` minimises.

    ```python
    objective = jnmf.kl() + jnmf.l1(0.1, on="W")
    objective(X, fit.W, fit.H)
    ```
    """

    terms: tuple[Term, ...]

    def __add__(self, other: Any) -> "Objective":
        if not isinstance(other, Objective):
            raise TypeError(
                f"Only jnmf terms can be added to an objective, not {other!r}. Wrap a function of "
                "your own in jnmf.penalty(fn) or jnmf.loss(fn)."
            )
        total = Objective(self.terms + other.terms)
        losses = [term.name for term in total.terms if isinstance(term, Loss)]
        if len(losses) > 1:
            raise ValueError(
                f"An objective takes one loss, but got {' and '.join(losses)}. To mix two, write "
                "their sum as one function for jnmf.loss(fn)."
            )
        return total

    def __radd__(self, other: Any) -> "Objective":
        return self if isinstance(other, int) and other == 0 else self + other  # for `sum`

    def __mul__(self, factor: Any) -> "Objective":
        factor = scalar(factor, "The factor of a term")
        return Objective(tuple(term.scaled(factor) for term in self.terms))

    __rmul__ = __mul__
    __array_ufunc__: ClassVar[None] = None  # so that NumPy's numbers leave the product to this class

    def __call__(self, X: Any, W: Any, H: Any) -> Array:
        return self.evaluate(X, W, H).value

    def evaluate(self, X: Any, W: Any, H: Any) -> "Evaluation":
        table = Table.of(X)
        stored = as_sharded(as_stored(as_matrix(table, "X", sharded=True)))
        names = table.names.or_else(Names(Table.of(W).samples, Table.of(H).features), stored.shape)
        W, H = factors_in_order(W, H, names)
        W, H = (as_real(F, name).astype(stored.dtype) for F, name in zip((W, H), NAMES, strict=True))
        if W.ndim != 2 or H.ndim != 2 or (len(W), H.shape[1], W.shape[1]) != (*stored.shape, len(H)):
            raise ValueError(f"W {W.shape} times H {H.shape} does not have X's shape, {stored.shape}.")
        return _evaluate(self.in_order(names).fitted_to(Shapes.read(stored, len(H))), stored, W, H)

    @property
    def loss(self) -> Loss:
        for term in self.terms:
            if isinstance(term, Loss):
                return term
        raise ValueError("The objective has no loss. Add one, as in jnmf.frobenius() + jnmf.l1(...).")

    @property
    def penalties(self) -> tuple[Penalty, ...]:
        return tuple(term for term in self.terms if isinstance(term, Penalty))

    @property
    def simplex_sides(self) -> frozenset[int]:
        return frozenset(term.side for term in self.terms if isinstance(term, Simplex))

    @property
    def has_functions(self) -> bool:
        return any(term.is_custom for term in self.terms)

    @property
    def ignores_dead_components(self) -> bool:
        return all(term.ignores_dead_components for term in self.terms)

    def with_weights(self, weights: Weights | None) -> "Objective":
        """The same objective with other weights on its loss."""
        return self.with_loss(replace(self.loss, weights=weights))

    def with_loss(self, loss: Loss) -> "Objective":
        return Objective(tuple(loss if isinstance(term, Loss) else term for term in self.terms))

    def named(self, names: Names) -> "Objective":
        return Objective(tuple(term.named(names) for term in self.terms))

    def in_order(self, names: Names) -> "Objective":
        return Objective(tuple(term.in_order(names) for term in self.terms))

    def fitted_to(self, shapes: Shapes) -> "Objective":
        return Objective(tuple(term.fitted_to(shapes) for term in self.terms))

    def valid(self) -> Any:
        valid = True
        for term in self.terms:
            valid &= term.valid()
        return valid


class Evaluation(NamedTuple):
    """An objective's `value`, the `loss` within it, and the total `weight` of the entries."""

    value: Array
    loss: Array
    weight: Array


@jax.jit
def _evaluate(objective: Objective, X: Stored, W: Array, H: Array) -> Evaluation:
    return over_devices(X, lambda *given: (None, _evaluation(*given)), objective, X, W, H)[1]


def _evaluation(objective: Objective, X: Stored, W: Array, H: Array) -> Evaluation:
    value = loss = weight = jnp.zeros((), W.dtype)
    if any(isinstance(term, Loss) for term in objective.terms):
        matrix = objective.loss.data(X)
        loss, weight = matrix.total(W.T, H, objective.loss.entries), matrix.row_weights().sum()
        shrinkage = objective.loss.shrinkage(matrix, objective.loss.size(matrix))
        value = loss if shrinkage is None else loss + shrinkage.at((W.T, H), loss[None])[0]
    return Evaluation(sum((term.value((W.T, H)) for term in objective.penalties), value), loss, weight)
