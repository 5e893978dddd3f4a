"""Hierarchical alternating least squares: exact coordinate descent, one component at a time."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..data import across, in_tiles, on_cpu, take
from ..numerics import Factor, diagonal_of, divide, dot, root
from ..objectives import Half, Model, Objective, Shrunk, Squares, bend, simplex_axes
from .base import Move, Solver, move_to
from .damping import damped

SWEEPS = 3
# Half-steps cycle through this many different orders of the components.
ORDERS = 31
# Taking the components in blocks of this many reads the factor less often. An accelerator also unrolls
# them, since each turn of a loop costs it more than a component's own kernels.
BLOCK = 8
# The rank from which blocks pay on a CPU.
BLOCKS_ON_CPU = 64


class Memory(NamedTuple):
    turn: Array
    damping: Array


class HALS(Solver):
    """Coordinate descent for squared losses, and the default for them.

    Each half-step forms `H Xᵀ` and `H Hᵀ` once, then sweeps the components a few times, each in
    closed form. With `accelerate`, every step starts from a point extrapolated from the last two.
    """

    accelerate: bool = eqx.field(static=True, default=True)

    @property
    def max_steps(self) -> int:
        return 20_000 if self.accelerate else 50_000

    def refusal(self, objective: Objective) -> str | None:
        if not objective.loss.squared:
            return f"it needs a squared loss, not {objective.loss.name}"
        if any(axis is not None for axis in simplex_axes(objective)):
            return "it cannot keep a simplex on W"
        return None

    def init(self, half: Half, F: Factor) -> Memory:
        return Memory(jnp.zeros((), jnp.int32), jnp.zeros((), F.dtype))

    def update(self, half: Half, F: Factor, memory: Memory) -> tuple[Move, Memory]:
        loss = half.loss
        assert isinstance(loss, Squares | Shrunk)
        order = _row(jnp.asarray(_orders(len(F))), memory.turn)
        curvature = loss.curvature(F)

        def propose(model: Model) -> tuple[Move, None]:
            if isinstance(loss, Shrunk) or loss.X.weighted:
                new = _weighted_step(half, loss, curvature, model, F, order)
            else:
                new = _step(half, loss, model, F, order)
            return move_to(new, F, curvature + model.diagonal), None

        move, damping, _ = damped(half, F, memory.damping, propose)
        return move, Memory((memory.turn + 1) % ORDERS, damping)


def _orders(rank: int) -> np.ndarray:
    """Shuffled orders, since a fixed one is far slower on components that all correlate.

    The first components keep their relative order whatever the rank.
    """
    draws = np.random.default_rng(0).random((rank, ORDERS * SWEEPS))
    return draws.T.argsort(axis=1).astype(np.int32).reshape(ORDERS, -1)


def _step(half: Half, loss: Squares, model: Model, F: Factor, order: Array) -> Factor:
    gram = loss.gram if model.gram is None else loss.gram + model.gram
    return _sweep(half, F, order, [(gram, None)], loss.cross - _slope_at_zero(model, F), model.diagonal)


def _weighted_step(
    half: Half, loss: Squares | Shrunk, curvature: Factor, model: Model, F: Factor, order: Array
) -> Factor:
    """Sweep an approximation of each row's Hessian, then search along the result exactly."""
    scale = root(divide(curvature, diagonal_of(loss.gram)))
    couplings = [(loss.gram, scale), *([] if model.gram is None else [(model.gram, None)])]
    gradient = loss.gradient(F)
    cross = scale * dot("kl,ln->kn", loss.gram, scale * F) - gradient
    change = _sweep(half, F, order, couplings, cross - _slope_at_zero(model, F), model.diagonal) - F
    descent = -across((gradient + model.gradient) * change)
    length = jnp.clip(divide(descent, loss.along(change) + bend(model, change), 1), 0, 1)
    return jnp.maximum(F + length[None] * change, 0)


def _slope_at_zero(model: Model, F: Factor) -> Any:
    coupled = 0 if model.gram is None else dot("kl,ln->kn", model.gram, F)
    return model.gradient - model.diagonal * F - coupled


def _sweep(
    half: Half, F: Factor, order: Array, couplings: list[tuple[Array, Any]], cross: Factor, diagonal: Any
) -> Factor:
    """Coordinate descent on `½ Σ (S∘F)ᵀ A (S∘F) + ½ diagonal F² − crossᵀ F`, over couplings `(A, S)`."""

    curvature, others, eye = diagonal, [], jnp.eye(len(F), dtype=bool)
    for A, S in couplings:
        curvature += diagonal_of(A) * (1 if S is None else S * S)
        others.append(jnp.where(eye, 0, A))
    # Each component becomes `max(offset − gain · pull of the others, 0)`. With no curvature the
    # objective is linear: the entry goes to zero if it rises, and is otherwise left as it is.
    gain = half.feasible.mask(divide(1, curvature))
    offset = half.feasible.hold(jnp.where(curvature > 0, cross * gain, jnp.where(cross < 0, 0, F)))

    scales = [S for _, S in couplings]
    in_blocks = scales[0] is None and len(F) >= (BLOCKS_ON_CPU if on_cpu() else 2 * BLOCK)

    def sweep(F: Factor, offset: Factor, gain: Array, scales: list[Any]) -> Factor:
        if in_blocks:
            return _in_blocks(F, order, others[0], offset, gain)
        return _descend(F, order, others, offset, gain, scales)

    count, size, given = F.shape[1], half.loss.X.tile_rows(len(F)), (offset, gain, scales)
    if size == count:
        return sweep(F, *given)
    return in_tiles(lambda rows, F: sweep(F, *rows.of(given)), F, count, size)


def _descend(
    F: Factor, order: Array, others: list[Array], offset: Factor, gain: Array, scales: list[Any]
) -> Factor:
    def component(i: Array, carry: tuple[Factor, list[Any]]) -> tuple[Factor, list[Any]]:
        (F, copies), k = carry, _row(order, i)
        rest: Any = 0
        for A, S, copy in zip(others, scales, copies, strict=True):
            product = dot("l,ln->n", _row(A, k), F if S is None else copy)
            rest += product if S is None else _row(S, k) * product
        row = jnp.maximum(_row(offset, k) - _row(gain, k) * rest, 0)
        copies = [
            None if S is None else _put(copy, _row(S, k) * row, k)
            for S, copy in zip(scales, copies, strict=True)
        ]
        return _put(F, row, k), copies

    copies = [None if S is None else S * F for S in scales]
    return lax.fori_loop(0, len(order), component, (F, copies), unroll=1 if on_cpu() else BLOCK)[0]


def _in_blocks(F: Factor, order: Array, A: Array, offset: Factor, gain: Array) -> Factor:
    """The same descent, for one coupling. A single product gives the pull on a block from outside it."""
    rank = len(F)
    # The last block of a sweep is filled up with a component that does not exist.
    blocks = jnp.pad(order.reshape(-1, rank), ((0, 0), (0, -rank % BLOCK)), constant_values=rank)

    def block(F: Factor, ks: Array) -> tuple[Factor, None]:
        own, pulls, offsets, gains = (take(a, jnp.minimum(ks, rank - 1)) for a in (F, A, offset, gain))
        inside = ks[:, None] == jnp.arange(rank)[None]
        outer = dot("bl,ln->bn", jnp.where(inside.any(axis=0, keepdims=True), 0, pulls), F)
        inner = dot("bl,cl->bc", pulls, inside.astype(F.dtype))
        new = _descend(own, jnp.arange(BLOCK), [inner], offsets - gains * outer, gains, [None])
        return F.at[ks].set(new, mode="drop"), None

    return lax.scan(block, F, blocks.reshape(-1, BLOCK))[0]


def _row(a: Array, k: Array) -> Array:
    return lax.dynamic_index_in_dim(a, k, keepdims=False, allow_negative_indices=False)


def _put(a: Array, row: Array, k: Array) -> Array:
    return lax.dynamic_update_index_in_dim(a, row, k, 0, allow_negative_indices=False)
