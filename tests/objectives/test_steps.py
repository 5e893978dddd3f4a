"""Each projection and proximal step, under uneven weights, against an oracle that shares no code with it."""

import itertools

import jax
import numpy as np
import pytest
from scipy.optimize import brentq, lsq_linear
from sklearn.isotonic import isotonic_regression

import jnmf
from jnmf.objectives import H_SIDE, W_SIDE, Shapes, feasible_for

RANK, LENGTH = 4, 20


def posed(seed):
    rng = np.random.default_rng(seed)
    Z = np.sin(np.arange(LENGTH) * rng.uniform(0.1, 0.5, (RANK, 1))) + rng.normal(0.2, 0.5, (RANK, LENGTH))
    return Z.round(1) if seed % 2 else Z, 10 ** rng.uniform(-1, 1, Z.shape)  # rounding makes ties


def stepper(objective, side=H_SIDE):
    fitted = objective.fitted_to(Shapes(LENGTH, LENGTH, RANK, np.dtype(float)))
    return jax.jit(feasible_for(fitted, side).project)


def cost(F, Z, metric):
    return (metric * (F - Z) ** 2).sum(axis=-1) / 2


def isotonic(z, weights, low=0.0, high=None, increasing=True):
    if not len(z):
        return z
    return isotonic_regression(z, sample_weight=weights, y_min=low, y_max=high, increasing=increasing)


def flattest(z, weights, strength, shape):
    """By bounded least squares on the dual problem."""
    grid = np.eye(len(z)).reshape(*shape, len(z))
    D = np.concatenate([np.diff(grid, axis=axis).reshape(-1, len(z)) for axis in range(len(shape))])
    root = np.sqrt(weights)
    forces = lsq_linear(D.T / root[:, None], root * z, (-strength, strength), "bvls", tol=1e-14).x
    return z - D.T @ forces / weights


@pytest.mark.parametrize("increasing", [True, False])
@pytest.mark.parametrize("limits", [(0.0, None), (0.1, 0.6)])
def test_monotone_is_isotonic_regression(x64, increasing, limits):
    step = stepper(jnmf.monotone("H", increasing) + jnmf.bounds(*limits))
    for Z, metric in map(posed, range(6)):
        expected = [isotonic(z, w, *limits, increasing) for z, w in zip(Z, metric, strict=True)]
        np.testing.assert_allclose(step(Z, metric), expected, atol=1e-12)


@pytest.mark.parametrize("limits", [(0.0, None), (0.3, 0.6)])
def test_unimodal_is_the_best_of_all_places_for_the_peak(x64, limits):
    step = stepper(jnmf.unimodal() + jnmf.bounds(*limits))
    for Z, metric in map(posed, range(6)):
        for f, z, w in zip(np.asarray(step(Z, metric)), Z, metric, strict=True):
            fits = [
                np.concatenate([isotonic(z[:i], w[:i], *limits), isotonic(z[i:], w[i:], *limits, False)])
                for i in range(LENGTH + 1)
            ]
            assert cost(f, z, w) == pytest.approx(cost(np.array(fits), z, w).min(), rel=1e-12)
            assert min(np.abs(f - fit).max() for fit in fits) < 1e-12


@pytest.mark.parametrize("on", ["W", "H"])
def test_top_k_is_the_best_of_all_supports(x64, on):
    step = stepper(jnmf.top_k(2, on), W_SIDE if on == "W" else H_SIDE)
    for Z, metric in map(posed, range(4)):
        rows = (a.T if on == "W" else a for a in (np.asarray(step(Z, metric)), Z, metric))
        for f, z, w in zip(*rows, strict=True):
            kept = [np.isin(range(len(z)), pair) for pair in itertools.combinations(range(len(z)), 2)]
            assert np.count_nonzero(f) <= 2 and f.min() >= 0
            assert cost(f, z, w) == pytest.approx(cost(np.maximum(z, 0) * kept, z, w).min(), rel=1e-12)


@pytest.mark.parametrize("shape", [(LENGTH,), (4, 5)])
@pytest.mark.parametrize("strength", [0.02, 0.4, 50.0])
def test_total_variation_solves_its_dual_problem(x64, shape, strength):
    step = stepper(jnmf.total_variation(strength, shape=shape) + jnmf.bounds(0, 0.9))
    for Z, metric in map(posed, range(4)):
        expected = [flattest(z, w, strength, shape) for z, w in zip(Z, metric, strict=True)]
        np.testing.assert_allclose(step(Z, metric), np.clip(expected, 0, 0.9), atol=1e-7)


@pytest.mark.parametrize("on", ["W", "H"])
def test_group_lasso_solves_for_each_length(x64, on):
    zeros = []
    for strength, (Z, metric) in itertools.product([1.5, 12.0], map(posed, range(3))):
        F = np.asarray(stepper(jnmf.group_lasso(strength, on), W_SIDE if on == "W" else H_SIDE)(Z, metric))
        for f, z, w in zip(*(a if on == "W" else a.T for a in (F, np.maximum(Z, 0), metric)), strict=True):

            def excess(length, z=z, give=strength / w):
                return ((z / (length + give)) ** 2).sum() - 1

            length = brentq(excess, 0, 100, xtol=1e-14) if excess(0) > 0 else 0
            np.testing.assert_allclose(f, z * length / (length + strength / w), atol=1e-9)
            zeros.append(length == 0)
    assert any(zeros) and not all(zeros)


def test_bounds_broadcast_like_their_factor(x64):
    (Z, metric), high = posed(0), np.array([0.2, 0.4, 0.6, 0.8])
    step = stepper(jnmf.bounds(0.1, high, "W") + jnmf.bounds(None, 0.7, "W"), W_SIDE)
    np.testing.assert_array_equal(step(Z, metric), np.clip(Z, 0.1, np.minimum(high, 0.7)[:, None]))


def test_a_projection_that_forgets_signs_is_still_exact(x64):
    Z, ones = posed(0)[0], np.ones((RANK, LENGTH))
    ball = jnmf.constraint(lambda H: H / jax.numpy.maximum(1, jax.numpy.linalg.norm(H)))
    np.testing.assert_allclose(stepper(ball)(Z, ones), np.maximum(Z, 0) / np.linalg.norm(np.maximum(Z, 0)))
    symmetric = jnmf.constraint(lambda H: (H + H[:, ::-1]) / 2)
    np.testing.assert_allclose(stepper(symmetric)(Z, ones), np.maximum(Z + Z[:, ::-1], 0) / 2)


def test_an_accelerator_takes_the_lines_together(x64, accelerator):
    objectives = jnmf.unimodal(), jnmf.total_variation(0.4)
    expected = [stepper(objective)(*posed(0)) for objective in objectives]
    accelerator()
    np.testing.assert_allclose(
        [stepper(objective)(*posed(0)) for objective in objectives], expected, atol=1e-12
    )
