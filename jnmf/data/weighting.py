"""The weight of each entry, in forms that keep sparse data sparse."""

from dataclasses import replace
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
import scipy.sparse
from jax import Array
from jaxtyping import Float, PyTree

from ..inputs import NO_NAMES, MatrixLike, Names, Table, non_negative, out_of_range, places, taken
from ..numerics import AnyArray, is_traced
from ..programs import Record
from .devices import ShardedMatrix, Split, joined_parts, split_of
from .distribute import split_like
from .layout import SparseMatrix
from .stored import Stored, as_matrix, as_stored, canonical, values_of

if TYPE_CHECKING:
    import pandas as pd


class Weights(Record):
    """The weights of a loss, in parts, so that no array as large as the data is needed.

    Functions in `jnmf.weights` return one, and every loss takes one as `weights=`. The weights of all the
    entries are `(rows.T @ columns) * entries`, where a part that is `None` is all ones.

    Attributes:
        rows: Weights for the samples, groups x samples. There is one group for plain weights of rows and
            columns, and there are several for a hold-out that hides different columns in different rows.
        columns: Weights for the features, groups x features.
        entries: Weights for single entries, as a dense or sparse matrix of samples x features.
        background: If `entries` is sparse, the weight of the entries that it does not store. `None` is zero.
        names: The names of the rows and columns, by which they are matched to those of the data.

    Example:
        ```python
        train, test = jnmf.weights.holdout(X, 0.1)
        hidden = np.asarray(test.entries) > 0
        ```
    """

    rows: Float[Array, "groups samples"] | None = None
    columns: Float[Array, "groups features"] | None = None
    entries: Stored | None = None
    background: Float[Array, ""] | None = None
    names: Names = eqx.field(static=True, default=NO_NAMES)

    def parts(self) -> dict[str, PyTree]:
        """Its arrays, under the names that files and checkpoints know."""
        return {name: getattr(self, name) for name in ("rows", "columns", "entries", "background")}

    def named(self, names: Names) -> "Weights":
        """With these `names` where it has none of its own."""
        sizes = tuple(None if part is None else part.shape[1] for part in (self.rows, self.columns))
        return replace(
            self, names=self.names.or_else(names, sizes if self.entries is None else self.entries.shape)
        )

    def in_order(self, wanted: Names) -> "Weights":
        """For an `X` with the `wanted` names, and from then on by position."""
        if not self.names:
            return self
        rows = places(self.names.rows, wanted.rows, "rows of the weights")
        columns = places(self.names.columns, wanted.columns, "columns of the weights")
        return Weights(
            None if self.rows is None else taken(self.rows, None, rows),
            None if self.columns is None else taken(self.columns, None, columns),
            None if self.entries is None else reordered(self.entries, rows, columns),
            self.background,
        )

    @property
    def tied_to_rows(self) -> bool:
        return self.rows is not None or self.entries is not None

    @property
    def can_miss_cells(self) -> bool:
        """Whether a cell can have no weight while others of its row and its column have some."""
        return self.entries is not None or (self.rows is not None and len(self.rows) > 1)

    def times(self, rows: AnyArray | None = None, columns: AnyArray | None = None) -> "Weights":
        """Multiplied by a number for each row, for each column, or both."""
        groups = max(1 if part is None else len(part) for part in (self.rows, self.columns))

        def scaled(own: Array | None, factors: AnyArray | None) -> PyTree:
            if factors is None:
                return own
            return factors[None].repeat(groups, axis=0) if own is None else own * factors[None]

        return replace(self, rows=scaled(self.rows, rows), columns=scaled(self.columns, columns))

    def by_groups(self, rows: AnyArray, columns: AnyArray) -> "Weights":
        """Multiplied by `rowsᵀ columns`, which have one line for each group. No cell is in two of those."""
        count = max(1 if part is None else len(part) for part in (self.rows, self.columns))

        def crossed(own: Array | None, lines: AnyArray) -> PyTree:
            own_lines = np.ones((count, 1), lines.dtype) if own is None else own
            return (own_lines[:, None] * lines[None]).reshape(-1, lines.shape[1])

        return replace(self, rows=crossed(self.rows, rows), columns=crossed(self.columns, columns))

    def on_devices_of(self, split: Split | None) -> "Weights":
        """With `entries` where the rows of `X` are."""
        return (
            self
            if self.entries is None
            else replace(self, entries=split_like(self.entries, split, "weights"))
        )

    def check(self, shape: tuple[int, ...], name: str = "weights") -> None:
        found = [
            *([] if self.entries is None else [("shape", self.entries.shape, shape)]),
            *([] if self.rows is None else [("rows", self.rows.shape[1], shape[0])]),
            *([] if self.columns is None else [("columns", self.columns.shape[1], shape[1])]),
        ]
        for what, given, needed in found:
            if given != needed:
                raise ValueError(
                    f"The {name} do not match X in {what}: {given} against {needed}. Build them "
                    "for this X, with one row per sample."
                )


def as_weights(weights: MatrixLike) -> Weights | None:
    """Read a `weights=` argument: a matrix, one row or column of one, or a pair of vectors."""
    if weights is None or isinstance(weights, Weights):
        return weights
    if isinstance(weights, tuple) and not isinstance(weights, Table):
        if len(weights) != 2 or any(w is not None and np.ndim(w) != 1 for w in weights):
            raise ValueError("A tuple of weights must be (per row, per column), each 1-D or None.")
        rows, columns = (None if w is None else non_negative(w, "weights")[None] for w in weights)
        return Weights(rows, columns, names=Names(*map(index_of, weights)))
    table = Table.of(weights)
    return _bare_weights(table.X).named(table.names)


def index_of(vector: MatrixLike) -> "pd.Index | None":
    """The names of a pandas Series."""
    return vector.index if hasattr(vector, "iloc") else None


def reordered(matrix: Stored, rows: np.ndarray | None, columns: np.ndarray | None) -> Stored:
    if rows is None and columns is None:
        return matrix
    if isinstance(matrix, SparseMatrix):
        return as_stored(taken(matrix.to_scipy(), rows, columns), densify=False)
    return (
        taken(matrix, rows, columns)
        if is_traced(matrix)
        else as_stored(taken(np.asarray(matrix), rows, columns))
    )


def _bare_weights(weights: MatrixLike) -> Weights:
    if not is_sparse(weights) and (split_of(weights) is None or 1 in weights.shape):
        weights = non_negative(
            weights.gathered() if isinstance(weights, ShardedMatrix) else weights, "weights"
        )
        if weights.ndim != 2:
            raise ValueError(
                f"weights must be 2-D like X, not of shape {weights.shape}. For one weight per "
                "sample pass (w, None), and for one per feature (None, w)."
            )
        if weights.shape[0] == 1:
            return Weights(columns=weights)
        if weights.shape[1] == 1:
            return Weights(rows=weights.T)
    return Weights(entries=non_negative_matrix(weights, "weights"))


def is_sparse(matrix: MatrixLike) -> bool:
    return isinstance(joined_parts(matrix), SparseMatrix) or scipy.sparse.issparse(matrix)


def non_negative_matrix(matrix: MatrixLike, name: str) -> Stored:
    """A dense or sparse matrix on the device, checked unless it is traced. Sparse stays sparse."""
    matrix = as_matrix(matrix, name, sharded=True)
    if split_of(matrix) is not None:
        values = values_of(matrix)
        if not is_traced(values) and not ((values >= 0) & (values < np.inf)).all():
            raise ValueError(f"{name} must be finite and non-negative, but some entries are not.")
        return as_stored(matrix)
    if not is_sparse(matrix):
        return as_stored(non_negative(matrix, name))
    stored = as_stored(matrix, densify=False)
    assert isinstance(stored, SparseMatrix)
    if not is_traced(stored):
        values = jax.device_get(stored.values)
        if not (values.min() >= 0 and values.max() < np.inf):
            entries = canonical(stored.to_scipy()).tocoo()
            i = np.argmax(~((entries.data >= 0) & (entries.data < np.inf)))
            raise out_of_range(name, (entries.row[i], entries.col[i]), entries.data[i])
    return stored


def read_adjacency(adjacency: MatrixLike) -> tuple[MatrixLike, "pd.Index | None"]:
    """The matrix, with its columns in the order of its rows, and the names of its nodes."""
    table = Table.of(adjacency)
    nodes = table.features if table.samples is None else table.samples
    return table.in_order(Names(None, nodes), "the adjacency"), nodes


def adjacency_in_order(adjacency: MatrixLike, nodes: "pd.Index | None") -> MatrixLike:
    matrix, own = read_adjacency(adjacency)
    return Table(matrix, own, own).in_order(Names(nodes, nodes), "the adjacency")


def check_symmetric(matrix: Stored, name: str) -> None:
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name} must be square, but has shape {matrix.shape}.")
    if is_traced(matrix) or split_of(matrix):
        return
    host = matrix.to_scipy() if isinstance(matrix, SparseMatrix) else np.asarray(matrix)
    gap = abs(host - host.T)
    if gap.max() > 1e-5 * host.max():
        i, j = np.unravel_index(gap.argmax(), gap.shape)
        raise ValueError(
            f"{name} must be symmetric, but [{i}, {j}] is {host[i, j]} and [{j}, {i}] is "
            f"{host[j, i]}. Pass (A + A.T) / 2, or the entrywise maximum of the two."
        )
