"""`transform` inside a Flax model: the dictionary is a parameter like any other."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import jnmf

X, y = load_digits(return_X_y=True)
X, train, test = X / 16, slice(0, None, 2), slice(1, None, 2)
start = jnmf.factorize(X[train], 8).H


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, X):
        H = jnp.abs(self.param("dictionary", lambda key: start))
        return nn.Dense(10)(jnmf.transform(X, H))


model, optimizer = Classifier(), optax.adam(optax.cosine_decay_schedule(0.02, 150))
params = model.init(jax.random.key(0), X[train])
state = optimizer.init(params)


@jax.jit
def step(params, state):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, X[train]), y[train]).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


for _ in range(150):
    params, state = step(params, state)
print(f"test accuracy {(model.apply(params, X[test]).argmax(axis=1) == y[test]).mean():.3f}")
