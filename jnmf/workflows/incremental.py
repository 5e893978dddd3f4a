"""Online learning: each batch of rows is seen once, and moves `H`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..data import Placer, Stored, as_source, as_stored, bucket, put, read_rows
from ..fit import Online
from ..inputs import HostMatrix
from ..numerics import AnyArray, Count, Factor
from ..objectives import Objective, Shapes, Summary
from ..programs import program
from ..solvers import ROUND

# Half-steps on the W of a batch.
LIMIT = np.int32(4 * ROUND)
# The weight of past rows falls as this power of their share, since their W came from an older H.
FORGETTING = 4


class Learnt(NamedTuple):
    """What is remembered of the `rows` so far.

    A fit leaves only the `sizes` of the columns of its `W`, so that it pays for nothing more.
    """

    rows: int
    sizes: np.ndarray | None = None
    summary: Summary | None = None
    place_block: Placer | None = None

    @classmethod
    def of(cls, W: np.ndarray, objective: Objective) -> "Learnt":
        return cls(len(W), np.sqrt(np.einsum("nk,nk->k", W, W)) if objective.loss.squared else W.sum(axis=0))


def learn(
    X: HostMatrix, H: Any, learnt: Learnt, objective: Objective, normalize: str | None
) -> tuple[np.ndarray, Learnt]:
    """`H` after the batch `X`. The objective counts over all the rows so far."""
    count, (rank, features) = X.shape[0], H.shape
    online = Online.of(objective, Shapes(2, features, rank, H.dtype), None, normalize)
    place_block, past = learnt.place_block or Placer(H.dtype, allow_negative=False), learnt.summary
    block = place_block(read_rows(as_source(X), 0, count), bucket(count, bits=3, least=8))
    if past is None:  # one pure row of each component stands in for the rows of the fit
        assert learnt.sizes is not None
        H, W = online.opening(H, True), put(np.diag(learnt.sizes).astype(H.dtype))
        past = online.summarise(as_stored(np.asarray(W) @ np.asarray(H)), W, H)
    rows = learnt.rows + count
    kept = (learnt.rows / rows) ** FORGETTING
    shares = np.array([kept * rows / learnt.rows, (1 - kept) * rows / count], H.dtype)
    H, summary = jax.device_get(_absorb(online, block.X, np.int32(count), H, past, shares))
    return np.array(H), Learnt(rows, None, summary, place_block)


@program
def _absorb(
    online: Online, X: Stored, count: Count, H: Factor, past: Summary, shares: AnyArray
) -> tuple[Factor, Summary]:
    _, tally = online.visit(X, count, jnp.zeros((len(H), X.shape[0]), H.dtype), H, LIMIT)
    H, _, summary = online.improve(past.plus(tally.summary, *shares), H)
    return H, summary
