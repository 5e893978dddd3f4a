"""Arithmetic that every layer shares."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

Tree = TypeVar("Tree")

Factor = Float[Array, "rank rows"]
PerRow = Float[Array, " rows"]


def dot(subscripts: str, a: Array, b: Array) -> Array:
    """A product at full precision. JAX's default is TF32 on GPU and bfloat16 on TPU."""
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)


def gram(F: Array) -> Array:
    return dot("kn,ln->kl", F, F)


def diagonal_of(A: Array) -> Array:
    """As a column. Unlike `jnp.diag`, which gathers, it fuses with its neighbours."""
    return lax.slice_in_dim(A.reshape(-1, 1), 0, A.size, len(A) + 1)


def tiny(a: Array) -> float:
    return float(jnp.finfo(a.dtype).tiny)


def epsilon(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps)


@jax.custom_jvp
def quotient(a: Array, b: Array) -> Array:
    """`a / b`, with a derivative that never forms `b²`, which leaves float32's range early."""
    return a / b


@quotient.defjvp
def _quotient_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    ratio = quotient(*primals)
    return ratio, (tangents[0] - ratio * tangents[1]) / primals[1]


def divide(a: Any, b: Array, otherwise: Any = 0) -> Array:
    """`a / b` where `b` is positive, and `otherwise` elsewhere."""
    positive = b > 0
    return jnp.where(positive, quotient(jnp.asarray(a, b.dtype), jnp.where(positive, b, 1)), otherwise)


def indicator(a: Array) -> Array:
    return (a > 0).astype(a.dtype)


def root(a: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    return jnp.where(a > 0, jnp.sqrt(jnp.where(a > 0, a, 1)), 0)


def at_least(a: Array, floor: Any) -> Array:
    """`maximum`, whose derivative selects where `maximum`'s would multiply infinity by zero."""
    return jnp.where(a <= floor, floor, a)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
