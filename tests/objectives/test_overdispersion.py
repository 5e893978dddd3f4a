"""The negative binomial loss, and parameters of a loss that differ from cell to cell."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from scipy.optimize import minimize
from scipy.stats import nbinom, poisson

import jnmf

from ..helpers import close, distance, stored

SHAPE, RANK = (80, 50), 3


def counts(dispersion, seed=0):
    rng = np.random.default_rng(seed)
    W, H = rng.gamma(1, 3, (SHAPE[0], RANK)), rng.gamma(1, 3, (RANK, SHAPE[1]))
    spread = rng.gamma(1 / dispersion, dispersion, SHAPE) if dispersion else 1
    return rng.poisson(W @ H * spread).astype(np.float32), W, H


def surprise(X, Y, dispersion):
    return -nbinom.logpmf(X, 1 / dispersion, 1 / (1 + dispersion * np.maximum(Y, 1e-300)))


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("shape", [(), SHAPE[1:], (SHAPE[0], 1), SHAPE])
def test_parameters_broadcast_to_the_cells(shape, storage):
    (X, W, H), values = counts(0.5), 10 ** np.random.default_rng(1).uniform(-3, 1, shape)
    weights = np.float32(np.random.default_rng(2).uniform(0.5, 2, SHAPE)) if shape == SHAPE[1:] else None
    given, factor = (
        weights if weights is None else stored(weights, storage),
        1 if weights is None else weights,
    )
    expected = factor * (surprise(X, W @ H, values) - surprise(X, X, values))
    assert jnmf.negative_binomial(values, given)(stored(X, storage), W, H) == close(expected.sum(), 1e-5)
    expected = factor * scipy.special.huber(values, X - W @ H)
    assert jnmf.huber(values, given)(stored(X, storage), W, H) == close(expected.sum(), 1e-5)


def test_it_passes_into_kl_and_keeps_its_digits_on_large_counts():
    X, W, H = counts(0.5)
    for dispersion in 0.0, 1e-9:
        assert jnmf.negative_binomial(dispersion)(X, W, H) == close(jnmf.kl()(X, W, H), 1e-5)
    expected = (surprise(X * 1e5, W @ H * 1e5, 0.5) - surprise(X * 1e5, X * 1e5, 0.5)).sum()
    assert jnmf.negative_binomial(0.5)(X * 1e5, W * 1e5, H) == close(expected, 1e-4)


@pytest.mark.parametrize("solver", [None, jnmf.MultiplicativeUpdates()], ids=["newton", "multiplicative"])
def test_a_fit_maximises_the_likelihood_of_each_row(solver):
    X, dispersion = counts(0.5)[0], np.linspace(0.05, 2, SHAPE[1])
    fit = jnmf.factorize(X, RANK, jnmf.negative_binomial(dispersion), solver=solver)
    assert fit.converged and fit.dispersion is None
    for x, w in zip(X[:8], np.float64(fit.W), strict=False):

        def cost(w, x=x):
            return surprise(x, w @ np.float64(fit.H), dispersion).sum()

        assert cost(w) < minimize(cost, w + 1, bounds=[(0, None)] * RANK).fun + 0.01


@pytest.mark.parametrize("dispersion", [0.0, 0.02, 0.3, 2.0])
def test_a_planted_dispersion_is_estimated(dispersion):
    for seed in range(3):
        X, objective = counts(dispersion, seed)[0], jnmf.negative_binomial("estimate")
        fit = jnmf.factorize(X, RANK, objective)
        assert fit.converged and fit.dispersion == close(dispersion, 0.2, 0.002)
        assert fit.value == close(objective(X, fit.W, fit.H), 1e-5)
        if dispersion:  # near zero, SciPy's likelihood loses its digits
            x, found = np.float64(X), float(fit.dispersion)
            likelihood = (surprise(x, np.float64(fit.W @ fit.H), found) + poisson.logpmf(x, x)).sum()
            absorbed = RANK * (sum(SHAPE) - RANK) / X.size
            assert fit.value == close(likelihood - absorbed * np.log1p(found * x).sum() / 2, 1e-4)


def test_held_out_cells_are_scored_by_the_likelihood_at_the_dispersion_of_the_fit():
    X, objective = counts(0.3)[0], jnmf.negative_binomial("estimate")
    test = np.random.default_rng(0).random(SHAPE) < 0.2
    fit = jnmf.factorize(X, RANK, jnmf.negative_binomial("estimate", np.float32(~test)))
    assert fit.converged and fit.dispersion == close(0.3, 0.2)
    expected = surprise(X, np.float64(fit.W @ fit.H), float(fit.dispersion)) + poisson.logpmf(X, X)
    assert jnmf.weights.heldout_error(X, fit, np.float32(test), objective) == close(
        expected[test].mean(), 1e-4
    )


def test_the_estimate_is_kept_by_sweeps_and_by_the_estimator(tmp_path):
    X, objective = counts(0.3)[0], jnmf.negative_binomial("estimate")
    first, again = (jnmf.sweep(X, RANK, objective, checkpoint=tmp_path).best for _ in range(2))
    assert first.dispersion == again.dispersion == close(0.3, 0.2)
    estimator = jnmf.NMF(RANK, objective=objective)
    assert distance(estimator.fit_transform(X), estimator.transform(X)) < 0.02
    with pytest.raises(ValueError, match=r"negative_binomial\(fit.dispersion\)"):
        jnmf.transform(X, first.H, objective)


def test_the_estimate_has_a_gradient(x64):
    X = np.float64(counts(0.3)[0][:12, :10]) + 1
    direction = np.random.default_rng(0).normal(size=X.shape)

    def measure(t):
        fit = jnmf.factorize(X + t * direction, 1, jnmf.negative_binomial("estimate"), init=start, tol=1e-8)
        return fit.dispersion + fit.H[0, 0]

    start = X.mean(axis=1, keepdims=True), np.ones((1, 10))
    assert jax.grad(measure)(0.0) == close((measure(1e-3) - measure(-1e-3)) / 2e-3, 1e-3)


def test_huber_in_units_of_the_uncertainty_ignores_outliers_in_small_features():
    rng, (_, W, H) = np.random.default_rng(0), counts(0)
    clean = W @ H * 10 ** np.linspace(-3, 3, SHAPE[1])
    u = 0.05 * clean
    X = np.float32(np.abs(rng.normal(clean, u)) + 300 * u * (rng.random(SHAPE) < 0.02))
    table = pd.DataFrame(X).add_prefix("species")
    thresholds = pd.DataFrame(4 * u, columns=table.columns).iloc[:, ::-1]  # in another order
    weights = jnmf.weights.uncertainty(u)
    robust, plain = (
        jnmf.factorize(table, RANK, o) for o in (jnmf.huber(thresholds, weights), jnmf.frobenius(weights))
    )
    errors = [np.median(np.abs(fit.W @ fit.H / clean - 1)) for fit in (robust, plain)]
    assert robust.converged and errors[0] < 0.025 < errors[1] / 5


def test_a_missing_measurement_needs_no_threshold():
    X, W, H = counts(0)
    u = np.where(np.eye(*SHAPE), np.nan, 1 + X / 10)
    expected = np.nansum(scipy.special.huber(1, (X - W @ H) / u))
    assert jnmf.huber(u, jnmf.weights.uncertainty(u), missing="ignore")(X, W, H) == close(expected, 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jnmf.negative_binomial("guess"), 'a number, an array or "estimate"'),
        (lambda: jnmf.negative_binomial([0.1, -1]), "dispersion must be finite and non-negative"),
        (lambda: jnmf.negative_binomial(np.ones(SHAPE[0])), "do not match X in columns: 80 against 50"),
        (lambda: jnmf.huber([1, 0]), "delta must be positive"),
        (lambda: jnmf.huber(scipy.sparse.eye_array(3)), "delta cannot be sparse"),
    ],
)
def test_bad_parameters_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        jnmf.factorize(counts(0)[0], RANK, build())


def test_it_predicts_held_out_cells_better_than_kl(real):
    X = real("pbmc_facs")["X"][::6]
    X = X[:, np.argsort(-X.sum(axis=0))[:1000:3]].toarray()
    test = np.random.default_rng(0).random(X.shape) < 0.1
    by_kl, own = (
        jnmf.factorize(X, 6, o(weights=np.float32(~test))) for o in (jnmf.kl, jnmf.negative_binomial)
    )
    Y, Z = (np.float64(fit.W @ fit.H)[test] + 1e-3 for fit in (by_kl, own))
    assert surprise(X[test], Z, float(own.dispersion)).mean() < -poisson.logpmf(X[test], Y).mean() - 0.005
