"""An objective applied to data. It is built once for a fit, and each program of the fit takes it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass
from jaxtyping import Float

from ..data import Matrix, Reweighted, Rows, Stored, light_program
from ..numerics import ROUNDING, Factor, Flag, PerRow, epsilon, root
from ..programs import array_module, fetch, is_tracing, possibly, program, split_arrays
from .allowed import feasible_for
from .divergences import Divergence
from .feasible import Feasible, Fixed
from .missing import NewRows, Shrinkage, Slopes
from .row_losses import RowLoss, ShrunkRowLoss, SplitRowLoss, SquaredRowLoss, column_scales
from .scale import Norm, Pin, balancing, nearest_scale
from .sides import H_SIDE, SIDES, W_SIDE, Pair
from .sizes import Size
from .subproblem import Subproblem
from .terms import LossTerm, Objective, SplitLoss, acting

# Data is uneven if capping its heavy rows, or its heavy columns, leaves less than this share of its mass.
EVEN = 0.5
# The share of its component's mean to which a lifted entry is raised.
LIFT = 0.1

FixedPair = tuple[Fixed | None, Fixed | None]


class Score(NamedTuple):
    """How good a pair is.

    `kkt` is its stationarity residual, and `misfit` what gains are held against. Differences in `value` below
    `noise` mean nothing. `live` counts the components that add to `W H`, and is one for empty data.
    """

    value: Array
    loss: Array
    kkt: Array
    misfit: Array
    noise: Array
    live: Array


class Parameters(NamedTuple):
    """What each check finds anew, and the steps from there hold fixed. A problem may have neither."""

    slopes: Slopes | None
    dispersion: Array | None


class Point(NamedTuple):
    """A pair with its score."""

    pair: Pair
    score: Score
    parameters: Parameters


@register_dataclass
@dataclass(frozen=True)
class Problem:
    """Each of its pairs has a part for the rows of `X`, or for `W`, and one for the columns, or for `H`."""

    objective: Objective
    feasible: tuple[Feasible, Feasible]
    pin: Pin | None
    X: Matrix
    sizes: tuple[Size, Size]
    weight_sums: tuple[PerRow, PerRow] | None
    # The data's mass without what a few dominant rows or columns add, by which small errors are judged.
    # New rows each stand alone, and have neither this nor the next.
    ordinary_mass: Array
    uneven: Flag
    shrinkage: Shrinkage | None
    slopes: Slopes | None = None

    @classmethod
    def of(
        cls,
        X: Stored,
        objective: Objective,
        fixed: FixedPair = (None, None),
        norm: Norm = None,
        new_rows: NewRows | None = None,
        caps: Sequence[PerRow] | None = None,
    ) -> "Problem":
        """`norm` is that of the pin, and `caps` are further weights for the rows and for the columns."""
        feasible = (
            feasible_for(objective, W_SIDE, fixed[W_SIDE]),
            feasible_for(objective, H_SIDE, fixed[H_SIDE]),
        )
        pin = None if norm is None else Pin.of(norm, fixed, objective)
        matrix, sizes, weight_sums, shrinkage = _observe(X, objective.loss, new_rows, caps)
        evenness: tuple[Any, Any] = _evenness(sizes) if new_rows is None else (None, None)
        objective = objective.relative_to(sizes[W_SIDE])
        return cls(objective, feasible, pin, matrix, sizes, weight_sums, *evenness, shrinkage)

    @property
    def loss(self) -> LossTerm:
        return self.objective.loss

    def for_W_alone(self) -> "Problem":
        """Without what bears only on `H` or on a whole fit, so that more problems share their programs."""
        objective, feasible = self.objective.without_penalties(on=["H"]), (self.feasible[W_SIDE], Feasible())
        unused: dict[str, Any] = dict.fromkeys(["pin", "ordinary_mass", "uneven"])
        return replace(self, objective=objective, feasible=feasible, **unused)

    def near(self, pair: Pair) -> "Problem":
        """With the parameters that suit `pair`."""
        return self.holding(self.parameters_at(pair))

    def parameters_at(self, pair: Pair) -> Parameters:
        dispersion = self.loss.best_dispersion(self.X, pair)
        if (near := self.holding(Parameters(None, dispersion))).shrinkage is None:
            return Parameters(None, dispersion)
        return Parameters(near.shrinkage.at(pair, near.loss_at(pair))[1], dispersion)

    def holding(self, parameters: Parameters) -> "Problem":
        if parameters.dispersion is None:
            return replace(self, slopes=parameters.slopes)
        objective = self.objective.given(parameters.dispersion)
        sizes, shrinkage = _sized(self.X, objective.loss, None)
        return replace(self, objective=objective, sizes=sizes, shrinkage=shrinkage, slopes=parameters.slopes)

    def loss_at(self, pair: Pair) -> PerRow:
        return self.X.reduce(*pair, self.loss.entries)[0]

    def slopes_at(self, pair: Pair) -> Slopes | None:
        """Its `slopes`, or before it has any, those of a fit that explains nothing."""
        return self.slopes or (self.shrinkage and self.shrinkage.at(pair, None)[1])

    def subproblem(self, side: int, pair: Pair) -> Subproblem:
        X, G, size = (self.X if side == W_SIDE else self.X.T), pair[1 - side], self.sizes[side]
        weights = self.weight_sums and self.weight_sums[1 - side]
        loss: RowLoss
        if self.loss.squared:
            loss = SquaredRowLoss.of(self.loss, X, G, size, weights)
        elif isinstance(self.loss, Divergence):
            loss = SplitRowLoss(self.loss, X, G, size, column_weights=weights)
        else:
            loss = RowLoss(self.loss, X, G, size, column_weights=weights)
        if self.shrinkage is not None and (slopes := self.slopes_at(pair)):
            cells = self.shrinkage.cells_of(side, G)
            loss = ShrunkRowLoss(self.loss, X, G, size, loss, cells, slopes, column_weights=weights)
        penalties = self.objective.penalties
        pin = self.pin if side == H_SIDE and penalties else None
        own = tuple(term for term in penalties if pin is not None or side in term.sides)
        return Subproblem(side, loss, self.feasible[side], pin, own)

    def by_rows[Tree](
        self, side: int, pair: Pair, fn: Callable[[Subproblem, Tree], Tree], tiled: bool = True
    ) -> Callable[[Tree], Tree]:
        """`fn` on a subproblem. Where the samples stand alone and are many, it gets them a tile at a time."""

        def tile(rows: Rows, tree: Tree) -> Tree:
            part = replace(
                self,
                feasible=(rows.of(self.feasible[W_SIDE]), self.feasible[H_SIDE]),
                X=self.X.cut(rows),
                sizes=(rows.of(size), self.sizes[H_SIDE]),
                shrinkage=self.shrinkage and self.shrinkage.cut(rows),
                slopes=rows.of(slopes),
            )
            return fn(part.subproblem(W_SIDE, pair), tree)

        alone = self.objective.separates_samples and not any(
            term.tied_to_rows for term in (*self.objective.penalties, *self.objective.constraints)
        )
        if tiled and side == W_SIDE and alone and (in_parts := self.X.in_tiles_of_rows(tile, len(pair[1]))):
            # These depend on all the rows.
            size = self.sizes[W_SIDE]._replace(curvature=self.sizes[W_SIDE].typical_curvature(self.X))
            slopes = self.slopes_at(pair)
            return in_parts
        return functools.partial(fn, self.subproblem(side, pair))

    def feature_scales(self, H: Factor) -> Float[Array, "1 features"]:
        return column_scales(self.loss, H, self.weight_sums and self.weight_sums[H_SIDE])

    def pinned(self, pair: Pair, before: Pair | None = None) -> Pair:
        """At the pinned scale. A row of `H` that died gets its direction from `before` back, and a chance."""
        if self.pin is None:
            return pair
        W, H = self.pin.apply(pair)
        # Under a penalty on H, the direction would bring its penalty back with it.
        penalised = acting(t for t in self.objective.penalties if H_SIDE in t.sides and self.pin.norm == 2)
        stays = (self.pin.lengths(pair[H_SIDE]) > 0) | penalised
        return W, H if before is None else jnp.where(stays, H, before[H_SIDE])

    def balanced(self, pair: Pair, before: Pair) -> tuple[Pair, Pair]:
        """Both rescaled alike, where it is the penalties on the two factors that set the scale."""
        penalties = self.objective.penalties
        on_both = {side for term in penalties for side in term.sides} == set(SIDES)
        if not on_both or self.objective.simplex_sides or not all(term.is_power for term in penalties):
            return pair, before
        scale = balancing(penalties, [feasible.fixed for feasible in self.feasible], pair)
        scale = scale if self.pin is None else jnp.where(self.pin.components, 1, scale)
        for term in self.objective.constraints:
            scale = jnp.where(term.allows_rescaling(), scale, 1)
        return (pair[0] * scale, pair[1] / scale), (before[0] * scale, before[1] / scale)

    @property
    def fears_zeros(self) -> bool:
        """Whether a prediction of zero would stall the fit, as its curvature would set every step."""
        return self.loss.barrier and any(feasible.shares_steps for feasible in self.feasible)

    def lifted(self, side: int, F: Factor) -> Factor:
        """Without zeros, so that a projection leaves each count with some prediction if it can."""
        return jnp.maximum(F, LIFT * F.mean(axis=1, keepdims=True) * (self.sizes[side].mass[None] > 0))

    def entered(self, pair: Pair) -> Pair:
        """A start that is allowed, and at the pinned scale."""
        if any(term.may_set_scale for term in self.objective.constraints):
            scale = nearest_scale(self.feasible, pair)
            pair = pair[W_SIDE] * scale, pair[H_SIDE] / scale
        W, H = (self.feasible[side].enter(pair[side]) for side in SIDES)
        if self.fears_zeros:
            moved = jnp.stack(
                [
                    (jnp.abs(a - F) > ROUNDING * epsilon(F) * F.max()).any()
                    for a, F in zip((W, H), pair, strict=True)
                ]
            )
            W, H = (
                jnp.where(moved.any(), self.feasible[s].enter(self.lifted(s, pair[s])), F)
                for s, F in enumerate((W, H))
            )
        if self.pin is not None and self.pin.norm == 1:  # a row of zeros is not on the simplex
            empty = self.pin.lengths(H) == 0
            W, H = jnp.where(empty, 0, W), jnp.where(empty, self.feasible[H_SIDE].enter(jnp.ones_like(H)), H)
        return self.pinned((W, H))

    def penalty(self, pair: Pair) -> Array:
        return sum((term.total(pair) for term in self.objective.penalties), jnp.zeros((), pair[0].dtype))

    def value(self, pair: Pair, loss: Array) -> Array:
        """The objective, from its loss. For new rows, that is needed row by row."""
        missing = 0 if self.shrinkage is None else self.shrinkage.at(pair, jnp.atleast_1d(loss))[0]
        return loss.sum() + self.loss.normaliser(self.X) + missing + self.penalty(pair)

    def measure(self, pair: Pair) -> Point:
        # On sparse data a recount is seldom needed, so it is not compiled before it is.
        numbers, parameters, rough = _measure(self, pair, is_tracing())
        if rough is not None and possibly(rough):
            numbers, parameters, _ = _measure(self, pair, True)
        return Point(pair, Score(*fetch(numbers)), parameters)


@program
def _observe(
    X: Stored, loss: LossTerm, new_rows: NewRows | None, caps: Sequence[PerRow] | None
) -> tuple[Matrix, tuple[Size, Size], tuple[PerRow, PerRow] | None, Shrinkage | None]:
    """The fields of a problem that depend on the data."""
    matrix = loss.data(X) if caps is None else Reweighted(loss.data(X), *caps)
    sizes, shrinkage = _sized(matrix, loss, new_rows)
    weight_sums = (matrix.row_weights(), matrix.T.row_weights()) if matrix.weighted else None
    return matrix, sizes, weight_sums, shrinkage


@program
def _sized(X: Matrix, loss: LossTerm, new_rows: NewRows | None) -> tuple[tuple[Size, Size], Shrinkage | None]:
    """Those that depend on the parameters of the loss too."""
    sizes = loss.size(X), loss.size(X.T)
    return sizes, loss.shrinkage(X, sizes[W_SIDE], new_rows)


@light_program
def _evenness(sizes: tuple[Size, Size]) -> tuple[Array, Flag]:
    ordinary = array_module().minimum(*(size.capped().sum() for size in sizes))
    return ordinary, ordinary < EVEN * sizes[W_SIDE].mass.sum()


@program
def _measure(problem: Problem, pair: Pair, recount: bool) -> tuple[Array, Parameters, Flag | None]:
    """A score, as one array, and the parameters. Without a `recount`, also whether its loss is rough."""
    parameters = problem.parameters_at(pair)
    arrays, skeleton = split_arrays((problem.holding(parameters), pair))
    problem, pair = skeleton.filled(lax.stop_gradient(arrays))
    X, squared, size = problem.X, problem.loss.squared, problem.sizes[W_SIDE].total()

    def survey(subproblem: Subproblem, tree: tuple[Factor, PerRow, PerRow]) -> tuple[Factor, PerRow, PerRow]:
        return tree[0], *subproblem.survey(tree[0])

    tiled = not (problem.objective.penalties and X.weighted)  # a mean over all the rows then counts
    blanks = [(F, jnp.zeros_like(F[0]), jnp.zeros_like(F[0])) for F in pair]
    (_, values, of_W), (_, _, of_H) = (problem.by_rows(s, pair, survey, tiled)(blanks[s]) for s in SIDES)
    entries, loss = problem.loss.entries, values.sum()
    if squared and not (X.weighted or X.skips_zeros):  # the loss from products cancels on a close fit
        loss = X.reduce(*pair, entries)[0].sum()
    rough = X.is_rough(entries, loss, size.mass)
    loss = X.recounted(*pair, entries, loss, rough if recount else None)
    value, residual = problem.value(pair, loss), of_W.sum() + of_H.sum()
    kkt = jnp.where(residual == 0, 0, jnp.sqrt(residual / size.misfit(loss)))
    misfit = size._replace(mass=problem.ordinary_mass).misfit(loss) / 2

    share, rounded = ROUNDING * epsilon(value), size.mass
    if isinstance(problem.loss, SplitLoss):  # where each residual is formed, it is rounded, and not its terms
        by_residual = root(problem.ordinary_mass) * root(jnp.abs(value)) + share * size.mass
        rounded = by_residual if rough is None else jnp.where(rough, by_residual, rounded)
    if problem.slopes is not None:
        rounded += (problem.slopes.missing * problem.sizes[W_SIDE].mass).sum()
    live = ((pair[W_SIDE].sum(axis=1) > 0) & (pair[H_SIDE].sum(axis=1) > 0)).sum(dtype=value.dtype)
    score = Score(
        value, loss, kkt, misfit, share * (rounded + jnp.abs(value)), jnp.where(size.mass > 0, live, 1)
    )
    return lax.stop_gradient(jnp.stack(score)), parameters, None if recount else rough
