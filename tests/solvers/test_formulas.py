"""Solvers against NumPy transcriptions and SciPy."""

import numpy as np
import pytest
from scipy.optimize import nnls

import jnmf
from jnmf.data import platform
from tests.helpers import RANK, SHAPE, distance, noisy, ring, start, stored

X = noisy(dtype=float)
OMEGA = np.random.default_rng(0).random(SHAPE)
A, M = ring(30).toarray(), 1 - np.eye(RANK)


def frobenius(W, H):
    W = W * (X @ H.T) / (W @ H @ H.T)
    return W, H * (W.T @ X) / (W.T @ W @ H)


def kl(W, H):
    W = W * ((X / (W @ H)) @ H.T) / H.sum(axis=1)
    return W, H * (W.T @ (X / (W @ H))) / W.sum(axis=0)[:, None]


def pe_nmf(W, H):
    W = W * (X @ H.T) / (W @ H @ H.T + 0.3 * W @ M)
    return W, H * (W.T @ X) / (W.T @ W @ H + 0.2)


def weighted_graph(W, H):
    W = W * ((OMEGA * X) @ H.T + 0.5 * A @ W) / ((OMEGA * (W @ H)) @ H.T + 0.5 * A.sum(1)[:, None] * W)
    return W, H * (W.T @ (OMEGA * X)) / (W.T @ (OMEGA * (W @ H)))


UPDATES = {
    frobenius: jnmf.frobenius,
    kl: jnmf.kl,
    pe_nmf: lambda: jnmf.frobenius() + jnmf.overlap(0.3, on="W") + jnmf.l1(0.2, on="H"),
    weighted_graph: lambda: jnmf.weighted_graph(OMEGA, ring(30), 0.5),
}


def assert_steps_equal(data, objective, update, rtol):
    expected, plain = start(), jnmf.MultiplicativeUpdates(accelerate=False)
    for steps in range(1, 13):
        expected = update(*expected)
        fit = jnmf.factorize(
            data, RANK, objective, solver=plain, init=start(), normalize=None, tol=0, max_steps=steps
        )
        np.testing.assert_allclose(fit.W, expected[0], rtol=rtol, atol=1e-14)
        np.testing.assert_allclose(fit.H, expected[1], rtol=rtol, atol=1e-14)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("update", UPDATES)
def test_plain_updates_equal_the_formulas_step_for_step(x64, update, storage):
    assert_steps_equal(stored(X, storage), UPDATES[update](), update, 1e-10)


@pytest.mark.parametrize(("beta", "power"), [(0, 1 / 2), (0.5, 1 / 1.5), (1.5, 1), (3, 1 / 2)])
def test_beta_updates_use_the_monotone_exponent(x64, beta, power):
    data = X + 0.5

    def half(V, F, G):
        Y = F @ G
        return F * (((V * Y ** (beta - 2)) @ G.T) / (Y ** (beta - 1) @ G.T)) ** power

    def update(W, H):
        W = half(data, W, H)
        return W, half(data.T, H.T, W.T).T

    assert_steps_equal(data, jnmf.beta_divergence(beta), update, 1e-7)


@pytest.mark.parametrize("weights", [None, OMEGA], ids=["plain", "weighted"])
def test_als_half_steps_equal_nnls(x64, weights):
    root = np.ones(SHAPE) if weights is None else np.sqrt(weights)

    def solve(V, G, root):
        return np.array([nnls(G.T * r[:, None], v * r)[0] for v, r in zip(V, root, strict=True)])

    W = solve(X, start()[1], root)
    H = solve(X.T, W.T, root.T).T
    assert (W == 0).any() and (H == 0).any()
    fit = jnmf.factorize(
        X, RANK, jnmf.frobenius(weights), solver=jnmf.ALS(), init=start(), normalize=None, tol=0, max_steps=1
    )
    np.testing.assert_allclose(fit.W, W, atol=1e-7)
    np.testing.assert_allclose(fit.H, H, atol=1e-7)


@pytest.mark.parametrize("weighted", [False, True])
def test_sweeping_in_tiles_changes_nothing(x64, monkeypatch, retrace, weighted):
    X = noisy((31, 20), dtype=float)

    def fit():
        objective = jnmf.frobenius(X + 1 if weighted else None) + jnmf.l2(0.1, on="W")
        return jnmf.factorize(X, 3, objective, init=start((31, 20)), tol=0, max_steps=3).W

    whole = fit()
    monkeypatch.setattr(platform, "LARGE_FACTOR", 30)
    monkeypatch.setattr(platform, "FACTOR_TILE", 21)
    retrace()
    assert distance(fit(), whole) < 1e-12
