"""Checks of what users pass in. They run on the host, so they compile nothing."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .errors import EntryError

ALIGNMENT = 64


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def eagerly(jitted: Any, *arguments: Any) -> Any:
    """A concrete result for concrete arguments, even under `jit`."""
    result = jitted(*arguments)
    if is_traced(arguments) or not is_traced(result):
        return result
    return jitted.lower(*arguments).compile()(*arguments)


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


def float_type(dtype: Any) -> np.dtype:
    """The casting rule: float32 stays float32, and all else becomes JAX's default float."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float32 if dtype == np.float32 else float))


def as_real(value: Any, name: str) -> Any:
    """`value` as a NumPy or JAX array of real numbers, without a copy where it already is one."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float_type(value.dtype)), np.nan)
    try:
        if isinstance(value, list | tuple) and is_traced(value):
            value = jnp.asarray(value)
        if any(getattr(kind, "kind", "") in ("m", "M") for kind in np.ravel(getattr(value, "dtypes", ()))):
            raise TypeError("it has a column of dates")
        if not isinstance(value, Array):
            array = np.asarray(value)
            if array.dtype == object and hasattr(value, "to_numpy"):
                array = value.to_numpy(dtype=float, na_value=np.nan)
            value = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold only numbers, but converting it failed: {error}. Pass an array, a "
            "SciPy sparse matrix or a DataFrame whose labels are in its index."
        ) from None
    if not jnp.can_cast(value.dtype, np.float64) and value.dtype != np.longdouble:
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}. Convert it first.")
    return value


def non_negative(value: Any, name: str) -> Any:
    """`value` as a float array. Unless it is traced, it must be finite and non-negative."""
    array = as_real(value, name)
    if not is_traced(array):
        host = np.asarray(array)
        if host.size and not (host.min() >= 0 and host.max() < np.inf):
            index = np.argwhere(~((host >= 0) & (host < np.inf)))[0] if host.ndim else ()
            raise out_of_range(name, index, host[tuple(index)])
    return array.astype(float_type(array.dtype))


def out_of_range(name: str, index: Any, value: Any) -> EntryError:
    fault = "negative" if value < 0 else "NaN" if np.isnan(value) else "infinite"
    message = f"{name} must be finite and non-negative, but {{entry}} is {value}. Correct that value."
    return EntryError(name, index, fault, message)


def scalar(value: Any, name: str) -> Any:
    number = non_negative(value, name)
    if number.ndim:
        raise ValueError(
            f"{name} must be one number, but has shape {number.shape}. To try several, use jax.vmap."
        )
    return number


def all_non_negative(tree: Any) -> Any:
    """What `non_negative` could not check: whether the traced numbers in `tree` are valid."""
    valid = True
    for leaf in jax.tree.leaves(tree):
        if is_traced(leaf) and leaf.dtype.kind == "f":
            valid &= ((leaf >= 0) & (leaf < np.inf)).all()
    return valid


def whole_number(value: Any, name: str, least: int) -> int:
    if is_traced(value):
        raise ValueError(f"{name} cannot be traced. Pass it as a Python integer (a static argument).")
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iu" or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def read_key(key: Any) -> Any:
    """A typed JAX key, from one of either kind, an integer seed, or `None` for a fixed one."""
    if key is None:
        return jax.random.key(0)
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim:
        return key
    if isinstance(key, int | np.integer) and not -(2**31) <= key < 2**32:  # JAX would keep only 32 bits
        words = np.frombuffer(hashlib.sha256(str(int(key)).encode()).digest()[:8], np.uint32)
        return jax.random.fold_in(jax.random.key(words[0]), words[1])
    if isinstance(key, int | np.integer | np.ndarray | jax.Array) and jnp.issubdtype(
        jnp.result_type(key), np.integer
    ):
        if np.shape(key) == ():
            return jax.random.key(key)
        if np.shape(key) == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key, jnp.uint32))
    raise ValueError(f"key must be one JAX random key or an integer, not {key!r}.")
