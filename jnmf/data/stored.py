"""From what users hold to what crosses `jit`: a JAX array, a `SparseMatrix` or a `ShardedMatrix`."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import scipy.sparse
from jax import Array

from ..inputs import HostMatrix, MatrixLike, Table, as_real, check_indices, float_type
from ..numerics import is_traced
from .devices import ShardedMatrix
from .layout import SparseMatrix, lay_out
from .limits import require_memory
from .platform import adopt, narrowed, on_cpu, put
from .scatter import scatter

Stored = Array | SparseMatrix | ShardedMatrix

# Dense products overtake sparse ones near this share of stored entries, for either loss.
DENSE_IS_FASTER = 0.1
# From this share on, a dense matrix is no larger than the sparse layout.
DENSE_IS_SMALLER = 0.25
SMALL_CELLS = 2**25


def prepare(X: MatrixLike) -> Stored:
    """Convert a matrix once to the form in which jnmf computes with it.

    The result is accepted wherever `X` is. Use it to pass a SciPy sparse matrix into a function under
    `jax.jit`, or to avoid converting the same data for each of many fits. Names of rows and columns are
    dropped.

    Args:
        X: A matrix in any form that `factorize` takes.

    Returns:
        A `SparseMatrix` if `X` is sparse, and a JAX array if it is dense. A result of `shard` stays as it is.

    Example:
        ```python
        import scipy.sparse

        prepared = jnmf.prepare(scipy.sparse.csr_array(X))
        ```
    """
    return as_stored(as_matrix(X, "X", sharded=True), densify=False)


def as_matrix(X: MatrixLike, name: str, sharded: bool = False) -> MatrixLike:
    """`X` as something with a shape and a real dtype, checked but not yet copied. Its labels are dropped."""
    X = X if isinstance(X, Stored) else Table.of(X).X
    if isinstance(X, ShardedMatrix):
        if not sharded:
            raise ValueError(f"{name} cannot be sharded here. Pass the matrix itself, or use factorize.")
    elif scipy.sparse.issparse(X):
        as_real(np.zeros(0, X.dtype), name)
        check_indices(X, name)
    elif not isinstance(X, SparseMatrix):
        X = as_real(X, name)
    check_shape(X.shape, name)
    return X


def check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"{name} must be 2-D, but has shape {shape}. Reshape it to one row per sample: "
            f"{name}.reshape(1, -1) for one sample, {name}.reshape(len({name}), -1) for images."
            + (" To fit each matrix of a stack, use jax.vmap." if len(shape) == 3 else "")
        )
    if 0 in shape:
        raise ValueError(f"{name} is empty: its shape is {shape}. It needs a row and a column.")


def stored_bytes(X: MatrixLike) -> float:
    """What a result of `as_matrix` takes on one device."""
    itemsize = float_type(X.dtype).itemsize
    if scipy.sparse.issparse(X):
        return X.nnz * (12 + 2 * itemsize) + 8 * sum(X.shape)
    if isinstance(X, Stored):
        return 0
    return float(X.shape[0]) * X.shape[1] * itemsize


def as_stored(
    X: MatrixLike,
    densify: bool = True,
    sizes: np.ndarray | None = None,
    frozen: bool = False,
    shape: tuple[int, int] | None = None,
) -> Stored:
    """Put a result of `as_matrix` on the device; a sparse one as dense if that is fast and small.

    Empty rows and columns fill it up to `shape`. `sizes` and `frozen` are those of the sparse layout.
    """
    dtype, grows = float_type(X.dtype), shape not in (None, X.shape)
    if grows and isinstance(X, SparseMatrix):
        return replace(X.astype(dtype), shape=shape or X.shape)
    if isinstance(X, Stored) and not grows:
        return X if X.dtype == dtype else X.astype(dtype)
    require_memory(stored_bytes(X), f"A {X.shape[0]:,} x {X.shape[1]:,} matrix")
    if scipy.sparse.issparse(X):
        X = canonical(X)
        dense = densify and better_dense(X)
        if shape is not None and grows:
            X = scipy.sparse.csr_array(
                (X.data, X.indices, np.pad(X.indptr, (0, shape[0] - X.shape[0]), "edge")), shape
            )
        if not dense:
            return adopt(lay_out(X, dtype, sizes, frozen))
        if not on_cpu():
            return scatter(X, dtype)
        X = X.toarray()
    cast = narrowed(np.asarray(X), dtype, shape)
    return put(cast, ours=not np.may_share_memory(cast, X))


def better_dense(X: scipy.sparse.csr_array) -> bool:
    cells = X.shape[0] * X.shape[1]
    return X.nnz >= cells * (DENSE_IS_FASTER if cells <= SMALL_CELLS or not on_cpu() else DENSE_IS_SMALLER)


def values_of(X: Stored) -> Array:
    """Its one array of floats, however it is stored."""
    return jax.tree.leaves(X)[0]


def with_values(X: Stored, values: Array) -> Stored:
    return eqx.tree_at(values_of, X, values)


def canonical(X: HostMatrix) -> scipy.sparse.csr_array:
    """CSR with sorted indices and no duplicates. The input is never modified."""
    check_indices(X, "The matrix")
    if X.dtype.kind != "f" and not getattr(X, "has_canonical_format", False):
        X = type(X)(X, dtype=float)  # before duplicates are summed, or small integers overflow
    X = scipy.sparse.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def on_host(X: MatrixLike, name: str = "X") -> HostMatrix:
    """A finite float64 NumPy array or CSR matrix, for the builders that run outside JAX."""
    X = as_matrix(X, name)
    if is_traced(X):
        raise ValueError(f"This function needs the values of {name}. Call it outside jit, vmap and grad.")
    X = X.to_scipy() if isinstance(X, SparseMatrix) else X
    X = canonical(X).astype(float) if scipy.sparse.issparse(X) else np.asarray(X, float)
    if not np.isfinite(X.data if scipy.sparse.issparse(X) else X).all():
        raise ValueError(
            f"{name} holds NaN or infinity, which this function cannot use. Fill those in first."
        )
    return X
