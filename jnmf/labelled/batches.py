"""The batch that each sample belongs to."""

import numpy as np
import pandas as pd

from ..data import index_of
from ..inputs import MatrixLike, Table, is_anndata, listed, places


def batch_columns(data: MatrixLike, table: Table) -> pd.DataFrame:
    """What is known of the samples by name: the `obs` of an AnnData, or else the label columns of a table."""
    if is_anndata(data):
        return data.obs
    if table.samples is None:
        return pd.DataFrame()
    named = [name for name in table.samples.names if name is not None]
    return (
        pd.DataFrame({name: table.samples.get_level_values(name) for name in named}).set_axis(table.samples)
        if named
        else pd.DataFrame()
    )


def read_batch(batch: MatrixLike, data: MatrixLike, table: Table) -> pd.Index:
    """A label for each sample, from such labels or from the name of a column that holds them."""
    if isinstance(batch, str):
        if batch not in (columns := batch_columns(data, table)):
            choices = (
                f"The choices are: {listed(columns.columns)}"
                if columns.shape[1]
                else "It has no such columns"
            )
            raise ValueError(
                f"The data has no column of labels {batch!r}. {choices}. Or pass one for each sample."
            )
        batch = columns[batch]
    samples = np.shape(table.X)[0]
    order = places(index_of(batch), table.samples, "samples of batch")
    labels = np.asarray(batch, object)
    labels = labels if order is None else labels[order]
    if labels.shape != (samples,):
        raise ValueError(
            f"batch needs one label for each of the {samples:,} samples, but has shape {labels.shape}."
        )
    if (unknown := np.flatnonzero(pd.isna(labels))).size:
        names = unknown if table.samples is None else table.samples[unknown]
        raise ValueError(f"batch has no label for {len(unknown):,} samples: {listed(names)}.")
    return pd.Index(labels.tolist(), name=getattr(batch, "name", None))


def numbered(labels: pd.Index, known: pd.Index) -> np.ndarray:
    """The `known` batches keep their places, and others follow. Labels are compared as text, as names are."""
    return pd.factorize(np.array([*map(str, known), *map(str, labels)]))[0][len(known) :]
