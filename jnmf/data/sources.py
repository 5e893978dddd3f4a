"""Data that is read some rows at a time, because it is not in memory or belongs to other processes."""

import mmap

import numpy as np
import scipy.sparse

from ..inputs import HostMatrix, MatrixLike
from .devices import ShardedMatrix
from .layout import SparseMatrix
from .stored import as_matrix, canonical, check_shape


def as_source(X: MatrixLike) -> MatrixLike:
    """`X` as something with a shape, whose rows can be sliced. Nothing is read."""
    if hasattr(X, "X") and not hasattr(X, "iloc"):  # an AnnData, or a table that was read
        X = X.X
    X = X.gathered() if isinstance(X, ShardedMatrix) else X.to_scipy() if isinstance(X, SparseMatrix) else X
    if scipy.sparse.issparse(X):
        return as_matrix(X, "X").tocsr()
    if hasattr(X, "iloc") or hasattr(X, "schema") or not hasattr(X, "shape"):
        return as_matrix(X, "X")
    if getattr(X, "format", None) == "csc":
        raise ValueError("X is stored on disk by columns, so its rows cannot be read. Write it again as CSR.")
    check_shape(tuple(X.shape), "X")
    return X


def read_rows(source: MatrixLike, start: int, stop: int) -> HostMatrix:
    rows = source[start:stop]
    return canonical(as_matrix(rows, "X")) if scipy.sparse.issparse(rows) else as_matrix(rows, "X")


def filled_up(rows: HostMatrix, size: int, kept: int) -> HostMatrix:
    """The first `kept` of some dense or CSR rows, and then empty ones, `size` in all."""
    if kept == size:
        return rows
    rows = rows if kept == rows.shape[0] else rows[:kept]
    if not scipy.sparse.issparse(rows):
        return np.pad(rows, ((0, size - kept), (0, 0)))
    indptr = np.pad(rows.indptr, (0, size - kept), "edge")
    return scipy.sparse.csr_array((rows.data, rows.indices, indptr), (size, rows.shape[1]))


def release(source: MatrixLike) -> None:
    """Hand back the pages of a memory map, which would otherwise count as the process's memory."""
    private = getattr(source, "mode", "c") == "c"  # its changes exist nowhere else
    while isinstance(source, np.ndarray):
        source = source.base
    if isinstance(source, mmap.mmap) and not private and hasattr(mmap, "MADV_DONTNEED"):
        source.madvise(mmap.MADV_DONTNEED)
