"""Weights on whole rows and columns, applied to a matrix's sums so that nothing is stored for its entries."""

from dataclasses import replace
from typing import Self

import numpy as np
from jax import Array

from ..numerics import Factor, PerRow
from .matrix import Matrix, Sum
from .tiles import Rows


class Reweighted(Matrix):
    """`inner`, with its weights multiplied by positive ones for its `rows` and its `columns`."""

    inner: Matrix
    rows: PerRow
    columns: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def dtype(self) -> np.dtype:
        return self.inner.dtype

    @property
    def weighted(self) -> bool:
        return True

    @property
    def skips_zeros(self) -> bool:
        return self.inner.skips_zeros

    @property
    def T(self) -> Self:
        return type(self)(self.inner.T, self.columns, self.rows)

    def unweighted(self) -> Matrix:
        return self.inner.unweighted()

    def observed(self) -> Matrix:
        return self.inner.observed()

    def shifted(self, offset: PerRow | None) -> Self:
        return replace(self, inner=self.inner.shifted(offset))

    def reduce(self, F: Factor, G: Factor, *sums: Sum) -> tuple[Array, ...]:
        weighted = (s._replace(onto=self.columns[None] * (1 if s.onto is None else s.onto)) for s in sums)
        totals = (self.rows[None] * total for total in self.inner.reduce(F, G, *weighted))
        return tuple(total[0] if s.onto is None else total for total, s in zip(totals, sums, strict=True))

    def project(self, G: Factor) -> Factor:
        return self.rows[None] * self.inner.project(G * self.columns[None])

    def project_weights(self, G: Factor) -> Factor:
        return self.rows[None] * self.inner.project_weights(G * self.columns[None])

    def cut(self, rows: Rows) -> Self:
        return replace(self, inner=self.inner.cut(rows), rows=rows.of(self.rows))

    def tile_rows(self, rank: int, count: int) -> int:
        return self.inner.tile_rows(rank, count)
