"""Updating arrays in place, a tile of rows at a time. Rows lie along the last axis."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def window(a: Array, start: Array, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, start, size, axis, allow_negative_indices=False)


# One entry or line of an array, and the array with that one replaced. The number is known to be in range.
pick = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
place = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def _by_row(a: ArrayLike) -> bool:
    return jnp.shape(a)[-1:] not in ((), (1,))


class Rows(NamedTuple):
    """`size` rows from number `start`."""

    start: Array
    size: int

    def of[Tree](self, tree: Tree) -> Tree:
        """Their part of each array. What is the same for all rows stays whole."""
        return jax.tree.map(lambda a: window(a, self.start, self.size, a.ndim - 1) if _by_row(a) else a, tree)


def in_tiles[Tree](fn: Callable[[Rows, Tree], Tree], tree: Tree, count: int, size: int) -> Tree:
    """`fn` updates the part of `tree` that belongs to a tile of `size` rows, out of `count`.

    What is the same for all rows goes to each tile as it was, and comes back from the last.
    """

    def tile(i: Array | int) -> Rows:
        return Rows(jnp.minimum(i * size, count - size), size)

    def read(i: Array | int, result: Tree) -> Tree:
        return tile(i).of(jax.tree.map(lambda first, now: now if _by_row(now) else first, tree, result))

    def update(i: Array, carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        (result, given), rows = carry, tile(i)
        # The last tile overlaps the one before it, whose rows are already done.
        fresh = rows.start + jnp.arange(size) >= i * size

        def put(whole: Array, old: Array, new: Array) -> Array:
            if not _by_row(whole):
                return new
            kept = jnp.where(jnp.broadcast_to(fresh, new.shape), new, old)
            return lax.dynamic_update_slice_in_dim(whole, kept, rows.start, -1)

        # A tile is read in the turn before its own, or XLA copies whole arrays so as not to overwrite it.
        result = jax.tree.map(put, result, given, fn(rows, given))
        return result, read(i + 1, result)

    return lax.fori_loop(0, -(-count // size), update, (tree, read(0, tree)))[0]
