"""Features of a model that new data lacks. They count as missing."""

import numpy as np
import pandas as pd
import scipy.sparse

from ..data import Weights, reordered
from ..inputs import NameMatchError, Names, Table, listed, places, taken
from ..objectives import Objective
from .preparation import host_matrix

# Data that lacks more than this share of the features is more likely named in another way than incomplete.
MAX_ABSENT = 0.25


def absent_features(table: Table, features: pd.Index | None, max_absent: float) -> np.ndarray | None:
    """A mask of the `features` that the table lacks, or `None` if it has them all."""
    if not 0 <= max_absent < 1:
        raise ValueError(f"max_absent must be a share from 0 to below 1, not {max_absent!r}.")
    found = places(table.features, features, "features", may_lack=True)
    if features is None or found is None or not (absent := found < 0).any():
        return None
    if absent.mean() > max_absent:
        advice = f"That is {absent.mean():.1%} of the model's, and max_absent allows {100 * max_absent:g}%."
        raise NameMatchError("features", "absent", features[absent], advice)
    return absent


def describe(absent: np.ndarray, profiles: pd.DataFrame) -> str:
    lost = profiles.loc[:, absent].sum(axis=1)
    return (
        f"{absent.sum():,} of the model's {len(absent):,} features are absent, and count as missing: "
        f"{listed(profiles.columns[absent])}. They make up {lost.max():.0%} of {lost.idxmax()!r}, "
        "the component that loses most"
    )


def with_columns(table: Table, names: pd.Index, value: float) -> Table:
    """With further columns, which are full of this `value`."""
    X, shape = host_matrix(table), (np.shape(table.X)[0], len(names))
    if scipy.sparse.issparse(X):
        added = scipy.sparse.csr_array(
            np.full(shape, value, np.float32) if value else shape, dtype=np.float32
        )
        X = scipy.sparse.hstack([X, added], "csr")
    else:
        X = np.hstack([X, np.full(shape, value, np.float32)])
    return table._replace(X=X, features=table.features.append(names))  # type: ignore[union-attr]


def without_absent(objective: Objective, table: Table, absent: np.ndarray) -> Objective:
    """For a table with exactly the model's features: with no weight on the `absent` ones."""
    weights = objective.loss.weights or Weights()
    if (own := weights.names.columns) is not None:
        # Weights for the new data lack the same features. Any column can stand in, as it is then zeroed.
        found = places(own, table.features, "columns of the weights", may_lack=True)
        if found is not None and absent[found < 0].all():
            columns = np.maximum(found, 0)
            weights = weights.but(
                columns=None if weights.columns is None else taken(weights.columns, None, columns),
                entries=None if weights.entries is None else reordered(weights.entries, None, columns),
                names=Names(weights.names.rows, table.features),
            )
    weights = weights.in_order(table.names).times(columns=(~absent).astype(np.float32))
    if not weights.can_miss_cells:
        # A plain column of no weight is left out, which lets a component that rests on it grow without
        # bound. As two equal groups of rows, its cells are missing just as NaN is, and take no room.
        rows = np.ones((1, table.X.shape[0]), np.float32) if weights.rows is None else weights.rows
        weights = weights.but(
            rows=np.repeat(rows / 2, 2, axis=0), columns=np.repeat(np.asarray(weights.columns), 2, axis=0)
        )
    return objective.without_penalties(on=["H"]).with_weights(weights)
