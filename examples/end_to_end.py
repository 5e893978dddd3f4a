"""A classifier trained through an NMF layer, against NMF followed by a classifier, at one rank."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jnmf

RANK, STEPS = 6, 120

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.4, random_state=0)
optimizer = optax.adam(0.03)


def logits(model, X):
    return jax.vmap(model)(X)


@eqx.filter_jit
def step(model, state, learn_dictionary):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(logits(model, X_train), y_train).mean()

    slope = eqx.filter_grad(loss)(model)
    slope = eqx.tree_at(lambda m: m[0].weight, slope, replace_fn=lambda g: learn_dictionary * g)
    updates, state = optimizer.update(slope, state)
    return eqx.apply_updates(model, updates), state


layer = jnmf.nn.NMFLayer.from_fit(jnmf.factorize(X_train, RANK))
for name, learn_dictionary in [("NMF, then a classifier", 0.0), ("end to end", 1.0)]:
    model = eqx.nn.Sequential([layer, eqx.nn.Linear(RANK, 10, key=jax.random.key(0))])
    state = optimizer.init(model)
    for _ in range(STEPS):
        model, state = step(model, state, jax.numpy.asarray(learn_dictionary))
    print(f"{name}: test accuracy {(logits(model, X_test).argmax(axis=1) == y_test).mean():.3f}")
