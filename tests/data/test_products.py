import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jnmf
from jnmf.data import VANISHES, Sum, as_weights, bind, layout, matrix, scatter, sparse, stored
from tests.helpers import start

SHAPE = (150, 70)
RNG = np.random.default_rng(0)
X = RNG.uniform(1, 2, SHAPE) * (RNG.random(SHAPE) < RNG.random((SHAPE[0], 1)) ** 2)
ROWS, COLUMNS = RNG.random(SHAPE[0]), RNG.random(SHAPE[1])
LISTED = RNG.random(SHAPE) < 0.2
VALUES = RNG.integers(0, 3, SHAPE).astype(float)
ENTRIES = scipy.sparse.csr_array((VALUES[LISTED], LISTED.nonzero()), shape=SHAPE)

WEIGHTS = {
    "none": (lambda: None, np.ones(SHAPE)),
    "dense": (lambda: VALUES, VALUES),
    "vectors": (lambda: (ROWS, COLUMNS), np.outer(ROWS, COLUMNS)),
    "one row": (lambda: COLUMNS[None], np.ones(SHAPE) * COLUMNS),
    "sparse": (lambda: ENTRIES, VALUES * LISTED),
    "background": (lambda: jnmf.weights.sparse(ENTRIES, 0.3), np.where(LISTED, VALUES, 0.3)),
}


@pytest.mark.parametrize("storage", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("form", WEIGHTS)
def test_every_sum_equals_numpy_in_both_orientations(x64, monkeypatch, storage, form):
    monkeypatch.setattr(matrix, "tile_cells", lambda: 3000)  # several, and a last one that overlaps
    monkeypatch.setattr(sparse, "tile_chunks", lambda: 64)
    given, weights = WEIGHTS[form]
    W, H = start(SHAPE)

    @jax.jit
    def sums(X, given):
        def of(A, F, G):
            general = A.reduce(F, G, Sum(lambda x, y: jnp.sqrt(x + y), G))
            structured = A.reduce(
                F,
                G,
                Sum(lambda x, y: x / y, G, VANISHES),
                Sum(lambda x, y: 2 * y - x, G, 1),
                Sum(lambda x, y: (x - y) ** 2, None, 2),
            )
            return *general, *structured, A.project(G), A.project_weights(G), A.row_sums(jnp.cos)

        A = bind(X, given)
        return of(A, W.T, H), of(A.T, H, W.T)

    found = sums(jnmf.prepare(storage(X)), as_weights(given()))
    for results, x, y, w, G in zip(
        found, (X, X.T), (W @ H, H.T @ W.T), (weights, weights.T), (H, W.T), strict=True
    ):
        expected = [G @ (w * terms).T for terms in (np.sqrt(x + y), x / y, 2 * y - x)]
        expected += [(w * (x - y) ** 2).sum(axis=1), G @ (w * x).T, G @ w.T, (w * np.cos(x)).sum(axis=1)]
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, value, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("density", [0, 0.01, 0.3, 1])
def test_the_layout_keeps_every_entry(density):
    A = scipy.sparse.random_array((90, 130), density=density, rng=1, dtype=np.float32)
    prepared = jnmf.prepare(A)
    np.testing.assert_array_equal(prepared.to_scipy().toarray(), A.toarray())
    np.testing.assert_array_equal(prepared.todense(), A.toarray())


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(2**16, 50), (50, 2**16), (2**16 + 1, 50), (50, 2**16 + 1)])
def test_products_hold_where_indices_widen_and_chunks_are_in_bands(monkeypatch, shape, frozen):
    monkeypatch.setattr(layout, "MANY_CHUNKS", 1)
    A = scipy.sparse.random_array(shape, density=0.01, rng=0, dtype=np.float32).tolil()
    A[-1, -1] = 1
    W, H = (F.astype(np.float32) for F in start(shape))
    found = jax.jit(lambda A: (bind(A).project(H), bind(A).T.project(W.T)))(
        stored.as_stored(A, frozen=frozen)
    )
    np.testing.assert_allclose(found[0], H @ A.T, rtol=1e-5)
    np.testing.assert_allclose(found[1], W.T @ A, rtol=1e-5)


def test_fused_predictions_and_their_gradient_equal_numpy(x64, monkeypatch):
    monkeypatch.setattr(sparse, "FUSED_SLOTS", 1)
    (W, H), A = start(SHAPE), bind(jnmf.prepare(scipy.sparse.csr_array(X)))
    total = jax.value_and_grad(
        lambda F, G: A.reduce(F, G, Sum(lambda x, y: x * y * y, None, VANISHES))[0].sum(), (0, 1)
    )
    value, (by_W, by_H) = jax.jit(total)(W.T, H)
    np.testing.assert_allclose(value, (X * (W @ H) ** 2).sum(), rtol=1e-12)
    np.testing.assert_allclose(by_W, 2 * H @ (X * (W @ H)).T, rtol=1e-12)
    np.testing.assert_allclose(by_H, 2 * W.T @ (X * (W @ H)), rtol=1e-12)


def test_similar_matrices_share_a_layout_size():
    a, b = (jnmf.prepare(scipy.sparse.random_array((300, 200), density=d, rng=0)) for d in (0.0400, 0.0402))
    assert jax.tree.map(np.shape, a) == jax.tree.map(np.shape, b)


@pytest.mark.parametrize(("density", "dense"), [(0.02, False), (0.3, True)])
def test_sparse_input_is_made_dense_only_when_nearly_full(density, dense):
    A = scipy.sparse.random_array((300, 200), density=density, rng=0)
    assert isinstance(stored.as_stored(A), jax.Array) == dense


def test_an_accelerator_gets_the_same_dense_matrix(monkeypatch):
    monkeypatch.setattr(stored, "on_cpu", lambda: False)
    monkeypatch.setattr(scatter, "PIECE", 1000)
    A = scipy.sparse.csr_array(X)
    np.testing.assert_array_equal(stored.as_stored(A), X.astype(np.float32))
    np.testing.assert_array_equal(jax.jit(lambda: stored.as_stored(A))(), X.astype(np.float32))
