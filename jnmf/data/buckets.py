"""Rounding shapes up with empty rows and columns, so that near shapes share their compiled programs."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import jax
import numpy as np
from jax import Array

from ..inputs import MatrixLike
from ..numerics import AnyArray
from .devices import ShardedMatrix
from .layout import bucket
from .stored import as_stored
from .weighting import Weights, is_sparse

# Padding may add this many cells, which cost a step some microseconds, or else a sixty-fourth of an axis.
SPARE_CELLS = 2**15
# What a row of a sparse matrix costs, in dense cells. It is mostly work on the factor.
SPARSE_ROW_CELLS = 64
# Arrays that are already on a device are copied for padding only up to this size.
COPIED_CELLS = 2**22

Shape = tuple[int, ...]


def padded_shape(X: MatrixLike, weights: Weights | None, axes: Collection[int]) -> tuple[int, int]:
    """The shape at which `X` is best stored, if its `axes` may grow."""
    shape, sparse = [int(X.shape[0]), int(X.shape[1])], is_sparse(X)
    arrays = [a for a in (X, weights and weights.entries) if isinstance(a, Array | ShardedMatrix)]
    if any(isinstance(a, ShardedMatrix) or a.committed or a.size > COPIED_CELLS for a in arrays):
        return shape[0], shape[1]
    for axis in axes:
        size, cells = shape[axis], SPARSE_ROW_CELLS if sparse else shape[1 - axis]
        affordable = 1 << max((SPARE_CELLS // cells).bit_length() - 1, 0)
        # A single sample is common enough to have programs of its own.
        coarse = 1 if size == 1 else max(32, 1 << max(size.bit_length() - 3, 0))
        shape[axis] = bucket(size, bits=7, least=min(affordable, coarse))
    return shape[0], shape[1]


def padded_weights(weights: Weights, shape: Shape, padded: Shape) -> Weights:
    """For a matrix that has grown from `shape`. The new cells have no weight."""
    if shape == padded:
        return weights
    weights = weights.times(*(np.ones(size, np.float32) for size in shape))
    entries = None if weights.entries is None else as_stored(weights.entries, shape=(padded[0], padded[1]))
    rows, columns = resized(weights.rows, padded[0]), resized(weights.columns, padded[1])
    return replace(weights, rows=rows, columns=columns, entries=entries)


def resized[Tree](tree: Tree, size: int, mode: Literal["constant", "edge"] = "constant") -> Tree:
    """Its arrays cut or padded, on the host, to `size` along their last axis. Single numbers stay."""

    def one(a: Array) -> AnyArray:
        if a.ndim == 0 or a.shape[-1] == size:
            return a
        if a.shape[-1] > size:
            return np.asarray(a)[..., :size]
        return np.pad(np.asarray(a), [(0, 0)] * (a.ndim - 1) + [(0, size - a.shape[-1])], mode)

    return jax.tree.map(one, tree)
