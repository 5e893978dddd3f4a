"""Near shapes share their programs, and the padding that allows it never shows."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jnmf
from jnmf.fit import arguments
from tests.helpers import RANK, distance, noisy, ring, start, stored

SHAPE = (35, 21)
X = 10 * noisy(SHAPE, dtype=float)
X[3], X[:, 5] = 0, 0
OMEGA = np.random.default_rng(0).integers(0, 4, SHAPE).astype(float)
UNEVEN = X * np.where(np.arange(21) == 7, 300, 1)
KNOWN = np.where(OMEGA[:, :RANK] == 0, 0.5, np.nan), np.where(OMEGA[:1] == 0, 0.2, np.nan)
CASES = {
    "plain": (X, "dense", jnmf.frobenius, {}),
    "more components than the data has": (X[:, :2], "dense", jnmf.frobenius, {"tol": 0, "max_steps": 0}),
    "uneven": (UNEVEN, "dense", jnmf.frobenius, {}),
    "counts from a random start": (
        X,
        "sparse",
        lambda: jnmf.kl() + jnmf.l1(0.3, "W"),
        {"init": "random", "key": 3},
    ),
    "missing counts": (X, "dense", lambda: jnmf.kl(OMEGA), {}),
    "a background": (
        X,
        "sparse",
        lambda: jnmf.frobenius(jnmf.weights.sparse(scipy.sparse.csr_array(OMEGA), 0.3)),
        {},
    ),
    "weighted lines": (
        X,
        "dense",
        lambda: jnmf.huber(1.0, (OMEGA[:, 0], None)) + jnmf.l2(1, "W"),
        {"init": "spa"},
    ),
    "fixed entries": (X, "dense", lambda: jnmf.pe_nmf(0.5, 0.1), {"fixed": KNOWN, "init": start(SHAPE)}),
    "a graph over features": (X, "dense", lambda: jnmf.frobenius() + jnmf.graph(ring(21), 5, "H"), {}),
    "a simplex over components": (
        X,
        "dense",
        lambda: jnmf.frobenius() + jnmf.simplex("W"),
        {"max_steps": 30},
    ),
    "a simplex over features": (X, "dense", lambda: jnmf.kl() + jnmf.simplex("H") + jnmf.log_sparsity(1), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_padded_fit_equals_the_exact_one(x64, monkeypatch, case):
    data, storage, objective, options = CASES[case]
    given = stored(data, storage), RANK, objective()
    assert arguments.read_job(*given, **options).X.shape != data.shape

    def results():
        fit = jnmf.factorize(*given, **options)
        return fit, jnmf.transform(given[0], fit.H, given[2], same_rows=True)

    padded, padded_W = results()
    monkeypatch.setattr(arguments, "padded_shape", lambda X, *_: X.shape)
    exact, exact_W = results()
    assert jax.tree.map(np.shape, padded) == jax.tree.map(np.shape, exact)
    assert (padded.steps, padded.status) == (exact.steps, exact.status)
    for name in ("W", "H", "value", "loss"):
        assert distance(getattr(padded, name), getattr(exact, name)) < 1e-6
    assert distance(padded_W, exact_W) < 1e-6


def test_a_fit_goes_on_exactly_between_padded_and_traced_calls(x64):
    def run(data, init, steps):
        return jnmf.factorize(data, RANK, jnmf.kl(), init=init, tol=0, max_steps=steps)

    parts = run(X, jax.jit(run)(X, run(X, start(SHAPE), 7), 8), 9)
    assert parts.steps == 24 and distance(parts.W, run(X, start(SHAPE), 24).W) < 1e-12


def test_only_real_lines_are_named_as_unobserved():
    weights = np.ones(SHAPE)
    weights[34], weights[:, 2] = 0, 0
    with pytest.warns(jnmf.UnobservedWarning) as caught:
        jnmf.factorize(X, RANK, jnmf.frobenius(weights), tol=0, max_steps=1)
    assert (list(caught[0].message.rows), list(caught[0].message.columns)) == ([34], [2])


@pytest.mark.parametrize(
    "form", [np.asarray, jax.device_put, lambda X: scipy.sparse.csr_array(X * (X > 0.95))]
)
def test_near_shapes_do_not_compile(compilations, form):
    def run(rows, columns):
        data = form(np.random.default_rng(0).random((rows, columns), np.float32))
        return jnmf.transform(
            data, jnmf.factorize(data, RANK, init="random", tol=0, max_steps=3).H, tol=0, max_steps=5
        )

    run(70, 50)
    compilations.clear()
    assert run(71, 50).shape == (71, RANK) and run(66, 50).shape == (66, RANK)
    jnmf.factorize(
        form(np.random.default_rng(0).random((70, 49), np.float32)), RANK, init="random", tol=0, max_steps=3
    )
    assert not compilations
