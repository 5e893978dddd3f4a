"""Any penalty with any solver: linearise it, and add as much damping as it turns out to need."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..numerics import ROUNDING, Factor, divide, epsilon, positive
from ..objectives import Quadratic, Subproblem, above_tangent
from .base import Move

# Damping is kept this far above the curvature last seen, so that few steps are refused.
MARGIN = 1.5
DECAY = 0.9
# Below rounding noise nothing is learnt about the curvature, and damping barely decays.
BLIND_DECAY = 0.995


def adapt(damping: Array, excess: Array, noise: Array, reach: Array, least: ArrayLike) -> tuple[Array, Array]:
    """Whether `excess ≤ damping · reach / 2` held, and the damping for next time.

    After a result that is not finite, damping jumps, to `least` or more.
    """
    allowed = damping * reach / 2
    decayed = damping * jnp.where(allowed > noise, DECAY, BLIND_DECAY)
    tracked = jnp.maximum(decayed, MARGIN * divide(2 * (excess - noise), reach))
    finite = jnp.isfinite(excess)
    following = jnp.where(finite, tracked, jnp.maximum(4 * damping, least))
    return finite & (excess <= allowed + noise), lax.stop_gradient(following)


def damped(subproblem: Subproblem, F: Factor, damping: Array) -> Quadratic:
    """The penalties near `F`, with `damping` unless that already lies above them."""
    penalty = subproblem.quadratic(F)
    return penalty if subproblem.majorised else penalty.plus(Quadratic(0.0, damping * F, damping))


def verified(
    subproblem: Subproblem, F: Factor, penalty: Quadratic, damping: Array, move: Move
) -> tuple[Move, Array]:
    """The `move` if the `damped` penalty lay above the true one along it, and the damping for next time."""
    if subproblem.majorised:
        return move, damping
    change, before = move.F - F, subproblem.penalty(F)
    excess, size = above_tangent(
        subproblem.penalty(move.F) - before - (penalty.gradient * change).sum(),
        ((subproblem.quadratic(move.F).gradient - penalty.gradient) * change).sum() / 2,
        jnp.abs(before) + jnp.abs(penalty.gradient * F).sum(),
    )
    excess -= penalty._replace(diagonal=penalty.diagonal - damping).along(change).sum() / 2
    least = positive(divide(subproblem.loss.size.mass.sum(), (F * F).sum()))
    held, damping = adapt(damping, excess, ROUNDING * epsilon(F) * size, (change * change).sum(), least)
    return Move(jnp.where(held, move.F, F), jnp.where(held, move.uphill, 0), move.gain), damping
