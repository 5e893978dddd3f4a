"""The check that a SciPy matrix's indices lie inside it. Compiled code trusts them, and would crash."""

import numpy as np

from .kinds import HostMatrix


class SparseIndexError(ValueError):
    """A sparse matrix whose index arrays contradict its shape or each other."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)
        self.name, self.fault = name, fault

    def __str__(self) -> str:
        return f"{self.name} is not a valid sparse matrix: {self.fault}. Build or save it again."


def check_indices(X: HostMatrix, name: str) -> None:
    """One pass over the indices. Unlike SciPy's `check_format`, it changes nothing and takes COO too."""
    if len(X.shape) != 2 or X.format in ("dia", "dok"):  # these hold no index that SciPy has not checked
        return
    if X.format == "lil":
        X = X.tocsr()
    if X.format == "coo":
        if not len(X.row) == len(X.col) == len(X.data):
            raise SparseIndexError(name, "its rows, columns and values differ in number")
        _check_range(X.row, X.shape[0], "row", name)
        _check_range(X.col, X.shape[1], "column", name)
        return
    rows, columns = np.floor_divide(X.shape, getattr(X, "blocksize", 1))
    lines, size, axis = (columns, rows, "row") if X.format == "csc" else (rows, columns, "column")
    check_pointers(X.indptr, lines, min(len(X.indices), len(X.data)), name)
    _check_range(X.indices[: X.indptr[-1]], size, axis, name)


def check_pointers(indptr: np.ndarray, lines: int, entries: int, name: str) -> None:
    if len(indptr) != lines + 1:
        raise SparseIndexError(name, f"indptr has {len(indptr):,} items, and its shape needs {lines + 1:,}")
    if indptr[0] != 0 or indptr[-1] > entries or (indptr[1:] < indptr[:-1]).any():
        raise SparseIndexError(name, f"indptr does not rise from 0 to its {entries:,} entries")


def _check_range(indices: np.ndarray, size: int, axis: str, name: str) -> None:
    # Read as unsigned, a negative index is a huge one, so that one maximum finds both faults.
    unsigned = indices.view(f"u{indices.itemsize}")
    if len(indices) and int(unsigned.max()) >= size:
        raise SparseIndexError(
            name, f"it has the {axis} index {indices[unsigned.argmax()]}, but only {size:,} {axis}s"
        )
