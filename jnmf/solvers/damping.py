"""Any penalty with any solver: linearise it, and add as much damping as it turns out to need."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..numerics import Factor, divide, epsilon
from ..objectives import ROUNDING, Half, Model, above_tangent, bend, positive
from .base import Move

# Damping is kept this far above the curvature last seen, so that few steps are refused.
MARGIN = 1.5
DECAY = 0.9
# Below rounding noise nothing is learnt about the curvature, and damping barely decays.
BLIND_DECAY = 0.995


def adapt(damping: Array, excess: Array, noise: Array, reach: Array, least: Any) -> tuple[Array, Array]:
    """Whether `excess ≤ damping · reach / 2` held, and the damping for next time.

    After a result that is not finite, damping jumps, to `least` or more.
    """
    allowed = damping * reach / 2
    decayed = damping * jnp.where(allowed > noise, DECAY, BLIND_DECAY)
    tracked = jnp.maximum(decayed, MARGIN * divide(2 * (excess - noise), reach))
    finite = jnp.isfinite(excess)
    following = jnp.where(finite, tracked, jnp.maximum(4 * damping, least))
    return finite & (excess <= allowed + noise), lax.stop_gradient(following)


def damped(
    half: Half, F: Factor, damping: Array, propose: Callable[[Model], tuple[Move, Any]]
) -> tuple[Move, Array, Any]:
    """Take the step that `propose` finds for the penalty's model, if the model held along it."""
    model = half.model(F)
    if half.majorised:
        move, extra = propose(model)
        return move, damping, extra
    move, extra = propose(model.plus(Model(0.0, damping * F, damping)))
    change, before = move.F - F, half.penalty(F)
    linear = model.gradient * change
    excess, size = above_tangent(
        half.penalty(move.F) - before - linear.sum(),
        ((half.model(move.F).gradient - model.gradient) * change).sum() / 2,
        jnp.abs(before) + jnp.abs(model.gradient * F).sum(),
    )
    excess, noise = excess - bend(model, change).sum() / 2, ROUNDING * epsilon(F) * size
    least = positive(divide(half.loss.size.mass.sum(), (F * F).sum()))
    held, damping = adapt(damping, excess, noise, (change * change).sum(), least)
    taken = Move(jnp.where(held, move.F, F), jnp.where(held, move.slope, 0), move.gain)
    return taken, damping, extra
