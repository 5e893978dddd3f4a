"""Dense `X`."""

from dataclasses import replace
from typing import Self

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Float

from ..numerics import Factor, PerRow, dot, indicator
from .matrix import Matrix, Sum, Tile, reduce_tiles
from .tiles import Rows, window


class Dense(Matrix):
    """`values` keeps one row per sample. Transposing only sets `flipped`, and a cut `first` and `length`."""

    values: Float[Array, "samples features"]
    weights: Float[Array, "samples #features"] | None = None
    offset: Float[Array, "samples 1"] | None = None
    units: Float[Array, "#samples #features"] | None = None
    flipped: bool = eqx.field(static=True, default=False)
    first: Array | None = None
    length: int | None = eqx.field(static=True, default=None)

    @property
    def shape(self) -> tuple[int, int]:
        n, m = self.length or len(self.values), self.values.shape[1]
        return (m, n) if self.flipped else (n, m)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def weighted(self) -> bool:
        return self.weights is not None

    @property
    def T(self) -> Self:
        return replace(self, flipped=not self.flipped)

    def unweighted(self) -> Self:
        return replace(self, weights=None, offset=None)

    def observed(self) -> Self:
        return replace(self, weights=None if self.weights is None else indicator(self.weights), offset=None)

    def shifted(self, offset: PerRow | None) -> Self:
        assert offset is None or not self.flipped
        return replace(self, offset=None if offset is None else offset[:, None])

    def cut(self, rows: Rows) -> Self:
        assert self.first is None and not self.flipped
        return replace(self, first=rows.start, length=rows.size)

    def reduce(self, F: Factor, G: Factor, *sums: Sum) -> tuple[Array, ...]:
        def rows(start: Array, size: int) -> Tile:
            start = start if self.first is None else start + self.first
            parts = (self.values, self.weights, self.offset, self.units)
            return Tile(*(a if a is None or len(a) == 1 else window(a, start, size, 0) for a in parts))  # type: ignore[arg-type]

        return reduce_tiles(rows, F, G, sums, self.flipped)

    def project(self, G: Factor) -> Factor:
        return super().project(G) if self.weighted else self._times(G, self.values)

    def project_weights(self, G: Factor) -> Factor:
        return super().project_weights(G) if self.weights is None else self._times(G, self.weights)

    def _times(self, G: Factor, matrix: Array) -> Factor:
        if self.first is not None:
            matrix = window(matrix, self.first, self.shape[0], 0)
        return dot("kn,nm->km" if self.flipped else "km,nm->kn", G, matrix)
