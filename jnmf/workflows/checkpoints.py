"""A folder that keeps each finished member of a sweep, so that a killed one can resume."""

import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy.sparse

from ..data import ShardedMatrix, SparseMatrix
from ..data.stored import canonical
from ..files import replacing
from ..fit import Fit
from ..objectives.custom import Function

FORMAT = 1
PLAIN = str | bytes | int | float | np.generic | None
FIELDS = ("W", "H", "value", "loss", "kkt", "steps", "_status", "_history")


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
        # Format 1 had no `shrinks`, so that counts only where it is not the default.
        names = (field.name for field in dataclasses.fields(value))
        return [getattr(value, name) for name in names if name != "shrinks" or not getattr(value, name)]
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


class Checkpoint:
    def __init__(self, folder: Any, identity: str) -> None:
        self.folder, expected = Path(folder), {"format": FORMAT, "sweep": identity}
        label = self.folder / "sweep.json"
        if not label.exists():
            if any(self.folder.glob("member-*.npz")):
                raise ValueError(f"{self.folder} holds fits but no sweep.json. Use an empty folder.")
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(label) as file:
                file.write(json.dumps(expected).encode())
        elif json.loads(label.read_text()) != expected:
            raise ValueError(
                f"{self.folder} holds a different sweep: the data, objective, grid, ranks, restarts, "
                "key or options have changed. Use another folder, or delete that one."
            )

    def load(self) -> Iterator[tuple[int, Fit]]:
        for path in self.folder.glob("member-*.npz"):
            with np.load(path) as file:
                yield (
                    int(path.stem.split("-")[1]),
                    Fit(**{name: file[name.strip("_")] for name in FIELDS}, state=None),
                )

    def save(self, index: int, fit: Fit) -> None:
        with replacing(self.folder / f"member-{index}.npz") as file:
            np.savez(file, **{name.strip("_"): getattr(fit, name) for name in FIELDS})
