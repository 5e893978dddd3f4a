"""Fits that keep the names of their samples and features."""

import warnings
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .data import index_of
from .fit import Fit
from .inputs import MatrixLike, Names, Table, anndata_table, is_anndata, listed, places, taken
from .objectives import FROBENIUS, Objective, Term, as_objective
from .workflows import fit_once, transform_once

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True, repr=False)
class Model:
    """A fit with its objective and its labels: what `save` writes, and `load` returns.

    `layer` is the layer of an AnnData that it was fitted to, which `transform` then takes from new data too.
    """

    fit: Fit
    objective: Objective
    samples: pd.Index | None = None
    features: pd.Index | None = None
    layer: str | None = None

    def __post_init__(self) -> None:
        if np.ndim(self.fit.W) != 2:
            raise ValueError("A model holds one fit, and not a batch of them.")
        for name, size in [("samples", len(self.fit.W)), ("features", self.fit.H.shape[1])]:
            if (labels := getattr(self, name)) is not None:
                if len(labels) != size:
                    raise ValueError(f"The fit has {size} {name}, but {len(labels)} names were given.")
                object.__setattr__(self, name, labels if isinstance(labels, pd.Index) else pd.Index(labels))
        names = Names(self.samples, self.features)
        object.__setattr__(self, "objective", as_objective(self.objective).in_order(names).named(names))

    @classmethod
    def from_data(
        cls, data: MatrixLike, rank: int, objective: Objective | Term = FROBENIUS, **options: Any
    ) -> "Model":
        """Factorize a table, an AnnData, a result of `jnmf.io.read`, or a bare matrix. NaN is missing.

        `options` are those of `factorize`, and `restarts` and `progress` as in `sweep`.
        """
        table = Table.of(data)
        fit = fit_once(table, rank, objective, **options)
        if not fit.converged and options.get("tol") != 0:
            warnings.warn(f"The fit ended as {fit.status.name}.", RuntimeWarning, stacklevel=2)
        return cls(fit, as_objective(objective), table.samples, table.features)

    @property
    def components(self) -> pd.Index:
        return pd.Index([f"nmf{k}" for k in range(len(self.fit.H))])

    @property
    def W(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.W), self.samples, self.components)

    @property
    def H(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.H), self.components, self.features)

    def transform(
        self,
        data: MatrixLike,
        objective: Objective | None = None,
        *,
        layer: str | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Coefficients for new samples. Features are matched by name, and further ones ignored.

        Of an AnnData it takes the model's own layer, unless `layer` names another, or `"X"`.
        """
        table = anndata_table(data, layer or self.layer) if is_anndata(data) else Table.of(data)
        H = Table(self.fit.H, None, self.features)
        options.setdefault("typical", np.asarray(self.fit.W).mean(axis=0))
        W = transform_once(table, H, self.objective if objective is None else objective, **options)
        return pd.DataFrame(W, table.samples, self.components)

    def __repr__(self) -> str:
        return f"Model({self.fit!r}, {' + '.join(term.name for term in self.objective.terms)})"


def _chosen_genes(adata: "AnnData", mask_var: MatrixLike) -> np.ndarray:
    if isinstance(mask_var, str) and mask_var not in adata.var:
        raise ValueError(f"var has no column {mask_var!r}. The choices are: {listed(adata.var.columns)}.")
    given = adata.var[mask_var] if isinstance(mask_var, str) else mask_var
    order = places(index_of(given), adata.var_names, "genes of mask_var")
    mask = np.asarray(given, object).ravel()[slice(None) if order is None else order]
    if others := [value for value in mask if not isinstance(value, Real | np.bool_) or value not in (0, 1)]:
        raise ValueError(f"mask_var must hold only True and False, but it holds {others[0]!r}.")
    if len(mask) != adata.n_vars:
        raise ValueError(f"mask_var has {len(mask)} entries, but there are {adata.n_vars} genes.")
    return mask.astype(bool)


def factorize_anndata(
    adata: "AnnData",
    rank: int,
    objective: Objective | Term = FROBENIUS,
    *,
    layer: str | None = None,
    mask_var: MatrixLike = None,
    key_added: str = "nmf",
    **options: Any,
) -> Model:
    """Factorize an AnnData, and fill `obsm["X_nmf"]`, `varm["nmf_components"]` and `uns["nmf"]`.

    Args:
        layer: A layer to use in place of `X`, or `"raw"`.
        mask_var: The genes to use: a boolean array or a column of `var`, such as
            `"highly_variable"`. The others get zero in `varm`.
        key_added: Replaces `nmf` in those names.
        options: As for `Model.from_data`.
    """
    table = anndata_table(adata, layer)
    own_genes = adata.var_names.equals(table.features)
    mask = np.ones(adata.n_vars, bool)
    if mask_var is not None:
        mask = _chosen_genes(adata, mask_var)
        chosen = adata.var_names[mask]
        table = (
            Table(taken(table.X, None, np.flatnonzero(mask)), table.samples, chosen)
            if own_genes
            else table.aligned(chosen)
        )
    model = replace(Model.from_data(table, rank, objective, **options), layer=layer)
    fit, loadings = model.fit, np.zeros((adata.n_vars, rank), model.fit.H.dtype)
    # `raw` may have more genes than `varm` has rows for. The model keeps them all.
    H = fit.H if own_genes else Table(fit.H, None, table.features).aligned(adata.var_names[mask]).X
    loadings[mask] = H.T
    adata.obsm[f"X_{key_added}"], adata.varm[f"{key_added}_components"] = fit.W, loadings
    adata.uns[key_added] = {
        "params": {
            "rank": rank,
            "layer": layer or "X",
            "objective": " + ".join(t.name for t in model.objective.terms),
        },
        "value": float(fit.value),
        "loss": float(fit.loss),
        "kkt": float(fit.kkt),
        "steps": int(fit.steps),
        "status": fit.status.name,
    }
    return model
