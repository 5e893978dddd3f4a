"""Missing and held-out cells are predicted within reason."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import load_breast_cancer

import jnmf
from tests.helpers import ENTRY, LOSSES, close, distance, factors, noisy, planted, start, stored

# Thirty correlated measurements, of which overfitting is easy.
REAL = load_breast_cancer().data[:90]
REAL = (REAL / REAL.mean(axis=0) + 0.05).astype(np.float32)
COUNTS = np.random.default_rng(0).poisson(3 * np.matmul(*planted((90, 30), 4))).astype(np.float32)
NOISE = np.random.default_rng(0).uniform(0.1, 1, (90, 30)).astype(np.float32)


def known(share, shape=(90, 30), seed=0):
    return (np.random.default_rng(seed).random(shape) >= share).astype(np.float32)


def against_column_means(X, mask, predicted):
    means = (X * mask).sum(axis=0) / mask.sum(axis=0)
    return np.linalg.norm((np.asarray(predicted) - X) * (1 - mask)) / np.linalg.norm((means - X) * (1 - mask))


def first(rank):
    """Switches off the other components of 20, so that all ranks share one program."""
    return np.where(np.arange(20)[:, None] < rank, np.full((20, 30), np.nan), 0)


@pytest.mark.parametrize("loss", LOSSES)
def test_no_rank_predicts_much_worse_than_the_column_means(loss):
    for X in (REAL, NOISE, COUNTS + (loss == "itakura_saito")):
        for rank, share in [(4, 0.5), (10, 0.1), (10, 0.3), (20, 0.1), (20, 0.5)]:
            mask = known(share)
            fit = jnmf.factorize(X, 20, LOSSES[loss](mask), fixed=first(rank), max_steps=400)
            assert against_column_means(X, mask, fit.W @ fit.H) < 1.15, (rank, share)


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
@pytest.mark.parametrize("form", ["stored cells", "listed gaps", "blocks"])
def test_sparse_forms_of_missing_cells_equal_the_dense_one(x64, loss, form):
    X, mask = COUNTS.astype(float), known(0.3)
    S = stored(X, "sparse")
    if form == "blocks":
        weights = jnmf.weights.holdout(S, 0.3)[0]
        mask = np.asarray(weights.rows).T @ np.asarray(weights.columns)
    elif form == "listed gaps":
        gaps = (mask == 0).nonzero()
        weights = jnmf.weights.sparse(scipy.sparse.csr_array((np.zeros(len(gaps[0])), gaps), X.shape), 1)
    else:
        weights = scipy.sparse.csr_array(mask)
    sparse, dense = (
        jnmf.factorize(data, 12, LOSSES[loss](w), init=start(X.shape, 12), tol=0, max_steps=40)
        for data, w in [(S, weights), (X, mask)]
    )
    assert distance(sparse.W, dense.W) < 1e-6 and sparse.value == close(dense.value, rel=1e-8)
    assert against_column_means(X, mask, sparse.W @ sparse.H) < 1.15


@pytest.mark.parametrize("loss", ["frobenius", "kl", "huber"])
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_exact_data_is_still_recovered(loss, share):
    X, mask = np.matmul(*planted((90, 60), 3)).astype(np.float32), known(share, (90, 60))
    fit = jnmf.factorize(X, 3, LOSSES[loss](mask))
    assert fit.converged and distance((fit.W @ fit.H)[mask == 0], X[mask == 0]) < 1e-3


def documented_objective(X, weights, W, H):
    """The formulas of the manual, for the squared loss."""
    seen, Y = weights > 0, W @ H

    def levels(X, seen, others):
        sums = (X * seen).sum(axis=1)
        return (sums + sums / seen.sum(axis=1)) / (seen @ others + others.mean())

    columns = levels(X.T, seen.T, levels(X, seen, (X * seen).sum(axis=0) / seen.sum(axis=0)))
    B = np.outer(levels(X, seen, columns), columns)
    v, sizes = weights.sum(axis=0) / seen.sum(axis=0), (X**2 * seen).sum(axis=0) / (X * seen).sum(axis=0)
    omega = np.outer(weights @ sizes**2 / (seen @ (v * sizes**2)), v)
    L, L0 = ((weights * (X - P) ** 2).sum() / 2 for P in (Y, B))
    parameters = len(H) * (sum(X.shape) - len(H))
    q, strength = max(1 - parameters / seen.sum(), 0) ** 4, min(2 * parameters / (~seen).sum(), 1)
    return L + strength * L / (L + q * L0) * (omega * ~seen * (Y - B) ** 2).sum() / 2


@pytest.mark.parametrize("solver", [None, jnmf.MultiplicativeUpdates(), jnmf.ALS(), jnmf.ProjectedGradient()])
def test_the_documented_objective_is_the_one_that_is_minimised(x64, solver):
    X = noisy(dtype=float) + 0.1
    weights = known(0.3, X.shape) * np.random.default_rng(1).uniform(0.5, 2, X.shape)
    fit = jnmf.factorize(X, 3, jnmf.frobenius(weights), solver=solver, tol=1e-8)
    W, H = factors(fit)
    assert fit.value == close(documented_objective(X, weights, W, H), rel=1e-9)
    assert fit.value == close(jnmf.frobenius(weights)(X, W, H), rel=1e-9)
    assert (
        fit.loss == close((weights * ENTRY["frobenius"](X, W @ H)).sum(), rel=1e-9) and fit.value > fit.loss
    )
    rng = np.random.default_rng(2)
    for _ in range(10):
        moves = [1 + 1e-4 * rng.normal(size=F.shape) for F in (W, H)]
        for power in (1, -1):
            assert documented_objective(X, weights, W * moves[0] ** power, H * moves[1] ** power) > fit.value


def test_one_argument_gives_the_bare_masked_objective():
    mask = known(0.1)
    fit = jnmf.factorize(COUNTS, 12, jnmf.frobenius(mask, missing="ignore"), max_steps=300)
    assert fit.value == close((mask * (COUNTS - fit.W @ fit.H) ** 2).sum() / 2, rel=1e-4)
    assert fit.loss < jnmf.factorize(COUNTS, 12, jnmf.frobenius(mask)).loss
    with pytest.raises(ValueError, match='"shrink" or "ignore"'):
        jnmf.kl(mask, missing="fill")


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_gradients_agree_with_the_objective(x64, loss):
    X, mask = noisy(dtype=float) + 0.1, known(0.3, (30, 20))
    tight, direction = {"tol": 1e-11, "max_steps": 50_000}, np.random.default_rng(0).normal(size=X.shape)
    solved = jnmf.factorize(X, 3, LOSSES[loss](mask), **tight)

    def probes(t):
        data = X * (1 + t * direction)
        fit = jnmf.factorize(data, 3, LOSSES[loss](mask), init=(solved.W, solved.H), **tight)
        W = jnmf.transform(
            data, solved.H * (1 + t * direction[:3]), LOSSES[loss](mask), same_rows=True, **tight
        )
        return jnp.stack([fit.value, fit.loss, (fit.W @ fit.H * direction).sum(), (W**2).sum()])

    slopes = jax.jit(jax.jacfwd(probes))(0.0)
    np.testing.assert_allclose(slopes, (probes(1e-5) - probes(-1e-5)) / 2e-5, rtol=1e-3)


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_a_row_with_two_cells_is_filled_within_the_data_whatever_its_batch(loss):
    rng = np.random.default_rng(3)
    X = rng.poisson(300 * rng.dirichlet([0.5] * 6, 80) @ rng.dirichlet(np.full(40, 0.1), 6)).astype(
        np.float32
    )
    model = jnmf.Model.from_data(X, 6, LOSSES[loss]())
    new = np.full_like(X, np.nan)
    for row, values in zip(new, X, strict=True):
        cells = rng.choice(40, 2, replace=False)
        row[cells] = values[cells]
    W = model.transform(new).to_numpy()
    assert (W @ model.fit.H).max() < 20 * X.max()
    assert distance(model.transform(new[5:9]), W[5:9]) < 1e-2


def test_every_interface_predicts_within_reason():
    mask = known(0.2)
    gappy = np.where(mask > 0, COUNTS, np.nan)
    model, estimator = jnmf.Model.from_data(pd.DataFrame(gappy), 12), jnmf.NMF(12)
    objective = jnmf.frobenius(mask)
    for predicted in [
        model.W @ model.H,
        model.transform(gappy) @ model.H,
        estimator.inverse_transform(estimator.fit_transform(gappy)),
        estimator.inverse_transform(estimator.transform(gappy)),
        jnmf.transform(gappy, model.fit.H, objective, same_rows=True) @ model.fit.H,
    ]:
        assert against_column_means(COUNTS, mask, predicted) < 1.15


def test_held_out_errors_stay_near_that_of_the_column_means():
    def ridge(strength):
        return jnmf.frobenius() + jnmf.l2(strength, "W")

    limit = 1.15**2 * COUNTS.var(axis=0).mean() / 2
    # A Poisson count's variance is its mean, so a much lower error would show that the hidden cells leaked.
    least = 0.9 * COUNTS.mean() / 2
    for errors in [
        jnmf.sweep(COUNTS, [4, 12, 20], holdout=0.2).table().heldout,
        jnmf.select_rank(COUNTS, [4, 12, 20], restarts=2, holdout=0.2).table().heldout,
        jnmf.tune(COUNTS, 12, ridge, {"strength": 1e-6}, steps=2, holdout=0.2).errors,
    ]:
        assert ((least < errors) & (errors < limit)).all()


def test_rows_and_columns_with_no_observed_cell_are_named():
    gappy = pd.DataFrame(noisy(), [f"s{i}" for i in range(30)], [f"f{j}" for j in range(20)])
    gappy.iloc[[4, 9]], gappy.iloc[:, 7] = np.nan, np.nan
    objective = jnmf.frobenius(jnmf.weights.observed(gappy.to_numpy()))
    with pytest.warns(RuntimeWarning, match=r"2 rows \(4, 9\) or in column 7"):
        fit = jnmf.factorize(gappy.to_numpy(), 3, objective)
    with pytest.warns(RuntimeWarning, match=r"2 rows \(4, 9\), counting"):
        jnmf.transform(gappy.to_numpy(), fit.H, objective, same_rows=True)
    with pytest.warns(RuntimeWarning, match=r"2 rows \('s4', 's9'\) or in column 'f7'"):
        jnmf.Model.from_data(gappy, 3)
    assert not fit.W[4].any() and not fit.H[:, 7].any()


def test_components_that_a_ridge_shrinks_away_do_not_stall_the_fit():
    """They shrink by a steady factor in each step, and so pass through sizes whose squares underflow."""
    objective = jnmf.frobenius(known(0.5, (30, 20))) + jnmf.l2(30.0, "W") + jnmf.l2(30.0, "H")
    fit = jnmf.factorize(noisy(), 3, objective, init=[3e-19 * F for F in start()], max_steps=200)
    assert fit.steps < 200 and fit.W.max() < 1e-21
