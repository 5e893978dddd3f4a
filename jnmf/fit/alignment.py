"""Putting the arguments of a fit in the order of the rows and columns of `X`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from ..data import Weights, as_matrix, canonical, non_negative_matrix
from ..inputs import MatrixLike, Names, Table, factors_in_order
from ..objectives import Objective, Term, as_objective
from .result import Fit

if TYPE_CHECKING:
    import pandas as pd


def start_in_order(given: MatrixLike, names: Names, argument: str) -> MatrixLike:
    """`init` or `fixed`: a name or a `Fit`, which stay as they are, a pair, a `Model`, or an `H` alone."""
    if given is None or isinstance(given, str | Fit):
        return given
    if hasattr(type(given), "components"):  # a `Model`
        given = given.W, given.H
    pair = type(given) is tuple or (argument == "init" and isinstance(given, list))
    if pair and len(given) == 2:
        return factors_in_order(given[0], given[1], names, f"{argument}'s ")
    return factors_in_order(None, given, names, f"{argument}'s ")[1]


def with_features(table: Table, objective: Objective, features: "pd.Index | None") -> tuple[Table, Objective]:
    """The table with exactly these `features`. What the objective holds by position moves along with it."""
    aligned = table.aligned(features)
    if aligned is table:
        return table._replace(features=features if table.features is None else table.features), objective
    return aligned, objective.named(table.names)


def objective_for(table: Table, objective: Objective | Term, nan_is_missing: bool = False) -> Objective:
    """In the table's order, with no weight under a masked array's mask or, if it is missing, on NaN."""
    objective = as_objective(objective).in_order(table.names)
    if not (nan_is_missing or isinstance(table.X, np.ma.MaskedArray)):
        return objective
    weights = without_nan(as_matrix(table.X, "X"), objective.loss.weights)
    return objective if weights is objective.loss.weights else objective.with_weights(weights)


def without_nan(X: MatrixLike, given: Weights | None) -> Weights | None:
    """The `given` weights, with zero wherever `X` is NaN. They are returned as they are if it never is."""
    sparse = scipy.sparse.issparse(X)
    X = canonical(X) if sparse else np.asarray(X)
    values = X.data if sparse else X
    if values.dtype.kind != "f" or not np.isnan(values.min(initial=0)):
        return given
    base = given or Weights()
    base.check(X.shape)
    if base.entries is None and sparse:
        listed = X.tocoo()
        rows, columns = (index[np.isnan(listed.data)] for index in listed.coords)
        gaps = non_negative_matrix(
            scipy.sparse.coo_array((np.zeros(len(rows)), (rows, columns)), X.shape), "weights"
        )
        return replace(base, entries=gaps, background=np.ones((), gaps.dtype))  # type: ignore[arg-type]
    if base.entries is not None and not hasattr(base.entries, "ndim"):
        return given  # sparse weights say for themselves which entries count
    known: Any = (~np.isnan(X.toarray() if sparse else X)).astype(np.float32)
    return replace(base, entries=known if base.entries is None else known * base.entries)
