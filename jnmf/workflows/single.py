"""One model as the edges want it: NaN is missing, restarts are allowed, and progress can be seen."""

from typing import Any

import numpy as np

from ..data import as_matrix
from ..fit import Fit, Job, factorize, objective_for, transform, with_features
from ..inputs import Table
from ..objectives import Objective
from .batches import to_host
from .sweeps import sweep

REPORT_EVERY = 20


def _converted(table: Table) -> Table:
    return table._replace(X=as_matrix(table.X, "X"))


def fit_once(
    X: Any, rank: int, objective: Objective, restarts: int = 1, progress: bool | None = False, **options: Any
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

    job = Job.of(X, rank, objective, **options).begun()
    with tqdm(unit=" steps", disable=None if progress is None else False) as bar:
        while True:
            job = job.pausing(REPORT_EVERY)
            fit = job.run()
            bar.set_postfix_str(
                f"objective {fit.value:.6g}, kkt {fit.kkt:.1e} of {job.controls.tol:.1e}", False
            )
            bar.update(int(fit.steps) - bar.n)
            if not job.is_paused(fit):
                return to_host(fit)
            job = job.continuing(fit)


def transform_once(
    X: Any, H: Any, objective: Objective, same_rows: bool = False, **options: Any
) -> np.ndarray:
    components = Table.of(H)
    X, objective = with_features(Table.of(X), objective, components.features)
    X = _converted(X)
    if components.X.shape[1] != X.X.shape[1]:
        raise ValueError(f"The model has {components.X.shape[1]} features, but the data has {X.X.shape[1]}.")
    if same_rows or not any(term.tied_to_rows for term in objective.terms):
        objective, same_rows = objective_for(X, objective, nan_is_missing=True), True
    return np.array(transform(X, components.X, objective, same_rows=same_rows, **options))
