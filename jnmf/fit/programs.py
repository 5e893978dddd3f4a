"""Keeping few compiled programs. Each maps memory, and a process that runs out of maps is killed."""

import functools
from collections.abc import Callable
from typing import Any

import jax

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
