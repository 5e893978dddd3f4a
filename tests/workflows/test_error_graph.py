import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics import confusion_matrix, normalized_mutual_info_score

import jnmf
from tests.helpers import RANK, close, distance, noisy

CLEAN = noisy((80, 60))
SPIKES = (np.random.default_rng(0).random(CLEAN.shape) < 0.03) & (CLEAN > 0)
X = CLEAN + np.float32(6) * SPIKES


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
def test_outliers_are_found_and_do_not_bend_the_fit(storage):
    data = storage(X)
    fit, plain = jnmf.error_graph_nmf(data, RANK, feature_neighbours=3), jnmf.factorize(X, RANK)
    assert isinstance(fit, jnmf.Fit) and fit.converged
    assert distance(fit.W @ fit.H, CLEAN) < 0.5 * distance(plain.W @ plain.H, CLEAN)
    scores = np.asarray(fit.outliers.todense() if scipy.sparse.issparse(data) else fit.outliers)
    assert scores[SPIKES].min() > scores[~SPIKES].max()
    assert fit.graph.shape == (80, 80) and fit.feature_graph.shape == (60, 60)
    for graph, near in [(fit.graph, jnmf.graphs.knn(X, 5)), (fit.feature_graph, jnmf.graphs.knn(X.T, 3))]:
        edges = graph.to_scipy().toarray()
        assert np.array_equal(edges > 0, near.toarray() > 0) and edges.max() <= 1
    if not scipy.sparse.issparse(data):
        np.testing.assert_allclose(fit.weights, 1 / (1 + (scores / 2) ** 2), rtol=1e-5)
    assert fit.loss == close(jnmf.frobenius(fit.weights)(data, fit.W, fit.H), rel=1e-4)


def test_graph_and_weights_can_each_be_turned_off():
    fit = jnmf.error_graph_nmf(X, RANK, neighbours=None, mode=None)
    assert fit.graph is None and fit.weights is None
    assert fit.value == close(jnmf.factorize(X, RANK).value, rel=0.01)
    with pytest.raises(ValueError, match="mode must be"):
        jnmf.error_graph_nmf(X, RANK, mode="gentle")


def test_it_has_no_units_and_ignores_hidden_entries():
    def fit(filler, scale):
        return jnmf.error_graph_nmf(np.where(SPIKES, filler, CLEAN * scale), RANK, weights=~SPIKES)

    assert distance(fit(np.nan, 1024).W / 1024, fit(1e6, 1).W) < 1e-3


def test_it_runs_under_jit_and_vmap_over_lambda():
    A, lams = jnmf.graphs.knn(X), np.float32([0.01, 3])

    def fit(X, lam):
        return jnmf.error_graph_nmf(X, RANK, lam=lam, neighbours=A, rounds=5)

    batch = jax.jit(jax.vmap(fit, in_axes=(None, 0)))(X, lams)
    assert distance(batch.W[0], batch.W[1]) > 0.02
    for W, lam in zip(batch.W, lams, strict=True):
        assert distance(W, fit(X, lam).W) < 2e-3


@pytest.mark.parametrize(("damage", "gain"), [("salt and pepper", 3), ("blocks", 2)])
def test_faces_are_restored(real, optimised, damage, gain):
    faces = real("orl")["X"].reshape(400, 56, 2, 46, 2).mean(axis=(2, 4)) / 255
    rng, damaged = np.random.default_rng(7), faces.copy()
    if damage == "blocks":
        for face, (i, j) in zip(damaged, rng.integers(0, (45, 35), (400, 2)), strict=True):
            face[i : i + 12, j : j + 12] = 1
    else:
        hit = rng.random(faces.shape) < 0.2
        damaged[hit] = rng.integers(0, 2, hit.sum())
    fits = [method(damaged.reshape(400, -1), 40) for method in (jnmf.factorize, jnmf.error_graph_nmf)]
    plain, robust = (distance(fit.W @ fit.H, faces.reshape(400, -1)) for fit in fits)
    assert 20 * np.log10(plain / robust) >= gain


def test_graph_nmf_clusters_coil20(real, optimised):
    data = real("coil20")
    X, labels = (
        data["X"] / np.linalg.norm(data["X"], axis=1, keepdims=True),
        np.unique(data["labels"], return_inverse=True)[1],
    )
    objective = jnmf.frobenius() + jnmf.graph(jnmf.graphs.knn(X, 5), 100, on="W")
    scores = []
    for key in range(5):
        fit = jnmf.factorize(X, 20, objective, init="random", key=key, max_steps=300)
        clusters = KMeans(20, n_init=20, random_state=0).fit_predict(np.asarray(fit.W))
        table = confusion_matrix(labels, clusters)
        scores.append(
            [
                table[linear_sum_assignment(-table)].sum() / len(X),
                normalized_mutual_info_score(labels, clusters, average_method="max"),
            ]
        )
    assert np.all(np.mean(scores, axis=0) >= [0.78, 0.87])
