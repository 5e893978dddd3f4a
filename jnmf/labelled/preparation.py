"""Choosing and scaling the features before a fit, in a way that can be repeated on new data."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from ..data import as_matrix, as_source, canonical, index_of
from ..inputs import (
    HostMatrix,
    MatrixLike,
    Table,
    anndata_table,
    float_type,
    is_anndata,
    listed,
    places,
    taken,
    whole_number,
)
from ..objectives import Objective, Term, as_objective
from .variation import deviations, most_variable


@dataclass(frozen=True, eq=False)
class Preparation:
    """What was done to the input of a fit. A part that is `None` was not done.

    Attributes:
        chosen: For each column of the input, whether it was fitted.
        scales: For each fitted feature, what it was divided by.
    """

    chosen: np.ndarray | None = None
    scales: np.ndarray | None = None

    def check(self, features: int) -> None:
        if self.chosen is not None and (self.chosen.dtype != bool or self.chosen.sum() != features):
            raise ValueError(f"chosen must be a mask of the {features} features of the fit.")
        if self.scales is not None and not (self.scales.shape == (features,) and (self.scales > 0).all()):
            raise ValueError(f"scales must hold a positive number for each of the {features} features.")

    def selected(self, table: Table, features: pd.Index | None) -> Table:
        """Data that is laid out like the input goes by position, even if its names repeat or it has none."""
        if self.chosen is None or np.shape(table.X)[1:] != self.chosen.shape:
            return table
        if table.features is not None and not table.features[self.chosen].equals(features):
            return table
        return table._replace(
            X=taken(host_matrix(table), None, np.flatnonzero(self.chosen)), features=features
        )

    def scaled(self, table: Table) -> Table:
        """For a table with exactly the fitted features."""
        if self.scales is None:
            return table
        X = host_matrix(table)
        dtype = float_type(X.dtype)
        if not scipy.sparse.issparse(X):
            return table._replace(X=(X / self.scales).astype(dtype))
        values = (X.data / self.scales[X.indices]).astype(dtype)
        return table._replace(X=scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape))


class Prepared(NamedTuple):
    """The `table` to fit, the `objective` with the input's names on its arrays, and how they came about."""

    table: Table
    objective: Objective
    layer: str | None
    preparation: Preparation


def host_matrix(table: Table) -> HostMatrix:
    """Its numbers as a NumPy array, or as a CSR matrix with no duplicates."""
    X = as_source(as_matrix(table.X, "X", sharded=True))
    return canonical(X) if scipy.sparse.issparse(X) else np.asarray(X)


def _read_mask(mask_var: MatrixLike, data: MatrixLike, table: Table) -> np.ndarray:
    """Which columns of the table it chooses. For an AnnData it goes with `var`, and `raw` may have more."""
    genes = data.var_names if is_anndata(data) else table.features
    count = np.shape(table.X)[1] if genes is None else len(genes)
    if isinstance(mask_var, str):
        if not is_anndata(data):
            raise ValueError("mask_var can name a column only for an AnnData. Pass a boolean array.")
        if mask_var not in data.var:
            raise ValueError(f"var has no column {mask_var!r}. The choices are: {listed(data.var.columns)}.")
        mask_var = data.var[mask_var]
    order = places(index_of(mask_var), genes, "genes of mask_var")
    mask = np.asarray(mask_var, object).ravel()[slice(None) if order is None else order]
    if others := [value for value in mask if not isinstance(value, Real | np.bool_) or value not in (0, 1)]:
        raise ValueError(f"mask_var must hold only True and False, but it holds {others[0]!r}.")
    if len(mask) != count:
        raise ValueError(f"mask_var has {len(mask)} entries, but there are {count} genes.")
    if not (mask := mask.astype(bool)).any():
        raise ValueError("mask_var chooses no gene.")
    if genes is None or table.features is None or genes.equals(table.features):
        return mask
    every, found = np.arange(len(table.features)), places(table.features, genes[mask], "features")
    return np.isin(every, every if found is None else found)


def prepare_input(
    data: MatrixLike,
    objective: Objective | Term,
    layer: str | None = None,
    mask_var: MatrixLike = None,
    variable_genes: int | None = None,
    unit_variance: bool = False,
) -> Prepared:
    """The arguments are those of `Model.from_data`. Data that needs no preparing is left where it is."""
    if layer is not None and not is_anndata(data):
        raise ValueError(f"layer={layer!r} needs an AnnData. To read a layer of a file, pass it to io.read.")
    table = anndata_table(data, layer) if is_anndata(data) else Table.of(data)
    objective, chosen = as_objective(objective), None
    if mask_var is not None or variable_genes is not None:
        X = host_matrix(table)
        chosen = np.ones(X.shape[1], bool) if mask_var is None else _read_mask(mask_var, data, table)
        if variable_genes is not None:
            chosen = most_variable(X, whole_number(variable_genes, "variable_genes", 1), among=chosen)
        if table.features is None:
            table = table._replace(features=pd.RangeIndex(X.shape[1]))
        objective = objective.named(table.names)
        features = table.features[chosen]  # type: ignore[index]
        table = table._replace(X=taken(X, None, np.flatnonzero(chosen)), features=features)
    preparation = Preparation(chosen, deviations(host_matrix(table)) if unit_variance else None)
    return Prepared(preparation.scaled(table), objective, layer, preparation)
