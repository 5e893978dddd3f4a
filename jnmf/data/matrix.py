"""The operator that the layers below see in place of `X`.

Factors are stored components x rows throughout: `X ≈ Fᵀ G`, with `F` the factor that belongs to the
rows. On `X` they are `Wᵀ` and `H`; on `X.T` they swap.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics import Factor, PerRow, dot, gram
from .platform import on_cpu, tile_cells
from .tiles import Rows, window

VANISHES = -1
# A factor that outgrows a CPU's caches is worked on in tiles that stay in them.
LARGE_FACTOR, FACTOR_TILE = 2**22, 2**17


class Sum(NamedTuple):
    """Asks for `Σⱼ Ωᵢⱼ fn(xᵢⱼ, yᵢⱼ) ontoₖⱼ` for each row `i`, where `Y = Fᵀ G`.

    Without `onto` the result is a plain sum per row. `degree` says that `fn(0, y)` is a multiple
    of `y**degree` (0, 1, or onto at most one line, 2) or, if negative, zero; sparse data then never visits
    the entries that it does not store. `None` promises nothing.
    """

    fn: Callable[[Array, Array], Array]
    onto: Array | None = None
    degree: int | None = None


class Matrix(eqx.Module):
    """`X` together with its weights `Ω`. Entries of weight zero hold zero."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> Any: ...

    @property
    @abc.abstractmethod
    def weighted(self) -> bool: ...

    @property
    def skips_zeros(self) -> bool:
        """Whether sums over its zeros are taken in closed form, which is fast but cancels on a close fit."""
        return False

    @property
    @abc.abstractmethod
    def T(self) -> Self: ...

    @abc.abstractmethod
    def unweighted(self) -> Self: ...

    @abc.abstractmethod
    def observed(self) -> Self:
        """With weight one in each cell that has any."""

    @abc.abstractmethod
    def shifted(self, offset: PerRow | None) -> Self:
        """A matrix whose `reduce` adds `offset` to each row of both `X` and `Y`."""

    @abc.abstractmethod
    def reduce(self, F: Factor, G: Factor, *sums: Sum) -> tuple[Array, ...]:
        """All the `sums` in one pass, without ever holding all of `Y`."""

    def total(self, F: Factor, G: Factor, request: Sum) -> Array:
        """A plain sum over all rows, accurate even where it is far smaller than its terms."""
        return self.reduce(F, G, request)[0].sum()

    def apply(self, request: Sum, shifted: bool = False) -> Array:
        """A sum that does not depend on `Y`."""
        (n, m), X = self.shape, self if shifted else self.shifted(None)
        return X.reduce(jnp.zeros((1, n), self.dtype), jnp.zeros((1, m), self.dtype), request)[0]

    def project(self, G: Factor) -> Factor:
        """`G (Ω∘X)ᵀ`."""
        return self.apply(Sum(lambda x, y: x, G, VANISHES))

    def project_weights(self, G: Factor) -> Factor:
        """`G Ωᵀ`."""
        if self.weighted:
            return self.apply(Sum(lambda x, y: jnp.ones_like(x), G, 0))
        return jnp.broadcast_to(G.sum(axis=1, keepdims=True), (len(G), self.shape[0]))

    def row_sums(self, fn: Callable[[Array], Array]) -> PerRow:
        """`Σⱼ Ωᵢⱼ fn(xᵢⱼ)`."""
        return self.apply(Sum(lambda x, y: fn(x), None, 0))

    def row_weights(self) -> PerRow:
        return self.project_weights(jnp.ones((1, self.shape[1]), self.dtype))[0]

    def map_rows(self, fn: Callable[[Array, Array], Factor], per_row: Array, shared: Array) -> Factor:
        """`fn(per_row, shared)`, which treats the rows, along the last axis, one by one."""
        return fn(per_row, shared)

    def cut(self, rows: Rows) -> Self:
        """Some rows, as a matrix that cannot be transposed or cut again."""
        raise NotImplementedError

    def tile_rows(self, rank: int) -> int:
        """How many rows of a factor are best worked on at a time."""
        n = self.shape[0]
        return min(n, max(FACTOR_TILE // rank, 1)) if on_cpu() and n * rank > LARGE_FACTOR else n

    def gram(self, F: Factor) -> Array:
        """`F Fᵀ`, for a factor along the rows."""
        n, size = self.shape[0], self.tile_rows(len(F))
        if size == n:
            return gram(F)
        lines = F.T  # as a sparse product gives them, and as the next one needs them
        rest = gram(lines[n - n % size :].T)
        return lax.fori_loop(
            0, n // size, lambda i, total: total + gram(window(lines, i * size, size, 0).T), rest
        )

    def cut_projection(self, rows: Rows, G: Factor, projection: Factor) -> Factor:
        """The part of `project(G)` that belongs to `rows`."""
        return rows.of(projection)


class Tile(NamedTuple):
    """Some dense rows of a matrix."""

    values: Array
    weights: Array | None
    offset: Array | None


def evaluate(request: Sum, block: Tile, y: Array) -> Array:
    x, weights, offset = block
    if offset is not None:
        x, y = x + offset, y + offset
    if weights is None:
        return request.fn(x, y)
    # Cells of weight zero get harmless arguments, so that nothing there can turn into NaN.
    return weights * request.fn(jnp.where(weights > 0, x, 1), jnp.where(weights > 0, y, 1))


def reduce_tiles(
    rows: Callable[[Array, int], Tile], F: Factor, G: Factor, sums: Sequence[Sum], flipped: bool
) -> tuple[Array, ...]:
    """`Matrix.reduce` over dense tiles of `rows`. If `flipped`, those are rows of the transpose."""
    along, across = (G, F) if flipped else (F, G)
    n = along.shape[1]
    tiles = min(n, -(-n * across.shape[1] // tile_cells()))
    size = -(-n // tiles)

    def add_tile(totals: tuple[Array, ...], first: Array) -> tuple[tuple[Array, ...], None]:
        # The last tile overlaps the one before it, and `fresh` keeps rows from counting twice.
        start = jnp.minimum(first, n - size)
        fresh = (start + jnp.arange(size) >= first).astype(F.dtype)[None, :]
        block, y = rows(start, size), dot("kn,km->nm", window(along, start, size, 1), across)
        updated = []
        for total, request in zip(totals, sums, strict=True):
            terms, onto = evaluate(request, block, y), request.onto
            if flipped:
                onto = fresh if onto is None else window(onto, start, size, 1) * fresh
                updated.append(total + dot("kn,nm->km", onto, terms))
            else:
                part = terms.sum(axis=1)[None] if onto is None else dot("km,nm->kn", onto, terms)
                updated.append(lax.dynamic_update_slice_in_dim(total, part, start, 1))
        return tuple(updated), None

    totals = tuple(jnp.zeros((1 if s.onto is None else len(s.onto), F.shape[1]), F.dtype) for s in sums)
    if tiles == 1:
        totals, _ = add_tile(totals, jnp.int32(0))
    else:
        firsts = jnp.arange(0, n, size, dtype=jnp.int32)
        totals, _ = lax.scan(jax.checkpoint(add_tile, prevent_cse=False), totals, firsts)
    return tuple(t[0] if s.onto is None else t for t, s in zip(totals, sums, strict=True))
