"""Reading data as blocks of equally many rows, so that one compiled program serves them all."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from .checks import float_type
from .entries import check_entries
from .layout import needs
from .sources import as_source, filled_up, read_rows, release
from .stored import Stored, as_stored, better_dense, canonical

# A block has this many rows, or fewer if it would have more entries than this.
BLOCK_ROWS, BLOCK_ENTRIES = 2**14, 2**23
# A sample is read in this many runs of rows, from all over the data.
RUNS = 64
# The sparse layout leaves this much room to spare, since each larger one is compiled anew.
HEADROOM = 1.2


class Block(NamedTuple):
    """`length` rows from row number `start`, and then empty ones."""

    X: Stored
    start: int
    length: int


class Placer:
    """Puts blocks on the device, in one type and as few layouts as it can."""

    def __init__(self, dtype: Any, allow_negative: bool) -> None:
        self.dtype, self.allow_negative = float_type(dtype), allow_negative
        self.sizes = np.zeros((2, 1), int)

    def __call__(self, rows: Any, size: int, start: int = 0, check: bool = True) -> Block:
        count = rows.shape[0]
        rows = filled_up(rows, size, count)
        sparse = scipy.sparse.issparse(rows) and not better_dense(rows)
        if sparse and not self._holds(needed := needs(rows)):
            self.sizes = np.maximum(
                self.sizes, np.column_stack([needed[:, 0], needed[:, 1:] * HEADROOM]).astype(int)
            )
        X = as_stored(
            rows if float_type(rows.dtype) == self.dtype else rows.astype(self.dtype), sizes=self.sizes
        )
        if check:
            check_entries(X, None, self.allow_negative, start)
        return Block(X, start, count)

    def _holds(self, needed: np.ndarray) -> bool:
        return self.sizes.shape == needed.shape and bool((needed[:, 1:] <= self.sizes[:, 1:]).all())


class Blocks:
    """Data that can be sliced, or iterated over again and again in pieces of any size."""

    def __init__(self, X: Any, size: int | None) -> None:
        self.sliced = hasattr(X, "shape")
        if not self.sliced and (
            isinstance(X, str | Iterator) or not (callable(X) or isinstance(X, Iterable))
        ):
            raise ValueError(
                f"X must be a matrix, or something that gives its blocks of rows more than once, not a "
                f"{type(X).__name__}. For a generator, pass the function that makes it; for a file, "
                'np.load(path, mmap_mode="r").'
            )
        self.source = as_source(X) if self.sliced else X
        self.rows: Any = self.source.shape[0] if self.sliced else None
        first = read_rows(self.source, 0, 64) if self.sliced else next(self._pieces(), None)
        if first is None:
            raise ValueError("X gave no rows. It must give the same rows each time that it is iterated over.")
        self.dtype, self.features = float_type(first.dtype), first.shape[1]
        entries = first.nnz / first.shape[0] if scipy.sparse.issparse(first) else self.features
        self.size = size or int(np.clip(BLOCK_ENTRIES // max(entries, 1), 1, BLOCK_ROWS))

    def sample(self, size: int) -> Any:
        """About `size` rows from all over the data, which may be sorted. It also counts the rows."""
        sample = self._spaced(size) if self.sliced else self._drawn(size)
        self.size = -(-self.rows // -(-self.rows // self.size))  # so that the last is not mostly empty
        return sample

    def _spaced(self, size: int) -> Any:
        runs = min(RUNS, size) if size < self.rows else 1
        length, starts = min(size // runs, self.rows), np.arange(runs) * self.rows // runs
        return _stacked([self._own(read_rows(self.source, i, i + length)) for i in starts.tolist()])

    def _drawn(self, size: int) -> Any:
        kept: list[Any] = []
        rng, tickets, self.rows = np.random.default_rng(0), np.empty(0), 0
        for piece in self._cut(self._pieces()):
            self.rows += piece.shape[0]
            tickets = np.append(tickets, rng.random(piece.shape[0]))
            winners = np.sort(np.argsort(tickets)[:size])
            kept, tickets = [_stacked([*kept, piece])[winners]], tickets[winners]
        return kept[0]

    def __call__(self, first: int = 0) -> Iterator[tuple[int, Any]]:
        """Each block from number `first` on, with the number of its first row."""
        if self.sliced:
            for start in range(first * self.size, self.rows, self.size):
                yield start, read_rows(self.source, start, start + self.size)
                release(self.source)
            return
        seen = 0
        for index, block in enumerate(self._cut(self._pieces())):
            seen += block.shape[0]
            if seen != min((index + 1) * self.size, self.rows):
                break
            if index >= first:
                yield index * self.size, block
        if seen != self.rows:
            raise ValueError(
                f"X gave {self.rows:,} rows at first, but not this time. It must always give the same."
            )

    def _own(self, rows: Any) -> Any:
        rows = rows.copy()
        release(self.source)
        return rows

    def _pieces(self) -> Iterator[Any]:
        width = None
        for piece in self.source() if callable(self.source) else self.source:
            if np.shape(piece)[:1] == (0,):
                continue
            piece = as_source(piece)
            if piece.shape[1] != (width := width or piece.shape[1]):
                raise ValueError(f"One block of X has {width:,} columns, and a later one {piece.shape[1]:,}.")
            yield piece

    def _cut(self, pieces: Iterator[Any]) -> Iterator[Any]:
        waiting: list[Any] = []
        room = self.size
        for piece in pieces:
            ends = [0, *range(room, piece.shape[0], self.size), piece.shape[0]]
            for start, stop in itertools.pairwise(ends):
                waiting.append(read_rows(piece, start, stop).copy())  # the source may use its buffer again
                release(piece)
                if not (room := room - (stop - start)):
                    yield _stacked(waiting)
                    waiting, room = [], self.size
        if waiting:
            yield _stacked(waiting)


def _stacked(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if any(map(scipy.sparse.issparse, pieces)):
        return canonical(scipy.sparse.vstack([scipy.sparse.csr_array(piece) for piece in pieces], "csr"))
    return np.concatenate(pieces)
