"""Checks of what users pass in. They run on the host, so they compile nothing."""

import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, PyTree

from ..numerics import Flag, is_traced
from .errors import EntryError
from .kinds import KeyLike, MatrixLike


def float_type(dtype: DTypeLike) -> np.dtype:
    """The casting rule: float32 stays float32, and all else becomes JAX's default float."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float32 if dtype == np.float32 else float))


def as_real(value: MatrixLike, name: str) -> Array:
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


def non_negative(value: MatrixLike, name: str) -> Array:
    """`value` as a float array. Unless it is traced, it must be finite and non-negative."""
    array = as_real(value, name)
    if not is_traced(array):
        host = np.asarray(array)
        if host.size and not (host.min() >= 0 and host.max() < np.inf):
            index = np.argwhere(~((host >= 0) & (host < np.inf)))[0] if host.ndim else ()
            raise out_of_range(name, index, host[tuple(index)])
    return array.astype(float_type(array.dtype))


def out_of_range(name: str, index: Sequence[int] | np.ndarray, value: float) -> EntryError:
    fault = "negative" if value < 0 else "NaN" if np.isnan(value) else "infinite"
    message = f"{name} must be finite and non-negative, but {{entry}} is {value}. Correct that value."
    return EntryError(name, index, fault, message)


def scalar(value: ArrayLike, name: str) -> Float[Array, ""]:
    number = non_negative(value, name)
    if number.ndim:
        raise ValueError(
            f"{name} must be one number, but has shape {number.shape}. To try several, use jax.vmap."
        )
    return number


def all_non_negative(tree: PyTree) -> Flag:
    """What `non_negative` could not check: whether the traced numbers in `tree` are valid."""
    valid: Flag = np.True_
    for leaf in jax.tree.leaves(tree):
        if is_traced(leaf) and leaf.dtype.kind == "f":
            valid &= ((leaf >= 0) & (leaf < np.inf)).all()
    return valid


def whole_number(value: MatrixLike, name: str, least: int) -> int:
    if is_traced(value):
        raise ValueError(f"{name} cannot be traced. Pass it as a Python integer (a static argument).")
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iu" or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def read_key(key: KeyLike) -> Array:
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
