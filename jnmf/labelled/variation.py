"""How much each feature varies. Sparse data stays sparse, and NaN counts as missing."""

import numpy as np
import scipy.sparse

from ..inputs import HostMatrix

# A gene that is seen in fewer cells than this ranks last. At unit variance it would be a few huge spikes.
FEWEST_CELLS = 10
# A deviation below this share of the mean is rounding, and the feature is constant.
CONSTANT = 1e-6


def _like(X: HostMatrix, values: np.ndarray) -> HostMatrix:
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)
    return values


def _column_sums(X: HostMatrix, values: np.ndarray) -> np.ndarray:
    """In float64, of `values` that are laid out like those of `X`."""
    if scipy.sparse.issparse(X):
        return np.ones(X.shape[0]) @ _like(X, values)
    return values.sum(axis=0, dtype=float)


def _at_entries(X: HostMatrix, per_column: np.ndarray) -> np.ndarray:
    return per_column[X.indices] if scipy.sparse.issparse(X) else per_column


def _means(X: HostMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean and number of known cells, and the stored values with that mean in the gaps."""
    values = X.data if scipy.sparse.issparse(X) else X
    gaps = ~np.isfinite(values)  # infinity is left for the fit to name
    if not gaps.any():
        return _column_sums(X, values) / X.shape[0], np.full(X.shape[1], X.shape[0]), values
    known = X.shape[0] - _column_sums(X, gaps)
    means = _column_sums(X, np.where(gaps, 0, values)) / np.maximum(known, 1)
    return means, known, np.where(gaps, _at_entries(X, means), values)


def deviations(X: HostMatrix) -> np.ndarray:
    """The standard deviation of each column of an array or a CSR matrix, or one if it is constant."""
    means, known, values = _means(X)
    squares = _column_sums(X, (values - _at_entries(X, means)) ** 2)
    if scipy.sparse.issparse(X):
        squares = squares + (X.shape[0] - np.bincount(X.indices, minlength=X.shape[1])) * means**2
    deviation = np.sqrt(squares / np.maximum(known - 1, 1))
    return np.where(deviation > CONSTANT * np.abs(means), deviation, 1)


def dispersions(X: HostMatrix) -> np.ndarray:
    """`Σ (x − μ)² / Σ μ` for each gene, where `μ` is the cell's total times the gene's share of all counts.

    It is about one for a gene that has only Poisson noise, whatever its abundance and the cells' depths.
    """
    means, _, values = _means(X)
    values = values.astype(float)
    filled = _like(X, values)
    depths = filled.sum(axis=1)
    if not (depths.any() and values.min(initial=0) >= 0):
        raise ValueError("variable_genes needs counts, but X has negative values or only zeros.")
    depths /= depths.mean()
    squares = _column_sums(X, values**2) - 2 * means * (depths @ filled) + means**2 * (depths @ depths)
    return squares / np.where(means > 0, means * X.shape[0], 1)


def most_variable(X: HostMatrix, count: int, among: np.ndarray) -> np.ndarray:
    """A mask of the `count` columns with the highest dispersion, out of those in the mask `among`."""
    cells = _column_sums(X, (X.data if scipy.sparse.issparse(X) else X) > 0)
    order = np.lexsort((-dispersions(X), cells < FEWEST_CELLS))
    return np.isin(np.arange(X.shape[1]), order[among[order]][:count])
