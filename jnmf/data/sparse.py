"""Sparse `X`: stored entries are visited one by one, and the zeros between them in closed form."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ..numerics import Factor, PerRow, dot, indicator
from .layout import Chunks, Slots, take, take_slots
from .matrix import Matrix, Sum, Tile, evaluate, reduce_tiles
from .platform import on_cpu, tile_chunks, transposed
from .tiles import Rows, window

# In a smaller tile, fused products save less than they take to compile.
FUSED_SLOTS = 2**12


class Entries(NamedTuple):
    """Stored entries. `covered` is the background weight in each one's cell, which it replaces.

    Without weights, padding needs no mask: it holds zero, so it replaces a zero by a zero.
    """

    chunks: Chunks
    values: Slots
    weights: Slots | None = None
    covered: Slots | None = None


class Outer(NamedTuple):
    """The matrix `rowsᵀ columns`."""

    rows: Array
    columns: Array

    @property
    def T(self) -> "Outer":
        return Outer(self.columns, self.rows)

    def block(self, start: Array, size: int) -> Array:
        return dot("qn,qm->nm", window(self.rows, start, size, 1), self.columns)

    def at(self, rows: Array, columns: Array) -> Slots:
        lines = zip(self.rows, self.columns, strict=True)
        return sum(take(r, rows)[:, None] * take(c, columns) for r, c in lines)  # type: ignore[return-value]


class Sparse(Matrix):
    """`parts` lists the stored entries by row, and `turned` the same ones by column.

    Every other entry is zero, with the weight `background`; if that is `None`, it is missing. Transposing
    swaps the two lists and sets `flipped`. A cut keeps all the entries, and begins at their row `first`.
    """

    parts: tuple[Entries, ...]
    turned: tuple[Entries, ...]
    background: Outer | None
    size: tuple[int, int] = eqx.field(static=True)
    offset: Outer | None = None
    flipped: bool = eqx.field(static=True, default=False)
    first: Array | None = None
    units: Outer | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].values.dtype

    @property
    def weighted(self) -> bool:
        return self.parts[0].weights is not None

    @property
    def skips_zeros(self) -> bool:
        return self.background is not None

    @property
    def T(self) -> Self:
        background, offset, units = (o and o.T for o in (self.background, self.offset, self.units))
        assert self.first is None
        return type(self)(
            self.turned, self.parts, background, self.size[::-1], offset, not self.flipped, None, units
        )

    def unweighted(self) -> Self:
        parts, turned = ((Entries(*side[-1][:2]),) for side in (self.parts, self.turned))
        return replace(self, parts=parts, turned=turned, background=ones(self.size, self.dtype), offset=None)

    def observed(self) -> Self:
        def marked(part: Entries) -> Entries:
            return Entries(part.chunks, part.values, *jax.tree.map(indicator, part[2:]))

        parts, turned = (tuple(map(marked, side)) for side in (self.parts, self.turned))
        background = jax.tree.map(indicator, self.background)  # no cell belongs to two of its groups
        return replace(self, parts=parts, turned=turned, background=background, offset=None)

    def shifted(self, offset: PerRow | None) -> Self:
        across = ones(self.size, self.dtype).columns
        return replace(self, offset=None if offset is None else Outer(offset[None], across))

    def cut(self, rows: Rows) -> Self:
        assert self.first is None and not self.flipped
        background, offset, units = (
            o and Outer(rows.of(o.rows), o.columns) for o in (self.background, self.offset, self.units)
        )
        return replace(
            self,
            background=background,
            size=(rows.size, self.size[1]),
            offset=offset,
            first=rows.start,
            units=units,
        )

    def reduce(self, F: Factor, G: Factor, *sums: Sum) -> tuple[Array, ...]:
        structured = self.offset is None and all(s.degree is not None for s in sums)
        if self.background is not None and not structured:
            return reduce_tiles((self.T if self.flipped else self)._rows, F, G, sums, self.flipped)
        zeros = [self._zeros(F, G, request) for request in sums]
        stored = [self._stored(part, F, G, sums) for part in self.parts]
        return tuple(sum(totals, start) for start, *totals in zip(zeros, *stored, strict=True))

    def row_sums(self, fn: Callable[[Array], Array]) -> PerRow:
        if self.weighted or self.first is not None:
            return super().row_sums(fn)
        (chunks, values, _, _), zero = self.parts[0], fn(jnp.zeros((), self.dtype))
        start = jnp.full(self.size[0], zero * self.size[1])
        return self._add_rows(start, chunks, (fn(values) - zero).sum(axis=1))

    def _zeros(self, F: Factor, G: Factor, request: Sum) -> Array | int:
        """The sum if every entry were an unstored zero."""
        fn, onto, degree, _ = request
        if self.background is None or degree is None or degree < 0:
            return 0
        if degree == 2 and onto is not None and len(onto) > 1:
            return lax.map(lambda line: self._zeros(F, G, request._replace(onto=line[None])), onto)[:, 0]
        rows, columns = self.background
        lines = jnp.ones_like(G[:1]) if onto is None else onto
        lines = lines * G if degree == 2 else lines
        if degree == 0:
            total = dot("kq,qn->kn", dot("km,qm->kq", lines, columns), rows)
        else:
            total = sum(  # type: ignore[assignment]
                r[None] * dot("kl,ln->kn", dot("km,lm->kl", lines * c[None], G), F)
                for r, c in zip(rows, columns, strict=True)
            )
        total = fn(jnp.zeros((1, 1), F.dtype), jnp.ones((1, 1), F.dtype)) * total
        total = (total * F).sum(axis=0, keepdims=True) if degree == 2 else total
        return total[0] if onto is None else total

    def _stored(self, part: Entries, F: Factor, G: Factor, sums: tuple[Sum, ...]) -> list[Array]:
        """What the stored entries add to `_zeros`."""
        count = len(part.values)
        size = _tile_size(count)
        # Gathers want each row's components side by side.
        Ft, Gt, ontos = F.T, G.T, [None if s.onto is None else s.onto.T for s in sums]

        def add_tile(totals: list[Array], tile: Entries) -> tuple[list[Array], None]:
            rows, columns = tile.chunks.rows, tile.chunks.columns
            if self.first is not None:
                rows = jnp.clip(rows - self.first, 0, len(Ft) - 1)
            y = _predict(rows, columns, Ft, Gt)
            offset, units = (None if o is None else o.at(rows, columns) for o in (self.offset, self.units))
            updated = []
            for total, request, onto in zip(totals, sums, ontos, strict=True):
                terms = evaluate(request, Tile(tile.values, tile.weights, offset, units), y)
                if self.background is not None and request.degree >= 0:  # type: ignore[operator]
                    terms -= evaluate(request, Tile(jnp.zeros_like(y), tile.covered, None), y)
                chunk = terms.sum(axis=1) if onto is None else _combine(terms, columns, onto)
                updated.append(self._add_rows(total, tile.chunks, chunk))
            return updated, None

        totals = [jnp.zeros((len(Ft), *(() if o is None else o.shape[1:])), F.dtype) for o in ontos]
        if size == count:
            return list(map(transposed, add_tile(totals, part)[0]))
        tiles = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), part)
        if self.first is None:
            totals, _ = lax.scan(jax.checkpoint(add_tile, prevent_cse=False), totals, tiles)
        else:
            ends = part.chunks.rows[size - 1 :: size], part.chunks.rows[::size]
            start, stop = (ends[0] < self.first).sum(), (ends[1] < self.first + len(Ft)).sum()
            totals = lax.fori_loop(
                start,
                stop,
                lambda i, totals: add_tile(totals, jax.tree.map(lambda a: a[i], tiles))[0],
                totals,
            )
        return list(map(transposed, totals))

    def _add_rows(self, total: Array, chunks: Chunks, sums: Array) -> Array:
        rows, mode = chunks.rows, "promise_in_bounds"
        if self.first is not None:
            rows, mode = rows - self.first, "drop"
        return total.at[rows].add(
            sums, mode=mode, indices_are_sorted=not chunks.banded, wrap_negative_indices=False
        )

    def _rows(self, start: Array, size: int) -> Tile:
        assert self.background is not None
        values = jnp.zeros((size, self.size[1]), self.dtype)
        weights = self.background.block(start, size) if self.weighted else None
        first = start if self.first is None else start + self.first
        for part in self.parts:
            slots = part.chunks.window(first, (size, self.size[1]))
            values = take_slots(part.values, slots, values)
            weights = (
                None if part.weights is None or weights is None else take_slots(part.weights, slots, weights)
            )
        offset, units = (None if o is None else o.block(start, size) for o in (self.offset, self.units))
        return Tile(values, weights, offset, units)


def _tile_size(chunks: int) -> int:
    limit = tile_chunks()
    return chunks if chunks <= limit else math.gcd(chunks, limit)


def _combine(terms: Slots, columns: Array, onto: Array) -> Array:
    """For each chunk, the rows of `onto` at its `columns`, weighted by its `terms` and summed."""
    if columns.size < FUSED_SLOTS:
        return dot("tc,tck->tk", terms, take(onto, columns))
    # Written out, this fuses with its gathers, and is five times as fast.
    return sum(terms[:, j, None] * take(onto, columns[:, j]) for j in range(columns.shape[1]))  # type: ignore[return-value]


def _predict(rows: Array, columns: Array, Ft: Array, Gt: Array) -> Slots:
    fused = on_cpu() and columns.size >= FUSED_SLOTS
    return (_fused_products if fused else _products)(take(Gt, columns), take(Ft, rows))


def _products(gathered: Array, own: Array) -> Slots:
    return dot("tck,tk->tc", gathered, own)


@jax.custom_jvp
def _fused_products(gathered: Array, own: Array) -> Slots:
    """XLA hands a product or a plain sum to a library, for which all that is gathered must be stored."""
    return lax.reduce(gathered * own[:, None], np.zeros((), own.dtype), lambda a, b: a - -b, (2,))


_fused_products.defjvp(lambda primals, tangents: jax.jvp(_products, primals, tangents))


def predictions(chunks: Chunks, Ft: Array, Gt: Array) -> Slots:
    """`Ft Gtᵀ` at the stored entries."""
    count, width = chunks.columns.shape
    size = _tile_size(count)
    tiles = chunks.rows.reshape(-1, size), chunks.columns.reshape(-1, size, width)
    return lax.map(lambda tile: _predict(tile[0], tile[1], Ft, Gt), tiles).reshape(count, width)


def ones(shape: tuple[int, int], dtype: DTypeLike) -> Outer:
    return Outer(jnp.ones((1, shape[0]), dtype), jnp.ones((1, shape[1]), dtype))
