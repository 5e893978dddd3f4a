"""One model as the edges want it: NaN is missing, restarts are allowed, and progress can be seen."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from .. import weights as builders
from ..data import Weights
from ..data.stored import as_matrix, canonical
from ..fit import Fit, factorize, transform
from ..fit.job import Job
from ..objectives.terms import Objective
from .batches import to_host
from .sweeps import sweep

REPORT_EVERY = 20


def missing_weights(X: Any, given: Weights | None) -> Weights | None:
    """The `given` weights, with zero wherever `X` is NaN. They are returned as they are if it never is."""
    sparse = scipy.sparse.issparse(X)
    X = canonical(X) if sparse else np.asarray(X)
    values = X.data if sparse else X
    if values.dtype.kind != "f" or not np.isnan(values.min(initial=0)):
        return given
    base = given or Weights()
    base.check(X.shape)
    if base.entries is None and sparse:
        listed = X.tocoo()
        rows, columns = (index[np.isnan(listed.data)] for index in listed.coords)
        gaps = builders.sparse(scipy.sparse.coo_array((np.zeros(len(rows)), (rows, columns)), X.shape), 1)
        return replace(base, entries=gaps.entries, background=gaps.background)
    if base.entries is not None and not hasattr(base.entries, "ndim"):
        return given  # sparse weights say for themselves which entries count
    known = builders.observed(X.toarray() if sparse else X)
    return replace(base, entries=known if base.entries is None else known * np.asarray(base.entries))


def with_missing(X: Any, objective: Objective) -> Objective:
    weights = missing_weights(X, objective.loss.weights)
    return objective if weights is objective.loss.weights else objective.with_weights(weights)


def fit_once(
    X: Any, rank: int, objective: Objective, restarts: int = 1, progress: bool | None = False, **options: Any
) -> Fit:
    """The best of `restarts` fits, as NumPy arrays. `progress=None` shows a bar on a terminal."""
    X = as_matrix(X, "X")
    objective = with_missing(X, objective)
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
    X = as_matrix(X, "X")
    if same_rows or not any(term.tied_to_rows for term in objective.terms):
        objective, same_rows = with_missing(X, objective), True
    return np.array(transform(X, H, objective, same_rows=same_rows, **options))
