"""Weights that are built from labelled data keep its labels, so that they can be aligned later."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from ..data import Weights
from ..inputs import Table

Arguments = ParamSpec("Arguments")


def keeping_names(builder: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """The result gets the names of the first argument. A dense one then is a DataFrame."""
    first = next(iter(inspect.signature(builder).parameters))

    @functools.wraps(builder)
    def labelled(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        weights = builder(*arguments, **options)
        table = Table.of(arguments[0] if arguments else options[first])
        if not table.names:
            return weights
        return (
            weights.named(table.names)
            if isinstance(weights, Weights)
            else table.labelling(np.asarray(weights))
        )

    return labelled
