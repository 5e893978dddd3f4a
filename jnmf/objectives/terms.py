"""Objectives: one loss plus any number of penalties and constraints."""

import abc
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, PyTree

from ..data import (
    Matrix,
    Stored,
    Sum,
    Weights,
    as_matrix,
    as_sharded,
    as_stored,
    as_weights,
    bind,
    on_devices,
)
from ..inputs import MatrixLike, Names, Table, all_non_negative, as_real, factors_in_order, scalar
from ..numerics import Factor, Flag, PerRow, Real, divide, is_traced
from ..programs import Record, program
from .missing import NewRows, Shrinkage
from .quadratic import Quadratic
from .sides import H_SIDE, NAMES, SIDES, W_SIDE, Pair, Shapes, side_of
from .sizes import Size


class Term(Record):
    """One summand of an objective. Its numbers are array leaves, so they can be traced."""

    # Whether it wraps a user's function, which has to be traced for the shapes of each problem.
    holds_function: ClassVar[bool] = False

    def __add__(self, other: "Objective | Term") -> "Objective":
        return as_objective(self) + other

    def __radd__(self, other: int) -> "Objective":
        return other + as_objective(self)

    def __mul__(self, factor: ArrayLike) -> "Objective":
        return as_objective(self) * factor

    __rmul__ = __mul__
    __array_ufunc__: ClassVar[None] = None

    def __call__(self, X: MatrixLike, W: MatrixLike, H: MatrixLike) -> Array:
        return as_objective(self)(X, W, H)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def ignores_dead_components(self) -> bool:
        """Whether components that are all zero leave it as it would be without them."""
        return True

    @abc.abstractmethod
    def ignores_empty(self, side: int) -> bool:
        """Whether empty samples (the side of `W`) or features leave a fit as it would be without them."""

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

    def as_given(self) -> dict[str, PyTree]:
        """Those arguments of the function that builds it which its fields hold in another form."""
        return {}

    def scaled(self, factor: Real | Flag) -> Self:
        return self

    def fitted_to(self, shapes: Shapes) -> "Term":
        """This term in the problem's dtype, after checking that its arrays have the right shapes."""

        def cast(leaf: Array) -> Array:
            needed = leaf.dtype.kind == "f" and leaf.dtype != shapes.dtype
            return leaf.astype(shapes.dtype) if needed else leaf

        return jax.tree.map(cast, self)

    def valid(self) -> Flag:
        """Whether the traced numbers are in range. The others were checked on construction."""
        return all_non_negative(self)


class LossTerm(Term):
    """`Σ Ωᵢⱼ entry(xᵢⱼ, yᵢⱼ)`, where `Y = W H`."""

    weights: MatrixLike = eqx.field(default=None, converter=as_weights, kw_only=True)
    missing: str = eqx.field(default="shrink", static=True, kw_only=True)

    # The default bound on `fit.kkt`, and on each row's residual in a solve for `W` alone.
    tol: ClassVar[float] = 1e-2
    row_tol: ClassVar[float] = 5e-3
    # `entry(0, y)` is a multiple of `y**degree`, if it is a power at all.
    degree: ClassVar[int | None] = None
    squared: ClassVar[bool] = False
    takes_negative: ClassVar[bool] = True
    # Whether a prediction of zero can cost without bound.
    barrier: ClassVar[bool] = True
    # The share of a row's mean that it adds to both data and prediction.
    floor: ClassVar[float] = 0.0
    # Whether it is a likelihood of counts.
    of_counts: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not (isinstance(self.missing, str) and self.missing in ("shrink", "ignore")):
            raise ValueError(f'missing must be "shrink" or "ignore", not {self.missing!r}.')

    @abc.abstractmethod
    def entry(self, x: Array, y: Array) -> Array: ...

    def derivative(self, x: Array, y: Array) -> Array:
        """Of `entry`, by `y`."""
        return jax.jvp(lambda y: self.entry(x, y), (y,), (jnp.ones_like(y),))[1]

    def second_derivative(self, x: Array, y: Array) -> Array:
        """The curvature of `entry` in `y`."""
        return jax.jvp(lambda y: self.derivative(x, y), (y,), (jnp.ones_like(y),))[1]

    def sum_of(self, fn: Callable[[Array, Array], Array], onto: Factor | None = None, times: int = 0) -> Sum:
        """The sum over each row of `fn`, which is `entry` differentiated so many `times`."""
        return Sum(fn, onto, None if self.degree is None else self.degree - times)

    @property
    def entries(self) -> Sum:
        return self.sum_of(self.entry)

    def size(self, X: Matrix) -> Size:
        raise NotImplementedError  # a user's class has become a function by then

    def stiffness(self, x: PerRow) -> PerRow:
        """The curvature that a prediction meets on its way from `x` to twice that."""
        x, entry = x[None], self.entries.fn
        return divide(divide(2 * (entry(x, 2 * x) - entry(x, x)), x), x)[0]

    def data(self, X: Stored) -> Matrix:
        return bind(X, self.weights)

    def shrinkage(self, X: Matrix, size: Size, new_rows: NewRows | None = None) -> Shrinkage | None:
        """The term that holds the predictions for missing cells within reason, if there can be any."""
        if self.missing == "ignore" or self.weights is None or not self.weights.can_miss_cells:
            return None
        return Shrinkage.of(X, size, self.entries, None if self.squared else self.stiffness, new_rows)

    @property
    def estimates(self) -> bool:
        """Whether it has a dispersion that is still to be estimated."""
        return False

    def best_dispersion(self, X: Matrix, pair: Pair) -> Array | None:
        """The estimate for this pair, if it `estimates`."""
        return None

    def given(self, dispersion: Real | None) -> Self:
        """With this estimate, if it `estimates`."""
        return self

    def normaliser(self, X: Matrix) -> Real:
        """What the likelihood holds besides the loss, where that changes in a fit."""
        return 0.0

    def ignores_empty(self, side: int) -> bool:
        return False

    @property
    def tied_to_rows(self) -> bool:
        return self.weights is not None and self.weights.tied_to_rows

    def fitted_to(self, shapes: Shapes) -> Term:
        if self.weights is None:
            return super().fitted_to(shapes)
        self.weights.check(shapes[:2])
        return Term.fitted_to(self.but(weights=self.weights.on_devices_of(shapes.split)), shapes)

    def named(self, names: Names) -> Self:
        return self if self.weights is None else self.but(weights=self.weights.named(names))

    def in_order(self, names: Names) -> Self:
        return self if self.weights is None else self.but(weights=self.weights.in_order(names))

    def scaled(self, factor: Real | Flag) -> Self:
        raise TypeError(
            "A loss cannot be multiplied by a number. Dividing the penalties by it gives the same fit."
        )

    def valid(self) -> Flag:
        return all_non_negative(self.weights)


class SplitLoss(LossTerm):
    """A loss whose gradient is a difference of non-negative parts, for multiplicative updates."""

    @abc.abstractmethod
    def powers(self) -> tuple[Real, Real]:
        """`p` and `q` such that, as `F` grows by a ratio `r`, `push rᵖ - pull / r^q` majorises."""

    def ignores_empty(self, side: int) -> bool:
        return not self.floor


class PenaltyTerm(Term):
    """A function of the factor `on`, or with `None` of both, times a `strength`."""

    strength: MatrixLike = eqx.field(default=1.0, converter=lambda s: scalar(s, "strength"), kw_only=True)
    on: str | None = eqx.field(static=True, kw_only=True)

    # Whether `quadratic` lies above the penalty everywhere. If not, solvers add damping until it does.
    majorises: ClassVar[bool] = False
    linear: ClassVar[bool] = False
    # Whether it is a sum over the samples (on `W`) or the features (on `H`).
    separable: ClassVar[bool] = False
    # Whether it keeps its factor from growing, so that one on each factor fixes the scale.
    holds_scale: ClassVar[bool] = True
    # Whether each entry's part of it is a first or a second power of that entry.
    is_power: ClassVar[bool] = False
    # Whether it may have local minima that catch a rough start, such as every zero under a root.
    traps: ClassVar[bool] = True
    # Whether its strength goes with the size of the data, and no rescaling of a component changes it.
    is_relative: ClassVar[bool] = False

    def __check_init__(self) -> None:
        _ = self.sides

    def __setstate__(self, saved: dict[str, PyTree]) -> None:
        """Pickles of 0.2.1 have `sides` in place of `on`."""
        sides = saved.pop("sides", ())
        vars(self).update({"on": NAMES[sides[0]] if len(sides) == 1 else None} | saved)

    @property
    def sides(self) -> tuple[int, ...]:
        return SIDES if self.on is None else (side_of(self.on),)

    @abc.abstractmethod
    def value(self, F: Array, /) -> Array:
        """The penalty at unit strength. `W` is samples x rank, and `H` is rank x features."""

    def total(self, pair: Pair) -> Array:
        value = self.value(*(pair[side].T if side == W_SIDE else pair[side] for side in self.sides))
        return (jnp.broadcast_to(self.strength, jnp.shape(value)) * value).sum()

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        raise NotImplementedError  # a user's class has become a function by then

    def strengths(self) -> Array:
        """The strength, to broadcast to a factor as components x rows."""
        full = (jnp if is_traced(self.strength) else np).atleast_2d(self.strength)
        return full.T if self.on == "W" else full

    @property
    def ignores_dead_components(self) -> bool:
        return self.majorises

    def ignores_empty(self, side: int) -> bool:
        return side not in self.sides or (self.separable and self.strengths().shape[1] == 1)

    def scaled(self, factor: Real | Flag) -> Self:
        return self.but(strength=self.strength * factor)

    def relative_to(self, size: Size) -> Self:
        """For data of this `size`, if it `is_relative`."""
        return self

    def constant_when_pinned(self) -> bool:
        return False

    def valid(self) -> Flag:
        return all_non_negative(self.strength)


def acting(penalties: Iterable[PenaltyTerm]) -> Bool[Array, "#rank 1"]:
    """The components on which any of the `penalties` has some strength."""
    acts: Any = np.zeros((1, 1), bool)
    for term in penalties:
        acts = acts | (term.strengths() > 0).any(axis=1, keepdims=True)
    return acts


class ConstraintTerm(Term):
    """A set in which the factor `on` must lie."""

    on: str = eqx.field(static=True, kw_only=True)

    # As for a penalty.
    separable: ClassVar[bool] = False
    traps: ClassVar[bool] = False

    def __check_init__(self) -> None:
        side_of(self.on)

    @property
    def side(self) -> int:
        return side_of(self.on)

    def allows_rescaling(self) -> Flag:
        """Whether an allowed factor stays so when a component is multiplied by a positive number."""
        return np.True_

    @property
    def may_set_scale(self) -> bool:
        return is_traced(free := self.allows_rescaling()) or not free

    @property
    def ignores_dead_components(self) -> bool:
        return False

    def ignores_empty(self, side: int) -> bool:
        return side != self.side

    def valid(self) -> Flag:
        return np.True_


class Simplex(Term):
    """Each row of a factor sums to one."""

    side: int = eqx.field(static=True)

    @property
    def on(self) -> str:
        return NAMES[self.side]

    @property
    def ignores_dead_components(self) -> bool:
        return self.side == H_SIDE

    def ignores_empty(self, side: int) -> bool:
        return side != self.side


class Objective(Record):
    """What a fit minimises: one loss plus any number of penalties and constraints.

    Functions such as `kl` and `l1` each return an `Objective`, and `+` combines them. A penalty can also be
    multiplied by a number. Calling `objective(X, W, H)` gives the value that `factorize` minimises.
    Constraints add nothing to that value, and the call does not check them. An objective is a JAX pytree, so
    its numbers can be traced and differentiated.

    Attributes:
        terms: The loss, the penalties and the constraints, in the order in which they were added.
        loss: The loss alone.
        penalties: The penalties, as a tuple.
        constraints: The constraints other than a simplex, as a tuple.
        simplex_on: The set of the factors, `"W"` and `"H"`, that have a simplex constraint.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.l1(0.1, on="W")
        value = objective(X, fit.W, fit.H)
        ```
    """

    terms: tuple[Term, ...]

    def __add__(self, other: "Objective | Term") -> "Objective":
        if not isinstance(other, Objective | Term):
            raise TypeError(
                f"Only jnmf terms can be added to an objective, not {other!r}. Wrap a function of "
                "your own in jnmf.penalty(fn) or jnmf.loss(fn)."
            )
        total = Objective(self.terms + as_objective(other).terms)
        losses = [term.name for term in total.terms if isinstance(term, LossTerm)]
        if len(losses) > 1:
            raise ValueError(
                f"An objective takes one loss, but got {' and '.join(losses)}. To mix two, write "
                "their sum as one function for jnmf.loss(fn)."
            )
        return total

    def __radd__(self, other: Any) -> "Objective":
        return self if isinstance(other, int) and other == 0 else self + other  # for `sum`

    def __mul__(self, factor: ArrayLike) -> "Objective":
        factor = scalar(factor, "The factor of a term")
        return Objective(tuple(term.scaled(factor) for term in self.terms))

    __rmul__ = __mul__
    __array_ufunc__: ClassVar[None] = None  # so that NumPy's numbers leave the product to this class

    def __call__(self, X: MatrixLike, W: MatrixLike, H: MatrixLike) -> Array:
        return self.evaluate(X, W, H).value

    def evaluate(self, X: MatrixLike, W: MatrixLike, H: MatrixLike) -> "Evaluation":
        table = Table.of(X)
        stored = as_sharded(as_stored(as_matrix(table, "X", sharded=True)))
        names = table.names.or_else(Names(Table.of(W).samples, Table.of(H).features), stored.shape)
        W, H = factors_in_order(W, H, names)
        W, H = (as_real(F, name).astype(stored.dtype) for F, name in zip((W, H), NAMES, strict=True))
        if W.ndim != 2 or H.ndim != 2 or (len(W), H.shape[1], W.shape[1]) != (*stored.shape, len(H)):
            raise ValueError(f"W {W.shape} times H {H.shape} does not have X's shape, {stored.shape}.")
        objective = self.in_order(names).fitted_to(Shapes.read(stored, len(H)))
        return on_devices(stored, _evaluate)(objective, stored, W, H)

    @property
    def loss(self) -> LossTerm:
        for term in self.terms:
            if isinstance(term, LossTerm):
                return term
        raise ValueError("The objective has no loss. Add one, as in jnmf.frobenius() + jnmf.l1(...).")

    @property
    def penalties(self) -> tuple[PenaltyTerm, ...]:
        return tuple(term for term in self.terms if isinstance(term, PenaltyTerm))

    @property
    def constraints(self) -> tuple[ConstraintTerm, ...]:
        return tuple(term for term in self.terms if isinstance(term, ConstraintTerm))

    @property
    def simplex_sides(self) -> frozenset[int]:
        return frozenset(term.side for term in self.terms if isinstance(term, Simplex))

    @property
    def simplex_on(self) -> frozenset[str]:
        return frozenset(NAMES[side] for side in self.simplex_sides)

    @property
    def separates_samples(self) -> bool:
        """Whether, for a given `H`, each row of `W` has a problem of its own."""
        alone = all(term.separable for term in self.constraints if term.side == W_SIDE)
        return alone and all(
            term.separable and term.majorises for term in self.penalties if W_SIDE in term.sides
        )

    @property
    def has_functions(self) -> bool:
        return any(term.holds_function for term in self.terms)

    @property
    def ignores_dead_components(self) -> bool:
        return all(term.ignores_dead_components for term in self.terms)

    def with_weights(self, weights: Weights | None) -> "Objective":
        """The same objective with other weights on its loss."""
        return self.with_loss(self.loss.but(weights=weights))

    def with_loss(self, loss: LossTerm) -> "Objective":
        return Objective(tuple(loss if isinstance(term, LossTerm) else term for term in self.terms))

    def given(self, dispersion: Real | None) -> "Objective":
        """With a fit's `dispersion` in place of `"estimate"`."""
        return self if dispersion is None else self.with_loss(self.loss.given(dispersion))

    def relative_to(self, size: Size) -> "Objective":
        """For data of this `size`."""
        return Objective(tuple(t.relative_to(size) if isinstance(t, PenaltyTerm) else t for t in self.terms))

    def without_penalties(self, on: Collection[str | None] = (*NAMES, None)) -> "Objective":
        """Nor constraints, apart from a simplex."""
        kinds = PenaltyTerm | ConstraintTerm
        return Objective(tuple(t for t in self.terms if not (isinstance(t, kinds) and t.on in on)))

    def with_strengths(self, factor: Real | Flag, chosen: Callable[[PenaltyTerm], bool]) -> "Objective":
        """With the `chosen` penalties multiplied by `factor`."""
        return Objective(
            tuple(t.scaled(factor) if isinstance(t, PenaltyTerm) and chosen(t) else t for t in self.terms)
        )

    def named(self, names: Names) -> "Objective":
        return Objective(tuple(term.named(names) for term in self.terms))

    def in_order(self, names: Names) -> "Objective":
        return self.but(terms=tuple(term.in_order(names) for term in self.terms))

    def fitted_to(self, shapes: Shapes) -> "Objective":
        return self.but(terms=tuple(term.fitted_to(shapes) for term in self.terms))

    def valid(self) -> Flag:
        valid: Flag = np.True_
        for term in self.terms:
            valid &= term.valid()
        return valid


def as_objective(given: object) -> Objective:
    if isinstance(given, Term):
        return Objective((given,))
    if not isinstance(given, Objective):
        raise ValueError(
            f"objective must be built from terms, like jnmf.kl() + jnmf.l1(0.1, on='W'), not {given!r}."
        )
    return given


class Evaluation(NamedTuple):
    """An objective's `value`, the `loss` within it, and the total `weight` of the entries."""

    value: Array
    loss: Array
    weight: Array


@program
def _evaluate(objective: Objective, X: Stored, W: Array, H: Array) -> Evaluation:
    value = loss = weight = jnp.zeros((), W.dtype)
    if any(isinstance(term, LossTerm) for term in objective.terms):
        matrix = objective.loss.data(X)
        relative = objective.relative_to(objective.loss.size(matrix))
        objective = relative.given(objective.loss.best_dispersion(matrix, (W.T, H)))
        entries, size = objective.loss.entries, objective.loss.size(matrix)
        loss = matrix.reduce(W.T, H, entries)[0].sum()
        loss = matrix.recounted(W.T, H, entries, loss, matrix.is_rough(entries, loss, size.mass.sum()))
        weight, shrinkage = matrix.row_weights().sum(), objective.loss.shrinkage(matrix, size)
        value = loss + objective.loss.normaliser(matrix)
        value += 0 if shrinkage is None else shrinkage.at((W.T, H), loss[None])[0]
    elif any(term.is_relative for term in objective.penalties):
        raise ValueError(
            "min_volume takes its strength from the loss on X. Add a loss, such as jnmf.frobenius()."
        )
    return Evaluation(sum((term.total((W.T, H)) for term in objective.penalties), value), loss, weight)
