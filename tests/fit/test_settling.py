"""A default fit ends at a settled answer, from a start that leads to a good one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import kl_div

import jnmf
from tests.helpers import (
    ENTRY,
    LOSSES,
    close,
    degrees,
    distance,
    factors,
    mixtures,
    noisy,
    planted,
    start,
    stored,
)

F = jnmf.frobenius()
X, SOURCES = mixtures()
WEAK = jnmf.pe_nmf(0.002, 0.0)


def squares(X, fit):
    return ((X - np.matmul(*factors(fit))) ** 2).sum() / 2


ENTRY_POINTS = {
    "factorize": lambda: jnmf.factorize(X, 3, WEAK).H,
    "jit and vmap": lambda: jax.jit(jax.vmap(lambda a: jnmf.factorize(X, 3, jnmf.pe_nmf(a, 0.0)).H))(
        jnp.array([0.002, 1.0])
    )[0],
    "continued": lambda: jnmf.factorize(X, 3, WEAK, init=jnmf.factorize(X, 3, jnmf.pe_nmf(0.0, 0.0))).H,
    "sweep": lambda: jnmf.sweep(X, 3, WEAK, restarts=2).best.H,
    "progress": lambda: jnmf.Model.from_data(X, 3, WEAK, progress=True).fit.H,
    "stream": lambda: jnmf.factorize_stream(X, 3, WEAK, block_rows=75).H,
}


@pytest.mark.parametrize("call", ENTRY_POINTS)
def test_a_weak_penalty_is_followed_off_its_plateau(call):
    assert degrees(ENTRY_POINTS[call](), SOURCES).max() < 1


def test_a_simplex_fit_gains_nothing_from_going_on():
    rng = np.random.default_rng(3)
    data = rng.dirichlet([0.4] * 3, 300) @ (0.5 + rng.random((3, 40))) * rng.uniform(0.7, 1.3, (300, 1))
    data, objective = np.abs(rng.normal(data, 0.01)), F + jnmf.simplex("W")
    fit = jnmf.factorize(data, 3, objective)
    further = jnmf.factorize(data, 3, objective, init=fit, tol=0, max_steps=3000)
    assert fit.converged and squares(data, fit) < 1.002 * squares(data, further)


@pytest.mark.parametrize("alpha", [0.0005, 0.002, 0.01])
def test_the_last_half_of_the_steps_gains_under_a_thousandth_of_the_loss(alpha):
    fit = jnmf.factorize(X, 3, jnmf.pe_nmf(alpha, 0.0))
    steps, values = fit.history
    assert fit.converged and values[steps <= fit.steps // 2][-1] - fit.value < 1e-3 * squares(X, fit)


def test_a_settled_fit_that_is_continued_takes_no_step():
    fit = jnmf.factorize(X, 3, WEAK)
    assert jnmf.factorize(X, 3, WEAK, init=fit).steps == fit.steps


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("heavy", ["column", "row", "three columns"])
def test_a_dominant_line_does_not_hide_the_others(heavy, storage):
    W, H = planted((120, 50), 4, seed=5)
    scaled_W, scaled_H = W.copy(), H.copy()
    if heavy == "row":
        scaled_W[9] *= 3e3
    elif heavy == "column":
        scaled_H[:, 7] *= 2e3
    else:
        scaled_H[:, 6:9] *= 500
    fit = jnmf.factorize(stored(np.float32(scaled_W @ scaled_H), storage), 4)
    assert fit.converged
    assert distance(np.matmul(*factors(fit))[10:, 10:], (W @ H)[10:, 10:]) < 2e-3
    assert degrees(np.asarray(fit.H)[:, 10:], H[:, 10:]).max() < 1


@pytest.mark.parametrize("init", ["auto", "random"])
def test_a_heavy_sample_does_not_take_every_component(init):
    def losses(X):
        return jnmf.factorize(X, 4, jnmf.kl(), init=init).loss

    data, truths = [], []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        H, W = rng.dirichlet(np.full(70, 0.15), 4), 500 * rng.dirichlet([0.5] * 4, 45)
        W[:, 3], W[7] = 0, [0, 0, 0, 1e6]
        data.append(rng.poisson(W @ H).astype(np.float32))
        truths.append(kl_div(data[-1], W @ H).sum())
    assert all(losses(X) < truth for X, truth in zip(data, truths, strict=True))
    assert (jax.vmap(losses)(np.stack(data)) < np.array(truths)).all()


RARE = [333, 1234]


def with_rare_rows(amount):
    """Four common components, of which one is weak, and a fifth that only two rows have."""
    rng = np.random.default_rng(1)
    H = rng.gamma(0.4, 1, (5, 50)) * (np.arange(50) % 5 == np.arange(5)[:, None])
    W = rng.gamma(1, 1, (2000, 5)) * [1, 1, 1, 0.5, 0]
    W[RARE] = [0, 0, 0, 0, amount]
    return np.float32(rng.poisson(20 * W @ H))


def test_heavy_samples_that_deserve_a_component_keep_it():
    data = with_rare_rows(25)
    # The squared loss of every subspace of four dimensions is at least that of the SVD's.
    least = (np.linalg.svd(data, compute_uv=False)[4:] ** 2).sum() / 2
    assert squares(data, jnmf.factorize(data, 4)) < 1.02 * least


def roots(W):
    return jnp.sqrt(W).sum()


def test_a_non_convex_penalty_ends_no_higher_than_the_truth():
    rng = np.random.default_rng(1)
    W, H = rng.dirichlet([0.5] * 3, 200), 0.3 + rng.random((3, 40))
    data = np.abs(rng.normal(W @ H, 0.01))
    fit = jnmf.factorize(data, 3, F + jnmf.simplex("W") + jnmf.penalty(roots, 0.02, "W"))
    assert fit.value < ((data - W @ H) ** 2).sum() / 2 + 0.02 * np.sqrt(W).sum()


def test_random_starts_survive_a_negative_mean():
    W, H = planted((60, 40), 3)
    data = W @ H - 2 * (W @ H).mean()
    default = jnmf.factorize(data, 3, allow_negative=True)
    agreed = jnmf.consensus(data, 3, restarts=6, allow_negative=True)
    assert len(agreed.runs) == 6 and np.mean([run.dead for run in agreed.runs]) < 0.2
    assert squares(data, agreed.fit) < 1.01 * squares(data, default) < (data**2).sum() / 2


@pytest.mark.parametrize(("loss", "amount"), [("frobenius", 25), ("kl", 900)])
def test_a_stream_finds_rare_rows_that_its_sample_missed(loss, amount):
    data = with_rare_rows(amount)
    fit = jnmf.factorize_stream(data, 4, LOSSES[loss](), block_rows=200)
    assert fit.converged and distance(fit.W[RARE] @ fit.H, data[RARE]) < 0.1


def test_a_stream_with_rare_rows_ends_where_factorize_does():
    rng = np.random.default_rng(1)
    W = rng.gamma(1, 1, (2000, 5)) * (rng.random((2000, 5)) < 0.5) * [1, 1, 1, 1, 0]
    H = rng.gamma(0.4, 1, (5, 50)) * (rng.random((5, 50)) < 0.3)
    W[RARE] = [0, 0, 0, 0, 400]
    data = np.float32(rng.poisson(20 * W @ (H / np.linalg.norm(H, axis=1, keepdims=True))))
    streamed = jnmf.factorize_stream(data, 4, jnmf.kl(), block_rows=200)
    best = jnmf.sweep(data, 4, jnmf.kl(), restarts=4).best
    assert streamed.converged and streamed.loss < 1.02 * best.loss


def volume(strength, ridge=0.1):
    return jnmf.penalty(lambda H: jnp.linalg.slogdet(H @ H.T + ridge * jnp.eye(len(H)))[1], strength, "H")


@pytest.mark.parametrize(
    "zero", [jnmf.l1, jnmf.l2, lambda s, on: jnmf.penalty(lambda W: jnp.log(W).sum(), s, on)]
)
def test_a_term_of_strength_zero_changes_nothing(zero):
    def components(strength):
        return jnmf.factorize(X, 3, F + volume(0.02) + zero(strength, "W")).H

    alone = jnmf.factorize(X, 3, F + volume(0.02)).H
    assert distance(alone, jnmf.factorize(X, 3).H) > 0.1  # the other term does matter
    assert distance(components(0.0), alone) < 5e-3 and distance(jax.jit(components)(0.0), alone) < 5e-3


def test_a_grid_that_includes_zero_keeps_its_baseline():
    def make(on_W, on_H):
        return jnmf.kl() + jnmf.l2(on_W, "W") + jnmf.l2(on_H, "H")

    result = jnmf.sweep(noisy(), 3, make, {"on_W": [0.0, 0.1], "on_H": [0.0, 0.1]})
    solos = [jnmf.kl(), jnmf.kl(), jnmf.kl() + jnmf.l2(0.1, "W"), make(0.1, 0.1)]
    traced = jax.vmap(lambda a, b: jnmf.factorize(noisy(), 3, make(a, b)))(
        *np.array([[0, 0, 0.1, 0.1], [0, 0.1] * 2])
    )
    for i, objective in enumerate(solos):
        solo = jnmf.factorize(noisy(), 3, objective)
        assert distance(result.fits[i].H, solo.H) < 0.01 and distance(traced.H[i], solo.H) < 0.01


def test_a_component_with_no_strength_on_one_factor_keeps_unit_length():
    fit = jnmf.factorize(noisy(), 3, F + jnmf.l2(np.array([0, 0.1, 0.1]), "W") + jnmf.l1(0.1, "H"))
    lengths = np.linalg.norm(fit.H, axis=1)
    assert fit.converged and lengths[0] == close(1, rel=1e-5) and lengths[1:].min() > 1.1


def test_float32_gradients_are_right_where_a_weak_penalty_picks_the_solution(x64):
    rng = np.random.default_rng(0)
    spectra = 0.3 + np.exp(-(((np.linspace(0, 1, 200) - np.array([[0.2], [0.5], [0.8]])) / 0.5) ** 2))
    data = np.abs(rng.normal(rng.dirichlet([0.4] * 3, 800) @ spectra, 0.01)).astype(np.float32)
    solved = jnmf.factorize(data.astype(float), 3, F + volume(0.5, 0.01), tol=1e-8, max_steps=50_000)

    def overlap(strength, data, **options):
        H = jnmf.factorize(data, 3, F + volume(strength, 0.01), init=(solved.W, solved.H), **options).H
        return (H @ H.T).sum()

    up, down = (overlap(s, data.astype(float), tol=1e-10, max_steps=50_000) for s in (0.505, 0.495))
    slope = jax.jit(jax.grad(overlap))
    for strength in np.linspace(0.499, 0.501, 12):
        assert slope(strength, data) == close((up - down) / 0.01, rel=0.05)


def test_float32_gradients_of_the_angle_to_samsons_spectra(x64, real):
    scene = real("samson")
    data, truth = scene["X"][::4] / 1402, scene["true_components"]
    truth = truth / np.linalg.norm(truth, axis=1, keepdims=True)
    solved = jnmf.factorize(data.astype(float), 3, F + volume(1.0), tol=1e-7)

    def angle(strength, data, **options):
        H = jnmf.factorize(data, 3, F + volume(strength), init=(solved.W, solved.H), **options).H
        return jnp.arccos((H @ truth.T).max(axis=0)).mean()

    up, down = (angle(s, data.astype(float), tol=1e-9) for s in (1.001, 0.999))
    slope = jax.jit(jax.grad(angle))
    for strength in np.linspace(0.999, 1.001, 12):
        assert slope(strength, data) == close((up - down) / 0.002, rel=0.05)


@pytest.mark.parametrize(("loss", "known"), [("frobenius", 0), ("kl", 0), ("frobenius", 1)])
def test_weak_penalties_on_both_factors_find_their_balance_in_few_steps(loss, known):
    """At a minimum, rescaling a free component changes the two penalties by opposite amounts."""
    X, (W, H) = noisy(), start()
    objective = LOSSES[loss]() + jnmf.l1(1e-4, "W") + jnmf.l2(1e-2, "H")
    fit = jnmf.factorize(
        X, 3, objective, init=(W, H), fixed=H[:known] if known else None, tol=0, max_steps=40
    )
    by_W, by_H = 1e-4 * fit.W.sum(axis=0), 1e-2 * (fit.H**2).sum(axis=1)
    np.testing.assert_allclose(by_W[known:], by_H[known:], rtol=0.01)
    np.testing.assert_allclose(fit.H[:known], H[:known], rtol=1e-6)


@pytest.mark.parametrize("seed", [0, 4])
def test_under_a_divergence_an_outlier_does_not_hide_a_rise_in_the_loss(seed):
    rng = np.random.default_rng(seed)
    X = rng.poisson(3 * rng.gamma(0.5, 1, (60, 5)) @ rng.gamma(0.5, 1, (5, 40))).astype(np.float32)
    without = jnmf.factorize(X, 4, jnmf.beta_divergence(3))
    X[3, 4] = 1e6  # which one more component can take
    Y = np.matmul(*factors(jnmf.factorize(X, 5, jnmf.beta_divergence(3))))
    assert ENTRY["beta"](X.astype(float), Y, 3)[X < 1e6].sum() < 1.5 * without.loss  # local minima differ
    assert Y[3, 4] == close(1e6, rel=2e-6)
