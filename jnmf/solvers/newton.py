"""Second-order half-steps for any loss."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..data import across
from ..numerics import ROUNDING, Factor, PerRow, divide, epsilon, finite, root
from ..objectives import Objective, SplitLoss, Subproblem
from . import restricted
from .base import BuiltIn, Move, refusal_of_simplex
from .coordinates import ORDERS, with_scaled_hessians
from .damping import adapt, damped, verified

# While a prediction keeps this share of itself, KL bends at most about twice as much as it does now.
KEEP = 1 / 3
# A row has overshot if its last step now leads uphill by this share of how steeply it led down.
OVERSHOT = 0.3
# Its shortening then grows by the first factor, up to the last. Otherwise it falls by the second.
GROWTH, DECAY, MAX_SHORTENING = 1.5, 0.85, 64
# A step that is tested may bend this many times as much as expected. Up to two, it still descends.
LEEWAY = 1.25
# A direction needs few digits, and is kept in one signed byte for each entry.
BYTE = 127


class Memory(NamedTuple):
    """The `direction` of each row's last step, the `descent` along it, and by what its steps are divided.

    The direction is scaled by the root of the curvature, and has the length `BYTE`.
    """

    direction: Int[Array, "rank rows"]
    descent: PerRow
    shortening: PerRow
    turn: Array
    damping: Array
    inner: restricted.Memory | None = None


class Newton(BuiltIn):
    """An approximate Newton method, the default solver for `kl` and every other loss that is not squared.

    One pass over `X` gives each row's gradient and the diagonal of its Hessian. The rest of the Hessian is
    estimated from the correlations between the components, and coordinate descent minimises the resulting
    quadratic. Entries that belong at zero reach it exactly, and a row that overshoots takes shorter steps
    afterwards.

    It takes every objective except one with a `simplex` on `W`. Its default limit is 20,000 steps.

    Args:
        accelerate: Whether to use momentum, which starts each step from a point extrapolated from the last
            two. Without it, and for a loss of your own, each row's step is taken only if it lowers the
            objective.

    Example:
        ```python
        solver = jnmf.Newton(accelerate=False)  # pass it to factorize as solver=
        ```
    """

    accelerate: bool = eqx.field(static=True, default=True)

    def refusal(self, objective: Objective) -> str | None:
        return refusal_of_simplex(objective)

    def init(self, subproblem: Subproblem, F: Factor) -> Memory:
        none = 0 * F  # which, unlike a constant, is sharded as F is
        turn, damping, inner = (
            jnp.zeros((), jnp.int32),
            jnp.zeros((), F.dtype),
            restricted.first_memory(subproblem, F),
        )
        return Memory(none.astype(jnp.int8), none[0], none[0] + 1, turn, damping, inner)

    def update(self, subproblem: Subproblem, F: Factor, memory: Memory) -> tuple[Move, Memory]:
        if subproblem.feasible.proximal is not None:
            return _proximal_update(subproblem, F, memory)
        loss, penalty = subproblem.loss, damped(subproblem, F, memory.damping)
        by_loss, curvature, judging_curvature, needed = loss.expansion(F, penalty.gradient)
        gradient, shortening = by_loss + penalty.gradient, memory.shortening
        tested = not (self.accelerate and isinstance(loss.loss, SplitLoss))
        if not tested:
            ascent = across(divide(gradient, root(curvature)) * memory.direction)
            overshot = ascent > OVERSHOT * memory.descent
            shortening = jnp.clip(shortening * jnp.where(overshot, GROWTH, DECAY), 1, MAX_SHORTENING)
        shortened = finite(shortening[None] * curvature)
        lower: Factor | float = 0.0
        if loss.loss.barrier:
            alone = F - divide(jnp.minimum(gradient, 0), shortened + penalty.diagonal)
            lower = jnp.maximum(_share_to_keep(F, gradient, curvature) * F, jnp.minimum(needed, alone))
        if subproblem.feasible.restricted:
            model = restricted.QuadraticModel.of(subproblem, F, by_loss, shortened, penalty)
            new, _ = model.descended(memory.turn, None, lower)
        else:
            new = with_scaled_hessians(subproblem, F, by_loss, shortened, penalty, memory.turn, lower)
        change = new - F
        descent = -across(gradient * change)
        if tested:
            excess, size = loss.excess(F, change, by_loss)
            reach = divide(descent - penalty.along(change) / 2, shortening)
            held, shortening = adapt(shortening, excess, ROUNDING * epsilon(F) * size, LEEWAY * reach, 1)
            new, shortening = jnp.where(held[None], new, F), jnp.maximum(shortening, 1)
        move = Move(new, gradient, subproblem.gain(F, gradient, judging_curvature))
        move, damping = verified(subproblem, F, penalty, memory.damping, move)
        scaled = root(curvature) * change
        stretch = divide(BYTE, root(across(scaled * scaled)))
        direction = jnp.round(stretch[None] * scaled).astype(jnp.int8)
        return move, Memory(direction, stretch * descent, shortening, (memory.turn + 1) % ORDERS, damping)


def _proximal_update(subproblem: Subproblem, F: Factor, memory: Memory) -> tuple[Move, Memory]:
    """A proximal step cannot be held off zero, and may tie the rows together, so it is always tested."""
    penalty, proximal = damped(subproblem, F, memory.damping), subproblem.feasible.proximal
    assert proximal is not None
    by_loss, curvature, judging_curvature, _ = subproblem.loss.expansion(F, penalty.gradient)
    model = restricted.QuadraticModel.of(
        subproblem, F, by_loss, finite(memory.shortening[None] * curvature), penalty
    )
    new, inner = model.descended(memory.turn, memory.inner)
    change, pooled = new - F, model.pooled
    excess, size = subproblem.excess(F, change, by_loss)
    noise, by_penalty = ROUNDING * epsilon(F) * size, penalty.along(change)
    bend = model.along(change) - by_penalty
    _, shortening = adapt(memory.shortening, excess, noise, LEEWAY * bend / memory.shortening, 1)
    rise = pooled(across(model.gradient * change) + excess + by_penalty / 2) + model.extra_cost(new, F)
    held = (pooled(excess - noise - bend / 2) <= 0) | (rise < 0)
    move = Move.to(new, F, model.diagonal)
    move = move._replace(F=jnp.where(held, new, F), uphill=jnp.where(held, move.uphill, 0))
    if proximal.first_memory(F) is None:  # otherwise an exact step is too dear
        move = move._replace(gain=subproblem.gain(F, model.gradient, judging_curvature))
    move, damping = verified(subproblem, F, penalty, memory.damping, move)
    turn = (memory.turn + 1) % ORDERS
    return move, memory._replace(
        shortening=jnp.maximum(shortening, 1), turn=turn, damping=damping, inner=inner
    )


def _share_to_keep(F: Factor, gradient: Factor, curvature: Factor) -> Factor:
    """Of each entry, where a prediction of zero can cost without bound.

    If an entry belongs at zero, this share is squared by every step, and soon underflows.
    """
    return jnp.where(F * curvature < KEEP * gradient, divide(F * curvature, gradient), KEEP)
