"""A solve for `W` alone is exact, or says that it is not."""

import jax
import numpy as np
import pytest
from scipy.optimize import nnls
from scipy.special import kl_div

import jnmf
from tests.helpers import distance, noisy, peaks, start, stored

RNG = np.random.default_rng(0)
W = RNG.random((60, 7)) * (RNG.random((60, 7)) < 0.8)
WIDTHS = [0.1, 0.25, 0.4, 0.5, 0.55, 0.64]


def by_nnls(X, H, weights=1.0):
    roots = np.sqrt(np.broadcast_to(weights, X.shape))
    pairs = zip(X.astype(float), roots, strict=True)
    return np.array([nnls((H * root).T, x * root, maxiter=1000)[0] for x, root in pairs])


def bound(H):
    condition = np.linalg.cond(H.astype(float))
    assert condition < 2e4
    return 1e-3 if condition <= 1e3 else 5e-3


def test_the_cases_span_the_condition_numbers():
    conditions = [np.linalg.cond(peaks(7, width).astype(float)) for width in WIDTHS]
    assert conditions[0] < 10 and conditions[-1] > 5e3 and any(300 < c < 1e3 for c in conditions)


@pytest.mark.parametrize("form", ["dense", "sparse", "weighted", "layer", "last solve"])
def test_overlapping_spectra_are_unmixed_as_nnls_does(form, request):
    if form == "last solve":  # its fits take thousands of steps
        request.getfixturevalue("optimised")
    weights = RNG.uniform(0.2, 2, (60, 120)).astype(np.float32) if form == "weighted" else None
    for width in WIDTHS:
        H = peaks(7, width)
        H /= np.linalg.norm(H, axis=1, keepdims=True)
        for noise in (0, 1e-4, 1e-2):
            X = np.abs(np.random.default_rng(1).normal(W @ H, noise)).astype(np.float32)
            if form == "layer":
                layer = jnmf.nn.NMFLayer.from_fit(jnmf.factorize(X, 7, fixed=H, tol=0, max_steps=0))
                found, H = jax.vmap(layer)(X), np.asarray(layer.H)
            elif form == "last solve":
                found = jnmf.factorize(X, 7, fixed=H).W
            else:
                found = jnmf.transform(stored(X, form), H, jnmf.frobenius(weights), same_rows=True)
            assert distance(found, by_nnls(X, H, 1.0 if weights is None else weights)) < bound(H), (
                width,
                noise,
            )


@pytest.mark.parametrize("objective", [jnmf.kl(), jnmf.huber(0.01), jnmf.frobenius() + jnmf.simplex("W")])
def test_other_objectives_recover_exact_mixtures_of_them(objective):
    shares = W / W.sum(axis=1, keepdims=True)
    for width in WIDTHS:
        H = peaks(7, width)
        assert distance(jnmf.transform(np.float32(shares @ H), H, objective), shares) < bound(H), width


def test_a_ridge_is_solved_as_nnls_solves_the_augmented_problem():
    H = peaks(7, 0.6)
    X = np.float32(W @ H)
    expected = by_nnls(np.pad(X, ((0, 0), (0, 7))), np.hstack([H, 1e-2 * np.eye(7)]))
    assert distance(jnmf.transform(X, H, jnmf.frobenius() + jnmf.l2(1e-4, "W")), expected) < 1e-3


@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_dependent_components_are_solved_without_complaint(loss):
    H = start()[1]
    repeated = np.vstack([H, H[:1], H[:2].sum(axis=0), 0 * H[:1]])
    found = jnmf.transform(noisy(), repeated, loss())
    assert distance(found @ repeated, jnmf.transform(noisy(), H, loss()) @ H) < 5e-3


def test_a_row_that_is_not_solved_is_reported():
    H = peaks(7, 0.6)
    X = np.float32(W @ H)
    X[:57] = 0
    with pytest.warns(RuntimeWarning, match=r"did not solve 3 rows \(57, 58, 59\)"):
        jnmf.transform(X, H, jnmf.kl(), max_steps=1)
    solve = jax.jit(lambda X, steps: jnmf.transform(X, H, jnmf.kl(), max_steps=steps, return_solved=True)[1])
    assert np.flatnonzero(~solve(X, 1)).tolist() == [57, 58, 59] and solve(X, 500).all()


@pytest.mark.parametrize("objective", [jnmf.itakura_saito(), jnmf.beta_divergence(0.3), jnmf.kl()])
def test_a_feature_that_was_zero_in_training_is_ignored(objective):
    X = noisy() + np.float32(0.1)
    X[:, 11] = 0
    H = np.asarray(jnmf.factorize(X, 3, objective).H)
    expected = jnmf.transform(np.delete(X, 11, axis=1), np.delete(H, 11, axis=1), objective)
    X[:, 11] = np.geomspace(1e-3, 1e4, 30)
    assert distance(jnmf.transform(X, H, objective), expected) < 1e-3
    assert distance(jax.jit(jnmf.transform)(X, H, objective), expected) < 1e-3


def test_log_sparsity_drops_the_components_that_a_sample_lacks():
    rng = np.random.default_rng(0)
    H = rng.dirichlet(np.full(60, 0.3), 8)
    amounts = rng.uniform(300, 1000, (40, 8)) * (rng.random((40, 8)).argsort(axis=1) < 2)
    X = rng.poisson(amounts @ H)
    found = np.asarray(jnmf.transform(X, H, jnmf.kl() + jnmf.log_sparsity(5)))
    assert ((found > 0) == (amounts > 0)).mean() > 0.99 and found.sum() > 0.98 * X.sum()
    gradient = (1 - X / np.maximum(found @ H, 1e-30)) @ H.T + 5 / (1 + found)
    assert np.abs(gradient[found > 0]).max() < 1e-3
    value = kl_div(X, found @ H).sum() + 5 * np.log1p(found).sum()
    assert (jnmf.kl() + jnmf.log_sparsity(5))(X, found, H) == pytest.approx(value, rel=1e-4)


def test_a_penalty_on_H_needs_no_other_program_for_the_last_solve(monkeypatch):
    jnmf.factorize(noisy(), 3)
    monkeypatch.setattr("jnmf.fit.coefficients.solve_rows", None)  # so that it cannot be traced again
    fit = jnmf.factorize(noisy(), 3, jnmf.frobenius() + jnmf.overlap(0.1, "H"))
    assert distance(fit.W, [nnls(np.float64(fit.H).T, x)[0] for x in noisy()]) < 1e-3
