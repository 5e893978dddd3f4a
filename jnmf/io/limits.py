"""The sizes past which a file is refused, before anything is allocated for it."""

from collections.abc import Iterable

from ..data import host_memory
from .errors import FileTooLargeError

# From A1 to the last cell with something in it. Reading so many would take minutes and gigabytes.
SHEET_CELLS = 50_000_000
# The most rows or columns of a sparse matrix: each costs memory, even if it is empty.
SPARSE_SIDE = 2**31 - 1


def check_bytes(size: int, what: str) -> None:
    limit = host_memory()
    if size > limit:
        raise FileTooLargeError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is this computer's memory, "
            f"{limit / 2**30:,.1f} GiB. If the size is right, stream the data from an npy or h5ad file.",
            size,
            limit,
        )


def check_sparse_size(shape: Iterable[int], entries: int) -> None:
    rows, columns = map(int, shape)
    what = f"its matrix of {rows:,} x {columns:,} with {entries:,} entries"
    if max(rows, columns) > SPARSE_SIDE:
        raise FileTooLargeError(
            f"{what} is past the limit of {SPARSE_SIDE:,} rows or columns.",
            8 * max(rows, columns),
            8 * SPARSE_SIDE,
        )
    check_bytes(16 * entries + 8 * (rows + columns), what)
