"""Arithmetic that every layer shares."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float, Int, PyTree

# Sums of many rounded terms are trusted to this many rounding errors of their size.
ROUNDING = 4

# A factor is stored as components x rows: `W.T`, or `H` for the transposed problem.
Factor = Float[Array, "rank rows"]
PerRow = Float[Array, " rows"]
PerComponent = Float[Array, "rank 1"]
Gram = Float[Array, "rank rank"]
# Single numbers, on a device or on the host.
Real = Float[Array, ""] | np.floating | float
Count = Int[Array, ""] | np.ndarray | np.int32
Flag = Bool[Array, ""] | np.ndarray | np.bool_
# An array on a device or on the host.
AnyArray = Array | np.ndarray


def dot(subscripts: str, a: Array, b: Array) -> Array:
    """A product at full precision. JAX's default is TF32 on GPU and bfloat16 on TPU."""
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)


def gram(F: Factor) -> Gram:
    return dot("kn,ln->kl", F, F)


def diagonal_of(A: Gram) -> PerComponent:
    """As a column. Unlike `jnp.diag`, which gathers, it fuses with its neighbours."""
    return lax.slice_in_dim(A.reshape(-1, 1), 0, A.size, len(A) + 1)


def cosines(A: Gram) -> Gram:
    """Between the vectors whose Gram matrix this is. Those of a zero vector are zero."""
    lengths = root(diagonal_of(A))
    return divide(divide(A, lengths), lengths.T)


def tiny(a: Array) -> float:
    return float(jnp.finfo(a.dtype).tiny)


def epsilon(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps)


@jax.custom_jvp
def quotient(a: Array, b: Array) -> Array:
    """`a / b`, with a derivative that never forms `b²`, which leaves float32's range early."""
    return a / b


@quotient.defjvp
def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    ratio = quotient(*primals)
    return ratio, (tangents[0] - ratio * tangents[1]) / primals[1]


def divide(a: ArrayLike, b: Array, otherwise: ArrayLike = 0) -> Array:
    """`a / b` where `b` is positive, and `otherwise` elsewhere."""
    positive = b > 0
    return jnp.where(positive, quotient(jnp.asarray(a, b.dtype), jnp.where(positive, b, 1)), otherwise)


def mean_of_positive(a: Array) -> Array:
    """Along the last axis. Empty rows and columns do not count, so that adding some changes no fit."""
    return divide(a.sum(axis=-1, keepdims=True), indicator(a).sum(axis=-1, keepdims=True))


def indicator(a: Array) -> Array:
    return (a > 0).astype(a.dtype)


def positive(curvature: Array) -> Array:
    """An entry that the loss does not see has next to no curvature, but must have some."""
    return jnp.where(curvature > 0, curvature, tiny(curvature) ** 0.5)


def root(a: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    return jnp.where(a > 0, jnp.sqrt(jnp.where(a > 0, a, 1)), 0)


def finite(a: Array) -> Array:
    """For what may have overflowed upwards, and will be multiplied by zero."""
    return jnp.minimum(a, jnp.finfo(a.dtype).max)


def at_least(a: Array, floor: ArrayLike) -> Array:
    """`maximum`, whose derivative selects where `maximum`'s would multiply infinity by zero."""
    return jnp.where(a <= floor, floor, a)


def at_most(a: Array, ceiling: ArrayLike) -> Array:
    return jnp.where(a >= ceiling, ceiling, a)


@jax.custom_jvp
def with_derivative_of(value: Array, other: Array) -> Array:
    """`value`, which changes as `other` does. Unless it is differentiated, `other` is never computed."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


def hashed_noise(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Numbers in [-1, 1) with no pattern. `jax.random` would add 0.2 s to every compilation."""
    row, column = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    mixed = (row + 1) * jnp.uint32(2654435761) + column
    for multiplier in (2246822507, 3266489909):
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
    return (mixed >> 8).astype(dtype) / 2**23 - 1


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
