import jax.numpy as jnp
import numpy as np
import pytest

import jnmf
from tests.helpers import RANK, close, factors, laplacian, noisy, ring

X = noisy()
SOLVERS = [jnmf.HALS(), jnmf.Newton(), jnmf.MultiplicativeUpdates(), jnmf.ALS(), jnmf.ProjectedGradient()]
L = laplacian(ring(30)).astype(np.float32)

TWINS = {
    "l1": (jnmf.l1(0.2, "W"), jnmf.penalty(jnp.sum, 0.2, "W")),
    "overlap": (jnmf.overlap(1, "H"), jnmf.penalty(lambda H: (H.sum(0) ** 2).sum() - (H**2).sum(), 0.5, "H")),
    "graph": (jnmf.graph(ring(30), 0.3, "W"), jnmf.penalty(lambda W: (W * (L @ W)).sum(), 0.15, "W")),
}


def name(solver):
    return type(solver).__name__


@pytest.mark.parametrize("solver", SOLVERS, ids=name)
@pytest.mark.parametrize("twin", TWINS)
def test_a_plain_function_reaches_the_built_in_objective(solver, twin):
    built_in, plain = (jnmf.frobenius() + term for term in TWINS[twin])
    fit = jnmf.factorize(X, RANK, plain, solver=solver)
    assert fit.converged
    assert built_in(X, fit.W, fit.H) == close(jnmf.factorize(X, RANK, built_in).value, rel=0.005)


@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_a_non_convex_and_a_coupled_penalty_descend(solver):
    roots = jnmf.penalty(lambda W: jnp.sqrt(W).sum(), 0.05, "W")
    smooth = jnmf.penalty(lambda W, H: (jnp.diff(W @ H, axis=1) ** 2).sum(), 0.1)
    objective = jnmf.frobenius() + roots + smooth
    plain = jnmf.factorize(X, RANK)
    fit = jnmf.factorize(
        X, RANK, objective, solver=solver, init=(plain.W, plain.H), normalize="H", max_steps=300
    )
    assert np.all(np.diff(fit.history.values) <= 1e-5 * fit.value)
    assert fit.value < 0.95 * objective(X, plain.W, plain.H)


def test_a_kink_that_stalls_is_not_reported_as_converged():
    def variation(offset):
        steps = lambda H: jnp.sqrt(jnp.diff(H, axis=1) ** 2 + offset**2).sum()  # noqa: E731
        kinked = lambda H: jnp.abs(jnp.diff(H, axis=1)).sum()  # noqa: E731
        return jnmf.frobenius() + jnmf.penalty(steps if offset else kinked, 3.0, "H")

    assert not jnmf.factorize(X, RANK, variation(0), max_steps=300).converged
    assert jnmf.factorize(X, RANK, variation(0.01)).converged


def test_values_that_a_function_closes_over_are_never_stale(compilations):
    held = {"number": 0.01, "array": np.ones(RANK, np.float32)}
    objective = jnmf.frobenius() + jnmf.penalty(lambda W: held["number"] * W.sum(0) @ held["array"], on="W")

    def strength():
        fit = jnmf.factorize(X, RANK, objective)
        return float(fit.value - fit.loss) / factors(fit)[0].sum()

    assert strength() == close(0.01, rel=1e-3)
    held["array"], before = 3 * held["array"], len(compilations)
    jnmf.factorize(X, RANK, objective)
    assert len(compilations) == before
    assert strength() == close(0.03, rel=1e-3)
    held["number"] = 0.02
    assert strength() == close(0.06, rel=1e-3)


def test_a_custom_loss_may_take_logarithms_and_be_negative():
    counts = np.round(20 * X)
    fit = jnmf.factorize(counts, RANK, jnmf.loss(lambda x, y: y - x * jnp.log(y)))
    assert fit.converged
    assert fit.value < 0
    best = jnmf.factorize(counts, RANK, jnmf.kl()).value
    assert jnmf.kl()(counts, fit.W, fit.H) == close(best, rel=0.005)
