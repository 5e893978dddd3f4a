import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from scipy.optimize import nnls

import jnmf
from jnmf.data import bind
from jnmf.fit.starts import leading_svd
from tests.helpers import RANK, SHAPE, close, distance, factors, matched, noisy, planted, ring, start, stored

X = noisy()


@pytest.mark.parametrize("init", ["auto", "nndsvd", "random", "spa"])
@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_planted_factors_are_recovered_from_every_start(loss, init):
    W, H = planted()
    fit = jnmf.factorize(W @ H, RANK, loss(), init=init)
    assert fit.converged
    assert matched(fit.H, H).min() > 0.9999 and matched(fit.W.T, W.T).min() > 0.9999


def test_spa_finds_pure_samples_without_a_step():
    W, H = planted()
    fit = jnmf.factorize(W[::-1] @ H, RANK, init="spa", tol=0, max_steps=0)
    assert matched(fit.H, H).min() > 0.99999


def test_the_svd_start_has_numpys_singular_values():
    _, values, _ = leading_svd(bind(jnmf.prepare(X)), RANK, RANK)
    np.testing.assert_allclose(values[:, 0], np.linalg.svd(X)[1][:RANK], rtol=1e-3)


def test_keys_decide_a_random_start():
    def H(key):
        return np.asarray(jnmf.factorize(X, RANK, init="random", key=key, tol=0, max_steps=1).H)

    for same in (None, 0, jax.random.key(0), jax.random.PRNGKey(0)):
        np.testing.assert_array_equal(H(same), H(None))
    assert distance(H(1), H(0)) > 0.1


def test_the_fit_reports_on_the_pair_that_it_returns():
    objective = jnmf.frobenius() + jnmf.l1(0.1, "W")
    fit = jnmf.factorize(X, RANK, objective)
    assert fit.value == close(objective(X, fit.W, fit.H), rel=1e-6)
    assert fit.loss == close(jnmf.frobenius()(X, fit.W, fit.H), rel=1e-6)
    early = jnmf.factorize(X, RANK, objective, max_steps=2)  # a settled fit's residual is all rounding
    again = jnmf.factorize(X, RANK, objective, init=(early.W, early.H), tol=0, max_steps=0)
    assert early.kkt > 1e-3 and again.kkt == close(early.kkt, rel=0.01)
    assert fit.history.steps[-1] == fit.steps and fit.status is jnmf.Status.CONVERGED
    assert "CONVERGED" in repr(fit)


def test_a_component_is_dead_if_either_of_its_factors_is_zero():
    W, H = start()
    W[:, 0], H[2] = 0, 0
    fit = jnmf.factorize(X, RANK).but(W=W, H=H)
    assert fit.dead.tolist() == [True, False, True] and "dead=[0, 2]" in repr(fit)


def test_tol_zero_takes_exactly_max_steps():
    fit = jnmf.factorize(X, RANK, tol=0, max_steps=23)
    assert fit.steps == 23 and fit.status is jnmf.Status.MAX_STEPS and not fit.converged
    assert fit.history.steps.tolist() == [0, 10, 20, 23]
    shorter = jnmf.factorize(X, RANK, tol=0, max_steps=10)
    assert fit.history.values[1] == close(shorter.value, rel=1e-4)


@pytest.mark.parametrize(
    ("objective", "solver"),
    [
        (jnmf.pe_nmf(0.3, 0.05), None),
        (jnmf.kl(), None),
        (jnmf.frobenius(), jnmf.ALS()),
        (jnmf.frobenius(), jnmf.ProjectedGradient(optax.adam(0.01))),
    ],
)
def test_a_fit_resumes_exactly(objective, solver):
    def run(init, steps):
        return jnmf.factorize(X, RANK, objective, solver=solver, init=init, tol=0, max_steps=steps)

    first = run(start(), 0)
    whole, parts = run(first, 37), run(run(run(run(first, 7), 0), 13), 17)
    for a, b in zip(jax.tree.leaves(whole), jax.tree.leaves(parts), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_fit_continues_under_another_solver_objective_or_data():
    first = jnmf.factorize(X, RANK)
    for data, objective in [
        (X, jnmf.kl()),
        (X, jnmf.frobenius() + jnmf.l1(0.3, "W")),
        (3 * X[::-1], jnmf.frobenius()),
    ]:
        fit = jnmf.factorize(data, RANK, objective, init=first)
        assert fit.converged
        assert fit.value == close(jnmf.factorize(data, RANK, objective).value, rel=0.01)


def test_new_values_do_not_compile(compilations):
    def run(seed, strength, **options):
        data = scipy.sparse.random_array((200, 100), density=0.02 + seed / 10_000, rng=seed)
        jnmf.factorize(data, RANK, jnmf.pe_nmf(strength, 0.01), init="random", key=seed, **options)

    run(1, 0.1)
    assert compilations
    compilations.clear()
    run(2, 3, tol=0.1, max_steps=7)
    run(3, 0.0, tol=0, max_steps=20)
    assert not compilations


@pytest.mark.parametrize(("objective", "init"), [(jnmf.frobenius(), "auto"), (jnmf.kl(), "random")])
def test_masked_components_leave_a_fit_of_lower_rank(x64, objective, init):
    def fit(rank):
        off = np.arange(5)[:, None] >= rank
        fixed = jax.numpy.where(off, 0, np.full((5, 20), np.nan))
        return jnmf.factorize(noisy(dtype=float), 5, objective, init=init, fixed=fixed)

    batch = jax.vmap(fit)(np.array([2, 3]))
    for i, rank in enumerate([2, 3]):
        solo = jnmf.factorize(noisy(dtype=float), rank, objective, init=init)
        assert distance(batch.H[i, :rank], solo.H) < 1e-6
        assert not batch.W[i, :, rank:].any() and not batch.H[i, rank:].any()


@pytest.mark.parametrize(
    "solver", [jnmf.HALS(), jnmf.MultiplicativeUpdates(), jnmf.ALS(), jnmf.ProjectedGradient()]
)
def test_fixed_components_and_entries_come_back_bit_identical(solver):
    W, H = (F.astype(np.float32) for F in planted())
    known_W, known_H = np.full_like(W, np.nan), 7 * H
    known_H[1], known_W[4:9, 1] = np.nan, W[4:9, 1]
    fit = jnmf.factorize(W @ H, RANK, solver=solver, fixed=(known_W, known_H))
    np.testing.assert_array_equal(np.asarray(fit.H)[[0, 2]], known_H[[0, 2]])
    np.testing.assert_array_equal(fit.W[4:9, 1], W[4:9, 1])
    assert distance(fit.H[1], H[1]) < 0.01


def test_the_first_components_can_be_given_alone():
    W, H = planted()
    fit = jnmf.factorize(
        W @ H, RANK, jnmf.kl() + jnmf.simplex("H"), fixed=H[:2] / H[:2].sum(1, keepdims=True)
    )
    assert distance(fit.H, H / H.sum(1, keepdims=True)) < 0.01
    with pytest.raises(ValueError, match="breaks the simplex"):
        jnmf.factorize(X, RANK, jnmf.kl() + jnmf.simplex("H"), fixed=H[:2])


@pytest.mark.parametrize("solver", [jnmf.HALS(), jnmf.MultiplicativeUpdates()])
def test_negative_measurements_are_fitted_and_not_clipped(solver):
    W, H = planted()
    data = W @ H + np.random.default_rng(0).normal(0, 0.2, SHAPE)
    fit = jnmf.factorize(data, RANK, solver=solver, allow_negative=True)
    clipped = jnmf.factorize(np.maximum(data, 0), RANK, solver=solver)
    assert fit.converged and fit.W.min() >= 0
    assert fit.loss < 0.99 * jnmf.frobenius()(data, clipped.W, clipped.H)


def test_normalize_follows_from_the_terms():
    def lengths(penalties, **options):
        return np.linalg.norm(jnmf.factorize(X, RANK, jnmf.frobenius() + penalties, **options).H, axis=1)

    both = jnmf.l2(0.1, "W") + jnmf.l1(0.1, "H")
    assert lengths(both).min() > 1.1
    np.testing.assert_allclose(lengths(both, normalize="H"), 1, rtol=1e-5)
    np.testing.assert_allclose(lengths(jnmf.l1(0.0, "W")), 1, rtol=1e-5)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_transform_equals_nnls(storage):
    H = start()[1]
    expected = np.array([nnls(H.T, x)[0] for x in X])
    assert distance(jnmf.transform(stored(X, storage), H), expected) < 1e-4


@pytest.mark.parametrize(
    "objective",
    [
        jnmf.pe_nmf(0.2, 0.1),
        jnmf.kl(),
        jnmf.itakura_saito(),
        jnmf.huber(0.1),
        jnmf.frobenius((None, np.arange(20.0))),
        jnmf.frobenius() + jnmf.simplex("W"),
    ],
    ids=["pe_nmf", "kl", "itakura_saito", "huber", "column weights", "simplex"],
)
def test_transform_gives_the_fits_own_w_whatever_the_batch(objective):
    data = X + np.float32(0.05)
    fit = jnmf.factorize(data, RANK, objective)
    H = np.array(fit.H)
    assert distance(jnmf.transform(data, H, objective), fit.W) < 1e-4
    assert distance(jnmf.transform(data[11:12], H, objective)[0], fit.W[11]) < 1e-4
    np.testing.assert_array_equal(H, fit.H)


@pytest.mark.parametrize(
    "objective",
    [
        jnmf.frobenius(np.ones(SHAPE)),
        jnmf.kl((np.ones(30), None)),
        jnmf.frobenius() + jnmf.graph(ring(30), 1, "W"),
        jnmf.kl() + jnmf.l1(np.ones((30, 1)), "W"),
    ],
)
def test_transform_refuses_terms_tied_to_other_rows(objective):
    with pytest.raises(ValueError, match="same_rows=True"):
        jnmf.transform(X[::-1], start()[1], objective)


def test_transform_takes_missing_values_in_new_rows():
    W, H = planted()
    gappy = np.where(np.random.default_rng(0).random(SHAPE) < 0.2, np.nan, W @ H)
    found = jnmf.transform(gappy, H, jnmf.frobenius(jnmf.weights.observed(gappy)), same_rows=True)
    assert distance(found, W) < 1e-3


def test_a_traced_row_that_fails_is_nan_and_the_others_stand():
    bad, H = X.copy(), start()[1]
    bad[3, 0], bad[5, 1] = np.nan, -1
    W = np.asarray(jax.jit(jnmf.transform)(bad, H))
    assert np.isnan(W[[3, 5]]).all()
    assert distance(np.delete(W, [3, 5], 0), np.delete(jnmf.transform(X, H), [3, 5], 0)) < 1e-5


def test_bad_members_of_a_batch_are_marked_and_the_others_stand():
    def fit(X, strength):
        return jnmf.factorize(X, RANK, jnmf.frobenius() + jnmf.l1(strength, "W"))

    batch = jax.vmap(fit)(np.stack([X, -X, X * np.nan, X]), np.array([0.1, 0.1, 0.1, -1]))
    assert batch.status.tolist() == [jnmf.Status.CONVERGED, *[jnmf.Status.INVALID_INPUT] * 3]
    assert np.isnan(batch.W[1:]).all()
    assert distance(batch.W[0], fit(X, 0.1).W) < 1e-4
    assert batch.history.steps[0].max() == batch.steps[0]


def test_a_diverging_member_does_not_disturb_the_others():
    def fit(rate):
        solver = jnmf.ProjectedGradient(optax.sgd(rate))
        return jnmf.factorize(X, RANK, solver=solver, normalize=None)

    batch = jax.vmap(fit)(np.float32([0.5, np.inf]))
    assert batch.status.tolist() == [jnmf.Status.CONVERGED, jnmf.Status.DIVERGED]
    assert np.isfinite(batch.W).all()
    assert distance(batch.W[0], factors(fit(0.5))[0]) < 1e-3


def test_traced_limits_that_make_no_sense_are_invalid_input():
    statuses = jax.vmap(lambda tol, steps: jnmf.factorize(X, RANK, tol=tol, max_steps=steps).status)(
        np.array([0.01, 0.01, -1, np.nan]), np.array([500, -1, 500, 500])
    )
    assert statuses.tolist() == [jnmf.Status.CONVERGED, *[jnmf.Status.INVALID_INPUT] * 3]
