"""Multiplicative updates."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..numerics import Factor, at_least, divide, is_traced, tiny
from ..objectives import Objective, ShrunkRowLoss, SplitLoss, Subproblem, restrictions
from .base import BuiltIn, Move, refusal_of_simplex
from .damping import damped, verified

# An entry near zero that should grow takes at least this share of a Newton step.
LIFT = 0.05
# After this many halvings, a lift is below rounding.
MAX_HALVINGS = 30
# Momentum carries on a change by at most this ratio, or a lifted entry would be flung far.
MAX_RATIO = 2.0


class Memory(NamedTuple):
    """How often each entry's `LIFT` has been halved."""

    halvings: Int[Array, "rank rows"]
    damping: Array


class MultiplicativeUpdates(BuiltIn):
    """Multiplicative updates, the classic algorithm for NMF.

    The gradient is written as a difference `P − N` of two non-negative parts, and each entry of a factor is
    multiplied by its own `(N / P)^γ`. The exponent `γ` depends on the loss, and is one for `frobenius` and
    `kl`.

    It takes the built-in losses with any smooth penalties, and no constraint except a `simplex` on `H`. Its
    default limit is 20,000 steps, or 100,000 without acceleration.

    Args:
        accelerate: Whether to add momentum on the logarithms of the factors, and to lift entries that are
            stuck near zero. With `False`, these are exactly the updates of Lee and Seung (2001).

    Example:
        ```python
        solver = jnmf.MultiplicativeUpdates(accelerate=False)  # pass it to factorize as solver=
        ```
    """

    accelerate: bool = eqx.field(static=True, default=True)

    needs_positive_start: ClassVar[bool] = True

    @property
    def max_steps(self) -> int:
        return 20_000 if self.accelerate else 100_000

    def refusal(self, objective: Objective) -> str | None:
        if not isinstance(objective.loss, SplitLoss):
            return f"it needs a built-in loss, not {objective.loss.name}"
        if terms := restrictions(objective):
            return f"it cannot take {terms[0].name}"
        return refusal_of_simplex(objective)

    def init(self, subproblem: Subproblem, F: Factor) -> Memory:
        none = (F < 0).astype(jnp.uint8)  # which, unlike a constant, is sharded as F is
        return Memory(none, jnp.zeros((), F.dtype))

    def update(self, subproblem: Subproblem, F: Factor, memory: Memory) -> tuple[Move, Memory]:
        loss = subproblem.loss.loss
        assert isinstance(loss, SplitLoss)
        loss_push, loss_pull, curvature = subproblem.loss.split(F)
        p, q = loss.powers()
        if self.accelerate and not (isinstance(q, int) and q <= 1):
            q = jnp.maximum(jnp.minimum(q, 1), q / 2)  # below β = 1 the safe step is half the right one
        curved = subproblem.curved  # a quadratic penalty needs at least the majoriser of a squared loss
        curved |= isinstance(subproblem.loss, ShrunkRowLoss) and not self.accelerate
        if not loss.squared and (is_traced(curved) or curved):
            p = jnp.where(curved, jnp.maximum(p, 1), p).astype(F.dtype)

        penalty = damped(subproblem, F, memory.damping)
        push, pull = loss_push + penalty.gradient + penalty.pull, loss_pull + penalty.pull
        ratio = jnp.minimum(divide(pull, push, 1), tiny(F) ** -0.5)
        if not (isinstance(p + q, int) and p + q == 1):
            ratio = jnp.where(ratio > 0, at_least(ratio, tiny(F)) ** (1 / (p + q)), 0)
        new, gradient, halvings = F * ratio, push - pull, memory.halvings
        if self.accelerate:
            lift = LIFT / (1 << halvings.astype(jnp.int32)).astype(F.dtype)
            lifted = lift * divide(-gradient, curvature + penalty.diagonal)
            # An entry whose best value is tiny would be lifted past it again and again.
            new, halvings = jnp.maximum(new, lifted), jnp.minimum(halvings + (lifted > 2 * new), MAX_HALVINGS)
        move = Move(subproblem.feasible.hold(new), gradient, subproblem.gain(F, gradient, curvature))
        move, damping = verified(subproblem, F, penalty, memory.damping, move)
        return move, Memory(halvings, damping)

    def extrapolate(self, F: Factor, previous: Factor, momentum: Array, barrier: bool) -> Factor:
        before = jnp.clip(previous, F / MAX_RATIO, F * MAX_RATIO)
        # `(F / before) ** momentum`, by its Padé approximant, which is good to 1% in this range.
        total, change = F + before, momentum * (F - before)
        return F * divide(total + change, total - change)

    def retreat(self, memory: Memory) -> Memory:
        return memory._replace(halvings=jnp.minimum(memory.halvings + 1, MAX_HALVINGS))
