"""The search applied to each row of a table, and to resamples of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ..data import SparseMatrix, Weights, as_matrix, as_stored, canonical, check_entries, name_unobserved
from ..fit import check_negative, objective_for
from ..inputs import HostMatrix, MatrixLike, Table, float_type
from ..objectives import FROBENIUS, KullbackLeibler, Objective
from .search import Counts, Measurements, Sample

# The gain in log-likelihood at which the last solve for a sample ends.
EXACT = 1e-9


class Subsets(NamedTuple):
    """The coefficients, and for each sample how well they fit its observed cells."""

    W: np.ndarray
    total: np.ndarray
    cosine: np.ndarray
    unexplained: np.ndarray
    loss: np.ndarray
    dispersion: np.ndarray
    kkt: np.ndarray


class Row(NamedTuple):
    """The observed cells of a sample, and its `problem`, unless nothing in it can be explained."""

    x: np.ndarray
    observed: np.ndarray
    problem: Sample | None


def _on_host(matrix: MatrixLike) -> HostMatrix:
    matrix = matrix.to_scipy() if isinstance(matrix, SparseMatrix) else matrix
    return canonical(matrix) if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def _dense_row(matrix: HostMatrix, i: int, background: float = 0.0) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return matrix[i].astype(float)
    row, stored = np.full(matrix.shape[1], background), slice(*matrix.indptr[i : i + 2])
    row[matrix.indices[stored]] = matrix.data[stored]
    return row


def _weights_by_row(weights: Weights, shape: tuple[int, int]) -> Iterator[np.ndarray]:
    rows, columns = (
        np.ones((1, size)) if part is None else np.asarray(part, float)
        for part, size in zip((weights.rows, weights.columns), shape, strict=True)
    )
    entries = None if weights.entries is None else _on_host(weights.entries)
    background = 0.0 if weights.background is None else float(weights.background)
    for i in range(shape[0]):
        yield (rows[:, i, None] * columns).sum(axis=0) * (
            1 if entries is None else _dense_row(entries, i, background)
        )


def _rows(table: Table, H: np.ndarray, objective: Objective, allow_negative: bool) -> Iterator[Row]:
    counts = type(objective.loss) is KullbackLeibler
    if len(objective.terms) > 1 or not (counts or type(objective.loss) is type(FROBENIUS.loss)):
        raise ValueError(
            "A refit takes jnmf.kl() or jnmf.frobenius(), with any weights and no further term, but not "
            f"{' + '.join(term.name for term in objective.terms)}. For that, use jnmf.transform."
        )
    check_negative(objective, allow_negative)
    X = as_matrix(table.X, "X")
    weights = objective_for(table._replace(X=X), objective, nan_is_missing=True).loss.weights
    if weights is not None:
        weights.check(X.shape)
    stored = as_stored(X)
    check_entries(stored, weights, allow_negative)
    name_unobserved(stored, weights, X.shape, table.names, columns_too=False)
    X, H = _on_host(X), np.asarray(H, float)
    # Counts of a feature that no component holds cannot be predicted, and would drown the others.
    explicable = H.any(axis=0) | (not counts)
    for i, weight in enumerate(_weights_by_row(weights or Weights(), X.shape)):
        x, observed, problem = _dense_row(X, i), weight > 0, None
        if x[used := observed & explicable].any():
            problem = (Counts if counts else Measurements).of(x[used], H[:, used], weight[used])
        yield Row(x[observed], observed, problem)


def fit_subsets(
    table: Table,
    H: np.ndarray,
    objective: Objective,
    sparsity: float,
    *,
    same_rows: bool = False,
    allow_negative: bool = False,
) -> Subsets:
    """For a table with the features of `H`, in which NaN is missing. The options are those of `transform`."""
    if objective.loss.tied_to_rows and not same_rows:
        raise ValueError(
            "The objective holds weights for particular rows. Leave out those of the training rows; or "
            "build them for this X and pass same_rows=True."
        )
    fits = []
    for x, observed, problem in _rows(table, H, objective, allow_negative):
        w, loss, dispersion, kkt = np.zeros(len(H)), 0.0, np.nan, 0.0
        if problem is not None:
            subset = problem.solve(*problem.search(sparsity)[:2], EXACT)
            w, loss = problem.coefficients(subset), subset.loss
            dispersion, kkt = problem.dispersion(subset, len(subset.used)), problem.residual(subset)
        y = (w @ H)[observed]
        with np.errstate(invalid="ignore"):  # an empty sample has neither
            cosine = x @ y / (np.linalg.norm(x) * np.linalg.norm(y))
            unexplained = np.abs(x - y).sum() / np.abs(x).sum()
        fits.append((w, x.sum(), cosine, unexplained, loss, dispersion, kkt))
    found = Subsets(*map(np.array, zip(*fits, strict=True)))
    return found._replace(W=found.W.astype(float_type(as_matrix(table.X, "X").dtype)))


def resample_subsets(
    table: Table,
    start: tuple[np.ndarray, np.ndarray],
    objective: Objective,
    sparsity: float,
    repeats: int,
    poisson: bool,
    rng: np.random.Generator,
    *,
    allow_negative: bool = False,
) -> Iterator[np.ndarray]:
    """For each sample, its coefficients under new noise, repeats x rank, searched for from the pair `start`.

    The noise has the sample's own dispersion, or with `poisson` the least that counts can have.
    """
    for w, (_, _, problem) in zip(start[0], _rows(table, start[1], objective, allow_negative), strict=True):
        if problem is None:
            yield np.zeros((repeats, len(w)))
            continue
        own = problem.search(sparsity, w.astype(float) if w.any() else None)
        noise = problem.dispersion_range[0] if poisson else problem.dispersion(own, len(own.used))
        # A resample has the data's noise and its own, and would seem twice as dispersed if it were asked.
        judged, w = problem.with_dispersion(problem.dispersion(own)), problem.coefficients(own)
        draws = (judged.redrawn(noise, rng) for _ in range(repeats))
        yield np.array([draw.coefficients(draw.search(sparsity, w if w.any() else None)) for draw in draws])
