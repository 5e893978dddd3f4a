"""NMF as a layer of an Equinox model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Float

from .fit import Fit, transform
from .inputs import KeyLike, as_real, read_key, whole_number
from .numerics import is_traced
from .objectives import (
    FROBENIUS,
    H_SIDE,
    ConstraintTerm,
    Norm,
    Objective,
    Pin,
    Shapes,
    Term,
    as_objective,
    feasible_for,
    pinned_norm,
)
from .programs import alike

__all__ = ["NMFLayer"]

Solve = Callable[[Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Constant:
    """An objective out of reach of gradients and weight decay. Equal ones give layers one structure."""

    objective: Objective

    def __call__(self) -> Objective:
        return self.objective

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant) or not alike(self.objective, other.objective):
            return False
        pairs = zip(jax.tree.leaves(self.objective), jax.tree.leaves(other.objective), strict=True)
        return all(a is b or np.array_equal(a, b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(tuple(term.name for term in self.objective.terms))


class NMFLayer(eqx.Module):
    """An Equinox layer that maps one sample to its non-negative coefficients for learnable components.

    Calling the layer runs `jnmf.transform`, so gradients reach both its input and its components. The
    components `H` are computed from the parameter `weight`: they are its absolute value, brought within any
    constraints and rescaled as `factorize` would. They therefore stay valid under any Optax optimiser. The
    numbers in the objective are not trained. To learn them, pass an objective to the call.

    Args:
        features: The number of features in a sample.
        rank: The number of components.
        objective: What the coefficients minimise, as for `factorize`.
        key: A JAX random key or an integer seed, for the first components.
        normalize: Whether the rows of `H` are held at unit length, as for `factorize`.

    Attributes:
        weight: The trainable parameter, rank x features.

    Example:
        ```python
        layer = jnmf.nn.NMFLayer.from_fit(fit)
        coefficients = jax.vmap(layer)(X)
        ```
    """

    weight: Float[Array, "rank features"]
    objective: Constant = eqx.field(static=True)
    norm: Norm = eqx.field(static=True)

    def __init__(
        self,
        features: int,
        rank: int,
        objective: Objective | Term = FROBENIUS,
        *,
        key: KeyLike,
        normalize: str | None = "auto",
    ) -> None:
        shape = whole_number(rank, "rank", 1), whole_number(features, "features", 1)
        # Squaring spreads the entries out, so that the components start less alike.
        self.weight = jax.random.uniform(read_key(key), shape) ** 2 / features**0.5
        objective, shapes = as_objective(objective), Shapes(1, features, rank, self.weight.dtype)
        terms = [
            t.fitted_to(shapes) if isinstance(t, ConstraintTerm) and t.on == "H" else t
            for t in objective.terms
        ]
        self.objective = Constant(Objective(tuple(terms)))
        self.norm = pinned_norm(self.objective(), normalize)

    @classmethod
    def from_fit(
        cls, fit: Fit, objective: Objective | Term = FROBENIUS, *, normalize: str | None = "auto"
    ) -> "NMFLayer":
        """Return a layer whose components start as those of a fit.

        Args:
            fit: The fit whose `H` to start from.
            objective: The objective that it was fitted with.
            normalize: The `normalize` that it was fitted with.
        """
        layer = cls(fit.H.shape[1], len(fit.H), objective, key=None, normalize=normalize)
        return eqx.tree_at(lambda layer: layer.weight, layer, jnp.asarray(as_real(fit.H, "H")))

    @property
    def H(self) -> Float[Array, "rank features"]:
        """The current components, rank x features."""
        H = feasible_for(self.objective(), H_SIDE)._replace(axis=None).enter(jnp.abs(self.weight))
        if self.norm is None:
            return H
        return Pin.of(self.norm, (None, None), self.objective()).apply((H, H))[1]

    def __call__(
        self, x: Float[Array, " features"], objective: Objective | None = None, *, key: KeyLike = None
    ) -> Float[Array, " rank"]:
        """Return the coefficients of one sample. For a batch of samples, use `jax.vmap(layer)`.

        Args:
            x: The sample, with one value for each feature. It may have negative values if the loss allows.
            objective: An objective to use in place of the layer's own. Gradients reach its numbers.
            key: It is ignored, and is accepted so that the layer fits into `equinox.nn.Sequential`.
        """
        if jnp.shape(x) != self.weight.shape[1:]:
            raise ValueError(
                f"The layer takes one example of shape {self.weight.shape[1:]}, not {jnp.shape(x)}. "
                "For a batch, use jax.vmap(layer)."
            )
        objective = self.objective() if objective is None else as_objective(objective)
        # Earlier layers may give negative values, which is no fault where the loss can take them.
        solve = functools.partial(
            transform, objective=objective, allow_negative=objective.loss.takes_negative
        )
        H = self.H
        if is_traced(x) and is_traced(H) and _can_merge_examples(objective):
            return _merging_batches(solve)(x[None], H)[0]
        return solve(x[None], H)[0]


def _can_merge_examples(objective: Objective) -> bool:
    """Whether it is certain to be the same for every example, and to join none to another."""
    return objective.separates_samples and not objective.has_functions and not is_traced(objective)


def _merging_batches(solve: Solve) -> Solve:
    """`solve(X, H)`, which under `vmap` takes the examples as the rows of one `X`. That is ten times as fast.

    Derivatives are those of `solve`, since each example needs its own.
    """
    merging = custom_vmap(lambda X, H: solve(X, H))

    @merging.def_vmap
    def batch(size: int, batched: list[bool], X: Array, H: Array) -> tuple[Array, bool]:
        if batched[1] or not size:  # each has its own dictionary, or there are none
            return jax.vmap(solve, [0 if each else None for each in batched])(X, H), True
        return merging(X.reshape(-1, X.shape[-1]), H).reshape(*X.shape[:-1], len(H)), True

    differentiable = eqx.filter_custom_jvp(lambda X, H: merging(X, H))
    differentiable.def_jvp(functools.partial(eqx.filter_jvp, solve))
    return differentiable
