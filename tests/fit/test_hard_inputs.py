"""Kinds of input that have broken other NMF libraries."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import kl_div

import jnmf
from tests.helpers import (
    ENTRY,
    LOSSES,
    RANK,
    SHAPE,
    SLOPE,
    close,
    distance,
    factors,
    noisy,
    planted,
    ring,
    start,
    stored,
    violation,
)

CASES = {
    "hals": ("frobenius", jnmf.HALS(), "dense"),
    "hals sparse": ("frobenius", jnmf.HALS(), "sparse"),
    "als": ("frobenius", jnmf.ALS(), "dense"),
    "mu": ("frobenius", jnmf.MultiplicativeUpdates(), "dense"),
    "gradient": ("frobenius", jnmf.ProjectedGradient(), "dense"),
    "kl": ("kl", jnmf.Newton(), "dense"),
    "kl sparse": ("kl", jnmf.Newton(), "sparse"),
    "kl mu": ("kl", jnmf.MultiplicativeUpdates(), "sparse"),
    "kl gradient": ("kl", jnmf.ProjectedGradient(), "dense"),
}
EXACT = np.matmul(*planted()).astype(np.float32)
RNG = np.random.default_rng(0)


def run(case, X, rank=RANK, penalty=0, weights=None, **options):
    loss, solver, storage = CASES[case]
    return jnmf.factorize(
        stored(np.float32(X), storage), rank, penalty + LOSSES[loss](weights), solver=solver, **options
    )


@pytest.mark.parametrize("case", CASES)
class TestEverySolver:
    def test_units_do_not_matter(self, case):
        for X in (EXACT, noisy()):
            reference = run(case, X)
            for scale in (1e-12, 1e6, 1e12):
                fit = run(case, X * np.float32(scale))
                W, H = factors(fit)
                assert fit.converged
                assert distance(W @ H / scale, X) == close(
                    distance(np.matmul(*factors(reference)), X), abs=1e-4
                )
                assert distance(H, reference.H) < 2e-3
            assert run(case, X * 1024).steps == reference.steps

    def test_similar_positive_factors_converge_only_when_stationary(self, case):
        rng = np.random.default_rng(1)
        X = rng.uniform(1, 1.3, (30, 3)) @ rng.uniform(1, 1.3, (3, 20)) * rng.uniform(0.998, 1.002, SHAPE)
        fit = run(case, X)
        W, H = factors(fit)
        R = SLOPE[CASES[case][0]](X, W @ H)
        assert fit.converged
        assert violation(W, R @ H.T) < 0.05 * (np.abs(R) @ H.T).max()
        assert violation(H, W.T @ R) < 0.05 * (W.T @ np.abs(R)).max()

    def test_empty_rows_and_columns_get_zero_loadings(self, case):
        X = noisy()
        X[:, 9], X[5], X[:, 7] = 0.5, 0, 0
        fit = run(case, X)
        assert fit.converged and fit.W.shape == (30, 3) and fit.H.shape == (3, 20)
        assert not fit.W[5].any() and not fit.H[:, 7].any() and fit.H[:, 9].any()

    def test_all_zeros_give_zeros(self, case):
        fit = run(case, np.zeros(SHAPE))
        assert fit.converged and fit.value == 0 and fit.dead.all() and not fit.W.any()

    def test_rank_one_data_at_rank_three(self, case):
        X = np.outer(*(F.ravel() for F in start(rank=1)))
        fit = run(case, X)
        W, H = factors(fit)
        assert distance(W @ H, X) < 1e-3
        np.testing.assert_array_equal(fit.dead, (W.max(axis=0) == 0) | (H.max(axis=1) == 0))

    def test_a_tight_fit_reports_the_float64_loss(self, case):
        for fit in (run(case, EXACT), run(case, EXACT, tol=0, max_steps=300)):
            W, H = factors(fit)
            exact = ENTRY[CASES[case][0]](EXACT.astype(float), W @ H).sum()
            assert 0 <= fit.loss < 1e-6 * EXACT.sum()
            assert fit.loss == close(exact, rel=0.02, abs=1e-13 * EXACT.sum())

    def test_an_l1_that_wipes_everything_out_says_so(self, case):
        fit = run(case, noisy(), penalty=jnmf.l1(1e4, "W"))
        if "kl" in case:  # KL is infinite at zero, so it only shrinks
            assert fit.converged and 0 < fit.W.max() < 0.01
            # Where it is stationary, each row's prediction and penalty add up to that row's total.
            W, H = factors(fit)
            np.testing.assert_allclose(W @ (H.sum(axis=1) + 1e4), noisy().sum(axis=1), rtol=0.01)
        else:
            assert fit.status is jnmf.Status.COLLAPSED and not fit.W.any() and not fit.H.any()
            assert fit.value == close((noisy() ** 2).sum() / 2, rel=1e-5)

    def test_l1_on_one_factor_does_not_drift(self, case):
        def fit(strength, steps):
            return run(case, noisy(), penalty=jnmf.l1(strength, "W"), tol=0, max_steps=steps)

        short, long = fit(0.05, 400), fit(0.05, 3000)
        np.testing.assert_allclose(np.linalg.norm(long.H, axis=1), 1, rtol=1e-5)
        assert distance(long.W, short.W) < 0.01
        if "kl" not in case:
            assert (fit(0.6, 3000).W == 0).sum() > (long.W == 0).sum()

    def test_cells_of_weight_zero_are_ignored_whatever_they_hold(self, case):
        hidden = np.random.default_rng(0).random(SHAPE) < 0.2
        # Listing the hidden cells over a background exercises the most general sparse form.
        listed = scipy.sparse.csr_array((np.zeros(hidden.sum()), hidden.nonzero()), shape=SHAPE)
        weights = jnmf.weights.sparse(listed, 1) if "sparse" in case else 1.0 - hidden
        fits = [run(case, np.where(hidden, filler, noisy()), weights=weights) for filler in (1, 1e6, np.nan)]
        for fit in fits[1:]:
            for a, b in zip(jax.tree.leaves(fit), jax.tree.leaves(fits[0]), strict=True):
                np.testing.assert_array_equal(a, b)
        zeros = run(case, np.where(hidden, 0, noisy()), weights=weights)
        assert fits[0].converged and distance(zeros.W, fits[0].W) < (1e-3 if "sparse" in case else 1e-30)


@pytest.mark.parametrize("case", ["hals", "als", "mu", "gradient", "kl sparse"])
@pytest.mark.parametrize(
    ("X", "rank"),
    [
        (RNG.random((4, 2)), 2),
        (RNG.random((40, 1)) + 0.01 * RNG.random((40, 5)), 5),
        (RNG.random((1, 6)), 2),
        (RNG.random((6, 1)), 1),
    ],
    ids=["4 x 2", "correlated", "one row", "one column"],
)
def test_degenerate_shapes_give_finite_close_fits(case, X, rank):
    fit = run(case, X, rank)
    assert np.isfinite(fit.W).all() and np.isfinite(fit.H).all()
    assert distance(fit.W @ fit.H, X) < 0.01


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize(
    "solver",
    [
        jnmf.Newton(),
        jnmf.MultiplicativeUpdates(),
        jnmf.MultiplicativeUpdates(False),
        jnmf.ProjectedGradient(),
    ],
)
def test_diagonal_blocks_under_kl_from_a_start_with_zeros(solver, storage):
    W, H = np.kron(np.eye(2), np.ones((3, 1))), np.kron(np.eye(2), [[1.0, 2, 3]])
    fit = jnmf.factorize(stored(5 * W @ H, storage), 2, jnmf.kl(), solver=solver, init=(W, np.sign(H)))
    assert fit.converged
    assert kl_div(5 * W @ H, np.matmul(*factors(fit))).sum() < 1e-4


@pytest.mark.parametrize("loss", ["kl", "itakura_saito", "beta"])
def test_silent_frames_get_zero_activations(loss):
    X = noisy() + np.float32(0.01)
    X[4:7], X[10, 3] = 0, 0
    fit = jnmf.factorize(X, RANK, LOSSES[loss]())
    assert fit.converged and not fit.W[4:7].any()
    louder = jnmf.factorize(X * 2**20, RANK, LOSSES[loss]())
    assert distance(louder.H, fit.H) < 0.01


@pytest.mark.parametrize("loss", LOSSES)
def test_a_missing_five_is_predicted_as_five(loss):
    X = np.full((3, 3), 5.0)
    X[1, 2] = np.nan
    fit = jnmf.factorize(X, 1, LOSSES[loss](jnmf.weights.observed(X)))
    np.testing.assert_allclose(fit.W @ fit.H, 5, rtol=1e-3)


def test_a_stored_zero_is_an_observation():
    rng = np.random.default_rng(0)
    rows, columns = (rng.random((60, 50)) < 0.08).nonzero()
    ratings = scipy.sparse.coo_array((rng.integers(0, 4, len(rows)), (rows, columns)), shape=(60, 50))
    dense = np.full((60, 50), np.nan)
    dense[rows, columns] = ratings.data
    a, b = (
        jnmf.factorize(X, 1, jnmf.frobenius(jnmf.weights.observed(X)), tol=0, max_steps=9)
        for X in (ratings, dense)
    )
    assert distance(a.W, b.W) < 1e-3
    assert a.loss == close(np.nansum((dense - np.matmul(*factors(a))) ** 2) / 2, rel=1e-4)


def temporary_bytes(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_sparse_kl_has_no_temporary_of_entries_by_rank():
    n, per_row, rank = 10_000, 1_000, 100
    columns = (np.arange(per_row) * 10 + np.arange(n)[:, None] % 10).ravel()
    parts = np.ones(n * per_row, np.float32), columns, np.arange(n + 1) * per_row
    X = jnmf.prepare(scipy.sparse.csr_array(parts, shape=(n, n)))

    def head(strength, X):
        return jnmf.factorize(X, rank, jnmf.kl() + jnmf.l1(strength, "W")).W.sum()

    entries_by_rank = n * per_row * rank * 4
    assert temporary_bytes(head, 0.1, X) < entries_by_rank / 10
    assert temporary_bytes(jax.grad(head), 0.1, X) < entries_by_rank / 5


def test_a_holdout_on_a_vast_matrix_needs_no_mask():
    X = scipy.sparse.random_array((50_000, 50_000), density=4e-7, rng=0)
    train, test = jnmf.weights.holdout(X, 0.1)
    fit = jnmf.factorize(X, 2, jnmf.frobenius(train), init="random", max_steps=10)
    W, H = factors(fit)
    rows, columns = np.asarray(test.rows, float), np.asarray(test.columns, float)
    hidden = (rows[:, X.row] * columns[:, X.col]).sum(axis=0)
    y = (W[X.row] * H.T[X.col]).sum(axis=1)
    squares = sum(np.trace((W.T * r) @ W @ (H * c) @ H.T) for r, c in zip(rows, columns, strict=True))
    expected = (squares + hidden @ (X.data**2 - 2 * X.data * y)) / 2 / (rows.sum(1) @ columns.sum(1))
    assert jnmf.weights.heldout_error(X, fit, test) == close(expected, rel=1e-3)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves((train, test))) < 2e7


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_a_feature_that_only_a_graph_sees_converges_to_its_neighbours(loss):
    weights = np.ones((30, 20))
    weights[:, 7] = 0
    penalties = jnmf.l2(0.1, on="W") + jnmf.l2(0.1, on="H")
    penalties += jnmf.graph(ring(20), 1.0, on="H")
    with pytest.warns(jnmf.UnobservedWarning, match="column 7"):
        fit = jnmf.factorize(noisy(), RANK, LOSSES[loss](weights) + penalties)
    H = np.asarray(fit.H)
    # Its gradient is 2.1 h₇ − h₆ − h₈.
    assert fit.converged and distance(H[:, 7], (H[:, 6] + H[:, 8]) / 2.1) < 0.02


def test_a_count_of_very_low_weight_is_never_predicted_as_zero():
    for rng in map(np.random.default_rng, range(3)):
        X = np.float32(rng.poisson(0.03, (60, 40)))
        fit = jnmf.factorize(X, 5, jnmf.kl(np.float32(10 ** rng.uniform(-5, 5, X.shape))))
        assert fit.converged and (np.float64(fit.W) @ np.float64(fit.H))[X > 0].min() > 0
