"""Gradients through terms that are not smooth, against central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnmf

from ..helpers import close, noisy

SHAPE, RANK = (12, 12), 2
X = noisy(SHAPE, RANK, dtype=float) + 0.02
F = jnmf.frobenius()


def within(radius):
    return jnmf.constraint(
        lambda H: H * radius / jnp.sqrt(jnp.maximum((H * H).sum(axis=1, keepdims=True), radius**2))
    )


# Each is a function of one number near one. The penalties on W make the solutions unique.
OBJECTIVES = {
    "bounds": lambda s: F + jnmf.bounds(0.05 * s, 0.6 * s, "H") + jnmf.l2(0.3, "W"),
    "monotone": lambda s: F + jnmf.monotone("H") + jnmf.l2(0.1 * s, "W"),
    "own": lambda s: F + within(s) + jnmf.l2(0.3, "W"),
    "line on H": lambda s: F + jnmf.total_variation(0.3 * s, "H") + jnmf.l2(0.1, "W"),
    "line on W under kl": lambda s: jnmf.kl() + jnmf.total_variation(0.2 * s, "W"),
    "image": lambda s: F + jnmf.total_variation(0.05 * s, "W", (3, 4)),
    "groups": lambda s: F + jnmf.group_lasso(0.3 * s, "H") + jnmf.l2(0.1, "W"),
}


def compare(measure):
    direction, step = np.random.default_rng(1).normal(size=SHAPE) * X, 1e-5
    by_number, by_data = jax.grad(measure, argnums=(0, 1))(1.0, jnp.asarray(X))
    for found, along in (by_number, (1, 0)), ((by_data * direction).sum(), (0, direction)):
        ahead, behind = (measure(1.0 + h * along[0], X + h * along[1]) for h in (step, -step))
        assert abs(ahead - behind) > 1e-9 and found == close((ahead - behind) / (2 * step), 1e-3)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_gradient_of_a_fit(x64, name):
    first = jnmf.factorize(X, RANK, OBJECTIVES[name](1.0), tol=1e-9)
    rng = np.random.default_rng(0)
    on_W, on_H = rng.normal(size=first.W.shape), rng.normal(size=first.H.shape)

    def measure(number, data):
        options = {"init": (first.W, first.H), "tol": 1e-9, "adjoint": jnmf.Implicit(tol=1e-9)}
        fit = jnmf.factorize(data, RANK, OBJECTIVES[name](number), **options)
        return (on_W * fit.W).sum() + (on_H * fit.H).sum() + fit.value

    compare(measure)


@pytest.mark.parametrize(
    "term", [lambda s: jnmf.bounds(0, 0.3 * s, "W"), lambda s: jnmf.total_variation(0.3 * s, "W")]
)
def test_gradient_of_transform(x64, term):
    H, on_W = X[:RANK] + 0.1, np.random.default_rng(0).normal(size=(len(X), RANK))
    compare(lambda s, data: (on_W * jnmf.transform(data, H * s**0.5, F + term(s), tol=1e-9)).sum())


def test_gradient_of_unrolled_steps(x64):
    def measure(number, data):
        objective = F + jnmf.unimodal("W") + jnmf.total_variation(0.3 * number, "H")
        init = X[:, :RANK] + 0.1, X[:RANK] + np.linspace(0.1, 0.2, SHAPE[1])
        return (
            jnmf.factorize(data, RANK, objective, init=init, max_steps=4, adjoint=jnmf.Unrolled())
            .H[0, :5]
            .sum()
        )

    compare(measure)
