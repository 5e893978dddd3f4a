"""Weights that are built from labelled data keep its labels, so that they can be aligned later."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..data import Weights
from ..inputs import Table

if TYPE_CHECKING:
    import pandas as pd


def keeping_names[**Arguments, Built](
    builder: Callable[Arguments, Built],
) -> Callable[Arguments, "Built | pd.DataFrame"]:
    """The result gets the names of the first argument. A dense one then is a DataFrame."""
    first = next(iter(inspect.signature(builder).parameters))

    @functools.wraps(builder)
    def labelled(*arguments: Arguments.args, **options: Arguments.kwargs) -> "Built | pd.DataFrame":
        weights = builder(*arguments, **options)
        table = Table.of(arguments[0] if arguments else options[first])
        if not table.names:
            return weights
        if isinstance(weights, Weights):
            return weights.named(table.names)
        return table.labelling(np.asarray(weights))

    return labelled
