"""Solver x loss x penalty x storage. Every pair of those meets in some case."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import pseudo_huber

import jnmf
from examples.extensions import AdaptiveGradient, PseudoHuber, Roughness
from jnmf.data import descent
from tests import helpers
from tests.helpers import (
    RANK,
    SHAPE,
    close,
    distance,
    factors,
    laplacian,
    noisy,
    ring,
    start,
    stored,
    violation,
)


class PlainGradient(AdaptiveGradient):
    accelerate: bool = False


SOLVERS = {
    "hals": jnmf.HALS,
    "newton": jnmf.Newton,
    "mu": jnmf.MultiplicativeUpdates,
    "als": jnmf.ALS,
    "gradient": jnmf.ProjectedGradient,
    "own": lambda accelerate=True: AdaptiveGradient() if accelerate else PlainGradient(),
}
LOSSES = helpers.LOSSES | {"own": lambda weights=None, **more: PseudoHuber(0.3, weights=weights, **more)}
ENTRY = helpers.ENTRY | {"own": lambda x, y: pseudo_huber(0.3, x - y)}
SLOPE = helpers.SLOPE | {"own": lambda x, y: (y - x) / np.hypot(1, (y - x) / 0.3)}
DIFFERENCES = np.diff(np.eye(20))
OMEGA = np.random.default_rng(0).integers(0, 5, SHAPE) / 2
LW, LH = laplacian(ring(30)), laplacian(ring(20))


def sparsity(W):
    return np.broadcast_to(2 * (1 - 0.3 / W.mean(axis=0)) / len(W), W.shape)


# Each with its gradients by W and by H, and what holds the scale.
PENALTIES = {
    "none": (lambda: 0, lambda W, H: (0, 0), "unit"),
    "l1": (lambda: jnmf.l1(0.05, "W"), lambda W, H: (0.05, 0), "unit"),
    "l1 on H": (lambda: jnmf.l1(0.2, "H"), lambda W, H: (0, 0.2), "unit"),
    "elastic": (lambda: jnmf.l2(0.1, "W") + jnmf.l1(0.1, "H"), lambda W, H: (0.1 * W, 0.1), None),
    "overlap": (lambda: jnmf.overlap(0.5, "H"), lambda W, H: (0, 0.5 * (H.sum(0) - H)), "unit"),
    "sparsity": (lambda: jnmf.kl_sparsity(2, "W", target=0.3), lambda W, H: (sparsity(W), 0), "unit"),
    "graphs": (
        lambda: jnmf.graph(ring(30), 0.05, "W") + jnmf.graph(ring(20), 0.5, "H"),
        lambda W, H: (0.05 * LW @ W, 0.5 * H @ LH),
        "unit",
    ),
    "custom": (
        lambda: jnmf.penalty(lambda W: jnp.log1p(W).sum(), 0.1, "W"),
        lambda W, H: (0.1 / (1 + W), 0),
        "unit",
    ),
    "own": (
        lambda: Roughness(strength=0.5, on="H"),
        lambda W, H: (0, 0.5 * H @ DIFFERENCES @ DIFFERENCES.T),
        "unit",
    ),
    "simplex H": (lambda: jnmf.simplex("H") + jnmf.l2(0.003, "W"), lambda W, H: (0.003 * W, 0), "H"),
    "simplex W": (lambda: jnmf.simplex("W") + jnmf.l2(0.05, "H"), lambda W, H: (0, 0.05 * H), "W"),
    "simplex both": (lambda: jnmf.simplex("W") + jnmf.simplex("H"), lambda W, H: (0, 0), "WH"),
}


def takes(solver, loss, penalty):
    if penalty in ("simplex W", "simplex both") and solver in ("hals", "newton", "mu"):
        return False
    return {"gradient": True, "newton": True, "own": True, "mu": loss not in ("custom", "own")}.get(
        solver, loss == "frobenius"
    )


def covering():
    """A greedy choice of cases, in which every two options that can work together do."""
    cases = [
        case
        for case in itertools.product(SOLVERS, LOSSES, PENALTIES, ["dense", "sparse"], ["plain", "weighted"])
        if takes(*case[:3])
    ]
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    left = set().union(*pairs.values())
    while left:
        best = max(cases, key=lambda case: len(pairs[case] & left))
        left -= pairs[best]
        yield best


@pytest.mark.parametrize(("solver", "loss", "penalty", "storage", "weighting"), list(covering()))
def test_fits_end_at_a_kuhn_tucker_point(x64, solver, loss, penalty, storage, weighting):
    build, slopes, scale = PENALTIES[penalty]
    X = noisy(dtype=float) + 0.2 * (loss == "itakura_saito")
    X = X / X.sum(axis=1, keepdims=True) if scale == "WH" else X
    omega = OMEGA if weighting == "weighted" else np.ones(SHAPE)
    weights = stored(omega, storage) if weighting == "weighted" else None
    objective = build() + LOSSES[loss](weights, missing="ignore")
    fit = jnmf.factorize(stored(X, storage), RANK, objective, solver=SOLVERS[solver](), tol=1e-4)
    W, H = factors(fit)

    assert fit.converged and fit.kkt <= 1e-4
    assert W.min() >= 0 and H.min() >= 0 and not fit.dead.any()
    assert fit.value <= fit.history.values[0]
    assert fit.loss == close(omega[omega > 0] @ ENTRY[loss](X, W @ H)[omega > 0], rel=1e-6)
    R = omega * SLOPE[loss](X, np.maximum(W @ H, 1e-30))
    by_W, by_H = (a + b for a, b in zip((R @ H.T, W.T @ R), slopes(W, H), strict=True))
    # Each constraint pushes back along its normal, by its Lagrange multiplier.
    if scale == "unit":
        np.testing.assert_allclose(np.linalg.norm(H, axis=1), 1)
        by_H = by_H - (by_H * H).sum(axis=1, keepdims=True) * H
    if scale in ("H", "WH"):
        np.testing.assert_allclose(H.sum(axis=1), 1)
        by_H = by_H - (by_H * H).sum(axis=1, keepdims=True)
    if scale in ("W", "WH"):
        np.testing.assert_allclose(W.sum(axis=1), 1)
        by_W = by_W - (by_W * W).sum(axis=1, keepdims=True)
    assert violation(W, by_W) < 5e-3 * np.abs(np.abs(R) @ H.T).max()
    assert violation(H, by_H) < 5e-3 * np.abs(W.T @ np.abs(R)).max()


@pytest.mark.parametrize(
    ("solver", "loss", "penalty"), [c for c in itertools.product(SOLVERS, LOSSES, PENALTIES) if not takes(*c)]
)
def test_a_pair_that_cannot_work_is_refused_and_names_one_that_can(solver, loss, penalty):
    objective = PENALTIES[penalty][0]() + LOSSES[loss]()
    with pytest.raises(ValueError, match=rf"^{SOLVERS[solver].__name__} cannot.*Use .*ProjectedGradient"):
        jnmf.factorize(noisy(), RANK, objective, solver=SOLVERS[solver]())


@pytest.mark.parametrize(
    ("solver", "loss", "penalty", "weights"),
    [
        ("hals", "frobenius", "none", None),
        ("hals", "frobenius", "graphs", OMEGA),
        ("als", "frobenius", "overlap", None),
        ("newton", "kl", "none", None),
        ("newton", "itakura_saito", "overlap", OMEGA),
        ("newton", "own", "custom", None),
        ("mu", "frobenius", "l1 on H", None),
        ("mu", "kl", "l1", None),
        ("mu", "kl", "elastic", OMEGA),
        ("mu", "huber", "custom", None),
        ("mu", "beta", "graphs", None),
        ("gradient", "kl", "simplex both", None),
        ("gradient", "custom", "sparsity", None),
        ("own", "own", "own", OMEGA),
    ],
)
def test_unaccelerated_solvers_never_raise_the_objective(x64, solver, loss, penalty, weights):
    X, objective = noisy(dtype=float), PENALTIES[penalty][0]() + LOSSES[loss](weights)
    fit, values = start(), []
    for _ in range(40):
        fit = jnmf.factorize(
            X, RANK, objective, solver=SOLVERS[solver](accelerate=False), init=fit, tol=0, max_steps=1
        )
        W, H = fit.state.walk.pair  # the latest iterate, and not the best one that a fit returns
        values.append(float(objective(X, W.T, H)))
    assert np.all(np.diff(values) <= 1e-12 * values[0])
    assert values[-1] < 0.9 * values[0]


@pytest.mark.parametrize("solver", SOLVERS)
def test_accelerated_solvers_never_return_worse_than_their_start(solver):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.lognormal(0, 2, SHAPE).astype(np.float32)
        pair = start(seed=seed)
        for steps, tol in [(2, 0), (7, 0), (13, 0.01), (3, 0), (40, 0.01), (1, 0.1)]:
            before = jnmf.frobenius()(X, *pair)
            fit = jnmf.factorize(
                X, RANK, solver=SOLVERS[solver](accelerate=True), init=pair, tol=tol, max_steps=steps
            )
            assert fit.value <= before + 1e-6 * (X**2).sum()
            pair = fit.W, fit.H


@pytest.mark.parametrize(
    "solver",
    [
        *(make() for make in SOLVERS.values()),
        jnmf.MultiplicativeUpdates(accelerate=False),
        jnmf.ProjectedGradient(optax.sgd(0.5, momentum=0.5)),
    ],
    ids=[*SOLVERS, "plain mu", "optax"],
)
def test_stationary_points_satisfy_the_three_identities(x64, solver):
    X = noisy(dtype=float)
    fit = jnmf.factorize(X, RANK, solver=solver, tol=1e-5)
    W, H = factors(fit)
    Y, size = W @ H, np.linalg.norm(X)
    assert fit.converged
    assert max(violation(W, (Y - X) @ H.T), violation(H, W.T @ (Y - X))) < 1e-3
    assert abs((Y * (X - Y)).sum()) < 1e-5 * size**2
    assert np.linalg.norm(Y - X / 2) == close(size / 2, rel=1e-5)
    assert fit.loss == close((size**2 - (Y**2).sum()) / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "objective"),
    [
        (optax.adam(1e-2), jnmf.frobenius() + jnmf.l1(0.05, "W")),
        (optax.adam(1e-2), jnmf.kl()),
        (optax.adam(1e-2), jnmf.frobenius() + jnmf.simplex("W")),
        (optax.lbfgs(), jnmf.frobenius()),
        (
            optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.05, 3000))),
            jnmf.frobenius(),
        ),
    ],
)
def test_any_optax_optimiser_reaches_the_minimum(optimizer, objective):
    fit = jnmf.factorize(noisy(), RANK, objective, solver=jnmf.ProjectedGradient(optimizer), max_steps=20_000)
    assert fit.value == close(jnmf.factorize(noisy(), RANK, objective).value, rel=0.01)


@pytest.mark.parametrize(
    ("solver", "loss"),
    [
        ("hals", "frobenius"),
        ("als", "frobenius"),
        ("newton", "kl"),
        ("mu", "kl"),
        ("gradient", "kl"),
        ("own", "own"),
    ],
)
def test_sparse_equals_dense_and_vmap_equals_a_loop(x64, solver, loss):
    X, strengths = noisy(dtype=float), np.array([0.0, 0.02, 0.2])

    def fit(X, strength):
        return jnmf.factorize(X, RANK, LOSSES[loss]() + jnmf.l1(strength, "W"), solver=SOLVERS[solver]())

    batch = jax.jit(jax.vmap(fit, in_axes=(None, 0)))(stored(X, "sparse"), strengths)
    for i, strength in enumerate(strengths):
        solo = fit(X, strength)
        assert batch.steps[i] == solo.steps and batch.status[i] == solo.status
        assert distance(batch.W[i], solo.W) < 1e-6 and distance(batch.H[i], solo.H) < 1e-6


@pytest.mark.parametrize(
    ("solver", "loss"),
    [("hals", "frobenius"), ("als", "frobenius"), ("newton", "kl"), ("mu", "kl"), ("gradient", "huber")],
)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_each_solver_lowers_for_accelerators_at_full_precision(accelerator, solver, loss, platform):
    accelerator()
    fit = jax.jit(lambda X: jnmf.factorize(X, 17, LOSSES[loss](), solver=SOLVERS[solver](), init="random").W)
    text = fit.trace(stored(noisy(), "sparse")).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_choices_for_an_accelerator_change_no_result(x64, accelerator):
    """Rank 19 is swept in blocks, the last of them short."""
    X, pair = noisy(dtype=float), start(rank=19)
    known = np.where(pair[1][:2] > 0.5, 0.5, np.nan)

    def total(strength):
        objective, rule = jnmf.pe_nmf(strength, 0.1), jnmf.Unrolled()
        return jnmf.factorize(X, 19, objective, init=pair, fixed=known, max_steps=5, adjoint=rule).W.sum()

    def results():
        counts = jnmf.factorize(stored(X, "sparse"), 19, jnmf.kl(), init=pair, tol=0, max_steps=5)
        return *jax.value_and_grad(total)(0.1), counts.W

    expected = results()
    accelerator()
    assert all(distance(a, b) < 1e-9 for a, b in zip(results(), expected, strict=True))


@pytest.mark.parametrize("loss", ["frobenius", "kl"])
def test_sweeping_in_blocks_keeps_a_penalty_that_couples_components(x64, monkeypatch, retrace, loss):
    X, objective = noisy(dtype=float), LOSSES[loss](OMEGA, missing="ignore") + jnmf.overlap(0.5, "W")

    def fitted():
        return jnmf.factorize(X, RANK, objective, init=start(), tol=0, max_steps=5).W

    expected = fitted()
    monkeypatch.setattr(descent, "BLOCKS_ON_CPU", RANK)
    retrace()
    assert distance(fitted(), expected) < 1e-9
