"""Joining `X` to its weights."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from .dense import Dense
from .devices import ShardedMatrix, joined_parts
from .layout import Chunks, Slots, SparseMatrix, take_slots
from .matrix import Matrix
from .sharded import Sharded
from .sparse import Entries, Outer, Sparse, ones
from .stored import Stored
from .weighting import Weights


def bind(X: Stored, weights: Weights | None = None, units: Weights | None = None) -> Matrix:
    """The operator for `X` under `weights`, with zero in every cell of weight zero.

    `units` give cells a unit of their own, for the sums that ask for it. They are never sparse.
    """
    if isinstance(X, ShardedMatrix):
        return _sharded(X, weights, units)
    if units is not None:
        matrix: Any = bind(
            X.todense() if isinstance(X, SparseMatrix) and units.entries is not None else X, weights
        )
        return replace(
            matrix, units=_outer(units, X) if isinstance(matrix, Sparse) else _broadcastable(units, X)
        )
    if weights is None:
        if isinstance(X, SparseMatrix):
            return _sparse([(X, Entries(X.by_row, X.values))], ones(X.shape, X.dtype))
        return Dense(X)
    outer = _outer(weights, X)
    entries: Any = None if weights.entries is None else weights.entries.astype(X.dtype)
    level = None if weights.background is None else weights.background.astype(X.dtype)
    if isinstance(X, SparseMatrix) and (entries is None or isinstance(entries, SparseMatrix)):
        return _weighted_sparse(X, outer, entries, level)
    if isinstance(entries, SparseMatrix):
        entries = entries.todense(0 if level is None else level)
    if entries is None or weights.rows is not None or weights.columns is not None:
        entries = outer.block(jnp.int32(0), X.shape[0]) * (1 if entries is None else entries)
    # Dense weights already take the room of a dense X, which is then the faster form.
    return Dense(_blank(X.todense() if isinstance(X, SparseMatrix) else X, entries), _blank(entries, entries))


def _broadcastable(units: Weights, X: Stored) -> Array:
    rows, columns = _outer(units, X)
    entries: Any = 1 if units.entries is None else units.entries.astype(X.dtype)
    if units.rows is None:
        return columns * entries
    return (
        rows.T if units.columns is None else Outer(rows, columns).block(jnp.int32(0), X.shape[0])
    ) * entries


def _sharded(X: ShardedMatrix, weights: Weights | None, units: Weights | None) -> Sharded:
    split = X.split
    spec = Weights(split.spec(1), P(), split.spec(), P())  # type: ignore[arg-type]
    specs = split.spec(), weights and spec, units and spec
    weights, units = (part and _by_device(X, part) for part in (weights, units))
    return Sharded(split.per_device(bind, specs, split.spec())(X.parts, weights, units), split)


def _by_device(X: ShardedMatrix, weights: Weights) -> Weights:
    split = X.split
    if isinstance(weights.entries, SparseMatrix):
        if isinstance(X.parts, SparseMatrix):
            raise ValueError("For a sharded sparse X, pass traced sparse weights through jnmf.shard first.")
        entries = weights.entries.todense(0 if weights.background is None else weights.background)
        weights = replace(weights, entries=split.padded(entries, 0), background=None)
    rows = weights.rows
    if rows is None and split.padding:
        rows = jnp.ones((1 if weights.columns is None else len(weights.columns), split.rows), X.dtype)
    return replace(
        weights, rows=None if rows is None else split.padded(rows, 1), entries=joined_parts(weights.entries)
    )


def _blank(values: Array, weights: Array) -> Array:
    return jnp.where(weights > 0, values, 0)


def _outer(weights: Weights, X: Stored) -> Outer:
    given, default = (weights.rows, weights.columns), ones((X.shape[0], X.shape[1]), X.dtype)
    return Outer(*(d if w is None else w.astype(X.dtype) for w, d in zip(given, default, strict=True)))


def _weighted_sparse(
    X: SparseMatrix, outer: Outer, entries: SparseMatrix | None, level: Array | None
) -> Sparse:
    def weighted(chunks: Chunks, outer: Outer, values: Slots, own: Slots | int, counted: Array) -> Entries:
        scale = jnp.where(counted, outer.at(chunks.rows, chunks.columns), 0)
        weight = scale * own
        kept = _blank(weight, weight)
        covered = kept if entries is None else None if level is None else scale * level
        return Entries(chunks, _blank(values, weight), kept, covered)

    def part(
        owner: SparseMatrix, values: Slots, own: Slots | int, counted: Array
    ) -> tuple[SparseMatrix, Entries]:
        return owner, weighted(owner.by_row, outer, values, own, counted)

    if entries is None:  # each side is weighted on its own, which a frozen matrix allows too
        by_row = weighted(X.by_row, outer, X.values, 1, X.by_row.stored)
        by_column = weighted(X.by_column, outer.T, X.turned(X.values), 1, X.by_column.stored)
        return Sparse((by_row,), (by_column,), outer, X.shape)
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
        Entries(owner.by_column, *(a if a is None else owner.turned(a) for a in part[1:]))  # type: ignore[arg-type]
        for owner, part in parts
    )
    return Sparse(tuple(part for _, part in parts), turned, background, parts[0][0].shape)
