"""Where one factor may lie: non-negative, with fixed entries, and within whatever constraints it has."""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, PyTree

from ..data import pick
from ..numerics import ROUNDING, Factor, at_least, at_most, divide, epsilon, finite
from ..programs import Record

# A set that is not convex is judged by a step this many times the rank shorter than Newton's, which is too
# short to jump to another of its parts.
SHORTER = 4


class Fixed(NamedTuple):
    """Entries that a fit does not change. `values` is zero wherever they are `free`."""

    free: Bool[Array, "rank rows"]
    values: Factor


class Limits(NamedTuple):
    """The least and the most that each entry may be. They broadcast to the factor, as components x rows."""

    low: ArrayLike = 0.0
    high: ArrayLike = jnp.inf

    def clip(self, Z: Array) -> Array:
        return at_most(at_least(Z, self.low), self.high)


class Proximal(Record):
    """What a term that is not smooth offers in place of a gradient. Factors are components x rows."""

    # Whether each component has a problem of its own, so that `step` may be given one at a time.
    by_component: ClassVar[bool] = False
    convex: ClassVar[bool] = True
    # Whether `step` heeds limits that are the same for all entries. Otherwise it only keeps above zero.
    takes_limits: ClassVar[bool] = False
    # Whether `step` takes a `metric` that differs from entry to entry.
    takes_any_metric: ClassVar[bool] = True

    @abc.abstractmethod
    def step(self, Z: Factor, metric: Factor, limits: Limits) -> Factor:
        """The `F` within the `limits` that minimises `½ Σ metric (F − Z)²` plus this term."""

    def usable(self, metric: Factor) -> Factor:
        """The least metric that `step` takes, and that is nowhere below this one."""
        return metric

    def first_memory(self, F: Factor) -> PyTree:
        """For `step_from`, if the step is iterative. Each of its arrays is shaped like `F`."""
        return None

    def step_from(self, memory: PyTree, Z: Factor, metric: Factor, limits: Limits) -> tuple[Factor, PyTree]:
        """`step`, or where that is iterative, a few more of its iterations."""
        return self.step(Z, metric, limits), memory

    @abc.abstractmethod
    def enter(self, F: Factor, metric: Factor, limits: Limits) -> Factor:
        """The nearest factor that it allows."""

    @abc.abstractmethod
    def cost(self, F: Factor) -> Array:
        """Its value for each row if they stand alone, and otherwise in all."""

    @property
    @abc.abstractmethod
    def separates_rows(self) -> bool:
        """Whether each row has a problem of its own."""


class Feasible(NamedTuple):
    fixed: Fixed | None = None
    # The axis along which the factor, as components x rows, sums to one. It then has neither of the next.
    axis: int | None = None
    limits: Limits | None = None
    # A constraint, or a penalty that solvers treat like one.
    proximal: Proximal | None = None

    @property
    def restricted(self) -> bool:
        """Whether it has limits or a proximal step."""
        return self.limits is not None or self.proximal is not None

    @property
    def shares_steps(self) -> bool:
        """Whether many entries must take steps of one size, which the stiffest of them sets."""
        return self.proximal is not None and not self.proximal.takes_any_metric

    @property
    def ties_rows(self) -> bool:
        return self.axis == 1 or (self.proximal is not None and not self.proximal.separates_rows)

    def hold(self, F: Factor) -> Factor:
        return F if self.fixed is None else jnp.where(self.fixed.free, F, self.fixed.values)

    def mask(self, change: Factor) -> Factor:
        return change if self.fixed is None else jnp.where(self.fixed.free, change, 0)

    def component(self, k: Array) -> "Feasible":
        """For that component alone, as a factor of rank one."""

        def own(a: Array) -> Array:
            return pick(a, k)[None] if jnp.shape(a)[:1] > (1,) else a

        return self._replace(fixed=jax.tree.map(own, self.fixed), limits=jax.tree.map(own, self.limits))

    def enter(self, F: Factor) -> Factor:
        """Make a non-negative `F` feasible. A simplex rescales it, so positive entries stay positive."""
        if self.proximal is not None:
            return self.hold(self.proximal.enter(*self._posed(F, 1.0)))
        if self.axis is None:
            return self.hold(F if self.limits is None else self.limits.clip(F))
        F, ones = self.mask(F), self.mask(jnp.ones_like(F))
        F = jnp.where(self._sum(F) > 0, F, ones)
        return self.hold(F * divide(self._room(), self._sum(F)))

    def usable(self, metric: Factor) -> Factor:
        """The least metric that `project` takes, and that is nowhere below this one."""
        return metric if self.proximal is None else self.proximal.usable(metric)

    def project_from(
        self, memory: PyTree, Z: Factor, metric: Array, lower: Array | float = 0.0
    ) -> tuple[Factor, PyTree]:
        """`project`, or where that is iterative, a few more of its iterations."""
        if self.proximal is None:
            return self.project(Z, metric, lower), memory
        F, memory = self.proximal.step_from(memory, *self._posed(Z, metric))
        return self.hold(F), memory

    def project(self, Z: Factor, metric: Array | float = 1.0, lower: Array | float = 0.0) -> Factor:
        """The feasible point that is nearest to `Z` in `½ Σ metric · change²`, plus any proximal term.

        Without such a term, it is also at or above `lower`.
        """
        if self.proximal is not None:
            return self.hold(self.proximal.step(*self._posed(Z, metric)))
        if self.axis is None:
            return self.enter(jnp.maximum(Z, lower))
        lower = self.mask(jnp.broadcast_to(lower, Z.shape).astype(Z.dtype))
        Z, give = Z - lower, jnp.broadcast_to(1 / metric, Z.shape).astype(Z.dtype)
        room = self._room() - self._sum(lower)

        def lowered(support: Array) -> Factor:
            excess = self._sum(jnp.where(support, Z, 0)) - room
            return Z - give * divide(excess, self._sum(jnp.where(support, give, 0)))

        def shrink(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Michelot's method: an entry that goes negative never comes back.
            support = carry[0] & (lowered(carry[0]) > 0)
            return support, (support != carry[0]).any()

        everything = self.mask(jnp.ones_like(Z)) > 0
        support, _ = lax.while_loop(lambda carry: carry[1], shrink, (everything, jnp.array(True)))
        return self.enter(lower + jnp.where(support, jnp.maximum(lowered(support), 0), 0))

    def judging_metric(self, curvature: Factor) -> Factor:
        """That of the proximal step by which stationarity is judged."""
        convex = self.proximal is None or self.proximal.convex
        return self.usable(curvature) * (1 if convex else SHORTER * len(curvature))

    def step(self, F: Factor, gradient: Factor, curvature: Factor) -> Factor:
        """What a diagonal Newton step would take off `F`. It is zero only at a stationary point."""
        if self.proximal is not None:
            metric = self.judging_metric(curvature + jnp.zeros_like(F))
            change = F - self.project(F - gradient / metric, metric)
            # A shorter step is scaled up to Newton's, but not its rounding errors.
            blur = ROUNDING * epsilon(F) * F
            return (change - jnp.clip(change, -blur, blur)) * (metric / curvature)
        if self.limits is not None:
            return self.mask(jnp.clip(gradient / curvature, F - self.limits.high, F - self.limits.low))
        if self.axis is None:
            return self.mask(jnp.minimum(F, gradient / curvature))
        return F - self.project(F - gradient / curvature, curvature)

    def tangent(self, change: Factor, movable: Array) -> Factor:
        """The nearest change that moves only `movable` entries and keeps the sums."""
        change = jnp.where(movable, change, 0)
        if self.axis is None:
            return change
        mean = divide(self._sum(change), self._sum(movable.astype(change.dtype)))
        return jnp.where(movable, change - mean, 0)

    def _sum(self, F: Factor) -> Array:
        return F.sum(axis=self.axis, keepdims=True)

    def _room(self) -> Array | int:
        return 1 if self.fixed is None else jnp.maximum(1 - self._sum(self.fixed.values), 0)

    def _posed(self, Z: Factor, metric: Array | float) -> tuple[Factor, Factor, Limits]:
        """The arguments of a proximal step, in which fixed entries are too heavy to be moved."""
        assert self.proximal is not None
        metric = metric + jnp.zeros_like(Z)
        if self.fixed is not None and self.proximal.takes_any_metric:
            metric = jnp.where(self.fixed.free, metric, finite(metric.max() * Z.shape[1] / epsilon(Z)))
        return self.hold(Z), metric, self.limits or Limits()
