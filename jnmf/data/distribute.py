"""Putting each device's rows on that device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array
from jax.sharding import Mesh, get_mesh

from ..inputs import HostMatrix, MatrixLike, float_type
from ..numerics import is_traced
from .devices import ShardedMatrix, Split
from .layout import SparseMatrix, lay_out, layout_sizes
from .limits import require_memory
from .platform import narrowed, put
from .sources import as_source, filled_up, read_rows
from .stored import Stored, stored_bytes


def shard(
    X: MatrixLike, mesh: Mesh | None = None, axis: str | Sequence[str] | None = None, *, pad: bool = False
) -> ShardedMatrix:
    """Split the rows of a matrix over several devices, so that they share the work of one fit.

    The result can be the data for `factorize` and `transform`, or the weights or the graph that go with such
    data. Under `jax.distributed`, every process calls this function and reads only the rows for its own
    devices.

    Args:
        X: A dense or sparse matrix with any number of rows. It may be an array, a memory map, an HDF5
            dataset, an AnnData, or any object that has a `shape` and gives rows as `X[start:stop]`.
        mesh: The `jax.sharding.Mesh` of the devices, with explicit or automatic axes. The default is the mesh
            set by `jax.set_mesh`, or else one with all the devices of all the processes.
        axis: The name of the mesh's axis to split along, or several names. The default is all of them.
        pad: Whether to append empty rows until every device has equally many. JAX can keep an array split
            only in equal parts, so with uneven parts a fit ends by assembling all of `W` on every device.

    Returns:
        A `ShardedMatrix`.

    Example:
        ```python
        sharded = jnmf.shard(X)  # pass this to factorize in place of X
        ```
    """
    if is_traced(X):
        raise ValueError("shard cannot take a traced X. Call it outside jit, vmap and grad.")
    if mesh is None:
        mesh = Mesh(np.array(jax.devices()), ("rows",)) if get_mesh().empty else get_mesh()
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}.")
    axes = mesh.axis_names if axis is None else (axis,) if isinstance(axis, str) else tuple(axis)
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"axis must be among the mesh's axes, {mesh.axis_names}, not {axis!r}.")
    source = as_source(X)
    matrix = _place(source, Split(mesh, tuple(axes), int(source.shape[0])))
    split = matrix.split
    return replace(matrix, split=replace(split, rows=split.rows + split.padding)) if pad else matrix


def split_like(matrix: Stored, split: Split | None, name: str) -> Stored:
    """Weights or a graph, with their rows where those of `X` are."""
    if split is None:
        if isinstance(matrix, ShardedMatrix):
            raise ValueError(f"Only over the rows of a sharded X can {name} be sharded. Pass it as it was.")
        return matrix
    if isinstance(matrix, ShardedMatrix):
        if (matrix.split.axes, matrix.split.mesh.shape) != (split.axes, split.mesh.shape):
            raise ValueError(f"{name} and X are sharded differently. Give jnmf.shard one mesh for both.")
        return matrix
    if isinstance(matrix, Array):
        if is_traced(matrix) or not isinstance(split.mesh, Mesh) or len(matrix.devices()) > 1:
            return ShardedMatrix(split.padded(matrix, 0), split)
    elif is_traced(matrix):
        return matrix  # its layout cannot be redone, so every device has all of it
    with jax.ensure_compile_time_eval():
        return _place(as_source(np.asarray(matrix) if isinstance(matrix, Array) else matrix), split)


def _place(source: MatrixLike, split: Split) -> ShardedMatrix:
    concrete = isinstance(split.mesh, Mesh)
    owners: dict[Any, int] = dict(enumerate(range(split.count)))
    if concrete:
        places: Any = split.sharding.addressable_devices_indices_map((split.count,))
        owners = {device: index[0].start or 0 for device, index in places.items()}
    runs = {i: _read_run(source, split, i) for i in sorted(set(owners.values()))}
    some = next(iter(runs.values()))
    dtype = float_type(some.dtype)
    require_memory(max(map(stored_bytes, runs.values())), f"A device's {split.each:,} rows")
    parts: dict[int, np.ndarray | SparseMatrix]
    if scipy.sparse.issparse(some):
        sizes = np.max([layout_sizes(run) for run in runs.values()], axis=0)
        if concrete and not split.sharding.is_fully_addressable:
            from jax.experimental.multihost_utils import process_allgather

            sizes = process_allgather(sizes).max(axis=0)
        parts = {i: lay_out(runs.pop(i), dtype, sizes) for i in list(runs)}
    else:
        parts = {i: narrowed(np.asarray(runs.pop(i)), dtype) for i in list(runs)}

    def join(*pieces: np.ndarray) -> Array:
        if not concrete:  # under `jit` the devices are unknown, and the program hands the pieces out
            return put(np.concatenate(pieces), ours=True)
        placed = [put(piece, device=device) for piece, device in zip(pieces, owners, strict=True)]
        shape = (split.count * len(pieces[0]), *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split.sharding, placed)

    joined: Array | SparseMatrix = jax.tree.map(join, *(parts[i] for i in owners.values()))
    return ShardedMatrix(joined, split)


def _read_run(source: MatrixLike, split: Split, index: int) -> HostMatrix:
    """The rows of one device, with zeros past the last."""
    start, stop = (min(i * split.each, split.rows) for i in (index, index + 1))
    return filled_up(read_rows(source, min(start, stop - 1), stop), split.each, stop - start)
