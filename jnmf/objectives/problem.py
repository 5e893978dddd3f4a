"""An objective applied to data, and its two halves: one factor free, the other fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..data import Matrix, Reweighted, Rows, Stored, across, in_tiles
from ..numerics import Factor, Tree, divide, dot, epsilon, root, tiny
from .feasible import Feasible, Fixed
from .missing import Profile, Shrinkage, Slopes
from .row_losses import Partial, Size
from .scale import Order, Pin
from .terms import H_SIDE, W_SIDE, Loss, Model, Objective, Pair, Penalty, acting

SIDES = (W_SIDE, H_SIDE)

# Sums of many rounded terms are trusted to this many rounding errors of their size.
ROUNDING = 4


def simplex_axes(objective: Objective) -> tuple[int | None, int | None]:
    """The axis along which each factor must be projected. On `H` alone, the pin does the job."""
    sides = objective.simplex_sides
    return (0 if W_SIDE in sides else None), (1 if len(sides) == 2 else None)


@dataclass(frozen=True)
class Problem:
    X: Matrix
    loss: Loss
    penalties: tuple[Penalty, ...]
    sizes: tuple[Size, Size]
    feasible: tuple[Feasible, Feasible]
    pin: Pin | None
    # The data's mass without what a few dominant rows or columns add, by which small errors are judged.
    ordinary_mass: Array
    shrinkage: Shrinkage | None = None
    slopes: Slopes | None = None

    @classmethod
    def of(
        cls,
        X: Stored,
        objective: Objective,
        fixed: tuple[Fixed | None, Fixed | None],
        order: Order,
        profile: Profile | None = None,
        caps: Sequence[Array] | None = None,
    ) -> "Problem":
        """New rows, which stand alone, come with the `profile` of a typical one.

        `caps` are further weights for the rows and for the columns.
        """
        loss, axes = objective.loss, simplex_axes(objective)
        matrix = loss.data(X) if caps is None else Reweighted(loss.data(X), *caps)
        feasible = Feasible(fixed[0], axes[0]), Feasible(fixed[1], axes[1])
        pin = None if order is None else Pin.of(order, fixed, objective.penalties)
        sizes = loss.size(matrix), loss.size(matrix.T)
        ordinary = jnp.minimum(*(size.capped().sum() for size in sizes))
        return cls(
            matrix,
            loss,
            objective.penalties,
            sizes,
            feasible,
            pin,
            ordinary,
            loss.shrinkage(matrix, sizes[W_SIDE], profile),
        )

    def near(self, pair: Pair) -> "Problem":
        """With the observed and the missing cells weighed as they are at `pair`."""
        if self.shrinkage is None:
            return self
        return replace(self, slopes=self.shrinkage.at(pair, self.X.reduce(*pair, self.loss.entries)[0])[1])

    def half(self, side: int, pair: Pair) -> "Half":
        X, G = (self.X if side == W_SIDE else self.X.T), pair[1 - side]
        loss = self.loss.given(X, G, self.sizes[side])
        if self.shrinkage is not None:
            loss = self.shrinkage.given(side, loss, self.slopes or self.shrinkage.at(pair, None)[1])
        return Half(self, side, G, loss)

    def feature_scales(self, H: Factor) -> Array:
        """How much an error in each feature counts: the root of the loss's curvature, up to a factor."""
        scales = jnp.ones_like(H[0])
        if not self.loss.squared:
            typical = divide(H, H.sum(axis=1, keepdims=True)).mean(axis=0)
            scales = self.loss.stiffness(typical + typical.mean())
        if self.X.weighted:
            weights = self.X.T.row_weights()
            scales *= jnp.where(weights > 0, weights, weights.mean())
        return root(jnp.where(scales > 0, divide(scales, scales.max()), 1))[None]

    def pinned(self, pair: Pair) -> Pair:
        return pair if self.pin is None else self.pin.apply(pair)

    def settle(self, pair: Pair, before: Pair) -> Pair:
        """Pin a new pair. A row of `H` that died gets its last direction back, and a chance."""
        if self.pin is None:
            return pair
        W, H = self.pin.apply(pair)
        # Under a penalty on H, the direction would bring its penalty back with it.
        penalised = acting(term for term in self.penalties if H_SIDE in term.sides and self.pin.order == 2)
        return W, jnp.where((self.pin.lengths(pair[H_SIDE]) > 0) | penalised, H, before[H_SIDE])

    def penalty(self, pair: Pair) -> Array:
        return sum((term.value(pair) for term in self.penalties), jnp.zeros((), pair[0].dtype))

    def noise(self, value: Array) -> Array:
        """Differences in a value from `measure` below this mean nothing."""
        share, mass = ROUNDING * epsilon(value), self.sizes[W_SIDE].mass.sum()
        if self.loss.squared and not self.X.skips_zeros:  # each residual is rounded, and not its terms
            mass = root(self.ordinary_mass) * root(jnp.abs(value)) + share * mass
        if self.slopes is not None:
            mass += (self.slopes.missing * self.sizes[W_SIDE].mass).sum()
        return share * (mass + jnp.abs(value))

    def value(self, pair: Pair, loss: Array) -> Array:
        """The objective, from its loss. For new rows, that is needed row by row."""
        missing = 0 if self.shrinkage is None else self.shrinkage.at(pair, jnp.atleast_1d(loss))[0]
        return loss.sum() + missing + self.penalty(pair)

    def total_loss(self, pair: Pair) -> Array:
        return self.X.total(*pair, self.loss.entries)

    def measure(self, pair: Pair) -> tuple[Array, Array, Array, Array]:
        """The objective and its loss, to within `noise`, the stationarity residual, and the misfit."""
        near = self.near(pair)
        (values, of_W), (_, of_H) = (near.half(side, pair).survey(pair[side]) for side in SIDES)
        from_products = self.loss.squared and not (self.X.weighted or self.X.skips_zeros)
        loss, residual = self.total_loss(pair) if from_products else values.sum(), of_W.sum() + of_H.sum()
        size = self.sizes[W_SIDE].total()
        kkt = jnp.where(residual == 0, 0, jnp.sqrt(residual / size.misfit(loss)))
        return self.value(pair, loss), loss, kkt, size._replace(mass=self.ordinary_mass).misfit(loss) / 2


@dataclass(frozen=True)
class Half:
    """The objective as a function of one factor `F`. This is all that a solver sees."""

    problem: Problem
    side: int
    G: Factor
    loss: Partial

    @property
    def feasible(self) -> Feasible:
        return self.problem.feasible[self.side]

    @property
    def _pin(self) -> Pin | None:
        """The pin, if moving `F` rescales both factors and so touches every penalty."""
        return self.problem.pin if self.side == H_SIDE and self.problem.penalties else None

    def _terms(self, side: int) -> list[Penalty]:
        return [term for term in self.problem.penalties if side in term.sides]

    @property
    def majorised(self) -> bool:
        """Whether `model` lies above the penalty everywhere."""
        if self._pin is None:
            return all(term.majorises for term in self._terms(self.side))
        ridges = all(term.majorises for term in self._terms(W_SIDE))
        return ridges and self._pin.order == 2 and not self._terms(H_SIDE)

    @property
    def curved(self) -> Any:
        """Whether the penalty is more than linear in `F`."""
        curved = acting(term for term in self._terms(self.side) if not term.linear)
        return (
            curved if self._pin is None else curved | (self._pin.components & acting(self.problem.penalties))
        ).any()

    @property
    def separable(self) -> bool:
        """Whether each row's problem stands alone."""
        terms = all(term.separable for term in self._terms(self.side))
        return terms and self.majorised and self.feasible.axis != 1

    def pooled(self, per_row: Array) -> Array:
        """As one line: a number for each row if they stand alone, and otherwise their sum."""
        return per_row[None] if self.separable else per_row.sum(keepdims=True)[None]

    def by_rows(self, fn: Callable[["Half", Tree], Tree], tree: Tree) -> Tree:
        """`fn(self, tree)`. Where the samples stand alone and are many, it gets them a tile at a time."""
        X, (rank, features) = self.loss.X, self.G.shape
        # Each tile passes over all of `G`, so it must not be much smaller than that.
        count, size = X.shape[0], max(X.tile_rows(rank), features // 4)
        alone = (
            self.side == W_SIDE and self.separable and not any(t.tied_to_rows for t in self._terms(W_SIDE))
        )
        if size >= count or not alone:
            return fn(self, tree)
        loss = self.loss.before_cuts()

        def tile(rows: Rows, tree: Tree) -> Tree:
            problem = replace(self.problem, feasible=(rows.of(self.feasible), self.problem.feasible[H_SIDE]))
            return fn(Half(problem, W_SIDE, self.G, loss.cut(rows)), tree)

        return in_tiles(tile, tree, count, size)

    def pair(self, F: Factor) -> Pair:
        return (F, self.G) if self.side == W_SIDE else (self.G, F)

    def penalty(self, F: Factor) -> Array:
        if self._pin is not None:
            return self.problem.penalty(self._pin.apply(self.pair(F)))
        values = (term.value(self.pair(F)) for term in self._terms(self.side))
        return sum(values, jnp.zeros((), F.dtype))

    def _model(self, pair: Pair, side: int) -> Model:
        total = Model()
        for term in self._terms(side):
            total = total.plus(term.model(pair, side))
        return total

    def model(self, F: Factor) -> Model:
        if self._pin is None:
            return self._model(self.pair(F), self.side)
        W, H = pair = self._pin.apply(self.pair(F))
        own, normal = self._model(pair, H_SIDE), self._pin.normal(H)
        # Lengthening a row of H grows its column of W, which costs a ridge, and dilutes the row.
        ridge = (self._model(pair, W_SIDE).gradient * W).sum(axis=1, keepdims=True)
        relief = (own.gradient * H).sum(axis=1, keepdims=True)
        gradient = own.gradient + (ridge - relief) * normal
        pull = own.pull + (jnp.maximum(-ridge, 0) + jnp.maximum(relief, 0)) * normal
        curved = self._pin.components & (self._pin.order == 2)
        diagonal = own.diagonal + jnp.where(curved, jnp.maximum(ridge, 0), 0)
        shrink = divide(1, self._pin.lengths(F), 1)
        gram = None if own.gram is None else own.gram * shrink * shrink.T
        return Model(gradient * shrink, pull * shrink, diagonal * shrink**2, gram)

    def gradient(self, F: Factor) -> Factor:
        return self.loss.gradient(F) + self.model(F).gradient

    def survey(self, F: Factor) -> tuple[Array, Array]:
        """Each row's loss, and its squared residual: the length of a diagonal Newton step."""
        if self.problem.penalties and self.loss.X.weighted:  # a mean over all the rows then counts
            return self._survey(F)
        blank = jnp.zeros_like(F[0])
        return self.by_rows(lambda half, tree: (tree[0], *half._survey(tree[0])), (F, blank, blank))[1:]

    def _survey(self, F: Factor) -> tuple[Array, Array]:
        values, gradient, curvature = self.loss.survey(F)
        if self.problem.penalties:  # they alone move an entry that the loss does not see
            curvature = jnp.where(curvature > 0, curvature, curvature.mean(axis=1, keepdims=True))
        curvature = positive(curvature)
        step = self.feasible.step(F, gradient + self.model(F).gradient, curvature)
        return values, across(curvature * step * step)

    def gain(self, F: Factor, gradient: Factor, curvature: Factor) -> Array:
        """Twice what each row would gain by a diagonal Newton step."""
        curvature = positive(curvature)
        step = self.feasible.step(F, gradient, curvature)
        if self.feasible.axis is not None:  # the constraint's force would drown the rest
            return across(curvature * step * step)
        return across(step * (2 * gradient - curvature * step))


def positive(curvature: Array) -> Array:
    """An entry that the loss does not see has next to no curvature, but must have some."""
    return jnp.where(curvature > 0, curvature, tiny(curvature) ** 0.5)


def bend(model: Model, change: Factor) -> Any:
    """Each row's second derivative of a penalty's model in the direction `change`."""
    coupled = 0 if model.gram is None else dot("kl,ln->kn", model.gram, change)
    return across(change * (model.diagonal * change + coupled))
