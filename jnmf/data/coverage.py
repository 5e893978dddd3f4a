"""Which cells have weight, as far as that is known before a fit."""

import warnings
from dataclasses import replace

import jax
import numpy as np

from ..inputs import Names, UnobservedWarning
from ..numerics import PerRow, is_traced
from ..programs import eager_if_concrete, program
from .binding import bind
from .buckets import Shape, padded_weights
from .devices import on_devices
from .stored import Stored
from .weighting import Weights


@program
def _count(X: Stored, weights: Weights) -> tuple[PerRow, PerRow]:
    observed = bind(X, weights).observed()
    return observed.row_weights(), observed.T.row_weights()


def _observed_cells(X: Stored, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    with eager_if_concrete():
        return jax.device_get(on_devices(X, _count)(X, weights))


def is_complete(X: Stored, weights: Weights | None, every_column: bool) -> bool:
    """Whether each row is known to be whole or empty: over `every_column`, or over those with any weight."""
    if weights is None or not weights.can_miss_cells:
        return True
    if is_traced((X, weights)):
        return False
    rows, columns = _observed_cells(X, weights)
    return bool((rows[rows > 0] >= (len(columns) if every_column else np.count_nonzero(columns))).all())


def name_unobserved(
    X: Stored, weights: Weights | None, shape: Shape, names: Names, columns_too: bool = True
) -> None:
    """Warn of the rows, and perhaps the columns, in which every cell is missing. Past `shape` is padding."""
    if weights is None or weights.entries is None or is_traced((X, weights)):
        return
    counts = _observed_cells(X, padded_weights(replace(weights, rows=None, columns=None), shape, X.shape))
    rows, columns = (np.flatnonzero(count[:size] == 0) for count, size in zip(counts, shape, strict=True))
    columns = columns if columns_too else columns[:0]
    if len(rows) or len(columns):
        warning = UnobservedWarning(rows, columns)
        if names.rows is not None and names.columns is not None:
            warning = UnobservedWarning(names.rows[rows], names.columns[columns], named=True)
        warnings.warn(warning, stacklevel=4)
