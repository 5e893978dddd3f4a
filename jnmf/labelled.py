"""Fits that keep the names of their samples and features."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .fit import Fit
from .objectives.losses import FROBENIUS
from .objectives.terms import Objective
from .workflows.single import fit_once, transform_once


class Table(NamedTuple):
    """A matrix with its labels, which are `None` if it has none, and `notes` on how it was read."""

    X: Any
    samples: pd.Index | None = None
    features: pd.Index | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Any) -> "Table":
        if isinstance(data, Table):
            return data
        if isinstance(data, pd.DataFrame):
            sparse = len(data.columns) and all(
                d == pd.SparseDtype(getattr(d, "subtype", float), 0) for d in data.dtypes
            )
            return cls(data.sparse.to_coo() if sparse else data, data.index, data.columns)
        return cls(data)

    @property
    def T(self) -> "Table":
        return Table(self.X.T, self.features, self.samples, self.notes)

    def aligned(self, features: pd.Index | None, what: str = "features") -> "Table":
        """With exactly these `features`, in their order. Without names on both sides, as it is."""
        if features is None or self.features is None or features.equals(self.features):
            return self
        # Names that have been through a text file are text, whatever they were before.
        wanted, own = (pd.Index([str(name) for name in names]) for names in (features, self.features))
        if wanted.equals(own):
            return self
        repeated = wanted[wanted.duplicated()].union(own[own.duplicated() & own.isin(wanted)])
        for names, fault in [(wanted.difference(own), "are absent"), (repeated, "appear more than once")]:
            if len(names):
                raise ValueError(
                    f"The {what} cannot be matched by name: {len(names)} {fault}: {listed(names)}."
                )
        places = np.flatnonzero(own.isin(wanted))
        places = places[own[places].get_indexer(wanted)]
        X = scipy.sparse.csr_array(self.X) if scipy.sparse.issparse(self.X) else self.X
        X = X.iloc[:, places] if isinstance(X, pd.DataFrame) else X[:, places]
        unused = own.difference(wanted)
        notes = (f"{len(unused)} {what} are not used: {listed(unused)}",) if len(unused) else ()
        return Table(X, self.samples, features, self.notes + notes)


def _by_name(factors: Any, table: Table) -> Any:
    """An `H`, or a pair `(W, H)`, with any DataFrame in it put in the table's order."""
    if isinstance(factors, tuple) and len(factors) == 2:
        W, H = factors
        if isinstance(W, pd.DataFrame):
            W = Table.of(W.T).aligned(table.samples, "samples").X.T
        return W, _by_name(H, table)
    return Table.of(factors).aligned(table.features).X if isinstance(factors, pd.DataFrame) else factors


def listed(names: Any, limit: int = 5) -> str:
    return ", ".join(map(repr, list(names)[:limit])) + (", ..." if len(names) > limit else "")


@dataclass(frozen=True, repr=False)
class Model:
    """A fit with its objective and its labels: what `save` writes, and `load` returns."""

    fit: Fit
    objective: Objective
    samples: pd.Index | None = None
    features: pd.Index | None = None

    def __post_init__(self) -> None:
        if np.ndim(self.fit.W) != 2:
            raise ValueError("A model holds one fit, and not a batch of them.")
        for name, size in [("samples", len(self.fit.W)), ("features", self.fit.H.shape[1])]:
            if (labels := getattr(self, name)) is not None:
                if len(labels) != size:
                    raise ValueError(f"The fit has {size} {name}, but {len(labels)} names were given.")
                object.__setattr__(self, name, labels if isinstance(labels, pd.Index) else pd.Index(labels))

    @classmethod
    def from_data(cls, data: Any, rank: int, objective: Objective = FROBENIUS, **options: Any) -> "Model":
        """Factorize a DataFrame, a result of `jnmf.io.read`, or a bare matrix. NaN is missing.

        `options` are those of `factorize`, and `restarts` and `progress` as in `sweep`.
        """
        table = Table.of(data)
        for name in {"fixed", "init"} & set(options):
            options[name] = _by_name(options[name], table)
        fit = fit_once(table.X, rank, objective, **options)
        if not fit.converged and options.get("tol") != 0:
            warnings.warn(f"The fit ended as {fit.status.name}.", RuntimeWarning, stacklevel=2)
        return cls(fit, objective, table.samples, table.features)

    @property
    def components(self) -> pd.Index:
        return pd.Index([f"nmf{k}" for k in range(len(self.fit.H))])

    @property
    def W(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.W), self.samples, self.components)

    @property
    def H(self) -> pd.DataFrame:
        return pd.DataFrame(np.asarray(self.fit.H), self.components, self.features)

    def transform(self, data: Any, objective: Objective | None = None, **options: Any) -> pd.DataFrame:
        """Coefficients for new samples. Features are matched by name, and further ones ignored."""
        table = Table.of(data).aligned(self.features)
        if np.ndim(table.X) == 2 and np.shape(table.X)[1] != self.fit.H.shape[1]:
            raise ValueError(
                f"The model has {self.fit.H.shape[1]} features, but the data has {np.shape(table.X)[1]}."
            )
        options.setdefault("typical", np.asarray(self.fit.W).mean(axis=0))
        W = transform_once(table.X, self.fit.H, self.objective if objective is None else objective, **options)
        return pd.DataFrame(W, table.samples, self.components)

    def __repr__(self) -> str:
        return f"Model({self.fit!r}, {' + '.join(term.name for term in self.objective.terms)})"


def check_layer(layer: str | None, choices: Any) -> None:
    if layer is not None and layer not in choices:
        raise ValueError(f"There is no layer {layer!r}. The choices are: {listed(choices) or 'none'}.")


def anndata_table(adata: Any, layer: str | None = None) -> Table:
    """`adata.X`, a layer of it, or its `"raw"`, which must not be negative if another one would do."""
    choices = [*(name for name in adata.layers if name), *(["raw"] if adata.raw is not None else [])]
    check_layer(layer, choices)
    source = adata.raw if layer == "raw" and layer not in adata.layers else adata
    X = source.X if layer is None or source is not adata else adata.layers[layer]
    if X is None or (layer is None and choices and X.min() < 0):
        fault = "is empty" if X is None else "has negative values, as it does after scaling"
        raise ValueError(f"X {fault}. Choose one of {listed(choices)} with layer= or --layer.")
    return Table(X, adata.obs_names, source.var_names)


def factorize_anndata(
    adata: Any,
    rank: int,
    objective: Objective = FROBENIUS,
    *,
    layer: str | None = None,
    mask_var: Any = None,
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
        mask = np.asarray(adata.var[mask_var] if isinstance(mask_var, str) else mask_var, bool)
        chosen = adata.var_names[mask]
        table = Table(table.X[:, mask], table.samples, chosen) if own_genes else table.aligned(chosen)
    model = Model.from_data(table, rank, objective, **options)
    fit, loadings = model.fit, np.zeros((adata.n_vars, rank), model.fit.H.dtype)
    # `raw` may have more genes than `varm` has rows for. The model keeps them all.
    H = fit.H if own_genes else Table(fit.H, None, table.features).aligned(adata.var_names[mask]).X
    loadings[mask] = H.T
    adata.obsm[f"X_{key_added}"], adata.varm[f"{key_added}_components"] = fit.W, loadings
    adata.uns[key_added] = {
        "params": {
            "rank": rank,
            "layer": layer or "X",
            "objective": " + ".join(t.name for t in objective.terms),
        },
        "value": float(fit.value),
        "loss": float(fit.loss),
        "kkt": float(fit.kkt),
        "steps": int(fit.steps),
        "status": fit.status.name,
    }
    return model
