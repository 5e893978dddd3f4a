"""One model as the edges want it: NaN is missing, restarts are allowed, and progress can be seen."""

from typing import Any

import numpy as np

from ..data import as_matrix
from ..fit import Fit, State, factorize, objective_for, read_job, run, transform, with_features
from ..inputs import MatrixLike, Table
from ..objectives import Objective, Term, as_objective
from .batches import to_host
from .sweeps import sweep


def _converted(table: Table) -> Table:
    return table._replace(X=as_matrix(table.X, "X"))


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
    from tqdm import tqdm

    job = read_job(X, rank, objective, **options)
    with tqdm(unit=" steps", disable=None if progress is None else False) as progress_bar:

        def show(state: State) -> None:
            score = state.best.score
            progress_bar.set_postfix_str(
                f"objective {score.value:.6g}, kkt {score.kkt:.1e} of {job.rule.tol:.1e}", False
            )
            progress_bar.update(int(state.steps) - progress_bar.n)

        return to_host(run(job, show))


def transform_once(
    X: MatrixLike, H: MatrixLike, objective: Objective, same_rows: bool = False, **options: Any
) -> np.ndarray:
    components = Table.of(H)
    X, objective = with_features(Table.of(X), as_objective(objective), components.features)
    X = _converted(X)
    if components.X.shape[1] != X.X.shape[1]:
        raise ValueError(f"The model has {components.X.shape[1]} features, but the data has {X.X.shape[1]}.")
    if same_rows or not any(term.tied_to_rows for term in objective.terms):
        objective, same_rows = objective_for(X, objective, nan_is_missing=True), True
    return np.array(transform(X, components.X, objective, same_rows=same_rows, **options))
