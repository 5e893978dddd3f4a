"""Every choice that depends on the kind of device, and moving arrays there."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Device
from jax.sharding import Sharding
from jaxtyping import PyTree

from ..numerics import AnyArray, dot, is_traced
from ..programs import fetch, is_tracing, program, split_arrays

ALIGNMENT = 64
MAX_BATCH = 256
# A factor that outgrows a CPU's caches is worked on in tiles that stay in them.
LARGE_FACTOR, FACTOR_TILE = 2**22, 2**17
# The most rows that `across` sums directly.
MANY_ROWS = 2**12
# The highest rank at which a product is a cheap way to transpose.
FEW_COMPONENTS = 128


def on_cpu(device: Device | Sharding | None = None) -> bool:
    device = device or jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device) == "cpu"


def put(array: np.ndarray, ours: bool = False, device: Device | Sharding | None = None) -> Array:
    """A concrete device array, even under `jit`. A caller's array is copied, as it may change."""
    # On a CPU, JAX may adopt a buffer even when it is told not to. NumPy also copies faster.
    if not ours and array.flags.c_contiguous and on_cpu(device):
        array = _copied(array, array.dtype)
    return adopt(array, device)


def adopt(arrays: PyTree, device: Device | Sharding | None = None) -> PyTree:
    """`put` for arrays that are ours. One call for a whole pytree is faster than one for each."""
    with jax.ensure_compile_time_eval():
        return jax.block_until_ready(jax.device_put(arrays, device))


def _copied(array: np.ndarray, dtype: np.dtype, shape: tuple[int, ...] | None = None) -> np.ndarray:
    copy = aligned(shape or array.shape, dtype)
    np.copyto(copy if shape is None else copy[: len(array), : array.shape[1]], array, "unsafe")
    if shape is not None:
        copy[len(array) :], copy[:, array.shape[1] :] = 0, 0
    return copy


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX adopts on a CPU, where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def narrowed(array: np.ndarray, dtype: np.dtype, shape: tuple[int, int] | None = None) -> np.ndarray:
    """`array` in `dtype`, filled up with zeros to `shape`. What overflows is reported later."""
    with np.errstate(over="ignore"):
        direct = shape not in (None, array.shape) or (array.dtype != dtype and array.flags.c_contiguous)
        cast = _copied(array, dtype, shape) if direct else np.asarray(array, dtype)
    if array.dtype.itemsize > dtype.itemsize and not cast.any() and array.any():
        raise ValueError(
            f"Every entry is too small for {dtype}: the largest is {array.max():.1e}. Rescale the "
            "data, or use float64 with JAX's x64 mode."
        )
    return cast


def readable(array: AnyArray) -> AnyArray:
    """A free NumPy view of an array on the CPU, since each eager JAX operation must be compiled."""
    if isinstance(array, Array) and (is_traced(array) or [d.platform for d in array.devices()] != ["cpu"]):
        return array
    return np.asarray(fetch(array))


def across(F: Array) -> Array:
    """The sum across components. Over many rows, XLA finds it several times faster as a product."""
    if on_cpu() and F.shape[1] > MANY_ROWS:
        return dot("k,kn->n", jnp.ones(len(F), F.dtype), F)
    return F.sum(axis=0)


def transposed(lines: Array) -> Array:
    """`lines.T`. XLA redoes a plain transpose in each kernel that reads it, but stores a product."""
    if on_cpu() and lines.ndim == 2 and len(lines) > MANY_ROWS and lines.shape[1] <= FEW_COMPONENTS:
        return dot("kl,nl->kn", jnp.eye(lines.shape[1], dtype=lines.dtype), lines)
    return lines.T


def each_line[Result](fn: Callable[..., Result], *arrays: Array) -> Result:
    """For an `fn` that walks along the lines of `arrays`, an entry at a time.

    On a CPU such a loop becomes one kernel of machine code, unless it is batched.
    """
    return jax.lax.map(lambda lines: fn(*lines), arrays) if on_cpu() else jax.vmap(fn)(*arrays)


def tile_cells() -> int:
    """Dense entries handled at a time, so that they stay in the device's cache."""
    return 2**20 if on_cpu() else 2**22


def tile_chunks() -> int:
    """The same for the sparse layout, where an accelerator wants few launches."""
    return 2**12 if on_cpu() else 2**18


def tile_numbers(shape: tuple[int, ...], rank: int, sparse: bool) -> int:
    """The most numbers that one tile of a matrix takes."""
    return tile_chunks() * 16 * rank if sparse else min(tile_cells(), shape[0] * shape[1])


def factor_tile(rank: int, rows: int) -> int:
    """How many rows of a factor are best worked on at a time."""
    return min(rows, max(FACTOR_TILE // rank, 1)) if on_cpu() and rows * rank > LARGE_FACTOR else rows


def local_devices() -> list[Device]:
    """Those of this process, unless the caller has chosen a device or a mesh of their own."""
    chosen = jax.config.jax_default_device or not jax.sharding.get_abstract_mesh().empty  # type: ignore[attr-defined]
    return jax.local_devices()[: 1 if chosen else None]


def fits_per_device() -> int | None:
    """The most that a device should take in one batch, or `None` where threads are faster than batches.

    On a CPU a batch is slower than a loop at every size measured, as its products are no faster and each
    branch becomes a copy. Threads there fill the parts of a step that use only one core.
    """
    return MAX_BATCH if not on_cpu() else 1 if len(local_devices()) > 1 else None


def light_program[Result](fn: Callable[..., Result]) -> Callable[..., Result]:
    """For little work, written with `array_module`. On a CPU, NumPy is done before JAX has compiled."""
    compiled = program(fn)

    def call(*arguments: PyTree) -> Result:
        arrays, skeleton = split_arrays(arguments)
        views = [] if is_tracing() else list(map(readable, jax.block_until_ready(arrays)))
        on_host = views and all(isinstance(view, np.ndarray) for view in views)
        return fn(*skeleton.filled(views)) if on_host else compiled(*arguments)

    return call
