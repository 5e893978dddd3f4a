"""Terms that are not smooth, and those that users make of their own projections and proximal steps."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..numerics import Factor, Flag, divide, hashed_noise, root
from ..programs import eager_if_concrete, fetch, possibly, program
from .custom import CustomPenalty, Function
from .feasible import Limits, Proximal
from .quadratic import Quadratic, tangent
from .sides import Pair, Shapes, side_of, turned
from .terms import ConstraintTerm, Objective, PenaltyTerm, Term

# A user's projection is tried on factors that are this many times larger and smaller than one.
FAR = 2.0**30
# In those trials, smaller relative changes are taken for rounding.
SLIGHT = 1e-4


class Projection(Proximal, ConstraintTerm):
    """A constraint whose `step` is the projection on the allowed set."""

    def enter(self, F: Factor, metric: Factor, limits: Limits) -> Factor:
        return self.step(F, metric, limits)

    def cost(self, F: Factor) -> Array:
        return jnp.zeros((), F.dtype)

    @property
    def separates_rows(self) -> bool:
        return self.separable


class ProximalPenalty(Proximal, PenaltyTerm):
    """Solvers take its `step`. Its `quadratic` only tells what rescaling a component would cost."""

    def __check_init__(self) -> None:
        side_of(self.on)

    def enter(self, F: Factor, metric: Factor, limits: Limits) -> Factor:
        return limits.clip(F)

    def cost(self, F: Factor) -> Array:
        return self.total((F, F))

    @property
    def separates_rows(self) -> bool:
        return self.separable

    @property
    def ignores_dead_components(self) -> bool:
        return False

    def quadratic(self, pair: Pair, side: int) -> Quadratic:
        return tangent(jax.grad(self.total)(pair)[side])


class CustomConstraint(Projection):
    """A user's projection. Once the shapes are known, it is tried for the following.

    Attributes:
        rescalable: Whether a rescaled component stays allowed.
        clips_first: Whether negative entries are best removed first. A projection that ignores signs needs
            that, and one that minds them would be misled by it.
        sound: Whether what it gives, without any negative entries, is allowed.
    """

    project: Function
    rescalable: Flag = np.False_
    clips_first: Flag = np.False_
    sound: Flag = np.True_

    holds_function: ClassVar[bool] = True
    convex: ClassVar[bool] = False
    takes_any_metric: ClassVar[bool] = False
    traps: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.project.name

    def allows_rescaling(self) -> Flag:
        return self.rescalable

    def projected(self, Z: Factor) -> Factor:
        Z = jnp.where(self.clips_first, jnp.maximum(Z, 0), Z)
        return Limits().clip(turned(self.project(turned(Z, self.on)), self.on))

    def usable(self, metric: Factor) -> Factor:
        # Where components can be rescaled, that makes up for a different metric in each.
        return jnp.where(self.rescalable, metric.max(axis=1, keepdims=True), metric.max()) + 0 * metric

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        scale = root(metric[:, :1] / metric[:, :1].max())
        return self.projected(Z * scale) / scale

    def fitted_to(self, shapes: Shapes) -> Term:
        if self.project.program is not None:
            return self
        shape = shapes.of(self.side)
        term = self.but(project=self.project.traced(jax.ShapeDtypeStruct(shape, shapes.dtype), returns=shape))
        with eager_if_concrete(term):
            findings = _tried(term, shapes.rank, shapes[:2][self.side], shapes.dtype)
            rescalable, clips_first, sound = map(fetch, findings)
        if not possibly(sound):
            raise ValueError(
                f"{self.name} is no projection on non-negative factors: once its result has lost any "
                "negative entries, it changes that again. Have it return the nearest factor that is both "
                "allowed and non-negative."
            )
        return term.but(rescalable=rescalable, clips_first=clips_first, sound=sound)

    def valid(self) -> Flag:
        return self.sound


@program
def _tried(term: CustomConstraint, rank: int, rows: int, dtype: np.dtype) -> tuple[Flag, Flag, Flag]:
    """`rescalable`, `clips_first` and `sound`, from what the projection does to noise."""
    centred = hashed_noise((rank, rows), dtype)
    uneven = 2 ** (12 * (0.618 * np.arange(rank)[:, None] % 1) - 6)  # no two components alike
    scales = np.stack([scale + 0 * uneven for scale in (1, FAR, 1 / FAR, uneven, 1 / uneven)]).astype(dtype)

    def distance(a: Factor, b: Factor, scale: Array | int = 1) -> Array:
        return (((a - b) / scale) ** 2).sum()

    def gain_by_clipping(scale: Array) -> Array:
        Z = scale * (centred + 0.3)
        after, first = (term.but(clips_first=np.bool_(flag)).projected(Z) for flag in (False, True))
        return 1 - divide(distance(first, Z, scale), distance(after, Z, scale), 1)

    gains = jax.lax.map(gain_by_clipping, scales)
    term = term.but(clips_first=(gains > SLIGHT).any() & (gains > -SLIGHT).all())
    allowed = jax.lax.map(term.projected, jnp.stack([centred + 0.3, centred, centred**9]))

    def stays(F: Factor, scale: Array) -> Array:
        again = turned(term.project(turned(scale * F, term.on)), term.on)
        return distance(again, scale * F, scale) <= SLIGHT**2 * (F * F).sum()

    rescalable = jax.lax.map(lambda scale: stays(allowed[0], scale), scales).all()
    sound = jax.lax.map(lambda F: stays(F, scales[0]) | ~jnp.isfinite(F).all(), allowed).all()
    return rescalable, term.clips_first, sound


class CustomProx(CustomPenalty, ProximalPenalty):
    step_fn: Function

    convex: ClassVar[bool] = False
    takes_any_metric: ClassVar[bool] = False

    def usable(self, metric: Factor) -> Factor:
        return metric.max() + 0 * metric

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        F = turned(self.step_fn(turned(Z, self.on), self.strength / metric[0, 0]), self.on)
        return limits.clip(jnp.where(self.strength > 0, F, Z))

    def fitted_to(self, shapes: Shapes) -> Term:
        shape = shapes.of(self.sides[0])
        arguments = (jax.ShapeDtypeStruct(size, shapes.dtype) for size in (shape, ()))
        return super().fitted_to(shapes).but(step_fn=self.step_fn.traced(*arguments, returns=shape))


def constraint(project: Callable[[Array], Array], on: str = "H") -> Objective:
    """Make a constraint from a projection of your own.

    The allowed factors are those that the projection leaves unchanged.

    Args:
        project: A JAX function that takes a factor and returns the allowed, non-negative factor nearest to it
            in the sum of squares. It gets `W` as samples x rank, or `H` as rank x features, and its argument
            may have negative entries.
        on: The factor that is constrained, `"W"` or `"H"`.

    Returns:
        An `Objective` that holds this constraint, to be added to a loss.

    Example:
        ```python
        def symmetric(H):
            return jnp.maximum((H + H[:, ::-1]) / 2, 0)

        objective = jnmf.frobenius() + jnmf.constraint(symmetric, on="H")
        ```
    """
    return Objective((CustomConstraint(Function.of(project), on=on),))


def prox(
    fn: Callable[[Array], Array],
    step_fn: Callable[[Array, Array], Array],
    strength: ArrayLike = 1.0,
    on: str = "H",
) -> Objective:
    """Make a penalty that need not be smooth, from its value and its proximal step.

        strength · fn(F)

    Args:
        fn: A JAX function of the factor that returns one number. It gets `W` as samples x rank, or `H` as
            rank x features.
        step_fn: The proximal step of `fn`. For a factor `F` and a number `t`, `step_fn(F, t)` returns the
            `Z ≥ 0` that minimises `½‖Z − F‖² + t · fn(Z)`.
        strength: A non-negative number that multiplies the penalty.
        on: The factor `F` that is penalised, `"W"` or `"H"`.

    Returns:
        An `Objective` that holds this penalty, to be added to a loss.

    Example:
        ```python
        def excess(W):  # how far the coefficients rise above one
            return jnp.maximum(W - 1, 0).sum()

        def lower(W, t):
            return jnp.maximum(W - jnp.clip(W - 1, 0, t), 0)

        objective = jnmf.frobenius() + jnmf.prox(excess, lower, 0.5, on="W")
        ```
    """
    return Objective((CustomProx(Function.of(fn), Function.of(step_fn), strength=strength, on=on),))
