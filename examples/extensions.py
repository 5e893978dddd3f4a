"""A solver, a loss and a penalty of one's own, written on public names alone."""

import jax.numpy as jnp
import numpy as np

import jnmf


class AdaptiveGradient(jnmf.Solver):
    """Projected gradient steps, scaled by the curvature. Their length adapts to what the objective allows."""

    growth: float = 1.2

    def init(self, subproblem, F):
        return jnp.ones((), F.dtype)

    def update(self, subproblem, F, length):
        value, gradient = subproblem.value(F), subproblem.gradient(F)
        metric = subproblem.curvature(F) / length
        new = subproblem.project(F - gradient / metric, metric)
        # The step is taken if the objective lies below the quadratic that it was made for.
        bound = value + ((new - F) * (gradient + metric * (new - F) / 2)).sum()
        taken = subproblem.value(new) <= bound + 100 * jnp.finfo(F.dtype).eps * jnp.abs(value)
        return jnp.where(taken, new, F), jnp.where(taken, jnp.minimum(length * self.growth, 1), length / 2)


class PseudoHuber(jnmf.Loss):
    """Squared for residuals well below `width`, and linear well above it."""

    width: float

    def entry(self, x, y):
        return (x - y) ** 2 / (1 + jnp.sqrt(1 + ((x - y) / self.width) ** 2))


class Roughness(jnmf.Penalty):
    """Half the squared differences between columns that are `lag` apart."""

    lag: int = 1

    def value(self, F):
        return ((F[:, self.lag :] - F[:, : -self.lag]) ** 2).sum() / 2


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    peaks = np.exp(-(((np.arange(60) - np.array([[15], [30], [45]])) / 6) ** 2))
    X = rng.random((100, 3)) @ peaks + 5 * (rng.random((100, 60)) < 0.01)
    print(jnmf.factorize(X, 3, PseudoHuber(0.1) + Roughness(strength=0.1, on="H"), solver=AdaptiveGradient()))
