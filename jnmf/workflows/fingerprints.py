"""Telling whether a call is the one that wrote a checkpoint."""

import dataclasses
import functools
import hashlib
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.sparse

from ..data import ShardedMatrix, SparseMatrix, canonical
from ..objectives import Function

PLAIN = str | bytes | int | float | np.generic | None
# Fields that format 1 did not have count only where they are not the default.
LATER_FIELDS = ("shrinks", "names")


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(parts, {}):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """What a value holds, as bytes, without the addresses that differ from run to run."""
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        yield f"{value.shape}".encode()
        yield np.ascontiguousarray(value).data
    elif isinstance(value, PLAIN):
        yield str(value).encode() + b"\0"
    elif not (inspect.isfunction(value) and id(value) in seen):
        seen[id(value)] = value
        for part in (type(value).__name__, *_contents(value)):
            yield from _pieces(part, seen)


def _contents(value: Any) -> Any:
    if scipy.sparse.issparse(value):
        csr = canonical(value)
        return csr.shape, csr.data, csr.indices, csr.indptr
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
    if isinstance(value, SparseMatrix):
        return _in_format_1(value, 1)
    if isinstance(value, ShardedMatrix) and isinstance(value.parts, SparseMatrix):
        return "SparseMatrix", *_in_format_1(value.parts, value.split.count), value.split
    if isinstance(value, eqx.Module):
        held = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return [part for field, part in held if field.name not in LATER_FIELDS or part != field.default]
    if isinstance(value, dict):
        return sorted(value.items(), key=lambda item: str(item[0]))
    return value if isinstance(value, list | tuple | np.ndarray) else ()


def _in_format_1(matrix: SparseMatrix, devices: int) -> tuple[Any, ...]:
    """Its fields as the format counts them: with 32-bit indices, and each device's chunks sorted.

    A class's name stands for the start of an instance, as it does in `_pieces`.
    """
    matrix = jax.device_get(matrix)
    rows = np.reshape(matrix.by_column.rows, (devices, -1))
    order = np.lexsort((rows.ravel(), np.arange(devices).repeat(rows.shape[1])))
    by_column, flip = jax.tree.map(lambda a: a[order], (matrix.by_column, matrix.flip))
    sides = (("Chunks", c.rows, c.columns.astype(np.int32), c.counts) for c in (matrix.by_row, by_column))
    return matrix.values, *itertools.chain(*sides), flip, matrix.shape


def surroundings(fit: Any) -> str:
    """A fingerprint of what a user's function reaches by name: data, and their other functions."""
    found: list[Any] = []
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


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _is_users(module: Any) -> bool:
    """Whether it is neither installed nor part of Python or jnmf."""
    name, file = getattr(module, "__name__", "__main__"), Path(getattr(module, "__file__", None) or "")
    return name.split(".")[0] not in (*sys.stdlib_module_names, "jnmf") and "site-packages" not in file.parts
