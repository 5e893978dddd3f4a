"""Which cells have weight, as far as that is known before a fit."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from .binding import bind
from .checks import eagerly, is_traced, numbered
from .shards import over_devices
from .stored import Stored
from .weighting import Weights


class UnobservedWarning(RuntimeWarning):
    """The `rows` and `columns` of `X` with these numbers have no observed cell."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray) -> None:
        super().__init__(rows, columns)
        self.rows, self.columns = rows, columns

    def __str__(self) -> str:
        found = [numbered(*kind) for kind in [("row", self.rows), ("column", self.columns)] if len(kind[1])]
        return (
            f"X has no observed cell in {' or in '.join(found)}, counting from 0. Nothing can be learnt "
            "there, so the factors hold zeros unless a penalty or a constraint moves them."
        )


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


def name_unobserved(X: Stored, weights: Weights | None, columns_too: bool = True) -> None:
    """Warn of the rows, and perhaps the columns, in which every cell is missing."""
    if weights is None or weights.entries is None or is_traced((X, weights)):
        return
    counts = _observed_cells(X, replace(weights, rows=None, columns=None))
    rows, columns = (np.flatnonzero(count == 0) for count in counts)
    if len(rows) or (columns_too and len(columns)):
        warnings.warn(UnobservedWarning(rows, columns if columns_too else columns[:0]), stacklevel=4)
