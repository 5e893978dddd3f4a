"""One model as the edges want it: NaN is missing, restarts are allowed, and progress can be seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..data import as_matrix, name_unobserved
from ..fit import (
    Fit,
    State,
    Watch,
    factorize,
    objective_for,
    read_job,
    run,
    start_in_order,
    transform,
    with_features,
)
from ..inputs import KeyLike, MatrixLike, Table, read_key, whole_number
from ..objectives import Objective, Term, as_objective
from .batch_effects import Batches, Codes, transform_batches
from .batch_factors import BatchFactors
from .batches import to_host
from .sweeps import sweep


def _converted(table: Table) -> Table:
    return table._replace(X=as_matrix(table.X, "X"))


@contextlib.contextmanager
def _watching(progress: bool | None) -> Iterator[Watch]:
    if progress is False:
        yield None
        return
    from tqdm import tqdm

    with tqdm(unit=" steps", disable=None if progress is None else False) as progress_bar:

        def show(state: State) -> None:
            score = state.best.score
            progress_bar.set_postfix_str(f"objective {score.value:.6g}, kkt {score.kkt:.1e}", False)
            progress_bar.update(int(state.steps) - progress_bar.n)

        yield show


def fit_once(
    X: MatrixLike,
    rank: int,
    objective: Objective | Term,
    restarts: int = 1,
    progress: bool | None = False,
    **options: Any,
) -> Fit:
    """The best of `restarts` fits, as NumPy arrays. `progress=None` shows a bar on a terminal."""
    X = _converted(Table.of(X))
    objective = objective_for(X, objective, nan_is_missing=True)
    if restarts != 1:
        result = sweep(X, rank, objective, restarts=restarts, progress=progress, **options)
        return result.best if result.best_starts() else result.fits[0]
    if progress is False:
        return to_host(factorize(X, rank, objective, **options))
    job = read_job(X, rank, objective, **options)
    with _watching(progress) as watch:
        return to_host(run(job, watch))


def fit_with_batches(
    table: Table,
    rank: int,
    objective: Objective,
    codes: Codes,
    restarts: int = 1,
    progress: bool | None = False,
    key: KeyLike = None,
    **options: Any,
) -> tuple[Fit, BatchFactors]:
    """`fit_once` for samples that lie in numbered batches, with the factors of those."""
    table = _converted(table)
    objective = objective_for(table, objective, nan_is_missing=True)
    options |= {
        name: start_in_order(options[name], table.names, name) for name in {"init", "fixed"} & set(options)
    }
    batches = Batches.of(table, objective, codes, codes.max() + 1, options.get("allow_negative", False))
    name_unobserved(batches.X, objective.loss.weights, batches.X.shape, table.names)
    others = range(1, whole_number(restarts, "restarts", 1))
    starts: list[dict[str, Any]] = [
        {"key": key},
        *({"init": "random", "key": jax.random.fold_in(read_key(key), i)} for i in others),
    ]
    with _watching(progress) as watch:
        fits = (batches.fitted(rank, options | start, None, watch) for start in starts)
        return min(fits, key=lambda found: np.nan_to_num(found[0].value, nan=np.inf))


def transform_once(
    X: MatrixLike,
    H: MatrixLike,
    objective: Objective,
    same_rows: bool = False,
    batches: tuple[Fit, Codes, BatchFactors] | None = None,
    **options: Any,
) -> np.ndarray:
    """`batches` are the fit that `H` is from, the new samples' batches, and the factors of the known ones."""
    components = Table.of(H)
    X, objective = with_features(Table.of(X), as_objective(objective), components.features)
    X = _converted(X)
    if components.X.shape[1] != X.X.shape[1]:
        raise ValueError(f"The model has {components.X.shape[1]} features, but the data has {X.X.shape[1]}.")
    if same_rows or not any(term.tied_to_rows for term in objective.terms):
        objective, same_rows = objective_for(X, objective, nan_is_missing=True), True
    if batches is not None and same_rows:  # otherwise the objective is refused below
        return transform_batches(X, objective_for(X, objective), *batches, **options)
    return np.array(transform(X, components.X, objective, same_rows=same_rows, **options))
