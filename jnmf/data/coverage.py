"""Which cells have weight, as far as that is known before a fit."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..inputs import Names, UnobservedWarning
from ..numerics import is_traced
from ..programs import eagerly
from .binding import bind
from .devices import over_devices
from .stored import Stored
from .weighting import Weights


@jax.jit
def _count(X: Stored, weights: Weights) -> tuple[Any, Any]:
    def count(X: Stored, weights: Weights) -> tuple[None, Any]:
        observed = bind(X, weights).observed()
        return None, (observed.row_weights(), observed.T.row_weights())

    return over_devices(X, count, X, weights)[1]


def _observed_cells(X: Stored, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = jax.device_get(eagerly(_count, X, weights))
    return rows, columns


def is_complete(X: Stored, weights: Weights | None, every_column: bool) -> bool:
    """Whether each row is known to be whole or empty: over `every_column`, or over those with any weight."""
    if weights is None or not weights.can_miss_cells:
        return True
    if is_traced((X, weights)):
        return False
    rows, columns = _observed_cells(X, weights)
    return bool((rows[rows > 0] >= (len(columns) if every_column else np.count_nonzero(columns))).all())


def name_unobserved(X: Stored, weights: Weights | None, names: Names, columns_too: bool = True) -> None:
    """Warn of the rows, and perhaps the columns, in which every cell is missing."""
    if weights is None or weights.entries is None or is_traced((X, weights)):
        return
    counts = _observed_cells(X, replace(weights, rows=None, columns=None))
    rows, columns = (np.flatnonzero(count == 0) for count in counts)
    columns = columns if columns_too else columns[:0]
    if len(rows) or len(columns):
        named = names.rows is not None and names.columns is not None
        found = (names.rows[rows], names.columns[columns]) if named else (rows, columns)
        warnings.warn(UnobservedWarning(found[0], found[1], named), stacklevel=4)
