"""A matrix whose rows are split over devices, and how programs on it are run.

Only products with `X` are written per device. All else sees whole factors, which XLA partitions.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, reshard, use_abstract_mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ..inputs import HostMatrix, MatrixLike
from ..programs import Record, is_tracing, large_program, split_arrays
from .layout import SparseMatrix

# Picks the arrays of a result that have an entry for each sample.
BySample = Callable[[PyTree], PyTree]


def devices_own(parts: PyTree) -> PyTree:
    """A `BySample` for arrays that are the devices' own parts, one after the other."""
    return parts


@dataclass(frozen=True)
class Split:
    """`rows` in equal runs along the `axes` of a mesh. The last runs are filled up with padding."""

    mesh: Mesh | AbstractMesh
    axes: tuple[str, ...]
    rows: int

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def each(self) -> int:
        return -(-self.rows // self.count)

    @property
    def padding(self) -> int:
        return self.each * self.count - self.rows

    def spec(self, axis: int = 0) -> P:
        return P(*[None] * axis, self.axes)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec())

    def padded(self, a: Array, axis: int, value: float = 0) -> Array:
        widths = [(0, self.padding * (i == axis)) for i in range(a.ndim)]
        return jnp.pad(a, widths, constant_values=value) if self.padding else a

    def trimmed(self, a: Array) -> Array:
        return lax.slice_in_dim(a, 0, self.rows, axis=-1)

    def per_device[Result](
        self, fn: Callable[..., Result], inputs: PyTree, outputs: PyTree
    ) -> Callable[..., Result]:
        return jax.shard_map(fn, in_specs=inputs, out_specs=outputs, check_vma=False)

    def run[Result](
        self, fn: Callable[..., Result], by_sample: BySample | None, *arguments: PyTree
    ) -> Result:
        """Call `fn` with automatic axes. Of its result, only the arrays that `by_sample` picks stay split."""
        mesh = self.mesh.abstract_mesh
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        parts = by_sample is devices_own

        def spec(a: Array) -> P:
            if parts:
                return self.spec()
            return self.spec(a.shape.index(self.rows)) if self.rows in a.shape else P()

        def specs(result: Result, split: bool = True) -> PyTree:
            own = set(map(id, jax.tree.leaves(by_sample(result)))) if by_sample and split else ()
            return jax.tree.map(lambda a: spec(a) if id(a) in own else P(), result)

        # An array that outlives a program cannot have runs of different lengths.
        even = parts or not self.padding
        typed = even and set(self.axes) <= set(mesh.explicit_axes)
        if not is_tracing():
            with jax.set_mesh(untyped := Mesh(self.mesh.devices, mesh.axis_names)):
                result = fn(*jax.tree.map(functools.partial(_moved, untyped), arguments))
            wanted = specs(result, typed if mesh.explicit_axes else even)
            return jax.tree.map(functools.partial(_moved, self.mesh), result, wanted)
        with use_abstract_mesh(automatic):
            arrays, skeleton = split_arrays(arguments)
            result = fn(*skeleton.filled(reshard(arrays, P()) if mesh.explicit_axes else arrays))
            placed = lax.with_sharding_constraint(result, specs(result))
        with use_abstract_mesh(mesh):
            return reshard(placed, specs(result, typed)) if mesh.explicit_axes else placed


def _moved(mesh: Mesh | AbstractMesh, a: Array, spec: P | None = None) -> Array:
    """An array that lies on the devices of `mesh` under that mesh, and anything else as it is."""
    if not isinstance(a, Array) or not isinstance(a.sharding, NamedSharding):
        return a
    return jax.device_put(a, NamedSharding(mesh, a.sharding.spec if spec is None else spec))


class ShardedMatrix(Record):
    """A matrix whose rows are split over several devices, as `shard` returns it.

    Attributes:
        parts: The data. Each of its arrays holds the devices' parts one after the other.
        split: The mesh and the axes over which the rows are split.
        shape: The numbers of rows and columns of the whole matrix.

    Example:
        ```python
        sharded = jnmf.shard(X)
        assert np.array_equal(sharded.gathered(), X)
        ```
    """

    parts: Array | SparseMatrix
    split: Split = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.split.rows, self.parts.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.parts.dtype

    def astype(self, dtype: DTypeLike) -> "ShardedMatrix":
        return replace(self, parts=self.parts.astype(dtype))

    def gathered(self) -> HostMatrix:
        """Return the whole matrix as a NumPy array or a SciPy matrix.

        All its devices must belong to this process.
        """
        parts, count = jax.device_get(self.parts), self.split.count
        if isinstance(parts, SparseMatrix):
            runs = (jax.tree.map(lambda a, i=i: np.split(a, count)[i], parts) for i in range(count))
            parts = scipy.sparse.vstack([run.to_scipy() for run in runs], "csr")
        return parts[: self.split.rows]


def split_of(X: MatrixLike) -> Split | None:
    """How the rows of `X` are spread, if they are."""
    if isinstance(X, ShardedMatrix):
        return X.split
    if not isinstance(X, Array) or X.ndim != 2:
        return None
    traced = isinstance(X, jax.core.Tracer)
    sharding = jax.typeof(X).sharding if traced else X.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    named = next((axes for axes in sharding.spec if axes), None)  # columns are traded for rows
    axes = (named,) if isinstance(named, str) else tuple(named or ())
    if traced and not axes:  # a tracer does not say how it lies along automatic axes
        axes = tuple(sharding.mesh.auto_axes)
    split = Split(sharding.mesh, axes, X.shape[0])
    return split if split.count > 1 and (named or not split.padding) else None


def as_sharded(X: MatrixLike) -> MatrixLike:
    """A JAX array that lies on several devices as a `ShardedMatrix`, and anything else as it is."""
    split = split_of(X)
    return X if split is None or isinstance(X, ShardedMatrix) else ShardedMatrix(split.padded(X, 0), split)


def joined_parts(X: MatrixLike) -> MatrixLike:
    """`X` itself, or all its parts as one array or `SparseMatrix`."""
    return X.parts if isinstance(X, ShardedMatrix) else X


def on_devices[Result](
    X: PyTree, fn: Callable[..., Result], by_sample: BySample | None = None
) -> Callable[..., Result]:
    """`fn`, which calls programs, ready to run where `X` lies. Under a transformation it is one program."""
    split = X.split if isinstance(X, ShardedMatrix) else None
    if is_tracing():
        return functools.partial(_as_one_program, split, fn, by_sample)
    return fn if split is None else functools.partial(split.run, fn, by_sample)


@large_program
def _as_one_program[Result](
    split: Split | None, fn: Callable[..., Result], by_sample: BySample | None, *arguments: PyTree
) -> Result:
    return fn(*arguments) if split is None else split.run(fn, by_sample, *arguments)
