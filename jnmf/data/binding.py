"""Joining `X` to its weights, and checking the entries that then count."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .checks import is_traced, position, readable
from .dense import Dense
from .layout import Slots, SparseMatrix, take_slots
from .matrix import Matrix
from .sparse import Entries, Outer, Sparse, ones
from .stored import Stored
from .weighting import Weights

REMEDIES = {
    "NaN": "To treat NaN as missing, give the loss weights=jnmf.weights.observed(X).",
    "infinite in {}": "Remove or rescale such values, or give them weight zero.",
    "negative": "Use data that is not centred or, for noisy measurements, pass allow_negative=True.",
}


def bind(X: Stored, weights: Weights | None = None) -> Matrix:
    """The operator for `X` under `weights`, with zero in every cell of weight zero."""
    if weights is None:
        if isinstance(X, SparseMatrix):
            return _sparse([(X, Entries(X.by_row, X.values))], ones(X.shape, X.dtype))
        return Dense(X)
    outer = _outer(weights, X)
    entries = None if weights.entries is None else weights.entries.astype(X.dtype)
    level = None if weights.background is None else weights.background.astype(X.dtype)
    if isinstance(X, SparseMatrix) and (entries is None or isinstance(entries, SparseMatrix)):
        return _weighted_sparse(X, outer, entries, level)
    if isinstance(entries, SparseMatrix):
        entries = entries.todense(0 if level is None else level)
    if entries is None or weights.rows is not None or weights.columns is not None:
        entries = outer.block(jnp.int32(0), X.shape[0]) * (1 if entries is None else entries)
    # Dense weights already take the room of a dense X, which is then the faster form.
    return Dense(_blank(X.todense() if isinstance(X, SparseMatrix) else X, entries), _blank(entries, entries))


def _blank(values: Array, weights: Array) -> Array:
    return jnp.where(weights > 0, values, 0)


def _outer(weights: Weights, X: Stored) -> Outer:
    given, default = (weights.rows, weights.columns), ones((X.shape[0], X.shape[1]), X.dtype)
    return Outer(*(d if w is None else w.astype(X.dtype) for w, d in zip(given, default, strict=True)))


def _weighted_sparse(
    X: SparseMatrix, outer: Outer, entries: SparseMatrix | None, level: Array | None
) -> Sparse:
    def part(owner: SparseMatrix, values: Slots, own: Any, counted: Array) -> tuple[SparseMatrix, Entries]:
        chunks = owner.by_row
        scale = jnp.where(counted, outer.at(chunks.rows, chunks.columns), 0)
        weight = scale * own
        covered = None if level is None else scale * level
        return owner, Entries(chunks, _blank(values, weight), _blank(weight, weight), covered)

    if entries is None:
        level = jnp.ones((), X.dtype)
        return _sparse([part(X, X.values, 1, X.by_row.stored)], outer)
    in_X = X.by_row.find(entries.by_row)
    if level is None:
        values = take_slots(X.values, in_X)
        return _sparse([part(entries, values, entries.values, entries.by_row.stored)], None)
    own = take_slots(entries.values, entries.by_row.find(X.by_row), level)
    only_weighted = entries.by_row.stored & (in_X < 0)
    parts = [
        part(entries, jnp.zeros_like(entries.values), entries.values, only_weighted),
        part(X, X.values, own, X.by_row.stored),
    ]
    return _sparse(parts, Outer(outer.rows * level, outer.columns))


def _sparse(parts: list[tuple[SparseMatrix, Entries]], background: Outer | None) -> Sparse:
    turned = tuple(
        Entries(owner.by_column, *(a if a is None else take_slots(a, owner.flip) for a in part[1:]))  # type: ignore[arg-type]
        for owner, part in parts
    )
    return Sparse(tuple(part for _, part in parts), turned, background, parts[0][0].shape)


@jax.jit
def _counted(X: Stored, weights: Weights | None) -> Any:
    """The values that count, and for sparse data where they are."""
    matrix = bind(X, weights)
    if isinstance(matrix, Dense):
        return matrix.values, None
    assert isinstance(matrix, Sparse)
    return matrix.parts[-1].values, matrix.parts[-1].chunks


@jax.ensure_compile_time_eval()
def check_entries(X: Stored, weights: Weights | None, allow_negative: bool) -> Any:
    """Raise for entries that cannot be fitted. If they are traced, return whether they can."""
    values: Any
    values, chunks = (X.values, X.by_row) if isinstance(X, SparseMatrix) else (X, None)
    limits = np.finfo(X.dtype)
    # Sums of squares, and squares of small residuals, must stay in range.
    largest = np.sqrt(float(limits.max) / 10 / values.size)
    smallest = np.sqrt(float(limits.tiny)) * 1e5

    def acceptable(values: Any) -> Any:
        low, high = values.min(), values.max()
        signs = (low >= -largest) if allow_negative else (low >= 0)
        visible = (high >= smallest) | (low <= -smallest) | ((high == 0) & (low == 0))
        return signs & (high <= largest) & visible

    if not is_traced(X) and acceptable(readable(values)):
        return True
    if weights is not None:
        values, chunks = _counted(X, weights)
    if is_traced(values):
        return acceptable(values) & ~jnp.isnan(values).any()
    values = np.asarray(values)
    if acceptable(values):
        return True

    negative = (values < 0) & (not allow_negative)
    for what, bad in zip(REMEDIES, (np.isnan(values), np.isinf(values), negative), strict=True):
        if bad.any():
            i, j = np.argwhere(bad)[0]
            index = (i, j) if chunks is None else (chunks.rows[i], chunks.columns[i, j])
            raise ValueError(
                f"X{position(index)} is {what.format(X.dtype)} ({bad.sum():,} such entries in all). "
                + REMEDIES[what]
            )
    raise ValueError(
        f"The largest entry of X is {np.abs(values).max():.1e}, but {X.dtype} can fit only "
        f"{smallest:.0e} to {largest:.0e} at this size. Rescale X, or use float64 with JAX's x64 mode."
    )
