"""A solver, a loss, a penalty and a constraint of your own, which use only jnmf's public names.

The manual's page "Extending jnmf" explains each part.
"""

import jax.numpy as jnp
import numpy as np

import jnmf


class AdaptiveGradient(jnmf.Solver):
    """Projected gradient steps, scaled by the curvature.

    Its memory is a step length, which grows after a step is accepted and is halved after one is rejected.
    """

    growth: float = 1.2

    def init(self, subproblem, F):
        return jnp.ones((), F.dtype)

    def update(self, subproblem, F, length):
        value, gradient = subproblem.value(F), subproblem.gradient(F)
        metric = subproblem.curvature(F) / length
        new = subproblem.project(F - gradient / metric, metric)

        # Accept the step if it gains what its quadratic model promised, to within rounding.
        promised = value + ((new - F) * (gradient + metric * (new - F) / 2)).sum()
        rounding = 100 * jnp.finfo(F.dtype).eps * jnp.abs(value)
        accepted = subproblem.value(new) <= promised + rounding

        length = jnp.where(accepted, jnp.minimum(length * self.growth, 1), length / 2)
        return jnp.where(accepted, new, F), length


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


def with_echo(H):
    """The nearest non-negative `H` in which the second half of each row is half of the first half."""
    first, second = jnp.split(H, 2, axis=1)
    main = jnp.maximum((first + 0.5 * second) / 1.25, 0)
    return jnp.hstack([main, 0.5 * main])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    peaks = np.exp(-(((np.arange(30) - np.array([[7], [15], [23]])) / 3) ** 2))
    clean = rng.random((100, 3)) @ np.hstack([peaks, 0.5 * peaks])
    X = clean + 2 * (rng.random(clean.shape) < 0.01)  # with spikes

    objective = PseudoHuber(0.1) + Roughness(strength=0.1, on="H") + jnmf.constraint(with_echo, on="H")
    fit = jnmf.factorize(X, 3, objective, solver=AdaptiveGradient())
    print(fit)
    print(f"Relative error: {np.linalg.norm(fit.W @ fit.H - clean) / np.linalg.norm(clean):.3f}")
