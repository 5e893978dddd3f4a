"""Projected gradient descent, with its own step rule or any Optax optimiser."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..data import across
from ..numerics import ROUNDING, Factor, PerRow, epsilon, positive, root
from ..objectives import Objective, Proximal, Subproblem, restrictions
from .base import BuiltIn, Move, is_built_in
from .damping import adapt, damped, verified

if TYPE_CHECKING:
    import optax

# Where the loss is infinite at zero, one step keeps at least this share of each entry.
KEEP = 0.1


class Memory(NamedTuple):
    """Each row's step is divided by its `shortening`."""

    shortening: PerRow
    damping: Array


class Optimised(NamedTuple):
    """An optimiser's state, and the units in which it sees the factor and the objective."""

    state: PyTree
    unit: Array
    value_unit: Array


class ProjectedGradient(BuiltIn):
    """Projected gradient descent, which takes every objective and is the default for a `simplex` on `W`.

    Each step moves a factor against its gradient and then projects it on the allowed set. By default the step
    is scaled by the diagonal of the Hessian, and is shortened row by row until it lowers the objective. The
    default limit is 30,000 steps, or 100,000 without momentum or with an `optimizer`.

    Args:
        optimizer: An Optax optimiser that chooses the steps instead. It sees factors of about unit size and
            an objective of about unit curvature, so its learning rate does not depend on the units of `X`.
            With one, the only constraints allowed are `bounds` and `simplex`, and penalties must be smooth.
        accelerate: Whether to use momentum. It is not used together with an `optimizer`.

    Example:
        ```python
        import optax

        solver = jnmf.ProjectedGradient(optax.adam(1e-2))  # pass it to factorize as solver=
        ```
    """

    optimizer: "optax.GradientTransformation | None" = eqx.field(static=True)
    accelerate: bool = eqx.field(static=True, default=True)

    needs_positive_start: ClassVar[bool] = True

    def __init__(
        self, optimizer: "optax.GradientTransformation | None" = None, *, accelerate: bool = True
    ) -> None:
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer must be like optax.adam(1e-2), not {optimizer!r}.")
        self.optimizer = optimizer
        self.accelerate = accelerate and optimizer is None

    @property
    def max_steps(self) -> int:
        return 30_000 if self.accelerate else 100_000

    @property
    def treats_rows_alone(self) -> bool:
        return is_built_in(self) and self.optimizer is None  # an optimiser's units are means over all entries

    def refusal(self, objective: Objective) -> str | None:
        stepped = [term.name for term in restrictions(objective) if isinstance(term, Proximal)]
        if stepped and self.optimizer is not None:
            return f"an Optax optimiser cannot take {stepped[0]}"
        return None

    def init(self, subproblem: Subproblem, F: Factor) -> Memory | Optimised:
        if self.optimizer is None:
            return Memory(jnp.ones(F.shape[1], F.dtype), jnp.zeros((), F.dtype))
        import optax  # slow to import, and needed by nothing else

        unit = positive(root((F * F).mean()))
        # The Hessian's trace bounds its largest eigenvalue.
        trace = jnp.median(subproblem.loss.curvature(F).sum(axis=0))
        state = self.optimizer.init(F / unit)
        if _holds(state, optax.LookaheadState):
            raise ValueError(
                "optax.lookahead keeps two copies of the parameters, and a factor has one. Pass its fast "
                "optimiser alone."
            )
        return Optimised(state, unit, positive(trace * unit * unit))

    def update(self, subproblem: Subproblem, F: Factor, memory: PyTree) -> tuple[Move, PyTree]:
        lower = KEEP * F if subproblem.loss.loss.barrier else 0.0
        step = _own_step if self.optimizer is None else self._optax_step
        return step(subproblem, F, memory, lower)

    def _optax_step(
        self, subproblem: Subproblem, F: Factor, memory: Optimised, lower: Factor | float
    ) -> tuple[Move, Optimised]:
        import optax

        state, unit, value_unit = memory

        def smooth_value(scaled: Factor) -> Array:
            return subproblem.value(scaled * unit) / value_unit

        def value(scaled: Factor) -> Array:
            return smooth_value(subproblem.feasible.project(scaled * unit, lower=lower) / unit)

        # Entries held by their bound must not build up the optimiser's momentum.
        gradient = subproblem.gradient(F)
        if subproblem.feasible.axis is None and not subproblem.feasible.restricted:
            gradient = subproblem.feasible.mask(jnp.where((F > 0) | (gradient < 0), gradient, 0))
        else:  # an optimiser that rescales entries would turn the constraint's force into a drift
            stiffness = value_unit / (unit * unit)
            gradient = stiffness * subproblem.feasible.step(F, gradient, stiffness)
        gradient = gradient * (unit / value_unit)
        extras = {"value": value(F / unit), "grad": gradient, "value_fn": value}
        if _holds(state, optax.contrib.HutchinsonState):  # others refuse this argument
            extras["obj_fn"] = smooth_value
        updates, state = optax.with_extra_args_support(self.optimizer).update(
            gradient, state, F / unit, **extras
        )
        state = jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), state, memory.state)
        new = subproblem.feasible.project(F + unit * updates.astype(F.dtype), lower=lower)
        return Move.to(new, F, value_unit / (unit * unit)), Optimised(state, unit, value_unit)


def _holds(state: PyTree, kind: type) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def _own_step(
    subproblem: Subproblem, F: Factor, memory: Memory, lower: Factor | float
) -> tuple[Move, Memory]:
    gradient, curvature = subproblem.loss.gradient(F), subproblem.metric(subproblem.loss.curvature(F))

    penalty = damped(subproblem, F, memory.damping)
    coupled = 0 if penalty.gram is None else jnp.abs(penalty.gram).sum(axis=1, keepdims=True)
    metric = subproblem.feasible.usable(memory.shortening[None] * curvature + penalty.diagonal + coupled)
    total = gradient + penalty.gradient
    new = subproblem.feasible.project(F - total / metric, metric, lower)
    excess, size = subproblem.excess(F, new - F, gradient)
    noise, reach = ROUNDING * epsilon(F) * size, across(curvature * (new - F) ** 2)
    held, shortening = adapt(memory.shortening, excess, noise, reach, 1)
    if subproblem.feasible.ties_rows:
        held = jnp.broadcast_to((excess - noise - memory.shortening * reach / 2).sum() <= 0, held.shape)
    move = Move.to(jnp.where(held[None], new, F), F, metric)._replace(
        gain=subproblem.gain(F, total, curvature)
    )
    move, damping = verified(subproblem, F, penalty, memory.damping, move)
    return move, Memory(jnp.maximum(shortening, 1), damping)
