"""The optional parts of a saved model. To add one, give `Model` a field and `PARTS` a line."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from ..inputs import listed
from ..labelled import Model, Preparation
from .errors import ReadError
from .saved_labels import restore_labels, store_labels

# Turns a number, an array or a tuple of them into JSON that refers to the file's arrays; or turns that back.
Convert = Callable[[PyTree], PyTree]


class Part(NamedTuple):
    """How a field of `Model` becomes JSON, and comes back. Both are given the converter for arrays."""

    store: Callable[[Any, Convert], PyTree]
    restore: Callable[[PyTree, Convert], Any]


def record(kind: type) -> Part:
    """A dataclass of arrays, numbers and text. A field that a file lacks gets its default."""
    return Part(
        lambda value, store: {f.name: store(getattr(value, f.name)) for f in dataclasses.fields(kind)},
        lambda stored, fetch: kind(**{name: fetch(value) for name, value in stored.items()}),
    )


def _store_table(table: pd.DataFrame, store: Convert) -> PyTree:
    def column(values: pd.Series) -> PyTree:
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "iufb":
            return store(values.to_numpy())
        return store_labels(pd.Index(values))

    values = [column(values) for _, values in table.items()]
    return {"index": store_labels(table.index), "columns": store_labels(table.columns), "values": values}


def _restore_table(stored: PyTree, fetch: Convert) -> pd.DataFrame:
    values = (
        restore_labels(column) if isinstance(column, list) else fetch(column) for column in stored["values"]
    )
    table = pd.DataFrame(dict(enumerate(values)), restore_labels(stored["index"]))
    return table.set_axis(restore_labels(stored["columns"]), axis=1)


LABELS = Part(lambda labels, _: store_labels(labels), lambda stored, _: restore_labels(stored))
TABLE = Part(_store_table, _restore_table)
ARRAYS = Part(lambda value, store: store(value), lambda stored, fetch: fetch(stored))
NUMBER = Part(lambda value, store: store(float(value)), lambda stored, fetch: float(fetch(stored)))
PARTS = {
    "names": LABELS,
    "quality": TABLE,
    "preparation": record(Preparation),
    "fixed": ARRAYS,
    "sparsity": NUMBER,
    "batch": LABELS,
    "batch_factors": ARRAYS,  # its labels are the batches and the features
}


def store_parts(model: Model, store: Convert) -> dict[str, PyTree]:
    values = {name: getattr(model, name) for name in PARTS}
    return {name: PARTS[name].store(value, store) for name, value in values.items() if value is not None}


def restore_parts(stored: dict[str, PyTree], fetch: Convert) -> dict[str, Any]:
    # Without one of its parts, a model could transform new data wrongly.
    if unknown := sorted(set(stored) - set(PARTS)):
        raise ReadError(f"it holds {listed(unknown)}, which this jnmf does not know. Upgrade jnmf.")
    return {name: PARTS[name].restore(value, fetch) for name, value in stored.items()}
