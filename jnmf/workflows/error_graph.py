"""Weighted NMF with an error graph: fit, read the residual, reweigh, and fit again."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from .. import graphs
from ..data import (
    Sparse,
    SparseMatrix,
    Stored,
    Weights,
    adjacency_in_order,
    as_matrix,
    as_weights,
    bind,
    is_sparse,
    predictions,
    prepare,
    take_slots,
    values_of,
    with_values,
)
from ..fit import Fit, Init, factorize, objective_for, start_in_order
from ..inputs import KeyLike, MatrixLike, Table, scalar, whole_number
from ..numerics import divide, dot, is_traced
from ..objectives import H_SIDE, NAMES, W_SIDE, Graph, Objective, frobenius
from ..programs import large_program
from ..solvers import MultiplicativeUpdates
from ..weights import agreement, error_scale, read_graph, reweigh, widths

# Reweighting must begin before the fit has learnt the outliers. An SVD start already holds them,
# and HALS learns them in a few steps, so the rounds start at random and take gentler steps.
WARM_UP, WARM_UP_STEPS = MultiplicativeUpdates(accelerate=False), 10
SOLVER, STEPS_PER_ROUND = MultiplicativeUpdates(), 5
# On sparse data, an edge's mean over features is estimated from this many of them.
SAMPLED = 256
# Errors below this share of the data's size are rounding, and not outliers.
SMALLEST_SCALE = 1e-4


class ErrorGraphFit(Fit):
    """The result of `error_graph_nmf`. It is the `Fit` of the last round, with these further attributes.

    Attributes:
        weights: The weights of the entries in that round, in a form that a loss takes as `weights=`. It is
            `None` if there were none.
        graph: The error graph over the samples as a `SparseMatrix`, or `None`.
        feature_graph: The error graph over the features as a `SparseMatrix`, or `None`.
        outliers: The size of each entry's residual, in robust standard deviations, from which those weights
            were computed. It is sparse if `X` is.
        objective: The `Objective` that the last round minimised.

    Example:
        ```python
        robust = jnmf.error_graph_nmf(X, 3)
        rows, columns = np.nonzero(robust.outliers > 4)
        ```
    """

    weights: Weights | Array | None
    graph: SparseMatrix | None
    feature_graph: SparseMatrix | None
    outliers: Stored
    objective: Objective


class Setting(NamedTuple):
    X: Stored
    weights: Weights | None
    graphs: tuple[SparseMatrix | None, SparseMatrix | None]
    lam: Array
    sigma: ArrayLike | None
    epsilon: ArrayLike | None


def error_graph_nmf(
    X: MatrixLike,
    rank: int,
    key: KeyLike = None,
    *,
    lam: ArrayLike = 0.1,
    neighbours: MatrixLike = 5,
    feature_neighbours: MatrixLike = None,
    mode: str | None = "robust",
    weights: MatrixLike = None,
    sigma: ArrayLike | None = None,
    epsilon: ArrayLike | None = None,
    rounds: int = 20,
    init: Init = "random",
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
) -> ErrorGraphFit:
    """Factorize data with corrupted entries, by reweighting them and smoothing over a graph of neighbours.

    The fit runs in rounds under the squared loss. Each round takes the residuals of the one before and makes
    two things from them. One is a weight for each entry, which is low where the residual is large. The other
    is the error graph, in which two neighbours are joined strongly only if their residuals are alike. A
    `graph` penalty over it then draws their coefficients together.

    Args:
        X: The data, samples x features, in any form that `factorize` takes.
        rank: The number of components.
        key: A JAX random key or an integer seed, for the random start.
        lam: The strength of the graph penalty. It has no units, because it is multiplied by the mean weight
            of an entry and divided by the mean degree of the error graph.
        neighbours: How many nearest samples to join each sample to, or an adjacency matrix over the samples.
            `None` turns this graph off. If `X` is traced, a number cannot be used.
        feature_neighbours: The same for a graph over the features, such as `jnmf.graphs.grid(image_shape)`.
        mode: `"robust"` lowers the weight of large residuals and `"emphasis"` raises it, as in
            `jnmf.weights.from_errors`. `None` turns the reweighting off.
        weights: Weights of your own, such as `jnmf.weights.observed(X)`, by which those are multiplied.
        sigma: The width `σ` of the error graph, as for `jnmf.graphs.error_graph`.
        epsilon: The cut-off `ε` of the error graph, as for `jnmf.graphs.error_graph`.
        rounds: How many times the weights and the graphs are computed.
        init: The start, as for `factorize`. It is random by default, because a start from singular vectors
            has already fitted the outliers.
        tol: The tolerance of the last round, which alone runs until it converges.
        max_steps: The most steps to take in the last round.

    Returns:
        An `ErrorGraphFit`, which is a `Fit` that also holds the weights, the graphs and the outlier scores.

    Example:
        ```python
        corrupted = X.copy()
        corrupted[0, 0] = 500
        robust = jnmf.error_graph_nmf(corrupted, 3)
        print(robust.outliers[0, 0])
        ```
    """
    table = Table.of(X)
    X, lam, init = as_matrix(table, "X"), scalar(lam, "lam"), start_in_order(init, table.names, "init")
    base = objective_for(table, frobenius(weights)).loss.weights
    neighbours = adjacency_in_order(neighbours, table.samples)
    feature_neighbours = adjacency_in_order(feature_neighbours, table.features)
    rounds = whole_number(rounds, "rounds", 1)
    if mode is not None:
        reweigh(np.zeros(()), mode)  # type: ignore[arg-type]
    stored = prepare(X)
    first = factorize(
        stored, rank, frobenius(base), solver=WARM_UP, init=init, key=key, tol=0, max_steps=WARM_UP_STEPS
    )
    if (
        base is not None
        and not is_sparse(base.entries)
        and base.entries is not None
        and isinstance(stored, SparseMatrix)
    ):
        stored = stored.todense()
    found = (
        _neighbours(stored, base, neighbours, W_SIDE),
        _neighbours(stored, base, feature_neighbours, H_SIDE),
    )
    setting = Setting(stored, base, found, lam, sigma, epsilon)
    pair, (objective, *extras) = jax.block_until_ready(_rounds(setting, (first.W, first.H), rounds, mode))
    fit = factorize(stored, rank, objective, init=pair, tol=tol, max_steps=max_steps)
    return fit.as_a(ErrorGraphFit, *extras, objective)


def _neighbours(X: Stored, weights: Weights | None, given: MatrixLike, side: int) -> SparseMatrix | None:
    if given is None:
        return None
    if isinstance(given, int | np.integer):
        if is_traced((X, weights)):
            raise ValueError(
                "Neighbours cannot be searched in traced data. Pass an adjacency, such as jnmf.graphs.knn(X)."
            )
        with jax.ensure_compile_time_eval():
            known = _entries(X, weights)[0]  # hidden entries must not choose the neighbours
        points = known.to_scipy() if isinstance(known, SparseMatrix) else np.asarray(known)
        if X.shape[side] == 1:
            return None
        given = graphs.knn(points if side == W_SIDE else points.T, min(int(given), X.shape[side] - 1))
    return read_graph(given, X.shape, side)


def _entries(X: Stored, weights: Weights | None) -> tuple[Stored, Array]:
    """The entries that can be reweighed, zero where they are hidden, and their given weights."""
    matrix: Any = bind(X, weights)
    if not isinstance(X, SparseMatrix):
        return matrix.values, jnp.ones_like(X) if weights is None else matrix.weights
    assert isinstance(matrix, Sparse)
    part, listed = matrix.parts[-1], weights is not None and weights.entries is not None
    owner: Any = weights.entries if listed and matrix.background is None else X  # type: ignore[union-attr]
    return owner.with_values(part.values), part.chunks.stored.astype(
        X.dtype
    ) if part.weights is None else part.weights


@large_program
def _rounds(setting: Setting, pair: tuple[Array, Array], rounds: int, mode: str | None) -> PyTree:
    def refit(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        objective = _read_residual(setting, pair, mode)[0]
        fit = factorize(
            setting.X, len(pair[1]), objective, solver=SOLVER, init=pair, tol=0, max_steps=STEPS_PER_ROUND
        )
        return fit.W, fit.H

    pair = lax.fori_loop(1, rounds, refit, pair)
    return pair, _read_residual(setting, pair, mode)


def _read_residual(setting: Setting, pair: tuple[Array, Array], mode: str | None) -> PyTree:
    """The next objective, with the weights, graphs and outlier scores that it is made of."""
    W, H = lax.stop_gradient(pair)
    known, given = _entries(setting.X, setting.weights)
    listed = isinstance(known, SparseMatrix)
    values = values_of(known)
    fitted = predictions(known.by_row, W, H.T) if isinstance(known, SparseMatrix) else dot("nk,km->nm", W, H)
    E = jnp.where(given > 0, values - fitted, 0)
    # Zeros are left out of the scale: where they are most entries, their errors are tiny.
    scale = jnp.maximum(error_scale(E, values != 0), SMALLEST_SCALE * values.max())
    scores, edges = jnp.abs(E) / scale, []
    for side, graph in enumerate(setting.graphs):
        if graph is not None:
            lines = _sampled_errors(setting, (W.T, H), side) if listed else E if side == W_SIDE else E.T
            graph, _ = agreement(graph, lines, *widths(scale, setting.sigma, setting.epsilon), 0.0)
        edges.append(graph)

    weights: Any = setting.weights
    if mode is not None:
        weights = _times(setting, known, given, reweigh(scores, mode))
    objective = frobenius(weights)
    mean = bind(setting.X, as_weights(weights)).row_weights().mean() / known.shape[1]
    for side, graph in enumerate(edges):
        if graph is not None:
            strength = setting.lam * divide(mean * graph.shape[0], graph.values.sum())
            if side == H_SIDE:  # rows of H have unit length, so this term needs the data's units
                strength *= (W * W).sum() / len(H)
            objective += Graph(graph, True, strength=strength, on=NAMES[side])
    return (objective, weights, *edges, with_values(known, scores))


def _times(setting: Setting, known: Stored, given: Array, factors: Array) -> Weights | Array:
    """The given weights times `factors`. Unstored zeros keep the weight that they have."""
    if not isinstance(known, SparseMatrix):
        return given * factors
    base = setting.weights or Weights()
    if base.entries is None:
        return replace(base, entries=known.with_values(factors), background=jnp.ones((), factors.dtype))
    assert isinstance(base.entries, SparseMatrix)
    own = take_slots(factors, known.by_row.find(base.entries.by_row), 1)
    return replace(base, entries=base.entries.with_values(base.entries.values * own))


def _sampled_errors(setting: Setting, pair: tuple[Array, Array], side: int) -> Array:
    """The residual of each node at evenly spaced places along the other axis."""
    X = bind(setting.X, setting.weights)
    X, F, G = (X, *pair) if side == W_SIDE else (X.T, *pair[::-1])
    places = np.unique(np.linspace(0, X.shape[1] - 1, SAMPLED).round().astype(int))
    pick = jax.nn.one_hot(places, X.shape[1], dtype=F.dtype)
    errors = X.unweighted().project(pick) - dot("ks,kn->sn", G[:, places], F)
    return jnp.where(X.project_weights(pick) > 0, errors, 0).T
