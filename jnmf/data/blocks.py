"""Reading data as blocks of equally many rows, so that one compiled program serves them all."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.sparse
from jax.typing import DTypeLike

from ..inputs import HostMatrix, MatrixLike, Table, float_type, is_anndata, places
from .entries import check_entries
from .layout import layout_sizes
from .sources import as_source, filled_up, read_rows, release
from .stored import Stored, as_stored, better_dense, canonical

if TYPE_CHECKING:
    import pandas as pd

# A block has this many rows, or fewer if it would have more entries than this.
BLOCK_ROWS, BLOCK_ENTRIES = 2**14, 2**23
# The sparse layout leaves this much room to spare, since each larger one is compiled anew.
HEADROOM = 1.2


class Block(NamedTuple):
    """`length` rows from row number `start`, and then empty ones."""

    X: Stored
    start: int
    length: int


class Placer:
    """Puts blocks on the device, in one type and as few layouts as it can."""

    def __init__(self, dtype: DTypeLike, allow_negative: bool) -> None:
        self.dtype, self.allow_negative = float_type(dtype), allow_negative
        self.sizes = np.zeros((2, 1), int)

    def __call__(self, rows: HostMatrix, size: int, start: int = 0, check: bool = True) -> Block:
        count = rows.shape[0]
        rows = filled_up(rows, size, count)
        sparse = scipy.sparse.issparse(rows) and not better_dense(rows)
        if sparse and not self._holds(needed := layout_sizes(rows)):
            self.sizes = np.maximum(
                self.sizes, np.column_stack([needed[:, 0], needed[:, 1:] * HEADROOM]).astype(int)
            )
        X = as_stored(
            rows if float_type(rows.dtype) == self.dtype else rows.astype(self.dtype),
            sizes=self.sizes,
            frozen=True,
        )
        if check:
            check_entries(X, None, self.allow_negative, start)
        return Block(X, start, count)

    def _holds(self, needed: np.ndarray) -> bool:
        return self.sizes.shape == needed.shape and bool((needed[:, 1:] <= self.sizes[:, 1:]).all())


class Blocks:
    """Data that can be sliced, or iterated over again and again in pieces of any size."""

    def __init__(self, X: MatrixLike, size: int | None) -> None:
        self.sliced = hasattr(X, "shape") or hasattr(X, "X") or hasattr(X, "schema")
        if not self.sliced and (
            isinstance(X, str | Iterator) or not (callable(X) or isinstance(X, Iterable))
        ):
            raise ValueError(
                f"X must be a matrix, or something that gives its blocks of rows more than once, not a "
                f"{type(X).__name__}. For a generator, pass the function that makes it; for a file, "
                'np.load(path, mmap_mode="r").'
            )
        self.source = as_source(X) if self.sliced else X
        self.feature_names = _feature_names(X)  # or else those of the first piece
        self.digest = ""
        self.rows = 0  # until `sample` has counted them
        first = self.source if self.sliced else next(self._pieces(), None)
        if first is None:
            raise ValueError("X gave no rows. It must give the same rows each time that it is iterated over.")
        first = read_rows(first, 0, 64)
        self.dtype, self.features = float_type(first.dtype), first.shape[1]
        entries = first.nnz / first.shape[0] if scipy.sparse.issparse(first) else self.features
        self.size = size or int(np.clip(BLOCK_ENTRIES // max(entries, 1), 1, BLOCK_ROWS))

    def sample(self, size: int, digest: bool) -> tuple[HostMatrix, float]:
        """Read everything once, for `size` random rows that are not empty, and their share of those.

        With `digest`, it also notes a checksum of all the rows.
        """
        checksum = 0
        kept: list[HostMatrix] = []
        rng, tickets, threshold, rows, used = np.random.default_rng(0), np.empty(0), 1.0, 0, 0

        def winners() -> tuple[list[HostMatrix], np.ndarray]:
            chosen = np.sort(np.argsort(tickets)[:size])
            return [stacked(kept)[chosen]], tickets[chosen]

        for block in self._all():
            filled: HostMatrix = (
                np.diff(block.indptr) > 0 if scipy.sparse.issparse(block) else np.asarray(block).any(axis=1)
            )
            if digest:
                parts = (
                    (block.data, block.indices, block.indptr) if scipy.sparse.issparse(block) else (block,)
                )
                for part in parts:
                    checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
                self.digest = f"{checksum:08x}"
            filled[0] |= not rows  # so that there is a sample
            drawn = rng.random(len(filled))
            entered = np.flatnonzero(filled & (drawn < threshold))
            kept, tickets = [*kept, block[entered]], np.append(tickets, drawn[entered])
            rows, used = rows + len(filled), used + int(filled.sum())
            if len(tickets) > 2 * size:
                kept, tickets = winners()
                threshold = tickets.max()
        self.rows, self.size = rows, -(-rows // -(-rows // self.size))  # so that the last is not mostly empty
        return winners()[0][0], min(size / used, 1)

    def _all(self, first: int = 0) -> Iterator[HostMatrix]:
        if not self.sliced:
            yield from itertools.islice(self._cut(self._pieces()), first, None)
            return
        for start in range(first * self.size, self.source.shape[0], self.size):
            yield read_rows(self.source, start, start + self.size)
            release(self.source)

    def __call__(self, first: int = 0) -> Iterator[tuple[int, HostMatrix]]:
        """Each block from number `first` on, with the number of its first row."""
        seen = min(first * self.size, self.rows)
        for block in self._all(first):
            start, seen = seen, seen + block.shape[0]
            if start == self.rows or seen != min(start + self.size, self.rows):
                break
            yield start, block
        if seen != self.rows:
            raise ValueError(
                f"X gave {self.rows:,} rows at first, but not this time. It must always give the same."
            )

    def _pieces(self) -> Iterator[HostMatrix]:
        width = None
        for piece in self.source() if callable(self.source) else self.source:
            if np.shape(piece)[:1] == (0,):
                continue
            names = _feature_names(piece)
            self.feature_names = names if width is None else self.feature_names
            if places(names, self.feature_names, "columns of a block") is not None:
                piece = Table.of(piece).aligned(self.feature_names)
            piece = as_source(piece)
            width = width or piece.shape[1]
            if piece.shape[1] != width:
                raise ValueError(f"One block of X has {width:,} columns, and a later one {piece.shape[1]:,}.")
            yield piece

    def _cut(self, pieces: Iterator[HostMatrix]) -> Iterator[HostMatrix]:
        waiting: list[HostMatrix] = []
        room = self.size
        for piece in pieces:
            ends = [0, *range(room, piece.shape[0], self.size), piece.shape[0]]
            for start, stop in itertools.pairwise(ends):
                waiting.append(read_rows(piece, start, stop).copy())  # the source may use its buffer again
                release(piece)
                if not (room := room - (stop - start)):
                    yield stacked(waiting)
                    waiting, room = [], self.size
        if waiting:
            yield stacked(waiting)


def _feature_names(X: MatrixLike) -> "pd.Index | None":
    return X.var_names if is_anndata(X) else Table.of(X).features  # a backed AnnData stays on disk


def stacked(pieces: list[HostMatrix]) -> HostMatrix:
    if len(pieces) == 1:
        return pieces[0]
    if any(map(scipy.sparse.issparse, pieces)):
        return canonical(scipy.sparse.vstack([scipy.sparse.csr_array(piece) for piece in pieces], "csr"))
    return np.concatenate(pieces)
