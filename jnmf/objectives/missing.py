"""Holding the predictions for missing cells within reason.

Nothing in a masked loss `L` bounds a coefficient whose component rests on cells that its row lacks. So the
objective also draws those cells towards a baseline `B`, a level for each row times one for each column:

    L + λ M,    M = ½ Σ over the missing cells of ω (WH − B)²,    λ = strength · L / (L + q L₀)

`L₀` is the baseline's own loss, and `q` falls from one to zero as the fit's parameters come to match the
observed cells in number. λ vanishes where data is really fitted exactly, but not where it is overfitted.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from ..data import Matrix, Rows, Sum, across
from ..numerics import Factor, PerRow, divide, dot, root
from .row_losses import Partial, Size, Squares

if TYPE_CHECKING:
    from .terms import Loss, Pair

# A missing cell never outweighs an observed one, and all of them never outweigh this many for each parameter.
CELLS_PER_PARAMETER = 2
# The baseline's loss counts as at least this share of the data's mass, below which `M` is mostly rounding.
CLOSEST = 1e-4
# No column's entries count as smaller than this share of the mean column's.
SMALLEST = 1e-3


class Profile(NamedTuple):
    """Each column's `level` in a typical row, and the `size` of its entries where they are not small."""

    level: Array
    size: Array

    @classmethod
    def of_components(cls, H: Factor, typical: Array | None) -> "Profile":
        """For rows whose coefficients are `typical`, or else hold equal shares of all the components."""
        sums = H.sum(axis=1, keepdims=True)
        amounts, shapes = (sums > 0) if typical is None else typical[:, None] * sums, divide(H, sums)
        level = (amounts * shapes).sum(axis=0)
        return cls(level, amounts.sum() * divide((amounts * shapes**2).sum(axis=0), level))


class Lines(NamedTuple):
    """For the rows or the columns: their factors of the baseline `B`, and of the weights `ω`."""

    level: PerRow
    weight: PerRow


class Slopes(NamedTuple):
    """The derivatives of `L + λ M` by `L` and by `M`, which weigh the two in a step."""

    observed: Any
    missing: Any


def _levels(observed: Matrix, others: Array) -> PerRow:
    """Each row's sum over that of the columns' levels, with one more average cell to steady a short row."""
    sums, cells = jnp.maximum(observed.row_sums(lambda x: x), 0), observed.row_weights()
    return divide(sums + divide(sums, cells), observed.project_weights(others[None])[0] + others.mean())


@dataclass(frozen=True)
class Shrinkage:
    """The term `λ M`. `observed` has weight one in the cells that are.

    For new rows, `by_row`, each has its own λ, and the columns' part of the baseline is given.
    """

    observed: Matrix
    lines: tuple[Lines, Lines]
    baseline_loss: PerRow
    least_loss: PerRow
    cells: tuple[PerRow, Array]
    by_row: bool

    @classmethod
    def of(cls, loss: "Loss", X: Matrix, size: Size, profile: Profile | None) -> "Shrinkage":
        observed, by_row = X.observed(), profile is not None
        cells, column_weights = observed.row_weights(), jnp.ones(X.shape[1], X.dtype)
        if profile is None:
            counts = observed.T.row_weights()
            column_weights = divide(X.T.row_weights(), counts)
            means = divide(jnp.maximum(observed.T.row_sums(lambda x: x), 0), counts)
            sizes = divide(observed.T.row_sums(jnp.square), observed.T.row_sums(jnp.abs))
            profile = Profile(_levels(observed.T, _levels(observed, means)), sizes)
        rows, typical = _levels(observed, profile.level), profile.size.mean()
        sizes = jnp.maximum(profile.size, SMALLEST * typical)

        # ω is what the observed cells of that row and column weigh, times the loss's curvature there.
        importance = divide(sizes, typical)[None] ** 2
        row_weights = divide(
            X.project_weights(importance), observed.project_weights(importance * column_weights[None])
        )[0]
        columns = (column_weights > 0).sum(dtype=X.dtype)
        row_weights *= cells < columns
        if not loss.squared:
            # In a sparse column, predictions lie between its mean and the size of its entries.
            between = jnp.maximum(root(sizes) * root(profile.level), SMALLEST * typical)
            row_weights *= divide(loss.stiffness(rows * typical), loss.stiffness(typical[None]))
            column_weights *= loss.stiffness(between)
        own = X.reduce(rows[None], profile.level[None], loss.entries)[0] - size.least
        lines = Lines(rows, row_weights), Lines(profile.level, column_weights)
        return cls(
            observed,
            lines,
            jnp.maximum(own, CLOSEST * size.mass),
            size.least + jnp.zeros_like(own),
            (cells, columns),
            by_row,
        )

    def _pooled(self, per_row: Array) -> Array:
        return per_row if self.by_row else per_row.sum(keepdims=True)

    def given(self, side: int, loss: Partial, slopes: Slopes) -> "Shrunk":
        """Added to a loss that is a function of one factor."""
        observed = self.observed.T if side else self.observed
        cells = MissingCells(observed, loss.G, self.lines[side], self.lines[1 - side])
        return Shrunk(loss.loss, loss.X, loss.G, loss.size, loss, cells, slopes)

    def at(self, pair: "Pair", losses: PerRow | None) -> tuple[Array, Slopes]:
        """`λ M` and the slopes, from each row's loss; or without those, for a fit that explains nothing."""
        (W, H), (cells, columns) = pair, self.cells
        live = H.any(axis=1) if self.by_row else H.any(axis=1) & W.any(axis=1)
        rank, rows = live.sum(dtype=H.dtype), self._pooled((cells > 0).astype(H.dtype))
        known = self._pooled(cells)
        rank = rank if self.by_row else jnp.minimum(rank, jnp.minimum(rows, columns))
        parameters = rank if self.by_row else rank * (rows + columns - rank)
        strength = jnp.minimum(divide(CELLS_PER_PARAMETER * parameters, rows * columns - known), 1)
        if losses is None:
            return jnp.zeros((), H.dtype), Slopes(jnp.ones_like(strength), strength)
        L = jnp.maximum(self._pooled(losses) - self._pooled(self.least_loss), 0)
        M = self._pooled(MissingCells(self.observed, H, *self.lines).values(W))
        reference = jnp.maximum(1 - divide(parameters, known), 0) ** 4 * self._pooled(self.baseline_loss)
        share = divide(L, L + reference, 1)
        slopes = Slopes(1 + strength * (1 - share) * divide(M, L + reference), strength * share)
        return (slopes.missing * M).sum(), slopes


class MissingCells(NamedTuple):
    """`M` as a function of one factor. Its sums are over all the cells, less the `observed` ones."""

    observed: Matrix
    G: Factor
    own: Lines
    other: Lines

    def _less_baseline(self, F: Factor) -> tuple[Factor, Factor]:
        return jnp.concatenate([F, self.own.level[None]]), jnp.concatenate([self.G, -self.other.level[None]])

    def project(self, F: Factor, G: Factor, onto: Factor) -> Factor:
        onto = onto * self.other.weight[None]
        (seen,) = self.observed.reduce(F, G, Sum(lambda x, y: y, onto, 1))
        return self.own.weight[None] * (dot("kl,ln->kn", dot("km,lm->kl", onto, G), F) - seen)

    def project_weights(self, onto: Factor) -> Factor:
        onto = onto * self.other.weight[None]
        return self.own.weight[None] * (onto.sum(axis=1, keepdims=True) - self.observed.project_weights(onto))

    def curvature(self) -> Factor:
        return jnp.maximum(self.project_weights(self.G**2), 0)

    def squares(self, F: Factor, G: Factor) -> PerRow:
        G = G * root(self.other.weight)[None]
        (seen,) = self.observed.reduce(F, G, Sum(lambda x, y: y * y, None, 2))
        return self.own.weight * jnp.maximum(
            across(F * dot("kl,ln->kn", self.observed.T.gram(G), F)) - seen, 0
        )

    def values(self, F: Factor) -> PerRow:
        return self.squares(*self._less_baseline(F)) / 2

    def gradient_onto(self, F: Factor, basis: Factor) -> Factor:
        return self.project(*self._less_baseline(F), basis)

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        pull = self.own.level[None] * self.project_weights(self.G * self.other.level[None])
        return jnp.maximum(self.project(F, self.G, self.G), 0), jnp.maximum(pull, 0), self.curvature()


@dataclass(frozen=True)
class Shrunk(Partial):
    """The loss on the observed cells plus `M`, each times its slope. What lowers this lowers `L + λ M`."""

    observed: Partial
    missing: MissingCells
    slopes: Slopes

    def _mixed(self, observed: Array, missing: Array) -> Array:
        a, b = (slope.reshape((1,) * (missing.ndim - 1) + (-1,)) for slope in self.slopes)
        return a * observed + b * missing

    def before_cuts(self) -> Self:
        return replace(self, observed=self.observed.before_cuts())

    def cut(self, rows: Rows) -> Self:
        observed = self.observed.cut(rows)
        missing = self.missing._replace(
            observed=self.missing.observed.cut(rows), own=rows.of(self.missing.own)
        )
        return replace(
            self,
            X=observed.X,
            size=observed.size,
            observed=observed,
            missing=missing,
            slopes=rows.of(self.slopes),
        )

    def values(self, F: Factor) -> PerRow:
        return self._mixed(self.observed.values(F), self.missing.values(F))

    def gradient(self, F: Factor) -> Factor:
        return self.gradient_onto(F, self.G)

    def gradient_onto(self, F: Factor, basis: Factor) -> Factor:
        return self._mixed(self.observed.gradient_onto(F, basis), self.missing.gradient_onto(F, basis))

    def curvature(self, F: Factor) -> Factor:
        return self._mixed(self.observed.curvature(F), self.missing.curvature())

    def curvature_onto(self, F: Factor, onto: Factor) -> Factor:
        return self._mixed(self.observed.curvature_onto(F, onto), self.missing.project_weights(onto))

    def survey(self, F: Factor) -> tuple[PerRow, Factor, Factor]:
        """Its values are those of the observed cells alone, which is what a residual is held against."""
        values, gradient, curvature = self.observed.survey(F)
        gradient = self._mixed(gradient, self.missing.gradient_onto(F, self.G))
        return values, gradient, self._mixed(curvature, self.missing.curvature())

    def split(self, F: Factor) -> tuple[Factor, Factor, Factor]:
        missing = self.missing.split(F)
        push, pull, curvature = map(self._mixed, self.observed.split(F), missing)
        # Under a divergence a quadratic term would make the update overshoot, unless it damps both parts.
        damping = 0 if self.loss.squared else self._mixed(jnp.zeros_like(F), missing[0])
        return push + damping, pull + damping, curvature

    def excess(self, F: Factor, change: Factor, gradient: Factor) -> tuple[PerRow, PerRow]:
        excess, size = self.observed.excess(F, change, self.observed.gradient(F))
        bent = self.missing.squares(change, self.G) / 2
        return self._mixed(excess, bent), self._mixed(size, bent)

    @property
    def gram(self) -> Array:
        assert isinstance(self.observed, Squares)
        return self.observed.gram

    def along(self, change: Factor) -> PerRow:
        assert isinstance(self.observed, Squares)
        return self._mixed(self.observed.along(change), self.missing.squares(change, self.G))
