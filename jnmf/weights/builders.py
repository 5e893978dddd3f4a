"""Weights computed from the data. Each result can be passed as a loss's `weights=`."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jaxtyping import ScalarLike
from numpy.typing import ArrayLike

from ..data import (
    ShardedMatrix,
    SparseMatrix,
    Weights,
    adjacency_in_order,
    as_matrix,
    canonical,
    index_of,
    is_sparse,
    non_negative_matrix,
    on_host,
)
from ..inputs import EntryError, MatrixLike, Table, non_negative, places, scalar, whole_number
from ..numerics import is_traced
from ..objectives import W_SIDE, side_of
from .errors import agreement, read_graph
from .naming import keeping_names

# The inverse density of the loneliest sample is at most about 1 / this times the typical one.
DENSITY_FLOOR = 0.01
# A block of about so many entries stays in the cache.
BLOCK_CELLS, LEAST_BLOCK_ROWS = 2**16, 64


@keeping_names
def observed(X: MatrixLike) -> np.ndarray | Array | Weights:
    """Give the known entries a weight of one, and the missing entries a weight of zero.

    Args:
        X: The data. An entry is missing if it is NaN, or if `X` is sparse and does not store it.

    Returns:
        Weights for a loss: an array shaped like `X`, or a `Weights` if `X` is sparse or sharded.

    Example:
        ```python
        gappy = X.copy()
        gappy[0, :5] = np.nan
        objective = jnmf.frobenius(weights=jnmf.weights.observed(gappy))
        ```
    """
    X = as_matrix(X, "X", sharded=True)
    if isinstance(X, ShardedMatrix):
        known = observed(X.parts)
        parts: MatrixLike = known.entries if isinstance(known, Weights) else known
        return Weights(entries=replace(X, parts=parts))
    if scipy.sparse.issparse(X):
        X = canonical(X)
        return sparse(scipy.sparse.csr_array((~np.isnan(X.data), X.indices, X.indptr), X.shape))
    if isinstance(X, SparseMatrix):
        known = X.by_row.stored & ~jnp.isnan(X.values)
        return Weights(entries=X.with_values(known.astype(X.dtype)))
    return (X == X).astype(np.float32)


@keeping_names
def sparse(entries: MatrixLike, background: ScalarLike = 0) -> Weights:
    """Make weights from a sparse matrix, with one common weight for all the entries that it does not store.

    This suits data such as clicks or purchases, where a zero is weak evidence rather than a missing value.

    Args:
        entries: A sparse matrix with the shape of the data, which holds the weights of some entries.
        background: The weight of every other entry. With zero, those entries are missing.

    Returns:
        A `Weights` for a loss.

    Example:
        ```python
        import scipy.sparse

        confidence = scipy.sparse.csr_array(np.log1p(X))
        objective = jnmf.frobenius(weights=jnmf.weights.sparse(confidence, background=0.1))
        ```
    """
    if not is_sparse(Table.of(entries).X):
        raise ValueError("entries must be a sparse matrix. Dense weights can be passed as they are.")
    background = scalar(background, "background")
    absent = not is_traced(background) and background == 0
    return Weights(entries=non_negative_matrix(entries, "weights"), background=None if absent else background)


@keeping_names
def uncertainty(u: MatrixLike) -> np.ndarray | Array:
    """Weight each measurement by `1 / u²`, where `u` is its uncertainty, as positive matrix factorization
    does.

    Args:
        u: The standard deviation of each measurement, as a dense array or table shaped like the data. Values
            must be positive. NaN or infinity gives a weight of zero.

    Returns:
        Weights for a loss, with the shape of `u`.

    Example:
        ```python
        u = 0.5 + 0.1 * X
        objective = jnmf.frobenius(weights=jnmf.weights.uncertainty(u))
        ```
    """
    u = as_matrix(u, "u")
    if is_sparse(u):
        raise ValueError("u must be dense, since every entry needs an uncertainty.")
    xp = jnp if is_traced(u) else np
    if xp is np and np.any(u <= 0):
        index = np.argwhere(u <= 0)[0]
        raise EntryError(
            "u",
            index,
            "not positive",
            f"Uncertainties must be positive, but {{entry}} is {u[tuple(index)]}. Use the detection limit "
            "there, or NaN to ignore the entry.",
        )
    return xp.where(xp.isnan(u), 0, (1 / xp.where(xp.isnan(u), 1, u)) ** 2)


@keeping_names
def variance(X: MatrixLike, per: str = "feature") -> np.ndarray:
    """Weight each feature, or each sample, by its share of the total variance.

    Args:
        X: The data, samples x features.
        per: `"feature"` for a weight for each column, or `"sample"` for one for each row.

    Returns:
        Weights for a loss that sum to one, as 1 x features or samples x 1.

    Example:
        ```python
        objective = jnmf.frobenius(weights=jnmf.weights.variance(X))
        ```
    """
    if per not in ("feature", "sample"):
        raise ValueError(f'per must be "feature" or "sample", not {per!r}.')
    X, axis = on_host(X), int(per == "sample")
    if scipy.sparse.issparse(X):
        spread = np.maximum((X * X).mean(axis=axis) - X.mean(axis=axis) ** 2, 0)
    else:
        spread = _squared_deviations(X.T if axis else X)
    return np.expand_dims(_shares(spread), axis)


@keeping_names
def tfidf(X: MatrixLike, background: float = 0.1) -> np.ndarray | Weights:
    """Weight each word count by its tf-idf, so that words which are typical of a document count for more.

    The tf-idf (term frequency times inverse document frequency) is that of scikit-learn's `TfidfTransformer`.
    It is divided by its mean over the non-zero entries, and `background` is added.

    Args:
        X: The counts, documents x words, dense or sparse.
        background: The weight of the words that a document lacks. At zero, a fit could predict anything for
            them.

    Returns:
        Weights for a loss: an array shaped like `X`, or a `Weights` if `X` is sparse.

    Example:
        ```python
        objective = jnmf.frobenius(weights=jnmf.weights.tfidf(X))
        ```
    """
    from sklearn.feature_extraction.text import TfidfTransformer

    X = on_host(X)
    scores = scipy.sparse.csr_array(TfidfTransformer().fit_transform(X))
    non_negative(scores.data, "X's tf-idf")
    scores.eliminate_zeros()
    scores.data = scores.data / (scores.data.mean() if scores.nnz else 1) + background
    if scipy.sparse.issparse(X):
        return sparse(scores, background)
    return np.maximum(scores.toarray(), scalar(background, "background"))


@keeping_names
def local_variance(
    X: MatrixLike, shape: tuple[int, ...] | None = None, window: int = 3, a: ScalarLike | None = None
) -> np.ndarray:
    """Weight each pixel by `1 / (1 + a · v)`, where `v` is the variance around it, so that noise counts less.

    Args:
        X: Dense images, one in each row. Without a `shape`, `X` as a whole is one image.
        shape: The shape of each image, such as `(height, width)`.
        window: The side, in pixels, of the square over which the variance is taken.
        a: How strongly the variance lowers the weight. The default is one over the mean of `v`.

    Returns:
        Weights for a loss, with the shape of `X`.

    Example:
        ```python
        objective = jnmf.frobenius(weights=jnmf.weights.local_variance(X, shape=(4, 5)))
        ```
    """
    from scipy.ndimage import uniform_filter

    X, window = on_host(X), whole_number(window, "window", 2)
    if scipy.sparse.issparse(X):
        raise ValueError("local_variance needs dense images. Pass X.toarray().")
    if shape is not None and np.prod(shape) != X.shape[1]:
        raise ValueError(f"An image of shape {shape} does not have X's {X.shape[1]} features.")
    images = X[None] if shape is None else X.reshape(len(X), *shape)
    mean, square = (uniform_filter(p, window, axes=range(1, images.ndim)) for p in (images, images**2))
    spread = np.maximum(square - mean**2, 0).reshape(X.shape)
    return 1 / (1 + spread * (1 / (spread.mean() or 1) if a is None else scalar(a, "a")))


@keeping_names
def information_gain(X: MatrixLike, labels: ArrayLike) -> np.ndarray:
    """Weight each feature by how much its presence says about the classes of the samples.

    The information gain of a feature is the mutual information between the labels and whether the feature is
    non-zero.

    Args:
        X: The data, samples x features, dense or sparse.
        labels: The class of each sample.

    Returns:
        Weights for a loss that sum to one, as 1 x features.

    Example:
        ```python
        labels = np.arange(len(X)) % 2
        objective = jnmf.frobenius(weights=jnmf.weights.information_gain(X, labels))
        ```
    """
    from scipy.special import entr

    order = places(index_of(labels), Table.of(X).samples, "samples of labels")
    X, labels = on_host(X), np.asarray(labels)[slice(None) if order is None else order]
    if labels.shape != X.shape[:1]:
        raise ValueError(
            f"labels needs one entry for each of {X.shape[0]} samples, but has shape {labels.shape}."
        )
    classes = np.unique(labels, return_inverse=True)[1]
    members = scipy.sparse.csr_array((np.ones(len(classes)), (classes, np.arange(len(classes)))))
    present = scipy.sparse.csr_array(members @ (X != 0)).toarray()
    sizes = members.sum(axis=1)[:, None]
    joint = np.stack([present, sizes - present]) / len(classes)
    gain = (
        entr(sizes / len(classes)).sum() + entr(joint.sum(axis=1)).sum(axis=0) - entr(joint).sum(axis=(0, 1))
    )
    return _shares(np.where(gain > 1e-12, gain, 0))[None]


@keeping_names
def inverse_density(X: MatrixLike, neighbours: int = 30, bandwidth: ScalarLike | None = None) -> np.ndarray:
    """Weight each sample by one over the density of samples around it, so that rare kinds count for more.

    The density is the mean of a Gaussian kernel over the sample's nearest neighbours. A hundredth of the mean
    density is added, which limits the weight of an isolated sample.

    Args:
        X: The data, samples x features.
        neighbours: How many nearest samples to use.
        bandwidth: The standard deviation of the kernel. The default is the mean distance to those neighbours.

    Returns:
        Weights for a loss whose mean is one, as samples x 1.

    Example:
        ```python
        objective = jnmf.frobenius(weights=jnmf.weights.inverse_density(X, neighbours=10))
        ```
    """
    from sklearn.neighbors import NearestNeighbors

    X = on_host(X)
    count = min(whole_number(neighbours, "neighbours", 1), X.shape[0] - 1)
    distances = NearestNeighbors(n_neighbors=count).fit(X).kneighbors()[0]
    width = (distances.mean() if bandwidth is None else scalar(bandwidth, "bandwidth")) or 1
    density = np.exp(-((distances / width) ** 2) / 2).mean(axis=1)
    weights = 1 / (density + DENSITY_FLOOR * (density.mean() or 1))
    return (weights / weights.mean())[:, None]


@keeping_names
def neighbourhood(
    X: MatrixLike, adjacency: MatrixLike, on: str = "W", sigma: ScalarLike | None = None
) -> np.ndarray:
    """Weight each entry by how well it agrees with the same entry of its neighbours in a graph.

    The weight is the mean of `exp(−d²/σ²)` over the neighbours, weighted by their edges, where `d` is the
    difference between the two values. An entry without neighbours gets a weight of one.

    Args:
        X: The dense data, samples x features.
        adjacency: The symmetric matrix of edge weights, such as a result of `jnmf.graphs.knn`.
        on: `"W"` if the graph joins samples, or `"H"` if it joins features.
        sigma: The width `σ`, in the units of `X`. The default is the standard deviation of all of `X`.

    Returns:
        Weights for a loss, with the shape of `X`.

    Example:
        ```python
        objective = jnmf.frobenius(weights=jnmf.weights.neighbourhood(X, jnmf.graphs.knn(X)))
        ```
    """
    side = side_of(on)
    X, adjacency = on_host(X), adjacency_in_order(adjacency, Table.of(X)[1 + side])
    if scipy.sparse.issparse(X):
        raise ValueError("neighbourhood gives a weight to every entry, so needs a dense X. Pass X.toarray().")
    graph = read_graph(adjacency, X.shape, side)
    sigma = (X.std() or 1) if sigma is None else scalar(sigma, "sigma")
    support = np.asarray(agreement(graph, X if side == W_SIDE else X.T, sigma, np.inf, 1.0)[1])
    return support if side == W_SIDE else support.T


def _squared_deviations(X: np.ndarray) -> np.ndarray:
    """Their sum in each column. `X.var` would fill a second `X`, which takes longer than the arithmetic."""
    mean, rows = X.mean(axis=0), max(BLOCK_CELLS // X.shape[1], LEAST_BLOCK_ROWS)
    blocks = (X[start : start + rows] - mean for start in range(0, len(X), rows))
    return sum((np.einsum("ij,ij->j", block, block) for block in blocks), np.zeros_like(mean))


def _shares(scores: np.ndarray) -> np.ndarray:
    return scores / scores.sum() if scores.sum() > 0 else np.full(scores.shape, 1 / scores.size)
