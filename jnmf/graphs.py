"""Builders for the `adjacency` of a graph penalty. Every graph is sparse and symmetric."""

from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse
from jaxtyping import ScalarLike

from .data import SparseMatrix, adjacency_in_order, on_host
from .inputs import MatrixLike, NamedGraph, Table, scalar, whole_number
from .numerics import is_traced
from .objectives import W_SIDE, side_of
from .weights import agreement, error_scale, read_errors, read_graph, widths

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["error_graph", "grid", "knn", "radius"]


def knn(
    X: MatrixLike, k: int = 5, sigma: ScalarLike | None = None, metric: str = "euclidean"
) -> scipy.sparse.csr_array:
    """Build the graph that joins two rows of `X` if either is among the other's `k` nearest.

    Args:
        X: The data, dense or sparse, with a row for each node. For a graph over the features, pass `X.T`.
        k: The number of nearest neighbours, which must be less than the number of rows.
        sigma: With a value `σ`, an edge of length `d` has the weight `exp(−d²/σ²)`. By default every edge has
            the weight one.
        metric: The distance between rows, by any name that scikit-learn's neighbour search takes, such as
            `"cosine"`.

    Returns:
        The adjacency matrix, as a symmetric SciPy sparse array.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.graph(jnmf.graphs.knn(X, k=5), 0.1, on="W")
        ```
    """
    from sklearn.neighbors import kneighbors_graph

    nodes, X = Table.of(X).samples, on_host(X)
    if whole_number(k, "k", 1) >= X.shape[0]:
        raise ValueError(f"k must be less than the {X.shape[0]} rows of X, not {k}.")
    return _named(_edges(kneighbors_graph(X, k, mode="distance", metric=metric), sigma), nodes)


def radius(
    X: MatrixLike, r: ScalarLike, sigma: ScalarLike | None = None, metric: str = "euclidean"
) -> scipy.sparse.csr_array:
    """Build the graph that joins the rows of `X` which lie within a distance `r` of each other.

    Args:
        X: The data, dense or sparse, with a row for each node. It may also be the positions of the samples.
        r: The greatest length of an edge.
        sigma: An edge of length `d` has the weight `exp(−d²/σ²)`. The default for `σ` is `r`.
        metric: The distance between rows, by any name that scikit-learn's neighbour search takes, such as
            `"cosine"`.

    Returns:
        The adjacency matrix, as a symmetric SciPy sparse array.

    Example:
        ```python
        positions = np.random.default_rng(0).random((len(X), 2))
        objective = jnmf.frobenius() + jnmf.graph(jnmf.graphs.radius(positions, 0.3), 0.1, on="W")
        ```
    """
    from sklearn.neighbors import radius_neighbors_graph

    r = float(scalar(r, "r"))
    distances = radius_neighbors_graph(on_host(X), r, mode="distance", metric=metric)
    return _named(_edges(distances, r if sigma is None else sigma), Table.of(X).samples)


def _named(graph: scipy.sparse.csr_array, nodes: "pd.Index | None") -> scipy.sparse.csr_array:
    if nodes is not None:
        graph = NamedGraph(graph)
        graph.nodes = nodes
    return graph


def _edges(distances: scipy.sparse.csr_matrix, sigma: ScalarLike | None) -> scipy.sparse.csr_array:
    if sigma is not None and scalar(sigma, "sigma") == 0:
        raise ValueError("sigma must be positive. Choose about the distance between neighbours.")
    graph = scipy.sparse.csr_array(distances)
    graph.data = np.ones_like(graph.data) if sigma is None else np.exp(-((graph.data / sigma) ** 2))
    return graph.maximum(graph.T)


def grid(shape: tuple[int, ...]) -> scipy.sparse.csr_array:
    """Build the graph that joins each pixel of an image to its direct neighbours along each axis.

    Args:
        shape: The shape of the image, such as `(height, width)`. The pixels are numbered row by row, as
            `ravel` orders them. A shape `(length,)` gives a chain, as for the channels of a spectrum.

    Returns:
        The adjacency matrix, as a symmetric SciPy sparse array whose edges have the weight one.

    Example:
        ```python
        objective = jnmf.frobenius() + jnmf.graph(jnmf.graphs.grid((4, 5)), 10.0, on="H")
        ```
    """
    graph = scipy.sparse.csr_array((1, 1))
    for size in np.atleast_1d(shape):
        path = scipy.sparse.eye_array(whole_number(size, "Each size in shape", 1), k=1)
        graph = scipy.sparse.kronsum(path + path.T, graph, format="csr")
    graph.eliminate_zeros()
    return graph


def error_graph(
    E: MatrixLike,
    adjacency: MatrixLike,
    on: str = "W",
    sigma: ScalarLike | None = None,
    epsilon: ScalarLike | None = None,
) -> scipy.sparse.csr_array | SparseMatrix:
    """Reweight the edges of a graph by how alike the residuals of the neighbours are.

    If the residuals of two neighbours differ by `d` in some entry, their similarity there is `exp(−d²/σ²)`,
    or zero if `|d| ≥ ε`. Their edge is multiplied by the mean similarity over all their entries. `σ` and `ε`
    are given as multiples of `1.4826 · median|E|`, which is a robust estimate of the residuals' standard
    deviation.

    Args:
        E: The dense residuals `X − W @ H`.
        adjacency: The symmetric matrix of edge weights, such as a result of `knn`.
        on: `"W"` if the graph joins samples, or `"H"` if it joins features.
        sigma: The width `σ`. The default is 2.
        epsilon: The cut-off `ε`. The default is 4.

    Returns:
        The new adjacency matrix, as a SciPy sparse array, or as a `SparseMatrix` if an argument is traced.

    Example:
        ```python
        adjacency = jnmf.graphs.error_graph(X - fit.W @ fit.H, jnmf.graphs.knn(X))
        ```
    """
    side = side_of(on)
    nodes, E = Table.of(E)[1 + side], read_errors(E)
    neighbours = read_graph(adjacency_in_order(adjacency, nodes), E.shape, side)
    sigma, epsilon = widths(error_scale(E), sigma, epsilon)
    graph, _ = agreement(neighbours, E if side == W_SIDE else E.T, sigma, epsilon, 0.0)
    return graph if is_traced(graph) else _named(graph.to_scipy(), nodes)
