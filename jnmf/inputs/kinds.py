"""The kinds of argument that users pass."""

import os
from typing import Any, Protocol

import numpy as np
from jax import Array

# An array, a SciPy matrix, a table of any library, an AnnData, or whatever else NumPy can convert. These
# share no class, and are told apart by what they offer.
type MatrixLike = Any
# A NumPy array or a SciPy matrix. SciPy publishes no types by which a checker could tell them apart.
type HostMatrix = Any
# A JAX key, an integer seed, or `None` for a fixed key.
type KeyLike = Array | np.ndarray | np.integer | int | None
type PathLike = str | os.PathLike[str]


class Factors(Protocol):
    """A fit, a model, a consensus, or anything else with both factors."""

    @property
    def W(self) -> MatrixLike: ...

    @property
    def H(self) -> MatrixLike: ...
