"""Every choice that depends on the kind of device, and moving arrays there."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics import dot, is_traced

ALIGNMENT = 64
# The most rows that `across` sums directly.
MANY_ROWS = 2**12


def on_cpu(device: Any = None) -> bool:
    device = device or jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device) == "cpu"


def put(array: np.ndarray, ours: bool = False, device: Any = None) -> Array:
    """A concrete device array, even under `jit`. A caller's array is copied, as it may change."""
    # On a CPU, JAX may adopt a buffer even when it is told not to. NumPy also copies faster.
    if not ours and array.flags.c_contiguous and on_cpu(device):
        array = _copied(array, array.dtype)
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, device).block_until_ready()


def _copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    copy = aligned(array.shape, dtype)
    np.copyto(copy, array, "unsafe")
    return copy


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX adopts on a CPU, where it would copy any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` in `dtype`. What overflows is reported later, with its position."""
    with np.errstate(over="ignore"):
        direct = array.dtype != dtype and array.flags.c_contiguous
        cast = _copied(array, dtype) if direct else np.asarray(array, dtype)
    if array.dtype.itemsize > dtype.itemsize and not cast.any() and array.any():
        raise ValueError(
            f"Every entry is too small for {dtype}: the largest is {array.max():.1e}. Rescale the "
            "data, or use float64 with JAX's x64 mode."
        )
    return cast


def readable(array: Any) -> Any:
    """A free NumPy view of an array on the CPU, since each eager JAX operation must be compiled."""
    if isinstance(array, Array) and (is_traced(array) or [d.platform for d in array.devices()] != ["cpu"]):
        return array
    return np.asarray(array)


def across(F: Array) -> Array:
    """The sum across components. Over many rows, JAX 0.10 finds it several times faster as a product."""
    if on_cpu() and F.shape[1] > MANY_ROWS:
        return dot("k,kn->n", jnp.ones(len(F), F.dtype), F)
    return F.sum(axis=0)


def tile_cells() -> int:
    """Dense entries handled at a time, so that they stay in the device's cache."""
    return 2**20 if on_cpu() else 2**22


def tile_chunks() -> int:
    """The same for the sparse layout, where an accelerator wants few launches."""
    return 2**12 if on_cpu() else 2**18
