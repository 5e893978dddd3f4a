"""What Newton steps promise beyond the contract of all solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import kl_div

import jnmf
from tests.helpers import distance, factors, noisy, start, stored


def documents(seed, shape=(80, 120), rank=4):
    """Short documents, in which many words occur only once."""
    rng = np.random.default_rng(seed)
    means = rng.dirichlet(np.full(rank, 0.3), shape[0]) @ rng.dirichlet(np.full(shape[1], 0.1), rank)
    return rng.poisson(30 * means).astype(np.float32)


@pytest.mark.parametrize("off", [0.01, 0.9, 1.1])
def test_where_components_do_not_overlap_a_step_under_kl_is_exact(x64, off):
    support = np.kron(np.eye(2), np.ones(10))
    X, H = noisy(dtype=float) + 1, support * start(rank=2)[1]
    best = X @ support.T / H.sum(axis=1)
    fit = jnmf.factorize(X, 2, jnmf.kl(), init=(off * best, H), fixed=H, tol=0, max_steps=1)
    np.testing.assert_allclose(fit.W, best, rtol=1e-12)


def test_at_rank_one_a_step_is_newtons(x64):
    X, H = noisy(dtype=float) + 1, start(rank=1)[1]
    W = 1.1 * X @ H.T / (H**2).sum()
    gradient, curvature = np.sinh(W @ H - X) @ H.T, np.cosh(W @ H - X) @ H.T**2
    objective = jnmf.loss(lambda x, y: jnp.cosh(y - x))
    fit = jnmf.factorize(X, 1, objective, init=(W, H), fixed=H, tol=0, max_steps=1)
    np.testing.assert_allclose(fit.W, W - gradient / curvature, rtol=1e-12)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_entries_that_belong_at_zero_are_exactly_zero(storage):
    X = documents(0)
    W, H = factors(jnmf.factorize(stored(X, storage), 4, jnmf.kl(), tol=0, max_steps=100))
    slopes = 1 - X / np.maximum(W @ H, 1e-300)
    for F, gradient, push in [(W.T, H @ slopes.T, H.sum(axis=1)), (H, W.T @ slopes, W.sum(axis=0))]:
        pushed_down = gradient > 0.01 * push[:, None]
        assert pushed_down.mean() > 0.2 and not F[pushed_down].any()


@pytest.mark.parametrize("seed", range(3))
def test_no_step_predicts_zero_for_a_count(seed):
    X, fit = documents(seed), "random"
    for _ in range(40):
        fit = jnmf.factorize(X, 6, jnmf.kl(), init=fit, key=seed, tol=0, max_steps=1)
        W, H = (np.asarray(F, float) for F in fit.state.walk.pair)
        assert np.isfinite(kl_div(X, W.T @ H).sum())


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_a_start_at_the_wrong_scale_is_soon_forgotten(scale):
    X, (W, H) = noisy(), start()
    fit = jnmf.factorize(X, 3, jnmf.kl(), init=(scale * W, H), tol=0, max_steps=40)
    best = jnmf.factorize(X, 3, jnmf.kl())
    assert distance(fit.W @ fit.H, best.W @ best.H) < 0.01


def test_it_needs_far_fewer_steps_than_multiplicative_updates():
    rng = np.random.default_rng(0)
    X = rng.poisson(rng.gamma(1, 20, (60, 5)) @ rng.gamma(1, 1, (5, 40))).astype(np.float32)
    newton, multiplicative = (
        jnmf.factorize(X, 5, jnmf.kl(), solver=solver, init=start(X.shape, 5), tol=0, max_steps=steps)
        for solver, steps in [(None, 40), (jnmf.MultiplicativeUpdates(), 160)]
    )
    assert newton.loss < multiplicative.loss


def test_a_component_that_alone_predicts_a_tiny_entry_keeps_it():
    tiny = 10.0 ** -np.array([6, 12, 18, 26, 34])
    X = np.column_stack([np.ones(5), np.full(5, 2), tiny]).astype(np.float32)
    W = jnmf.transform(X, np.float32([[1, 1, 0], [0, 1, 1]]), jnmf.kl())
    # The second coefficient w has the gradient 2 − 2/1.5 − tiny/w.
    np.testing.assert_allclose(W, np.column_stack([np.full(5, 1.5), 1.5 * tiny]), rtol=0.05)


def test_unrolled_gradients_do_not_depend_on_the_units():
    def entry(X):
        fit = jnmf.factorize(X, 3, jnmf.kl(), adjoint=jnmf.Unrolled())
        return (fit.W @ fit.H)[0, 0]

    X, gradient = np.random.default_rng(0).poisson(3, (12, 9)).astype(np.float32), jax.jit(jax.grad(entry))
    assert max(distance(gradient(X * np.float32(scale)), gradient(X)) for scale in (1e-12, 1e12)) < 0.01
