"""A matrix with the names of its rows and columns, from whatever kind of table users hold."""

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import scipy.sparse

from .errors import listed
from .indices import check_indices
from .kinds import MatrixLike
from .names import Names, places, taken

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData


class NamedGraph(scipy.sparse.csr_array):
    """An adjacency that knows the names of its `nodes`. A matrix that is computed from it does not."""

    nodes: "pd.Index | None" = None


class Table(NamedTuple):
    """A matrix with the names of its rows and columns, as `jnmf.io.read` returns it.

    Attributes:
        X: The numbers, samples x features, dense or sparse.
        samples: The names of the rows as a pandas `Index`, or `None` if they have none.
        features: The names of the columns as a pandas `Index`, or `None` if they have none.
        notes: Remarks on how the file was read, such as which columns were taken as names.

    Example:
        ```python
        table.T.to_csv("genes_by_samples.csv")
        data = jnmf.io.read("genes_by_samples.csv").T
        print(data.samples[:3], data.features[:3])
        ```
    """

    X: MatrixLike
    samples: "pd.Index | None" = None
    features: "pd.Index | None" = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: MatrixLike) -> "Table":
        """From a pandas, Polars or Arrow table, an AnnData, or a bare matrix."""
        if isinstance(data, Table):
            return data
        if isinstance(data, NamedGraph):
            return cls(scipy.sparse.csr_array(data), data.nodes, data.nodes)
        if isinstance(data, np.ndarray | jax.Array | list | tuple) or scipy.sparse.issparse(data):
            return cls(data)
        if is_anndata(data):
            return anndata_table(data)
        pd = sys.modules.get("pandas")
        if pd is not None and isinstance(data, pd.DataFrame):
            zero = [d == pd.SparseDtype(getattr(d, "subtype", float), 0) for d in set(data.dtypes)]
            return cls(data.sparse.to_coo() if zero and all(zero) else data, data.index, data.columns)
        return _from_columns(data) if hasattr(data, "schema") else cls(data)

    @property
    def names(self) -> Names:
        return Names(self.samples, self.features)

    @property
    def T(self) -> "Table":
        """The transposed table, in which the samples and the features have changed places."""
        return Table(self.X.T, self.features, self.samples, self.notes)

    def in_order(self, wanted: Names, what: str) -> MatrixLike:
        """Its matrix, with the `wanted` rows and columns. An error calls it `what`."""
        rows = places(self.samples, wanted.rows, f"rows of {what}")
        return taken(self.X, rows, places(self.features, wanted.columns, f"columns of {what}"))

    def aligned(self, features: "pd.Index | None", what: str = "features") -> "Table":
        """With exactly these `features`, in their order. Without names on both sides, as it is."""
        if self.features is None or (columns := places(self.features, features, what)) is None:
            return self
        unused = self.features.delete(columns)
        notes = (f"{len(unused)} {what} are not used: {listed(unused)}",) if len(unused) else ()
        return Table(taken(self.X, None, columns), self.samples, features, self.notes + notes)

    def labelling(self, values: np.ndarray) -> "pd.DataFrame":
        """A dense array that goes with this table, or broadcasts to it, as a DataFrame."""
        import pandas as pd

        names = Names().or_else(self.names, values.shape)
        return pd.DataFrame(values, names.rows, names.columns, copy=False)


def factors_in_order(
    W: MatrixLike, H: MatrixLike, names: Names, what: str = ""
) -> tuple[MatrixLike, MatrixLike]:
    """`W` by its samples, and `H` by its features. Either may be `None`."""
    W, H = Table.of(W), Table.of(H)
    both = W.features is not None and H.samples is not None and set(W.features) == set(H.samples)
    return (
        W.in_order(Names(names.rows, H.samples if both else None), f"{what}W"),
        H.in_order(Names(None, names.columns), f"{what}H"),
    )


def _from_columns(data: MatrixLike) -> Table:
    """A table with no index. Its columns of text and dates label the rows."""
    import narwhals as nw
    import pandas as pd

    frame = nw.from_native(data).lazy().collect()
    numbers = [name for name, kind in frame.schema.items() if kind.is_numeric() or kind == nw.Boolean]
    labels = [pd.Index(frame[name].to_list(), name=name) for name in frame.columns if name not in numbers]
    if not numbers:
        raise ValueError(f"The table has no column of numbers, only {listed(frame.columns)}.")
    single = all(frame.schema[name] == nw.Float32 for name in numbers)
    X = frame.select(nw.col(numbers).cast(nw.Float32 if single else nw.Float64)).to_numpy()
    samples = None if not labels else labels[0] if len(labels) == 1 else pd.MultiIndex.from_arrays(labels)
    return Table(X, samples, pd.Index(numbers))


def is_anndata(data: object) -> bool:
    return hasattr(type(data), "obs_names") and hasattr(type(data), "layers")


def check_layer(layer: str | None, choices: Collection[str]) -> None:
    if layer not in (None, "X") and layer not in choices:
        raise ValueError(f"There is no layer {layer!r}. The choices are: {listed(['X', *choices])}.")


def anndata_source(adata: "AnnData", layer: str | None) -> MatrixLike:
    """The AnnData, or its `raw` if that is what `layer` names. The two can have different genes."""
    return adata.raw if layer == "raw" and layer not in adata.layers else adata


def anndata_table(adata: "AnnData", layer: str | None = None) -> Table:
    """Its `"X"`, a layer or its `"raw"`. By default `X`, which must not be negative if another would do."""
    choices = [*(name for name in adata.layers if name), *(["raw"] if adata.raw is not None else [])]
    check_layer(layer, choices)
    source = anndata_source(adata, layer)
    X: MatrixLike = adata.layers[layer] if layer is not None and layer in adata.layers else source.X
    if adata.isbacked and X is not None and not scipy.sparse.issparse(X):
        X = X.to_memory() if hasattr(X, "to_memory") else np.asarray(X)
    if scipy.sparse.issparse(X):
        check_indices(X, "X")
    if X is None or (layer is None and choices and X.min() < 0):
        fault = "is empty" if X is None else "has negative values, as it does after scaling"
        raise ValueError(f"X {fault}. Choose a layer with layer= or --layer. It has {listed(choices)}.")
    return Table(X, adata.obs_names, source.var_names)
