"""Projected gradient descent, with its own step rule or any Optax optimiser."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..data import across
from ..numerics import Factor, epsilon, root
from ..objectives import ROUNDING, Half, Model, Objective, positive
from .base import Move, Solver, move_to
from .damping import adapt, damped

# Where the loss is infinite at zero, one step keeps at least this share of each entry.
KEEP = 0.1


class Memory(NamedTuple):
    caution: Array
    damping: Array


class Optimised(NamedTuple):
    """An optimiser's state, and the units in which it sees the factor and the objective."""

    state: Any
    unit: Array
    worth: Array


class ProjectedGradient(Solver):
    """`F ← project(F − step · gradient)`. It takes every objective.

    Without an `optimizer`, steps are scaled by the Hessian's diagonal and shortened row by row
    until they descend; `accelerate` adds momentum. An Optax `optimizer` replaces both. It sees
    factors of unit size and an objective of about unit curvature, so learning rates have no units.
    """

    optimizer: Any = eqx.field(static=True)
    accelerate: bool = eqx.field(static=True)

    needs_positive_start: ClassVar[bool] = True

    def __init__(self, optimizer: Any = None, *, accelerate: bool = True) -> None:
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer must be like optax.adam(1e-2), not {optimizer!r}.")
        self.optimizer = optimizer
        self.accelerate = accelerate and optimizer is None

    @property
    def max_steps(self) -> int:
        return 30_000 if self.accelerate else 100_000

    @property
    def ignores_dead_components(self) -> bool:
        return self.optimizer is None  # an optimiser's units are means over all components

    @property
    def rowwise(self) -> bool:
        return self.optimizer is None

    def refusal(self, objective: Objective) -> str | None:
        return None

    def init(self, half: Half, F: Factor) -> Memory | Optimised:
        if self.optimizer is None:
            return Memory(jnp.ones(F.shape[1], F.dtype), jnp.zeros((), F.dtype))
        import optax  # slow to import, and needed by nothing else

        unit = positive(root((F * F).mean()))
        # The Hessian's trace bounds its largest eigenvalue.
        trace = jnp.median(half.loss.curvature(F).sum(axis=0))
        state = self.optimizer.init(F / unit)
        if _holds(state, optax.LookaheadState):
            raise ValueError(
                "optax.lookahead keeps two copies of the parameters, and a factor has one. Pass its fast "
                "optimiser alone."
            )
        return Optimised(state, unit, positive(trace * unit * unit))

    def update(self, half: Half, F: Factor, memory: Any) -> tuple[Move, Any]:
        lower = KEEP * F if half.problem.loss.barrier else 0.0
        step = _own_step if self.optimizer is None else self._optax_step
        return step(half, F, memory, lower)

    def _optax_step(self, half: Half, F: Factor, memory: Optimised, lower: Any) -> tuple[Move, Optimised]:
        import optax

        state, unit, worth = memory

        def smooth_value(scaled: Factor) -> Array:
            return (half.loss.values(scaled * unit).sum() + half.penalty(scaled * unit)) / worth

        def value(scaled: Factor) -> Array:
            return smooth_value(half.feasible.project(scaled * unit, lower=lower) / unit)

        # Entries held by their bound must not build up the optimiser's momentum.
        gradient = half.gradient(F)
        if half.feasible.axis is None:
            gradient = half.feasible.mask(jnp.where((F > 0) | (gradient < 0), gradient, 0))
        else:  # an optimiser that rescales entries would turn the constraint's force into a drift
            stiffness = worth / (unit * unit)
            gradient = stiffness * half.feasible.step(F, gradient, stiffness)
        gradient = gradient * (unit / worth)
        extras = {"value": value(F / unit), "grad": gradient, "value_fn": value}
        if _holds(state, optax.contrib.HutchinsonState):  # others refuse this argument
            extras["obj_fn"] = smooth_value
        updates, state = optax.with_extra_args_support(self.optimizer).update(
            gradient, state, F / unit, **extras
        )
        state = jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), state, memory.state)
        new = half.feasible.project(F + unit * updates.astype(F.dtype), lower=lower)
        return move_to(new, F, worth / (unit * unit)), Optimised(state, unit, worth)


def _holds(state: Any, kind: type) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def _own_step(half: Half, F: Factor, memory: Memory, lower: Any) -> tuple[Move, Memory]:
    gradient, curvature = half.loss.gradient(F), positive(half.loss.curvature(F))

    def propose(model: Model) -> tuple[Move, Array]:
        coupled = 0 if model.gram is None else jnp.abs(model.gram).sum(axis=1, keepdims=True)
        metric = memory.caution[None] * curvature + model.diagonal + coupled
        total = gradient + model.gradient
        new = half.feasible.project(F - total / metric, metric, lower)
        excess, size = half.loss.excess(F, new - F, gradient)
        noise, reach = ROUNDING * epsilon(F) * size, across(curvature * (new - F) ** 2)
        held, caution = adapt(memory.caution, excess, noise, reach, 1)
        if half.feasible.axis == 1:  # the constraint ties the rows together
            held = jnp.broadcast_to((excess - noise - memory.caution * reach / 2).sum() <= 0, held.shape)
        move = move_to(jnp.where(held[None], new, F), F, metric)
        return move._replace(gain=half.gain(F, total, curvature)), jnp.maximum(caution, 1)

    move, damping, caution = damped(half, F, memory.damping, propose)
    return move, Memory(caution, damping)
