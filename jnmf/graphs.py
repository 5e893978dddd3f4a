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
    """Join two rows of `X` if either is among the other's `k` nearest.

    Edges weigh one, or `exp(−d²/σ²)` if `sigma` is given. For a graph over features, pass `X.T`.
    """
    from sklearn.neighbors import kneighbors_graph

    nodes, X = Table.of(X).samples, on_host(X)
    if whole_number(k, "k", 1) >= X.shape[0]:
        raise ValueError(f"k must be less than the {X.shape[0]} rows of X, not {k}.")
    return _named(_edges(kneighbors_graph(X, k, mode="distance", metric=metric), sigma), nodes)


def radius(
    X: MatrixLike, r: ScalarLike, sigma: ScalarLike | None = None, metric: str = "euclidean"
) -> scipy.sparse.csr_array:
    """Join rows of `X` within distance `r`, by `exp(−d²/σ²)`. `sigma` defaults to `r`."""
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
    """Join each pixel of an image of this `shape` to the next along each axis, in row-major order."""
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
    """Reweigh a graph by how alike its neighbours' errors `E = X − W @ H` are.

    `adjacency` joins samples (`on="W"`) or features (`on="H"`). Two entries of neighbours are joined
    by `exp(−d²/σ²)` if their errors differ by `d < ε`, and an edge is multiplied by the mean of
    those. `sigma` (default 2) and `epsilon` (default 4) are multiples of `1.4826 · median|E|`.
    The result is a SciPy matrix, or under tracing a prepared one.
    """
    side = side_of(on)
    nodes, E = Table.of(E)[1 + side], read_errors(E)
    neighbours = read_graph(adjacency_in_order(adjacency, nodes), E.shape, side)
    sigma, epsilon = widths(error_scale(E), sigma, epsilon)
    graph, _ = agreement(neighbours, E if side == W_SIDE else E.T, sigma, epsilon, 0.0)
    return graph if is_traced(graph) else _named(graph.to_scipy(), nodes)
