"""Arithmetic that every layer shares."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .checks import on_cpu

Tree = TypeVar("Tree")

# The largest array that `choose` copies, and the most rows that `across` sums directly.
COPIED, MANY_ROWS = 2**20, 2**12


def dot(subscripts: str, a: Array, b: Array) -> Array:
    """A product at full precision. JAX's default is TF32 on GPU and bfloat16 on TPU."""
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)


def gram(F: Array) -> Array:
    return dot("kn,ln->kl", F, F)


def across(F: Array) -> Array:
    """The sum across components. Over many rows, JAX 0.10 finds it several times faster as a product."""
    if on_cpu() and F.shape[1] > MANY_ROWS:
        return dot("k,kn->n", jnp.ones(len(F), F.dtype), F)
    return F.sum(axis=0)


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


def choose(condition: Array, a: Tree, b: Tree) -> Tree:
    """`where` for whole pytrees. A `cond` has no kernels to compile, but needs room for its copies."""
    if any(leaf.size > COPIED for leaf in jax.tree.leaves(a)):
        return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
    return lax.cond(condition, lambda: a, lambda: b)


def alike(a: Any, b: Any) -> bool:
    """Whether two pytrees have one structure."""
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1
