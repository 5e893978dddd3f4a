"""Fits under constraints and penalties that are not smooth."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import lsq_linear, minimize, nnls

import jnmf

from ..helpers import ENTRY, degrees, distance, factors, stored

SAMPLES, FEATURES, RANK = 30, 24, 3
F, KL = jnmf.frobenius(), jnmf.kl()


def elution(seed=0, noise=0.05):
    """Peaks that overlap in time, with spectra that overlap too."""
    rng = np.random.default_rng(seed)
    W = np.exp(-(((np.linspace(0, 1, SAMPLES)[:, None] - [0.3, 0.5, 0.7]) / 0.17) ** 2)) * [1, 0.6, 0.8]
    H = np.exp(-(((np.linspace(0, 1, FEATURES) - np.array([[0.2], [0.8], [0.5]])) / 0.2) ** 2))
    return (W @ H * rng.gamma(noise**-2, noise**2, (SAMPLES, FEATURES))).astype(np.float32), W, H


X = elution()[0]


def has_one_peak(lines):
    slopes = np.diff(lines)
    return not (np.maximum.accumulate(slopes < 0, axis=1) & (slopes > 0)).any()


def symmetric(H):
    return (H + H[:, ::-1]) / 2


def within_unit_length(H):
    return H / jnp.sqrt(jnp.maximum((H * H).sum(axis=1, keepdims=True), 1))


def soft_threshold(W, t):
    return jnp.maximum(W - t, 0)


def jumps(lines):
    return np.count_nonzero(np.diff(lines)) / lines.size


# Each term, and what must then be true of W and H.
TERMS = {
    "bounds": (
        jnmf.bounds(0.01, 0.7, "W") + jnmf.bounds(0, 0.9, "H"),
        lambda W, H: (
            W.min() >= np.float32(0.01) and W.max() == np.float32(0.7) and H.max() == np.float32(0.9)
        ),
    ),
    "monotone": (jnmf.monotone("W", increasing=False), lambda W, H: (np.diff(W.T) <= 0).all()),
    "unimodal": (jnmf.unimodal("W") + jnmf.unimodal("H"), lambda W, H: has_one_peak(W.T) and has_one_peak(H)),
    "top_k": (jnmf.top_k(2), lambda W, H: np.count_nonzero(W, axis=1).max() == 2),
    "line": (jnmf.total_variation(3.0, "H"), lambda W, H: jumps(H) < 0.7),
    "groups": (jnmf.group_lasso(1.0, "H"), lambda W, H: np.allclose(np.linalg.norm(H, axis=1), 1)),
    "own": (jnmf.constraint(symmetric), lambda W, H: np.allclose(H, H[:, ::-1], atol=1e-6)),
}
# What the penalties among them add to the loss. A constraint adds nothing.
PENALTIES = {
    "line": lambda H: 3 * np.abs(np.diff(H)).sum(),
    "groups": lambda H: np.linalg.norm(H, axis=0).sum(),
}


@pytest.mark.parametrize("loss", [F, KL], ids=["frobenius", "kl"])
@pytest.mark.parametrize("name", TERMS)
def test_default_fits_converge_within_their_constraints(name, loss):
    term, holds = TERMS[name]
    fit = jnmf.factorize(X, RANK, loss + term)
    assert fit.converged and holds(*factors(fit))
    further = jnmf.factorize(X, RANK, loss + term, init=fit, tol=0, max_steps=2000)
    assert holds(*factors(further)) and fit.value <= 1.01 * further.value
    np.testing.assert_allclose(fit.value, (loss + term)(X, fit.W, fit.H), rtol=1e-4)
    W, H = factors(fit)
    misfit = ENTRY["kl" if loss is KL else "frobenius"](X, W @ H).sum()
    np.testing.assert_allclose(
        fit.value, misfit + (PENALTIES[name](H) if name in PENALTIES else 0), rtol=1e-4
    )


def test_a_fit_that_is_cut_short_is_allowed_too_and_goes_on_exactly():
    objective = F + TERMS["unimodal"][0]
    fit = jnmf.factorize(X, RANK, objective, tol=0, max_steps=0)
    for _ in range(4):
        assert has_one_peak(fit.W.T) and has_one_peak(fit.H)
        fit = jnmf.factorize(X, RANK, objective, init=fit, tol=0, max_steps=7)
    np.testing.assert_array_equal(fit.H, jnmf.factorize(X, RANK, objective, tol=0, max_steps=28).H)


def test_tighter_bounds_hold_in_a_fit_that_goes_on():
    wide, narrow = (F + jnmf.bounds(0.01, high, "W") + jnmf.bounds(0, 0.9, "H") for high in (0.7, 0.2))
    fit = jnmf.factorize(X, RANK, narrow, init=jnmf.factorize(X, RANK, wide), tol=0, max_steps=0)
    assert fit.W.max() == np.float32(0.2)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_bounds_far_from_the_start_lose_no_component(unit):
    fit = jnmf.factorize(
        X * np.float32(unit), RANK, F + jnmf.bounds(0.0, 1.0, "W") + jnmf.bounds(0.0, None, "H")
    )
    assert fit.converged and fit.loss / unit**2 < 1.02 * jnmf.factorize(X, RANK).loss


@pytest.mark.parametrize("loss", [F, KL], ids=["frobenius", "kl"])
def test_own_functions_end_where_the_built_in_terms_do(loss):
    expected = jnmf.factorize(X, RANK, loss + jnmf.l1(0.05, "W")).value
    for term in (
        jnmf.prox(jnp.sum, soft_threshold, 0.05, "W"),
        jnmf.l1(0.05, "W") + jnmf.constraint(within_unit_length),
    ):
        fit = jnmf.factorize(X, RANK, loss + term)
        assert fit.converged and fit.value == pytest.approx(float(expected), rel=3e-3)


def test_a_penalty_cannot_escape_past_a_constraint_that_sets_no_scale():
    fit = jnmf.factorize(X, RANK, F + jnmf.constraint(symmetric) + jnmf.l1(0.05, "W"))
    assert fit.converged and np.allclose(np.linalg.norm(fit.H[~fit.dead], axis=1), 1)


def test_a_projection_that_zeroes_entries_does_not_stall_a_fit_to_counts():
    rng = np.random.default_rng(0)
    counts = np.float32(
        rng.poisson(200 * rng.dirichlet([0.2] * RANK, SAMPLES) @ rng.dirichlet([0.3] * FEATURES, RANK))
    )
    kept = (rng.random((RANK, FEATURES)) > 0.3) | (np.arange(RANK)[:, None] == 0)
    fit = jnmf.factorize(counts, RANK, KL + jnmf.constraint(lambda H: H * kept))
    exact = jnmf.factorize(counts, RANK, KL, init=(fit.W, fit.H), fixed=np.where(kept, np.nan, 0))
    assert fit.converged and not fit.H[~kept].any() and fit.value < 1.01 * exact.value


def test_a_constraint_between_components_is_not_broken_by_rescaling_them():
    def ordered(W):
        excess = jnp.maximum(W[:, 0] - W[:, 1], 0) / 2
        return W.at[:, 0].add(-excess).at[:, 1].add(excess)

    fit = jnmf.factorize(X, RANK, F + jnmf.constraint(ordered, "W"))
    assert fit.converged and (fit.W[:, 0] <= fit.W[:, 1] * (1 + 1e-6)).all()


def test_one_peak_picks_the_true_components():
    _, W, H = elution()
    fit = jnmf.factorize(X, RANK, F + TERMS["unimodal"][0])
    assert max(degrees(fit.H, H).max(), degrees(fit.W.T, W.T).max()) < 6


def test_group_lasso_switches_off_the_components_that_no_sample_needs():
    H = np.vstack([elution()[2], np.random.default_rng(0).random((3, FEATURES)) ** 4])
    assert jnmf.transform(X, H).any(axis=0).all()
    W = jnmf.transform(X, H, F + jnmf.group_lasso(0.2, "W"))
    assert W.any(axis=0).tolist() == [True] * 3 + [False] * 3


def test_total_variation_over_an_image_finds_its_regions():
    rng, maps = np.random.default_rng(0), np.zeros((2, 6, 5))
    maps[0, :3], maps[1, 3:] = 1, 1
    H = elution()[2][:2]
    noisy = np.float32(maps.reshape(2, -1).T @ H + rng.normal(0, 0.2, X.shape))
    plain, flat = (
        jnmf.factorize(noisy, 2, F + jnmf.total_variation(strength, "W", (6, 5)), allow_negative=True)
        for strength in (0.0, 0.15)
    )
    assert plain.converged and flat.converged
    assert degrees(flat.W.T, maps.reshape(2, -1)).max() < degrees(plain.W.T, maps.reshape(2, -1)).max() / 2


def test_transform_under_bounds_is_bounded_least_squares(x64):
    data, H = X.astype(float), elution()[2]
    expected = [lsq_linear(H.T, x, (0.05, 0.6), "bvls").x for x in data]
    np.testing.assert_allclose(jnmf.transform(data, H, F + jnmf.bounds(0.05, 0.6, "W")), expected, atol=1e-4)


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_transform_under_monotone_is_the_constrained_optimum(x64, loss):
    data, H = X[::3].astype(float), elution()[2]
    rising = np.tri(len(data))  # W is the running sum of non-negative steps

    def value(steps):
        return ENTRY[loss](data, rising @ steps.reshape(-1, RANK) @ H + 1e-300).sum()

    best = minimize(
        value, np.full(len(data) * RANK, 0.05), bounds=[(1e-12, None)] * len(data) * RANK, tol=1e-14
    )
    objective = getattr(jnmf, loss)() + jnmf.monotone("W")
    W = jnmf.transform(data, H, objective)
    assert (np.diff(W, axis=0) >= 0).all() and objective(data, W, H) <= best.fun * (1 + 1e-4)


def test_transform_under_top_k_is_near_the_best_subsets():
    rng = np.random.default_rng(0)
    H = rng.gamma(0.5, 1, (8, FEATURES)).astype(np.float32)
    W = rng.uniform(0.3, 1, (SAMPLES, 8)) * (rng.random((SAMPLES, 8)).argsort(axis=1) < 2)
    data = np.float32(np.abs(W @ H + rng.normal(0, 0.2, X.shape)))
    best = [min(nnls(H[list(two)].T, x)[1] for two in itertools.combinations(range(8), 2)) for x in data]
    found = np.asarray(jnmf.transform(data, H, F + jnmf.top_k(2)))
    assert np.count_nonzero(found, axis=1).max() == 2
    assert np.mean(np.linalg.norm(data - found @ H, axis=1) < np.multiply(best, 1.001)) >= 0.9


def test_fixed_entries_and_a_constraint_both_hold():
    known = np.full((RANK, FEATURES), np.nan, np.float32)
    known[0], known[1, :5], known[2, 11] = elution()[2][0], 0, 0.8
    fit = jnmf.factorize(X, RANK, F + jnmf.unimodal(), fixed=known)
    assert (
        fit.converged and has_one_peak(np.round(fit.H, 6)) and fit.loss < 1.3 * jnmf.factorize(X, RANK).loss
    )
    np.testing.assert_array_equal(fit.H[~np.isnan(known)], known[~np.isnan(known)])


class Jacobi(jnmf.Solver):
    def update(self, subproblem, F, memory):
        metric = len(F) * subproblem.curvature(F)
        return subproblem.project(F - subproblem.gradient(F) / metric, metric), memory


@pytest.mark.parametrize("solver", [jnmf.Newton(), jnmf.ProjectedGradient(), jnmf.ALS(), Jacobi()], ids=type)
def test_other_solvers_end_where_the_default_does(solver):
    objective = F + jnmf.total_variation(0.05, "W") + jnmf.constraint(within_unit_length)
    fit = jnmf.factorize(X, RANK, objective, solver=solver)
    assert fit.converged and fit.value == pytest.approx(
        float(jnmf.factorize(X, RANK, objective).value), rel=5e-3
    )


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_missing_cells_and_a_simplex_go_with_constraints(storage):
    weights = np.float32(np.random.default_rng(0).random(X.shape) > 0.2)
    objective = jnmf.frobenius(stored(weights, storage)) + jnmf.unimodal() + jnmf.bounds(0, 1.5, "H")
    fit = jnmf.factorize(
        stored(X, storage), RANK, objective + jnmf.simplex("W") if storage == "dense" else objective
    )
    assert fit.converged and has_one_peak(fit.H) and fit.H.max() <= 1.5
    assert np.allclose(fit.W.sum(axis=1), 1) if storage == "dense" else distance(fit.W @ fit.H, X) < 0.1


def test_strengths_and_bounds_can_be_mapped_and_swept():
    def objective(strength, high):
        return F + jnmf.total_variation(strength, "W") + jnmf.constraint(lambda H: jnp.clip(H, 0, high))

    strengths, highs = np.float32([0.02, 0.2]), np.float32([0.5, 0.5])
    mapped = jax.jit(jax.vmap(lambda *point: jnmf.factorize(X, RANK, objective(*point))))(strengths, highs)
    swept = jnmf.sweep(X, RANK, objective, {"strength": strengths, "high": [0.5]})
    assert mapped.converged.all() and mapped.H.max() == 0.5 and mapped.value[0] < mapped.value[1] / 2
    np.testing.assert_allclose([fit.value for fit in swept.fits], mapped.value, rtol=5e-3)
    wrong = jax.jit(lambda high: jnmf.factorize(X, RANK, F + jnmf.bounds(0.5, high), max_steps=1).status)
    assert wrong(0.1) == jnmf.Status.INVALID_INPUT


def test_a_number_times_an_objective_scales_its_penalties_and_keeps_its_constraints():
    W, H = elution()[1:]
    both = jnmf.total_variation(2.0) + jnmf.unimodal()
    assert (0.5 * both)(X, W, H) == pytest.approx(np.abs(np.diff(H)).sum(), rel=1e-5)
    assert [term.name for term in (0.5 * both).terms] == ["TotalVariation", "Unimodal"]


def test_a_layer_keeps_its_components_allowed():
    layer = jnmf.nn.NMFLayer(FEATURES, RANK, F + jnmf.unimodal() + jnmf.top_k(1), key=0)
    assert has_one_peak(layer.H) and np.allclose(np.linalg.norm(layer.H, axis=1), 1)
    W, shadows = np.asarray(jax.vmap(layer)(X)), X @ np.asarray(layer.H).T
    assert (np.count_nonzero(W, axis=1) == 1).all()
    # The best single component of unit length is the one on which a sample projects farthest.
    np.testing.assert_allclose(W, shadows * (shadows == shadows.max(axis=1, keepdims=True)), rtol=1e-4)


def fit_with(term, **options):
    return lambda: jnmf.factorize(X, RANK, F + term(), **options)


REFUSED = {
    "0 ≤ low ≤ high": lambda: jnmf.bounds(1, 0.5),
    "must broadcast to one factor": lambda: jnmf.bounds(np.zeros(3), np.ones(4)),
    "does not broadcast to W": fit_with(lambda: jnmf.bounds(0, np.ones(4), "W")),
    "no value in common": fit_with(lambda: jnmf.bounds(0, 1) + jnmf.bounds(2, 3)),
    "k=4 entries in each row of W: the rank is 3": fit_with(lambda: jnmf.top_k(4)),
    "k must be an integer": lambda: jnmf.top_k(0),
    'on must be "W"': lambda: jnmf.unimodal("rows"),
    "holds 20 entries, but there are 24 features": fit_with(lambda: jnmf.total_variation(1, shape=(4, 5))),
    "no projection on non-negative factors": fit_with(
        lambda: jnmf.constraint(lambda W: W - (W.sum(axis=1, keepdims=True) - 1) / RANK, "W")
    ),
    "Give all of H an upper bound": fit_with(
        lambda: jnmf.bounds(0, np.where(np.eye(RANK, FEATURES), 0, np.inf)) + jnmf.l1(1, "W")
    ),
    "shape that it is given": fit_with(lambda: jnmf.constraint(lambda H: H.T)),
    "Monotone and TopK cannot hold together on H": fit_with(lambda: jnmf.monotone() + jnmf.top_k(2, "H")),
    "TopK and Simplex cannot": fit_with(lambda: jnmf.top_k(2) + jnmf.simplex("W")),
    "GroupLasso and Bounds cannot": fit_with(lambda: jnmf.group_lasso(1) + jnmf.bounds(0, 1, "W")),
    "Bounds on H sets the scale": fit_with(lambda: jnmf.bounds(0, 1), normalize="H"),
    "L1 on W would do nothing": fit_with(lambda: jnmf.bounds(0, 1, "W") + jnmf.l1(1, "W")),
    "MultiplicativeUpdates cannot .* Unimodal. Use HALS": fit_with(
        jnmf.unimodal, solver=jnmf.MultiplicativeUpdates()
    ),
    "Optax optimiser cannot take Monotone": fit_with(
        jnmf.monotone, solver=jnmf.ProjectedGradient(optax.adam(0.1))
    ),
    "fixed entries of H break Unimodal": fit_with(jnmf.unimodal, fixed=np.arange(FEATURES)[None] % 2),
    "ties fixed entries of H to free ones": fit_with(
        lambda: jnmf.prox(jnp.sum, lambda H, t: H - H.mean(axis=0, keepdims=True)),
        fixed=np.ones((1, FEATURES)),
    ),
    "blocks of rows cannot take Unimodal": lambda: jnmf.factorize_stream(X, RANK, F + jnmf.unimodal()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
