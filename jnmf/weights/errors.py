"""What a residual says about each entry, and about each pair of neighbours."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jaxtyping import Float, ScalarLike

from ..data import (
    SparseMatrix,
    adjacency_in_order,
    as_matrix,
    as_stored,
    check_symmetric,
    is_sparse,
    non_negative_matrix,
    take,
    tile_cells,
)
from ..inputs import MatrixLike, Table, scalar
from ..numerics import divide, is_traced, tiny
from ..objectives import NAMES, W_SIDE, side_of
from ..programs import program
from .naming import keeping_names

MODES = ("robust", "emphasis")
# The standard deviation of normal noise over its median absolute value.
NORMAL_SPREAD = 1.4826
# Default σ and ε, as multiples of the error scale. Two normal errors differ by about 1.4 of it.
SIGMA, EPSILON = 2.0, 4.0
MAX_EMPHASIS = 4.0


def error_scale(errors: Array, counted: Array | bool = True) -> Array:
    """`1.4826 · median|E|` over the `counted` errors that are not zero, so it cannot collapse."""
    sizes = jnp.where(counted & (jnp.abs(errors) > 0), jnp.abs(errors), jnp.inf)
    half = (sizes < jnp.inf).sum(dtype=sizes.dtype) / 2

    def narrow(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bounds[0]) * jnp.sqrt(bounds[1])
        below = (sizes <= middle).sum(dtype=sizes.dtype) < half
        return jnp.where(below, middle, bounds[0]), jnp.where(below, bounds[1], middle)

    # Bisection finds the median to 0.03% in far less time than a sort, and on any device layout.
    top = jnp.where(sizes < jnp.inf, sizes, tiny(sizes) ** 0.5).max()
    return NORMAL_SPREAD * lax.fori_loop(0, 16, narrow, (top * 1e-8, top))[1]


def read_graph(adjacency: MatrixLike, shape: tuple[int, ...], side: int) -> SparseMatrix:
    if not is_sparse(adjacency):
        if is_traced(adjacency):
            raise ValueError("A traced adjacency must be sparse. Pass it through jnmf.prepare first.")
        adjacency = scipy.sparse.csr_array(np.asarray(as_matrix(adjacency, "adjacency")))
    graph = non_negative_matrix(adjacency, "adjacency")
    check_symmetric(graph, "adjacency")
    if graph.shape[0] != shape[side]:
        raise ValueError(
            f'A graph on="{NAMES[side]}" needs {shape[side]} nodes, but the adjacency is {graph.shape}.'
        )
    assert isinstance(graph, SparseMatrix)
    return graph


@program
def agreement(
    graph: SparseMatrix,
    E: Float[Array, "nodes entries"],
    sigma: ScalarLike,
    epsilon: ScalarLike,
    alone: float,
) -> tuple[SparseMatrix, Float[Array, "nodes entries"]]:
    """The error graph over the rows of `E`, and each entry's mean edge, or `alone` if it has none.

    Two entries of neighbouring rows are joined by `exp(−d²/σ²)` if their difference `d` is below
    `epsilon`. An edge between rows is the mean of those, times the edge in `graph`.
    """
    count, width = graph.values.shape
    size = np.gcd(count, 1 << max((tile_cells() // (width * E.shape[1])).bit_length() - 1, 0))

    def add_tile(support: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        rows, columns, edges = tile
        gap = take(E, columns) - take(E, rows)[:, None]
        joined = edges[..., None] * jnp.where(jnp.abs(gap) < epsilon, jnp.exp(-((gap / sigma) ** 2)), 0)
        return support.at[rows].add(joined.sum(axis=1)), joined.mean(axis=2)

    rows, values = graph.by_row.rows, graph.values.astype(E.dtype)
    tiles = tuple(part.reshape(-1, size, *part.shape[1:]) for part in (rows, graph.by_row.columns, values))
    support, edges = lax.scan(jax.checkpoint(add_tile), jnp.zeros_like(E), tiles)
    degree = jnp.zeros(len(E), E.dtype).at[rows].add(values.sum(axis=1))
    return graph.with_values(edges.reshape(count, width)), divide(support, degree[:, None], alone)


def read_errors(E: MatrixLike) -> Array:
    E = as_matrix(E, "E")
    if is_sparse(E):
        raise ValueError("The residual E must be dense. For sparse data, use jnmf.error_graph_nmf.")
    errors = as_stored(E)
    assert isinstance(errors, Array)
    return errors


def widths(scale: Array, sigma: ScalarLike | None, epsilon: ScalarLike | None) -> tuple[Array, Array]:
    """σ and ε in the units of the data. They are given, or default, as multiples of `scale`."""
    sigma, epsilon = SIGMA if sigma is None else sigma, EPSILON if epsilon is None else epsilon
    return scalar(sigma, "sigma") * scale, scalar(epsilon, "epsilon") * scale


def reweigh(scores: Array, mode: str) -> Array:
    if mode not in MODES:
        raise ValueError(f'mode must be "robust" or "emphasis", not {mode!r}.')
    growth = 1 + (scores / 2) ** 2
    return 1 / growth if mode == "robust" else jnp.minimum(growth, MAX_EMPHASIS)


@keeping_names
def from_errors(
    E: MatrixLike,
    mode: str = "robust",
    adjacency: MatrixLike | None = None,
    on: str = "W",
    sigma: ScalarLike | None = None,
    epsilon: ScalarLike | None = None,
) -> Float[Array, "samples features"]:
    """Weight each entry by the size of its residual in an earlier fit.

    The score of an entry is `z = |E| / s`. Here `s = 1.4826 · median|E|`, taken over the non-zero residuals,
    is a robust estimate of their standard deviation.

    Args:
        E: The dense residuals `X − W @ H`. An entry that is NaN gets a weight of zero.
        mode: `"robust"` gives the weight `1 / (1 + (z/2)²)`, so that outliers count less. `"emphasis"` gives
            `1 + (z/2)²`, up to 4, so that badly fitted entries count more.
        adjacency: A graph of neighbours. With one, a residual that the neighbours share is not taken for an
            outlier: `z` is multiplied by one minus the entry's mean similarity to them, as defined in
            `jnmf.graphs.error_graph`.
        on: `"W"` if the graph joins samples, or `"H"` if it joins features.
        sigma: The width `σ` of the error graph, as for `jnmf.graphs.error_graph`.
        epsilon: The cut-off `ε` of the error graph, as for `jnmf.graphs.error_graph`.

    Returns:
        Weights for a loss, with the shape of `E`.

    Example:
        ```python
        objective = jnmf.frobenius(weights=jnmf.weights.from_errors(X - fit.W @ fit.H))
        ```
    """
    table, E = Table.of(E), read_errors(E)
    scale = error_scale(E)
    scores = jnp.abs(E) / scale
    if adjacency is not None:
        side = side_of(on)
        graph = read_graph(adjacency_in_order(adjacency, table[1 + side]), E.shape, side)
        support = agreement(graph, E if side == W_SIDE else E.T, *widths(scale, sigma, epsilon), 0.0)[1]
        scores *= 1 - (support if side == W_SIDE else support.T)
    return jnp.where(jnp.isnan(E), 0, reweigh(scores, mode))
