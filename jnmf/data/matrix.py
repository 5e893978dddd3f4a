"""The operator that the layers below see in place of `X`.

Factors are stored components x rows throughout: `X ≈ Fᵀ G`, with `F` the factor that belongs to the
rows. On `X` they are `Wᵀ` and `H`; on `X.T` they swap.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..numerics import Factor, Flag, Gram, PerRow, dot, epsilon, gram
from ..programs import Record
from .platform import factor_tile, tile_cells
from .tiles import Rows, in_tiles, window

VANISHES = -1
# A total is rough if cancellation may have moved it by this share.
ROUGH = 2e-4


class Sum(NamedTuple):
    """Asks for `Σⱼ Ωᵢⱼ fn(xᵢⱼ, yᵢⱼ) ontoₖⱼ` for each row `i`, where `Y = Fᵀ G`.

    Without `onto` the result is a plain sum per row. `degree` says that `fn(0, y)` is a multiple
    of `y**degree` (0, 1 or 2) or, if negative, zero; sparse data then never visits
    the entries that it does not store. `None` promises nothing.

    With a `homogeneity` of `p`, a cell that has a unit `u` of its own counts as `uᵖ fn(x / u, y / u)`.
    """

    fn: Callable[[Array, Array], Array]
    onto: Array | None = None
    degree: int | None = None
    homogeneity: int | None = None


class Matrix(Record):
    """`X` together with its weights `Ω`. Entries of weight zero hold zero."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype: ...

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
    def unweighted(self) -> "Matrix": ...

    @abc.abstractmethod
    def observed(self) -> "Matrix":
        """With weight one in each cell that has any."""

    @abc.abstractmethod
    def shifted(self, offset: PerRow | None) -> Self:
        """A matrix whose `reduce` adds `offset` to each row of both `X` and `Y`."""

    @abc.abstractmethod
    def reduce(self, F: Factor, G: Factor, *sums: Sum) -> tuple[Array, ...]:
        """All the `sums` in one pass, without ever holding all of `Y`."""

    def is_rough(self, request: Sum, total: Array, mass: Array) -> Flag | None:
        """Whether a `total` over data of this `mass` has cancelled, or `None` if it cannot.

        Counting all zeros and then taking the stored cells back out cancels on a near-exact fit.
        """
        return has_cancelled(total, mass) if self.skips_zeros and request.degree else None

    def recounted(self, F: Factor, G: Factor, request: Sum, total: Array, rough: Flag | None) -> Array:
        """The `total` of a plain sum over all rows, taken again entry by entry if it is `rough`."""
        if rough is None:
            return total
        X, F, G, first = lax.stop_gradient((self, F, G, total))

        def recount(carry: tuple[Flag, Array]) -> tuple[Flag, Array]:
            # Adding the flag (zero by now) keeps XLA from hoisting this work out of the loop.
            again = F + (~carry[0]).astype(F.dtype)
            return jnp.array(False), X.reduce(again, G, request._replace(degree=None))[0].sum()

        # A loop and not a `cond`, which under `vmap` would always run.
        _, accurate = lax.while_loop(lambda carry: carry[0], recount, (rough, first))
        return lax.stop_gradient(accurate) + (total - first)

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

    def map_rows(self, fn: Callable[[Array, Array], Array], per_row: Array, shared: Gram) -> Factor:
        """`fn(per_row[..., i], shared)` for each row `i`, where `fn` holds some dozens of Gram matrices."""
        count = per_row.shape[-1]
        size = min(count, max(tile_cells() // (64 * shared.size), 2))
        each = jax.vmap(fn, in_axes=(-1, None), out_axes=-1)
        if size == count:
            return each(per_row, shared)
        return in_tiles(lambda rows, _: each(rows.of(per_row), shared), per_row[0], count, size)

    def cut(self, rows: Rows) -> Self:
        """Some rows, as a matrix that cannot be transposed or cut again."""
        raise NotImplementedError

    def tile_rows(self, rank: int, count: int) -> int:
        """How many of a factor's `count` rows are best worked on at a time."""
        return factor_tile(rank, count)

    def in_tiles_of_rows[Tree](
        self, fn: Callable[[Rows, Tree], Tree], rank: int
    ) -> Callable[[Tree], Tree] | None:
        """`fn` as an update of arrays along the rows, made a tile at a time; or `None` if they are few."""
        count, columns = self.shape
        # Each tile passes over all of the other factor, so it must not be much smaller than that.
        size = max(self.tile_rows(rank, count), columns // 4)
        return None if size >= count else functools.partial(in_tiles, fn, count=count, size=size)

    def gram(self, F: Factor) -> Gram:
        """`F Fᵀ`, for either factor."""
        n, size = F.shape[1], self.tile_rows(*F.shape)
        if size == n:
            return gram(F)
        lines = F.T  # as a sparse product gives them, and as the next one needs them
        rest = gram(lines[n - n % size :].T)
        return lax.fori_loop(
            0, n // size, lambda i, total: total + gram(window(lines, i * size, size, 0).T), rest
        )


def has_cancelled(total: Array, mass: Array) -> Flag:
    """Whether a `total` of terms as large as this `mass` is too small to be trusted."""
    return epsilon(total) * mass > ROUGH * total


class Tile(NamedTuple):
    """Some dense rows of a matrix."""

    values: Array
    weights: Array | None
    offset: Array | None
    units: Array | None = None


def evaluate(request: Sum, block: Tile, y: Array) -> Array:
    x, weights, offset, units = block
    scale: Array | int = 1
    if offset is not None:
        x, y = x + offset, y + offset
    if units is not None and request.homogeneity is not None:
        units = jnp.where(units > 0, units, 1)  # padding has none
        x, y, scale = x / units, y / units, units**request.homogeneity
    if weights is None:
        return scale * request.fn(x, y)
    # Cells of weight zero get harmless arguments, so that nothing there can turn into NaN.
    return weights * scale * request.fn(jnp.where(weights > 0, x, 1), jnp.where(weights > 0, y, 1))


def reduce_tiles(
    rows: Callable[[Array, int], Tile], F: Factor, G: Factor, sums: Sequence[Sum], flipped: bool
) -> tuple[Array, ...]:
    """`Matrix.reduce` over dense tiles of `rows`. If `flipped`, those are rows of the transpose."""
    along, across = (G, F) if flipped else (F, G)
    n = along.shape[1]
    # Products want large tiles. Plain sums do not, and each call of a program pays for the room anew.
    cells = tile_cells() // (4 if all(s.onto is None for s in sums) else 1)
    tiles = min(n, -(-n * across.shape[1] // cells))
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
