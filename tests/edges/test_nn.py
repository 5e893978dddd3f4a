import pickle

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from scipy.optimize import nnls

import jnmf
from tests.helpers import RANK, distance, matched, noisy, planted


def test_a_layer_from_a_fit_gives_the_fits_coefficients():
    objective = jnmf.kl() + jnmf.l1(0.1, "W")
    fit = jnmf.factorize(noisy(), RANK, objective)
    layer = jnmf.nn.NMFLayer.from_fit(fit, objective)
    assert distance(jax.vmap(layer)(noisy()), fit.W) < 1e-3
    assert [leaf.shape for leaf in jax.tree.leaves(layer)] == [(RANK, 20)]
    with pytest.raises(ValueError, match="vmap"):
        layer(noisy())


def test_a_layer_solves_for_negative_input_as_nnls_does():
    layer, x = jnmf.nn.NMFLayer(20, RANK, key=0), noisy()[4] - np.float32(0.1)
    assert x.min() < 0 and distance(layer(x), nnls(np.asarray(layer.H).T, x)[0]) < 1e-4


def test_an_objective_that_is_passed_to_the_call_replaces_the_layers_own():
    layer, x = jnmf.nn.NMFLayer(20, RANK, key=0), noisy()[4]
    H = np.asarray(layer.H, float)
    # An l1 penalty has the effect of lowering the example's product with each component by its strength.
    expected = nnls(H.T, x - np.linalg.pinv(H) @ np.full(RANK, 0.3))[0]
    assert distance(layer(x, jnmf.frobenius() + jnmf.l1(0.3, "W")), expected) < 1e-4
    assert distance(layer(x), expected) > 0.1


@pytest.mark.parametrize(
    "objective", [jnmf.frobenius(), jnmf.kl() + jnmf.l1(0.1, "W")], ids=["squared", "kl"]
)
def test_compiled_batches_give_each_example_its_own_result(objective):
    layer, X = jnmf.nn.NMFLayer(20, RANK, objective, key=0), noisy().copy()
    expected = np.array([layer(x) for x in X])
    X[3, 0] = np.nan
    found = jax.jit(jax.vmap(jax.vmap(layer)))(X.reshape(5, 6, 20)).reshape(30, RANK)
    assert np.isnan(found[3]).all()
    assert distance(np.delete(found, 3, axis=0), np.delete(expected, 3, axis=0)) < 1e-4


def test_examples_can_have_their_own_dictionaries_and_gradients():
    layers, X = [jnmf.nn.NMFLayer(20, RANK, key=key) for key in (0, 1)], noisy()[:2]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    found = jax.jit(jax.vmap(lambda layer, x: layer(x)))(stacked, X)
    assert distance(found, [layer(x) for layer, x in zip(layers, X, strict=True)]) < 1e-4
    by_layer = jax.jit(jax.vmap(jax.grad(lambda x: layers[0](x).sum())))(X)
    assert distance(by_layer, jax.grad(lambda X: jnmf.transform(X, layers[0].H).sum())(X)) < 1e-3


def test_training_recovers_a_dictionary_and_keeps_it_valid():
    W, H = planted()
    X, layer, optimizer = W @ H, jnmf.nn.NMFLayer(20, RANK, key=0), optax.adam(0.02)

    @eqx.filter_jit
    def step(layer, state):
        slope = eqx.filter_grad(lambda layer: ((jax.vmap(layer)(X) @ layer.H - X) ** 2).sum())(layer)
        updates, state = optimizer.update(slope, state)
        return eqx.apply_updates(layer, updates), state

    state = optimizer.init(layer)
    for _ in range(200):
        layer, state = step(layer, state)
    assert layer.H.min() >= 0 and matched(layer.H, H).min() > 0.99
    np.testing.assert_allclose(np.linalg.norm(layer.H, axis=1), 1, rtol=1e-5)


def test_layers_share_a_structure_and_can_be_pickled_stacked_and_resumed():
    def make(key):
        return jnmf.nn.NMFLayer(20, RANK, jnmf.frobenius() + jnmf.l1(0.1, "W"), key=key)

    layers, x = [make(0), pickle.loads(pickle.dumps(make(1)))], noisy()[4]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    assert distance(jax.vmap(lambda layer: layer(x))(stacked), [make(key)(x) for key in (0, 1)]) < 1e-4
    optimizer = optax.sgd(1.0, momentum=0.5)
    updates, _ = optimizer.update(layers[1], pickle.loads(pickle.dumps(optimizer.init(layers[0]))))
    np.testing.assert_allclose(updates.weight, -layers[1].weight)
    other = jnmf.nn.NMFLayer(20, RANK, jnmf.frobenius() + jnmf.l1(0.2, "W"), key=0)
    assert jax.tree.structure(other) != jax.tree.structure(layers[0])
