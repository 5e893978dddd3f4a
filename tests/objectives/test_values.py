import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jnmf
from tests.helpers import ENTRY, LOSSES, RANK, SHAPE, laplacian, noisy, ring, start, stored

X, (W, H) = noisy(dtype=float), start()
WEIGHTS = np.random.default_rng(0).random(SHAPE)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_equals_its_formula(x64, name, storage):
    data = X + 0.1 * (name == "itakura_saito")
    entries = ENTRY[name](data, W @ H)
    np.testing.assert_allclose(LOSSES[name]()(stored(data, storage), W, H), entries.sum(), rtol=1e-7)
    weighted = LOSSES[name]((WEIGHTS[:, 0], WEIGHTS[0]))(stored(data, storage), W, H)
    np.testing.assert_allclose(weighted, WEIGHTS[:, 0] @ entries @ WEIGHTS[0], rtol=1e-7)


def test_a_traced_beta_covers_the_whole_family(x64):
    betas = np.array([-1, 0, 0.5, 1, 1.5, 2, 3])
    named = {0: "itakura_saito", 1: "kl"}
    expected = [
        ENTRY[named[b]](X + 1, W @ H) if b in named else ENTRY["beta"](X + 1, W @ H, b) for b in betas
    ]
    found = jax.vmap(lambda beta: jnmf.beta_divergence(beta)(X + 1, W, H))(betas)
    np.testing.assert_allclose(found, np.sum(expected, axis=(1, 2)), rtol=1e-7)


def test_each_penalty_equals_its_formula(x64):
    means = W.mean(axis=0)
    for term, expected in [
        (jnmf.l1(2, "W"), 2 * W.sum()),
        (jnmf.l1(H[0], "H"), (H[0] * H).sum()),
        (jnmf.l2(W[0], "W"), (W[0] * W**2).sum() / 2),
        (jnmf.l2(2, "H"), (H**2).sum()),
        (jnmf.overlap(2, "H"), (H @ H.T).sum() - (H**2).sum()),
        (jnmf.overlap(2, "W"), (W.T @ W).sum() - (W**2).sum()),
        (jnmf.kl_sparsity(2, "W", target=0.1), 2 * (0.1 * np.log(0.1 / means) - 0.1 + means).sum()),
        (jnmf.graph(ring(30), 2, "W"), np.trace(W.T @ laplacian(ring(30)) @ W)),
        (jnmf.graph(ring(20).toarray(), 2, "H"), np.trace(H @ laplacian(ring(20)) @ H.T)),
        (jnmf.penalty(lambda W: W[0, 2], 2, "W"), 2 * W[0, 2]),
        (jnmf.penalty(lambda W, H: (W @ H).max()), (W @ H).max()),
        (jnmf.simplex("W"), 0),
    ]:
        np.testing.assert_allclose(term(X, W, H), expected, rtol=1e-12)


def test_presets_are_plain_sums(x64):
    parts = [jnmf.frobenius(), jnmf.overlap(2, "H"), jnmf.l1(3, "W")]
    np.testing.assert_allclose(jnmf.pe_nmf(2, 3)(X, W, H), sum(part(X, W, H) for part in parts))
    np.testing.assert_allclose(sum(parts)(X, W, H), jnmf.pe_nmf(2, 3)(X, W, H))
    expected = (WEIGHTS * (X - W @ H) ** 2).sum() / 2 + np.trace(W.T @ laplacian(ring(30)) @ W)
    np.testing.assert_allclose(jnmf.weighted_graph(WEIGHTS, ring(30), 2)(X, W, H), expected)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_kl_stays_finite_at_vanishing_entries_and_predictions(storage):
    H = np.array([[1, 0, 1e-38, 1, 0]], np.float32)
    both = jax.value_and_grad(lambda W, H, X: jnmf.kl()(X, W, H), argnums=(0, 1))
    smallest = np.finfo(np.float32).smallest_subnormal
    results = [
        both(np.ones((1, 1)), H, stored(np.float32([[1, 2, 3, x, 0]]), storage)) for x in (0, smallest, 1e-37)
    ]
    for result in results:
        for leaf, reference in zip(jax.tree.leaves(result), jax.tree.leaves(results[0]), strict=True):
            assert np.isfinite(leaf).all()
            np.testing.assert_allclose(leaf, reference, rtol=1e-6)
    # The slope is 1 − x/y: nothing where the two agree, and one where x is zero.
    by_H = np.asarray(results[0][1][1][0])
    np.testing.assert_allclose(by_H[[0, 3]], [0, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jnmf.l1(-1, "W"), "non-negative"),
        (lambda: jnmf.l2(np.nan, "W"), "finite"),
        (lambda: jnmf.l1(1, "X"), 'must be "W"'),
        (lambda: jnmf.l1(np.ones(5), "W"), "does not broadcast"),
        (lambda: jnmf.overlap([1, 2], "H"), "one number"),
        (lambda: jnmf.penalty(jnp.sum, -1, "W"), "non-negative"),
        (lambda: jnmf.kl_sparsity(1, "W", target=0), "positive"),
        (lambda: jnmf.l2(1, "H"), "would do nothing"),
        (lambda: jnmf.kl(), "one loss"),
        (lambda: jnmf.graph(np.triu(np.ones((30, 30))), 1, "W"), r"symmetric.*\[0, 1\]"),
        (lambda: jnmf.graph(scipy.sparse.eye_array(30, k=1), 1, "W"), r"symmetric.*\[0, 1\]"),
        (lambda: jnmf.graph(-ring(30), 1, "W"), r"adjacency\[0, 1\] is -1"),
        (lambda: jnmf.graph(np.ones(SHAPE), 1, "W"), "square"),
        (lambda: jnmf.graph(ring(30), 1, "H"), "20 features"),
        (lambda: jnmf.penalty(lambda H: H.sum(axis=0), on="H"), r"one number.*\(20,\)"),
        (lambda: jnmf.penalty(lambda W: jnp.log(-1 - W).sum(), on="W"), "NaN or infinite at the start"),
    ],
)
def test_bad_penalties_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        jnmf.factorize(X, RANK, jnmf.frobenius() + build())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jnmf.kl(-WEIGHTS), r"weights\[0, 0\]"),
        (lambda: jnmf.kl(scipy.sparse.csr_array(-WEIGHTS)), r"weights\[0, 0\]"),
        (lambda: jnmf.kl(WEIGHTS.T), "do not match X"),
        (lambda: jnmf.kl((None, np.ones(30))), "do not match X"),
        (lambda: jnmf.kl(np.ones(30)), r"\(w, None\)"),
        (lambda: jnmf.huber(0), "positive"),
        (lambda: jnmf.beta_divergence(np.inf), "finite"),
        (lambda: jnmf.loss(lambda x, y: jnp.stack([x, y])), "one number"),
        (lambda: jnmf.loss(lambda x, y: jnp.sqrt(-1 - y)), "NaN or infinite at the start"),
    ],
)
def test_bad_losses_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        jnmf.factorize(X, RANK, build())


def test_a_bare_function_cannot_be_added():
    with pytest.raises(TypeError, match=r"jnmf\.penalty"):
        jnmf.frobenius() + jnp.sum


def test_an_objective_tells_a_solver_where_it_has_a_simplex():
    assert (jnmf.kl() + jnmf.simplex("W")).simplex_on == {"W"} and not jnmf.pe_nmf(1, 1).simplex_on
    assert (jnmf.kl() + jnmf.simplex("H") + jnmf.monotone("W")).simplex_on == {"H"}
