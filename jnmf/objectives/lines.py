"""Weighted least-squares fits to lines of numbers: rising, with one peak, or with few jumps.

Each takes targets `Z` and their weights `metric`, with one line in each row. The result consists of flat
pieces, each at a weighted mean, and is differentiated as that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from ..data import each_line, pick, place
from ..numerics import Real, with_derivative_of

Line = Float[Array, " length"]
Lines = Float[Array, "lines length"]


def as_piecewise(F: Array, pieces: Int[Array, "..."], Z: Array, metric: Array, force: ArrayLike = 0) -> Array:
    """`F`, with the derivative of a fit to `Z` whose numbered `pieces` stay flat, under a further `force`."""

    def totals(a: Array) -> Array:
        return jax.ops.segment_sum(a.ravel(), pieces.ravel(), F.size)[pieces]

    return with_derivative_of(F, totals(metric * (Z - F) - force) / totals(metric))


def _runs(F: Lines) -> Int[Array, "lines length"]:
    """A number for each run of equal entries."""
    begins = jnp.pad(F[:, 1:] != F[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    return begins.cumsum().reshape(F.shape) - 1


class Pool(NamedTuple):
    """Entries from number `first` on that share their weighted `mean`, about which they `scatter`."""

    first: Array
    mean: Array
    weight: Array
    scatter: Array


def _rising_prefixes(z: Line, weights: Line, low: ArrayLike, high: ArrayLike) -> tuple[Line, Line]:
    """For the best rising fit to the entries up to each one: its last level, and its squared error.

    This pools adjacent violators, as Stout (2008) does. Only the error knows of the limits on the levels.
    """

    def alone(i: Array) -> Pool:
        entry = jnp.minimum(i, len(z) - 1)
        return Pool(i, pick(z, entry), pick(weights, entry), jnp.zeros((), z.dtype))

    def advance(carry: tuple[Array, Pool, Array, Pool, Line]) -> tuple[Array, Pool, Array, Pool, Line]:
        i, pool, error_before, pools, errors = carry
        excess = pool.mean - jnp.clip(pool.mean, low, high)
        error = error_before + pool.scatter + pool.weight * excess * excess
        # An array that is read only after it has been written is not copied.
        pools, errors = jax.tree.map(lambda a, b: place(a, b, i), (pools, errors), (pool, error))
        last = jax.tree.map(lambda a: pick(a, jnp.maximum(pool.first - 1, 0)), pools)
        gap, weight = last.mean - pool.mean, last.weight + pool.weight
        move = gap * (
            jnp.minimum(last.weight, pool.weight) / weight
        )  # of the heavier one, which rounds least
        joined = Pool(
            last.first,
            jnp.where(last.weight > pool.weight, last.mean - move, pool.mean + move),
            weight,
            last.scatter + pool.scatter + jnp.maximum(last.weight, pool.weight) * move * gap,
        )
        violates = (pool.first > 0) & (gap > 0)
        pool = jax.tree.map(lambda a, b: jnp.where(violates, a, b), joined, alone(i + 1))
        error_before = jnp.where(pool.first > 0, pick(errors, jnp.maximum(pool.first - 1, 0)), 0)
        return jnp.where(violates, i, i + 1), pool, error_before, pools, errors

    first, blank = jnp.int32(0), jnp.zeros_like(z)
    start = first, alone(first), blank[0], Pool(blank.astype(jnp.int32), blank, blank, blank), blank
    *_, pools, errors = lax.while_loop(lambda carry: carry[0] < len(z), advance, start)
    return pools.mean, errors


def _least_ahead(levels: Line) -> Line:
    """A rising fit, from the last levels of its prefixes."""
    return lax.scan(lambda least, level: (jnp.minimum(least, level),) * 2, levels[-1], levels, reverse=True)[
        1
    ]


def rising(Z: Lines, metric: Lines) -> Lines:
    """Isotonic regression."""

    def fit(z: Line, weights: Line) -> Line:
        return _least_ahead(_rising_prefixes(z, weights, -jnp.inf, jnp.inf)[0])

    F = each_line(fit, *lax.stop_gradient((Z, metric)))
    return as_piecewise(F, _runs(F), Z, metric)


def peaked(Z: Lines, metric: Lines, low: ArrayLike, high: ArrayLike) -> Lines:
    """The fit that rises and then falls, and is best once it has been clipped to `low` and `high`."""
    count, (low, high) = len(Z), lax.stop_gradient((low, high))
    both_ways = (jnp.concatenate([a, a[:, ::-1]]) for a in lax.stop_gradient((Z, metric)))
    levels, errors = each_line(lambda z, weights: _rising_prefixes(z, weights, low, high), *both_ways)
    after = jnp.pad(errors[count:, ::-1][:, 1:], ((0, 0), (0, 1)))
    rises = jnp.arange(Z.shape[1])[None] <= (errors[:count] + after).argmin(axis=1, keepdims=True)
    fits = each_line(_least_ahead, jnp.where(jnp.concatenate([rises, ~rises[:, ::-1]]), levels, jnp.inf))
    F = jnp.where(rises, fits[:count], fits[count:, ::-1])
    return as_piecewise(F, _runs(F), Z, metric)


class Piece(NamedTuple):
    """A flat piece that begins at entry `first`, and has taken in those before entry `next`.

    Its level must lie between `low` and `high`, which the entries `low_at` and `high_at` have set.
    """

    first: Array
    next: Array
    total: Array
    weight: Array
    low: Array
    low_at: Array
    high: Array
    high_at: Array


def _taut_string(z: Line, weights: Line, strength: Real) -> Line:
    """A piece grows until no level keeps its summed residuals within `strength` (Condat 2013)."""
    last = len(z) - 1

    def begun(first: Array, total: Array) -> Piece:
        nothing, unbounded = jnp.zeros((), z.dtype), jnp.full((), jnp.inf, z.dtype)
        return Piece(first, first, total, nothing, -unbounded, first, unbounded, first)

    def advance(carry: tuple[Piece, Line]) -> tuple[Piece, Line]:
        (first, i, total, weight, low, low_at, high, high_at), levels = carry
        # Sums are taken about the piece's first entry, so that they do not cancel.
        origin, own = pick(z, first), pick(weights, i)
        total, weight = total + own * (pick(z, i) - origin), weight + own
        slack = jnp.where(i < last, strength, 0)
        least, most = (total - slack) / weight, (total + slack) / weight
        falls, rises = most < low, least > high
        levels = place(levels, origin + jnp.where(falls, low, jnp.where(rises, high, least)), first)
        grown = Piece(
            first,
            i + 1,
            total,
            weight,
            jnp.maximum(least, low),
            jnp.where(least >= low, i, low_at),
            jnp.minimum(most, high),
            jnp.where(most <= high, i, high_at),
        )
        following = begun(jnp.where(falls, low_at, high_at) + 1, jnp.where(falls, strength, -strength))
        return jax.tree.map(lambda a, b: jnp.where(falls | rises, a, b), following, grown), levels

    start = begun(jnp.int32(0), jnp.zeros((), z.dtype)), jnp.full_like(z, jnp.inf)
    _, levels = lax.while_loop(lambda carry: carry[0].next <= last, advance, start)
    return lax.scan(lambda level, new: (jnp.where(new == jnp.inf, level, new),) * 2, levels[0], levels)[1]


def flattened(Z: Lines, metric: Lines, strength: Real) -> Lines:
    """The `F` that minimises `½ Σ metric (F − Z)² + strength Σ |Fᵢ₊₁ − Fᵢ|`."""
    held = lax.stop_gradient(jnp.asarray(strength, Z.dtype))
    F = each_line(lambda z, weights: _taut_string(z, weights, held), *lax.stop_gradient((Z, metric)))
    jumps = jnp.pad(jnp.sign(jnp.diff(F)), ((0, 0), (1, 1)))
    return as_piecewise(F, _runs(F), Z, metric, -strength * jnp.diff(jumps))
