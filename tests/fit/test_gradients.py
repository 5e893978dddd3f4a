import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from sklearn.datasets import load_digits

import jnmf
from tests.helpers import RANK, close, cosine, distance, noisy, planted, start, stored

DIGITS = load_digits().data / 16
SMALL = DIGITS[:80]
GRAPH = jnmf.graphs.knn(SMALL, 3)
TIGHT = {"tol": 1e-12, "max_steps": 50_000}


def probes(fit):
    """One number each from `W` and `H`, the value, and the loss."""
    rng = np.random.default_rng(0)
    W, H = ((F * rng.normal(size=F.shape).astype(F.dtype)).sum() for F in (fit.W, fit.H))
    return jnp.stack([W, H, fit.value, fit.loss])


def assert_matches_differences(fn, point, step=1e-5):
    """Along a random direction in each leaf of `point`, in reverse and in forward mode."""
    leaves, structure = jax.tree.flatten(point)
    # Outside `jit`, the fit itself uses the programs that the differences need anyway.
    jacobian = jax.tree.leaves(jax.jacrev(fn)(point))
    rng, total = np.random.default_rng(1), 0
    directions = [leaf * rng.normal(size=np.shape(leaf)) for leaf in leaves]
    for i, direction in enumerate(directions):
        up, down = (
            fn(
                jax.tree.unflatten(
                    structure,
                    [leaf + sign * step * direction if j == i else leaf for j, leaf in enumerate(leaves)],
                )
            )
            for sign in (1, -1)
        )
        found = np.tensordot(jacobian[i], direction, np.ndim(direction))
        np.testing.assert_allclose(found, (up - down) / (2 * step), rtol=1e-4)
        total += found
    return total, jax.tree.unflatten(structure, directions)


class Regulariser(eqx.Module):
    mixing: jax.Array

    def __call__(self, H):
        return jnp.log1p((H @ self.mixing) ** 2).sum()


def edges(per_node):
    A = GRAPH.toarray()
    return A * per_node[:, None] * per_node[None, :]


RNG = np.random.default_rng(0)
MODELS = {
    "frobenius": (lambda: jnmf.frobenius(), []),
    "kl": (lambda s: jnmf.kl() + jnmf.l1(s, "W"), [0.1]),
    "pe_nmf": (jnmf.pe_nmf, [3.0, 0.1]),
    "weighted graph": (
        lambda weights, per_node, lam: jnmf.weighted_graph(weights, edges(per_node), lam),
        [RNG.uniform(0.5, 2, SMALL.shape), RNG.uniform(0.5, 1, 80), 0.1],
    ),
    "module": (
        lambda mixing, shift: (
            jnmf.frobenius()
            + jnmf.penalty(Regulariser(mixing), 1.0, "H")
            + jnmf.penalty(lambda H: (shift * H**3).sum(), on="H")
        ),
        [RNG.normal(size=(64, 2)), 2.0],
    ),
    "simplex": (lambda s: jnmf.frobenius() + jnmf.simplex("W") + jnmf.l2(s, "H"), [0.5]),
    "beta": (lambda beta, s: jnmf.beta_divergence(beta) + jnmf.l2(s, "W") + jnmf.l2(0.1, "H"), [2.5, 0.1]),
}


@pytest.mark.parametrize("model", MODELS)
def test_gradients_match_central_differences_on_digits(x64, model):
    make, numbers = MODELS[model]
    numbers = [jnp.asarray(number) for number in numbers]
    solved = jnmf.factorize(SMALL, 4, make(*numbers), **TIGHT)
    assert solved.converged and (solved.H < 1e-12).any()

    def fn(point):
        return probes(jnmf.factorize(point[0], 4, make(*point[1:]), init=(solved.W, solved.H), **TIGHT))

    total, direction = assert_matches_differences(fn, [SMALL, *numbers])
    assert jax.eval_shape(fn, [SMALL, *numbers]).shape == (4,)  # it can be traced as a whole
    if model == "pe_nmf":
        np.testing.assert_allclose(jax.jvp(fn, ([SMALL, *numbers],), (direction,))[1], total, rtol=1e-5)


def test_everything_else_is_differentiable_when_x_is_sparse(x64):
    X, graph = stored(SMALL, "sparse"), jnmf.prepare(GRAPH)
    listed = jnmf.prepare(scipy.sparse.random_array(SMALL.shape, density=0.2, rng=0))

    def fn(point, init="auto"):
        weights = jnmf.weights.sparse(listed.with_values(point[0]), point[1])
        objective = jnmf.weighted_graph(weights, graph.with_values(point[2]), 0.1)
        return jnmf.factorize(X, 3, objective, init=init, fixed=point[3], **TIGHT)

    point = [listed.values, jnp.asarray(0.5), graph.values, SMALL[:1] + 0.01]
    solved = fn(point)
    # Only under `jit` may the graph lose its symmetry. The derivatives are small, so a shorter step would
    # measure the fits' own error.
    traced = jax.jit(lambda point: probes(fn(point, (solved.W, solved.H))))
    assert_matches_differences(traced, point, step=1e-4)


@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_transform_is_differentiable_in_x_h_and_the_objective(x64, loss):
    weights = np.random.default_rng(0).normal(size=(80, 5))

    def fn(point):
        W = jnmf.transform(point[0], point[1], loss() + jnmf.l1(point[2], "W"), **TIGHT)
        return (W * weights).sum()[None]

    assert_matches_differences(fn, [SMALL, DIGITS[100:105] + 0.01, jnp.full(5, 0.3)])


@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_implicit_agrees_with_a_long_unrolled(x64, loss):
    def gradient(**options):
        return jax.jit(jax.grad(lambda X: probes(jnmf.factorize(X, RANK, loss(), **options))[:3].sum()))(X)

    X = noisy(dtype=float) + 0.3 * (np.random.default_rng(0).random((30, 20)) < 0.2)
    unrolled, implicit = gradient(adjoint=jnmf.Unrolled(), max_steps=1500), gradient(**TIGHT)
    assert distance(unrolled[X > 0], implicit[X > 0]) < 1e-3


def test_unrolled_is_the_derivative_of_the_truncated_fit(x64):
    def fit(X, strength, **options):
        return jnmf.factorize(X, 4, jnmf.pe_nmf(0.0, strength), max_steps=13, **options)

    unrolled, plain = fit(SMALL, 0.1, adjoint=jnmf.Unrolled()), fit(SMALL, 0.1, tol=0)
    assert unrolled.steps == 13 and distance(unrolled.W, plain.W) < 1e-10

    def fn(point):
        objective = jnmf.frobenius() + jnmf.l1(point[1], "W")
        return probes(jnmf.factorize(point[0], 4, objective, max_steps=13, adjoint=jnmf.Unrolled()))

    assert_matches_differences(fn, [SMALL, jnp.asarray(0.1)], step=1e-7)
    with pytest.raises(ValueError, match="ALS cannot be unrolled"):
        fit(SMALL, 0.1, solver=jnmf.ALS(), adjoint=jnmf.Unrolled())


def assert_defaults_point_the_right_way(X, rank, objective, least):
    def jacobian(X, **options):
        return jax.jit(jax.jacrev(lambda X: probes(jnmf.factorize(X, rank, objective, **options))[:3]))(X)

    found, fit = np.asarray(jacobian(X.astype(np.float32))), jnmf.factorize(X, rank, objective)
    with jax.enable_x64(True):
        pair = np.asarray(fit.W), np.asarray(fit.H)
        reference = np.asarray(jacobian(X.astype(float), init=pair, tol=1e-8, max_steps=50_000))
    assert min(cosine(a, b) for a, b in zip(found, reference, strict=True)) > least
    assert max(distance(a, b) for a, b in zip(found, reference, strict=True)) < 0.05


@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_default_float32_gradients_on_digits(loss):
    assert_defaults_point_the_right_way(DIGITS, 10, loss(), 0.99)


def test_default_float32_gradients_on_faces(real, optimised):
    assert_defaults_point_the_right_way(real("cbcl")["X"] / 255, 20, jnmf.frobenius(), 0.98)


@pytest.mark.parametrize(
    "solver", [jnmf.ALS(), jnmf.MultiplicativeUpdates(False), jnmf.ProjectedGradient(optax.adam(0.01))]
)
def test_every_solver_gives_the_same_gradient(solver):
    def slope(solver):
        def error(s):
            fit = jnmf.factorize(
                noisy(), RANK, jnmf.frobenius() + jnmf.l1(s, "W"), solver=solver, max_steps=2000
            )
            return ((fit.W @ fit.H) ** 2).sum()

        return jax.grad(error)(0.1)

    assert slope(solver) == close(slope(None), rel=1e-3)


def test_transformations_compose_in_any_order(x64):
    def f(strength):
        return probes(jnmf.factorize(noisy(dtype=float), RANK, jnmf.frobenius() + jnmf.l1(strength, "W")))[
            :3
        ].sum()

    strengths = jnp.array([0.05, 0.2])
    value, slope = jax.value_and_grad(f)(strengths[1])
    assert value == f(strengths[1])
    for composed in (
        jax.jit(jax.vmap(jax.grad(f))),
        jax.vmap(jax.grad(jax.jit(f))),
        jax.grad(lambda s: jax.jit(jax.vmap(f))(s).sum()),
    ):
        assert composed(strengths)[1] == close(slope, rel=1e-6)


def test_a_number_that_acts_on_one_factor_alone(x64):
    def fn(strength):
        objective = jnmf.frobenius() + jnmf.l2(0.1, "W") + jnmf.l2(strength, "H")
        return probes(jnmf.factorize(noisy(dtype=float), RANK, objective, **TIGHT))

    assert_matches_differences(fn, jnp.full(20, 0.1))


def test_second_derivatives_of_the_value_are_right(x64):
    def value(strength):
        return jnmf.factorize(
            noisy(dtype=float), RANK, jnmf.frobenius() + jnmf.l1(strength, "W"), **TIGHT
        ).value

    slope = jax.jit(jax.grad(value))
    assert jax.jit(jax.hessian(value))(0.1) == close((slope(0.100001) - slope(0.099999)) / 2e-6, rel=1e-4)


def test_the_gradient_of_the_value_needs_no_linear_solve():
    def program(part):
        return str(jax.make_jaxpr(jax.grad(lambda X: part(jnmf.factorize(X, RANK))))(noisy()))

    assert "custom_linear_solve" in program(lambda fit: fit.W.sum())
    assert "custom_linear_solve" not in program(lambda fit: fit.value)


@pytest.mark.parametrize("loss", [jnmf.frobenius, jnmf.kl])
def test_gradients_stay_finite_and_moderate_on_hard_inputs(loss):
    @jax.jit
    def gradient(X, strength, weights):
        def head(X, strength):
            fit = jnmf.factorize(X, RANK, loss(weights) + jnmf.l1(strength, "W"))
            return probes(fit)[0]

        return jax.grad(head, argnums=(0, 1))(X, strength)

    X, ones = noisy(), np.ones((30, 20), np.float32)
    gappy, hidden = X.copy(), np.random.default_rng(0).random(X.shape) < 0.2
    gappy[5], gappy[:, 7] = 0, 0
    exact, positive, rank_one = (np.matmul(*planted()), np.matmul(*start()), np.matmul(*start(rank=1)))
    typical = np.linalg.norm(gradient(X, 0.0, ones)[0])
    for data in (exact, positive, rank_one, gappy, 0 * X, X * 1e-12, X * 1e12, exact * 1e-12):
        by_X, by_strength = gradient(np.float32(data), 0.0, ones)
        assert np.isfinite(by_strength) and np.linalg.norm(by_X) < 100 * typical
    wiped_out = gradient(X, 1e4, ones)[0]
    assert np.linalg.norm(wiped_out) <= (0 if loss is jnmf.frobenius else 0.01 * typical)
    results = [
        gradient(np.where(hidden, filler, X).astype(np.float32), 0.1, ones * ~hidden)
        for filler in (0, 1e6, np.nan)
    ]
    for by_X, by_strength in results:
        np.testing.assert_array_equal(by_X, results[0][0])
        assert by_strength == results[0][1] and not by_X[hidden].any()
