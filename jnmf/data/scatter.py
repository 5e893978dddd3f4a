"""Making a CSR matrix dense on an accelerator, so that only its stored entries travel there."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from .platform import narrowed, put

# Entries go in pieces of one size, so that their number does not change the program.
PIECE = 2**22


@jax.ensure_compile_time_eval()
def scatter(matrix: scipy.sparse.csr_array, dtype: np.dtype) -> Array:
    size, values = min(PIECE, matrix.shape[0] * matrix.shape[1]), narrowed(matrix.data, dtype)
    dense = jnp.zeros(matrix.shape, dtype)
    for start in range(0, matrix.nnz, size):
        ends = np.clip(matrix.indptr[1:] - start, 0, size).astype(np.int32)
        piece = (
            matrix.indices[start : start + size].astype(np.int32, copy=False),
            values[start : start + size],
        )
        columns, entries = (put(a if len(a) == size else np.pad(a, (0, size - len(a)))) for a in piece)
        dense = _place(dense, ends, columns, entries)
    return dense


@jax.jit(donate_argnums=0)
def _place(dense: Array, ends: Array, columns: Array, entries: Array) -> Array:
    rows = jnp.searchsorted(ends, jnp.arange(len(entries), dtype=ends.dtype), "right", method="scan_unrolled")
    return dense.at[rows, columns].set(entries, mode="drop")  # padding lies past the last row
