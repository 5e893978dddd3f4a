"""Telling whether a call is the one that wrote a checkpoint, by what the user passed to it."""

import dataclasses
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.sparse

from ..data import ShardedMatrix, SparseMatrix, Weights, as_source, canonical
from ..objectives import Function, Objective, recipe

PLAIN = str | bytes | int | float | np.generic | None


def fingerprint(*parts: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(parts, {}):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, seen: dict[int, object]) -> Iterator[bytes | memoryview]:
    """What a value holds, as bytes, without the addresses that differ from run to run."""
    value = as_source(value) if isinstance(value, SparseMatrix | ShardedMatrix) else value
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        yield f"{value.shape}".encode()
        yield np.ascontiguousarray(value).data
    elif isinstance(value, PLAIN):
        yield str(value).encode() + b"\0"
    elif not (inspect.isfunction(value) and id(value) in seen):
        seen[id(value)] = value
        for part in ("(", *_contents(value), ")"):
            yield from _pieces(part, seen)


def _contents(value: Any) -> Iterable[object]:
    if scipy.sparse.issparse(value):
        csr = canonical(value)
        return csr.shape, csr.data, csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    if hasattr(value, "to_numpy"):
        return (value.to_numpy(),)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.iscode(value):
        return value.co_code, value.co_names, value.co_consts
    if inspect.isfunction(value):
        outer = inspect.getclosurevars(value)
        data = {
            k: v
            for k, v in outer.globals.items()
            if isinstance(v, PLAIN) or hasattr(v, "nnz") or isinstance(v, np.ndarray | jax.Array)
        }
        return value.__code__, value.__defaults__, value.__kwdefaults__, dict(outer.nonlocals), data
    if isinstance(value, Function):
        return value.source, value.arrays
    if isinstance(value, Objective):
        return [recipe(term) for term in value.terms]
    if isinstance(value, Weights):
        return (value.parts(),)
    if isinstance(value, eqx.Module):  # such as a solver, whose name and fields are public
        own = [kind for kind in type(value).__mro__ if _is_users(inspect.getmodule(kind))]
        code = [
            {k: v for k, v in vars(kind).items() if inspect.isfunction(v) and k[0] != "_"} for kind in own
        ]
        return (
            type(value).__name__,
            code,
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
        )
    if isinstance(value, dict):
        return sorted(value.items(), key=lambda item: str(item[0]))
    return value if isinstance(value, list | tuple | np.ndarray) else (type(value).__name__,)


def surroundings(fit: object) -> str:
    """A fingerprint of what a user's function reaches by name: data, and their other functions."""
    found: list[object] = []
    seen: set[int] = set()

    def reach(value: Any, names: set[str]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, functools.partial):
            reach(value.func, names)
        elif inspect.isfunction(value):
            if _is_users(inspect.getmodule(value)):
                found.append(value)
                names = _names_in(value.__code__)
                outer = {**value.__globals__, **inspect.getclosurevars(value).nonlocals}
                for name in sorted((names | set(value.__code__.co_freevars)) & set(outer)):
                    reach(outer[name], names)
        elif inspect.ismodule(value) or inspect.isclass(value) or hasattr(value, "__dict__"):
            if hasattr(value, "to_numpy") or scipy.sparse.issparse(value) or isinstance(value, eqx.Module):
                found.append(value)
            elif _is_users(inspect.getmodule(value)) or (not callable(value) and not inspect.ismodule(value)):
                for name in sorted(names & set(vars(value))):
                    reach(vars(value)[name], names)
        else:
            found.append(value)

    reach(fit, set())
    return fingerprint(found)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _is_users(module: ModuleType | None) -> bool:
    """Whether it is neither installed nor part of Python or jnmf."""
    name, file = getattr(module, "__name__", "__main__"), Path(getattr(module, "__file__", None) or "")
    return name.split(".")[0] not in (*sys.stdlib_module_names, "jnmf") and "site-packages" not in file.parts
