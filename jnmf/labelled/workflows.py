"""`consensus` and `select_rank` as users call them: on labelled input, and with a `Model` in the result."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from .. import workflows
from ..data import ShardedMatrix, SparseMatrix, split_of
from ..fit import objective_for
from ..inputs import KeyLike, MatrixLike, PathLike
from ..objectives import FROBENIUS, Objective, Term
from .model import Model
from .preparation import Prepared, prepare_input


@dataclass(frozen=True, repr=False)
class Consensus(workflows.Consensus):
    """The result of `consensus`. Besides the bare arrays, `model` is the consensus with its labels."""

    model: Model

    def table(self) -> pd.DataFrame:
        """Each component's `stability` and `spread`."""
        columns = {"component": self.model.components, "stability": self.stability, "spread": self.spread}
        return pd.DataFrame(columns)


@dataclass(frozen=True, repr=False)
class RankSelection(workflows.RankSelection):
    """The result of `select_rank`: the recommended `rank`, the `reason`, a `table()` and a `model`."""

    _prepared: Prepared
    _options: workflows.Options

    @functools.cached_property
    def model(self) -> Model:
        """The best of as many starts at the recommended rank, on all the data. It is fitted on first use."""
        return Model.from_prepared(self._prepared, self.rank, **self._options)


def _with_nan_missing(prepared: Prepared) -> Objective:
    """Data that `prepare` or `shard` has laid out is not fetched back to be searched."""
    laid_out = isinstance(prepared.table.X, SparseMatrix | ShardedMatrix) or split_of(prepared.table.X)
    return objective_for(prepared.table, prepared.objective, nan_is_missing=not laid_out)


def consensus(
    X: MatrixLike,
    rank: int,
    objective: Objective | Term = FROBENIUS,
    *,
    restarts: int = 50,
    resample: str | None = None,
    sketch: bool = True,
    layer: str | None = None,
    mask_var: MatrixLike = None,
    variable_genes: int | None = None,
    unit_variance: bool = False,
    key: KeyLike = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Consensus:
    """Fit from many random starts, match the components, drop outlying runs and take medians.

    `resample="rows"` gives each run a bootstrap sample of the rows, and `"counts"`, for KL, redraws
    each entry from a Poisson distribution. `X` is read and prepared as by `Model.from_data`, so NaN is
    missing. The other arguments are those of `sweep`, so `init` names the first start.

    Many plain Frobenius fits of a large matrix first descend on a low-rank `sketch` of it, and those that
    find the same minimum there share one fit to the data. `sketch=False` fits each from its random start.
    """
    if resample == "counts" and unit_variance:
        raise ValueError('resample="counts" redraws counts, which unit_variance would have rescaled.')
    prepared = prepare_input(X, objective, layer, mask_var, variable_genes, unit_variance)
    options |= {
        "restarts": restarts,
        "key": key,
        "memory": memory,
        "checkpoint": checkpoint,
        "sketch": sketch,
    }
    found = workflows.consensus(
        prepared.table, rank, _with_nan_missing(prepared), resample=resample, progress=progress, **options
    )
    return Consensus(**vars(found), model=Model.of(found.fit, prepared, options.get("fixed")))


def select_rank(
    X: MatrixLike,
    ranks: int | Sequence[int],
    objective: Objective | Term = FROBENIUS,
    *,
    restarts: int = 5,
    holdout: float = 0.1,
    min_stability: float = workflows.MIN_STABILITY,
    layer: str | None = None,
    mask_var: MatrixLike = None,
    variable_genes: int | None = None,
    unit_variance: bool = False,
    key: KeyLike = None,
    memory: float | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> RankSelection:
    """Recommend a rank, by held-out error and by stability.

    From the rank with the lowest error, step down while the next is within one standard error of it. Then
    take the highest rank up to that one which is stable and has at most 10% more error, if there is one.
    A rank is stable if every component has a silhouette of at least `min_stability` over the restarts.

    Each of the `restarts` hides different entries, and the same ones from every rank. `X` is read and
    prepared as by `Model.from_data`, so NaN is missing. The other arguments are those of `sweep`.
    """
    prepared = prepare_input(X, objective, layer, mask_var, variable_genes, unit_variance)
    options |= {"restarts": restarts, "key": key, "memory": memory, "progress": progress}
    rule: workflows.Options = {"holdout": holdout, "min_stability": min_stability, "checkpoint": checkpoint}
    found = workflows.select_rank(prepared.table, ranks, _with_nan_missing(prepared), **rule, **options)
    return RankSelection(**vars(found), _prepared=prepared, _options=options)
