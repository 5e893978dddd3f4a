"""Holding the predictions for missing cells within reason.

Nothing in a masked loss `L` bounds a coefficient whose component rests on cells that its row lacks. So the
objective also draws those cells towards a baseline `B`, a level for each row times one for each column:

    L + λ M,    M = ½ Σ over the missing cells of ω (WH − B)²,    λ = strength · L / (L + q L₀)

`L₀` is the baseline's own loss, and `q` falls from one to zero as the fit's parameters come to match the
observed cells in number. λ vanishes where data is really fitted exactly, but not where it is overfitted.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data import Matrix, Rows, Sum, across
from ..numerics import Factor, PerRow, divide, dot, mean_of_positive, root
from .sizes import Size

# A missing cell never outweighs an observed one, and all of them never outweigh this many for each parameter.
CELLS_PER_PARAMETER = 2
# The baseline's loss counts as at least this share of the data's mass, below which `M` is mostly rounding.
CLOSEST = 1e-4
# No column's entries count as smaller than this share of the mean column's.
SMALLEST = 1e-3


class NewRows(NamedTuple):
    """For rows that each stand alone: the components, and a typical row's coefficients if known."""

    H: Factor
    typical: Float[Array, " rank"] | None

    def columns(self) -> tuple[PerRow, PerRow]:
        """Each column's level in a typical row, and the size of its entries where they are not small."""
        sums = self.H.sum(axis=1, keepdims=True)
        amounts = (sums > 0) if self.typical is None else self.typical[:, None] * sums
        shapes = divide(self.H, sums)
        level = (amounts * shapes).sum(axis=0)
        return level, amounts.sum() * divide((amounts * shapes**2).sum(axis=0), level)


class Lines(NamedTuple):
    """For the rows or the columns: their factors of the baseline `B`, and of the weights `ω`."""

    level: PerRow
    weight: PerRow


class Slopes(NamedTuple):
    """The derivatives of `L + λ M` by `L` and by `M`, which weigh the two in a step."""

    observed: Float[Array, " #rows"]
    missing: Float[Array, " #rows"]


def _levels(observed: Matrix, others: Array) -> PerRow:
    """Each row's sum over that of the columns' levels, with one more average cell to steady a short row."""
    sums, cells = jnp.maximum(observed.row_sums(lambda x: x), 0), observed.row_weights()
    return divide(
        sums + divide(sums, cells), observed.project_weights(others[None])[0] + mean_of_positive(others)
    )


class Shrinkage(NamedTuple):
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
    def of(
        cls,
        X: Matrix,
        size: Size,
        entries: Sum,
        stiffness: Callable[[PerRow], PerRow] | None,
        new_rows: NewRows | None,
    ) -> "Shrinkage":
        """For a loss with these `entries` and, unless it is squared, this `stiffness`."""
        observed = X.observed()
        cells, column_weights = observed.row_weights(), jnp.ones(X.shape[1], X.dtype)
        if new_rows is None:
            counts = observed.T.row_weights()
            column_weights = divide(X.T.row_weights(), counts)
            means = divide(jnp.maximum(observed.T.row_sums(lambda x: x), 0), counts)
            sizes = divide(observed.T.row_sums(jnp.square), observed.T.row_sums(jnp.abs))
            level = _levels(observed.T, _levels(observed, means))
        else:
            level, sizes = new_rows.columns()
        rows, typical = _levels(observed, level), mean_of_positive(sizes)
        sizes = jnp.maximum(sizes, SMALLEST * typical)

        # ω is what the observed cells of that row and column weigh, times the loss's curvature there.
        importance = divide(sizes, typical)[None] ** 2
        row_weights = divide(
            X.project_weights(importance), observed.project_weights(importance * column_weights[None])
        )[0]
        columns = (column_weights > 0).sum(dtype=X.dtype)
        row_weights *= cells < columns
        if stiffness is not None:
            # In a sparse column, predictions lie between its mean and the size of its entries.
            between = jnp.maximum(root(sizes) * root(level), SMALLEST * typical)
            row_weights *= divide(stiffness(rows * typical), stiffness(typical))
            column_weights *= stiffness(between)
        own = X.reduce(rows[None], level[None], entries)[0] - size.least
        lines = Lines(rows, row_weights), Lines(level, column_weights)
        return cls(
            observed,
            lines,
            jnp.maximum(own, CLOSEST * size.mass),
            size.least + jnp.zeros_like(own),
            (cells, columns),
            new_rows is not None,
        )

    def _pooled(self, per_row: Array) -> Array:
        return per_row if self.by_row else per_row.sum(keepdims=True)

    def cells_of(self, side: int, G: Factor) -> "MissingCells":
        return MissingCells(
            self.observed.T if side else self.observed, G, self.lines[side], self.lines[1 - side]
        )

    def cut(self, rows: Rows) -> "Shrinkage":
        """For the `cells_of` some rows."""
        return self._replace(observed=self.observed.cut(rows), lines=(rows.of(self.lines[0]), self.lines[1]))

    def at(self, pair: tuple[Factor, Factor], losses: PerRow | None) -> tuple[Array, Slopes]:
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
        M = self._pooled(self.cells_of(0, H).values(W))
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
