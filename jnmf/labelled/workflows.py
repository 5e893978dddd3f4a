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
    """The result of `consensus`: the components that many runs agree on, and how well they agree.

    Attributes:
        model: The consensus as a `Model`, with the names of the samples and features.
        fit: The same as a `Fit`. Its `H` holds the median components, and its `W` is fitted to them on all
            the data.
        stability: For each component, its mean silhouette over the runs, by cosine distance. It is 1 if every
            run finds the same component, and near 0 if the runs do not tell it from another.
        spread: For each component, the root-mean-square distance of the kept runs from it. Components are
            compared at unit length, with each feature counting as much as it does in the loss.
        runs: The `Fit` of each run that did not fail.
        kept: For each of those runs, whether it went into the medians.

    Example:
        ```python
        result = jnmf.consensus(table, 3, restarts=4)
        print(result.table())
        profiles = result.model.profiles()
        ```
    """

    model: Model

    def table(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each `component`, and its `stability` and `spread`."""
        columns = {"component": self.model.components, "stability": self.stability, "spread": self.spread}
        return pd.DataFrame(columns)


@dataclass(frozen=True, repr=False)
class RankSelection(workflows.RankSelection):
    """The result of `select_rank`: the recommended rank, and the evidence for it.

    Attributes:
        rank: The recommended rank.
        reason: A sentence that says why it was chosen.

    Example:
        ```python
        selection = jnmf.select_rank(table, [2, 3], restarts=2)
        print(selection.reason)
        print(selection.table())
        ```
    """

    _prepared: Prepared
    _options: workflows.Options

    @functools.cached_property
    def model(self) -> Model:
        """A `Model` of all the data at the recommended rank, which is fitted on first use.

        It is the best of as many starts as `select_rank` had `restarts`.
        """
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
    """Find the components that many runs from random starts agree on.

    NMF has many local minima, so one fit may not be typical. This function matches the components of the runs
    to each other, drops the runs that lie far from the rest, and takes the median of each component. It then
    fits `W` to those medians.

    Args:
        X: The data, samples x features, in any form that `Model.from_data` takes. NaN marks a missing entry.
        rank: The number of components.
        objective: What to minimise, as for `factorize`.
        restarts: The number of runs, which must be at least two.
        resample: Whether the runs also get different data. `"rows"` gives each a bootstrap sample of the
            rows. `"counts"`, which needs the loss `kl`, redraws each entry from a Poisson distribution with
            that mean. With `None`, every run gets `X` itself.
        sketch: Whether to allow a shortcut for many runs on a large matrix under the plain squared loss. The
            runs are first fitted to a low-rank approximation of `X`, and those that reach the same minimum
            there share one fit to the data. With `False`, every run is fitted to the data from its own start.
        layer: For an AnnData, the name of a layer to use in place of its `X`, or `"raw"`.
        mask_var: Which features to use, as for `Model.from_data`.
        variable_genes: How many of the most variable features to keep, as for `Model.from_data`.
        unit_variance: Whether to divide each feature by its standard deviation before fitting.
        key: A JAX random key or an integer seed, for the starts and the resampling.
        memory: The bytes that the fits which run together may use. The default is a quarter of the device's
            memory.
        checkpoint: A folder in which finished fits are kept, so that the same call resumes after an
            interruption.
        progress: Whether to show a progress bar. By default it is shown only on a terminal.
        **options: Further arguments for `factorize`. Here `init` must be a name, and applies only to the
            first run.

    Returns:
        A `Consensus`, which holds the components as a `model`, and the `stability` of each.

    Example:
        ```python
        result = jnmf.consensus(table, 3, restarts=4)
        print(result.stability)
        ```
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
    """Recommend a rank, by how well it predicts hidden entries and how stable its components are.

    Each rank is fitted `restarts` times. Each of those runs hides different entries, and every rank has the
    same ones hidden. The rank is then chosen in two stages.

    First, the search begins at the rank with the lowest held-out error, and steps down for as long as the
    next rank is within one standard error of that lowest error. Second, it takes the highest rank up to that
    one which is stable and whose error is at most 10% higher. If there is none, the rank from the first stage
    is recommended.

    Args:
        X: The data, samples x features, in any form that `Model.from_data` takes. NaN marks a missing entry.
        ranks: The ranks to compare, such as `range(2, 11)`.
        objective: What to minimise, as for `factorize`.
        restarts: The number of runs for each rank, which must be at least two.
        holdout: The fraction of the entries that each run hides.
        min_stability: A rank is stable if each of its components has at least this stability, which is its
            mean silhouette over the runs, as in `Consensus`. The default is 0.8.
        layer: For an AnnData, the name of a layer to use in place of its `X`, or `"raw"`.
        mask_var: Which features to use, as for `Model.from_data`.
        variable_genes: How many of the most variable features to keep, as for `Model.from_data`.
        unit_variance: Whether to divide each feature by its standard deviation before fitting.
        key: A JAX random key or an integer seed, for the starts and the hidden entries.
        memory: The bytes that the fits which run together may use. The default is a quarter of the device's
            memory.
        checkpoint: A folder in which finished fits are kept, so that the same call resumes after an
            interruption.
        progress: Whether to show a progress bar. By default it is shown only on a terminal.
        **options: Further arguments for `factorize`. Here `init` must be a name, and applies only to the
            first run of each rank.

    Returns:
        A `RankSelection`, which holds the recommended `rank`, a `table()` of the evidence and a `model`.

    Example:
        ```python
        selection = jnmf.select_rank(table, [2, 3], restarts=2)
        print(selection.rank)
        ```
    """
    prepared = prepare_input(X, objective, layer, mask_var, variable_genes, unit_variance)
    options |= {"restarts": restarts, "key": key, "memory": memory, "progress": progress}
    rule: workflows.Options = {"holdout": holdout, "min_stability": min_stability, "checkpoint": checkpoint}
    found = workflows.select_rank(prepared.table, ranks, _with_nan_missing(prepared), **rule, **options)
    return RankSelection(**vars(found), _prepared=prepared, _options=options)
