"""Compiled programs, and the control flow between them.

Code that drives programs is written once and runs in two ways. With concrete input it is ordinary Python:
its numbers are NumPy's, and it skips what is not needed. Under a JAX transformation it is traced.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import find_top_trace
from jax.tree_util import PyTreeDef, register_static
from jaxtyping import PyTree

from .numerics import AnyArray, Flag, is_traced

NUMBERS = (Array, np.ndarray, np.generic, float)
# The largest array that `choose` copies.
COPIED = 2**20
# About how long a program may run before Python gets its turn, and with it Ctrl-C.
SECONDS_PER_CALL = 0.25


class Record(eqx.Module):
    """A module with Python's own attributes. Equinox's take microseconds each, which a small fit feels."""

    __getattribute__ = object.__getattribute__

    def but(self, **changes: PyTree) -> Self:
        """A copy with these fields changed. Unlike `replace`, it needs nothing of a subclass's `__init__`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self) | changes)
        return copy


@register_static
@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays and floats. What is left, such as integers and names, is static."""

    structure: PyTreeDef
    constants: tuple[Hashable, ...]  # its leaves, with `None` for each array

    def filled(self, arrays: Iterable[AnyArray]) -> PyTree:
        arrays = iter(arrays)
        return self.structure.unflatten([next(arrays) if leaf is None else leaf for leaf in self.constants])


def split_arrays(tree: PyTree) -> tuple[list[PyTree], Skeleton]:
    leaves, structure = jax.tree.flatten(tree)
    constants = tuple([None if isinstance(leaf, NUMBERS) else leaf for leaf in leaves])
    arrays = [leaf for leaf, constant in zip(leaves, constants, strict=True) if constant is None]
    return arrays, Skeleton(structure, constants)


class Programs:
    """A decorator like `jax.jit`, which keeps only the `count` programs that were used last.

    Each takes memory maps, and a process that runs out of those is killed. An argument that is returned
    unchanged is not copied.
    """

    def __init__(self, count: int) -> None:
        self.kept = functools.lru_cache(count)(self._new)

    @staticmethod
    def _new(fn: Callable[..., PyTree], skeleton: Skeleton, *types: Hashable) -> Callable[..., PyTree]:
        @functools.wraps(fn, ["__name__"])
        def on_arrays(*arrays: Array) -> PyTree:
            results, returned = split_arrays(fn(*skeleton.filled(arrays)))
            given = set(map(id, arrays))
            new = list({id(a): a for a in results if id(a) not in given}.values())
            places = {id(a): place for place, a in enumerate([*arrays, *new])}
            return new, returned, split_arrays([places[id(a)] for a in results])[1]

        return jax.jit(on_arrays)

    def __call__[Result, *Arguments](
        self, fn: Callable[[*Arguments], Result]
    ) -> Callable[[*Arguments], Result]:
        @functools.wraps(fn)
        def call(*arguments: *Arguments) -> Result:
            arrays, skeleton = split_arrays(arguments)
            types = [(getattr(a, "shape", ()), getattr(a, "dtype", float)) for a in arrays]
            new, returned, places = self.kept(fn, skeleton, *types)(*arrays)
            arrays += new
            return returned.filled([arrays[place] for place in places.constants])

        return call


# A stage of a fit takes 100 to 200 of the 65,530 maps that Linux allows, and a whole fit up to 1,500.
program, large_program = Programs(192), Programs(12)


with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())


def is_tracing() -> bool:
    """Whether this runs under a transformation, such as `jit`, `vmap` or `grad`."""
    return find_top_trace(()) not in (None, _NO_TRANSFORMATION)


def eager_if_concrete(*arguments: PyTree) -> contextlib.AbstractContextManager[object]:
    """Within this, concrete `arguments` give concrete results even under a transformation."""
    return contextlib.nullcontext() if is_traced(arguments) else jax.core.eval_context()


def array_module() -> ModuleType:
    """For the numbers that steer a fit. NumPy compiles nothing."""
    return jnp if is_tracing() else np


def fetch[Result](result: Result) -> Result:
    """A program's small result, for `array_module`. Unlike NumPy's conversion, this wait heeds Ctrl-C."""
    if not isinstance(result, Array) or is_tracing():
        return result
    return array_module().asarray(result.block_until_ready())


def as_jax(array: AnyArray) -> Array:
    """A result for users, which the host may have made."""
    return array if isinstance(array, Array) else jax.device_put(array)


def possibly(condition: Flag | bool) -> bool:
    """Whether `condition` holds, or is traced and so may."""
    if isinstance(condition, jax.core.Tracer):
        return True
    return bool(condition.block_until_ready() if isinstance(condition, Array) else condition)


def choose[Tree](condition: Flag, a: Tree, b: Tree) -> Tree:
    """`where` for whole pytrees. A `cond` has no kernels to compile, but needs room for its copies."""
    if not isinstance(condition, jax.core.Tracer):
        return a if condition else b
    if any(leaf.size > COPIED for leaf in jax.tree.leaves(a)):
        return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
    return lax.cond(condition, lambda: a, lambda: b)


def repeat_while[Tree](condition: Callable[[Tree], Flag], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
    if is_tracing():
        return lax.while_loop(condition, body, carry)
    while possibly(condition(carry)):
        carry = body(carry)
    return carry


def steps_per_call(steps: int, seconds: float) -> int:
    """How many steps a call may take, if these took so long. Processes must all make the same calls."""
    return 10 if jax.process_count() > 1 else max(int(max(steps, 1) * SECONDS_PER_CALL / seconds), 1)


def alike(a: PyTree, b: PyTree) -> bool:
    """Whether two pytrees have one structure."""
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


def same_shapes(a: PyTree, b: PyTree) -> bool:
    return alike(a, b) and all(jax.tree.leaves(jax.tree.map(lambda x, y: np.shape(x) == np.shape(y), a, b)))
