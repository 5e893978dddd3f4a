"""The sparse layout: each row is cut into padded chunks of equal width.

A product is then a fused gather and sum per chunk, and one sorted scatter, which JAX's own sparse
formats do not offer. The chunks are kept for the matrix and for its transpose.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int, PyTree

from ..programs import Record
from .platform import aligned, narrowed, on_cpu

Slots = Float[Array, "chunks width"]

# Positions in the layout are 32-bit.
MAX_SLOTS = 2**31 - 1
# Wide chunks mean fewer scatters, but each row wastes half a chunk. Rows of these typical lengths
# get the next width.
WIDTHS, LONG_ROWS = (4, 8, 16), (12, 48)
# On a CPU the transpose's chunks are taken a band of this many rows at a time, so that the rows of W which
# they gather are in the cache.
BAND = 2**13
# From here on, 16-bit columns save enough memory to be worth the kernels that widen them.
MANY_CHUNKS = 2**15
# Up to here a step is so cheap that sharing programs matters more than padding.
FEW_CHUNKS = 2**11


def take(a: Array, index: Array) -> Array:
    """`a[index]` with no bounds handling, which would stop the gather from fusing."""
    lines = lax.GatherDimensionNumbers(tuple(range(index.ndim, index.ndim + a.ndim - 1)), (0,), (0,))
    index = lax.expand_dims(index.astype(jnp.int32), [-1])
    return lax.gather(a, index, lines, (1, *a.shape[1:]), mode="promise_in_bounds")


def take_slots(values: Slots, slots: Array, missing: ArrayLike = 0) -> Array:
    """The values at flat positions, where -1 stands for an entry that is not stored."""
    return jnp.where(slots >= 0, take(values.ravel(), jnp.maximum(slots, 0)), missing)


class Chunks(Record):
    """Where the stored entries are. Padding names the last column.

    Unless `banded`, they are sorted by row and column, which `find` and `window` need.
    """

    rows: Int[Array, " chunks"]
    columns: Int[Array, "chunks width"]
    counts: Int[Array, " chunks"]
    banded: bool = eqx.field(static=True, default=False)

    @property
    def stored(self) -> Bool[Array, "chunks width"]:
        return jnp.arange(self.columns.shape[1])[None, :] < self.counts[:, None]

    def find(self, other: "Chunks") -> Int[Array, "chunks width"]:
        """The flat position here of each of `other`'s entries, or -1."""
        width, last = self.columns.shape[1], self.columns.size - 1
        row, column = other.rows[:, None], other.columns

        def entry(slot: Array) -> tuple[Array, Array]:
            return take(self.rows, slot // width), take(self.columns.ravel(), slot)

        def bisect(bit: Array, slot: Array) -> Array:
            ahead = slot + jnp.minimum(1 << (last.bit_length() - 1 - bit), last - slot).astype(slot.dtype)
            r, c = entry(jnp.maximum(ahead - 1, 0))
            return jnp.where((r < row) | ((r == row) & (c < column)), ahead, slot)

        slot = lax.fori_loop(0, last.bit_length(), bisect, jnp.zeros_like(column, jnp.int32))
        r, c = entry(slot)
        found = (r == row) & (c == column) & take(self.stored.ravel(), slot) & other.stored
        return jnp.where(found, slot, -1)

    def window(self, start: Array, shape: tuple[int, int]) -> Int[Array, "rows columns"]:
        """For a dense block of rows from `start`, the flat position of each entry, or -1."""
        total, width = self.columns.shape
        size = min(total, 256)
        bounds = jnp.stack([start, start + shape[0]])
        first, stop = jnp.searchsorted(self.rows, bounds, method="compare_all")

        def place(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            at, block = carry
            chunk = jnp.minimum(at + jnp.arange(size, dtype=at.dtype), total - 1)
            slot = jnp.arange(width, dtype=at.dtype)[None, :]
            stored = slot < take(self.counts, chunk)[:, None]
            row = jnp.where(stored, take(self.rows, chunk)[:, None] - start, shape[0])
            index = (row, take(self.columns, chunk).astype(row.dtype))
            return at + size, block.at[index].set(chunk[:, None] * width + slot, mode="drop")

        empty = jnp.full(shape, -1, first.dtype)
        return lax.while_loop(lambda carry: carry[0] < stop, place, (first, empty))[1]


class SparseMatrix(Record):
    """A sparse matrix that can be passed to a function under `jax.jit`, as `prepare` returns it.

    The sizes of its arrays are rounded up, so that matrices of the same shape and a similar number of stored
    entries share a compiled program.

    Attributes:
        shape: The numbers of rows and columns.
        values: The stored entries, with padding, in an internal order. Derivatives are taken with respect to
            this array.

    Example:
        ```python
        import scipy.sparse

        matrix = jnmf.prepare(scipy.sparse.csr_array(X))
        doubled = matrix.with_values(2 * matrix.values).to_scipy()
        ```
    """

    values: Slots
    by_row: Chunks
    by_column: Chunks
    positions: Int[Array, "chunks width"] | None
    column_values: Slots | None
    shape: tuple[int, int] = eqx.field(static=True)

    def __setstate__(self, saved: dict[str, PyTree]) -> None:
        """Pickles of 0.2.1 have one field for both."""
        vars(self).update({"positions": saved.pop("flip", None), "column_values": None} | saved)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def turned(self, values: Slots) -> Slots:
        """`values`, in the order of `by_column`."""
        if self.positions is not None:
            return take_slots(values, self.positions)
        assert values is self.values and self.column_values is not None
        return self.column_values

    def with_values(self, values: Slots) -> "SparseMatrix":
        """Return a matrix that stores other numbers in the same places.

        Args:
            values: An array with the shape and order of `self.values`.
        """
        assert self.positions is not None
        return replace(self, values=values)

    def astype(self, dtype: DTypeLike) -> "SparseMatrix":
        return self if dtype == self.dtype else self.with_values(self.values.astype(dtype))

    def todense(self, missing: ArrayLike = 0) -> Array:
        """Return the matrix as a dense JAX array.

        Args:
            missing: The value for the entries that are not stored.
        """
        slots = self.by_row.window(jnp.int32(0), self.shape)
        return take_slots(self.values, slots, missing)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Return the matrix as a SciPy CSR array."""
        values, rows, columns, counts = jax.device_get((self.values, *jax.tree.leaves(self.by_row)))
        stored = np.arange(columns.shape[1]) < counts[:, None]
        index = (np.repeat(rows, counts), columns[stored])
        return scipy.sparse.csr_array((values[stored], index), shape=self.shape)


def layout_sizes(matrix: scipy.sparse.csr_array) -> np.ndarray:
    """What sizes the layout of a CSR matrix. The greatest over several matrices suits them all."""
    columns = np.bincount(matrix.indices, minlength=matrix.shape[1])
    return np.array([_sizes_of_side(np.diff(matrix.indptr)), _sizes_of_side(columns)])


def _sizes_of_side(lengths: np.ndarray) -> list[int]:
    """Which width is best, and then the number of chunks at each."""
    typical = lengths.sum() / max(int(np.count_nonzero(lengths)), 1)
    return [
        int(np.searchsorted(LONG_ROWS, typical, "right")),
        *(int((-(-lengths // w)).sum()) for w in WIDTHS),
    ]


def lay_out(
    matrix: scipy.sparse.csr_array, dtype: np.dtype, sizes: np.ndarray | None = None, frozen: bool = False
) -> SparseMatrix:
    """The layout, in NumPy arrays, of a CSR matrix with sorted indices and no duplicates."""
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    by_row_sizes, by_column_sizes = (None, None) if sizes is None else sizes
    by_row, stored = _cut(matrix.indptr, matrix.indices, matrix.shape[1], by_row_sizes)
    flat = narrowed(matrix.data, dtype)
    values = _spread(flat, stored, 0, dtype)
    if not frozen:
        flat = np.arange(stored.size, dtype=np.int32)[stored.ravel()]
    turned = scipy.sparse.csr_array((flat, matrix.indices, matrix.indptr), matrix.shape).tocsc()
    del flat
    by_column, stored = _cut(turned.indptr, turned.indices, matrix.shape[0], by_column_sizes)
    listed_by_column = _spread(turned.data, stored, 0 if frozen else -1, turned.dtype)
    del turned, stored
    if on_cpu() and matrix.shape[0] > 4 * BAND:
        order = np.argsort(by_column.columns[:, 0] // BAND, kind="stable")
        by_column, listed_by_column = jax.tree.map(
            lambda a: _reordered(a, order), (replace(by_column, banded=True), listed_by_column)
        )
    positions, column_values = (None, listed_by_column) if frozen else (listed_by_column, None)
    return SparseMatrix(values, by_row, by_column, positions, column_values, shape)


def _cut(
    indptr: np.ndarray, indices: np.ndarray, columns: int, sizes: np.ndarray | None
) -> tuple[Chunks, np.ndarray]:
    lengths = np.diff(indptr)
    best, *totals = map(int, _sizes_of_side(lengths) if sizes is None else sizes)
    width, total = WIDTHS[best], bucket(totals[best], bits=4 if totals[best] > FEW_CHUNKS else 2, least=64)
    if total * width > MAX_SLOTS:
        raise ValueError(f"{len(indices):,} stored entries are too many: the limit is about 1.8e9.")
    per_row = -(-lengths // width)
    ends = np.cumsum(per_row)
    rows: Any = aligned((total,), np.dtype(np.int32))
    rows[ends[-1] :] = len(lengths) - 1
    rows[: ends[-1]] = np.repeat(np.arange(len(lengths), dtype=np.int32), per_row)
    counts: Any = np.zeros(total, np.int8)
    counts[: ends[-1]] = width
    counts[ends[lengths > 0] - 1] = (lengths[lengths > 0] - 1) % width + 1
    stored = np.tri(width + 1, width, -1, dtype=bool).take(counts, axis=0)
    index = np.dtype(np.uint16 if columns <= 2**16 and total >= MANY_CHUNKS else np.int32)
    return Chunks(rows, _spread(indices, stored, columns - 1, index), counts), stored


def _spread(values: np.ndarray, stored: np.ndarray, padding: int, dtype: np.dtype) -> Any:
    padded = aligned(stored.shape, dtype)
    padded.fill(padding)
    padded[stored] = values
    return padded


def _reordered(a: np.ndarray, order: np.ndarray) -> np.ndarray:
    return a.take(order, axis=0, out=aligned(a.shape, a.dtype), mode="clip")  # "raise" would buffer a copy


def bucket(count: int, bits: int, least: int) -> int:
    """Round up to so many significant `bits`, in units of at `least`, so that similar sizes share a
    compilation."""
    unit = max(least, 1 << max(count.bit_length() - bits, 0))
    return max(-(-count // unit), 1) * unit
