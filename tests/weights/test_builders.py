from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.feature_selection import mutual_info_classif

import jnmf
from jnmf.data import as_weights, bind
from jnmf.weights import comparable_error
from tests.helpers import ENTRY, LOSSES, SHAPE, close, noisy, ring, start

X = noisy(dtype=float)
E = np.random.default_rng(0).standard_t(3, (31, 21))
SCALE = 1.4826 * np.median(np.abs(E))


def dense(weights, X=X):
    """Any form of weights as a matrix."""
    return np.asarray(
        bind(jnmf.prepare(X), as_weights(weights)).project_weights(np.eye(X.shape[1], dtype=np.float32))
    ).T


@pytest.mark.parametrize(("per", "axis"), [("feature", 0), ("sample", 1)])
def test_the_variance_of_large_data_keeps_its_digits_far_from_zero(per, axis):
    data = 1e8 + np.random.default_rng(0).random((700, 300))
    spread = data.var(axis, keepdims=True)
    np.testing.assert_allclose(jnmf.weights.variance(data, per), spread / spread.sum(), rtol=1e-10)


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
def test_builders_equal_their_formulas(storage):
    data = storage(X)
    np.testing.assert_allclose(jnmf.weights.variance(data), [X.var(0) / X.var(0).sum()])
    np.testing.assert_allclose(jnmf.weights.variance(data, per="sample")[:, 0], X.var(1) / X.var(1).sum())

    labels = np.arange(30) % 3
    gain = mutual_info_classif(X > 0, labels, discrete_features=True)
    np.testing.assert_allclose(jnmf.weights.information_gain(data, labels), [gain / gain.sum()], atol=1e-9)

    scores = X * (1 + np.log(31 / (1 + (X > 0).sum(axis=0))))
    scores /= np.linalg.norm(scores, axis=1, keepdims=True)
    np.testing.assert_allclose(
        dense(jnmf.weights.tfidf(data), data), scores / scores[X > 0].mean() + 0.1, rtol=1e-5
    )

    density = (np.exp(-(cdist(X, X) ** 2) / 2).sum(axis=1) - 1) / 29
    expected = 1 / (density + 0.01 * density.mean())
    np.testing.assert_allclose(
        jnmf.weights.inverse_density(data, bandwidth=1)[:, 0], expected / expected.mean(), rtol=1e-6
    )


def test_image_and_measurement_weights():
    weights = jnmf.weights.local_variance(X, (4, 5), a=2)
    assert weights[3, 7] == close(1 / (1 + 2 * X[3].reshape(4, 5)[:3, 1:4].var()), rel=1e-6)
    assert jnmf.weights.local_variance(X, a=2)[3, 7] == close(1 / (1 + 2 * X[2:5, 6:9].var()), rel=1e-6)
    affinity = sum(np.exp(-((X - np.roll(X, s, axis=1)) ** 2) / 4) for s in (1, -1)) / 2
    np.testing.assert_allclose(jnmf.weights.neighbourhood(X, ring(20), on="H", sigma=2), affinity, rtol=1e-5)
    np.testing.assert_allclose(jnmf.weights.uncertainty([[2, np.nan], [0.5, np.inf]]), [[0.25, 0], [4, 0]])
    with pytest.raises(ValueError, match=r"u\[0, 1\] is 0"):
        jnmf.weights.uncertainty([[1, 0]])


def test_weights_from_errors():
    robust = 1 / (1 + (E / (2 * SCALE)) ** 2)
    np.testing.assert_allclose(jnmf.weights.from_errors(E), robust, rtol=1e-3)
    np.testing.assert_allclose(jnmf.weights.from_errors(E, "emphasis"), np.minimum(1 / robust, 4), rtol=1e-3)
    padded = np.vstack([E, np.zeros((100, 21))])
    np.testing.assert_allclose(jnmf.weights.from_errors(padded)[:31], robust, rtol=1e-3)
    shared = E.copy()
    shared[4:7, 0] = shared[20, 0] = 30
    weights = jnmf.weights.from_errors(shared, adjacency=ring(31))
    assert weights[5, 0] > 0.99 and weights[20, 0] < 0.05
    scale = 1.4826 * np.median(np.abs(shared))
    gaps = np.array([np.abs(shared - np.roll(shared, step, axis=0)) / scale for step in (1, -1)])
    scores = np.abs(shared) / scale * (1 - (np.exp(-(gaps**2) / 4) * (gaps < 4)).mean(axis=0))
    np.testing.assert_allclose(weights, 1 / (1 + (scores / 2) ** 2), rtol=2e-3)
    weights = jnmf.weights.from_errors(shared, adjacency=ring(31), sigma=3, epsilon=2)
    scores = np.abs(shared) / scale * (1 - (np.exp(-(gaps**2) / 9) * (gaps < 2)).mean(axis=0))
    np.testing.assert_allclose(weights, 1 / (1 + (scores / 2) ** 2), rtol=2e-3)


@pytest.mark.parametrize("on", ["W", "H"])
def test_the_error_graph_equals_its_definition(on):
    lines = E if on == "W" else E.T
    A = ring(len(lines))
    gaps = np.abs(lines[:, None] - lines[None]) / SCALE
    expected = A.toarray() * (np.exp(-(gaps**2) / 9) * (gaps < 2)).mean(axis=2)
    found = jnmf.graphs.error_graph(E, A, on, sigma=3, epsilon=2)
    np.testing.assert_allclose(found.toarray(), expected, atol=1e-3)
    traced = jax.jit(lambda E: jnmf.graphs.error_graph(E, A, on, sigma=3, epsilon=2))(E)
    np.testing.assert_allclose(traced.todense(), expected, atol=1e-3)
    by_default = A.toarray() * (np.exp(-(gaps**2) / 4) * (gaps < 4)).mean(axis=2)
    np.testing.assert_allclose(jnmf.graphs.error_graph(E, A, on).toarray(), by_default, atol=1e-3)


def test_neighbour_graphs_equal_brute_force():
    points = np.random.default_rng(0).random((25, 3))
    d = cdist(points, points) + np.diag(np.full(25, np.inf))
    near = d <= np.sort(d, axis=1)[:, 2:3]
    np.testing.assert_array_equal(jnmf.graphs.knn(points, 3).toarray(), near | near.T)
    np.testing.assert_allclose(
        jnmf.graphs.radius(points, 0.4, sigma=2).toarray(), np.exp(-(d**2) / 4) * (d <= 0.4)
    )
    np.testing.assert_allclose(
        jnmf.graphs.radius(points, 0.4).toarray(), np.exp(-((d / 0.4) ** 2)) * (d <= 0.4)
    )
    d = cdist(points, points, "cityblock") + np.diag(np.full(25, np.inf))
    near = d <= np.sort(d, axis=1)[:, 2:3]
    np.testing.assert_allclose(
        jnmf.graphs.knn(points, 3, sigma=2, metric="cityblock").toarray(),
        np.exp(-(d**2) / 4) * (near | near.T),
    )
    np.testing.assert_allclose(
        jnmf.graphs.radius(points, 0.4, metric="cityblock").toarray(), np.exp(-((d / 0.4) ** 2)) * (d <= 0.4)
    )
    assert jnmf.graphs.knn([[1.0], [1.0], [5.0]], 1)[0, 1] == 1  # twins are at distance zero
    pixels = np.argwhere(np.ones((3, 4)))
    np.testing.assert_array_equal(jnmf.graphs.grid((3, 4)).toarray(), cdist(pixels, pixels) == 1)


@pytest.mark.parametrize("kind", ["dense", "sparse", "observed", "background", "vectors"])
def test_a_holdout_splits_the_weights(kind):
    full = noisy((200, 100))
    data = full if kind == "dense" else scipy.sparse.csr_array(full)
    given = {
        "observed": lambda: jnmf.weights.observed(data),
        "background": lambda: jnmf.weights.tfidf(data),
        "vectors": lambda: (np.arange(1.0, 201), None),
    }.get(kind, lambda: np.ones((1, 100)))()
    train, test = (dense(part, data) for part in jnmf.weights.holdout(data, 0.2, 1, given))
    np.testing.assert_allclose(train + test, dense(given, data), atol=1e-4)
    hidden = test > 1e-3
    assert not (hidden & (train > 1e-3)).any()
    assert hidden.sum() / (train + test > 1e-3).sum() == close(0.2, abs=0.02)
    assert hidden.any(axis=0).all() and hidden.any(axis=1).all()


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("loss", LOSSES)
def test_heldout_error_is_the_mean_loss_on_the_hidden_entries(loss, storage):
    full = X + 0.1 * (loss == "itakura_saito")
    data, (W, H) = jnmf.prepare(storage(full)), start()
    test = jnmf.weights.holdout(data, 0.2)[1]
    fit = type("Factors", (), {"W": W, "H": H})
    error = jnmf.weights.heldout_error(data, fit, test, LOSSES[loss]() + jnmf.l1(5, "W"))
    hidden = dense(test, storage(np.ones(SHAPE))) > 0.5
    assert error == close(ENTRY[loss](full, W @ H)[hidden].mean(), rel=1e-4)


def test_under_kl_fits_are_compared_at_their_best_mixture_with_row_and_column_means():
    # With the means as a further component, these factors have the rank of the others in this file.
    W, H = start(rank=2)
    H[:, 7] = 0  # so that, unmixed, the error would be infinite
    data, Y = jnmf.prepare(X), W @ H
    test = jnmf.weights.holdout(data, 0.2)[1]
    means = np.outer(Y.mean(axis=1) + Y.mean() / 20, Y.mean(axis=0) + Y.mean() / 30) / Y.mean()
    errors = [
        ENTRY["kl"](X, (1 - share) * Y + share * means)[dense(test) > 0.5].mean()
        for share in (0, 0.001, 0.01, 0.05, 0.2)
    ]
    found = comparable_error(data, SimpleNamespace(W=W, H=H), test, jnmf.kl())
    assert errors[0] == np.inf and found == close(min(errors), rel=1e-4)
