"""A matrix whose rows are split over devices, and how programs on it are run.

Only products with `X` are written per device. All else sees whole factors, which XLA partitions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, reshard, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from .layout import SparseMatrix


@dataclass(frozen=True)
class Split:
    """`rows` in equal runs along the `axes` of a mesh. The last runs are filled up with padding."""

    mesh: Any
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

    def padded(self, a: Array, axis: int, value: Any = 0) -> Array:
        widths = [(0, self.padding * (i == axis)) for i in range(a.ndim)]
        return jnp.pad(a, widths, constant_values=value) if self.padding else a

    def trimmed(self, a: Array) -> Array:
        return lax.slice_in_dim(a, 0, self.rows, axis=-1)

    def per_device(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        return jax.shard_map(fn, in_specs=inputs, out_specs=outputs, check_vma=False)

    def run(
        self, fn: Callable[..., tuple[Any, Any]], *arguments: Any, parts: bool = False
    ) -> tuple[Any, Any]:
        """Call `fn` under `jit` with automatic axes. Of its two results, only the first stays split:
        along any axis that has the rows or, if it holds the devices' `parts`, along the first."""
        mesh = self.mesh.abstract_mesh

        def spec(a: Array) -> P:
            if parts:
                return self.spec()
            return self.spec(a.shape.index(self.rows)) if self.rows in a.shape else P()

        with use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))):
            by_row, rest = results = fn(*(reshard(arguments, P()) if mesh.explicit_axes else arguments))
            specs = jax.tree.map(spec, by_row), jax.tree.map(lambda _: P(), rest)
            results = lax.with_sharding_constraint(results, specs)
        if not mesh.explicit_axes:
            return results
        # An array that outlives the program cannot have runs of different lengths.
        typed = set(self.axes) <= set(mesh.explicit_axes) and (parts or not self.padding)
        with use_abstract_mesh(mesh):
            return reshard(results, specs if typed else P())


class ShardedMatrix(eqx.Module):
    """What `jnmf.shard` returns. Each leaf of `parts` is the devices' own, one after the other."""

    parts: Array | SparseMatrix
    split: Split = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.split.rows, self.parts.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.parts.dtype

    def astype(self, dtype: Any) -> "ShardedMatrix":
        return replace(self, parts=self.parts.astype(dtype))

    def gathered(self) -> Any:
        """All of it, as a NumPy array or a SciPy matrix. Its devices must be this process's."""
        parts, count = jax.device_get(self.parts), self.split.count
        if isinstance(parts, SparseMatrix):
            runs = (jax.tree.map(lambda a, i=i: np.split(a, count)[i], parts) for i in range(count))
            parts = scipy.sparse.vstack([run.to_scipy() for run in runs], "csr")
        return parts[: self.split.rows]


def split_of(X: Any) -> Split | None:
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


def as_sharded(X: Any) -> Any:
    """A JAX array that lies on several devices as a `ShardedMatrix`, and anything else as it is."""
    split = split_of(X)
    return X if split is None or isinstance(X, ShardedMatrix) else ShardedMatrix(split.padded(X, 0), split)


def whole(X: Any) -> Any:
    """`X` itself, or all its parts as one array or `SparseMatrix`."""
    return X.parts if isinstance(X, ShardedMatrix) else X


def over_devices(X: Any, fn: Callable[..., tuple[Any, Any]], *arguments: Any) -> tuple[Any, Any]:
    """`Split.run` if `X` is sharded, and otherwise a plain call."""
    return X.split.run(fn, *arguments) if isinstance(X, ShardedMatrix) else fn(*arguments)
