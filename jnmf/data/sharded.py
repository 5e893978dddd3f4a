"""Sharded `X`: each device works on its own rows, and sums over rows are added up across devices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from ..numerics import Factor, Gram, PerRow
from .dense import Dense
from .devices import Split
from .matrix import Matrix, Sum


class Sharded(Matrix):
    """Each leaf of `local` is the devices' own, one after the other. The other fields are put off
    until a product needs them."""

    local: Matrix
    split: Split = eqx.field(static=True)
    offset: PerRow | None = None
    flipped: bool = eqx.field(static=True, default=False)
    plain: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        shape = self.split.rows, self.local.shape[1]
        return shape[::-1] if self.flipped else shape

    @property
    def dtype(self) -> np.dtype:
        return self.local.dtype

    @property
    def weighted(self) -> bool:
        return self.local.weighted and not self.plain

    @property
    def skips_zeros(self) -> bool:
        return self.local.skips_zeros

    @property
    def T(self) -> Self:
        return replace(self, flipped=not self.flipped)

    def unweighted(self) -> Self:
        return replace(self, plain=True, offset=None)

    def observed(self) -> Self:
        return replace(self, local=self.local.observed(), offset=None)

    def shifted(self, offset: PerRow | None) -> Self:
        assert offset is None or not self.flipped
        return replace(self, offset=offset)

    def reduce(self, F: Factor, G: Factor, *sums: Sum) -> tuple[Array, ...]:
        # Padding must not count towards a sum over rows, so that is taken onto the real rows.
        hidden = [self.flipped and s.onto is None and not s.degree for s in sums]
        real = jnp.ones((1, self.split.rows), self.dtype)

        def local(X: Matrix, F: Factor, G: Factor, *ontos: Array) -> tuple[Array, ...]:
            return X.reduce(F, G, *(s._replace(onto=onto) for s, onto in zip(sums, ontos, strict=True)))

        ontos = (real if hide else s.onto for s, hide in zip(sums, hidden, strict=True))
        flat = [s.onto is None and not hide for s, hide in zip(sums, hidden, strict=True)]
        totals = self._map(local, F, (G, *ontos), flat, guard=True)
        return tuple(total[0] if hide else total for total, hide in zip(totals, hidden, strict=True))

    def project(self, G: Factor) -> Factor:
        return self._map(lambda X, _, G: (X.project(G),), None, (G,), [False])[0]

    def project_weights(self, G: Factor) -> Factor:
        if not self.weighted:
            return super().project_weights(G)
        return self._map(lambda X, _, G: (X.project_weights(G),), None, (G,), [False])[0]

    def map_rows(self, fn: Callable[[Array, Array], Array], per_row: Array, shared: Gram) -> Factor:
        def local(X: Matrix, lines: Array, shared: Array) -> tuple[Array]:
            return (X.map_rows(fn, lines.reshape(*per_row.shape[:-1], -1), shared),)

        return self._map(local, per_row.reshape(-1, per_row.shape[-1]), (shared,), [False])[0]

    def tile_rows(self, rank: int, count: int) -> int:
        return count  # a tile would lie on one device

    def _map(
        self,
        fn: Callable[..., tuple[Array, ...]],
        own: Factor | None,
        others: tuple[Array | None, ...],
        flat: list[bool],
        guard: bool = False,
    ) -> tuple[Array, ...]:
        """`fn(X, own, *others)` on each device, for `own` along the rows of this matrix and `others`
        along its columns. `flat` says which results are vectors."""
        split = self.split

        def local(
            X: Matrix, offset: PerRow | None, real: PerRow, by_sample: PyTree, by_feature: PyTree
        ) -> tuple[Array, ...]:
            X = (X.unweighted() if self.plain else X).shifted(offset)
            if guard and split.padding and isinstance(X, Dense) and not X.weighted:
                X = replace(X, weights=real[:, None])  # a loss may be infinite at the zeros of the padding
            if self.flipped:
                return lax.psum(fn(X.T, *by_feature, *by_sample), split.axes)
            return fn(X, *by_sample, *by_feature)

        by_sample, by_feature = (others, (own,)) if self.flipped else ((own,), others)
        rows = split.spec()
        results = tuple(P() if self.flipped else split.spec(int(not vector)) for vector in flat)
        totals = split.per_device(local, (rows, rows, rows, split.spec(1), P()), results)(
            self.local,
            None if self.offset is None else split.padded(self.offset, 0, 1),
            split.padded(jnp.ones(split.rows, self.dtype), 0),
            tuple(None if F is None else split.padded(F, 1) for F in by_sample),
            by_feature,
        )
        return tuple(map(split.trimmed, totals)) if not self.flipped else totals
