"""Terms that are not smooth, and those that users make of their own projections and proximal steps."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..numerics import Factor, Flag, divide, hashed_noise, root
from ..programs import eager_if_concrete, fetch, program
from .custom import CustomPenalty, Function
from .feasible import Limits, Proximal
from .quadratic import Quadratic, tangent
from .sides import Pair, Shapes, side_of, turned
from .terms import ConstraintTerm, Objective, PenaltyTerm, Term

# A user's projection is tried on factors that are this many times larger and smaller than one.
FAR = 2.0**30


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
    """`rescalable` and `clips_first` are found by trying the function, once the shapes are known."""

    project: Function
    rescalable: Flag = np.False_
    clips_first: Flag = np.False_

    holds_function: ClassVar[bool] = True
    convex: ClassVar[bool] = False
    takes_any_metric: ClassVar[bool] = False
    traps: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.project.name

    def allows_rescaling(self) -> Flag:
        return self.rescalable

    def _projected(self, Z: Factor) -> Factor:
        Z = jnp.where(self.clips_first, jnp.maximum(Z, 0), Z)
        return Limits().clip(turned(self.project(turned(Z, self.on)), self.on))

    def usable(self, metric: Factor) -> Factor:
        # Where components can be rescaled, that makes up for a different metric in each.
        return jnp.where(self.rescalable, metric.max(axis=1, keepdims=True), metric.max()) + 0 * metric

    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        scale = root(metric[:, :1] / metric[:, :1].max())
        return self._projected(Z * scale) / scale

    def fitted_to(self, shapes: Shapes) -> Term:
        if self.project.program is not None:
            return self
        shape = shapes.of(self.side)
        term = self.but(project=self.project.traced(jax.ShapeDtypeStruct(shape, shapes.dtype), returns=shape))
        with eager_if_concrete(term):
            rescalable, clips_first = map(
                fetch, _tried(term, shapes.rank, shapes[:2][self.side], shapes.dtype)
            )
        return term.but(rescalable=rescalable, clips_first=clips_first)


@program
def _tried(term: CustomConstraint, rank: int, rows: int, dtype: np.dtype) -> tuple[Flag, Flag]:
    """Whether a rescaled component stays allowed, and whether negative entries are best removed first.

    A projection that ignores signs needs that, and one that minds them would be misled by it.
    """
    noise, odd = hashed_noise((rank, rows), dtype) + 0.3, np.arange(rank)[:, None] % 2
    scales = np.stack([np.where(odd, *both) for both in [(1, 1), (FAR, FAR), (1 / FAR, 1 / FAR), (4, 1 / 4)]])

    def distance(a: Factor, b: Factor, scale: Array) -> Array:
        return (((a - b) / scale) ** 2).sum()

    def at(scale: Array) -> tuple[Array, Array]:
        Z = scale * noise
        after, first = (term.but(clips_first=np.bool_(flag))._projected(Z) for flag in (False, True))
        return divide(distance(first, Z, scale), distance(after, Z, scale), 1), after

    ratios, allowed = jax.lax.map(at, scales.astype(dtype))
    moved = jax.lax.map(
        lambda scale: distance(term._projected(scale * allowed[0]), scale * allowed[0], scale),
        scales.astype(dtype),
    )
    return (moved <= 1e-8 * (allowed[0] ** 2).sum()).all(), (ratios < 1 - 1e-4).any() & (
        ratios < 1 + 1e-4
    ).all()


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
    """The constraint that the factor `on` is one that `project` leaves as it is.

    `project(F)` is any JAX function that returns the allowed factor nearest to `F`, in the sum of squares. It
    gets `W` as samples x rank, or `H` as rank x features, and some entries may be negative.

    ```python
    def symmetric(H):
        return (H + H[:, ::-1]) / 2

    jnmf.frobenius() + jnmf.constraint(symmetric, on="H")
    ```
    """
    return Objective((CustomConstraint(Function.of(project), on=on),))


def prox(
    fn: Callable[[Array], Array],
    step_fn: Callable[[Array, Array], Array],
    strength: ArrayLike = 1.0,
    on: str = "H",
) -> Objective:
    """The penalty `strength · fn(F)` for the factor `on`, where `fn` need not be smooth.

    `step_fn(F, t)` is its proximal step: the `Z ≥ 0` that minimises `½‖Z − F‖² + t · fn(Z)`, for a number
    `t`.

    ```python
    def excess(W):
        return jax.numpy.maximum(W - 1, 0).sum()

    def lower(W, t):
        return jax.numpy.maximum(W - jax.numpy.clip(W - 1, 0, t), 0)

    jnmf.frobenius() + jnmf.prox(excess, lower, 0.5, on="W")
    ```
    """
    return Objective((CustomProx(Function.of(fn), Function.of(step_fn), strength=strength, on=on),))
