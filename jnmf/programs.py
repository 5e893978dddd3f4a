"""Keeping few compiled programs. Each maps memory, and a process that runs out of maps is killed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .numerics import Tree, is_traced

# A program takes up to about 1,500 of the 65,530 maps that Linux allows by default.
KEPT = 32


class Programs:
    """A decorator like `jax.jit`. After `KEPT` traces in all, its functions drop their programs."""

    def __init__(self) -> None:
        self.traced = 0
        self.functions: list[Any] = []

    def __call__(self, fn: Callable[..., Any]) -> Any:
        @functools.wraps(fn)
        def counted(*arguments: Any) -> Any:
            self.traced += 1
            return fn(*arguments)

        compiled = jax.jit(counted)
        self.functions.append(compiled)

        @functools.wraps(fn)
        def call(*arguments: Any) -> Any:
            if self.traced >= KEPT:
                self.traced = 0
                for function in self.functions:
                    function.clear_cache()
            return compiled(*arguments)

        call.lower = compiled.lower  # type: ignore[attr-defined]
        return call


program = Programs()


COPIED = 2**20


def eagerly(jitted: Any, *arguments: Any) -> Any:
    """A concrete result for concrete arguments, even under `jit`."""
    result = jitted(*arguments)
    if is_traced(arguments) or not is_traced(result):
        return result
    return jitted.lower(*arguments).compile()(*arguments)


def choose(condition: Array, a: Tree, b: Tree) -> Tree:
    """`where` for whole pytrees. A `cond` has no kernels to compile, but needs room for its copies."""
    if any(leaf.size > COPIED for leaf in jax.tree.leaves(a)):
        return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
    return lax.cond(condition, lambda: a, lambda: b)


def alike(a: Any, b: Any) -> bool:
    """Whether two pytrees have one structure."""
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1
