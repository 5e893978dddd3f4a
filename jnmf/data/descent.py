"""The kernel of coordinate descent: sweeps over the components of a factor, each updated in closed form."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, PyTree

from ..numerics import Factor, Gram, PerRow, dot
from .layout import take
from .matrix import Matrix
from .platform import on_cpu
from .tiles import Rows, in_tiles, pick, place

# Taking the components in blocks of this many reads the factor less often. An accelerator also unrolls
# them, since each turn of a loop costs it more than a component's own kernels.
BLOCK = 8
# The rank from which blocks pay on a CPU.
BLOCKS_ON_CPU = 48


class Coupling(NamedTuple):
    """The components pull on each other by `scale ∘ (gram (scale ∘ F))`. No `scale` is all ones.

    For `descend`, the diagonal of `gram` is zero.
    """

    gram: Gram
    scale: Factor | None = None


# The components to update, one sweep after another.
Order = Int[Array, " updates"]
Descent = Callable[[Factor, Order, list[Coupling], Factor, Array], tuple[Factor, None]]
# From a component's number, its target and some memory, to its new values and the next memory.
Allowed = Callable[[Array, PerRow, PyTree], tuple[PerRow, PyTree]]


def descent_for(X: Matrix, F: Factor, couplings: list[Coupling]) -> Descent:
    """The fastest form of `descend` for a factor like `F`, along the rows of `X`."""
    in_blocks = len(couplings) == 1 and len(F) >= (BLOCKS_ON_CPU if on_cpu() else 2 * BLOCK)
    whole = _descend_in_blocks if in_blocks else descend
    count, size = F.shape[1], X.tile_rows(*F.shape)

    def tiled(
        F: Factor, order: Order, couplings: list[Coupling], offset: Factor, inverse_diagonal: Array
    ) -> tuple[Factor, None]:
        def tile(rows: Rows, F: Factor) -> Factor:
            own = [Coupling(gram, rows.of(scale)) for gram, scale in couplings]
            return whole(F, order, own, rows.of(offset), rows.of(inverse_diagonal))[0]

        return in_tiles(tile, F, count, size), None

    return whole if size == count else tiled


def descend(
    F: Factor,
    order: Order,
    couplings: list[Coupling],
    offset: Factor,
    inverse_diagonal: Array,
    allowed: Allowed = lambda k, target, memory: (jnp.maximum(target, 0), memory),
    memory: PyTree = None,
) -> tuple[Factor, PyTree]:
    """Each component in `order` goes to `offset − inverse_diagonal · the others' pull`, if `allowed`."""

    def component(
        i: Array, carry: tuple[Factor, PyTree, list[Factor]]
    ) -> tuple[Factor, PyTree, list[Factor]]:
        (F, memory, scaled), k = carry, pick(order, i)
        pulls = [
            dot("l,ln->n", pick(A, k), F) if S is None else pick(S, k) * dot("l,ln->n", pick(A, k), *scaled)
            for A, S in couplings
        ]
        target = pick(offset, k) - pick(inverse_diagonal, k) * sum(pulls[1:], pulls[0])
        row, memory = allowed(k, target, memory)
        scaled = [place(*scaled, pick(S, k) * row, k) for _, S in couplings if S is not None]
        return place(F, row, k), memory, scaled

    scaled = [S * F for _, S in couplings if S is not None]  # of which there is at most one
    return lax.fori_loop(0, len(order), component, (F, memory, scaled), unroll=1 if on_cpu() else BLOCK)[:2]


def _descend_in_blocks(
    F: Factor, order: Order, couplings: list[Coupling], offset: Factor, inverse_diagonal: Array
) -> tuple[Factor, None]:
    """For one coupling, with no scale. A single product gives the pull on a block from outside it."""
    rank, A = len(F), couplings[0].gram
    # The last block of a sweep is filled up with a component that does not exist.
    blocks = jnp.pad(order.reshape(-1, rank), ((0, 0), (0, -rank % BLOCK)), constant_values=rank)

    def block(F: Factor, ks: Array) -> tuple[Factor, None]:
        own, pulls, offsets, inverses = (
            take(a, jnp.minimum(ks, rank - 1)) for a in (F, A, offset, inverse_diagonal)
        )
        inside = ks[:, None] == jnp.arange(rank)[None]
        outer = dot("bl,ln->bn", jnp.where(inside.any(axis=0, keepdims=True), 0, pulls), F)
        inner = dot("bl,cl->bc", pulls, inside.astype(F.dtype))
        new, _ = descend(own, jnp.arange(BLOCK), [Coupling(inner)], offsets - inverses * outer, inverses)
        return F.at[ks].set(new, mode="drop"), None

    return lax.scan(block, F, blocks.reshape(-1, BLOCK))
